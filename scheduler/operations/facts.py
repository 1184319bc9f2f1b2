"""What a night's report says, as plain data."""

from datetime import date

import psycopg

from skydiff import db
from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import site_profile
from skydiff.catalogs.verdicts import KNOWN
from skydiff.plots.nights import Nights, Row, night_summary
from skydiff.plots.timing import timing_report
from skydiff.site import Site

MAX_ROWS, BEST = 20, 12
TROUBLES = """
    SELECT * FROM (
        SELECT state, reason, count(*) AS frames, (array_agg(name ORDER BY id))[:2] AS examples
        FROM frames WHERE night = %(night)s AND state IN ('failed', 'partial', 'waiting', 'rejected') GROUP BY 1, 2
        UNION ALL
        SELECT 'poor', s.reason, count(DISTINCT f.id), (array_agg(DISTINCT f.name))[:2]
        FROM subtractions s JOIN frames f ON f.id = s.frame_id
        WHERE s.night = %(night)s AND is_current AND NOT is_good GROUP BY 2) t
    ORDER BY array_position('{failed, partial, waiting, rejected, poor}', state), frames DESC, reason"""
REAL = "FROM candidates WHERE night = %(night)s AND is_current AND is_real AND frame_id IS NOT NULL"
VERDICTS = f"SELECT coalesce(verdict, 'unknown'), count(*) {REAL} GROUP BY 1 ORDER BY 2 DESC, 1"
BEST_OBJECTS = f"""
    SELECT c.*, o.name FROM (
        SELECT DISTINCT ON (coalesce(object_id, -id)) id, object_id, ra, "dec", mag, filter, field, snr, real_bogus,
               verdict, verdict_reason, count(*) OVER (PARTITION BY coalesce(object_id, -id)) AS detections
        {REAL} AND flux > 0 AND coalesce(verdict, '') <> ALL (%(known)s)
        ORDER BY coalesce(object_id, -id), real_bogus DESC, snr DESC) c
    LEFT JOIN objects o ON o.id = c.object_id
    ORDER BY detections > 1 DESC, real_bogus DESC, snr DESC LIMIT %(best)s"""
STACKS = """
    SELECT count(*) AS ccds, count(DISTINCT field) AS fields, coalesce(sum(n_real), 0) AS real,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY limiting_mag) AS limiting_mag,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY (summary ->> 'gain_mag')::float8) AS gain_mag
    FROM subtractions WHERE night = %(night)s AND is_current AND frame_id IS NULL"""


def _alarms(site: Site, conn: psycopg.Connection, night: date) -> list[Row]:
    near = "SELECT * FROM alarms WHERE raised_at::date BETWEEN %(night)s - 1 AND %(night)s + 2 ORDER BY raised_at"
    profile = site_profile(site)
    return [row for row in db.rows(conn, near, {"night": night}) if night_of(row["raised_at"], profile) == night]


def night_facts(site: Site, data: Nights) -> Row:
    conn, night = data.conn, data.first
    params = {"night": night, "known": KNOWN, "best": BEST}
    troubles = db.rows(conn, TROUBLES, params)
    return night_summary(conn, night) | {
        "site": site.root.name,
        "troubles": troubles[:MAX_ROWS],
        "more_troubles": len(troubles[MAX_ROWS:]),
        "alarms": _alarms(site, conn, night)[:MAX_ROWS],
        "verdicts": dict(conn.execute(VERDICTS, params).fetchall()),
        "best": db.rows(conn, BEST_OBJECTS, params),
        "stacked": db.rows(conn, STACKS, params)[0],
        "timing": timing_report(data),
        "closing": db.value(conn, "SELECT steps FROM night_closings WHERE night = %s", [night]) or [],
    }
