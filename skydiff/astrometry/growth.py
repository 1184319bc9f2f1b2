"""The total flux of stars: a small aperture on each, and one curve of growth for all."""

from dataclasses import dataclass

import numpy as np
import sep
from numpy.typing import NDArray

from skydiff.astrometry.neighbours import Points
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.robust import MAD_TO_SIGMA

# Radii, in FWHM: the aperture, the rings that follow the wings, and the end of the ring that gives the local sky.
EDGES = np.array([1.25, 1.5, 1.8, 2.15, 2.55, 3.0, 3.5, 4.2, 5.0, 6.0, 8.0])
AREAS = np.pi * np.diff(EDGES**2, prepend=0)
_MAX_PIXELS = 1_500_000  # in all stamps together; past it, the pixels of a wide PSF are sampled
# Crowding's error has much the same sign for all stars and does not average down, so it counts this many times over.
CROWDING_WEIGHT = 3.0


@dataclass(frozen=True, eq=False)
class Fluxes:
    total: Vector  # NaN where a bad pixel is in the aperture
    error: Vector
    noise_area: float  # 1 / sum(PSF^2), in units of FWHM^2


def total_fluxes(data: Image, mask: Mask, xy: Points, fwhm: Vector, noise: Vector, gain: float) -> Fluxes:
    """Measure stars on a sky-subtracted image. Radii follow each star's `fwhm`, so all lose the same share."""
    x, y = xy.T
    aperture = sep.sum_circle(data, x, y, EDGES[0] * fwhm, subpix=0)[0]
    rings, spoilt, core = _ring_levels(data, mask, xy, fwhm, noise)
    sky, area = rings[:, -1], AREAS * fwhm[:, None] ** 2
    flux = np.where(spoilt, np.nan, aperture - sky * area[:, 0])
    flux[~(flux > 0)] = np.nan
    error = np.sqrt(noise**2 * area[:, 0] + flux / gain)
    good = np.isfinite(flux)
    if not good.any():
        return Fluxes(flux, error, np.nan)
    shares = ((rings - sky[:, None]) * area / flux[:, None])[good, 1:-1]
    scatter = (noise[:, None] * np.sqrt(area * (1 + area / area[:, -1:])) / flux[:, None])[good, 1:-1]
    scatter = crowded_errors(shares - _robust_mean(shares, scatter)[0], scatter, flux[good])
    correction, noise_area = _curve_of_growth(*_robust_mean(shares, scatter))
    if core is not None:
        # Rings count whole pixels and the aperture parts of pixels, which leaves a little light between them.
        gap, doubt = ((core - aperture) / flux)[good, None], (error / flux)[good, None]
        correction += float(_robust_mean(gap, np.hypot(doubt, 0.02))[0][0])
    return Fluxes(flux * correction, error * correction, noise_area)


