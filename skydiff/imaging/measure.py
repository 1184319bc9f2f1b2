"""Everything that is measured once on one image: sky, noise, defects and sources."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.imaging import defects
from skydiff.imaging.defects import HOLE, Indices
from skydiff.imaging.exposure import Exposure, Image, Mask, Vector
from skydiff.imaging.flags import FULL_WELL, UNUSABLE, Flag
from skydiff.imaging.mesh import Mesh, measure_mesh, mesh_row
from skydiff.imaging.parallel import over_rows
from skydiff.imaging.robust import robust_sigma
from skydiff.imaging.sources import FWHM_PER_SIGMA, MAX_SOURCES, Sources, find_sources
from skydiff.jit import jit

MIN_SIDE = 32
SKY_CELL = 128
LISTED_ROWS = 64
BRIGHT_SIGMA, DEAD_SIGMA = 3.5, 5.5
DEFAULT_FWHM = 3.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Measured:
    exposure: Exposure
    data: Image  # less the sky, with bad pixels and cosmic rays filled in
    mask: Mask
    sky: Mesh
    noise: Mesh
    sources: Sources
    fwhm: float  # of the stars, in pixels
    gain: float  # electrons per count
    gain_checked: bool  # whether the sky's own noise bears the gain out
    saturation: float | None
    cosmic_pixels: Indices  # flat indices
    cosmic_counts: Vector  # what was taken out of each
    halos: NDArray[np.float64]  # x, y and radius of the light around each saturated star

    @property
    def sky_level(self) -> float:
        return self.sky.median

    @property
    def noise_level(self) -> float:
        return self.noise.median

    @property
    def shape(self) -> tuple[int, int]:
        return self.sky.shape

    def without_raw_pixels(self) -> Measured:
        """The same with `data` in their place, so that their memory can be freed."""
        return replace(self, exposure=replace(self.exposure, data=self.data, mask=None))

    def cosmic_light(self, x: Vector, y: Vector, size: int) -> Vector:
        """Stamps of the counts that were taken out as cosmic rays, of which there must be some."""
        rows, columns = (np.floor(c + 0.5).astype(int)[:, None] + np.arange(size) - size // 2 for c in (y, x))
        pixels = rows[:, :, None] * self.shape[1] + columns[:, None, :]
        nearest = np.searchsorted(self.cosmic_pixels, pixels).clip(max=len(self.cosmic_pixels) - 1)
        return np.where(self.cosmic_pixels[nearest] == pixels, self.cosmic_counts[nearest], 0)


@jit
def _subtract_rows(
    raw: Image, sky: Image, noise: Image, mask: Mask, out: Image, listed: Indices, start: int, stop: int
) -> int:
    """Fill `out`, and count the pixels put in `listed`: bright ones by index, and low ones by its complement."""
    height, width = raw.shape
    level, sigma = np.empty(width, np.float32), np.empty(width, np.float32)
    kinds = np.zeros((width + 7) // 8 * 8, np.uint8)
    words, count = kinds.view(np.uint64), 0
    for y in range(start, stop):
        mesh_row(sky, y, height, level)
        mesh_row(noise, y, height, sigma)
        source, row, bits = raw[y], out[y], mask[y]
        for x in range(width):
            value = source[x] - level[x]
            hole = (bits[x] & HOLE) != 0
            row[x] = np.float32(0) if hole else value
            low = hole | (value < -np.float32(DEAD_SIGMA) * sigma[x])
            kinds[x] = np.uint8(2) if low else np.uint8(value > np.float32(BRIGHT_SIGMA) * sigma[x])
        for word in range(words.size):
            if words[word]:
                for x in range(8 * word, 8 * word + 8):
                    listed[count] = y * width + x if kinds[x] == 1 else ~(y * width + x)
                    count += kinds[x] != 0
    return count


def _subtract_sky(raw: Image, sky: Image, noise: Image, mask: Mask, threads: int) -> tuple[Image, Indices, Indices]:
    """The image less the sky, its bright pixels, and those that are masked or far below the sky."""
    data = np.empty_like(raw)

    def band(start: int, stop: int) -> Indices:
        room, parts = np.empty(LISTED_ROWS * raw.shape[1] + 1, np.int64), []
        for top in range(start, stop, LISTED_ROWS):
            count = _subtract_rows(raw, sky, noise, mask, data, room, top, min(top + LISTED_ROWS, stop))
            parts.append(room[:count].copy())
        return np.concatenate(parts)

    listed = np.concatenate(over_rows(band, len(raw), threads))
    return data, listed[listed >= 0], ~listed[listed < 0]


def _crowded_noise(raw: Image, mask: Mask) -> float | None:
    """Where sources leave no empty sky, the noise from pixel to pixel in the darkest places; elsewhere None."""
    rows = slice(None, None, max(1, raw.size // 30_000))
    runs = np.where(mask[rows] == 0, raw[rows], np.nan)[:, : raw.shape[1] // 32 * 32].reshape(-1, 32)
    runs = runs[np.isfinite(runs).all(axis=1)]
    if len(runs) < 20:
        return None
    low, high = np.percentile(runs - np.median(runs, axis=1, keepdims=True), [10, 90])
    if high < -1.25 * low:
        return None
    left, centre, right = runs[:, :-2], runs[:, 1:-1], runs[:, 2:]
    level = left + centre + right
    return robust_sigma((2 * centre - left - right)[level <= np.median(level)]) / np.sqrt(6)


def _sky_and_noise(exposure: Exposure, mask: Mask, threads: int) -> tuple[Mesh, Mesh]:
    raw = exposure.data
    step = max(1, int(np.sqrt(raw.size / 10_000)))
    sample = raw[::step, ::step]
    sample = sample[(np.abs(sample) < defects.ABSURD) & (sample != 0)]
    if sample.size >= 16:
        low, middle, high = np.percentile(sample, [5, 50, 99])
        # Zero is the sky, not a blank, in a model image, whose sources fade to it without noise.
        zero_is_blank = bool(sample.min() < 0 or low > min(0.01 * high, 0.6 * middle))
        floor = middle - max(10 * robust_sigma(sample), 0.5 * abs(middle))
        defects.mark_blanks(raw, mask, float(floor) if zero_is_blank else -np.inf, zero_is_blank)
        sky, noise = measure_mesh(raw, mask, cell=SKY_CELL, stride=4 if raw.size > 1e6 else 1, threads=threads)
        # An image without noise is given a trace of it, if it has anything else.
        typical = noise.median
        if typical <= 1e-7 * max(abs(high), abs(low)):
            typical = 1e-6 * float(np.abs(raw[mask == 0] - sky.median).max(initial=0))
        if typical > 0:
            # The ceiling keeps a galaxy from passing for noise.
            spread = np.clip(noise.median_filtered().values, 0.5 * typical, 3 * typical)
            if (between_stars := _crowded_noise(raw, mask)) and 1e-3 * typical < between_stars < 0.9 * typical:
                spread = np.full_like(spread, between_stars)
            return sky.median_filtered(), Mesh(spread, noise.shape)
    raise InputError(f"{exposure.name}: the image is blank: its pixels are all alike, masked or not numbers")


def _check_gain(claimed: float | None, sky: float, noise: float) -> tuple[float, bool]:
    """The claimed gain if the sky's noise agrees with it, else the gain that noise implies, else a guess."""
    if sky < 4 * noise:
        return claimed or 30 / noise, False
    implied = sky / noise**2
    return claimed if claimed and 0.85 < claimed / implied < 1.6 else implied, True


