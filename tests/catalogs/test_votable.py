import base64
import gzip
import io
import random
import re
import shutil
import struct
import subprocess
import tracemalloc

import numpy as np
import pytest
from astropy.io import votable

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import read_table
from skydiff.io.tables import votable as reader

BIG = 9007199254740993
PAIR = '<FIELD name="n" datatype="short"/><FIELD name="s" datatype="char" arraysize="*"/>'
ROWS = "<TABLEDATA><TR><TD>1</TD><TD>a</TD></TR><TR><TD>2</TD><TD>bc</TD></TR></TABLEDATA>"
STREAM = base64.b64encode(struct.pack(">hI1shI2s", 1, 1, b"a", 2, 2, b"bc")).decode()
# For each type: its cells in TABLEDATA, and their values.
TYPES = {
    "boolean": (["T", "false", "?"], [True, False, None]),
    "bit": (["1", "0", "1"], [True, False, True]),
    "unsignedByte": (["254", "0", ""], [254, 0, None]),
    "short": (["-3", "", "0x10"], [-3, None, 16]),
    "long": ([f"{BIG}", "", "+1"], [BIG, None, 1]),
    "float": (["0.5", "NaN", "+Inf"], [0.5, None, np.inf]),
    "double": (["-Inf", "none", "1e-300"], [-np.inf, None, 1e-300]),
    "floatComplex": (["1 2", "0 0", "3 4"], [[1, 2], [0, 0], [3, 4]]),
    "doubleComplex *": (["1 2 3 4", "0 0", "5 6"], [[1, 2, 3, 4], [0, 0], [5, 6]]),
    "char *": (["a &lt;b", "", "<![CDATA[x&y]]>"], ["a <b", None, "x&y"]),
    "unicodeChar 3": (["é星", "", "x"], ["é星", None, "x"]),
    "char 3x2": (["ab cde", "a  b  ", "abcdef"], [["ab", "cde"], ["a", "b"], ["abc", "def"]]),
    "char 3x*": (["ab cde", "a  ", "abc"], [["ab", "cde"], ["a"], ["abc"]]),
    "int 2x*": (["1 2 3 4", "0 0", "5 6"], [[1, 2, 3, 4], [0, 0], [5, 6]]),
    "bit *": (["1 0 1", "0", "1"], [[True, False, True], [False], [True]]),
}


def document(fields, data, prolog=""):
    return f'{prolog}<VOTABLE version="1.4"><RESOURCE><TABLE>{fields}<DATA>{data}</DATA></TABLE></RESOURCE></VOTABLE>'


def binary(text, form="BINARY", encoding="base64"):
    return f'<{form}><STREAM encoding="{encoding}">{text}</STREAM></{form}>'


def typed(names):
    """A document with a column of each of these types, and what it holds."""
    fields = ""
    for number, name in enumerate(names):
        datatype, _, size = name.partition(" ")
        fields += f'<FIELD ID="c{number}" name="{name}" datatype="{datatype}" {size and f"arraysize={size!r}"}/>'
    rows = "".join(f"<TR>{''.join(f'<TD>{TYPES[name][0][row]}</TD>' for name in names)}</TR>" for row in range(3))
    return document(fields, f"<TABLEDATA>{rows}</TABLEDATA>"), {name: TYPES[name][1] for name in names}


@pytest.mark.skipif(not shutil.which("stilts"), reason="needs STILTS")
@pytest.mark.parametrize("form", ["tabledata", "binary-inline", "binary2-inline"])
def test_every_type_reads_as_stilts_wrote_it(saved, tmp_path, form):
    text, expected = typed(TYPES)
    path = saved(text)
    assert read_table(path).to_pydict() == expected
    copy = ["stilts", "tcopy", f"in={path}", "ifmt=votable", f"out={tmp_path / 'copy'}", f"ofmt=votable-{form}"]
    subprocess.run(copy, check=True, capture_output=True)
    assert read_table(tmp_path / "copy").to_pydict() == expected


@pytest.mark.parametrize("form", ["binary", "binary2"])
def test_variable_arrays_read_as_astropy_counts_them(saved, tmp_path, form):
    text, expected = typed(["int 2x*", "doubleComplex *", "bit *"])
    votable.parse(saved(text), verify="ignore").to_xml(str(tmp_path / "copy"), tabledata_format=form)
    assert read_table(tmp_path / "copy").to_pydict() == expected


