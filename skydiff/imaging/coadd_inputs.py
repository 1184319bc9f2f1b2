"""The first look at a coadd's inputs: where each lies, how bright it is, and how much it should count."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from skydiff.astrometry.sphere import unit_vectors
from skydiff.console import progress
from skydiff.errors import InputError
from skydiff.imaging.align import Alignment, align
from skydiff.imaging.exposure import Exposure, Vector
from skydiff.imaging.measure import Measured, measure
from skydiff.imaging.photometry import fit_sources
from skydiff.imaging.psf import measure_psf, point_like
from skydiff.imaging.stamps import spread_out
from skydiff.imaging.warp import Mapping, pixel_to_world

type Loader = Callable[[], Exposure]

# Beside the median image, one is left out if its seeing is this much worse, or its weight this much less.
MAX_SEEING_RATIO = 1.8
MIN_WEIGHT_RATIO = 0.05
KEPT_PIXELS = 40_000_000  # of all images together; up to this, none is read twice
_STARS = 400
_PSF_STARS = 80  # enough for a flux scale and a weight
_STARS_AGAINST_WCS = 3


@dataclass(eq=False)
class Input:
    load: Loader
    measured: Measured  # without its pixels, unless all the images are small
    star_flux: Vector  # of each of its sources; NaN but for the brighter stars
    noise_area: float  # of its PSF, in its own pixels
    mapping: Mapping | None = None  # from the anchor's pixels to its own
    scale: float = 1.0  # turns its counts into the coadd's
    area: float = 1.0  # how many of its pixels one of the coadd's covers
    rms_px: float | None = None
    weight: float = 0.0
    rejected: float = 0.0  # the share of its pixels that were outliers
    left_out: str | None = None

    def with_pixels(self, threads: int) -> Measured:
        return self.measured if self.measured.data.size else measure(self.load(), threads=threads)

    @property
    def name(self) -> str:
        return self.measured.exposure.name

    @property
    def fwhm(self) -> float:
        return self.measured.fwhm / np.sqrt(self.area)

    @property
    def noise(self) -> float:
        """Of one of the coadd's pixels, were they independent."""
        return self.measured.noise_level * self.scale * np.sqrt(self.area)

    @property
    def point_source_noise(self) -> float:
        return self.noise * np.sqrt(self.noise_area / self.area)


def _inspect(load: Loader, count: int) -> Input:
    measured = measure(load())
    sources = measured.sources
    stars = sources[point_like(sources, measured.shape)]
    psf = measure_psf(measured, stars[spread_out(stars.x, stars.y, measured.shape, _PSF_STARS)])
    usable = sources.is_star if sources.is_star.sum() >= 5 else ~sources.saturated
    rows = np.flatnonzero(usable)[:_STARS]
    fits = fit_sources(measured.data, None, measured.mask, psf, sources.x[rows], sources.y[rows])
    star_flux = np.full(len(sources), np.nan)
    star_flux[rows] = np.where((fits.masked < 0.2) & (fits.flux > 0), fits.flux, np.nan)
    nothing = np.empty((0, 0), np.float32)
    exposure = replace(measured.exposure, data=nothing, mask=None, variance=None)
    if measured.data.size * count > KEPT_PIXELS:
        measured = replace(measured, data=nothing, mask=nothing.astype(np.uint16))
    return Input(load, replace(measured, exposure=exposure), star_flux, psf.noise_area)


