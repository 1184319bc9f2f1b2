"""PSF photometry."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff.imaging.columns import Columns
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import UNUSABLE, Flag
from skydiff.imaging.psf import Psf
from skydiff.imaging.robust import clipped_moments
from skydiff.imaging.stamps import LANCZOS, copy_block, radii, resample
from skydiff.jit import jit

_UNUSABLE, _NO_DATA = np.uint16(UNUSABLE), np.uint16(Flag.NO_DATA)
# In FWHM: the radius of the fit, and the outer edge of the ring that gives the local sky.
FIT_RADIUS, SKY_RADIUS = 2.2, 4.5
# How well a PSF is known, as a share of its own value. It enters chi-squared alone.
PSF_ERROR = 0.04


@dataclass(frozen=True, eq=False)
class Fits(Columns):
    """One value for each source. Where no usable pixel lies under the PSF, the flux and its error are NaN."""

    flux: Vector
    flux_err: Vector
    sky_err: Vector  # the error if every pixel had the least variance found under the PSF
    self_weight: Vector  # the flux variance that a variance shaped like the PSF adds, for each unit of its sum
    chi2: Vector  # reduced, over the core
    masked: Vector  # the share of the PSF's weight on unusable pixels
    flags: NDArray[np.int64]  # the mask bits under the core


@jit
def _local_sky(values: Image, bits: Mask, in_ring: NDArray[np.bool_]) -> float:
    """The level in a ring, shrunk to zero unless it stands out from the ring's own noise."""
    count = 0
    for i in range(values.size):
        good = in_ring[i] & (bits[i] & _UNUSABLE == 0)
        values[i] = values[i] if good else np.float32(np.nan)
        count += good
    level, sigma = clipped_moments(values, 2)
    return level * (1 - 9 * sigma**2 / (count * level**2)) if count * level**2 > 9 * sigma**2 else 0.0


@jit
def _step(model: Image, values: Image, good: Image, side: int) -> tuple[Any, Any, Any, Any]:
    """The best flux, the model's power on good pixels, and the Gauss-Newton shift in x and y. Arrays are flat."""
    left, right, below, above = model[side - 1 :], model[side + 1 :], model, model[2 * side :]
    middle, values, good = model[side:], values[side:], good[side : good.size - side]
    power = signal = slope_x = slope_y = data_x = data_y = model_x = model_y = np.float32(0)
    for i in range(good.size):
        p, dx, dy = good[i] * middle[i], good[i] * (left[i] - right[i]), good[i] * (below[i] - above[i])
        power += p * p
        signal += p * values[i]
        slope_x += dx * dx
        slope_y += dy * dy
        data_x += dx * values[i]
        data_y += dy * values[i]
        model_x += dx * p
        model_y += dy * p
    flux = signal / power
    return flux, power, 2 * (data_x / flux - model_x) / slope_x, 2 * (data_y / flux - model_y) / slope_y


@jit
def local_stamp(terms: Image, weights: Image, out: Image) -> None:
    flat = out.reshape(-1)
    flat[:] = 0
    for term in range(len(terms)):
        source, weight = terms[term].reshape(-1), weights[term]
        for i in range(flat.size):
            flat[i] += weight * source[i]


