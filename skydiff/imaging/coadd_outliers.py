"""Finds what one image has and the median of all lacks: cosmic rays, asteroids, streaks and ghosts.

A star seen through better or worse seeing also differs from the median, and clipping it would bend the coadd's PSF.
So the tolerance grows with the median's fine structure, by as much as the image's seeing differs.
"""

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.combine import clipped_deviation
from skydiff.imaging.exposure import Image
from skydiff.imaging.kernel import smooth
from skydiff.imaging.mesh import Mesh
from skydiff.jit import jit

type Cells = NDArray[np.uint8]

SHARP_SIGMA = 4.0  # one pixel alone
SEED_SIGMA = 4.5  # smoothed over about a PSF
SPREAD_SIGMA = 1.75  # a seed spreads through neighbours above this
PSF_TOLERANCE = 0.25  # of the fine structure, for equal seeing
FLUX_TOLERANCE = 0.03
_ELECTRONS_PER_SIGMA = 8.0  # fewer than real skies have, so that photon noise is overrated whatever the gain
_BLOCK_CELLS = 32


@jit
def _bin_residual(
    image: Image, median: Image, floor: Image, structure: Image, mismatch: np.float32, limit: float,
    negative: bool, size: int, binned: Image, sharp: Cells,
) -> None:  # fmt: skip
    width = image.shape[1]
    total = np.zeros(binned.shape[1] * size, np.float32)
    excess = np.zeros(binned.shape[1] * size, np.float32)
    zero, slope, sign = np.float32(0), np.float32(mismatch), np.float32(-1 if negative else 1)
    for row in range(binned.shape[0]):
        for y in range(row * size, min((row + 1) * size, image.shape[0])):
            values, model, low, fine = image[y], median[y], floor[y], structure[y]
            for x in range(width):
                residual = values[x] - model[x]
                residual = residual if residual == residual else zero
                total[x] += residual
                over = max(residual, sign * residual) - low[x] - slope * fine[x]
                excess[x] = over if over > excess[x] else excess[x]
        for column in range(binned.shape[1]):
            cell, worst = zero, zero
            for x in range(column * size, (column + 1) * size):
                cell += total[x]
                worst = max(worst, excess[x])
                total[x] = excess[x] = zero
            binned[row, column], sharp[row, column] = cell, worst > limit


@jit
def _binomial(cells: Image) -> Image:
    """Convolve with [1, 2, 1] / 4 along both axes."""
    height, width = cells.shape
    out = np.empty_like(cells)
    line = np.zeros(width + 2, np.float32)
    for y in range(height):
        above, here, below, target = cells[max(y - 1, 0)], cells[y], cells[min(y + 1, height - 1)], out[y]
        for x in range(width):
            line[x + 1] = above[x] + here[x] + here[x] + below[x]
        for x in range(width):
            target[x] = (line[x] + line[x + 1] + line[x + 1] + line[x + 2]) * np.float32(1 / 16)
    return out


@jit
def _mark(cells: Cells, row: int, column: int, reach: int) -> None:
    for y in range(max(row - reach, 0), min(row + reach + 1, cells.shape[0])):
        for x in range(max(column - reach, 0), min(column + reach + 1, cells.shape[1])):
            cells[y, x] = 1


@jit
def _spread(score: Image, sharp: Cells) -> Cells:
    """Mark each seed, all that is joined to it above the lower threshold, and a margin."""
    height, width = score.shape
    marked = np.zeros((height, width), np.uint8)
    seen = np.zeros((height, width), np.uint8)
    pending = np.empty(height * width, np.int32)
    for y in range(height):
        for x in range(width):
            if sharp[y, x]:
                _mark(marked, y, x, 1)
            if score[y, x] < SEED_SIGMA or seen[y, x]:
                continue
            seen[y, x], pending[0], count = 1, y * width + x, 1
            while count:
                count -= 1
                row, column = pending[count] // width, pending[count] % width
                _mark(marked, row, column, 2)
                for j in range(max(row - 2, 0), min(row + 3, height)):
                    for i in range(max(column - 2, 0), min(column + 3, width)):
                        if not seen[j, i] and score[j, i] > SPREAD_SIGMA + (max(abs(j - row), abs(i - column)) > 1):
                            seen[j, i], pending[count] = 1, j * width + i
                            count += 1
    return marked


@jit
def _blank(image: Image, marked: Cells, size: int) -> int:
    count = 0
    for row in range(marked.shape[0]):
        for column in range(marked.shape[1]):
            if marked[row, column]:
                for y in range(row * size, min((row + 1) * size, image.shape[0])):
                    for x in range(column * size, min((column + 1) * size, image.shape[1])):
                        count += image[y, x] == image[y, x]
                        image[y, x] = np.nan
    return count


