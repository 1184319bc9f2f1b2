"""What surrounds a detection: bright static light, halos, streaks and edges."""

import numpy as np
from numpy.typing import NDArray

from skydiff.astrometry.neighbours import k_nearest
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import MISSING, UNUSABLE, Flag
from skydiff.imaging.measure import Measured
from skydiff.imaging.photometry import fit_sources
from skydiff.imaging.psf import Psf
from skydiff.imaging.robust import kth_least
from skydiff.imaging.stamps import cut, cut_centred, radii
from skydiff.jit import jit

_MISSING, _STREAK, _HALO = np.uint16(MISSING), np.uint16(Flag.STREAK), np.uint16(Flag.HALO)
_EDGE = np.uint16(Flag.EDGE)
_DAMAGED = np.uint16(UNUSABLE | Flag.REFERENCE_DEFECT)
# The share of a source's light that may be left where a pixel under it had to be guessed.
DAMAGE_ERROR = 0.08
SHARP_CHI2 = 13.0
STREAK_ANGLES, STREAK_STEPS = 120, 14
_ANGLES = np.pi * np.arange(2 * STREAK_ANGLES) / STREAK_ANGLES
_COSINES, _SINES = np.cos(_ANGLES), np.sin(_ANGLES)


@jit
def _static_light(reference: Image, mask: Mask, x: Vector, y: Vector, falloff: Image, near: Image) -> Vector:
    """The most that any pixel nearby holds, by distance; and the same for damaged pixels."""
    (height, width), reach = reference.shape, len(falloff) // 2
    out = np.empty((len(x), 2))
    for n in range(len(x)):
        column, row = int(x[n] + 0.5), int(y[n] + 0.5)
        light = damaged = 0.0
        for v in range(max(row - reach, 0), min(row + reach + 1, height)):
            for u in range(max(column - reach, 0), min(column + reach + 1, width)):
                value = reference[v, u] * falloff[v - row + reach, u - column + reach]
                light = max(light, value)
                if mask[v, u] & _DAMAGED or u == 0 or v == 0 or u == width - 1 or v == height - 1:
                    damaged = max(damaged, value * near[v - row + reach, u - column + reach])
        out[n, 0], out[n, 1] = light, damaged
    return out


