import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from skydiff import db
from skydiff.db import migrate
from skydiff.db.cluster import Cluster
from skydiff.db.connection import private_cluster
from skydiff.errors import SkydiffError
from skydiff.site import Site


@pytest.fixture
def private_site(tmp_path):
    root = tmp_path / ("a long, 'odd' $name " * 7)
    root.mkdir()
    (root / "skydiff.toml").touch()
    yield Site(root)
    private_cluster(Site(root)).stop()


def test_a_private_cluster_starts_once_survives_a_kill_and_stops(private_site, cli):
    def count(_):
        with db.connect(private_site) as conn:
            return db.value(conn, "SELECT count(*) FROM scheduler_state")

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(count, range(4))) == [1] * 4
    cluster = private_cluster(private_site)
    with db.connect(private_site) as conn:
        assert db.value(conn, "SHOW listen_addresses") == ""
    assert cluster.data.stat().st_mode & 0o077 == 0

    os.kill(int((cluster.data / "postmaster.pid").read_text().split()[0]), signal.SIGKILL)
    while cluster.is_running():
        time.sleep(0.01)
    assert count(0) == 1
    assert "up to date" in cli("db", "migrate", "--site", private_site.root).out
    assert "Stopped" in cli("db", "stop", "--site", private_site.root).out
    assert not cluster.is_running()


def test_a_slurm_job_never_starts_the_database(private_site, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(SkydiffError, match="skydiff db start"):
        db.connect(private_site)
    assert not (private_site.root / "database").exists()


def test_a_cluster_left_running_on_another_host_is_not_started_again(private_site):
    cluster = private_cluster(private_site)
    cluster.data.mkdir(parents=True)
    (cluster.data / "postmaster.pid").write_text("1\n")
    (cluster.folder / "host").write_text("login2")
    with pytest.raises(SkydiffError, match="left running on login2"):
        db.connect(private_site)


def test_a_database_from_a_newer_release_is_refused(site, conn):
    conn.execute("INSERT INTO schema_migrations VALUES ('9999_future')")
    with pytest.raises(SkydiffError, match="newer skydiff"):
        db.connect(site)


def test_a_bad_url_is_named_without_its_password(tmp_path, cli):
    (tmp_path / "skydiff.toml").write_text('[database]\nurl = "postgres//me:secret@/x"')
    result = cli("db", "migrate", "--site", tmp_path)
    assert result.status == 2
    assert "[database] url" in result.err
    assert "secret" not in result.err


def test_a_copy_of_a_site_whose_server_runs_gets_a_server_of_its_own(private_site, tmp_path):
    copy = Site(tmp_path / "copy")
    with db.connect(private_site) as original:
        original.execute("CHECKPOINT")
        subprocess.run(["cp", "-a", private_site.root, copy.root], check=True)
        try:
            with db.connect(copy) as conn:
                conn.execute("UPDATE scheduler_state SET mode = 'paused'")
        finally:
            private_cluster(copy).stop()
        assert db.value(original, "SELECT mode FROM scheduler_state") == "running"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_works_in_another_users_private_home_or_says_why_not():
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home, "inner", "site"))
        site.root.mkdir(parents=True)
        (site.root / "skydiff.toml").touch()
        os.chown(home, 1, 1)
        site.root.parent.chmod(0o700)
        with pytest.raises(SkydiffError, match="none can reach this folder"):
            db.connect(site)
        site.root.parent.chmod(0o755)
        try:
            with db.connect(site) as conn:
                assert db.value(conn, "SELECT count(*) FROM frames") == 0
        finally:
            private_cluster(site).stop()


def test_a_server_that_a_killed_process_was_starting_is_taken_as_it_is(private_site, monkeypatch):
    cluster = private_cluster(private_site)
    cluster.start()
    answers, is_running = iter([False, False]), Cluster.is_running  # it had no socket yet
    monkeypatch.setattr(Cluster, "is_running", lambda self: next(answers, is_running(self)))
    monkeypatch.setattr("skydiff.db.cluster.LAUNCH_PATIENCE_S", 0)
    with db.connect(private_site) as conn:
        assert db.value(conn, "SELECT count(*) FROM frames") == 0


def test_connecting_outlasts_a_crash_of_the_private_server(private_site, monkeypatch):
    cluster = private_cluster(private_site)
    crashes = [partial(cluster.stop, mode="immediate")]
    pending = migrate.pending
    monkeypatch.setattr(migrate, "pending", lambda conn: (crashes and crashes.pop()(), pending(conn))[1])
    with db.connect(private_site) as conn:
        assert (db.value(conn, "SELECT count(*) FROM frames"), crashes) == (0, [])


def test_the_shell_hides_the_password_and_leaves_ctrl_c_to_psql(site, tmp_path):
    (tmp_path / "skydiff.toml").write_text(f"[database]\nurl = '{db.conninfo(site)} password=secret'")
    command = [sys.executable, "-P", "-m", "skydiff", "db", "shell", "--site", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        print(r"\! tr '\0' ' ' < /proc/$PPID/cmdline; echo", file=shell.stdin, flush=True)
        line = shell.stdout.readline()
        shell.send_signal(signal.SIGINT)
        assert "42" in shell.communicate("SELECT 6 * 7")[0]
    assert shell.returncode == 0
    assert "psql" in line and "secret" not in line
