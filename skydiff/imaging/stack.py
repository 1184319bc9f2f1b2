"""One deep difference from several of a field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skydiff.astrometry.neighbours import nearest
from skydiff.console import progress
from skydiff.errors import InputError
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import MISSING, UNUSABLE, Flag
from skydiff.imaging.fourier import backward, fast_length, forward, transform
from skydiff.imaging.parallel import thread_map
from skydiff.imaging.photometry import forced_photometry
from skydiff.imaging.stack_filters import Filter, Layer, design_filters, make_layer
from skydiff.imaging.stack_grid import Place, place, widened
from skydiff.imaging.warp import Mapping, warp, warp_nearest
from skydiff.jit import jit

type Loader = Callable[[], Difference]

MIN_INPUTS, MAX_INPUTS = 2, 1000
# A source is one image's alone if that image is this far above the others, and they show it no better than this.
ALONE_SIGMA, OTHERS_SIGMA = 4.5, 3.0
_MISSING, _LEFT_OUT = np.uint16(MISSING), np.uint16(UNUSABLE | Flag.STREAK)
_LASTING = np.uint16(Flag.SATURATED | Flag.REFERENCE_DEFECT)
# A flagged pixel counts this little: nothing beside a good one, but it gives a value where none is good.
_TRACE = 1e-6
_TILE = 288


@dataclass(frozen=True, eq=False)
class Stack:
    difference: Difference
    loaders: Sequence[Loader]
    layers: list[Layer]
    weights: list[float]

    def in_one_image(self, x: Vector, y: Vector) -> NDArray[np.bool_]:
        """Which of these sources one image shows and the others rule out, as they do a cosmic ray or an asteroid."""
        if not len(x):
            return np.zeros(0, bool)
        flux, weight = np.zeros((2, len(self.layers), len(x)))
        for n, layer in enumerate(progress(self.layers, "Checking candidates")):
            fits = forced_photometry(self.loaders[n](), *layer.mapping(x, y))
            seen = fits.masked < 0.5
            flux[n, seen], weight[n, seen] = fits.flux[seen] * layer.scale, (fits.flux_err[seen] * layer.scale) ** -2
        flux *= np.sign((flux * weight).sum(axis=0))
        others_weight = np.maximum(weight.sum(axis=0) - weight, 0)
        with np.errstate(all="ignore"):
            others = ((flux * weight).sum(axis=0) - flux * weight) / others_weight
            excess = (flux - others) / np.sqrt(1 / weight + 1 / others_weight)
            return ((excess > ALONE_SIGMA) & (others * np.sqrt(others_weight) < OTHERS_SIGMA)).any(axis=0)


def _filtered(image: Image, stamp: Image, threads: int) -> Image:
    """Convolve with the symmetric part of a stamp, in tiles that stay in the processor's cache."""
    half, (height, width) = len(stamp) // 2, image.shape
    size = (fast_length(max(_TILE, 12 * half)),) * 2
    step, response = size[0] - 2 * half, transform(stamp, size).real.copy()
    padded, out = np.pad(image, [(half, half + -length % step) for length in image.shape]), np.empty_like(image)

    def fill(top: int) -> None:
        for left in range(0, width, step):
            spectrum = forward(padded[top : top + size[0], left : left + size[1]])
            spectrum *= response
            target = out[top : top + step, left : left + step]
            target[:] = backward(spectrum, size)[half : half + target.shape[0], half : half + target.shape[1]]

    thread_map(fill, range(0, height, step), threads)
    return out


class _Sums:
    def __init__(self, shape: tuple[int, int]) -> None:
        self.signal, self.response, self.variance, self.amplitude = np.zeros((4, *shape), np.float32)
        self.flagged, self.lasting = np.zeros((2, *shape), np.uint16)

    def end_reference(self) -> None:
        """Noise from one reference adds up in amplitude, and only then in power with the rest."""
        self.variance += np.square(self.amplitude, out=self.amplitude)
        self.amplitude[:] = 0

    def add(self, d: Difference, layer: Layer, chosen: Filter, threads: int) -> None:
        # A streak's light would otherwise spread through the filter, past its mask.
        data = np.where(d.mask & np.uint16(MISSING | Flag.STREAK) != 0, np.float32(0), np.nan_to_num(d.data))
        data, mask = warp(data, d.mask, layer.mapping, threads=threads)
        data = _filtered(data, chosen.stamp, threads)
        variance = warp_nearest(np.nan_to_num(d.variance), layer.mapping, threads=threads)
        units = (d.error_scale * layer.scale) ** 2 * layer.mapping.area
        factors = np.array([layer.scale, chosen.response, chosen.own * units, chosen.shared * units], np.float32)
        planes: list[Any] = [self.signal, self.response, self.variance, self.amplitude, self.flagged, self.lasting]
        _add(data.ravel(), variance.ravel(), mask.ravel(), chosen.weight, factors, *(plane.ravel() for plane in planes))


