"""The site's calibrations: storing them, and finding those valid at a time."""

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psycopg

from skydiff import db
from skydiff.db.writing import insert
from skydiff.io.atomic import make_folder
from skydiff.site import Site

if TYPE_CHECKING:
    from skydiff.imaging.exposure import Exposure

FORMAT_VERSION = 1
# Scaling a dark scales its noise too.
MAX_DARK_SCALING = 4.0
# Hot pixels come and go, so a longer dark is preferred only if it is at most this much older.
MAX_DARK_LAG_DAYS = 30


@lru_cache(maxsize=3)
def _read(path: Path) -> Exposure:
    from skydiff.io.images import read_exposure

    return read_exposure(path)


@dataclass(frozen=True)
class Calibration:
    """What one CCD is calibrated with. Pixels are read when they are first asked for."""

    site: Site
    rows: dict[str, dict[str, Any]]  # by kind

    @property
    def ids(self) -> dict[str, int]:
        return {kind: row["id"] for kind, row in self.rows.items()}

    def missing(self, needed: Iterable[str]) -> list[str]:
        have = {*self.rows, "bias"} if self.rows.get("dark", {}).get("has_bias") else set(self.rows)
        return [kind for kind in needed if kind not in have]

    def only(self, *kinds: str) -> Calibration:
        return Calibration(self.site, {kind: row for kind, row in self.rows.items() if kind in kinds})

    def _image(self, kind: str) -> Exposure | None:
        return _read(self.site.root / self.rows[kind]["path"]) if kind in self.rows else None

    @property
    def bias(self) -> Exposure | None:
        return self._image("bias")

    @property
    def dark(self) -> Exposure | None:
        return self._image("dark")

    @property
    def flat(self) -> Exposure | None:
        return self._image("flat")


def forget_pixels() -> None:
    """Free the calibrations that were kept in memory for the next frame."""
    _read.cache_clear()


def _best_dark(darks: list[dict[str, Any]], exposure_s: float | None) -> dict[str, Any] | None:
    """The longest recent dark that can be scaled to this exposure time, or else the unscalable one nearest to it."""

    def length(row: dict[str, Any]) -> float:
        return row["exposure_s"] or math.inf

    if scalable := [
        row for row in darks if not row["has_bias"] and length(row) * MAX_DARK_SCALING >= (exposure_s or 0)
    ]:
        oldest = min(row["days_apart"] for row in scalable) + MAX_DARK_LAG_DAYS
        return max((row for row in scalable if row["days_apart"] <= oldest), key=length)
    fixed = [row for row in darks if row["has_bias"]]
    return min(fixed, key=lambda row: abs(length(row) - (exposure_s or 1e9)), default=None)


def find_calibration(
    site: Site,
    conn: psycopg.Connection,
    *,
    camera: str,
    ccd: int,
    filter: str | None,
    at: datetime,
    exposure_s: float | None = None,
) -> Calibration:
    """Of each kind, the latest that was valid at a time. A frame older than them all takes the earliest."""
    found = db.rows(
        conn,
        """SELECT DISTINCT ON (kind, exposure_s) id, kind, exposure_s, has_bias, path, quality,
                  abs(date_part('epoch', valid_from) - date_part('epoch', %(at)s::timestamptz)) / 86400 AS days_apart
           FROM calibrations
           WHERE camera = %(camera)s AND ccd = %(ccd)s AND is_best AND (kind <> 'flat' OR filter = %(filter)s)
           ORDER BY kind, exposure_s, CASE WHEN valid_from <= %(at)s THEN valid_from END DESC NULLS LAST,
                    valid_from, id DESC""",
        {"camera": camera, "ccd": ccd, "filter": filter or "", "at": at},
    )
    rows = {row["kind"]: row for row in found if row["kind"] != "dark"}
    if dark := _best_dark([row for row in found if row["kind"] == "dark"], exposure_s):
        if not dark["has_bias"]:
            rows["dark"] = dark
        elif "bias" not in rows or math.isclose(dark["exposure_s"] or 0, exposure_s or 0, rel_tol=0.1):
            rows.pop("bias", None)
            rows["dark"] = dark
    return Calibration(site, rows)


def write_calibration(site: Site, exposure: Exposure, *, kind: str, ccd: int) -> Path:
    """Write a calibration's file under a new name, and return its path within the site."""
    from skydiff.io.images import write_exposure

    path = Path("calibrations", f"{kind}-ccd{ccd:02d}-{secrets.token_hex(4)}.fits")
    make_folder(site.root / path.parent)
    cards = exposure.cards | {"CALTYPE": kind, "CALVERS": FORMAT_VERSION, "CCDID": ccd}
    write_exposure(site.root / path, replace(exposure, cards=cards, variance=None, wcs=None))
    return path


def record_calibration(conn: psycopg.Connection, row: dict[str, Any]) -> int:
    """Add a row as the next version of its kind.

    If it is best, it supersedes one valid from the same time. So it does its own group's later ones, whose newest
    frames have since been excluded.
    """
    row = {"filter": "", "exposure_s": None, "is_best": True, "ensemble_id": None} | row
    same = """(camera, ccd, kind, filter) = (%(camera)s, %(ccd)s, %(kind)s, %(filter)s)
              AND exposure_s IS NOT DISTINCT FROM %(exposure_s)s"""
    if row["is_best"]:
        conn.execute(
            f"""UPDATE calibrations SET is_best = false WHERE {same} AND (
                    valid_from = %(valid_from)s OR valid_from > %(valid_from)s AND ensemble_id IN (
                        SELECT other.id FROM ensembles own JOIN ensembles other USING (rule_id, camera, group_key)
                        WHERE own.id = %(ensemble_id)s))""",
            row,
        )
    version = db.value(conn, f"SELECT coalesce(max(version), 0) + 1 FROM calibrations WHERE {same}", row)
    return insert(conn, "calibrations", row | {"version": version})


def discard_attempt(site: Site, conn: psycopg.Connection, ensemble_id: int) -> None:
    """Remove what a failed ensemble left for inspection, now that it has run again."""
    query = "DELETE FROM calibrations WHERE ensemble_id = %s AND quality ? 'fault' RETURNING path"
    for (path,) in conn.execute(query, [ensemble_id]):
        (site.root / path).unlink(missing_ok=True)


def store_calibration(
    site: Site,
    conn: psycopg.Connection,
    exposure: Exposure,
    *,
    camera: str,
    ccd: int,
    kind: str,
    filter: str = "",
    valid_from: datetime | None = None,
) -> int:
    """Install a finished calibration: a bias less its overscan, a dark in counts a second, or a flat near 1."""
    path = write_calibration(site, exposure, kind=kind, ccd=ccd)
    row = {"camera": camera, "ccd": ccd, "kind": kind, "filter": filter if kind == "flat" else ""}
    return record_calibration(conn, row | {"path": str(path), "valid_from": valid_from or "-infinity"})
