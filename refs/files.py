"""A reference's file: the image with its MASK and VARIANCE, then its PSF, CATALOG, COVERAGE and INPUTS."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from refs.catalog import Catalog, make_catalog
from skydiff import __version__
from skydiff.imaging.coadd import Coadd
from skydiff.imaging.exposure import Exposure
from skydiff.imaging.measure import measure
from skydiff.imaging.psf import measure_psf
from skydiff.io.fitsfiles import open_fits
from skydiff.io.images import write_exposure

FORMAT_VERSION = 1
LIMIT_SIGMA = 5


def describe_inputs(made: Coadd) -> list[dict[str, Any]]:
    return [
        {
            "image": item.name,
            "fwhm_px": round(float(item.fwhm), 2),
            "sky": float(f"{item.measured.sky_level:.5g}"),
            "flux_scale": float(f"{item.scale:.4g}"),
            "weight": round(item.weight, 4),
            "rejected": round(item.rejected, 4),
            "left_out": item.left_out or "",
        }
        for item in made.inputs
    ]


def _table(name: str, columns: Mapping[str, Any]) -> fits.BinTableHDU:
    arrays = [np.asarray(column) for column in columns.values()]
    arrays = [np.strings.encode(a, "ascii", "backslashreplace") if a.dtype.kind == "U" else a for a in arrays]
    return fits.BinTableHDU(np.rec.fromarrays(arrays, names=list(columns)), name=name)


def write_reference(path: Path, image: Exposure | Coadd, *, threads: int = 1) -> dict[str, Any]:
    """Measure and write a reference. Returns its seeing, depth and counts."""
    exposure = image.exposure if isinstance(image, Coadd) else image
    measured = measure(exposure, threads=threads)
    psf = measure_psf(measured)
    catalog = make_catalog(measured, psf)
    noise = measured.noise_level
    extra = [fits.ImageHDU(psf.terms, name="PSF"), _table("CATALOG", catalog)]
    if isinstance(image, Coadd) and exposure.variance is not None:
        # Resampling smooths single pixels, but not what a star covers.
        noise = float(np.sqrt(np.median(exposure.variance[::8, ::8][image.coverage[::8, ::8] > 0])))
        inputs = describe_inputs(image)
        extra.append(fits.ImageHDU(np.minimum(image.coverage, 255).astype(np.uint8), name="COVERAGE"))
        extra.append(_table("INPUTS", {key: [row[key] for row in inputs] for key in inputs[0]}))
    limit = LIMIT_SIGMA * noise * np.sqrt(psf.noise_area)
    limiting_mag = None if exposure.zero_point is None else float(exposure.zero_point - 2.5 * np.log10(limit))
    cards = {"REFVERS": FORMAT_VERSION, "SKYDIFF": __version__, "FWHM": psf.fwhm, "LIMITMAG": limiting_mag}
    write_exposure(path, replace(exposure, cards=exposure.cards | cards), extra)
    counts = {"sources": len(catalog["x"]), "stars": int((catalog["star_score"] >= 0.5).sum())}
    return {"fwhm_px": psf.fwhm, "limiting_mag": limiting_mag, **counts}


def read_catalog(path: Path) -> Catalog:
    with open_fits(path) as hdus:
        table = hdus["CATALOG"].data
        return {name: table[name].astype(table[name].dtype.newbyteorder("=")) for name in table.names}
