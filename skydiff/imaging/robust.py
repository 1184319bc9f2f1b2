"""Statistics that pass over outliers."""

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.exposure import Image, Vector
from skydiff.jit import jit, jit_exact

CLIP = 3.0
# The standard deviation of a unit Gaussian clipped at CLIP.
CLIPPED_WIDTH = 0.98658
MAD_TO_SIGMA = 1.4826


def robust_sigma(values: NDArray[np.floating]) -> float:
    return MAD_TO_SIGMA * float(np.median(np.abs(values - np.median(values))))


@jit
def clipped_moments(values: Image, passes: int) -> tuple[float, float]:
    """The mean and standard deviation of the Gaussian core of the values. NaN is passed over."""
    sample = np.empty(64, np.float32)
    count = 0
    for index in range(0, values.size, values.size // 63 | 1):
        if values[index] == values[index] and count < 64:
            place = count
            while place > 0 and sample[place - 1] > values[index]:
                sample[place] = sample[place - 1]
                place -= 1
            sample[place] = values[index]
            count += 1
    if count < 8:
        return np.nan, np.nan
    mean = sample[count // 2]
    sigma = np.float32(max(sample[3 * count // 4] - sample[count // 4], 0.1 * (sample[count - 3] - sample[2])) / 1.2)
    for _ in range(passes):
        limit = np.float32(CLIP) * sigma
        kept = total = squares = np.float32(0)
        for index in range(values.size):
            offset = values[index] - mean
            inside = abs(offset) <= limit
            offset = offset if inside else np.float32(0)
            kept += np.float32(1) if inside else np.float32(0)
            total += offset
            squares += offset * offset
        mean += total / kept
        sigma = np.float32(np.sqrt(np.maximum(squares / kept - (total / kept) ** 2, 0.0)) / CLIPPED_WIDTH)
    return float(mean), float(sigma)


@jit_exact
def kth_least(values: Vector, k: int) -> float:
    """`sorted(values)[k]`, by partitioning them in place. numba takes a second to compile numpy's own."""
    low, high = 0, values.size - 1
    while low < high:
        pivot, i, j = values[k], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        low, high = i if j < k else low, j if k < i else high
    return values[k]
