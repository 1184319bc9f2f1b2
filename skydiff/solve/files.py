"""Solve a FITS file against a table of stars."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from astropy.io import fits

from skydiff.astrometry.solver import Hint, SolveError
from skydiff.astrometry.sphere import Position, mean_position, separation
from skydiff.astrometry.wcs import strip_wcs, wcs_header
from skydiff.cameras.cards import CommentedCards
from skydiff.cameras.frames import find_exposure, find_filter
from skydiff.cameras.headers import image_header
from skydiff.cameras.pointing import find_pointing, find_scale
from skydiff.cameras.profile import Profile
from skydiff.cameras.times import find_time, to_mjd
from skydiff.errors import InputError
from skydiff.imaging.exposure import ZERO_POINT_CARDS
from skydiff.imaging.measure import measure
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.io.fitsfiles import open_fits, split_extension
from skydiff.io.images import MASK_NAMES, NOISE_POWERS, choose_image, read_exposure
from skydiff.solve.catalog import band_of, read_catalog
from skydiff.solve.image import AstrometrySettings, Calibrated, calibrate, grid_hint, is_calibration_card, sky_grid

MAX_CATALOG_SEARCH_DEG = 5.0


def solve_file(
    image: str | Path,
    table: Path,
    output: Path,
    *,
    columns: Sequence[str] = (),
    pointing: Position | None = None,
    scale_arcsec: float | None = None,
    profile: Profile = Profile(),  # noqa: B008 (it is frozen)
    settings: AstrometrySettings = AstrometrySettings(),  # noqa: B008
) -> Calibrated:
    """Write `output`: the image's own pixels and cards, with a new WCS and zero point."""
    for source in (split_extension(image)[0], table):
        if output.exists() and source.exists() and output.samefile(source):
            raise InputError(f"{output}: is an input, and inputs are never changed; give -o another name")
    if output.is_dir():
        raise InputError(f"{output}: is a folder; give -o a file's name")
    exposure, header = read_exposure(image), image_header(image)
    cards = CommentedCards([header])
    time, notes = None, []
    with suppress(InputError):
        time = find_time(cards, find_exposure(cards, profile) or 0.0, profile.time)[0]
    name = find_filter(cards, profile)
    band, mjd = profile.catalog_bands.get(name) or band_of(name), to_mjd(time) if time else None
    catalog, stars = read_catalog(table, names=columns, band=band, mjd=mjd, epoch=settings.epoch)
    if catalog.bad_rows:
        notes.append(f"rows of {table} left out for want of a position: {catalog.bad_rows}")
    if time is None and stars.pmra is not None:
        notes.append("proper motions were not applied: the header has no date that can be read")

    grid, stated = sky_grid(exposure), find_scale(cards, profile)
    from_wcs = None if grid is None else grid_hint(grid, exposure.data.shape, "header WCS")
    from_cards = scale_arcsec or (stated[0] if stated else None)
    scales = [scale_arcsec or (from_wcs.scale_arcsec if from_wcs else from_cards), from_cards]
    if pointing:
        hints = [Hint(centre=pointing, scale_arcsec=scale) for scale in scales]
    else:
        hints = [replace(from_wcs, scale_arcsec=scales[0])] if from_wcs else []
        try:
            if found := find_pointing(cards, profile, time):
                hints.append(Hint(centre=found[:2], scale_arcsec=from_cards))
        except InputError as error:
            notes.append(str(error))
    if not hints:
        # A small catalogue was surely cut out for this image.
        centre = mean_position(stars.ra, stars.dec)
        if (radius := float(separation(stars.ra, stars.dec, centre).max())) < MAX_CATALOG_SEARCH_DEG:
            hints = [Hint(centre=centre, scale_arcsec=from_cards, origin="catalogue")]
            settings = msgspec.structs.replace(settings, search_deg=radius)

    measured = measure(exposure)
    try:
        result = calibrate(measured, catalog, hints, scale_arcsec=scales[0], settings=settings)
    except SolveError as error:
        raise SolveError(f"{image}: not solved: {'; '.join([str(error), *notes])}", error.cause) from error
    _write(image, header, output, result)
    return replace(result, warnings=[*result.warnings, *notes])


def _write(image: str | Path, header: fits.Header, output: Path, result: Calibrated) -> None:
    header = strip_wcs(header)
    for keyword in {*header}:
        if keyword in ZERO_POINT_CARDS or is_calibration_card(keyword):
            header.remove(keyword, remove_all=True)
    header.update(wcs_header(result.solution.wcs))
    header.update(result.cards)
    path, extension = split_extension(image)
    with open_fits(path) as hdus:
        chosen = choose_image(path, hdus, extension)
        written = fits.HDUList([fits.PrimaryHDU(np.array(chosen.data).reshape(chosen.shape[-2:]), header)])
        for hdu in hdus[1:]:
            if hdu.name in (*MASK_NAMES, *NOISE_POWERS, "DQ") and hdu.is_image and hdu.shape and hdu.ver == chosen.ver:
                written.append(fits.ImageHDU(np.array(hdu.data), strip_wcs(hdu.header)))
                for keyword in ("EXTVER", "CHECKSUM", "DATASUM"):
                    written[-1].header.remove(keyword, ignore_missing=True)
    make_folder(output.parent)
    with atomic_path(output) as partial, partial.open("wb") as file:
        written.writeto(file, output_verify="silentfix+ignore")
