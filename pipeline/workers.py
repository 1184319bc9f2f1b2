"""A rank's CCDs run in child processes, so that a crash or a hang costs one CCD and never the rank."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import Any, Self

from pipeline.ledger import Job
from pipeline.settings import pipeline_settings
from pipeline.world import World
from skydiff.errors import SkydiffError
from skydiff.site import Site

_context = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Task:
    job: Job
    ccd: int
    log: Path | None = None  # standard error when None
    neighbours: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Outcome:
    ccd: int
    state: str  # done, waiting, failed, queued (worth another attempt) or unsolved (its neighbours may help)
    reason: str | None = None
    step: str | None = None
    waits_for: str | None = None
    anchor: dict[str, Any] | None = field(default=None, repr=False)


def preload() -> None:
    """Import the pixel code in the background, once for all the workers that this process will start."""
    _context.set_forkserver_preload(["pipeline.preload"])
    forkserver.ensure_running()


def _serve(root: Path, pipe: connection.Connection) -> None:
    from pipeline.serving import serve

    serve(Site(root), pipe)


class _Worker:
    task: Task
    deadline: float

    def __init__(self, site: Site) -> None:
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(site.root, theirs), daemon=True)
        try:
            with theirs:
                self.process.start()
        except (OSError, EOFError) as error:
            raise SkydiffError(f"a worker process could not be started: {error}") from error

    def stop(self) -> str:
        """End the process, and say how it ended."""
        self.process.kill()
        self.process.join()
        self.pipe.close()
        code = self.process.exitcode or 0
        self.process.close()
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL; out of memory?)"
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"


def _stop_all(workers: list[_Worker]) -> None:
    while workers:
        workers.pop().stop()


class Pool:
    """Workers serve one job after another, since each takes half a second to load its kernels.

    After a failed attempt, though, no process serves two CCDs.
    """

    def __init__(self, site: Site, world: World, ranks: int | None = None) -> None:
        settings = pipeline_settings(site)
        self._site, self._time_limit_s = site, settings.ccd_time_limit_s
        self._size = 1 if world.comm else min(ranks or settings.local_ranks, settings.local_ranks)
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []

    def run(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        waiting = deque(tasks)
        try:
            while waiting or self._busy:
                while waiting and len(self._busy) < self._size:
                    self._give(waiting.popleft())
                soonest = min(worker.deadline for worker in self._busy)
                ready = connection.wait([worker.pipe for worker in self._busy], max(soonest - time.monotonic(), 0))
                for worker in list(self._busy):
                    if worker.pipe in ready or time.monotonic() >= worker.deadline:
                        self._busy.remove(worker)
                        yield self._collect(worker, answered=worker.pipe in ready)
        finally:
            _stop_all(self._busy)

    def _give(self, task: Task) -> None:
        if task.job.follows_failure:
            _stop_all(self._idle)
        worker = self._idle.pop() if self._idle else _Worker(self._site)
        worker.task, worker.deadline = task, time.monotonic() + self._time_limit_s
        self._busy.append(worker)
        with suppress(OSError):  # a dead worker shows when its answer is read
            worker.pipe.send(task)

    def _collect(self, worker: _Worker, *, answered: bool) -> Outcome:
        if not answered:
            worker.stop()
            return Outcome(worker.task.ccd, "queued", f"it ran past its time limit of {self._time_limit_s:g} s")
        try:
            outcome = worker.pipe.recv()
        except EOFError, OSError:
            worker.process.join(5)
            return Outcome(worker.task.ccd, "queued", f"its process {worker.stop()}")
        if outcome.state == "queued":
            worker.stop()
        else:
            self._idle.append(worker)
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _stop_all(self._idle)
        _stop_all(self._busy)
