"""VOTables, a batch of rows at a time. astropy reads only whole documents, and converts each cell in Python."""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, NamedTuple
from xml.etree import ElementTree as ET
from xml.parsers import expat

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import TableFile, unique_names
from skydiff.io.tables.arrow import blank, describe
from skydiff.io.tables.sky import choose_table
from skydiff.io.tables.votable_cells import Field

MAX_PART_BYTES = 16 << 20  # of one row, and of all that is not rows
_MARKUP = re.compile(
    rb"""<(?!/?T[DR]>)(?:
        !--.*?--> | !\[CDATA\[.*?]]> | \?.*?\?>  # a tag inside these is only text
        | (?P<unfinished>!--|!\[CDATA\[|\?)
        | (?P<macro>!ENTITY|!ATTLIST)
        | (?P<rows>/?)(?:[^\s<>/:]++:)?(?:TABLEDATA|STREAM)(?=[\s/>])(?:[^<>"']++|"[^<"]*+"|'[^<']*+')*+>
    )""",
    re.VERBOSE | re.DOTALL,
)


@contextmanager
def _parsing(column: str | None = None) -> Iterator[None]:
    try:
        yield
    except pa.ArrowInvalid as error:
        raise InputError(f"column '{column}': {error}") from error
    except (ET.ParseError, expat.ExpatError, binascii.Error) as error:
        raise InputError(f"damaged or cut short: {str(error).partition(': line')[0]}") from error


def _check_size(size: int, what: str = "a row") -> None:
    if size > MAX_PART_BYTES:
        raise InputError(f"damaged, or {what} takes more than {MAX_PART_BYTES >> 20} MiB")


class _Span(NamedTuple):
    """Where the content of a TABLEDATA or STREAM is in the file, and where it was cut out of the outline."""

    start: int
    end: int
    place: int


def _outline(file: IO[bytes]) -> tuple[bytes, list[_Span]]:
    """The document without its rows, and where they are."""
    outline, spans, text, start = bytearray(), [], b"", None
    while more := file.read(max(tables.BATCH_BYTES, len(text))):
        text += more
        offset, taken, scanned = file.tell() - len(text), 0, 0
        for found in _MARKUP.finditer(text):
            if found["unfinished"]:
                scanned = found.start()
                break
            scanned = found.end()
            if found["macro"]:
                raise InputError("its DOCTYPE defines entities or attributes, which are not expanded; save it without")
            if found["rows"] == b"" and start is None:
                outline += text[taken:scanned]
                start, taken = offset + scanned, scanned
            if start is not None and (found["rows"] or (taken == scanned and found[0].endswith(b"/>"))):
                taken = max(found.start(), start - offset)
                spans.append(_Span(start, offset + taken, len(outline)))
                start = None
        else:  # the last tag may be incomplete
            scanned = last if (last := text.rfind(b"<", scanned)) >= 0 else len(text)
        if start is None:
            outline += text[taken:scanned]
        text = text[scanned:]
        _check_size(len(outline), "what surrounds its rows")
        _check_size(len(text), "a row or a comment")
    if start is not None:
        raise InputError("cut short: its rows have no end")
    return bytes(outline + text), spans


def _marked_text(cell: ET.Element) -> str:
    if (encoding := cell.get("encoding", "none")) != "none":
        raise InputError(f"a cell is encoded as {encoding}; save the rows as plain TABLEDATA or as BINARY2")
    return "".join(cell.itertext())


def _text_rows(head: bytes, pieces: Iterator[bytes], tail: bytes, fields: list[Field]) -> Iterator[list[pa.Array]]:
    builder = ET.TreeBuilder()
    holder, parser = builder.start("top", {}), ET.XMLParser(target=builder)
    parser.feed(head)  # it declares the encoding and the namespaces
    parser.flush()
    while len(holder):
        holder = holder[-1]
    pending = 0
    for piece in chain(pieces, [tail]):
        parser.feed(piece)
        parser.flush()
        rows = holder[: None if piece is tail else -1]  # the last may be incomplete
        del holder[: len(rows)]
        _check_size(pending := 0 if rows else pending + len(piece))
        if widths := {len(row) for row in rows} - {len(fields)}:
            raise InputError(f"a row has {min(widths)} cells, but the table has {len(fields)} columns")
        cells = [_marked_text(cell) if len(cell) or cell.keys() else cell.text or "" for row in rows for cell in row]
        columns = []
        for place, field in enumerate(fields if rows else ()):
            with _parsing(field.name):
                columns.append(field.from_text(cells[place :: len(fields)]))
        if columns:
            yield columns


def _stream(head: bytes, pieces: Iterator[bytes], tail: bytes) -> Iterator[bytes]:
    """The bytes that a STREAM's base64 stands for."""
    parser, said, text = expat.ParserCreate(), list[str](), b""
    parser.buffer_text, parser.CharacterDataHandler = True, said.append
    parser.SetReparseDeferralEnabled(False)
    parser.Parse(head)
    said.clear()
    for piece in chain(pieces, [tail[: tail.find(b">") + 1]]):
        parser.Parse(piece)
        text += "".join(said).encode().translate(None, b" \t\r\n")
        said.clear()
        whole = len(text) - len(text) % 4
        yield base64.b64decode(text[:whole], validate=True)
        text = text[whole:]
    if text:
        raise InputError("cut short: its last row is incomplete")


