"""One catalogue's part of the context: the rows near each position, under that catalogue's rule."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from skydiff.catalogs import geometry, zones
from skydiff.catalogs.catalog import SEPARATION, Catalog, positions
from skydiff.catalogs.epochs import GAIA_DR3_EPOCH, epoch_years
from skydiff.catalogs.geometry import Floats, Indices
from skydiff.catalogs.kernel import Pairs, SkyIndex
from skydiff.catalogs.matching import group_runs
from skydiff.catalogs.settings import CatalogRule
from skydiff.io.tables import find_column, numbers
from skydiff.io.tables.arrow import plain_rows, to_arrow

POINT_RADIUS_ARCSEC = 2.0
GALAXY_RADIUS_ARCSEC = 300.0
# All but a few dozen stars move more slowly than this.
MAX_MOTION_ARCSEC_PER_YEAR = 2.0
# A flat universe with H0 = 70 km/s/Mpc and a matter density of 0.3.
HUBBLE_MPC = 299_792.458 / 70
_REDSHIFTS = np.linspace(0, 10, 10_001)
_STEPS = 1 / np.sqrt(0.3 * (1 + _REDSHIFTS[1:] - 5e-4) ** 3 + 0.7) * 1e-3
_LUMINOSITY_MPC = HUBBLE_MPC * (1 + _REDSHIFTS) * np.concatenate([[0], np.cumsum(_STEPS)])
# Nearer than redshift 0.01, a galaxy's reach is a fixed angle. Below 0.002, a redshift is no distance at all.
NEAR_MPC = float(np.interp(0.01, _REDSHIFTS, _LUMINOSITY_MPC))
LEAST_REDSHIFT = 0.002
# No galaxy that hosts transients is nearer than the Magellanic Clouds.
LEAST_MPC = 0.04

_NAMES = ("name", "designation", "object name", "objname", "main_id", "HyperLEDA", "GWGC", "source_id", "objid", "id")
_DISTANCES = ("distmpc", "distance_mpc", "d_l", "lumdist", "luminosity_distance")
_REDSHIFT_NAMES = ("redshift", "z_cmb", "z_helio", "z")


class Hit(NamedTuple):
    """A catalogue row near a position. `share` is the separation as a share of the radius that applied."""

    query: int
    name: str
    separation_arcsec: float
    share: float
    distance_mpc: float
    offset_kpc: float
    moves: bool


class _Targets(NamedTuple):
    table: pa.Table
    sky: SkyIndex


class CatalogLookup:
    def __init__(self, catalog: Catalog, rule: CatalogRule, memory_bytes: int) -> None:
        self.catalog, self.rule = catalog, rule
        self.kind = rule.kind or catalog.kind
        self.columns = [name for name in catalog.select(rule.columns) if name != SEPARATION]
        schema, galaxy = catalog.schema, self.kind == "galaxy"
        self._name = rule.name_column or find_column(schema, *_NAMES)
        self._distance, self._redshift = rule.distance_column, rule.redshift_column
        if galaxy and not (self._distance or self._redshift):
            self._distance, self._redshift = find_column(schema, *_DISTANCES), find_column(schema, *_REDSHIFT_NAMES)
            if self._redshift in ("z", "Z") and find_column(schema, "i"):  # beside `i`, it is a magnitude
                self._redshift = None
        self.has_distances = bool(self._distance or self._redshift)
        usual = GALAXY_RADIUS_ARCSEC if self.has_distances else 10.0 if galaxy else POINT_RADIUS_ARCSEC
        self.radius_arcsec = rule.radius_arcsec or usual
        self._motion = [name for name in (find_column(schema, "pmra"), find_column(schema, "pmdec", "pmde")) if name]
        self._epoch = find_column(schema, "ref_epoch")
        if len(self._motion) < 2 or not (self._epoch or rule.epoch_year):
            self._motion = []
        self._parallax = [find_column(schema, "parallax", "plx"), find_column(schema, "parallax_error", "e_plx")]
        wanted = [self._name, self._distance, self._redshift, self._epoch, *self._motion, *self._parallax]
        self._read = catalog.select([*self.columns, *filter(None, wanted)])
        row_bytes = 24 + catalog.manifest.row_bytes * len(self._read) / len(schema)
        self._fits_in_memory = catalog.rows * row_bytes <= memory_bytes
        self._groups_read = 0
        self._whole: _Targets | None = None
        self._year: float | None = rule.epoch_year

    def _load(self, groups: Indices) -> _Targets:
        table = self.catalog.read_groups(groups, self._read)
        return _Targets(table, SkyIndex.of(*positions(table), self.radius_arcsec))

    def _catalog_year(self) -> float:
        if self._year is None:
            first = self.catalog.read_groups(np.arange(1), [str(self._epoch)])[:1]
            self._year = float(epoch_years(first, str(self._epoch), GAIA_DR3_EPOCH)[0])
        return self._year

    def _near(self, ra: Floats, dec: Floats, years: Floats) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """Every row that the rule accepts for a position, with the figures that say why."""
        radius = self.radius_arcsec
        if self._motion:
            radius += MAX_MOTION_ARCSEC_PER_YEAR * min(np.abs(years - self._catalog_year()).max(initial=0), 50)
        runs = []
        if self._whole is None:
            groups = zones.groups_in_cones(self.catalog.groups, ra, dec, radius)
            self._groups_read += len(groups)
            # Once reading piecemeal has cost half as much as reading everything would, read everything and keep it.
            if self._fits_in_memory and 2 * self._groups_read > len(self.catalog.groups):
                self._whole = self._load(np.arange(len(self.catalog.groups)))
            else:
                runs = group_runs(groups, self.catalog.groups["rows"][groups] * 8 * len(self._read))
        parts = []
        for table, index in [self._whole] if self._whole else map(self._load, runs or [np.arange(0)]):
            parts.append(self._judge(table, index.pairs(ra, dec, radius), ra, dec, years))
        figures = {key: np.concatenate([part[key] for _, part in parts]) for key in parts[0][1]}
        return pa.concat_tables(rows for rows, _ in parts), figures

    def _judge(
        self, table: pa.Table, pairs: Pairs, ra: Floats, dec: Floats, years: Floats
    ) -> tuple[pa.Table, dict[str, np.ndarray]]:
        query, target, separation = pairs

        def values(name: str | None, read: Callable[[pa.Table, str], Floats] = numbers) -> Floats:
            if name is None:
                return np.full(len(target), np.nan)
            return read(table.select([name]).take(to_arrow(target)), name)

        moves = values(self._parallax[0]) > 5 * values(self._parallax[1])
        if self._motion:
            east, north = (np.nan_to_num(values(name)) for name in self._motion)
            epoch = self.rule.epoch_year or values(self._epoch, partial(epoch_years, default=self._catalog_year()))
            now = geometry.moved(values("ra"), values("dec"), east, north, years[query] - epoch)
            separation = geometry.separation_arcsec(ra[query], dec[query], *now)
            moves |= np.hypot(east, north) > 10
        redshift, stated = values(self._redshift), values(self._distance)
        distance = np.interp(np.where(redshift > LEAST_REDSHIFT, redshift, np.nan), _REDSHIFTS, _LUMINOSITY_MPC)
        distance = np.where((stated > LEAST_MPC) & (stated < _LUMINOSITY_MPC[-1]), stated, distance)
        kpc_per_arcsec = np.radians(distance / 3.6) / (1 + np.interp(distance, _LUMINOSITY_MPC, _REDSHIFTS)) ** 2
        radius = np.full(len(target), self.radius_arcsec)
        if self.has_distances:
            near = (distance < NEAR_MPC) | np.isnan(distance) & (np.abs(redshift) <= LEAST_REDSHIFT) & (redshift != 0)
            reach = np.where(near, self.rule.near_radius_arcsec, self.rule.distance_max_kpc / kpc_per_arcsec)
            radius = np.minimum(radius, np.nan_to_num(reach, nan=5.0))
        kept = np.flatnonzero(separation <= radius)
        figures = {
            "query": query, "separation": separation, "share": separation / radius,
            "distance": distance, "offset": separation * kpc_per_arcsec, "moves": moves,
        }  # fmt: skip
        return table.take(to_arrow(target[kept])), {key: figure[kept] for key, figure in figures.items()}

    def find(self, ra: Floats, dec: Floats, years: Floats) -> tuple[list[list[dict[str, Any]]], dict[int, Hit]]:
        """Each position's matches, nearest first, and the best match of each position that has one."""
        matches: list[list[dict[str, Any]]] = [[] for _ in ra]
        if not self.catalog.rows:
            return matches, {}
        table, figures = self._near(ra, dec, years)
        query = figures["query"]
        order = np.lexsort((figures["separation"], query))
        order = order[np.arange(len(order)) - np.searchsorted(query[order], query[order]) < self.rule.max_matches]
        rows = table.select(self.columns).take(to_arrow(order))
        rows = rows.append_column(SEPARATION, to_arrow(figures["separation"][order]))
        if self.has_distances:
            rows = rows.append_column("distance_kpc", to_arrow(figures["offset"][order]))
        for position, row in zip(query[order].tolist(), plain_rows(rows), strict=True):
            matches[position].append(row)

        best = np.lexsort((figures["share"], query))
        best = best[np.diff(query[best], prepend=-1) > 0]
        labels = table[self._name].take(to_arrow(best)).to_pylist() if self._name else [None] * len(best)
        columns = [figures[key][best].tolist() for key in ("separation", "share", "distance", "offset", "moves")]
        hits = map(
            Hit, query[best].tolist(), ["" if label is None else str(label) for label in labels], *columns, strict=True
        )
        return matches, {hit.query: hit for hit in hits}
