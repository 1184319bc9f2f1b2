"""The sources of one image, and which of them are stars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.columns import Columns
from skydiff.imaging.defects import Indices
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import FULL_WELL, Flag
from skydiff.imaging.mesh import Mesh
from skydiff.jit import jit

FWHM_PER_SIGMA = 2.3548
MAX_SOURCES = 2500
MIN_FWHM, MAX_SIGMA = 1.1, 8.0
_FULL_WELL = np.uint16(FULL_WELL)
_NO_DATA = np.uint16(Flag.NO_DATA)


@dataclass(frozen=True, kw_only=True, eq=False)
class Sources(Columns):
    """Columns, brightest first. Shapes and fluxes are those of a matched Gaussian, which misses a PSF's wings."""

    flux: Vector
    snr: Vector
    fwhm: Vector
    elongation: Vector
    saturated: NDArray[np.bool_]
    is_star: NDArray[np.bool_]


@jit
def _smoothed(data: Image, y: int, x: int) -> float:
    return (
        data[y - 1, x - 1] + data[y - 1, x + 1] + data[y + 1, x - 1] + data[y + 1, x + 1] + 4 * data[y, x]
        + 2 * (data[y - 1, x] + data[y + 1, x] + data[y, x - 1] + data[y, x + 1])
    ) / 16  # fmt: skip


@jit
def _peak_heights(data: Image, bright: Indices) -> Vector:
    """The smoothed value at each bright pixel that is a local maximum, and zero at the others."""
    height, width = data.shape
    heights = np.zeros(bright.size)
    for place, index in enumerate(bright):
        y, x = divmod(index, width)
        if not (2 <= y < height - 2 and 2 <= x < width - 2):
            continue
        value, highest = data[y, x], True
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
            if value < data[y - down, x - across] or value <= data[y + down, x + across]:
                highest = False
                break
        if highest:
            heights[place] = _smoothed(data, y, x)
    return heights


