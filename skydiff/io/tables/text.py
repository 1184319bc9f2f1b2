"""Delimited text and ECSV, a block at a time. A column's type is the narrowest that holds all its cells exactly."""

import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import MINUS, TableFile, open_bytes
from skydiff.io.tables.arrow import Column, blank, is_text, to_arrow, to_numpy, trimmed
from skydiff.io.tables.layout import NOT_A_ROW, Layout, ecsv_layout, find_layout, looks_like_row, starts_with_hash_cell

HEAD_CHARACTERS = 4 << 20
MAX_LINE_CHARACTERS = 1 << 20
KEPT_BYTES = 256 << 20
_TYPES = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.string())
_MISSING = r"(?i:|nan|null|none|n/a|#n/a|na|<na>|\\n|-|--|---)"
_KEPT = "kept {} starting with # as data; to comment a row out, put a space after the #"
_LEFT_OUT = "left out {} starting with # that could be data; to keep such a row, quote its first cell"
_SPACE, _TAB, _NEWLINE, _QUOTE = b' \t\n"'

log = logging.getLogger("skydiff.tables")


def _open(path: Path) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def _single_spaced(block: bytes) -> bytes:
    """Leave one space between cells, and none at a line's ends."""
    text = np.frombuffer(block, np.uint8)
    gap = (text == _SPACE) | (text == _TAB)
    if b'"' in block:
        gap &= ~np.logical_xor.accumulate(text == _QUOTE)
    keep = ~(gap & np.roll(gap | (text == _NEWLINE), 1))
    text, gap = np.where(gap, np.uint8(_SPACE), text)[keep], gap[keep]
    return text[~(gap & np.roll(text == _NEWLINE, -1))].tobytes()


def _matching(column: Column, pattern: str) -> np.ndarray:
    return to_numpy(pc.match_substring_regex(column, f"^(?:{pattern})$"), bool)


def _without_comments(text: str, layout: Layout, doubts: Counter[str]) -> str:
    """The rows alone. `doubts` counts what became of the lines that could be a row as well as a comment."""
    comment = "#.*" if layout.typed else NOT_A_ROW
    shape = layout.delimiter, len(layout.fields)

    def judge(found: re.Match[str]) -> str:
        line = found[1]
        if line is None:
            return found[0]
        if (layout.allows_hash_cells or line[:1] == '"') and starts_with_hash_cell(line, *shape):
            doubts[_KEPT] += 1
            return found[0]
        if "#" in line and looks_like_row(line, *shape):
            doubts[_LEFT_OUT] += 1
        return ""

    text, pattern = f"\n{text}\n", rf"\n({comment})(?=\n)"
    if not re.search(pattern, text):
        return text[1:]
    if '"' in text:  # what looks like a comment or a blank line may be inside a quoted cell
        pattern += rf'''|(?<![^{layout.delimiter} \n])"[^"]*+(?:""[^"]*+)*+"'''
    return re.sub(pattern, judge, text)[1:]


def _blocks(path: Path, layout: Layout, doubts: Counter[str]) -> Iterator[bytes]:
    with _open(path) as file:
        for _ in islice(file, layout.skip_lines):
            pass
        while text := file.read(tables.BATCH_BYTES):
            rest = file.readline(MAX_LINE_CHARACTERS)
            if len(rest) == MAX_LINE_CHARACTERS:
                raise InputError(f"has a line of more than {MAX_LINE_CHARACTERS} characters")
            text += rest
            if text.count('"') % 2:  # end the block outside a quoted cell
                more = []
                for line in islice(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1000):
                    more.append(line)
                    if line.count('"') % 2:
                        break
                text += "".join(more)
            if block := _without_comments(text.removesuffix("\n"), layout, doubts).encode():
                yield _single_spaced(block) if layout.delimiter == " " else block


def _cells(path: Path, layout: Layout, *, report: bool) -> Iterator[list[Column]]:
    """The file's cells as trimmed text, with nulls for empty ones."""
    names = [str(number) for number in range(len(layout.fields))]
    ragged: list[csv.InvalidRow] = []

    def refuse(row: csv.InvalidRow) -> str:
        ragged.append(row)
        return "error"

    doubts: Counter[str] = Counter()
    for block in _blocks(path, layout, doubts):
        try:
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=refuse),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise
            row = ragged[0]
            raise InputError(
                f"a row has {row.actual_columns} cells, but the table has {len(names)} columns: {row.text[:120]!r}"
            ) from error
        columns = [trimmed(column) for column in table.columns]
        if len(layout.header) > 1:  # files joined end to end repeat their header
            named, heading = next((place, heading) for place, heading in enumerate(layout.header) if heading)
            repeats = np.flatnonzero(to_numpy(pc.ends_with(columns[named], heading), bool))
            for column, heading in zip(columns, layout.header, strict=True):
                if len(repeats):
                    repeats = repeats[
                        [
                            (cell or "").lstrip("\ufeff") == heading
                            for cell in column.take(to_arrow(repeats)).to_pylist()
                        ]
                    ]
            if len(repeats):
                kept = to_arrow(np.delete(np.arange(len(table)), repeats))
                columns = [column.take(kept) for column in columns]
        yield columns
    for fate, count in doubts.items() if report else ():
        log.warning("skydiff: %s: %s", path, fate.format(f"{count} line{'s' * (count > 1)}"))


