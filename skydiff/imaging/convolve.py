"""Applying the kernel in FFT tiles, with the decorrelation that leaves the difference's noise white.

With T the broader image, M the sharper and K the kernel, each tile's transform is W (T - K M), where W is one over
the root of the noise power of T - K M. That is the proper difference of Zackay, Ofek and Gal-Yam (2016).
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import Flag
from skydiff.imaging.fourier import Spectrum, backward, centred_stamps, fast_length, forward, transform
from skydiff.imaging.kernel import blur_taps, smooth
from skydiff.imaging.parallel import thread_map
from skydiff.imaging.psf import Psf
from skydiff.imaging.robust import clipped_moments
from skydiff.imaging.stamps import VaryingStamp, node_grid, radii
from skydiff.jit import jit

TILE = 256
# Correlated input is whitened only down to this share of its peak power; below it, sharpening would do harm.
LEAST_POWER = 0.04
# Pixels this many sigma bright get the kernel of their own place, not that of the tile's centre.
BRIGHT_SIGMA = 12.0


@jit
def _decorrelation(kernel: Spectrum, whitening: Image, ratio: float, out: Image) -> None:
    """W at each frequency, one at zero. `ratio` is the noise power of M over that of T."""
    share = np.float32(ratio)
    norm = np.float32(np.sqrt(1 + ratio * kernel[0].real ** 2))
    for i in range(out.size):
        power = np.float32(1) + share * (kernel[i].real * kernel[i].real + kernel[i].imag * kernel[i].imag)
        out[i] = norm * whitening[i] / np.sqrt(power)


@dataclass(frozen=True, kw_only=True, eq=False)
class Filters:
    kernel: VaryingStamp
    on_science: bool  # whether the science image is the sharper, and so the one convolved
    flux_scale: VaryingStamp  # of one pixel: science counts for one reference count
    noise: tuple[float, float]  # of T and of M
    correlation: Image | None = None  # of neighbouring pixels, that is left when both inputs are taken to be white

    def whitening(self, size: tuple[int, int]) -> Image:
        if self.correlation is None:
            return np.ones((size[0], size[1] // 2 + 1), np.float32)
        power = transform(self.correlation, size).real
        power = np.hypot(np.maximum(power, 0), np.float32(LEAST_POWER) * power.max())
        return np.sqrt(power[0, 0] / power)

    def decorrelation(self, kernel: Spectrum, whitening: Image) -> Image:
        out = np.empty(kernel.shape, np.float32)
        _decorrelation(kernel.ravel(), whitening.ravel(), (self.noise[1] / self.noise[0]) ** 2, out.ravel())
        return out

    def local(self, x: Vector, y: Vector, half: int) -> tuple[tuple[int, int], Spectrum, Image]:
        """A grid that holds stamps of this half size, with K and W on it for each place."""
        side = fast_length(2 * max(half + 4, self.kernel.half + 1))
        kernels, whitening = transform(self.kernel.at(x, y), (side, side)), self.whitening((side, side))
        return (side, side), kernels, np.array([self.decorrelation(kernel, whitening) for kernel in kernels])

    def psf(self, science_psf: Psf) -> tuple[Psf, float]:
        """The difference's PSF, and the reference's share of a point source's variance."""
        x, y = node_grid(science_psf.shape, 5)
        half = max(science_psf.half, self.kernel.half) if self.on_science else science_psf.half
        size, kernels, decorrelation = self.local(x, y, half)
        spectra = transform(science_psf.at(x, y), size) * decorrelation
        if self.on_science:
            spectra *= kernels * self.flux_scale.at(x, y)
        degree = max(science_psf.degree, self.kernel.degree)
        psf = Psf.fit(x, y, centred_stamps(spectra, size, half), science_psf.shape, degree)
        shares = 1 / (1 + np.abs(kernels * (self.noise[1] / self.noise[0])) ** 2)
        share = float(np.average(shares, weights=np.abs(spectra) ** 2))
        return psf, share if self.on_science else 1 - share


@jit
def _load_tile(
    target: Image, moving: Image, mask: Mask, lacks: tuple[int, ...], gain: float, left: int, top: int, out: Image
) -> None:
    """Copy a tile of each image. Each stands in where the other has no data, and both are mirrored at the edges."""
    (height, width), (rows, columns) = mask.shape, out.shape[1:]
    first, last = max(left, 0), min(left + columns, width)
    target_lacks, moving_lacks, scale = np.uint16(lacks[0]), np.uint16(lacks[1]), np.float32(gain)
    for j in range(rows):
        y = min(max(top + j, -1 - top - j), height - 1) if top + j < height else max(2 * height - 1 - top - j, 0)
        bits, t, m = mask[y, first:last], target[y, first:last], moving[y, first:last]
        t_out, m_out = out[0, j, first - left :], out[1, j, first - left :]
        for i in range(bits.size):
            t_here, m_here = t[i], m[i]
            t_out[i] = m_here * scale if bits[i] & target_lacks else t_here
            m_out[i] = t_here / scale if bits[i] & moving_lacks else m_here
        for plane in range(2):
            row, start, stop = out[plane, j], first - left, last - left
            for i in range(start):
                row[i] = row[min(2 * start - 1 - i, stop - 1)]
            for i in range(stop, columns):
                row[i] = row[max(2 * stop - 1 - i, start)]


