"""Pixels as PNG: cutouts, whole differences and finder charts."""

import base64
import io
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from scipy.ndimage import map_coordinates

from skydiff.alerts.cutouts import SIZE, read_cutout
from skydiff.alerts.photometry import Cutouts
from skydiff.astrometry.sphere import deproject, project
from skydiff.coordinates import format_position
from skydiff.imaging.flags import MISSING, UNUSABLE
from skydiff.imaging.robust import robust_sigma
from skydiff.imaging.warp import world_to_pixel
from skydiff.io.contact_sheet import stretch
from skydiff.io.images import open_fits, read_wcs
from skydiff.web.tokens import NotFoundError

type Plane = Literal["difference", "science", "reference"]

# The last two entries of the palette are no greys.
GREYS, NO_DATA, MASKED = 254, 254, 255
PALETTE = [*np.linspace(0, 255, GREYS).round().astype(int).repeat(3).tolist(), 28, 36, 66, 205, 70, 80]
PREVIEW_PX = 1400
FINDER_PX, OFFSET_STARS = 600, 3


def _png(levels: np.ndarray, masked: np.ndarray | None = None) -> bytes:
    """Greys from 0 to 1, with the first row at the bottom."""
    indices = np.nan_to_num(levels.clip(0, 1) * (GREYS - 1) + 0.5, nan=NO_DATA).astype(np.uint8)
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
    return _png(np.hstack(list(stretch(triplet))))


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


def _sky_levels(pixels: np.ndarray, *, is_difference: bool = False) -> np.ndarray:
    sample = pixels[::4, ::4][np.isfinite(pixels[::4, ::4])]
    sky, noise = (float(np.median(sample)), float(robust_sigma(sample)) or 1.0) if sample.size else (0.0, 1.0)
    levels = np.arcsinh((pixels - (0 if is_difference else sky)) / (2 * noise))
    return 0.5 + levels / 5 if is_difference else (levels + 0.9) / 5.5


def difference_shape(path: Path) -> tuple[int, int]:
    with open_fits(path) as hdus:
        return hdus["DIFF"].shape


def difference_png(path: Path, plane: Plane, *, mask: bool, full: bool) -> bytes:
    """The science plane is the sum of the other two. A preview averages blocks of pixels."""
    with open_fits(path) as hdus:
        step = 1 if full else -(-max(hdus["DIFF"].shape) // PREVIEW_PX)

        def binned(name: str, combine: np.ufunc, kind: type) -> np.ndarray:
            data = hdus[name].data
            height, width = (n // step * step for n in data.shape)
            rows = combine.reduce(data[:height].reshape(-1, step, data.shape[1]), axis=1, dtype=kind)
            total = rows[:, 0:width:step].copy()
            for offset in range(1, step):
                combine(total, rows[:, offset:width:step], out=total)
            return total

        names = {"difference": ["DIFF"], "reference": ["REFERENCE"], "science": ["DIFF", "REFERENCE"]}[plane]
        pixels = np.sum([binned(name, np.add, np.float32) for name in names], axis=0)
        bits = binned("MASK", np.bitwise_or, np.uint16)
    pixels[bits & np.uint16(MISSING) != 0] = np.nan
    return _png(
        _sky_levels(pixels, is_difference=plane == "difference"), bits & np.uint16(UNUSABLE) != 0 if mask else None
    )


def _offset_stars(catalog: Any, ra: float, dec: float, half_arcsec: float) -> list[dict[str, Any]]:
    """The brightest stars in the chart, with the move from each to the target."""
    stars = catalog[catalog["is_star"].astype(bool) & np.isfinite(catalog["mag"])]
    east, north = 3600 * project(stars["ra"], stars["dec"], (ra, dec)).T
    inside = np.flatnonzero((np.maximum(abs(east), abs(north)) < 0.9 * half_arcsec) & (np.hypot(east, north) > 3))
    scale = FINDER_PX / 2 / half_arcsec
    return [
        {
            "x": round(FINDER_PX / 2 - east[row] * scale, 1), "y": round(FINDER_PX / 2 - north[row] * scale, 1),
            "east": -east[row], "north": -north[row], "mag": float(stars["mag"][row]),
            "position": format_position(float(stars["ra"][row]), float(stars["dec"][row])),
        }
        for row in inside[np.argsort(stars["mag"][inside])][:OFFSET_STARS]
    ]  # fmt: skip


def finder(path: Path, ra: float, dec: float, *, width_arcmin: float) -> dict[str, Any]:
    """A reference about a position, turned north up and east left, with stars to offset from."""
    steps = ((np.arange(FINDER_PX) + 0.5) / FINDER_PX - 0.5) * width_arcmin / 60
    with open_fits(path) as hdus:
        image = next(hdu for hdu in hdus if hdu.is_image and len(hdu.shape) == 2)
        if not (wcs := read_wcs(image.header)):
            raise NotFoundError("the reference has no WCS")
        # Over a few arcminutes the mapping to pixels is linear.
        reach = steps[-1]
        probes = np.array([[0, 0], [reach, 0], [-reach, 0], [0, reach], [0, -reach]])
        centre, east, west, north, south = world_to_pixel(wcs, np.column_stack(deproject(probes, (ra, dec))))
        x, y = (
            centre[axis] + ((west - east)[axis] * steps + (north - south)[axis] * steps[:, None]) / (2 * reach)
            for axis in (0, 1)
        )
        (top, bottom), (left, right) = (
            np.clip([int(along.min()) - 1, int(along.max()) + 3], 0, size).tolist()
            for along, size in zip((y, x), image.shape, strict=True)
        )
        if top >= bottom or left >= right:
            raise NotFoundError("the reference does not cover this place")
        patch = np.array(image.section[top:bottom, left:right], np.float32)
        stars = _offset_stars(hdus["CATALOG"].data, ra, dec, width_arcmin * 30) if "CATALOG" in hdus else []
    levels = map_coordinates(1 - _sky_levels(patch), [y - top, x - left], order=1, cval=np.nan)
    return {"png": base64.b64encode(_png(levels)).decode(), "stars": stars, "size": FINDER_PX}
