"""Solve one measured image and find its zero point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from skydiff.astrometry.mosaic import GRID_STEPS, Grid, solve_predicted
from skydiff.astrometry.polynomial import powers
from skydiff.astrometry.solution import Field, Solution
from skydiff.astrometry.solver import Hint, solve
from skydiff.astrometry.sphere import mean_position, separation
from skydiff.astrometry.wcs import pixel_grid
from skydiff.astrometry.zeropoint import ZeroPoint, fit_zero_point
from skydiff.imaging.exposure import Exposure
from skydiff.imaging.measure import Measured
from skydiff.solve.blind import blind_hint
from skydiff.solve.catalog import GAIA_DR3_EPOCH, StarCatalog
from skydiff.solve.causes import FEW_STARS, explain_failure, warnings_of


class AstrometrySettings(Struct, frozen=True, forbid_unknown_fields=True):
    catalog: str | None = None  # by default, whichever catalogue of stars covers the field
    mag_column: str | None = None
    epoch: Annotated[float, Meta(ge=1800, le=2200)] = GAIA_DR3_EPOCH  # of a catalogue that states none
    search_deg: Annotated[float, Meta(ge=0, le=20)] = 1.0
    solve_field_s: Annotated[float, Meta(ge=0, le=3600)] = 20.0
    solve_field_config: str | None = None


@dataclass(frozen=True)
class Calibrated:
    original: Exposure
    solution: Solution
    zero_point: ZeroPoint | None
    catalog: StarCatalog
    warnings: list[str]
    anchor: dict[str, Any] | None = None  # what the other CCDs of a mosaic need of this one

    @cached_property
    def exposure(self) -> Exposure:
        """The same pixels, with the WCS and zero point that were found."""
        cards = {key: value for key, value in self.original.cards.items() if not is_calibration_card(key)}
        cards |= {key: value for key, (value, _) in self.cards.items()}
        zero_point = self.zero_point.mean if self.zero_point else None
        return replace(self.original, wcs=self.solution.wcs, zero_point=zero_point, cards=cards)

    @property
    def summary(self) -> dict[str, Any]:
        solution, zero = self.solution, self.zero_point
        (east_x, east_y), (north_x, north_y) = solution.wcs.wcs.cd
        return {
            "ra": solution.centre[0],
            "dec": solution.centre[1],
            "scale_arcsec": solution.scale_arcsec,
            "rotation_deg": float(np.degrees(np.arctan2(east_y, north_y))),  # of the y axis, east of north
            "mirrored": bool(east_x * north_y - east_y * north_x > 0),
            "stars": len(solution.rows),
            "rms_mas": solution.rms_mas,
            "degree": solution.degree,
            "method": solution.method,
            "log10_false_alarm": solution.log10_false_alarm,
            "catalog": self.catalog.name.strip("'"),
            "band": self.catalog.band,
            "zero_point": zero.mean if zero else None,
            "zero_point_err": zero.error if zero else None,
            "zero_point_rms": zero.rms if zero else None,
            "zero_point_stars": zero.stars if zero else 0,
            "color_term": zero.color_term if zero else None,
            "limiting_mag": zero.limiting_mag if zero else None,
            "warnings": self.warnings,
        }

    @property
    def cards(self) -> dict[str, tuple[Any, str]]:
        """Header cards beside the WCS, each with its comment."""
        cards: dict[str, tuple[Any, str]] = {
            "ASTRMS": (round(self.solution.rms_mas, 1), "[mas] astrometric scatter on each axis"),
            "ASTNSTAR": (len(self.solution.rows), "stars in the plate solution"),
        }
        if (zero := self.zero_point) is None:
            return cards
        cards |= {
            "MAGZP": (round(zero.mean, 5), "magnitude of one count of total flux"),
            "MAGZPERR": (round(zero.error, 5), "its error"),
            "MAGZPRMS": (round(zero.rms, 5), "scatter of the stars about the fit"),
            "MAGZPNUM": (zero.stars, "stars in the fit"),
            "MAGLIM": (round(zero.limiting_mag, 3), "5-sigma limit for a point source"),
        }
        for (p, q), value in zip(powers(zero.degree), zero.coefficients, strict=True):
            cards[f"MAGZP{p}_{q}"] = round(float(value), 5), f"term u^{p} v^{q}; u, v run -1 to 1 along x, y"
        if zero.color_term is not None and zero.color_pivot is not None:
            cards["CLRCOEFF"] = round(zero.color_term, 5), "add CLRCOEFF * (colour - CLRPIVOT)"
            cards["CLRPIVOT"] = round(zero.color_pivot, 5), "colour at which MAGZP holds"
        return cards


def is_calibration_card(keyword: str) -> bool:
    others = ("MAGLIM", "LIMITMAG", "CLRCOEFF", "CLRPIVOT", "ASTRMS", "ASTNSTAR")
    return keyword.startswith("MAGZP") or keyword in others


def sky_grid(exposure: Exposure) -> Grid | None:
    """Where an exposure's own WCS puts a grid of its pixels."""
    if exposure.wcs is None:
        return None
    wcs, grid = exposure.wcs, pixel_grid(exposure.data.shape, GRID_STEPS)
    if wcs.wcs.lngtyp == "RA" and wcs.wcs.radesys in ("", "ICRS", "FK5") and not abs(wcs.wcs.equinox - 2000) > 0:
        sky = wcs.all_pix2world(grid, 0, ra_dec_order=True)
    else:
        from astropy.wcs.utils import wcs_to_celestial_frame

        try:
            wcs_to_celestial_frame(wcs)
            icrs = wcs.pixel_to_world(*grid.T).icrs
        except ValueError:
            return None
        sky = np.column_stack([icrs.ra.deg, icrs.dec.deg])
    return sky if np.isfinite(sky).all() else None


