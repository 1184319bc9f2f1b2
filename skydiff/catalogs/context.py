"""What is known at a candidate's position, and a verdict. The pipeline and the broker both ask here."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from skydiff.astrometry.stars import julian_year
from skydiff.catalogs.asteroids import FIRST_MJD, LAST_MJD, Asteroid, MinorPlanets
from skydiff.catalogs.lookup import CatalogLookup, Hit
from skydiff.catalogs.planets import Observer
from skydiff.catalogs.settings import ContextSettings
from skydiff.catalogs.store import Store
from skydiff.catalogs.verdicts import Verdict
from skydiff.site import Site

# An asteroid predicted this much fainter than the candidate is a bystander. Shape and colour explain up to about 2.
MAX_EXCESS_MAG = 3.0
_NOUNS = {"variable": "variable star", "agn": "active galaxy", "star": "star"}


class Host(msgspec.Struct, frozen=True):
    catalog: str
    name: str
    separation_arcsec: float
    distance_mpc: float | None
    offset_kpc: float | None
    absolute_mag: float | None


class CandidateContext(msgspec.Struct):
    verdict: Verdict
    reason: str
    matches: dict[str, list[dict[str, Any]]]
    asteroid: Asteroid | None = None
    host: Host | None = None


def _host(catalog: str, hit: Hit, mag: float) -> Host:
    if math.isnan(hit.distance_mpc):
        return Host(catalog, hit.name, hit.separation_arcsec, None, None, None)
    absolute = mag - 5 * math.log10(hit.distance_mpc) - 25 if math.isfinite(mag) else None
    return Host(catalog, hit.name, hit.separation_arcsec, hit.distance_mpc, hit.offset_kpc, absolute)


def _beside(separation_arcsec: float, noun: str, name: str, catalog: str) -> str:
    source = f"a catalogued {noun}" if not name else name if name.lower().startswith(noun) else f"{noun} {name}"
    return f'{separation_arcsec:.1f}" from {source} ({catalog})'


def _could_be(asteroid: Asteroid, mag: float) -> bool:
    return asteroid.is_comet or asteroid.mag is None or not asteroid.mag - mag > MAX_EXCESS_MAG


class Context:
    """A site's catalogues and orbits. Keep one: it caches what it reads, and notices new imports."""

    def __init__(self, site: Site) -> None:
        self.settings = site.settings("context", ContextSettings)
        self.store = Store(site)
        self.minor_planets = MinorPlanets(site)
        self._open: dict[str, CatalogLookup] = {}

    def _lookups(self) -> dict[str, CatalogLookup]:
        current = {}
        for name, rule in self.store.rules_in_use(self.settings.catalogs).items():
            known, stored = self._open.get(name), str(rule.catalog)
            if known is None or known.catalog.manifest != self.store.manifest(stored):
                known = CatalogLookup(self.store.open(stored), rule, self.settings.memory_mb << 20)
            current[name] = known
        self._open = current
        return current

    def lookup(
        self,
        ra: ArrayLike,
        dec: ArrayLike,
        mjd: ArrayLike,
        mag: ArrayLike | None = None,
        *,
        observer: Observer | None = None,
        exposure_s: float = 30.0,
        positive: ArrayLike | None = None,
    ) -> list[CandidateContext]:
        """The context of each position. `mjd` is the middle of the exposure in UTC.

        `positive` says which candidates are brighter than the reference; the others cannot be asteroids.
        """
        given = (ra, dec, mjd, np.nan if mag is None else mag, True if positive is None else positive)
        ras, decs, mjds, mags, brighter = np.broadcast_arrays(*(np.atleast_1d(np.asarray(x, float)) for x in given))
        lookups = self._lookups()
        placed = np.isfinite(ras) & (np.abs(decs) <= 90)
        rows = np.flatnonzero(placed)
        ras, decs, mjds, mags = ras[rows] % 360 % 360, decs[rows], mjds[rows], mags[rows].tolist()
        dated = (mjds >= FIRST_MJD) & (mjds <= LAST_MJD)
        years = np.where(dated, julian_year(mjds), 2000.0)

        asteroids: dict[int, list[Asteroid]] = {}
        if self.settings.asteroids and len(moving := np.flatnonzero(dated & (brighter[rows] > 0))):
            found = self.minor_planets.match(
                ras[moving], decs[moving], mjds[moving], observer=observer, exposure_s=exposure_s
            )
            asteroids = {int(moving[row]): bodies for row, bodies in found.items()}
        matches = {}
        best: dict[int, dict[str, tuple[str, Hit]]] = {}
        for name, lookup in lookups.items():
            matches[name], hits = lookup.find(ras, decs, years)
            for row, hit in hits.items():
                kinds = best.setdefault(row, {})
                if lookup.kind not in kinds or hit.share < kinds[lookup.kind][1].share:
                    kinds[lookup.kind] = (name, hit)

        nothing = "no catalogued source or known minor planet is here"
        if not self.settings.asteroids or not self.minor_planets.files.kinds():
            nothing = "no catalogued source is here; minor planets were not checked"
        results = []
        for row in range(len(rows)):
            result = CandidateContext("unknown", nothing, {name: found[row] for name, found in matches.items()})
            if row in best or row in asteroids:
                self._decide(result, best.get(row, {}), asteroids.get(row, []), mags[row])
            results.append(result)
        if len(rows) < len(placed):
            each = iter(results)
            lost = "it has no position on the sky"
            results = [
                next(each) if ok else CandidateContext("unknown", lost, {n: [] for n in lookups}) for ok in placed
            ]
        return results

    def _decide(
        self, result: CandidateContext, best: dict[str, tuple[str, Hit]], asteroids: list[Asteroid], mag: float
    ) -> None:
        """Fill in the host, the asteroid and the verdict, from the best match of each kind of catalogue."""
        host = result.host = _host(*best["galaxy"], mag) if "galaxy" in best else None
        nuclear = host is not None and host.separation_arcsec <= self.settings.nuclear_radius_arcsec
        body = result.asteroid = next((asteroid for asteroid in asteroids if _could_be(asteroid, mag)), None)
        # Star catalogues list galaxies' cores too. Only motion or parallax shows that one at a core is really a star.
        at_core = host is not None and host.separation_arcsec <= self.settings.nuclear_radius_arcsec + 2
        core = at_core and "star" in best and not best["star"][1].moves
        kind = next((kind for kind in _NOUNS if kind in best and not (kind == "star" and core)), None)
        if body is not None:
            predicted = "" if body.mag is None else f", predicted at magnitude {body.mag:.1f}"
            noun = "comet" if body.is_comet else "asteroid"
            result.verdict, result.reason = (
                "asteroid",
                f'{body.separation_arcsec:.1f}" from {noun} {body.name}{predicted}',
            )
        elif kind is not None:
            catalog, hit = best[kind]
            result.verdict = kind  # type: ignore[assignment]
            result.reason = _beside(hit.separation_arcsec, _NOUNS[kind], hit.name, catalog)
        elif host is not None:
            result.verdict = "nuclear" if nuclear else "hosted"
            result.reason = _beside(host.separation_arcsec, "galaxy", host.name, host.catalog)
            if host.distance_mpc is not None:
                distance = np.format_float_positional(host.distance_mpc, 3, fractional=False, trim="-")
                result.reason += f", {host.offset_kpc:.1f} kpc at {distance} Mpc"
            if host.absolute_mag is not None:
                result.reason += f", absolute magnitude {host.absolute_mag:.1f}"
        elif "other" in best:
            catalog, hit = best["other"]
            result.reason = _beside(hit.separation_arcsec, "source", hit.name, catalog) + ", of no stated kind"
        elif asteroids:
            result.reason = f"asteroid {asteroids[0].name} is near, but too faint at magnitude {asteroids[0].mag:.1f}"
