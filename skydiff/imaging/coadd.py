"""A deep image from many: the weighted mean of all that is not an outlier, on the first image's grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from skydiff.console import progress
from skydiff.errors import InputError
from skydiff.imaging.coadd_inputs import Input, Loader, survey
from skydiff.imaging.coadd_outliers import OutlierFinder
from skydiff.imaging.combine import Pile, median
from skydiff.imaging.exposure import Exposure, Image, Mask, Vector
from skydiff.imaging.flags import FULL_WELL, Flag
from skydiff.imaging.mesh import Mesh, mesh_row
from skydiff.imaging.stamps import node_grid
from skydiff.imaging.warp import Mapping, pixel_to_world, warp, world_to_pixel
from skydiff.jit import jit

if TYPE_CHECKING:
    from astropy.wcs import WCS

MIN_INPUTS, MAX_INPUTS = 2, 2000
KEPT_CARDS = ("FILTER", "TELESCOP", "INSTRUME", "OBJECT", "BUNIT", "PIXSCALE", "CCDID")
_NO_DATA, _BAD = np.uint16(Flag.NO_DATA), np.uint16(Flag.BAD_PIXEL)
_HOLE = np.uint16(Flag.NO_DATA | Flag.BAD_PIXEL | Flag.COSMIC_RAY)
_FULL_WELL = np.uint16(FULL_WELL)


class TooFewInputsError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"too few inputs: {cause}")


@dataclass(frozen=True, eq=False)
class Coadd:
    exposure: Exposure  # less its sky, in the counts of the image whose grid it has
    coverage: NDArray[np.uint16]  # how many images each pixel has
    inputs: list[Input]

    @property
    def other_shape(self) -> Input | None:
        """An image in the coadd that has not the coadd's shape, even if turned."""
        shape = sorted(self.coverage.shape)
        return next((item for item in self.inputs if not item.left_out and sorted(item.measured.shape) != shape), None)


def chain(first: Mapping, second: Mapping, shape: tuple[int, int], origin: Vector | None = None) -> Mapping:
    """From the image that `first` leads to, to the one that `second` leads to. Both start from the same pixels.

    `origin` is where pixel (0, 0) of `shape` lies in the first image.
    """
    offset = np.zeros(2) if origin is None else origin
    if first is second:
        return Mapping.from_function(lambda xy: xy + offset, shape)
    return Mapping.from_function(lambda xy: second.points(first.backwards(xy + offset)), shape)


def _union(base: Input, used: list[Input]) -> tuple[Vector, tuple[int, int]]:
    """The origin and shape, in the base image's pixels, of what at least two images cover, within half a side."""
    size = np.array(base.measured.shape[::-1])
    lows, highs = [], []
    for item in used:
        assert item.mapping and base.mapping
        corners = chain(item.mapping, base.mapping, item.measured.shape)(*node_grid(item.measured.shape, 2))
        lows.append(np.min(corners, axis=1))
        highs.append(np.max(corners, axis=1))
    low = np.floor(np.clip(np.sort(lows, axis=0)[1], -size / 2, 0))
    high = np.ceil(np.clip(np.sort(highs, axis=0)[-2], size - 1, 1.5 * size))
    return low, (int(high[1] - low[1]) + 1, int(high[0] - low[0]) + 1)


@jit
def _prepare(image: Image, mask: Mask, scale: float, seen: Mask) -> None:
    """Scale a warped image, blank its holes, and mark in `seen` the pixels that it reaches."""
    factor = np.float32(scale)
    for y in range(len(image)):
        row, bits, reached = image[y], mask[y], seen[y]
        for x in range(row.size):
            row[x] = np.float32(np.nan) if bits[x] & _HOLE else row[x] * factor
            reached[x] |= np.uint16(0) if bits[x] & _NO_DATA else _BAD


@jit
def _add(image: Image, weight: float, noise: Image, total: Image, weights: Image, variance: Image, count: Mask) -> None:
    own, zero, sigma = np.float32(weight), np.float32(0), np.empty(image.shape[1], np.float32)
    for y in range(len(image)):
        mesh_row(noise, y, len(image), sigma)
        row, sums, shares, spreads, counts = image[y], total[y], weights[y], variance[y], count[y]
        for x in range(row.size):
            good = row[x] == row[x]
            sums[x] += own * row[x] if good else zero
            shares[x] += own if good else zero
            spreads[x] += (own * sigma[x]) ** 2 if good else zero
            counts[x] += np.uint16(good)


