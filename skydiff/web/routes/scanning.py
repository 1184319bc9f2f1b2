"""Scanning: cards, their cutouts, and marks."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, Field

from skydiff import db
from skydiff.broker.store import load_cutouts
from skydiff.catalogs.verdicts import Verdict
from skydiff.db.cutouts import read_cutouts
from skydiff.plots.nights import nights
from skydiff.web import broker, marks
from skydiff.web.candidates import candidate_card, scan_candidates
from skydiff.web.cards import Card, Cards, Choice
from skydiff.web.curves import alert_curve, recorded_curve
from skydiff.web.marks import Kind, Label, Mark
from skydiff.web.pictures import alert_triplet, triplet_png
from skydiff.web.rendering import render
from skydiff.web.routes.common import BLANK, WORD, Png, read_night
from skydiff.web.visits import Anyone, Id

api, pages = APIRouter(tags=["Scanning"]), APIRouter()

SMALL_CURVE_POINTS, SMALL_CURVE_DAYS_AFTER = 60, 10


async def _choice(
    visit: Anyone,
    night: Annotated[str | None, WORD, Query(description="A date, tonight, last, latest or all")] = None,
    field: Annotated[str | None, BLANK] = None,
    min_score: Annotated[Annotated[float, Field(ge=0, le=1)] | None, BLANK] = None,
    verdict: Annotated[Verdict | Literal["new"] | None, WORD, Query(description="new: no known object")] = None,
    broker_filter: Annotated[str | None, BLANK, Query(description="A ZTF or Rubin filter gives its alerts")] = None,
    show: Annotated[
        Literal["objects", "real", "rejected"] | None, WORD, Query(description="objects, the default: each one's best")
    ] = None,
    mark: Annotated[Label | Literal["unmarked"] | None, WORD] = None,
    after: Annotated[str | None, BLANK, Query(description="The `next` of the page before")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
) -> Choice:
    return Choice(
        night="all" if night == "all" else read_night(visit, night) or "latest", field=field, min_score=min_score,
        verdict=verdict, broker_filter=broker_filter, show=show or "objects", mark=mark, after=after, limit=limit,
    )  # fmt: skip


Chosen = Annotated[Choice, Depends(_choice)]


class NewMark(BaseModel, extra="forbid"):
    label: Label
    comment: Annotated[str, Field(max_length=2000)] | None = None


@api.get("/candidates")
def list_candidates(visit: Anyone, choice: Chosen) -> Cards:
    """A page of candidates, the best score first."""
    chosen = broker.find_filter(visit.conn, visit.user, choice.broker_filter) if choice.broker_filter else None
    if chosen and chosen["survey"] != "skydiff":
        return broker.scan_alerts(visit.conn, visit.user, choice, chosen["id"])
    visit.require_site()
    return scan_candidates(visit.conn, visit.user, choice, chosen["id"] if chosen else None)


@api.get("/cards/{kind}/{id}")
def get_card(visit: Anyone, kind: Kind, id: Id) -> Card:
    """One candidate, or one alert of another survey."""
    if kind == "alerts":
        return broker.alert_cards(visit.conn, visit.user, [broker.find_alert(visit.conn, visit.user, id)])[0]
    visit.require_site()
    return candidate_card(visit.conn, visit.user, id)


@api.get("/cards/{kind}/{id}/cutouts.png", response_class=Png)
def get_cutouts(visit: Anyone, kind: Kind, id: Id) -> Response:
    """Science, reference and difference, side by side."""
    night = get_card(visit, kind, id).night
    triplet = (
        read_cutouts(visit.conn, night, [id]).get(id)
        if night
        else alert_triplet(load_cutouts(visit.conn, [id]).get(id))
    )
    return Png(triplet_png(triplet), headers={"Cache-Control": "private, max-age=5"})


@api.post("/cards/{kind}/{id}/marks", status_code=201)
def add_mark(visit: Anyone, kind: Kind, id: Id, mark: NewMark) -> Mark:
    """Mark it real, bogus or for follow-up. Needs the role scanner."""
    get_card(visit, kind, id)
    return marks.add_mark(visit.conn, visit.user, kind, id, mark.label, mark.comment)


@api.delete("/cards/{kind}/{id}/marks/{mark_id}")
def undo_mark(visit: Anyone, kind: Kind, id: Id, mark_id: Id) -> list[Mark]:
    """Undo a mark of your own, and get those that are left, newest first."""
    left = [mark for mark in get_card(visit, kind, id).marks if mark.id != mark_id]
    marks.undo_mark(visit.conn, visit.user, kind, id, mark_id)
    return left


@pages.get("/")
def scanning_page(visit: Anyone, choice: Chosen) -> Response:
    if visit.sees_site or choice.broker_filter:
        found = list_candidates(visit, choice)
    else:
        found = Cards([], None, 0, None, "Your programmes do not include this site's images: choose a broker filter.")
    fields = "SELECT DISTINCT field FROM frames WHERE night = %s AND field IS NOT NULL ORDER BY 1"
    return render(
        visit,
        "scanning.html",
        choice=choice,
        found=found,
        nights=nights(visit.conn) if visit.sees_site else [],
        fields=[row["field"] for row in db.rows(visit.conn, fields, [found.night])] if visit.sees_site else [],
        filters=broker.filters(visit.conn, visit.user),
        verdicts=get_args(Verdict.__value__),
    )


@pages.get("/candidates/{id}")
def candidate_page(visit: Anyone, id: Id) -> Response:
    return render(visit, "candidate.html", found=Cards([get_card(visit, "candidates", id)], None, 1, None))


@pages.get("/parts/cards")
def more_cards(visit: Anyone, choice: Chosen) -> Response:
    return render(visit, "parts/cards.html", found=list_candidates(visit, choice))


@pages.get("/parts/curve/{kind}/{id}")
def small_curve(visit: Anyone, kind: Kind, id: Id) -> Response:
    card = get_card(visit, kind, id)
    until_mjd = card.mjd + SMALL_CURVE_DAYS_AFTER
    if kind == "alerts":
        points = alert_curve(broker.find_alert(visit.conn, visit.user, id), visit.user)
        points = [point for point in points if (point.mjd or 0) <= until_mjd][-SMALL_CURVE_POINTS:]
    else:
        points = recorded_curve(visit.conn, card.ra, card.dec, limit=SMALL_CURVE_POINTS, until_mjd=until_mjd)
    return render(visit, "parts/small_curve.html", points=points, card=card)
