"""Values as the pages write them."""

import math
from datetime import datetime, timedelta
from typing import Any

from skydiff.cameras.times import MJD_ZERO

UNKNOWN = "\N{EN DASH}"


def utc(time: datetime | float | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A time, or an MJD."""
    if time is None:
        return UNKNOWN
    try:
        moment = time if isinstance(time, datetime) else MJD_ZERO + timedelta(seconds=round(time * 86400))
        return moment.strftime(form)
    except OverflowError, ValueError:
        return UNKNOWN


def number(value: float | None, form: str = ".2f") -> str:
    return UNKNOWN if value is None or not math.isfinite(value) else format(value, form)


def cell(value: Any) -> str:
    """Whatever a catalogue, a header or a filter holds. Seven digits keep a position to a fraction of an arcsecond."""
    if isinstance(value, float):
        return number(value, ".8g" if abs(value) >= 100 else ".7g" if abs(value) >= 10 else ".4g")
    if isinstance(value, list):
        return ", ".join(map(cell, value)) or UNKNOWN
    return UNKNOWN if value is None or value == "" else str(value)


def inert(value: Any) -> Any:
    """A cell of a CSV file. Text from headers must not become a formula in a spreadsheet."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def flatten(value: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """Nested tables as dotted names."""
    if not isinstance(value, dict):
        return [(prefix, value)]
    return [pair for key, inner in value.items() for pair in flatten(inner, f"{prefix}.{key}" if prefix else str(key))]
