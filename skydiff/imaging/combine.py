"""Per-pixel median and clipped mean of many images, a few rows at a time. NaN marks a missing value."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import IO

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.exposure import Image
from skydiff.jit import jit_exact

STRIP_BYTES = 32 << 20
CLIP_SIGMA = 3.5
_LANES = 128  # pixels sorted side by side; a hundred images' worth fits the first-level cache


class Pile:
    """Images of one shape, kept in a binary stream so that their number does not decide the memory used."""

    def __init__(self, shape: tuple[int, ...], stream: IO[bytes] | None = None) -> None:
        self.shape = shape
        self.count = 0
        self._stream = stream or io.BytesIO()
        self._row_bytes = 4 * shape[1]

    def append(self, image: Image) -> None:
        self.write(self.count, image)
        self.count += 1

    def write(self, index: int, image: Image) -> None:
        if image.shape != self.shape:
            raise ValueError(f"an image of {image.shape} does not fit a pile of {self.shape}")
        self._seek(index, 0)
        self._stream.write(np.ascontiguousarray(image, np.float32).data)

    def _seek(self, index: int, row: int) -> None:
        self._stream.seek((index * self.shape[0] + row) * self._row_bytes)

    def read(self, index: int, out: Image, first_row: int = 0) -> Image:
        """Fill `out` with the rows of one image from `first_row` on."""
        self._seek(index, first_row)
        self._stream.readinto(out.data)  # type: ignore[attr-defined]
        return out

    def __iter__(self) -> Iterator[Image]:
        """Each image overwrites the one before."""
        image = np.empty(self.shape, np.float32)
        return (self.read(index, image) for index in range(self.count))

    def strips(self) -> Iterator[tuple[slice, Image]]:
        """Yield rows, and their pixels in every image as [image, pixel]. Each strip overwrites the one before."""
        height, width = self.shape
        step = min(height, max(1, STRIP_BYTES // (self._row_bytes * self.count)))
        memory = np.empty(self.count * step * width, np.float32)
        for first in range(0, height, step):
            last = min(first + step, height)
            strip = memory[: self.count * (last - first) * width].reshape(self.count, -1)
            for index in range(self.count):
                self.read(index, strip[index], first)
            yield slice(first, last), strip


@dataclass(frozen=True, eq=False)
class Combined:
    mean: Image  # NaN where no image has a value
    variance: Image  # of the mean
    present: NDArray[np.uint16]  # how many images have a value
    kept: NDArray[np.uint16]  # how many of those were not clipped
    noise: float  # of one image of weight 1


@cache
def _sorting_network(count: int) -> NDArray[np.int32]:
    """Batcher's odd-even merge sort: the pairs to put in order. It has no branches, so it runs on vectors."""
    pairs = []
    span = 1
    while span < count:
        gap = span
        while gap:
            for start in range(gap % span, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * span) == (low + gap) // (2 * span):
                        pairs.append((low, low + gap))
            gap //= 2
        span *= 2
    return np.array(pairs, np.int32).reshape(-1, 2)


@jit_exact
def _order(lows: Image, highs: Image) -> None:
    for lane in range(len(lows)):
        a, b = lows[lane], highs[lane]
        swap = b < a
        lows[lane] = b if swap else a
        highs[lane] = a if swap else b


@jit_exact
def _median(strip: Image, network: NDArray[np.int32], middle: Image, present: NDArray[np.uint16]) -> None:
    count, size = strip.shape
    block = np.zeros((count, _LANES), np.float32)
    last = np.float32(np.inf)
    for start in range(0, size, _LANES):
        lanes = min(_LANES, size - start)
        found = present[start : start + lanes]
        for index in range(count):
            source, target = strip[index, start : start + lanes], block[index]
            for lane in range(lanes):
                finite = abs(source[lane]) < last
                target[lane] = source[lane] if finite else last
                found[lane] += finite
        for pair in range(len(network)):
            _order(block[network[pair, 0]], block[network[pair, 1]])
        for lane in range(lanes):
            n = np.int64(found[lane])
            middle[start + lane] = 0.5 * (block[(n - 1) // 2, lane] + block[n // 2, lane]) if n else np.nan


@jit_exact
def _clip(
    strip: Image, weights: Image, noise: float, mean: Image, variance: Image, kept: NDArray[np.uint16]
) -> None:  # `mean` comes in as the median
    total = np.zeros(len(mean), np.float32)
    weight = np.zeros(len(mean), np.float32)
    zero = np.float32(0)
    for index in range(len(strip)):
        values, own = strip[index], weights[index]
        limit = np.float32(CLIP_SIGMA * noise / np.sqrt(own))
        for pixel in range(len(mean)):
            offset = values[pixel] - mean[pixel]
            near = abs(offset) <= limit
            total[pixel] += own * offset if near else zero
            weight[pixel] += own if near else zero
            kept[pixel] += near
    for pixel in range(len(mean)):
        if kept[pixel]:
            mean[pixel] += total[pixel] / weight[pixel]
        variance[pixel] = noise * noise / (weight[pixel] if kept[pixel] else 1.0)


def median(pile: Pile) -> tuple[Image, NDArray[np.uint16]]:
    """The median of each pixel, and how many images have a value there."""
    middle, present = np.empty(pile.shape, np.float32), np.zeros(pile.shape, np.uint16)
    for rows, strip in pile.strips():
        _median(strip, _sorting_network(pile.count), middle[rows].ravel(), present[rows].ravel())
    return middle, present


def clipped_deviation(values: NDArray[np.floating]) -> float:
    """The standard deviation about zero of all but the outliers. Unlike a quantile, it suits whole numbers."""
    sizes = np.abs(values[np.isfinite(values)])
    if not sizes.size:
        return 0.0
    inliers = sizes[sizes <= 3 * np.quantile(sizes, 0.8)]
    return float(np.sqrt(np.mean(np.square(inliers, dtype=np.float64))))


def _scatter(pile: Pile, weights: Image) -> float:
    """The noise of an image of weight 1, from the differences of neighbours in the pile on a sample of rows."""
    rows = np.unique(np.linspace(0, pile.shape[0] - 1, 18).astype(int))
    sample = np.empty((pile.count, len(rows), pile.shape[1]), np.float32)
    for index in range(pile.count):
        for place, row in enumerate(rows):
            pile.read(index, sample[index, place], row)
    if pile.count == 1:  # neighbouring pixels stand in
        return clipped_deviation(np.diff(sample)) / np.sqrt(2)
    spread = np.sqrt(1 / weights[1:] + 1 / weights[:-1])
    with np.errstate(invalid="ignore"):
        return clipped_deviation(np.diff(sample, axis=0) / spread[:, None, None])


def clipped_mean(pile: Pile, weights: NDArray[np.floating] | None = None) -> Combined:
    """The weighted mean of the values near each pixel's median: as robust as the median, and a fifth less noisy.

    `weights` are inverse variances up to one factor, which is measured.
    """
    scaled = np.ones(pile.count, np.float32) if weights is None else (weights / np.mean(weights)).astype(np.float32)
    noise = _scatter(pile, scaled)
    mean, variance = np.empty(pile.shape, np.float32), np.empty(pile.shape, np.float32)
    present, kept = np.zeros(pile.shape, np.uint16), np.zeros(pile.shape, np.uint16)
    for rows, strip in pile.strips():
        _median(strip, _sorting_network(pile.count), mean[rows].ravel(), present[rows].ravel())
        _clip(strip, scaled, noise, mean[rows].ravel(), variance[rows].ravel(), kept[rows].ravel())
    return Combined(mean, variance, present, kept, noise)
