"""A worker process: takes CCDs from its rank, one at a time, and answers with how each ended."""

import ctypes
import logging
import multiprocessing
import os
import resource
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psycopg

from pipeline import ccd, ledger
from pipeline.link import Link
from pipeline.logs import event, logging_to, one_line
from pipeline.target import NotYetError, Stopwatch
from pipeline.workers import Outcome, Task
from skydiff.astrometry.solver import SolveError
from skydiff.db.connection import DatabaseUnavailableError
from skydiff.errors import SkydiffError
from skydiff.site import Site

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def serve(site: Site, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_rank, daemon=True).start()
    _return_freed_memory()
    with Link(site, start=False) as link, suppress(EOFError):
        while True:
            task: Task = pipe.recv()
            with logging_to(task.log, stderr=task.log is None):
                pipe.send(_attempt(site, link, task))


def _return_freed_memory() -> None:
    """Left to itself, glibc learns to keep freed arrays of up to 32 MB in its heap, where they add to the peak."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 2 << 20)
        mallopt(M_TRIM_THRESHOLD, 8 << 20)


def _end_with_rank() -> None:
    if rank := multiprocessing.parent_process():
        rank.join()
        os._exit(1)


def _attempt(site: Site, link: Link, task: Task) -> Outcome:
    watch = Stopwatch()
    names: dict[str, Any] = {"job": task.job.id, "frame": task.job.target_id, "ccd": task.ccd}
    anchors: list[dict] = []

    def work(conn: psycopg.Connection) -> None:
        if ledger.mark_ccd(conn, task.job, task.ccd, "running"):
            event("ccd started", **names)
            counts = ccd.process(site, conn, task, watch, on_solved=anchors.append)
            cpu_s = round(sum(cpu for _, cpu in watch.times.values()), 3)
            peak_mb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
            event("ccd done", **names, **counts, cpu_s=cpu_s, peak_mb=peak_mb)

    state, reason, waits_for = "done", None, None
    try:
        link.run(work)
    except Exception as error:
        state, reason = _judge(error)
        if isinstance(error, NotYetError):
            waits_for = error.waits_for
        elif isinstance(error, SolveError) and error.cause == "not_covered":
            waits_for = "catalog"
        if not isinstance(error, (SkydiffError, OSError, psycopg.OperationalError)):
            event("ccd crashed", level=logging.ERROR, trace=True, **names)
    return Outcome(task.ccd, state, reason, watch.step, waits_for, anchors[-1] if anchors else None)


def _judge(error: Exception) -> tuple[str, str]:
    """What is wrong with the pixels stays wrong. What is wrong with the machine may pass."""
    if isinstance(error, NotYetError):
        return "waiting", one_line(error)
    if isinstance(error, SolveError):
        return "unsolved", one_line(error)
    if isinstance(error, (OSError, psycopg.OperationalError, DatabaseUnavailableError)):
        return "queued", one_line(error)
    if isinstance(error, SkydiffError):
        cause = error.__cause__
        return "queued" if isinstance(cause, OSError) and cause.errno else "failed", one_line(error)
    return "queued", f"{type(error).__name__}: {one_line(error)}"