@pytest.mark.parametrize("form", ["tabledata", "binary", "binary2"])
def test_every_votable_type_reads_as_astropy_wrote_it(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tables, "BATCH_BYTES", 400)
    expected = {
        "boolean": [True, False], "unsignedByte": [255, 0], "short": [-3, None], "int": [2**31 - 1, 0],
        "long": [BIG, -1], "float": [0.5, None], "double": [-np.inf, 0.1], "bit": [False, True],
        "char *": ["a <&> b", None], "char 5": ["ab", "abcde"], "unicodeChar *": ["é星", "x"],
        "int 2": [[1, 2], [3, 4]], "double *": [[1.5], [2.5, 3]], "bit 3": [[True, False, True], [False, False, True]],
    }  # fmt: skip
    document = votable.tree.VOTableFile()
    document.resources.append(resource := votable.tree.Resource())
    resource.tables.append(element := votable.tree.TableElement(document))
    for number, name in enumerate(expected):
        datatype, _, size = name.partition(" ")
        field = votable.tree.Field(document, ID=f"c{number}", name=name, datatype=datatype, arraysize=size or None)
        field.values.null = -99 if name == "short" else None
        field._setup({}, None)
        element.fields.append(field)
    element.create_arrays(2)
    for number, (name, cells) in enumerate(expected.items()):
        for row, cell in enumerate(cells):
            cell = {"short": -99, "float": np.nan, "char *": ""}[name] if cell is None else cell
            element.array.data[f"c{number}"][row] = np.ma.array(cell, mask=False) if name == "double *" else cell
    document.to_xml(str(tmp_path / "t.vot"), tabledata_format=form)
    assert read_table(tmp_path / "t.vot").to_pydict() == expected


