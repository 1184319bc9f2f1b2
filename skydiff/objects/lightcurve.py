"""Forced PSF photometry at one place, over many differences."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from skydiff.console import progress
from skydiff.ensembles.members import filter_of, mjd_of
from skydiff.errors import InputError
from skydiff.imaging.artifacts import residual_error, static_light
from skydiff.imaging.candidates import CALIBRATION_ERROR, null_error
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Vector
from skydiff.imaging.flags import Flag
from skydiff.imaging.photometry import SKY_RADIUS, forced_photometry
from skydiff.imaging.psf import Psf
from skydiff.imaging.warp import Mapping, world_to_pixel
from skydiff.io.fitsfiles import header_cards
from skydiff.io.products import FORMAT
from skydiff.objects.patches import full_header, open_patches, wcs_of
from skydiff.objects.point import Point

if TYPE_CHECKING:
    import psycopg

    from skydiff.site import Site

# With more of the PSF's weight than this on unusable pixels, there is no measurement.
MAX_MASKED = 0.9


def _from_reference(mapping: Mapping, pixel: Sequence[float]) -> Vector:
    """The place that a mapping takes to this pixel, by Newton's method. NaN if there is none."""
    place, steps = np.array(mapping.shape[::-1]) / 2, np.array([[0, 0], [1, 0], [0, 1]])
    for _ in range(12):
        here, *beside = mapping.points(place + steps)
        if np.abs(miss := pixel - here).max() < 1e-3:
            return place
        if not np.abs(miss).max() < 1e6:
            break
        place = place + np.linalg.lstsq((beside - here).T, miss)[0]
    return np.full(2, np.nan)


def _locate(path: Path, hdus: Any, pixel: Sequence[float] | None, sky: Sequence[float] | None) -> Vector:
    if pixel is not None:
        return _from_reference(Mapping(np.array(hdus["MAPPING"].data, float), hdus["DIFF"].shape), pixel)
    if wcs := wcs_of(hdus["DIFF"]):
        return world_to_pixel(wcs, np.array([sky], float))[0]
    raise InputError(f"{path}: has no WCS; give a pixel of the reference with --pixel X Y")


def _patch_around(hdus: Any, x: float, y: float) -> tuple[Difference, float, float]:
    """As much of a difference as a fit needs, and the place within it."""
    header, (height, width) = hdus["DIFF"].header, hdus["DIFF"].shape
    stamp = Psf(np.array(hdus["PSF"].data, np.float32), (height, width)).at(x, y)
    psf = Psf(stamp[None], (height, width))
    reach = int(SKY_RADIUS * psf.fwhm) + 3
    left, top = max(round(x) - reach, 0), max(round(y) - reach, 0)
    patch = slice(top, min(round(y) + reach + 1, height)), slice(left, min(round(x) + reach + 1, width))
    data, variance, reference = (
        np.array(hdus[name].section[patch], np.float32, order="C") for name in ("DIFF", "VARIANCE", "REFERENCE")
    )
    near = Difference(
        data=data,
        variance=variance,
        reference=reference,
        mask=np.array(hdus["MASK"].section[patch], np.uint16, order="C"),
        psf=psf,
        mapping=Mapping(np.empty((0, 0, 2)), data.shape),
        photon_variance=header.get("PHOTVAR", 0.0),
        error_scale=header.get("ERRSCALE", 1.0),
        residual_fraction=header.get("RESFRAC", Difference.residual_fraction),
    )
    return near, x - left, y - top


def _measure(d: Difference, x: float, y: float) -> dict[str, Any]:
    """The flags, flux and errors of a point. The errors count what a candidate's do."""
    fit = forced_photometry(d, x, y)
    if not (fit.masked[0] < MAX_MASKED and np.isfinite(flux := float(fit.flux[0]))):
        return {"flags": int(fit.flags[0])}
    residual = float(residual_error(d.residual_fraction, *static_light(d, fit.x, fit.y))[0])
    return {
        "flags": int(fit.flags[0]),
        "flux": flux,
        "flux_err": math.hypot(fit.flux_err[0], residual, CALIBRATION_ERROR * flux),
        "null_err": math.hypot(null_error(d, fit)[0], residual),
    }


def forced_point(
    path: Path, *, pixel: Sequence[float] | None = None, sky: Sequence[float] | None = None, **known: Any
) -> Point:
    """Measure one difference at a 0-based pixel of its reference, or at (ra, dec). Only a small patch is read.

    `known` holds fields of the point, with `mjd` and `filter` among them, which the headers then need not give.
    """
    # astropy warns of a place on the far side of the sky, and numpy of a damaged mask.
    with open_patches(path) as hdus, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if not isinstance(version := hdus["PRIMARY"].header.get("SKYFORM"), int) or "DIFF" not in hdus:
            raise InputError(f"{path}: not a difference made by skydiff")
        if version > FORMAT:
            raise InputError(f"{path}: has format {version}, and needs a newer skydiff")
        header, (height, width) = hdus["DIFF"].header, hdus["DIFF"].shape
        if not known:
            cards = header_cards(full_header(hdus["PRIMARY"]))
            known = {"mjd": mjd_of(cards), "filter": filter_of(cards)}
        known = {"zero_point": header.get("MAGZP"), "source": str(path), "reference": header.get("REFID", "")} | known
        x, y = _locate(path, hdus, pixel, sky).tolist()
        if not (-0.5 <= x < width - 0.5 and -0.5 <= y < height - 0.5):
            return Point(**known, flags=int(Flag.NO_DATA))
        patch = _patch_around(hdus, x, y)
    return Point(**known, **_measure(*patch))


def file_lightcurve(
    paths: Sequence[Path], *, pixel: Sequence[float] | None = None, sky: Sequence[float] | None = None
) -> list[Point]:
    """A point for each difference, in order of time. One that misses the place has the flag NO_DATA and no flux."""
    points = [forced_point(path, pixel=pixel, sky=sky) for path in progress(paths, "Measuring")]
    for point in points if pixel is not None else ():
        if point.reference != points[0].reference:
            raise InputError(f"{point.source}: has another reference than {points[0].source}, so --pixel is ambiguous")
    if all(point.flags & Flag.NO_DATA and point.flux is None for point in points):
        raise InputError("no difference covers this place")
    return sorted(points, key=lambda point: point.mjd or math.inf)


def site_lightcurve(
    site: Site, conn: psycopg.Connection, ra: float, dec: float, *, stacks: bool = False
) -> list[Point]:
    """A point for each current difference (or each nightly stack) that covers a place, in order of time.

    Where a difference's file is gone, the point is the candidate found there, or else the image's limit.
    """
    from skydiff.objects.places import covering

    points = []
    for row in reversed(covering(conn, ra, dec, stacks=stacks)):
        if stacks and row["frame_id"] is not None:
            continue
        known: dict[str, Any] = {key: row[key] for key in ("mjd", "zero_point", "is_good")} | {
            "filter": row["filter"] or "",
            "subtraction_id": row["id"],
            "reference": str(row["reference_id"]),
            "source": row["difference_path"] or "",
        }
        if row["difference_path"] and (path := site.root / row["difference_path"]).exists():
            points.append(forced_point(path, sky=(ra, dec), **known))
        else:
            points.append(
                Point(**known, flux=row["flux"], flux_err=row["flux_err"], recorded_limit_mag=row["limiting_mag"])
            )
    return points
