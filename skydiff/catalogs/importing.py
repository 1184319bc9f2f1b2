"""A user's table file into the store."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.progress import row_progress
from skydiff.catalogs.store import Store, check_name
from skydiff.catalogs.zones import IS_MARGIN, Kind
from skydiff.console import progress_bar
from skydiff.errors import InputError
from skydiff.io.tables import find_column, open_table, reading
from skydiff.io.tables.arrow import to_arrow, to_numpy
from skydiff.io.tables.sky import find_coordinates
from skydiff.site import suggestion


def _kept(schema: pa.Schema, wanted: Sequence[str]) -> list[str]:
    for name in wanted:
        if find_column(schema, name) is None:
            raise InputError(f"no column '{name}'{suggestion(name, schema.names)}")
    return list(dict.fromkeys(str(find_column(schema, name)) for name in wanted))


def import_table(
    store: Store,
    path: Path,
    name: str,
    *,
    kind: Kind | None = None,
    ra: str | None = None,
    dec: str | None = None,
    ra_unit: str | None = None,
    columns: Sequence[str] | None = None,
    table: str | None = None,
) -> Catalog:
    """`columns` names the columns of a file without a header, and for any other file chooses which to keep."""
    check_name(name)
    with progress_bar("Looking through the file"):
        opened = open_table(path, names=columns, table=table)
    schema, batches = opened.schema, opened.batches()
    if pa.field(IS_MARGIN, pa.bool_()) in schema:  # a store's own files, which hold some rows twice
        batches = (batch.filter(to_arrow(~to_numpy(batch[IS_MARGIN], bool))) for batch in batches)
    with reading(path):
        coordinates = find_coordinates(schema, ra=ra, dec=dec, ra_unit=ra_unit)
        if columns and not opened.headerless:
            kept = _kept(schema, [*columns, *coordinates.columns])
            schema, batches = pa.schema(map(schema.field, kept)), (batch.select(kept) for batch in batches)
    with row_progress(opened.rows) as progress:
        return store.write_batches(
            name, schema, batches, coordinates=coordinates, kind=kind, source=path.name, progress=progress
        )
