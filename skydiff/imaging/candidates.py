"""From the peaks of a score image to measured and flagged detections."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skydiff.astrometry.neighbours import k_nearest, nearest
from skydiff.imaging import artifacts
from skydiff.imaging.columns import Columns
from skydiff.imaging.defects import group_pixels
from skydiff.imaging.detect import Score, find_peaks
from skydiff.imaging.difference import Difference
from skydiff.imaging.differencing import Match
from skydiff.imaging.exposure import Vector
from skydiff.imaging.flags import FULL_WELL, MISSING, Flag
from skydiff.imaging.photometry import PSF_ERROR, Fits, fit_sources, forced_photometry
from skydiff.imaging.stamps import cut
from skydiff.imaging.thresholds import Thresholds

LISTING_SIGMA = 5.0
# The score is measured on whole pixels, with a filter that only resembles the PSF, so peaks are taken this much lower.
PEAK_MARGIN = 0.84
MAX_CHI2 = 5.0
# How well the PSF and the flux scale at one place are known, as a share of the flux.
CALIBRATION_ERROR, SATURATED_ERROR = 0.003, 0.05
VETOES = (
    Flag.BLEED | Flag.STREAK | Flag.EDGE | Flag.DIPOLE | Flag.NEGATIVE_ON_EMPTY | Flag.RESIDUAL
    | Flag.LOW_SNR | Flag.UNSEEN
)  # fmt: skip


@dataclass(frozen=True, kw_only=True, eq=False)
class Detections(Columns):
    flux: Vector
    flux_err: Vector  # sky, photons and the subtraction's own error
    significance: Vector  # against all that could be here if nothing had changed
    chi2: Vector
    reference_flux: Vector
    flags: NDArray[np.int64]
    vetoed: NDArray[np.bool_]
    repaired: NDArray[np.bool_]  # a cosmic ray or hot pixel, taken out before the subtraction
    new_saturated: NDArray[np.bool_]  # a saturated source where the reference has little light


def null_error(d: Difference, fits: Fits) -> Vector:
    """A flux's error had nothing changed: less the photons of what appeared, or with those of what faded."""
    own = d.photon_variance * fits.flux * fits.self_weight * d.error_scale**2
    return np.sqrt(np.maximum(fits.flux_err**2 - own, fits.sky_err**2))


def _fit_peaks(difference: Difference, peaks: Vector) -> Fits:
    """Fit each peak. One whose PSF is all but masked, as in a saturated core, is fitted on the pixels as they are."""
    fits = forced_photometry(difference, peaks[:, 0], peaks[:, 1], recentre=True)
    if (hidden := np.flatnonzero(~(fits.masked < 0.995))).size:
        d, (x, y, _) = difference, peaks[hidden].T
        again = fit_sources(d.data, d.variance, d.mask, d.psf, x, y, unusable=MISSING)
        for name in ("x", "y", "flux", "flux_err", "sky_err", "self_weight", "chi2"):
            getattr(fits, name)[hidden] = getattr(again, name)
    return fits


def _distinct(fits: Fits, radius: float) -> NDArray[np.bool_]:
    """False for a fit that ended up on an earlier one of the same sign."""
    xy = fits.xy
    index, _ = k_nearest(xy, xy, min(4, len(xy)), radius)
    earlier = (index >= 0) & (index < np.arange(len(xy))[:, None]) & (fits.flux[index] * fits.flux[:, None] > 0)
    return ~earlier.any(axis=1)


def _repaired_hits(difference: Difference, match: Match) -> Detections:
    """A row for each cosmic ray or hot pixel that would have been detected had it been left in."""
    science, psf = match.science, difference.psf
    x, y, counts = group_pixels(science.cosmic_pixels, np.maximum(science.cosmic_counts, 1e-30), science.shape[1])
    flux = counts / match.flux_scale.at(x, y).ravel()
    error = np.sqrt(difference.variance[np.rint(y).astype(int), np.rint(x).astype(int)] * psf.noise_area).astype(float)
    yes, nothing = np.ones(len(x), bool), np.full(len(x), np.nan)
    return Detections(
        x=x, y=y, flux=flux, flux_err=error, significance=0 * flux, chi2=nothing, reference_flux=nothing,
        flags=np.full(len(x), int(Flag.COSMIC_RAY)), vetoed=yes, repaired=yes, new_saturated=~yes,
    )[flux > LISTING_SIGMA * error]  # fmt: skip


