"""What the broker knows, cut to a user's programmes: filters, their passes, and other surveys' alerts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date
from typing import Any

import msgspec
import psycopg

from skydiff import db
from skydiff.alerts.photometry import MAGS_PER_RELATIVE_FLUX, MJD_ZERO, flux_njy, is_magnitude, programid_of
from skydiff.broker.alert import Alert
from skydiff.broker.store import load_alerts
from skydiff.errors import InputError
from skydiff.web.cards import MAX_COUNT, Card, Cards, Choice, Pass
from skydiff.web.marks import mark_condition, marks_of
from skydiff.web.tokens import NotFoundError, User

type Row = dict[str, Any]

# The Julian date of 18:00 UTC on day 0 of Python's calendar. ZTF's and Rubin's nights both begin after that hour.
EVENING_JD = 1721425.25
VISIBLE = "(%(programids)s::int[] IS NULL OR programid = ANY (%(programids)s))"


def visible_passes(row: str) -> str:
    """Annotations may be made of any programme that the filter saw, so a user needs them all."""
    return f"(%(programids)s::int[] IS NULL OR {row}.programids <@ %(programids)s::int[])"


def filters(conn: psycopg.Connection, user: User) -> list[Row]:
    return db.rows(
        conn,
        f"""SELECT id, name, survey, owner, active FROM (
                SELECT f.id, f.name, survey, owner, active, coalesce(f.programids, o.programids) AS programids
                FROM filters f JOIN filter_owners o ON o.name = f.owner) f
            WHERE {visible_passes("f")} ORDER BY name""",
        {"programids": user.programids},
    )


def find_filter(conn: psycopg.Connection, user: User, name: str) -> Row:
    if found := [row for row in filters(conn, user) if row["name"].lower() == name.lower()]:
        return found[0]
    raise NotFoundError(f"there is no broker filter '{name}'")


def _passes(
    conn: psycopg.Connection, user: User, key: str, condition: str, ids: Sequence[int]
) -> dict[int, list[Pass]]:
    found: dict[int, list[Pass]] = defaultdict(list)
    for owner, name, version, annotations in conn.execute(
        f"""SELECT a.{key}, filter_name, filter_version, annotations
            FROM broker_alerts a JOIN broker_passes p ON p.alert_id = a.id
            WHERE a.{key} = ANY (%(ids)s) AND {condition} AND {visible_passes("p")} ORDER BY filter_name""",
        {"ids": list(ids), "programids": user.programids},
    ):
        found[owner].append(Pass(name, version, msgspec.json.decode(annotations)))
    return found


def own_passes(conn: psycopg.Connection, user: User, candidate_ids: Sequence[int]) -> dict[int, list[Pass]]:
    return _passes(conn, user, "candid", "a.survey = 'skydiff'", candidate_ids)


def visible_alerts(conn: psycopg.Connection, user: User, ids: Sequence[int]) -> list[Alert]:
    """In the order of `ids`."""
    loaded = {alert.id: alert for alert in load_alerts(conn, ids) if user.sees(alert.programid)}
    return [loaded[key] for key in ids if key in loaded]


def find_alert(conn: psycopg.Connection, user: User, key: int) -> Alert:
    if found := visible_alerts(conn, user, [key]):
        return found[0]
    raise NotFoundError(f"there is no alert {key}")


def object_alert_ids(conn: psycopg.Connection, user: User, survey: str, name: str) -> list[int]:
    """Newest first."""
    query = f"SELECT id FROM broker_alerts WHERE survey = %(survey)s AND object_id = %(name)s AND {VISIBLE}"
    params = {"survey": survey, "name": name, "programids": user.programids}
    return [key for (key,) in conn.execute(f"{query} ORDER BY jd DESC, id DESC", params)]


def derived(conn: psycopg.Connection, user: User, alert: Alert) -> Row:
    """Scores, features and the stages' decisions, less what was worked out from points that the user may not see."""
    points = alert.photometry.history + alert.photometry.forced
    hidden = [programid for programid in set(map(programid_of, points)) if not user.sees(programid)]
    stages = db.rows(
        conn,
        f"""SELECT DISTINCT ON (stage, decision) stage, decision, reason FROM stage_writes
            WHERE survey = %(survey)s AND object_id = %(name)s AND decision IS NOT NULL AND {VISIBLE}
            ORDER BY stage, decision, id DESC""",
        {"survey": alert.survey, "name": alert.object_id, "programids": user.programids},
    )
    return {
        "classifications": alert.classifications,
        # Features use the programmes up to the alert's own.
        "properties": {} if any(programid <= alert.programid for programid in hidden) else alert.properties,
        "stages": [] if hidden else stages,
    }


