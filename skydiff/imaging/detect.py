"""The score image of a difference, and its peaks."""

from dataclasses import dataclass

import numpy as np

from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Vector
from skydiff.imaging.parallel import over_rows
from skydiff.imaging.robust import clipped_moments
from skydiff.jit import jit

MAX_PEAKS_PER_MPX = 5000
SAMPLE = 200_000


@dataclass(frozen=True, eq=False)
class Score:
    """The difference, correlated with the nearest separable likeness of its PSF, over its predicted noise."""

    image: Image
    centre: float
    width: float  # on empty sky; one if the variance is right


@jit
def _correlate_rows(
    data: Image, variance: Image, down: Image, across: Image, out: Image, start: int, stop: int
) -> None:
    (height, width), reach = data.shape, len(down) // 2
    padded = np.zeros(width + 2 * reach, np.float32)
    line = padded[reach : reach + width]
    for y in range(start, stop):
        # Taps go in pairs about the centre, which halves the passes over the row.
        source, weight = data[y], down[reach]
        for x in range(width):
            line[x] = weight * source[x]
        for step in range(1, reach + 1):
            below, above = data[max(y - step, 0)], data[min(y + step, height - 1)]
            low = down[reach - step] if y >= step else np.float32(0)
            high = down[reach + step] if y + step < height else np.float32(0)
            for x in range(width):
                line[x] += low * below[x] + high * above[x]
        row, spread, weight = out[y], variance[y], across[reach]
        for x in range(width):
            row[x] = weight * line[x]
        for step in range(1, reach + 1):
            below, above, low, high = (
                padded[reach - step :],
                padded[reach + step :],
                across[reach - step],
                across[reach + step],
            )
            for x in range(width):
                row[x] += low * below[x] + high * above[x]
        for x in range(width):
            row[x] /= np.sqrt(spread[x])


def score_image(difference: Difference, *, threads: int = 1) -> Score:
    d, psf = difference, difference.psf
    trim = psf.half - min(int(1.5 * psf.fwhm + 1), psf.half)
    core = psf.terms[0][trim : 2 * psf.half + 1 - trim, trim : 2 * psf.half + 1 - trim]
    left, _, right = np.linalg.svd(core)
    down, across = (np.ascontiguousarray(taps * np.sign(taps.sum())) for taps in (left[:, 0], right[0]))
    image = np.empty_like(d.data)
    over_rows(lambda a, b: _correlate_rows(d.data, d.variance, down, across, image, a, b), len(image), threads)
    step = max(1, int(np.sqrt(image.size / SAMPLE)))
    sample = image[::step, ::step][d.mask[::step, ::step] == 0]
    return Score(image, *clipped_moments(sample, 4))


@jit
def _extrema(score: Image, threshold: float, reach: int, found: Vector) -> int:
    """Count the pixels beyond the threshold that are the furthest from zero on their side within reach.

    The x, y and value of as many as fit go in `found`.
    """
    height, width = score.shape
    count, level = 0, np.float32(threshold)
    for y in range(height):
        for start in range(0, width, 128):
            run, beyond = score[y, start : start + 128], 0
            for i in range(run.size):
                beyond |= abs(run[i]) > level
            for i in range(run.size if beyond else 0):
                value, x = run[i], start + i
                highest = abs(value) > level
                for v in range(max(y - reach, 0), min(y + reach + 1, height) if highest else 0):
                    for u in range(max(x - reach, 0), min(x + reach + 1, width)):
                        rise = (score[v, u] - value) * value
                        highest &= rise < 0 or (rise == 0 and (v, u) <= (y, x))
                if highest and count < len(found):
                    found[count, 0], found[count, 1], found[count, 2] = x, y, value
                count += highest
    return count


def find_peaks(score: Score, threshold: float, fwhm: float) -> tuple[Vector, int]:
    """Rows of x, y and score, strongest first; and how many weaker ones were left out, past MAX_PEAKS_PER_MPX."""
    limit = int(MAX_PEAKS_PER_MPX * max(score.image.size / 1e6, 1))
    peaks, reach = np.empty((limit, 3)), max(1, int(0.6 * fwhm))
    while (count := _extrema(score.image, threshold, reach, peaks)) > len(peaks):
        peaks = np.empty((count, 3))
    peaks = peaks[:count]
    return peaks[np.argsort(-np.abs(peaks[:, 2]), kind="stable")[:limit]], max(len(peaks) - limit, 0)
