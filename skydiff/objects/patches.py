"""Small patches of a difference file, read without astropy's cost of 12 ms for its headers and WCS.

The short way knows the two layouts that skydiff writes: plain images, and the lossless tiles of `night close`. A file
that another program has rewritten, or a damaged one, is left to astropy.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import deflate
import numpy as np
from astropy.io.fits import Header

from skydiff.astrometry.wcs import is_wcs_card
from skydiff.errors import InputError
from skydiff.io.fitsfiles import BLOCK, open_fits, read_wcs

if TYPE_CHECKING:
    from astropy.wcs import WCS

_CARD = re.compile(r"(?=([\w-]+) *= +(?:'([^']*?) *'|([-+]?\d+)[ /]|([TF])[ /]|([^ /]+))|).{80}")
_LAST_BLOCK = re.compile(rb"(?:.{80})*?END {77}")
_TYPES = {-64: ">f8", -32: ">f4", 16: ">i2"}
_TILED = {"ZCMPTYPE": "GZIP_2", "ZNAXIS": 2, "TFIELDS": 1, "NAXIS1": 16}
_FITTED = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "RADESYS": "ICRS", "LONPOLE": 180, "CUNIT1": "deg"}
_FITTED_CARD = re.compile(r"[AB]P?_(ORDER|\d_\d)|C(TYPE|UNIT|RVAL|RPIX|D[12]_)[12]|WCSAXES|L(ON|AT)POLE|RADESYS")


class _Hdu:
    """Has the `header`, `shape`, `data` and `section` of one of astropy's."""

    def __init__(self, file: IO[bytes]) -> None:
        blocks = [file.read(BLOCK)]
        while not _LAST_BLOCK.match(blocks[-1]):
            if not blocks[-1] or not blocks[0].startswith((b"SIMPLE  =", b"XTENSION=")):
                raise ValueError("not a header")
            blocks.append(file.read(BLOCK))
        self.text = b"".join(blocks).decode("ascii")
        self.header: dict[str, Any] = {
            key: float(real) if real else int(whole) if whole else truth == "T" if truth else text
            for key, text, whole, truth, real in _CARD.findall(self.text)
            if key
        }
        cards, self._file, self._start = self.header, file, file.tell()
        self._tiled = "ZIMAGE" in cards
        if {"BLANK", "ZBLANK", "THEAP"} & cards.keys() or (self._tiled and not _TILED.items() <= cards.items()):
            raise ValueError("another program's layout")
        self.shape = self._axes("ZNAXIS" if self._tiled else "NAXIS")
        size = 0
        if self.shape:
            self._type = np.dtype(_TYPES[cards["ZBITPIX" if self._tiled else "BITPIX"]])
            size = int(np.prod(self._axes("NAXIS"))) * abs(cards["BITPIX"]) // 8 + cards.get("PCOUNT", 0)
        if size < 0:
            raise ValueError("a negative size")
        file.seek(size + -size % BLOCK, os.SEEK_CUR)

    def _axes(self, key: str) -> tuple[int, ...]:
        return tuple(self.header[f"{key}{axis}"] for axis in range(self.header[key], 0, -1))

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, self._start + offset)

    def _rows(self, rows: slice) -> np.ndarray:
        size = int(np.prod(self.shape[1:])) * self._type.itemsize
        stored = self._read(rows.start * size, (rows.stop - rows.start) * size)
        return np.frombuffer(stored, self._type).reshape(-1, *self.shape[1:])

    def _from_tiles(self, rows: slice, columns: slice) -> np.ndarray:
        (height, width), tall, wide = self.shape, self.header["ZTILE2"], self.header["ZTILE1"]
        out = np.empty((rows.stop - rows.start, columns.stop - columns.start, self._type.itemsize), np.uint8)
        tops = range(rows.start // tall * tall, rows.stop, tall)
        for top, left in product(tops, range(columns.start // wide * wide, columns.stop, wide)):
            number = top // tall * -(-width // wide) + left // wide
            size, offset = np.frombuffer(self._read(16 * number, 16), ">i8").tolist()
            if not 0 < size <= self.header["PCOUNT"]:
                raise ValueError("a tile's size is wrong")
            # GZIP_2 stores the first byte of every pixel, then the second, and so on.
            raw = np.frombuffer(deflate.gzip_decompress(self._read(16 * self.header["NAXIS2"] + offset, size)), "u1")
            tile = raw.reshape(-1, min(tall, height - top), min(wide, width - left)).transpose(1, 2, 0)
            y, x = rows.start - top, columns.start - left
            part = tile[max(y, 0) : rows.stop - top, max(x, 0) : columns.stop - left]
            out[max(-y, 0) :, max(-x, 0) :][: part.shape[0], : part.shape[1]] = part
        return out.view(self._type)[..., 0]

    def __getitem__(self, patch: tuple[slice, slice]) -> np.ndarray:
        stored = self._from_tiles(*patch) if self._tiled else self._rows(patch[0])[:, patch[1]]
        return stored * np.float32(self.header.get("BSCALE", 1)) + np.float32(self.header.get("BZERO", 0))

    @property
    def section(self) -> _Hdu:
        return self

    @property
    def data(self) -> np.ndarray:
        if self._tiled:
            return self[slice(0, self.shape[0]), slice(0, self.shape[1])]
        return self._rows(slice(0, self.shape[0]))


def _own_layout(file: IO[bytes]) -> dict[str, _Hdu] | None:
    hdus, size = {}, os.fstat(file.fileno()).st_size
    with suppress(ValueError, KeyError, TypeError):
        while file.tell() < size:
            hdu = _Hdu(file)
            hdus[hdu.header.get("EXTNAME", "PRIMARY")] = hdu
        if file.tell() == size and "PRIMARY" in hdus:
            return hdus
    return None


@contextmanager
def open_patches(path: Path) -> Iterator[Any]:
    """Yield a file's HDUs by name. What goes wrong while it is read becomes an InputError that names it."""
    try:
        with path.open("rb") as file:
            if hdus := _own_layout(file):
                yield hdus
                return
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, ArithmeticError, deflate.DeflateError) as error:
        raise InputError(f"{path}: the FITS file is truncated or damaged ({error})") from error
    with open_fits(path) as others:
        yield others


def full_header(hdu: Any) -> Header:
    return Header.fromstring(hdu.text) if isinstance(hdu, _Hdu) else hdu.header


def wcs_of(hdu: Any) -> WCS | None:
    """An HDU's WCS. The kind that `fit_wcs` makes is put together from its numbers."""
    from astropy.wcs import WCS, Sip

    cards = hdu.header
    if any(cards.get(key) != value for key, value in _FITTED.items()) or not (
        "CD1_1" in cards and all(_FITTED_CARD.fullmatch(key) or not is_wcs_card(key) for key in cards)
    ):
        return read_wcs(full_header(hdu))
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.radesys, wcs.wcs.lonpole = [cards["CTYPE1"], cards["CTYPE2"]], "ICRS", 180.0
    wcs.wcs.crval, wcs.wcs.crpix = ([cards[f"{key}1"], cards[f"{key}2"]] for key in ("CRVAL", "CRPIX"))
    wcs.wcs.cd = [[cards.get(f"CD{i}_{j}", 0.0) for j in (1, 2)] for i in (1, 2)]
    powers = range(max(cards["A_ORDER"], cards["B_ORDER"]) + 1)
    a, b = np.array([[[cards.get(f"{name}_{p}_{q}", 0.0) for q in powers] for p in powers] for name in "AB"])
    wcs.sip = Sip(a, b, None, None, wcs.wcs.crpix)
    return wcs
