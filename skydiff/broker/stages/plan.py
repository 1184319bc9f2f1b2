"""Stages in order, and one alert's way through them: the camera alert first, then its replicas, then its combos."""

import graphlib
import signal
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from skydiff.alerts.photometry import programid_of
from skydiff.broker.filters.documents import Alert
from skydiff.broker.settings import check_name
from skydiff.broker.stages import builtin
from skydiff.broker.stages.contexts import StageAlert
from skydiff.broker.stages.properties import Property, schema_of
from skydiff.broker.stages.sources import Entry, Surroundings
from skydiff.broker.stages.state import Case, Unit
from skydiff.errors import InputError

LEVELS = ("camera", "replica", "combo")


class OutOfTime(BaseException):
    """Raised inside a stage that overruns. A stage's own `except Exception` does not catch it."""


@dataclass(frozen=True)
class Stage:
    name: str
    level: str
    function: Callable[[StageAlert], Any]
    after: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]


def stage(level: Any = "camera", *, name: str | None = None, after: str | Iterable[str] = ()) -> Any:
    """Make a function a stage for camera alerts, replicas or combos. It runs only once those in `after` have."""
    if callable(level):
        return stage()(level)
    needed = (after,) if isinstance(after, str) else tuple(after)
    return lambda function: Stage(name or function.__name__, level, function, needed)


def in_order(stages: Sequence[Stage]) -> list[Stage]:
    """By level, then in the order given, except that each comes after those that it names."""
    by_name: dict[str, Stage] = {}
    for item in stages:
        check_name(item.name, "a stage")
        if item.level not in LEVELS:
            raise InputError(f"stage {item.name}: the level is one of {', '.join(LEVELS)}, not {item.level!r}")
        if by_name.setdefault(item.name, item) is not item:
            raise InputError(f"two stages are named {item.name}")
    for item in by_name.values():
        for name in item.after:
            if name not in by_name or LEVELS.index(by_name[name].level) > LEVELS.index(item.level):
                raise InputError(f"stage {item.name} cannot come after {name}, which is unknown or of a later level")
    try:
        graphlib.TopologicalSorter({name: item.after for name, item in by_name.items()}).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"stages wait for each other: {' -> '.join(error.args[1])}") from error
    ordered: dict[str, Stage] = {}

    def place(item: Stage) -> None:
        if item.name not in ordered:
            for name in item.after:
                place(by_name[name])
            ordered[item.name] = item

    for item in sorted(by_name.values(), key=lambda item: LEVELS.index(item.level)):
        place(item)
    return list(ordered.values())


def describe(error: BaseException, filename: str) -> str:
    """One line on an error, with the place in the author's file that led to it."""
    lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == filename]
    text = " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return f"{text} ({Path(filename).name}, line {lines[-1]})" if lines else text


@dataclass
class Processed:
    """An alert after the stages. Its contexts can still be read, and no longer changed."""

    case: Case = field(repr=False)
    entries: list[Entry] = field(default_factory=list)
    failures: dict[str, BaseException] = field(default_factory=dict)

    @property
    def alert(self) -> StageAlert:
        return StageAlert(self.case, self.case.camera)

    @property
    def replicas(self) -> list[StageAlert]:
        return [StageAlert(self.case, unit) for unit in self.case.replicas]

    @property
    def combos(self) -> list[StageAlert]:
        return [StageAlert(self.case, unit) for unit in self.case.combos]

    @property
    def decisions(self) -> dict[str, tuple[str, str | None]]:
        """By stage: "diverted" or "rare", and the reason."""
        return {entry.stage: (entry.decision, entry.reason) for entry in self.entries if entry.decision}


class Plan:
    """Stages and properties, or modules that hold them. Raises InputError if they do not fit together."""

    def __init__(self, *parts: Stage | Property | ModuleType, off: Collection[str] = ()) -> None:
        items = [item for part in parts for item in (vars(part).values() if isinstance(part, ModuleType) else [part])]
        self.schema = schema_of([*builtin.PROPERTIES, *(item for item in items if isinstance(item, Property))])
        self.declared = self.stages = in_order([item for item in items if isinstance(item, Stage)])
        if unknown := set(off) - {item.name for item in self.declared}:
            raise InputError(f"there is no stage {min(unknown)!r} to switch off")
        dropped = self.with_followers(off)
        self.stages = [item for item in self.declared if item.name not in dropped]

    def with_followers(self, names: Collection[str]) -> set[str]:
        """These stages, and all that wait for them."""
        found = set(names)
        for item in self.stages:
            if found.intersection(item.after):
                found.add(item.name)
        return found

    def process(
        self, alert: Alert, surroundings: Surroundings, *, time_limit_s: float = 0, benched: Collection[str] = ()
    ) -> Processed:
        """Run the stages on one alert. Those in `benched` fail without running.

        With a time limit, the caller must have set a handler of SIGALRM that raises OutOfTime.
        """
        case = Case(alert, self.schema, surroundings)
        result, blocked = Processed(case), set[str]()
        units = {"camera": [case.camera], "replica": case.replicas, "combo": case.combos}
        for item in self.stages:
            if case.camera.diverted:
                break
            if blocked and blocked.intersection(item.after):
                blocked.add(item.name)
                continue
            for unit in units[item.level]:
                if unit.diverted:
                    continue
                try:
                    if item.name in benched:
                        raise OutOfTime("not run: the stage went over its time limit too often in this batch")
                    result.entries += run_once(item, case, unit, time_limit_s)
                except (Exception, SystemExit, OutOfTime) as error:
                    result.failures.setdefault(item.name, error)
                    blocked.add(item.name)
        return result


def run_once(item: Stage, case: Case, unit: Unit, time_limit_s: float) -> list[Entry]:
    """Run a stage on one unit. What it did takes effect only if it returns."""
    replicas, combos = len(case.replicas), len(case.combos)
    case.current, case.pending, case.decision = unit, {}, None
    try:
        try:
            if time_limit_s:
                signal.setitimer(signal.ITIMER_REAL, time_limit_s)
            item.function(StageAlert(case, unit))
        finally:
            if time_limit_s:
                signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException:
        del case.replicas[replicas:], case.combos[combos:]
        case.computed.clear()
        raise
    finally:
        case.current = None
    if not (case.pending or case.decision or len(case.replicas) > replicas or len(case.combos) > combos):
        return []
    alert, candidate = case.alert, case.candidate
    identity = (alert.survey, alert.object_id, alert.candid, candidate["jd"], programid_of(candidate))
    entry = Entry(*identity, item.name, unit.level, unit.number, written=case.pending or None)
    entry.decision, entry.reason = case.decision or (None, None)
    unit.values |= case.pending
    unit.diverted |= entry.decision == "diverted"
    unit.rare |= entry.decision == "rare"
    entry.replicas = {
        str(new.number): (found := new.astro_object) and [found.catalog, found.category, found.row]
        for new in case.replicas[replicas:]
    } or None
    entry.combos = {
        str(new.number): [f"{m.external.source} {m.external.name}" if m.external else m.number for m in new.members]
        for new in case.combos[combos:]
    } or None
    return [entry]
