"""Registering a raw frame: once, by its checksum, with the reason if it is not to be processed."""

import hashlib
import os
import shutil
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import psycopg

from pipeline.checksums import checksum
from pipeline.copies import extensions_gained
from pipeline.ledger import OPEN
from pipeline.selection import storable
from pipeline.settings import pipeline_settings
from skydiff import db
from skydiff.cameras.frames import Frame, read_frame
from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import Profile, site_profile
from skydiff.db import jobs
from skydiff.db.writing import as_json, insert, update
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.site import Site

CALIBRATION_KINDS = ("bias", "dark", "flat")


@dataclass(frozen=True)
class Registered:
    id: int
    state: str
    reason: str | None
    is_new: bool


def why_rejected(site: Site, profile: Profile, frame: Frame) -> str | None:
    settings = pipeline_settings(site)
    allowed = settings.filters or profile.filters
    latitude_deg = frame.galactic_latitude_deg
    if frame.kind in CALIBRATION_KINDS:
        return None
    if frame.kind != "science":
        return "not a science, bias, dark or flat frame"
    if not frame.ccds:
        return "it holds no working CCD"
    if allowed and frame.filter not in allowed:
        return f"filter '{frame.filter}' is not one of {', '.join(allowed)} ([pipeline] filters)"
    if latitude_deg is not None and abs(latitude_deg) < settings.min_galactic_latitude_deg:
        return (
            f"galactic latitude {latitude_deg:.1f} is within {settings.min_galactic_latitude_deg:g} degrees "
            "of the plane ([pipeline] min_galactic_latitude_deg)"
        )
    return None


def register(site: Site, conn: psycopg.Connection, path: Path, frame: Frame, *, queue: bool = True) -> Registered:
    """Keep the file under `raw/` and record it. The file itself is left as it is.

    With `queue` it gets a job, and the caller must remove the file from `landing/`, since `raw/` may link to it.
    """
    digest, arrived_at = checksum(path), _arrival(path)
    with conn.transaction():
        conn.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [digest])
        _forget_unreadable(site, conn, path, digest)
        if known := db.rows(conn, "SELECT id, state, reason, path, night FROM frames WHERE checksum = %s", [digest]):
            row = known[0]
            stored = site.root / row["path"]
            if not stored.is_file() or checksum(stored) != digest:
                update(conn, "frames", {"id": row["id"]}, {"path": _keep(site, path, row["night"], digest, link=queue)})
            return Registered(row["id"], row["state"], row["reason"], is_new=False)
        twin, gained = _find_twin(site, conn, path, frame)
        if twin and gained <= 0:
            return twin
        file = {
            "checksum": digest,
            "size_bytes": path.stat().st_size,
            "path": _keep(site, path, frame.night, digest, link=queue),
        }
        if twin:
            return _complete(site, conn, twin.id, file)
        row = {"name": storable(path.name), "arrived_at": arrived_at, **file, **_describe(site, frame)}
        frame_id = insert(conn, "frames", row)
        if row["state"] == "queued":
            _set_ccds(conn, frame_id, frame)
            if queue:
                jobs.enqueue(conn, "frame", frame_id)
    return Registered(frame_id, row["state"], row["reason"], is_new=True)


def register_unreadable(site: Site, conn: psycopg.Connection, path: Path, reason: str) -> None:
    """Reject a file in `landing/`, and leave it there: the rest of it may yet come."""
    try:
        digest = checksum(path)
    except OSError:
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()
    row = {
        "checksum": digest,
        "name": storable(path.name),
        "path": storable(path.relative_to(site.root)),
        "size_bytes": path.stat().st_size,
        "kind": "other",
        "night": night_of(_arrival(path), site_profile(site)),
        "arrived_at": _arrival(path),
        "state": "rejected",
        "reason": storable(reason),
    }
    with conn.transaction():
        if not db.value(conn, "SELECT true FROM frames WHERE checksum = %s", [digest]):
            _forget_unreadable(site, conn, path, digest)
            insert(conn, "frames", row)


def reconsider(site: Site, conn: psycopg.Connection, frame_id: int, *, force: bool = False) -> Registered:
    """Read a frame's header again, under today's profile and settings. If it becomes `queued`, the caller queues a job.

    A frame that was once accepted for processing stays accepted.
    """
    (known,) = db.rows(conn, "SELECT path, state, reason FROM frames WHERE id = %s", [frame_id])
    frame = read_frame(site.root / known["path"], site_profile(site))
    row = _describe(site, frame)
    if known["state"] not in ("rejected", "stored"):
        row = {name: cell for name, cell in row.items() if name not in ("kind", "state", "reason")}
    elif force and frame.ccds and row["state"] == "rejected":
        row |= {"kind": "science", "state": "queued", "reason": None}
    now = known | row
    with conn.transaction():
        update(conn, "frames", {"id": frame_id}, row)
        if now["state"] not in ("rejected", "stored"):
            _set_ccds(conn, frame_id, frame)
    return Registered(frame_id, now["state"], now["reason"], is_new=False)


