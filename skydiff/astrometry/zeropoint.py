"""Photometric calibration against the stars of a plate solution."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff.astrometry.growth import EDGES, crowded_errors, total_fluxes
from skydiff.astrometry.neighbours import Indices, Points, as_points, k_nearest
from skydiff.astrometry.polynomial import design, powers
from skydiff.astrometry.solution import BRIGHT_SNR, Solution, like_matched
from skydiff.astrometry.wcs import pixel_grid
from skydiff.imaging.exposure import Vector
from skydiff.imaging.measure import Measured
from skydiff.imaging.robust import MAD_TO_SIGMA

MAX_STARS = 250
MIN_STARS = 2
STARS_PER_TERM = 6
LIMIT_SIGMA = 5.0
_MAG_PER_FRACTION = 2.5 / np.log(10)


@dataclass(frozen=True, kw_only=True, eq=False)
class ZeroPoint:
    """mag = -2.5 log10(total flux) + at(x, y) + color_term * (color - color_pivot)"""

    mean: float  # over the image
    error: float  # of the mean
    rms: float  # of the stars about the fit
    stars: int
    degree: int
    coefficients: Vector  # of `powers(degree)` of x and y, each scaled to run from -1 to 1 over the image
    shape: tuple[int, int]
    color_term: float | None
    color_pivot: float | None  # the stars' median colour
    limiting_mag: float  # of a point source, at 5 sigma

    def at(self, xy: ArrayLike) -> Vector:
        return _terms(as_points(xy), self.shape, self.degree) @ self.coefficients


def _terms(xy: Points, shape: tuple[int, int], degree: int) -> NDArray[np.float64]:
    return design(2 * xy / (np.array(shape[::-1]) - 1) - 1, degree)


@dataclass(frozen=True, eq=False)
class _Surface:
    degree: int
    coefficients: Vector  # those of the extra columns come last
    residuals: Vector
    kept: NDArray[np.bool_]
    error: float


def _fit_surface(
    xy: Points, values: Vector, sigma: Vector, shape: tuple[int, int], *, max_degree: int, extra: Vector | None = None
) -> _Surface:
    """A clipped fit at the lowest degree that explains the values, and that they pin down over the whole image."""
    terms, everywhere = _terms(xy, shape, max_degree), _terms(pixel_grid(shape, 5), shape, max_degree)
    extras = np.empty((len(xy), 0)) if extra is None else extra[:, None]
    residuals = values - np.median(values)
    for _ in range(4):
        # Whatever scatter the errors do not explain is added to them all.
        spread = MAD_TO_SIGMA * np.median(np.abs(residuals))
        errors = np.sqrt(sigma**2 + max(spread**2 - np.median(sigma) ** 2, 0))
        kept, best = np.abs(residuals) < 3.5 * errors, np.inf
        for degree in range(max_degree + 1):
            size = len(powers(degree))
            columns = np.hstack([terms[:, :size], extras])
            rows = (columns / errors[:, None])[kept]
            inverse = np.linalg.pinv(rows.T @ rows)
            doubt = np.einsum("ij,jk,ik->i", everywhere[:, :size], inverse[:size, :size], everywhere[:, :size])
            if degree and (len(rows) < STARS_PER_TERM * size or doubt.max() > (1.5 * np.median(errors)) ** 2):
                break
            coefficients = inverse @ rows.T @ (values / errors)[kept]
            trial = values - columns @ coefficients
            chi2 = float(((trial / errors)[kept] ** 2).sum())
            if (information := chi2 + 1.5 * size * np.log(len(rows))) < best:
                best, surface = (
                    information,
                    _Surface(degree, coefficients, trial, kept, (errors[kept] ** -2).sum() ** -0.5),
                )
        residuals = surface.residuals
    return surface


def _calibrators(measured: Measured, solution: Solution) -> Indices:
    """Of the solution's pairs: unsaturated stars above S/N 20, isolated if enough are, from all over the image."""
    sources = measured.sources[solution.rows]
    usable = like_matched(measured.sources, solution.rows)[solution.rows]
    usable &= (sources.snr > BRIGHT_SNR) & np.isfinite(solution.stars.mag)
    if not usable.any():
        return np.flatnonzero(usable)
    fwhm = np.median(sources.fwhm[usable])
    index, distance = k_nearest(sources.xy, measured.sources.xy, 4, (EDGES[0] + 2) * fwhm)
    leak = np.append(measured.sources.flux, 0)[index[:, 1:]] / (1 + (distance[:, 1:] / fwhm / EDGES[0]) ** 6)
    alone = usable & (leak.sum(axis=1) < 0.005 * sources.flux)
    chosen = np.flatnonzero(alone if alone.sum() >= min(10, usable.sum() / 2) else usable)
    cells = (sources.xy[chosen] * 4 // measured.shape[::-1]) @ [1, 4]
    rank_in_cell = np.tril(cells[:, None] == cells).sum(axis=1)
    return np.sort(chosen[np.argsort(rank_in_cell, kind="stable")[:MAX_STARS]])


def fit_zero_point(measured: Measured, solution: Solution) -> ZeroPoint | None:
    """None if under two stars are bright, unsaturated and clean."""
    chosen = _calibrators(measured, solution)
    if len(chosen) < MIN_STARS:
        return None
    sources, stars, shape = measured.sources[solution.rows[chosen]], solution.stars[chosen], measured.shape
    width = _fit_surface(sources.xy, np.log(sources.fwhm), np.hypot(0.01, 1.5 / sources.snr), shape, max_degree=2)
    fwhm, noise = sources.fwhm * np.exp(-width.residuals), measured.noise.at(sources.x, sources.y)
    fluxes = total_fluxes(measured.data, measured.mask, sources.xy, fwhm, noise, measured.gain)
    good = np.isfinite(fluxes.total)
    if good.sum() < MIN_STARS:
        return None
    stars, xy, flux = stars[good], sources.xy[good], fluxes.total[good]
    sigma = np.hypot(_MAG_PER_FRACTION * fluxes.error[good] / flux, 0.004)
    if stars.mag_err is not None:
        sigma = np.hypot(sigma, np.nan_to_num(stars.mag_err))
    color = pivot = None
    if stars.color is not None and np.isfinite(stars.color).sum() >= 2 * STARS_PER_TERM:
        pivot = float(np.nanmedian(stars.color))
        color = np.nan_to_num(stars.color - pivot) if np.nanstd(stars.color) > 0.05 else None
    values = stars.mag + 2.5 * np.log10(flux)
    fit = _fit_surface(xy, values, sigma, shape, max_degree=3, extra=color)
    # Stars that the majority rejects stay out, however bright they are.
    kept, residuals = fit.kept, fit.residuals[fit.kept]
    xy, values, sigma, color = xy[kept], values[kept], sigma[kept], None if color is None else color[kept]
    for _ in range(2):
        # The catalogue's flux sets the weights, since the measured one would favour stars that came out too bright.
        errors = crowded_errors(residuals, sigma, 10 ** (-0.4 * stars.mag[kept]))
        fit = _fit_surface(xy, values, errors, shape, max_degree=3, extra=color)
        residuals = fit.residuals
    coefficients = fit.coefficients[: len(powers(fit.degree))]
    inset = (pixel_grid(shape, 16) * 15 + (np.array(shape[::-1]) - 1) / 2) / 16
    mean = float(np.mean(_terms(inset, shape, fit.degree) @ coefficients))
    limit = LIMIT_SIGMA * measured.noise_level * np.sqrt(fluxes.noise_area) * np.median(fwhm)
    return ZeroPoint(
        mean=mean,
        error=float(fit.error),
        rms=float(np.sqrt(np.mean(fit.residuals[fit.kept] ** 2))),
        stars=int(fit.kept.sum()),
        degree=fit.degree,
        coefficients=coefficients,
        shape=shape,
        color_term=None if color is None else float(fit.coefficients[-1]),
        color_pivot=None if color is None else pivot,
        limiting_mag=mean - 2.5 * float(np.log10(limit)),
    )
