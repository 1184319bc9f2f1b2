"""VOTables. astropy reads only whole documents, so a large one is cut between rows into many small ones."""

import base64
import io
import math
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import XMLPullParser

import pyarrow as pa
from astropy.io import votable

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import TableFile, open_bytes
from skydiff.io.tables.arrow import describe
from skydiff.io.tables.astropy import choose_table, from_astropy, from_batches, lenient

_ROWS_START = re.compile(rb"<(?:\w+:)?(TABLEDATA|STREAM)\b[^>]*(?<!/)>")
_ROWS_END = re.compile(rb"</(?:\w+:)?(?:TABLEDATA|STREAM)\s*>")
_ELSEWHERE = re.compile(rb"<(?:\w+:)?STREAM\b[^>]*\bhref\s*=")
_BITS = {
    "bit": 1, "boolean": 8, "unsignedByte": 8, "char": 8, "short": 16, "unicodeChar": 16, "int": 32, "float": 32,
    "long": 64, "double": 64, "floatComplex": 64, "doubleComplex": 128,
}  # fmt: skip


def _parse(document: bytes) -> Any:
    if _ELSEWHERE.search(document):
        raise InputError("its rows are kept at another address, which is not followed; download the table itself")
    return votable.parse(io.BytesIO(document), verify="ignore", invalid="mask")


def decode_votable(document: bytes, wanted: str | None) -> pa.Table:
    with lenient():
        parsed = _parse(document)
        elements = list(parsed.iter_tables())
        found = {
            number: (element.name or "", pa.schema(describe(f.name, pa.null(), ucd=f.ucd) for f in element.fields))
            for number, element in enumerate(elements, 1)
        }
        element = elements[choose_table(found, wanted) - 1]
        systems = {system.ID: system for system in parsed.iter_coosys()}
        table = element.to_table(use_names_over_ids=True)
        facts = {
            name: {"frame": systems[field.ref].system, "equinox": systems[field.ref].equinox}
            for name, field in zip(table.colnames, element.fields, strict=True)
            if field.ref in systems
        }
        return from_astropy(table, facts)


def _closing_tags(head: bytes) -> bytes:
    parser: Any = XMLPullParser(["start", "end"])
    parser.feed(head)
    parser.flush()
    unclosed = []
    for event, element in parser.read_events():
        unclosed.append(element.tag.rpartition("}")[2]) if event == "start" else unclosed.pop()
    prefix = re.findall(rb"<(\w+:)?\w+[^<]*$", head)[0]
    return b"".join(b"</%s%s>" % (prefix, name.encode()) for name in reversed(unclosed))


def _body(file: IO[bytes], pending: bytes, boundary: bytes) -> Iterator[bytes]:
    """The text of the rows, in pieces that end with `boundary`."""
    while not (end := _ROWS_END.search(pending)):
        cut = pending.rfind(boundary) + len(boundary) if boundary else max(0, len(pending) - 64)
        if cut >= len(boundary):
            yield pending[:cut]
            pending = pending[cut:]
        more = file.read(tables.BATCH_BYTES)
        if not more or len(pending) > max(16 << 20, tables.BATCH_BYTES):
            raise InputError("cut short: its rows have no end")
        pending += more
    if _ROWS_START.search(pending[end.end() :] + file.read(1 << 20)):
        raise InputError(f"holds several tables and over {tables.BATCH_BYTES >> 20} MiB; save each to its own file")
    yield pending[: end.start()]


def _binary_rows(pieces: Iterator[bytes], fields: list[Any], null_flags: bool) -> Iterator[bytes]:
    """Cut a base64 stream between its rows."""
    fixed = math.ceil(len(fields) / 8) * null_flags
    variable = []  # for each array of varying length: the bytes before it, and the bits of one item
    for field in fields:
        sizes = (field.arraysize or "1").split("x")
        bits = _BITS[field.datatype] * math.prod(int(size) for size in sizes if "*" not in size)
        if "*" in sizes[-1]:
            variable.append((fixed, bits))
            fixed = 0
        else:
            fixed += math.ceil(bits / 8)
    text = data = b""
    for piece in pieces:
        text += piece.translate(None, b" \t\r\n")
        whole = len(text) - len(text) % 4
        data, text = data + base64.b64decode(text[:whole]), text[whole:]
        end = position = 0 if variable else len(data) - len(data) % max(1, fixed)
        while variable and position <= len(data):
            end = position
            for before, bits in variable:
                position += before + 4
                position += (int.from_bytes(data[position - 4 : position]) * bits + 7) // 8
            position += fixed
        yield base64.b64encode(data[:end])
        data = data[end:]
    if data:
        raise InputError("cut short: its last row is incomplete")


def _batches(path: Path, wanted: str | None) -> Generator[pa.Table]:
    with open_bytes(path) as file:
        start = file.read(max(tables.BATCH_BYTES, 1 << 16))
        found = _ROWS_START.search(start)
        if not found or len(start) < max(tables.BATCH_BYTES, 1 << 16):
            yield decode_votable(start + file.read(), wanted)
            return
        with lenient():
            head = re.sub(rb"""\snrows\s*=\s*["']\d+["']""", b"", start[: found.end()])
            tail = _closing_tags(head)
            if found[1] == b"STREAM":
                fields = list(_parse(head + tail).iter_tables())[-1].fields
                pieces = _binary_rows(_body(file, start[found.end() :], b""), fields, b"BINARY2>" in tail)
            else:
                pieces = _body(file, start[found.end() :], tail[: tail.index(b"TABLEDATA")] + b"TR>")
        for piece in pieces:
            if piece.strip():
                yield decode_votable(head + piece + tail, wanted)


def open_votable(path: Path, wanted: str | None) -> TableFile:
    return from_batches(lambda: _batches(path, wanted), None)
