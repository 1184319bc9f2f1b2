"""One VOTable column's cells, from the text or the bytes that they are stored as."""

import math
import re
from contextlib import suppress
from typing import NamedTuple, Self
from xml.etree import ElementTree as ET

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.io.tables import DECIMAL, MINUS
from skydiff.io.tables.arrow import blank, in_rows, matching, text_array, to_arrow, to_numpy, trimmed

# NumPy's type for one item. A complex number is two items.
_ITEMS = {
    "bit": "?", "boolean": "?", "char": "S1", "unicodeChar": "S2", "unsignedByte": "u1", "short": "i2", "int": "i4",
    "long": "i8", "float": "f4", "double": "f8", "floatComplex": "f4", "doubleComplex": "f8",
    # These are not in the standard, but archives write them.
    "string": "S1", "unicodeString": "S2", "int16": "i2", "int32": "i4", "int64": "i8", "float32": "f4",
    "float64": "f8", "unsignedShort": "i4", "unsignedInt": "i8",
}  # fmt: skip


class Field(NamedTuple):
    """A cell holds `items` items or, if it is variable, a multiple of that, which a count in front of it gives."""

    name: str
    item: np.dtype
    is_bit: bool
    bits: int  # that an item takes in a stream
    items: int
    counted: int  # the items that a count of one stands for; 0 if the cell is not variable
    is_list: bool
    width: int  # of each string in a list of them
    null: str | None

    @classmethod
    def of(cls, element: ET.Element, name: str, null: str | None, *, by_astropy: bool) -> Self:
        datatype, size = element.get("datatype", "char"), element.get("arraysize", "").strip() or "1"
        if datatype not in _ITEMS or not re.fullmatch(r"([1-9][0-9]{0,8}x){0,32}([0-9]{1,9}|[0-9]*\*)", size):
            raise InputError(f"column '{name}' has the datatype '{datatype}' and the size '{size}', which is no type")
        item, halves, variable = np.dtype(_ITEMS[datatype]), 1 + ("Complex" in datatype), "*" in size
        shape = [int(part) for part in size.split("x") if "*" not in part]
        items, is_bit = math.prod(shape) * halves, datatype == "bit"
        is_list = "x" in size if item.kind == "S" else items != 1 or variable
        # In variable arrays STILTS counts numbers and packs bits. astropy counts slices and gives each bit a byte.
        counted = variable * (items if by_astropy else halves)
        bits = 1 if is_bit and not (by_astropy and variable and not shape) else 8 * item.itemsize
        return cls(name, item, is_bit, bits, items, counted, is_list, shape[0] if is_list and shape else 1, null)

    @property
    def type(self) -> pa.DataType:
        kind = pa.string() if self.item.kind == "S" else pa.from_numpy_dtype(self.item)
        return pa.list_(kind) if self.is_list else kind

    def _column(self, values: np.ndarray, missing: NDArray[np.bool_]) -> pa.Array:
        if self.null and self.item.kind in "iuf":
            with suppress(pa.ArrowInvalid):  # no cell of this type can then equal it
                null = text_array([self.null.lstrip("+")]).cast(pa.from_numpy_dtype(self.item))
                missing = missing | (values == to_numpy(null, self.item))
        return to_arrow(values, missing | np.isnan(values) if self.item.kind == "f" else missing)

    def _parse(self, texts: pa.Array) -> pa.Array:
        if self.item.kind == "b":
            true, false = _matching(texts, "t|true|1"), _matching(texts, "f|false|0")
            return to_arrow(true, ~(true | false))
        kind = pa.from_numpy_dtype(self.item)
        try:
            values = texts.cast(kind)
        except pa.ArrowInvalid:
            texts = pc.replace_substring(texts, MINUS, "-")
            if self.item.kind == "f":
                missing = ~_matching(texts, f"{DECIMAL}|[+-]?inf(inity)?")
            else:
                missing = _matching(texts, f"nan|{re.escape(self.null or '')}")
            values = pc.utf8_ltrim(blank(texts, missing), "+").cast(kind)
        return self._column(to_numpy(values, self.item), to_numpy(values.is_null(), bool))

    def _lists(self, rows: list[list[str]]) -> pa.Array:
        items = text_array(item for row in rows for item in row)
        return in_rows(trimmed(items) if self.item.kind == "S" else self._parse(items), np.array([*map(len, rows)]))

    def from_text(self, cells: list[str]) -> pa.Array:
        if not self.is_list:
            return trimmed(text_array(cells)) if self.item.kind == "S" else self._parse(trimmed(text_array(cells)))
        if self.item.kind == "S":
            return self._lists([_cut(cell, self.width) for cell in cells])
        return self._lists([re.findall(r"[01]" if self.is_bit else r"[^\s,]+", cell) for cell in cells])

    def from_bytes(self, data: bytes, starts: NDArray[np.int64], counts: NDArray[np.int64]) -> pa.Array:
        sizes = (counts * self.bits + 7) // 8
        if self.item.kind == "S":
            encoding = "utf-8" if self.bits == 8 else "utf-16-be"

            def text(cell: bytes) -> str:
                return cell.decode(encoding, "replace").partition("\0")[0]

            cells = (data[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True))
            if self.is_list:
                return self._lists([[*map(text, _cut(cell, self.width * self.item.itemsize))] for cell in cells])
            return trimmed(text_array(map(text, cells)))
        raw = np.frombuffer(data, np.uint8)[_ranges(starts, sizes)]
        if self.bits == 1 and self.is_list:
            items = to_arrow(np.unpackbits(raw)[_ranges(8 * (np.cumsum(sizes) - sizes), counts)] > 0)
        elif self.is_bit:
            items = to_arrow(raw > 0)
        elif self.item.kind == "b":
            items = to_arrow(np.isin(raw, list(b"Tt1")), ~np.isin(raw, list(b"Tt1Ff0")))
        else:
            values = raw.view(self.item.newbyteorder(">"))
            items = self._column(values, np.zeros(len(values), bool))
        return in_rows(items, counts) if self.is_list else items


def _matching(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return matching(texts, f"(?i:{pattern})")


def _cut[T: (str, bytes)](cell: T, width: int) -> list[T]:
    return [cell[start : start + width] for start in range(0, len(cell), width)]


def _ranges(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
