"""The scheduler's light periodic work. Each chore is safe to repeat."""

import time
from collections.abc import Callable
from typing import Any

import psycopg

from calib.store import find_calibration
from pipeline.logs import event
from skydiff import db
from skydiff.cameras.profile import site_profile
from skydiff.catalogs.store import Store
from skydiff.db import jobs
from skydiff.site import Site

type Chore = Callable[[psycopg.Connection], None]

WAITING = """
    SELECT f.id, f.camera, f.filter, f.observed_at, f.exposure_s, c.ccd, c.waits_for, c.corners, c.updated_at
    FROM frames f JOIN frame_ccds c ON c.frame_id = f.id AND c.state = 'waiting'
    WHERE f.state = 'waiting' AND f.id <> ALL (%s)"""
STOCK = """SELECT (SELECT (count(*), sum(id)) FROM calibrations WHERE is_best),
                  (SELECT (count(*), sum(id)) FROM reference_images WHERE is_best)"""


class Chores:
    def __init__(self, site: Site) -> None:
        self._site, self._profile = site, site_profile(site)
        self._catalogs = Store(site).root
        self._intervals_s: dict[Chore, float] = {self.wake_frames: 2, self.queue_ensembles: 3}
        self._due_at = dict.fromkeys(self._intervals_s, 0.0)
        self._stock: Any = None
        self._considered: set[int] = set()  # waiting frames, since the stock last changed

    @property
    def all(self) -> list[Chore]:
        return list(self._intervals_s)

    def due(self) -> list[Chore]:
        now = time.monotonic()
        chores = [chore for chore, moment in self._due_at.items() if moment <= now]
        self._due_at |= {chore: now + self._intervals_s[chore] for chore in chores}
        return chores

    def queue_ensembles(self, conn: psycopg.Connection) -> None:
        from skydiff.ensembles.running import queue_ready

        if ids := queue_ready(conn):
            event("ensembles queued", ensembles=ids)

    def wake_frames(self, conn: psycopg.Connection) -> None:
        """Queue the waiting frames that can now go on; each at most once for each change, so never in a loop."""
        stock = conn.execute(STOCK).fetchone(), self._catalogs_changed_at()
        if stock != self._stock:
            self._stock, self._considered = stock, set()
        waiting = db.rows(conn, WAITING, [list(self._considered)])
        ready: set[int] = set()
        for ccd in waiting:
            if ccd["id"] not in ready and self._can_go_on(conn, ccd, stock[1]):
                ready.add(ccd["id"])
        if ready:
            event("frames woken", frames=jobs.retry(conn, frame_ids=list(ready), states=["waiting"]))
        self._considered |= {ccd["id"] for ccd in waiting}

    def _catalogs_changed_at(self) -> float:
        return max((path.stat().st_mtime for path in self._catalogs.glob("[!.]*")), default=0.0)

    def _can_go_on(self, conn: psycopg.Connection, ccd: dict[str, Any], catalogs_changed_at: float) -> bool:
        if ccd["waits_for"] == "catalog":
            return catalogs_changed_at > ccd["updated_at"].timestamp() - 60
        if ccd["waits_for"] == "reference":
            from refs.store import find_reference

            return find_reference(conn, filter=ccd["filter"], corners=ccd["corners"]) is not None
        wanted = {name: ccd[name] for name in ("camera", "ccd", "filter", "exposure_s")}
        return not find_calibration(self._site, conn, at=ccd["observed_at"], **wanted).missing(
            self._profile.calibrations
        )
