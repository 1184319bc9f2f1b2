"""Telling that two files hold one exposure, though one is compressed or was cut short between two extensions."""

from pathlib import Path
from typing import Any

import numpy as np

from skydiff.errors import InputError
from skydiff.io.fitsfiles import open_fits

# Cards that a lossless compressor writes anew.
PACKING = {"EXTEND", "PCOUNT", "GCOUNT", "BSCALE", "BZERO", "CHECKSUM", "DATASUM"}


def extensions_gained(known: Path, new: Path) -> int | None:
    """How many more extensions `new` has. None unless all that both have are alike in every card and pixel."""
    try:
        with open_fits(known) as ours, open_fits(new) as theirs:
            pairs = list(zip(ours, theirs, strict=False))
            if all(_cards(a) == _cards(b) for a, b in pairs) and all(_same_data(a, b) for a, b in pairs):
                return len(theirs) - len(ours)
    except InputError:
        pass
    return None


def _cards(hdu: Any) -> dict[str, list[Any]]:
    cards: dict[str, list[Any]] = {}
    for keyword, value in hdu.header.items():
        if keyword not in PACKING:
            cards.setdefault(keyword, []).append(value)
    return cards


def _same_data(a: Any, b: Any) -> bool:
    if a.data is None or b.data is None:
        return a.data is b.data
    same = np.array_equal(a.data, b.data, equal_nan=a.is_image)
    del a.data, b.data  # one CCD in memory at a time
    return same
