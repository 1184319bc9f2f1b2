"""Finds where a text table starts, what separates its cells and what its columns are called."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa

from skydiff.errors import InputError
from skydiff.io.tables import DECIMAL, MAX_COLUMNS, plain_name, split_unit, unique_names
from skydiff.io.tables.arrow import describe, is_text

_SPREADSHEET_ERROR = r"#(?:N/|(?:REF|VALUE|DIV/0|NUM|NULL)!|NAME\?)"
COMMENT = rf"(?!{_SPREADSHEET_ERROR})#.*"
# A comment, a blank line, a row of empty cells or a rule.
NOT_A_ROW = rf'[ \t]*+(?:"?{COMMENT}|[-=+|,;:" \t]*+)'
_NUMBER = re.compile(rf"{DECIMAL}|[+\-\u2212]?\d[\d.,: hdms°'\"]*")
_DEGREES = re.compile(r"""(?i)[(\["]?(deg(rees?)?|d:m:s|dd:mm:ss(\.s+)?)[)\]"]?""")
_SEXTRACTOR = re.compile(r"#\s+(\d+)\s+(\w+)")


@dataclass(frozen=True)
class Layout:
    fields: list[pa.Field]
    delimiter: str
    skip_lines: int
    headerless: bool = False
    decimal_comma: bool = False
    typed: bool = False
    header: list[str] = field(default_factory=list)
    hash_cells: bool = False  # whether a row may start with a bare `#`, as a name may where nothing quotes it


def split(line: str, delimiter: str) -> list[str]:
    line = line.replace("\t", " ").strip() if delimiter == " " else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error as error:
        raise InputError(f"not a table: {error}") from error


def _is_heading(cells: Sequence[str]) -> bool:
    return any(cells) and not any(_NUMBER.fullmatch(cell) for cell in cells)


def looks_like_row(comment: str, delimiter: str, width: int) -> bool:
    """Whether a line that starts with `#` has the table's cells, with a number among those after the first."""
    cells = split(re.sub(r"^\s*#\s+", "", comment), delimiter)
    return "#" in comment and len(cells) == width and any(map(_NUMBER.fullmatch, cells[1:]))


def starts_with_hash_cell(line: str, delimiter: str, width: int) -> bool:
    """Whether a line could be a row with a first cell such as `#12`."""
    return bool(re.match(r'\s*(#\S|"#)', line)) and looks_like_row(line, delimiter, width)


def _is_units(cells: Sequence[str]) -> bool:
    return any(map(_DEGREES.fullmatch, cells)) or cells.count("rad") > 1


def _delimiter(lines: Sequence[str]) -> tuple[str, int]:
    """The delimiter that cuts most lines into equally many cells, and that number."""
    scores = {}
    for delimiter in "\t;|, ":
        widths = Counter(len(split(line, delimiter)) for line in lines)
        width, count = max(widths.items(), key=lambda item: (item[0] > 1, item[1], item[0]))
        if width > 1:
            scores[delimiter] = (count, width)
    if not scores:
        return ",", 1
    # Commas may be decimal marks, and spaces may be inside cells, so they yield to the others unless clearly better.
    best = max(count for count, _ in scores.values())
    delimiter = next(delimiter for delimiter, (count, _) in scores.items() if count > best / 2)
    if delimiter != " " and scores.get(" ", (0, 0)) > scores[delimiter]:
        loose = delimiter == "\t" or delimiter not in lines[0]
        if loose and scores[" "][0] == len(lines) > scores[delimiter][0]:
            delimiter = " "
    return delimiter, scores[delimiter][1]


def _commented_header(comments: Sequence[str], delimiter: str, width: int) -> list[str] | None:
    numbered = {int(found[1]): found[2] for line in comments if (found := _SEXTRACTOR.match(line))}
    if len(numbered) > 1 and min(numbered) == 1 and max(numbered) <= width:
        return [numbered.get(number, "") for number in range(1, width + 1)]
    for line in reversed(comments):
        cells = split(line.strip().lstrip("#"), delimiter)
        if len(cells) == width and _is_heading(cells) and not _is_units(cells):
            return cells
    return None


def _has_decimal_commas(cells: Sequence[str], delimiter: str) -> bool:
    commas = [cell for cell in cells if re.fullmatch(r"[+-]?[\d: ]+,\d+(?:[eE][+-]?\d+)?", cell)]
    if any(re.fullmatch(r"[+-]?\d*\.\d+", cell) for cell in cells) and delimiter != ";":
        return False
    return any(delimiter == ";" or not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)


def find_layout(lines: Sequence[str], names: Sequence[str] | None) -> Layout:
    """The layout of a table that starts with these lines."""
    rows = list(islice(((n, line) for n, line in enumerate(lines) if not re.fullmatch(NOT_A_ROW, line)), 200))
    if not rows:
        raise InputError("holds no table: it is empty, or has only comments")
    delimiter, width = _delimiter([line for _, line in rows])
    if width > MAX_COLUMNS:
        raise InputError(f"has {width} columns; the limit is {MAX_COLUMNS}")
    cut = [(number, split(line, delimiter)) for number, line in rows]
    # Title lines are narrower than the table, even when a spreadsheet has padded them with empty cells.
    filled = [sum(map(bool, cells)) for _, cells in cut]
    full = [i for i, (_, cells) in enumerate(cut) if len(cells) == width and filled[i] >= min(2, width)] or [0]
    data = next((i for i in full if not _is_heading(cut[i][1])), None)
    above = [i for i in range(data if data is not None else full[0] + 1) if _is_heading(cut[i][1])]
    units: list[str] = []
    if len(above) > 1 and _is_units(cut[above[-1]][1]):
        units, units_line = cut[above[-1]][1], cut[above.pop()][0]
    wide = [i for i in above if filled[i] >= min(2, width) and (delimiter != " " or len(cut[i][1]) == width)]
    if wide:

        def merit(i: int) -> tuple[int, ...]:
            # The others are titles above, which spaces easily cut to the same width, or rows below without a number.
            starts = {plain_name(cell)[:2] for cell in cut[i][1]}
            return len(cut[i][1]) == width, {"ra", "de"} <= starts, filled[i], i if delimiter == " " else -i

        line, header = cut[max(wide, key=merit)]
        start = (units_line if units else line) + 1
    else:
        start = cut[next(i for i, (_, cells) in enumerate(cut) if i >= (data or 0) or not _is_heading(cells))][0]
        start = cut[full[0]][0] if filled[0] < width and full[0] > 0 and start < cut[full[0]][0] else start
        if delimiter != " ":
            start = next((n for n in range(start) if starts_with_hash_cell(lines[n], delimiter, width)), start)
        header = _commented_header([line for line in lines[:start] if "#" in line], delimiter, width) or []
        if header and names and not {name.lower() for name in names} & {cell.lower() for cell in header}:
            header = []
    if not header and names and len(names) > width:
        raise InputError(f"has {width} columns, but {len(names)} names were given")
    headings = header or [*(names or ()), *[""] * (width - len(names or ()))]
    units += [""] * len(headings)
    fields = [
        describe(name, pa.string(), unit=unit.strip("()[]") or split_unit(name)[1])
        for name, unit in zip(unique_names(headings), units, strict=False)
    ]
    body = [row for number, row in cut if number >= start]
    decimal_comma = _has_decimal_commas([cell for row in body for cell in row], delimiter)
    # Before a number, or in plain columns between spaces, `#` is how people take a row out.
    numbered = 2 * sum(bool(_NUMBER.fullmatch(row[0])) for row in body) > len(body)
    hash_cells = delimiter != " " and not numbered
    return Layout(fields, delimiter, start, not header, decimal_comma, header=header, hash_cells=hash_cells)


def ecsv_layout(lines: Sequence[str]) -> Layout:
    from skydiff.io.tables.astropy import described_columns

    end = next((number for number, line in enumerate(lines) if line.strip() and line[0] != "#"), None)
    if end is None:
        raise InputError("the ECSV header is followed by no column names")
    fields, delimiter = described_columns(line[2:] for line in lines[1:end] if not line.startswith("##"))
    if not fields:
        raise InputError("the ECSV header describes no columns")
    return Layout(fields, delimiter, end + 1, typed=True, hash_cells=is_text(fields[0].type))