def _row_starts(data: bytes, fields: list[Field], flag_bytes: int) -> NDArray[np.int64]:
    """Where each whole row starts, and where the last ends."""
    fixed, variable = flag_bytes, []
    for field in fields:
        if field.counted:
            variable.append((fixed + 4, field.counted * field.bits))
            fixed = 0
        else:
            fixed += (field.items * field.bits + 7) // 8
    if not variable:
        return np.arange(0, len(data) + 1, fixed)
    starts, position = [], 0
    while position <= len(data):
        starts.append(position)
        for before, bits in variable:
            position += before
            position += (int.from_bytes(data[position - 4 : position]) * bits + 7) // 8
        position += fixed
    return np.array(starts)


def _binary_rows(stream: Iterator[bytes], fields: list[Field], *, null_flags: bool) -> Iterator[list[pa.Array]]:
    if not fields or not all(field.items for field in fields):
        raise InputError("has binary rows with no columns, or with a column of size 0")
    _check_size(sum(field.items * field.bits for field in fields) // 8)
    flag_bytes = (len(fields) + 7) // 8 * null_flags
    data = b""
    for piece in stream:
        data += piece
        edges, raw = _row_starts(data, fields, flag_bytes), np.frombuffer(data, np.uint8)
        starts, columns = edges[:-1] + flag_bytes, []
        for place, field in enumerate(fields if len(starts) else ()):
            counts = np.full(len(starts), field.items)
            if field.counted:
                counts = raw[starts[:, None] + np.arange(4)].view(">u4")[:, 0].astype(np.int64) * field.counted
                starts = starts + 4
                if (counts % field.items).any():
                    raise InputError(f"a cell of column '{field.name}' does not fit its size; save it as TABLEDATA")
            column = field.from_bytes(data, starts, counts)
            columns.append(blank(column, raw[edges[:-1] + place // 8] & 128 >> place % 8 > 0) if null_flags else column)
            starts = starts + (counts * field.bits + 7) // 8
        if columns:
            yield columns
        data = data[edges[-1] :]
        _check_size(len(data))
    if data:
        raise InputError("cut short: its last row is incomplete")


def _described(
    table: ET.Element, named: dict[str | None, ET.Element], *, by_astropy: bool
) -> tuple[list[Field], pa.Schema]:
    elements = table.findall("{*}FIELD") or named.get(table.get("ref"), table).findall("{*}FIELD")
    names = unique_names([element.get("name") or element.get("ID", "") for element in elements])
    fields, described = [], []
    for name, element in zip(names, elements, strict=True):
        null = next((named.get(each.get("ref"), each).get("null") for each in element.iterfind("{*}VALUES")), None)
        fields.append(Field.of(element, name, null and null.strip(), by_astropy=by_astropy))
        system = named.get(element.get("ref"), element)
        facts = {"unit": element.get("unit"), "ucd": element.get("ucd"), "equinox": system.get("equinox")}
        described.append(describe(name, fields[-1].type, frame=system.get("system"), **facts))
    return fields, pa.schema(described)


def _tag(element: ET.Element) -> str:
    return element.tag.rpartition("}")[2]


def open_votable(open_file: Callable[[], IO[bytes]], wanted: str | None) -> TableFile:
    with open_file() as file, _parsing():
        outline, spans = _outline(file)
        try:
            root = ET.fromstring(outline)
        except (LookupError, ValueError) as error:
            raise InputError(f"{error}; save it as UTF-8") from error
    holders = [element for element in root.iter() if _tag(element) in ("TABLEDATA", "STREAM")]
    if all(_tag(element) != "VOTABLE" for element in root.iter()) or len(holders) != len(spans):
        raise InputError("XML, but not a VOTable")
    if any(holder.get("href") for holder in holders):
        raise InputError("its rows are kept at another address, which is not followed; download the table itself")
    named = {element.get("ID"): element for element in root.iterfind(".//*[@ID]")}
    by_astropy = b"<!-- Produced with astropy" in outline
    found = [(table, *_described(table, named, by_astropy=by_astropy)) for table in root.iterfind(".//{*}TABLE")]
    choices = {number: (table.get("name", ""), schema) for number, (table, _, schema) in enumerate(found, 1)}
    table, fields, schema = found[choose_table(choices, wanted) - 1]
    forms = [each for each in table.iterfind("{*}DATA/*") if _tag(each) != "INFO"]
    inside = set(table.iter())
    stored = [(holder, span) for holder, span in zip(holders, spans, strict=True) if holder in inside]
    if not stored and not any(len(each) or (each.text or "").strip() for each in forms):
        return TableFile(schema, lambda: iter(()))
    if len(forms) != 1 or len(stored) != 1:
        raise InputError("damaged: its table does not hold one TABLEDATA or STREAM inside DATA")
    form, [(holder, (start, end, place))] = _tag(forms[0]), stored
    if form not in ("TABLEDATA", "BINARY", "BINARY2"):
        raise InputError(f"its rows are stored as {form}; save them as TABLEDATA or BINARY2")
    if (encoding := holder.get("encoding", "base64")) != "base64":
        raise InputError(f"its rows are encoded as {encoding}; save them as TABLEDATA, or as BINARY2 in base64")

    def pieces() -> Iterator[bytes]:
        step = tables.BATCH_BYTES // 8  # parsed XML takes twenty times the room
        with open_file() as file:
            file.seek(start)
            yield from (file.read(min(step, end - first)) for first in range(start, end, step))

    def batches() -> Iterator[pa.Table]:
        parts = outline[:place], pieces(), outline[place:]
        if form == "TABLEDATA":
            rows = _text_rows(*parts, fields)
        else:
            rows = _binary_rows(_stream(*parts), fields, null_flags=form == "BINARY2")
        with _parsing():
            yield from (pa.Table.from_arrays(columns, schema=schema) for columns in rows)

    return TableFile(schema, batches if start < end else lambda: iter(()))
