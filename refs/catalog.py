"""A reference's catalogue, with two opinions on which sources are stars: iPTF's four cuts, and a random forest."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import sep
from numpy.typing import NDArray

from skydiff.imaging.exposure import Vector
from skydiff.imaging.flags import Flag
from skydiff.imaging.kernel import blur_taps, smooth
from skydiff.imaging.measure import Measured
from skydiff.imaging.photometry import fit_sources
from skydiff.imaging.psf import Psf
from skydiff.imaging.stamps import radii
from skydiff.imaging.warp import pixel_to_world

type Catalog = dict[str, NDArray[Any]]

MODEL = Path(__file__).with_name("stars.onnx")
MAX_STAR_MAG = 20.0
DETECTION_SIGMA = 4.0
_WIDENINGS = (0.25, 0.6)  # sigma of the blurs that stand for a galaxy, in FWHM
_APERTURES = (0.75, 1.5, 2.5)  # radii, in FWHM


def _extract(measured: Measured) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Sources down to DETECTION_SIGMA in an image filtered by about the PSF; in a crowd, only the brighter ones.

    The image that comes with them has each source's row, from one, on its pixels.
    """
    taps = blur_taps(0.4 * min(measured.fwhm, 5.0))
    taps = taps[taps > 0.02]
    taps /= taps.sum()
    filtered = smooth(measured.data, taps, 1)
    filtered[: len(taps) // 2] = filtered[-(len(taps) // 2) :] = 0
    threshold = DETECTION_SIGMA * measured.noise_level * float(taps @ taps)
    if (variance := measured.exposure.variance) is not None:
        typical = np.median(variance[::16, ::16])
        if 0 < typical < np.inf:
            filtered /= np.sqrt(np.fmax(variance / typical, np.float32(1)))
    threshold = max(threshold, float(np.quantile(filtered[::8, ::8], 0.85)))
    sep.set_extract_pixstack(max(300_000, measured.data.size // 4))
    sep.set_sub_object_limit(16_384)
    return sep.extract(
        filtered, threshold, minarea=3, filter_kernel=None, deblend_nthresh=16, clean=False, segmentation_map=True
    )


def _blurred(psf: Psf, sigma: float) -> Psf:
    taps = blur_taps(sigma)
    pad = len(taps)
    terms = [smooth(np.pad(term, pad), taps, 1)[pad:-pad, pad:-pad] for term in psf.terms]
    return Psf(np.array(terms), psf.shape)


def measure_sources(measured: Measured, psf: Psf) -> tuple[Catalog, NDArray[np.float32]]:
    """The catalogue without its verdicts, and the forest's features. These are all relative to the local PSF."""
    data, mask, noise, fwhm = measured.data, measured.mask, measured.noise_level, psf.fwhm
    found, segments = _extract(measured)
    fit = fit_sources(data, None, mask, psf, found["xpeak"], found["ypeak"], recentre=True, local_sky=False)
    saturated = fit.flags & (Flag.SATURATED | Flag.BLEED) != 0
    kept = (fit.flux > 3 * noise * fit.flux_err) | saturated
    found, saturated = found[kept], saturated[kept]
    x, y = (np.where(saturated, found[axis], getattr(fit, axis)[kept]) for axis in "xy")
    flux, error = fit.flux[kept], noise * fit.flux_err[kept]

    a, b, theta = np.maximum(found["a"], 0.5), np.maximum(found["b"], 0.5), found["theta"].clip(-1.5707, 1.5707)
    alone = {"segmap": segments, "seg_id": np.flatnonzero(kept) + 1}  # leave out the pixels of neighbours
    kron = np.nan_to_num(sep.kron_radius(data, x, y, a, b, theta, 6.0, **alone)[0])
    total = sep.sum_ellipse(data, x, y, a, b, theta, np.maximum(2.5 * kron, 3.5), subpix=1, **alone)[0]
    circles = [sep.sum_circle(data, x, y, radius * fwhm, subpix=3)[0] for radius in _APERTURES]
    half_light = sep.flux_radius(data, x, y, np.maximum(3 * a, 2.5 * fwhm), 0.5, subpix=1, **alone)[0]
    peak = data[found["ypeak"], found["xpeak"]].astype(float)

    with np.errstate(all="ignore"):
        snr, features = flux / error, []
        # What each measure gives for the PSF itself, on a coarse grid of places.
        cells, cell = np.unique(np.column_stack([x, y]) // 128, axis=0, return_inverse=True)
        places = np.minimum(cells * 128 + 64, measured.shape[::-1]).T
        stamps = psf.at(*places)
        for widening in _WIDENINGS:
            wide = _blurred(psf, widening * fwhm)
            wide_stamps = wide.at(*places)
            point = ((wide_stamps * stamps).sum(axis=(1, 2)) / np.square(wide_stamps).sum(axis=(1, 2)))[cell]
            excess = fit_sources(data, None, mask, wide, x, y, local_sky=False).flux / (point * flux) - 1
            features += [excess, excess * snr]
        radius = radii(psf.half)
        for share, circle in zip(_APERTURES, circles, strict=True):
            features.append(
                circle / flux / (stamps * np.clip(share * fwhm + 0.5 - radius, 0, 1)).sum(axis=(1, 2))[cell]
            )
        features += [np.log10(snr), peak / flux / stamps.max(axis=(1, 2))[cell], a / b, a / fwhm, total / flux]
        zero_point = np.nan if measured.exposure.zero_point is None else measured.exposure.zero_point
        wcs = measured.exposure.wcs
        ra, dec = (np.full((len(x), 2), np.nan) if wcs is None else pixel_to_world(wcs, np.column_stack([x, y]))).T
        catalog = {
            "x": x, "y": y, "ra": ra, "dec": dec, "flux": total, "mag": zero_point - 2.5 * np.log10(total),
            "psf_flux": flux, "psf_flux_err": error, "psf_mag": zero_point - 2.5 * np.log10(flux), "peak": peak,
            "fwhm_px": 2 * half_light, "elongation": a / b, "saturated": saturated,
        }  # fmt: skip
    return catalog, np.nan_to_num(np.column_stack(features).clip(-1e6, 1e6)).astype(np.float32)


def four_cuts(catalog: Catalog) -> NDArray[np.bool_]:
    """Bright, concentrated, narrow and round. Without a zero point, the first cut is left out."""
    with np.errstate(all="ignore"):
        concentration: Vector = -2.5 * np.log10(catalog["peak"] / catalog["flux"])  # MU_MAX less MAG_BEST
    known = np.isfinite(concentration)
    if not known.any():
        return known
    return (
        ~(catalog["mag"] >= MAX_STAR_MAG)
        & (concentration < 0.2 + np.median(concentration[known]))
        & (catalog["fwhm_px"] < 2 * np.median(catalog["fwhm_px"][known]))
        & (catalog["elongation"] < 1.5)
    )


@cache
def _forest() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(MODEL.read_bytes(), options, providers=["CPUExecutionProvider"])


def make_catalog(measured: Measured, psf: Psf) -> Catalog:
    """Brightest first. `star_score` runs from 0 for a galaxy to 1 for a star; a saturated source has 1."""
    catalog, features = measure_sources(measured, psf)
    score = _forest().run(None, {"features": features})[0][:, 0] if len(features) else np.empty(0, np.float32)
    catalog |= {"is_star": four_cuts(catalog), "star_score": np.where(catalog["saturated"], 1, score.clip(0, 1))}
    order = np.argsort(-catalog["flux"], kind="stable")
    return {name: column[order] for name, column in catalog.items()}