def _peaks_to_fit(d: Difference, score: Score, thresholds: Thresholds) -> tuple[Vector, Vector, dict[str, float]]:
    """Rows of x, y and score, the threshold of each, and counts of the peaks that were passed over."""
    step = PEAK_MARGIN * d.error_scale
    peaks, left_out = find_peaks(score, step * min(LISTING_SIGMA, thresholds.host), d.psf.fwhm)
    needed = thresholds.at(d.reference, *peaks.T)
    high = np.abs(peaks[:, 2]) > step * np.minimum(needed, LISTING_SIGMA)
    peaks, needed = peaks[high], needed[high]
    # The rim of a saturated star is never clean. What is far within the error there is counted, not listed.
    columns, rows = peaks[:, :2].astype(int).T
    rough_flux = np.abs(peaks[:, 2]) * np.sqrt(d.variance[rows, columns] * d.psf.noise_area)
    rim = rough_flux < 0.5 * artifacts.DAMAGE_ERROR * artifacts.static_light(d, *peaks[:, :2].T)[1]
    # A bright source's own noise is greatest at its centre, so its score may peak on the way there.
    strong, reach = np.flatnonzero(np.abs(peaks[:, 2]) > 15), int(0.8 * d.psf.fwhm + 1)
    light = cut(d.data, peaks[strong, 0], peaks[strong, 1], 2 * reach + 1) * np.sign(peaks[strong, 2, None, None])
    top, left = np.divmod(light.reshape(len(strong), (2 * reach + 1) ** 2).argmax(axis=1), 2 * reach + 1)
    peaks[strong, :2] += np.column_stack([left, top]) - reach
    if len(d.halos) and (cores := np.flatnonzero(d.mask[rows, columns] & np.uint16(Flag.SATURATED))).size:
        star = nearest(peaks[cores, :2], d.halos[:, :2], 4 * d.psf.fwhm)[0]
        peaks[cores[star >= 0], :2] = d.halos[star[star >= 0], :2]
    return peaks[~rim], needed[~rim], {"peaks_left_out": left_out, "peaks_on_damaged_stars": int(rim.sum())}


