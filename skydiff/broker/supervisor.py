"""`skydiff broker run`: a process for each worker, started again whenever it dies."""

import multiprocessing
import multiprocessing.connection
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from multiprocessing.process import BaseProcess

from psycopg import Connection

from skydiff import db
from skydiff.broker.announce import Announce
from skydiff.broker.failures import log
from skydiff.broker.serving import serve
from skydiff.broker.step import Step
from skydiff.broker.workers import Plan, tune_process
from skydiff.cli import report
from skydiff.console import progress
from skydiff.errors import InputError

RESTART_PAUSE_S = 1.0
STOP_PATIENCE_S = 30.0
QUIET_STREAM_S = 15.0


def _steps(plan: Plan, role: str, worker: str, stack: ExitStack) -> list[Step]:
    steps = plan.steps(role, worker)
    if role == "publish":
        steps.append(Announce(plan.site, worker))
    for step in steps:
        stack.callback(step.close)
    return steps


def _work(plan: Plan, role: str, worker: str) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    tune_process()
    parent = multiprocessing.parent_process()
    with ExitStack() as stack:
        try:
            steps = _steps(plan, role, worker, stack)
            for step in steps:
                step.warm_up()
        except InputError as error:
            sys.exit(report(error))
        serve(plan.site, steps, lambda: stop.is_set() or not (parent and parent.is_alive()))


def supervise(plan: Plan, counts: Mapping[str, int]) -> int:
    """Run until SIGTERM or SIGINT, or until a worker finds its settings unusable. Returns the exit status."""
    context = multiprocessing.get_context("spawn")
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    roles = {f"{role}-{index}": role for role, count in counts.items() for index in range(1, count + 1)}
    running: dict[str, BaseProcess] = {}
    not_before = dict.fromkeys(roles, 0.0)
    try:
        while not stop.is_set():
            for worker, role in roles.items():
                if worker in running and (status := running[worker].exitcode) is not None:
                    if status == InputError.exit_status:
                        return status
                    log.warning("%s ended with status %d, and is started again", worker, status)
                    running.pop(worker).close()
                if worker not in running and time.monotonic() >= not_before[worker]:
                    process = context.Process(target=_work, args=(plan, role, worker), name=worker)
                    process.start()
                    running[worker] = process
                    not_before[worker] = time.monotonic() + RESTART_PAUSE_S
                    print(f"{worker} started as process {process.pid}", file=sys.stderr, flush=True)
            multiprocessing.connection.wait([process.sentinel for process in running.values()], timeout=0.2)
        return 0
    finally:
        _stop(list(running.values()))


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + STOP_PATIENCE_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _rounds(conn: Connection, steps: list[Step], quiet_s: float) -> Iterator[int]:
    """Run the steps in turn until none has had work for `quiet_s`."""
    last_work = time.monotonic()
    while True:
        if taken := sum(step.run_batch(conn) for step in steps):
            last_work = time.monotonic()
            yield taken
        elif time.monotonic() - last_work >= quiet_s:
            return
        else:
            time.sleep(min(step.idle_s for step in steps))


def run_until_idle(plan: Plan, counts: Mapping[str, int]) -> None:
    """Every step in this process, until the queues are empty and the streams have gone quiet."""
    with ExitStack() as stack, db.connect(plan.site) as conn:
        steps = [step for role, count in counts.items() if count for step in _steps(plan, role, role, stack)]
        quiet_s = QUIET_STREAM_S if counts["ingest"] and steps[0].settings.streams else 0.0
        for _ in progress(_rounds(conn, steps, quiet_s), "Batches"):
            pass
