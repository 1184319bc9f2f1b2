import gzip
import json
import subprocess
import sys
import tarfile
import threading

import fastavro
import numpy as np
import pytest

from skydiff import db
from skydiff.alerts.avro import encode
from skydiff.alerts.reading import Message
from skydiff.alerts.schema import SCHEMA
from skydiff.broker import crashes, features, queues, sources
from skydiff.broker.enrich import Enrich
from skydiff.broker.ingest import Ingest
from skydiff.broker.store import stored_alerts
from skydiff.catalogs.store import Store
from tests.broker import made
from tests.broker.made import JD, point


@pytest.fixture
def broker(cli, site):
    return lambda *arguments: cli("broker", *arguments, "--site", site.root, "--json")


@pytest.fixture
def replay(broker, tmp_path_factory):
    return lambda *payloads: broker("replay", made.write(tmp_path_factory.mktemp("in"), *payloads)).json


def counts(summary):
    return [summary[name] for name in ("read", "stored", "duplicate", "failed")]


def outputs(site, name):
    return [made.decode(path.read_bytes()) for path in sorted(site.root.glob(f"filtered/{name}/*/*.avro"))]


def test_every_real_alert_is_ingested_and_every_real_filter_runs(test_data, site, conn, cli, broker):
    filters = sorted(test_data.glob("filters/*/*.json"))
    for path in filters:
        made.add_filter(
            cli, site, path.stem, json.loads(path.read_text()), survey="lsst" if path.stem == "lsst" else "ztf"
        )
    made.add_filter(cli, site, "rubin", survey="lsst")
    ztf = broker("replay", test_data / "alerts-ztf").json
    assert (counts(ztf), ztf["errors"], len(ztf["passed"])) == ([439, 437, 2, 0], {}, len(filters) + 1)
    assert ztf["passed"]["cats150.pipeline"] == len(outputs(site, "cats150.pipeline")) > 0

    rubin = broker("replay", test_data / "alerts-rubin").json
    assert (counts(rubin), rubin["reasons"], rubin["errors"]) == ([21, 17, 0, 4], {"unknown_schema": 4}, {})
    assert counts(broker("retry", "--schemas", test_data / "alert-schemas").json) == [4, 2, 2, 0]
    assert len(outputs(site, "rubin")) == 19
    assert db.value(conn, "SELECT count(*) FROM broker_enrichments WHERE classifications ? 'real_bogus'") == 437 + 18
    assert db.value(conn, "SELECT count(*) FROM broker_objects WHERE object_id LIKE 'sso%'") == 5  # one is seen twice
    assert [alert.object_id for alert in stored_alerts(conn, limit=9, object_id="ZTF18acsbtem")] == ["ZTF18acsbtem"] * 2
    assert broker("failed").json == []


def test_duplicates_are_by_survey_and_id(site, cli, replay):
    made.add_filter(cli, site, "all")
    made.add_filter(cli, site, "none", [{"$match": {"candidate.magpsf": {"$lt": 5}}}])
    own = made.to_avro(made.record(1) | {"publisher": "skydiff"})
    first = replay(made.alert(1), made.alert(1), own)
    assert (counts(first), first["passed"]) == ([3, 2, 1, 0], {"all": 1, "none": 0})
    again = replay(made.alert(1), made.alert(2))
    assert (counts(again), again["passed"]) == ([2, 1, 1, 0], {"all": 1, "none": 0})


def test_history_is_merged_by_object_and_stops_at_the_alert(conn, replay):
    replay(made.alert(3, "A", jd=JD + 2, history=[point(JD - 1), point(JD)]))
    replay(made.alert(2, "A", jd=JD, magpsf=19.0, history=[point(JD - 40), point(JD - 1)]), made.alert(9, "B"))
    earlier, later = stored_alerts(conn, "ztf", limit=5, object_id="A")
    assert [(p["jd"] - JD, p.get("magpsf")) for p in later.history] == [(-40, None), (-1, None), (0, 19), (2, 18)]
    assert earlier.history == later.history[:3]
    query = "SELECT first_jd, last_jd, alerts, ra FROM broker_objects WHERE object_id = 'A'"
    assert conn.execute(query).fetchone() == (JD, JD + 2, 2, later.ra)


