"""Type operators and conversions, and the parts of a date."""

import json
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, time, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from skydiff.broker.filters.mongo.operators.registry import ABSENT, operator
from skydiff.broker.filters.mongo.values import (
    CHARACTERS_PER_STEP,
    CONTAINERS,
    EPOCH,
    INT32,
    INT64,
    MILLISECOND,
    NULLS,
    NUMBERS,
    TYPE_CODES,
    EvaluationError,
    milliseconds,
    spend,
    truthy,
    type_name,
    wrong_type,
)

INTEGER = re.compile(r"[-+]?[0-9]+")
DOUBLE = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE)
OFFSET = re.compile(r"[-+][0-9]{2}(:?[0-9]{2})?")
NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


@operator("$type")
def type_of(value: Any) -> Any:
    return type_name(value)


@operator("$isNumber")
def is_number(value: Any) -> bool:
    return type(value) in NUMBERS


def to_double(value: Any) -> float:
    if type(value) is datetime:
        return float(milliseconds(value))
    if type(value) is str and DOUBLE.fullmatch(value) and (math.isfinite(float(value)) or value[-1].isalpha()):
        return float(value)
    if type(value) in (int, float, bool):
        return float(value)
    raise ValueError


def to_long(value: Any, allowed: range = INT64) -> int:
    if type(value) is datetime and allowed is INT64:
        return milliseconds(value)
    if (type(value) in (int, float, bool) or (type(value) is str and INTEGER.fullmatch(value))) and (
        int(value) in allowed
    ):
        return int(value)
    raise ValueError


def to_string(value: Any) -> str:
    if type(value) is float:
        return NOT_FINITE.get(repr(value), repr(value).removesuffix(".0"))
    if type(value) is datetime:
        return value.isoformat(timespec="milliseconds") + "Z"
    if type(value) is bool:
        return str(value).lower()
    if type(value) in (str, int):
        return str(value)
    if type(value) in CONTAINERS:
        return as_json(value)
    raise ValueError


def as_json(value: Any) -> str:
    kind = type(value)
    spend(10 + len(value) if kind in (str, list, dict) else 10)
    if kind is list:
        return f"[{','.join(map(as_json, value))}]"
    if kind is dict:
        return f"{{{','.join(f'{as_json(name)}:{as_json(item)}' for name, item in value.items())}}}"
    if kind in (int, bool) or (kind is float and math.isfinite(value)):
        return to_string(value)
    return json.dumps(value and to_string(value), ensure_ascii=False)


def to_date(value: Any) -> datetime:
    if type(value) is str:
        value = datetime.fromisoformat(value)
        value = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
    return EPOCH + to_long(value if type(value) is not bool else None) * MILLISECOND


CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    "double": to_double,
    "decimal": to_double,
    "long": to_long,
    "int": lambda value: to_long(value, INT32),
    "string": to_string,
    "bool": truthy,
    "date": to_date,
}


@operator("$convert")
def convert(*, input: Any, to: Any, on_error: Any = ABSENT, on_null: Any = None) -> Any:
    to = to.get("type") if type(to) is dict else to
    target = TYPE_CODES.get(to) if type(to) in NUMBERS else to
    if type(to) not in NULLS and target not in TYPE_CODES.values():
        raise EvaluationError("needs the name or number of a type")
    if type(input) in NULLS:
        return on_null
    if type(to) in NULLS:
        return None
    if type(input) is str:
        spend(len(input) // CHARACTERS_PER_STEP)
    try:
        return input if target == type_name(input) else CONVERTERS[target](input)
    except ValueError, OverflowError, KeyError:
        if on_error is not ABSENT:
            return on_error
        shown = repr(input)[:40] if type(input) in (str, int, float) else type_name(input)
        raise EvaluationError(f"cannot convert {shown} to {target}") from None


def shorthand(target: str) -> None:
    @operator(f"$to{target.capitalize()}")
    def apply(value: Any) -> Any:
        return convert(input=value, to=target)


@lru_cache(maxsize=1024)
def time_zone(name: str) -> tzinfo | None:
    try:
        return time.fromisoformat(f"00:00{name}").tzinfo if OFFSET.fullmatch(name) else ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise EvaluationError(f"{name[:100]!r} is not a time zone, such as 'America/Santiago' or '-04:00'") from None


def local_time(date: Any, zone: Any) -> Any:
    """What clocks show in a time zone. Whatever is not a date is left for the operator to judge."""
    if type(zone) in NULLS:
        return None
    if type(zone) is not str:
        raise wrong_type("a string as the time zone", zone)
    return date.replace(tzinfo=UTC).astimezone(time_zone(zone)) if type(date) is datetime else date


def date_part(name: str, part: Callable[[datetime], int]) -> None:
    @operator(name)
    def apply(date: Any) -> Any:
        if type(date) in NULLS:
            return None
        if type(date) is not datetime:
            raise wrong_type("a date", date)
        return part(date)


DATE_PARTS: dict[str, Callable[[datetime], int]] = {
    "$year": lambda date: date.year,
    "$month": lambda date: date.month,
    "$dayOfMonth": lambda date: date.day,
    "$dayOfYear": lambda date: date.timetuple().tm_yday,
    "$dayOfWeek": lambda date: date.isoweekday() % 7 + 1,
    "$hour": lambda date: date.hour,
    "$minute": lambda date: date.minute,
    "$second": lambda date: date.second,
    "$millisecond": lambda date: date.microsecond // 1000,
}
for _target in CONVERTERS:
    shorthand(_target)
for _name, _part in DATE_PARTS.items():
    date_part(_name, _part)
