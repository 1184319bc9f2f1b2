import gzip
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits, votable
from astropy.table import MaskedColumn, Table
from hypothesis import given, settings
from hypothesis import strategies as st

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import open_table, read_table
from skydiff.io.tables.sky import read_sky_table

BIG = 9007199254740993
CLEAN = f"id,ra,dec,mag\n{BIG},187.5,-0.5,12.5\n2,15,45.25,13\n"
VOTABLE = '<VOTABLE version="1.1"><RESOURCE><TABLE>{}<DATA>{}</DATA></TABLE></RESOURCE></VOTABLE>'
FIELDS = '<FIELD name="ra" datatype="short"/><FIELD name="dec" datatype="short"/>'
SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " , "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper(),
    "comments": '# a 5" list, of stars\n' + CLEAN.replace("\n2", "\n# it's 2\"\n\n,,,\n2") + "# end",
    "title": "Stars of field 7\nMade on 5 January, by us\n\n" + CLEAN,
    "title as wide": "Stars, bright, new, ours\n" + CLEAN,
    "padded title": "Stars,,,\n,,,\n" + CLEAN,
    "title over spaces": "Stars of field seven\n" + CLEAN.replace(",", " "),
    "commented header": "# my stars\n# " + CLEAN.replace(",", " "),
    "source extractor": "#   1 ID\n#   2 ALPHA_J2000 [deg]\n#   3 DELTA_J2000\n#   4 MAG\n"
    + CLEAN[14:].replace(",", " "),
    "units and a rule": CLEAN.replace("mag\n", "mag\n,deg,deg,mag\n--,---,---,---\n"),
    "units in headings": CLEAN.replace("ra,dec", "RA (deg),Dec [deg]"),
    "header again": CLEAN.replace("\n2", "\nid,ra,dec,mag\n2"),
    "two files from Windows": "\ufeff" + CLEAN.replace("\n2", "\n\ufeffid,ra,dec,mag\n2"),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.split()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "framed in bars": "".join(f"|{line.replace(',', '|')}|\n" for line in CLEAN.split()),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "colons": f"id,ra,dec,mag\n{BIG},12:30:00,-00:30:00.0,12.5\n2,01:00:00,+45:15,13\n",
    "spaces": f"id,ra,dec,mag\n{BIG},12 30 00,-00 30 00,12.5\n2,1 0 0,45 15 0,13\n",
    "letters": f"id,ra,dec,mag\n{BIG},12h30m00s,-0d30m00s,12.5\n2,15d00m00s,45°15'00\",13\n",
    "mixed": f"id,ra,dec,mag\n{BIG},12:30:00,-0.5,12.5\n2,15,45:15:00,13\n",
    "hours": f"id,ra_hours,dec_deg,mag\n{BIG},12.5,-0.5,12.5\n2,1,45.25,13\n",
    "parts": f"id,RAh,RAm,RAs,DE-,DEd,DEm,DEs,mag\n{BIG},12,30,0,-,0,30,0,12.5\n2,01,00,0,+,45,15,0,13\n",
    "vizier's pair": f"id,_RAJ2000,_DEJ2000,RAJ2000,DEJ2000,mag\n{BIG},187,0,187.5,-0.5,12.5\n2,15,45,15,45.25,13\n",
}


@pytest.mark.parametrize("text", [CLEAN, gzip.compress(CLEAN.encode()), *SAME.values()], ids=["clean", "gz", *SAME])
def test_text_as_people_save_it_reads_like_the_clean_file(saved, text):
    sky = read_sky_table(saved(text))
    assert (sky.ra.tolist(), sky.dec.tolist(), sky.bad_rows) == ([187.5, 15], [-0.5, 45.25], 0)
    assert (sky.table[0].to_pylist(), sky.table.columns[-1].to_pylist()) == ([BIG, 2], [12.5, 13])


