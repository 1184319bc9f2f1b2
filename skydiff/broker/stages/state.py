"""The values behind one camera alert, its replicas and its combos, and the rules on who may see and change them."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from skydiff.alerts.photometry import PUBLIC, Point, is_magnitude, is_positive, programid_of
from skydiff.broker.alert import SAME_TIME_DAYS
from skydiff.broker.filters.documents import Alert, PlainAlert, View
from skydiff.broker.stages.properties import CAMERA, NA, WRITABLE, Property, or_na
from skydiff.broker.stages.sources import EXTENDED, POINT, AstroObject, Entry, ExternalAlert, Surroundings

type Written = dict[str, tuple[Any, float]]


def restored(written: dict[str, Any] | None) -> Written:
    return {
        key: (tuple(map(or_na, value)) if isinstance(value, list) else or_na(value), moment)
        for key, (value, moment) in (written or {}).items()
    }


@dataclass(eq=False, slots=True)
class Unit:
    """A camera alert, a replica, a combo or an external alert."""

    level: str
    number: int = 0
    astro_object: AstroObject | None = None
    external: ExternalAlert | None = None
    members: list[Unit] = field(default_factory=list)
    values: Written = field(default_factory=dict)
    diverted: bool = False
    rare: bool = False

    def hidden(self, context: str) -> str | None:
        """Why this unit does not have a context; None if it does."""
        if context in CAMERA:
            return None
        if context in ("CB", "EA"):
            wanted = "combo" if context == "CB" else "external"
            return None if self.level == wanted else f"{context} is visible only in {wanted} alerts"
        if self.level != "replica":
            return f"{context} is visible only while a replica is processed"
        if context == "AR":
            return None
        if self.astro_object is None:
            return f"{context} needs a replica with an astro object"
        kind = {"ES": EXTENDED, "PS": POINT}.get(context, self.astro_object.kind)
        return None if self.astro_object.kind == kind else f"{context} is visible only when AO.kind is {kind!r}"


class Case:
    """One camera alert on its way through the stages."""

    def __init__(self, alert: Alert, schema: dict[str, Property], surroundings: Surroundings) -> None:
        self.alert, self.schema, self.surroundings = alert, schema, surroundings
        self.candidate = alert.candidate
        self.camera = Unit("camera")
        self.replicas: list[Unit] = []
        self.combos: list[Unit] = []
        self.current: Unit | None = None  # the one that a stage is working on
        self.pending: Written = {}  # that stage's writes
        self.decision: tuple[str, str] | None = None
        self.computed: dict[tuple[Unit, str], Any] = {}

    @cached_property
    def view(self) -> View:
        """Whoever may see an alert sees what stages made of it, so they get public points and its own programme's."""
        return View(self.alert, (PUBLIC, programid_of(self.candidate)))

    @cached_property
    def detections(self) -> list[Point]:
        """The locus's detections of either sign, oldest first, ending with this alert."""
        return [*(point for point in self.view.earlier if is_magnitude(point.get("magpsf"))), self.candidate]

    @cached_property
    def brightenings(self) -> list[Point]:
        return [point for point in self.detections if is_positive(point) and is_magnitude(point.get("magpsf"))]

    @cached_property
    def past(self) -> list[Entry]:
        """What stages wrote for earlier alerts at this locus, oldest alert first."""
        before, allowed = self.candidate["jd"] - SAME_TIME_DAYS, self.view.programids
        entries = self.surroundings.past(self.alert)
        return sorted((e for e in entries if e.jd < before and e.programid in allowed), key=lambda entry: entry.jd)

    @cached_property
    def inherited(self) -> Written:
        """The last value that an earlier alert gave each property of the locus."""
        return {key: item for e in self.past for key, item in restored(e.written).items() if key.startswith("LA.")}

    @cached_property
    def earlier_cases(self) -> list[Case]:
        """The locus's earlier detections as camera alerts, each with its replicas and final values."""
        by_time: dict[int, list[Entry]] = {}
        for entry in self.past:
            by_time.setdefault(round(entry.jd / SAME_TIME_DAYS), []).append(entry)
        cases = []
        for point in self.detections[:-1]:
            own = self.alert
            alert = PlainAlert(point, own.survey, point.get("candid", 0), own.object_id, own.history, own.forced)
            cases.append(case := Case(alert, self.schema, self.surroundings))
            replicas: dict[int, Unit] = {}
            for entry in by_time.get(round(point["jd"] / SAME_TIME_DAYS), ()):
                for number, found in (entry.replicas or {}).items():
                    replicas[int(number)] = Unit("replica", int(number), AstroObject(*found) if found else None)
                unit = {"camera": case.camera, "replica": replicas.get(entry.number)}.get(entry.level)
                if unit is not None:
                    unit.values |= restored(entry.written)
            case.replicas = list(replicas.values())
        return cases

    def assignment(self, unit: Unit, key: str) -> tuple[Any, float] | None:
        """The value last assigned to a property, and when."""
        owner = self.camera if key[:2] in CAMERA else unit
        if owner is self.current and key in self.pending:
            return self.pending[key]
        found = owner.values.get(key)
        if found is None and key[:2] == "LA" and (item := self.schema.get(key)) and not (item.read or item.derive):
            return self.inherited.get(key)
        return found

    def value(self, unit: Unit, key: str) -> Any:
        item = self.schema.get(key)
        if item is None:
            return self.raw_field(unit, key)
        if item.read is not None:
            return or_na(item.read(self if key[:2] in CAMERA else unit))
        if (assigned := self.assignment(unit, key)) is not None:
            return assigned[0]
        if item.derive is None:
            return NA
        if (unit, key) not in self.computed:
            arguments = [self.optional(unit, needed) for needed in item.needs]
            try:
                result = NA if any(argument is NA for argument in arguments) else item.derive(*arguments)
            except ArithmeticError, ValueError:
                result = NA
            self.computed[unit, key] = item.checked(or_na(result))
        return self.computed[unit, key]

    def optional(self, unit: Unit, key: str) -> Any:
        """A property's value, or NA where this unit lacks its context or this packet lacks the field."""
        absent = unit.hidden(key[:2]) or (key not in self.schema and key[3:] not in self.raw_fields(unit, key[:2]))
        return NA if absent else self.value(unit, key)

    def raw_fields(self, unit: Unit, context: str) -> dict[str, Any]:
        if context == "AO" and unit.astro_object:
            return unit.astro_object.row
        if context == "EA" and unit.external:
            return unit.external.properties
        return self.candidate if context == "CA" else {}

    def raw_field(self, unit: Unit, key: str) -> Any:
        fields = self.raw_fields(unit, key[:2])
        if key[3:] not in fields:
            raise AttributeError(f"the {key[:2]} context has no property {key[3:]!r}")
        return or_na(fields[key[3:]])

    def require(self, unit: Unit, action: str, level: str | None = None) -> None:
        if unit is not self.current:
            raise AttributeError(f"a stage can {action} only on the alert that it was given, while it runs")
        if level not in (None, unit.level):
            raise AttributeError(f"only a {level} stage can {action}")

    def assign(self, unit: Unit, key: str, value: Any) -> None:
        item = self.schema.get(key)
        if item is None:
            self.raw_field(unit, key)
        if key[:2] not in WRITABLE.get(unit.level, ()):
            raise AttributeError(f"{key[:2]} is read-only in a {unit.level} stage")
        if item is None or item.read is not None:
            raise AttributeError(f"{key} is a base property, which cannot be changed")
        self.require(unit, "assign")
        self.pending[key] = item.checked(value), time.time()
        self.computed.clear()
