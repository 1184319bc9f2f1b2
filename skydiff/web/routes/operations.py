"""Operations: the night, its frames, its timing and the broker."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Response

from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import site_profile
from skydiff.db import jobs
from skydiff.plots.nights import latest_night, load, nights
from skydiff.plots.timing import compare, timing_report
from skydiff.web import drawing, operations
from skydiff.web.libraries import LOADED
from skydiff.web.rates import rates
from skydiff.web.rendering import render
from skydiff.web.routes.common import WORD, Night, NightText, Page, Svg, read_night
from skydiff.web.tokens import NotFoundError
from skydiff.web.visits import Anyone, Id, Member, Visit

api, pages = APIRouter(tags=["Operations"], dependencies=LOADED), APIRouter(dependencies=LOADED)

State = Annotated[
    Literal["queued", "running", "waiting", "done", "partial", "failed", "rejected", "stored"] | None, WORD
]


def _against(visit: Member, against: NightText = None) -> date | None:
    return read_night(visit, against)


def _night(visit: Member, night: Night) -> date:
    return night or latest_night(visit.conn) or night_of(datetime.now(UTC), site_profile(visit.site))


Shown = Annotated[date, Depends(_night)]
Against = Annotated[date | None, Depends(_against)]


@dataclass
class Queued:
    frame_ids: list[int]


@api.get("/nights")
def list_nights(visit: Member) -> list[date]:
    """The nights that have frames, newest first."""
    return nights(visit.conn)


@api.get("/status")
def get_status(visit: Member, night: Shown) -> dict[str, Any]:
    """A night's frames by state, its results and failures, the scheduler and the alarms."""
    return operations.night_state(visit.conn, night)


@api.get("/frames")
def list_frames(visit: Member, night: Shown, state: State = None, page: Page = 1) -> list[dict[str, Any]]:
    """A night's frames, newest first, 25 to a page."""
    return operations.frames(visit.conn, night, state=state, page=page)


@api.get("/frames/{id}")
def get_frame(visit: Member, id: Id) -> dict[str, Any]:
    """A frame, its header, its CCDs and its attempts."""
    return operations.frame(visit.conn, id)


@api.post("/frames/{id}/retry")
def retry_frame(visit: Member, id: Id) -> Queued:
    """Queue a frame's unfinished CCDs again. Needs the role operator."""
    visit.user.require("operator")
    if not (queued := jobs.retry(visit.conn, frame_ids=[id])):
        frame = get_frame(visit, id)
        why = "has an attempt open already" if frame["state"] in operations.RETRIED else f"is {frame['state']}"
        raise HTTPException(409, f"{frame['name']} {why}")
    return Queued(queued)


@api.post("/nights/{night}/retry")
def retry_night(visit: Member, night: date) -> Queued:
    """Queue every failed, partial and waiting frame of a night again. Needs the role operator."""
    visit.user.require("operator")
    return Queued(jobs.retry(visit.conn, night=night))


@api.get("/timing")
def get_timing(visit: Member, night: Shown, against: Against) -> dict[str, Any]:
    """Where a night's time went."""
    report = timing_report(load(visit.conn, night))
    return report | {"comparison": against and compare(report, timing_report(load(visit.conn, against)))}


@api.get("/charts/{name}.svg", response_class=Svg)
def get_chart(
    visit: Member, name: str, night: Shown, against: Against, theme: Literal["auto", "light", "dark"] = "auto"
) -> Response:
    """A chart of the reports: seeing, depth, turnaround_by_time, coverage, steps, processing, latitude, transfer,
    queue or turnaround."""
    from skydiff.plots import charts

    if name not in charts.CHARTS:
        raise NotFoundError(f"there is no chart '{name}'; known: {', '.join(charts.CHARTS)}")
    other = load(visit.conn, against) if against else None
    return Svg(charts.render(name, load(visit.conn, night), other, theme=theme))


@api.get("/broker")
def get_broker(visit: Anyone) -> dict[str, Any]:
    """The broker's rates, queues, filters and failures."""
    return rates(visit.conn, visit.user)


def _frame_view(visit: Visit, key: int | None) -> dict[str, Any]:
    frame = operations.frame(visit.conn, key) if key else None
    return {"frame": frame, "mosaic": frame and drawing.mosaic(frame["ccds"], operations.layout(visit.conn, frame))}


@pages.get("/operations")
def operations_page(visit: Member, night: Shown, state: State = None, page: Page = 1) -> Response:
    from skydiff.plots.charts import NIGHT_CHARTS

    status = get_status(visit, night)
    return render(
        visit,
        "operations.html",
        night=night,
        nights=nights(visit.conn),
        status=status,
        state=state,
        page=page,
        per_page=operations.PER_PAGE,
        frames=list_frames(visit, night, state, page),
        stacks=operations.stacks(visit.conn, night),
        charts=NIGHT_CHARTS,
        **_frame_view(visit, status["latest_frame_id"]),
    )


@pages.get("/frames/{id}")
def frame_page(visit: Member, id: Id) -> Response:
    get_frame(visit, id)
    return render(visit, "frame.html", retried=operations.RETRIED, **_frame_view(visit, id))


@pages.get("/timing")
def timing_page(visit: Member, night: Shown, against: Against) -> Response:
    from skydiff.plots.charts import TIMING_CHARTS

    report, known = get_timing(visit, night, against), nights(visit.conn)
    return render(visit, "timing.html", night=night, against=against, nights=known, report=report, charts=TIMING_CHARTS)


@pages.get("/broker")
def broker_page(visit: Anyone) -> Response:
    return render(visit, "broker.html", rates=get_broker(visit))
