"""Why is there nothing here? What became of a position in each image that covers it."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

import psycopg

from skydiff import db
from skydiff.catalogs.verdicts import KNOWN
from skydiff.console import progress
from skydiff.errors import InputError
from skydiff.imaging.candidates import VETOES
from skydiff.imaging.flags import UNUSABLE, Flag, flag_names
from skydiff.objects.places import NEARBY, covering
from skydiff.objects.point import Point
from skydiff.plots.units import counted
from skydiff.site import Site

type Outcome = Literal[
    "rejected", "failed", "waiting", "pending", "masked", "below_threshold", "missed", "not_detected", "vetoed",
    "bogus", "known", "found",
]  # fmt: skip
type Row = dict[str, Any]

RADIUS_ARCSEC, LIMIT = 2.0, 100
USUAL_THRESHOLD = 5.0
# How far from its pointing a frame is taken to reach, until one has been solved.
USUAL_REACH_DEG = 2.0
_UNSUBTRACTED: dict[str, Outcome] = {"rejected": "rejected", "failed": "failed", "waiting": "waiting"}
_FLAG_WORDS = {
    "no_data": "no data", "no_reference": "no reference", "bad_pixel": "a bad pixel", "saturated": "saturation",
    "bleed": "a bleed trail", "cosmic_ray": "a cosmic ray", "streak": "a streak", "edge": "the image's edge",
    "dipole": "a dipole", "negative_on_empty": "fading where the reference is empty", "halo": "a star's halo",
    "residual": "a bright source's residual", "misshapen": "a shape unlike the PSF", "low_snr": "too low a S/N",
    "unseen": "no light in the science image", "reference_defect": "a defect of the reference",
}  # fmt: skip

_FRAME = "f.id AS frame_id, f.name AS frame, f.night, f.mjd, f.filter"
_TONIGHT = "(%(night)s::date IS NULL OR f.night = %(night)s)"
_SOLVED = f"""
    SELECT {_FRAME}, c.ccd, c.state, c.step, coalesce(c.reason, f.reason) AS reason, true AS is_certain
    FROM frame_ccds c JOIN frames f ON f.id = c.frame_id
    WHERE c.state <> 'done' AND {NEARBY.format("c")} AND sky_covers(c.corners, %(ra)s, %(dec)s) AND {_TONIGHT}
      AND NOT EXISTS (SELECT FROM subtractions s WHERE (s.frame_id, s.ccd) = (c.frame_id, c.ccd) AND is_current)
    ORDER BY f.mjd DESC LIMIT %(limit)s"""
_SETTINGS = """
    SELECT id, summary -> 'threshold' AS threshold, summary -> 'threshold_on_hosts' AS threshold_on_hosts,
           summary -> 'settings' -> 'min_real_bogus' AS min_real_bogus
    FROM subtractions WHERE id = ANY (%s)"""
_REACH = """
    SELECT max(sky_separation_arcsec(f.ra, f."dec", c.ra, c."dec") / 3600 + c.radius_deg)
    FROM (SELECT * FROM frame_ccds WHERE ra IS NOT NULL ORDER BY frame_id DESC LIMIT 200) c
    JOIN frames f ON f.id = c.frame_id"""
# A frame whose CCD here has no solution is placed by its pointing, or by its field if other visits cover the place.
_UNSOLVED = f"""
    WITH solved AS MATERIALIZED (
        SELECT c.frame_id, c.ccd, c.corners FROM frame_ccds c WHERE {NEARBY.format("c")}),
    usual AS MATERIALIZED (
        SELECT f.field, s.ccd FROM (SELECT * FROM solved ORDER BY frame_id DESC LIMIT 200) s
        JOIN frames f ON f.id = s.frame_id WHERE sky_covers(s.corners, %(ra)s, %(dec)s) GROUP BY 1, 2)
    SELECT {_FRAME}, coalesce(c.state, f.state) AS state, c.step, coalesce(c.reason, f.reason) AS reason,
           CASE WHEN c.is_usual OR c.others = 1 THEN c.ccd END AS ccd, false AS is_certain
    FROM frames f LEFT JOIN LATERAL (
        SELECT *, (f.field, ccd) IN (SELECT * FROM usual) AS is_usual, count(*) OVER () AS others FROM frame_ccds
        WHERE frame_id = f.id AND corners IS NULL AND state <> 'done' ORDER BY is_usual DESC NULLS LAST, ccd LIMIT 1
    ) c ON true
    WHERE f.state IN ('rejected', 'failed', 'partial', 'waiting', 'queued', 'running') AND {_TONIGHT}
      AND (c.ccd IS NOT NULL OR f.state = 'rejected')
      AND coalesce(sky_separation_arcsec(f.ra, f."dec", %(ra)s, %(dec)s) <= 3600 * %(reach)s,
                   f.field IN (SELECT field FROM usual))
      AND NOT EXISTS (SELECT FROM solved WHERE frame_id = f.id AND sky_covers(corners, %(ra)s, %(dec)s))
    ORDER BY f.mjd DESC LIMIT %(limit)s"""


@dataclass(kw_only=True)
class Finding:
    outcome: Outcome
    why: str
    night: date
    mjd: float | None
    filter: str | None
    frame: str | None  # None for a nightly stack
    frame_id: int | None
    ccd: int | None
    is_certain: bool = True  # false if the image has no solution, and only its pointing says that it covers the place
    flux: float | None = None  # in the reference's counts
    flux_err: float | None = None
    snr: float | None = None
    mag: float | None = None
    limit_mag: float | None = None
    real_bogus: float | None = None
    flags: list[str] = field(default_factory=list)
    subtraction_id: int | None = None
    candidate_id: int | None = None
    object: str | None = None


@dataclass
class Explanation:
    ra: float
    dec: float
    summary: str
    images: list[Finding]


def _words(flags: int) -> str:
    return ", ".join(_FLAG_WORDS.get(name, name) for name in flag_names(flags))


def _thresholds(settings: Row, sign: float) -> tuple[float, float, str]:
    """The least threshold, that of empty sky, and both in words. Only a brightening gets the lower one of a host."""
    sky = settings["threshold"] or USUAL_THRESHOLD
    least = settings["threshold_on_hosts"] or sky if sign > 0 else sky
    return least, sky, f"{sky:.2f}" + f" ({least:.2f} on a galaxy or star)" * (round(least, 2) < round(sky, 2))


def _of_candidate(row: Row, settings: Row) -> tuple[Outcome, str]:
    score, flags, least_score = row["real_bogus"], row["flags"], settings["min_real_bogus"]
    if row["is_real"]:
        if row["verdict"] in KNOWN:
            return "known", f"Detected, and matched to a known object: {row['verdict_reason'] or row['verdict']}"
        return "found", f"Detected{' as fading' * (row['flux'] < 0)} and scored real ({score:.2f})"
    vetoes = flags & (VETOES | Flag.SATURATED | Flag.COSMIC_RAY)
    if vetoes == Flag.LOW_SNR:
        words = _thresholds(settings, row["flux"])[2]
        return "below_threshold", f"A peak was recorded, but its significance is below the threshold of {words}"
    if vetoes:
        return "vetoed", f"Detected, but vetoed for {_words(vetoes)}"
    if least_score is not None and score >= least_score:
        return "vetoed", f"Detected, but vetoed for {_words(flags) or 'unusable pixels'}"
    needed = "" if least_score is None else f", and {least_score:.2f} is needed"
    return "bogus", f"Detected, but scored bogus: {score:.2f}{needed}"


def _of_pixels(point: Point, settings: Row, radius_arcsec: float) -> tuple[Outcome, str]:
    if point.snr is None:
        return "masked", f"The pixels are masked: {_words(point.flags) or 'no usable data'}"
    flagged = f"; flagged for {_words(point.flags)}" if point.flags else ""
    least, on_sky, words = _thresholds(settings, point.snr)
    if abs(point.snr) < on_sky:
        how = "below" if abs(point.snr) < least else "marginal, and no peak passed"
        return "below_threshold", f"Forced S/N {point.snr:z.1f}, {how} the threshold of {words}{flagged}"
    if point.flags & UNUSABLE:
        return "masked", f"Forced S/N {point.snr:.1f}, on pixels masked for {_words(point.flags & UNUSABLE)}"
    return "missed", f'Forced S/N {point.snr:.1f}, but no peak was recorded within {radius_arcsec:g}"{flagged}'


def _subtracted(
    site: Site, row: Row, settings: Row, sky: tuple[float, float], radius_arcsec: float, *, measure: bool
) -> Finding:
    point = Point(
        mjd=row["mjd"], filter="", flux=row["flux"], flux_err=row["flux_err"], zero_point=row["zero_point"],
        flags=row["flags"] or 0, recorded_limit_mag=row["limiting_mag"],
    )  # fmt: skip
    outcome: Outcome = "not_detected"
    if row["candidate_id"]:
        outcome, why = _of_candidate(row, settings)
    elif not measure:
        why = "No candidate here; measuring the pixels"
    elif not row["difference_path"]:
        why = "No candidate here, and the difference's pixels are no longer kept"
    else:
        from skydiff.objects.lightcurve import forced_point

        try:
            point = forced_point(site.root / row["difference_path"], sky=sky, mjd=row["mjd"], filter="")
            outcome, why = _of_pixels(point, settings, radius_arcsec)
        except InputError as error:
            why = f"No candidate here, and the difference cannot be read: {str(error).rpartition(': ')[2]}"
    return Finding(
        outcome=outcome,
        why=why if row["is_good"] else f"{why}. The subtraction is poor: {row['reason']}",
        **{key: row[key] for key in ("night", "mjd", "filter", "frame", "frame_id", "ccd", "real_bogus", "object")},
        **{key: getattr(point, key) for key in ("flux", "flux_err", "snr", "limit_mag")},
        mag=row["mag"] if row["candidate_id"] else point.mag,
        flags=flag_names(point.flags),
        subtraction_id=row["id"],
        candidate_id=row["candidate_id"],
    )


def _unsubtracted(row: Row) -> Finding:
    state, step, reason = row.pop("state"), row.pop("step"), row.pop("reason")
    lead = {
        "rejected": "The frame was rejected",
        "failed": f"Failed{f' at {step}' if step else ''}",
        "waiting": "Waits",
    }
    why = lead.get(state, f"Not processed yet ({state})") + (f": {reason}" if reason else "")
    if not row["is_certain"]:
        why += ". It has no solution, so it may not cover this place"
    return Finding(outcome=_UNSUBTRACTED.get(state, "pending"), why=why, **row)


def _summary(images: list[Finding], night: date | None, *, has_more: bool) -> str:
    when = f" on the night of {night}" if night else ""
    if not images:
        return f"No image covers this place{when}."
    outcomes = [image.outcome for image in images]
    counts = ", ".join(f"{outcomes.count(name)} {name.replace('_', ' ')}" for name in dict.fromkeys(outcomes))
    return f"{'The newest ' if has_more else ''}{counted(len(images), 'image')} of this place{when}: {counts}."


def explain(
    site: Site,
    conn: psycopg.Connection,
    ra: float,
    dec: float,
    *,
    radius_arcsec: float = RADIUS_ARCSEC,
    night: date | None = None,
    limit: int = LIMIT,
    measure: bool = True,
    show_progress: bool = False,
) -> Explanation:
    """The newest images first. Without `measure` no pixels are read, so a place with no candidate is `not_detected`."""
    rows = covering(conn, ra, dec, limit=limit + 1, radius_arcsec=radius_arcsec, night=night, stacks=True)
    settings = {row["id"]: row for row in db.rows(conn, _SETTINGS, [[row["id"] for row in rows]])}
    images = [
        _subtracted(site, row, settings[row["id"]], (ra, dec), radius_arcsec, measure=measure)
        for row in (progress(rows, "Measuring") if show_progress else rows)
    ]
    reach_deg = db.value(conn, _REACH) or USUAL_REACH_DEG
    params = {"ra": ra, "dec": dec, "night": night, "limit": limit + 1, "reach": reach_deg}
    images += [_unsubtracted(row) for query in (_SOLVED, _UNSOLVED) for row in db.rows(conn, query, params)]
    images.sort(key=lambda image: (image.night, image.mjd or 0), reverse=True)
    return Explanation(ra, dec, _summary(images[:limit], night, has_more=len(images) > limit), images[:limit])
