from contextlib import suppress
from datetime import UTC, date, datetime

import pytest
from astropy.coordinates import FK5, SkyCoord
from astropy.io import fits
from astropy.time import Time
from hypothesis import given
from hypothesis import strategies as st

from skydiff.cameras.cards import CommentedCards
from skydiff.cameras.frames import describe
from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import Clock, Location, Profile, load_profile
from skydiff.cameras.times import parse_time
from skydiff.errors import InputError

MIDDLE = datetime(2024, 5, 13, 4, 33, 17, tzinfo=UTC)
USUAL = {"EXPTIME": 60, "DATE-OBS": "2024-05-13T04:32:47"}


def frame(cards, **profile):
    header = fits.Header([(key, *(value if isinstance(value, tuple) else [value])) for key, value in cards.items()])
    return describe(CommentedCards([header]), Profile(**profile))


@pytest.mark.parametrize(
    "cards",
    [
        *(
            {"DATE-OBS": text}
            for text in (
                "2024-05-13T04:32:47", "2024-05-13 04:32:47.000", "2024-05-13T04:32:47Z", "2024/05/13 04:32:47",
                "2024-05-13T06:32:47+02:00", "2024-05-12T22:02:47-0630", "20240513T043247", "2024-05-13T04-32-47",
                "13/05/2024 04:32:47", "05/13/2024 4:32:47 AM", "13.05.2024 04:32:47,0", "13-May-2024 04:32:47 UT",
                "May 13, 2024 04:32:47", "Mon May 13 04:32:47 2024", "20240513 04:32:47",
            )
        ),
        {"DATE-OBS": "2024-05-13", "TIME-OBS": "04:32:47"},
        {"DATE-OBS": "2024-05-13", "MJD-OBS": 60443.189432870},
        {"JD": 2460443.689432870},
        {"DATE-AVG": "2024-05-13T04:33:17", "DATE-OBS": "2024-05-13T04:30:00"},
        {"DATE-END": "2024-05-13T04:33:47"},
        {"DATE-OBS": "2024-05-13T04:33:24", "TIMESYS": "TAI"},
        {"DATE-OBS": "2024-05-13T04:33:56.184", "TIMESYS": "TT"},
        {"DATE-OBS": "2024-05-13T04:33:05", "TIMESYS": "GPS"},
    ],
)  # fmt: skip
def test_every_time_becomes_the_middle_in_utc(cards):
    found = frame(cards | {"EXPTIME": "60"})
    assert abs((found.middle - MIDDLE).total_seconds()) < 1e-3
    assert found.time_scale == "UTC"


@pytest.mark.parametrize("text", ["1999-06-01T00:00:00", "2017-01-01T00:00:10", "2017-01-01T00:01:00"])
def test_leap_seconds_agree_with_astropy(text):
    expected = Time(text, scale="tai").utc.to_datetime(UTC)
    assert frame({"DATE-AVG": text, "TIMESYS": "TAI", "EXPTIME": 1}).middle == expected


def test_a_profile_says_what_its_time_marks():
    cards = {"EXPTIME": 60, "DATE-OBS": "2024-05-13T04:34:24"}
    assert frame(cards, time=Clock(end="date-obs", scale="TAI")).middle == MIDDLE


@pytest.mark.parametrize(
    ("cards", "cause"),
    [
        ({"DATE-OBS": "05/06/2024 04:00:00"}, "ambiguous; set date_order"),
        ({"DATE-OBS": "2024-05-13"}, "no time of day"),
        ({"DATE-OBS": "2024-02-30T01:00:00"}, "not a date"),
        ({"DATE": "2024-05-13T04:32:47"}, "gives no time"),
        (USUAL | {"TIMESYS": "LOCAL"}, "unknown time scale"),
        (USUAL | {"EXPTIME": -1}, "no exposure time"),
        (USUAL | {"RA": "left", "DEC": 5}, "pointing"),
    ],
)
def test_what_cannot_be_read_is_named(cards, cause):
    with pytest.raises(InputError, match=cause):
        frame({"EXPTIME": 60} | cards)


def test_date_order_settles_an_ambiguous_date():
    assert parse_time("05/06/24 04:00", date_order="mdy").date() == date(2024, 5, 6)
    assert parse_time("19/05/94", time_of_day="15:41:16").date() == date(1994, 5, 19)


@given(st.lists(st.sampled_from([*"-/.:T +0159", "2024", "9999", "0001", "may", "12", "04:32", "pm"]), max_size=12))
def test_any_text_gives_a_time_or_an_input_error(parts):
    with suppress(InputError):
        assert parse_time("".join(parts), time_of_day="1:2:3").tzinfo is UTC


