"""An observing schedule, from which rules make ensembles before the frames arrive."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg

from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import Profile
from skydiff.cameras.times import parse_time
from skydiff.errors import InputError
from skydiff.io.tables import find_column, open_table

MAX_ROWS = 200_000
FIRST_MJD = 55_000  # 2009; a spreadsheet's count of days stays below this until 2050
COLUMNS = {
    "time": ("time", "utc", "date_obs", "start", "planned_at", "datetime", "date", "mjd", "jd"),
    "kind": ("kind", "type", "imagetyp", "imgtyp"),
    "field": ("field", "field_id", "target", "object"),
    "filter": ("filter", "band"),
    "exposure_s": ("exposure_s", "exptime", "exposure"),
}
_SCIENCE_WORDS = ("", "science", "object", "light")


def _text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _planned(cells: dict[str, Any], profile: Profile) -> dict[str, Any]:
    word = _text(cells.get("kind")).lower()
    kinds = {"science": _SCIENCE_WORDS, "bias": profile.kinds.bias, "dark": profile.kinds.dark}
    kind = next((name for name, words in (kinds | {"flat": profile.kinds.flat}).items() if word in words), None)
    if kind is None:
        raise InputError(f"the kind {word!r} is not science, bias, dark or flat")
    time = cells["time"]
    if time is None:
        raise InputError("it has no time")
    if isinstance(time, int | float) and time < FIRST_MJD:
        raise InputError(f"the time {time:g} is too early for an MJD; if it is a spreadsheet's, save it as a date")
    at = parse_time(time.isoformat() if hasattr(time, "isoformat") else time, date_order=profile.time.date_order)
    field, band = _text(cells.get("field")), _text(cells.get("filter"))
    if kind == "science" and not field:
        raise InputError("a science exposure needs a field")
    band = profile.filter_names.get(band, band)
    if band not in profile.filters:
        band = next((known for known in profile.filters if known.lower() == band.lower()), band)
    try:
        exposure_s = float(seconds) if (seconds := _text(cells.get("exposure_s"))) else None
    except ValueError as error:
        raise InputError(f"the exposure time {seconds!r} is not a number") from error
    return {
        "camera": profile.name,
        "kind": kind,
        "field": field if kind == "science" else None,
        "filter": band or None if kind in ("science", "flat") else None,
        "exposure_s": exposure_s,
        "planned_at": at,
        "night": night_of(at, profile),
    }


def read_schedule(path: Path, profile: Profile) -> list[dict[str, Any]]:
    opened = open_table(path)
    columns = {key: name for key, names in COLUMNS.items() if (name := find_column(opened.schema, *names))}
    if "time" not in columns:
        raise InputError(f"{path}: has no column 'time'; it has {', '.join(opened.schema.names)}")
    planned: list[dict[str, Any]] = []
    for batch in opened.batches():
        if len(planned) + len(batch) > MAX_ROWS:
            raise InputError(f"{path}: has more than {MAX_ROWS:,} exposures")
        for row in batch.to_pylist():
            try:
                planned.append(_planned({key: row[name] for key, name in columns.items()}, profile))
            except InputError as error:
                raise InputError(f"{path}: exposure {len(planned) + 1}: {error}") from error
    return planned


def store_schedule(conn: psycopg.Connection, planned: list[dict[str, Any]], *, wait_hours: float) -> int:
    """Add planned exposures, and return how many are new. Each is waited for until `wait_hours` past its time."""
    now, wait = datetime.now(UTC), timedelta(hours=wait_hours)
    with conn.transaction(), conn.cursor() as cursor:
        cursor.executemany(
            """INSERT INTO planned_exposures (camera, kind, field, filter, exposure_s, planned_at, night, expires_at)
               VALUES (%(camera)s, %(kind)s, %(field)s, %(filter)s, %(exposure_s)s, %(planned_at)s, %(night)s, %(end)s)
               ON CONFLICT DO NOTHING""",
            [row | {"end": max(row["planned_at"], now) + wait} for row in planned],
        )
        return max(cursor.rowcount, 0)
