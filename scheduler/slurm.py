"""Jobs on a Slurm cluster."""

import hashlib
import logging
import os
import shutil
import socket
import subprocess
import sys
import time

from pipeline.logs import event, one_line
from pipeline.new_site import write_slurm_files
from scheduler.runners import Submission, last_words
from scheduler.settings import SlurmSettings
from skydiff.db.connection import reachable_only_here
from skydiff.errors import InputError, SkydiffError
from skydiff.site import Site

COMMAND_TIMEOUT_S = 60
ENDINGS = {
    "BOOT_FAIL": "could not boot its node",
    "CANCELLED": "was cancelled",
    "COMPLETED": "ended early",
    "DEADLINE": "passed its deadline",
    "FAILED": "failed",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory ([slurm] memory_per_rank)",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "ran past its time limit ([slurm] time)",
}


class SlurmRunner:
    """Jobs are known by name, so one is found even if the scheduler died before it recorded sbatch's answer."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._settings = site.settings("slurm", SlurmSettings)
        self._prefix = f"skydiff-{hashlib.sha256(os.fsencode(site.root)).hexdigest()[:8]}-"
        self._next_poll = 0.0

    def check(self) -> None:
        """Refuse what could only fail later, job after job."""
        for name in ("sbatch", "squeue", "scancel", "sinfo"):
            if not shutil.which(name):
                raise InputError(f'{name} is not on the PATH: load Slurm, or set [scheduler] runner = "local"')
        if reachable_only_here(self._site):
            hosts = {name.split(".")[0] for name in self.nodes("%n")}
            if others := sorted(hosts - {socket.gethostname().split(".")[0], "localhost"}):
                raise InputError(
                    f"Slurm's nodes ({', '.join(others[:3])}) cannot reach a database that is private to this machine: "
                    'set [database] url = "postgresql://user@host/name" to a server that they can reach'
                )

    def nodes(self, form: str) -> list[str]:
        """A line for each node of the partition, in one of sinfo's formats."""
        partition = [f"--partition={self._settings.partition}"] if self._settings.partition else []
        return self._run("sinfo", "-h", "-N", "-o", form, *partition).splitlines()

    def try_settings(self, ccds: int) -> None:
        """Have Slurm judge a frame's job without queueing it."""
        self._run("sbatch", "--test-only", *self._options(ccds), "--wrap=true")

    def has_room(self, job: Submission, in_flight: list[Submission]) -> bool:
        return True

    def submit(self, job: Submission) -> str:
        script = self._site.root / "slurm" / "job.sbatch"
        if not script.exists():
            write_slurm_files(self._site)
        own = f"--job-name={self._prefix}{job.id}", f"--output={str(job.log).replace('%', '%%')}"
        answer = self._run("sbatch", "--parsable", *own, *self._options(job.ccds), str(script), "--job", str(job.id))
        return answer.strip().split(";")[0]

    def _options(self, ccds: int) -> list[str]:
        settings = self._settings
        options = {
            "ntasks": min(ccds, settings.ranks or ccds),
            "partition": settings.partition,
            "account": settings.account,
            "qos": settings.qos,
            "time": settings.time,
            "mem-per-cpu": settings.memory_per_rank,
            "chdir": self._site.root,
        }
        return [*(f"--{name}={setting}" for name, setting in options.items() if setting != ""), *settings.options]

    def ended(self, jobs: list[Submission]) -> dict[int, str]:
        if not jobs or time.monotonic() < self._next_poll:
            return {}
        self._next_poll = time.monotonic() + self._settings.poll_interval_s
        names = {f"{self._prefix}{job.id}": job for job in jobs}
        try:
            listing = self._run(
                "squeue", "-h", "-a", "-t", "all", "-n", ",".join(names), "-S", "i", "-o", "%j %i %T %r"
            )
        except SkydiffError as error:
            event("slurm does not answer", level=logging.WARNING, cause=one_line(error))
            return {}
        known = {name: rest for name, *rest in (line.split(" ", 3) for line in listing.splitlines())}
        causes = {}
        for name, job in names.items():
            if name not in known:
                causes[job.id] = f"Slurm no longer knows the job{last_words(job.log)}"
                continue
            slurm_id, state, why = known[name]
            if state in ENDINGS:
                words = last_words(job.log) if state in ("FAILED", "COMPLETED") else ""
                causes[job.id] = f"Slurm job {slurm_id} {ENDINGS[state]}{words}"
            elif state == "PENDING" and job.age_s > self._settings.max_queue_wait_s:
                self._run("scancel", slurm_id)
                causes[job.id] = f"Slurm job {slurm_id} did not start in {job.age_s:.0f} s ({why})"
        return causes

    def _run(self, *command: str) -> str:
        environment = os.environ | {
            "SKYDIFF_SITE": str(self._site.root),
            "SKYDIFF_PYTHON": sys.executable,
            "SKYDIFF_MPI": self._settings.mpi,
        }
        try:
            done = subprocess.run(
                command,
                env={name: text for name, text in environment.items() if not name.startswith("SQUEUE_")},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=COMMAND_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise SkydiffError(f"{command[0]} did not answer in {COMMAND_TIMEOUT_S} s") from None
        if done.returncode:
            raise SkydiffError(f"{command[0]} failed: {' '.join(done.stderr.split()) or f'status {done.returncode}'}")
        return done.stdout
