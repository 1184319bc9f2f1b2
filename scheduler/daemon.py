"""The scheduler: threads that watch the landing folder and do chores, and a loop that submits and recovers jobs."""

import fcntl
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psycopg

from pipeline.link import OUTAGES, Link
from pipeline.logs import event, one_line
from scheduler.chores import Chores
from scheduler.dispatch import Dispatcher
from scheduler.landing import Landing
from scheduler.operations.watch import Watch
from scheduler.settings import SchedulerSettings
from scheduler.slurm import SlurmRunner
from skydiff import __version__, db
from skydiff.broker.announce import announcing
from skydiff.db.jobs import CHANNEL
from skydiff.errors import SkydiffError
from skydiff.io.atomic import make_folder
from skydiff.site import Site

TICK_S = 0.25
HEARTBEAT_S = 2.0
UNTIL_IDLE_STALL_S = 10.0
REPEAT_S = 60.0


class AlreadyRunningError(SkydiffError):
    """Another scheduler has this site."""


@contextmanager
def _only_one(site: Site) -> Iterator[None]:
    """This lock outlives a restart of the database; the one in the database reaches other machines."""
    with (site.root / ".scheduler.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise AlreadyRunningError(f"a scheduler is already running for {site.root} ({lock.read()})") from None
        except OSError:
            pass
        with suppress(OSError):
            os.truncate(lock.fileno(), 0)
            os.write(lock.fileno(), f"pid {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _take_over(conn: psycopg.Connection) -> None:
    try:
        with conn.transaction():
            conn.execute("SET LOCAL lock_timeout = '5s'")
            conn.execute("SELECT pg_advisory_lock(hashtext('skydiff scheduler'))")
    except psycopg.errors.LockNotAvailable:
        other = db.value(conn, "SELECT format('pid %s on %s', pid, host) FROM scheduler_state")
        raise AlreadyRunningError(f"a scheduler is already running for this database ({other})") from None
    # If this machine vanishes, the server must notice and free the lock.
    conn.execute(f"SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 5; LISTEN {CHANNEL}")


def _sign_on(conn: psycopg.Connection) -> None:
    conn.execute(
        """UPDATE scheduler_state SET host = %s, pid = %s, started_at = now(), heartbeat_at = now(),
               stopped_at = NULL, mode = CASE mode WHEN 'paused' THEN mode ELSE 'running' END""",
        [socket.gethostname(), os.getpid()],
    )


class Daemon:
    def __init__(self, site: Site, *, until_idle: bool = False) -> None:
        self._site, self._until_idle = site, until_idle
        self._settings = site.settings("scheduler", SchedulerSettings)
        stall_s = self._settings.stall_s
        if until_idle and "stall_s" not in site.tables.get("scheduler", {}):
            stall_s = UNTIL_IDLE_STALL_S
        self._landing, self._chores, self._dispatcher = Landing(site, stall_s=stall_s), Chores(site), Dispatcher(site)
        self._landing_lock, self._chores_lock = threading.Lock(), threading.Lock()
        self._stop, self._landed = threading.Event(), threading.Event()
        self._complaints: dict[str, tuple[str, float]] = {}
        self._next_heartbeat, self._mode = 0.0, "running"

    def run(self) -> None:
        """Run until stopped, drained or idle. Jobs in flight go on, and the next scheduler adopts them."""
        with ExitStack() as stack:
            stack.enter_context(_only_one(self._site))
            if self._settings.runner == "slurm":
                SlurmRunner(self._site).check()
            make_folder(self._site.landing)
            db.connect(self._site).close()  # a database that is not there is named at once; one that goes is awaited
            link = stack.enter_context(Link(self._site, start=True, on_connect=_take_over))
            link.run(_sign_on)
            stack.callback(self._sign_off, link)
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: self._stop.set()))
            event("scheduler started", version=__version__, site=self._site.root, runner=self._settings.runner)
            stack.enter_context(announcing(self._site))
            for work in (self._listen_for_files, self._take_in_files, self._do_chores, self._keep_watch):
                thread = threading.Thread(target=work, daemon=True)
                thread.start()
                stack.callback(thread.join, 30)
            stack.callback(self._landed.set)
            stack.callback(self._stop.set)
            while not self._stop.is_set():
                with self._surviving("dispatch"):
                    self._tick(link.conn)

    def _tick(self, conn: psycopg.Connection) -> None:
        if time.monotonic() >= self._next_heartbeat:
            conn.execute("UPDATE scheduler_state SET heartbeat_at = now()")
            self._next_heartbeat = time.monotonic() + HEARTBEAT_S
        mode = db.value(conn, "SELECT mode FROM scheduler_state")
        if mode != self._mode:
            event(f"scheduler {mode}", level=logging.INFO if mode == "running" else logging.WARNING)
            self._mode = mode
        in_flight = self._dispatcher.recover(conn)
        if mode == "running":
            self._dispatcher.submit(conn)
        if not in_flight and (mode == "draining" or (self._until_idle and self._is_idle(conn, mode))):
            self._stop.set()
            return
        for _ in conn.notifies(timeout=TICK_S, stop_after=1):
            pass

    def _is_idle(self, conn: psycopg.Connection, mode: str) -> bool:
        def has_jobs() -> bool:
            states = ["submitted", "running"] + ["queued"] * (mode == "running")
            return bool(db.value(conn, "SELECT true FROM jobs WHERE state = ANY (%s) LIMIT 1", [states]))

        if has_jobs():
            return False
        with self._landing_lock, self._chores_lock:
            self._landing.scan()
            if self._landing.is_busy:
                self._landed.set()
                return False
            self._run_chores(conn)
            return not has_jobs()

    def _sign_off(self, link: Link) -> None:
        with suppress(*OUTAGES, SkydiffError):
            link.conn.execute("UPDATE scheduler_state SET stopped_at = now()")
        event("scheduler stopped")

    def _listen_for_files(self) -> None:
        import watchfiles

        with self._surviving("file events"):
            for _ in watchfiles.watch(
                self._site.landing,
                watch_filter=None,
                debounce=100,
                step=25,
                stop_event=self._stop,
                raise_interrupt=False,
            ):
                self._landed.set()

    def _take_in_files(self) -> None:
        with Link(self._site, start=False) as link:
            while not self._stop.is_set():
                self._landed.clear()
                with self._surviving("landing"), self._landing_lock:
                    self._landing.scan()
                    self._landing.take_in(link.conn)
                self._landed.wait(0.05 if self._landing.is_busy else self._settings.scan_interval_s)

    def _do_chores(self) -> None:
        with Link(self._site, start=False) as link:
            while not self._stop.wait(TICK_S):
                with self._surviving("chores"), self._chores_lock:
                    self._run_chores(link.conn, when_due=True)

    def _run_chores(self, conn: psycopg.Connection, *, when_due: bool = False) -> None:
        for chore in self._chores.due() if when_due else self._chores.all:
            with self._surviving(chore.__name__):
                chore(conn)

    def _keep_watch(self) -> None:
        """Alarms and metrics have a thread of their own, since they must work when all else is stuck."""
        with self._surviving("watch"), Link(self._site, start=False) as link, Watch(self._site) as watch:
            while not self._stop.wait(1):
                conn = None
                with suppress(*OUTAGES):
                    conn = link.conn
                with self._surviving("watch"):
                    watch.tick(conn)

    @contextmanager
    def _surviving(self, part: str) -> Iterator[None]:
        """Log a failure, once a minute while it repeats, and go on after a pause."""
        try:
            yield
        except AlreadyRunningError:
            raise
        except Exception as error:
            cause, now = one_line(error), time.monotonic()
            last_cause, last_time = self._complaints.get(part, ("", 0.0))
            if cause != last_cause or now > last_time + REPEAT_S:
                self._complaints[part] = cause, now
                expected = isinstance(error, (*OUTAGES, SkydiffError, OSError))
                event("trouble", level=logging.ERROR, trace=not expected, part=part, cause=cause)
            self._stop.wait(0.5)
