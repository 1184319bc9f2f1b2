import subprocess
import sys

import numpy as np
import pytest

from skydiff.imaging.flags import Flag
from skydiff.io.products import read_difference, write_difference
from skydiff.objects.point import Point
from skydiff.web.explain import explain
from tests.operations import made as frames
from tests.web import made


def test_each_fate_of_an_image_is_told(cli, site, conn):
    def unfinished(number, state, *, solved=False, ra=150.0, **ccd):
        key = frames.frame(conn, made.NIGHT, number, state=state, mjd=61400 + number / 100, reason="the cause", ra=ra)
        if state != "rejected":
            conn.execute(
                """INSERT INTO frame_ccds (frame_id, ccd, state, step, ra, dec, radius_deg, corners)
                   SELECT %s, 0, %s, %s, s.* FROM (SELECT) one
                   LEFT JOIN (SELECT ra, dec, radius_deg, corners FROM subtractions LIMIT 1) s ON %s""",
                [key, state, ccd.get("step"), solved],
            )

    made.candidate(conn, made.image(conn, 0), object_number=1)
    made.candidate(conn, made.image(conn, 1), object_number=1, verdict="asteroid", verdict_reason="minor planet 4")
    made.candidate(conn, made.image(conn, 2), is_real=False, real_bogus=0.1)
    made.candidate(conn, made.image(conn, 3), is_real=False, flags=int(Flag.STREAK))
    made.candidate(conn, made.image(conn, 4), dec=made.DEC + 3 / 3600)
    unfinished(5, "waiting", solved=True)
    unfinished(6, "failed", step="solve")
    unfinished(7, "rejected")
    unfinished(8, "queued")
    unfinished(9, "rejected", ra=170.0)
    made.image(conn, 10, ra=151.0)
    images = cli("explain", made.RA, made.DEC, "--site", site.root, "--json").json["images"][::-1]
    expected = [
        ("found", "scored real"), ("known", "minor planet 4"), ("bogus", "0.10, and 0.40 is needed"),
        ("vetoed", "a streak"), ("not_detected", "no longer kept"), ("waiting", "the cause"),
        ("failed", "Failed at solve: the cause"), ("rejected", "the cause"), ("pending", "queued"),
    ]  # fmt: skip
    assert [image["outcome"] for image in images] == [outcome for outcome, _ in expected]
    assert all(words in image["why"] for image, (_, words) in zip(images, expected, strict=True))
    assert [image["is_certain"] for image in images] == [True] * 6 + [False] * 3
    assert images[4]["limit_mag"] == 20.5
    for limit, lead in (2, "The newest 2 images of"), (1, "The newest 1 image of"):
        assert lead in cli("explain", "10:01:12", "+20:30:00", "--limit", limit, "--site", site.root).out
    assert cli("explain", "sky26aaaab", "--night", "2026-01-01", "--site", site.root, "--json").json["images"] == []


def test_pixels_tell_masked_from_below_threshold_from_missed(night):
    found, path = night.supernova, night.site.root / "masked.diff.fits"

    def newest(ra, dec, **options):
        return explain(night.site, night.conn, ra, dec, **options).images[0]

    query = "SELECT difference_path FROM subtractions WHERE id = %s"
    difference = read_difference(night.site.root / night.conn.execute(query, [found["subtraction_id"]]).fetchone()[0])
    grid = difference.wcs.all_pix2world([[x, 256] for x in range(100, 400, 40)], 0).tolist()
    blank = [newest(*place) for place in grid]
    quiet = [image for image in blank if image.outcome == "below_threshold"]
    assert len(quiet) >= 6
    summary = night.client.get(f"/api/subtractions/{found['subtraction_id']}").json()["summary"]
    assert f"the threshold of {summary['threshold']:.2f}" in quiet[0].why
    assert np.std([image.snr for image in quiet]) < 2.5
    assert all(19 < image.limit_mag < 21.5 and image.flux_err > 0 for image in quiet)

    missed = newest(found["ra"], found["dec"] + 0.5 / 3600, radius_arcsec=0.1)
    assert (missed.outcome, missed.mag) == ("missed", pytest.approx(found["mag"], abs=0.3))
    difference.mask[240:270] |= np.uint16(Flag.BLEED)
    write_difference(path, difference)
    with night.conn.transaction(force_rollback=True):
        night.conn.execute("UPDATE subtractions SET difference_path = %s", [path.name])
        masked = newest(*grid[blank.index(quiet[0])])
        assert (masked.outcome, "bleed trail" in masked.why) == ("masked", True)
        path.write_bytes(b"damaged")
        assert "cannot be read" in newest(*grid[blank.index(quiet[0])]).why


