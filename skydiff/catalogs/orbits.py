"""A site's orbital elements: one Parquet file for asteroids and one for comets, kept as they were published."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from skydiff.catalogs.planets import SUN_GM
from skydiff.catalogs.store import Store
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.io.tables.arrow import text_array, to_arrow, to_numpy
from skydiff.site import Site

FORMAT = "1"
KINDS = ("asteroids", "comets")
UNIX_EPOCH_MJD = 40_587

# Angles are ecliptic J2000 and dates are TT. `epoch_mjd` is NaN for an unperturbed conic. `uncertainty`
# is the Minor Planet Center's U, 0 to 9. For a comet, `h` and `slope` are those of its total magnitude.
COLUMNS = (
    "epoch_mjd", "q_au", "e", "inclination_deg", "node_deg", "perihelion_deg", "perihelion_mjd",
    "h", "slope", "uncertainty", "last_seen_mjd",
)  # fmt: skip


@dataclass(frozen=True)
class ElementsAge:
    """Days since the older of the element files was imported, and since the median orbit's epoch."""

    orbits: int
    imported_days: float
    epoch_days: float


def now_mjd() -> float:
    return time.time() / 86_400 + UNIX_EPOCH_MJD


def elements_table(names: pa.Array, **columns: ArrayLike) -> pa.Table:
    values = [to_arrow(np.broadcast_to(np.asarray(columns[name], np.float64), len(names))) for name in COLUMNS]
    return pa.Table.from_arrays([names, *values], names=["name", *COLUMNS])


def from_mean_anomaly(epoch_mjd: ArrayLike, a_au: ArrayLike, e: ArrayLike, mean_anomaly_deg: ArrayLike) -> dict:
    """The elements that describe an ellipse as any conic is described."""
    with np.errstate(invalid="ignore", over="ignore"):
        days = np.radians(mean_anomaly_deg) * np.sqrt(np.power(a_au, 3.0) / SUN_GM)
        q_au = np.where(np.less(e, 1), np.multiply(a_au, np.subtract(1, e)), np.nan)
    return {"epoch_mjd": epoch_mjd, "q_au": q_au, "e": e, "perihelion_mjd": np.subtract(epoch_mjd, days)}


def possible(elements: pa.Table) -> NDArray[np.bool_]:
    """Which orbits a body could have. None is known to circle the Sun within 0.2 au."""
    q, e, inclination = (to_numpy(elements[name]) for name in ("q_au", "e", "inclination_deg"))
    finite = np.isfinite([to_numpy(elements[name]) for name in ("node_deg", "perihelion_deg", "perihelion_mjd")])
    shape = (q > 1e-3) & (q < 1e4) & (e >= 0) & (e < 100) & (q > 0.2 * (1 - e))
    return finite.all(axis=0) & shape & (inclination >= 0) & (inclination <= 180)


class OrbitFiles:
    def __init__(self, site: Site) -> None:
        self.folder = Store(site).root / "_orbits"

    def path(self, kind: str) -> Path:
        return self.folder / f"{kind}.parquet"

    def kinds(self) -> list[str]:
        return [kind for kind in KINDS if self.path(kind).is_file()]

    def identity(self) -> str | None:
        """A word that changes whenever the elements do; None if there are none."""
        stamps = [(status.st_size, status.st_mtime_ns) for status in (self.path(k).stat() for k in self.kinds())]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:12] if stamps else None

    def facts(self, kind: str) -> dict[str, float]:
        """The number of `orbits`, when they were `imported`, and their median `epoch`."""
        try:
            footer = pq.read_metadata(self.path(kind))
        except pa.ArrowInvalid as error:
            raise SkydiffError(f"{self.path(kind)} is damaged; import the orbits again") from error
        if footer.metadata.get(b"format") != FORMAT.encode():
            raise InputError(f"{self.path(kind)}: its format needs a newer skydiff")
        return {"orbits": footer.num_rows} | {
            key: float(footer.metadata[key.encode()]) for key in ("imported", "epoch")
        }

    def read(self, kind: str) -> pa.Table:
        self.facts(kind)
        with pq.ParquetFile(self.path(kind)) as file:
            return file.read(use_threads=False)

    def write(self, kind: str, elements: pa.Table) -> int:
        """Replace the orbits of one kind, and return their number. Of orbits with one name, the last is kept."""
        names = elements["name"].combine_chunks().dictionary_encode()
        last = np.zeros(len(names.dictionary), np.int64)
        np.maximum.at(last, to_numpy(names.indices, np.int64), np.arange(len(elements)))
        elements = elements.take(to_arrow(last))
        epochs = to_numpy(elements["epoch_mjd"])
        epochs = epochs[np.isfinite(epochs)]
        facts = {"format": FORMAT, "imported": now_mjd(), "epoch": np.median(epochs) if len(epochs) else now_mjd()}
        make_folder(self.folder)
        with atomic_path(self.path(kind)) as partial:
            described = elements.replace_schema_metadata({key: str(value) for key, value in facts.items()})
            pq.write_table(described, partial, use_dictionary=["epoch_mjd", "slope", "uncertainty"])
        return len(elements)


def elements_age(site: Site) -> ElementsAge | None:
    """How old the site's orbital elements are; None if it has none."""
    files = OrbitFiles(site)
    facts = [files.facts(kind) for kind in files.kinds()]
    if not facts:
        return None
    imported = min(each["imported"] for each in facts)
    return ElementsAge(int(sum(each["orbits"] for each in facts)), now_mjd() - imported, now_mjd() - facts[0]["epoch"])


def write_orbits(
    site: Site,
    names: Sequence[str],
    *,
    epoch_mjd: ArrayLike,
    a_au: ArrayLike,
    e: ArrayLike,
    inclination_deg: ArrayLike,
    node_deg: ArrayLike,
    perihelion_deg: ArrayLike,
    mean_anomaly_deg: ArrayLike,
    h: ArrayLike,
    uncertainty: ArrayLike = 0,
) -> None:
    """Store asteroids from arrays of elements, in place of the site's asteroids."""
    elements = elements_table(
        text_array(names),
        **from_mean_anomaly(epoch_mjd, a_au, e, mean_anomaly_deg),
        inclination_deg=inclination_deg,
        node_deg=node_deg,
        perihelion_deg=perihelion_deg,
        h=h,
        slope=0.15,
        uncertainty=uncertainty,
        last_seen_mjd=epoch_mjd,
    )
    if not (good := possible(elements)).all():
        raise InputError(f"the orbit of {names[int(good.argmin())]} is impossible")
    OrbitFiles(site).write("asteroids", elements)
