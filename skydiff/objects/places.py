"""The differences that cover a place, each with the candidate found there."""

from datetime import date
from typing import Any

import psycopg

from skydiff import db
from skydiff.objects.naming import MATCH_ARCSEC

NEARBY = 'sky_box({0}.ra, {0}."dec", {0}.radius_deg) && sky_box(%(ra)s, %(dec)s, 0)'

# The exact test of a footprint is the dear part, so it runs after the sort and stops at the limit.
_COVERING = f"""
    SELECT s.*, f.name AS frame, c.id AS candidate_id, c.flux, c.flux_err, c.mag, c.real_bogus, c.is_real, c.flags,
           c.verdict, c.verdict_reason, (SELECT name FROM objects WHERE id = c.object_id) AS object
    FROM (
        SELECT * FROM (
            SELECT id, frame_id, ccd, night, mjd, filter, exposure_s, zero_point, limiting_mag, is_good, reason,
                   reference_id, difference_path, corners
            FROM subtractions s
            WHERE is_current AND {NEARBY.format("s")} AND (%(night)s::date IS NULL OR night = %(night)s)
              AND (%(stacks)s OR frame_id IS NOT NULL) AND mjd <= %(until_mjd)s
            ORDER BY mjd DESC, id DESC OFFSET 0) near
        WHERE sky_covers(corners, %(ra)s, %(dec)s) LIMIT %(limit)s) s
    LEFT JOIN frames f ON f.id = s.frame_id
    LEFT JOIN (
        SELECT DISTINCT ON (subtraction_id) c.*
        FROM sky_ranges(%(ra)s, %(dec)s, %(radius)s) JOIN candidates c ON sky_key BETWEEN low AND high
        WHERE is_current AND sky_separation_arcsec(c.ra, c."dec", %(ra)s, %(dec)s) <= %(radius)s
        ORDER BY subtraction_id, is_real DESC, abs(snr) DESC) c ON c.subtraction_id = s.id
    ORDER BY s.mjd DESC, s.id DESC"""


def covering(
    conn: psycopg.Connection,
    ra: float,
    dec: float,
    *,
    limit: int | None = None,
    radius_arcsec: float = MATCH_ARCSEC,
    night: date | None = None,
    stacks: bool = False,
    until_mjd: float = 1e9,
) -> list[dict[str, Any]]:
    """Newest first. With `stacks`, the nightly stacks are among them."""
    params = {"ra": ra, "dec": dec, "limit": limit, "radius": radius_arcsec, "night": night}
    return db.rows(conn, _COVERING, params | {"stacks": stacks, "until_mjd": until_mjd})
