"""A whole difference, to look at or to take away."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from skydiff.errors import InputError
from skydiff.web import operations
from skydiff.web.libraries import LOADED
from skydiff.web.pictures import Plane
from skydiff.web.rendering import render
from skydiff.web.routes.common import Png, attachment
from skydiff.web.tokens import NotFoundError
from skydiff.web.visits import Id, Member, Visit

api, pages = APIRouter(tags=["Images"], dependencies=LOADED), APIRouter(dependencies=LOADED)


def _file(visit: Visit, row: dict[str, Any]) -> Path:
    if row["difference_path"] and (path := visit.site.root / row["difference_path"]).is_file():
        return path
    raise NotFoundError("the pixels of this difference are no longer kept")


@api.get("/subtractions/{id}")
def get_subtraction(visit: Member, id: Id) -> dict[str, Any]:
    """A CCD's or a stack's result: quality, summary and provenance."""
    return operations.subtraction(visit.conn, id)


@api.get("/subtractions/{id}/image.png", response_class=Png)
def get_image(visit: Member, id: Id, plane: Plane = "difference", mask: bool = False, full: bool = False) -> Response:
    """At most 1,400 pixels on a side, unless `full`. `mask` paints the unusable pixels."""
    from skydiff.web.previews import difference_png

    return Png(difference_png(_file(visit, get_subtraction(visit, id)), plane, mask=mask, full=full))


@api.get("/subtractions/{id}/difference.fits", response_class=FileResponse)
def get_fits(visit: Member, id: Id) -> Response:
    """The difference's FITS file."""
    row = get_subtraction(visit, id)
    path = _file(visit, row)
    return FileResponse(path, media_type="image/fits", headers=attachment(f"{path.parent.name}.{path.name}"))


@pages.get("/subtractions/{id}")
def subtraction_page(
    visit: Member, id: Id, plane: Plane = "difference", mask: bool = False, full: bool = False
) -> Response:
    from skydiff.web.previews import difference_shape

    row, shape, problem = get_subtraction(visit, id), None, None
    try:
        shape = difference_shape(_file(visit, row))
    except InputError as error:
        problem = str(error).rpartition(": ")[2]
    return render(
        visit, "subtraction.html", row=row, shape=shape, problem=problem, plane=plane, mask=mask, full=full,
        candidates=operations.circles(visit.conn, id),
    )  # fmt: skip
