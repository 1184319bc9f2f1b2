"""The web application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import psycopg
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from skydiff import __version__
from skydiff.alerts.errors import BadAlert
from skydiff.db.connection import DatabaseUnavailableError
from skydiff.errors import InputError, SkydiffError
from skydiff.site import Site
from skydiff.web import libraries
from skydiff.web.guard import Guard, Policy
from skydiff.web.rendering import STATIC, TEMPLATES, render
from skydiff.web.routes import account, images, objects, operations, places, scanning
from skydiff.web.settings import WebSettings
from skydiff.web.tokens import ForbiddenError, NotFoundError
from skydiff.web.visits import Connections

MAX_BODY_BYTES = 64 << 10
WARM_UP_AFTER_S = 1  # so that it does not slow a first page that is asked for at once
_STATUSES = (
    (NotFoundError, 404), (ForbiddenError, 403), (InputError, 400), (DatabaseUnavailableError, 503),
    (BadAlert, 404), (SkydiffError, 500),
)  # fmt: skip


def _cause(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            if (first := error.errors()[0])["type"] == "json_invalid":
                return 422, f"the body is not valid JSON, at character {first['loc'][1]}"
            return 422, f"{first['loc'][min(1, len(first['loc']) - 1)]}: {first['msg']}"
        case psycopg.DataError() | UnicodeEncodeError():
            return 400, "a value holds a character or a number that cannot be stored"
        case psycopg.errors.QueryCanceled():
            return 503, "the database took too long: narrow the filter"
        case psycopg.OperationalError():
            return 503, "the database cannot be reached"
    return next(status for kind, status in _STATUSES if isinstance(error, kind)), str(error)


def _refuse(request: Request, error: Exception) -> Response:
    status, cause = _cause(error)
    path = request.url.path
    if path.startswith(("/api/", "/parts/")):
        return JSONResponse({"detail": cause}, status, getattr(error, "headers", None))
    if status == 401:
        return RedirectResponse(f"/login?{urlencode({'next': f'{path}?{request.url.query}'.rstrip('?')})}", 303)
    return render(request, "error.html", status_code=status, code=status, cause=cause)


def _warm_up() -> None:
    libraries.load()
    for name in TEMPLATES.list_templates():
        TEMPLATES.get_template(name)


def create_app(site: Site, settings: WebSettings | None = None) -> FastAPI:
    settings = settings or site.settings("web", WebSettings)
    connections, policy = Connections(site), Policy.of(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        warming = loop.call_later(WARM_UP_AFTER_S, loop.run_in_executor, None, _warm_up)
        yield
        warming.cancel()
        connections.close()

    # FastAPI's own documentation pages load scripts from other hosts, and its telemetry can send to them.
    app = FastAPI(
        title="skydiff",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        max_body_size=MAX_BODY_BYTES,
        lifespan=lifespan,
    )
    app.state.site, app.state.settings, app.state.policy, app.state.connections = site, settings, policy, connections
    app.add_middleware(Guard, policy=policy)
    for kind in (
        HTTPException, RequestValidationError, SkydiffError, BadAlert, psycopg.DataError, psycopg.OperationalError,
        UnicodeEncodeError,
    ):  # fmt: skip
        app.add_exception_handler(kind, _refuse)
    for module in (scanning, objects, places, operations, images, account):
        app.include_router(module.api, prefix="/api")
        app.include_router(module.pages, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    return app
