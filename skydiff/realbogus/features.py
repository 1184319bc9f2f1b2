"""What the forest sees of a detection's science, reference and difference cutouts.

Shapes are Gauss-Hermite terms at the source's own scale. Each is divided by its error, with a tenth of the source's
S/N as a floor, so that one cut serves faint and bright sources alike. A fading source is measured as its mirror image.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff.errors import InputError
from skydiff.imaging.exposure import Image, Vector
from skydiff.jit import jit
from skydiff.realbogus.stamps import (
    CENTRE,
    ORDER,
    SIZE,
    extremes,
    hermite,
    neighbour_correlation,
    sample,
    shapelets,
    smooth,
    standardise,
)

MIN_SIZE = 21
_SOURCE = ("snr", "sign", "fwhm", "width_over_psf", "shift", "sky", "correlation")
_SHAPE = ("size", "ellipticity", "coma", "trefoil", "kurtosis", "misfit")
_PIXELS = ("chi2", "spike", "lowest", "core_share", "sharpness")
_SURROUNDINGS = ("near_low", "near_mean", "near_pair", "near_dipole", "mid_low", "mid_mean", "mid_pair", "mid_high")
_FIELD = ("line", "line_over_peak", "column", "highest", "deepest", "busy", "net_light", "missing_near")
_HOST = ("snr", "ratio", "slope", "size", "ellipticity", "brightest", "sharpness")
FEATURES = (
    *_SOURCE,
    *_SHAPE,
    *_PIXELS,
    *_SURROUNDINGS,
    *_FIELD,
    *(f"{plane}_{name}" for plane in ("science", "reference") for name in _HOST),
)
_COUNT = len(FEATURES)
_FWHM = 2.3548
_UNKNOWN = -10.0
_WIDEST_PX = 7.0
_COS, _SIN = (f(np.arange(12) * np.pi / 12) for f in (np.cos, np.sin))


def features(cutouts: ArrayLike, fwhm_px: ArrayLike | None = None) -> NDArray[np.float32]:
    """(N, len(FEATURES)) from (N, 3, rows, columns). `fwhm_px` is the difference's; None or NaN where not known."""
    cutouts = np.ascontiguousarray(cutouts, np.float32)
    if cutouts.ndim != 4 or cutouts.shape[1] != 3 or min(cutouts.shape[2:]) < MIN_SIZE:
        raise InputError(f"cutouts must be shaped (N, 3, {MIN_SIZE} or more, {MIN_SIZE} or more), not {cutouts.shape}")
    widths = np.full(len(cutouts), np.nan if fwhm_px is None else fwhm_px, float)
    # A wide PSF would fill the window, so its cutouts are binned as far as their size allows.
    binning = np.where(widths > _WIDEST_PX, np.minimum(np.rint(widths / 4), min(cutouts.shape[2:]) // MIN_SIZE), 1)
    out = np.empty((len(cutouts), _COUNT), np.float32)
    windows, bases = np.empty((4, SIZE, SIZE), np.float32), np.empty((2, ORDER, SIZE), np.float32)
    scratch: tuple[NDArray[Any], ...] = (*windows, *bases, np.zeros((ORDER, ORDER)))
    if (binning == 1).all():
        _measure(cutouts, widths, out, *scratch)
        return out
    for factor in set(binning.astype(int).tolist()):
        rows = binning == factor
        part = out[rows]
        _measure(_binned(cutouts[rows], factor), widths[rows] / factor, part, *scratch)
        out[rows] = part
    return out


def window_px(fwhm_px: float) -> int:
    """The size of cutout that is worth making for a PSF of this width."""
    return max(SIZE, 2 * int(3 * fwhm_px) + 1)


def _binned(cutouts: Image, factor: int) -> Image:
    """Blocks of pixels averaged, with the central pixel in the central block."""
    side = (min(cutouts.shape[2:]) // factor - 1) // 2 * 2 + 1
    top, left = ((size - side * factor) // 2 for size in cutouts.shape[2:])
    blocks = cutouts[..., top : top + side * factor, left : left + side * factor]
    with np.errstate(all="ignore"):
        return blocks.reshape(-1, 3, side, factor, side, factor).mean(axis=(3, 5))


@jit
def _measure(
    cutouts: Image,
    fwhm: Vector,
    out: Image,
    image: Image,
    valid: Image,
    work: Image,
    filtered: Image,
    across: Image,
    down: Image,
    terms: Vector,
) -> None:
    """Fill `out`; the arrays after it are room to work in."""
    for n in range(len(cutouts)):
        row = out[n]
        sky = standardise(cutouts[n, 2], image, valid)
        correlation = neighbour_correlation(image)
        sign = _turn_upward(image)
        known = fwhm[n] > 0
        expected = min(max(1.1 * fwhm[n] / _FWHM, 0.6), 5.0) if known else _first_guess(image, across, work, terms)
        x, y, own = _fit(image, expected, across, down, work, terms)
        sigma = expected if known else max(own, 0.7)
        hermite(x, sigma, across)
        hermite(y, sigma, down)
        shapelets(image, across, down, ORDER, work, terms)
        peak = max(terms[0, 0], 1.0)
        noise = 1 + 1.7 * max(correlation, 0.0)  # of a filtered pixel
        error = math.hypot(noise, 0.1 * peak)
        row[0], row[1], row[2] = peak / noise, sign, own * _FWHM
        row[3] = own / expected if known else _UNKNOWN
        row[4], row[5], row[6] = math.hypot(x - CENTRE, y - CENTRE) / sigma, sign * sky, correlation
        at = _shape(terms, error, row, len(_SOURCE))
        at = _pixels(image, valid, across, down, terms, x, y, sigma, row, at)
        smooth(image, min(sigma, 2.0), work, filtered)
        at = _surroundings(filtered, x, y, sigma, noise, row, at)
        at = _field(image, filtered, valid, x, y, sigma, noise, row, at)
        for plane in range(2):
            standardise(cutouts[n, plane], image, valid)
            shapelets(image, across, down, 3, work, terms)
            at = _host(image, terms, x, y, peak, row, at)


@jit
def _box_sum(image: Image, row: int, column: int, reach: int) -> np.float32:
    total = np.float32(0)
    for j in range(row - reach, row + reach + 1):
        for i in range(column - reach, column + reach + 1):
            total += image[j, i]
    return total


@jit
def _turn_upward(image: Image) -> float:
    """Negate the image if its source is negative, and return the sign that the source had."""
    if _box_sum(image, CENTRE, CENTRE, 1) + 3 * image[CENTRE, CENTRE] >= 0:
        return 1.0
    pixels = image.ravel()
    for i in range(len(pixels)):
        pixels[i] = -pixels[i]
    return -1.0


@jit
def _first_guess(image: Image, basis: Image, work: Image, terms: Vector) -> float:
    """Whichever of a narrow and a wide Gaussian finds more; a fit from the wrong one sticks on a noise peak."""
    best, most = 1.2, -np.inf
    for sigma in 1.2, 2.6:
        hermite(float(CENTRE), sigma, basis)
        shapelets(image, basis, basis, 1, work, terms)
        if terms[0, 0] > most:
            best, most = sigma, terms[0, 0]
    return best


@jit
def _fit(image: Image, sigma: float, across: Image, down: Image, work: Image, terms: Vector) -> tuple[float, ...]:
    """The position and width of the round Gaussian that fits best."""
    x = y = float(CENTRE)
    for _ in range(5):
        hermite(x, sigma, across)
        hermite(y, sigma, down)
        shapelets(image, across, down, 3, work, terms)
        peak = max(terms[0, 0], 1.0)
        dx, dy = 1.414 * terms[1, 0] / peak, 1.414 * terms[0, 1] / peak
        grow = min(max(0.707 * (terms[2, 0] + terms[0, 2]) / peak, -0.5), 0.6)
        x = min(max(x + sigma * min(max(dx, -0.7), 0.7), CENTRE - 2.5), CENTRE + 2.5)
        y = min(max(y + sigma * min(max(dy, -0.7), 0.7), CENTRE - 2.5), CENTRE + 2.5)
        sigma = min(max(sigma * math.exp(grow), 0.55), 5.0)
        if abs(dx) + abs(dy) + abs(grow) < 0.06:
            break
    return x, y, sigma


@jit
def _ellipticity(terms: Vector) -> float:
    return math.hypot(0.707 * (terms[2, 0] - terms[0, 2]), terms[1, 1])


@jit
def _shape(t: Vector, error: float, out: Image, at: int) -> int:
    coma = math.hypot(0.866 * t[3, 0] + 0.5 * t[1, 2], 0.866 * t[0, 3] + 0.5 * t[2, 1])
    trefoil = math.hypot(0.5 * t[3, 0] - 0.866 * t[1, 2], 0.5 * t[0, 3] - 0.866 * t[2, 1])
    size, ellipticity = 0.707 * (t[2, 0] + t[0, 2]), _ellipticity(t)
    kurtosis = 0.612 * (t[4, 0] + t[0, 4]) + 0.5 * t[2, 2]
    fourth = t[4, 0] ** 2 + t[3, 1] ** 2 + t[2, 2] ** 2 + t[1, 3] ** 2 + t[0, 4] ** 2 - kurtosis**2
    misfit = math.sqrt(abs(size**2 + ellipticity**2 + coma**2 + trefoil**2 + fourth))
    for i, term in enumerate((size, ellipticity, coma, trefoil, kurtosis, misfit)):
        out[at + i] = term / error
    return at + len(_SHAPE)


@jit
def _sharpness(image: Image, x: float, y: float) -> float:
    """How far the brightest central pixel stands above what a source 1.3 pixels wide allows."""
    row, column = round(y), round(x)
    for j in range(round(y) - 1, round(y) + 2):
        for i in range(round(x) - 1, round(x) + 2):
            if image[j, i] > image[row, column]:
                row, column = j, i
    sides = min(image[row, column - 1] + image[row, column + 1], image[row - 1, column] + image[row + 1, column])
    return (0.5 * image[row, column] - sides) / math.hypot(1.5, 0.1 * image[row, column])


@jit
def _pixels(
    image: Image,
    valid: Image,
    across: Image,
    down: Image,
    terms: Vector,
    x: float,
    y: float,
    sigma: float,
    out: Image,
    at: int,
) -> int:
    """Single pixels against the Gaussian."""
    reach = min(int(2.5 * sigma + 1), 8)
    amplitude = max(terms[0, 0], 1.0)
    height = amplitude / (sigma * math.sqrt(math.pi))
    chi2 = spike = lowest = light = count = 0.0
    for row in range(round(y) - reach, round(y) + reach + 1):
        for column in range(round(x) - reach, round(x) + reach + 1):
            residual = valid[row, column] * (image[row, column] - amplitude * down[0, row] * across[0, column])
            chi2 += residual * residual
            spike, lowest = max(spike, residual), min(lowest, image[row, column])
            light += image[row, column]
            count += valid[row, column]
    error = math.hypot(1, 0.08 * height)
    out[at] = (chi2 - count) / math.sqrt(2 * count + 1) / (1 + 0.003 * amplitude**2)
    out[at + 1], out[at + 2] = spike / error, lowest / error
    out[at + 3] = light / (2 * math.pi * sigma**2 * height)
    out[at + 4] = _sharpness(image, x, y)
    return at + len(_PIXELS)


@jit
def _surroundings(filtered: Image, x: float, y: float, sigma: float, noise: float, out: Image, at: int) -> int:
    """Two rings of the filtered difference: a dipole is low on one side, a streak or an arc high on two."""
    error = math.hypot(noise, 0.1 * sample(filtered, x, y))
    for ring, radius in enumerate((min(2.8 * sigma, 8.0), min(5 * sigma, 10.0))):
        low, high, pair, total, dipole = np.inf, -np.inf, -np.inf, 0.0, 0.0
        for spoke in range(len(_COS)):
            cos, sin = _COS[spoke], _SIN[spoke]
            a = sample(filtered, x + radius * cos, y + radius * sin) / error
            b = sample(filtered, x - radius * cos, y - radius * sin) / error
            low, high, pair = min(low, a, b), max(high, a, b), max(pair, min(a, b))
            total, dipole = total + a + b, max(dipole, abs(a - b))
        out[at], out[at + 1], out[at + 2] = low, total / (2 * len(_COS)), pair
        out[at + 3] = high if ring else dipole
        at += 4
    return at


@jit
def _field(
    image: Image, filtered: Image, valid: Image, x: float, y: float, sigma: float, noise: float, out: Image, at: int
) -> int:
    """The whole window: lines through the source, stronger residuals, and holes."""
    peak, start, line = max(sample(filtered, x, y), 1.0), min(3.5 * sigma, 8.0), 0.0
    for spoke in range(len(_COS)):
        cos, sin = _COS[spoke], _SIN[spoke]
        ahead = behind = 0.0
        for step in range(4):
            radius = start + step * (13 - start) / 3
            ahead += sample(filtered, x + radius * cos, y + radius * sin)
            behind += sample(filtered, x - radius * cos, y - radius * sin)
        line = max(line, (min(ahead, behind) + 0.3 * max(ahead, behind)) / 4)
    stripe = 0.0
    for across in range(-1, 2):
        upright = level = 0.0
        for along in range(SIZE):
            if abs(along - CENTRE) > start:
                upright += min(max(image[along, round(x) + across], -3), 3)
                level += min(max(image[round(y) + across, along], -3), 3)
        stripe = max(stripe, abs(upright), abs(level))
    deepest, highest = extremes(filtered)
    pixels, limit = filtered.ravel(), np.float32(3 * noise)
    busy, net, gross = np.float32(0), np.float32(0), np.float32(1)
    for i in range(len(pixels)):
        stands_out = np.float32(abs(pixels[i]) > limit)
        busy += stands_out
        net += stands_out * pixels[i]
        gross += stands_out * abs(pixels[i])
    reach = min(int(2 * sigma + 1), 7)
    out[at], out[at + 1], out[at + 2] = line / noise, line / peak, stripe / math.sqrt(SIZE - 2 * start)
    out[at + 3], out[at + 4], out[at + 5] = highest / peak, deepest / peak, busy / sigma**2
    out[at + 6], out[at + 7] = net / gross, 1 - _box_sum(valid, round(y), round(x), reach) / (2 * reach + 1) ** 2
    return at + len(_FIELD)


@jit
def _host(image: Image, terms: Vector, x: float, y: float, change: float, out: Image, at: int) -> int:
    """What the science or reference image holds at the source, against the size of the change."""
    error = math.hypot(1, 0.1 * terms[0, 0])
    out[at], out[at + 1] = terms[0, 0], terms[0, 0] / change
    out[at + 2] = math.hypot(terms[1, 0], terms[0, 1]) / change
    out[at + 3], out[at + 4] = 0.707 * (terms[2, 0] + terms[0, 2]) / error, _ellipticity(terms) / error
    out[at + 5], out[at + 6] = extremes(image)[1] / change, _sharpness(image, x, y)
    return at + len(_HOST)
