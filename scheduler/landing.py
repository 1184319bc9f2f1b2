"""The landing folder: noticing files, knowing when they are whole, and registering them."""

import fcntl
import logging
import math
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psycopg

from pipeline.frames import register, register_unreadable
from pipeline.link import OUTAGES
from pipeline.logs import event, one_line
from scheduler.settings import SchedulerSettings
from skydiff.cameras.frames import Frame, read_frame
from skydiff.cameras.profile import site_profile
from skydiff.errors import InputError
from skydiff.io.fitsfiles import BLOCK, open_fits
from skydiff.site import Site

FRAME_NAME = re.compile(r"[^.].*\.(fits?|fts|fz)(\.gz)?", re.IGNORECASE | re.DOTALL)
RETRY_S = 2.0

type Signature = tuple[int, int, int, int]


@dataclass
class Arrival:
    signature: Signature
    since: float  # when it was first seen like this
    problem: str | None = None  # why it is not whole
    frame: Frame | None = None
    not_before: float = 0.0  # infinite once nothing but a change to the file can help
    is_awaited: bool = True  # false once it is accounted for

    def give_up(self) -> None:
        self.not_before, self.is_awaited = math.inf, False


def signature_of(path: Path) -> Signature | None:
    """None for a file that is gone."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_mode


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease while any process here may write. False where leases are not to be had."""
    with suppress(OSError), path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal for a broken lease would end us
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return _is_local(path)
    return False


def _is_local(path: Path) -> bool:
    """Network file systems refuse leases on files that nobody is writing, so their refusal says nothing."""
    device = path.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return not line.partition(" - ")[2].startswith(("nfs", "cifs", "smb", "lustre", "gpfs", "ceph"))
    return True


def _lacking(path: Path, frame: Frame) -> str | None:
    """A copy that pauses between two extensions is valid FITS, and only their number gives it away."""
    with path.open("rb") as file:
        if file.read(6) == b"SIMPLE" and path.stat().st_size % BLOCK:
            return "its last block is not filled"
    if frame.missing_ccds:
        return f"it lacks CCD {', '.join(map(str, frame.missing_ccds))}"
    with open_fits(path) as hdus:
        promised = hdus[0].header.get("NEXTEND")
        if isinstance(promised, int) and len(hdus) - 1 < promised:
            return f"it has {len(hdus) - 1} of the {promised} extensions that NEXTEND promises"
    return None


class Landing:
    def __init__(self, site: Site, *, stall_s: float) -> None:
        self._site, self._stall_s = site, stall_s
        self._settle_s = site.settings("scheduler", SchedulerSettings).settle_s
        self._profile = site_profile(site)
        self._arrivals: dict[Path, Arrival] = {}
        self._ignored: set[Path] = set()

    @property
    def is_busy(self) -> bool:
        return any(arrival.is_awaited for arrival in self._arrivals.values())

    def scan(self) -> None:
        """Note what is new or has changed."""
        now, known = time.monotonic(), self._arrivals
        found = ((path, signature_of(path)) for path in self._frames())
        self._arrivals = {
            path: known[path] if path in known and known[path].signature == signature else Arrival(signature, now)
            for path, signature in found
            if signature
        }

    def take_in(self, conn: psycopg.Connection, *, budget_s: float = 0.5) -> None:
        """Register files that are whole, the latest to come first, so that a backlog never delays a new frame."""
        deadline = time.monotonic() + budget_s
        for path, arrival in sorted(self._arrivals.items(), key=lambda item: (-item[1].since, item[0])):
            now = time.monotonic()
            if now > deadline:
                return
            if now < max(arrival.since + self._settle_s, arrival.not_before):
                continue
            try:
                self._consider(conn, path, arrival, stalled=now - arrival.since > self._stall_s)
            except Exception as error:
                if conn.closed and isinstance(error, OUTAGES):
                    raise
                self._could_not_register(conn, path, arrival, error)

    def _frames(self) -> Iterator[Path]:
        for folder, subfolders, names in self._site.landing.walk():
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for path in (folder / name for name in names):
                if FRAME_NAME.fullmatch(path.name) and path.is_file():
                    yield path
                elif not path.name.startswith(".") and path not in self._ignored:
                    self._ignored.add(path)
                    event("file ignored", file=path, cause="its name does not end in .fits, .fit, .fts or .fz")

    def _consider(self, conn: psycopg.Connection, path: Path, arrival: Arrival, *, stalled: bool) -> None:
        if signature_of(path) != arrival.signature:
            return
        if is_open_for_writing(path):
            if stalled and arrival.is_awaited:
                arrival.is_awaited = False
                event("file is held open", level=logging.WARNING, file=path.name)
            return
        if not arrival.frame and not arrival.problem:
            try:
                arrival.frame = read_frame(path, self._profile)
                arrival.problem = _lacking(path, arrival.frame)
            except InputError as error:
                arrival.problem = one_line(error).removeprefix(f"{path}: ")
        if arrival.frame and (stalled or not arrival.problem):
            if arrival.problem:
                event("frame is incomplete", level=logging.WARNING, file=path.name, cause=arrival.problem)
            self._accept(conn, path, arrival.signature, arrival.frame)
        elif arrival.problem and stalled:
            self._reject(conn, path, arrival, arrival.problem)

    def _accept(self, conn: psycopg.Connection, path: Path, signature: Signature, header: Frame) -> None:
        with conn.transaction():
            frame = register(self._site, conn, path, header)
            if signature_of(path) != signature:
                raise psycopg.Rollback
        if signature_of(path) == signature:
            name = "frame registered" if frame.is_new else "frame is a duplicate"
            event(name, frame=frame.id, file=path.name, state=frame.state, cause=frame.reason)
            try:
                path.unlink()
                del self._arrivals[path]
            except OSError as error:
                self._arrivals[path].give_up()
                event("file left in landing", level=logging.WARNING, file=path.name, cause=error.strerror)

    def _reject(self, conn: psycopg.Connection, path: Path, arrival: Arrival, cause: str) -> None:
        register_unreadable(self._site, conn, path, cause)
        arrival.give_up()
        event("file rejected", level=logging.WARNING, file=path.name, cause=cause)

    def _could_not_register(self, conn: psycopg.Connection, path: Path, arrival: Arrival, error: Exception) -> None:
        """A full disk, say. The file shows as rejected if this lasts, and is tried until it works."""
        event("registration failed", level=logging.ERROR, file=path.name, cause=one_line(error))
        waited_s = time.monotonic() - arrival.since
        arrival.not_before = time.monotonic() + max(RETRY_S, min(waited_s / 2, 60))
        if waited_s > self._stall_s:
            arrival.is_awaited = False
            register_unreadable(self._site, conn, path, f"could not be registered: {one_line(error)}")
