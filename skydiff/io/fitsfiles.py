"""FITS files: opening them, their headers, and writing HDUs."""

import math
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from astropy.io import fits

from skydiff.astrometry.wcs import is_wcs_card, wcs_header
from skydiff.cameras.cards import EXPOSURE_CARDS, numbers, seconds_per_unit
from skydiff.errors import InputError

if TYPE_CHECKING:
    from astropy.wcs import WCS

BLOCK = 2880
_STRUCTURE = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|[PG]COUNT|BSCALE|BZERO|BLANK|CHECKSUM|DATASUM|EXTNAME|EXTVER|INHERIT"
    r"|NEXTEND|COMMENT|HISTORY|CONTINUE|END|"
)
_BITPIX = {"float32": -32, "float64": -64, "int16": 16, "uint16": 16, "int32": 32, "uint8": 8}


def split_extension(path: str | Path) -> tuple[Path, str | None]:
    """`frame.fits[SCI]` and `frame.fits[2]` name one extension."""
    match = re.fullmatch(r"(.+)\[([^\[\]]+)\]", str(path))
    return (Path(match[1]), match[2]) if match and not Path(path).exists() else (Path(path), None)


def stem(path: str | Path) -> str:
    file, extension = split_extension(path)
    name = re.sub(r"(?<=.)(\.(fits|fit|fts|fz|gz))+$", "", file.name, flags=re.IGNORECASE)
    return name if extension is None else f"{name}.{re.sub(r'\W', '_', extension)}"


def _lacks_only_padding(path: Path) -> bool:
    """Some cameras end a file at its last pixel, without filling the last block."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size % BLOCK == 0 or not file.peek().startswith(b"SIMPLE"):
            return False
        with fits.open(file, disable_image_compression=True, lazy_load_hdus=False) as hdus:
            return 0 <= size - hdus[-1].fileinfo()["datLoc"] - hdus[-1].size < -hdus[-1].size % BLOCK


@contextmanager
def open_fits(path: Path) -> Iterator[fits.HDUList]:
    """Open a FITS file. What goes wrong while it is read, in the block too, becomes an InputError that names it."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not _lacks_only_padding(path):
                warnings.filterwarnings("error", message=".*truncated.*|.*Error validating header.*")
            with fits.open(file) as hdus:
                yield hdus
    except (Warning, EOFError) as error:
        raise InputError(f"{path}: the file is truncated") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or 'not a FITS file, or one cut short in its header'}") from error
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError, fits.VerifyError, zlib.error) as error:
        raise InputError(f"{path}: the FITS file is truncated or damaged ({error})") from error


def header_cards(*headers: fits.Header) -> dict[str, Any]:
    """The plain cards that say neither how the file is built nor where it points; later headers win.

    Exposure times are put in seconds, since the comments that give their unit are left behind.
    """
    cards = {}
    for header in headers:
        for card in header.cards:
            if _STRUCTURE.fullmatch(card.keyword) or is_wcs_card(card.keyword):
                continue
            try:
                value = card.value
            except fits.VerifyError:
                continue
            if isinstance(value, str | int | float):
                cards[card.keyword] = value
                if card.keyword in EXPOSURE_CARDS and (unit := seconds_per_unit(card.comment)) != 1:
                    cards |= {key: number * unit for key, number in numbers(cards, card.keyword)}
    return cards