def test_a_headerless_file_takes_names_and_loses_no_row(saved):
    path = saved("# from the old survey\nM31 10.5 41.25 3.4\nM33 23.5 30.5 5.7\n")
    sky = read_sky_table(path, names=["name", "ra", "dec"])
    assert (sky.headerless, sky.table.column_names, sky.ra.tolist()) == (
        True,
        ["name", "ra", "dec", "col4"],
        [10.5, 23.5],
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no table"),
        ("1 2 3\n4 5 6\n", "no header"),
        ("x,y\n1,2\n", "no RA and declination"),
        ("ra_a,dec_a,ra_b,dec_b\n1,2,3,4\n", "ra_a/dec_a or ra_b/dec_b"),
        ("ra,dec\n187:30:00,1:00:00\n200:00:00,1:00:00\n", "not hours"),
        ("RA_1950,Dec_1950\n1,2\n", "not in J2000"),
        ("ra,dec\n1,2\n3,4\n5,6,7\n", "3 cells"),
        ("ra,dec\n1,2\n".encode("utf-16"), "UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "ended before"),
        (b"PK\x03\x04", "save the table as CSV"),
        ('<?xml version="1.0"?><VOTABLE><STREAM href="rows.bin"/></VOTABLE>', "not followed"),
        ('<?xml version="1.0"?><html/>', "not a VOTable"),
        (VOTABLE.format(FIELDS, "<TABLEDATA><TR><TD>1</TD></TR></TABLEDATA>"), "1 cells"),
        (VOTABLE.format(FIELDS, "<TABLEDATA><TR><TD>1</TD><TD>2</TD></TABLEDATA>"), "mismatched tag"),
        (VOTABLE.format(FIELDS, "<TABLEDATA><TR><TD>70000</TD><TD>2</TD></TR></TABLEDATA>"), "'ra'.*70000"),
        (VOTABLE.format(FIELDS, "<BINARY><STREAM>AAAA</STREAM></BINARY>"), "incomplete"),
        (VOTABLE.format(FIELDS, "<FITS><STREAM>AAAA</STREAM></FITS>"), "stored as FITS"),
        (VOTABLE.format('<FIELD name="ra" datatype="real"/>', ""), "'real'"),
    ],
)
def test_what_is_ambiguous_or_broken_gets_a_message(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        read_sky_table(saved(content))


def test_late_rows_widen_types_and_identifiers_stay_exact(saved, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_BYTES", 200)
    early = f'1,,1,{BIG},1,true,"two\n\n# lines"\n' * 50
    last = f"1.5,text,{2**64 - 1},0.5,007,False,\n"
    table = read_table(saved("a,b,c,d,e,f,g\n" + early + last + f"NaN,,null,{10**30},1,,\n"))
    rows = [list(row.values()) for row in table.to_pylist()]
    assert rows[:51] == [[1, None, 1, str(BIG), "1", True, "two\n\n# lines"]] * 50 + [
        [1.5, "text", 2**64 - 1, "0.5", "007", False, None]
    ]


def sample(rows=300):
    rng = np.random.default_rng(1)
    table = Table({"id": BIG + np.arange(rows), "ra": rng.uniform(0, 6, rows), "dec": rng.uniform(-1, 1, rows)})
    table["name"] = [f"star {'x' * (number % 7)}y" for number in range(rows)]
    table["count"] = MaskedColumn(np.arange(rows, dtype=np.int32), mask=np.arange(rows) % 3 == 0)
    table["ra"].unit = table["dec"].unit = "rad"
    return table


def write(table, path, form):
    if form in ("tabledata", "binary", "binary2"):
        document = votable.from_table(table)
        name, count = (document.get_first_table().get_field_by_id_or_name(each) for each in ("name", "count"))
        name.arraysize, count.values.null = "*", -1
        name._setup({}, None)
        count._setup({}, None)
        document.to_xml(str(path), tabledata_format=form)
    elif form == "arrow":
        table.write(path, format="ascii.ecsv")
        pq.write_table(read_table(path), path)
    else:
        table.write(path, format=form)


@pytest.mark.parametrize("form", ["fits", "ascii.ecsv", "arrow", "tabledata", "binary", "binary2"])
def test_every_format_streams_with_its_units_and_nulls(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tables, "BATCH_BYTES", 30_000)
    table, path = sample(2500), tmp_path / "table"
    write(table, path, form)
    assert len(list(open_table(path).batches())) > 1
    sky = read_sky_table(path)
    np.testing.assert_allclose([sky.ra, sky.dec], np.degrees([table["ra"], table["dec"]]), rtol=1e-14)
    for name in ("id", "name", "count"):
        assert sky.table[name].to_pylist() == table[name].tolist()
    path.write_bytes(path.read_bytes()[:40_001])
    with pytest.raises(InputError):
        read_table(path)


def test_parquet_from_astropy_keeps_its_units(tmp_path):
    Table({"ra": [12.5], "dec": [30.0]}, units={"ra": "hourangle", "dec": "arcmin"}).write(tmp_path / "t.parquet")
    sky = read_sky_table(tmp_path / "t.parquet")
    assert (sky.ra.tolist(), sky.dec.tolist()) == ([187.5], [0.5])


def test_fits_unsigned_scaled_and_array_columns(tmp_path):
    columns = [
        fits.Column("id", "K", bzero=2**63, array=np.array([2**64 - 1, 3], np.uint64)),
        fits.Column("flux", "2E", array=[[1, 2], [3, np.nan]]),
        fits.Column("good", "L", array=[True, False]),
    ]
    expected = {"id": [2**64 - 1, 3], "flux": [[1, 2], [3, None]], "good": [True, False]}
    fits.BinTableHDU.from_columns(columns).writeto(tmp_path / "fixed.fits")
    assert read_table(tmp_path / "fixed.fits").to_pydict() == expected
    curve = fits.Column("curve", "PJ()", array=np.array([[1], [2, 3]], object))
    fits.BinTableHDU.from_columns([*columns, curve]).writeto(tmp_path / "heap.fits")
    assert read_table(tmp_path / "heap.fits").to_pydict() == expected | {"curve": [[1], [2, 3]]}
    fits.TableHDU.from_columns([fits.Column("ra", "F8.3", array=[1.5, 2])]).writeto(tmp_path / "text.fits")
    assert read_table(tmp_path / "text.fits").to_pydict() == {"ra": [1.5, 2]}


def test_of_several_tables_one_must_be_chosen(tmp_path):
    hdus = [fits.BinTableHDU(sample(rows), name=name) for rows, name in ((2, "ONE"), (3, "TWO"))]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path := tmp_path / "two.fits")
    with pytest.raises(InputError, match="1 ONE, 2 TWO"):
        read_table(path)
    assert (len(read_table(path, table="two")), len(read_table(path, table="1"))) == (3, 2)


def test_other_frames_are_converted_or_refused(saved, tmp_path):
    sky = read_sky_table(saved("glon,glat\n-10,20\n0,95\n"))
    expected = SkyCoord(-10, 20, unit="deg", frame="galactic").icrs
    assert (sky.ra[0], sky.dec[0], sky.bad_rows) == pytest.approx((expected.ra.deg, expected.dec.deg, 1), abs=1e-5)
    Table({"coord": SkyCoord([1], [2], unit="deg", frame="fk4")}).write(tmp_path / "old.ecsv")
    with pytest.raises(InputError, match="not in J2000"):
        read_sky_table(tmp_path / "old.ecsv")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("gaia/gdr3_sm.fits", 1000),
        ("gaia/gdr2_sm.vot", 100),
        ("gaia/1712337806100O-result.ecsv", 5),
        ("sdss/xid_im.txt", 18),
        ("ned/query_near_position.xml", 475),
        ("skybot/skybot_query.vot", 4),
        ("vizier/kang2010.xml", 50),
        ("glade/catalog_glade.csv", 2000),
        ("clu/CLU_mini.csv", 10),
    ],
)
def test_real_catalogues_import(catalog, test_data, name, rows):
    stored = catalog("import", test_data / "catalogs" / name, "--name", "real", "--json").json
    assert (stored["rows"], stored["bad_rows"]) == (rows, 0)


