"""The one reader of users' tables: delimited text, ECSV, FITS, Parquet and VOTable, whole or in batches."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.io.tables.arrow import blank, empty_table, is_number, matching, to_numpy

BATCH_BYTES = 16 << 20
MAX_COLUMNS = 5000
DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
MINUS = "\u2212"
_UNIT_SUFFIX = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")


@dataclass(frozen=True)
class TableFile:
    """An opened table. Every batch has `schema`, whose fields carry their `unit` and `ucd` where the file has them."""

    schema: pa.Schema
    batches: Callable[[], Iterator[pa.Table]]
    rows: int | None = None
    headerless: bool = False

    def read(self) -> pa.Table:
        return pa.concat_tables(list(self.batches()) or [empty_table(self.schema)])


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, unpacking it if it is gzipped."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")  # type: ignore[return-value]


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(4096)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes a reader raise into one line that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path}: not a known table format, or text that is not UTF-8; save it as UTF-8") from error
    except (InputError, OSError, EOFError, ValueError, zlib.error, pa.ArrowException) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"{path}: {cause[:400]}") from error


def open_table(path: str | Path, *, names: Sequence[str] | None = None, table: str | None = None) -> TableFile:
    """Open a table of any known format, which its content tells, or a folder of Parquet files.

    `names` names the columns of a text file that has no header. `table` picks, by name or number, one of the
    several tables in a FITS file or VOTable.
    """
    path = Path(path)
    with reading(path):
        if path.is_dir() or (start := first_bytes(path)).startswith(b"PAR1"):
            from skydiff.io.tables.parquet import open_parquet

            opened = open_parquet(path)
        elif start.startswith(b"SIMPLE  ="):
            from skydiff.io.tables.astropy import open_fits

            opened = open_fits(path, table)
        elif re.match(rb"(\xef\xbb\xbf)?\s*<(\?xml|!|(\w+:)?VOTABLE)", start):
            from skydiff.io.tables.votable import open_votable

            opened = open_votable(lambda: open_bytes(path), table)
        elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("a workbook or zip archive; save the table as CSV")
        else:
            from skydiff.io.tables.text import open_text

            opened = open_text(path, names)

    def batches() -> Iterator[pa.Table]:
        with reading(path):
            yield from opened.batches()

    return replace(opened, batches=batches)


def read_table(path: str | Path, *, names: Sequence[str] | None = None, table: str | None = None) -> pa.Table:
    return open_table(path, names=names, table=table).read()


def unique_names(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"col{number}"
        while name in taken:
            name = f"{name}_{number}"
        taken[name] = None
    return list(taken)


def split_unit(name: str) -> tuple[str, str]:
    """The name and the unit of a heading such as `RA (deg)`."""
    found = _UNIT_SUFFIX.search(name)
    return (name[: found.start()].strip(), found[1].strip()) if found else (name, "")


def plain_name(name: str) -> str:
    """A heading without its case, punctuation and unit."""
    return re.sub(r"[\W_]", "", split_unit(name)[0].lower())


def find_column(schema: pa.Schema, *names: str) -> str | None:
    """The column that the first of `names` to fit stands for, however its case and punctuation are written."""
    columns = schema.names
    plain = {plain_name(column): column for column in reversed(columns)}
    for name in names:
        if name in columns:
            return name
        if plain_name(name) in plain:
            return plain[plain_name(name)]
    return None


def numbers(table: pa.Table, name: str, *, strict: bool = False) -> NDArray[np.float64]:
    """A column as floats, with NaN where it is empty or holds no number.

    `strict` refuses a cell that has digits but is no number, for callers that would put a default in its place.
    """
    column = table[name]
    if is_number(column.type):
        return to_numpy(column)
    import pyarrow.compute as pc

    try:
        text = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.string())), MINUS, "-")
    except pa.ArrowException as error:
        raise InputError(f"column '{name}' holds {column.type}, not numbers") from error
    missing = ~matching(text, DECIMAL)
    if strict and (unread := missing & matching(text, r"(?s).*\pN.*")).any():
        cell = text[int(unread.argmax())].as_py()[:60]
        raise InputError(f"{cell!r} in column '{name}' is not a plain number, such as 57000.5")
    return to_numpy(blank(text, missing))
