"""What `skydiff process` does and prints."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg

from pipeline.job import run_job
from pipeline.ledger import JobLostError
from pipeline.link import Link
from pipeline.logs import logging_to
from pipeline.manual import process_frame
from pipeline.workers import Pool
from pipeline.world import RankLostError, World
from skydiff import db
from skydiff.cli import report
from skydiff.console import print_table
from skydiff.db.connection import DatabaseUnavailableError
from skydiff.errors import SkydiffError
from skydiff.site import Site

RESULTS = """
    SELECT f.name AS frame, c.ccd, c.state, s.version, s.n_candidates AS candidates, s.n_real AS real,
        round(s.seeing_arcsec::numeric, 2)::float8 AS seeing_arcsec,
        round(s.limiting_mag::numeric, 2)::float8 AS limiting_mag, coalesce(c.reason, s.reason) AS note
    FROM frames f LEFT JOIN frame_ccds c ON c.frame_id = f.id
    LEFT JOIN subtractions s ON (s.frame_id, s.ccd) = (c.frame_id, c.ccd) AND s.is_current AND c.state = 'done'
    WHERE f.id = %s ORDER BY c.ccd"""


def submitted_job(site: Site, job_id: int) -> int:
    with logging_to(stderr=True), World() as world, Link(site, start=False) as link, Pool(site, world) as pool:
        run_job(site, link, world, pool, job_id)
    return 0


def frames(site: Site, paths: Sequence[Path], *, force: bool, ranks: int | None, as_json: bool) -> int:
    """Process each frame; one that fails does not stop the others."""
    from pipeline.checking import check_settings

    check_settings(site)
    status, rows = 0, []
    with World() as world, Link(site, start=True) as link, Pool(site, world, ranks) as pool:
        for path in paths:
            try:
                frame_id = process_frame(site, link, world, pool, path, force=force)
                if frame_id:
                    rows += _results(link.conn, frame_id)
                    check_done(link.conn, frame_id)
            except RankLostError, JobLostError, DatabaseUnavailableError:
                raise
            except SkydiffError as error:
                status = max(status, report(error))
        if rows or (as_json and world.rank == 0):
            print_table(rows, as_json=as_json)
        if world.rank == 0 and rows:
            publish(site, link.conn)
    return status


def check_done(conn: psycopg.Connection, frame_id: int) -> None:
    (frame,) = db.rows(conn, "SELECT name, state, reason FROM frames WHERE id = %s", [frame_id])
    if frame["state"] not in ("done", "stored"):
        raise SkydiffError(f"{frame['name']}: {frame['state']}: {frame['reason']}")


def publish(site: Site, conn: psycopg.Connection) -> None:
    from skydiff.broker.announce import publish_pending

    try:
        publish_pending(conn, site)
    except SkydiffError as error:
        print(f"skydiff: alerts stay queued for the scheduler: {error}", file=sys.stderr)


def _results(conn: psycopg.Connection, frame_id: int) -> list[dict[str, Any]]:
    stored = {"state": "stored", "note": "kept for `skydiff calib build`"}
    return [row if row["state"] else row | stored for row in db.rows(conn, RESULTS, [frame_id])]
