"""Giving saturated stars their cores back, so that a kernel spreads the right amount of light around them."""

from dataclasses import replace

import numpy as np

from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import FULL_WELL, UNUSABLE, Flag
from skydiff.imaging.measure import Measured
from skydiff.imaging.moffat import Moffat
from skydiff.imaging.photometry import fit_sources, local_stamp
from skydiff.imaging.psf import Psf
from skydiff.imaging.sources import Sources
from skydiff.imaging.stamps import LANCZOS, cut, resample
from skydiff.jit import jit

_FULL_WELL, _BLEED = np.uint16(FULL_WELL), np.uint16(Flag.BLEED)


@jit
def _draw_cores(
    data: Image, mask: Mask, terms: Image, weights: Image, table: Image, stars: Vector, level: float
) -> None:
    half = terms.shape[1] // 2
    psf, model = np.empty(terms.shape[1:], np.float32), np.empty(terms.shape[1:], np.float32)
    for n in range(len(stars)):
        x, y, flux = stars[n, 0], stars[n, 1], stars[n, 2]
        column, row = int(x + 0.5), int(y + 0.5)
        local_stamp(terms, weights[n], psf)
        resample(psf, column - x, row - y, table, model)
        for v in range(max(row - half, 0), min(row + half + 1, data.shape[0])):
            for u in range(max(column - half, 0), min(column + half + 1, data.shape[1])):
                value = flux * model[v - row + half, u - column + half]
                if mask[v, u] & _FULL_WELL and (data[v, u] >= level or mask[v, u] & _BLEED):
                    data[v, u] = max(data[v, u], value)


def psf_from_wings(measured: Measured, stars: Sources) -> tuple[Measured, Psf]:
    """The Moffat profile of the least saturated stars outside their cores, and the measurement with its width."""
    m, stars = measured, stars[np.argsort(stars.fwhm)[:7]]
    half, noise = int(np.clip(3 * stars.fwhm[0], 9, 32)), m.noise_level
    level = 0.9 * ((m.saturation or np.inf) - m.sky_level) / noise
    shapes = []
    for stamp, fwhm in zip(cut(m.data, stars.x, stars.y, 2 * half + 1) / noise, stars.fwhm, strict=True):
        weights = (stamp < level) / (1 + np.abs(stamp) / (m.gain * noise) + (0.01 * stamp) ** 2)
        shapes.append(Moffat.round(0.6 * fwhm, 3 * stamp.max()).fitted(stamp, weights, steps=80).parameters[1:5])
    moffat = Moffat(np.array([0, *np.median(shapes, axis=0), 0, 0, 0]))
    psf = Psf((moffat.stamp(half) / moffat.flux)[None].astype(np.float32), m.shape)
    return replace(m, fwhm=1.1 * psf.fwhm), psf


def star_fluxes(measured: Measured, psf: Psf, stars: Sources) -> Vector:
    """PSF fluxes, for which a restored core counts as data."""
    unusable = UNUSABLE & ~Flag.SATURATED
    return fit_sources(measured.data, None, measured.mask, psf, stars.x, stars.y, unusable=unusable).flux


def restore_saturated(measured: Measured, psf: Psf) -> None:
    """Raise the saturated pixels of `measured.data` to the PSF that fits their star's wings. They stay masked."""
    m = measured
    if m.saturation is None or not len(m.halos):
        return
    x, y = m.halos[:, :2].T
    fits = fit_sources(m.data, None, m.mask, psf, x, y, recentre=True, local_sky=False, radius_fwhm=3.2)
    stars = np.column_stack([fits.xy, fits.flux])[fits.flux > 0]
    level = 0.8 * (m.saturation - m.sky_level)
    _draw_cores(m.data, m.mask, psf.terms, psf.weights(*stars[:, :2].T), LANCZOS, stars, level)
