"""Where the marks of a light curve and the CCDs of a mosaic go. The templates draw them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skydiff.astrometry.sphere import mean_position, project_rows
from skydiff.objects.point import AB_MICROJANSKY, Point
from skydiff.web.curves import absolute
from skydiff.web.formats import number, utc

type Row = dict[str, Any]

BANDS = "ubgvrizy"
MOSAIC_WIDTH = 600


@dataclass(frozen=True)
class Axis:
    """From a value to a percentage of the plot, so that a plot fills any width while its text keeps its size."""

    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], *, least_span: float, reverse: bool = False) -> Self:
        middle, half = (max(values) + min(values)) / 2, 0.58 * max(max(values) - min(values), least_span)
        return cls(middle + half, middle - half) if reverse else cls(middle - half, middle + half)

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.start) / (self.end - self.start), 2)

    def ticks(self, count: int) -> list[tuple[float, str]]:
        """At most `count` steps of 1, 2 or 5 times a power of ten. The first page cannot wait for matplotlib's."""
        low, high = sorted((self.start, self.end))
        power = 10.0 ** math.floor(math.log10((high - low) / count))
        step = min((size for size in (power, 2 * power, 5 * power) if size * count >= high - low), default=10 * power)
        digits = max(0, -math.floor(math.log10(step) + 1e-6))
        values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
        return [(self(value), f"{value:.{digits}f}") for value in values]


def band_class(name: str) -> str:
    letter = name.lower().removeprefix("ztf").strip(" _-")[:1]
    return f"band-{letter if letter and letter in BANDS else 'other'}"


def _magnitude(point: Point) -> tuple[str, float, float] | None:
    size = absolute(point)
    if size.mag is not None:
        return "dot" if point.mag is not None else "fading", size.mag, size.mag_err or 0
    return None if point.limit_mag is None else ("limit", point.limit_mag, 0)


def _flux(point: Point) -> tuple[str, float, float] | None:
    if point.flux is None or point.zero_point is None:
        return None
    unit = 10 ** (0.4 * (AB_MICROJANSKY - point.zero_point))
    return "dot", point.flux * unit, (point.flux_err or 0) * unit


def curve_plot(points: Sequence[Point], *, flux: bool = False, now_mjd: float | None = None) -> Row | None:
    """Times count from `now_mjd`, the scanned detection, or else from the first whole day."""
    drawn = [(p, p.mjd, *mark) for p in points if p.mjd is not None and (mark := (_flux if flux else _magnitude)(p))]
    if not drawn:
        return None
    mjds = [point.mjd for point in points if point.mjd is not None]
    origin = math.floor(min(mjds)) if now_mjd is None else now_mjd
    per_day = 24 if max(mjds) - min(mjds) < 1 else 1
    unit = "hours" if per_day > 1 else "days"
    x = Axis.around([(mjd - origin) * per_day for mjd in mjds], least_span=0.005 * per_day)
    ends = [value + sign * error for *_, value, error in drawn for sign in (-1, 1)]
    y = Axis.around([*ends, 0], least_span=1e-3, reverse=True) if flux else Axis.around(ends, least_span=0.8)
    marks = [
        {
            "shape": shape, "x": x((mjd - origin) * per_day), "y": y(value), "low": y(value - error),
            "high": y(value + error), "band": band_class(point.filter), "is_good": point.is_good,
            "is_now": now_mjd is not None and abs(mjd - now_mjd) < 1e-6,
            "title": f"{utc(mjd)}  {point.filter}  "
            + (f"> {value:.2f}" if shape == "limit" else f"{value:.2f} ± {number(error)}"),
        }
        for point, mjd, shape, value, error in drawn
    ]  # fmt: skip
    return {
        "marks": marks,
        "x_ticks": x.ticks(5),
        "y_ticks": y.ticks(4 if now_mjd else 6),
        "zero": y(0) if flux else None,
        "x_label": unit if now_mjd else f"{unit} since {utc(origin, '%Y-%m-%d')} UTC (MJD {origin})",
        "y_label": "flux (µJy)" if flux else "mag",
        "bands": {point.filter or "no filter": band_class(point.filter) for point, *_ in drawn},
        "shapes": {mark["shape"] for mark in marks},
    }


def mosaic(ccds: Sequence[Row], corners: dict[int, Any]) -> Row | None:
    """The CCDs as they lie on the sky, north up and east left; in a grid until all their places are known."""
    if not ccds:
        return None
    if all(corners.get(row["ccd"]) for row in ccds):
        sky = np.array([corners[row["ccd"]] for row in ccds], float).reshape(-1, 2)
        outlines = -project_rows(sky, mean_position(sky[:, 0], sky[:, 1])).reshape(-1, 4, 2)
    else:
        columns = math.ceil(math.sqrt(2 * len(ccds)))
        places = np.column_stack(np.divmod(np.arange(len(ccds)), columns))[:, None, ::-1]
        outlines = places + np.array([[0, 0], [0.95, 0], [0.95, 0.95], [0, 0.95]])
    outlines -= outlines.min(axis=(0, 1))
    outlines *= MOSAIC_WIDTH / (outlines[..., 0].max() or 1)
    tiles = [
        row | {"points": " ".join(f"{x:.1f},{y:.1f}" for x, y in outline), "centre": outline.mean(axis=0).round(1)}
        for row, outline in zip(ccds, outlines, strict=True)
    ]
    font = min(float(np.ptp(outlines, axis=1).min()) / 5.2, 20)
    return {"tiles": tiles, "width": MOSAIC_WIDTH, "height": round(outlines[..., 1].max()), "font": round(font, 1)}