def read_wcs(header: fits.Header, hdus: fits.HDUList | None = None) -> WCS | None:
    """The header's celestial WCS, or None if it has none that works."""
    if not ("CTYPE1" in header or "PLTRAH" in header):
        return None
    from astropy.wcs import WCS

    header = header.copy()
    try:
        # wcslib passes over a quoted number, and takes a missing position or scale for zero or one.
        for key in [key for key in header if re.fullmatch(r"(CRVAL|CRPIX|CDELT|CROTA)[12]|(CD|PC)[12]_[12]", key)]:
            if isinstance(header[key], str):
                header[key] = float(header[key])
    except ValueError, fits.VerifyError:
        return None
    if "PLTRAH" not in header and not (
        "CRVAL1" in header and any(key in header for key in ("CD1_1", "CD1_2", "CDELT1", "PC1_1"))
    ):
        return None
    kind = str(header.get("CTYPE1", ""))
    if kind.endswith("-SIP"):
        del header["PV?_*"]
    elif kind.endswith(("-TAN", "-TPV")) and "PV2_1" in header:
        # SCAMP's way to write TPV. Any SIP cards beside it are another copy of the same distortion.
        for key in ("CTYPE1", "CTYPE2"):
            header[key] = str(header.get(key)).replace("-TAN", "-TPV")
        del header["A*_ORDER"], header["B*_ORDER"]
    try:
        with warnings.catch_warnings(action="ignore"):
            wcs = WCS(header, hdus, naxis=2)
            return wcs if wcs.has_celestial and np.isfinite(wcs.all_pix2world([[0, 0]], 0)).all() else None
    except ValueError, KeyError, AttributeError, TypeError, MemoryError:
        return None


def make_header(cards: Mapping[str, Any], wcs: WCS | None = None) -> fits.Header:
    """A header of these cards, less those that have no value. Text that FITS cannot hold is escaped."""
    header = fits.Header()
    for key, value in cards.items():
        if _STRUCTURE.fullmatch(key) or is_wcs_card(key):
            continue
        if isinstance(value, str):
            value = value.encode("unicode_escape").decode() if not (value.isascii() and value.isprintable()) else value
        elif value is None or not abs(value) < math.inf:
            continue
        header.append((key if re.fullmatch(r"[A-Z0-9_-]{1,8}", key) else f"HIERARCH {key}", value), end=True)
    if any(isinstance(value, str) and len(value) > 66 for value in header.values()):
        header["LONGSTRN"] = "OGIP 1.0"
    if wcs is not None:
        header.extend(wcs_header(wcs), strip=False, update=bool(header), end=True)
    return header


def _stored(part: np.ndarray, step: float | None) -> np.ndarray:
    if step is not None:
        part = np.rint(part * np.float32(1 / step))
        return np.clip(part, -32767, 32767, out=part).astype(">i2")
    return (part ^ np.uint16(32768) if part.dtype == np.uint16 else part).astype(part.dtype.newbyteorder(">"))


def write_hdu(
    file: BinaryIO, name: str, data: np.ndarray | None, *headers: fits.Header, step: float | None = None
) -> None:
    """Append an image HDU, the primary one if the file is empty. With a `step`, store 16-bit multiples of it.

    astropy swaps a whole array's bytes in place and back again; swapping a few rows at a time is three times faster.
    """
    shape = () if data is None else data.shape
    primary = file.tell() == 0
    cards: list[tuple[str, Any]] = [("SIMPLE", True) if primary else ("XTENSION", "IMAGE")]
    cards += [("BITPIX", 8 if data is None else 16 if step else _BITPIX[data.dtype.name]), ("NAXIS", len(shape))]
    cards += [(f"NAXIS{axis}", size) for axis, size in enumerate(shape[::-1], 1)]
    cards += [("EXTEND", True)] if primary else [("PCOUNT", 0), ("GCOUNT", 1), ("EXTNAME", name)]
    if step or (data is not None and data.dtype == np.uint16):
        cards += [("BSCALE", step or 1), ("BZERO", 0 if step else 32768)]
    with warnings.catch_warnings(action="ignore"):
        text = "".join(card.image for header in (fits.Header(cards), *headers) for card in header.cards) + "END"
    file.write(text.encode() + b" " * (-len(text) % BLOCK))
    if data is not None:
        flat, chunk = data.reshape(-1), 1 << 17
        for start in range(0, flat.size, chunk):
            file.write(_stored(flat[start : start + chunk], step).data)
        file.write(bytes(-file.tell() % BLOCK))
