"""Look up values among header cards, by lists of keywords."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from skydiff.errors import InputError

type Cards = Mapping[str, Any]
type Keywords = str | tuple[str, ...]
type Section = tuple[slice, slice]  # rows, then columns; a step of -1 flips

EXPOSURE_CARDS = ("EXPTIME", "EXPOSURE", "EXP_TIME", "AEXPTIME", "ITIME", "EXPOSED", "TEXPTIME")
_SECONDS_IN = {"s|secs?|seconds?": 1.0, r"ms|msecs?|millisec\w*": 1e-3, "mins?|minutes?": 60.0}
_BLANK = ("", "n/a", "na", "unknown", "undefined", "nan", "null")
_SECTION = re.compile(r"\[\s*(\d{1,6})[\s:]+(\d{1,6})[\s,]+(\d{1,6})[\s:]+(\d{1,6})\s*\]", re.ASCII)


class CommentedCards(dict[str, Any]):
    """Cards that remember their comments, which often hold the unit."""

    def __init__(self, headers: Iterable[Any] = ()) -> None:
        """Merge FITS headers; later ones win. Cards that cannot be parsed are left out."""
        from astropy.io.fits import VerifyError

        super().__init__()
        self.comments: dict[str, str] = {}
        for header in headers:
            for card in header.cards:
                try:
                    if card.keyword not in ("", "COMMENT", "HISTORY") and isinstance(card.value, str | int | float):
                        self[card.keyword.upper()], self.comments[card.keyword.upper()] = card.value, card.comment
                except VerifyError:
                    continue


def comment(cards: Cards, keyword: str) -> str:
    return getattr(cards, "comments", {}).get(keyword, "").lower()


def seconds_per_unit(said: str) -> float:
    """A duration is in seconds, unless its card's comment names another unit and not seconds."""
    said = re.sub(r"milli[- ]", "milli", said.lower())
    return next((size for unit, size in _SECONDS_IN.items() if re.search(rf"(?<!\w')\b({unit})\b", said)), 1.0)


def as_tuple(keywords: Keywords) -> tuple[str, ...]:
    return tuple(keyword.upper() for keyword in ((keywords,) if isinstance(keywords, str) else keywords))


def values(cards: Cards, keywords: Keywords) -> Iterator[tuple[str, Any]]:
    """Each of the keywords that has a value, with that value."""
    for keyword in as_tuple(keywords):
        value = cards.get(keyword)
        if value is not None and str(value).strip().lower() not in _BLANK:
            yield keyword, value.strip() if isinstance(value, str) else value


def first_value(cards: Cards, keywords: Keywords) -> Any:
    return next((value for _, value in values(cards, keywords)), None)


def numbers(cards: Cards, keywords: Keywords) -> Iterator[tuple[str, float]]:
    """Each of the keywords that holds a finite number, quoted or not."""
    for keyword, value in values(cards, keywords):
        try:
            number = float(str(value).replace(",", "."))
        except ValueError:
            continue
        if math.isfinite(number):
            yield keyword, number


def first_positive(cards: Cards, keywords: Keywords) -> float | None:
    return next((number for _, number in numbers(cards, keywords) if number > 0), None)


def parse_section(text: str) -> Section:
    """`[x1:x2,y1:y2]`, counted from 1 with both ends included, as slices."""
    found = _SECTION.fullmatch(text.strip())
    if not found or 0 in (ends := [int(end) for end in found.groups()]):
        raise InputError(f"{text!r} is not a section such as [1:2048,1:4096], counted from 1")
    columns, rows = (slice(min(pair) - 1, max(pair), 1 if pair[0] <= pair[1] else -1) for pair in (ends[:2], ends[2:]))
    return rows, columns


def unflipped(section: Section) -> Section:
    rows, columns = section
    return slice(rows.start, rows.stop, 1), slice(columns.start, columns.stop, 1)


def section_shape(section: Section) -> tuple[int, int]:
    return section[0].stop - section[0].start, section[1].stop - section[1].start
