"""Subtract a reference from a science image and list what changed. Every interface of skydiff comes through here."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff import __version__
from skydiff.errors import InputError
from skydiff.imaging.artifacts import paint_edges
from skydiff.imaging.candidates import Detections, find_candidates
from skydiff.imaging.detect import score_image
from skydiff.imaging.difference import Difference
from skydiff.imaging.differencing import Match, make_difference
from skydiff.imaging.exposure import Image, Vector, as_exposure
from skydiff.imaging.flags import MISSING, Flag
from skydiff.imaging.measure import Measured, measure
from skydiff.imaging.quality import judge
from skydiff.imaging.reference import Reference
from skydiff.imaging.stamps import cut
from skydiff.imaging.thresholds import Thresholds, choose_thresholds
from skydiff.imaging.timing import Stopwatch
from skydiff.imaging.warp import pixel_to_world
from skydiff.realbogus import Model, load_model

if TYPE_CHECKING:
    from astropy.table import Table

__all__ = ["Reference", "Settings", "Subtraction", "search", "subtract"]

LIMIT_SIGMA = 5


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[subtraction]` section. None leaves the choice to skydiff."""

    threshold: Annotated[float, msgspec.Meta(ge=3, le=1000)] | None = None  # sigma; about 5.2, and less on hosts
    min_real_bogus: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # the model's own