PIECES = [*',;\t |"#\n\n\n-+.:e', "ra", "dec", "12", "0.5", "00", "deg", "nan", "é", "\r", "1e999", "# 1 ra", "0x1"]


@settings(max_examples=500)
@given(st.sampled_from(["", "ra,dec\n", "ra dec\n", "# %ECSV 1.0\n"]), st.lists(st.sampled_from(PIECES), max_size=30))
def test_any_text_gives_a_table_or_a_message(saved, head, pieces):
    with suppress(InputError):
        sky = read_sky_table(saved(head + "".join(pieces)))
        assert ((sky.ra >= 0) & (sky.ra < 360) & (abs(sky.dec) <= 90)).all()


@pytest.mark.parametrize("form", ["fits", "ascii.ecsv", "parquet", "tabledata", "binary2"])
def test_a_damaged_file_gives_a_table_or_a_message(saved, tmp_path, form):
    write(sample(5), tmp_path / "whole", form)
    whole, rng, refused = (tmp_path / "whole").read_bytes(), np.random.default_rng(5), 0
    places = np.flatnonzero(np.frombuffer(whole, np.uint8) > 32)
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.choice(places)] = rng.integers(32, 127)
        try:
            read_sky_table(saved(bytes(damaged)))
        except InputError:
            refused += 1
    assert refused


