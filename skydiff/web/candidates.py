"""The site's own candidates as cards. A page is read along an index, so its cost does not grow with the table."""

from dataclasses import asdict
from datetime import date
from typing import Any

import psycopg

from skydiff import db
from skydiff.catalogs.verdicts import KNOWN
from skydiff.errors import InputError
from skydiff.imaging.flags import flag_names
from skydiff.web.broker import own_passes, visible_passes
from skydiff.web.cards import MAX_COUNT, Card, Cards, Choice
from skydiff.web.marks import mark_condition, marks_of
from skydiff.web.tokens import NotFoundError, User

ORDER = "ORDER BY c.night DESC, c.real_bogus DESC, c.id DESC"
SELECT = """SELECT c.id, (SELECT name FROM objects WHERE id = c.object_id) AS object, c.ra, c."dec", c.mjd, c.filter,
    c.mag, c.mag_err, c.snr, c.real_bogus, c.verdict, c.verdict_reason, c.is_real, c.night, c.field, c.ccd,
    c.subtraction_id, c.flags, c.frame_id IS NULL AS is_stack FROM candidates c"""


def cards_where(conn: psycopg.Connection, user: User, condition: str, params: dict[str, Any]) -> list[Card]:
    rows = db.rows(conn, f"{SELECT} WHERE {condition}", params)
    ids = [row["id"] for row in rows]
    marks, passes = marks_of(conn, "candidates", ids), own_passes(conn, user, ids)
    flags = {row["id"]: flag_names(row.pop("flags")) for row in rows}
    return [
        Card(
            **row,
            flags=flags[row["id"]],
            kind="candidates",
            marks=marks[row["id"]],
            passes=passes[row["id"]],
        )
        for row in rows
    ]


def candidate_card(conn: psycopg.Connection, user: User, key: int) -> Card:
    if found := cards_where(conn, user, "c.id = %(id)s", {"id": key}):
        return found[0]
    raise NotFoundError(f"there is no candidate {key}")


def _conditions(choice: Choice, row: str) -> list[str]:
    """Those that decide which detections of an object compete to stand for it."""
    conditions = [f"{row}.is_current", f"{row}.is_real = {choice.show != 'rejected'}"]
    if choice.field:
        conditions.append(f"{row}.field = %(field)s")
    if choice.verdict == "new":
        conditions.append(f"coalesce({row}.verdict, '') <> ALL (%(known)s)")
    elif choice.verdict:
        conditions.append(f"{row}.verdict = %(verdict)s")
    if choice.broker_filter:
        conditions.append(
            f"""EXISTS (SELECT FROM broker_alerts a JOIN broker_passes p ON p.alert_id = a.id
                WHERE a.survey = 'skydiff' AND a.candid = {row}.id AND p.filter_id = %(filter_id)s
                  AND {visible_passes("p")})"""
        )
    return conditions


def _stands_for_its_object(choice: Choice) -> str:
    """No other detection of that night has a better score or, where unmarked ones are wanted, a mark."""
    beaten = " AND ".join(["(other.real_bogus, other.id) > (c.real_bogus, c.id)", *_conditions(choice, "other")])
    if choice.mark:
        beaten += f" OR NOT {mark_condition('candidates', 'other.id', 'unmarked')}"
    # OFFSET 0 keeps this to one look-up by object for each row.
    return f"""NOT EXISTS (SELECT FROM (SELECT * FROM candidates WHERE object_id = c.object_id OFFSET 0) other
                           WHERE other.night = c.night AND ({beaten}) OFFSET 0)"""


def _cursor(text: str) -> dict[str, Any]:
    try:
        night, score, key = text.split("_")
        return {"after_night": date.fromisoformat(night), "after_score": float(score), "after_id": int(key)}
    except ValueError:
        raise InputError("`after` must be the `next` of an earlier page") from None


def scan_candidates(conn: psycopg.Connection, user: User, choice: Choice, filter_id: int | None) -> Cards:
    """The newest night first, and within it the best score."""
    night = None if choice.night == "all" else choice.night
    if night == "latest":
        night = db.value(conn, "SELECT max(night) FROM subtractions")
    assert not isinstance(night, str)
    params = asdict(choice) | {"night": night, "known": KNOWN, "filter_id": filter_id, "programids": user.programids}
    conditions = _conditions(choice, "c")
    if night:
        conditions.append("c.night = %(night)s")
    if choice.min_score is not None:
        conditions.append("c.real_bogus >= %(min_score)s")
    if choice.mark:
        conditions.append(mark_condition("candidates", "c.id", choice.mark))
    if choice.show == "objects" and choice.mark in (None, "unmarked"):
        conditions.append(_stands_for_its_object(choice))
    if choice.after:
        params |= _cursor(choice.after)
        conditions.append("(c.night, c.real_bogus, c.id) < (%(after_night)s, %(after_score)s, %(after_id)s)")
    params["reach"] = (choice.limit if choice.after else MAX_COUNT) + 1
    query = f"SELECT c.id FROM candidates c WHERE {' AND '.join(conditions)} {ORDER} LIMIT %(reach)s"
    ids = [key for (key,) in conn.execute(query, params)]
    cards = cards_where(conn, user, f"c.id = ANY (%(ids)s) {ORDER}", {"ids": ids[: choice.limit]})
    following = f"{cards[-1].night}_{cards[-1].real_bogus!r}_{cards[-1].id}" if len(ids) > choice.limit else None
    return Cards(cards, following, None if choice.after else len(ids), night)
