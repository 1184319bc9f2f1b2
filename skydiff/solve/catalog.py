"""Star catalogues for the solver: a user's table, or one in the site's store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from skydiff.astrometry.sphere import Angles, Position
from skydiff.astrometry.stars import Cone, Stars
from skydiff.catalogs.epochs import GAIA_DR3_EPOCH, epoch_years
from skydiff.errors import InputError
from skydiff.io.tables import find_column, numbers, open_table, reading
from skydiff.io.tables.sky import read_sky_table

if TYPE_CHECKING:
    from skydiff.catalogs.store import Store

_BAND_FORMS = ("mag_{}", "{}mag", "{}MeanPSFMag", "psfMag_{}", "phot_{}_mean_mag")


@dataclass(frozen=True)
class StarCatalog:
    name: str
    cone: Cone
    band: str  # the column that zero points refer to
    bad_rows: int = 0  # left out, for want of a position


@dataclass(frozen=True)
class Columns:
    """Which of a table's columns hold what."""

    mag: str
    mag_err: str | None
    color: tuple[str, ...]  # one column, or two to subtract
    motion: tuple[str, ...]
    epoch: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in {self.mag, self.mag_err, *self.color, *self.motion, self.epoch} if name]

    def stars(self, table: pa.Table, ra: Angles, dec: Angles, epoch: float) -> Stars:
        def magnitudes(name: str) -> Angles:
            values = numbers(table, name)
            return np.where(np.abs(values) < 40, values, np.nan)  # 99 and -9999 stand for missing

        colors = [magnitudes(name) for name in self.color]
        motion = [numbers(table, name) for name in self.motion]
        return Stars(
            ra=ra,
            dec=dec,
            mag=magnitudes(self.mag),
            mag_err=magnitudes(self.mag_err) if self.mag_err else None,
            color=colors[0] - sum(colors[1:]) if colors else None,
            pmra=motion[0] if motion else None,
            pmdec=motion[1] if motion else None,
            epoch=epoch_years(table, self.epoch, epoch) if self.epoch else np.full(len(ra), epoch),
        )


def find_columns(schema: pa.Schema, *, band: str = "", mag: str | None = None) -> Columns | None:
    """The magnitude is `mag`, else that of the band, else a general one. None if there is no such column."""

    def in_band(letter: str) -> str | None:
        return find_column(schema, *(form.format(letter) for form in _BAND_FORMS)) if letter else None

    chosen = find_column(schema, mag) if mag else in_band(band)
    if not mag:
        general = find_column(schema, "mag", "magnitude", "phot_g_mean_mag")
        chosen = (
            chosen or general or in_band("r") or in_band("g") or in_band("v") or find_column(schema, band or "r", "r")
        )
    if chosen is None:
        return None
    stated = find_column(schema, "color", "colour", "bp_rp", "g_r", "b_v")
    blue, red = in_band("g"), in_band("r")
    pmra, pmdec = find_column(schema, "pmra", "pm_ra_cosdec"), find_column(schema, "pmdec", "pmde")
    return Columns(
        chosen,
        find_column(schema, f"{chosen}_err", f"e_{chosen}", f"{chosen}_error", f"psfMagErr_{chosen[-1]}"),
        (stated,) if stated else (blue, red) if blue and red else (),
        (pmra, pmdec) if pmra and pmdec else (),
        find_column(schema, "ref_epoch", "epoch", "epochMean"),
    )


def band_of(filter_name: str) -> str:
    """The band in a filter's name: `r` in `r DECam SDSS c0002`, `SDSS-r` and `r'`."""
    words = "".join(character if character.isalnum() else " " for character in filter_name).split()
    return next((word for word in words if len(word) == 1), filter_name)


def read_catalog(
    path: Path, *, names: Sequence[str] = (), band: str = "", mjd: float | None = None, epoch: float = GAIA_DR3_EPOCH
) -> tuple[StarCatalog, Stars]:
    """A table, moved to a date. `names` are its RA, Dec and magnitude, or all its columns if it has no header."""
    if names and open_table(path).headerless:
        sky, mag = read_sky_table(path, names=names), None
    elif names:
        if len(names) < 3:
            raise InputError(f"--columns needs three names, for RA, Dec and magnitude, not {len(names)}")
        sky, mag = read_sky_table(path, ra=names[0], dec=names[1]), names[2]
    else:
        sky, mag = read_sky_table(path), None
    columns = find_columns(sky.table.schema, band=band, mag=mag)
    if columns is None:
        wanted, listed = f"column '{mag}'" if mag else "magnitude column", ", ".join(sky.table.schema.names[:20])
        raise InputError(f"{path}: no {wanted} among {listed}; name the RA, Dec and magnitude with --columns")
    if not len(sky.ra):
        raise InputError(f"{path}: has no row with a position")
    if columns.motion and columns.epoch:
        with reading(path):
            epoch_years(sky.table, columns.epoch, epoch, strict=True)
    stars = columns.stars(sky.table, sky.ra, sky.dec, epoch).at(mjd)
    if np.isnan(stars.mag).all():
        raise InputError(f"{path}: the column '{columns.mag}' holds no magnitudes; name another with --columns")
    return StarCatalog(str(path), stars.cone, columns.mag, sky.bad_rows), stars


def stored_catalog(
    store: Store, name: str, *, band: str, mag: str | None, mjd: float, epoch: float
) -> StarCatalog | None:
    """A catalogue of the store, moved to a date; None if it has no magnitudes."""
    stored = store.open(name)
    if (columns := find_columns(stored.schema, band=band, mag=mag)) is None:
        return None

    def cone(centre: Position, radius_deg: float) -> Stars:
        table = stored.cone(*centre, radius_deg * 3600, columns.names)
        return columns.stars(table, numbers(table, "ra"), numbers(table, "dec"), epoch).at(mjd)

    return StarCatalog(f"'{name}'", cone, columns.mag)
