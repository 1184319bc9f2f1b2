"""A lazy catalogue on Spark: every DataFrame operation, and those of the sky."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from skydiff.catalogs import geometry
from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.matching import join, joined_names, joined_schema, match_positions
from skydiff.catalogs.store import Store, check_name
from skydiff.catalogs.zones import IS_MARGIN, ZONE_DEG, ZONE_KEY, Kind
from skydiff.errors import InputError
from skydiff.io.atomic import make_folder
from skydiff.io.tables import TableFile, open_table
from skydiff.io.tables.arrow import to_arrow, to_numpy
from skydiff.io.tables.sky import Coordinates

_HIDDEN = (ZONE_KEY, IS_MARGIN)
_SELECTS = {"select", "selectExpr"}
_ROW_WISE = _SELECTS | {
    "where", "filter", "drop", "withColumn", "withColumns", "withColumnRenamed", "withColumnsRenamed", "alias",
}  # fmt: skip


class Zoned(NamedTuple):
    """Rows as they are stored: with their zone's key, and with copies of those within a margin of the next zone."""

    rows: DataFrame
    margin_arcsec: float


@contextmanager
def arrow_only() -> Iterator[None]:
    """PySpark warns about the version of pandas even where only Arrow is used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield


def _column(name: str) -> Column:
    return F.col("`" + name.replace("`", "``") + "`")


def _plan(rows: Any) -> Any:
    return rows._jdf.queryExecution().analyzed()


def _is_row_wise(rows: DataFrame) -> bool:
    """Whether each row comes from one stored row alone, so that its copy in a margin comes out the same."""
    node = _plan(rows)
    if not node.deterministic():
        return False
    while node.nodeName() in ("Project", "Filter", "SubqueryAlias"):
        node = node.child()
    return bool(node.nodeName() == "LogicalRelation")


def _origins(rows: DataFrame, names: Sequence[str]) -> list[int]:
    """Spark's identities of the columns, which change when their values do."""
    output = _plan(rows).output()
    return [output.apply(rows.columns.index(name)).exprId().id() for name in names if name in rows.columns]


def _match_zone(radius_arcsec: float, nearest: bool, places: tuple[int, ...]) -> Callable[..., pa.Table]:
    def match(left: pa.Table, right: pa.Table) -> pa.Table:
        left, right = (side.remove_column(side.num_columns - 1).combine_chunks() for side in (left, right))
        angles = [to_numpy(side[place]) for side, place in zip((left, left, right, right), places, strict=True)]
        pairs = match_positions(angles[0], angles[1], angles[2], angles[3], radius_arcsec, nearest=nearest)
        return join(left, right, pairs, joined_schema(left.schema, right.schema))

    return match


