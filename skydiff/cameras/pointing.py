"""Where a header says the telescope pointed, and at what scale."""

import math
import re
from datetime import datetime

from skydiff.cameras.cards import Cards, comment, first_positive, first_value, numbers, values
from skydiff.cameras.profile import Profile
from skydiff.catalogs.geometry import separation_arcsec
from skydiff.coordinates import parse_dec, parse_ra
from skydiff.errors import InputError

GALACTIC_POLE_DEG = (192.85948, 27.12825)
ARCSEC_PER_RADIAN = 206_264.806


def find_pointing(cards: Cards, profile: Profile, time: datetime | None = None) -> tuple[float, float, str, str] | None:
    """ICRS RA and Dec in degrees and the keywords that gave them, or None. A pointing that is garbled is an error."""
    sky_axes = str(cards.get("CTYPE1", "RA")).upper().startswith("RA")
    ras, decs = (
        [(keyword, value) for keyword, value in values(cards, keywords) if sky_axes or not keyword.startswith("CRVAL")]
        for keywords in (profile.keywords.ra, profile.keywords.dec)
    )
    problem = None
    for (ra_key, ra_text), (dec_key, dec_text) in zip(ras, decs, strict=False):
        in_hours = re.search(r"\b(h|hrs?|hours?)\b", comment(cards, ra_key)) and "deg" not in comment(cards, ra_key)
        try:
            ra = parse_ra(ra_text, unit=profile.pointing.ra_unit or ("hour" if in_hours else None))
            dec = parse_dec(dec_text)
        except InputError as error:
            problem = problem or InputError(f"its pointing ({ra_key}, {dec_key}) cannot be read: {error}")
            continue
        return *_to_j2000(ra, dec, _equinox(cards, profile, ra_key, time)), ra_key, dec_key
    if problem:
        raise problem
    return None


def _equinox(cards: Cards, profile: Profile, keyword: str, time: datetime | None) -> float:
    stated = profile.pointing.equinox
    if stated is None and re.search(r"of date|apparent|jnow|\bap equinox", comment(cards, keyword)):
        stated = "date"
    if stated == "date":
        return 1970 + time.timestamp() / (365.25 * 86_400) if time else 2000.0
    if stated is not None:
        return float(stated)
    year = re.fullmatch(r"[JB]?((?:18|19|20|21)\d\d(?:\.\d*)?)", str(first_value(cards, ("EQUINOX", "EPOCH"))))
    return float(year[1]) if year and "2000" not in comment(cards, keyword) else 2000.0


def _to_j2000(ra: float, dec: float, equinox: float) -> tuple[float, float]:
    if equinox == 2000:
        return ra, dec
    import erfa

    vector = erfa.pmat06(*erfa.epj2jd(equinox)).T @ erfa.s2c(math.radians(ra), math.radians(dec))
    longitude, latitude = erfa.c2s(vector)
    return math.degrees(longitude) % 360, math.degrees(latitude)


def find_scale(cards: Cards, profile: Profile) -> tuple[float, str] | None:
    """Arcseconds per pixel, and what gave it."""
    if profile.scale_arcsec:
        return profile.scale_arcsec, "the profile"
    for keyword, scale in numbers(cards, profile.keywords.scale):
        if scale and "mm" not in comment(cards, keyword):
            return abs(scale) * (3600 if re.search(r"\bdeg", comment(cards, keyword)) else 1), keyword
    if str(cards.get("CTYPE1", "")).upper().startswith(("RA", "DEC")):
        column = [value for _, value in numbers(cards, ("CD1_1", "CD2_1"))]
        turned = math.hypot(*(value for _, value in numbers(cards, ("PC1_1", "PC2_1")))) or 1.0
        degrees = math.hypot(*column) or abs(dict(numbers(cards, "CDELT1")).get("CDELT1", 1.0)) * turned
        if 0 < degrees < 1:
            return degrees * 3600, "the WCS"
    pixel_um, focal_mm = first_positive(cards, ("XPIXSZ", "PIXSIZE1")), first_positive(cards, "FOCALLEN")
    if pixel_um and focal_mm:
        return ARCSEC_PER_RADIAN * pixel_um / 1000 / focal_mm, "the pixel size and FOCALLEN"
    return None


def galactic_latitude(ra: float, dec: float) -> float:
    return 90 - float(separation_arcsec(ra, dec, *GALACTIC_POLE_DEG)) / 3600