def _noise_map(item: Input, mapping: Mapping) -> Image:
    """An image's noise on the coadd's grid and scale, as `mesh_row` takes it."""
    counts = [max(1, size // 128) for size in mapping.shape]
    y, x = np.meshgrid(*((np.arange(n) + 0.5) * size / n for n, size in zip(counts, mapping.shape, strict=True)))
    (height, width), (u, v) = item.measured.shape, mapping(x.T, y.T)
    pattern = item.measured.noise.at(u.clip(0, width), v.clip(0, height)) / item.measured.noise_level
    return Mesh((pattern * item.noise).astype(np.float32), mapping.shape).rows()


def _wcs(base: Input, used: list[Input], mappings: list[Mapping], origin: Vector) -> WCS | None:
    """The base image's WCS, moved to where most of the images' own put it."""
    solved = [(i.measured.exposure.wcs, m) for i, m in zip(used, mappings, strict=True) if i.measured.exposure.wcs]
    if (own := base.measured.exposure.wcs) is not None:
        wcs = own.deepcopy()
    elif solved:
        from skydiff.astrometry.wcs import fit_wcs

        other, mapping = solved[0]
        ra, dec = pixel_to_world(other, mapping.grid.reshape(-1, 2)).T
        return fit_wcs(mapping.nodes, ra, dec, mapping.shape)
    else:
        return None
    middle = np.array([mappings[0].shape[::-1]]) / 2
    errors = [world_to_pixel(own, pixel_to_world(other, m.points(middle)))[0] - middle[0] for other, m in solved]
    shift = np.nanmedian(errors, axis=0) if len(errors) > 2 else origin
    shift = shift if np.abs(shift - origin).max() > 0.05 else origin
    wcs.wcs.crpix = wcs.wcs.crpix - shift
    if wcs.sip is not None:
        wcs.sip = type(wcs.sip)(wcs.sip.a, wcs.sip.b, wcs.sip.ap, wcs.sip.bp, wcs.sip.crpix - shift)
    wcs.pixel_shape = mappings[0].shape[::-1]
    return wcs


def _description(base: Input, used: list[Input]) -> dict[str, Any]:
    """The coadd's zero point, saturation, gain and cards."""
    points = [zp + 2.5 * np.log10(i.scale) for i in used if (zp := i.measured.exposure.zero_point) is not None]
    levels = [(i.measured.saturation - i.measured.sky_level) * i.scale * i.area for i in used if i.measured.saturation]
    cards = {key: value for key, value in base.measured.exposure.cards.items() if key in KEPT_CARDS}
    return {
        "zero_point": float(np.median(points)) if points else None,
        "saturation": float(np.median(levels)) if levels else None,
        "gain": 1 / sum(i.weight**2 * i.scale / i.measured.gain for i in used),
        "cards": cards | {"NCOMBINE": len(used)},
    }


def _rescale(inputs: list[Input], base: Input) -> None:
    scale, area = base.scale, base.area
    for item in inputs:
        item.scale, item.area = item.scale / scale, item.area / area


def coadd(
    images: Sequence[Loader],
    *,
    union: bool = False,
    keep_poor: bool = False,
    max_inputs: int | None = None,
    stream: IO[bytes] | None = None,
    threads: int = 1,
) -> Coadd:
    """A loader may be called twice. With a file for `stream`, memory does not grow with the number of images.

    With `union`, the grid is widened to all that two images cover.
    """
    if len(images) < MIN_INPUTS:
        raise TooFewInputsError(f"a coadd needs {MIN_INPUTS} images, and has {len(images)}")
    if len(images) > MAX_INPUTS:
        raise InputError(f"a coadd takes up to {MAX_INPUTS} images, not {len(images)}")
    inputs = survey(images, keep_poor=keep_poor, max_inputs=max_inputs, threads=threads)
    used = [item for item in inputs if not item.left_out]
    if len(used) < MIN_INPUTS:
        first = next(item for item in inputs if item.left_out)
        raise TooFewInputsError(f"only one image can be used; {first.name} cannot, as {first.left_out}")
    base = next(item for item in inputs if item.mapping)
    _rescale(inputs, base)
    origin, shape = _union(base, used) if union else (np.zeros(2), base.measured.shape)
    mappings = [chain(base.mapping, item.mapping, shape, origin) for item in used]  # type: ignore[arg-type]

    pile, mask, full_wells = Pile(shape, stream), np.zeros(shape, np.uint16), []
    for item, mapping in zip(progress(used, "Resampling"), mappings, strict=True):
        measured = item.with_pixels(threads)
        image, bits = warp(measured.data, measured.mask, mapping, threads=threads)
        _prepare(image, bits, item.scale, mask)
        pile.append(image)
        full = np.flatnonzero((bits & _FULL_WELL).astype(bool))
        full_wells.append((full, bits.ravel()[full] & _FULL_WELL))
    del measured, image, bits

    typical = median(pile)[0]
    fwhm, noise = np.median([(item.fwhm, item.noise) for item in used], axis=0).tolist()
    finder = OutlierFinder(typical, fwhm_px=fwhm, noise=noise, count=len(used))
    total, weights, variance = np.zeros((3, *shape), np.float32)
    coverage, saturated = np.zeros((2, *shape), np.uint16)
    for item, mapping, image, (full, bits) in zip(progress(used, "Adding"), mappings, pile, full_wells, strict=True):
        item.rejected = finder.blank(image, fwhm_px=item.fwhm, noise=item.noise)
        _add(image, item.weight, _noise_map(item, mapping), total, weights, variance, coverage)
        saturated.ravel()[full] |= bits * np.isfinite(image.ravel()[full])
    del finder

    # Where every image was rejected, the median stands in, at one image's noise. Where it is NaN, none has a value.
    empty = coverage == 0
    total[empty], weights[empty], variance[empty] = typical[empty], 1, noise**2
    missing = empty & np.isnan(typical)
    saturated[missing] = np.where(mask[missing], _BAD, _NO_DATA)
    total /= weights
    variance /= np.square(weights, out=weights)
    exposure = Exposure(
        data=total,
        mask=saturated,
        variance=variance,
        wcs=_wcs(base, used, mappings, origin),
        name="coadd",
        **_description(base, used),
    )
    return Coadd(exposure, coverage, inputs)
