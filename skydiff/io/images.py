"""FITS images as exposures, and back."""

import math
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from astropy.io import fits

from skydiff.astrometry.wcs import is_wcs_card, wcs_header
from skydiff.errors import InputError
from skydiff.imaging.exposure import COUNT_CARDS, Exposure, Image, Mask, with_cards
from skydiff.imaging.flags import Flag
from skydiff.io.atomic import atomic_path

if TYPE_CHECKING:
    from astropy.wcs import WCS

MAX_PIXELS = 2**30
BLOCK = 2880
SCIENCE_NAMES = ("SCI", "SCIENCE", "IMAGE", "DATA")
MASK_NAMES = ("MASK", "BPM")
# The power of each plane that is a variance.
NOISE_POWERS = {
    "VARIANCE": 1,
    "VAR": 1,
    "ERR": 2,
    "UNCERT": 2,
    "RMS": 2,
    "WGT": -1,
    "WEIGHT": -1,
    "WHT": -1,
    "IVAR": -1,
}
# This card says that a mask's bits are those of `Flag`. In any other mask, every set pixel is bad.
MASK_BITS_CARD = "SKYFLAGS"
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
    """The plain cards that say neither how the file is built nor where it points; later headers win."""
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


def choose_image(path: Path, hdus: fits.HDUList, extension: str | None) -> Any:
    images = [hdu for hdu in hdus if hdu.is_image and len(hdu.shape) >= 2 and 0 not in hdu.shape]
    if extension is not None:
        images = [hdu for hdu in images if extension.upper() in (hdu.name, str(hdus.index(hdu)))]
    elif images and images[0] is hdus[0]:
        images = images[:1]
    else:
        others = (*MASK_NAMES, *NOISE_POWERS, "DQ", "FLAGS")
        images = [hdu for hdu in images if hdu.name in SCIENCE_NAMES] or [h for h in images if h.name not in others]
    if not images:
        raise InputError(f"{path}: holds no image" + (f" in extension {extension}" if extension else ""))
    if twins := [hdu for hdu in images[1:] if hdu.shape == images[0].shape]:
        example = f"'{path.name}[{hdus.index(images[0])}]'"
        raise InputError(f"{path}: holds {len(twins) + 1} images; name one, as in {example}")
    shape = images[0].shape
    if np.prod(shape[:-2]) > 1:
        raise InputError(f"{path}: is a cube ({' x '.join(map(str, shape[::-1]))}), not a 2-D image")
    if shape[-1] * shape[-2] > MAX_PIXELS:
        raise InputError(f"{path}: has {shape[-1]} x {shape[-2]} pixels; the limit is {MAX_PIXELS:,}")
    return images[0]


def native_pixels(hdu: Any) -> Image:
    return np.array(hdu.data.reshape(hdu.shape[-2:]), np.float32, order="C")


def _own_bits(hdu: Any) -> Mask:
    if MASK_BITS_CARD in hdu.header:
        return np.array(hdu.data, np.uint16)
    # Rubin's masks name their bits, and most of them, such as DETECTED, mark good pixels.
    if named := [hdu.header[key] for key in ("MP_BAD", "MP_SAT", "MP_CR", "MP_NO_DATA") if key in hdu.header]:
        return (hdu.data.astype(np.int64) & sum(1 << bit for bit in named) != 0) * np.uint16(Flag.BAD_PIXEL)
    return (hdu.data != 0) * np.uint16(Flag.BAD_PIXEL)


def _mask_and_variance(hdus: fits.HDUList, image: Any) -> tuple[Mask | None, Image | None]:
    mask = variance = None
    for hdu in hdus:
        if hdu is image or not hdu.is_image or hdu.shape != image.shape[-2:] or hdu.ver != image.ver:
            continue
        if hdu.name in MASK_NAMES and mask is None:
            mask = _own_bits(hdu)
        elif hdu.name in NOISE_POWERS and variance is None:
            power = {"VarianceUncertainty": 1, "InverseVariance": -1}.get(hdu.header.get("UTYPE"))
            with np.errstate(all="ignore"):
                variance = native_pixels(hdu) ** np.float32(power or NOISE_POWERS[hdu.name])
    return mask, variance


def read_exposure(path: str | Path, *, with_wcs: bool = True) -> Exposure:
    """The one image of a FITS file, with the mask and the variance or weights stored beside it."""
    file, extension = split_extension(path)
    with open_fits(file) as hdus:
        image = choose_image(file, hdus, extension)
        cards = header_cards(*([] if image is hdus[0] else [hdus[0].header]), image.header)
        mask, variance = _mask_and_variance(hdus, image)
        wcs = None
        if with_wcs:
            wcs = read_wcs(image.header, hdus) or (None if image is hdus[0] else read_wcs(hdus[0].header))
        return with_cards(native_pixels(image), cards, mask=mask, variance=variance, wcs=wcs, name=str(path))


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


def mask_header() -> fits.Header:
    return make_header({MASK_BITS_CARD: True} | {f"BIT{flag.bit_length() - 1}": flag.name for flag in Flag})


def write_exposure(path: Path, exposure: Exposure, extra_hdus: Iterable[Any] = ()) -> None:
    """Write the image in the primary HDU, then its MASK, VARIANCE and any other HDUs."""
    known = {"MAGZP": exposure.zero_point, "SATURATE": exposure.saturation, "GAIN": exposure.gain}
    cards = {key: value for key, value in exposure.cards.items() if key not in COUNT_CARDS} | known
    with atomic_path(path) as partial:
        with partial.open("wb") as file:
            write_hdu(file, "PRIMARY", exposure.data, make_header(cards, exposure.wcs))
            if exposure.mask is not None:
                write_hdu(file, "MASK", exposure.mask, mask_header())
            if exposure.variance is not None:
                write_hdu(file, "VARIANCE", exposure.variance)
        if extra_hdus := list(extra_hdus):
            with fits.open(partial, mode="append") as hdus:
                for hdu in extra_hdus:
                    hdus.append(hdu)
