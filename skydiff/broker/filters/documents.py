"""An alert as a filter sees it: the documents of the two dialects, limited to the programmes its owner may see."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from skydiff.alerts.photometry import (
    MAGS_PER_RELATIVE_FLUX,
    PUBLIC,
    band_of,
    flux_njy,
    is_magnitude,
    is_positive,
    programid_of,
    to_magnitude,
    to_njy,
    without_nulls,
)
from skydiff.broker.alert import SAME_TIME_DAYS

BOOM_HISTORY_DAYS = 365
FORCED_DETECTION_SNR = 3
PHOTOMETRY = (
    ("magpsf", "sigmapsf", "snr_psf", "psfFlux", "psfFluxErr"),
    ("magap", "sigmagap", "snr_ap", "apFlux", "apFluxErr"),
)

type Document = dict[str, Any]


class Alert(Protocol):
    """An enriched alert. `history` and `forced` are its object's points of all programmes, oldest first."""

    survey: str
    candid: int
    object_id: str
    candidate: Document
    cross_matches: dict[str, list[Document]]
    classifications: Document
    properties: Document
    extra: Document

    @property
    def history(self) -> list[Document]: ...

    @property
    def forced(self) -> list[Document]: ...


@dataclass
class PlainAlert:
    """An alert made by hand, to try a filter or a stage without a database."""

    candidate: Document
    survey: str = "ztf"
    candid: int = 1
    object_id: str = "object"
    history: list[Document] = field(default_factory=list)
    forced: list[Document] = field(default_factory=list)
    cross_matches: dict[str, list[Document]] = field(default_factory=dict)
    classifications: Document = field(default_factory=dict)
    properties: Document = field(default_factory=dict)
    extra: Document = field(default_factory=dict)


def boom_point(point: Document) -> Document:
    """A copy with BOOM's additions: a boolean `isdiffpos`, the band, fluxes in nJy and signal to noise."""
    result = point.copy()
    if band := band_of(point):
        result["band"] = band
    if point.get("ssnamenr") in ("null", ""):
        del result["ssnamenr"]
    if "isdiffpos" in point:
        result["isdiffpos"] = positive = is_positive(point)
        for mag, sigma, snr, flux, error in PHOTOMETRY:
            if is_magnitude(point.get(mag)) and 0 < point.get(sigma, 0) < math.inf:
                result[snr] = ratio = MAGS_PER_RELATIVE_FLUX / point[sigma]
                if flux not in point:
                    size = to_njy(point[mag])
                    result[flux], result[error] = size if positive else -size, size / ratio
        if "snr" not in point and "snr_psf" in result:
            result["snr"] = result["snr_psf"]
    return result


def forced_point(point: Document) -> Document:
    """A forced measurement with the magnitudes that the packet leaves to its reader, by both brokers' names."""
    result = point.copy()
    result["band"] = band_of(point)
    flux, error = flux_njy(point) or (None, 0)
    if flux is None or not math.isfinite(flux) or not 0 < error < math.inf:
        return result
    result["psfFlux"], result["psfFluxErr"] = flux, error
    result["snr"] = snr = flux / error
    result["limmag3sig"], result["limmag5sig"] = to_magnitude(3 * error), to_magnitude(5 * error)
    if snr > 0:
        result["mag"], result["magerr"] = to_magnitude(flux), MAGS_PER_RELATIVE_FLUX / snr
    if abs(snr) > FORCED_DETECTION_SNR:
        mag, sigma = to_magnitude(abs(flux)), MAGS_PER_RELATIVE_FLUX / abs(snr)
        result |= {"magpsf": mag, "sigmapsf": sigma, "isdiffpos": snr > 0, "snr_psf": abs(snr)}
    return result


def galactic(ra: float, dec: float) -> tuple[float, float]:
    import erfa

    longitude, latitude = erfa.ufunc.icrs2g(math.radians(ra), math.radians(dec))
    return math.degrees(longitude), math.degrees(latitude)


class View:
    """The parts of both dialects' documents. Each is built when first read, and shared by filters of equal rights."""

    def __init__(self, alert: Alert, programids: Collection[int]) -> None:
        self.alert, self.programids = alert, programids

    def visible(self, points: list[Document]) -> list[Document]:
        latest, allowed = self.alert.candidate["jd"] + SAME_TIME_DAYS, self.programids
        return [point for point in points if point["jd"] <= latest and programid_of(point) in allowed]

    @cached_property
    def earlier(self) -> list[Document]:
        """Detections and upper limits, less the alert's own point."""
        since, band = self.alert.candidate["jd"] - SAME_TIME_DAYS, band_of(self.alert.candidate)
        return [point for point in self.visible(self.alert.history) if point["jd"] < since or band_of(point) != band]

    @cached_property
    def forced(self) -> list[Document]:
        return list(map(forced_point, self.visible(self.alert.forced)))

    @cached_property
    def coordinates(self) -> Document:
        ra, dec = self.alert.candidate["ra"], self.alert.candidate["dec"]
        position = {"radec_geojson": {"type": "Point", "coordinates": [ra - 180.0, dec]}}
        return position | dict(zip("lb", galactic(ra, dec), strict=True))

    @cached_property
    def cross_matches(self) -> Document:
        def with_distance(row: Document) -> Document:
            if "separation_arcsec" not in row:
                return row
            distance = {"distance_arcsec": row["separation_arcsec"]}
            return distance | {"coordinates": distance} | row

        return {name: list(map(with_distance, rows)) for name, rows in self.alert.cross_matches.items()}

    @cached_property
    def features(self) -> Document:
        """The light-curve features. They draw on public points too, so they need the right to those."""
        return self.alert.properties if PUBLIC in self.programids else {}

    def recent(self, points: list[Document]) -> list[Document]:
        since = self.alert.candidate["jd"] - BOOM_HISTORY_DAYS
        return [point for point in points if point["jd"] > since]

    @cached_property
    def boom_candidate(self) -> Document:
        return boom_point(without_nulls(self.alert.candidate))

    @cached_property
    def boom_detections(self) -> list[Document]:
        """BOOM counts the alert's own point among them."""
        earlier = (point for point in self.recent(self.earlier) if point.get("magpsf") is not None)
        return [*map(boom_point, earlier), self.boom_candidate]

    @cached_property
    def boom_nondetections(self) -> list[Document]:
        return [boom_point(point) for point in self.recent(self.earlier) if point.get("magpsf") is None]

    @cached_property
    def boom_forced(self) -> list[Document]:
        return self.recent(self.forced)