@jit
def _adaptive_moments(data: Image, mask: Mask, peaks: Indices, start_sigma: float) -> Vector:
    """For each peak, a round Gaussian's x, y, flux and sigma, then elongation and the mask bits under its core.

    A source whose fit wanders off, or that a brighter one already covers, has sigma zero.
    """
    height, width = data.shape
    found = np.zeros((peaks.size, 6))
    along_x = np.empty(int(7 * MAX_SIGMA) + 4, np.float32)
    claimed = np.zeros((height // 2 + 2, width // 2 + 2), np.bool_)
    for place, index in enumerate(peaks):
        row, column = divmod(index, width)
        x, y, sigma, settled = float(column), float(row), start_sigma, False
        total = xx = yy = xy = 0.0
        for _ in range(12):
            if claimed[int(y) // 2, int(x) // 2]:
                break
            left, right = max(int(x - 3.2 * sigma), 0), min(int(x + 3.2 * sigma) + 2, width)
            steepness = -0.5 / sigma**2
            for i in range(right - left):
                along_x[i] = np.exp(steepness * (left + i - x) ** 2)
            total = sum_x = sum_y = xx = yy = xy = 0.0
            for j in range(max(int(y - 3.2 * sigma), 0), min(int(y + 3.2 * sigma) + 2, height)):
                line = first = second = 0.0
                for i in range(right - left):
                    value, dx = data[j, left + i] * along_x[i], left + i - x
                    line += value
                    first += value * dx
                    second += value * dx * dx
                dy = j - y
                weight = np.exp(steepness * dy * dy)
                total += weight * line
                sum_x += weight * first
                sum_y += weight * line * dy
                xx += weight * second
                yy += weight * line * dy * dy
                xy += weight * first * dy
            if total <= 0:
                break
            shift_x, shift_y = sum_x / total, sum_y / total
            xx, yy, xy = xx / total - shift_x**2, yy / total - shift_y**2, xy / total - shift_x * shift_y
            # The step that is exact for a Gaussian source.
            share = min(max(0.5 * (xx + yy) / sigma**2, 0.15), 0.75)
            x, y = x + shift_x / (1 - share), y + shift_y / (1 - share)
            growth = np.sqrt(share / (1 - share))
            if np.hypot(x - column, y - row) > 1.5 + sigma or not (0 <= x < width - 1 and 0 <= y < height - 1):
                break
            if abs(growth - 1) < 0.01 and abs(shift_x) + abs(shift_y) < 0.02 * sigma:
                settled = True
                break
            sigma *= growth
            if not 0.3 < sigma < MAX_SIGMA:
                break
        if settled:
            bits, reach = np.uint16(0), int(1.5 * sigma + 1)
            for j in range(int(y + 0.5) - reach, int(y + 0.5) + reach + 1):
                for i in range(int(x + 0.5) - reach, int(x + 0.5) + reach + 1):
                    inside = 0 <= j < height and 0 <= i < width
                    bits |= mask[j, i] if inside else _NO_DATA
                    if inside and (i - x) ** 2 + (j - y) ** 2 < (0.7 * sigma + 0.8) ** 2:
                        claimed[j // 2, i // 2] = True
            stretch = min(2 * np.hypot(xx - yy, 2 * xy) / (xx + yy), 0.95)
            out = found[place]
            out[0], out[1], out[2], out[3] = x, y, 2 * total, sigma
            out[4], out[5] = np.sqrt((1 + stretch) / (1 - stretch)), float(bits)
    return found


def _stellar_locus(fwhm: Vector, elongation: Vector, snr: Vector, usable: NDArray[np.bool_]) -> float | None:
    """The smallest size at which bright sources share one shape; galaxies are larger, and differ in both."""
    for least_snr, enough in ((40, 12), (15, 3), (0, 1)):
        if (chosen := np.flatnonzero(usable & (snr > least_snr))[:400]).size >= enough:
            break
    else:
        return None
    size, shape, weight = np.log(fwhm[chosen]), np.log(elongation[chosen]), np.minimum(snr[chosen], 200)
    near = (np.abs(size[:, None] - size) < 0.08) & (np.abs(shape[:, None] - shape) < 0.08)
    support = near @ weight
    # Cosmic rays gather at the smallest sizes too, so stars must be the more plain to see there.
    sharp = fwhm[chosen] < 2.2
    support *= np.where(sharp & (near.sum(axis=1) == 1), 0.3, 1)
    smallest = size[support >= np.where(sharp, 0.7, 0.3) * support.max()].min()
    peak = np.argmax(np.where(size < smallest + 0.16, support, 0))
    return float(np.exp(np.median(size[near[peak]])))


def find_sources(
    data: Image, mask: Mask, bright: Indices, noise: Mesh, *, fwhm: float = 3.0, limit: int = MAX_SOURCES
) -> tuple[Sources, float | None]:
    """The brightest sources, and the FWHM of the stars among them. `fwhm` is where each fit starts."""
    heights = _peak_heights(data, bright)
    peaks = np.flatnonzero(heights > 1.8 * noise.median)
    peaks = bright[peaks[np.argsort(-heights[peaks], kind="stable")]]
    # In a crowded field, saturated stars alone could fill the list.
    full = mask.ravel()[peaks] & _FULL_WELL != 0
    peaks = np.concatenate([peaks[full][: limit // 8], peaks[~full][:limit]])
    found = _adaptive_moments(data, mask, peaks, fwhm / FWHM_PER_SIGMA)
    found = found[(found[:, 3] * FWHM_PER_SIGMA > MIN_FWHM) & (found[:, 5].astype(int) & _NO_DATA == 0)]
    x, y, flux, sigma, elongation, bits = found[np.argsort(-found[:, 2], kind="stable")].T.copy()
    snr, size = flux / (noise.at(x, y) * sigma * np.sqrt(4 * np.pi)), sigma * FWHM_PER_SIGMA
    saturated = bits.astype(int) & _FULL_WELL != 0
    locus = _stellar_locus(size, elongation, snr, ~saturated)
    is_star = np.zeros(len(x), bool) if locus is None else ~saturated & (np.abs(np.log(size / locus)) < 0.25)
    sources = Sources(
        x=x, y=y, flux=flux, snr=snr, fwhm=size, elongation=elongation, saturated=saturated, is_star=is_star
    )
    return sources[snr > 4], locus
