"""A field without a reference, from raw frames through the scheduler to its stack and light curves."""

import json
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
from astropy.table import Table
from astropy.wcs import WCS

from pipeline.simulation import FIRST_NIGHT, simulate_night, truth_path
from refs.store import find_reference, store_reference
from skydiff import db
from skydiff.cameras.profile import site_profile
from skydiff.cameras.raw import read_ccd
from skydiff.db.footprints import footprint
from skydiff.ensembles.building import stack_night
from skydiff.imaging.exposure import Exposure
from skydiff.io.images import write_exposure
from skydiff.simulate import Camera, Sky, Visit, science_frame
from skydiff.simulate.geometry import make_wcs

SHAPE = (384, 384)


@pytest.mark.parametrize(("ra", "dec"), [(150, 20), (0.01, -30), (40, 89.99)])
def test_references_are_found_by_overlap_and_filter(site, conn, heavens, ra, dec):
    data = heavens(0).expose().data

    def wcs(shift=0, turn=0):
        return make_wcs(ra, dec, (192 + shift, 192), rotation_deg=turn)

    def store(shift, band="R"):
        return store_reference(site, conn, Exposure(data=data, wcs=wcs(shift)), filter=band)

    def find(shift=0, band="R", turn=0):
        return find_reference(conn, filter=band, corners=footprint(wcs(shift, turn), SHAPE)["corners"])

    assert find() is None
    centred, aside = store(0), store(200)
    assert (find().id, find(170).id, find(turn=45).id) == (centred, aside, centred)
    assert find(-192).overlap == pytest.approx(0.5, abs=0.03)
    assert find(band="g") is find(-350) is None
    newer = store(5)
    assert find().id == newer


def test_a_reference_in_galactic_coordinates_is_found(site, conn, heavens):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["GLON-TAN", "GLAT-TAN"], [100, 50], [192, 192]
    wcs.wcs.cdelt = [-1 / 3600, 1 / 3600]
    key = store_reference(site, conn, Exposure(data=heavens(0).expose().data, wcs=wcs), filter="R")
    centre = wcs.pixel_to_world(191, 191).icrs
    corners = footprint(make_wcs(centre.ra.deg, centre.dec.deg, (192, 192)), SHAPE)["corners"]
    assert find_reference(conn, filter="R", corners=corners).id == key


def test_import_names_what_a_file_lacks(cli, site, heavens, tmp_path):
    image = heavens(0).expose()
    write_exposure(tmp_path / "plain.fits", image)
    write_exposure(tmp_path / "solved.fits", Exposure(data=image.data, wcs=make_wcs(10, 10, (0, 0))))
    result = cli("refs", "import", tmp_path / "plain.fits", tmp_path / "solved.fits", "--site", site.root)
    assert (result.status, "plain.fits: has no WCS" in result.err, "give --filter" in result.err) == (2, True, True)
    for _ in range(2):
        cli("refs", "import", tmp_path / "solved.fits", "--filter", "R", "--zero-point", 27, "--site", site.root)
    rows = cli("refs", "list", "--site", site.root, "--json").json
    assert [(row["version"], row["is_best"]) for row in rows] == [(1, False), (2, True)]


def test_a_ccd_left_without_a_reference_gets_one_later_and_the_others_keep_theirs(cli, site, conn, register):
    def build(*options):
        (row,) = json.loads(cli("refs", "build", "--json", *options, "--site", site.root).out)
        return row["state"], conn.execute(
            "SELECT ccd, version FROM reference_images WHERE is_best ORDER BY 1"
        ).fetchall()

    def solve(frame, ccds):
        for ccd in ccds:
            wcs = read_ccd(site.root / frame["path"], site_profile(site), ccd).wcs
            conn.execute(
                "UPDATE frame_ccds SET wcs = %s WHERE frame_id = %s AND ccd = %s",
                [wcs.to_header(relax=True).tostring(), frame["id"], ccd],
            )

    sky = Sky(Camera(ccds=2, shape=SHAPE), stars_per_mpx=2000)
    frames = [register(science_frame(sky, Visit(mjd=61400.1 + n / 100)), f"{n}.fits") for n in range(6)]
    conn.execute("UPDATE frames SET state = 'waiting'")
    for number, frame in enumerate(frames[:5]):
        solve(frame, (0, 1) if number else (0,))
    assert build() == ("partial", [(0, 1)])
    solve(frames[5], (0, 1))
    assert build() == ("done", [(0, 1), (1, 1)])
    assert build("--force") == ("done", [(0, 2), (1, 2)])


