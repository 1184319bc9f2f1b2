"""FITS images as exposures, and back."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from skydiff.errors import InputError
from skydiff.imaging.exposure import COUNT_CARDS, Exposure, Image, Mask, with_cards
from skydiff.imaging.flags import Flag
from skydiff.io.atomic import atomic_path
from skydiff.io.fitsfiles import header_cards, make_header, open_fits, read_wcs, split_extension, write_hdu

MAX_PIXELS = 2**30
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
