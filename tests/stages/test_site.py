"""A site's own stages in the broker, and the history that they leave."""

import re
import runpy
from pathlib import Path

import numpy as np
import psycopg
import pytest

from skydiff import db
from skydiff.broker.stages.api import ExternalAlert, PlainAlert
from skydiff.broker.stages.running import MAX_OVERRUNS_IN_A_BATCH, StageRunner
from skydiff.broker.stages.sources import Surroundings
from skydiff.broker.stages.storage import StoredSurroundings, add_external
from skydiff.catalogs.store import Store
from tests.broker import made
from tests.filters.scenes import alert

HEAD = "from skydiff.broker.stages.api import *\n"
VISITS = """
Visits = Property("LA.Visits", int)
Curve = Property("CA.Curve", tuple)

@stage
def visits(alert):
    alert.LA.Visits = (alert.LA.Visits or 0) + 1
    alert.CA.Curve = alert.LA.assembleTimeSeries_cameraAlerts("CA", "GMinusR").values
"""


@pytest.fixture
def write_stages(site):
    def write(code):
        (site.root / "stages").mkdir(exist_ok=True)
        (site.root / "stages" / "own.py").write_text(HEAD + code)

    return write


@pytest.fixture
def run(cli, site):
    return lambda *arguments: cli(*arguments, "--site", site.root, "--json")


@pytest.fixture
def replay(run, tmp_path):
    return lambda *alerts: run("broker", "replay", made.write(tmp_path / str(hash(alerts)), *alerts))


def test_history_carries_over_batches_and_cannot_be_changed(write_stages, replay, run, conn):
    write_stages(VISITS)
    replay(made.alert(2, "ZTFa", jd=made.JD + 1), made.alert(1, "ZTFa"))
    replay(made.alert(3, "ZTFa", jd=made.JD + 2), made.alert(4, "ZTFb"))
    rows = run("stage", "history", "ZTFa").json
    assert [(row["candid"], row["written"]["LA.Visits"][0]) for row in rows] == [(1, 1), (2, 2), (3, 3)]
    assert rows[-1]["written"]["CA.Curve"][0] == [None, None, None]
    assert run("stage", "test").json["tested"] == 4
    assert db.value(conn, "SELECT count(*) FROM stage_writes") == 4
    for statement in ("UPDATE stage_writes SET jd = 0", "DELETE FROM stage_writes", "TRUNCATE stage_writes"):
        with pytest.raises(psycopg.Error, match="append-only"):
            conn.execute(statement)


def test_a_trial_carries_a_locus_through_all_its_alerts_in_order(write_stages, replay, run):
    replay(*(made.alert(n, "ZTFa" if n in (1, 1001) else None, jd=made.JD + n) for n in range(1, 1002)))
    write_stages(f"{VISITS}    if alert.LA.Visits == 2:\n        alert.markAsRare(alert.CA.Candid)\n")
    [visits] = [row for row in run("stage", "test").json["stages"] if row["stage"] == "visits"]
    assert (visits["rare"], visits["example"]) == (1, "ZTFa: 1001")


def test_a_stage_that_throws_is_set_aside_and_can_be_replayed(write_stages, replay, run, cli, site):
    code = f"""{VISITS}
@stage
def fragile(alert):
    alert.markAsRare(str(1 / (alert.CA.Candid - %d)))

@stage(after="fragile")
def follower(alert):
    alert.markAsRare("too")
"""
    write_stages(code % 1)
    made.add_filter(cli, site, "all")
    replay(made.alert(1), made.alert(2))
    [failure] = run("broker", "failed").json
    assert "ZeroDivisionError" in str(failure)
    assert "own.py, line 13" in str(failure)
    assert [row["stage"] for row in run("stage", "history", "ZTF1").json] == ["visits"]
    assert run("filter", "test", "all").json["passed"] == 2
    write_stages(code % 0)
    assert run("broker", "retry").status == 0
    assert [row["stage"] for row in run("stage", "history", "ZTF1").json] == ["visits", "fragile", "follower"]


