"""A user's own header, comments and all, for commands that write it out again."""

from pathlib import Path

from astropy.io import fits

from skydiff.astrometry.wcs import strip_wcs
from skydiff.io.fitsfiles import open_fits, split_extension
from skydiff.io.images import choose_image

_STORAGE_CARDS = ("CHECKSUM", "DATASUM", "EXTNAME", "EXTVER", "INHERIT", "NEXTEND", "BLANK", "BSCALE", "BZERO")


def image_header(image: str | Path) -> fits.Header:
    """The image's cards, then those of the primary header that it lacks; none says how the pixels were stored."""
    path, extension = split_extension(image)
    with open_fits(path) as hdus:
        hdu = choose_image(path, hdus, extension)
        header = hdu.header.copy(strip=True)
        if hdu is not hdus[0]:
            header.extend(strip_wcs(hdus[0].header) if "CTYPE1" in header else hdus[0].header, unique=True)
        for card in header.cards:
            card.verify("silentfix+ignore")
    for keyword in _STORAGE_CARDS:
        header.remove(keyword, ignore_missing=True, remove_all=True)
    return fits.Header(header.cards)