def test_features_use_no_other_private_programme(conn, replay):
    history = [point(JD - 5), point(JD - 4, 20.0), point(JD - 3, 15.0, programid=2), point(JD - 2, 19.0)]
    replay(made.alert(1, history=[*history, point(JD - 1, 18.25, fid=1), point(JD - 0.5, 17.0, isdiffpos="f")]))
    (alert,) = stored_alerts(conn, limit=1)
    found, red = alert.properties, alert.properties["photstats"]["r"]
    assert (found["detections"], found["negative_detections"], found["age_days"]) == (4, 1, 4)
    assert (found["last_limit_mag"], found["last_limit_days"], found["g_minus_r"]) == (20.5, 1, 0.25)
    assert (red["peak_mag"], red["fading"], red["rising"]["rate"]) == (18, None, pytest.approx(-0.5))


def test_output_has_booms_fields_and_only_permitted_points(site, cli, replay):
    pipeline = [*made.EVERYTHING, {"$project": {"annotations.mag": "$candidate.magpsf"}}]
    made.add_filter(cli, site, "public", pipeline)
    history = [point(JD - 3), point(JD - 2, 16.4, programid=2), point(JD - 1, 21.4, isdiffpos="f")]
    replay(made.alert(5, "A", history=history, cutouts=made.stamps()), made.alert(6, programid=2))
    (out,) = outputs(site, "public")
    assert (out["candid"], out["objectId"], out["jd"], out["survey"]) == (5, "A", JD, "ZTF")
    (result,) = out["filters"]
    assert (result["filter_name"], json.loads(result["annotations"])) == ("public", {"mag": 18})
    assert [score["classifier"] for score in out["classifications"]] == ["real_bogus"]
    assert [p["flux"] for p in out["photometry"]] == [None, pytest.approx(-1e4, 1e-5), pytest.approx(10**5.36)]
    assert out["photometry"][0]["flux_err"] == pytest.approx(10**4.36 / 5)
    assert out["cutoutDifference"] == made.write_cutout(made.stamps()[2])


def test_filters_see_cross_matches(site, cli, replay):
    Store(site).write(
        "stars", {"ra": np.array([0.37]), "dec": np.array([20.0001]), "mag": np.array([15.0])}, kind="star"
    )
    made.add_filter(cli, site, "starry", [{"$match": {"cross_matches.stars.mag": 15}}])
    assert replay(made.alert(1), made.alert(2))["passed"] == {"starry": 1}


def test_corrupt_alerts_are_set_aside_once_and_can_be_exported(tmp_path, broker):
    folder = made.write(tmp_path / "in", made.alert(1), made.alert(2)[:-20], b"", made.alert(3))
    (folder / "README.md").write_text("not an alert")
    first = broker("replay", folder)
    assert counts(first.json) == [4, 2, 0, 2]
    assert "00001.avro: the Avro block is cut short" in first.err
    broker("replay", folder)
    empty, cut = sorted(
        broker("failed", "--export", tmp_path / "out").json, key=lambda row: row["source"], reverse=True
    )
    assert (tmp_path / "out" / f"{cut['id']}.avro").read_bytes() == made.alert(2)[:-20]
    assert counts(broker("retry", cut["id"]).json) == [1, 0, 0, 1]
    broker("failed", empty["id"], "--discard")
    assert [row["source"] for row in broker("failed").json] == [cut["source"]]
    assert broker("retry", 12345).status == 2


def test_a_bad_cutout_costs_only_the_score(site, cli, replay):
    made.add_filter(cli, site, "all")
    summary = replay(made.alert(1, cutouts=[b"\x1f\x8bnonsense"] * 3), made.alert(2, cutouts=made.stamps()))
    assert (summary["passed"], summary["errors"]) == ({"all": 2}, {"enrich": 1})
    assert [len(out["classifications"]) for out in outputs(site, "all")] == [0, 1]


def test_a_filter_that_throws_costs_only_itself_and_is_retried_alone(site, cli, broker, replay):
    made.add_filter(cli, site, "fragile", [{"$match": {"$expr": {"$divide": [1, "$candidate.nbad"]}}}])
    made.add_filter(cli, site, "all")
    summary = replay(made.alert(1, nbad=0), made.alert(2, nbad=1))
    assert (summary["passed"], summary["errors"]) == ({"all": 2, "fragile": 1}, {"filter fragile": 1})
    assert [(row["candid"], row["name"]) for row in broker("failed").json] == [(1, "fragile")]
    made.add_filter(cli, site, "fragile")
    made.add_filter(cli, site, "later")
    assert broker("retry", "--name", "fragile").json["errors"] == {}
    assert [len(outputs(site, name)) for name in ("fragile", "later")] == [2, 0]