def _bin(image: Image, size: int) -> Image:
    out = np.zeros((-(-image.shape[0] // size), -(-image.shape[1] // size)), np.float32)
    for row in range(size):
        for column in range(size):
            part = image[row::size, column::size]
            out[: part.shape[0], : part.shape[1]] += part
    return out


def _remove_offsets(cells: Image) -> None:
    """Take out what is left of the sky: each block's median. Blocks at the far edges take their neighbour's."""
    size = min(_BLOCK_CELLS, *cells.shape)
    rows, columns = cells.shape[0] // size, cells.shape[1] // size
    blocks = cells[: rows * size, : columns * size].reshape(rows, size, columns, size)[:, ::3, :, ::3]
    offsets = np.median(blocks.transpose(0, 2, 1, 3).reshape(rows, columns, -1), axis=2)
    offsets = Mesh(offsets, (rows, columns)).median_filtered().values
    across = offsets[:, np.minimum(np.arange(cells.shape[1]) // size, columns - 1)]
    for row in range(rows):
        cells[row * size : (row + 1) * size if row < rows - 1 else None] -= across[row]


class OutlierFinder:
    """Compares sky-subtracted images, on one grid and one flux scale, with their median."""

    def __init__(self, median: Image, *, fwhm_px: float, noise: float, count: int) -> None:
        """`fwhm_px` and `noise` are those of a typical image, of which there are `count`."""
        self.cell_px = max(2, round(fwhm_px / 2))
        self._median, self._fwhm_px, self._count = median, fwhm_px, count
        light = np.nan_to_num(median)
        median_noise = np.float32(1.25 * noise / np.sqrt(count))
        width = min(2 * round(fwhm_px) + 1, min(light.shape) // 4 | 1)
        box = np.full(width, 1 / width, np.float32)
        fine = np.abs(light - smooth(light, box, 1))
        fine += smooth(fine, box, 1)
        self._structure = np.maximum(fine - 3 * median_noise, 0, out=fine)
        light = np.maximum(light - 2 * median_noise, 0, out=light)
        photons = np.sqrt(light * np.float32(noise / _ELECTRONS_PER_SIGMA) + np.float32(noise**2)) - np.float32(noise)
        self._floor = SHARP_SIGMA * photons + FLUX_TOLERANCE * light + PSF_TOLERANCE * self._structure
        starlit = np.flatnonzero(self._structure > 4 * noise)
        self._starlit = starlit[:: max(1, len(starlit) // 30_000)]
        self._binned_floor = _binomial(_bin(self._floor, self.cell_px))
        self._binned_structure = _binomial(_bin(self._structure, self.cell_px))

    def _mismatch(self, image: Image, fwhm_px: float) -> np.float32:
        """By what share of the fine structure this image's stars differ: as its seeing implies, or as they show."""
        implied = max(fwhm_px / self._fwhm_px, self._fwhm_px / fwhm_px) ** 2 - 1
        residual = image.ravel()[self._starlit] - self._median.ravel()[self._starlit]
        shares = (np.abs(residual) / self._structure.ravel()[self._starlit])[np.isfinite(residual)]
        shown = 2.5 * np.quantile(shares, 0.95) - PSF_TOLERANCE if len(shares) > 100 else 0.0
        return np.float32(max(implied, shown))

    def blank(self, image: Image, *, fwhm_px: float, noise: float) -> float:
        """Set an image's outliers to NaN, and return their share of its pixels."""
        mismatch = self._mismatch(image, fwhm_px)
        binned, sharp = np.empty_like(self._binned_floor), np.empty(self._binned_floor.shape, np.uint8)
        limit = SHARP_SIGMA * max(noise, sampled_deviation(image[::8, ::8] - self._median[::8, ::8]))
        negative = self._count > 2  # of two images, the brighter is taken to be wrong
        _bin_residual(
            image, self._median, self._floor, self._structure, mismatch, limit, negative, self.cell_px, binned, sharp
        )
        score = _binomial(binned)
        _remove_offsets(score)
        sigma = sampled_deviation(score[::4, ::4][binned[::4, ::4] != 0]) or noise
        score -= self._binned_floor
        score -= mismatch * self._binned_structure
        score /= np.float32(sigma)
        return _blank(image, _spread(score, sharp), self.cell_px) / image.size


def sampled_deviation(values: Image) -> float:
    return clipped_deviation(values.ravel()[:: max(1, values.size // 30_000) | 1])
