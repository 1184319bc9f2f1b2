"""Shrinking a difference in place, as a tile-compressed FITS file that astropy and CFITSIO read."""

import math
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import BinaryIO

import deflate
import numpy as np
from astropy.io import fits

from skydiff.errors import SkydiffError
from skydiff.io.atomic import atomic_path
from skydiff.io.fitsfiles import BLOCK, open_fits

PLANES = ("DIFF", "VARIANCE", "MASK", "REFERENCE")
TILE_PX = 128  # a light curve reads only the tiles around its position
GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
# Bytes count as noise if, of every so many, no value makes up one in so many.
PROBE_STEP, NOISE_SHARE = 7, 100
# Rounding keeps the difference to this share of its noise or better, and this many bits of the variance's 23.
NOISE_STEP, VARIANCE_BITS = 1 / 16, 8
_RENAMED = {"XTENSION": "ZTENSION", "PCOUNT": "ZPCOUNT", "GCOUNT": "ZGCOUNT"} | {
    key: f"Z{key}" for key in ("BITPIX", "NAXIS", "NAXIS1", "NAXIS2")
}
_opening = threading.Lock()  # open_fits changes the warning filters, which all threads share


def _rounded(planes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Steps that are powers of two leave the low bytes of each number zero."""
    variance = planes["VARIANCE"].astype(np.float32)
    sample = variance[::8, ::8]
    if not (sample := sample[np.isfinite(sample) & (sample > 0)]).size:
        return {}
    step = np.float32(2.0 ** math.floor(math.log2(NOISE_STEP * math.sqrt(np.percentile(sample, 1)))))
    with np.errstate(over="ignore", invalid="ignore"):
        fraction, exponent = np.frexp(variance)
        return {
            "DIFF": (np.rint(planes["DIFF"] / step) * step).astype(">f4"),
            "VARIANCE": np.ldexp(np.rint(np.ldexp(fraction, VARIANCE_BITS + 1)), exponent - VARIANCE_BITS - 1).astype(
                ">f4"
            ),
        }


def _shuffled(tile: np.ndarray) -> np.ndarray:
    """GZIP_2's order: a row with the first byte of every pixel, one with the second, and so on."""
    return np.ascontiguousarray(tile).view(np.uint8).reshape(-1, tile.itemsize).T.copy()


def _tiles(stored: np.ndarray) -> Iterator[np.ndarray]:
    for top, left in product(*(range(0, length, TILE_PX) for length in stored.shape)):
        yield _shuffled(stored[top : top + TILE_PX, left : left + TILE_PX])


def _deflate(row: np.ndarray, level: int) -> bytes:
    """Noise has no repeats to search for. Coding only runs is smaller and far faster than astropy's gzip level 9."""
    packer = zlib.compressobj(level, wbits=-15, strategy=zlib.Z_RLE)
    return packer.compress(row) + packer.flush(zlib.Z_SYNC_FLUSH)


def _gzip(tile: np.ndarray) -> bytes:
    """One gzip member (RFC 1952). The low bytes of noise cannot be made smaller, and are stored without trying."""
    levels = [0 if np.bincount(row[::PROBE_STEP]).max() * NOISE_SHARE < row[::PROBE_STEP].size else 1 for row in tile]
    ending = b"\x03\x00" + struct.pack("<II", deflate.crc32(tile), tile.size)  # with a last, empty block
    return b"".join([GZIP_HEADER, *map(_deflate, tile, levels, strict=True), ending])


def _write_tiled(file: BinaryIO, header: fits.Header, stored: np.ndarray) -> None:
    """An image as a table of GZIP_2 tiles. Scaled integers keep their scale."""
    height, width = (min(length, TILE_PX) for length in stored.shape)
    tiles = [_gzip(tile) for tile in _tiles(stored)]
    sizes = np.array([len(tile) for tile in tiles])
    table = fits.Header(
        {
            "XTENSION": "BINTABLE", "BITPIX": 8, "NAXIS": 2, "NAXIS1": 16, "NAXIS2": len(tiles),
            "PCOUNT": int(sizes.sum()), "GCOUNT": 1, "TFIELDS": 1, "TTYPE1": "COMPRESSED_DATA",
            "TFORM1": f"1QB({sizes.max()})", "ZIMAGE": True, "ZTILE1": width, "ZTILE2": height, "ZCMPTYPE": "GZIP_2",
        }
    )  # fmt: skip
    if stored.dtype.kind == "f":
        table["ZQUANTIZ"] = "NONE"
    for card in header.cards:
        if card.keyword not in ("CHECKSUM", "DATASUM"):
            table.append((_RENAMED[card.keyword], card.value) if card.keyword in _RENAMED else card, end=True)
    file.write(table.tostring().encode())
    file.write(np.column_stack([sizes, sizes.cumsum() - sizes]).astype(">i8").tobytes())
    file.writelines(tiles)
    file.write(bytes(-file.tell() % BLOCK))


def _check(path: Path, planes: dict[str, np.ndarray]) -> bool:
    """Every tile is inflated. astropy, which is several times slower, reads the last corner of each plane."""
    corner = np.s_[-TILE_PX:, -TILE_PX:]
    with (
        fits.open(path, do_not_scale_image_data=True) as images,
        fits.open(path, disable_image_compression=True) as tables,
    ):
        return all(
            images[name].section[corner].astype(plane.dtype).tobytes() == plane[corner].tobytes()
            and all(
                deflate.gzip_decompress(packed) == tile.tobytes()
                for packed, tile in zip(tables[name].data["COMPRESSED_DATA"], _tiles(plane), strict=True)
            )
            for name, plane in planes.items()
        )


def compress_difference(path: Path, *, rounded: bool = False) -> bool:
    """False if it was compressed already. The original goes only once the same numbers have been read back."""
    with _opening, open_fits(path) as hdus:
        if isinstance(hdus["DIFF"], fits.CompImageHDU):
            return False
        parts = [(hdu.name, hdu.header.copy(), hdu.fileinfo()) for hdu in hdus]
    original = np.memmap(path, np.uint8, "r")
    planes = {}
    for name, header, place in parts:
        if name in PLANES and header["NAXIS"] == 2:
            kind = f">{'f' if header['BITPIX'] < 0 else 'i'}{abs(header['BITPIX']) // 8}"
            planes[name] = np.ndarray((header["NAXIS2"], header["NAXIS1"]), kind, original, place["datLoc"])
    if rounded:
        planes |= _rounded(planes)
    with atomic_path(path) as partial:
        with partial.open("wb") as file:
            for name, header, place in parts:
                if name in planes:
                    _write_tiled(file, header, planes[name])
                else:
                    file.write(original[place["hdrLoc"] : place["datLoc"] + place["datSpan"]].data)
            file.flush()
            os.fsync(file)
        if not _check(partial, planes):
            raise SkydiffError(f"{path}: read back differently after compression, so it is left as it was")
        partial.chmod(path.stat().st_mode)
    return True
