"""One stored catalogue, opened for searching."""

import fcntl
import os
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from skydiff.catalogs import geometry, zones
from skydiff.catalogs.geometry import Floats, Indices
from skydiff.errors import InputError, SkydiffError
from skydiff.io.tables.arrow import empty_table, to_arrow, to_numpy
from skydiff.site import suggestion

SEPARATION = "separation_arcsec"


def positions(table: pa.Table) -> tuple[Floats, Floats]:
    return to_numpy(table["ra"]), to_numpy(table["dec"])


class Catalog:
    """A catalogue as it was when opened. Its files stay on disk for as long as this object lives."""

    def __init__(self, folder: Path, manifest: zones.Manifest) -> None:
        self.name = folder.name
        self.manifest = manifest
        self.rows = manifest.rows
        self.kind = manifest.kind
        self.path = folder / manifest.generation
        lock = os.open(self.path / zones.LOCK_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        self.groups: NDArray[np.void] = np.load(self.path / zones.GROUPS_FILE)
        self._footers: dict[int, pq.FileMetaData] = {}

    @cached_property
    def schema(self) -> pa.Schema:
        with pq.ParquetFile(self.path / zones.SCHEMA_FILE) as file:
            return file.schema_arrow

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    def select(self, columns: Sequence[str] | None) -> list[str]:
        """The named columns, checked, with `ra` and `dec` added if they are not among them."""
        for name in columns or ():
            if name not in self.columns:
                raise InputError(f"catalogue '{self.name}' has no column '{name}'{suggestion(name, self.columns)}")
        return self.columns if columns is None else list(dict.fromkeys([*columns, "ra", "dec"]))

    def read_groups(self, chosen: Indices, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows of some row groups, in the order of those."""
        names = self.select(columns)
        groups = self.groups[chosen]
        parts: dict[int, pa.Table] = {}
        members: dict[int, list[tuple[int, int, int]]] = {}
        for place, (zone, number, size, _, _) in enumerate(groups.tolist()):
            members.setdefault(zone % self.manifest.buckets, []).append((place, number, size))
        for bucket, wanted in members.items():
            path = f"{self.path}/{zones.bucket_file(bucket)}"
            try:
                with pa.memory_map(path) as mapped:
                    file = pq.ParquetFile(mapped, metadata=self._footers.get(bucket), pre_buffer=False)
                    if bucket not in self._footers:
                        self._footers[bucket] = file.metadata
                    rows = file.read_row_groups([number for _, number, _ in wanted], names, use_threads=False)
            except (OSError, pa.ArrowInvalid) as error:
                raise SkydiffError(f"catalogue '{self.name}' is damaged; import it again: {path}: {error}") from error
            for place, _, size in wanted[:-1]:
                parts[place], rows = rows.slice(0, size), rows.slice(size)
            parts[wanted[-1][0]] = rows
        if not parts:
            return empty_table(self.schema).select(names)
        return pa.concat_tables(parts[place] for place in range(len(groups))).combine_chunks()

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self.read_groups(np.arange(len(self.groups)), columns)

    def _around(
        self, ra: float, dec: float, radius_arcsec: float, columns: Sequence[str] | None
    ) -> tuple[pa.Table, Indices, Floats, Floats]:
        """Row groups that cover a cone, and the rows and positions of those inside its bounding box."""
        table = self.read_groups(zones.groups_in_cones(self.groups, ra, dec, radius_arcsec), columns)
        ras, decs = positions(table)
        radius = radius_arcsec / 3600 + geometry.SLACK_DEG
        offset, reach = np.abs(ras - ra % 360), geometry.ra_reach(dec, radius)
        rows = np.flatnonzero((np.abs(decs - dec) <= radius) & ((offset <= reach) | (offset >= 360 - reach)))
        return table, rows, ras[rows], decs[rows]

    def cone(self, ra: float, dec: float, radius_arcsec: float, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows within a radius, nearest first, with their `separation_arcsec`."""
        geometry.check_position(ra, dec)
        geometry.check_radius(radius_arcsec)
        table, rows, ras, decs = self._around(ra, dec, radius_arcsec, columns)
        separation = geometry.separation_arcsec(ra, dec, ras, decs)
        order = np.argsort(separation, kind="stable")[: np.count_nonzero(separation <= radius_arcsec)]
        table = table.rename_columns([f"{name}_stored" if name == SEPARATION else name for name in table.column_names])
        return table.take(to_arrow(rows[order])).append_column(SEPARATION, to_arrow(separation[order]))

    def box(
        self, ra_min: float, ra_max: float, dec_min: float, dec_max: float, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """The rows in a range of RA and declination, edges included. With `ra_min > ra_max` it runs through RA 0."""
        start, width = geometry.check_box(ra_min, ra_max, dec_min, dec_max)
        table = self.read_groups(zones.groups_in_boxes(self.groups, start, start + width, dec_min, dec_max), columns)
        ras, decs = positions(table)
        return table.filter(to_arrow(((ras - start) % 360 <= width) & (decs >= dec_min) & (decs <= dec_max)))

    def footprint(
        self,
        corner_ras: ArrayLike,
        corner_decs: ArrayLike,
        margin_arcsec: float = 0.0,
        columns: Sequence[str] | None = None,
    ) -> pa.Table:
        """The rows on a CCD or any convex polygon, or up to a margin outside its edges."""
        geometry.check_radius(margin_arcsec)
        ra, dec, radius_arcsec, normals = geometry.polygon(corner_ras, corner_decs)
        table, rows, ras, decs = self._around(ra, dec, radius_arcsec + 1.5 * margin_arcsec, columns)
        heights = geometry.unit_vectors(ras, decs) @ normals.T
        return table.take(to_arrow(rows[(heights >= -np.sin(np.radians(margin_arcsec / 3600))).all(axis=1)]))
