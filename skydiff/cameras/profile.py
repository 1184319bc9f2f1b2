"""A camera profile: where one camera's files keep what skydiff needs. The defaults are the usual keywords."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from skydiff.cameras.cards import EXPOSURE_CARDS, Keywords, as_tuple, parse_section
from skydiff.errors import InputError
from skydiff.site import Site, convert, read_toml, suggestion

VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")

type Positive = Annotated[float, Meta(gt=0, lt=1e12)]

USUAL_MIDDLE = ("MJD-AVG", "DATE-AVG", "MJD-MID", "DATE-MID", "MIDPOINT", "JD-MID")
USUAL_START = (
    "DATE-BEG", "DATE-OBS", "UTC-OBS", "DATE_OBS", "DATEOBS", "MJD-BEG", "MJD-OBS", "MJD_OBS", "OBSMJD", "EXPSTART",
    "MJD", "OBSJD", "JD-OBS", "JD",
)  # fmt: skip
USUAL_END = ("DATE-END", "MJD-END", "EXPEND")


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the profile."""


class HeaderKeywords(Table, frozen=True):
    """Each is one keyword, or a list to try in order."""

    # FRAME comes last, since it often holds a serial number or a coordinate frame.
    kind: Keywords = ("IMAGETYP", "IMGTYP", "IMGTYPE", "FRAMETYP", "OBSTYPE", "EXPTYPE", "DATA-TYP", "FRAME")
    object: Keywords = ("OBJECT", "TARGNAME", "OBJNAME", "TARGET")
    field: Keywords = ("FIELD", "FIELDID", "FIELD_ID", "PTFFIELD", "TILE")
    filter: Keywords = ("FILTER", "FILTNAM", "FILTNAME", "FILTNAM1", "FILTERS", "FILTER1", "BAND", "INSFLNAM")
    exposure: Keywords = EXPOSURE_CARDS
    ra: Keywords = ("RA", "OBJRAD", "OBJCTRA", "OBJRA", "RA_DEG", "RA-DEG", "TELRA", "TEL-RA", "RA_TARG", "CRVAL1")
    dec: Keywords = (
        "DEC", "OBJDECD", "OBJCTDEC", "OBJDEC", "DEC_DEG", "DEC-DEG", "TELDEC", "TEL-DEC", "DEC_TARG", "CRVAL2",
    )  # fmt: skip
    scale: Keywords = ("PIXSCALE", "PIXSCAL1", "PIXSCAL", "SECPIX", "SECPIX1", "PIXELSCL", "CCDSCALE", "SCALE")
    airmass: Keywords = ("AIRMASS", "SECZ")
    ccd: Keywords = ("CCDID", "CCDNUM", "CCD_ID", "CHIPID", "CCDNAME")
    gain: Keywords = ("EGAIN", "GAIN", "CCDGAIN", "ATODGAIN")
    read_noise: Keywords = ("READNOI", "RDNOISE", "READNOIS", "RON", "ENOISE")
    saturation: Keywords = ("SATURVAL", "SATURATE", "SATLEVEL", "SATURAT", "MAXLIN")


class Kinds(Table, frozen=True):
    """Words that name each kind of frame, in any letter case. Any other frame is science."""

    bias: tuple[str, ...] = ("bias", "biases", "zero", "offset")
    dark: tuple[str, ...] = ("dark", "darks", "darkflat", "flatdark")
    flat: tuple[str, ...] = ("flat", "flats", "flatfield", "skyflat", "domeflat", "twiflat", "twilight", "dome")
    other: tuple[str, ...] = ("focus", "test", "pointing", "arc", "comp", "fringe", "junk", "guide")


class Clock(Table, frozen=True):
    """Naming any of `start`, `middle` and `end` turns off the usual keywords for all three."""

    start: Keywords = ()
    middle: Keywords = ()
    end: Keywords = ()
    time_of_day: Keywords = ("TIME-OBS", "TIME_OBS", "UTSTART", "UT-START", "UTC-OBS", "UTC", "UT", "UTTIME")
    scale: Literal["UTC", "TAI", "TT", "TDB", "GPS"] | None = None  # by default TIMESYS, or else UTC
    date_order: Literal["dmy", "mdy", "ymd"] | None = None

    def searched(self) -> list[tuple[str, tuple[str, ...], float]]:
        """What each group of keywords marks, and the share of the exposure time from there to the middle."""
        named = self.middle, self.start, self.end
        middle, start, end = map(as_tuple, named) if any(named) else (USUAL_MIDDLE, USUAL_START, USUAL_END)
        return [("middle", middle, 0.0), ("start", start, 0.5), ("end", end, -0.5)]


