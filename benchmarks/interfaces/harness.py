"""What a suite's steps are made of, and how one process is measured.

A suite is a module beside this one with two functions:

    prepare(*, large)   writes the inputs into the current folder, once, in a process of its own
    steps(*, large)     returns the list of steps

The steps run in order, twice, each time in a new subfolder of the inputs' folder, so inputs are at `../NAME`. A suite
imports heavy libraries only inside `prepare`, since a child's peak memory starts at its parent's.
"""

import ctypes
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SKYDIFF = str(Path(sys.executable).with_name("skydiff"))
PR_SET_CHILD_SUBREAPER = 36
_TIMED_CALL = """
import os, time
{setup}
_used = lambda: time.process_time() + sum(os.times()[2:4])
_cpu, _wall = _used(), time.perf_counter()
{call}
print("\\nthe call took", _used() - _cpu, time.perf_counter() - _wall)
"""


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_mb: float


class Step(NamedTuple):
    name: str
    argv: Sequence[str]
    input: str = ""  # its size, in a few words
    peers: Sequence[Step] = ()  # run after it, in the warm pass
    timed: bool = True
    jobs: bool = False  # also count the workers that outlive it
    server: bool = False  # time it up to the first page at the address that it prints, then stop it
    status: int = 0


def command(line: str, input: str = "", **options: Any) -> Step:
    """`skydiff LINE`, named by its leading words."""
    return Step(re.match(r"(--help|[a-z]+( [a-z]+(?= |$))*)", line)[0], [SKYDIFF, *shlex.split(line)], input, **options)


def shell(name: str, line: str, input: str = "", **options: Any) -> Step:
    return Step(name, ["bash", "-euc", line], input, **options)


def python(name: str, setup: str, call: str, input: str = "", *, program: str = sys.executable, **options: Any) -> Step:
    """The time is that of `call` alone, with the programs that it runs, and the memory that of its whole process."""
    return Step(name, [program, "-c", _TIMED_CALL.format(setup=setup, call=call)], input, **options)


def measure(argv: Sequence[Any], cwd: Path | str | None = None) -> Cost:
    return run(Step(str(argv[0]), [str(word) for word in argv]), cwd)


def run(step: Step, cwd: Path | str | None = None) -> Cost:
    """CPU time leaves out a database server's, and memory is that of the largest process."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, int(step.jobs), 0, 0, 0)
    with tempfile.NamedTemporaryFile() as output:
        log, start = Path(output.name), time.perf_counter()
        child = subprocess.Popen(step.argv, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if step.server:
            _fetch_first_page(child, log)
        _, status, usage = os.wait4(child.pid, 0)
        wall_s, usages, said = time.perf_counter() - start, [usage], log.read_text(errors="replace")
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != step.status and not step.server:
        raise RuntimeError(f"{shlex.join(step.argv)} ended with {child.returncode}:\n{said[-3000:]}")
    with suppress(ChildProcessError):
        while step.jobs:
            usages.append(os.wait3(0)[2])
    peak_mb = max(usage.ru_maxrss for usage in usages) / 1024
    if call := re.search(r"^the call took (\S+) (\S+)$", said, re.MULTILINE):
        return Cost(float(call[1]), float(call[2]), peak_mb)
    return Cost(sum(usage.ru_utime + usage.ru_stime for usage in usages), wall_s, peak_mb)


def _fetch_first_page(server: subprocess.Popen, log: Path) -> None:
    while not (address := re.search(r"http://\S+", log.read_text())):
        assert server.poll() is None, log.read_text()
        time.sleep(0.01)
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address[0]).close()
    finally:
        server.terminate()