def _halos(mask: Mask, bright: Indices, contrast: float, fwhm: float) -> NDArray[np.float64]:
    """Where each saturated star's wings, falling as radius to the -3.5, sink below the noise."""
    cores = bright[mask.ravel()[bright] & np.uint16(FULL_WELL) != 0]
    x, y, area = defects.group_pixels(cores, np.ones(len(cores)), mask.shape[1])
    radius = np.maximum(np.sqrt(area / np.pi) - 1, 0.6 * fwhm) * max(contrast, 100.0) ** (1 / 3.5)
    return np.column_stack([x, y, radius])


def measure(exposure: Exposure, *, threads: int = 1) -> Measured:
    raw = exposure.data
    if min(raw.shape) < MIN_SIDE:
        height, width = raw.shape
        raise InputError(f"{exposure.name}: {width} x {height} pixels is too small; each side needs {MIN_SIDE}")
    mask = np.zeros(raw.shape, np.uint16) if exposure.mask is None else exposure.mask & np.uint16(UNUSABLE)
    if exposure.variance is not None and (unknown := ~(exposure.variance > 0) | np.isinf(exposure.variance)).mean() < 1:
        mask[unknown] |= np.uint16(Flag.NO_DATA)
    sky, noise = _sky_and_noise(exposure, mask, threads)
    noise_rows = noise.rows()
    data, bright, low = _subtract_sky(raw, sky.rows(), noise_rows, mask, threads)
    # Among crowded stars the sky is set too high, and the valleys between them must not pass for dead pixels.
    depth = max(noise.median, -float(np.percentile(data[:: max(1, len(data) // 64), ::5], 5)) / 1.645)
    defects.mark_dead(data, mask, low, (DEAD_SIGMA - 1.5) * depth, sky.median)
    holes = low[mask.ravel()[low] & HOLE != 0]
    defects.repair(data, mask, np.concatenate([holes, defects.mark_bad_columns(data, mask, depth)]))

    saturation = defects.find_saturation(raw, bright, sky.median, noise.median, exposure.saturation)
    if saturation is not None:
        defects.mark_saturated(raw, mask, bright, sky.median + 0.9 * (saturation - sky.median))
        defects.repair(data, mask, bright[mask.ravel()[bright] == np.uint16(Flag.BLEED)])
    gain, gain_checked = _check_gain(exposure.gain, sky.median, noise.median)

    fwhm = find_sources(data, mask, bright, noise, limit=400)[1]
    # A margin on the width allows for a PSF that is more pointed than a Gaussian, or sharper in a corner.
    falloff = 0.85 * np.exp(-0.5 * (FWHM_PER_SIGMA / (0.75 * (fwhm or 2.0))) ** 2)
    defects.mark_cosmic_rays(data, mask, bright, noise_rows, gain, falloff)
    cosmic = bright[mask.ravel()[bright] == np.uint16(Flag.COSMIC_RAY)]
    before = data.ravel()[cosmic]
    defects.repair(data, mask, cosmic)

    limit = max(MAX_SOURCES, min(raw.size // 4000, 4 * MAX_SOURCES))
    sources, fwhm = find_sources(data, mask, bright, noise, fwhm=fwhm or DEFAULT_FWHM, limit=limit)
    fwhm = fwhm or DEFAULT_FWHM
    return Measured(
        exposure=exposure,
        data=data,
        mask=mask,
        sky=sky,
        noise=noise,
        sources=sources,
        fwhm=fwhm,
        gain=gain,
        gain_checked=gain_checked,
        saturation=saturation,
        cosmic_pixels=cosmic,
        cosmic_counts=(before - data.ravel()[cosmic]).astype(float),
        halos=_halos(mask, bright, (saturation or 0) / noise.median, fwhm),
    )