def test_a_stage_that_throws_costs_only_itself_and_is_retried_alone(site, cli, broker, replay):
    made.add_filter(cli, site, "all")
    (site.root / "stages").mkdir()
    code = "from skydiff.broker.stages.api import stage\n@stage\ndef mine(alert):\n    {}\n"
    (site.root / "stages/mine.py").write_text(code.format("1 / 0"))
    summary = replay(made.alert(1))
    assert (summary["passed"], summary["errors"]) == ({"all": 1}, {"stage mine": 1})
    (site.root / "stages/mine.py").write_text(code.format("alert.divert('seen')"))
    made.add_filter(cli, site, "later")
    again = broker("retry").json
    assert (again["passed"], again["errors"]) == ({"all": 1, "later": 0}, {})
    assert ("diverted", "mine") in [(row["status"], row["reason"]) for row in broker("status").json["counts"]]


def test_an_alert_that_kills_its_worker_is_set_aside_and_can_be_retried(site, cli, configure, broker, tmp_path):
    configure("[broker]\nreal_bogus = false")
    made.add_filter(cli, site, "all")
    (site.root / "stages").mkdir()
    (deadly := site.root / "stages/deadly.py").write_text(
        "import os\nfrom skydiff.broker.stages.api import stage\n"
        "@stage('camera')\ndef deadly(alert):\n    if alert.CA.Magnitude < 10:\n        os.kill(os.getpid(), 9)\n"
    )
    folder = made.write(tmp_path / "in", made.alert(1), made.alert(2, magpsf=9.0), made.alert(3))
    command = [sys.executable, "-m", "skydiff", "broker"]
    statuses = [subprocess.run([*command, "replay", folder, "--site", site.root]).returncode]
    while statuses[-1] and len(statuses) < 9:
        again = ["run", "--until-idle", "--ingest", "0", "--enrich", "0", "--site", site.root]
        statuses.append(subprocess.run(command + again).returncode)
    assert statuses == [-9] * (1 + crashes.MAX_CRASHES) + [0]
    assert [out["candid"] for out in outputs(site, "all")] == [1, 3]
    assert [(row["step"], row["reason"], row["candid"]) for row in broker("failed").json] == [("filter", "crashed", 2)]
    deadly.unlink()
    assert broker("retry").json["passed"] == {"all": 1}
    assert not list(site.root.glob(".broker/*/*"))


def test_neither_an_outage_nor_another_workers_batch_counts_as_a_crash(tmp_path):
    watch = crashes.Crashes(tmp_path)

    def sizes(_):
        return watch.attempt("abc", str, len, size=9)

    with pytest.raises(ZeroDivisionError):
        watch.attempt("abc", str, lambda _: 1 / 0, size=9)
    assert watch.attempt("abc", str, sizes, size=9) == ([([3], [])], [])


def test_linked_folders_are_read_once(tmp_path, broker):
    folder = made.write(tmp_path / "in", made.alert(1))
    (folder / "night").symlink_to(made.write(tmp_path / "elsewhere", made.alert(2)))
    (folder / "loop").symlink_to(folder)
    assert counts(broker("replay", folder).json) == [2, 2, 0, 0]


def test_an_unforeseen_error_costs_only_its_alert(site, cli, broker, replay, monkeypatch):
    made.add_filter(cli, site, "all")
    working = features.properties
    with monkeypatch.context() as patch:
        patch.setattr(features, "properties", lambda alert: working(alert) | {"x": 1 / (alert.candid - 4)})
        summary = replay(*map(made.alert, range(1, 10)))
    assert (summary["passed"], summary["errors"]) == ({"all": 8}, {"enrich": 1})
    assert broker("retry").json["passed"] == {"all": 1}


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "tar.xz", "tar.zst"])
def test_archives_whole_and_cut_short(ending, tmp_path, broker):
    rng = np.random.default_rng(0)
    folder = made.write(tmp_path / "in", *(made.alert(n, cutouts=[rng.bytes(30_000)]) for n in range(20)))
    whole, cut = tmp_path / f"whole.{ending}", tmp_path / f"cut.{ending}"
    with tarfile.open(whole, f"w:{ending[4:]}") as archive:
        archive.add(folder, "night")
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    part = broker("replay", cut).json
    assert part["failed"] == 1
    assert 0 < part["stored"] < 20
    assert counts(broker("replay", whole).json) == [20, 20 - part["stored"], part["stored"], 0]