def test_votable_text_in_the_forms_that_xml_allows(saved, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_BYTES", 40)
    fields = '<v:FIELD name="n" datatype="int"/><v:FIELD name="n" datatype="char" arraysize="*"/>'
    rows = "<v:TR><v:TD> +5 </v:TD><v:TD><![CDATA[<é>]]></v:TD></v:TR><!-- x --><v:TR ID='r'><v:TD/><v:TD/></v:TR>"
    rows += "<v:TR><v:TD>0x1F</v:TD><v:TD>&#65;</v:TD></v:TR>"
    data = f"<v:DATA><v:TABLEDATA>{rows}</v:TABLEDATA></v:DATA>"
    text = '<?xml version="1.0" encoding="ISO-8859-1"?><v:VOTABLE xmlns:v="urn:v" version="1.1"><v:RESOURCE>'
    text += f'<v:TABLE ID="t">{fields}{data}</v:TABLE><v:TABLE name="again" ref="t">{data}</v:TABLE>'
    path = saved(gzip.compress(f"{text}</v:RESOURCE></v:VOTABLE>".encode("latin-1")))
    for table in "1", "again":
        assert read_table(path, table=table).to_pydict() == {"n": [5, None, 31], "n_2": ["<é>", None, "A"]}


SAME = {
    "tags in a comment": document(f"<!-- <VOTABLE> <TABLEDATA> -->{PAIR}", ROWS, "<!-- <VOTABLE> -->"),
    "tags in CDATA": document(f"<DESCRIPTION><![CDATA[<STREAM href='x'>]]></DESCRIPTION>{PAIR}", ROWS),
    "the end in a comment": document(PAIR, ROWS.replace("</TR><TR>", "</TR><!-- </TABLEDATA> --><?a </STREAM>?><TR>")),
    "a doctype": document(PAIR, ROWS, '<!DOCTYPE VOTABLE SYSTEM "VOTable.dtd">'),
    "a bracket in an attribute": document(PAIR, ROWS.replace("<TABLEDATA>", '<TABLEDATA a="/>">')),
    "a late namespace": document(PAIR, ROWS.replace("TR>", "v:TR>").replace("<TABLEDATA>", "<TABLEDATA xmlns:v='v'>")),
    "markup in a cell": document(PAIR, ROWS.replace("bc", "b<i>c</i>")),
    "a stream in CDATA": document(PAIR, binary(f"<![CDATA[{STREAM}]]><!-- x -->")),
    "a stream with references": document(PAIR, binary("".join(f"&#{ord(letter)};&#13;\n" for letter in STREAM))),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_markup_changes_nothing_wherever_the_blocks_end(saved, monkeypatch, text):
    path = saved(text)
    for size in [*range(8, 40), 4096]:
        monkeypatch.setattr(tables, "BATCH_BYTES", size)
        assert read_table(path).to_pydict() == {"n": [1, 2], "s": ["a", "bc"]}


@pytest.mark.parametrize(
    ("values", "cell"), [('null="NULL"', "NULL"), ('null="0x8000"', "-32768"), ('ref="v"', "-9"), ('null="NaN"', "NaN")]
)
def test_a_null_value_in_any_spelling(saved, values, cell):
    fields = f'<PARAM><VALUES ID="v" null="-9"/></PARAM><FIELD name="n" datatype="short"><VALUES {values}/></FIELD>'
    rows = f"<TABLEDATA><TR><TD>{cell}</TD></TR><TR><TD>1</TD></TR></TABLEDATA>"
    assert read_table(saved(document(fields, rows))).to_pydict() == {"n": [None, 1]}


@pytest.mark.parametrize("data", ["", "<TABLEDATA/>", "<TABLEDATA> </TABLEDATA>", "<BINARY><STREAM/></BINARY>"])
def test_a_table_may_have_no_rows(saved, data):
    assert read_table(saved(document(PAIR, data))).to_pydict() == {"n": [], "s": []}


REFUSED = [
    (document(PAIR, ROWS, '<!DOCTYPE VOTABLE [<!ENTITY a "b"><!ENTITY c "&a;&a;">]>'), "defines entities"),
    (document(PAIR, ROWS.replace("bc", "&x;"), '<!DOCTYPE VOTABLE SYSTEM "VOTable.dtd">'), "undefined entity"),
    (document(PAIR, ROWS, '<?xml version="1.0" encoding="shift_jis"?>'), "save it as UTF-8"),
    (document(PAIR, ROWS, '<?xml version="1.0" encoding="none"?>'), "save it as UTF-8"),
    (document(PAIR, ROWS.replace("<TD>a", '<TD encoding="base64">YQ==')), "encoded as base64"),
    (document(PAIR, binary(STREAM, encoding="gzip")), "encoded as gzip"),
    (document(PAIR, binary(f"?{STREAM[1:]}")), "damaged.*base64"),
    (document(PAIR, ROWS + ROWS), "one TABLEDATA"),
    (document("", binary(STREAM)), "no columns"),
    (document(PAIR.replace('"*"', '"0"'), binary(STREAM)), "size 0"),
    (document(PAIR.replace('"*"', '"2x*"'), binary(STREAM)), "'s' does not fit its size"),
    (document(PAIR.replace('"*"', '"999999999x999999999x999999999"'), binary(STREAM)), "a row takes more"),
    (document(PAIR, binary("AAB/////" + "A" * 8000)), "a row takes more"),
    (document(PAIR, ROWS.replace("bc", "<i/>" * 2000)), "a row takes more"),
    (document(PAIR, ROWS.replace("bc", "<!--" + "a" * 8000)), "a comment takes more"),
    (document(PAIR + "<INFO/>" * 1000, ROWS), "surrounds its rows"),
]


@pytest.mark.parametrize(("text", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_read_exactly_is_refused(saved, monkeypatch, text, cause):
    monkeypatch.setattr(tables, "BATCH_BYTES", 1000)
    monkeypatch.setattr(reader, "MAX_PART_BYTES", 4000)
    with pytest.raises(InputError, match=cause):
        read_table(saved(text))


PIECES = [
    *"<>/\"'&=*x09-é\0", "<!--", "-->", "<![CDATA[", "]]>", "<?", "<TR>", "</TR>", "<TD>", "</TD>", "<TD/>", "<TABLE>",
    "</TABLE>", "<TABLEDATA>", "</TABLEDATA>", "<TABLEDATA/>", "<STREAM>", "</STREAM>", "<DATA/>", "<FIELD/>", "////",
    "<VALUES null='1e999'/>", "999999999", "999999999x", "0x", "&#0;", "1e999", "BINARY", "BINARY2", "TABLEDATA",
    "STREAM", "bit", "char", "unicodeChar", "boolean", "short", "doubleComplex", "ref", "encoding", "arraysize",
]  # fmt: skip


def damaged(rng, text):
    """The text with a few of its words, tags or letters replaced, added or dropped."""
    parts = re.findall(rng.choice([r"(?s)\w{1,12}|.", r"<[^>]*>|[^<]{1,3}"]), text)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(parts))
        parts[place : place + rng.randrange(2)] = [rng.choice(rng.choice([PIECES, PIECES, parts, [""]]))]
    return "".join(parts)


def outcome(text):
    """The rows or None. `open_votable` is called itself, since `open_table` would reword other errors too."""
    try:
        table = reader.open_votable(lambda: io.BytesIO(text.encode()), None).read()
    except InputError:
        return None
    table.validate(full=True)
    return table.to_pydict()


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_document_is_refused_or_reads_the_same_in_any_blocks(monkeypatch, seed):
    rng, sound, refused = random.Random(seed), list(SAME.values()), 0
    for form in ["tabledata", "binary", "binary2"] * 3:
        text = typed(rng.sample([name for name in TYPES if "3x" not in name and None not in TYPES[name][1]], 3))[0]
        votable.parse(io.BytesIO(text.encode()), verify="ignore").to_xml(copy := io.BytesIO(), tabledata_format=form)
        sound += [copy.getvalue().decode(), typed(rng.sample(list(TYPES), 4))[0]]
    assert all(map(outcome, sound))
    tracemalloc.start()
    try:
        for _ in range(300):
            text, found = damaged(rng, rng.choice(sound)), []
            for size in 4096, rng.randrange(8, 200):
                monkeypatch.setattr(tables, "BATCH_BYTES", size)
                found.append(outcome(text))
            assert found[0] == found[1], text
            refused += found[0] is None
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert 30 < refused < 290
