import hashlib
import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from astropy.io import fits
from astropy.table import Table

from pipeline.inputs import site_pairs
from pipeline.simulation import simulate_night, truth_path
from skydiff import __version__, db
from skydiff.catalogs.store import Store
from skydiff.db.connection import private_cluster
from skydiff.db.cutouts import read_cutouts
from skydiff.site import Site

SHAPE = (384, 384)


@pytest.fixture(scope="module")
def processed(make_site):
    """A site with one frame of two CCDs, processed."""
    from skydiff.cli import main

    site = make_site("[pipeline]\nfakes = 20")
    (path,) = simulate_night(site, frames=1, ccds=2, shape=SHAPE)
    assert main(["process", str(path), "--site", str(site.root)]) == 0
    with db.connect(site) as conn:
        yield site, conn, path


def test_the_supernovae_are_named_matched_and_alerted(processed):
    site, conn, path = processed
    found = Table(db.rows(conn, "SELECT * FROM candidates WHERE is_real AND is_current"))
    truth = Table.read(truth_path(site, path.name))
    verdicts = {
        "supernova": {"hosted", "nuclear", "unknown", "star"},
        "asteroid": {"asteroid"},
        "variable": {"variable"},
    }
    bright, seen = truth[abs(truth["snr"]) > 10], []
    for source in bright:
        for match in found[np.hypot(found["ra"] - source["ra"], found["dec"] - source["dec"]) < 1 / 3600]:
            seen.append(match["mag"] - source["mag"])
            assert match["verdict"] in verdicts[source["kind"]]
    assert len(seen) >= 0.8 * len(bright) > 8
    assert abs(np.median(seen)) < 0.05
    assert len(found) <= len(truth) + 1  # so no fake is among them
    assert all(found["object_id"])
    assert db.value(conn, "SELECT count(*) FROM alerts WHERE published_at IS NOT NULL") == len(found)
    cutouts = read_cutouts(conn, found["night"][0], found["id"].tolist())
    assert all(cutouts[row["id"]][2, 31, 31] * row["flux"] > 0 for row in found)