def _flux_scale(anchor: Input, other: Input, found: Alignment) -> float:
    """Anchor counts for one count of the other image, from the stars that they share."""
    ratios = anchor.star_flux[found.science_index] / other.star_flux[found.reference_index]
    if (ratios := ratios[np.isfinite(ratios)]).size:
        return float(np.median(ratios[: max(10, ratios.size // 2)]))
    own, theirs = anchor.measured.exposure.zero_point, other.measured.exposure.zero_point
    return found.flux_ratio or (10 ** (0.4 * (own - theirs)) if own and theirs else 1.0)


def _anchor(inputs: Sequence[Input]) -> Input:
    """The image whose stars are best placed, among the half that lie nearest the others' pointings."""
    candidates = list(inputs)
    if all(item.measured.exposure.wcs for item in inputs):
        middles = [pixel_to_world(i.measured.exposure.wcs, np.array([i.measured.shape[::-1]]) / 2)[0] for i in inputs]
        vectors = unit_vectors(*np.transpose(middles))
        apart = np.linalg.norm(vectors - np.median(vectors, axis=0), axis=1)
        candidates = [item for item, distance in zip(inputs, apart, strict=True) if distance <= 2 * np.median(apart)]

    def merit(item: Input) -> float:
        stars = item.measured.sources[item.measured.sources.is_star]
        return float(np.minimum(stars.snr, 50).sum() / item.measured.fwhm)

    return max(candidates, key=merit)


def _register(anchor: Input, item: Input) -> None:
    if item is anchor:
        item.mapping = Mapping.from_function(lambda xy: xy, anchor.measured.shape)
        return
    try:
        found = align(anchor.measured, item.measured)
    except InputError as error:
        item.left_out = f"it cannot be aligned with {anchor.name}: {str(error).rpartition(': ')[2]}"
        return
    if found.rms_px is None and anchor.measured.sources.is_star.sum() >= 8:
        item.left_out = "it shows none of the field's stars"
        return
    # With no star in common, only the headers say that the images line up, and bright stars in both say otherwise.
    bright = min((one.measured.sources.snr > 10).sum() for one in (anchor, item))
    if found.rms_px is None and bright >= (_STARS_AGAINST_WCS if found.method == "wcs" else 1):
        item.left_out = f"it cannot be aligned with {anchor.name}: none of their few stars match"
        return
    item.mapping, item.area, item.rms_px = found.mapping, found.mapping.area, found.rms_px
    item.scale = _flux_scale(anchor, item, found)


def _choose(inputs: list[Input], *, keep_poor: bool, max_inputs: int | None) -> None:
    typical_fwhm = np.median([item.fwhm for item in inputs])
    typical_noise = np.median([item.point_source_noise for item in inputs])
    for item in () if keep_poor else inputs:
        if (ratio := item.fwhm / typical_fwhm) > MAX_SEEING_RATIO:
            item.left_out = f"its seeing is {ratio:.1f} times the median"
        elif (ratio := typical_noise / item.point_source_noise) ** 2 < MIN_WEIGHT_RATIO:
            item.left_out = f"it is {-2.5 * np.log10(ratio):.1f} mag shallower than the median"
    kept = sorted((item for item in inputs if not item.left_out), key=lambda item: item.point_source_noise)
    for item in kept[max_inputs or len(kept) :]:
        item.left_out = f"it is not among the {max_inputs} deepest"


def _weigh(inputs: list[Input]) -> None:
    """The weights that give a point source its highest signal to noise, for PSFs that overlap as Gaussians do."""
    area = np.array([item.noise_area / item.area for item in inputs])
    noise = np.array([item.noise for item in inputs])
    overlap = 2 / (area[:, None] + area) / np.outer(noise, noise)
    weights = np.abs(np.linalg.eigh(overlap / overlap.max())[1][:, -1]) / noise
    for item, weight in zip(inputs, weights / weights.sum(), strict=True):
        item.weight = float(weight)


def survey(
    images: Sequence[Loader], *, keep_poor: bool = False, max_inputs: int | None = None, threads: int = 1
) -> list[Input]:
    """Measure, align, scale, choose and weigh the images, holding one in memory for each thread."""
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        inspected = pool.map(lambda load: _inspect(load, len(images)), images)
        inputs = list(progress(inspected, "Measuring images", total=len(images)))
    anchor = _anchor(inputs)
    for item in progress(inputs, "Aligning"):
        _register(anchor, item)
    if len(inputs) > 2 and sum(item.mapping is not None for item in inputs) == 1:
        # It is the anchor that shows another field.
        anchor = _anchor([item for item in inputs if item is not anchor])
        for item in inputs:
            item.mapping = item.left_out = None
            _register(anchor, item)
    _choose([item for item in inputs if not item.left_out], keep_poor=keep_poor, max_inputs=max_inputs)
    _weigh([item for item in inputs if not item.left_out])
    return inputs
