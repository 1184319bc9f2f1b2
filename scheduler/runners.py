"""What starts jobs, and the one that needs no cluster."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline.settings import pipeline_settings
from scheduler.settings import SchedulerSettings
from skydiff.site import Site


@dataclass(frozen=True)
class Submission:
    id: int
    ccds: int  # left to do; 1 for an ensemble
    log: Path
    runner_id: str | None = None
    age_s: float = 0.0


class Runner(Protocol):
    def has_room(self, job: Submission, in_flight: list[Submission]) -> bool: ...

    def submit(self, job: Submission) -> str:
        """Start a job and return the runner's name for it. Raises SkydiffError or OSError."""

    def ended(self, jobs: list[Submission]) -> dict[int, str]:
        """How each job that is certainly gone ended, also if an earlier scheduler submitted it."""


def last_words(log: Path) -> str:
    """What a job printed last outside its structured log, as the end of a sentence."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - 8192, 0))
        lines = [line for line in file.read().decode(errors="replace").replace("\0", "").splitlines() if line.strip()]
        lines = [line for line in lines if not line.endswith("}")]
        ours = [line.removeprefix("skydiff: ") for line in lines if line.startswith("skydiff: ")]
        first_death = [line for line in lines if line.startswith("srun: error:")][:1]
        if lines:
            return f": {(ours or first_death or lines)[-1][:300]}"
    return ""


class LocalRunner:
    """Every process of a job holds a lock on its log, so any later scheduler can tell whether the job lives."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._ranks = pipeline_settings(site).local_ranks
        self._time_limit_s = site.settings("scheduler", SchedulerSettings).time_limit_s
        self._children: dict[int, subprocess.Popen] = {}

    def has_room(self, job: Submission, in_flight: list[Submission]) -> bool:
        return sum(min(each.ccds, self._ranks) for each in [job, *in_flight]) <= self._ranks

    def submit(self, job: Submission) -> str:
        with job.log.open("ab") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            child = self._children[job.id] = subprocess.Popen(
                [sys.executable, "-P", "-m", "skydiff", "process", "--site", self._site.root, "--job", str(job.id)],
                cwd=self._site.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=child.wait, daemon=True).start()  # reaps it, also after it has settled itself
        return f"{socket.gethostname()}:{child.pid}"

    def ended(self, jobs: list[Submission]) -> dict[int, str]:
        causes = {}
        for job in jobs:
            child = self._children.get(job.id)
            status = child.returncode if child else None
            host, _, pid = (job.runner_id or "").rpartition(":")
            if not self._lives(job):
                causes[job.id] = self._cause(job, child.wait() if child else None)
            elif status is not None or (job.age_s > self._time_limit_s and (child or host == socket.gethostname())):
                with suppress(ProcessLookupError):
                    os.killpg(child.pid if child else int(pid), signal.SIGKILL)
        open_ids = {job.id for job in jobs}
        self._children = {key: child for key, child in self._children.items() if key in open_ids}
        return causes

    def _cause(self, job: Submission, status: int | None) -> str:
        if job.age_s > self._time_limit_s:
            return f"the job ran past its time limit of {self._time_limit_s:g} s"
        if status is not None and status < 0:
            return f"the job was killed by signal {-status}"
        return f"the job ended early{last_words(job.log)}"

    @staticmethod
    def _lives(job: Submission) -> bool:
        try:
            with job.log.open("rb") as log:
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return False
        return False
