"""Loads a site's stages and runs them on the broker's batches."""

import signal
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from msgspec import Meta, Struct
from psycopg import Connection

from skydiff.broker.filters.bank import Failure
from skydiff.broker.filters.documents import Alert
from skydiff.broker.settings import catalog_kinds
from skydiff.broker.stages import storage
from skydiff.broker.stages.plan import OutOfTime, Plan, describe
from skydiff.broker.stages.shipped import fast_transient, known_source, young_supernova
from skydiff.broker.stages.sources import Entry, StorageFailure
from skydiff.errors import InputError
from skydiff.site import Site

SHIPPED = (known_source, fast_transient, young_supernova)
MAX_OVERRUNS_IN_A_BATCH = 3


class StageSettings(Struct, forbid_unknown_fields=True):
    off: list[str] = []
    time_limit_s: Annotated[float, Meta(gt=0, le=3600)] = 5.0


@dataclass(frozen=True, slots=True)
class Decision[A: Alert]:
    alert: A
    stage: str
    kind: str
    reason: str


@dataclass(frozen=True)
class Staged[A: Alert]:
    decisions: list[Decision[A]]
    failures: list[Failure[A]]


def read_stages(path: Path) -> ModuleType:
    module = sys.modules[f"skydiff_stages_{path.stem}"] = ModuleType(f"skydiff_stages_{path.stem}")
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: {describe(error, str(path))}") from error
    return module


def site_plan(site: Site) -> Plan:
    """The shipped stages, then those in the site's `stages` folder, by file name."""
    files = sorted(
        path for path in (site.root / "stages").glob("*.py") if not path.name.startswith(("_", ".", "test_"))
    )
    return Plan(*SHIPPED, *map(read_stages, files), off=site.settings("stages", StageSettings).off)


@contextmanager
def alarm(limit_s: float) -> Iterator[float]:
    """The time limit that can be enforced here: signals reach only the main thread."""

    def interrupt(*_: Any) -> None:
        raise OutOfTime(f"the stage took more than {limit_s:g} s")

    if threading.current_thread() is not threading.main_thread():
        yield 0
        return
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        yield limit_s
    finally:
        signal.signal(signal.SIGALRM, previous)


class StageRunner:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.plan = site_plan(site)
        self.stages = {item.name: item for item in self.plan.stages}
        self.names = list(self.stages)
        self.time_limit_s = site.settings("stages", StageSettings).time_limit_s
        self._unkept: dict[tuple[str, str], list[Entry]] = {}

    def run[A: Alert](
        self, conn: Connection, alerts: Sequence[A], only: Collection[str] | None = None, *, keep: bool = True
    ) -> Staged[A]:
        """Process alerts in order of time, and append what the stages wrote, in the caller's transaction.

        With `only`, the earlier stages run again to rebuild what those need, but only the named ones, and the ones
        that wait for them, are recorded. Without `keep`, what was written is remembered only by this runner.
        """
        recorded = self.stages.keys() if only is None else self.plan.with_followers(only)
        surroundings = storage.StoredSurroundings(conn, alerts, partial(catalog_kinds, self.site))
        if not keep:
            surroundings.entries = self._unkept
        staged, entries, overruns = Staged[A]([], []), list[Entry](), dict.fromkeys(self.names, 0)
        with alarm(self.time_limit_s) as limit_s:
            for alert in sorted(alerts, key=lambda alert: alert.candidate["jd"]):
                benched = [name for name, count in overruns.items() if count >= MAX_OVERRUNS_IN_A_BATCH]
                try:
                    result = self.plan.process(alert, surroundings, time_limit_s=limit_s, benched=benched)
                except StorageFailure as error:
                    raise error.__cause__ or error from None
                for name, failure in result.failures.items():
                    overruns[name] += isinstance(failure, OutOfTime)
                    if name in recorded:
                        filename = getattr(getattr(self.stages[name].function, "__code__", None), "co_filename", "")
                        staged.failures.append(Failure(alert, name, describe(failure, filename)))
                new = [entry for entry in result.entries if entry.stage in recorded]
                surroundings.remember(new)
                entries += new
                staged.decisions.extend(
                    Decision(alert, entry.stage, entry.decision, entry.reason or "")
                    for entry in new
                    if entry.decision == "rare" or (entry.decision and entry.level == "camera")
                )
        if keep:
            storage.append(conn, entries)
        return staged
