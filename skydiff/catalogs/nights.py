"""Every orbit carried to the middle of one UTC day and indexed by its place on the sky, once for all processes.

A day is a file that processes map into memory. It can always be made again from the elements.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from skydiff.catalogs import dynamics, zones
from skydiff.catalogs.geometry import Floats, angles
from skydiff.catalogs.kernel import SkyIndex, sky_keys
from skydiff.catalogs.orbits import OrbitFiles
from skydiff.catalogs.planets import planet_table
from skydiff.catalogs.store import exclusive
from skydiff.console import progress
from skydiff.io.atomic import atomic_path
from skydiff.io.tables.arrow import to_arrow, to_numpy

VERSION = 2
# The latest days are kept: as many as fit in these bytes, within these bounds.
KEPT_BYTES = 1 << 30
KEPT_DAYS = (6, 100)
HALF_DAY = 0.51
# Bodies are indexed in tiers by how many degrees they may stray in half a day, so slow ones are sought in small cones.
TIER_REACH_DEG = (0.08, 0.15, 0.3, 1.0, 4.0, 180.0)
# Elements further than this from the wanted day follow their conic until they are this near.
MAX_INTEGRATION_DAYS = 30 * 365.25
OBLIQUITY = np.radians(84_381.448 / 3600)
INDEX_COLUMNS = ("key", "ra", "dec", "row")
FACTS = ("name", "h", "slope", "uncertainty", "last_seen_mjd", "epoch_mjd", "is_comet")


def conic_states(elements: pa.Table, times: Floats) -> Floats:
    """Each orbit's state at its time, were there no planets."""
    q, e, perihelion_mjd = (to_numpy(elements[name]) for name in ("q_au", "e", "perihelion_mjd"))
    tilt, node, turn = (np.radians(to_numpy(elements[f"{name}_deg"])) for name in ("inclination", "node", "perihelion"))
    plane = dynamics.conic_states(q, e, times - perihelion_mjd)
    x, y = _rotate(plane[:, 0::2].T, plane[:, 1::2].T, turn)
    y, z = _rotate(y, 0.0, tilt)
    x, y = _rotate(x, y, node)
    y, z = _rotate(y, z, OBLIQUITY)
    return np.stack([x[0], y[0], z[0], x[1], y[1], z[1]], axis=1)


def _rotate(a: Floats, b: Floats | float, angle: Floats) -> tuple[Floats, Floats]:
    cosine, sine = np.cos(angle), np.sin(angle)
    return a * cosine - b * sine, a * sine + b * cosine


def propagate(states: Floats, epochs: Floats, time: float) -> Floats:
    planets = planet_table(epochs.min(initial=time), epochs.max(initial=time))
    parts = np.array_split(np.arange(len(states)), len(states) // 20_000 + 1)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        moved = pool.map(lambda rows: dynamics.propagate(states[rows], epochs[rows], time, *planets), parts)
        return np.concatenate(list(progress(moved, "Propagating orbits", total=len(parts)) if parts[1:] else moved))


class Day:
    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            self.table = pa.ipc.open_file(file).read_all()
        facts = self.table.schema.metadata
        self.kept_days = int(np.clip(KEPT_BYTES // max(1, self.table.nbytes), *KEPT_DAYS))
        self.time = float(facts[b"time"])
        self.planets = planet_table(self.time - HALF_DAY, self.time + HALF_DAY)
        self.states = to_numpy(self.table["state"].chunk(0).values).reshape(-1, 6)
        index = [*(to_numpy(self.table[name]) for name in INDEX_COLUMNS[:3]), to_numpy(self.table["row"], np.int64)]
        edges = np.frombuffer(facts[b"tiers"], "<i8")
        self.tiers = [
            (reach, SkyIndex(*(column[start:end] for column in index)))  # type: ignore[arg-type]
            for reach, start, end in zip(TIER_REACH_DEG, edges[:-1], edges[1:], strict=True)
            if end > start
        ]


def _starting_point(files: OrbitFiles, others: dict[int, Path], day: int) -> tuple[pa.Table, Floats, Floats]:
    """Bodies with their states and the times of those: from a day already made, if one is nearer than the elements."""
    time = day + 0.5
    nearest = min(others, key=lambda other: abs(other - day), default=None)
    reach = max(10, abs(files.facts(files.kinds()[0])["epoch"] - time))
    if nearest is not None and abs(nearest - day) < reach and (known := _whole_day(others[nearest])):
        return known.table.select(FACTS), known.states, np.full(len(known.states), known.time)
    parts = [(files.read(kind).replace_schema_metadata(), kind == "comets") for kind in files.kinds()]
    elements = pa.concat_tables(t.append_column("is_comet", to_arrow(np.full(len(t), comet))) for t, comet in parts)
    epochs = np.nan_to_num(to_numpy(elements["epoch_mjd"]), nan=time)
    epochs = epochs.clip(time - MAX_INTEGRATION_DAYS, time + MAX_INTEGRATION_DAYS)
    return elements.select(FACTS), conic_states(elements, epochs), epochs


def _write_day(path: Path, bodies: pa.Table, states: Floats, time: float) -> None:
    earth = dynamics.earth_states(np.array([time]), *planet_table(time, time + 1))
    lines, reach = dynamics.survey(states, earth, HALF_DAY)
    whole = np.flatnonzero(np.isfinite(states).all(axis=1))  # the others have fallen into the Sun
    ra, dec = angles(lines[whole])
    tier, keys = np.searchsorted(TIER_REACH_DEG, reach[whole]).astype(np.int16), sky_keys(ra, dec)
    order = zones.zone_order(tier, keys)
    table = bodies.combine_chunks().take(to_arrow(whole[order]))
    table = table.append_column("state", pa.FixedSizeListArray.from_arrays(to_arrow(states[whole[order]].ravel()), 6))
    for name, values in zip(INDEX_COLUMNS, (keys[order], ra[order], dec[order], np.arange(len(order))), strict=True):
        table = table.append_column(name, to_arrow(values))
    edges = np.searchsorted(tier[order], np.arange(len(TIER_REACH_DEG) + 1)).astype("<i8")
    table = table.replace_schema_metadata({"time": str(time), "tiers": edges.tobytes()})
    with atomic_path(path) as partial, pa.ipc.new_file(str(partial), table.schema) as writer:
        writer.write_batch(pa.record_batch([column.combine_chunks() for column in table.columns], table.schema))


def _whole_day(path: Path) -> Day | None:
    """None if the file is missing, or was damaged, as by a power cut."""
    with suppress(FileNotFoundError, pa.ArrowInvalid):
        return Day(path)
    return None


def open_day(files: OrbitFiles, identity: str, day: int) -> Day:
    """The bodies on a UTC day, given as an MJD. One process makes it if it is not there, and the others wait."""
    prefix = f"day-{VERSION}-{identity}-"
    path = files.folder / f"{prefix}{day}.arrow"
    if found := _whole_day(path):
        return found
    with exclusive(files.folder / zones.LOCK_FILE):
        if found := _whole_day(path):
            return found
        path.unlink(missing_ok=True)
        made = sorted(files.folder.glob("day-*.arrow"), key=lambda other: other.stat().st_mtime)
        others = {int(other.stem.removeprefix(prefix)): other for other in made if other.name.startswith(prefix)}
        bodies, states, epochs = _starting_point(files, others, day)
        _write_day(path, bodies, propagate(states, epochs, day + 0.5), day + 0.5)
        found = Day(path)
        for other in set(made) - set(list(others.values())[1 - found.kept_days :]):
            other.unlink()
        return found