def _cutouts(difference: Difference, match: Match | None, found: Detections, size: int) -> Image:
    d, x, y = difference, found.x, found.y
    bits = cut(d.mask, x, y, size, MISSING)
    reference, change = cut(d.reference, x, y, size), cut(d.data, x, y, size)
    science = reference + change
    if match is not None:
        scale = match.flux_scale.at(x, y)
        science, hit = cut(match.science.data, x, y, size) / scale, found.repaired
        if hit.any():
            # A cosmic ray's own row shows it as it was before the repair.
            excess = match.science.cosmic_light(x[hit], y[hit], size) / scale[hit]
            science[hit] += excess
            change[hit] += excess
    science[bits & np.uint16(Flag.NO_DATA) != 0] = np.nan
    reference[bits & np.uint16(Flag.NO_REFERENCE) != 0] = np.nan
    change[bits & np.uint16(MISSING) != 0] = np.nan
    return np.stack([science, reference, change], axis=1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Subtraction:
    difference: Difference
    detections: Detections
    columns: dict[str, NDArray[Any]]  # those of `candidates`, with NaN for what is not known
    summary: dict[str, Any]
    match: Match | None  # None for a stack

    @cached_property
    def candidates(self) -> Table:
        """Every detection: the real ones first, and the most significant first within each group."""
        from astropy.table import MaskedColumn, Table

        table = Table(self.columns, meta={"real_bogus_model": self.summary["real_bogus_model"]})
        for name in ("ra", "dec", "mag"):
            if (unknown := np.isnan(self.columns[name])).any():
                table[name] = MaskedColumn(self.columns[name], mask=unknown)
        return table

    def cutouts(self, rows: ArrayLike | slice = slice(None), size: int = 63) -> Image:
        """(N, 3, size, size): science, reference and difference, less the sky and in the reference's units."""
        return _cutouts(self.difference, self.match, self.detections[rows], size)


def _real_bogus(difference: Difference, match: Match | None, found: Detections, model: Model) -> Vector:
    """The forest's score. What was repaired, or saturates where nothing was, is known better than a forest can tell."""
    scores, fwhm = found.new_saturated.astype(float), difference.psf.fwhm
    asked = np.flatnonzero(~found.repaired & ~found.new_saturated)
    for start in range(0, len(asked), 1000):
        rows = asked[start : start + 1000]
        scores[rows] = model.score(_cutouts(difference, match, found[rows], max(31, 2 * int(3 * fwhm) + 1)), fwhm)
    return scores


def _magnitudes(flux: ArrayLike, zero_point: float | None) -> Any:
    return (np.nan if zero_point is None else zero_point) - 2.5 * np.log10(np.abs(flux))


def _describe_match(match: Match, pixel_scale: float | None) -> dict[str, Any]:
    seeing = match.science_psf.fwhm
    return {
        "seeing_px": seeing,
        "seeing_arcsec": pixel_scale and seeing * pixel_scale,
        "reference_seeing_px": match.reference_fwhm,
        "flux_scale": float(match.flux_scale.terms[0, 0, 0]),
        "sky": match.science.sky_level,
        "sky_noise": match.science.noise_level,
        "alignment_rms_px": match.alignment.rms_px,
        "alignment_method": match.alignment.method,
        "saturated_stars_only": match.saturated_stars_only,
        "correlated_input": match.correlated_input,
    }


def search(
    difference: Difference,
    *,
    settings: Settings | None = None,
    model: Model | None = None,
    threads: int = 1,
    match: Match | None = None,
    clock: Stopwatch | None = None,
) -> Subtraction:
    """Detect, measure, flag and score what a difference shows. Edges, streaks and halos are added to its mask."""
    settings, model, clock = settings or Settings(), model or load_model(), clock or Stopwatch()
    paint_edges(difference.mask, max(2, round(0.8 * difference.psf.fwhm)))
    score = score_image(difference, threads=threads)
    if not np.isfinite(score.width):
        raise InputError("the difference has no usable pixels")
    d = replace(difference, error_scale=max(score.width, 0.5))
    thresholds = Thresholds(settings.threshold, settings.threshold) if settings.threshold else choose_thresholds(d)
    found, figures = find_candidates(d, score, thresholds, match)
    d = replace(d, residual_fraction=figures.pop("residual_fraction"))
    clock.lap("detect")

    real_bogus = _real_bogus(d, match, found, model)
    least_score = model.threshold if settings.min_real_bogus is None else settings.min_real_bogus
    # Where the PSF does not fit, as on two close sources, the forest must be half as doubtful.
    needed = np.where(found.flags & Flag.MISSHAPEN, (1 + least_score) / 2, least_score)
    is_real = ~found.vetoed & (real_bogus >= needed)
    order = np.argsort(~is_real, kind="stable")
    found, real_bogus, is_real = found[order], real_bogus[order], is_real[order]
    clock.lap("real_bogus")

    ra, dec = (np.full((len(found), 2), np.nan) if d.wcs is None else pixel_to_world(d.wcs, found.xy)).T
    columns = {
        "x": found.x, "y": found.y, "ra": ra, "dec": dec, "flux": found.flux, "flux_err": found.flux_err,
        "snr": found.flux / found.flux_err, "mag": _magnitudes(found.flux, d.zero_point), "real_bogus": real_bogus,
        "is_real": is_real, "flags": found.flags, "significance": found.significance, "chi2": found.chi2,
        "reference_flux": found.reference_flux,
    }  # fmt: skip

    sample = d.variance[::16, ::16][d.mask[::16, ::16] & np.uint16(MISSING) == 0]
    limit = (
        LIMIT_SIGMA
        * d.error_scale
        * float(np.sqrt(np.median(sample if sample.size else d.variance) * d.psf.noise_area))
    )
    counts = {"candidates": len(found), "real": int(is_real.sum()), **figures}
    summary: dict[str, Any] = {
        "difference_fwhm_px": d.psf.fwhm,
        "overlap": sample.size / d.mask[::16, ::16].size,
        "limiting_flux": limit,
        "limiting_mag": None if d.zero_point is None else float(_magnitudes(limit, d.zero_point)),
        "score_centre": score.centre,
        "score_width": score.width,
        "threshold": thresholds.sky,
        "threshold_on_hosts": thresholds.host,
        "residual_fraction": d.residual_fraction,
        "eta": counts["real"] / max(len(found), 1),
    }
    if match is not None:
        scale = None if d.wcs is None else 3600 * float(np.sqrt(abs(np.linalg.det(d.wcs.pixel_scale_matrix))))
        stars = int(match.science.sources.is_star.sum())
        counts |= {"stars": stars, "matched_stars": match.stars, "kernel_stamps": match.kernel_stamps}
        summary = _describe_match(match, scale) | summary | {"xi": int((~found.repaired).sum()) / max(stars, 1)}
    summary["counts"] = counts
    reasons = judge(summary, match)
    summary |= {
        "quality": "bad" if reasons else "good",
        "quality_reasons": reasons,
        "reference_id": d.reference_id,
        "real_bogus_model": model.name,
        "step_seconds": clock.seconds,
        "settings": {"threshold": settings.threshold, "min_real_bogus": least_score},
        "version": __version__,
    }
    return Subtraction(difference=d, detections=found, columns=columns, summary=summary, match=match)


def _opened(image: Any) -> Any:
    if not isinstance(image, str | Path):
        return image
    from skydiff.io.images import read_exposure

    return read_exposure(image)


def subtract(
    science: Any, reference: Any, *, settings: Settings | None = None, model: Model | None = None, threads: int = 1
) -> Subtraction:
    """Each image is a FITS file's path, an array, a `CCDData` or an `Exposure`; neither is changed.

    To subtract one reference from many images, wrap it in a `Reference` first.
    """
    clock = Stopwatch()
    if not isinstance(reference, Reference):
        reference = Reference(_opened(reference), threads=threads)
        clock.lap("reference")
    if not isinstance(science, Measured):
        from_file = isinstance(science, str | Path)
        science = measure(as_exposure(_opened(science), "science"), threads=threads)
        if from_file:
            science = science.without_raw_pixels()
        clock.lap("measure")
    difference, match = make_difference(science, reference, threads=threads, clock=clock)
    return search(difference, settings=settings, model=model, threads=threads, match=match, clock=clock)
