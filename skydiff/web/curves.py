"""Light curves: the quick one from the database, the forced one from pixels, and another survey's from its alerts."""

import csv
import io
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import psycopg

from skydiff.alerts.photometry import MJD_ZERO, NJY_ZERO_POINT, band_of, flux_njy, programid_of
from skydiff.broker.alert import Alert
from skydiff.objects.places import covering
from skydiff.objects.point import COLUMNS, Point
from skydiff.objects.table import write_lightcurve
from skydiff.site import Site
from skydiff.web.formats import inert
from skydiff.web.tokens import NotFoundError, User


def recorded_curve(
    conn: psycopg.Connection, ra: float, dec: float, *, limit: int, until_mjd: float = 1e9
) -> list[Point]:
    """Candidates, and the limits of the images that have none. It reads no pixels."""
    return [
        Point(
            **{key: row[key] for key in ("mjd", "flux", "flux_err", "zero_point")},
            filter=row["filter"] or "",
            is_good=row["is_good"] and row["is_real"] is not False,
            recorded_limit_mag=row["limiting_mag"],
        )
        for row in reversed(covering(conn, ra, dec, limit=limit, until_mjd=until_mjd))
    ]


@lru_cache(maxsize=64)
def _kept_curve(*key: object) -> list[list[Point]]:
    """Empty, until the curve of this key has been measured."""
    return []


def forced_curve(site: Site, conn: psycopg.Connection, ra: float, dec: float) -> list[Point]:
    """Measured once for an object's page and its downloads, and again when the differences there change."""
    from skydiff.objects.lightcurve import site_lightcurve

    images = tuple((row["id"], row["difference_path"]) for row in covering(conn, ra, dec))
    if not (kept := _kept_curve(site, ra, dec, images)):
        kept.append(site_lightcurve(site, conn, ra, dec))
    return kept[0]


def alert_curve(alert: Alert, user: User) -> list[Point]:
    """All that is stored of the object, in nJy. Where there is forced photometry, it replaces an upper limit."""
    points: dict[tuple[float, str], Point] = {}
    for source, series in (("alert", alert.photometry.history), ("forced", alert.photometry.forced)):
        for point in series:
            if user.sees(programid_of(point)) and (measured := flux_njy(point)) and math.isfinite(measured[1]):
                (flux, error), mjd, band = measured, point["jd"] - MJD_ZERO, band_of(point)
                key = round(mjd, 4), band
                if key not in points or points[key].flux is None:
                    flux = flux if flux is not None and math.isfinite(flux) else None
                    points[key] = Point(
                        mjd=mjd, filter=band, flux=flux, flux_err=error, zero_point=NJY_ZERO_POINT, source=source
                    )
    return [points[key] for key in sorted(points)]


def absolute(point: Point) -> Point:
    """The point with the size of its change, so that a fading source has a magnitude too."""
    return replace(point, flux=abs(point.flux)) if point.flux else point


def as_csv(points: Sequence[Point]) -> str:
    file = io.StringIO()
    csv.writer(file).writerows([COLUMNS, *(map(inert, point.as_row().values()) for point in points)])
    return file.getvalue()


def as_ecsv(points: Sequence[Point], title: str) -> bytes:
    if not points:
        raise NotFoundError(f"{title} has no photometry")
    with tempfile.TemporaryDirectory() as folder:
        write_lightcurve(points, path := Path(folder, "curve.ecsv"), title=title)
        return path.read_bytes()