@pytest.mark.parametrize(
    ("snr", "outcome", "why"),
    [
        (-0.01, "below_threshold", "Forced S/N 0.0, below the threshold of 5.30"),
        (4.5, "below_threshold", "Forced S/N 4.5, below the threshold of 5.30 (4.80 on a galaxy or star)"),
        (5.0, "below_threshold", "marginal, and no peak passed the threshold of 5.30 (4.80 on a galaxy or star)"),
        (-5.0, "below_threshold", "Forced S/N -5.0, below the threshold of 5.30"),
        (5.5, "missed", 'no peak was recorded within 2"'),
    ],
)
def test_a_brightening_has_a_lower_threshold_on_a_host(site, conn, monkeypatch, snr, outcome, why):
    made.image(conn)
    summary = '{"threshold": 5.3, "threshold_on_hosts": 4.8}'
    conn.execute("UPDATE subtractions SET difference_path = 'kept.fits', summary = %s", [summary])
    point = Point(mjd=61400, filter="R", flux=snr, flux_err=1)
    monkeypatch.setattr("skydiff.objects.lightcurve.forced_point", lambda *_, **__: point)
    (image,) = explain(site, conn, made.RA, made.DEC).images
    assert image.outcome == outcome
    assert image.why.endswith(why)


def test_a_recorded_peak_that_is_only_too_faint_is_below_threshold(site, conn):
    made.candidate(conn, made.image(conn, 0), is_real=False, flags=int(Flag.LOW_SNR))
    made.candidate(conn, made.image(conn, 1), is_real=False, flags=int(Flag.LOW_SNR | Flag.STREAK))
    assert [image.outcome for image in explain(site, conn, made.RA, made.DEC).images] == ["vetoed", "below_threshold"]


def test_pages_and_the_command_read_nights_alike(cli, site, conn, client):
    made.candidate(conn, made.image(conn), object_number=1, verdict="hosted")
    for text in (f"{made.NIGHT}", f"{made.NIGHT:%Y%m%d}", f"{made.NIGHT:%Y/%m/%d}"):
        found = cli("explain", "SKY26aaaab", "--night", text, "--site", site.root, "--json").json
        assert found["summary"] == f"1 image of this place on the night of {made.NIGHT}: 1 found."
        assert client.get("/api/explain", params={"q": "SKY26aaaab", "night": text}).json() == found
        assert client.get("/api/status", params={"night": text}).json()["night"] == str(made.NIGHT)
        assert client.get("/timing", params={"against": text}).is_success
        assert len(client.get("/api/candidates", params={"night": text, "verdict": "Hosted"}).json()["cards"]) == 1
    assert "No image covers this place on the night of" in cli("explain", 1, 2, "--night=last", "--site", site.root).out
    for path in ("/?night=Tonight&show=", "/?night=ALL", "/operations?night=latest", "/explain?q=1+2&night="):
        assert client.get(path).is_success, path
    wrong = client.get("/?night=12/11/2026")
    assert (wrong.status_code, "with the year first" in wrong.text) == (400, True)


def test_names_of_other_catalogues_are_told_apart_from_bad_positions(cli, site, client):
    for name in ("M31", "SN 2011fe", "2011fe"):
        assert "not looked up" in client.get("/api/search", params={"q": name}).json()["detail"]
        assert "not looked up" in cli("explain", *name.split(), "--site", site.root).err
    assert "between -90 and 90" in client.get("/api/search", params={"q": "RA=10 Dec=95"}).json()["detail"]
    assert "there is no object" in cli("explain", "ZTF21aaabbbb", "--site", site.root).err


def test_southern_positions_and_bad_ones(cli, site):
    for words in (["187.5", "-5.25"], ["12:30:00", "-05:15:00"], ["12", "30", "00", "-05", "15", "00"]):
        found = cli("explain", *words, "--site", site.root, "--json").json
        assert (found["ra"], found["dec"], found["summary"]) == (187.5, -5.25, "No image covers this place.")
    result = cli("explain", "10", "95", "--site", site.root)
    assert (result.status, "between -90 and 90" in result.err) == (2, True)


def test_without_the_web_extra_explain_works_and_serve_says_what_to_install(site):
    script = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "pydantic"]))
from skydiff.cli import main
print(main(["explain", "1", "2", "--site", sys.argv[1]]), main(["serve", "--site", sys.argv[1]]))"""
    result = subprocess.run([sys.executable, "-c", script, site.root], capture_output=True, text=True)
    assert result.stdout.endswith("0 2\n"), result.stderr
    assert "pip install 'skydiff[web]'" in result.stderr