def grid_hint(grid: Grid, shape: tuple[int, int], origin: str) -> Hint:
    diagonal = (
        3600 * separation(grid[0, 0], grid[0, 1], (grid[-1, 0], grid[-1, 1])) / np.hypot(shape[0] - 1, shape[1] - 1)
    )
    return Hint(centre=mean_position(*grid.T), scale_arcsec=float(diagonal) or None, origin=origin)


def calibrate(
    measured: Measured,
    catalog: StarCatalog,
    hints: Sequence[Hint],
    *,
    scale_arcsec: float | None = None,
    predicted: Grid | None = None,
    settings: AstrometrySettings = AstrometrySettings(),  # noqa: B008 (it is frozen)
) -> Calibrated:
    """Raises a SolveError that names the cause. `predicted` is where a mosaic's other CCDs put this one."""
    field = Field(sources=measured.sources, shape=measured.shape, fwhm=measured.fwhm)
    hints = _distinct(hints, field)
    solution = None if predicted is None else solve_predicted(field, catalog.cone, predicted)
    solution = solution or solve(field, catalog.cone, hints, search_deg=settings.search_deg)
    blind: Hint | str = "too few stars to try solve-field"
    if solution is None and len(field.sources) >= FEW_STARS:
        config = Path(settings.solve_field_config) if settings.solve_field_config else None
        blind = blind_hint(field, scale_arcsec, seconds=settings.solve_field_s, config=config)
        if isinstance(blind, Hint):
            hints = [blind]
            solution = solve(field, catalog.cone, hints, search_deg=0)
    if solution is None:
        raise explain_failure(measured, field, catalog, hints, search_deg=settings.search_deg, blind=str(blind))
    zero_point = fit_zero_point(measured, solution)
    return Calibrated(measured.exposure, solution, zero_point, catalog, warnings_of(measured, solution, zero_point))


def _distinct(hints: Sequence[Hint], field: Field) -> list[Hint]:
    """The hints, less those that would only repeat an earlier one's search."""
    kept: list[Hint] = []
    for hint in hints:
        if not any(
            other.scale_arcsec
            and abs((hint.scale_arcsec or other.scale_arcsec) / other.scale_arcsec - 1) < 0.1
            and 3600 * (separation(*hint.centre, other.centre) + hint.offset_deg) < field.radius_px * other.scale_arcsec
            for other in kept
        ):
            kept.append(hint)
    return kept
