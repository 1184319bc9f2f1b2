"""Queueing ensembles whose inputs are in, and running one."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import IO, Any

import psycopg

from skydiff import __version__, db
from skydiff.console import progress
from skydiff.db import jobs
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import make_folder
from skydiff.site import Site, suggestion

type Row = dict[str, Any]

PIPELINES = "skydiff.ensemble_pipelines"
OPEN_STATES = ("waiting", "queued", "running")
_LOCK_SPACE = 0xE45E


class PartError(SkydiffError):
    """One part of an ensemble, such as a CCD, cannot be made. The other parts go on."""


@dataclass
class Run:
    """What a pipeline is given. It writes files at once, and rows through `on_commit`, so that all or none count."""

    site: Site
    conn: psycopg.Connection
    ensemble: Row  # with its rule's name, min_inputs and every_days
    frames: list[Row]  # oldest first
    members: list[Row]  # of an ensemble of ensembles
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    parts_made: int = 0
    files: list[Path] = field(default_factory=list)  # removed unless the ensemble commits
    writes: list[Callable[[], object]] = field(default_factory=list)

    def on_commit(self, write: Callable[[], object]) -> None:
        self.writes.append(write)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        try:
            yield
            self.parts_made += 1
        except PartError as error:
            self.failures.append(f"{name}: {error}")

    @contextmanager
    def reading(self, frame: Row) -> Iterator[Path]:
        """Yield a member's file. If it cannot be used the ensemble fails, and says how to go on without it."""
        try:
            yield self.site.root / frame["path"]
        except InputError as error:
            cause = str(error) if frame["name"] in str(error) else f"{frame['name']}: {error}"
            raise InputError(f"{cause}; `skydiff ensembles exclude {frame['id']}` leaves this frame out") from error

    def ccds(self) -> list[int]:
        return sorted({ccd for frame in self.frames for ccd in frame["ccds"]})

    def for_each_ccd(self, make: Callable[[int], object]) -> None:
        """Make a part of each CCD."""
        for ccd in progress(self.ccds(), f"{self.ensemble['rule']} {self.ensemble['group_key']}"):
            with self.part(f"CCD {ccd}"):
                make(ccd)

    def shared(self, column: str) -> Any:
        """The one value that all frames have in a column."""
        first = self.frames[0]
        for frame in self.frames:
            if frame[column] != first[column]:
                raise InputError(
                    f"mixed {column}s: {first['name']} has {first[column]}, but {frame['name']} has {frame[column]}"
                )
        return first[column]

    def require(self, count: int, what: str) -> None:
        if (count < (needed := self.ensemble["min_inputs"]) and not self.members) or not count:
            raise PartError(f"too few inputs: {count} {what}, and the rule needs {needed}")

    def scratch(self) -> IO[bytes]:
        """A nameless file on the site's disk, since /tmp is often memory."""
        make_folder(self.site.root / "cache")
        return tempfile.TemporaryFile(dir=self.site.root / "cache")

    def provenance(self, **more: Any) -> Row:
        return {"version": __version__, "ensemble": self.ensemble["id"], "rule": self.ensemble["rule"], **more}


def check_pipeline(name: str) -> None:
    if name not in (known := sorted(entry_points(group=PIPELINES).names)):
        raise InputError(f"no pipeline '{name}'{suggestion(name, known)}")


def queue_ready(conn: psycopg.Connection) -> list[int]:
    """Give a job to each ensemble whose inputs are in, and to each whose process died outside any job."""
    with conn.transaction():
        conn.execute("SELECT match_planned_exposures()")
        ready = conn.execute(
            """WITH ready AS (
                   SELECT e.id, e.camera, e.state, r.stage FROM ensembles e JOIN ensemble_rules r ON r.id = e.rule_id
                   WHERE e.state IN ('waiting', 'queued', 'running')
                     AND (e.state <> 'waiting' OR pending_inputs(e) = 0)
               )
               UPDATE ensembles SET state = 'queued' WHERE state IN ('waiting', 'queued', 'running') AND id IN (
                   SELECT id FROM (SELECT *, min(stage) OVER (PARTITION BY camera) AS first FROM ready) e
                   WHERE stage = first
                     AND NOT EXISTS (SELECT FROM jobs WHERE kind = 'ensemble' AND target_id = e.id
                                     AND jobs.state IN ('queued', 'submitted', 'running'))
                     AND NOT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND classid = %s AND objid = e.id
                                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
               ) RETURNING id""",
            [_LOCK_SPACE],
        ).fetchall()
        ids = sorted(key for (key,) in ready)
        for key in ids:
            jobs.enqueue(conn, "ensemble", key, priority=-1)
    return ids