@jit
def _add(
    data: Image, spread: Image, mask: Mask, weight: float, factors: Image,
    signal: Image, response: Image, variance: Image, amplitude: Image, flagged: Mask, lasting: Mask,
) -> None:  # fmt: skip
    full, trace, zero = np.float32(weight), np.float32(weight * _TRACE), np.float32(0)
    scale, found, own, shared = factors
    for i in range(data.size):
        bits = mask[i]
        share = zero if bits & _MISSING else trace if bits & _LEFT_OUT else full
        signal[i] += share * scale * data[i]
        response[i] += share * found
        variance[i] += share * share * own * spread[i]
        amplitude[i] += share * np.sqrt(shared * spread[i])
        flagged[i] |= bits & ~_MISSING
        lasting[i] |= bits & _LASTING


def _sampled(d: Difference) -> Difference:
    """The difference without its images, but for a sample of the variance of its usable pixels."""
    step = max(1, int(np.sqrt(d.data.size / 20_000)))
    sample, nothing = d.variance[::step, ::step], np.empty((0, 0), np.float32)
    usable = sample[d.mask[::step, ::step] & np.uint16(UNUSABLE) == 0]
    variance = usable if usable.size else sample.copy()
    return replace(d, data=nothing, reference=nothing, mask=nothing.astype(np.uint16), variance=variance)


def _halos(places: list[Place]) -> Vector:
    """Each saturated star once, on the stack's grid."""
    parts = []
    for item in places:
        own = item.difference.halos
        parts.append(np.column_stack([item.mapping.backwards(own[:, :2]), own[:, 2] / np.sqrt(item.mapping.area)]))
    halos = parts[0]
    for more in parts[1:]:
        new = nearest(more[:, :2], halos[:, :2], 3.0)[0] < 0 if len(halos) and len(more) else np.ones(len(more), bool)
        halos = np.vstack([halos, more[new]])
    return halos


def stack(differences: Sequence[Loader], names: Sequence[str], *, threads: int = 1) -> Stack:
    """The stack has the first one's grid, widened if the others share much sky outside it.

    Each loader is called twice, and again by `in_one_image`. Two differences are in memory at a time.
    """
    if len(differences) < MIN_INPUTS:
        raise InputError(f"too few inputs: a stack needs {MIN_INPUTS} differences, and has {len(differences)}")
    if len(differences) > MAX_INPUTS:
        raise InputError(f"a stack takes up to {MAX_INPUTS} differences, not {len(differences)}")
    first = differences[0]()
    places = [Place(_sampled(first), Mapping.from_function(lambda xy: xy, first.mapping.shape), 1.0)]
    for load, name in zip(progress(differences[1:], "Reading differences"), names[1:], strict=True):
        places.append(place(first, _sampled(load()), (names[0], name)))
    if wider := widened(places):
        places = [place(wider, item.difference, (names[0], name)) for item, name in zip(places, names, strict=True)]
    grid, shape = wider or first, places[0].mapping.shape
    reach = max(item.difference.psf.half / np.sqrt(item.mapping.area) for item in places)
    half = int(np.clip(np.ceil(reach - 0.1), 10, 48))
    layers = [make_layer(item.difference, item.mapping, scale=item.scale, half=half) for item in places]
    filters, psf, reference_share = design_filters(layers)

    sums, photons = _Sums(shape), 0.0
    reference = np.zeros(shape, np.float32) if wider else first.reference
    ids = [layer.reference_id for layer in layers]
    order = sorted(range(len(ids)), key=lambda n: ids.index(ids[n]))
    for _, sharing in groupby(progress(order, "Stacking"), ids.__getitem__):
        for n in sharing:
            d, layer, chosen = differences[n]() if n else first, layers[n], filters[n]
            if wider:
                seen, bits = warp(d.reference, d.mask, layer.mapping, threads=threads)
                np.copyto(reference, seen * layer.scale, where=(sums.response == 0) & (bits & _MISSING == 0))
            sums.add(d, layer, chosen, threads)
            spread = (chosen.own + chosen.shared) * d.error_scale**2
            photons += chosen.weight**2 * spread * d.photon_variance * layer.scale
            del d
        sums.end_reference()

    missing = sums.response == 0
    good = sums.response > 10 * _TRACE
    mask = np.where(good, sums.lasting, sums.flagged & ~np.uint16(Flag.HALO | Flag.EDGE))
    cause = np.uint16(0) if wider else first.mask[missing] & _MISSING
    mask[missing] = np.where(cause, cause, np.uint16(Flag.NO_DATA))
    sums.response[missing], sums.variance[missing] = 1, max(layer.variance for layer in layers)
    stacked = replace(
        grid,
        reference=reference,
        data=sums.signal / sums.response,
        variance=sums.variance / sums.response / sums.response,
        mask=mask,
        psf=psf,
        reference_share=reference_share,
        photon_variance=photons,
        error_scale=1.0,
        halos=_halos(places),
        kernel=None,
        kernel_on_science=False,
    )
    return Stack(stacked, differences, layers, [chosen.weight for chosen in filters])