def test_cells_that_astropy_masked_in_parquet_are_missing(tmp_path):
    ra, ids = MaskedColumn([10.0, 20.0, 30.0], mask=[0, 1, 0]), MaskedColumn([1, 2, BIG], mask=[1, 0, 0])
    Table({"ra": ra, "dec": [1.0, 2.0, 3.0], "id": ids}).write(tmp_path / "masked.parquet")
    sky = read_sky_table(tmp_path / "masked.parquet")
    assert (sky.bad_rows, sky.table.to_pydict()) == (1, {"ra": [10, 30], "dec": [1, 3], "id": [None, BIG]})


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", ["name,ra,dec\n", "#name,ra,dec\n", ""])
def test_rows_that_start_with_a_hash_are_kept_counted_or_refused(saved, caplog, delimiter, header):
    def read(rows):
        return read_sky_table(saved((header + rows).replace(",", delimiter)), names=["name", "ra", "dec"]).table["name"]

    sure = 'b,3,4\n#a remark\n#REF!,5,6\n"#4",7,8\n# gone,9,10\n#N/A,11,12\n'
    assert read(sure).to_pylist() == ["b", "#REF!", "#4", "#N/A"]
    assert "left out 1 line starting with # that could be data, such as '# gone" in caplog.text
    assert read("#11,1,2\n12,3,4\n#13,5,6\n14,7,8\n").to_pylist() == [12, 14]
    assert "left out 2 lines" in caplog.text
    with pytest.raises(InputError, match=r"'#1.*' could be a row or a comment; quote"):
        read("#1,1,2\n" + sure)


def test_between_spaces_a_hash_takes_a_row_out_and_says_so(saved, caplog):
    sky = read_sky_table(saved('name ra dec\na 1 2\n#b 3 4\n"#c" 5 6\n'))
    assert sky.table["name"].to_pylist() == ["a", "#c"]
    assert "left out 1 line " in caplog.text


