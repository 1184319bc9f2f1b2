"""FITS tables, which astropy decodes a batch of rows at a time, and astropy's tables as Arrow."""

import math
import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from astropy.io import fits
from astropy.table import Table
from astropy.table.meta import YamlParseError, get_header_from_yaml

from skydiff.errors import InputError
from skydiff.io import tables
from skydiff.io.tables import TableFile, open_bytes
from skydiff.io.tables.arrow import describe, in_rows, text_array, to_arrow, trimmed
from skydiff.io.tables.sky import choose_table


@contextmanager
def lenient() -> Iterator[None]:
    """Real archives break the standards in small ways, and astropy's errors for big ones are of many kinds."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (fits.VerifyError, LookupError, TypeError, AttributeError, SyntaxError, AssertionError) as error:
            raise InputError(f"damaged table: {error}") from error


def _column(column: Any, variable_type: pa.DataType | None) -> pa.Array:
    values, missing = np.asarray(column), np.ma.getmaskarray(column)
    if variable_type is not None:
        cells = [
            None if gone else np.ma.asarray(cell).ravel().tolist() for cell, gone in zip(values, missing, strict=True)
        ]
        return pa.array(cells, pa.list_(variable_type))
    if values.dtype.kind in "biuf":
        return to_arrow(values, missing | np.isnan(values) if values.dtype.kind == "f" else missing)
    values = np.strings.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values.astype(str)
    text = trimmed(text_array(np.where(missing, "", values).ravel().tolist()))
    return in_rows(text, np.full(len(values), math.prod(values.shape[1:]))) if values.ndim > 1 else text


def from_astropy(table: Table, facts: Mapping[str, Mapping[str, Any]] | None = None) -> pa.Table:
    """An astropy table as Arrow, with units. `facts` adds to what each named column says of itself."""
    fields, arrays = [], []
    for name, column in table.columns.items():
        first = np.asarray(column[:1]).tolist() if column.dtype == object else None
        variable = None
        if first and isinstance(first[0], np.ndarray) and first[0].dtype.kind in "biuf":
            variable = pa.from_numpy_dtype(first[0].dtype.newbyteorder("="))
        arrays.append(_column(column, variable))
        known = {"unit": column.unit and column.unit.to_string(), "ucd": column.meta.get("ucd")}
        fields.append(describe(name, arrays[-1].type, **known | dict((facts or {}).get(name, {}))))
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def described_columns(lines: Iterable[str]) -> tuple[list[pa.Field], str]:
    """The columns and the delimiter in the YAML that astropy puts into ECSV and Parquet files."""
    try:
        with lenient():
            header = get_header_from_yaml(lines)
            serialized = dict(header.get("meta") or {}).get("__serialized_columns__", {})
            fields = []
            for column in header["datatype"]:
                name, kind = str(column["name"]), column["datatype"]
                owner = serialized.get(name.rpartition(".")[0], {})
                fields.append(
                    describe(
                        name,
                        pa.type_for_alias(kind if re.fullmatch(r"bool|u?int\d+|float(32|64)", kind) else "string"),
                        unit=column.get("unit"),
                        ucd=dict(column.get("meta") or {}).get("ucd"),
                        frame=owner.get("frame"),
                        equinox=owner.get("equinox"),
                    )
                )
            return fields, {",": ",", " ": " "}[header.get("delimiter", " ")]
    except YamlParseError as error:
        raise InputError("the header that describes its columns is not valid YAML") from error


def _decode(hdu: Any) -> pa.Table:
    frame = {"frame": hdu.header.get("RADESYS") or hdu.header.get("RADECSYS"), "equinox": hdu.header.get("EQUINOX")}
    data = hdu.data
    columns = {}
    for column in hdu.columns:
        values = data[column.name]
        missing = data.view(np.ndarray)[column.name] == column.null if isinstance(column.null, int) else False
        columns[column.name] = np.ma.masked_array(np.asarray(values), missing)
    facts = {
        column.name: {"unit": column.unit, "ucd": hdu.header.get(f"TUCD{number}"), **frame}
        for number, column in enumerate(hdu.columns, 1)
    }
    return from_astropy(Table(columns, copy=False), facts)


def _fits_batches(path: Path, number: int) -> Generator[pa.Table]:
    with lenient():
        hdus = fits.open(path)
    with hdus, open_bytes(path) as file:
        with lenient():
            hdu = hdus[number]
            header, start = hdu.header.copy(), hdu.fileinfo()["datLoc"]
            rows, width = header["NAXIS2"], header["NAXIS1"]
        step = max(1, tables.BATCH_BYTES // max(1, width))
        file.seek(start)
        for first in range(0, max(rows, 1), step):
            with lenient():
                if header.get("PCOUNT") or not rows:  # rows that point into a heap cannot be cut out of the file
                    batch = _decode(type(hdu)(hdu.data[first : first + step], header))
                else:
                    header["NAXIS2"] = count = min(step, rows - first)
                    data = file.read(count * width)
                    if len(data) < count * width:
                        raise InputError(f"cut short: {first + len(data) // width} of {rows} rows are there")
                    batch = _decode(type(hdu).fromstring(header.tostring().encode() + data, uint=True))
            yield batch


def open_fits(path: Path, wanted: str | None) -> TableFile:
    with lenient(), fits.open(path) as hdus:
        found = {
            number: (hdu.name, pa.schema((name, pa.null()) for name in hdu.columns.names))
            for number, hdu in enumerate(hdus)
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)
        }
        number = choose_table(found, wanted)
        rows = hdus[number].header["NAXIS2"]
    with closing(_fits_batches(path, number)) as batches:
        first = next(batches)
    if len(first) == rows:
        return TableFile(first.schema, lambda: iter([first]), rows)
    return TableFile(first.schema, lambda: (batch.cast(first.schema) for batch in _fits_batches(path, number)), rows)
