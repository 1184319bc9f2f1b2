"""What the points of a light curve mean, whichever survey they come from. A point is a dict with ZTF's field names."""

import math
from typing import Any

type Point = dict[str, Any]
type Cutouts = tuple[bytes | None, bytes | None, bytes | None]  # science, template, difference

PUBLISHER = "skydiff"
CUTOUTS = ("cutoutScience", "cutoutTemplate", "cutoutDifference")
BANDS = {1: "g", 2: "r", 3: "i"}
PUBLIC = 1
NJY_ZERO_POINT = 31.4
LIMIT_SIGMAS = 5
MJD_ZERO = 2400000.5
MAGS_PER_RELATIVE_FLUX = 2.5 / math.log(10)


def without_nulls(point: Point) -> Point:
    return {name: value for name, value in point.items() if value is not None}


def band_of(point: Point) -> str:
    return point.get("band") or BANDS.get(point.get("fid", 0), "")


def programid_of(point: Point) -> int:
    return point.get("programid", PUBLIC)


def is_positive(point: Point) -> bool:
    return point.get("isdiffpos") in ("t", "1", "T", "true", True)


def is_magnitude(value: float | None) -> bool:
    """False for null, NaN and the stand-ins for a missing value, such as -999."""
    return value is not None and -50 < value < 50


def to_njy(magnitude: float) -> float:
    return 10 ** (0.4 * (NJY_ZERO_POINT - magnitude))


def to_magnitude(flux_njy: float) -> float:
    return NJY_ZERO_POINT - 2.5 * math.log10(flux_njy)


def flux_njy(point: Point) -> tuple[float | None, float] | None:
    """A point's signed flux and its error. An upper limit has no flux; a failed measurement gives None."""
    if "psfFluxErr" in point:
        return (point.get("psfFlux"), point["psfFluxErr"]) if point["psfFluxErr"] > 0 else None
    if "forcediffimfluxunc" in point:
        if not (point["forcediffimfluxunc"] > 0 and is_magnitude(point.get("magzpsci"))):
            return None
        scale = to_njy(point["magzpsci"])
        flux = point.get("forcediffimflux", -99999)
        return None if flux == -99999 else (flux * scale, point["forcediffimfluxunc"] * scale)
    if is_magnitude(point.get("magpsf")):
        flux = to_njy(point["magpsf"])
        return flux if is_positive(point) else -flux, flux * point.get("sigmapsf", math.nan) / MAGS_PER_RELATIVE_FLUX
    if is_magnitude(point.get("diffmaglim")):
        return None, to_njy(point["diffmaglim"]) / LIMIT_SIGMAS
    return None