def give_up(conn: psycopg.Connection, ensemble_id: int, cause: str) -> None:
    conn.execute(
        "UPDATE ensembles SET state = 'failed', reason = %s, finished_at = now() WHERE id = %s AND state = ANY (%s)",
        [cause, ensemble_id, list(OPEN_STATES)],
    )


def reopen(conn: psycopg.Connection, ids: Sequence[int]) -> None:
    """Let those of these ensembles that failed run again."""
    query = "UPDATE ensembles SET state = 'waiting', reason = NULL WHERE state = 'failed' AND id = ANY (%s::bigint[])"
    conn.execute(query, [list(ids)])


def _prepare(site: Site, conn: psycopg.Connection, ensemble: Row) -> Run:
    frames = db.rows(conn, "SELECT * FROM ensemble_frames(%s)", [ensemble["id"]])
    members = db.rows(
        conn,
        "SELECT e.* FROM ensemble_links JOIN ensembles e ON e.id = input_id WHERE output_id = %s ORDER BY e.id",
        [ensemble["id"]],
    )
    return Run(site, conn, ensemble, frames, members)


def _build(run: Run) -> None:
    for member in run.members:
        if member["state"] == "failed":
            raise InputError(f"its member, ensemble {member['id']}, failed: {member['reason']}")
    run.require(len(run.frames), f"of {run.ensemble['expected_inputs']} frames are here")
    check_pipeline(run.ensemble["pipeline"])
    entry_points(group=PIPELINES)[run.ensemble["pipeline"]].load()(run)


def _commit(run: Run) -> str:
    state = "done" if not run.failures else "partial" if run.parts_made else "failed"
    row = run.ensemble | {"state": state, "reason": "; ".join(run.failures + run.notes)[:4000] or None}
    group = "(rule_id, pipeline, camera, group_key) = (%(rule_id)s, %(pipeline)s, %(camera)s, %(group_key)s)"
    with run.conn.transaction():
        versions = db.rows(
            run.conn, f"SELECT version, is_best FROM ensembles WHERE {group} ORDER BY id FOR UPDATE", row
        )
        if newer := [other["version"] for other in versions if other["is_best"] and other["version"] > row["version"]]:
            raise SkydiffError(f"version {newer[0]} was made first, and stays best")
        for write in run.writes:
            write()
        if state != "failed":
            run.conn.execute(f"UPDATE ensembles SET is_best = false WHERE {group} AND is_best", row)
        run.conn.execute(
            """UPDATE ensembles SET state = %(state)s, reason = %(reason)s, is_best = %(state)s <> 'failed',
               finished_at = clock_timestamp() WHERE id = %(id)s""",
            row,
        )
        run.files.clear()
    return state


def run_ensemble(site: Site, ensemble_id: int) -> str:
    """Run an ensemble unless that is done already, and return its state. A second caller waits for the first.

    Bad input fails the ensemble. Anything else, such as a full disk, is raised, so that its job is tried again.
    """
    with db.connect(site) as conn:
        conn.execute("SELECT pg_advisory_lock(%s::int, %s::int)", [_LOCK_SPACE, ensemble_id])
        claimed = db.rows(
            conn,
            """UPDATE ensembles e SET state = 'running' FROM ensemble_rules r
               WHERE e.id = %s AND r.id = e.rule_id AND e.state = ANY (%s)
               RETURNING e.*, r.name AS rule, r.min_inputs, r.every_days""",
            [ensemble_id, list(OPEN_STATES)],
        )
        if not claimed:
            if state := db.value(conn, "SELECT state FROM ensembles WHERE id = %s", [ensemble_id]):
                return state
            raise InputError(f"there is no ensemble {ensemble_id}")
        run = _prepare(site, conn, claimed[0])
        try:
            _build(run)
            return _commit(run)
        except SkydiffError as error:
            give_up(conn, ensemble_id, str(error))
            return "failed"
        finally:
            for path in run.files:
                (site.root / path).unlink(missing_ok=True)
            if not conn.broken:
                conn.execute("SELECT pg_advisory_unlock_all()")  # at once; closing frees it a moment later


def run_ready(site: Site, conn: psycopg.Connection, ids: Sequence[int] | None = None) -> list[int]:
    """Run, in this process, each open ensemble (of `ids`) whose inputs are in. Returns their ids."""
    conn.execute("SELECT match_planned_exposures()")
    ran: list[int] = []
    while ready := conn.execute(
        """SELECT e.id FROM ensembles e JOIN ensemble_rules r ON r.id = e.rule_id
           WHERE e.state = ANY (%(open)s) AND (%(ids)s::bigint[] IS NULL OR e.id = ANY (%(ids)s))
             AND pending_inputs(e) = 0 ORDER BY r.stage, e.id""",
        {"open": list(OPEN_STATES), "ids": None if ids is None else list(ids)},
    ).fetchall():
        for (key,) in progress(ready, "Combining"):
            run_ensemble(site, key)
            ran.append(key)
    return ran