def find_candidates(
    difference: Difference, score: Score, thresholds: Thresholds, match: Match | None = None
) -> tuple[Detections, dict[str, float]]:
    """Every detection, most significant first, and figures on the search. Streaks and halos are added to the mask."""
    d, fwhm, width = difference, difference.psf.fwhm, difference.error_scale
    peaks, needed, figures = _peaks_to_fit(d, score, thresholds)
    every = _fit_peaks(d, peaks)
    null_err = null_error(d, every)
    listed = (np.abs(every.flux) >= np.minimum(needed, LISTING_SIGMA) * null_err) & (every.flux * peaks[:, 2] > 0)
    listed[listed] = _distinct(every[listed], fwhm) if listed.any() else False
    fits, null_err, peak, threshold = every[listed], null_err[listed], peaks[listed, 2], needed[listed]
    x, y, flux = fits.x.clip(0, d.mask.shape[1] - 1), fits.y.clip(0, d.mask.shape[0] - 1), fits.flux

    fraction = artifacts.residual_fraction(d, score.image, width)
    light, damaged = artifacts.static_light(d, x, y)
    residual = artifacts.residual_error(fraction, light, damaged)
    around, on_ring = artifacts.unrest(d, score.image, x, y)
    # Where the score is restless, around the detection or around the bright star next to it, more is asked for.
    restless = np.maximum.reduce([np.ones(len(x)), around / (1.4 * width), on_ring / (1.2 * width)])
    # In a halo the reference is never empty, so that test does not stop the dark residuals there.
    restless *= np.where((on_ring > 0) & (flux < 0), 1.5, 1)
    on_streak, angle = artifacts.streaks(score.image, width, x, y, peak, fwhm)
    significance = np.abs(flux) / np.hypot(null_err * restless, residual)
    at_reference = fit_sources(d.reference, None, d.mask, d.psf, x, y, local_sky=False, unusable=MISSING).flux

    at = (np.rint(y).astype(int), np.rint(x).astype(int))
    saturated = fits.flags & FULL_WELL != 0
    centred = nearest(np.column_stack([x, y]), d.halos[:, :2], max(fwhm, 2.0))[0] >= 0 if len(d.halos) else False
    new_saturated = saturated & centred & (flux > 0) & (light < 0.3 * flux) & (d.data[at] > 0) & (peak > 20)
    # Its wings must be those of a star that bright, which a cosmic ray's or a bleed's are not.
    new_saturated &= (flux * d.psf.terms[0].max() > 0.4 * d.data[at]) & (significance > threshold)
    new_saturated[new_saturated] = _distinct(fits[new_saturated], 5 * fwhm) if new_saturated.any() else False
    sharp = np.zeros(len(x), bool)
    if match is not None:
        sharp = (flux > 2 * light) & ~saturated & artifacts.too_sharp(match.science, match.science_psf, x, y)
        # What is left of a track after its sharp pixels were repaired is faint, and looks like a star.
        track = (cut(d.mask, x, y, 5) & np.uint16(Flag.COSMIC_RAY) != 0).sum(axis=(1, 2))
        sharp |= (track > 0) & (significance < threshold * np.select([track > 2, track > 1], [6, 3], 1.3))
    checks = {
        Flag.COSMIC_RAY: sharp,
        Flag.EDGE: d.mask[at] & np.uint16(Flag.EDGE | MISSING) != 0,
        Flag.HALO: on_ring > 0,
        Flag.STREAK: on_streak,
        Flag.DIPOLE: artifacts.dipoles(x, y, flux, every.xy, every.flux, fwhm),
        Flag.NEGATIVE_ON_EMPTY: (flux < 0) & (at_reference < -0.5 * flux),
        Flag.UNSEEN: (flux > 0) & (at_reference < -np.maximum(0.5 * flux, 4 * null_err * np.sqrt(d.reference_share))),
        Flag.MISSHAPEN: ~(fits.chi2 < MAX_CHI2),
        Flag.LOW_SNR: np.abs(flux) < threshold * null_err,
        Flag.RESIDUAL: (np.abs(flux) >= threshold * null_err) & (significance < threshold),
    }
    flags = fits.flags & ~int(Flag.STREAK | Flag.HALO | Flag.EDGE)
    for flag, raised in checks.items():
        flags |= int(flag) * raised
    vetoed = ((flags & int(VETOES) != 0) | saturated | sharp | (fits.masked > 0.8)) & ~new_saturated
    artifacts.paint_streaks(d.mask, x[on_streak], y[on_streak], angle[on_streak], fwhm)
    artifacts.paint_halos(d.mask, d.halos)

    # Few stars cannot follow the PSF over the image.
    calibration = np.hypot(CALIBRATION_ERROR, 0 if match is None else 0.2 / max(match.bright_stars, 10))
    # A flux is no better than the PSF's fit to it.
    share = np.minimum(np.hypot(calibration, PSF_ERROR * np.sqrt(np.maximum(fits.chi2 - 3, 0))), 0.05)
    share[saturated] = SATURATED_ERROR
    flux_err = np.sqrt(fits.flux_err**2 + residual**2 + (share * flux) ** 2)
    found = Detections(
        x=x, y=y, flux=flux, flux_err=flux_err, significance=significance, chi2=fits.chi2,
        reference_flux=at_reference, flags=flags, vetoed=vetoed, repaired=np.zeros(len(x), bool),
        new_saturated=new_saturated,
    )  # fmt: skip
    found = found[np.argsort(-significance, kind="stable")]
    figures["residual_fraction"] = fraction
    return found if match is None else found + _repaired_hits(d, match), figures