@jit
def _combine(target: Image, moving: Image, kernel: Image, decorrelation: Image) -> None:
    """W (T - K M), in place. The spectra come as pairs of floats, which numba vectorises and complex numbers not."""
    for i in range(decorrelation.size):
        real, imaginary, weight = 2 * i, 2 * i + 1, decorrelation[i]
        k_real, k_imaginary, m_real, m_imaginary = kernel[real], kernel[imaginary], moving[real], moving[imaginary]
        target[real] = weight * (target[real] - k_real * m_real + k_imaginary * m_imaginary)
        target[imaginary] = weight * (target[imaginary] - k_real * m_imaginary - k_imaginary * m_real)


@jit
def _follow_kernel(tile: Image, moving: Image, slopes: Image, knee: float) -> None:
    """Take off what the kernel's change across the tile does to the bright pixels of M."""
    (height, width), side = tile.shape, slopes.shape[1]
    half, level = side // 2, np.float32(knee)
    flat, by_x, by_y = tile.reshape(-1), slopes[0].reshape(-1), slopes[1].reshape(-1)
    for y in range(half, height - half):
        row, any_bright = moving[y], 0
        for x in range(width):
            any_bright |= row[x] > level
        for x in range(half, width - half if any_bright else 0):
            if row[x] > level:
                along_x = np.float32((row[x] - level) * (x - 0.5 * (width - 1)))
                along_y = np.float32((row[x] - level) * (y - 0.5 * (height - 1)))
                for j in range(side):
                    target, source = np.uint64((y - half + j) * width + x - half), np.uint64(j * side)
                    for i in range(np.uint64(side)):
                        flat[target + i] -= along_x * by_x[source + i] + along_y * by_y[source + i]


