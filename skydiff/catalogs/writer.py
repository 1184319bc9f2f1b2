"""Writes one generation of a catalogue: its buckets, their margins and the index of row groups."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skydiff.catalogs import zones
from skydiff.catalogs.geometry import SLACK_DEG, Floats
from skydiff.catalogs.progress import Progress
from skydiff.catalogs.sorting import ZoneSorter
from skydiff.errors import InputError
from skydiff.io.atomic import atomic_path
from skydiff.io.tables import plain_name, unique_names
from skydiff.io.tables.arrow import describe, empty_table, is_text, to_arrow, to_numpy
from skydiff.io.tables.sky import Coordinates

GROUP_ROWS = 16_384


@dataclass
class Counts:
    rows: int = 0
    bad_rows: int = 0
    bytes: int = 0


def _parquet_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """A writer that spends no time on what does not pay: measurements and identifiers do not compress."""
    dense = (pa.float32(), pa.float64(), pa.int64(), pa.uint64())
    repetitive = [field.name for field in schema if is_text(field.type) or field.name == zones.ZONE_KEY]
    return pq.ParquetWriter(
        path,
        schema,
        compression={field.name: "none" if field.type in dense else "snappy" for field in schema},
        use_dictionary=repetitive,
        write_statistics=[name for name in ("ra", "dec", zones.IS_MARGIN) if name in schema.names],
        write_batch_size=GROUP_ROWS,
    )


def write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write a result, whole or not at all, and return its number of rows."""
    rows = 0
    with atomic_path(path) as partial, _parquet_writer(partial, schema) as writer:
        for table in tables:
            writer.write_table(table)
            rows += len(table)
    return rows


def _stored_form(table: pa.Table, coordinates: Coordinates, ra: Floats, dec: Floats) -> pa.Table:
    """The table with its positions in `ra` and `dec`. Coordinate columns of other names stay beside them."""
    for name, source, values in (("ra", coordinates.ra, ra), ("dec", coordinates.dec, dec)):
        replaced = plain_name(source) == name
        names = unique_names([f"{n}_original" if n.lower() == name and n != source else n for n in table.column_names])
        table = table.rename_columns(names) if names != table.column_names else table
        change = table.set_column if replaced else table.add_column
        place = names.index(source) if replaced else len(names)
        table = change(place, describe(name, pa.float64(), unit="deg").with_nullable(False), to_arrow(values))
    table = table.drop_columns([name for name in (zones.ZONE_KEY, zones.IS_MARGIN) if name in table.column_names])
    # Spark reads neither half floats nor columns without a type.
    wider = {pa.float16(): pa.float32(), pa.null(): pa.string()}
    schema = pa.schema(field.with_type(wider.get(field.type, field.type)) for field in table.schema)
    return pa.Table.from_arrays(table.columns, schema=schema)


def _write_bucket(
    path: Path, parts: Iterable[tuple[int, pa.Table]], schema: pa.Schema, *, margin: bool
) -> Iterator[tuple[int, pa.Table]]:
    """Write the rows of zones as row groups, and yield each."""
    schema = schema.append(pa.field(zones.ZONE_KEY, pa.int32())).append(pa.field(zones.IS_MARGIN, pa.bool_()))
    with _parquet_writer(path, schema) as writer:
        for zone, rows in parts:
            key = np.int32(zones.zone_key(zone))
            for start in range(0, len(rows), GROUP_ROWS):
                group = rows.slice(start, GROUP_ROWS)
                hidden = [to_arrow(np.full(len(group), value)) for value in (key, margin)]
                writer.write_table(pa.Table.from_arrays([*group.columns, *hidden], schema=schema))
                yield zone, group


def _margin_rows(table: pa.Table, margin_arcsec: float) -> Iterator[tuple[int, pa.Table]]:
    """The rows that lie within the margin of the zone below them, and of the zone above."""
    dec = to_numpy(table["dec"])
    zone = zones.zone_of(dec)
    for step in (-1, 1):
        near = zones.zone_of(dec + step * (margin_arcsec / 3600 + SLACK_DEG)) != zone
        if near.any():
            yield step, table.filter(to_arrow(near))


def write_generation(
    folder: Path,
    schema: pa.Schema,
    batches: Iterable[pa.Table],
    coordinates: Coordinates,
    *,
    buckets: int,
    margin_arcsec: float,
    progress: Progress,
) -> Counts:
    if len(set(schema.names)) < len(schema):
        raise InputError(f"two columns are named '{max(schema.names, key=schema.names.count)}'")
    stored = _stored_form(empty_table(schema), coordinates, np.empty(0), np.empty(0)).schema
    counts = Counts()
    with ExitStack() as stack:
        sorter = stack.enter_context(closing(ZoneSorter(folder / "_rows.arrow")))
        margins = stack.enter_context(closing(ZoneSorter(folder / "_margins.arrow")))
        rejected = None
        for batch in batches:
            ra, dec = coordinates.degrees(batch)
            table, bad = _stored_form(batch, coordinates, ra, dec), np.isnan(ra)
            if bad.any():
                numbers = to_arrow(np.flatnonzero(bad) + counts.rows + counts.bad_rows + 1)
                rows = batch.filter(to_arrow(bad)).add_column(0, "_row", numbers)
                rejected = rejected or stack.enter_context(pq.ParquetWriter(folder / zones.REJECTED_FILE, rows.schema))
                rejected.write_table(rows)
                table = table.filter(to_arrow(~bad))
            counts.rows += len(table)
            counts.bad_rows += len(batch) - len(table)
            counts.bytes += table.nbytes
            sorter.add(table, zones.zone_of(to_numpy(table["dec"])))
            for step, rows in _margin_rows(table, margin_arcsec):
                margins.add(rows, zones.zone_of(to_numpy(rows["dec"])) + step)
            progress("Reading", len(batch))

        dealt = sorted(range(zones.ZONES), key=lambda zone: zone % buckets)
        groups = []
        for margin, source in ((False, sorter), (True, margins)):
            for bucket, parts in groupby(source.zones(dealt), key=lambda part: part[0] % buckets):
                path = folder / zones.bucket_file(bucket, margin=margin)
                for number, (zone, group) in enumerate(_write_bucket(path, parts, stored, margin=margin)):
                    if not margin:
                        ra = to_numpy(group["ra"])
                        groups.append((zone, number, len(group), ra[0], ra[-1]))
                        progress("Writing", len(group))
    if not groups:  # Spark learns the columns from a bucket
        list(_write_bucket(folder / zones.bucket_file(0), [], stored, margin=False))
    np.save(folder / zones.GROUPS_FILE, np.array(sorted(groups), zones.GROUP))
    pq.write_table(empty_table(stored), folder / zones.SCHEMA_FILE)
    return counts
