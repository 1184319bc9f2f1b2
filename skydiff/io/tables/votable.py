"""VOTables, a batch of rows at a time. astropy reads only whole documents, and converts each cell in Python."""

import base64
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, NamedTuple, Self
from xml.etree import ElementTree as ET

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import TableFile, numbers, unique_names
from skydiff.io.tables.arrow import blank, describe, in_rows, text_array, to_arrow, to_numpy, trimmed
from skydiff.io.tables.sky import choose_table

_ROOT_START = re.compile(rb"<(?:\w+:)?VOTABLE\b[^>]*>")
_ROWS_START = re.compile(rb"<((?:\w+:)?(?:TABLEDATA|STREAM))\b[^>]*(?<!/)>")
# NumPy's type for one item. A complex number is two items.
_ITEMS = {
    "bit": "?", "boolean": "?", "char": "S1", "unicodeChar": "S2", "unsignedByte": "u1", "short": "i2", "int": "i4",
    "long": "i8", "float": "f4", "double": "f8", "floatComplex": "f4", "doubleComplex": "f8",
    # These are not in the standard, but archives write them.
    "string": "S1", "unicodeString": "S2", "int16": "i2", "int32": "i4", "int64": "i8", "float32": "f4",
    "float64": "f8", "unsignedShort": "i4", "unsignedInt": "i8",
}  # fmt: skip


class _Field(NamedTuple):
    """A cell holds `items` items or, if it is `variable`, any multiple of that."""

    name: str
    item: np.dtype
    bits: int
    items: int
    variable: bool
    is_list: bool
    null: str | None

    @classmethod
    def of(cls, element: ET.Element, name: str) -> Self:
        datatype, size = element.get("datatype", "char"), element.get("arraysize", "1")
        if datatype not in _ITEMS or not re.fullmatch(r"(\d{1,9}x)*(\d{1,9}|\d*\*)", size):
            raise InputError(f"column '{name}' has the datatype '{datatype}' and the size '{size}', which is no type")
        item = np.dtype(_ITEMS[datatype])
        items = math.prod(int(part) for part in size.split("x") if "*" not in part) * (1 + ("Complex" in datatype))
        is_list = item.kind != "S" and (items != 1 or "*" in size)
        null = next((values.get("null") for values in element.iterfind("{*}VALUES")), None)
        return cls(name, item, 1 if datatype == "bit" else 8 * item.itemsize, items, "*" in size, is_list, null)

    @property
    def type(self) -> pa.DataType:
        kind = pa.string() if self.item.kind == "S" else pa.from_numpy_dtype(self.item)
        return pa.list_(kind) if self.is_list else kind

    def _column(self, values: np.ndarray, missing: NDArray[np.bool_]) -> pa.Array:
        if self.null and self.item.kind in "iuf":
            missing = missing | (values == (float(self.null) if self.item.kind == "f" else _integer(self.null)))
        return to_arrow(values, missing | np.isnan(values) if self.item.kind == "f" else missing)

    def _parse(self, texts: pa.Array) -> pa.Array:
        if self.item.kind == "b":
            true, false = (to_numpy(pc.match_substring_regex(texts, start), bool) for start in ("^[Tt1]", "^[Ff0]"))
            return to_arrow(true, ~(true | false))
        kind = pa.from_numpy_dtype(self.item)
        try:
            values = texts.cast(kind)
        except pa.ArrowInvalid:
            if self.item.kind == "f":
                values = to_arrow(numbers(pa.table([texts], [self.name]), self.name))
            else:
                values = pc.utf8_ltrim(blank(texts, to_numpy(pc.match_like(texts, "nan", ignore_case=True), bool)), "+")
                values = values.cast(kind)
        return self._column(to_numpy(values, self.item), to_numpy(values.is_null(), bool))

    def from_text(self, cells: list[str]) -> pa.Array:
        if self.item.kind == "S":
            return trimmed(text_array(cells))
        if not self.is_list:
            return self._parse(trimmed(text_array(cells)))
        rows = [re.findall(r"[01]" if self.bits == 1 else r"[^\s,]+", cell) for cell in cells]
        return in_rows(self._parse(text_array(item for row in rows for item in row)), np.array([*map(len, rows)]))

    def from_bytes(self, data: bytes, starts: NDArray[np.int64], counts: NDArray[np.int64]) -> pa.Array:
        sizes = (counts * self.bits + 7) // 8
        if self.item.kind == "S":
            encoding = "utf-8" if self.bits == 8 else "utf-16-be"
            spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            return trimmed(text_array(data[a:b].decode(encoding, "replace").partition("\0")[0] for a, b in spans))
        raw = np.frombuffer(data, np.uint8)[_ranges(starts, sizes)]
        if self.bits == 1 and self.is_list:
            items = to_arrow(np.unpackbits(raw)[_ranges(8 * (np.cumsum(sizes) - sizes), counts)] > 0)
        elif self.bits == 1:
            items = to_arrow(raw > 0)
        elif self.item.kind == "b":
            items = to_arrow(np.isin(raw, list(b"Tt1")), ~np.isin(raw, list(b"Tt1Ff0")))
        else:
            values = raw.view(self.item.newbyteorder(">"))
            items = self._column(values, np.zeros(len(values), bool))
        return in_rows(items, counts) if self.is_list else items