class Pointing(Table, frozen=True):
    ra_unit: Literal["deg", "hour"] | None = None
    equinox: float | Literal["date"] | None = None  # by default EQUINOX, or else 2000


class Location(Table, frozen=True):
    latitude_deg: Annotated[float, Meta(ge=-90, le=90)] | None = None
    longitude_deg: Annotated[float, Meta(ge=-180, le=360)] | None = None  # east is positive
    elevation_m: float | None = None


class Amplifier(Table, frozen=True):
    """Each section is `[x1:x2,y1:y2]`, or the keyword that holds one."""

    data: str
    overscan: str | None = None
    position: str | None = None  # in the assembled CCD; by default the data sections close up
    extension: int | str | None = None  # by default every extension has this amplifier
    ccd: int | None = None  # the CCD that `extension` is part of
    gain: Positive | None = None
    saturation: Positive | None = None

    def __post_init__(self) -> None:
        for text in (self.data, self.overscan, self.position):
            if text and not text[0].isalpha():
                try:
                    parse_section(text)
                except InputError as error:
                    raise ValueError(str(error)) from error


class Profile(Table, frozen=True):
    """A value given here wins over the header's."""

    version: int = VERSION
    name: str = "generic"
    scale_arcsec: Positive | None = None
    gain: Positive | None = None  # electrons per count
    read_noise: Positive | None = None  # electrons
    saturation: Positive | None = None  # raw counts
    filters: tuple[str, ...] = ()  # those allowed; none means any
    filter_names: dict[str, str] = {}  # as the header writes it -> as skydiff does
    catalog_bands: dict[str, str] = {}  # filter -> the catalogue's band that calibrates it
    extensions: tuple[int | str, ...] = ()  # those that hold pixels; none means all images
    ccds: tuple[int, ...] = ()  # those expected; none means whichever the file has
    dead_ccds: tuple[int, ...] = ()
    calibrations: tuple[Literal["bias", "dark", "flat"], ...] = ()  # what a science frame waits for
    keywords: HeaderKeywords = field(default_factory=HeaderKeywords)
    kinds: Kinds = field(default_factory=Kinds)
    time: Clock = field(default_factory=Clock)
    pointing: Pointing = field(default_factory=Pointing)
    site: Location = field(default_factory=Location)
    amplifiers: tuple[Amplifier, ...] = ()


class CameraSettings(Struct, frozen=True, forbid_unknown_fields=True):
    profile: str = "simulator"


def parse_profile(tables: dict[str, Any], where: str) -> Profile:
    if isinstance(version := tables.get("version"), int) and version > VERSION:
        raise InputError(f"{where}: a profile of version {version} needs a newer skydiff")
    # Each table is checked alone first, so that a misspelt key is named with the nearest right one.
    for entry in msgspec.structs.fields(Profile):
        if isinstance(entry.type, type) and issubclass(entry.type, Table) and entry.name in tables:
            convert(tables[entry.name], entry.type, f"{where} [{entry.name}]")
    for amplifier in amplifiers if isinstance(amplifiers := tables.get("amplifiers"), list) else ():
        convert(amplifier, Amplifier, f"{where} [[amplifiers]]")
    return convert(tables, Profile, where)


def load_profile(name: str | Path, *, folder: Path = Path()) -> Profile:
    """A shipped profile by its name, or a TOML file by its path from `folder`."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(str(name).lower()) or folder / Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise InputError(f"no camera profile '{name}'{suggestion(str(name), shipped)}")
    return parse_profile({"name": path.stem} | read_toml(path), str(path))


def site_profile(site: Site) -> Profile:
    return load_profile(site.settings("camera", CameraSettings).profile, folder=site.root)