def static_light(difference: Difference, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """As point-source fluxes, the light that could leave a residual here, and the part of it under damaged pixels."""
    psf = difference.psf
    near = (np.minimum(psf.fwhm / np.maximum(radii(int(3.5 * psf.fwhm)), 0.1), 1) ** 3).astype(np.float32)
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    light, damaged = _static_light(difference.reference, difference.mask, x, y, near / psf.terms[0].max(), near).T
    return light, damaged


def residual_error(fraction: float, light: Vector, damaged: Vector) -> Vector:
    """The flux that the subtraction may leave, from the two values of `static_light`."""
    return np.hypot(fraction * light, DAMAGE_ERROR * damaged)


def residual_fraction(difference: Difference, score: Image, width: float) -> float:
    """The error of the subtraction as a share of a static source's flux, from what the brightest stars left."""
    d = difference
    x, y = d.stars[:60].T
    floor = 0.002 + 0.012 / np.sqrt(max(len(x), 1))
    if not len(x):
        return 2 * floor
    size = 2 * int(1.5 * d.psf.fwhm) + 1
    scores = cut(score, x, y, size) / width
    errors = width * np.sqrt(cut(d.variance, x, y, size) * d.psf.noise_area)
    light = np.maximum(static_light(d, x, y)[0], 1e-30)
    share = (np.sqrt(np.maximum(scores**2 - 6, 0)) * errors).max(axis=(1, 2)) / light
    telling = np.argsort(-light)[: max(5, int((light > 150 * errors.min(axis=(1, 2))).sum()))]
    # A variable leaves far more than most stars do, and all of one sign.
    high, low = scores.max(axis=(1, 2)), -scores.min(axis=(1, 2))
    varies = (np.minimum(high, low) < 0.15 * np.maximum(high, low)) & (
        share > 6 * np.hypot(np.percentile(share[telling], 20), floor)
    )
    share = share[telling[~varies[telling]]]
    return float(np.hypot(np.percentile(share, 70, method="lower") / 2, floor))


@jit
def _ring_width(score: Image, x: float, y: float, from_x: float, from_y: float, skip: float) -> float:
    """The width of the score on the circle about (x, y) through a point, less the arc within `skip` of that point.

    A spike or a bleed goes both ways from its star, so the point opposite counts on its own.
    """
    count = 2 * min(int(np.pi * np.hypot(from_x - x, from_y - y)) + 2, 60)
    values, used, opposite = np.empty(count), 0, 0.0
    for step in range(count):
        cosine, sine = np.cos(2 * np.pi * step / count), np.sin(2 * np.pi * step / count)
        u, v = x + (from_x - x) * cosine - (from_y - y) * sine, y + (from_x - x) * sine + (from_y - y) * cosine
        if 0 <= u < score.shape[1] - 1 and 0 <= v < score.shape[0] - 1 and np.hypot(u - from_x, v - from_y) > skip:
            values[used] = abs(score[int(v + 0.5), int(u + 0.5)])
            if abs(2 * step - count) <= 2:
                opposite = max(opposite, values[used])
            used += 1
    return max(kth_least(values[:used], 3 * used // 4) / 1.15, opposite / 2.5) if used else 0.0


@jit
def _unrest(score: Image, x: Vector, y: Vector, halos: Vector, near: NDArray[np.int64], fwhm: float) -> Vector:
    out, reach = np.zeros((len(x), 2)), int(4 * fwhm)
    around = np.empty((2 * reach + 1) ** 2)
    for n in range(len(x)):
        count, step = 0, max(1, int(fwhm / 1.5))
        for v in range(max(int(y[n]) - reach, 0), min(int(y[n]) + reach + 1, score.shape[0]), step):
            for u in range(max(int(x[n]) - reach, 0), min(int(x[n]) + reach + 1, score.shape[1]), step):
                if 4 * fwhm**2 < (u - x[n]) ** 2 + (v - y[n]) ** 2 < reach**2:
                    around[count] = abs(score[v, u])
                    count += 1
        if count:
            out[n, 0] = (kth_least(around[:count], (count - 1) // 2) + kth_least(around[:count], count // 2)) / 1.349
        for halo in near[n]:
            if halo < 0:
                continue
            distance = np.hypot(x[n] - halos[halo, 0], y[n] - halos[halo, 1])
            if distance < halos[halo, 2]:
                ring = _ring_width(score, halos[halo, 0], halos[halo, 1], x[n], y[n], 1.5 * fwhm)
                out[n, 1] = max(out[n, 1], ring, 1e-3)
    return out


def unrest(difference: Difference, score: Image, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The width of the score around each place; and on the circle about a bright star, zero outside its halo."""
    halos, xy = difference.halos, np.column_stack([x, y])
    near = np.full((len(x), 1), -1, np.int64)
    if len(halos) and len(x):
        # Small halos are found by nearness; the few largest reach further than any neighbour.
        largest = np.argsort(-halos[:, 2])[:40]
        near = np.hstack([k_nearest(xy, halos[:, :2], min(4, len(halos)))[0], np.tile(largest, (len(x), 1))])
    around, on_ring = _unrest(score, x, y, halos, near, difference.psf.fwhm).T
    return around, on_ring


@jit
def _ridges(score: Image, x: Vector, y: Vector, sign: Vector, distances: Vector, cap: float) -> Vector:
    """For the likeliest ridge through each place or ending at it: its low quartile, its angle and its significance.

    Samples count up to `cap`, so that a few bright sources in a row make no ridge.
    """
    height, width = score.shape
    out = np.zeros((len(x), 3))
    along = np.empty(2 * STREAK_STEPS)
    samples, sums = np.zeros((len(_ANGLES), STREAK_STEPS)), np.empty(len(_ANGLES))
    for n in range(len(x)):
        for a in range(len(_ANGLES)):
            total = 0.0
            for step in range(STREAK_STEPS):
                u, v = int(x[n] + 0.5 + distances[step] * _COSINES[a]), int(y[n] + 0.5 + distances[step] * _SINES[a])
                samples[a, step] = sign[n] * score[v, u] if 0 <= u < width and 0 <= v < height else 0.0
                total += min(max(samples[a, step], -cap), cap)
            sums[a] = total / STREAK_STEPS
        best, two_sided = 0, False
        for a in range(len(_ANGLES)):
            # A bright blob or ring raises every direction; only what stands above the sides is a ridge.
            sides = 0.5 * max(sums[a - 15] + sums[(a + 15) % len(sums)], 0.0)
            one = (sums[a] - sides) * np.sqrt(STREAK_STEPS)
            both = (0.5 * (sums[a] + sums[a - STREAK_ANGLES]) - sides) * np.sqrt(2 * STREAK_STEPS)
            if max(one, both) > out[n, 2]:
                best, two_sided, out[n, 2] = a, both > one, max(one, both)
        other = best - STREAK_ANGLES if two_sided else best
        for step in range(STREAK_STEPS):
            along[2 * step], along[2 * step + 1] = samples[best, step], samples[other, step]
        out[n, 0], out[n, 1] = kth_least(along, len(along) // 4), _ANGLES[best]
    return out


def streaks(
    score: Image, width: float, x: Vector, y: Vector, peak: Vector, fwhm: float
) -> tuple[NDArray[np.bool_], Vector]:
    """Whether each peak lies on a streak that it does not far outshine, and the streak's angle."""
    low, angle, significance = _ridges(
        score, x, y, np.sign(peak), fwhm * (2 + 1.4 * np.arange(STREAK_STEPS)), 3 * width
    ).T
    return (significance > 5.5 * width) & (low + width > 0.22 * np.abs(peak)), angle


@jit
def paint_streaks(mask: Mask, x: Vector, y: Vector, angle: Vector, fwhm: float) -> None:
    for n in range(len(x)):
        for along in np.arange(-6 * fwhm, 6 * fwhm, 0.6):
            for aside in np.arange(-fwhm, fwhm, 0.6):
                u = int(x[n] + 0.5 + along * np.cos(angle[n]) - aside * np.sin(angle[n]))
                v = int(y[n] + 0.5 + along * np.sin(angle[n]) + aside * np.cos(angle[n]))
                if 0 <= u < mask.shape[1] and 0 <= v < mask.shape[0]:
                    mask[v, u] |= _STREAK


@jit
def paint_edges(mask: Mask, reach: int) -> None:
    """Mark the pixels within reach of the image's border, or of a pixel without data."""
    height, width = mask.shape
    for y in range(height):
        row, bits = mask[y], np.uint16(0)
        for x in range(width):
            bits |= row[x]
        for x in range(width if bits & _MISSING else 0):
            around = (
                row[max(x - 1, 0)]
                & row[min(x + 1, width - 1)]
                & mask[max(y - 1, 0), x]
                & mask[min(y + 1, height - 1), x]
            )
            if row[x] & _MISSING and not around & _MISSING:
                for v in range(max(y - reach, 0), min(y + reach + 1, height)):
                    for u in range(max(x - reach, 0), min(x + reach + 1, width)):
                        mask[v, u] |= _EDGE
        for x in range(width if y < reach or y >= height - reach else min(reach, width)):
            row[x] |= _EDGE
            row[width - 1 - x] |= _EDGE


@jit
def paint_halos(mask: Mask, halos: Vector) -> None:
    for n in range(len(halos)):
        x, y, radius = halos[n, 0], halos[n, 1], halos[n, 2]
        for v in range(max(int(y - radius), 0), min(int(y + radius) + 1, mask.shape[0])):
            chord = np.sqrt(max(radius**2 - (v - y) ** 2, 0))
            run = mask[v, max(int(x - chord + 1), 0) : max(int(x + chord + 1), 0)]
            for i in range(run.size):
                run[i] |= _HALO


def _least_width(image: Image, psf: Psf, x: Vector, y: Vector) -> Vector:
    """Each source's weighted second moment over the PSF's, in the direction where that is least."""
    half = min(int(1.6 * psf.fwhm + 1), psf.half)
    v, u = np.mgrid[-half : half + 1, -half : half + 1]
    weight = np.exp(-0.5 * (u * u + v * v) / (psf.fwhm / 2.2) ** 2)
    angles = np.linspace(0, np.pi, 8, endpoint=False)[:, None, None]
    masks = np.concatenate([weight[None], weight * (u * np.cos(angles) + v * np.sin(angles)) ** 2])
    inner = slice(psf.half - half, psf.half + half + 1)
    seen, expected = (
        np.tensordot(stamps, masks, ((1, 2), (1, 2)))
        for stamps in (cut_centred(image, x, y, half), psf.at(x, y)[:, inner, inner])
    )
    with np.errstate(all="ignore"):
        ratio = seen / expected
        return np.where(ratio[:, 0] > 0, ratio[:, 1:].min(axis=1) / ratio[:, 0], 1)


def too_sharp(science: Measured, psf: Psf, x: Vector, y: Vector) -> NDArray[np.bool_]:
    """Whether the science image here is narrower than the PSF, or far better explained by one to three pixels."""
    m = science
    fits = fit_sources(m.data, None, m.mask, psf, x, y, local_sky=False)
    v = np.where(cut(m.mask, x, y, 5) & np.uint16(UNUSABLE), 0, cut(m.data, x, y, 5)).astype(float)
    middle = v[:, 1:4, 1:4]
    power = np.maximum(middle, 0) ** 2
    for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
        ahead, behind = (v[:, 1 + s * down : 4 + s * down, 1 + s * across : 4 + s * across] for s in (1, -1))
        pair, triple = np.maximum(middle + np.maximum(ahead, behind), 0), np.maximum(middle + ahead + behind, 0)
        power = np.maximum(power, np.maximum(pair**2 / 2, triple**2 / 3))
    snr = np.maximum(fits.flux / fits.flux_err, 0) / (noise := m.noise.at(x, y))
    gain = power.max(axis=(1, 2), initial=0) / noise**2 - snr**2
    # On the slope of a brighter neighbour, the highest pixel is not in the middle and proves nothing.
    alone = middle.max(axis=(1, 2), initial=0) >= v.max(axis=(1, 2), initial=0)
    narrow = _least_width(m.data, psf, x, y) < 1 - np.hypot(0.3, 6.5 / np.maximum(snr, 1))
    return (alone & (gain > SHARP_CHI2)) | narrow


def dipoles(x: Vector, y: Vector, flux: Vector, peaks: Vector, peak_flux: Vector, fwhm: float) -> NDArray[np.bool_]:
    """Whether a peak of the other sign and a like strength lies next to each detection."""
    if not len(x):
        return np.zeros(0, bool)
    index, _ = k_nearest(np.column_stack([x, y]), peaks, min(4, len(peaks)), 2 * fwhm)
    return ((index >= 0) & (-peak_flux[index] * np.sign(flux)[:, None] > 0.5 * np.abs(flux)[:, None])).any(axis=1)
