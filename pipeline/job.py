"""One attempt at a frame or an ensemble, the same under Slurm, under mpiexec and on one machine."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psycopg

from pipeline import ledger
from pipeline.link import PATIENCE_S, Link
from pipeline.logs import event, one_line
from pipeline.settings import pipeline_settings
from pipeline.workers import Outcome, Pool, Task
from pipeline.world import World
from skydiff.errors import SkydiffError
from skydiff.site import Site

type OnProgress = Callable[..., None]  # moves a `progress_bar` of CCDs


def run_job(
    site: Site,
    link: Link,
    world: World,
    pool: Pool,
    job_id: int,
    *,
    log: Path | None = None,
    on_progress: OnProgress = lambda **_: None,
) -> int | None:
    """Run a submitted job on every rank. Rank 0 gets the id of the next attempt, if one is needed."""
    job = link.run(partial(ledger.start, job_id=job_id)) if world.rank == 0 else None
    job = world.gather(job, timeout_s=2 * PATIENCE_S)[0]
    if job is None:
        return None
    event(
        "rank started",
        job=job.id,
        kind=job.kind,
        target=job.target_id,
        attempt=job.attempt,
        rank=world.rank,
        of=world.size,
    )
    error = None
    if job.kind == "frame":
        _run_frame(site, link, world, pool, job, log, on_progress)
    elif world.rank == 0:
        error = _run_ensemble(site, job)
    return link.run(lambda conn: ledger.settle(site, conn, job_id, error)) if world.rank == 0 else None


def _run_frame(
    site: Site,
    link: Link,
    world: World,
    pool: Pool,
    job: ledger.Job,
    log: Path | None,
    on_progress: OnProgress,
) -> None:
    """Every CCD first tries on its own; those left unsolved then get all the others' solutions.

    So the result depends neither on the number of ranks nor on which was quickest.
    """
    patience_s = math.ceil(len(job.ccds) / world.size) * pipeline_settings(site).ccd_time_limit_s + PATIENCE_S
    share = job.ccds[world.rank :: world.size]
    on_progress(completed=0, total=len(share))

    def record(outcome: Outcome) -> None:
        state = outcome.state
        if state == "unsolved":
            state = "waiting" if outcome.waits_for else "failed"
        if state != "done":
            details: dict[str, Any] = {"reason": outcome.reason, "step": outcome.step, "waits_for": outcome.waits_for}
            link.run(lambda conn: ledger.mark_ccd(conn, job, outcome.ccd, state, **details))
            event(f"ccd {state}", level=logging.WARNING, job=job.id, frame=job.target_id, ccd=outcome.ccd, **details)
        on_progress(advance=1)

    unsolved, solved = [], {}
    for outcome in pool.run(Task(job, ccd, log) for ccd in share):
        if outcome.anchor:
            solved[outcome.ccd] = outcome.anchor
        if outcome.state == "unsolved":
            unsolved.append(outcome)
        else:
            record(outcome)

    anchors = link.run(partial(_earlier_anchors, job=job)) if unsolved else {}
    for theirs in world.gather(solved, timeout_s=patience_s):
        anchors |= theirs
    neighbours = tuple(anchors[ccd] for ccd in sorted(anchors))
    helped = pool.run(Task(job, outcome.ccd, log, neighbours) for outcome in unsolved) if neighbours else unsolved
    for outcome in helped:
        record(outcome)
    world.gather(None, timeout_s=patience_s)
    if world.rank == 0 and len(neighbours) > 1 and any(not anchor.get("nominal") for anchor in neighbours):
        _remember_layout(site, neighbours)


def _remember_layout(site: Site, anchors: Sequence[dict[str, Any]]) -> None:
    """A hint for later frames of a camera whose headers do not place its CCDs; no reason to fail this one."""
    from skydiff.cameras.profile import site_profile
    from skydiff.solve.ccd import remember_layout

    with suppress(OSError, SkydiffError):
        remember_layout(site, site_profile(site), anchors)


def _earlier_anchors(conn: psycopg.Connection, job: ledger.Job) -> dict[int, Any]:
    query = "SELECT ccd, anchor FROM frame_ccds WHERE frame_id = %s AND ccd <> ALL (%s) AND anchor IS NOT NULL"
    return dict(conn.execute(query, [job.target_id, list(job.ccds)]).fetchall())


def _run_ensemble(site: Site, job: ledger.Job) -> str | None:
    from skydiff.ensembles.running import run_ensemble

    try:
        run_ensemble(site, job.target_id)
    except Exception as error:
        event("ensemble failed", level=logging.ERROR, trace=True, job=job.id, ensemble=job.target_id)
        return one_line(error)
    return None
