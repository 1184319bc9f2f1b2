"""Cross-matches on one machine: positions in memory, or stored catalogues of any size."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from skydiff.catalogs import geometry, zones
from skydiff.catalogs.catalog import SEPARATION, Catalog, positions
from skydiff.catalogs.geometry import Indices
from skydiff.catalogs.kernel import Pairs, SkyIndex
from skydiff.catalogs.progress import Progress
from skydiff.cli import default_threads
from skydiff.io.tables.arrow import describe, empty_table, take_rows, to_arrow, to_numpy

CHUNK_BYTES = 32 << 20
MAX_THREADS = 4


def match_positions(
    ra1: ArrayLike, dec1: ArrayLike, ra2: ArrayLike, dec2: ArrayLike, radius_arcsec: ArrayLike, *, nearest: bool = False
) -> Pairs:
    """The rows of each pair within the radius, and its separation. `nearest` keeps one pair for each first position."""
    geometry.check_radius(radius_arcsec)
    index = SkyIndex.of(
        *geometry.as_positions(ra2, dec2), float(np.asarray(radius_arcsec).max(initial=0)), nearest=nearest
    )
    return index.pairs(*geometry.as_positions(ra1, dec1), radius_arcsec, nearest=nearest)


def joined_names(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The columns of a match. Names that clash, in any letter case, get `_a` and `_b`."""
    clashes = {name.lower() for name in first} & {name.lower() for name in second} | {SEPARATION}
    taken = {name.lower() for name in (*first, *second)}
    joined = []
    for names, suffix in ((first, "_a"), (second, "_b")):
        for name in names:
            if name.lower() in clashes:
                name += suffix
                while name.lower() in taken or name in joined:
                    name += suffix
            joined.append(name)
    return [*joined, SEPARATION]


def joined_schema(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    fields = [*first, *second, describe(SEPARATION, pa.float64(), unit="arcsec").with_nullable(False)]
    return pa.schema(map(pa.Field.with_name, fields, joined_names(first.names, second.names), strict=True))


def join(first: pa.Table, second: pa.Table, pairs: Pairs, schema: pa.Schema) -> pa.Table:
    left, right = take_rows(first, pairs.query), take_rows(second, pairs.target)
    return pa.Table.from_arrays([*left, *right, to_arrow(pairs.separation_arcsec)], schema=schema)


def group_runs(chosen: Indices, sizes: NDArray[np.integer], share: float = 1) -> list[Indices]:
    """Cut row groups into runs of about a chunk's bytes, or a share of those."""
    cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // (share * CHUNK_BYTES))) + 1
    return np.split(chosen, cuts) if len(chosen) else []


class Match:
    """All pairs between two stored catalogues, or the nearest row of `second` for each row of `first`."""

    def __init__(self, first: Catalog, second: Catalog, radius_arcsec: float, *, nearest: bool = False) -> None:
        geometry.check_radius(radius_arcsec)
        self.first, self.second = first, second
        self.radius_arcsec, self.nearest = radius_arcsec, nearest
        self.schema = joined_schema(first.schema, second.schema)

    def _partners(self, chunk: Indices, rows: pa.Table) -> Indices:
        """The row groups of `second` that may hold a partner of the chunk's rows."""
        groups, radius = self.first.groups[chunk], self.radius_arcsec / 3600 + geometry.SLACK_DEG
        bottom = groups["zone"] * zones.ZONE_DEG - 90
        top = bottom + zones.ZONE_DEG
        reach = geometry.ra_reach(np.maximum(-bottom, top), radius)
        near = zones.groups_in_boxes(
            self.second.groups, groups["ra_min"] - reach, groups["ra_max"] + reach, bottom - radius, top + radius
        )
        if len(rows) * (1 + 2 * radius / zones.ZONE_DEG) < 50 * len(near):  # few rows: look where each one is
            return zones.groups_in_cones(self.second.groups, *positions(rows), self.radius_arcsec)
        return near

    def _chunk(self, chunk: Indices) -> Iterator[pa.Table]:
        left = self.first.read_groups(chunk)
        ra, dec = positions(left)
        partners = self._partners(chunk, left)
        pieces = group_runs(partners, self.second.groups["rows"][partners] * self.second.manifest.row_bytes // 2)
        best, best_rows = empty_table(self.schema), np.empty(0, np.int64)
        step = max(1024, 2 * CHUNK_BYTES // (self.first.manifest.row_bytes + self.second.manifest.row_bytes))
        for piece in pieces:
            right = self.second.read_groups(piece)
            index = SkyIndex.of(*positions(right), self.radius_arcsec, nearest=self.nearest)
            for pairs in index.stream(ra, dec, self.radius_arcsec, nearest=self.nearest):
                if not self.nearest or len(pieces) == 1:
                    for start in range(0, len(pairs.query), step):
                        yield join(left, right, pairs.take(slice(start, start + step)), self.schema)
                    continue
                best = pa.concat_tables([best, join(left, right, pairs, self.schema)])
                best_rows = np.concatenate([best_rows, pairs.query])
                order = np.lexsort((to_numpy(best[SEPARATION]), best_rows))
                order = order[np.diff(best_rows[order], prepend=-1) > 0]
                best, best_rows = best.take(to_arrow(order)), best_rows[order]
        if len(best):
            yield best

    def batches(self, progress: Progress = lambda stage, rows: None) -> Iterator[pa.Table]:
        """The matched rows, in an order that does not depend on the number of threads."""
        groups, others = self.first.groups, self.second.groups
        # A chunk is sized by its own bytes and by those of `second` in the same stretch of sky.
        passed = np.searchsorted(512.0 * others["zone"] + others["ra_min"], 512.0 * groups["zone"] + groups["ra_max"])
        beside = np.diff(np.cumsum([0, *others["rows"]])[passed], prepend=0) * self.second.manifest.row_bytes
        sizes = np.maximum(groups["rows"] * self.first.manifest.row_bytes, beside)
        # Small chunks reuse memory and share out evenly, but each reads again the zones at its edges.
        chunks = group_runs(np.arange(len(groups)), sizes, np.clip(sizes.sum() / 30 / CHUNK_BYTES, 0.4, 1))
        for chunk, tables in zip(chunks, _ahead([partial(self._chunk, chunk) for chunk in chunks]), strict=True):
            yield from tables
            progress("Matching", int(groups["rows"][chunk].sum()))

    def table(self) -> pa.Table:
        return pa.concat_tables([empty_table(self.schema), *self.batches()])


def _ahead[T](jobs: Sequence[Callable[[], Iterator[T]]]) -> Iterator[Iterator[T]]:
    """Each job's items in turn. Threads work out the first items of the next few jobs meanwhile."""

    def begin(job: Callable[[], Iterator[T]]) -> Iterator[T]:
        items = job()
        return chain(list(islice(items, 2)), items)

    threads = default_threads(MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(begin, jobs, buffersize=threads)
