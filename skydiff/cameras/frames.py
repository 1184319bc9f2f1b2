"""What a raw frame's headers say about it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skydiff.cameras.cards import (
    Cards,
    CommentedCards,
    as_tuple,
    comment,
    first_positive,
    first_value,
    numbers,
    seconds_per_unit,
)
from skydiff.cameras.layout import find_ccds
from skydiff.cameras.nights import night_of
from skydiff.cameras.pointing import find_pointing, find_scale, galactic_latitude
from skydiff.cameras.profile import Profile
from skydiff.cameras.times import find_time, to_mjd
from skydiff.errors import InputError
from skydiff.io.fitsfiles import open_fits

if TYPE_CHECKING:
    from astropy.io.fits import HDUList

MAX_EXPOSURE_S = 1e6
MAX_BIAS_S = 1.0
# Words that may stand beside "flat" or "bias" in a target's name without making it a place in the sky.
_FILLERS = {"sky", "field", "frame", "frames", "image", "evening", "morning", "dusk", "dawn", "band", "lamp", "sec"}


@dataclass(frozen=True, kw_only=True)
class Frame:
    kind: str  # science, bias, dark, flat or other
    filter: str
    field: str
    ra: float | None  # ICRS, in degrees
    dec: float | None
    exposure_s: float
    middle: datetime
    time_scale: str = "UTC"
    night: date  # that of the local noon before it
    airmass: float | None
    scale_arcsec: float | None
    instrument: str
    ccds: tuple[int, ...] = ()  # those that are in the file and not dead
    missing_ccds: tuple[int, ...] = ()
    cards: dict[str, Any]

    @property
    def mjd(self) -> float:
        return to_mjd(self.middle)

    @property
    def galactic_latitude_deg(self) -> float | None:
        return None if self.ra is None or self.dec is None else galactic_latitude(self.ra, self.dec)


def classify(cards: Cards, profile: Profile, exposure_s: float | None) -> str:
    """The kind of frame, from its type card, or from a target's name such as `sky flat` that says nothing else."""
    kinds = {kind: {word.lower() for word in getattr(profile.kinds, kind)} for kind in profile.kinds.__struct_fields__}

    def words(value: Any) -> set[str]:
        text = "" if value is None else str(value).lower()
        return {text, *re.findall(r"[a-z]+", text)}

    def kind_in(found: set[str]) -> str | None:
        return next((kind for kind, names in kinds.items() if names & found), None)

    kind = kind_in(words(first_value(cards, profile.keywords.kind)))
    if kind is None:
        kinds["other"] &= {"focus"}
        if (exposure_s or 0) > MAX_BIAS_S:
            kinds["bias"] = set()  # `M31 offset` is a place in the sky
        target = words(first_value(cards, profile.keywords.object))
        if not {word for word in target if word.isalpha() and len(word) > 2}.difference(_FILLERS, *kinds.values()):
            kind = kind_in(target)
    return "bias" if kind in ("dark", None) and exposure_s == 0 else kind or "science"


def find_exposure(cards: Cards, profile: Profile) -> float | None:
    """In seconds."""
    for keyword, number in numbers(cards, profile.keywords.exposure):
        seconds = number * seconds_per_unit(comment(cards, keyword))
        if 0 <= seconds <= MAX_EXPOSURE_S:
            return seconds
    return None


def find_filter(cards: Cards, profile: Profile) -> str:
    name = first_value(cards, profile.keywords.filter)
    return "" if name is None else profile.filter_names.get(str(name), str(name))


def describe(cards: Cards, profile: Profile, *, ccds: tuple[int, ...] = ()) -> Frame:
    exposure_s = find_exposure(cards, profile)
    kind = classify(cards, profile, exposure_s)
    if exposure_s is None and kind in ("science", "dark"):
        raise InputError(
            f"the header gives no exposure time (looked for {', '.join(as_tuple(profile.keywords.exposure))})"
        )
    middle = find_time(cards, exposure_s or 0.0, profile.time)[0]
    pointing = find_pointing(cards, profile, middle) if kind == "science" else None
    field = first_value(cards, profile.keywords.field)
    if field is None:
        field = first_value(cards, profile.keywords.object) or (
            "{:05.1f}{:+05.1f}".format(*pointing) if pointing else ""
        )
    scale = find_scale(cards, profile)
    return Frame(
        kind=kind,
        filter="" if kind in ("bias", "dark") else find_filter(cards, profile),
        field=str(field) if kind == "science" else "",
        ra=pointing[0] if pointing else None,
        dec=pointing[1] if pointing else None,
        exposure_s=exposure_s or 0.0,
        middle=middle,
        night=night_of(middle, profile),
        airmass=first_positive(cards, profile.keywords.airmass),
        scale_arcsec=scale[0] if scale else None,
        instrument=str(first_value(cards, ("INSTRUME", "CAMERA", "DETECTOR")) or ""),
        ccds=tuple(ccd for ccd in sorted(ccds) if ccd not in profile.dead_ccds),
        missing_ccds=tuple(sorted(set(profile.ccds) - {*ccds, *profile.dead_ccds})),
        cards=dict(cards),
    )


@contextmanager
def open_frame(path: Path) -> Iterator[HDUList]:
    """Open a raw frame. What is wrong with it is reported under its name."""
    with open_fits(path) as hdus:
        try:
            yield hdus
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def frame_cards(hdus: HDUList, ccds: dict[int, list[int]]) -> CommentedCards:
    """The primary header, completed by the first CCD's."""
    return CommentedCards([hdus[next(iter(ccds.values()))[0]].header, hdus[0].header])


def read_frame(path: Path, profile: Profile) -> Frame:
    with open_frame(path) as hdus:
        ccds = find_ccds(hdus, profile)
        return describe(frame_cards(hdus, ccds), profile, ccds=tuple(ccds))
