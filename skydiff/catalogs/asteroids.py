"""Which known minor planets and comets lie at given places and times."""

from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from skydiff.catalogs import dynamics, geometry
from skydiff.catalogs.geometry import Floats, Indices
from skydiff.catalogs.nights import FACTS, Day, open_day
from skydiff.catalogs.orbits import OrbitFiles
from skydiff.catalogs.planets import Observer, observer_offsets, terrestrial_time
from skydiff.catalogs.settings import ContextSettings
from skydiff.errors import InputError
from skydiff.io.tables.arrow import to_arrow, to_numpy
from skydiff.site import Site

# The years 1900 to 2100, for which ERFA gives the Earth's place.
FIRST_MJD, LAST_MJD = 15_020, 88_069
# The Center's U counts steps of this factor in how many arcseconds a body may run off its orbit in a decade.
RUNOFF_STEP = 648_000 ** (1 / 9)
# What is left out here, mostly the pull of other asteroids and the rounding of the elements.
DRIFT_ARCSEC_PER_YEAR = 0.3
COMET_RADIUS_ARCSEC = 10.0
EARTH_PARALLAX_ARCSEC = 8.8


class Asteroid(msgspec.Struct, frozen=True):
    """A minor planet or comet as predicted. `radius_arcsec` is how far from there it may really be seen."""

    name: str
    separation_arcsec: float
    radius_arcsec: float
    mag: float | None
    ra: float
    dec: float
    rate_arcsec_per_hour: float
    is_comet: bool


def check_date(mjd: float) -> None:
    if not FIRST_MJD <= mjd <= LAST_MJD:
        raise InputError(f"{mjd} is not a modified Julian date between the years 1900 and 2100")


def magnitudes(
    h: Floats, slope: Floats, is_comet: np.ndarray, sun_au: Floats, earth_au: Floats, phase: Floats
) -> Floats:
    """V in the H, G system for asteroids, and the total magnitude for comets. `phase` is in radians."""
    half = np.tan(phase / 2)
    lit = (1 - slope) * np.exp(-3.33 * half**0.63) + slope * np.exp(-1.87 * half**1.22)
    asteroid = 5 * np.log10(sun_au) - 2.5 * np.log10(np.maximum(lit, 1e-12))
    return h + 5 * np.log10(earth_au) + np.where(is_comet, 2.5 * slope * np.log10(sun_au), asteroid)


