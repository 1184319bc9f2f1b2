"""All that is known of one object, of this site or of a survey that the broker reads."""

from dataclasses import dataclass, field
from typing import Any

import psycopg

from skydiff import db
from skydiff.objects.point import Point
from skydiff.site import Site
from skydiff.web import broker
from skydiff.web.candidates import cards_where
from skydiff.web.cards import Card, Pass
from skydiff.web.curves import alert_curve, forced_curve, recorded_curve
from skydiff.web.search import Match, alert_object, is_own_name, own_object, typed_position
from skydiff.web.tokens import NotFoundError, User

type Row = dict[str, Any]

PER_PAGE = 24
RECORDED_POINTS = 300
_DETECTIONS = "c.object_id = (SELECT id FROM objects WHERE name = %(name)s) AND c.is_current"


@dataclass(kw_only=True)
class Object:
    name: str
    survey: str
    ra: float
    dec: float
    count: int
    detections: list[Card]  # one page of them, newest first
    matches: dict[str, list[Row]] = field(default_factory=dict)
    host: Row | None = None
    asteroid: Row | None = None
    reference_source: Row | None = None
    classifications: Row = field(default_factory=dict)
    properties: Row = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    stages: list[Row] = field(default_factory=list)
    provenance: Row = field(default_factory=dict)  # of the page's newest detection


def locate(conn: psycopg.Connection, user: User, name: str) -> Match:
    if not (foreign := alert_object(name)):
        return own_object(conn, name)
    if not (ids := broker.object_alert_ids(conn, user, *foreign)):
        raise NotFoundError(f"there is no object '{name}'")
    alert = broker.find_alert(conn, user, ids[0])
    return Match(alert.object_id, alert.survey, alert.ra, alert.dec)


def find_position(conn: psycopg.Connection, user: User, *words: str) -> tuple[float, float]:
    """Of an object's name, or of RA and Dec as they were typed."""
    if is_own_name(text := " ".join(words)) or alert_object(text):
        found = locate(conn, user, text)
        return found.ra, found.dec
    return typed_position(*words)


def _context(context: Row | None) -> Row:
    return {
        key: found for key in ("matches", "host", "asteroid", "reference_source") if (found := (context or {}).get(key))
    }


def describe(conn: psycopg.Connection, user: User, place: Match, *, page: int = 1) -> Object:
    alert_ids, start = broker.object_alert_ids(conn, user, place.survey, place.name), (page - 1) * PER_PAGE
    newest = broker.find_alert(conn, user, alert_ids[0]) if alert_ids else None
    facts = broker.derived(conn, user, newest) if newest else {}
    if place.survey == "skydiff":
        params = {"name": place.name, "start": start}
        count = db.value(conn, f"SELECT count(*) FROM candidates c WHERE {_DETECTIONS}", params)
        order = f"ORDER BY c.mjd DESC, c.id DESC LIMIT {PER_PAGE} OFFSET %(start)s"
        cards = cards_where(conn, user, f"{_DETECTIONS} {order}", params)
        if cards:
            context, provenance = conn.execute(
                """SELECT context, provenance FROM candidates c JOIN subtractions s ON s.id = subtraction_id
                   WHERE c.id = %s""",
                [cards[0].id],
            ).fetchall()[0]
            facts |= _context(context) | {"provenance": provenance}
    else:
        assert newest is not None
        count = len(alert_ids)
        cards = broker.alert_cards(conn, user, broker.visible_alerts(conn, user, alert_ids[start : start + PER_PAGE]))
        provenance = {"candid": str(newest.candid), "programme": newest.programid}
        provenance |= {key: cell for key, cell in newest.extra.items() if isinstance(cell, str)}
        facts |= _context(newest.extra.get("context")) | {"matches": newest.cross_matches, "provenance": provenance}
    return Object(
        name=place.name, survey=place.survey, ra=place.ra, dec=place.dec, count=count, detections=cards,
        passes=list({each.filter: each for card in reversed(cards) for each in card.passes}.values()), **facts,
    )  # fmt: skip


def light_curve(site: Site, conn: psycopg.Connection, user: User, place: Match, *, forced: bool) -> list[Point]:
    if place.survey != "skydiff":
        newest = broker.object_alert_ids(conn, user, place.survey, place.name)[0]
        return alert_curve(broker.find_alert(conn, user, newest), user)
    if forced:
        return forced_curve(site, conn, place.ra, place.dec)
    return recorded_curve(conn, place.ra, place.dec, limit=RECORDED_POINTS)