def _find_twin(site: Site, conn: psycopg.Connection, path: Path, frame: Frame) -> tuple[Registered | None, int]:
    """The frame of which this file is another copy, and how many more extensions the file has."""
    query = """SELECT id, state, reason, path FROM frames
               WHERE kind IN (%s, 'science') AND observed_at = %s AND header = %s"""
    for frame_id, state, reason, kept in conn.execute(query, [frame.kind, frame.middle, as_json(frame.cards)]):
        if (gained := extensions_gained(site.root / kept, path)) is not None:
            return Registered(frame_id, state, reason, is_new=False), gained
    return None, 0


def _complete(site: Site, conn: psycopg.Connection, frame_id: int, file: dict[str, Any]) -> Registered:
    """Give a frame that was cut short its whole file, and queue the CCDs that it lacked."""
    # A job in flight must not settle the frame without seeing them.
    conn.execute(f"SELECT FROM jobs WHERE kind = 'frame' AND target_id = %s AND {OPEN} FOR UPDATE", [frame_id])
    update(conn, "frames", {"id": frame_id}, file)
    conn.execute("DELETE FROM frame_ccds WHERE frame_id = %s AND state = 'failed'", [frame_id])
    frame = reconsider(site, conn, frame_id)
    if frame.state in ("rejected", "stored"):
        return replace(frame, is_new=True)
    jobs.retry(conn, frame_ids=[frame_id], states=[frame.state])
    return Registered(frame_id, "queued", None, is_new=True)


def _arrival(path: Path) -> datetime:
    """The change time, which a copy cannot set back as it does the modification time."""
    return datetime.fromtimestamp(path.stat().st_ctime, UTC)


def _forget_unreadable(site: Site, conn: psycopg.Connection, path: Path, digest: str) -> None:
    conn.execute(
        "DELETE FROM frames WHERE state = 'rejected' AND observed_at IS NULL AND (path = %s OR checksum = %s)",
        [storable(os.path.relpath(path, site.root)), digest],
    )


def _describe(site: Site, frame: Frame) -> dict[str, Any]:
    profile = site_profile(site)
    reason = why_rejected(site, profile, frame)
    return {
        "kind": frame.kind,
        "camera": profile.name,
        "field": frame.field,
        "filter": frame.filter,
        "exposure_s": frame.exposure_s,
        "observed_at": frame.middle,
        "mjd": frame.mjd,
        "night": frame.night,
        "ra": frame.ra,
        "dec": frame.dec,
        "galactic_latitude": frame.galactic_latitude_deg,
        "ccds": list(frame.ccds),
        "header": frame.cards,
        "state": "rejected" if reason else "queued" if frame.kind == "science" else "stored",
        "reason": reason,
    }


def _set_ccds(conn: psycopg.Connection, frame_id: int, frame: Frame) -> None:
    conn.execute(
        "DELETE FROM frame_ccds WHERE frame_id = %s AND state <> 'done' AND ccd <> ALL (%s::int[])",
        [frame_id, list(frame.ccds)],
    )
    present = [(frame_id, ccd, "queued", None) for ccd in frame.ccds]
    missing = [(frame_id, ccd, "failed", "not in the file") for ccd in frame.missing_ccds]
    conn.cursor().executemany(
        "INSERT INTO frame_ccds (frame_id, ccd, state, reason) VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING",
        present + missing,
    )


def _keep(site: Site, path: Path, night: date, digest: str, *, link: bool) -> str:
    """Link a landed file into `raw/`, or copy any other, and see it onto the disk."""
    folder = site.root / "raw" / str(night)
    make_folder(folder)
    kept = folder / storable(path.name)
    if kept.exists() and not kept.samefile(path):
        kept = folder / f"{digest[:12]}_{kept.name[-100:]}"
    if not (kept.exists() and kept.samefile(path)):
        with atomic_path(kept) as partial:
            if not (link and path.is_relative_to(site.landing) and _link(path, partial)):
                shutil.copyfile(path, partial)
                with partial.open("rb") as copy:
                    os.fsync(copy)
    return str(kept.relative_to(site.root))


def _link(path: Path, partial: Path) -> bool:
    """Only a file with no other name is linked: writing to that name would change the one that is kept."""
    if path.is_symlink() or path.stat().st_nlink > 1:
        return False
    try:
        partial.unlink()
        partial.hardlink_to(path)
    except OSError:
        return False
    return True
