"""Catalogue stars, as the solver and the zero point use them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from skydiff.astrometry.sphere import Angles, Position
from skydiff.catalogs.geometry import moved


def julian_year(mjd: Any) -> Any:
    return 2000 + (mjd - 51_544.5) / 365.25


@dataclass(frozen=True, kw_only=True, eq=False)
class Stars:
    """Columns, with NaN for what is not known. Those that a catalogue lacks are None."""

    ra: Angles
    dec: Angles
    mag: Angles
    mag_err: Angles | None = None
    color: Angles | None = None
    pmra: Angles | None = None  # mas a year, along the great circle
    pmdec: Angles | None = None
    epoch: Angles | None = None  # Julian year

    def __len__(self) -> int:
        return len(self.ra)

    def __getitem__(self, rows: Any) -> Stars:
        columns = {column.name: getattr(self, column.name) for column in fields(self)}
        return Stars(**{name: column[rows] for name, column in columns.items() if column is not None})

    def brightest(self, count: int) -> Stars:
        """At most this many, brightest first."""
        rows = np.sort(np.argpartition(self.mag, count)[:count]) if count < len(self) else np.arange(len(self))
        return self[rows[np.argsort(self.mag[rows], kind="stable")]]

    def cone(self, centre: Position, radius_deg: float) -> Stars:
        band = np.flatnonzero(np.abs(self.dec - centre[1]) <= radius_deg)
        dec, (middle, radius) = np.radians(self.dec[band]), np.radians([centre[1], radius_deg])
        # Haversines, in single precision: a cone's edge need not be exact, and this is three times faster.
        across = np.radians((self.ra[band] - centre[0] + 180) % 360 - 180).astype(np.float32)
        along, widths = (dec - middle).astype(np.float32), np.cos(dec.astype(np.float32)) * np.float32(np.cos(middle))
        return self[band[np.sin(along / 2) ** 2 + widths * np.sin(across / 2) ** 2 <= np.sin(radius / 2) ** 2]]

    def at(self, mjd: float | None) -> Stars:
        """Where the stars are at a date. Those with no proper motion stay."""
        if mjd is None or self.pmra is None or self.pmdec is None or self.epoch is None:
            return self
        year = julian_year(mjd)
        ra, dec = moved(self.ra, self.dec, *np.nan_to_num([self.pmra, self.pmdec, year - self.epoch]))
        return replace(self, ra=ra, dec=dec, epoch=np.full(len(self), year))


# The stars within some degrees of a position, in any order.
type Cone = Callable[[Position, float], Stars]
