"""A worker's loop."""

import time
from collections.abc import Callable, Sequence

from psycopg import Connection, sql

from skydiff import db
from skydiff.broker.failures import OUTAGES, log
from skydiff.broker.step import Step
from skydiff.site import Site

APPLICATION = "skydiff-broker "
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0


def drain(conn: Connection, steps: Sequence[Step]) -> int:
    """Run the steps in turn until none has work, and return the number of items that they took."""
    total = 0
    while taken := sum([step.run_batch(conn) for step in steps]):
        total += taken
    return total


def serve(site: Site, steps: Sequence[Step], stopping: Callable[[], bool]) -> None:
    """Run the steps as work arrives, through outages, until `stopping()`. A batch that has begun is finished."""
    pause_s = FIRST_PAUSE_S
    idle_s = min(step.idle_s for step in steps)
    while not stopping():
        try:
            with db.connect(site) as conn:
                conn.execute(sql.SQL("SET application_name = {}").format(APPLICATION + steps[0].worker))
                for step in steps:
                    step.source.wait(conn, timeout_s=0)  # from here on, whatever is queued wakes this connection
                while not stopping():
                    taken = sum([step.run_batch(conn) for step in steps])
                    pause_s = FIRST_PAUSE_S
                    for _ in conn.notifies(timeout=0 if taken else idle_s, stop_after=1):
                        pass
        except OUTAGES as error:
            log.warning("%s: %s; trying again in %.1f s", steps[0].worker, " ".join(str(error).split()), pause_s)
            until = time.monotonic() + pause_s
            while time.monotonic() < until and not stopping():
                time.sleep(FIRST_PAUSE_S)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
