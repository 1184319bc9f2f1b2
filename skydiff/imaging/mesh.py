"""Smooth maps of sky level and noise, kept as one value for each cell of a coarse grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import UNUSABLE
from skydiff.imaging.parallel import over_rows
from skydiff.imaging.robust import clipped_moments
from skydiff.jit import jit

_UNUSABLE = np.uint16(UNUSABLE)


def _between(position: Vector, size: int, cells: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Vector]:
    """The two nearest cell centres and the second's weight. Past the outer centres the map goes on in a line."""
    place = (position + 0.5) * cells / size - 0.5
    low = np.clip(np.floor(place), 0, max(cells - 2, 0)).astype(np.intp)
    return low, np.minimum(low + 1, cells - 1), place - low


@dataclass(frozen=True, eq=False)
class Mesh:
    values: Image  # equal cells that tile the image
    shape: tuple[int, int]

    @classmethod
    def from_function(cls, function: Callable[[Vector, Vector], Any], cells: tuple[int, ...], shape: Any) -> Mesh:
        """The map that has `function(x, y)` at the centre of each cell."""
        centres = ((np.arange(count) + 0.5) * size / count - 0.5 for count, size in zip(cells, shape, strict=True))
        y, x = np.meshgrid(*centres, indexing="ij")
        return cls(function(x.ravel(), y.ravel()).reshape(cells), shape)

    def at(self, x: ArrayLike, y: ArrayLike) -> Vector:
        x0, x1, u = _between(np.asarray(x, float), self.shape[1], self.values.shape[1])
        y0, y1, v = _between(np.asarray(y, float), self.shape[0], self.values.shape[0])
        m = self.values
        return (m[y0, x0] * (1 - u) + m[y0, x1] * u) * (1 - v) + (m[y1, x0] * (1 - u) + m[y1, x1] * u) * v

    def rows(self) -> Image:
        """Each row of cells at full width, which `mesh_row` turns into any row of pixels."""
        x0, x1, u = _between(np.arange(self.shape[1], dtype=float), self.shape[1], self.values.shape[1])
        return np.ascontiguousarray(self.values[:, x0] * (1 - u) + self.values[:, x1] * u, np.float32)

    def image(self) -> Image:
        y0, y1, v = _between(np.arange(self.shape[0], dtype=float), self.shape[0], self.values.shape[0])
        rows = self.rows()
        return rows[y0] + (rows[y1] - rows[y0]) * v.astype(np.float32)[:, None]

    @property
    def median(self) -> float:
        return float(np.median(self.values))

    def neighbourhoods(self) -> Image:
        """Each cell with its eight neighbours, along a last axis. A slope goes on past the edge."""
        padded = np.pad(self.values, 1, mode="reflect", reflect_type="odd")
        return np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).reshape(*self.values.shape, 9)

    def median_filtered(self) -> Mesh:
        return Mesh(np.median(self.neighbourhoods(), axis=-1), self.shape)


@jit
def mesh_row(rows: Image, y: int, height: int, out: Image) -> None:
    cells = rows.shape[0]
    place = (y + 0.5) * cells / height - 0.5
    low = min(max(int(np.floor(place)), 0), max(cells - 2, 0))
    below, above, weight = rows[low], rows[min(low + 1, cells - 1)], np.float32(place - low)
    for x in range(out.size):
        out[x] = below[x] + (above[x] - below[x]) * weight


@jit
def _measure_cells(
    data: Image, mask: Mask, variance: Image, stride: int, level: Image, noise: Image, start: int, stop: int
) -> None:
    (height, width), (rows, columns) = data.shape, level.shape
    buffer = np.empty((height // rows + 1) * (width // columns + 1), np.float32)
    for row in range(start, stop):
        for column in range(columns):
            left, right = width * column // columns, width * (column + 1) // columns
            count = good = 0
            weight = np.float32(0)
            for y in range(height * row // rows, height * (row + 1) // rows, stride):
                pixels, bits, out = data[y, left:right], mask[y, left:right], buffer[count : count + right - left]
                for x in range(out.size):
                    usable = (bits[x] & _UNUSABLE) == 0
                    out[x] = pixels[x] if usable else np.float32(np.nan)
                    good += usable
                if variance.size:
                    spread = variance[y, left:right]
                    for x in range(out.size):
                        inverse = np.float32(1) / np.sqrt(spread[x])
                        out[x] *= inverse
                        weight += inverse
                count += out.size
            if good * 5 >= count:
                mean, sigma = clipped_moments(buffer[:count], 3)
                level[row, column] = mean * count / weight if variance.size else mean
                noise[row, column] = sigma


def _fill_gaps(values: Image) -> Image:
    """Give each cell that could not be measured the mean of its nearest measured ones."""
    while (gaps := np.isnan(values)).any() and not gaps.all():
        around = np.lib.stride_tricks.sliding_window_view(np.pad(values, 1, constant_values=np.nan), (3, 3))[gaps]
        known = (~np.isnan(around)).sum(axis=(1, 2))
        values[gaps] = np.where(known > 0, np.nansum(around, axis=(1, 2)) / np.maximum(known, 1), np.nan)
    return values


def measure_mesh(
    data: Image, mask: Mask, *, cell: int, variance: Image | None = None, stride: int = 1, threads: int = 1
) -> tuple[Mesh, Mesh]:
    """The clipped mean and noise of each cell, from every `stride`th row; all NaN if no cell has enough pixels.

    Given a `variance`, the noise is in units of its square root.
    """
    shape = (data.shape[0], data.shape[1])
    level, noise = np.full((2, *(max(1, round(size / cell)) for size in shape)), np.nan, np.float32)
    spread = np.empty((0, 0), np.float32) if variance is None else variance
    over_rows(lambda a, b: _measure_cells(data, mask, spread, stride, level, noise, a, b), len(level), threads)
    return Mesh(_fill_gaps(level), shape), Mesh(_fill_gaps(noise), shape)
