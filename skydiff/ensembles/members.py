"""Checks on the plain files that `coadd`, `stack` and `lightcurve` are given."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skydiff.cameras.frames import find_exposure, find_filter
from skydiff.cameras.profile import Profile
from skydiff.cameras.times import find_time, to_mjd
from skydiff.errors import InputError
from skydiff.io.fitsfiles import split_extension

# A stack lists the digests of its inputs, and of theirs in turn, in cards that start so.
_MEMBER_CARD = "STKIN"


def check_paths(inputs: Sequence[str | Path], outputs: Sequence[Path]) -> None:
    """No input may be given twice, or be replaced by an output."""
    written, seen = {path.resolve() for path in outputs}, set()
    for path in inputs:
        file, extension = split_extension(path)
        if file.resolve() in written:
            raise InputError(f"{path}: this input would be replaced by the output; choose another name")
        if (file.resolve(), extension) in seen:
            raise InputError(f"{path}: is given twice")
        seen.add((file.resolve(), extension))


def mjd_of(cards: Mapping[str, Any]) -> float | None:
    """The middle of an exposure in UTC, if its header tells it."""
    profile = Profile()
    try:
        return to_mjd(find_time(cards, find_exposure(cards, profile) or 0.0, profile.time)[0])
    except InputError:
        return None


def filter_of(cards: Mapping[str, Any]) -> str:
    return find_filter(cards, Profile())


class Members:
    """Compares each image with those admitted before it."""

    def __init__(self, *, mixed_filters: bool) -> None:
        self._mixed_filters = mixed_filters
        self._first: tuple[str, str] | None = None  # the first image that names its filter, and that filter
        self._names: dict[str, str] = {}  # by the digest of their pixels, or of a stack's input
        self._lock = threading.Lock()

    @property
    def cards(self) -> dict[str, str]:
        """For the header of what the admitted images are combined into."""
        return {f"{_MEMBER_CARD}{number:03d}": digest for number, digest in enumerate(sorted(self._names))}

    def admit(self, name: str, data: np.ndarray, cards: Mapping[str, Any]) -> None:
        band, sample = filter_of(cards), data.ravel()[:: max(1, data.size // 20_000) | 1]
        with self._lock:
            if band and not self._mixed_filters:
                other, its = self._first = self._first or (name, band)
                if band.lower() != its.lower():
                    raise InputError(
                        f"mixed filters: {name} has filter {band}, but {other} has filter {its} "
                        "(--mixed-filters allows it)"
                    )
            twin = self._names.setdefault(hashlib.sha256(sample.tobytes()).hexdigest()[:16], name)
            for key, held in cards.items():
                if key.startswith(_MEMBER_CARD) and (other := self._names.setdefault(held, name)) != name:
                    raise InputError(f"{name}: is a stack that shares an input with {other}, which would count twice")
        if twin != name and len(np.unique(sample)) > 10:
            raise InputError(f"{name}: has the same pixels as {twin}, or is stacked in it, and would count twice")
