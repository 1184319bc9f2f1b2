"""An object: its page, light curve, finder chart and draft report."""

import io
import json
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from skydiff import db
from skydiff.errors import InputError
from skydiff.objects.places import covering
from skydiff.objects.point import Point
from skydiff.web import curves, objects, tns
from skydiff.web.libraries import LOADED
from skydiff.web.rendering import TEMPLATES, render
from skydiff.web.routes.common import Csv, Page, Png, Svg, attachment
from skydiff.web.search import Match, alert_object
from skydiff.web.tokens import NotFoundError
from skydiff.web.visits import Anyone, Member, Visit

api, pages = APIRouter(tags=["Objects"], dependencies=LOADED), APIRouter(dependencies=LOADED)


def find_place(visit: Anyone, name: str) -> Match:
    if not alert_object(name):
        visit.require_site()
    return objects.locate(visit.conn, visit.user, name)


Place = Annotated[Match, Depends(find_place)]


def _points(visit: Visit, place: Match, *, forced: bool = True) -> list[Point]:
    return objects.light_curve(visit.site, visit.conn, visit.user, place, forced=forced)


def _reference(visit: Visit, place: Match) -> dict[str, Any] | None:
    """That of the newest subtraction of the place."""
    newest = covering(visit.conn, place.ra, place.dec, limit=1) if visit.sees_site else []
    query = "SELECT path, filter FROM reference_images WHERE id = %s"
    return next((found for row in newest for found in db.rows(visit.conn, query, [row["reference_id"]])), None)


@api.get("/objects/{name}")
def get_object(visit: Anyone, place: Place, page: Page = 1) -> objects.Object:
    """An object of this site, ZTF or Rubin: detections, matches, host, annotations and provenance."""
    return objects.describe(visit.conn, visit.user, place, page=page)


@api.get("/objects/{name}/lightcurve")
def get_light_curve(visit: Anyone, place: Place) -> list[dict[str, Any]]:
    """Forced photometry on every difference that covers it, with limits."""
    return [point.as_row() for point in _points(visit, place)]


@api.get("/objects/{name}/lightcurve.csv", response_class=Csv)
def get_csv(visit: Anyone, place: Place) -> Response:
    """The light curve, for a spreadsheet."""
    return Csv(curves.as_csv(_points(visit, place)), headers=attachment(f"{place.name}.csv"))


@api.get("/objects/{name}/lightcurve.ecsv", response_class=Csv)
def get_ecsv(visit: Anyone, place: Place) -> Response:
    """The light curve, as `skydiff lightcurve` writes it."""
    return Csv(curves.as_ecsv(_points(visit, place), place.name), headers=attachment(f"{place.name}.ecsv"))


@api.get("/objects/{name}/lightcurve.png", response_class=Png)
def get_plot(visit: Anyone, place: Place) -> Response:
    """The light curve, drawn for print."""
    from skydiff.objects.plot import plot_lightcurve

    plot_lightcurve(_points(visit, place), file := io.BytesIO(), title=place.name)
    return Png(file.getvalue(), headers=attachment(f"{place.name}.png"))


@api.get("/objects/{name}/finder.svg", response_class=Svg)
def get_finder(visit: Member, place: Place, width_arcmin: Annotated[float, Query(ge=0.5, le=30)] = 4) -> Response:
    """A finder chart from the site's reference, with offset stars."""
    from skydiff.web.finder import finder

    if not (reference := _reference(visit, place)):
        raise NotFoundError(f"no reference of this site covers {place.name}")
    chart = finder(visit.site.root / reference["path"], place.ra, place.dec, width_arcmin=width_arcmin)
    template = TEMPLATES.get_template("finder.svg")
    return Svg(template.render(chart, place=place, band=reference["filter"], width_arcmin=width_arcmin))


def _draft(visit: Visit, place: Match, points: list[Point]) -> tns.Draft:
    return tns.draft_report(get_object(visit, place), points, visit.request.app.state.settings.tns)


@api.get("/objects/{name}/tns.json")
def get_report(visit: Anyone, place: Place) -> Response:
    """A draft discovery report in the Transient Name Server's bulk format. It is never sent."""
    text = json.dumps(_draft(visit, place, _points(visit, place)).report, indent=2)
    return Response(text, media_type="application/json", headers=attachment(f"{place.name}.tns.json"))


@pages.get("/objects/{name}")
def object_page(visit: Anyone, place: Place, page: Page = 1) -> Response:
    return render(
        visit,
        "object.html",
        object=get_object(visit, place, page),
        points=_points(visit, place, forced=False),
        has_finder=_reference(visit, place) is not None,
        page=page,
        per_page=objects.PER_PAGE,
    )


@pages.get("/parts/photometry/{name}")
def photometry(visit: Anyone, place: Place) -> Response:
    points, draft, no_draft = _points(visit, place), None, None
    try:
        draft = _draft(visit, place, points)
    except InputError as error:
        no_draft = str(error)
    return render(visit, "parts/photometry.html", object=place, points=points, draft=draft, no_draft=no_draft)