def test_a_field_waits_for_its_reference_and_is_then_stacked(cli, site, conn):
    def run(*words):
        result = cli(*words, "--site", site.root)
        assert result.status == 0, result.err
        return result

    def run_scheduler():
        command = [sys.executable, "-m", "skydiff", "scheduler", "run", "--until-idle", "--site", site.root]
        subprocess.run(command, check=True, timeout=900)

    def states():
        return dict(conn.execute("SELECT state, count(*) FROM frames GROUP BY 1"))

    simulate_night(site, frames=5, ccds=1, shape=(512, 512), night=FIRST_NIGHT - timedelta(days=300))
    conn.execute("DELETE FROM reference_images")
    run_scheduler()
    assert states() == {"waiting": 5}

    assert [row["state"] for row in run("refs", "build", "--submit", "--json").json] == ["queued"]
    paths = simulate_night(site, frames=3, ccds=1, shape=(512, 512))
    run_scheduler()
    assert states() == {"done": 8}
    assert conn.execute("SELECT n_images, ensemble_id FROM reference_images").fetchall() == [(5, 1)]
    assert [row["outcome"] for row in run("refs", "build", "--json").json] == ["not due"]

    (made,) = stack_night(site, FIRST_NIGHT)
    assert made["state"] == "done", made["reason"]
    (stacked,) = db.rows(conn, "SELECT * FROM subtractions WHERE stack_key IS NOT NULL")
    singles = db.value(
        conn, "SELECT max(limiting_mag) FROM subtractions WHERE night = %s AND frame_id > 0", [FIRST_NIGHT]
    )
    assert stacked["limiting_mag"] > singles + 0.15
    assert stack_night(site, FIRST_NIGHT) == [made | {"outcome": "exists", "ran": False}]

    truth = Table.read(truth_path(site, paths[0].name))
    supernovae = truth[truth["kind"] == "supernova"]
    star = supernovae[np.argmax(supernovae["snr"])]
    ((name, detections),) = conn.execute(
        """SELECT name, count(*) FROM candidates c JOIN objects o ON o.id = object_id
           WHERE is_current AND sky_separation_arcsec(c.ra, c."dec", %s, %s) < 1.5 GROUP BY 1""",
        [star["ra"], star["dec"]],
    )
    assert detections == 4
    curve = run("lightcurve", name.lower(), "--json").json
    assert [row["mag"] for row in curve] == [None] * 5 + [pytest.approx(star["mag"], abs=0.12)] * 3
    (deep,) = run("lightcurve", star["ra"], star["dec"], "--stacks", "--json").json
    assert deep["mag_err"] < min(row["mag_err"] for row in curve[5:])

    # A frame processed again makes the stack stale, and doubles no point.
    stack_ids = "SELECT array_agg(id ORDER BY id) FROM candidates WHERE frame_id IS NULL AND is_current AND is_real"
    before = db.value(conn, stack_ids)
    conn.execute("UPDATE subtractions SET created_at = now() WHERE frame_id IS NOT NULL")
    assert stack_night(site, FIRST_NIGHT)[0]["version"] == 2
    assert db.value(conn, stack_ids) == before

    conn.execute("UPDATE subtractions SET difference_path = NULL")
    kept = run("lightcurve", name, "--json").json
    assert [row["mag"] for row in kept] == [row["mag"] and pytest.approx(row["mag"], abs=0.03) for row in curve]
    assert all(row["limit_mag"] > 19 for row in kept)
