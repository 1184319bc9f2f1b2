"""How fast alerts arrive and pass through the broker."""

from bisect import bisect_left
from datetime import timedelta

import psycopg

from skydiff import db
from skydiff.broker.metrics import count_rows, failure_rows, queue_rows, worker_rows
from skydiff.web.broker import Row, filters
from skydiff.web.tokens import User

WINDOWS_MIN = (1, 10, 60)
# A step counts each alert under one of these. Its other counts, such as passes, are of the same alerts again.
HANDLED = ("stored", "duplicate", "enriched", "included", "excluded", "published")


def _first_since(conn: psycopg.Connection, minutes: int) -> int:
    """The first alert to arrive in the last minutes. Ids follow the time of arrival, which has no index."""
    top = db.value(conn, "SELECT coalesce(max(id), 0) FROM broker_alerts")
    query = "SELECT received_at > now() - %s FROM broker_alerts WHERE id >= %s ORDER BY id LIMIT 1"
    return bisect_left(
        range(top + 1), True, key=lambda key: bool(db.value(conn, query, [timedelta(minutes=minutes), key]))
    )


def rates(conn: psycopg.Connection, user: User) -> Row:
    starts = {minutes: _first_since(conn, minutes) for minutes in WINDOWS_MIN}
    arrived = "SELECT count(*) FROM broker_alerts WHERE id >= %s"
    passed = "SELECT count(*) FROM broker_passes WHERE filter_id = %s AND alert_id >= %s"
    counts, steps = count_rows(conn), queue_rows(conn)
    for step in steps:
        own = [row for row in counts if row["step"] == step["step"]]
        step["alerts"] = sum(row["total"] for row in own if row["status"] in HANDLED)
        step["seconds"] = sum(row["total"] for row in own if row["unit"] == "seconds")
    return {
        "arrivals": [{"minutes": span, "alerts": db.value(conn, arrived, [key])} for span, key in starts.items()],
        "workers": len(worker_rows(conn)),
        "steps": steps,
        "filters": [
            row | {"passed_last_hour": db.value(conn, passed, [row["id"], starts[60]])} for row in filters(conn, user)
        ],
        "set_aside": failure_rows(conn) if user.is_a("operator") else [],
    }