class Tiling:
    """Equal tiles whose middles cover an image, and the subtraction of any one of them."""

    def __init__(self, science: Image, reference: Image, mask: Mask, filters: Filters, fwhm: float) -> None:
        self.target, self.moving = (reference, science) if filters.on_science else (science, reference)
        self.mask, self.filters = mask, filters
        self.lacks = (Flag.NO_DATA.value, Flag.NO_REFERENCE.value)[:: -1 if filters.on_science else 1]
        self.margin = max(filters.kernel.half, int(3 * fwhm))
        most = max(TILE, 10 * self.margin) - 2 * self.margin
        counts = [-(-length // most) for length in mask.shape]
        self.step = [-(-length // count) for length, count in zip(mask.shape, counts, strict=True)]
        # A multiple of 16 transforms fastest.
        rows, columns = (16 * fast_length(-(-(step + 2 * self.margin) // 16)) for step in self.step)
        self.size = (rows, columns)
        top, left = (np.mgrid[: counts[0], : counts[1]].reshape(2, -1).T * self.step).T
        self.corners = list(zip(top.tolist(), left.tolist(), strict=True))
        self.x, self.y = left - self.margin + (columns - 1) / 2, top - self.margin + (rows - 1) / 2
        self.weights = filters.kernel.weights(self.x, self.y)
        self.spectra = transform(filters.kernel.terms, self.size).view(np.float32).reshape(self.weights.shape[1], -1)
        self.whitening = filters.whitening(self.size)
        self.slope_half = min(int(1.5 * fwhm + 1), self.margin // 2)
        self.gain = abs(float(filters.kernel.terms[0].sum())) or 1.0
        self.noise = float(np.hypot(filters.noise[0] / self.gain, filters.noise[1]))  # of the difference, in M's units

    def middle(self, index: int) -> tuple[slice, slice]:
        (top, left), (height, width) = self.corners[index], self.mask.shape
        return slice(top, min(top + self.step[0], height)), slice(left, min(left + self.step[1], width))

    def slopes(self) -> Image:
        """(tiles, 2, side, side): how the decorrelated kernel changes for a step of one pixel in x and in y."""
        kernel, x, y = self.filters.kernel, self.x, self.y
        size, _, decorrelation = self.filters.local(x, y, self.slope_half)
        changes = np.stack(
            [kernel.weights(x + 8, y) - kernel.weights(x - 8, y), kernel.weights(x, y + 8) - kernel.weights(x, y - 8)],
            1,
        )
        spectra = np.tensordot(changes / 16, transform(kernel.terms, size), 1)
        return centred_stamps(spectra * decorrelation[:, None], size, self.slope_half)

    def subtract(self, index: int, slopes: Image | None = None) -> Image:
        """The middle of one tile of W (T - K M)."""
        (top, left), margin = self.corners[index], self.margin
        pair = np.empty((2, *self.size), np.float32)
        _load_tile(self.target, self.moving, self.mask, self.lacks, self.gain, left - margin, top - margin, pair)
        target, moving = forward(pair[0]), forward(pair[1])
        kernel = self.weights[index] @ self.spectra
        decorrelation = self.filters.decorrelation(kernel.view(np.complex64), self.whitening.ravel())
        _combine(target.ravel().view(np.float32), moving.ravel().view(np.float32), kernel, decorrelation)
        tile = backward(target, self.size)
        if slopes is not None:
            _follow_kernel(tile, pair[1], slopes[index], BRIGHT_SIGMA * self.noise)
        rows, columns = self.middle(index)
        return tile[margin : margin + rows.stop - top, margin : margin + columns.stop - left]


def _near_sources(tile: Image, taps: Image) -> NDArray[np.bool_]:
    """Where a smoothed tile stands out, and around there."""
    pad = len(taps)
    blurred = smooth(np.pad(tile, pad), taps, 1)
    level, sigma = clipped_moments(blurred[pad:-pad, pad:-pad].ravel(), 3)
    return smooth((np.abs(blurred - level) > 3.7 * sigma).astype(np.float32), taps, 1)[pad:-pad, pad:-pad] > 0.01


def _noise_correlation(tiling: Tiling, reach: int) -> Image | None:
    """The correlation of neighbouring pixels on the empty sky of a few tiles; None if it is too slight to matter."""
    usable = [np.count_nonzero(tiling.mask[tiling.middle(n)][::16, ::16] == 0) for n in range(len(tiling.corners))]
    whole = np.flatnonzero(np.array(usable) >= 0.9 * max(usable))
    found, lag = [], radii(reach)
    for index in np.unique(whole[[len(whole) // 4, len(whole) // 2, 3 * len(whole) // 4]]):
        tile, region = tiling.subtract(index), tiling.middle(index)
        level, sigma = clipped_moments(tile.ravel(), 3)
        light = tiling.moving[region]
        faint = light <= max(3 * tiling.noise, float(np.median(light[::4, ::4])))
        sky = (tiling.mask[region] == 0) & (np.abs(tile - level) < 4 * sigma) & faint
        if sigma > 0:
            sky &= ~_near_sources(np.clip((tile - level) / sigma, -8, 8), blur_taps(reach / 6))
            size = (fast_length(tile.shape[0] + reach), fast_length(tile.shape[1] + reach))
            spectra = forward(np.array([(tile - level) / sigma * sky, sky], np.float32), size)
            sums = centred_stamps(spectra * spectra.conj(), size, reach) * np.prod(size)
            if sums[1].min() > 2000:
                covariance = sums[0] / sums[1]
                covariance -= covariance[lag >= reach].mean()  # what is left of the sky's level is not noise
                found.append((covariance / covariance[reach, reach], sums[1]))
    if not found:
        return None
    # The median of the tiles passes over one that holds a ghost or a streak.
    correlation = np.median([tile for tile, _ in found], axis=0)
    pairs = np.mean([count for _, count in found], axis=0) * len(found) ** 0.7

    def significant(values: Vector, samples: Vector) -> Vector:
        return values * np.clip(1 - 9 / (samples * values**2 + 1e-9), 0, 1)

    # A weak but wide correlation shows only in the mean of a ring of lags.
    ring = np.rint(2.5 * np.log(np.maximum(lag, 0.1)) + 6).astype(int)
    size_of_ring = np.maximum(np.bincount(ring.ravel()), 1)
    smooth = significant(
        np.bincount(ring.ravel(), correlation.ravel()) / size_of_ring, pairs.mean() * size_of_ring / 2
    )[ring]
    correlation = (smooth + significant(correlation - smooth, pairs)) * np.clip(
        (reach + 0.5 - lag) / (0.5 * reach), 0, 1
    )
    return correlation.astype(np.float32) if np.abs(correlation[lag > 0]).sum() > 0.04 else None


def subtract_tiles(
    science: Image, reference: Image, mask: Mask, filters: Filters, fwhm: float, *, threads: int = 1
) -> tuple[Image, Filters]:
    """The difference in the reference's units, and the filters as completed by measuring its noise."""
    tiling = Tiling(science, reference, mask, filters, fwhm)
    if (correlation := _noise_correlation(tiling, min(max(6, int(2.5 * fwhm)), tiling.margin))) is not None:
        tiling = Tiling(science, reference, mask, replace(filters, correlation=correlation), fwhm)
    slopes = tiling.slopes() if filters.kernel.degree else None
    out = np.empty_like(science)
    scales = filters.flux_scale.at(tiling.x, tiling.y).ravel()
    to_reference = -np.ones_like(scales) if filters.on_science else 1 / scales

    def fill(index: int) -> None:
        np.multiply(tiling.subtract(index, slopes), to_reference[index], out=out[tiling.middle(index)])

    thread_map(fill, range(len(tiling.corners)), threads)
    return out, tiling.filters
