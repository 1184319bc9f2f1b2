"""Sorts any number of rows by zone and RA in bounded memory, spilling sorted runs to one scratch file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skydiff.catalogs import zones
from skydiff.io.tables.arrow import to_arrow, to_numpy

RUN_BYTES = 128 << 20
PIECES_PER_RUN = 256


def _by_zone(held: list[tuple[pa.Table, NDArray[np.int16]]]) -> Iterator[tuple[int, pa.Table]]:
    """Sort rows that come with their zones. The list is emptied, which frees their memory early."""
    table = pa.concat_tables(rows for rows, _ in held).combine_chunks()
    zone = np.concatenate([zone for _, zone in held])
    held.clear()
    table = table.take(to_arrow(zones.zone_order(zone, to_numpy(table["ra"]))))
    counts = np.bincount(zone)
    for number, start in zip(np.flatnonzero(counts), (np.cumsum(counts) - counts)[counts > 0], strict=True):
        yield int(number), table.slice(start, counts[number])


class ZoneSorter:
    """Takes rows in any order, then gives each zone's rows in order of RA, in one or more tables."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._writer: pa.RecordBatchFileWriter | None = None
        self._pending: list[tuple[pa.Table, NDArray[np.int16]]] = []
        self._pending_bytes = 0
        self._pieces: list[np.ndarray] = []

    def add(self, table: pa.Table, zone: NDArray[np.int16]) -> None:
        self._pending.append((table, zone))
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= RUN_BYTES:
            self._spill()

    def _spill(self) -> None:
        self._writer = self._writer or pa.ipc.new_file(str(self._scratch), self._pending[0][0].schema)
        step = max(16, sum(len(zone) for _, zone in self._pending) // PIECES_PER_RUN)
        pieces = []
        for zone, rows in _by_zone(self._pending):
            for batch in rows.to_batches(step):
                self._writer.write_batch(batch)
                pieces.append((zone, batch.nbytes, to_numpy(batch["ra"])[0]))
        self._pieces.append(np.array(pieces).reshape(-1, 3))
        self._pending_bytes = 0

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
        self._scratch.unlink(missing_ok=True)

    def zones(self, order: Iterable[int]) -> Iterator[tuple[int, pa.Table]]:
        """The rows of the zones, which come in the given order."""
        if self._writer is None:
            held = dict(_by_zone(self._pending)) if self._pending else {}
            yield from ((zone, held[zone]) for zone in order if zone in held)
            return
        if self._pending:
            self._spill()
        self._writer.close()
        self._writer = None
        zone_of_piece, sizes, first_ra = np.concatenate(self._pieces).T
        with pa.OSFile(str(self._scratch)) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            for zone in order:
                pieces = np.flatnonzero(zone_of_piece == zone)
                pieces = pieces[np.argsort(first_ra[pieces], kind="stable")]
                # A zone too big for memory is merged a stretch of RA at a time.
                cuts = np.flatnonzero(np.diff(np.cumsum(sizes[pieces]) // RUN_BYTES)) + 1
                left: list[pa.Table] = []
                for part, limit in zip(np.split(pieces, cuts), [*first_ra[pieces[cuts]], np.inf], strict=True):
                    if len(part):
                        left.append(pa.Table.from_batches([reader.get_batch(piece) for piece in part]))
                        rows = pa.concat_tables(left).combine_chunks()
                        rows = rows.take(to_arrow(np.argsort(to_numpy(rows["ra"]), kind="stable")))
                        ready = int(np.searchsorted(to_numpy(rows["ra"]), limit, side="right"))
                        left = [rows.slice(ready)]
                        yield zone, rows.slice(0, ready)