def test_ecsv_does_not_lose_the_names_that_astropy_writes_with_a_bare_hash(tmp_path):
    Table({"name": ["#1", "b"], "ra": [1.0, 2.0]}).write(path := tmp_path / "t.ecsv")
    with pytest.raises(InputError, match="could be a row or a comment"):
        read_table(path)
    path.write_text(path.read_text().replace("#1", '"#1"'))
    assert read_table(path).to_pydict() == {"name": ["#1", "b"], "ra": [1, 2]}


def test_only_a_column_with_no_name_and_no_cells_is_dropped(saved, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_BYTES", 20)
    assert read_table(saved("a,b,,\n" + "1,,,\n" * 30 + "1,,2,\n")).column_names == ["a", "b", "col3"]
    assert read_table(saved("1,2,\n3,4,\n"), names=["a", "b"]).column_names == ["a", "b"]
    assert read_table(saved("1,2,\n3,4,\n"), names=["a", "b", "c"]).column_names == ["a", "b", "c"]


@pytest.mark.parametrize("cell", ["57,000.5", "57.000,5", "57\xa0000,5", "1,234,567"])
def test_numbers_with_a_thousands_separator_stay_text_and_say_so(saved, caplog, cell):
    assert read_table(saved(f"name;epoch\na;2016\n1,234;{cell}\n"))["epoch"].to_pylist() == ["2016", cell]
    assert [f"'epoch' stays text, as {cell!r}" in message for message in caplog.messages] == [True]


def test_a_typeset_minus_is_a_sign_in_numbers_and_stays_in_text(saved):
    text = "name,RAh,RAm,RAs,DEd,DEm,DEs,n\nJ12~05,1,0,0,~00,30,0,~3\n".replace("~", "\u2212")
    sky = read_sky_table(saved(text))
    assert (sky.table["name"][0].as_py(), sky.table["n"][0].as_py(), sky.dec[0]) == ("J12\u221205", -3, -0.5)


def test_galactic_columns_are_converted_whatever_unit_is_given(saved):
    path = saved("glon,glat\n10,20\n")
    assert read_sky_table(path, ra_unit="deg").dec == read_sky_table(path).dec != 20


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    rows = {"ra": [1.0, 2.0, 3.0], "band": ["g/r", "i", None], "field": [7, 8, 9]}
    pq.write_to_dataset(pa.table(rows), tmp_path, partition_cols=["field", "band"])
    (tmp_path / "_SUCCESS").touch()
    pq.write_table(pa.table({"ra": [1.0]}), tmp_path / "data_thumbnail.parquet")
    (tmp_path / "README").write_text("About these files")
    assert read_table(tmp_path).to_pydict() == rows
    pq.write_table(pa.table({"ra": [4]}), tmp_path / "part-without-suffix")
    assert read_table(tmp_path).to_pylist()[-1] == {"ra": 4, "band": None, "field": None}


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("b.parquet", Table({"ra": [1.0], "x": [1]}), "a.parquet and b.parquet differ in column 'x'"),
        ("b.parquet", Table({"ra": [1.0]}, units={"ra": "rad"}), "'ra' or its unit"),
        ("b.parquet", Table({"ra": ["text"]}), "ra has incompatible types"),
        ("b.parquet", None, "b.parquet: "),
        ("_delta_log/0.parquet", None, "a Delta table"),
        ("margins/b.parquet", Table({"ra": [1.0]}), "in a subfolder"),
    ],
)
def test_a_folder_that_is_not_one_whole_table_is_refused(tmp_path, name, other, cause):
    with pytest.raises(InputError, match="no Parquet files"):
        read_table(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    Table({"ra": [1.0]}).write(tmp_path / "a.parquet")
    other.write(tmp_path / name) if other else (tmp_path / name).touch()
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path)


def test_parts_in_different_frames_are_refused(tmp_path):
    for frame in "fk5", "fk4":
        Table({"coord": SkyCoord([1], [2], unit="deg", frame=frame)}).write(tmp_path / f"{frame}.parquet")
    with pytest.raises(InputError, match="or frame"):
        read_table(tmp_path)
