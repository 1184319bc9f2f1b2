"""Which pixels of which extension make up each CCD."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING

from skydiff.cameras.cards import (
    Cards,
    CommentedCards,
    Section,
    comment,
    first_positive,
    first_value,
    numbers,
    parse_section,
    section_shape,
    unflipped,
)
from skydiff.cameras.profile import Amplifier, Profile
from skydiff.errors import InputError
from skydiff.io.images import MASK_NAMES, NOISE_POWERS

if TYPE_CHECKING:
    from astropy.io.fits import HDUList

_NOT_PIXELS = (*MASK_NAMES, *NOISE_POWERS, "DQ", "MSK", "FLAGS", "PSF")
_AMPLIFIER_SUFFIXES = "ABCD1234"


@dataclass(frozen=True)
class Readout:
    """One amplifier's pixels in a file."""

    extension: int
    data: Section
    overscan: Section | None
    position: Section  # in the CCD
    gain: float | None
    saturation: float | None


def image_extensions(hdus: HDUList, profile: Profile) -> list[int]:
    named = profile.extensions or [a.extension for a in profile.amplifiers if a.extension is not None]
    images = [index for index, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) >= 2 and min(hdu.shape) > 0]
    if named:
        found = [index for index in images if any(_is_named(hdus, index, name) for name in named)]
    else:
        found = [index for index in images if hdus[index].name.upper() not in _NOT_PIXELS]
    if not found:
        raise InputError(f"has none of the profile's extensions {list(named)}" if named else "holds no image")
    for index in found:
        if any(length > 1 for length in hdus[index].shape[:-2]):
            raise InputError(f"is a cube of shape {hdus[index].shape}, not a frame")
    return found


def _is_named(hdus: HDUList, index: int, name: int | str) -> bool:
    return name == index if isinstance(name, int) else name.upper() == hdus[index].name.upper()


def find_ccds(hdus: HDUList, profile: Profile) -> dict[int, list[int]]:
    """The extensions of each CCD. Those that share a CCD's name are its amplifiers."""
    groups: dict[object, list[int]] = defaultdict(list)
    extensions = image_extensions(hdus, profile)
    for index in extensions:
        named = [
            a.ccd or 0 for a in profile.amplifiers if a.extension is not None and _is_named(hdus, index, a.extension)
        ]
        name = named[0] if named else first_value(hdus[index].header, profile.keywords.ccd)
        groups[f"extension {index}" if name is None else name].append(index)
    if all(re.fullmatch(r"[0-9]{1,4}(\.0)?", str(name)) for name in groups):
        return {int(float(str(name))): group for name, group in groups.items()}
    return dict(enumerate(groups.values()))


def header_gain(cards: Cards, keywords: str | tuple[str, ...]) -> float | None:
    """The gain in electrons per count, unless the card is plainly a controller's setting."""
    for keyword, gain in numbers(cards, keywords):
        if 0.01 < gain < 50 and not re.search(r"index|setting|mode|\bdb\b", comment(cards, keyword)):
            return gain
    return None


