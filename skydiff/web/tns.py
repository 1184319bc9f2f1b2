"""A draft discovery report in the Transient Name Server's bulk format (TNS 2.0). Nothing here sends it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from skydiff.catalogs.verdicts import KNOWN
from skydiff.coordinates import format_position
from skydiff.errors import InputError
from skydiff.objects.point import LIMIT_SIGMA, Point
from skydiff.web.formats import utc
from skydiff.web.objects import Object
from skydiff.web.settings import TnsSettings

POSSIBLE_SUPERNOVA, OTHER_ARCHIVE = "1", "0"


@dataclass
class Draft:
    report: dict[str, Any]
    to_do: list[str]


def _text(value: object, form: str = "") -> str:
    return "" if value is None else format(value, form)


def draft_report(found: Object, points: Sequence[Point], settings: TnsSettings) -> Draft:
    """The first and the latest detection, and the last limit before them. Poor subtractions are left out."""
    usable = [point for point in points if point.is_good and point.mjd is not None]
    seen = [point for point in usable if point.mag is not None and (point.snr or 0) >= LIMIT_SIGMA]
    if not seen:
        raise InputError(f"{found.name} has no brightening of {LIMIT_SIGMA:g} sigma in a good subtraction to report")
    first, reported = seen[0], seen[:1] + seen[1:][-1:]
    limits = [point for point in usable[: usable.index(first)] if not point.detected and point.limit_mag is not None]
    # The site's instrument and filter ids say nothing of another survey's.
    own = settings if found.survey == "skydiff" else TnsSettings()

    def observation(point: Point) -> dict[str, str]:
        return {
            "obsdate": utc(point.mjd),
            "limiting_flux": _text(point.limit_mag, ".2f"),
            "flux_unitid": str(own.flux_unitid),
            "filterid": _text(own.filterids.get(point.filter)),
            "instrumentid": _text(own.instrumentid),
        }

    ra, dec = format_position(found.ra, found.dec).split()
    archival = {"archiveid": OTHER_ARCHIVE, "archival_remarks": "Not in the survey's reference image."}
    entry = {
        "ra": {"value": ra},
        "dec": {"value": dec},
        "reporting_groupid": _text(settings.reporting_groupid),
        "data_source_groupid": _text(own.data_source_groupid or own.reporting_groupid),
        "reporter": settings.reporter,
        "discovery_datetime": utc(first.mjd),
        "at_type": POSSIBLE_SUPERNOVA,
        "host_name": (found.host or {}).get("name") or "",
        "internal_name": found.name,
        "non_detection": observation(limits[-1]) if limits else archival,
        "photometry": {
            str(number): observation(point)
            | {"flux": _text(point.mag, ".2f"), "flux_error": _text(point.mag_err, ".2f")}
            for number, point in enumerate(reported)
        },
    }
    blank = [name for name in ("reporter", "reporting_groupid", "data_source_groupid") if not entry[name]]
    blank += ["instrumentid"] * (own.instrumentid is None)
    bands = dict.fromkeys(point.filter for point in reported + limits[-1:])
    blank += [f"the filterid of {band or 'no filter'}" for band in bands if band not in own.filterids]
    to_do = [f"Fill in {', '.join(blank)}. [web.tns] keeps this site's own."] * bool(blank)
    if not limits:
        to_do.append("No earlier image gives a limit, so the draft cites the reference. Check that it shows nothing.")
    if len(seen) == 1:
        to_do.append("There is only one detection, so this may be a moving object.")
    known = [card for card in found.detections if card.verdict in KNOWN]
    to_do += [f"This may be a known object: {card.verdict_reason}." for card in known[:1]]
    return Draft({"at_report": {"0": entry}}, to_do)