class MinorPlanets:
    """A site's orbits. Keep one: it holds on to the days it has opened, and notices new elements."""

    def __init__(self, site: Site) -> None:
        self.files = OrbitFiles(site)
        self.settings = site.settings("context", ContextSettings)
        self._days: dict[tuple[str, int], Day] = {}

    def day(self, mjd: float) -> Day | None:
        """The bodies on that UTC day, propagated now if no process has done so; None if the site has no orbits."""
        check_date(mjd)
        identity = self.files.identity()
        if identity is None:
            return None
        key = (identity, int(mjd))
        day = self._days[key] = self._days.pop(key) if key in self._days else open_day(self.files, *key)
        if len(self._days) > day.kept_days:
            del self._days[next(iter(self._days))]
        return day

    def _radii(self, facts: dict[str, Floats], time: Floats, sun_au: Floats, earth_au: Floats, located: bool) -> Floats:
        """How far from its predicted place each body may be."""
        comet = facts["is_comet"] > 0
        unseen_years = np.maximum(np.abs(time - facts["last_seen_mjd"]) / 365.25, 0.1)
        unseen_years = np.where(comet, unseen_years, np.where(time > facts["last_seen_mjd"], unseen_years, 0.1))
        carried_years = np.nan_to_num(np.abs(time - facts["epoch_mjd"]) / 365.25)
        along_orbit = RUNOFF_STEP ** facts["uncertainty"] * unseen_years / 10 + DRIFT_ARCSEC_PER_YEAR * carried_years
        radius = np.maximum(self.settings.asteroid_radius_arcsec, COMET_RADIUS_ARCSEC * comet)
        radius = radius + along_orbit * sun_au / earth_au + (0 if located else EARTH_PARALLAX_ARCSEC / earth_au)
        return np.minimum(radius, max(self.settings.asteroid_max_radius_arcsec, self.settings.asteroid_radius_arcsec))

    def _on_day(
        self,
        day: Day,
        ra: Floats,
        dec: Floats,
        mjd: Floats,
        observer: Observer | None,
        exposure_s: float,
        cone_arcsec: float | None,
    ) -> Iterator[tuple[int, Asteroid]]:
        times, directions = terrestrial_time(mjd), geometry.unit_vectors(ra, dec)
        observers = dynamics.earth_states(times, *day.planets)
        if observer is not None:
            observers += observer_offsets(observer, mjd)
        widest = max(self.settings.asteroid_max_radius_arcsec, self.settings.asteroid_radius_arcsec)
        limit = float(widest if cone_arcsec is None else cone_arcsec)
        found: list[tuple[Indices, Indices, Floats]] = []
        for reach_deg, index in day.tiers:
            for query, body, _ in index.stream(ra, dec, reach_deg * 3600 * (1 + exposure_s / 86_400) + limit):
                kept, seen = dynamics.observe(
                    day.states, day.time, *day.planets, body, query,
                    times, observers, directions, limit, exposure_s / 86_400,
                )  # fmt: skip
                found.append((query[kept], body[kept], seen))
        if not found:
            return
        query, body, seen = map(np.concatenate, zip(*found, strict=True))
        rows = day.table.select(FACTS).take(to_arrow(body))
        facts = {name: to_numpy(rows[name]) for name in rows.column_names if name != "name"}
        body_ra, body_dec = geometry.angles(seen[:, :3])
        earth_au, sun_au, rate = np.linalg.norm(seen[:, :3], axis=1), seen[:, 3], seen[:, 5] / 24
        separation = geometry.separation_arcsec(ra[query], dec[query], body_ra, body_dec)
        radius = self._radii(facts, times[query], sun_au, earth_au, observer is not None) + rate * exposure_s / 7200
        comet = facts["is_comet"] > 0
        mag = magnitudes(facts["h"], facts["slope"], comet, sun_au, earth_au, np.arccos(seen[:, 4].clip(-1, 1)))
        near = np.flatnonzero(separation <= (radius if cone_arcsec is None else cone_arcsec))
        near = near[np.argsort(separation[near] / (radius[near] if cone_arcsec is None else 1))]
        columns = [
            rows["name"].take(to_arrow(near)).to_pylist(),
            *(values[near].tolist() for values in (separation, radius)),
            to_arrow(mag[near], ~np.isfinite(mag[near])).to_pylist(),
            *(values[near].tolist() for values in (body_ra, body_dec, rate, comet)),
        ]
        yield from zip(query[near].tolist(), map(Asteroid, *columns, strict=True), strict=True)

    def match(
        self,
        ra: ArrayLike,
        dec: ArrayLike,
        mjd: ArrayLike,
        *,
        observer: Observer | None = None,
        exposure_s: float = 0.0,
    ) -> dict[int, list[Asteroid]]:
        """By the number of each position that has any, the bodies that may be there, the likeliest first.

        `mjd` is the middle of the exposure in UTC. Without an observer, the radii allow for any place on the Earth.
        """
        ras, decs, mjds = np.broadcast_arrays(*geometry.as_positions(ra, dec), np.asarray(mjd, np.float64))
        matches: dict[int, list[Asteroid]] = {}
        for start in np.unique(np.floor(mjds)):
            day, rows = self.day(start), np.flatnonzero(np.floor(mjds) == start)
            if day is not None:
                for row, asteroid in self._on_day(day, ras[rows], decs[rows], mjds[rows], observer, exposure_s, None):
                    matches.setdefault(int(rows[row]), []).append(asteroid)
        return matches

    def cone(
        self, ra: float, dec: float, radius_arcsec: float, mjd: float, observer: Observer | None = None
    ) -> list[Asteroid]:
        """The bodies predicted within a radius, nearest first."""
        geometry.check_position(ra, dec)
        geometry.check_radius(radius_arcsec)
        day = self.day(mjd)
        if day is None:
            return []
        ras, decs, mjds = np.array([[ra % 360], [dec], [mjd]], np.float64)
        return [asteroid for _, asteroid in self._on_day(day, ras, decs, mjds, observer, 0.0, radius_arcsec)]
