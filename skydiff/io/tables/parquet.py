"""Parquet: one file, or a folder of parts as Spark, Dask and pyarrow write them."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import TableFile, first_bytes, reading
from skydiff.io.tables.arrow import blank, fact, text_array, to_arrow, to_numpy

SUFFIXES = (".parquet", ".parq", ".pq")
_HATS_SAMPLE = "data_thumbnail.parquet"  # copies of rows that are in the other files
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"


def _plain_field(field: pa.Field) -> pa.Field:
    """Dictionaries differ from batch to batch, and Arrow cannot pick rows from views, so both are spelled out."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return field.with_type({pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind))


def _open_file(path: Path) -> TableFile:
    with pq.ParquetFile(path) as file:
        count, width, stored = file.metadata.num_rows, file.metadata.num_columns, file.schema_arrow
    schema = pa.schema(map(_plain_field, stored))
    masks = {}
    if described := (stored.metadata or {}).get(b"table_meta_yaml"):
        from skydiff.io.tables.astropy import described_columns

        facts = {field.name: field.metadata for field in described_columns(described.decode().splitlines())[0]}
        # astropy leaves arbitrary values in masked cells, and marks them in a column of their own.
        masks = {name: f"{name}.mask" for name in facts if pa.field(f"{name}.mask", pa.bool_()) in stored}
        kept = [field for field in schema if field.name not in masks.values()]
        schema = pa.schema(field.with_metadata(facts.get(field.name) or {}) for field in kept)

    def batches() -> Iterator[pa.Table]:
        rows = max(1024, tables.BATCH_BYTES // (8 * max(1, width)))
        with pq.ParquetFile(path, buffer_size=1 << 18, pre_buffer=False) as file:
            for batch in file.iter_batches(rows, use_threads=False):
                columns = [
                    blank(column, to_numpy(batch[masks[name]], bool)) if name in masks else column
                    for name, column in zip(stored.names, batch.columns, strict=True)
                    if name not in masks.values()
                ]
                yield pa.Table.from_arrays(columns, schema=schema)

    return TableFile(schema, batches, count)


def _parts(folder: Path) -> Iterator[Path]:
    """Only folders named `key=value` are entered: others hold other tables, such as a HATS catalogue's margins."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and "=" in path.name and path.name[0] != ".":
            yield from _parts(path)
        elif path.name[0] in "._" or path.name == _HATS_SAMPLE:
            continue
        elif path.is_dir():
            if inner := next((each for each in path.rglob("*") if each.suffix.lower() in SUFFIXES), None):
                raise InputError(f"has Parquet files in a subfolder, such as {inner}; give the folder of one table")
        elif path.suffix.lower() in SUFFIXES or first_bytes(path).startswith(b"PAR1"):
            yield path


def _partition_keys(paths: list[Path]) -> dict[str, pa.Array]:
    """The columns that are kept in the names of subfolders, with one value for each file."""
    names = [[name.partition("=") for name in path.parts[:-1]] for path in paths]
    pairs = [{unquote(key): unquote(value) for key, _, value in each} for each in names]
    columns = {}
    for key in dict.fromkeys(key for each in pairs for key in each):
        values = [each.get(key, _NO_KEY) for each in pairs]
        column = blank(text_array(values), np.equal(values, _NO_KEY))
        whole = all(re.fullmatch(rf"0|-?[1-9][0-9]{{0,17}}|{_NO_KEY}", value) for value in values)
        columns[key] = column.cast(pa.int64()) if whole else column
    return columns


def _meaning(field: pa.Field) -> list[str]:
    return [fact(field, key) for key in ("unit", "frame", "equinox")]


def _open_folder(folder: Path) -> TableFile:
    """Files with the same columns as one table. A column's type is one that holds its values in every file."""
    if (folder / "_delta_log").is_dir():
        raise InputError("a Delta table, whose files may hold deleted rows; export it as plain Parquet")
    if not (paths := list(_parts(folder))):
        raise InputError("a folder that holds no Parquet files")
    shown = [path.relative_to(folder) for path in paths]
    parts: list[TableFile] = []
    for path in shown:
        with reading(path):
            parts.append(_open_file(folder / path))
        ours, first = ({(field.name, *_meaning(field)) for field in part.schema} for part in (parts[-1], parts[0]))
        if ours != first:
            raise InputError(f"{shown[0]} and {path} differ in column '{min(ours ^ first)[0]}' or its unit or frame")
    own = pa.unify_schemas([part.schema for part in parts], promote_options="permissive")
    added = {name: values for name, values in _partition_keys(shown).items() if name not in own.names}
    schema = pa.schema([*own, *(pa.field(name, values.type) for name, values in added.items())])

    def batches() -> Iterator[pa.Table]:
        for number, part in enumerate(parts):
            with reading(shown[number]):
                for batch in part.batches():
                    repeated = [values.take(to_arrow(np.full(len(batch), number))) for values in added.values()]
                    yield pa.Table.from_arrays([*batch.select(own.names).columns, *repeated], schema=schema)

    return TableFile(schema, batches, sum(part.rows or 0 for part in parts))


def open_parquet(path: Path) -> TableFile:
    return _open_folder(path) if path.is_dir() else _open_file(path)
