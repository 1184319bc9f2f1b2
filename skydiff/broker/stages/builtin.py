"""The properties that every site has. Those of CA, LA and IM are read from a Case, and the others from a Unit."""

import math
from collections.abc import Callable
from typing import Any

from skydiff.alerts.photometry import MAGS_PER_RELATIVE_FLUX, Point, band_of, is_magnitude, is_positive, programid_of
from skydiff.broker.features import COLOUR_SPAN_DAYS
from skydiff.broker.filters.documents import galactic
from skydiff.broker.stages.properties import Property
from skydiff.broker.stages.state import Case, Unit

NO_VALUE = -999
MIN_REDSHIFT = 0.002  # below it, a galaxy's own motion swamps the Hubble flow
MPC_PER_REDSHIFT = 299_792.458 / 70


def base(key: str, kind: type, doc: str, read: Callable[[Any], Any]) -> Property:
    return Property(key, kind, doc, read=read)


def rule(key: str, doc: str, needs: str, derive: Callable[..., Any]) -> Property:
    return Property(key, float, doc, tuple(needs.split()), derive=derive)


def packet(*names: str) -> Callable[[Case], Any]:
    """The first of these fields that has a value."""

    def read(case: Case) -> Any:
        for name in names:
            if (value := case.candidate.get(name)) not in (None, NO_VALUE, "null", ""):
                return value
        return None

    return read


def column(*names: str, number: bool = True) -> Callable[[Unit], Any]:
    def read(unit: Unit) -> Any:
        value = unit.astro_object.column(*names) if unit.astro_object else None
        if value is None or not number:
            return None if value is None else str(value)
        return value if isinstance(value, int | float) else None

    return read


def real_bogus(case: Case) -> float | None:
    own = packet("drb", "reliability")(case)
    return case.alert.classifications.get("real_bogus", packet("rb")(case)) if own is None else own


def asteroid_name(case: Case) -> str | None:
    name = packet("ssnamenr", "ssObjectId")(case)
    return str(name) if name else None


def latest(band: str) -> Callable[[Case], float | None]:
    def read(case: Case) -> float | None:
        since = case.candidate["jd"] - COLOUR_SPAN_DAYS
        recent = (point for point in reversed(case.brightenings) if point["jd"] >= since and band_of(point) == band)
        return next((point["magpsf"] for point in recent), None)

    return read


def first_time(case: Case) -> float:
    """The packet's `jdstarthist` reaches further back than its history does."""
    start = packet("jdstarthist")(case)
    return min(case.detections[0]["jd"], start if start and start > 0 else math.inf)


def last_limit(name: str) -> Callable[[Case], float | None]:
    def read(case: Case) -> float | None:
        first = case.detections[0]["jd"]
        limits: list[Point] = [p for p in case.view.earlier if p["jd"] < first and is_magnitude(p.get("diffmaglim"))]
        return limits[-1][name] if limits else None

    return read


def context(name: str) -> Callable[[Case], Any]:
    return lambda case: case.alert.extra.get("context", {}).get(name)


def redshift(unit: Unit) -> float | None:
    """Beside a column `i`, `z` is a magnitude."""
    has_bands = unit.astro_object is not None and {"i", "I"} & unit.astro_object.row.keys()
    return column("redshift", "z_cmb", "z_helio", *(() if has_bands else ("z",)))(unit)


def distance_mpc(unit: Unit) -> float | None:
    """A stated distance, else the one that the cross-match worked with, else Hubble's law."""
    stated, offset_kpc = column("distmpc", "distance_mpc")(unit), column("distance_kpc")(unit)
    if stated and stated > 0:
        return stated
    if offset_kpc and (arcsec := column("separation_arcsec")(unit)):
        angular = offset_kpc / 1000 / math.radians(arcsec / 3600)
        return angular * (1 + (redshift(unit) or angular / MPC_PER_REDSHIFT)) ** 2
    return z * MPC_PER_REDSHIFT if (z := redshift(unit)) and z > MIN_REDSHIFT else None


def offset_kpc(unit: Unit) -> float | None:
    known, arcsec, mpc = column("distance_kpc")(unit), column("separation_arcsec")(unit), distance_mpc(unit)
    if known is not None or arcsec is None or mpc is None or unit.hidden("ES"):
        return known
    return 1000 * mpc * math.radians(arcsec / 3600)


