"""The files of a subtraction: the difference, the candidates and the summary."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from skydiff import __version__
from skydiff.errors import InputError
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import COUNT_CARDS
from skydiff.imaging.psf import Psf
from skydiff.imaging.stamps import VaryingStamp
from skydiff.imaging.warp import Mapping
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.io.fitsfiles import header_cards, make_header, open_fits, read_wcs, write_hdu
from skydiff.io.images import mask_header

if TYPE_CHECKING:
    from skydiff.subtraction import Subtraction

FORMAT = 1
# The reference is kept for context, as integers: one step is this share of the difference's noise.
REFERENCE_STEP = 1 / 8
_SCALARS = {
    "MAGZP": "zero_point", "REFID": "reference_id", "REFSHARE": "reference_share", "PHOTVAR": "photon_variance",
    "ERRSCALE": "error_scale", "CONVSCI": "kernel_on_science", "RESFRAC": "residual_fraction",
}  # fmt: skip
# These describe the science image's counts, which a difference no longer has.
_STALE = COUNT_CARDS | {"BUNIT"}
_UNITS = {"x": "pix", "y": "pix", "ra": "deg", "dec": "deg", "mag": "mag"}


def _write_difference(file: BinaryIO, d: Difference) -> None:
    cards = {key: value for key, value in d.cards.items() if key not in _STALE}
    write_hdu(file, "PRIMARY", None, make_header(cards | {"SKYDIFF": __version__, "SKYFORM": FORMAT}))
    grid = make_header({}, d.wcs)
    write_hdu(file, "DIFF", d.data, make_header({key: getattr(d, name) for key, name in _SCALARS.items()}), grid)
    write_hdu(file, "VARIANCE", d.variance, grid)
    write_hdu(file, "MASK", d.mask, mask_header(), grid)
    write_hdu(file, "PSF", d.psf.terms)
    if d.kernel is not None:
        write_hdu(file, "KERNEL", d.kernel.terms)
    write_hdu(
        file, "REFERENCE", d.reference, grid, step=REFERENCE_STEP * float(np.sqrt(np.median(d.variance[::32, ::32])))
    )
    for name, table in (("MAPPING", d.mapping.grid), ("STARS", d.stars), ("HALOS", d.halos)):
        write_hdu(file, name, table if table.size else None)


def write_difference(path: Path, difference: Difference) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        _write_difference(file, difference)


def read_difference(path: str | Path) -> Difference:
    with open_fits(Path(path)) as hdus:
        version = hdus[0].header.get("SKYFORM")
        if not isinstance(version, int) or "DIFF" not in hdus:
            raise InputError(f"{path}: not a difference made by skydiff")
        if version > FORMAT:
            raise InputError(f"{path}: has format {version}, and needs a newer skydiff")

        def plane(name: str, kind: Any = np.float32) -> Any:
            return np.array(() if hdus[name].data is None else hdus[name].data, kind, order="C")

        header, shape = hdus["DIFF"].header, hdus["DIFF"].shape
        cards = header_cards(hdus[0].header)
        return Difference(
            data=plane("DIFF"),
            variance=plane("VARIANCE"),
            mask=plane("MASK", np.uint16),
            psf=Psf(plane("PSF"), shape),
            reference=plane("REFERENCE"),
            mapping=Mapping(plane("MAPPING", float), shape),
            wcs=read_wcs(header),
            stars=plane("STARS", float).reshape(-1, 2),
            halos=plane("HALOS", float).reshape(-1, 3),
            kernel=VaryingStamp(plane("KERNEL"), shape) if "KERNEL" in hdus else None,
            cards={key: value for key, value in cards.items() if key not in ("SKYDIFF", "SKYFORM")},
            **{name: header[key] for key, name in _SCALARS.items() if key in header},
        )


def _candidates_ecsv(subtraction: Subtraction) -> str:
    """astropy's writer takes longer to import than a subtraction takes to run, and these columns are all numbers."""
    columns = subtraction.columns
    lines = ["# %ECSV 1.0", "# ---", "# datatype:"]
    for name, values in columns.items():
        unit = f" unit: {_UNITS[name]}," if name in _UNITS else ""
        lines.append(f"# - {{name: {name},{unit} datatype: {values.dtype.name}}}")
    lines += [f"# meta: {json.dumps({'real_bogus_model': subtraction.summary['real_bogus_model']})}", " ".join(columns)]
    row = " ".join("%.11g" if values.dtype.kind == "f" else "%s" for values in columns.values())
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return "\n".join([*lines, *((row % values).replace("nan", '""') for values in rows), ""])


def product_paths(folder: Path, stem: str) -> list[Path]:
    return [folder / f"{stem}.{ending}" for ending in ("diff.fits", "candidates.ecsv", "summary.json")]


def write_products(subtraction: Subtraction, folder: Path, stem: str) -> None:
    """Write all three files, or none. The summary appears last."""
    make_folder(folder)
    with ExitStack() as stack:
        summary, candidates, image = (
            stack.enter_context(atomic_path(path)) for path in product_paths(folder, stem)[::-1]
        )
        with image.open("wb") as file:
            _write_difference(file, subtraction.difference)
        candidates.write_text(_candidates_ecsv(subtraction), encoding="utf-8")
        summary.write_text(json.dumps(subtraction.summary, indent=2) + "\n", encoding="utf-8")
