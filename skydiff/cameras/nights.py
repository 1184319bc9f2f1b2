"""Which night a time belongs to, and a night as people type it."""

import re
from datetime import UTC, date, datetime, timedelta

from skydiff.cameras.profile import Profile, site_profile
from skydiff.errors import InputError
from skydiff.site import Site


def night_of(time: datetime, profile: Profile) -> date:
    """The date on which the night began. Nights change at the site's mean solar noon."""
    longitude = ((profile.site.longitude_deg or 0.0) + 180) % 360 - 180
    return (time + timedelta(hours=longitude / 15 - 12)).date()


def parse_night(site: Site, text: str) -> date:
    """`tonight`, `last`, or a date with the year first."""
    text = text.strip().lower()
    if text in ("tonight", "last"):
        return night_of(datetime.now(UTC), site_profile(site)) - timedelta(days=text == "last")
    if parts := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", text) or re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
        try:
            return date(*map(int, parts.groups()))
        except ValueError as error:
            raise InputError(f"night '{text}': {error}") from error
    raise InputError(f"night '{text}': give the date of its evening with the year first, `tonight` or `last`")