PROPERTIES = [
    base("CA.Candid", int, "The alert's id", lambda case: case.alert.candid),
    base("CA.Survey", str, "ztf, lsst or skydiff", lambda case: case.alert.survey),
    base("CA.Time", float, "JD", packet("jd")),
    base("CA.RA", float, "Degrees", packet("ra")),
    base("CA.Decl", float, "Degrees", packet("dec")),
    base("CA.Band", str, "The filter's letter", lambda case: band_of(case.candidate) or None),
    base("CA.Magnitude", float, "Of the difference flux", packet("magpsf")),
    base("CA.MagnitudeError", float, "Its error", packet("sigmapsf")),
    base("CA.Positive", bool, "Brighter than in the reference", lambda case: is_positive(case.candidate)),
    base("CA.RealBogus", float, "The survey's deep score, else the site's forest's, else rb", real_bogus),
    base("CA.StarScore", float, "Of the nearest Pan-STARRS source; 1 is a star", packet("sgscore1")),
    base("CA.StarSeparation", float, "Arcseconds to that source", packet("distpsnr1")),
    base("CA.AsteroidName", str, "The nearest known asteroid", asteroid_name),
    base("CA.AsteroidSeparation", float, "Arcseconds to it", packet("ssdistnr")),
    base("CA.Verdict", str, "By the site's catalogues and orbits: asteroid, variable, agn...", context("verdict")),
    base("CA.VerdictReason", str, "One sentence on that", context("reason")),
    rule("CA.SNR", "Signal to noise", "CA.MagnitudeError", lambda error: MAGS_PER_RELATIVE_FLUX / error),
    rule("CA.GalacticLatitude", "Degrees", "CA.RA CA.Decl", lambda ra, dec: galactic(ra, dec)[1]),
    rule("CA.GMinusR", "Colour", "LA.GMagnitude LA.RMagnitude", lambda g, r: g - r),
    base("LA.ObjectId", str, "The object's name", lambda case: case.alert.object_id),
    base("LA.Detections", int, "Of either sign, with this one", lambda case: len(case.detections)),
    base(
        "LA.NegativeDetections",
        int,
        "Those fainter than the reference",
        lambda case: sum(not is_positive(point) for point in case.detections),
    ),
    base("LA.FirstTime", float, "JD of the first detection", first_time),
    base("LA.LastLimitTime", float, "JD of the last upper limit before the first detection", last_limit("jd")),
    base("LA.LastLimitMagnitude", float, "That limit", last_limit("diffmaglim")),
    base("LA.GMagnitude", float, f"The latest in g, if at most {COLOUR_SPAN_DAYS} days old", latest("g")),
    base("LA.RMagnitude", float, "The same in r", latest("r")),
    rule("LA.Age", "Days since the first detection", "CA.Time LA.FirstTime", lambda now, first: now - first),
    base("IM.Id", int, "The processed image, or Rubin's visit", packet("pid", "visit")),
    base("IM.Time", float, "JD", packet("jd")),
    base("IM.Band", str, "The filter's letter", lambda case: band_of(case.candidate) or None),
    base("IM.Field", int, "The survey's field", packet("field")),
    base("IM.Detector", int, "The CCD or readout channel", packet("rcid", "detector")),
    base("IM.ExposureTime", float, "Seconds", packet("exptime")),
    base("IM.LimitingMagnitude", float, "At five sigma", packet("diffmaglim")),
    base("IM.ZeroPoint", float, "Of the science image", packet("magzpsci")),
    base("IM.Programme", int, "1 is public", lambda case: programid_of(case.candidate)),
    base("AR.Number", int, "1 for the alert's first replica", lambda unit: unit.number),
    base("AR.HasAstroObject", bool, "Whether AO is visible", lambda unit: unit.astro_object is not None),
    base("AR.Separation", float, "Arcseconds from the alert to the object", column("separation_arcsec")),
    rule("AR.Redshift", "The object's, unless a stage assigns another", "AO.Redshift", lambda redshift: redshift),
    rule(
        "AR.AbsoluteMagnitude",
        "Of the alert, were it in this galaxy; no extinction",
        "CA.Magnitude ES.DistanceMpc",
        lambda mag, mpc: mag - 5 * math.log10(mpc) - 25,
    ),
    base("AR.OffsetKpc", float, "Projected distance from the galaxy's centre", offset_kpc),
    base("AO.kind", str, "'extended source' or 'point source'", lambda unit: unit.astro_object.kind),
    base("AO.Catalog", str, "The catalogue's name", lambda unit: unit.astro_object.catalog),
    base("AO.Category", str, "star, variable, agn, galaxy or other", lambda unit: unit.astro_object.category),
    base(
        "AO.Name",
        str,
        "The object's name or id",
        column("name", "designation", "objname", "source_id", "id", "_id", number=False),
    ),
    base("AO.RA", float, "Degrees", column("ra")),
    base("AO.Decl", float, "Degrees", column("dec")),
    base("AO.Magnitude", float, "The catalogue's", column("mag", "phot_g_mean_mag")),
    base("AO.Redshift", float, "The catalogue's", redshift),
    base("ES.DistanceMpc", float, "The catalogue's, else from the redshift", distance_mpc),
    base("ES.Redshift", float, "The catalogue's", redshift),
    base("PS.Parallax", float, "Milliarcseconds", column("parallax", "plx")),
    base("PS.ProperMotionRA", float, "Milliarcseconds a year", column("pmra")),
    base("PS.ProperMotionDecl", float, "Milliarcseconds a year", column("pmdec")),
    base(
        "CB.Replicas",
        int,
        "How many were not diverted",
        lambda unit: sum(m.level == "replica" and not m.diverted for m in unit.members),
    ),
    base("CB.ExternalAlerts", int, "How many it has", lambda unit: sum(m.level == "external" for m in unit.members)),
    base("EA.Source", str, "The telescope or service", lambda unit: unit.external.source),
    base("EA.Name", str, "The event's name", lambda unit: unit.external.name),
    base("EA.Time", float, "JD", lambda unit: unit.external.jd),
    base("EA.RA", float, "Degrees", lambda unit: unit.external.ra),
    base("EA.Decl", float, "Degrees", lambda unit: unit.external.dec),
    base("EA.Radius", float, "Arcseconds within which it lies", lambda unit: unit.external.radius_arcsec),
]
