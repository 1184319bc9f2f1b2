"""What stages draw on beside the alert: catalogued objects, other telescopes' events and earlier stages' writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skydiff.broker.filters.documents import Alert
from skydiff.catalogs.geometry import separation_arcsec

EXTENDED, POINT = "extended source", "point source"


@dataclass(frozen=True, slots=True)
class AstroObject:
    """A catalogue's row near an alert. `category` is the catalogue's kind: star, variable, agn, galaxy or other."""

    catalog: str
    category: str
    row: dict[str, Any]

    @property
    def kind(self) -> str:
        return EXTENDED if self.category == "galaxy" else POINT

    @property
    def separation_arcsec(self) -> float:
        return self.row.get("separation_arcsec", 0.0)

    def column(self, *names: str) -> Any:
        """The value in the first of these columns that has one, whatever its letter case."""
        row = {name.lower(): value for name, value in self.row.items()}
        return next((value for name in names if (value := row.get(name)) is not None and value == value), None)


@dataclass(frozen=True, slots=True)
class ExternalAlert:
    """An event from another telescope, known to lie within `radius_arcsec` of its position."""

    source: str
    name: str
    jd: float
    ra: float
    dec: float
    radius_arcsec: float = 0.0
    properties: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Entry:
    """What one completed stage did to one camera alert, replica or combo: a row of the append-only history."""

    survey: str
    object_id: str
    candid: int
    jd: float
    programid: int
    stage: str
    level: str
    number: int
    decision: str | None = None
    reason: str | None = None
    written: dict[str, Any] | None = None  # key to (value, Unix time)
    replicas: dict[str, Any] | None = None  # number to [catalogue, category, row], or to None
    combos: dict[str, Any] | None = None


class StorageFailure(BaseException):
    """The database failed under a stage. That is not the stage's fault, so its handlers must not catch it."""


class Surroundings:
    """All that stages know beyond one alert, held in memory. The broker's version reads it from the database."""

    def __init__(self, *, categories: dict[str, str] | None = None, external: Sequence[ExternalAlert] = ()) -> None:
        self.categories = categories or {}
        self.external = external
        self.entries: dict[tuple[str, str], list[Entry]] = {}

    def category(self, catalog: str) -> str:
        return self.categories.get(catalog, "other")

    def remember(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.entries.setdefault((entry.survey, entry.object_id), []).append(entry)

    def past(self, alert: Alert) -> list[Entry]:
        """The entries of the alert's locus, in the order in which they were written."""
        return self.entries.get((alert.survey, alert.object_id), [])

    def near(self, ra: float, dec: float, jd: float, radius_arcsec: float, days: float) -> list[ExternalAlert]:
        events = [
            event
            for event in self.external
            if abs(event.dec - dec) * 3600 <= radius_arcsec + event.radius_arcsec and abs(event.jd - jd) <= days
        ]
        if not events:
            return []
        distances = separation_arcsec(ra, dec, [event.ra for event in events], [event.dec for event in events])
        found = sorted(zip(distances.tolist(), events, strict=True), key=lambda pair: pair[0])
        return [event for distance, event in found if distance <= radius_arcsec + event.radius_arcsec]
