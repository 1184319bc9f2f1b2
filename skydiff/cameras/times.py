"""When an exposure was taken. Every time leaves this module as the exposure's middle, in UTC."""

import re
from datetime import UTC, datetime, timedelta

from skydiff.cameras.cards import Cards, first_value, values
from skydiff.cameras.profile import Clock
from skydiff.errors import InputError

MJD_ZERO = datetime(1858, 11, 17, tzinfo=UTC)
JD_OF_MJD_ZERO = 2_400_000.5
YEARS = range(1880, 2200)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Seconds by which each scale is ahead of TAI. TDB is within 2 ms of TT, and UT1 within 0.9 s of UTC.
AHEAD_OF_TAI = {"TAI": 0.0, "IAT": 0.0, "GPS": -19.0} | dict.fromkeys(("TT", "TDT", "ET", "TDB"), 32.184)
LIKE_UTC = ("UTC", "UT", "UT1", "GMT")

_TIME = re.compile(
    r"(?<![\d:])(\d\d?):(\d\d?)(?::(\d\d?(?:[.,]\d*)?))?(?: ?([ap]m))?(?: ?(?:z|utc?|gmt))?(?: ?([+-]\d\d):?(\d\d)?)?",
    re.ASCII,
)
_PACKED = re.compile(r"^(\d{4})-?(\d\d)-?(\d\d)(?:[t_ ]?(\d\d)[-_]?(\d\d)[-_]?(\d\d)(?![\d:])|[t_ ]|$)", re.ASCII)


def to_mjd(time: datetime) -> float:
    return (time - MJD_ZERO) / timedelta(days=1)


def from_mjd(mjd: float) -> datetime:
    return MJD_ZERO + timedelta(days=mjd)


def to_utc(time: datetime, scale: str) -> datetime:
    """The UTC of a clock reading on another scale."""
    name = scale.strip().upper().partition("(")[0]
    if name in LIKE_UTC:
        return time
    if name not in AHEAD_OF_TAI:
        raise InputError(f"unknown time scale {scale!r}; known: {', '.join([*LIKE_UTC, *AHEAD_OF_TAI])}")
    import erfa

    utc = tai = time - timedelta(seconds=AHEAD_OF_TAI[name])
    for _ in range(2):
        # The bare function does not warn of years past its table of leap seconds.
        utc = tai - timedelta(seconds=float(erfa.ufunc.dat(utc.year, utc.month, utc.day, 0.0)[0]))
    return utc


def parse_time(value: object, *, time_of_day: object = None, date_order: str | None = None) -> datetime:
    """A date and time in any usual spelling, an MJD or a JD. `time_of_day` completes a date that has none."""
    text = " ".join(str(value).lower().split())[:100]
    if re.fullmatch(r"(24\d{5}|\d{4,6})(\.\d*)?", text, re.ASCII):
        days = float(text)
        time = from_mjd(days - JD_OF_MJD_ZERO if days > 2e6 else days)
    else:
        text = _PACKED.sub(lambda m: "{}-{}-{} ".format(*m.groups()) + (":".join(m.groups()[3:]) if m[4] else ""), text)
        clock = _TIME.search(text)
        day = _date(text.replace(clock[0], " ") if clock else text, date_order, value)
        clock = clock or _TIME.fullmatch(str(time_of_day).strip().lower())
        if not clock:
            raise InputError(f"{value!r} has a date but no time of day")
        time = day + _since_midnight(clock)
    if time.year not in YEARS:
        raise InputError(f"{value!r} would be in the year {time.year}")
    return time


def _since_midnight(clock: re.Match[str]) -> timedelta:
    hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in clock.groups()[:3])
    if hours > (12 if clock[4] else 24) or minutes > 59 or seconds >= 61:
        raise InputError(f"{clock[0]!r} is not a time of day")
    if clock[4]:
        hours = hours % 12 + (12 if clock[4] == "pm" else 0)
    if clock[5]:
        hours, minutes = hours - int(clock[5]), minutes - int(clock[5][0] + (clock[6] or "0"))
    return timedelta(hours=hours, minutes=minutes, seconds=seconds)


def _date(text: str, order: str | None, value: object) -> datetime:
    text = re.sub(r"(?<=\d)(t|st|nd|rd|th)\b|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(utc?|gmt)\b", " ", text)
    parts = re.findall(r"[0-9]+|[a-z]+", text)
    named = [part for part in parts if part[:3] in MONTHS]
    digits = [part for part in parts if part.isdigit() and len(part) <= 4]
    if len(parts) != 3 or len(named) > 1 or len(digits) + len(named) != 3:
        raise InputError(f"{value!r} is not a date")
    if len(digits[0]) == 4:
        order = "ymd"
    elif order is None and (named or "." in text):
        order = "dmy"
    elif order is None and len(digits[2]) == 2 and int(digits[2]) >= 50:
        order = "dmy"  # the FITS form of last century
    elif order is None and len(digits[2]) == 4 and (max(map(int, digits[:2])) > 12 or digits[0] == digits[1]):
        order = "mdy" if int(digits[1]) > 12 else "dmy"
    elif order is None:
        raise InputError(f"{value!r} is ambiguous; set date_order (dmy, mdy or ymd) under [time] in the camera profile")
    fields = dict(zip(order.replace("m", "") if named else order, map(int, digits), strict=True))
    year = fields["y"] + (0 if fields["y"] > 99 else 1900 if fields["y"] >= 50 else 2000)
    try:
        time = datetime(year, MONTHS.index(named[0][:3]) + 1 if named else fields["m"], fields["d"], tzinfo=UTC)
    except ValueError as error:
        raise InputError(f"{value!r} is not a date: {error}") from error
    if year not in YEARS:
        raise InputError(f"{value!r} would be in the year {year}")
    return time


def find_time(cards: Cards, exposure_s: float, clock: Clock) -> tuple[datetime, str, str]:
    """The exposure's middle in UTC, the keyword that gave it, and whether that marks its start, middle or end."""
    scale = clock.scale or str(first_value(cards, ("TIMESYS",)) or "UTC")
    time_of_day = first_value(cards, clock.time_of_day)
    problems = []
    for marks, keywords, share in clock.searched():
        for keyword, value in values(cards, keywords):
            try:
                time = parse_time(value, time_of_day=time_of_day, date_order=clock.date_order)
            except InputError as error:
                problems.append(f"{keyword} {error}")
                continue
            return to_utc(time + timedelta(seconds=share * exposure_s), scale), keyword, marks
    known = ", ".join([keyword for _, keywords, _ in clock.searched() for keyword in keywords][:8])
    raise InputError(problems[0] if problems else f"the header gives no time (looked for {known})")
