"""The real daemon, with real jobs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks import faults
from pipeline.simulation import simulate_night
from scheduler import daemon
from skydiff import db
from skydiff.simulate import Camera, bias_frame

SHAPE = (320, 320)
CLUSTER = Path(__file__).parents[2] / "scripts" / "slurm-cluster"
SKYDIFF = [sys.executable, "-P", "-m", "skydiff"]


def until(condition, timeout_s=600):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def scheduler(site, *options):
    with subprocess.Popen([*SKYDIFF, "scheduler", "run", "--site", site.root, *options]) as process:
        try:
            yield process
        finally:
            process.terminate()


def states(conn):
    return [state for (state,) in conn.execute("SELECT state FROM frames WHERE kind = 'science' ORDER BY mjd")]


def events(site, name, **fields):
    lines = [line for log in site.root.glob("logs/*/job*.log") for line in log.read_text().splitlines()]
    entries = (json.loads(line) for line in lines if line.endswith("}"))
    return [entry for entry in entries if entry.items() >= {"event": name, **fields}.items()]


def test_an_operator_pauses_resumes_and_drains_the_one_scheduler(site, conn, cli):
    simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    cli("scheduler", "pause", "--site", site.root)
    with scheduler(site) as process:
        until(lambda: states(conn))
        second = cli("scheduler", "run", "--site", site.root)
        assert second.status == 1
        assert f"pid {process.pid}" in second.err
        beat = db.value(conn, "SELECT now()")
        until(lambda: db.value(conn, "SELECT heartbeat_at > %s FROM scheduler_state", [beat]))
        assert db.value(conn, "SELECT state FROM jobs") == "queued"
        cli("scheduler", "resume", "--site", site.root)
        until(lambda: db.value(conn, "SELECT state <> 'queued' FROM jobs"))
        cli("scheduler", "drain", "--site", site.root)
        assert process.wait(600) == 0
    assert states(conn) == ["done"]
    assert db.value(conn, "SELECT count(published_at) FROM alerts") > 0


def test_a_restarted_scheduler_adopts_a_running_job(site, conn, cli):
    simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    with scheduler(site) as process:
        pid = int(until(lambda: db.value(conn, "SELECT runner_id FROM jobs")).split(":")[1])
        os.kill(pid, signal.SIGSTOP)
        process.kill()
    with scheduler(site, "--until-idle") as process:
        until(
            lambda: db.value(
                conn, "SELECT pid = %s AND heartbeat_at > started_at + '1 s' FROM scheduler_state", [process.pid]
            )
        )
        os.kill(pid, signal.SIGCONT)
        assert process.wait(600) == 0
    assert db.rows(conn, "SELECT attempt, state FROM jobs") == [{"attempt": 1, "state": "done"}]


def test_a_ccd_that_crashes_every_time_leaves_a_partial_frame_and_a_retry_runs_it_alone(site, conn, configure, cli):
    configure("[pipeline]\nretry_delay_s = 0\nattempts = 2")
    simulate_night(site, frames=1, ccds=3, shape=SHAPE)
    # CCD 1 blocks in opening its bias, and is crashed there.
    bias = site.root / db.value(conn, "SELECT path FROM calibrations WHERE ccd = 1 AND kind = 'bias'")
    bias.rename(site.root / "bias")
    os.mkfifo(bias)
    with scheduler(site, "--until-idle") as process:
        for job in (1, 2):
            (started,) = until(lambda job=job: events(site, "ccd started", job=job, ccd=1))
            os.kill(started["pid"], signal.SIGSEGV)
        assert process.wait(600) == 0
    assert db.rows(conn, "SELECT state, reason FROM frames") == [
        {"state": "partial", "reason": "CCD 1: its process crashed (Segmentation fault) (attempt 2)"}
    ]
    (site.root / "bias").replace(bias)
    cli("retry", "--site", site.root)
    assert cli("scheduler", "run", "--site", site.root, "--until-idle").status == 0
    assert states(conn) == ["done"]
    assert sorted(entry["ccd"] for entry in events(site, "ccd started")) == [0, 1, 1, 1, 2]


def test_a_ccd_waits_for_its_reference_and_then_goes_on(site, conn, cli):
    simulate_night(site, frames=1, ccds=2, shape=SHAPE)
    conn.execute("UPDATE reference_images SET is_best = false WHERE ccd = 1")
    count, cause = cli("scheduler", "run", "--site", site.root, "--until-idle").out.splitlines()
    assert count == "Frames: 1 waiting"
    assert "CCD 1: no reference" in cause
    assert states(conn) == ["waiting"]
    assert db.rows(conn, "SELECT state, waits_for FROM frame_ccds ORDER BY ccd") == [
        {"state": "done", "waits_for": None},
        {"state": "waiting", "waits_for": "reference"},
    ]
    conn.execute("UPDATE reference_images SET is_best = true")
    cli("scheduler", "run", "--site", site.root, "--until-idle")
    assert states(conn) == ["done"]
    assert db.value(conn, "SELECT count(*) FROM subtractions") == 2


def test_a_job_past_its_time_limit_is_killed(site, conn, configure, cli):
    configure("[pipeline]\nattempts = 1\n[scheduler]\ntime_limit_s = 0.1")
    simulate_night(site, frames=1, ccds=1, shape=SHAPE)
    cli("scheduler", "run", "--site", site.root, "--until-idle")
    assert db.rows(conn, "SELECT state, reason FROM frames") == [
        {"state": "failed", "reason": "CCD 0: the job ran past its time limit of 0.1 s"}
    ]


def test_an_ensemble_runs_as_a_job(site, conn, cli):
    for number in range(12):
        bias_frame(Camera(ccds=1, shape=(64, 64)), 61400.0 + number / 1e4).writeto(site.landing / f"b{number}.fits")
    cli("scheduler", "run", "--site", site.root, "--until-idle")
    assert cli("ensembles", "create", "--site", site.root).status == 0
    cli("scheduler", "run", "--site", site.root, "--until-idle")
    assert db.rows(conn, "SELECT kind, state FROM jobs") == [{"kind": "ensemble", "state": "done"}]
    assert db.value(conn, "SELECT kind FROM calibrations WHERE is_best") == "bias"


def test_a_mistake_in_the_settings_stops_the_scheduler_at_once(site, configure, cli):
    configure("[subtraction]\ntreshold = 5")
    result = cli("scheduler", "run", "--site", site.root)
    assert result.status == 2
    assert "did you mean 'threshold'" in result.err


def test_the_scheduler_outlasts_a_connection_lost_as_it_starts(site, cli, monkeypatch):
    faults = iter(["SELECT pg_terminate_backend(pg_backend_pid())"])
    monkeypatch.setattr(daemon, "_take_over", lambda conn: conn.execute(next(faults, "SELECT")))
    assert cli("scheduler", "run", "--site", site.root, "--until-idle").status == 0


def test_random_faults_change_no_candidate(tmp_path):
    kinds = ["killed_rank", "killed_worker", "killed_scheduler", "database_crash"]
    report = faults.run(tmp_path, frames=4, faults=kinds, every_s=2, limit=6)
    assert sum(report["injected"].values()) >= 2
    for audit in report["after_faults"], report["after_retry"]:
        assert audit["equal_to_clean_run"]
        assert (audit["without_cause"], audit["rows_beyond_current"], audit["alerts_less_real"]) == (0, 0, 0)
    assert report["after_retry"]["states"] == {"done": 4}


@pytest.fixture
def in_cluster():
    unshare = "unshare --net true || unshare --map-current-user --net true"
    if not shutil.which("sbatch") or subprocess.run(unshare, shell=True, capture_output=True).returncode:
        pytest.skip("needs Slurm, and the right to make a network namespace")

    def run(*command, cwd=None):
        return subprocess.run([CLUSTER, *command], cwd=cwd, capture_output=True, text=True, timeout=900)

    return run


def test_a_night_through_slurm_equals_a_local_one(
    site, conn, configure, make_site, cli, in_cluster, tmp_path, monkeypatch
):
    configure("[scheduler]\nrunner = 'slurm'\n[slurm]\npartition = 'realtime'\nmemory_per_rank = '1G'")
    local = make_site()
    paths = simulate_night(local, frames=2, ccds=3, shape=SHAPE)
    assert cli("process", *paths, "--site", local.root).status == 0
    _, by_hand = simulate_night(site, frames=2, ccds=3, shape=SHAPE)
    by_hand = by_hand.rename(tmp_path / "by hand.fits")

    monkeypatch.setenv("CPUS_PER_NODE", "2")
    script = """"$0" -P -m skydiff scheduler run --site "$1" --until-idle &&
                sbatch --wait --ntasks=2 "$1/slurm/job.sbatch" "$2" && cat "${SLURM_CONF%/*}/completed" """
    done = in_cluster("sh", "-c", script, sys.executable, site.root, by_hand, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "NodeCnt=2" in done.stdout
    assert states(conn) == ["done", "done"]
    assert sorted((entry["rank"], entry["of"]) for entry in events(site, "rank started")) == [(0, 3), (1, 3), (2, 3)]
    query = "SELECT mjd, ccd, x, y, flux, real_bogus, verdict FROM candidates ORDER BY 1, 2, 3, 4"
    with db.connect(local) as other:
        assert db.rows(conn, query) == db.rows(other, query) != []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("partition = 'nowhere'", "sbatch failed: sbatch: error: invalid partition"), ("mpi = 'none'", "[slurm] mpi")],
)
def test_slurm_failures_end_with_their_cause(site, conn, configure, in_cluster, settings, cause):
    configure(f"[pipeline]\nattempts = 1\n[scheduler]\nrunner = 'slurm'\n[slurm]\npoll_interval_s = 0.2\n{settings}")
    simulate_night(site, frames=1, ccds=2, shape=SHAPE)
    assert in_cluster(*SKYDIFF, "scheduler", "run", "--site", site.root, "--until-idle").returncode == 0
    assert states(conn) == ["failed"]
    assert cause in db.value(conn, "SELECT reason FROM frames")


def test_a_private_database_is_refused_when_slurm_has_other_machines(tmp_path, cli, monkeypatch):
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        (tmp_path / name).write_text("#!/bin/sh\necho node17")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "skydiff.toml").write_text("[scheduler]\nrunner = 'slurm'")
    result = cli("scheduler", "run", "--site", tmp_path)
    assert result.status == 2
    assert "node17" in result.err
    assert "[database] url" in result.err
