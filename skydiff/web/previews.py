"""A whole difference as a picture."""

import operator
from functools import reduce
from pathlib import Path

import numpy as np

from skydiff.imaging.flags import MISSING, UNUSABLE
from skydiff.io.fitsfiles import open_fits
from skydiff.web.pictures import Plane, png, sky_levels

PREVIEW_PX = 1400
_SUMS = {"difference": ["DIFF"], "reference": ["REFERENCE"], "science": ["DIFF", "REFERENCE"]}


def difference_shape(path: Path) -> tuple[int, int]:
    with open_fits(path) as hdus:
        return hdus["DIFF"].shape


def _binned(data: np.ndarray, step: int, combine: np.ufunc, kind: type) -> np.ndarray:
    """A new array of `step` by `step` blocks."""
    height, width = (n // step * step for n in data.shape)
    rows = combine.reduce(data[:height].reshape(-1, step, data.shape[1]), axis=1, dtype=kind)
    total = np.ascontiguousarray(rows[:, 0:width:step])
    for offset in range(1, step):
        combine(total, rows[:, offset:width:step], out=total)
    return total


def difference_png(path: Path, plane: Plane, *, mask: bool, full: bool) -> bytes:
    """The science plane is the sum of the other two. A preview averages blocks of pixels."""
    with open_fits(path) as hdus:
        step = 1 if full else -(-max(hdus["DIFF"].shape) // PREVIEW_PX)
        pixels = reduce(operator.iadd, (_binned(hdus[name].data, step, np.add, np.float32) for name in _SUMS[plane]))
        bits = _binned(hdus["MASK"].data, step, np.bitwise_or, np.uint16)
    pixels[bits & np.uint16(MISSING) != 0] = np.nan
    unusable = bits & np.uint16(UNUSABLE) != 0 if mask else None
    return png(sky_levels(pixels, is_difference=plane == "difference"), unusable)
