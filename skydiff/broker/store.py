"""Reading stored alerts."""

from collections.abc import Iterator, Sequence
from itertools import batched

import msgspec
from psycopg import Connection

from skydiff.alerts.photometry import Cutouts
from skydiff.broker import SURVEYS
from skydiff.broker.alert import Alert, ObjectPhotometry

# How many alerts are in memory at once. A Rubin alert with a year's history takes 2 MB.
CHUNK = 125


def load_alerts(conn: Connection, ids: Sequence[int]) -> list[Alert]:
    """The alerts with these row ids, in the order of their ids."""
    rows = conn.execute(
        """SELECT id, survey, candid, object_id, body, classifications::text, properties::text
           FROM broker_alerts LEFT JOIN (SELECT * FROM broker_enrichments WHERE alert_id = ANY (%(ids)b::bigint[])) e
               ON alert_id = id
           WHERE id = ANY (%(ids)b::bigint[]) ORDER BY id""",
        {"ids": list(ids)},
        binary=True,
        prepare=False,
    ).fetchall()
    photometry = {
        (survey, object_id): ObjectPhotometry(history, forced)
        for survey in {row[1] for row in rows}
        for object_id, history, forced in conn.execute(
            "SELECT object_id, history, forced FROM broker_objects WHERE survey = %s AND object_id = ANY (%b::text[])",
            [survey, [row[3] for row in rows if row[1] == survey]],
            binary=True,
            prepare=False,
        ).fetchall()
    }
    alerts = []
    for id_, survey, candid, object_id, body, scores, properties in rows:
        candidate, cross_matches, extra = msgspec.msgpack.decode(body)
        alerts.append(
            Alert(
                id_, survey, candid, object_id, candidate, cross_matches, extra,
                msgspec.json.decode(scores or "{}"), msgspec.json.decode(properties or "{}"),
                photometry[survey, object_id],
            )
        )  # fmt: skip
    return alerts


def load_cutouts(conn: Connection, ids: Sequence[int]) -> dict[int, Cutouts]:
    """The science, template and difference FITS files of those alerts that have any."""
    rows = conn.execute(
        "SELECT alert_id, science, template, difference FROM broker_cutouts WHERE alert_id = ANY (%b::bigint[])",
        [list(ids)],
        binary=True,
        prepare=False,
    )
    return {id_: (science, template, difference) for id_, science, template, difference in rows.fetchall()}


def stored_alerts(
    conn: Connection,
    survey: str | None = None,
    *,
    limit: int,
    candid: int | None = None,
    object_id: str | None = None,
    oldest_first: bool = False,
) -> Iterator[Alert]:
    """The latest alerts to arrive, newest first unless asked otherwise."""
    ids = conn.execute(
        """SELECT id FROM broker_alerts
           WHERE survey = ANY (%(surveys)s) AND (%(candid)s::numeric IS NULL OR candid = %(candid)s)
               AND (%(object_id)s::text IS NULL OR object_id = %(object_id)s)
           ORDER BY id DESC LIMIT %(limit)s""",
        {
            "surveys": [survey] if survey else list(SURVEYS),
            "candid": candid,
            "object_id": object_id,
            "limit": limit,
        },
        prepare=False,
    ).fetchall()
    for chunk in batched(sorted((id_ for (id_,) in ids), reverse=not oldest_first), CHUNK, strict=False):
        yield from load_alerts(conn, chunk)[:: 1 if oldest_first else -1]