@pytest.mark.parametrize(
    "cards",
    [
        {"RA": 187.5, "DEC": -0.25},
        {"RA": "12:30:00", "DEC": "-00:15:00"},
        {"OBJCTRA": "12 30 00", "OBJCTDEC": "-00 15 00"},
        {"RA": (12.5, "[hours] right ascension"), "DEC": "-0.25"},
        {"RA": "N/A", "DEC": "", "TELRA": 187.5, "TELDEC": -0.25},
    ],
)
def test_pointings(cards):
    found = frame(USUAL | cards)
    assert (found.ra, found.dec) == pytest.approx((187.5, -0.25))
    assert found.galactic_latitude_deg == pytest.approx(SkyCoord(187.5, -0.25, unit="deg").galactic.b.deg, abs=1e-3)


def test_a_pointing_of_date_is_precessed():
    moved = SkyCoord(187.5, 60, unit="deg").transform_to(FK5(equinox="J2024.36"))
    for cards in ({"RA": moved.ra.deg, "EQUINOX": 2024.36}, {"RA": (moved.ra.deg, "RA of date")}):
        found = frame(USUAL | cards | {"DEC": moved.dec.deg})
        assert (found.ra, found.dec) == pytest.approx((187.5, 60), abs=2e-4)


@pytest.mark.parametrize(
    ("cards", "kind"),
    [
        ({"IMAGETYP": "Light Frame", "OBJECT": "Dark Shark Nebula"}, "science"),
        ({"OBJECT": "Flat Galaxy 12"}, "science"),
        ({"IMAGETYP": "FLAT"}, "flat"),
        ({"IMAGETYP": "Dark Flat"}, "dark"),
        ({"IMAGETYP": "zero"}, "bias"),
        ({"OBSTYPE": "DARK", "EXPTIME": 0}, "bias"),
        ({"OBSTYPE": "OBJECT", "OBJECT": "Twilight_flat_V"}, "flat"),
        ({"IMGTYP": "focus"}, "other"),
        ({"FRAME": 17, "OBSTYPE": "FLAT"}, "flat"),
        ({"OBJECT": "M31 offset"}, "science"),
        ({"OBJECT": "offset 3", "EXPTIME": 0.001}, "bias"),
    ],
)
def test_kinds(cards, kind):
    assert frame(USUAL | cards).kind == kind


@pytest.mark.parametrize(
    "card",
    [
        (60_000, "[ms] exposure"),
        (60_000, "in milli-seconds"),
        (60_000, "in milli seconds"),
        (60_000, "the shutter's time in ms"),
        (1, "Exposure time minutes"),
        (60, "[s] min 0.1"),
        (60, ""),
    ],
)
def test_an_exposure_time_in_the_unit_that_its_comment_names(card):
    found = frame(USUAL | {"EXPTIME": card})
    assert (found.exposure_s, found.middle) == (60, MIDDLE)


def test_scale_from_the_optics():
    assert frame(USUAL | {"XPIXSZ": 9.0, "FOCALLEN": 1000}).scale_arcsec == pytest.approx(1.856, abs=1e-3)
    assert frame(USUAL | {"XPIXSZ": 9.0, "FOCALLEN": 0}).scale_arcsec is None


def test_a_night_runs_from_local_noon_to_noon():
    for longitude in (-120.0, 240.0):
        profile = Profile(site=Location(longitude_deg=longitude))
        assert night_of(datetime(2024, 5, 13, 19, 59, tzinfo=UTC), profile) == date(2024, 5, 12)
        assert night_of(datetime(2024, 5, 13, 20, 1, tzinfo=UTC), profile) == date(2024, 5, 13)


def test_the_real_ptf_headers(test_data):
    folder, profile = test_data / "images/ptf-image-and-headers", load_profile("ptf")
    text = describe(CommentedCards([fits.Header.fromtextfile(folder / "PTF_r_chip01_tpv.txt")]), profile)
    assert (text.kind, text.filter, text.field, text.ra, text.dec) == ("science", "R", "3840", 70.105263, 25.875)
    assert text.middle == datetime(2012, 3, 5, 3, 27, 49, 794_000, tzinfo=UTC)
    image = describe(CommentedCards([fits.getheader(folder / "PTF_Cropped.fits")]), profile)
    assert (image.field, image.ra, image.dec, image.night) == ("100037", 149.92211, 68.90741, date(2012, 11, 19))
    assert image.mjd == pytest.approx(56251.38368 + 30 / 86400, abs=1e-5)
