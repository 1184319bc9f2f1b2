import gzip
import os
import shutil
from pathlib import Path

import pytest
from astropy.io import fits

from pipeline import ledger
from pipeline.manual import claim_frame
from scheduler.landing import Landing
from skydiff import db
from skydiff.simulate import Camera, Sky, Visit, bias_frame, flat_frame, science_frame

CAMERA = Camera(ccds=2, shape=(64, 64))


@pytest.fixture
def frame():
    return science_frame(Sky(CAMERA), Visit(mjd=61400.2))


@pytest.fixture
def look(site, conn, configure):
    """Scans the landing folder once, and returns the frames registered so far."""
    configure("[scheduler]\nsettle_s = 0\n[pipeline]\nfilters = ['R']")
    landings = {}

    def look(*, stalled=False):
        landing = landings.setdefault(stalled, Landing(site, stall_s=0 if stalled else 1e6))
        landing.scan()
        landing.take_in(conn, budget_s=1e6)
        return {row["name"]: row for row in db.rows(conn, "SELECT * FROM frames")}

    return look


def test_a_frame_is_registered_once_by_its_checksum(site, conn, look, frame):
    frame.writeto(site.landing / "a.fits")
    content = (site.landing / "a.fits").read_bytes()
    (row,) = look().values()
    assert (row["state"], row["field"], row["ccds"], str(row["night"])) == ("queued", "100", [0, 1], "2026-12-25")
    assert row["mjd"] == pytest.approx(61400.2 + 30 / 86400, abs=1e-7)
    (site.landing / "copy.FITS").write_bytes(content)
    assert list(look()) == ["a.fits"]
    assert db.value(conn, "SELECT count(*) FROM jobs") == 1
    assert (site.root / row["path"]).read_bytes() == content
    assert not list(site.landing.iterdir())


def test_a_duplicate_restores_a_raw_file_that_was_damaged(site, look, frame):
    frame.writeto(site.landing / "a.fits")
    content = (site.landing / "a.fits").read_bytes()
    (site.root / look()["a.fits"]["path"]).write_bytes(b"damaged")
    (site.landing / "a.fits").write_bytes(content)
    assert (site.root / look()["a.fits"]["path"]).read_bytes() == content


def test_another_frame_of_the_same_name_overwrites_nothing(site, conn, look, frame):
    for field in ("1", "2"):
        frame[0].header["PTFFIELD"] = field
        frame.writeto(site.landing / "a.fits")
        look()
    kept = {(site.root / path).read_bytes() for (path,) in conn.execute("SELECT path FROM frames")}
    assert len(kept) == 2


