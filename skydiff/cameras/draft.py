"""Draft a camera profile from real frames, and say what they could not tell."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import erfa

from skydiff.cameras.cards import CommentedCards, Section, comment, first_value, numbers, section_shape, values
from skydiff.cameras.frames import classify, find_exposure, find_filter, frame_cards, open_frame
from skydiff.cameras.layout import Readout, find_ccds, header_gain, readouts
from skydiff.cameras.pointing import find_pointing, find_scale
from skydiff.cameras.profile import VERSION, Profile
from skydiff.cameras.times import find_time, to_mjd
from skydiff.coordinates import format_position, parse_ra
from skydiff.errors import InputError

GENERIC = Profile()
_SITE_KEYWORDS = {
    "latitude_deg": (90, ("SITELAT", "OBSLAT", "OBSGEO-B", "LAT-OBS", "OBS-LAT", "LATITUDE", "GEOLAT")),
    "longitude_deg": (360, ("SITELONG", "OBSLON", "OBSGEO-L", "LONG-OBS", "OBS-LONG", "LONGITUD", "GEOLON")),
    "elevation_m": (9000, ("SITEELEV", "OBSALT", "OBSGEO-H", "ALT-OBS", "OBS-ELEV", "HEIGHT", "SITEALT")),
}


@dataclass
class Draft:
    tables: dict[str, list[str]] = field(default_factory=lambda: {"": [], "keywords": [], "time": [], "site": []})
    amplifiers: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The profile, as TOML."""
        tables = ("\n".join([f"[{name}]", *lines] if name else lines) for name, lines in self.tables.items())
        return "# A camera profile, drafted from frames. Lines marked TO DO are what they could not tell.\n" + (
            "\n\n".join([*tables, "\n".join(self.amplifiers)]) + "\n"
        )

    def set(self, table: str, key: str, value: Any, note: str = "") -> None:
        self.tables[table].append(f"{key} = {json.dumps(value)}" + (f"  # {_one_line(note)}" if note else ""))

    def note(self, table: str, text: str) -> None:
        self.tables[table].append(f"# {_one_line(text)}")

    def unknown(self, table: str, example: str, why: str) -> None:
        self.unknowns.append(f"{why}: set {example.partition(' = ')[0]}" + (f" under [{table}]" if table else ""))
        self.tables[table].append(f"# {example}  # TO DO: {_one_line(why)}")


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True)
class _Sample:
    cards: CommentedCards
    kind: str
    ccds: list[int]
    readouts: list[Readout]


def _sample(path: Path) -> _Sample:
    with open_frame(path) as hdus:
        ccds = find_ccds(hdus, GENERIC)
        cards = frame_cards(hdus, ccds)
        kind = classify(cards, GENERIC, find_exposure(cards, GENERIC))
        return _Sample(cards, kind, sorted(ccds), readouts(hdus, ccds[min(ccds)], GENERIC))


def draft_profile(paths: Path | Sequence[Path]) -> Draft:
    """Draft from the first science frame among these. The others show which filters and calibrations there are."""
    samples = [_sample(Path(path)) for path in ([paths] if isinstance(paths, Path) else paths)]
    sample = next((sample for sample in samples if sample.kind == "science"), samples[0])
    cards, draft = sample.cards, Draft()
    instrument = str(first_value(cards, ("INSTRUME", "CAMERA", "DETECTOR", "TELESCOP")) or "")
    draft.set("", "version", VERSION)
    draft.set("", "name", "-".join(re.findall(r"[a-z0-9]+", instrument.lower())[:3]) or "camera")
    if scale := find_scale(cards, GENERIC):
        draft.note("", f"scale_arcsec = {scale[0]:.4g}  # read from {scale[1]} in each frame")
    else:
        draft.unknown("", "scale_arcsec = 1.0", "no pixel scale, so the solver must try many")
    if len(sample.ccds) > 1:
        draft.set("", "ccds", sample.ccds)
        draft.set("", "dead_ccds", [])
    filters = sorted({find_filter(s.cards, GENERIC) for s in samples if s.kind in ("science", "flat")} - {""})
    draft.note("", f"filters = {json.dumps(filters)}  # to reject frames in any other")
    kinds = [kind for kind in ("bias", "dark", "flat") if any(sample.kind == kind for sample in samples)]
    draft.set("", "calibrations", kinds, "of bias, dark and flat, those that a science frame waits for")
    _draft_detector(draft, sample)
    middle = _draft_time(draft, cards)
    _draft_keywords(draft, sample, middle)
    _draft_site(draft, cards, middle if sample.kind == "science" else None)
    return draft


def _draft_detector(draft: Draft, sample: _Sample) -> None:
    cards, first = sample.cards, sample.readouts[0]
    stated = next(numbers(cards, GENERIC.keywords.gain), None)
    if first.gain is None:
        why = f"{stated[0]} = {stated[1]:g} is a setting, not electrons per count" if stated else "no gain"
        draft.unknown("", "gain = 1.0", f"{why}; it will be measured from the noise")
    if first.saturation is None:
        draft.unknown("", "saturation = 60000", "no saturation level, so only the top of the converter's range counts")
    if not any(readout.overscan for readout in sample.readouts):
        draft.unknowns.append("no overscan, so the bias level must come from bias or dark frames; see [[amplifiers]]")
    lines = ["# The header gives these sections. To overrule it, uncomment and edit them."]
    for readout in (readout for readout in sample.readouts if readout.extension == first.extension):
        lines += ["# [[amplifiers]]", f'# data = "{_section_text(readout.data)}"']
        rows, columns = section_shape(readout.data)
        example = f'"[{columns + 1}:{columns + 32},1:{rows}]"  # TO DO, if there is one'
        lines += [f"# overscan = {json.dumps(_section_text(readout.overscan)) if readout.overscan else example}"]
    draft.amplifiers = lines


