"""The stages' append-only history and the external alerts, in PostgreSQL."""

import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import psycopg
from psycopg import Connection

from skydiff.broker.filters.documents import Alert
from skydiff.broker.stages.properties import NA
from skydiff.broker.stages.sources import Entry, ExternalAlert, StorageFailure, Surroundings
from skydiff.db.writing import as_json

NAMES = [item.name for item in fields(Entry)]
COLUMNS = ", ".join(NAMES)

plain_cells = attrgetter(*NAMES[:-3])
encoder = msgspec.json.Encoder(enc_hook=lambda value: None if value is NA else str(value))


def append(conn: Connection, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    with conn.cursor() as cursor, cursor.copy(f"COPY stage_writes ({COLUMNS}) FROM STDIN") as copy:
        for entry in entries:
            documents = (entry.written, entry.replicas, entry.combos)
            copy.write_row((*plain_cells(entry), *(part and encoder.encode(part).decode() for part in documents)))


def add_external(conn: Connection, events: Sequence[ExternalAlert]) -> None:
    """Store events. A later notice of the same source and name replaces the earlier."""
    with conn.transaction(), conn.cursor() as cursor:
        cursor.executemany(
            """INSERT INTO external_alerts VALUES (%s, %s, %s, %s, %s, %s, %s) ON CONFLICT (source, name) DO UPDATE
               SET (jd, ra, "dec", radius_arcsec, properties) =
                   (excluded.jd, excluded.ra, excluded."dec", excluded.radius_arcsec, excluded.properties)""",
            [(e.source, e.name, e.jd, e.ra, e.dec, e.radius_arcsec, as_json(e.properties)) for e in events],
        )


class StoredSurroundings(Surroundings):
    """For one batch. Nothing is read until a stage asks, and then for the whole batch at once."""

    def __init__(self, conn: Connection, alerts: Sequence[Alert], kinds: Callable[[], dict[str, str]]) -> None:
        super().__init__()
        self.conn, self.alerts, self._kinds = conn, alerts, cache(kinds)
        self._stored: Surroundings | None = None
        self._radius_arcsec = self._days = -math.inf  # how far from the alerts the events in memory reach

    def _rows(self, query: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        """The stage's clock stops meanwhile, so that its time limit cannot interrupt the connection."""
        left_s, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            return self.conn.execute(query, parameters).fetchall()
        except psycopg.Error as error:
            raise StorageFailure from error
        finally:
            signal.setitimer(signal.ITIMER_REAL, left_s)

    def category(self, catalog: str) -> str:
        return self._kinds().get(catalog, "other")

    def past(self, alert: Alert) -> list[Entry]:
        if self._stored is None:
            rows = self._rows(
                f"""SELECT {COLUMNS} FROM stage_writes
                    WHERE object_id = ANY (%(ids)s) AND (written IS NOT NULL OR replicas IS NOT NULL) ORDER BY id""",
                {"ids": list({item.object_id for item in self.alerts})},
            )
            self._stored = Surroundings()
            self._stored.remember([Entry(*row) for row in rows])
        return self._stored.past(alert) + super().past(alert)

    def near(self, ra: float, dec: float, jd: float, radius_arcsec: float, days: float) -> list[ExternalAlert]:
        if radius_arcsec > self._radius_arcsec or days > self._days:
            # Twice what is asked, so that a stage whose reach varies from alert to alert seldom reads again.
            self._radius_arcsec, self._days = max(self._radius_arcsec, 2 * radius_arcsec), max(self._days, 2 * days)
            times, decs = (sorted(float(alert.candidate[key]) for alert in self.alerts) for key in ("jd", "dec"))
            # width_bucket searches the sorted declinations: its results differ if one is within the event's reach.
            rows = self._rows(
                """SELECT e.* FROM external_alerts e, LATERAL (SELECT (radius_arcsec + %(radius)s) / 3600 AS reach) r
                   WHERE jd BETWEEN %(first)s AND %(last)s
                       AND width_bucket("dec" - reach, %(decs)s) < width_bucket("dec" + reach, %(decs)s)""",
                {
                    "radius": self._radius_arcsec + 1.0,
                    "first": times[0] - self._days,
                    "last": times[-1] + self._days,
                    "decs": decs,
                },
            )
            self.external = [ExternalAlert(*row) for row in rows]
        return super().near(ra, dec, jd, radius_arcsec, days)
