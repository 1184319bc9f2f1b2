"""The current candidates, as a list or a file. A file is streamed, so it may be larger than memory."""

from collections.abc import Buffer, Iterator
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import psycopg

from skydiff import __version__, db
from skydiff.console import print_json, print_table, progress
from skydiff.errors import InputError
from skydiff.io.atomic import atomic_path, make_folder

type Batches = Iterator[tuple[Buffer, ...]]  # of the server's CSV rows

BATCH_ROWS = 50_000
# Name, type, unit and source.
COLUMNS = (
    ("id", "int64", "", "c.id"),
    ("frame", "string", "", "s.name"),
    ("ccd", "int32", "", "c.ccd"),
    ("night", "string", "", "c.day"),
    ("mjd", "float64", "d", "c.mjd"),
    ("field", "string", "", "c.field"),
    ("filter", "string", "", "c.filter"),
    ("x", "float64", "", "c.x"),
    ("y", "float64", "", "c.y"),
    ("ra", "float64", "deg", "c.ra"),
    ("dec", "float64", "deg", "c.dec"),
    *((name, "float64", "", f"c.{name}") for name in ("flux", "flux_err", "snr", "mag", "mag_err", "real_bogus")),
    ("is_real", "bool", "", "c.is_real"),
    ("flags", "int32", "", "c.flags"),
    ("object", "string", "", "c.object"),
    ("verdict", "string", "", "c.verdict"),
    ("verdict_reason", "string", "", "c.verdict_reason"),
    ("subtraction_id", "int64", "", "c.subtraction_id"),
)
NAMES = ",".join(name for name, *_ in COLUMNS)
# Cells as Python writes them. The server's own 5 for 5.0 would make a reader guess that a column holds integers.
BOOL = "CASE WHEN {0} THEN 'True' ELSE 'False' END"
FLOAT = """CASE WHEN {0} <> trunc({0}) THEN {0}::text WHEN abs({0}) < 1e15 THEN {0}::text || '.0'
                ELSE replace(lower({0}::text), 'infinity', 'inf') END"""
# No text may become a formula in a spreadsheet. The slow pattern skips what starts with a digit or letter.
SPACE = r"[\s\u001c-\u001f\u0085\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
INERT = f"""CASE WHEN ascii({{0}}) BETWEEN 48 AND 57 OR ascii({{0}}) BETWEEN 65 AND 122 THEN {{0}}
                 ELSE regexp_replace({{0}}, '^(?={SPACE}*[=+@-])', '''') END"""
LISTED = {"id": "", "object": "", "frame": "", "ccd": "", "ra": ".5f", "dec": "+.5f", "mag": ".2f", "snr": ".1f"}
LISTED |= {"real_bogus": ".2f", "verdict": ""}


@dataclass(frozen=True)
class Choice:
    frame_ids: list[int] | None
    real_only: bool
    limit: int | None
    stacks: bool  # in place of single images

    def query(self, forms: dict[str, str]) -> tuple[str, dict[str, Any]]:
        """In an order that does not depend on which rank stored what first. `forms` wrap the columns of a type."""
        columns = ", ".join(f'{forms.get(kind, "{}").format(source)} AS "{name}"' for name, kind, _, source in COLUMNS)
        chosen = "s.stack_key IS NOT NULL" if self.stacks else "s.frame_id IS NOT NULL"
        if self.frame_ids is not None and self.stacks:
            chosen += " AND (s.night, s.field) IN (SELECT night, field FROM frames WHERE id = ANY (%(frame_ids)s))"
        elif self.frame_ids is not None:
            chosen = "s.frame_id = ANY (%(frame_ids)s)"
        by_time = "s.night DESC, s.mjd DESC" if self.limit else "s.night, s.mjd"
        # OFFSET 0 keeps the planner to this order of work, so that a limit reads only the newest images.
        query = f"""
            SELECT {columns} FROM (
                SELECT s.id, s.night, s.mjd, coalesce(f.name, 'stack') AS name
                FROM subtractions s LEFT JOIN frames f ON f.id = s.frame_id
                WHERE s.is_current AND {chosen} ORDER BY {by_time} OFFSET 0) s
            CROSS JOIN LATERAL (
                SELECT *, night::text AS day, (SELECT name FROM objects WHERE id = object_id) AS object FROM candidates
                WHERE subtraction_id = s.id AND is_current AND (is_real OR NOT %(real_only)s) OFFSET 0) c
            ORDER BY {by_time}, s.name, c.ccd, abs(c.snr) DESC, c.x, c.y LIMIT %(limit)s"""
        return query, asdict(self)


