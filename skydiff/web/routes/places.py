"""Search, and why there is nothing at a place."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import RedirectResponse

from skydiff.errors import InputError
from skydiff.web import explain, objects, search
from skydiff.web.libraries import LOADED
from skydiff.web.rendering import render
from skydiff.web.routes.common import Night
from skydiff.web.routes.objects import find_place
from skydiff.web.tokens import NotFoundError
from skydiff.web.visits import Anyone, Member

api, pages = APIRouter(tags=["Places"], dependencies=LOADED), APIRouter(dependencies=LOADED)

Typed = Annotated[str, Query(max_length=200, description="An object's name, or RA and Dec in any usual spelling")]
Cone = Annotated[float, Query(gt=0, le=3600)]


@dataclass
class Question:
    night: Night
    q: Typed = ""
    radius_arcsec: Annotated[float, Query(gt=0, le=60)] = explain.RADIUS_ARCSEC
    limit: Annotated[int, Query(ge=1, le=1000)] = explain.LIMIT


Asked = Annotated[Question, Depends()]


@api.get("/search")
def find(visit: Anyone, q: Typed, radius_arcsec: Cone = search.RADIUS_ARCSEC) -> search.Found:
    """The object of a name, or this site's objects near a position."""
    if search.alert_object(q):
        return search.Found([find_place(visit, q)])
    visit.require_site()
    return search.search_site(visit.conn, q, radius_arcsec=radius_arcsec)


@api.get("/explain")
def explain_place(
    visit: Member, asked: Asked, measure: Annotated[bool, Query(description="false reads no pixels")] = True
) -> explain.Explanation:
    """What became of a position in each image that covers it, newest first."""
    ra, dec = objects.find_position(visit.conn, visit.user, asked.q)
    return explain.explain(
        visit.site, visit.conn, ra, dec,
        radius_arcsec=asked.radius_arcsec, night=asked.night, limit=asked.limit, measure=measure,
    )  # fmt: skip


def _status(error: InputError) -> int:
    return 404 if isinstance(error, NotFoundError) else 400


@pages.get("/search")
def search_page(visit: Anyone, q: Typed = "", radius_arcsec: Cone = search.RADIUS_ARCSEC) -> Response:
    try:
        found = find(visit, q, radius_arcsec) if q.strip() else None
    except InputError as error:
        return render(visit, "search.html", status_code=_status(error), found=None, problem=str(error))
    if found and found.ra is None:
        return RedirectResponse(f"/objects/{found.matches[0].name}", 303)
    return render(visit, "search.html", found=found, problem=None, radius_arcsec=radius_arcsec)


@pages.get("/explain")
def explain_page(visit: Member, asked: Asked) -> Response:
    """What the database knows comes at once, and the forced photometry follows."""
    try:
        found = explain_place(visit, asked, measure=False) if asked.q.strip() else None
    except InputError as error:
        return render(visit, "explain.html", status_code=_status(error), form=asked, found=None, problem=str(error))
    return render(visit, "explain.html", form=asked, found=found, problem=None)


@pages.get("/parts/explain")
def measured(visit: Member, asked: Asked) -> Response:
    return render(visit, "parts/explanation.html", found=explain_place(visit, asked))
