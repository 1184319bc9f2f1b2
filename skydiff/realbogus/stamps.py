"""Measurements of one small image. None depends on its units, its sky level or missing pixels."""

import math

import numpy as np

from skydiff.imaging.exposure import Image, Vector
from skydiff.jit import jit

SIZE = 31  # of the window that is measured
CENTRE = SIZE // 2
ORDER = 5  # Gauss-Hermite terms along each axis
# Each pixel's weight in the sky and the noise. A wide source fills the middle, which counts only if nothing else does.
_OUTSKIRTS = np.where(np.hypot(*(np.indices((SIZE, SIZE)) - CENTRE)) > 7.5, 1, 0.001).astype(np.float32).ravel()


@jit
def _clear(pixels: Image) -> None:
    for i in range(len(pixels)):
        pixels[i] = 0


@jit
def standardise(cutout: Image, out: Image, valid: Image) -> float | np.float32:
    """Put the cutout's middle into `out`, less its sky and over its noise, with 0 in both where there is no data.

    Returns the sky in units of the noise.
    """
    pixels, good = out.ravel(), valid.ravel()
    _clear(pixels)
    top, left = cutout.shape[0] // 2 - CENTRE, cutout.shape[1] // 2 - CENTRE
    first, last = max(0, -left), min(SIZE, cutout.shape[1] - left)
    for row in range(max(0, -top), min(SIZE, cutout.shape[0] - top)):
        for column in range(np.uint64(first), np.uint64(last)):  # unsigned, so that no index is checked for wrapping
            out[np.uint64(row), column] = cutout[np.uint64(row + top), column + np.uint64(left)]
    for i in range(len(pixels)):
        value = pixels[i]
        known = (value != 0) & (abs(value) < np.float32(1e30))  # an exact zero is a filled hole
        pixels[i], good[i] = value if known else np.float32(0), np.float32(known)
    mean, spread = _clipped(pixels, good, np.float32(0), np.float32(np.inf))[0], np.float32(1e31)
    for _ in range(7):
        before = spread
        mean, spread = _clipped(pixels, good, mean, np.float32(3.2) * spread)
        if spread > 0.85 * before:
            break
    if not spread > 1e-30:
        _clear(pixels)
        _clear(good)
        return 0.0
    scale = np.float32(1) / (np.float32(1.27) * spread)
    for i in range(len(pixels)):
        value = (pixels[i] - mean) * scale
        pixels[i] = (value if abs(value) < np.float32(1e7) else np.float32(1e7)) * good[i]
    return mean * scale


@jit
def _clipped(pixels: Image, good: Image, centre: np.float32, limit: np.float32) -> tuple[np.float32, np.float32]:
    """The mean of the pixels within `limit` of `centre`, and their mean distance from `centre`."""
    count = total = distance = np.float32(0)
    for i in range(len(pixels)):
        offset, weight = pixels[i] - centre, good[i] * _OUTSKIRTS[i]
        weight = weight if abs(offset) <= limit else np.float32(0)
        count += weight
        total += weight * offset
        distance += weight * abs(offset)
    count = max(count, np.float32(1e-3))
    return centre + total / count, distance / count


@jit
def neighbour_correlation(image: Image) -> float:
    """Of the noise in a standardised image."""
    pixels = image.ravel()
    product = square = np.float32(0)
    for i in range(len(pixels) - 1):
        a, b = pixels[i], pixels[i + 1]
        a = a if (abs(a) < np.float32(3)) & (abs(b) < np.float32(3)) else np.float32(0)
        product += _OUTSKIRTS[i] * a * b
        square += _OUTSKIRTS[i] * a * a
    return float(product / (square + 1e-6))


@jit
def extremes(image: Image) -> tuple[np.float32, np.float32]:
    """The lowest and the highest value, each taken as 0 if no pixel has that sign.

    Floats of one sign sort as their bits do, and integer comparisons vectorise.
    """
    bits = image.ravel().view(np.int32)
    sign = np.int32(-(2**31))
    low = high = np.int32(0)
    for i in range(len(bits)):
        low, high = max(low, np.int32(bits[i] ^ sign)), max(high, bits[i])
    return -np.int32(low).view(np.float32), np.int32(high).view(np.float32)


@jit
def hermite(centre: float, sigma: float, basis: Image) -> None:
    """Fill `basis` (ORDER, SIZE) with Gauss-Hermite functions, each with a sum of squares near 1."""
    u = -centre / sigma
    value = math.exp(-0.5 * u * u) / math.sqrt(sigma * math.sqrt(math.pi))
    step, curve = math.exp((centre - 0.5) / sigma**2), math.exp(-1 / sigma**2)
    for i in range(SIZE):
        u = (i - centre) / sigma
        g = value if abs(u) < 6 else 0.0
        basis[0, i] = g
        basis[1, i] = g * u * 1.41421356
        basis[2, i] = g * (2 * u * u - 1) * 0.70710678
        basis[3, i] = g * u * (2 * u * u - 3) * 0.57735027
        basis[4, i] = g * ((4 * u * u - 12) * u * u + 3) * 0.20412415
        value *= step
        step *= curve


@jit
def shapelets(image: Image, across: Image, down: Image, order: int, work: Image, terms: Vector) -> None:
    """terms[i, j] is the image's overlap with function i in x and j in y, for i + j below `order`."""
    for j in range(order):
        line = work[j]
        _clear(line)
        for row in range(SIZE):
            weight = down[j, row]
            if weight != 0:
                for column in range(SIZE):
                    line[column] += weight * image[row, column]
        for i in range(order - j):
            total = np.float32(0)
            for column in range(SIZE):
                total += across[i, column] * line[column]
            terms[i, j] = total


@jit
def smooth(image: Image, sigma: float, work: Image, out: Image) -> None:
    """Filter with a Gaussian that leaves white noise at unit width."""
    reach, flat, size = int(2 * sigma + 0.7), image.ravel(), SIZE * SIZE
    # Rows are filtered end to end, so a little of each side leaks into the other; only the far edges feel it.
    for source, target, stride in (flat, work.ravel(), SIZE), (work.ravel(), out.ravel(), 1):
        _clear(target)
        for tap in range(-reach, reach + 1):
            weight = np.float32(math.exp(-0.5 * (tap / sigma) ** 2) / math.sqrt(sigma * math.sqrt(math.pi)))
            move = tap * stride
            taken, given = source[max(move, 0) : size + min(move, 0)], target[max(-move, 0) : size - max(move, 0)]
            for i in range(len(given)):
                given[i] += weight * taken[i]


@jit
def sample(image: Image, x: float, y: float) -> float:
    """Bilinear; 0 off the window."""
    if not (0 <= x < SIZE - 1 and 0 <= y < SIZE - 1):
        return 0.0
    column, row = int(x), int(y)
    u, v = x - column, y - row
    low = image[row, column] * (1 - u) + image[row, column + 1] * u
    return low * (1 - v) + (image[row + 1, column] * (1 - u) + image[row + 1, column + 1] * u) * v
