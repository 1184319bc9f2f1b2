"""Between Arrow and NumPy. PyArrow's own converters import pandas if it is there, which takes a quarter second."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

type Column = pa.Array | pa.ChunkedArray

_NUMPY_TYPES = {pa.from_numpy_dtype(np.dtype(code)): code for code in ("i1", "i2", "i4", "i8", "u8", "f4", "f8")}


def text_array(texts: Iterable[str]) -> pa.Array:
    encoded = list(map(str.encode, texts))
    offsets = np.zeros(len(encoded) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers).cast(pa.string())


def to_arrow(values: ArrayLike, missing: NDArray[np.bool_] | None = None) -> pa.Array:
    """An Arrow array of the values. Further dimensions become a list in each row."""
    values = np.asarray(values)
    if values.ndim > 1:
        flat = to_arrow(values.ravel(), None if missing is None else missing.ravel())
        return in_rows(flat, np.full(len(values), math.prod(values.shape[1:])))
    if values.dtype.kind == "U" and missing is None:
        return text_array(values.tolist())
    if values.dtype.kind not in "biuf":
        return pa.array(values, mask=missing)
    valid = None if missing is None or not missing.any() else pa.py_buffer(np.packbits(~missing, bitorder="little"))
    native = np.ascontiguousarray(values, dtype=values.dtype.newbyteorder("="))
    data = np.packbits(native, bitorder="little") if native.dtype.kind == "b" else native
    return pa.Array.from_buffers(pa.from_numpy_dtype(native.dtype), len(native), [valid, pa.py_buffer(data)])


def in_rows(items: pa.Array, counts: NDArray[np.int64]) -> pa.Array:
    """Lists of so many items each."""
    return pa.ListArray.from_arrays(to_arrow(np.cumsum(np.append(0, counts), dtype=np.int32)), items)


def to_numpy(column: Column, dtype: Any = np.float64) -> NDArray[Any]:
    """A numeric or boolean column as a read-only array. Nulls become NaN, or zero if `dtype` has no NaN."""
    dtype = np.dtype(dtype)
    stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    kind = pa.from_numpy_dtype(stored)
    if column.type != kind:
        column = column.cast(kind, safe=False)
    if isinstance(column, pa.ChunkedArray):
        if not len(column):
            return np.empty(0, dtype)
        column = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    if not len(column):
        return np.empty(0, dtype)
    values = np.frombuffer(column.buffers()[1], stored, len(column), column.offset * stored.itemsize).view(dtype)
    if column.null_count:
        values = np.where(to_numpy(column.is_valid(), bool), values, dtype.type(np.nan if dtype.kind == "f" else 0))
    values.flags.writeable = False
    return values


def take_rows(table: pa.Table, rows: NDArray[np.int64]) -> list[Column]:
    """Each column at the given rows. Plain numbers go through NumPy, which saves loading Arrow's compute functions."""

    def take(column: pa.ChunkedArray) -> Column:
        if column.null_count or column.type not in _NUMPY_TYPES:
            return column.take(to_arrow(rows))
        values = to_numpy(column, _NUMPY_TYPES[column.type])
        taken = pa.allocate_buffer(len(rows) * values.itemsize)  # Arrow's pool reuses its pages
        values.take(rows, out=np.frombuffer(taken, values.dtype), mode="clip")  # the default mode copies twice
        return pa.Array.from_buffers(column.type, len(rows), [None, taken])

    return [take(column) for column in table.columns]


def blank(column: Column, missing: NDArray[np.bool_]) -> Column:
    """The column with nulls in the marked rows."""
    return column.take(to_arrow(np.arange(len(column)), missing)) if missing.any() else column


def trimmed(texts: Column) -> Column:
    """Text without the spaces around it, and null where nothing is left."""
    import pyarrow.compute as pc

    texts = pc.utf8_trim_whitespace(texts)
    return blank(texts, to_numpy(pc.binary_length(texts), np.int32) == 0)


def matching(texts: Column, pattern: str) -> NDArray[np.bool_]:
    """Whether each cell is, as a whole, what the pattern describes. A null is not."""
    import pyarrow.compute as pc

    return to_numpy(pc.match_substring_regex(texts, f"^(?:{pattern})$"), bool)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def empty_table(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _plain(column: pa.ChunkedArray) -> list[Any]:
    """A column's values as JSON can hold them."""
    kind = column.type
    if pa.types.is_floating(kind):
        return blank(column, ~np.isfinite(to_numpy(column))).to_pylist()
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or is_text(kind):
        return column.to_pylist()
    return [_plain_value(value) for value in column.to_pylist()]


def _plain_value(value: Any) -> Any:
    match value:
        case list() | tuple():
            return [_plain_value(item) for item in value]
        case dict():
            return {key: _plain_value(item) for key, item in value.items()}
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
    return str(value)


def plain_rows(table: pa.Table) -> list[dict[str, Any]]:
    """The rows as JSON can hold them: NaN becomes None, and dates and the like become text."""
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(_plain, table.columns), strict=True)]


def describe(name: str, kind: pa.DataType, **facts: object) -> pa.Field:
    """A field that carries facts such as its `unit`."""
    return pa.field(name, kind, metadata={key: str(value) for key, value in facts.items() if value} or None)


def fact(field: pa.Field, key: str) -> str:
    return (field.metadata or {}).get(key.encode(), b"").decode(errors="replace")
