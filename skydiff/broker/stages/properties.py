"""Properties: their declarations, their values, and the acyclic graph of those that derive from others."""

import graphlib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from skydiff.errors import InputError

MAX_STRING_CHARACTERS = 1000
MAX_VECTOR_LENGTH = 10_000
CAMERA = ("CA", "LA", "IM")
REPLICA = ("AR", "AO", "ES", "PS")
# The contexts that a derived property of each context may draw on.
SOURCES = {
    "IM": ("IM",), "CA": CAMERA, "LA": CAMERA, "AO": ("AO",), "ES": ("AO", "ES"), "PS": ("AO", "PS"),
    "AR": (*CAMERA, *REPLICA), "CB": (*CAMERA, "CB"), "EA": ("EA",),
}  # fmt: skip
WRITABLE = {"camera": ("CA", "LA"), "replica": ("AR",), "combo": ("CB",)}
KEY = re.compile(rf"({'|'.join(SOURCES)})\.[A-Za-z][A-Za-z0-9_]{{0,99}}")


class NotApplicable:
    """The value of a property that does not apply. It is false, fails every ordering, and survives arithmetic."""

    def __repr__(self) -> str:
        return "NA"

    def __format__(self, spec: str) -> str:
        return "NA"

    def __reduce__(self) -> str:
        return "NA"

    def _false(self, other: object = None) -> bool:
        return False

    def _same(self, other: object = None) -> Self:
        return self

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _false
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _same
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _same
    __pos__ = __neg__ = __abs__ = __round__ = _same


NA: Any = NotApplicable()


def or_na(value: Any) -> Any:
    return NA if value is None or (type(value) is float and value != value) else value


@dataclass(frozen=True)
class Property:
    """A named value in a context, such as `Property("CA.Score", float)`. It is NA until a stage assigns to it.

    With `derive` it is computed from the properties in `needs` instead, and with `read` it comes from the alert or
    the catalogue and cannot be assigned to. The kinds are float, int, bool, str and tuple (a vector of numbers).
    """

    key: str
    kind: type = float
    doc: str = ""
    needs: tuple[str, ...] = ()
    derive: Callable[..., Any] | None = None
    read: Callable[[Any], Any] | None = None

    def checked(self, value: Any) -> Any:
        """The value as it will be stored. Like every misuse of the API, a wrong one raises AttributeError."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is NA or (isinstance(value, float) and math.isnan(value)):
            return NA
        if value is None:
            raise AttributeError(f"{self.key} cannot be None: a value may be NA, but never unknown")
        if self.kind is str and isinstance(value, str):
            return checked_text(value, self.key)
        if self.kind is tuple and isinstance(value, list | tuple) and len(value) <= MAX_VECTOR_LENGTH:
            return tuple(map(Property(self.key).checked, value))
        if self.kind is bool and isinstance(value, bool):
            return value
        if self.kind is int and isinstance(value, Integral) and abs(int(value)) < 2**63:
            return int(value)
        if self.kind is float and isinstance(value, Real) and math.isfinite(value):
            return float(value)
        raise AttributeError(f"{self.key} holds a {self.kind.__name__}, and cannot take {repr(value)[:40]}")


def checked_text(text: str, what: str) -> str:
    if len(text) > MAX_STRING_CHARACTERS or re.search("[\0\ud800-\udfff]", text):
        raise AttributeError(f"{what} takes valid text of at most {MAX_STRING_CHARACTERS} characters")
    return str(text)


def derived(key: str, *needs: str, kind: type = float) -> Callable[[Callable[..., Any]], Property]:
    """Declare a property as a function of others. It is NA if any of them is, or if the arithmetic fails."""
    return lambda function: Property(key, kind, function.__doc__ or "", needs, derive=function)


def schema_of(properties: Iterable[Property]) -> dict[str, Property]:
    """The properties by key, checked: no clash, no unknown or invisible argument, no circular definition."""
    schema: dict[str, Property] = {}
    for item in properties:
        if not KEY.fullmatch(item.key) or item.kind not in (float, int, bool, str, tuple):
            raise InputError(
                f"the property {item.key!r} needs a key like CA.Score, and a kind among float, int, bool, str, tuple"
            )
        old = schema.setdefault(item.key, item)
        if (old.kind, old.derive, old.read) != (item.kind, item.derive, item.read):
            raise InputError(f"the property {item.key} is declared twice, in different ways")
    for item in schema.values():
        for key in item.needs:
            # A name in lower case may be a field of the packet or a column of a catalogue, known only with an alert.
            if key not in schema and not (key[:3] in ("CA.", "AO.", "EA.") and key[3:4].islower()):
                raise InputError(f"{item.key} derives from {key}, which is not declared")
            if key[:2] not in SOURCES[item.key[:2]]:
                raise InputError(f"{item.key} cannot derive from {key}: that context is not visible from its own")
    try:
        graphlib.TopologicalSorter({key: item.needs for key, item in schema.items()}).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"circular definition of properties: {' -> '.join(error.args[1])}") from error
    return schema
