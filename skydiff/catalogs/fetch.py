"""Downloads a remote catalogue for a survey's fields. Each whole tile is kept, so a second run resumes or extends."""

import hashlib
import time
import warnings
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.progress import row_progress
from skydiff.catalogs.services import Service
from skydiff.catalogs.store import FETCHED, Store, check_name
from skydiff.catalogs.tiles import Tile, tile_at
from skydiff.catalogs.zones import Kind
from skydiff.console import progress
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.io.tables import read_table
from skydiff.io.tables.arrow import to_arrow
from skydiff.io.tables.sky import find_coordinates

RETRY_PAUSES_S = (2.0, 15.0)
SMALLEST_TILE_DEG = 1 / 256


def _ask(service: Service, tile: Tile) -> pa.Table | None:
    pauses = list(RETRY_PAUSES_S)
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                return service.rows(tile)
        except InputError:
            raise
        except Exception as error:  # the network, the service and astroquery's parsers each have many kinds
            if not pauses:
                cause = " ".join(str(error).split())[:300] or type(error).__name__
                raise SkydiffError(f"fetching stopped: {cause}. Run the same command again to resume") from error
            time.sleep(pauses.pop(0))


def _download(service: Service, tile: Tile, folder: Path) -> None:
    path, split = folder / f"{tile.name}.parquet", folder / f"{tile.name}.split"
    if path.exists():
        return
    table = None if split.exists() else _ask(service, tile)
    if table is None:
        if tile.dec_max - tile.dec_min <= SMALLEST_TILE_DEG:
            ra, dec, _ = tile.cone()
            raise SkydiffError(f"the service cuts its reply short even for a tiny tile at {ra:.4f} {dec:+.4f}")
        split.touch()
        for quarter in tile.quarters():
            _download(service, quarter, folder)
        return
    if len(table):
        ras, decs = find_coordinates(table.schema).degrees(table)
        table = table.filter(to_arrow(tile.holds(ras, decs) | np.isnan(ras)))
    with atomic_path(path) as partial:
        pq.write_table(table, partial)


def _files(tile: Tile, folder: Path) -> list[Path]:
    """The files that hold a tile, whether or not they have been downloaded."""
    if (folder / f"{tile.name}.split").exists():
        return [path for quarter in tile.quarters() for path in _files(quarter, folder)]
    return [folder / f"{tile.name}.parquet"]


def fetch(
    store: Store, name: str, service: Service, tiles: Iterable[Tile], *, kind: Kind | None = None, source: str = ""
) -> Catalog:
    """Download the tiles, then store them with those fetched before by the same request under this name."""
    check_name(name)
    described: Any = service
    request = [(field.name, getattr(service, field.name)) for field in fields(described) if field.name != "url"]
    key = hashlib.sha256(repr((type(service).__name__, request)).encode()).hexdigest()[:12]
    folder = store.root / name / FETCHED / f"1-{key}"
    make_folder(folder)
    for tile in progress(sorted(tiles), f"Fetching {name}"):
        _download(service, tile, folder)
    paths = []
    for stem in sorted({path.stem.partition("-")[0] for path in folder.glob("[0-9]*")}):
        parts = _files(tile_at(*map(int, stem.split("_"))), folder)
        if all(path.exists() for path in parts):
            paths += [path for path in parts if pq.read_metadata(path).num_rows]
    if not paths:
        raise SkydiffError(f"{source or name} has no rows in these fields; nothing was stored")
    schema = pa.unify_schemas([pq.read_schema(path) for path in paths], promote_options="permissive")
    batches = (read_table(path).select(schema.names).cast(schema) for path in paths)
    with row_progress() as bars:
        return store.write_batches(name, schema, batches, kind=kind, source=source, progress=bars)