def test_gzipped_alerts_in_a_folder_and_in_an_archive(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BLOCK_BYTES", 1 << 20)
    folder = made.write(tmp_path / "in", made.alert(1))
    (folder / "2.avro.gz").write_bytes(gzip.compress(made.alert(2)))
    (folder / "3.avro.gz").write_bytes(gzip.compress(made.alert(3))[:-30])
    (folder / "4.avro.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    (folder / "5.avro.gz").write_bytes(gzip.compress(made.alert(5)))
    with tarfile.open(tmp_path / "night.tar", "w") as archive:
        archive.add(folder, "night")
    loose, archived = broker("replay", folder).json, broker("replay", tmp_path / "night.tar").json
    assert (counts(loose), counts(archived)) == ([5, 3, 0, 2], [5, 0, 3, 2])
    assert loose["reasons"] == archived["reasons"] == {"corrupt": 1, "too_large": 1}


def test_the_bytes_of_what_is_set_aside_stay_in_the_database_only(site, conn):
    outcome = Ingest(site, "test").store(conn, [Message("here", b"no alert")])
    assert [(failure.source, failure.payload) for failure in outcome.failures] == [("here", None)]
    assert db.value(conn, "SELECT payload FROM broker_failures") == b"no alert"


def test_large_containers_are_split_between_workers(tmp_path, configure, broker, monkeypatch):
    configure("[broker]\nbatch_size = 3\nreal_bogus = false")
    monkeypatch.setattr(sources, "WHOLE_BYTES", 2000)
    with (tmp_path / "many.avro").open("wb") as file:
        fastavro.writer(file, SCHEMA, [made.record(n, f"o{n % 7}") for n in range(100)], sync_interval=500)
    assert len(list(sources.pieces([file.name]))) > 6
    assert counts(broker("replay", file.name, file.name, "--workers", 2).json) == [200, 100, 100, 0]


@pytest.mark.parametrize("name", ["12.avsc", "12.json"])
def test_schema_named_by_its_id(name, site, configure, replay):
    configure("[broker]\nschemas = ['mine']")
    (site.root / "mine").mkdir()
    (site.root / "mine" / name).write_text(json.dumps(SCHEMA))
    assert counts(replay(b"\0\0\0\0\x0c" + encode(SCHEMA, made.record(1)))) == [1, 1, 0, 0]


def test_missing_input_is_refused_before_anything_is_stored(tmp_path, conn, broker):
    good = made.write(tmp_path / "in", made.alert(1))
    (tmp_path / "empty").mkdir()
    for arguments, cause in (
        ([tmp_path / "nowhere"], "no such file"),
        ([tmp_path / "empty"], "no .avro files"),
        (["--schemas", tmp_path / "nowhere"], "no such folder"),
    ):
        result = broker("replay", good, *arguments)
        assert (result.status, cause in result.err) == (2, True)
    assert db.value(conn, "SELECT count(*) FROM broker_alerts") == 0


def test_a_full_queue_holds_back_the_step_before_it(site, configure, conn):
    configure("[broker]\nmax_queued = 4\nreal_bogus = false")
    Ingest(site, "test").store(conn, [Message("", made.alert(n)) for n in range(10)])
    enrich = Enrich(site, "test")
    assert [enrich.run_batch(conn), enrich.run_batch(conn), queues.ENRICH.size(conn)] == [4, 0, 6]


def test_workers_that_share_alerts_and_objects_store_each_once(site, configure, conn):
    configure("[broker]\nbatch_size = 7")
    messages = [Message("", made.alert(n, f"o{n % 5}", jd=JD + n)) for n in range(60)]
    one_reader = threading.Lock()

    class Racing(Ingest):
        def _read(self, messages):
            with one_reader:
                return list(super()._read(messages))

    def work(seed):
        with db.connect(site) as own:
            Racing(site, f"w{seed}").store(own, [messages[i] for i in np.random.default_rng(seed).permutation(60)])

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [n for (n,) in conn.execute("SELECT alerts FROM broker_objects")] == [12] * 5
    assert [len(alert.history) for alert in stored_alerts(conn, limit=1, candid=59)] == [12]
    assert queues.ENRICH.size(conn) == 60


def test_prune_keeps_alerts(conn, broker, replay):
    replay(made.alert(1, cutouts=made.stamps()), made.alert(2, cutouts=made.stamps()))
    conn.execute("UPDATE broker_alerts SET received_at = now() - interval '9 days' WHERE candid = 1")
    assert broker("prune", "--days", 7).json == [{"cutouts_removed": 1}]
    assert len(list(stored_alerts(conn, limit=5))) == 2
