"""Pixels that do not show the sky: blank borders, dead pixels, saturation, bleeds and cosmic rays.

Most functions look only at `bright`, the flat indices of the pixels well above the sky.
"""

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import Flag
from skydiff.jit import jit

type Indices = NDArray[np.int64]

_NO_DATA, _BAD, _COSMIC = np.uint16(Flag.NO_DATA), np.uint16(Flag.BAD_PIXEL), np.uint16(Flag.COSMIC_RAY)
_SATURATED, _BLEED = np.uint16(Flag.SATURATED), np.uint16(Flag.BLEED)
HOLE = np.uint16(Flag.NO_DATA | Flag.BAD_PIXEL | Flag.COSMIC_RAY)
BLANK_RUN, COLUMN_RUN = 12, 32
# No detector gives values this large; they stand for "no data".
ABSURD = 1e30
REPAIR_REACH = 4
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


@jit
def mark_blanks(data: Image, mask: Mask, floor: float, zeros: bool) -> None:
    """Mark what is not finite, and straight runs of one value that is below `floor` or, with `zeros`, zero."""
    height, width = data.shape
    for y in range(height):
        row, bits = data[y], mask[y]
        for x in range(width):
            bits[x] |= np.uint16(0) if abs(row[x]) < np.float32(ABSURD) else _NO_DATA
    reach = BLANK_RUN // 2
    for down, across in ((0, 1), (1, 0)):
        for y in range(0, height - reach * down, reach if down else 1):
            for x in range(0, width - reach * across, reach if across else 1):
                value = data[y, x]
                if value != data[y + reach * down, x + reach * across] or not (
                    value <= floor or (zeros and abs(value) < 1e-25)
                ):
                    continue
                if mask[y, x] & mask[y + reach * down, x + reach * across] & _NO_DATA:
                    continue
                first = last = 0
                while min(y + (first - 1) * down, x + (first - 1) * across) >= 0:
                    if data[y + (first - 1) * down, x + (first - 1) * across] != value:
                        break
                    first -= 1
                while y + last * down < height and x + last * across < width:
                    if data[y + last * down, x + last * across] != value:
                        break
                    last += 1
                if last - first >= BLANK_RUN:
                    for step in range(first, last):
                        mask[y + step * down, x + step * across] |= _NO_DATA


@jit
def mark_dead(data: Image, mask: Mask, low: Indices, depth: float, sky: float) -> None:
    """Of the pixels far below the sky, mark those `depth` below both sides, or with under half its light."""
    height, width = data.shape
    for index in low:
        y, x = divmod(index, width)
        if mask[y, x] & HOLE:
            continue
        dead = sky > 2 * depth and data[y, x] < -0.5 * sky
        for down, across in _DIRECTIONS:
            one = data[min(y + REPAIR_REACH * down, height - 1), min(max(x + REPAIR_REACH * across, 0), width - 1)]
            other = data[max(y - REPAIR_REACH * down, 0), min(max(x - REPAIR_REACH * across, 0), width - 1)]
            dead |= data[y, x] < min(one, other, 0.0) - depth
        if dead:
            mask[y, x] |= _BAD


@jit
def _column_contrasts(data: Image, tops: Indices, cap: float, out: Image) -> None:
    width = data.shape[1]
    for band in range(len(tops)):
        top, sums = tops[band], out[band]
        for y in range(top, top + COLUMN_RUN):
            left, middle, right = data[y], data[y, 1:], data[y, 2:]
            for x in range(width - 2):
                sums[x] += min(max(middle[x] - np.float32(0.5) * (left[x] + right[x]), -cap), cap)


def mark_bad_columns(data: Image, mask: Mask, noise: float) -> Indices:
    """Mark and list stretches of single columns that stand out from both sides, more faintly than a pixel shows."""
    (height, width), cap = data.shape, np.float32(2.5 * noise)
    tops = np.minimum(np.arange(0, height, COLUMN_RUN), height - COLUMN_RUN)
    sums = np.zeros((len(tops), width - 2), np.float32)
    _column_contrasts(data, tops, cap, sums)  # type: ignore[arg-type]
    band, left = np.divmod(np.flatnonzero(np.abs(sums) >= 6.5 * 1.2 * noise * np.sqrt(COLUMN_RUN)), width - 2)
    pixels = (tops[band, None] + np.arange(COLUMN_RUN)) * width + left[:, None] + 1
    # Its neighbours stand out the other way; of the three, the bad one is the furthest from the sky.
    before, own, after = (np.abs(data.take(pixels + step).clip(-2 * cap, 2 * cap).sum(axis=1)) for step in (-1, 0, 1))
    found = pixels[own > 2 * np.maximum(before, after)]
    found = np.unique(found[mask.take(found) & HOLE == 0])
    mask.flat[found] |= _BAD
    return found


def find_saturation(raw: Image, bright: Indices, sky: float, noise: float, claimed: float | None) -> float | None:
    """The level at which stars are cut flat: measured where they pile up under a ceiling, else the header's."""
    claimed = claimed if claimed is not None and claimed > sky else None
    flat, width = raw.ravel(), raw.shape[1]
    values = flat[bright] - np.float32(sky)
    if len(values) < 8:
        return claimed
    top = bright[values >= np.partition(values, -min(len(values), 2000))[-min(len(values), 2000)]]
    # A lone hot pixel may be higher than the ceiling, so a pixel counts as high as the one that continues it.
    along = np.maximum(flat.take(top + 1, mode="clip"), flat.take(top + width, mode="clip"))
    ceiling = float(np.sort(np.fmin(flat[top], along))[-3]) - sky
    above, high, middle = (int((values > share * ceiling).sum()) for share in (1.15, 0.9, 0.5))
    clipped = int((values == values.max()).sum()) >= 3 and values.max() > 100 * np.median(values)
    if ceiling > 100 * noise and (clipped or (high - above >= 8 and high - 2 * above > 0.45 * middle)):
        return min(claimed or np.inf, sky + 0.97 * ceiling)
    return claimed