@jit
def _fit_sources(
    data: Image,
    variance: Image,
    mask: Mask,
    unusable: int,
    terms: Image,
    weights: Image,
    table: Image,
    fwhm: float,
    reach: int,
    steps: int,
    ring: NDArray[np.bool_],
    out: Vector,
) -> None:
    """`out` has a row for each source with the columns of `Fits`; x and y are given."""
    half, side = terms.shape[1] // 2, 2 * reach + 3  # a rim of one pixel gives the model's slopes
    psf, bits = np.empty(terms.shape[1:], np.float32), np.empty((side, side), np.uint16)
    model, values = np.empty((side, side), np.float32), np.empty((side, side), np.float32)
    good, noise = np.empty((side, side), np.float32), np.empty((side, side), np.float32)
    ring_values, ring_bits = np.empty(ring.shape, np.float32), np.empty(ring.shape, np.uint16)
    # A plain difference understates a narrow PSF's slope, so each step is damped to match.
    damping, stride, leash = 1 / (1 + 1.5 / fwhm**2), 0.3 * fwhm, 0.5 + 0.5 * fwhm
    for n in range(len(out)):
        x, y = out[n, 0], out[n, 1]
        if not (-0.5 <= x < data.shape[1] - 0.5 and -0.5 <= y < data.shape[0] - 0.5):
            out[n, 7], out[n, 8] = 1.0, float(_NO_DATA)
            continue
        column, row, sky = int(x + 0.5), int(y + 0.5), 0.0
        local_stamp(terms, weights[n], psf)
        if ring.size:
            copy_block(data, column - len(ring) // 2, row - len(ring) // 2, ring_values, np.float32(0))
            copy_block(mask, column - len(ring) // 2, row - len(ring) // 2, ring_bits, _NO_DATA)
            sky = _local_sky(ring_values.reshape(-1), ring_bits.reshape(-1), ring.reshape(-1))
        copy_block(data, column - reach - 1, row - reach - 1, values, np.float32(0))
        copy_block(mask, column - reach - 1, row - reach - 1, bits, _NO_DATA)
        copy_block(variance, column - reach - 1, row - reach - 1, noise, np.float32(1))
        for j in range(side):
            for i in range(side):
                usable = min(i, j) > 0 and max(i, j) < side - 1 and not bits[j, i] & unusable
                good[j, i], values[j, i] = usable, values[j, i] - sky if usable else 0

        flux = power = 0.0
        for step in range(steps + 1):
            resample(psf, half - reach - 1 + column - x, half - reach - 1 + row - y, table, model)
            flux, power, shift_x, shift_y = _step(model.reshape(-1), values.reshape(-1), good.reshape(-1), side)
            if step == steps or not abs(shift_x) + abs(shift_y) > 0.006 * fwhm:
                break
            x = min(max(x + min(max(damping * shift_x, -stride), stride), column - leash), column + leash)
            y = min(max(y + min(max(damping * shift_y, -stride), stride), row - leash), row + leash)

        spread = cubes = chi2 = core = whole = 0.0
        least, flags, edge = np.inf, np.uint16(0), 0.2 * psf[half, half]
        for j in range(1, side - 1):
            for i in range(1, side - 1):
                p = model[j, i]
                whole += p * p
                flags |= bits[j, i] if p > edge else np.uint16(0)
                if good[j, i]:
                    spread += p * p * noise[j, i]
                    cubes += p * p * p
                    least = min(least, noise[j, i])
                    if p > 0.25 * edge:
                        chi2 += (values[j, i] - flux * p) ** 2 / (noise[j, i] + (PSF_ERROR * flux * max(p, edge)) ** 2)
                        core += 1
        out[n, 0], out[n, 1], out[n, 7], out[n, 8] = x, y, max(1 - power / whole, 0.0), float(flags)
        if power > 0:
            out[n, 2], out[n, 3], out[n, 4] = flux, np.sqrt(spread) / power, np.sqrt(least / power)
            out[n, 5], out[n, 6] = cubes / power**2, chi2 / max(core - 3, 1)


def fit_sources(
    data: Image,
    variance: Image | None,
    mask: Mask,
    psf: Psf,
    x: ArrayLike,
    y: ArrayLike,
    *,
    recentre: bool = False,
    local_sky: bool = True,
    radius_fwhm: float = FIT_RADIUS,
    unusable: Flag = UNUSABLE,
) -> Fits:
    """Fit the PSF at each place. Without a variance, errors are for a noise of one.

    Pixels have equal weights, so an error in the PSF biases bright and faint sources alike and is calibrated away.
    """
    x, y = np.atleast_1d(x).astype(float), np.atleast_1d(y).astype(float)
    out = np.full((len(x), 9), np.nan)
    out[:, 0], out[:, 1] = x, y
    spread = np.empty((0, 0), np.float32) if variance is None else variance
    reach, outer = min(int(radius_fwhm * psf.fwhm + 1), psf.half), int(SKY_RADIUS * psf.fwhm + 1)
    ring = (radii(outer) > reach + 1) & (radii(outer) <= outer) if local_sky else np.empty((0, 0), bool)
    weights, steps = psf.weights(x, y), 8 * recentre
    _fit_sources(data, spread, mask, int(unusable), psf.terms, weights, LANCZOS, psf.fwhm, reach, steps, ring, out)
    *measured, flags = out.T.copy()
    return Fits(*measured, flags.astype(np.int64))  # type: ignore[call-arg]


def forced_photometry(difference: Difference, x: ArrayLike, y: ArrayLike, *, recentre: bool = False) -> Fits:
    """PSF fluxes on a difference, with errors scaled to its measured noise."""
    d = difference
    fits = fit_sources(d.data, d.variance, d.mask, d.psf, x, y, recentre=recentre)
    return replace(fits, flux_err=fits.flux_err * d.error_scale, sky_err=fits.sky_err * d.error_scale)