def crowded_errors(residuals: Vector, errors: Vector, flux: Vector) -> Vector:
    """Relative errors, with a row for each star, widened so that the stars which crowding biases have little say.

    Neighbours put the local sky off by so many counts whatever the star's flux. So scatter that the brightest stars
    show too is added to all alike, and what the faint ones have beyond it is added in proportion to 1 / flux.
    """

    def unexplained(residuals: Vector, errors: Vector) -> Vector:
        seen, expected = MAD_TO_SIGMA**2 * np.median(residuals**2, axis=0), np.median(errors**2, axis=0)
        # Such an estimate of a variance is itself uncertain by this much.
        return np.maximum(seen - expected * (1 + 2.3 / np.sqrt(len(errors))), 0)

    if len(flux) < 10:
        return errors
    order, flux = np.argsort(-flux), flux.reshape(-1, *[1] * (errors.ndim - 1))
    bright, faint = order[: max(5, len(order) // 5)], order[len(order) // 2 :]
    # Not about the brightest alone, which may all be off together: a catalogue or a detector saturates there.
    residuals = residuals - np.median(residuals[order[: len(order) // 2]], axis=0)
    errors = np.sqrt(errors**2 + unexplained(residuals[bright], errors[bright]))
    counts = np.sqrt(unexplained((residuals * flux)[faint], (errors * flux)[faint]))
    return np.hypot(errors, CROWDING_WEIGHT * counts / flux)


def _ring_levels(
    data: Image, mask: Mask, xy: Points, fwhm: Vector, noise: Vector
) -> tuple[NDArray[np.float64], NDArray[np.bool_], Vector | None]:
    """The mean level in each ring of each star with neighbours clipped, and which apertures have a bad pixel.

    Last comes the sum of the pixels whose centres are in each aperture, unless the pixels were only sampled.
    """
    reach = EDGES[-1] * np.median(fwhm)
    step = int(2 * reach * np.sqrt(len(xy) / _MAX_PIXELS)) + 1
    offsets = np.arange(-int(reach / step), int(reach / step) + 1) * step
    columns, rows = (np.rint(along).astype(int)[:, None] + offsets for along in xy.T)
    across, down = (
        (pixels - along[:, None]) / fwhm[:, None] for pixels, along in zip((columns, rows), xy.T, strict=True)
    )
    square = (down**2).astype(np.float32)[:, :, None] + (across**2).astype(np.float32)[:, None, :]
    ring = np.searchsorted(EDGES**2, np.arange(8193) / 64)[np.minimum(square * 64 + 0.5, 8192).astype(np.int32)]
    flat = rows.clip(0, len(data) - 1)[:, :, None] * data.shape[1] + columns.clip(0, data.shape[1] - 1)[:, None, :]
    bad = mask.ravel()[flat] != 0
    bad |= ((rows < 0) | (rows >= len(data)))[:, :, None] | ((columns < 0) | (columns >= data.shape[1]))[:, None, :]
    spoilt = (bad & (ring == 0)).any(axis=(1, 2))
    usable = ~bad & (ring < len(EDGES))
    group = (ring + np.arange(len(xy))[:, None, None] * len(EDGES))[usable]
    values, size = data.ravel()[flat[usable]].astype(float), len(xy) * len(EDGES)
    core = np.bincount(group, values, size)[:: len(EDGES)]
    floor = np.repeat(noise, len(EDGES))
    for remaining in range(4, -1, -1):
        count = np.bincount(group, minlength=size).clip(1)
        level = np.bincount(group, values, size) / count
        if remaining:
            # A ring's own light varies with ellipticity; what is far brighter than that is a neighbour.
            limit = level + np.hypot(2 * level, 2.8 * floor)
            kept = values <= limit[group]
            values, group = values[kept], group[kept]
    return level.reshape(len(xy), -1), spoilt, core if step == 1 else None


def _robust_mean(shares: NDArray[np.float64], scatter: NDArray[np.float64]) -> tuple[Vector, Vector]:
    """The mean over stars of each ring's light, and its error. No one star may outweigh the rest."""
    scatter = np.maximum(scatter, np.sort(scatter, axis=0)[min(4, len(scatter) // 3)])
    mean = np.quantile(shares, 0.5, axis=0, weights=scatter**-2, method="inverted_cdf")
    scatter = np.hypot(scatter, 0.1 * mean)
    for _ in range(3):
        weight = scatter**-2 / (1 + ((shares - mean) / (2.5 * scatter)) ** 2) ** 2
        mean = (weight * shares).sum(axis=0) / weight.sum(axis=0)
    return mean, weight.sum(axis=0) ** -0.5


def _curve_of_growth(shares: Vector, errors: Vector) -> tuple[float, float]:
    """Total flux over aperture flux, and the noise area.

    A Moffat profile fitted to the rings stands in for them where they are noisy, and for the light beyond them.
    """
    beta, width = (grid.reshape(-1, 1) for grid in np.meshgrid(np.geomspace(2, 30, 70), np.linspace(0.6, 1.25, 40)))
    core = width**2 / (4 * (2 ** (1 / beta) - 1))
    light = np.diff(1 - (1 + EDGES**2 / core) ** (1 - beta), prepend=0, axis=1)
    # The wings reach into the sky ring, so a little of the star was taken off with the sky.
    seen = light - light[:, -1:] * AREAS / AREAS[-1]
    models = seen[:, 1:-1] / seen[:, :1]
    misfit = (((models - shares) / np.hypot(errors, 0.05 * shares)) ** 2).sum(axis=1)
    best = np.argmin(misfit + (((width - 0.92) / 0.1) ** 2 + (np.log(beta / 3.5) / 0.7) ** 2).ravel())
    doubt = (0.3 * models[best] + 0.001) ** 2
    correction = 1 / seen[best, 0] + ((shares - models[best]) * doubt / (doubt + errors**2)).sum()
    return float(correction), float((np.pi * core * (2 * beta - 1) / (beta - 1) ** 2)[best, 0])
