"""The site's references: storing them, and finding one by sky overlap and filter."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psycopg
from numpy.typing import ArrayLike

from skydiff import db
from skydiff.astrometry.sphere import angles, separation, unit_vectors
from skydiff.db.footprints import footprint
from skydiff.db.jobs import wake_scheduler
from skydiff.db.writing import insert
from skydiff.errors import InputError
from skydiff.io.atomic import make_folder
from skydiff.site import Site

if TYPE_CHECKING:
    from skydiff.imaging.coadd import Coadd
    from skydiff.imaging.exposure import Exposure
    from skydiff.subtraction import Reference

MIN_OVERLAP = 0.2
# Of the references that cover within this much of the most, the newest is used.
OVERLAP_TOLERANCE = 0.05


@dataclass(frozen=True)
class ReferenceRow:
    id: int
    path: str
    overlap: float  # the share of the CCD that it covers


def _spread_over(corners: ArrayLike, count: int = 20) -> np.ndarray:
    """Unit vectors at the middles of `count` by `count` cells of a footprint."""
    a, b, c, d = unit_vectors(*np.transpose(corners))
    steps = (np.arange(count) + 0.5) / count
    u, v = (along.reshape(-1, 1) for along in np.meshgrid(steps, steps))
    return (a * (1 - u) + b * u) * (1 - v) + (d * (1 - u) + c * u) * v


def _covered(points: np.ndarray, corners: ArrayLike) -> float:
    around = unit_vectors(*np.transpose(corners))
    edges = np.cross(around, np.roll(around, -1, axis=0))
    inward = edges * np.sign(edges @ around.mean(axis=0))[:, None]
    return float((points @ inward.T >= 0).all(axis=1).mean())


def find_reference(conn: psycopg.Connection, *, filter: str | None, corners: ArrayLike) -> ReferenceRow | None:
    """The reference in this filter that best covers a CCD, whose corners are (ra, dec) in order around it."""
    points, outline = _spread_over(corners), np.asarray(corners)
    ra, dec = (float(angle[0]) for angle in angles(points.mean(axis=0, keepdims=True)))
    radius = float(separation(outline[:, 0], outline[:, 1], (ra, dec)).max())
    near = conn.execute(
        """SELECT id, path, corners FROM reference_images
           WHERE is_best AND filter = %s AND sky_box(ra, "dec", radius_deg) && sky_box(%s, %s, %s) ORDER BY id DESC""",
        [filter or "", ra, dec, radius],
    )
    found = [ReferenceRow(key, path, _covered(points, edges)) for key, path, edges in near]
    enough = max([MIN_OVERLAP, *(row.overlap - OVERLAP_TOLERANCE for row in found)])
    return next((row for row in found if row.overlap >= enough), None)


def load_reference(site: Site, row: ReferenceRow) -> Reference:
    from skydiff.io.images import read_exposure
    from skydiff.subtraction import Reference

    return Reference(read_exposure(site.root / row.path))


def write_site_reference(site: Site, image: Exposure | Coadd) -> dict[str, Any]:
    """Write a reference's file under a new name, and return the columns that describe it."""
    from refs.files import write_reference
    from skydiff.astrometry.wcs import fit_wcs, pixel_grid
    from skydiff.imaging.coadd import Coadd
    from skydiff.imaging.warp import pixel_to_world

    exposure = image.exposure if isinstance(image, Coadd) else image
    if exposure.wcs is None:
        raise InputError(f"{exposure.name}: has no WCS, so no frame could find it; `skydiff solve` gives it one")
    path = Path("references", f"reference-{secrets.token_hex(6)}.fits")
    make_folder(site.root / path.parent)
    figures = write_reference(site.root / path, image)
    scale_arcsec = 3600 * float(np.sqrt(abs(np.linalg.det(exposure.wcs.pixel_scale_matrix))))
    # Its own system may be galactic, or of another equinox.
    grid = pixel_grid(shape := exposure.data.shape)
    ra, dec = pixel_to_world(exposure.wcs, grid).T
    combined = exposure.cards.get("NCOMBINE")
    return {
        **footprint(fit_wcs(grid, ra, dec, shape), shape),
        "path": str(path),
        "catalog_path": f"{path}[CATALOG]",
        "zero_point": exposure.zero_point,
        "seeing_arcsec": figures["fwhm_px"] * scale_arcsec,
        "limiting_mag": figures["limiting_mag"],
        "n_images": combined if isinstance(combined, int) and 0 < combined < 2**31 else None,
    }


def record_reference(conn: psycopg.Connection, row: dict[str, Any]) -> int:
    """Add a row. It supersedes the references of the same field and CCD, or of the very same place."""
    row = {"camera": "", "field": None, "ccd": None} | row
    with conn.transaction():
        earlier = db.value(
            conn,
            """WITH superseded AS (
                   UPDATE reference_images SET is_best = false
                   WHERE is_best AND filter = %(filter)s AND (
                       (camera, field, ccd) = (%(camera)s, %(field)s, %(ccd)s) OR corners = %(corners)s::float8[])
                   RETURNING version
               ) SELECT coalesce(max(version), 0) FROM superseded""",
            row,
        )
        wake_scheduler(conn)
        return insert(conn, "reference_images", row | {"version": earlier + 1})


def store_reference(
    site: Site,
    conn: psycopg.Connection,
    exposure: Exposure,
    *,
    filter: str,
    camera: str | None = None,
    field: str | None = None,
    ccd: int | None = None,
) -> int:
    """Install a finished reference, with its catalogue. The scheduler then runs the frames that wait for it."""
    row = write_site_reference(site, exposure)
    row |= {"filter": filter, "camera": camera or "", "field": field, "ccd": ccd}
    return record_reference(conn, row | {"provenance": {"source": exposure.name}})
