"""Sky coordinates as people and headers write them.

A plain number is in degrees. An RA in several parts is in hours, unless it is marked `d` or `°`.
"""

import re

from skydiff.errors import InputError

MAX_LENGTH = 200

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u2014": "-", "°": "d", "º": "d", "ʰ": "h", "ᵐ": "m", "ˢ": "s"}
    | dict.fromkeys("'\u2032\u2019", "m")
    | dict.fromkeys('"\u2033\u201d', "s")
)
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_ANGLE = re.compile(
    rf"""(?P<sign>[+-]?)\ ?(?P<whole>{_NUMBER}(?:e[+-]?\d+)?)
    (?:\ ?(?P<unit>[hd])\ ?|\ ?:\ ?|\ |$)
    (?:(?P<minutes>{_NUMBER})(?:\ ?(?P<marked>m)\ ?|\ ?:\ ?|\ |$)
    (?:(?P<seconds>{_NUMBER})(?(marked)(?:\ ?s)?))?)?  # after unmarked minutes, an S may mean south
    """,
    re.VERBOSE | re.ASCII,
)
_PACKED = re.compile(r"j ?(\d\d)(\d\d)(\d\d(?:\.\d*)?)([+-]\d\d)(\d\d)(\d\d(?:\.\d*)?)", re.ASCII)


def _clean(text: str) -> str:
    if len(text) > MAX_LENGTH:
        raise InputError(f"a coordinate of {len(text)} characters is too long; the limit is {MAX_LENGTH}")
    text = " ".join(text.lower().replace("''", '"').translate(_SYMBOLS).split())
    return re.sub(r"deg(?:rees?)?", "d", text)


def _angle(value: object, name: str) -> tuple[float, str]:
    """A signed angle, and how it was written: "h", "d", "parts" or "" for a plain number."""
    found = _ANGLE.fullmatch(_clean(str(value)).replace(",", "."))
    if not found:
        raise InputError(f"{name} {value!r} is neither decimal degrees nor sexagesimal")
    parts = [part for part in found.group("whole", "minutes", "seconds") if part]
    if any(not part.isdigit() for part in parts[:-1]):
        raise InputError(f"{name} {value!r} has a fraction before its last part")
    if any(float(part) > 60 for part in parts[1:]):
        raise InputError(f"{name} {value!r} has more than 60 minutes or seconds")
    size = sum(float(part) / 60**place for place, part in enumerate(parts))
    return (-size if found["sign"] == "-" else size), found["unit"] or ("parts" if len(parts) > 1 else "")


def parse_ra(value: object, *, unit: str | None = None) -> float:
    """Right ascension in degrees, from 0 to 360. `unit`, "hour" or "deg", is that of a value that names none."""
    angle, written = _angle(value, "RA")
    in_hours = written == "h" or (written != "d" and (unit == "hour" if unit else written == "parts"))
    if in_hours and not 0 <= angle <= 24:
        raise InputError(f"RA {value!r} is not between 0 and 24 hours")
    if not -180 <= angle <= 360:
        raise InputError(f"RA {value!r} is not between 0 and 360 degrees")
    return angle * (15 if in_hours else 1) % 360 % 360


def parse_dec(value: object) -> float:
    angle, written = _angle(value, "Dec")
    if written == "h" or abs(angle) > 90:
        raise InputError(f"Dec {value!r} is not between -90 and 90 degrees")
    return angle


def parse_position(*words: object) -> tuple[float, float]:
    """RA and Dec in degrees, from two values, or from one text or several words that hold both."""
    if len(words) == 2:
        return parse_ra(str(words[0]).rstrip(",; ")), parse_dec(words[1])
    typed = " ".join(map(str, words))
    text = re.sub(r"\b(?:r\.?a|decl?)\b\.? ?[=:]?|[()\[\]]", " ", _clean(typed)).strip()
    if packed := _PACKED.fullmatch(text):
        return parse_ra(":".join(packed.groups()[:3])), parse_dec(":".join(packed.groups()[3:]))
    for separator in (r"[;/|]", r",\s", r"(?<=[^e,\s]),?\s*(?=[+-])", r","):
        if len(halves := re.split(separator, text)) == 2:
            return parse_position(*halves)
    parts = text.split()
    if len(parts) not in (2, 4, 6):
        raise InputError(f"{typed!r} is not an RA and a Dec, such as '187.5 -5.25' or '12:30:00 -05:15:00'")
    return parse_position(" ".join(parts[: len(parts) // 2]), " ".join(parts[len(parts) // 2 :]))


def format_position(ra: float, dec: float) -> str:
    """Such as `12:30:00.00 -05:15:00.0`."""

    def parts(ticks: int, digits: int) -> str:
        seconds, fraction = divmod(ticks, 10**digits)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:0{digits}}"

    sign = "-" if dec < 0 else "+"
    return f"{parts(round(ra * 24_000) % 8_640_000, 2)} {sign}{parts(round(abs(dec) * 36_000), 1)}"