def test_the_product_and_its_row_record_what_made_them(processed):
    site, conn, path = processed
    (row,) = db.rows(conn, "SELECT * FROM subtractions WHERE ccd = 1 AND is_current")
    origin = row["provenance"]
    assert json.loads(fits.getval(site.root / row["difference_path"], "PROVENAN")) == origin
    assert origin["version"] == __version__
    assert origin["frame"]["checksum"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert origin["calibrations"] == dict(conn.execute("SELECT kind, id FROM calibrations WHERE ccd = 1").fetchall())
    assert origin["reference"]["id"] == db.value(conn, "SELECT id FROM reference_images WHERE ccd = 1")
    assert origin["model"] and origin["settings"]["fakes"] == 20
    assert "mag_50" in row["completeness"]
    steps = [step for (step,) in conn.execute("SELECT step FROM step_timings WHERE ccd = 1 ORDER BY position")]
    assert (steps[0], steps[-1]) == ("read", "store")


def test_processing_again_on_one_rank_keeps_every_candidate_and_its_id(processed, cli):
    site, conn, path = processed
    query = "SELECT id, x, y, flux, real_bogus, object_id, is_current FROM candidates ORDER BY id"
    before, alerts = db.rows(conn, query), db.value(conn, "SELECT count(*) FROM alerts")
    rows = cli("process", path, "--site", site.root, "--ranks", 1, "--json").json
    assert [(row["state"], row["version"]) for row in rows] == [("done", 2)] * 2
    assert db.rows(conn, query) == before
    assert db.value(conn, "SELECT count(*) FROM alerts") == alerts


@pytest.mark.parametrize("suffix", ["ecsv", "csv", "parquet"])
def test_candidates_are_written_as_a_table(processed, cli, tmp_path, suffix):
    site, conn, _ = processed
    conn.execute("UPDATE candidates SET field = %s", ['=1, "a"'])
    assert cli("candidates", "--site", site.root, "-o", tmp_path / f"out.{suffix}").status == 0
    path = tmp_path / f"out.{suffix}"
    table = Table(pq.read_table(path).to_pydict()) if suffix == "parquet" else Table.read(path)
    stored = dict(conn.execute("SELECT id, ra FROM candidates WHERE is_current").fetchall())
    assert dict(table.iterrows("id", "ra")) == stored
    assert {"x", "y", "dec", "flux", "flux_err", "snr", "mag", "real_bogus", "is_real", "flags"} < set(table.colnames)
    assert table["field"][0] == "'" * (suffix == "csv") + '=1, "a"'
    assert suffix == "csv" or table["is_real"].dtype == bool


@pytest.mark.parametrize("suffix", ["ecsv", "parquet"])
@pytest.mark.parametrize("text", ["NULL", 'é, "100%"\nnext', None])
def test_any_text_and_gaps_survive_in_a_file(processed, cli, tmp_path, suffix, text):
    site, conn, _ = processed
    conn.execute("UPDATE candidates SET field = %s, mag = NULL", [text])
    path = tmp_path / f"out.{suffix}"
    count = cli("candidates", "--site", site.root, "-o", path, "--frame", 1, "--real", "--json").json["candidates"]
    table = Table(pq.read_table(path).to_pydict()) if suffix == "parquet" else Table.read(path)
    assert count == db.value(conn, "SELECT count(*) FROM candidates WHERE is_real")
    for name, cell in (("field", text), ("mag", None), ("is_real", True)):
        assert table[name].tolist() == [cell] * count


def test_candidates_are_listed(processed, cli):
    site, conn, _ = processed
    real = db.value(conn, "SELECT count(*) FROM candidates WHERE is_real")
    assert len(cli("candidates", "--site", site.root, "--json").json) == real
    assert "the newest 3" in cli("candidates", "--site", site.root, "--limit", 3).out


def test_a_site_without_candidates_writes_an_empty_table(site, cli, tmp_path):
    cli("candidates", "--site", site.root, "-o", tmp_path / "out.ecsv")
    table = Table.read(tmp_path / "out.ecsv")
    assert (len(table), table["is_real"].dtype) == (0, bool)


def test_training_gets_the_sites_own_pairs(processed):
    ((science, _),) = site_pairs(processed[0], 1)
    assert science.data.shape == SHAPE


def test_one_worker_serves_frame_after_frame(site, cli):
    assert cli("process", *simulate_night(site, frames=2, ccds=1, shape=SHAPE), "--site", site.root).status == 0
    events = map(json.loads, (site.root / "logs/process.log").read_text().splitlines())
    first, second = (event["pid"] for event in events if event["event"] == "ccd done")
    assert first == second


def test_training_goes_on_without_a_lost_raw_frame(site, cli, capsys):
    cli("process", *simulate_night(site, frames=2, ccds=1, shape=SHAPE), "--site", site.root)
    lost = max(site.root.glob("raw/*/*"))
    lost.unlink()
    assert len(list(site_pairs(site, 2))) == 1
    assert lost.name in capsys.readouterr().err


def test_a_dead_ccd_and_bad_files_cost_nothing_else(site, cli, tmp_path):
    (path,) = simulate_night(site, frames=1, ccds=2, shape=SHAPE)
    (tmp_path / "short.fits").write_bytes(path.read_bytes()[:100_000])
    with fits.open(path, mode="update") as hdus:
        hdus[1].data[:] = 0
    result = cli("process", tmp_path / "none.fits", tmp_path / "short.fits", path, "--site", site.root, "--json")
    assert result.status == 2
    assert [row["state"] for row in json.loads(result.out)] == ["failed", "done"]
    missing, short, partial = result.err.splitlines()
    assert "none.fits" in missing
    assert "short.fits" in short
    assert "partial: CCD 0" in partial


def test_a_ccd_with_few_stars_is_solved_by_its_neighbours(site, conn, cli):
    (path,) = simulate_night(site, frames=1, ccds=3, shape=SHAPE)
    with fits.open(path, mode="update") as hdus:
        hdus[1].data[52:, :384] = np.random.default_rng(0).normal(np.median(hdus[1].data), 28, (332, 384))
    cli("process", path, "--site", site.root)
    assert db.value(conn, "SELECT count(*) FROM frame_ccds WHERE wcs IS NOT NULL") == 3
    assert (site.root / "logs/process.log").read_text().count("ccd started") == 4  # alone, then with their help


def test_a_variable_that_no_catalogue_lists_is_known_as_a_star_from_the_reference(site, conn, configure, cli):
    (path,) = simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    truth = Table.read(truth_path(site, path.name))
    variables = truth[truth["kind"] == "variable"]
    shutil.rmtree(site.root / "catalogs/simulated_variables")
    stars = Store(site).open("simulated_stars").box(0, 360, -90, 90)
    ra, dec = (np.array(stars[name].to_pylist())[:, None] for name in ("ra", "dec"))
    apart = np.hypot(ra - variables["ra"].data, dec - variables["dec"].data).min(axis=1) > 5 / 3600
    Store(site).write("simulated_stars", stars.filter(apart), kind="star")
    cli("process", path, "--site", site.root)
    reasons = db.value(conn, "SELECT array_agg(verdict_reason) FROM candidates WHERE is_real AND verdict = 'star'")
    assert any("in the reference" in reason for reason in reasons)


def test_a_reference_without_a_zero_point_takes_the_frames(site, conn, cli):
    (path,) = simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    with fits.open(site.root / db.value(conn, "SELECT path FROM reference_images"), mode="update") as hdus:
        for hdu in hdus:
            hdu.header.remove("MAGZP", ignore_missing=True)
    cli("process", path, "--site", site.root)
    assert 0 < abs(db.value(conn, "SELECT zero_point FROM subtractions") - 27) < 0.05
    assert db.value(conn, "SELECT bool_and(mag IS NOT NULL) FROM candidates")


def test_a_rejected_frame_is_processed_only_by_force(site, configure, cli):
    configure("[pipeline]\nfilters = ['g']")
    (path,) = simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    result = cli("process", path, "--site", site.root)
    assert result.status == 2
    assert "filter 'R'" in result.err
    assert cli("process", path, "--site", site.root, "--force", "--json").json[0]["state"] == "done"


def test_one_seed_gives_the_same_frames(make_site):
    def content(seed):
        return [
            path.read_bytes() for path in simulate_night(make_site(), frames=2, ccds=1, shape=(256, 256), seed=seed)
        ]

    first = content(3)
    assert first == content(3) != content(4)
    assert first[0] != first[1]


def test_the_demo_finds_its_supernovae_and_says_how_to_see_them(tmp_path, cli):
    result = cli("demo", "--site", tmp_path / "demo")
    assert result.status == 0, result.err
    site = Site(tmp_path / "demo")
    serve = shlex.split(result.out.splitlines()[-1].partition(": ")[2])
    assert serve[-3:] == ["serve", "--site", str(site.root)]
    subprocess.run([*serve, "--help"], env={"PATH": ""}, check=True, capture_output=True)
    tallies = re.findall(r"Found (\d+) of the (\d+)", result.out)
    assert result.out.count("\n  CCD ") == sum(int(total) - int(found) for found, total in tallies)
    assert (site.root / "candidates.png").read_bytes().startswith(b"\x89PNG")
    assert not private_cluster(site).is_running()
    try:
        assert sum(row["verdict"] == "hosted" for row in cli("candidates", "--site", site.root, "--json").json) >= 12
    finally:
        private_cluster(site).stop()


def test_the_demo_keeps_out_of_a_real_site(site, cli):
    assert "did not make" in cli("demo", "--site", site.root).err
