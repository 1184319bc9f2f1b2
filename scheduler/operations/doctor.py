"""`skydiff doctor`: the checks in order, and those of the machine. `doctor_data` has those of what frames need."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import psycopg

from pipeline.checking import check_settings
from pipeline.settings import pipeline_settings
from scheduler.operations import alarms, doctor_data
from scheduler.operations.mail import mail_server
from scheduler.operations.outcomes import Outcome, attempt, failures
from scheduler.operations.settings import alarm_settings, backup_folder, check, night_settings
from scheduler.operations.status import disks, night_bytes
from scheduler.operations.vault import Vault
from scheduler.settings import SchedulerSettings, SlurmSettings
from scheduler.slurm import SlurmRunner
from skydiff import db
from skydiff.cameras.profile import site_profile
from skydiff.db.cluster import program
from skydiff.db.connection import private_cluster
from skydiff.db.health import scheduler_state
from skydiff.errors import SkydiffError
from skydiff.plots.units import counted, size
from skydiff.site import SETTINGS_FILE, Site

TIMEOUT_S = 30
# Loads the library without starting MPI, which would open ports.
MPI_PROBE = """import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
vendor, version = MPI.get_vendor()
print(vendor, ".".join(map(str, version)))"""
UNCLOSED = """SELECT count(DISTINCT night) FROM frames f WHERE registered_at < now() - interval '36 hours'
              AND NOT EXISTS (SELECT FROM night_closings c WHERE c.night = f.night AND ok)"""


def examine(site: Site, *, test_alarm: bool = False) -> Iterator[Outcome]:
    """A check that fails does not stop the others, unless they need what it lacks."""
    yield from (settings := attempt("settings", partial(_settings, site), f"correct {site.root / SETTINGS_FILE}"))
    if failures(settings):
        return
    cluster = private_cluster(site)
    remedy = f"read {cluster.log}" if cluster else "start the server, or correct [database] url"
    yield from (database := attempt("database", partial(_database, site), remedy))
    on_slurm = site.settings("scheduler", SchedulerSettings).runner == "slurm"
    yield from attempt("slurm", partial(_slurm, site, on_slurm), "correct [slurm], or ask the cluster's administrator")
    yield from attempt("mpi", partial(_mpi, site, on_slurm), "load the cluster's MPI, and reinstall mpi4py against it")
    yield from attempt("folders", partial(_folders, site), "give the user who runs skydiff the right to write there")
    yield from attempt("catalogues", partial(doctor_data.catalogues, site), "import it again: `skydiff catalog import`")
    yield from attempt("orbits", partial(doctor_data.orbits, site), doctor_data.REFRESH)
    yield from attempt("mail", partial(_mail, site), "correct [mail], or start the mail server")
    yield from attempt("alarms", partial(_alarms, site, test_alarm), "correct [alarms]")
    if failures(database):
        yield from attempt("disk", partial(_disk, site, None))
        yield Outcome("the rest", "skipped", "calibrations, references, backup and scheduler need the database")
        return
    with db.connect(site) as conn:
        for name, examination in (
            ("disk", _disk),
            ("calibrations", doctor_data.calibrations),
            ("references", doctor_data.references),
            ("backup", _backup),
            ("scheduler", _scheduler),
        ):
            yield from attempt(name, partial(examination, site, conn))


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SkydiffError(f"{command[0]} did not answer in {TIMEOUT_S} s") from None
    if done.returncode:
        raise SkydiffError("; ".join(done.stderr.strip().splitlines()[-2:]) or f"{command[0]} failed")
    return done.stdout + done.stderr


def _settings(site: Site) -> Outcome:
    check_settings(site)
    check(site)
    site.settings("scheduler", SchedulerSettings)
    site.settings("slurm", SlurmSettings)
    return Outcome("settings", "ok", str(site.root / SETTINGS_FILE))


def _database(site: Site) -> Outcome:
    with db.connect(site) as conn:
        with conn.transaction(force_rollback=True):
            conn.execute("UPDATE site_identity SET id = id")
        n_bytes, free = conn.execute(
            """SELECT pg_database_size(current_database()), current_setting('max_connections')::int
                      - (SELECT count(*) FROM pg_stat_activity WHERE datname IS NOT NULL)"""
        ).fetchall()[0]
        detail = f"PostgreSQL {conn.info.server_version // 10_000}, {size(n_bytes)}, {free} connections free"
        ccds = db.value(conn, "SELECT cardinality(ccds) FROM frames WHERE kind = 'science' ORDER BY id DESC LIMIT 1")
    settings, slurm = site.settings("scheduler", SchedulerSettings), site.settings("slurm", SlurmSettings)
    ranks = settings.max_jobs * min(ccds or 1, slurm.ranks or 100_000)
    if 2 * (ranks := ranks if settings.runner == "slurm" else pipeline_settings(site).local_ranks) > free:
        remedy = "raise max_connections on the server, or lower [scheduler] max_jobs"
        return Outcome("database", "warning", f"{detail}, and {ranks} ranks may need two each", remedy)
    return Outcome("database", "ok", detail)


def _slurm(site: Site, on_slurm: bool) -> Outcome:
    """Slurm is asked only where the settings say that there is one."""
    if not on_slurm:
        return Outcome("slurm", "skipped", f"jobs run here, on {counted(pipeline_settings(site).local_ranks, 'core')}")
    runner, profile = SlurmRunner(site), site_profile(site)
    runner.check()
    runner.try_settings(len({*profile.ccds} - {*profile.dead_ccds}) or site.settings("slurm", SlurmSettings).ranks or 1)
    nodes = dict(line.split()[:2] for line in runner.nodes("%N %t"))
    up = sum(state.rstrip("~#-%") in ("idle", "mix", "alloc", "comp", "plnd") for state in nodes.values())
    if not up:
        return Outcome("slurm", "failed", f"none of {counted(len(nodes), 'node')} takes jobs", "`sinfo -R` says why")
    return Outcome("slurm", "ok", f"sbatch accepts the settings, and {up} of {counted(len(nodes), 'node')} take jobs")


def _mpi(site: Site, on_slurm: bool) -> Outcome:
    try:
        library = _output(sys.executable, "-P", "-c", MPI_PROBE).splitlines()[0]
    except SkydiffError as error:
        if on_slurm:
            raise
        return Outcome("mpi", "warning", str(error), "only Slurm and mpiexec need it: reinstall mpi4py and mpich")
    if on_slurm and shutil.which("srun"):
        flavour = site.settings("slurm", SlurmSettings).mpi
        if flavour not in _output("srun", "--mpi=list").replace(",", " ").split():
            return Outcome("mpi", "failed", f"srun has no '{flavour}'", "set [slurm] mpi to one of `srun --mpi=list`")
    return Outcome("mpi", "ok", library)


def _folders(site: Site) -> Outcome:
    for name in ("", "landing", "raw", "products", "logs"):
        if (folder := site.root / name).exists(follow_symlinks=False):
            try:
                tempfile.TemporaryFile(dir=folder, prefix=".").close()
            except OSError as error:
                raise SkydiffError(f"cannot write in {folder}: {error.strerror}") from error
    return Outcome("folders", "ok", "the site's folders can be written")


def _disk(site: Site, conn: psycopg.Connection | None) -> Outcome:
    disk = min(disks(site), key=lambda disk: disk["free_bytes"])
    free, needed = disk["free_bytes"], night_bytes(conn) if conn else 0
    detail = f"{size(free)} free in {disk['folder']}" + (f"; a night takes up to {size(needed)}" if needed else "")
    remedy = "make room, or set keep_differences_days under [night]"
    if free < max(needed, 1e9):
        return Outcome("disk", "failed", detail, remedy)
    if free < max(3 * needed, 1e9 * alarm_settings(site).min_free_gb):
        return Outcome("disk", "warning", detail, remedy)
    return Outcome("disk", "ok", detail)


def _backup(site: Site, conn: psycopg.Connection) -> Outcome:
    elsewhere = "set [night] backup_folder to a folder on another disk"
    if not (folder := backup_folder(site)):
        return Outcome("backup", "warning", "there is none", elsewhere)
    program("pg_dump")
    if not folder.parent.is_dir():
        return Outcome("backup", "failed", f"{folder.parent} is not there", f"mount it, or {elsewhere}")
    if unclosed := db.value(conn, UNCLOSED):
        remedy = "run `skydiff night close`, and install slurm/crontab"
        return Outcome("backup", "warning", f"{counted(unclosed, 'past night')} not closed", remedy)
    if (folder if folder.exists() else folder.parent).stat().st_dev == site.root.stat().st_dev:
        return Outcome("backup", "warning", f"{folder} is on the site's own disk, and would fail with it", elsewhere)
    names = Vault(folder).names()
    return Outcome("backup", "ok", f"{folder}, " + (f"last made {names[-1][:8]}" if names else "not made yet"))


def _scheduler(site: Site, conn: psycopg.Connection) -> Outcome:
    state = scheduler_state(conn)
    if state["state"] == "running":
        return Outcome("scheduler", "ok", f"running, as pid {state['pid']} on {state['host']}")
    remedies = ["`skydiff scheduler run`"] * (state["state"] not in ("paused", "draining"))
    remedies += ["`skydiff scheduler resume`"] * (state["mode"] == "paused" or state["state"] == "draining")
    return Outcome("scheduler", "warning", state["state"], f"run {' and '.join(remedies)} before dusk")


def _mail(site: Site) -> Outcome:
    if not (alarm_settings(site).mail_to or night_settings(site).mail_to):
        return Outcome("mail", "skipped", "neither [alarms] nor [night] has mail_to")
    with mail_server(site):
        return Outcome("mail", "ok", "the server answers")


def _alarms(site: Site, test: bool) -> Outcome:
    if not (ways := alarms.channels(site)):
        remedy = "set mail_to or command under [alarms]"
        return Outcome("alarms", "failed" if test else "warning", "they reach only the log", remedy)
    for channel in ways.values() if test else ():
        channel("test", "raised", "This is a test of the alarms, from `skydiff doctor --test-alarm`")
    return Outcome("alarms", "ok", f"{'a test was sent ' * test}by {' and '.join(ways)}")
