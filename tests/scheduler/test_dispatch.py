"""The order of submission and the bounds on retries, with jobs that process nothing."""

import fcntl
import sys

import pytest

from pipeline.frames import register
from scheduler.chores import Chores
from scheduler.dispatch import Dispatcher
from skydiff import db
from skydiff.cameras.frames import read_frame
from skydiff.cameras.profile import site_profile
from skydiff.catalogs.store import Store
from skydiff.errors import SkydiffError
from skydiff.simulate import Camera, Sky, Visit, science_frame


class Recorder:
    def __init__(self):
        self.submitted, self.dead, self.refusal = [], False, None

    def has_room(self, job, in_flight):
        return True

    def submit(self, job):
        if self.refusal:
            raise SkydiffError(self.refusal)
        self.submitted.append(job.id)
        return str(job.id)

    def ended(self, in_flight):
        return {job.id: "it died" for job in in_flight if self.dead}


@pytest.fixture
def runner(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(Dispatcher, "_make_runner", lambda self, name: recorder)
    return recorder


@pytest.fixture
def frames(site, conn):
    """Frames 1 to 3 on the night of 1 January 2027, and 4 and 5 on the next."""
    frame = science_frame(Sky(Camera(ccds=1, shape=(64, 64))), Visit(mjd=61400.2))
    for number in range(1, 6):
        opened = f"2027-01-0{2 + number // 4}T0{number}:00:00"
        frame[0].header.update({"PTFFIELD": f"F{number}", "DATE-OBS": opened, "UTC-OBS": opened})
        del frame[0].header["OBSMJ*"]
        frame.writeto(path := site.landing / f"{number}.fits")
        register(site, conn, path, read_frame(path, site_profile(site)))


def turn(dispatcher, conn, times=1):
    for _ in range(times):
        dispatcher.recover(conn)
        dispatcher.submit(conn)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ([], [1, 2, 3]),
        (["--newest"], [5, 4, 3]),
        (["--field", "f4"], [4, 1, 2]),
        (["--newest", "--field", "F2", "--frame", "landing/3.fits"], [3, 2, 5]),
    ],
)
def test_the_chosen_frames_go_first_up_to_the_cap(site, conn, configure, cli, runner, frames, options, order):
    configure("[scheduler]\nmax_jobs = 3")
    assert cli("scheduler", "first", "--site", site.root, *options).status == 0
    turn(Dispatcher(site), conn, 2)
    assert runner.submitted == order


def test_jobs_that_always_die_fail_after_their_attempts_and_can_be_retried(site, conn, configure, cli, runner, frames):
    configure("[pipeline]\nretry_delay_s = 0")
    runner.dead = True
    turn(Dispatcher(site), conn, 6)
    assert len(runner.submitted) == 15
    assert db.rows(conn, "SELECT DISTINCT state, reason FROM frames") == [
        {"state": "failed", "reason": "CCD 0: it died (attempt 3)"}
    ]

    def retried(*options):
        return [row["frame"] for row in cli("retry", "--site", site.root, "--json", *options).json]

    assert retried("--frame", "2") == [2]
    assert retried("--field", "f1") == [1]
    assert retried("--night", "2027/1/2") == [4, 5]
    assert retried() == [3]
    assert retried() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--frame", "9"], "no frame has"), (["--night", "01/02/2027"], "year first"), (["--field", "x"], "field x")],
)
def test_retry_names_a_choice_that_matches_nothing(site, cli, frames, options, cause):
    result = cli("retry", "--site", site.root, *options)
    assert result.status == 2
    assert cause in result.err


def test_a_retry_reads_the_header_with_the_mended_profile(site, conn, configure, cli, frames):
    conn.execute("UPDATE jobs SET state = 'failed'; UPDATE frames SET state = 'failed'")
    (site.root / "camera.toml").write_text("filter_names = { R = 'r' }")
    configure("[camera]\nprofile = 'camera.toml'")
    (site.root / "raw/2027-01-02/5.fits").unlink()
    result = cli("retry", "--site", site.root)
    assert result.status == 2
    assert "5.fits" in result.err
    assert db.value(conn, "SELECT count(*) FROM frames WHERE (state, camera, filter) = ('queued', 'camera', 'r')") == 4


def test_a_refused_submission_holds_back_the_rest_of_the_queue(site, conn, configure, runner, frames):
    configure("[pipeline]\nretry_delay_s = 60")
    runner.refusal = "sbatch failed: no controller"
    turn(Dispatcher(site), conn, 5)
    assert db.rows(conn, "SELECT target_id, error FROM jobs WHERE state = 'failed'") == [
        {"target_id": 1, "error": "CCD 0: sbatch failed: no controller"}
    ]
    assert db.value(conn, "SELECT count(*) FROM frames WHERE state = 'queued'") == 5


def test_a_local_job_whose_pid_was_not_recorded_is_killed_at_its_limit(site, conn, configure, frames, monkeypatch):
    """The database can go between the start of a job and the note of its pid."""
    configure("[pipeline]\nattempts = 1\n[scheduler]\nmax_jobs = 1\ntime_limit_s = 600")
    (hanging := site.root / "hang").write_text("#!/bin/sh\nsleep 30 && echo survived\n")
    hanging.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(hanging))
    turn(dispatcher := Dispatcher(site), conn)
    conn.execute("UPDATE jobs SET runner_id = NULL, submitted_at = now() - interval '1 hour' WHERE id = 1")
    dispatcher.recover(conn)
    with (site.root / db.value(conn, "SELECT log_path FROM jobs WHERE id = 1")).open() as log:
        fcntl.flock(log, fcntl.LOCK_SH)  # granted once every process of the job has ended
        assert log.read() == ""
    assert dispatcher.recover(conn) == 0
    assert db.value(conn, "SELECT reason FROM frames WHERE id = 1") == "CCD 0: the job ran past its time limit of 600 s"


def test_an_interrupted_manual_job_is_taken_up(site, conn, configure, runner, frames):
    configure("[pipeline]\nretry_delay_s = 0")
    conn.execute("UPDATE jobs SET state = 'running', runner = 'manual' WHERE id = 1")
    turn(Dispatcher(site), conn)
    assert runner.submitted == [6, 2, 3, 4, 5]


@pytest.mark.parametrize("folder", ["catalogs", "elsewhere"])
def test_a_new_catalogue_wakes_the_frames_that_wait_for_one(site, conn, configure, frames, folder):
    configure(f"[catalogs]\nfolder = '{folder}'")
    conn.execute(
        """UPDATE jobs SET state = 'done'; UPDATE frames SET state = 'waiting';
           UPDATE frame_ccds SET state = 'waiting', waits_for = 'catalog'"""
    )
    chores, queued = Chores(site), "SELECT count(*) FROM frames WHERE state = 'queued'"
    chores.wake_frames(conn)
    assert db.value(conn, queued) == 0
    Store(site).write("stars", {"ra": [1.0], "dec": [2.0], "mag": [15.0]}, kind="star")
    chores.wake_frames(conn)
    assert db.value(conn, queued) == 5