def _section_text(section: Section) -> str:
    rows, columns = section
    return f"[{columns.start + 1}:{columns.stop},{rows.start + 1}:{rows.stop}]"


def _draft_time(draft: Draft, cards: CommentedCards) -> datetime | None:
    try:
        middle, keyword, marks = find_time(cards, find_exposure(cards, GENERIC) or 0.0, GENERIC.time)
    except InputError as error:
        draft.unknown("time", 'start = "DATE-OBS"', str(error))
        return None
    draft.set("time", marks, keyword, f"{cards[keyword]!r}, so the middle is {middle:%Y-%m-%d %H:%M:%S} UTC")
    if "TIMESYS" not in cards and not re.search(r"\butc?\b", f"{keyword.lower()} {comment(cards, keyword)}"):
        draft.unknown("time", 'scale = "UTC"', f"{keyword} names no time scale, so it is taken as UTC")
    return middle


def _draft_keywords(draft: Draft, sample: _Sample, middle: datetime | None) -> None:
    cards = sample.cards
    needed = {
        "kind": 'kind = "IMAGETYP"|no card for the kind of frame, so only a target such as "flat" marks a calibration',
        "filter": 'filter = "FILTER"|no filter, so all frames count as one',
        "exposure": 'exposure = "EXPTIME"|no exposure time',
    }
    for name in ("kind", "object", "field", "filter", "exposure", "gain", "read_noise", "saturation"):
        found = list(values(cards, getattr(GENERIC.keywords, name)))
        if name == "gain":
            found = [(keyword, value) for keyword, value in found if header_gain(cards, keyword)]
        if found:
            draft.set("keywords", name, found[0][0], repr(found[0][1]))
        elif name in needed:
            draft.unknown("keywords", *needed[name].split("|"))
    try:
        pointing = find_pointing(cards, GENERIC, middle)
    except InputError:
        pointing = None
    if pointing:
        ra, dec = format_position(*pointing[:2]).split()
        draft.set("keywords", "ra", pointing[2], ra)
        draft.set("keywords", "dec", pointing[3], dec)
    elif sample.kind == "science":
        draft.unknown("keywords", 'ra = "RA"', "no RA that can be read, so solving needs solve-field")
        draft.unknown("keywords", 'dec = "DEC"', "no Dec that can be read")
    if sample.kind != "science":
        draft.unknowns.append(f"this is a {sample.kind} frame; a science frame would tell more")


def _draft_site(draft: Draft, cards: CommentedCards, at_night: datetime | None) -> None:
    found = {key: stated for key in _SITE_KEYWORDS if (stated := _site_value(cards, key))}
    if "longitude_deg" in found:
        keyword, longitude = found["longitude_deg"]
        found["longitude_deg"] = f"{keyword}; east is positive", longitude
        # Some observatories count longitude westward without saying so. The Sun tells.
        latitude = found.get("latitude_deg")
        if at_night and latitude and _is_day(at_night, latitude[1], longitude):
            why = f"the Sun was up at {keyword} = {longitude:g} east when the frame was taken"
            if longitude > 0 and not _is_day(at_night, latitude[1], -longitude):
                found["longitude_deg"] = f"{keyword}, taken as west; east is positive", -longitude
                why += ", so it is taken as west"
            draft.unknowns.append(f"{why}: check longitude_deg under [site], and that the camera's clock is UTC")
    for key in _SITE_KEYWORDS:
        if key in found:
            draft.set("site", key, round(found[key][1], 5), found[key][0])
        elif key == "elevation_m":
            draft.note("site", "elevation_m = 0")
        else:
            use = "nights will change at noon UTC" if key == "longitude_deg" else "asteroids will have no parallax"
            draft.unknown("site", f"{key} = 0.0", f"no {key.removesuffix('_deg')}, so {use}")


def _site_value(cards: CommentedCards, key: str) -> tuple[str, float] | None:
    """The keyword that gives one of the site's coordinates, and its value."""
    limit, keywords = _SITE_KEYWORDS[key]
    if key == "elevation_m":
        return next((found for found in numbers(cards, keywords) if abs(found[1]) <= limit), None)
    for keyword, value in values(cards, keywords):
        # A compass letter may lead or follow; the S of `30D10M09S` is seconds.
        text = str(value)
        letter = re.search(r"^[NSEW]|[NEW]$" + ("" if "M" in text else "|S$"), text)
        try:
            degrees = (parse_ra(text.strip(letter[0] if letter else None), unit="deg") + 180) % 360 - 180
        except InputError:
            continue
        said = comment(cards, keyword)
        if letter:
            degrees = -degrees if letter[0] in "SW" and "-" not in text else degrees
        elif key == "longitude_deg" and "west" in said and "east" not in said and "neg" not in said:
            degrees = -degrees
        if abs(degrees) <= limit:
            return keyword, degrees
    return None


def _is_day(time: datetime, latitude_deg: float, longitude_deg: float) -> bool:
    sun = -erfa.ufunc.epv00(erfa.DJM0, to_mjd(time))[0]["p"]
    zenith = erfa.s2c(erfa.era00(erfa.DJM0, to_mjd(time)) + math.radians(longitude_deg), math.radians(latitude_deg))
    return bool(sun @ zenith > 0)