def test_a_slow_copy_is_left_alone_until_it_is_whole(site, look, frame, tmp_path):
    frame.writeto(tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    for end in range(0, len(content), 1440):
        (site.landing / "a.fits").write_bytes(content[:end])
        assert not look(), end
    (site.landing / "a.fits").write_bytes(content)
    assert look()["a.fits"]["ccds"] == [0, 1]


def test_a_frame_that_ends_at_its_last_pixel_is_taken_once_it_has_stalled(site, look, frame):
    frame.writeto(path := site.landing / "a.fits")
    os.truncate(path, path.stat().st_size - -frame[-1].size % 2880)
    assert not look()
    assert look(stalled=True)["a.fits"]["state"] == "queued"


def test_a_file_of_full_size_that_is_still_being_written_is_left_alone(site, look, frame):
    frame.writeto(site.landing / "a.fits")
    with (site.landing / "a.fits").open("r+b"):
        assert not look(stalled=True)
    assert look(stalled=True)


def test_temporaries_are_ignored_and_subfolders_and_odd_names_are_not(site, look, frame, tmp_path):
    for name in (".a.fits.Xq3a", "a.fits.part", ".~tmp~/a.fits"):
        (site.landing / name).parent.mkdir(exist_ok=True)
        frame.writeto(site.landing / name)
    assert not look(stalled=True)
    (site.landing / "night 1").mkdir()
    odd = site.landing / "night 1" / os.fsdecode(b"caf\xe9 '$x%.fits.gz")
    odd.write_bytes(gzip.compress((site.landing / "a.fits.part").read_bytes()))
    (row,) = look().values()
    assert row["state"] == "queued"
    assert (site.root / row["path"]).is_file()


def test_a_truncated_file_is_rejected_with_its_cause_and_taken_when_the_rest_comes(site, look, frame, tmp_path):
    frame.writeto(tmp_path / "whole")
    (site.landing / "a.fits").write_bytes((tmp_path / "whole").read_bytes()[:-5000])
    (site.landing / "b.fits").write_text("not an image")
    frames = look(stalled=True)
    assert [frames[name]["state"] for name in ("a.fits", "b.fits")] == ["rejected"] * 2
    assert "truncated" in frames["a.fits"]["reason"]
    assert "FITS" in frames["b.fits"]["reason"]
    shutil.copyfile(tmp_path / "whole", site.landing / "a.fits")
    assert look(stalled=True)["a.fits"]["state"] == "queued"
    assert (site.landing / "b.fits").exists()


@pytest.mark.parametrize(
    ("cards", "cause"),
    [
        ({"FILTER": "Ha656"}, "filter 'Ha656'"),
        ({"OBJRAD": 266.4, "OBJDECD": -25.0}, "galactic latitude 2.1"),
        ({"IMGTYP": "focus"}, "not a science"),
    ],
)
def test_validation_stores_the_reason(site, conn, look, frame, cards, cause):
    frame[0].header.update(cards)
    frame.writeto(site.landing / "a.fits")
    row = look()["a.fits"]
    assert row["state"] == "rejected"
    assert cause in row["reason"]
    assert db.value(conn, "SELECT count(*) FROM jobs") == 0


def test_a_rejected_frame_is_retried_under_new_settings(site, conn, look, frame, cli):
    frame[0].header["FILTER"] = "g"
    frame.writeto(site.landing / "a.fits")
    look()
    assert cli("retry", "--rejected", "--site", site.root, "--json").json == []
    settings = site.root / "skydiff.toml"
    settings.write_text(settings.read_text().replace("['R']", "['R', 'g']"))
    assert [row["ccds"] for row in cli("retry", "--rejected", "--site", site.root, "--json").json] == [2]


def test_calibration_frames_are_stored_without_a_job(site, conn, look):
    bias_frame(CAMERA, 61400.0).writeto(site.landing / "b.fits")
    flat_frame(CAMERA, 61400.0).writeto(site.landing / "f.fits")
    assert {(row["kind"], row["state"]) for row in look().values()} == {("bias", "stored"), ("flat", "stored")}
    assert db.value(conn, "SELECT count(*) FROM jobs") == 0


def test_a_frame_that_cannot_be_kept_stays_in_landing_until_it_can(site, look, frame, monkeypatch):
    monkeypatch.setattr("scheduler.landing.RETRY_S", 0)
    (site.root / "raw").touch()
    frame.writeto(site.landing / "a.fits")
    assert "could not be registered" in look(stalled=True)["a.fits"]["reason"]
    (site.root / "raw").unlink()
    assert look()["a.fits"]["state"] == "queued"


def test_a_compressed_copy_is_a_duplicate_but_other_pixels_or_cards_are_not(site, conn, look, frame):
    frame.writeto(site.landing / "a.fits")
    look()
    frame.writeto(site.landing / "b.fits.gz")
    tiled = [fits.CompImageHDU(hdu.data, hdu.header) for hdu in frame[1:]]
    fits.HDUList([frame[0], *tiled]).writeto(site.landing / "c.fits.fz")
    assert list(look()) == ["a.fits"]
    assert not list(site.landing.iterdir())
    frame[2].header["CRVAL1"] = 1.0
    frame.writeto(site.landing / "d.fits")
    look()
    frame[2].data[5, 5] += 1
    frame.writeto(site.landing / "e.fits")
    assert sorted(look()) == ["a.fits", "d.fits", "e.fits"]


@pytest.mark.parametrize("job_has_ended", [False, True])
def test_a_frame_cut_between_ccds_is_completed_and_not_doubled(site, conn, look, frame, tmp_path, job_has_ended):
    frame.writeto(tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    cut = whole[: whole.rindex(b"XTENSION")]
    (site.landing / "a.fits").write_bytes(cut)
    assert look(stalled=True)["a.fits"]["ccds"] == [0]
    conn.execute("UPDATE frame_ccds SET state = 'done'")
    if job_has_ended:
        ledger.settle(site, conn, 1)
    for content in (whole, cut):
        (site.landing / "again.fits").write_bytes(content)
        (row,) = look(stalled=True).values()
        assert (row["state"], row["ccds"]) == ("queued", [0, 1])
        assert (site.root / row["path"]).read_bytes() == whole
    assert conn.execute("SELECT state FROM frame_ccds ORDER BY ccd").fetchall() == [("done",), ("queued",)]
    assert db.value(conn, "SELECT count(*) FROM jobs WHERE state = 'queued'") == 1


def test_a_frame_taken_from_landing_by_hand_is_safe_from_what_then_happens_there(site, conn, frame):
    path = site.landing / "a.fits"
    frame.writeto(path)
    content = path.read_bytes()
    claim_frame(site, conn, path, Path("log"), force=False)
    path.write_bytes(b"the next exposure")
    assert (site.root / db.value(conn, "SELECT path FROM frames")).read_bytes() == content
