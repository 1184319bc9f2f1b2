"""Removing old rejects, cutouts and differences. Each goes only once its copy in the backup has been read back."""

from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial

import psycopg
from psycopg import sql

from pipeline.checksums import checksum
from scheduler.operations.dumps import cutout_state, store_query
from scheduler.operations.outcomes import Outcome, attempt
from scheduler.operations.settings import night_settings
from scheduler.operations.vault import Snapshot, Vault, cutouts_name
from skydiff import db
from skydiff.db.cutouts import drop_night, open_night
from skydiff.errors import SkydiffError
from skydiff.site import Site

DUE = """SELECT night FROM night_closings c WHERE ok AND night < %s AND %s <> ALL (expired)
             AND NOT EXISTS (SELECT FROM frames f WHERE f.night = c.night AND state IN ('queued', 'running'))
         ORDER BY night"""
# What a person has marked, or an alert has named, stays.
REJECTS = """COPY (DELETE FROM candidates c WHERE subtraction_id IN (SELECT id FROM subtractions WHERE night = {})
                       AND NOT is_real AND object_id IS NULL
                       AND NOT EXISTS (SELECT FROM marks WHERE candidate_id = c.id)
                       AND NOT EXISTS (SELECT FROM alerts WHERE candid = c.id)
                   RETURNING *) TO STDOUT (FORMAT CSV, HEADER)"""
KEEP = "CREATE TEMP TABLE kept ON COMMIT DROP AS SELECT * FROM cutouts WHERE night = {} AND candidate_id IN ({})"


class Retention:
    def __init__(self, site: Site, conn: psycopg.Connection, vault: Vault, snapshot: Snapshot) -> None:
        self._site, self._conn, self._vault, self._snapshot = site, conn, vault, snapshot

    def apply(self, tonight: date) -> Iterator[Outcome]:
        """`keep_*_days = 1` keeps last night."""
        limits = night_settings(self._site).retention_days
        due = {
            kind: [night for (night,) in self._conn.execute(DUE, [tonight - timedelta(days), kind])]
            for kind, days in limits.items()
        }
        for night in sorted({night for nights in due.values() for night in nights}):
            kinds = [kind for kind in due if night in due[kind]]
            yield from attempt("retention", partial(self._expire, night, kinds), night=str(night))
        if not any(due.values()):
            yield Outcome("retention", "ok", "nothing is old enough to remove")

    def _expire(self, night: date, kinds: list[str]) -> Outcome:
        removed: dict[str, int] = {}
        if "rejects" in kinds or "cutouts" in kinds:
            removed |= self._rows(night, kinds)
        if "differences" in kinds:
            removed["differences"] = self._differences(night)
        self._conn.execute("UPDATE night_closings SET expired = expired || %s::text[] WHERE night = %s", [kinds, night])
        counts = ", ".join(f"{count:,} {kind}" for kind, count in removed.items())
        return Outcome("retention", "ok", f"removed {counts}; the backup keeps them")

    def _rows(self, night: date, kinds: list[str]) -> dict[str, int]:
        """The night's partition is made anew with the cutouts that stay, which gives its room back at once."""
        conn, part, removed = self._conn, self._snapshot.cutouts.get(str(night)), {}
        if part and not self._vault.verifies(cutouts_name(night), part.entry):
            raise SkydiffError(
                "the backup of its cutouts is damaged, so nothing is removed: run `skydiff night verify`"
            )
        with conn.transaction():
            if "rejects" in kinds:
                count = (
                    "SELECT count(*) FROM subtractions s JOIN candidates ON subtraction_id = s.id WHERE s.night = %s"
                )
                before = db.value(conn, count, [night])
                store_query(conn, self._vault, f"database/{night}/rejects.csv", sql.SQL(REJECTS).format(night))
                removed["rejects"] = before - db.value(conn, count, [night])
            stay = "SELECT candidate_id FROM marks" if "cutouts" in kinds else "SELECT id FROM candidates"
            kept = conn.execute(sql.SQL(KEEP).format(night, sql.SQL(stay))).rowcount
            conn.execute("SET LOCAL lock_timeout = '60s'; LOCK ONLY cutouts")
            now = cutout_state(conn, night).get(str(night))
            if now != (part and (part.rows, part.fingerprint)):
                raise SkydiffError("its cutouts have changed since the backup, so nothing is removed this time")
            drop_night(conn, night)
            if kept:
                open_night(conn, night)
                conn.execute("INSERT INTO cutouts SELECT * FROM kept")
            removed["cutouts"] = (part.rows if part else 0) - kept
        return removed

    def _differences(self, night: date) -> int:
        query = "SELECT id, difference_path FROM subtractions WHERE night = %s AND difference_path IS NOT NULL"
        found = self._conn.execute(query, [night]).fetchall()
        for key, name in found:
            path, entry = self._site.root / name, self._snapshot.files.get(name)
            if path.exists():
                if not (entry and checksum(path) == entry.sha256 and self._vault.verifies(name, entry)):
                    raise SkydiffError(
                        f"{name} has no verified copy in the backup, so it stays: run `skydiff night verify`"
                    )
                path.unlink()
            self._conn.execute("UPDATE subtractions SET difference_path = NULL WHERE id = %s", [key])
        return len(found)
