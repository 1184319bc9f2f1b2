"""Frames that a person processes, with `skydiff process` or their own `sbatch`."""

from pathlib import Path

import psycopg

from pipeline import ledger
from pipeline.job import run_job
from pipeline.link import Link
from pipeline.logs import logging_to
from pipeline.workers import Pool
from pipeline.world import World
from skydiff import db
from skydiff.console import progress_bar
from skydiff.db import jobs
from skydiff.errors import InputError, SkydiffError
from skydiff.site import Site

# A manual job lives as long as some session holds the advisory lock (LOCK_CLASS, its frame's id).
LOCK_CLASS = 0x5D1F
CLAIM_PATIENCE_S = 600
INTERRUPTED = "`skydiff process` was interrupted"


def settle_abandoned(site: Site, conn: psycopg.Connection) -> None:
    """Settle the manual jobs whose process is gone."""
    query = "SELECT id, target_id FROM jobs WHERE state IN ('submitted', 'running') AND runner = 'manual'"
    for job_id, frame_id in conn.execute(query).fetchall():
        with conn.transaction():
            if db.value(conn, "SELECT pg_try_advisory_xact_lock(%s, %s::int)", [LOCK_CLASS, frame_id]):
                ledger.settle(site, conn, job_id, INTERRUPTED)


def claim_frame(site: Site, conn: psycopg.Connection, path: Path, log: Path, *, force: bool) -> tuple[int, int | None]:
    """Register a frame and take its job. Returns the frame's id, and the job's unless it is a calibration frame."""
    from pipeline.frames import reconsider, register
    from skydiff.cameras.frames import read_frame
    from skydiff.cameras.profile import site_profile

    header = read_frame(path, site_profile(site))
    settle_abandoned(site, conn)
    with conn.transaction():
        frame = register(site, conn, path, header, queue=False)
        if frame.state == "rejected" or not frame.is_new:
            frame = reconsider(site, conn, frame.id, force=force)
        job_id = None
        if frame.state not in ("rejected", "stored"):
            jobs.retry(conn, frame_ids=[frame.id], states=["done"], everything=True)
            jobs.retry(conn, frame_ids=[frame.id])
            jobs.enqueue(conn, "frame", frame.id)
            job_id = db.value(
                conn, f"SELECT id FROM jobs WHERE kind = 'frame' AND target_id = %s AND {ledger.OPEN}", [frame.id]
            )
            if not ledger.claim(conn, job_id, "manual", log):
                raise SkydiffError(f"{path}: job {job_id} is processing it now")
            conn.execute("SELECT pg_advisory_lock(%s, %s::int)", [LOCK_CLASS, frame.id])
    if frame.state == "rejected":
        raise InputError(f"{path}: rejected: {frame.reason}. Give --force to process it all the same")
    return frame.id, job_id


def process_frame(site: Site, link: Link, world: World, pool: Pool, path: Path, *, force: bool = False) -> int | None:
    """Process a frame through all its attempts. Rank 0 gets its id, or the error if it cannot be taken."""
    log = Path("logs", "process.log")
    frame_id = job_id = None
    try:
        if world.rank == 0:
            frame_id, job_id = claim_frame(site, link.conn, path, log, force=force)
    finally:
        job_id = world.gather(job_id, timeout_s=CLAIM_PATIENCE_S)[0]
    with logging_to(site.root / log), progress_bar(f"Processing {path.name}") as on_progress:
        while job_id:
            try:
                next_id = run_job(site, link, world, pool, job_id, log=site.root / log, on_progress=on_progress)
            except KeyboardInterrupt:
                ledger.settle(site, link.conn, job_id, INTERRUPTED)
                raise
            if next_id and not ledger.claim(link.conn, next_id, "manual", log):
                next_id = None
            job_id = world.gather(next_id, timeout_s=CLAIM_PATIENCE_S)[0]
    if frame_id:
        link.conn.execute("SELECT pg_advisory_unlock_all()")
    return frame_id
