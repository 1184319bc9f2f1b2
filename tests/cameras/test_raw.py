import tomllib

import numpy as np
import pytest
from astropy.io import fits

from skydiff import db
from skydiff.cameras.draft import draft_profile
from skydiff.cameras.frames import read_frame
from skydiff.cameras.profile import load_profile, parse_profile
from skydiff.cameras.raw import read_ccd
from skydiff.errors import InputError
from skydiff.imaging.flags import Flag
from skydiff.io.images import read_exposure

CARDS = {"EXPTIME": 60, "DATE-OBS": "2024-05-13T04:32:47", "RA": 10.0, "DEC": 20.0}
GENERIC = load_profile("generic")
LIGHT = np.random.default_rng(0).integers(0, 5000, (60, 80)) * 6


def profile(text):
    return parse_profile(tomllib.loads(text), "camera.toml")


def write(path, *extensions, cards=CARDS):
    """A frame of (pixels, cards) extensions."""
    images = [fits.ImageHDU(np.asarray(data, np.uint16), fits.Header(own)) for data, own in extensions]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header(cards)), *images]).writeto(path)
    return path


def read_out(light, level):
    return np.hstack([light, np.zeros((len(light), 10))]) + level


def test_the_overscan_is_followed_row_by_row_and_trimmed(tmp_path):
    raw = read_out(LIGHT, np.random.default_rng(1).integers(900, 1100, (60, 1)))
    raw[5, 85], raw[7, 7] = 30_000, 65_535
    path = write(tmp_path / "a.fits", (raw, {"DATASEC": "[1:80,1:60]", "BIASSEC": "[ 81: 90, 1: 60]"}))
    exposure = read_ccd(path, GENERIC, 0)
    assert np.argwhere(exposure.mask == Flag.SATURATED).tolist() == [[7, 7]]
    assert np.abs(exposure.data - LIGHT)[exposure.mask == 0].max() < 0.01
    assert "BIASSEC" not in exposure.cards


def test_a_steady_overscan_adds_no_row_noise(tmp_path):
    raw = np.rint(np.random.default_rng(2).normal(1000, 8, (600, 40)))
    raw[:, :30] = 1000
    path = write(tmp_path / "a.fits", (raw, {"BIASSEC": "[31:40,1:600]"}))
    assert read_ccd(path, GENERIC, 0).data.std() < 0.3 * 8 / np.sqrt(10)


def test_two_amplifiers_with_their_overscans_between_them(tmp_path):
    raw = np.hstack([read_out(LIGHT[:, :40] / 2, 500), read_out(LIGHT[:, :39:-1] / 3, 900)[:, ::-1]])
    sections = {"DATASECA": "[1:40,1:60]", "BIASSECA": "[41:50,1:60]", "DATASECB": "[61:100,1:60]"}
    path = write(tmp_path / "a.fits", (raw, sections | {"BIASSECB": "[51:60,1:60]", "GAINA": 2, "GAINB": 3}))
    written = profile("""
        [[amplifiers]]
        data = "[1:40,1:60]"
        overscan = "[41:50,1:60]"
        gain = 2
        [[amplifiers]]
        data = "DATASECB"
        overscan = "BIASSECB"
        gain = 3
    """)
    for camera in (GENERIC, written):
        exposure = read_ccd(path, camera, 0)
        assert exposure.data * exposure.gain == pytest.approx(LIGHT, rel=1e-5)
    overruled = read_ccd(path, profile("gain = 1.5"), 0)
    assert overruled.gain == 1.5
    assert (overruled.data == exposure.data).all()


def test_amplifiers_in_extensions_are_flipped_into_place(tmp_path):
    same = {"DATASEC": "[1:40,1:60]", "BIASSEC": "[41:50,1:60]", "CCDNAME": "chip"}
    path = write(
        tmp_path / "a.fits",
        (read_out(LIGHT[:, :39:-1], 900), same | {"DETSEC": "[160:81,1:120]"}),
        (read_out(LIGHT[:, :40], 500), same | {"DETSEC": "[1:80,1:120]"}),
    )
    assert read_frame(path, GENERIC).ccds == (0,)
    assert (read_ccd(path, GENERIC, 0).data == LIGHT).all()


def test_the_wcs_follows_the_trim(tmp_path):
    wcs = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 5, "CRVAL2": 5, "CDELT1": -3e-4, "CDELT2": 3e-4}
    path = write(tmp_path / "a.fits", (LIGHT, wcs | {"DATASEC": "[11:80,3:60]"}))
    expected = read_exposure(path).wcs.all_pix2world([[30, 22]], 0)
    assert read_ccd(path, GENERIC, 0).wcs.all_pix2world([[20, 20]], 0) == pytest.approx(expected, abs=1e-7)


def test_dead_and_missing_ccds(tmp_path):
    path = write(tmp_path / "a.fits", *((LIGHT + ccd, {"CCDID": str(ccd)}) for ccd in (7, 3, 4)))
    frame = read_frame(path, camera := profile("ccds = [3, 4, 5, 7]\ndead_ccds = [3]"))
    assert (frame.ccds, frame.missing_ccds) == ((4, 7), (5,))
    assert (read_ccd(path, camera, 7).data == LIGHT + 7).all()
    with pytest.raises(InputError, match=r"a\.fits: has no CCD 5"):
        read_ccd(path, camera, 5)