def _integer(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def _ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


@contextmanager
def _parsing(column: str | None = None) -> Iterator[None]:
    try:
        yield
    except (ET.ParseError, LookupError) as error:
        raise InputError(f"damaged or cut short: {str(error).partition(': line')[0]}") from error
    except pa.ArrowInvalid as error:
        raise InputError(f"column '{column}': {error}") from error


def _outline(file: IO[bytes]) -> bytes:
    """The document without its rows. In their place stand the offsets at which they start and end."""
    outline: list[bytes] = []
    text = b""
    while True:
        if not (found := _ROWS_START.search(text)):
            if not (more := file.read(max(tables.BATCH_BYTES, len(text)))):
                return b"".join([*outline, text])
            text += more
            continue
        outline.append(text[: found.end()])
        text, closing = text[found.end() :], b"</" + found[1]
        start = file.tell() - len(text)
        while (end := text.find(closing)) < 0:
            if not (more := file.read(tables.BATCH_BYTES)):
                raise InputError("cut short: its rows have no end")
            text = text[-len(closing) :] + more
        text = text[end:]
        outline.append(b"%d %d" % (start, file.tell() - len(text)))


def _text_rows(pieces: Iterator[bytes], fields: list[_Field], prolog: bytes) -> Iterator[list[pa.Array]]:
    builder = ET.TreeBuilder()
    top, parser = builder.start("top", {}), ET.XMLParser(target=builder)
    parser.feed(prolog)  # it declares the encoding and the namespaces
    [root] = top
    for piece in chain(pieces, [b"<TR/>"]):
        parser.feed(piece)
        parser.flush()
        rows, root[:] = root[:-1], root[-1:]  # the last may be incomplete
        if widths := {len(row) for row in rows} - {len(fields)}:
            raise InputError(f"a row has {min(widths)} cells, but the table has {len(fields)} columns")
        cells = [cell.text or "" for row in rows for cell in row]
        columns = []
        for place, field in enumerate(fields if rows else ()):
            with _parsing(field.name):
                columns.append(field.from_text(cells[place :: len(fields)]))
        if columns:
            yield columns
    if len(root[0]):
        raise InputError("cut short: its last row is incomplete")


def _row_starts(data: bytes, fields: list[_Field], flag_bytes: int) -> NDArray[np.int64]:
    """Where each whole row starts, and where the last ends."""
    fixed, variable = flag_bytes, []
    for field in fields:
        if field.variable:
            variable.append((fixed + 4, field.items * field.bits))
            fixed = 0
        else:
            fixed += (field.items * field.bits + 7) // 8
    if not variable:
        return np.arange(0, len(data) + 1, max(1, fixed))
    starts, position = [], 0
    while position <= len(data):
        starts.append(position)
        for before, bits in variable:
            position += before
            position += (int.from_bytes(data[position - 4 : position]) * bits + 7) // 8
        position += fixed
    return np.array(starts)


def _binary_rows(pieces: Iterator[bytes], fields: list[_Field], *, null_flags: bool) -> Iterator[list[pa.Array]]:
    flag_bytes = (len(fields) + 7) // 8 * null_flags
    text = data = b""
    for piece in pieces:
        text += re.sub(rb"&#\w+;", b"", piece).translate(None, b" \t\r\n")
        whole = len(text) - len(text) % 4
        data, text = data + base64.b64decode(text[:whole], validate=True), text[whole:]
        edges, raw = _row_starts(data, fields, flag_bytes), np.frombuffer(data, np.uint8)
        starts, columns = edges[:-1] + flag_bytes, []
        for place, field in enumerate(fields if len(starts) else ()):
            counts = np.full(len(starts), field.items)
            if field.variable:
                counts *= raw[starts[:, None] + np.arange(4)].view(">u4")[:, 0]
                starts = starts + 4
            column = field.from_bytes(data, starts, counts)
            columns.append(blank(column, raw[edges[:-1] + place // 8] & 128 >> place % 8 > 0) if null_flags else column)
            starts = starts + (counts * field.bits + 7) // 8
        if columns:
            yield columns
        data = data[edges[-1] :]
    if data or text:
        raise InputError("cut short: its last row is incomplete")


def _described(root: ET.Element, table: ET.Element) -> tuple[list[_Field], pa.Schema]:
    named = {element.get("ID"): element for element in root.iterfind(".//*[@ID]")}
    elements = table.findall("{*}FIELD") or named.get(table.get("ref"), table).findall("{*}FIELD")
    names = unique_names([element.get("name") or element.get("ID", "") for element in elements])
    fields, described = list(map(_Field.of, elements, names, strict=True)), []
    for field, element in zip(fields, elements, strict=True):
        system = named.get(element.get("ref"), element)
        facts = {"unit": element.get("unit"), "ucd": element.get("ucd"), "equinox": system.get("equinox")}
        described.append(describe(field.name, field.type, frame=system.get("system"), **facts))
    return fields, pa.schema(described)


def open_votable(open_file: Callable[[], IO[bytes]], wanted: str | None) -> TableFile:
    with open_file() as file, _parsing():
        outline = _outline(file)
        root = ET.fromstring(outline)
    if not (root_start := _ROOT_START.search(outline)):
        raise InputError("XML, but not a VOTable")
    if root.find(".//{*}STREAM[@href]") is not None:
        raise InputError("its rows are kept at another address, which is not followed; download the table itself")
    found = [(table, *_described(root, table)) for table in root.iterfind(".//{*}TABLE")]
    choices = {number: (table.get("name", ""), schema) for number, (table, _, schema) in enumerate(found, 1)}
    table, fields, schema = found[choose_table(choices, wanted) - 1]
    data = next(
        (each for each in table.iterfind("{*}DATA/*") if not each.tag.endswith("INFO")), ET.Element("TABLEDATA")
    )
    form = data.tag.rpartition("}")[2]
    if form not in ("TABLEDATA", "BINARY", "BINARY2"):
        raise InputError(f"its rows are stored as {form}; save them as TABLEDATA or BINARY2")
    start, end = map(int, "".join(data.itertext()).split() or "00")

    def pieces() -> Iterator[bytes]:
        step = tables.BATCH_BYTES // 8  # parsed XML takes twenty times the room
        with open_file() as file:
            file.seek(start)
            yield from (file.read(min(step, end - place)) for place in range(start, end, step))

    def batches() -> Iterator[pa.Table]:
        if form == "TABLEDATA":
            rows = _text_rows(pieces(), fields, outline[: root_start.end()])
        else:
            rows = _binary_rows(pieces(), fields, null_flags=form == "BINARY2")
        with _parsing():
            yield from (pa.Table.from_arrays(columns, schema=schema) for columns in rows)

    return TableFile(schema, batches)