def _convert(cells: Column, kind: pa.DataType, layout: Layout) -> Column:
    """The cells as `kind`. Raises ArrowInvalid if one does not fit."""
    if is_text(kind):
        return cells
    if layout.decimal_comma and pa.types.is_floating(kind):
        cells = pc.replace_substring(cells, ",", ".")
    try:
        cells[:64].cast(kind)  # failing costs a message for each cell, so fail early
        return cells.cast(kind)
    except pa.ArrowInvalid:
        if len(cells) > 64:
            _convert(cells[:64], kind, layout)
        cells = pc.replace_substring(cells, MINUS, "-")
        return pc.utf8_ltrim(blank(cells, _matching(cells, _MISSING)), "+").cast(kind)


def _narrowest(cells: Column, allowed: list[pa.DataType], layout: Layout) -> Column:
    """Convert to the first allowed type that loses nothing, and strike from `allowed` what these cells rule out."""

    def strike(*kinds: pa.DataType) -> None:
        allowed[:] = [kind for kind in allowed if kind not in kinds]

    while True:
        kind = allowed[0]
        try:
            values = _convert(cells, kind, layout)
        except pa.ArrowInvalid:
            strike(kind)
            continue
        if is_text(kind) or pa.types.is_boolean(kind) or values.null_count == len(values):
            return values
        strike(pa.bool_())
        floats = to_numpy(values)
        if pa.types.is_integer(kind):
            if (floats < 0).any():
                strike(pa.uint64())
            zeros = cells.filter(reduce(pc.or_, (pc.starts_with(cells, f"{sign}0") for sign in ("", "-", MINUS))))
            if _matching(zeros, "..+").any():  # 007 is a name, and -00 has a sign to keep
                strike(pa.int64(), pa.uint64(), pa.float64())
        long = np.flatnonzero(np.abs(floats) >= 2.0**53)
        if len(long) and _matching(cells.take(to_arrow(long[:1000])), r"\D?\d+(\.0*)?").any():
            strike(pa.float64())
        if kind in allowed:
            return values


def _typed(columns: Sequence[Column], schema: pa.Schema, layout: Layout) -> pa.Table:
    converted = []
    for cells, field in zip(columns, schema, strict=True):
        try:
            converted.append(_convert(cells, field.type, layout))
        except pa.ArrowInvalid as error:
            raise InputError(f"column '{field.name}': {error}") from error
    return pa.Table.from_arrays(converted, schema=schema)


def open_text(path: Path, names: Sequence[str] | None) -> TableFile:
    with _open(path) as file:
        head = file.read(HEAD_CHARACTERS)
    if "\0" in head:
        raise InputError("holds NUL bytes: not a known table format, or text that is not UTF-8; save it as UTF-8")
    lines = head.split("\n")[: -1 if len(head) == HEAD_CHARACTERS else None]
    if any(len(line) > MAX_LINE_CHARACTERS for line in lines) or not lines:
        raise InputError(f"has a line of more than {MAX_LINE_CHARACTERS} characters")
    layout = ecsv_layout(lines) if head.startswith("# %ECSV") else find_layout(lines[:20_000], names)
    schema, rows = pa.schema(layout.fields), None
    kept: list[pa.Table] = []
    if not layout.typed:
        # The last row can change a column's type, so look at all of them first. A small file is then already read.
        allowed, rows, size = [list(_TYPES) for _ in schema], 0, 0
        for columns in _cells(path, layout, report=True):
            values = [_narrowest(cells, kinds, layout) for cells, kinds in zip(columns, allowed, strict=True)]
            schema = pa.schema(field.with_type(kinds[0]) for field, kinds in zip(schema, allowed, strict=True))
            batch = pa.Table.from_arrays(values, schema=schema)
            rows, size = rows + len(batch), size + batch.nbytes
            kept = [*kept, batch] if size <= KEPT_BYTES else []

    def batches() -> Iterator[pa.Table]:
        if kept and kept[0].schema == schema:
            return iter(kept)
        return (_typed(columns, schema, layout) for columns in _cells(path, layout, report=layout.typed))

    return TableFile(schema, batches, rows, layout.headerless)
