import csv
import io
import math
from dataclasses import replace
from datetime import date

import pyarrow.parquet as pq
import pytest
from astropy.table import Column, Table

from pipeline import export
from skydiff import __version__, db
from skydiff.web.formats import inert
from tests.operations import made

NUMBERS = [5.0, 0.0, -0.0, -17.0, 0.1, 1e-7, 123456789012345.0, 1e22, math.nan, math.inf, -math.inf, None]
SPACES = [letter for letter in map(chr, range(0x10000)) if letter.isspace()]
TEXTS = [None, "NULL", "007", 'é, "100%"\r\nnext\n', "\\.", "a=1", "=1", "+1", "-1", "@a", *(f"{s}=1" for s in SPACES)]
EVERYTHING = export.Choice(frame_ids=None, real_only=False, limit=None, stacks=False)


@pytest.fixture(scope="module")
def conn(make_site):
    with db.connect(make_site()) as conn:
        made.night(conn, date(2026, 11, 1), frames=1, seed=1)
        conn.execute(
            """INSERT INTO candidates (subtraction_id, ccd, night, mjd, field, x, y, ra, "dec", flux, flux_err, snr,
                                       mag, real_bogus, is_real)
               SELECT id, ccd, night, mjd, name, n, 2, ra, "dec", 900, 100, 9, number, 1, n %% 2 = 0
               FROM (SELECT * FROM subtractions LIMIT 1) s,
                    unnest(%s::float8[], %s::text[]) WITH ORDINALITY AS cells (number, name, n)""",
            [NUMBERS, TEXTS],
        )
        yield conn


def written(conn, path, choice=EVERYTHING):
    export.write(conn, choice, path, as_json=False)
    return path


def rows(conn):
    stored = conn.execute(*EVERYTHING.query({})).fetchall()
    assert len(stored) >= len(TEXTS)
    return stored


def test_csv_is_what_pythons_writer_makes_of_inert_cells(conn, tmp_path):
    expected = io.StringIO()
    csv.writer(expected).writerows([export.NAMES.split(","), *(map(inert, row) for row in rows(conn))])
    assert written(conn, tmp_path / "out.csv").read_bytes().decode() == expected.getvalue()


def test_whole_numbers_are_read_as_floats(conn, tmp_path):
    table = Table.read(written(conn, tmp_path / "out.csv", replace(EVERYTHING, limit=3)))
    assert {table[name].dtype.kind for name in ("x", "y", "flux", "snr", "mag", "real_bogus")} == {"f"}


def test_ecsv_has_astropys_header_and_pythons_cells(conn, tmp_path):
    columns = [
        Column(name=name, dtype=kind.replace("string", "U1"), unit=unit or None)
        for name, kind, unit, _ in export.COLUMNS
    ]
    Table(columns, meta={"skydiff": __version__}).write(expected := io.StringIO(), format="ascii.ecsv", delimiter=",")
    csv.writer(expected, lineterminator="\n").writerows(rows(conn))
    assert written(conn, tmp_path / "out.ecsv").read_bytes().decode() == expected.getvalue()


def test_parquet_holds_the_stored_values(conn, tmp_path):
    table = pq.read_table(written(conn, tmp_path / "out.parquet"))
    assert [repr(tuple(row.values())) for row in table.to_pylist()] == list(map(repr, rows(conn)))


@pytest.mark.parametrize("suffix", ["csv", "ecsv", "parquet"])
def test_no_candidates_make_a_table_without_rows(conn, tmp_path, suffix):
    path = written(conn, tmp_path / f"out.{suffix}", replace(EVERYTHING, frame_ids=[]))
    table = Table(pq.read_table(path).to_pydict()) if suffix == "parquet" else Table.read(path)
    assert (len(table), ",".join(table.colnames)) == (0, export.NAMES)
