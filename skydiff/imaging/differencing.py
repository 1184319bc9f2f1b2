"""The steps from a measured pair to its difference, in order."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from skydiff.astrometry.neighbours import Indices
from skydiff.astrometry.wcs import fit_wcs, pixel_grid
from skydiff.errors import InputError
from skydiff.imaging.align import Alignment, align
from skydiff.imaging.convolve import Filters, subtract_tiles
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Vector
from skydiff.imaging.flags import Flag
from skydiff.imaging.kernel import KernelFit, fit_kernel
from skydiff.imaging.measure import Measured
from skydiff.imaging.psf import Psf, measure_psf, point_like
from skydiff.imaging.reference import Reference
from skydiff.imaging.robust import robust_sigma
from skydiff.imaging.saturation import psf_from_wings, restore_saturated, star_fluxes
from skydiff.imaging.sources import FWHM_PER_SIGMA, Sources
from skydiff.imaging.stamps import VaryingStamp, spatial_terms, spread_out, supported_degree
from skydiff.imaging.timing import Stopwatch
from skydiff.imaging.variance import NoiseSource, check_gains, level_difference
from skydiff.imaging.warp import Mapping, pixel_to_world, warp_nearest

if TYPE_CHECKING:
    from astropy.wcs import WCS

MAX_CALIBRATION_STARS = 400
# How much the flux scale is expected to change from an image's centre to its edge.
SCALE_VARIATION = 0.04
# A kernel on a deep reference is the surer one, so the science image is convolved only if it is this much sharper.
SHARPER = 0.95


@dataclass(frozen=True, kw_only=True, eq=False)
class Match:
    """What was learnt about the pair on the way to its difference."""

    science: Measured
    science_psf: Psf
    alignment: Alignment
    flux_scale: VaryingStamp  # of one pixel: science counts for one reference count
    stars: int  # that gave the PSF and the flux scale
    bright_stars: int  # of those, the ones above S/N 50
    kernel_stamps: int
    reference_fwhm: float  # in science pixels
    correlated_input: bool
    saturated_stars_only: bool
    star_size_scatter: float


def _flux_scale(science: Measured, psf: Psf, stars: Sources, reference_flux: Vector, rough: float) -> VaryingStamp:
    """The ratio of the stars' PSF fluxes, as smooth as the stars allow."""
    chosen = spread_out(stars.x, stars.y, science.shape, MAX_CALIBRATION_STARS)
    stars, reference_flux = stars[chosen], reference_flux[chosen]
    with np.errstate(all="ignore"):
        ratio = np.log(star_fluxes(science, psf, stars) / reference_flux)
    stars, ratio = stars[np.isfinite(ratio)], ratio[np.isfinite(ratio)]
    if not len(stars):
        return VaryingStamp(np.full((1, 1, 1), rough, np.float32), science.shape)
    bright = np.argsort(-stars.snr)[: max(3, len(stars) // 4)]
    # The commonest ratio, since in some fields most bright stars vary.
    level = ratio[bright[np.argmax((1 / (1 + ((ratio[bright, None] - ratio) / 0.03) ** 2)).sum(axis=1))]]
    error = np.hypot(1.3 / stars.snr, np.clip(robust_sigma(ratio[bright]), 0.003, 0.03))
    best, least = np.array([level]), np.inf
    most = int(np.searchsorted([12, 40], len(stars), side="right"))
    for degree in range(supported_degree(stars.x, stars.y, science.shape, most) + 1):
        terms, offset = spatial_terms(stars.x, stars.y, science.shape, degree), ratio - level
        stiffness = np.append(0, np.full(terms.shape[1] - 1, SCALE_VARIATION**-2))
        for _ in range(4):
            weighted = terms.T / error**2 / (1 + (offset / error / 2.5) ** 2)
            solution = np.linalg.solve(weighted @ terms + np.diag(stiffness), weighted @ ratio)
            offset = ratio - terms @ solution
        if (
            cost := 6.25 * np.log1p((offset / error / 2.5) ** 2).sum() + 6 * len(solution) + stiffness @ solution**2
        ) < least:
            best, least = solution, cost
    scale = np.exp(best[0]) * np.append(1, best[1:])
    return VaryingStamp(scale.astype(np.float32).reshape(-1, 1, 1), science.shape)


def _science_stars(
    science: Measured, reference: Reference, alignment: Alignment
) -> tuple[Measured, Psf, Sources, Indices]:
    """The science image with its seeing settled, its PSF, its stars, and their rows among the reference's sources.

    The reference says which sources are stars: it is the deeper, and no cosmic ray is in both.
    """
    usable = reference.saturated_stars_only | ~science.sources.saturated[alignment.science_index]
    is_star = usable & (reference.star_flux[alignment.reference_index] > 0)
    stars, rows = science.sources[alignment.science_index[is_star]], alignment.reference_index[is_star]
    if not len(stars):
        return science, measure_psf(science), stars, rows
    if reference.saturated_stars_only:
        return *psf_from_wings(science, stars), stars, rows
    science = replace(science, fwhm=float(np.median(stars.fwhm[: max(3, len(stars) // 3)])))
    stars = replace(stars, is_star=np.abs(np.log(stars.fwhm / science.fwhm)) < 0.3)
    return science, measure_psf(science, stars[point_like(stars, science.shape)]), stars, rows


def _sides_to_convolve(
    science: Sources, reference: Sources, sigma: tuple[float, float], *, deep_reference: bool
) -> list[bool]:
    """True for the science image and False for the reference; both, if each is the sharper in some direction."""
    ratio = sigma[0] / sigma[1]
    if len(science):
        stretch = np.sqrt(np.median(science.elongation[:50]) * np.median(reference.elongation[:50]))
        if stretch > 1.08 * max(ratio, 1 / ratio):
            return [False, True]
    return [bool(ratio < (SHARPER if deep_reference else 1))]


def _target_first[T](pair: tuple[T, T], on_science: bool) -> tuple[T, T]:
    """Put a science image's and a reference's values in the order: not convolved, convolved."""
    return (pair[1], pair[0]) if on_science else pair


def _kernel_places(science: Measured, reference: Measured, alignment: Alignment, back: Mapping) -> Vector:
    """Sources to fit the kernel on, brightest first; with few that match, any that the reference has."""
    matched = science.sources[alignment.science_index]
    places = matched[~matched.saturated & ~reference.sources.saturated[alignment.reference_index]]
    if len(places) >= 12:
        return places[: max(30, int((places.snr > 12).sum()))].xy
    xy = back.points(reference.sources.xy)
    return xy[((xy > 0) & (xy < np.array(science.shape[::-1]) - 1)).all(axis=1)][:60]


def _relative_variance(measured: Measured) -> Image | None:
    """An image's variance plane in units of its typical value."""
    if (variance := measured.exposure.variance) is None:
        return None
    sample = variance[::7, ::7]
    if not (sample := sample[(sample > 0) & np.isfinite(sample)]).size:
        return None
    return np.fmin(np.fmax(variance / np.median(sample), np.float32(0.05)), np.float32(1e6))


def _refined_wcs(science: Measured, reference: Measured, mapping: Mapping) -> WCS | None:
    if reference.exposure.wcs is None:
        return science.exposure.wcs
    xy = pixel_grid(science.shape)
    ra, dec = pixel_to_world(reference.exposure.wcs, mapping.points(xy)).T
    return fit_wcs(xy, ra, dec, science.shape, degree=4)


def _halos(science: Measured, reference: Measured, back: Mapping) -> Vector:
    """Those of both images; a star saturated in both keeps the science image's."""
    halos = np.column_stack([back.points(reference.halos[:, :2]), reference.halos[:, 2] * np.sqrt(back.area)])
    near = ((halos[:, :2] > -halos[:, 2:]) & (halos[:, :2] < science.shape[::-1] + halos[:, 2:])).all(axis=1)
    return np.vstack([science.halos, halos[near]])


def make_difference(
    science: Measured, reference: Reference, *, threads: int = 1, clock: Stopwatch | None = None
) -> tuple[Difference, Match]:
    clock, ref = clock or Stopwatch(), reference.measured
    alignment = align(science, ref)
    mapping, back = alignment.mapping, alignment.mapping.inverse(ref.shape)
    wcs = _refined_wcs(science, ref, mapping)
    clock.lap("align")

    warped, mask = reference.warped(mapping, science.mask, threads=threads)
    clock.lap("warp")

    science, science_psf, stars, star_rows = _science_stars(science, reference, alignment)
    restore_saturated(science, science_psf)
    rough_scale = alignment.flux_ratio or science.noise_level / ref.noise_level
    flux_scale = _flux_scale(science, science_psf, stars, reference.star_flux[star_rows], rough_scale)
    scale = float(flux_scale.terms[0, 0, 0])
    clock.lap("psf")

    to_science, smoothing = 1 / np.sqrt(mapping.area), reference.smoothing_px(mapping)
    sigma = (science.fwhm / FWHM_PER_SIGMA, float(np.hypot(ref.fwhm / FWHM_PER_SIGMA, smoothing) * to_science))
    # The warped reference's noise as it would be if it were white; the rest is measured on the difference.
    noise = (science.noise_level, ref.noise_level / to_science)
    x, y = _kernel_places(science, ref, alignment, back).T

    terms = flux_scale.terms.ravel().astype(float)
    inverse = np.append(scale, -terms[1:]) / scale**2

    kernel_mask = mask & ~np.uint16(Flag.SATURATED) if reference.saturated_stars_only else mask

    def fit_towards(on_science: bool) -> KernelFit:
        target, moving = _target_first((science.data, warped), on_science)
        return fit_kernel(
            target, moving, kernel_mask, x, y,
            scale_terms=inverse if on_science else terms,
            noise=_target_first(noise, on_science),
            gain=_target_first((science.gain, ref.gain), on_science),
            sigma=_target_first(sigma, on_science),
        )  # fmt: skip

    choices = _sides_to_convolve(stars, ref.sources[star_rows], sigma, deep_reference=2 * scale * noise[1] < noise[0])
    on_science, fit = min(((side, fit_towards(side)) for side in choices), key=lambda pair: pair[1].misfit)
    clock.lap("kernel")

    fwhm = FWHM_PER_SIGMA * max(sigma)
    filters = Filters(
        kernel=fit.kernel, on_science=on_science, flux_scale=flux_scale, noise=_target_first(noise, on_science)
    )
    data, filters = subtract_tiles(science.data, warped, mask, filters, fwhm, threads=threads)
    psf, share = filters.psf(science_psf)
    clock.lap("difference")

    if (depth := _relative_variance(ref)) is not None:
        depth = np.maximum(warp_nearest(depth, mapping, threads=threads), np.float32(0.05))
    sources = [
        NoiseSource(
            light=science.data, noise=noise[0], gain=science.gain, gain_checked=science.gain_checked,
            share=1 - share, depth=_relative_variance(science),
        ),
        NoiseSource(
            light=warped, noise=noise[1], gain=ref.gain, gain_checked=ref.gain_checked, share=share,
            depth=depth,
        ),
    ]  # fmt: skip
    sources = check_gains(data, mask, sources, stars.xy, fwhm)
    full = 0.3 * ((ref.saturation or np.inf) - ref.sky_level) * mapping.area
    own_noise = science.noise if on_science else None
    variance, sky_variance = level_difference(
        data, mask, sources, fwhm, full=full, science_noise=own_noise, threads=threads
    )
    if not np.isfinite(sky_variance):
        raise InputError(f"{science.exposure.name}: does not overlap the usable part of {ref.exposure.name}")
    clock.lap("variance")

    difference = Difference(
        data=data,
        variance=variance,
        mask=mask,
        psf=psf,
        reference=warped,
        mapping=mapping,
        wcs=wcs,
        zero_point=ref.exposure.zero_point,
        reference_id=reference.id,
        reference_share=share,
        photon_variance=sky_variance * sources[0].share * sources[0].per_count * scale,
        stars=stars.xy[:200],
        halos=_halos(science, ref, back),
        kernel=fit.kernel,
        kernel_on_science=on_science,
        cards=science.exposure.cards,
    )
    return difference, Match(
        science=science,
        science_psf=science_psf,
        alignment=alignment,
        flux_scale=flux_scale,
        stars=len(stars),
        bright_stars=int((stars.snr > 50).sum()),
        kernel_stamps=fit.stamps,
        reference_fwhm=FWHM_PER_SIGMA * sigma[1],
        saturated_stars_only=reference.saturated_stars_only,
        star_size_scatter=reference.star_size_scatter,
        correlated_input=filters.correlation is not None,
    )
