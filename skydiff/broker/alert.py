"""A stored alert, as classifiers, stages and filters see it."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec

from skydiff.alerts.photometry import Point, band_of, flux_njy, programid_of

SAME_TIME_DAYS = 1e-6
MAX_BANDS = 16  # observed at one instant

jd_of = itemgetter("jd")


def _worth(point: Point) -> tuple[bool, int]:
    flux = flux_njy(point)
    return flux is not None and flux[0] is not None, len(point)


def merge_points(points: Iterable[Point]) -> list[Point]:
    """One point for each time and band, oldest first. A measurement beats a limit, then the fuller point wins."""
    kept: list[Point] = []
    since, at_this_time = -math.inf, 0
    for point in sorted(points, key=jd_of):
        if point["jd"] - since > SAME_TIME_DAYS:
            since, at_this_time = point["jd"], len(kept)
            kept.append(point)
        elif point != kept[-1]:
            band = band_of(point)
            twin = next((i for i in range(at_this_time, len(kept))[-MAX_BANDS:] if band_of(kept[i]) == band), None)
            if twin is None:
                kept.append(point)
            elif _worth(point) > _worth(kept[twin]):
                kept[twin] = point
    return kept


class ObjectPhotometry:
    """All that is stored of an object's light curve, decoded when it is first used."""

    def __init__(self, history: bytes, forced: bytes) -> None:
        self._history = history
        self._forced = forced

    @cached_property
    def history(self) -> list[Point]:
        return msgspec.msgpack.decode(self._history)

    @cached_property
    def forced(self) -> list[Point]:
        return msgspec.msgpack.decode(self._forced)


@dataclass(eq=False)
class Alert:
    id: int
    survey: str
    candid: int
    object_id: str
    candidate: Point
    cross_matches: dict[str, list[dict[str, Any]]]
    extra: dict[str, Any]
    classifications: dict[str, float]
    properties: dict[str, Any]
    photometry: ObjectPhotometry

    @cached_property
    def history(self) -> list[Point]:
        """The object's detections and upper limits of every programme, up to and including this alert's."""
        return self._until_now(self.photometry.history)

    @cached_property
    def forced(self) -> list[Point]:
        return self._until_now(self.photometry.forced)

    def _until_now(self, points: list[Point]) -> list[Point]:
        return points[: bisect_right(points, self.jd + SAME_TIME_DAYS, key=jd_of)]

    @property
    def jd(self) -> float:
        return self.candidate["jd"]

    @property
    def ra(self) -> float:
        return self.candidate["ra"]

    @property
    def dec(self) -> float:
        return self.candidate["dec"]

    @property
    def band(self) -> str:
        return band_of(self.candidate)

    @property
    def programid(self) -> int:
        return programid_of(self.candidate)