class CatalogFrame:
    """A DataFrame that knows its position columns. Spark's own methods work on it, and return such frames.

    `df` is the plain DataFrame.
    """

    def __init__(self, store: Store, df: DataFrame, position: tuple[str, str], zoned: Zoned | None = None) -> None:
        self.df, self.position = df, position
        self._store, self._zoned = store, zoned

    @classmethod
    def stored(cls, store: Store, zoned: Zoned) -> Self:
        return cls(store, zoned.rows.where(~F.col(IS_MARGIN)).drop(*_HIDDEN), ("ra", "dec"), zoned)

    def __repr__(self) -> str:
        return f"Catalog{self.df!r}"

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.df)})

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, Column):
            return self.where(item)
        return self.select(*item) if isinstance(item, list | tuple) else self.df[item]

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "df"), name)
        if name.startswith("_") or isinstance(found, Column) or not callable(found):
            return found

        @functools.wraps(found)
        def call(*args: Any, **options: Any) -> Any:
            args = tuple(each.df if isinstance(each, CatalogFrame) else each for each in args)
            options = {key: each.df if isinstance(each, CatalogFrame) else each for key, each in options.items()}
            result = found(*args, **options)
            if not isinstance(result, DataFrame):
                return result
            return self._still_zoned(result, name, args, options) or CatalogFrame(self._store, result, self.position)

        return call

    def _still_zoned(self, result: DataFrame, method: str, args: tuple, options: dict) -> CatalogFrame | None:
        """The result with its buckets and margins, if the operation left every row where it was."""
        if self._zoned is None or method not in _ROW_WISE or not _is_row_wise(result):
            return None
        if _origins(result, self.position) != _origins(self.df, self.position):
            return None
        operation = getattr(self._zoned.rows, method)
        rows = operation(*args, **options)
        if method in _SELECTS:
            chosen = args[0] if len(args) == 1 and isinstance(args[0], list) else args
            rows = operation(*chosen, *(name for name in _HIDDEN if name not in rows.columns))
        kept = self.stored(self._store, self._zoned._replace(rows=rows))
        return kept if kept.df.schema == result.schema else None

    def _angles(self) -> tuple[Column, Column]:
        for name in self.position:
            if name not in self.df.columns:
                raise InputError(f"the frame has no column '{name}'; name its position with `with_position`")
        return _column(self.position[0]), _column(self.position[1])

    def with_position(self, ra: str, dec: str) -> CatalogFrame:
        """The same rows, placed by other columns."""
        return CatalogFrame(self._store, self.df, (ra, dec))

    def region(self, ra_min: float, ra_max: float, dec_min: float, dec_max: float) -> CatalogFrame:
        """The rows in a range of RA and declination. With `ra_min > ra_max` it runs through RA 0."""
        start, width = geometry.check_box(ra_min, ra_max, dec_min, dec_max)
        ra, dec = self._angles()
        inside = F.pmod(ra - start, F.lit(360.0)) <= width
        if self._zoned:  # plain comparisons let Spark skip row groups
            end = start + width + geometry.SLACK_DEG
            inside &= ra.between(start, end) | (ra <= end - 360)
        return self.where(dec.between(dec_min, dec_max) & inside)

    def cone(self, ra: float, dec: float, radius_arcsec: float) -> CatalogFrame:
        geometry.check_position(ra, dec)
        geometry.check_radius(radius_arcsec)
        ras, decs = self._angles()
        radius = min(radius_arcsec / 3600, 180)
        reach, height = float(geometry.ra_reach(dec, radius)), radius + geometry.SLACK_DEG
        across = F.cos(F.radians(decs)) * float(np.cos(np.radians(dec))) * F.sin(F.radians(ras - ra) / 2) ** 2
        inside = F.sin(F.radians(decs - dec) / 2) ** 2 + across <= float(np.sin(np.radians(radius) / 2) ** 2)
        ra_min, ra_max = (0.0, 360.0) if reach >= 180 else (ra - reach, ra + reach)
        return self.region(ra_min, ra_max, max(dec - height, -90), min(dec + height, 90)).where(inside)

    def _keyed(self, prefix: str, rows: DataFrame, key: Column) -> Any:
        """Rows grouped by zone, under plain names that the other side of a match cannot share."""
        columns = [_column(name).alias(f"{prefix}{number}") for number, name in enumerate(self.df.columns)]
        return rows.select(*columns, key.alias(f"{prefix}_key")).groupBy(f"{prefix}_key")

    def _band(self, height_deg: float, offset_deg: float) -> Column:
        ra, dec = self._angles()
        placed = (F.abs(ra) < float("inf")) & (F.abs(dec) <= 90)
        band = F.floor((dec + (90 + offset_deg)) / height_deg).cast("int")
        return F.when(placed, band).otherwise(F.raise_error("a row has no possible position; filter such rows out"))

    def crossmatch(self, other: CatalogFrame, radius_arcsec: float, *, nearest: bool = False) -> CatalogFrame:
        """All pairs within the radius or, with `nearest`, the nearest row of `other` for each row here.

        Stored catalogues match without a shuffle up to the margin of `other`, also after filters and new columns.
        Anything else is shuffled, and is as exact.
        """
        geometry.check_radius(radius_arcsec)
        self._angles(), other._angles()
        if self._zoned and other._zoned and radius_arcsec <= other._zoned.margin_arcsec:
            left = self._keyed("a", self._zoned.rows.where(~F.col(IS_MARGIN)), F.col(ZONE_KEY))
            right = other._keyed("b", other._zoned.rows, F.col(ZONE_KEY))
        else:
            radius = min(radius_arcsec / 3600, 180) + geometry.SLACK_DEG
            height = max(ZONE_DEG, radius)
            left = self._keyed("a", self.df, self._band(height, 0))
            bands = F.explode(F.sequence(other._band(height, -radius), other._band(height, radius)))
            right = other._keyed("b", other.df, bands)
        schema = ", ".join(
            f"{prefix}{number} {field.dataType.simpleString()}"
            for prefix, frame in (("a", self), ("b", other))
            for number, field in enumerate(frame.df.schema)
        )
        places = tuple(frame.df.columns.index(name) for frame in (self, other) for name in frame.position)
        match = _match_zone(radius_arcsec, nearest, places)
        with arrow_only():
            matched = left.cogroup(right).applyInArrow(match, f"{schema}, separation_arcsec double")
        names = joined_names(self.df.columns, other.df.columns)
        return CatalogFrame(self._store, matched.toDF(*names), (names[places[0]], names[places[1]]))

    def add_column(self, name: str, function: Callable[..., Any], *columns: str, kind: str = "double") -> CatalogFrame:
        """Add a column of Spark type `kind`, which `function` computes from NumPy arrays of the named columns."""

        def compute(*arrays: pa.Array) -> pa.Array:
            return to_arrow(function(*(array.to_numpy(zero_copy_only=False) for array in arrays)))

        with arrow_only():
            return self.withColumn(name, F.arrow_udf(compute, kind)(*map(_column, columns)))  # type: ignore[call-overload]

    def _histogram(self, axes: Sequence[tuple[str | Column, int, Any]]) -> tuple[np.ndarray, list[np.ndarray]]:
        values = [(_column(axis) if isinstance(axis, str) else axis).cast("double") for axis, _, _ in axes]
        rows = self.df.select(*(value.alias(f"v{number}") for number, value in enumerate(values)))
        for name in rows.columns:
            rows = rows.where(F.abs(F.col(name)) < float("inf"))
        edges, places = [], []
        for name, (_, bins, limits) in zip(rows.columns, axes, strict=True):
            limits = limits or tuple(rows.agg(F.min(name), F.max(name)).collect()[0])
            edges.append(np.histogram_bin_edges([], bins, None if limits[0] is None else limits))
            low, high = float(edges[-1][0]), float(edges[-1][-1])
            rows = rows.where(F.col(name).between(low, high))
            places.append(F.least(F.floor((F.col(name) - low) * bins / (high - low)), F.lit(bins - 1)))
        counts = np.zeros([bins for _, bins, _ in axes], np.int64)
        for *place, count in rows.groupBy(*places).count().collect():
            counts[tuple(place)] = count
        return counts, edges

    def histogram(
        self, column: str | Column, bins: int = 10, limits: tuple[float, float] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Counts and bin edges, as from `numpy.histogram`. Missing values are left out."""
        counts, edges = self._histogram([(column, bins, limits)])
        return counts, edges[0]

    def histogram2d(
        self, x: str | Column, y: str | Column, bins: tuple[int, int] = (10, 10), limits: Sequence = (None, None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts, edges = self._histogram([(x, bins[0], limits[0]), (y, bins[1], limits[1])])
        return counts, edges[0], edges[1]

    @contextmanager
    def computed(self) -> Iterator[TableFile]:
        """Compute the rows into scratch files beside the store, and give them as a table to read in batches."""
        make_folder(self._store.root)
        with tempfile.TemporaryDirectory(prefix="_spark-", dir=self._store.root) as scratch:
            self.df.write.parquet(f"{scratch}/rows")
            rows = open_table(f"{scratch}/rows")
            # Spark has no unsigned integers, and holds the largest as decimals.
            schema = pa.schema(f.with_type(pa.uint64()) if f.type == pa.decimal128(20, 0) else f for f in rows.schema)
            yield TableFile(schema, lambda: (batch.cast(schema) for batch in rows.batches()))

    def save_as(self, name: str, *, kind: Kind = "none") -> Catalog:
        """Store the rows as a catalogue. With the default kind it stays out of candidates' context."""
        check_name(name)
        self._angles()
        with self.computed() as rows:
            coordinates = Coordinates(*self.position)
            return self._store.write_batches(
                name, rows.schema, rows.batches(), coordinates=coordinates, kind=kind, source="Spark"
            )