def show(conn: psycopg.Connection, choice: Choice, *, as_json: bool) -> None:
    rows = db.rows(conn, *choice.query({}))
    if not as_json:
        rows = [
            {name: None if row[name] is None else format(row[name], form) for name, form in LISTED.items()}
            for row in rows
        ]
    more = f" (the newest {len(rows)}; -o writes all)" if len(rows) == choice.limit else ""
    print_table(rows, as_json=as_json, title=f"Candidates{more}")


def write(conn: psycopg.Connection, choice: Choice, path: Path, *, as_json: bool) -> None:
    """The server makes the rows' text, several times faster than Python would."""
    writers = {".ecsv": _write_ecsv, ".csv": _write_csv, ".parquet": _write_parquet}
    if (suffix := path.suffix.lower()) not in writers:
        raise InputError(f"{path}: the name must end in .ecsv, .csv or .parquet")
    make_folder(path.parent)
    forms = {".ecsv": {"float64": FLOAT}, ".csv": {"float64": FLOAT, "string": INERT}, ".parquet": {}}
    query, params = choice.query(forms[suffix] | {"bool": BOOL})
    with atomic_path(path) as partial, conn.transaction(), conn.cursor() as cursor:
        cursor.execute("SET LOCAL enable_sort = off")  # sort one frame's rows at a time, not all of them on disk
        with cursor.copy(f"COPY ({query}) TO STDOUT (FORMAT CSV, ENCODING 'UTF8')", params) as lines:
            batches = batched(lines, BATCH_ROWS, strict=False)
            writers[suffix](progress(batches, f"Writing {path.name}"), partial)
        count = cursor.rowcount
    if as_json:
        print_json({"candidates": count, "path": path})
    else:
        print(f"Wrote {count} candidates to {path}")


def _write_ecsv(batches: Batches, path: Path) -> None:
    """The header is fixed, and importing astropy to write it would take a third of the time."""
    columns = [
        f"- {{name: {name}, {f'unit: {unit}, ' if unit else ''}datatype: {kind}}}" for name, kind, unit, _ in COLUMNS
    ]
    about = ["delimiter: ','", "meta: !!omap", f"- {{skydiff: {__version__}}}", "schema: astropy-2.0"]
    header = "".join(f"# {line}\n" for line in ["%ECSV 1.0", "---", "datatype:", *columns, *about])
    with path.open("wb") as file:
        file.write(f"{header}{NAMES}\n".encode())
        file.writelines(map(b"".join, batches))


def _write_csv(batches: Batches, path: Path) -> None:
    """Rows end in CRLF, as in RFC 4180 and the web pages' downloads."""
    with path.open("wb") as file:
        file.write(f"{NAMES}\r\n".encode())
        file.writelines(b"\r\n".join([*(memoryview(line)[:-1] for line in batch), b""]) for batch in batches)


def _write_parquet(batches: Batches, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv
    from pyarrow.parquet import ParquetWriter

    schema = pa.schema([(name, kind) for name, kind, *_ in COLUMNS], metadata={"skydiff": __version__})
    options = (
        csv.ReadOptions(column_names=schema.names, use_threads=False),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(
            column_types=schema, null_values=[""], strings_can_be_null=True, quoted_strings_can_be_null=False
        ),
    )
    with ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_table(csv.read_csv(pa.py_buffer(b"".join(batch)), *options))
