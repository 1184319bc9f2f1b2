"""Pixels as greys and as PNG, and the three cutouts of a card."""

import io
from typing import Literal

import numpy as np
from PIL import Image

from skydiff.alerts.cutouts import SIZE, read_cutout
from skydiff.alerts.photometry import Cutouts
from skydiff.imaging.robust import robust_sigma
from skydiff.io.contact_sheet import stretch
from skydiff.web.tokens import NotFoundError

type Plane = Literal["difference", "science", "reference"]

# The last two entries of the palette are no greys.
GREYS, NO_DATA, MASKED = 254, 254, 255
PALETTE = [*np.linspace(0, 255, GREYS).round().astype(int).repeat(3).tolist(), 28, 36, 66, 205, 70, 80]


def png(levels: np.ndarray, masked: np.ndarray | None = None) -> bytes:
    """Greys from 0 to 1, with the first row at the bottom. `levels` is overwritten."""
    levels.clip(0, 1, out=levels)
    levels *= GREYS - 1
    levels += 0.5
    indices = np.fmin(levels, NO_DATA, out=levels).astype(np.uint8)  # fmin replaces NaN
    if masked is not None:
        indices[masked & (indices != NO_DATA)] = MASKED
    image, file = Image.fromarray(indices[::-1]), io.BytesIO()
    image.putpalette(PALETTE)
    # Noise hardly compresses, so a large image is not worth the time.
    image.save(file, "png", compress_level=int(indices.size < 500_000))
    return file.getvalue()


def triplet_png(triplet: np.ndarray | None) -> bytes:
    """Science, reference and difference side by side."""
    if triplet is None:
        raise NotFoundError("no cutouts are kept for this detection")
    return png(np.hstack(list(stretch(triplet))))


def alert_triplet(cutouts: Cutouts | None) -> np.ndarray | None:
    """A survey's own cutouts, centred on one square."""
    planes = {index: read_cutout(data) for index, data in enumerate(cutouts or ()) if data}
    if not planes:
        return None
    size = min(max(max(plane.shape) for plane in planes.values()), 4 * SIZE)
    triplet = np.full((3, size, size), np.nan, np.float32)
    for index, plane in planes.items():
        plane = plane[tuple(slice(max(0, (n - size) // 2), (n + size) // 2) for n in plane.shape)]
        top, left = ((size - n) // 2 for n in plane.shape)
        triplet[index, top : top + plane.shape[0], left : left + plane.shape[1]] = plane
    return triplet


def sky_levels(pixels: np.ndarray, *, is_difference: bool = False) -> np.ndarray:
    """Turn the pixels into greys, in place: a whole CCD is 34 MB, and a dozen may be drawn at once."""
    sample = pixels[::4, ::4][np.isfinite(pixels[::4, ::4])]
    sky, noise = (float(np.median(sample)), float(robust_sigma(sample)) or 1.0) if sample.size else (0.0, 1.0)
    zero, below, span = (0, 2.5, 5) if is_difference else (sky, 0.9, 5.5)
    pixels -= zero
    pixels /= 2 * noise
    np.arcsinh(pixels, out=pixels)
    pixels += below
    pixels /= span
    return pixels