def header_amplifiers(cards: Cards, shape: tuple[int, int]) -> list[Amplifier]:
    """The amplifiers that a header describes. Sections left from before a trim or a crop are ignored."""

    def usable(*keywords: str) -> str | None:
        for keyword in keywords:
            try:
                if _inside(parse_section(str(cards.get(keyword))), shape):
                    return keyword
            except InputError:
                continue
        return None

    def amplifier(data: str, overscan: str | None, gain: float | None = None) -> Amplifier:
        clear = overscan and not _overlap(parse_section(cards[data]), parse_section(cards[overscan]))
        return Amplifier(data=data, overscan=overscan if clear else None, gain=gain)

    suffixes = [suffix for suffix in _AMPLIFIER_SUFFIXES if f"DATASEC{suffix}" in cards]
    if suffixes and all(usable(f"DATASEC{suffix}") for suffix in suffixes):
        return [amplifier(f"DATASEC{s}", usable(f"BIASSEC{s}"), header_gain(cards, f"GAIN{s}")) for s in suffixes]
    rows, columns = shape
    data, overscan = usable("TRIMSEC", "DATASEC"), usable("BIASSEC", "OVERSCAN", "OSCANSEC")
    # Lick's controllers give only the number of overscan columns, which follow the data.
    cover = int(first_positive(cards, "COVER") or 0)
    if data and not overscan and cover and parse_section(cards[data])[1].stop + cover == columns:
        return [Amplifier(data=data, overscan=f"[{columns - cover + 1}:{columns},1:{rows}]")]
    if data:
        return [amplifier(data, overscan)]
    if overscan and "TRIMSEC" not in cards and "DATASEC" not in cards:
        strip = parse_section(cards[overscan])[1]
        first, last = (1, strip.start) if strip.start > columns - strip.stop else (strip.stop + 1, columns)
        if last - first > columns / 2:
            return [Amplifier(data=f"[{first}:{last},1:{rows}]", overscan=overscan)]
    return [Amplifier(data=f"[1:{columns},1:{rows}]")]


def _inside(section: Section, shape: tuple[int, int]) -> bool:
    return section[0].stop <= shape[0] and section[1].stop <= shape[1]


def _overlap(a: Section, b: Section) -> bool:
    return all(one.start < other.stop and other.start < one.stop for one, other in zip(a, b, strict=True))


def _section(text: str, cards: Cards, shape: tuple[int, int] | None = None) -> Section:
    if text[:1].isalpha() and text.upper() not in cards:
        raise InputError(f"has no {text} card, which should give an amplifier's section")
    section = parse_section(str(cards.get(text.upper(), text)))
    if shape and not _inside(section, shape):
        raise InputError(
            f"is {shape[1]} x {shape[0]} pixels, too small for the profile's section {text}; is it binned or trimmed?"
        )
    return section


def readouts(hdus: HDUList, extensions: list[int], profile: Profile) -> list[Readout]:
    """The amplifiers of the CCD in these extensions, each with its place in the assembled image."""
    found = []
    for index in extensions:
        cards, shape = CommentedCards([hdus[0].header, hdus[index].header]), hdus[index].shape[-2:]
        listed = [a for a in profile.amplifiers if a.extension is None or _is_named(hdus, index, a.extension)]
        for amplifier in listed or header_amplifiers(cards, shape):
            data = _section(amplifier.data, cards, shape)
            place = amplifier.position
            if place is None and len(extensions) > 1:
                place = "DETSEC" if "DETSEC" in cards else "CCDSEC"
            found.append(
                Readout(
                    index,
                    data,
                    _section(amplifier.overscan, cards, shape) if amplifier.overscan else None,
                    _section(place, cards) if place else unflipped(data),
                    amplifier.gain or profile.gain or header_gain(cards, profile.keywords.gain),
                    amplifier.saturation or profile.saturation or first_positive(cards, profile.keywords.saturation),
                )
            )
    if any(_overlap(a.position, b.position) for a, b in combinations(found, 2)):
        raise InputError("two amplifiers cover the same pixels of a CCD; check `position` and `ccd` in the profile")
    return _close_up(found)


def _close_up(found: list[Readout]) -> list[Readout]:
    """Keep the amplifiers' order on each axis, with no gap between them. So binned frames need no other positions."""
    places: list[list[slice]] = [[] for _ in found]
    for axis in (0, 1):
        lengths = {readout.position[axis].start: section_shape(readout.data)[axis] for readout in found}
        for readout, place in zip(found, places, strict=True):
            old = readout.position[axis]
            if section_shape(readout.data)[axis] != lengths[old.start]:
                raise InputError("its amplifiers' data sections do not tile a rectangle")
            start = sum(length for first, length in lengths.items() if first < old.start)
            place.append(slice(start, start + lengths[old.start], old.step * readout.data[axis].step))
    return [replace(readout, position=(place[0], place[1])) for readout, place in zip(found, places, strict=True)]