@pytest.mark.parametrize(("stated", "text"), [({"TIMESYS": "TAI"}, ""), ({}, '[time]\nscale = "TAI"')])
def test_times_on_another_scale_do_not_outlive_the_reading(tmp_path, stated, text):
    cards = read_ccd(write(tmp_path / "a.fits", (LIGHT, {}), cards=CARDS | stated), profile(text), 0).cards
    assert (cards["TIMESYS"], "DATE-OBS" in cards) == ("UTC", False)
    assert cards["MJD-AVG"] == pytest.approx(60443 + (4 * 3600 + 32 * 60 + 47 + 30 - 37) / 86400, abs=1e-8)


def test_a_frame_that_does_not_fit_its_profile(tmp_path):
    path = write(tmp_path / "a.fits", (LIGHT, {}))
    with pytest.raises(InputError, match=r"a\.fits: is 80 x 60 pixels.*binned"):
        read_ccd(path, profile('[[amplifiers]]\ndata = "[1:160,1:120]"'), 0)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match="truncated"):
        read_frame(path, GENERIC)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("saturaton = 5", "unknown key 'saturaton'; did you mean 'saturation'"),
        ('[keywords]\nfiltr = "F"', r"\[keywords\]: unknown key 'filtr'; did you mean 'filter'"),
        ('[[amplifiers]]\ndata = "D"\noverscn = "B"', "did you mean 'overscan'"),
        ('[[amplifiers]]\ndata = "[0:10,1:10]"', "counted from 1"),
        ("gain = -1", "gain"),
        ("version = 2", "newer skydiff"),
    ],
)
def test_a_fault_in_a_profile_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        profile(text)


def test_an_unknown_profile():
    with pytest.raises(InputError, match="did you mean 'simulator'"):
        load_profile("simulater")


def test_a_draft_says_what_it_could_not_tell(tmp_path):
    draft = draft_profile(write(tmp_path / "a.fits", (LIGHT, {}), cards={"INSTRUME": 'My "Cam" \\ #1', "GAIN": 139}))
    assert profile(draft.text).name == "my-cam-1"
    for subject in ("pixel scale", "GAIN = 139 is a setting", "overscan", "no time", "no RA", "no filter", "longitude"):
        assert any(subject in line for line in draft.unknowns)


@pytest.mark.parametrize(
    ("latitude", "longitude", "doubted"),
    [
        (-30.25, -70.75, False),
        ("30 15 00 S", "70 45 00 W", False),
        ("S30:15:00", "W70.75", False),
        ("-30.25 S", "-70.75 W", False),
        ("30.25 S", "289.25 E", False),
        ("-30D15M00S", (70.75, "degrees west"), False),
        (-30.25, 70.75, True),
    ],
)
def test_a_draft_puts_a_chilean_site_in_chile(tmp_path, latitude, longitude, doubted):
    header = fits.Header(CARDS)
    header.update({"SITELAT": latitude, "SITELONG": longitude})
    draft = draft_profile(write(tmp_path / "a.fits", (LIGHT, {}), cards=header))
    site = profile(draft.text).site
    assert (site.latitude_deg, site.longitude_deg) == (-30.25, -70.75)
    assert any("the Sun was up" in line for line in draft.unknowns) == doubted


@pytest.mark.parametrize("longitude", ["210.9 W", (210.9, "degrees west"), "149.1 E"])
def test_a_longitude_may_be_counted_westward_past_180(tmp_path, longitude):
    header = fits.Header(CARDS)
    header["SITELONG"] = longitude
    assert (
        profile(draft_profile(write(tmp_path / "a.fits", (LIGHT, {}), cards=header)).text).site.longitude_deg == 149.1
    )


def test_a_draft_doubts_a_clock_on_local_time(tmp_path):
    cards = CARDS | {"DATE-OBS": "2024-05-13T22:00:00", "SITELAT": 37.0, "SITELONG": -121.0}
    draft = draft_profile(write(tmp_path / "a.fits", (LIGHT, {}), cards=cards))
    assert profile(draft.text).site.longitude_deg == -121
    assert any("clock is UTC" in line for line in draft.unknowns)


def test_the_real_decam_longitude_is_west(test_data):
    path = min((test_data / "images/series-decam-legacy").glob("*ooi*"))
    assert profile(draft_profile(path).text).site.longitude_deg == pytest.approx(-70.81, abs=0.01)


@pytest.mark.parametrize(
    ("name", "kinds", "shape", "gain"),
    [
        ("raw-nickel", {"bias": 4, "flat": 3, "science": 3}, (1024, 1024), None),
        ("raw-bsu-sn2022yid", {"dark": 3, "flat": 3, "science": 3}, (1023, 1536), 2.58),
    ],
)
def test_real_raw_sets_from_one_science_frame(test_data, site, configure, cli, name, kinds, shape, gain):
    paths = sorted((test_data / "images" / name).glob("*.fit*"))
    text = draft_profile(paths[-1]).text
    exposure = read_ccd(paths[-1], profile(text), 0)
    assert (exposure.data.shape, exposure.gain) == (shape, pytest.approx(gain))
    (site.root / "camera.toml").write_text(text)
    configure('[camera]\nprofile = "camera.toml"')
    result = cli("process", *paths, "--site", site.root, "--ranks", "1")
    with db.connect(site) as conn:
        assert dict(conn.execute("SELECT kind, count(*) FROM frames GROUP BY kind").fetchall()) == kinds
    assert (result.out + result.err).count("no catalogue covers the field") >= 3


def test_the_example_in_the_manual_is_a_profile(request):
    page = (request.config.rootpath / "docs/cameras.md").read_text()
    example = page.partition("## Example\n\n```toml\n")[2].partition("```")[0]
    assert [amplifier.gain for amplifier in profile(example).amplifiers] == [1.8, 1.9]