def alert_cards(conn: psycopg.Connection, user: User, alerts: Sequence[Alert]) -> list[Card]:
    ids = [alert.id for alert in alerts]
    marks, passes = marks_of(conn, "alerts", ids), _passes(conn, user, "id", "true", ids)
    cards = []
    for alert in alerts:
        candidate = {name: cell for name, cell in alert.candidate.items() if cell is not None}
        flux, error = flux_njy(candidate) or (None, math.nan)
        snr = flux / error if flux and error > 0 else None
        context = alert.extra.get("context") or {}
        cards.append(
            Card(
                kind="alerts", id=alert.id, survey=alert.survey, object=alert.object_id, ra=alert.ra, dec=alert.dec,
                mjd=alert.jd - MJD_ZERO, filter=alert.band, snr=snr, mag_err=snr and MAGS_PER_RELATIVE_FLUX / abs(snr),
                mag=candidate["magpsf"] if is_magnitude(candidate.get("magpsf")) else None,
                real_bogus=alert.classifications.get("real_bogus"), verdict=context.get("verdict"),
                verdict_reason=context.get("reason"), marks=marks[alert.id], passes=passes[alert.id],
            )
        )  # fmt: skip
    return cards


def scan_alerts(conn: psycopg.Connection, user: User, choice: Choice, filter_id: int) -> Cards:
    """What a filter of another survey passed, the last to arrive first."""
    params = asdict(choice) | {"filter_id": filter_id, "programids": user.programids}
    conditions = ["p.filter_id = %(filter_id)s", visible_passes("p"), VISIBLE]
    night = choice.night if isinstance(choice.night, date) else None
    if night:
        params["evening"] = EVENING_JD + night.toordinal()
        conditions.append("a.jd >= %(evening)s AND a.jd < %(evening)s + 1")
    if choice.min_score is not None:
        conditions.append(
            """(SELECT (classifications ->> 'real_bogus')::float8 FROM broker_enrichments WHERE alert_id = a.id)
               >= %(min_score)s"""
        )
    if choice.mark:
        conditions.append(mark_condition("alerts", "a.id", choice.mark))
    if choice.after:
        if not (choice.after.isascii() and choice.after.isdigit()):
            raise InputError("`after` must be the `next` of an earlier page")
        params["after"] = int(choice.after)
        conditions.append("p.alert_id < %(after)s")
    params["reach"] = (choice.limit if choice.after else MAX_COUNT) + 1
    query = f"""SELECT a.id FROM broker_passes p JOIN broker_alerts a ON a.id = p.alert_id
                WHERE {" AND ".join(conditions)} ORDER BY p.alert_id DESC LIMIT %(reach)s"""
    ids = [key for (key,) in conn.execute(query, params)]
    unused = choice.field or choice.verdict or choice.show == "rejected"
    return Cards(
        alert_cards(conn, user, visible_alerts(conn, user, ids[: choice.limit])),
        str(ids[choice.limit - 1]) if len(ids) > choice.limit else None,
        None if choice.after else len(ids),
        night,
        "Field, verdict and rejected apply only to this site's own candidates." if unused else None,
    )
