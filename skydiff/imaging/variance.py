"""The variance of each pixel of a difference: its pattern is modelled, and its level measured."""

from dataclasses import dataclass, replace

import numpy as np

from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import FULL_WELL, MISSING
from skydiff.imaging.mesh import Mesh, measure_mesh, mesh_row
from skydiff.imaging.parallel import over_rows
from skydiff.imaging.robust import clipped_moments
from skydiff.imaging.stamps import cut
from skydiff.jit import jit

# A pixel's light counts only beyond this many sigma, so that noise on empty sky does not set its own variance.
LIGHT_FLOOR = 1.5
_MISSING, _FULL_WELL = np.uint16(MISSING), np.uint16(FULL_WELL)
_NONE = np.empty((0, 0), np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class NoiseSource:
    """One image's part in the noise of a difference, on the difference's grid."""

    light: Image  # less the sky
    noise: float  # of the sky
    gain: float
    gain_checked: bool
    share: float  # of the variance on empty sky
    depth: Image | None = None  # the image's own variance plane, over its typical value

    @property
    def per_count(self) -> float:
        """What one count adds to the variance, in units of the sky's."""
        return 1 / (self.gain * self.noise**2)


@jit
def _add_pattern(
    out: Image, light: Image, depth: Image, share: float, per_count: float, floor: float, first: bool
) -> None:
    weight, slope, level, one = np.float32(share), np.float32(per_count), np.float32(floor), np.float32(1)
    for i in range(out.size):
        photons = slope * max(light[i] - level, np.float32(0))
        # A variance plane may or may not count the sources' photons already.
        pattern = max(depth[i], min(depth[i], one) + photons) if depth.size else one + photons
        out[i] = weight * pattern + (np.float32(0) if first else out[i])


def _pattern(sources: list[NoiseSource], out: Image, rows: slice) -> None:
    for n, s in enumerate(sources):
        depth = _NONE if s.depth is None else s.depth[rows]
        floor = LIGHT_FLOOR * s.noise
        _add_pattern(out[rows].ravel(), s.light[rows].ravel(), depth.ravel(), s.share, s.per_count, floor, n == 0)


def check_gains(data: Image, mask: Mask, sources: list[NoiseSource], stars: Vector, fwhm: float) -> list[NoiseSource]:
    """Correct the gains that the sky could not check, if the difference's scatter on stars is far from theirs."""
    if all(source.gain_checked for source in sources) or not len(stars):
        return sources
    x, y, size = *stars[:300].T, 2 * int(3 * fwhm) + 1
    good = cut(mask, x, y, size, 1) == 0
    values = cut(data, x, y, size)[good]
    lights = [np.maximum(cut(source.light, x, y, size)[good], 0) for source in sources]
    level = lights[0] / sources[0].noise
    known, unknown = (
        sum(
            (
                s.share * s.per_count * light
                for s, light in zip(sources, lights, strict=True)
                if s.gain_checked == checked
            ),
            0 * level,
        )
        for checked in (True, False)
    )
    lit, dark = (level > 15) & (level < 300), level < 2
    if min(lit.sum(), dark.sum()) < 300:
        return sources
    sky = clipped_moments(values[dark], 3)[1]
    # The sky holds at least a few electrons, which bounds the photon noise.
    most = min(0.5 * s.gain * s.noise for s in sources if not s.gain_checked)
    factors = most * np.geomspace(1e-3, 1, 40)
    widths = [np.median(np.abs(values[lit]) / np.sqrt(1 + known[lit] + factor * unknown[lit])) for factor in factors]
    factor = float(factors[np.argmin(np.abs(np.array(widths) / (0.6745 * sky) - 1))])
    return (
        sources if 0.6 < factor < 1.7 else [s if s.gain_checked else replace(s, gain=s.gain / factor) for s in sources]
    )


@jit
def _level_rows(
    data: Image,
    variance: Image,
    mask: Mask,
    reference: Image,
    sky: Image,
    power: Image,
    least: float,
    full: float,
    start: int,
    stop: int,
) -> None:
    level, scale = np.empty(data.shape[1], np.float32), np.empty(data.shape[1], np.float32)
    for y in range(start, stop):
        mesh_row(sky, y, len(data), level)
        mesh_row(power, y, len(data), scale)
        row, spread, bits, static = data[y], variance[y], mask[y], reference[y]
        for x in range(row.size):
            # A saturated pixel says nothing, unless the light that saturated it is new.
            blank = (bits[x] & _MISSING != 0) | (
                (bits[x] & _FULL_WELL != 0) & (static[x] > min(np.float32(0.5) * row[x], np.float32(full)))
            )
            row[x] = np.float32(0) if blank else row[x] - level[x]
            spread[x] *= max(scale[x], np.float32(least))


def _steady(noise: Mesh, cell: int) -> Mesh:
    """Average each cell with the neighbours that agree with it, so that steps in depth stay sharp."""
    around = noise.neighbourhoods()
    alike = np.abs(around - noise.values[..., None]) <= noise.values[..., None] * 4.5 / cell
    return Mesh(((around * alike).sum(axis=-1) / alike.sum(axis=-1)).astype(np.float32), noise.shape)


def level_difference(
    data: Image,
    mask: Mask,
    sources: list[NoiseSource],
    fwhm: float,
    *,
    full: float,
    science_noise: Mesh | None = None,
    threads: int = 1,
) -> tuple[Image, float]:
    """Take what is left of the sky out of `data`, in place. Return the variance, and its usual value on empty sky.

    Saturated stars, which reach `full` in the reference, are blanked. Where the science image was the one
    convolved, give its noise: the pixels' scatter then follows the resampling of the reference, which a source's
    flux hardly feels.
    """
    variance = np.empty_like(data)
    over_rows(lambda a, b: _pattern(sources, variance, slice(a, b)), len(data), threads)
    cell = max(64, int(14 * fwhm))
    sky, noise = measure_mesh(data, mask, cell=cell, variance=variance, threads=threads)
    if not np.isfinite(noise.median):
        return variance, np.nan
    # An image less itself has no noise at all; rounding errors must not pass for sources.
    typical = max(noise.median, 1e-3 * sources[1].noise)
    level = _steady(noise, cell).values.astype(float)
    if science_noise is not None:
        steady = typical * Mesh.from_function(science_noise.at, level.shape, data.shape).values / science_noise.median
        # Up to a tenth may be the resampling's; more is a true change in depth.
        level = level * np.clip(steady / np.maximum(level, 0.5 * typical), 0.9, 1.1) ** sources[0].share
    power = Mesh((level**2).astype(np.float32), noise.shape).rows()
    sky_rows = sky.rows()
    over_rows(
        lambda a, b: _level_rows(
            data, variance, mask, sources[1].light, sky_rows, power, 0.25 * typical**2, full, a, b
        ),
        len(data),
        threads,
    )
    return variance, typical**2