@jit
def _run_length(raw: Image, level: float, y: int, x: int, down: int, across: int) -> int:
    length = 1
    for sign in (-1, 1):
        for step in range(1, 40):
            row, column = y + sign * step * down, x + sign * step * across
            if not (0 <= row < raw.shape[0] and 0 <= column < raw.shape[1] and raw[row, column] >= level):
                break
            length += 1
    return length


@jit
def mark_saturated(raw: Image, mask: Mask, bright: Indices, level: float) -> None:
    """Mark the pixels at `level` and their neighbours; long, thin runs of them are bleeds."""
    height, width = raw.shape
    for index in bright:
        y, x = divmod(index, width)
        if raw[y, x] >= level:
            tall, wide = _run_length(raw, level, y, x, 1, 0), _run_length(raw, level, y, x, 0, 1)
            bit = _BLEED if max(tall, wide) > 2 * min(tall, wide) + 3 else _SATURATED
            for row in range(max(y - 1, 0), min(y + 2, height)):
                for column in range(max(x - 1, 0), min(x + 2, width)):
                    mask[row, column] |= bit


@jit
def _excess(data: Image, y: int, x: int, noise: float, inverse_gain: float, falloff: float) -> float:
    """How many sigma a pixel stands above what its neighbours allow, in the direction where that is most.

    No light that came through a Gaussian PSF falls to less than `falloff` of itself in one pixel on both sides.
    """
    value = data[y, x]
    worst = 0.0
    for down, across in _DIRECTIONS:
        allowed = falloff ** (abs(down) + abs(across))
        sides = 0.5 * (data[y - down, x - across] + data[y + down, x + across])
        variance = (allowed**2 + 0.5) * noise**2 + (allowed**2 * value + 0.5 * max(sides, 0.0)) * inverse_gain
        worst = max(worst, (allowed * value - sides) / np.sqrt(variance))
    return worst


@jit
def mark_cosmic_rays(data: Image, mask: Mask, bright: Indices, noise: Image, gain: float, falloff: float) -> None:
    """Mark what is sharper than the PSF, then what continues it. `noise` is a mesh's rows."""
    height, width = data.shape
    for threshold in (4.5, 1.5, 1.5):
        for index in bright:
            y, x = divmod(index, width)
            if not (0 < y < height - 1 and 0 < x < width - 1) or mask[y, x]:
                continue
            around = np.uint16(0)
            for row in range(y - 1, y + 2):
                around |= mask[row, x - 1] | mask[row, x] | mask[row, x + 1]
            if around & (_SATURATED | _BLEED) or (threshold < 4 and not around & _COSMIC):
                continue
            if _excess(data, y, x, noise[y * len(noise) // height, x], 1 / gain, falloff) > threshold:
                mask[y, x] |= _COSMIC


@jit
def repair(data: Image, mask: Mask, holes: Indices) -> None:
    """Fill each hole from the nearest good pixels on opposite sides. One too wide for that becomes NO_DATA."""
    height, width = data.shape
    filled = np.zeros(holes.size, np.bool_)
    for place, index in enumerate(holes):
        y, x = divmod(index, width)
        total = weights = 0.0
        for down, across in _DIRECTIONS:
            level = closeness = span = 0.0
            ends = 0
            for sign in (-1, 1):
                for step in range(1, REPAIR_REACH + 1):
                    row, column = y + sign * step * down, x + sign * step * across
                    if 0 <= row < height and 0 <= column < width and not mask[row, column] & (HOLE | _BLEED):
                        level += data[row, column] / step
                        closeness += 1 / step
                        span += step
                        ends += 1
                        break
            if ends == 2:
                weight = (span * span * (abs(down) + abs(across))) ** -2
                total += weight * level / closeness
                weights += weight
        filled[place] = weights > 0
        data[y, x] = total / weights if weights > 0 else 0.0
    for place, index in enumerate(holes):
        y, x = divmod(index, width)
        if filled[place] and mask[y, x] & _NO_DATA:
            mask[y, x] = (mask[y, x] ^ _NO_DATA) | _BAD
        elif not filled[place] and not mask[y, x] & (_COSMIC | _BLEED):
            mask[y, x] |= _NO_DATA


@jit
def label_touching(pixels: Indices, width: int) -> Indices:
    """For sorted flat indices, the position of the first pixel of the 8-connected group that each belongs to."""
    root = np.arange(pixels.size)
    above = 0
    for place in range(pixels.size):
        while pixels[above] < pixels[place] - width - 1:
            above += 1
        for other in (above, above + 1, above + 2, place - 1):
            if not 0 <= other < place:
                continue
            gap = pixels[place] - pixels[other]
            if (gap == 1 or abs(gap - width) <= 1) and abs(pixels[place] % width - pixels[other] % width) <= 1:
                a, b = place, other
                while root[a] != a:
                    a = root[a]
                while root[b] != b:
                    b = root[b]
                root[max(a, b)] = root[place] = root[other] = min(a, b)
    for place in range(pixels.size):
        root[place] = root[root[place]]
    return root


def group_pixels(pixels: Indices, weights: Vector, width: int) -> tuple[Vector, Vector, Vector]:
    """The weighted centre (x, y) and total weight of each group of touching pixels."""
    _, group = np.unique(label_touching(pixels, width), return_inverse=True)
    y, x = np.divmod(pixels, width)
    total = np.bincount(group, weights)
    return np.bincount(group, weights * x) / total, np.bincount(group, weights * y) / total, total
