"""Delimited text and ECSV, a block at a time. A column's type is the narrowest that holds all its cells exactly."""

import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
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
from skydiff.io.tables import DECIMAL, MINUS, TableFile, open_bytes
from skydiff.io.tables.arrow import Column, blank, is_text, matching, to_arrow, to_numpy, trimmed
from skydiff.io.tables.layout import (
    COMMENT,
    NOT_A_ROW,
    Layout,
    ecsv_layout,
    find_layout,
    looks_like_row,
    starts_with_hash_cell,
)

HEAD_CHARACTERS = 4 << 20
MAX_LINE_CHARACTERS = 1 << 20
KEPT_BYTES = 256 << 20
_TYPES = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_(), pa.string())
_MISSING = r"(?i:|nan|null|none|n/a|#n/a|na|<na>|\\n|-|--|---)"
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.\d+)?|(?:\.\d{3})+,\d+|(?:[ '\x{a0}\x{202f}]\d{3})+(?:[.,]\d+)?)"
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


def _without_comments(text: str, layout: Layout, left_out: Callable[[str], None]) -> str:
    """The rows alone. `left_out` is told of each row that is commented out."""
    comment = COMMENT if layout.typed else NOT_A_ROW
    shape = layout.delimiter, len(layout.fields)

    def judge(found: re.Match[str]) -> str:
        line = found[1]
        if line is None:
            return found[0]
        if starts_with_hash_cell(line, *shape):
            if line.lstrip()[0] == '"':
                return found[0]
            if layout.hash_cells:
                raise InputError(
                    f"{line[:120]!r} could be a row or a comment; quote its first cell to keep it, "
                    "or put a space after the # to leave it out"
                )
        if "#" in line and looks_like_row(line, *shape):
            left_out(line)
        return ""

    text, pattern = f"\n{text}\n", rf"\n({comment})(?=\n)"
    if not re.search(pattern, text):
        return text[1:]
    if '"' in text:  # what looks like a comment or a blank line may be inside a quoted cell
        pattern += rf'''|(?<![^{layout.delimiter} \n])"[^"]*+(?:""[^"]*+)*+"'''
    return re.sub(pattern, judge, text)[1:]


def _blocks(path: Path, layout: Layout, left_out: Callable[[str], None]) -> Iterator[bytes]:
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
            if block := _without_comments(text.removesuffix("\n"), layout, left_out).encode():
                yield _single_spaced(block) if layout.delimiter == " " else block


def _cells(path: Path, layout: Layout, *, report: bool) -> Iterator[list[Column]]:
    """The file's cells as trimmed text, with nulls for empty ones."""
    names = [str(number) for number in range(len(layout.fields))]
    ragged: list[csv.InvalidRow] = []

    def refuse(row: csv.InvalidRow) -> str:
        ragged.append(row)
        return "error"

    commented, example = 0, ""

    def left_out(line: str) -> None:
        nonlocal commented, example
        commented, example = commented + 1, example or line[:120]

    for block in _blocks(path, layout, left_out):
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
    if commented and report:
        count = f"{commented} line{'s' * (commented > 1)}"
        log.warning("skydiff: %s: left out %s starting with # that could be data, such as %r", path, count, example)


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
        return pc.utf8_ltrim(blank(cells, matching(cells, _MISSING)), "+").cast(kind)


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
            if matching(zeros, "..+").any():  # 007 is a name, and -00 has a sign to keep
                strike(pa.int64(), pa.uint64(), pa.float64())
        long = np.flatnonzero(np.abs(floats) >= 2.0**53)
        if len(long) and matching(cells.take(to_arrow(long[:1000])), r"\D?\d+(\.0*)?").any():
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


def _warn_of_grouped_digits(path: Path, name: str, cells: Column) -> None:
    """Whether `57,000` is a whole number only its writer knows, so such columns stay text."""
    numeric = matching(cells.drop_null()[:1], rf"{_GROUPED}|{DECIMAL}|[+-]?\d+,\d+|{_MISSING}").any()
    if numeric and (grouped := matching(cells, _GROUPED)).any():
        cell = cells[int(grouped.argmax())].as_py()
        log.warning("skydiff: %s: column '%s' stays text, as %r may have a thousands separator", path, name, cell)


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
    # A separator at the start or end of every line makes a column with no name and no cells.
    unnamed = {place for place, heading in enumerate(layout.header) if not heading}
    empty = {len(schema) - 1} - set(range(len(names or ()))) if layout.headerless else unnamed
    if not layout.typed:
        # The last row can change a column's type, so look at all of them first. A small file is then already read.
        allowed, rows, size = [list(_TYPES) for _ in schema], 0, 0
        for columns in _cells(path, layout, report=True):
            values = [_narrowest(cells, kinds, layout) for cells, kinds in zip(columns, allowed, strict=True)]
            for field, cells, kinds in zip(schema, columns, allowed, strict=True):
                if is_text(kinds[0]) and not (rows and is_text(field.type)):
                    _warn_of_grouped_digits(path, field.name, cells)
            schema = pa.schema(field.with_type(kinds[0]) for field, kinds in zip(schema, allowed, strict=True))
            batch = pa.Table.from_arrays(values, schema=schema)
            empty = {place for place in empty if columns[place].null_count == len(batch)}
            rows, size = rows + len(batch), size + batch.nbytes
            kept = [*kept, batch] if size <= KEPT_BYTES else []
    places = [place for place in range(len(schema)) if place not in empty]

    def batches() -> Iterator[pa.Table]:
        again = (_typed(columns, schema, layout) for columns in _cells(path, layout, report=layout.typed))
        return (batch.select(places) for batch in (kept if kept and kept[0].schema == schema else again))

    return TableFile(pa.schema(map(schema.field, places)), batches, rows, layout.headerless)
