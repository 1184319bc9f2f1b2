"""Files through the whole broker, and a second try for what was set aside."""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

from psycopg import Connection

from skydiff import db
from skydiff.alerts.reading import Message
from skydiff.broker import queues
from skydiff.broker.failures import Failure
from skydiff.broker.filters.store import ActiveFilters
from skydiff.broker.ingest import MAX_BATCH_BYTES
from skydiff.broker.serving import drain
from skydiff.broker.settings import broker_settings
from skydiff.broker.sources import Loose, Piece, Unusable, by_size, find_files, is_archive, pieces, size_of
from skydiff.broker.step import Outcome
from skydiff.broker.workers import Plan, tune_process
from skydiff.cli import default_threads
from skydiff.console import progress, progress_bar
from skydiff.errors import SkydiffError

WORKER = "replay"
MIN_BATCHES_FOR_POOL = 4  # fewer are done before another process has started
PAUSE_S = 0.05


class Replayer:
    """Every step in one process. Each batch is taken to its end before the next begins."""

    def __init__(self, plan: Plan, conn: Connection, worker: str = WORKER) -> None:
        self.conn = conn
        self.ingest = plan.ingest(worker)
        self.later = plan.later_steps(worker)

    def run(self, batch: Sequence[Piece]) -> Outcome:
        unusable = Outcome()
        outcome = self.ingest.store(self.conn, self._messages(batch, unusable), between=self.finish)
        if unusable.failures:
            with self.conn.transaction():
                self.ingest.record(self.conn, unusable, time.monotonic())
        outcome.add(unusable)
        return outcome

    def finish(self) -> None:
        drain(self.conn, self.later)

    def _messages(self, batch: Sequence[Piece], unusable: Outcome) -> Iterator[Message]:
        for piece in batch:
            if isinstance(piece, Loose):
                try:
                    piece = Message(piece.source, Path(piece.source).read_bytes())
                except OSError as error:
                    piece = Unusable(piece.source, "unreadable", error.strerror or str(error))
            if isinstance(piece, Unusable):
                unusable.fail(Failure("ingest", piece.reason, piece.detail, source=piece.source))
            else:
                yield piece


def _start_pool_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_process()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@cache
def _pool_replayer(plan: Plan) -> Replayer:
    number = multiprocessing.current_process().name.rpartition("-")[2]
    return Replayer(plan, db.connect(plan.site), f"{WORKER}-{number}")


def _run_in_pool(plan: Plan, batch: Sequence[Piece]) -> Outcome:
    return _pool_replayer(plan).run(batch)


def _pooled(plan: Plan, batches: Iterable[list[Piece]], workers: int) -> Iterator[Outcome]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_pool_worker)
    running: set[Future[Outcome]] = set()
    try:
        for batch in batches:
            if len(running) > workers:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
            running.add(pool.submit(_run_in_pool, plan, batch))
        yield from (future.result() for future in running)
    except BrokenProcessPool as error:
        raise SkydiffError("a worker was killed; replay again to finish, and nothing will be stored twice") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _waiting(conn: Connection, ids: list[int]) -> bool:
    query = "SELECT true FROM queue_items WHERE queue = ANY (%s) AND key = ANY (%b::bigint[]) LIMIT 1"
    names = [queues.ENRICH.name, queues.FILTER.name, queues.PUBLISH.name]
    return bool(conn.execute(query, [names, ids], prepare=False).fetchone())


def _settle(plan: Plan, conn: Connection, ids: list[int], replayer: Replayer | None) -> None:
    """Wait for the alerts that a running broker's workers took, and finish those that they drop."""
    while _waiting(conn, ids):
        replayer = replayer or Replayer(plan, conn)
        replayer.finish()
        time.sleep(PAUSE_S)


def _summary(conn: Connection, outcome: Outcome, ids: list[int]) -> dict[str, Any]:
    counts = {status: outcome.total(status) for status in ("stored", "duplicate", "failed")}
    passed = dict.fromkeys(ActiveFilters().refresh(conn).names, 0)
    query = "SELECT filter_name, count(*) FROM broker_passes WHERE alert_id = ANY (%b::bigint[]) GROUP BY 1"
    passed |= conn.execute(query, [ids]).fetchall()
    query = """SELECT trim(step || ' ' || name), count(*) FROM broker_failures
               WHERE alert_id = ANY (%b::bigint[]) AND step <> 'announce' GROUP BY 1 ORDER BY 1"""
    errors: dict[str, int] = dict(conn.execute(query, [ids]).fetchall())
    reasons = Counter(failure.reason for failure in outcome.failures)
    return {"read": sum(counts.values()), **counts, "passed": passed, "reasons": dict(reasons), "errors": errors}


def replay(plan: Plan, paths: Sequence[Path], *, workers: int | None = None) -> tuple[dict[str, Any], list[Failure]]:
    """The counts, and the messages that were set aside. A duplicate is not filtered again."""
    batch_size = broker_settings(plan.site).batch_size
    files = find_files(paths)
    batches = by_size(pieces(files), size_of, max_bytes=MAX_BATCH_BYTES, max_items=batch_size)
    first = list(islice(batches, MIN_BATCHES_FOR_POOL))
    workers = workers or (default_threads() if len(first) == MIN_BATCHES_FOR_POOL else 1)
    total = Outcome()
    expected = None if any(map(is_archive, files)) else len(files)  # most files hold one alert
    with db.connect(plan.site) as conn, progress_bar("Replaying", expected) as update:
        replayer = Replayer(plan, conn) if workers == 1 else None
        everything = chain(first, batches)
        outcomes = map(replayer.run, everything) if replayer else _pooled(plan, everything, workers)
        for outcome in outcomes:
            total.add(outcome)
            update(completed=total.counts.total(), description=f"Replayed {total.counts.total():,} alerts")
        _settle(plan, conn, total.stored, replayer)
        return _summary(conn, total, total.stored), total.failures


def retry(plan: Plan, conn: Connection, failure_ids: Sequence[int]) -> dict[str, Any]:
    """Send what was set aside through the broker again, from the step that failed."""
    replayer = Replayer(plan, conn)
    total = Outcome()
    requeued = []
    for chunk in batched(progress(failure_ids, "Retrying"), 100, strict=False):
        with conn.transaction():
            rows = conn.execute(
                """DELETE FROM broker_failures WHERE id = ANY (%s) AND (payload IS NOT NULL OR alert_id IS NOT NULL)
                   RETURNING step, name, alert_id, source, payload""",
                [list(chunk)],
                binary=True,
            ).fetchall()
            total.add(replayer.ingest.store(conn, [Message(row[3], row[4]) for row in rows if row[0] == "ingest"]))
            for step, name, alert_id, _, _ in rows:
                if step != "ingest":
                    only = f"{step}:{name}" if name and step in ("stage", "filter") else name
                    queues.BY_STEP["filter" if step == "stage" else step].put(conn, [alert_id], [only.encode()])
                    requeued += [alert_id] * (step != "announce")
        replayer.finish()
    ids = sorted({*total.stored, *requeued})
    _settle(plan, conn, ids, replayer)
    return _summary(conn, total, ids)
