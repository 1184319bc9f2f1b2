from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skydiff.coordinates import format_position, parse_dec, parse_position, parse_ra
from skydiff.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "187.5 -0.25", "187.5,-0.25", "187.5, -0.25", "187,5 -0,25", "187,5;-0,25", "(187.5, -0.25)", "187.5d -0.25deg",
        "12:30:00 -00:15:00", "12 30 00 -00 15 00", "12h30m00s -0d15m00s", "12:30 -0:15", "12.5h -0.25",
        "12:30:00.0-00:15:00", "J123000.0-001500", "RA=187.5 Dec=-0.25", "12h 30m 00s \u221200° 15\u2032 00\u2033",
        "1.875e2 -2.5e-1", "187d30m -0°15'00''", "\t12:30:00,0\u00a0-00:15:00,0\n",
    ],
)  # fmt: skip
def test_spellings_of_one_place(text):
    assert parse_position(text) == pytest.approx((187.5, -0.25))


def test_two_values_or_many_words():
    for words in ((187.5, 5), ("12:30", "+5"), ("12", "30", "00", "05", "00", "00"), ("187.5,", "5")):
        assert parse_position(*words) == (187.5, 5)
    assert parse_ra(12.5, unit="hour") == 187.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("25:00:00 +05:00:00", "24 hours"),
        ("400 5", "360 degrees"),
        ("5 187.5", "Dec"),
        ("12:75:00 5", "60 minutes"),
        ("12.5:30 5", "fraction"),
        ("12:30:00 05:15:00S", "neither"),
        ("nan nan", "neither"),
        ("187.5", "not an RA and a Dec"),
        ("1" * 300, "too long"),
    ],
)
def test_bad_text_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_position(text)


@given(st.floats(0, 360, exclude_max=True), st.floats(-90, 90))
def test_formatted_positions_read_back(ra, dec):
    found = parse_position(format_position(ra, dec))
    assert abs((found[0] - ra + 180) % 360 - 180) < 3e-5
    assert found[1] == pytest.approx(dec, abs=2e-5)


@given(st.text("0123456789+-.,: hdmse°'\"J;", max_size=30) | st.text(max_size=20))
def test_any_text_gives_a_position_or_an_input_error(text):
    with suppress(InputError):
        ra, dec = parse_position(text)
        assert 0 <= ra < 360
        assert abs(dec) <= 90
    with suppress(InputError):
        assert abs(parse_dec(text)) <= 90