def test_a_stage_that_hangs_is_interrupted_then_benched(write_stages, configure, site, conn):
    write_stages("import time\n@stage\ndef hang(alert):\n    time.sleep(600)\n")
    configure('[stages]\ntime_limit_s = 0.05\noff = ["known_source", "fast_transient", "young_supernova_galaxies"]')
    runner = StageRunner(site)
    assert runner.names == ["hang"]
    reasons = [failure.reason for failure in runner.run(conn, [alert()] * 10).failures]
    assert len(reasons) == 10
    assert sum("took more than 0.05 s" in reason for reason in reasons) == MAX_OVERRUNS_IN_A_BATCH


def test_a_database_failure_is_not_blamed_on_the_stage(write_stages, site, conn):
    write_stages(VISITS)
    conn.close()
    with pytest.raises(psycopg.OperationalError):
        StageRunner(site).run(conn, [alert()], keep=False)


@pytest.mark.parametrize(("code", "message"), [("def (", "SyntaxError"), ("import nowhere", "own.py, line 2")])
def test_a_file_that_cannot_be_loaded_is_named(write_stages, run, code, message):
    write_stages(code)
    result = run("stage", "list")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_shipped_stages_use_the_sites_catalogues(replay, run, site):
    galaxy = {"name": ["NGC 1"], "ra": [10.0], "dec": [20.005], "z": [0.01]}
    Store(site).write("nearby", galaxy, kind="galaxy")
    Store(site).write("vsx", {"name": ["RR Lyr"], "ra": [50.0], "dec": [20.0]}, kind="variable")
    history = [made.point(made.JD - 3), made.point(made.JD - 1, 18.5)]
    replay(made.alert(1, ra=10.0, history=history), made.alert(2, ra=50.0, history=history))
    [rare] = run("stage", "rare").json
    assert (rare["candid"], rare["stage"]) == (1, "young_supernova")
    assert "3.7 kpc from NGC 1, absolute magnitude -15.2" in rare["reason"]
    [diverted] = run("stage", "history", "ZTF2").json
    assert diverted["decision"] == "diverted"
    assert "RR Lyr" in diverted["reason"]


def test_external_alerts_from_a_table(write_stages, replay, run, tmp_path):
    write_stages(
        "@stage\ndef burst(alert):\n"
        "    for event in alert.externalAlerts(days=1):\n"
        "        alert.markAsRare(f'{event.EA.Source} {event.EA.Name} {event.EA.t90}')\n"
    )
    table = tmp_path / "bursts.csv"
    table.write_text("Name,RA,Dec,Time,radius_arcmin,t90\nGRB 1,10.0,20.03,2026-12-26 00:00:00,3,1.5\n")
    assert run("stage", "external", table, "--source", "Swift").json[0]["jd"] == 2461400.5
    replay(made.alert(1, ra=10.0), made.alert(2, ra=10.1), made.alert(3, ra=10.0, jd=made.JD + 2))
    assert [(row["candid"], row["reason"]) for row in run("stage", "rare").json] == [(1, "Swift GRB 1 1.5")]
    table.write_text("name,ra,dec,time,radius\nGRB 1,10.0,20.03,61400,3\n")
    assert "give the unit" in run("stage", "external", table, "--source", "Swift").err


def test_a_batch_reads_only_the_events_beside_its_alerts_and_misses_none(conn):
    rng = np.random.default_rng(3)
    places = rng.uniform([made.JD - 9, 10, 19, 0], [made.JD + 9, 10.1, 21, 200], (2000, 4)).tolist()
    events = [ExternalAlert("Swift", str(number), *place) for number, place in enumerate(places)]
    add_external(conn, events)
    alerts = [PlainAlert({"jd": made.JD + n, "ra": 10.05, "dec": 20.5 - n / 3}) for n in range(3)]
    stored, everything = StoredSurroundings(conn, alerts, dict), Surroundings(external=events)
    for radius_arcsec, days in ((0, 1), (100, 1), (20, 5), (1, 1)):
        for c in (each.candidate for each in alerts):
            asked = (c["ra"], c["dec"], c["jd"], radius_arcsec, days)
            assert stored.near(*asked) == everything.near(*asked) != []
    assert len(stored.external) < len(events) / 2


def test_the_manuals_example_and_its_test(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "stages.md").read_text()
    stages, test = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[:2]
    (tmp_path / "reddening.py").write_text(stages)
    (tmp_path / "check.py").write_text(test)
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path(str(tmp_path / "check.py"))["test_red"]()
