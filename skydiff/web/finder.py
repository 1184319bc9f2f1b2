"""Finder charts."""

import base64
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from skydiff.astrometry.sphere import deproject, project
from skydiff.coordinates import format_position
from skydiff.imaging.warp import world_to_pixel
from skydiff.io.fitsfiles import open_fits, read_wcs
from skydiff.web.pictures import png, sky_levels
from skydiff.web.tokens import NotFoundError

FINDER_PX, OFFSET_STARS = 600, 3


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
    with open_fits(path) as hdus:
        image = next(hdu for hdu in hdus if hdu.is_image and len(hdu.shape) == 2)
        if not (wcs := read_wcs(image.header)):
            raise NotFoundError("the reference has no WCS")
        # Over a few arcminutes the mapping to pixels is linear.
        probes = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]) * width_arcmin / 120
        centre, east, west, north, south = world_to_pixel(wcs, np.column_stack(deproject(probes, (ra, dec))))
        sides = np.column_stack([west - east, north - south])
        reach = np.abs(sides).sum(axis=1) / 2 + 2
        (left, top), (right, bottom) = np.clip([centre - reach, centre + reach], 0, image.shape[::-1]).astype(int)
        if top >= bottom or left >= right:
            raise NotFoundError("the reference does not cover this place")
        patch = np.array(image.section[top:bottom, left:right], np.float32)
        stars = _offset_stars(hdus["CATALOG"].data, ra, dec, width_arcmin * 30) if "CATALOG" in hdus else []
    # Pillow counts from a pixel's corner.
    corner = centre + 0.5 - (left, top) - sides.sum(axis=1) / 2
    chart = Image.fromarray(1 - sky_levels(patch)).transform(
        (FINDER_PX, FINDER_PX),
        Image.Transform.AFFINE,
        np.column_stack([sides / FINDER_PX, corner]).ravel().tolist(),
        Image.Resampling.BILINEAR,
        fillcolor=np.nan,
    )
    return {"png": base64.b64encode(png(np.array(chart))).decode(), "stars": stars, "size": FINDER_PX}
