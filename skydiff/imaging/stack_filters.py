"""The filters and weights that make a sum of differences the most sensitive to a point source.

At each frequency, difference i is P_i (T + e) + n_i: its PSF times the true change T and the reference's noise e,
which all share, plus its own science noise. The best estimate weighs it by P_i over the power of n_i alone. The sum
is then divided by the root of its noise power, shared part included, which leaves its noise white.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Vector
from skydiff.imaging.fourier import centred_stamps, transform
from skydiff.imaging.psf import Psf
from skydiff.imaging.stamps import node_grid, radii
from skydiff.imaging.warp import PHASES, TAPS, Mapping, lanczos_table, warp

NODES = 5
# Where a PSF's transform is below this, it is measured too poorly to tell the images apart.
PSF_FLOOR = 0.015
MAX_SHARE = 0.97


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """What the filters need to know of one difference, on the stack's grid and in its units."""

    mapping: Mapping  # from the stack's pixels to its own
    scale: float  # turns its fluxes into the stack's
    variance: float  # on empty sky, were its pixels independent
    psf: Image  # at each node
    science_noise: Image  # stamps whose transforms are the two noises' amplitudes, before decorrelation
    reference_noise: Image
    reference_share: float
    reference_id: str

    @property
    def point_source_noise(self) -> float:
        return float(np.sqrt(self.variance / np.square(self.psf[NODES**2 // 2], dtype=float).sum()))


@dataclass(frozen=True, kw_only=True, eq=False)
class Filter:
    stamp: Image  # sums to one
    weight: float
    response: float  # the share of a point source's flux that a fit of the stack's PSF finds in this layer alone
    # Times a pixel's variance: what this layer's own noise, and the reference's, add to a PSF flux.
    own: float
    shared: float


def _carried(stamps: Image, mapping: Mapping, half: int) -> Image:
    """A stamp for each node, turned and scaled from a difference's pixels to the stack's."""
    out, centre = [], stamps.shape[-1] // 2 + 8
    for stamp, *node in zip(stamps, *node_grid(mapping.shape, NODES if len(stamps) > 1 else 1), strict=True):
        place = np.array([node if len(stamps) > 1 else np.array(mapping.shape[::-1]) / 2])
        steps = (mapping.points(place + np.eye(2)) - mapping.points(place - np.eye(2))) / 2
        local = Mapping.from_function(lambda xy, steps=steps: (xy - half) @ steps + centre, (2 * half + 1,) * 2)  # type: ignore[misc]
        padded = np.pad(stamp, 8)
        out.append(warp(padded, np.zeros(padded.shape, np.uint16), local)[0])
    return np.array(out)


def make_layer(difference: Difference, mapping: Mapping, *, scale: float, half: int) -> Layer:
    d, (height, width) = difference, difference.mapping.shape
    x, y = mapping(*node_grid(mapping.shape, NODES))
    on_science, on_reference = d.matching_stamps()
    return Layer(
        mapping=mapping,
        scale=scale,
        variance=float(np.median(d.variance)) * (d.error_scale * scale) ** 2 * mapping.area,
        psf=_carried(d.psf.at(x.clip(0, width - 1), y.clip(0, height - 1)), mapping, half),
        science_noise=_carried(on_science[None], mapping, half)[0],
        reference_noise=_carried(on_reference[None], mapping, half)[0],
        reference_share=d.reference_share,
        reference_id=d.reference_id,
    )


def _share(layer: Layer, psf: Vector, size: tuple[int, int], count: Vector) -> Vector:
    """The reference's share of the noise at each frequency, such that a point source has the share on record."""
    own, shared = (
        np.abs(transform(stamp / stamp.sum(), size)) ** 2 for stamp in (layer.science_noise, layer.reference_noise)
    )
    low, high = -20.0, 20.0
    for _ in range(25):
        middle = (low + high) / 2
        share = 1 / (1 + np.exp(middle) * (own + 1e-6) / (shared + 1e-6))
        low, high = (
            (middle, high) if np.average(share, weights=count * psf**2) > layer.reference_share else (low, middle)
        )
    return np.minimum(share, max(MAX_SHARE, min(layer.reference_share, 0.9999)))


def _resampling(mapping: Mapping, size: tuple[int, int]) -> Vector:
    """The mean amplitude that the warp leaves at each frequency: less than one only near the pixels' own."""
    phases = np.rint(mapping.grid.reshape(-1, 2) % 1 * PHASES).astype(int)
    along_x = np.abs(mapping.grid[0, 1] - mapping.grid[0, 0])
    table, curves = lanczos_table(3, TAPS), []
    for axis, frequencies in zip(
        np.argsort(along_x, kind="stable"), (np.fft.fftfreq(size[0]), np.fft.rfftfreq(size[1])), strict=True
    ):
        native = np.minimum(np.abs(frequencies) / np.sqrt(mapping.area), 0.5)
        waves = np.exp(2j * np.pi * np.outer(np.arange(TAPS), native))
        curves.append(np.sqrt(np.mean(np.abs(table[phases[:, axis]] @ waves) ** 2, axis=0)))
    return np.outer(*curves)


def design_filters(layers: list[Layer]) -> tuple[list[Filter], Psf, float]:
    """Each layer's filter, then the stack's PSF and the references' share of its variance."""
    half = layers[0].psf.shape[-1] // 2
    size = (4 * half, 4 * half)
    count = np.full((size[0], size[1] // 2 + 1), 2.0)  # of the frequencies that each of the half-plane stands for
    count[:, [0, -1]] = 1
    warps = np.array([_resampling(layer.mapping, size) for layer in layers])
    middle = np.array([transform(layer.psf[NODES**2 // 2], size) for layer in layers])
    share = np.array([_share(layer, np.abs(psf), size, count) for layer, psf in zip(layers, middle, strict=True)])
    variance = np.array([layer.variance for layer in layers])[:, None, None]
    own, shared = variance * (1 - share) * warps**2, np.sqrt(variance * share) * warps
    names = np.array([layer.reference_id for layer in layers])

    def shared_power(amplitudes: Vector) -> Vector:
        return sum(amplitudes[names == name].sum(axis=0) ** 2 for name in set(names))  # type: ignore[return-value]

    best = np.hypot(np.abs(middle), PSF_FLOOR) / (variance * (1 - share))
    best /= np.sqrt((best**2 * own).sum(axis=0) + shared_power(best * shared))
    taper = np.clip((half - radii(half)) / (0.5 * half), 0, 1)
    stamps = centred_stamps(best, size, half) * taper
    weights = stamps.sum(axis=(1, 2))
    stamps, weights = (stamps / weights[:, None, None]).astype(np.float32), weights / weights.sum()

    # From here on, all follows from the stamps as they are, so that it is exact even where they are not the best.
    filters = transform(stamps, size).real
    spectra: Any = sum(
        transform(layer.psf, size) * factor
        for layer, factor in zip(layers, weights[:, None, None] * filters * warps, strict=True)
    )
    psf = Psf.fit(
        *node_grid(layers[0].mapping.shape, NODES), centred_stamps(spectra, size, half), layers[0].mapping.shape, 3
    )
    centre = transform(psf.terms[0], size)
    power = count * np.abs(centre) ** 2 / np.sum(count * np.abs(centre) ** 2)
    response = np.sum(
        power * (middle * filters * warps * centre.conj()).real / (np.abs(centre) ** 2 + 1e-20), axis=(1, 2)
    )
    own_part = np.sum(power * filters**2 * own, axis=(1, 2))
    amplitude = np.sqrt(np.sum(power * (filters * shared) ** 2, axis=(1, 2)))
    from_references = float(np.sum(power * shared_power(weights[:, None, None] * filters * shared)))
    # The layers' shared noises differ a little in shape, so their amplitudes do not quite add.
    shared_part = amplitude**2 * from_references / max(float(shared_power(weights * amplitude)), 1e-300)
    chosen = [
        Filter(
            stamp=stamps[n],
            weight=float(weights[n]),
            response=float(response[n] / (weights @ response)),
            own=float(own_part[n] / layer.variance),
            shared=float(shared_part[n] / layer.variance),
        )
        for n, layer in enumerate(layers)
    ]
    return chosen, psf, from_references / (from_references + float(weights**2 @ own_part))
