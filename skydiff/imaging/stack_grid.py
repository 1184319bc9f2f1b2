"""The pixel grid of a stack, and where each difference lies on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from skydiff.astrometry.polynomial import least_squares
from skydiff.astrometry.wcs import fit_wcs, pixel_grid
from skydiff.errors import InputError
from skydiff.imaging.align import MIN_OVERLAP, overlap
from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Vector
from skydiff.imaging.warp import Mapping, pixel_to_world

# The first difference's pixels are given up only for this much more sky, as a share of its area.
MIN_GAIN = 0.1
_STEPS = 96


@dataclass(frozen=True, eq=False)
class Place:
    difference: Difference
    mapping: Mapping  # from the stack's pixels to its own
    scale: float  # turns its fluxes into the stack's


def place(grid: Difference, other: Difference, names: tuple[str, str]) -> Place:
    """Where one difference lies on another's grid. Neither needs its pixels."""
    shape = grid.mapping.shape
    if other.reference_id == grid.reference_id:
        back = other.mapping.backwards
        mapping, scale = Mapping.from_function(lambda xy: back(grid.mapping.points(xy)), shape), 1.0
    elif grid.wcs and other.wcs and grid.zero_point is not None and other.zero_point is not None:
        mapping, scale = (
            Mapping.from_wcs(grid.wcs, other.wcs, shape),
            10 ** (0.4 * (grid.zero_point - other.zero_point)),
        )
    else:
        raise InputError(f"{names[1]}: has another reference than {names[0]}, and no WCS and zero point relate the two")
    # The overlap is a share of whichever is the smaller.
    relative_area = np.prod(other.mapping.shape) / max(mapping.area * np.prod(shape), 1)
    if overlap(mapping, other.mapping.shape) < MIN_OVERLAP * min(1, relative_area):
        raise InputError(f"{names[1]}: does not overlap {names[0]}")
    return Place(other, mapping, scale)


def _covers(item: Place, xy: Vector) -> NDArray[np.bool_]:
    own = item.mapping.points(xy)
    return ((own > -0.5) & (own < np.array(item.difference.mapping.shape[::-1]) - 0.5)).all(axis=1)


def _shared_box(places: Sequence[Place]) -> tuple[Vector, Vector] | None:
    """In the first one's pixels, the corners of all that two differences cover; None if that adds little to it."""
    size = np.array(places[0].mapping.shape[::-1])
    outlines = []
    for item in places:
        # A straight line serves here: a distortion cannot be followed far outside the first image.
        back = least_squares(item.mapping.grid.reshape(-1, 2), item.mapping.nodes, 1)
        outlines.append(back(pixel_grid(item.difference.mapping.shape, 2)))
    reach = max(max(item.difference.mapping.shape) for item in places)
    low = np.floor(np.clip(np.sort(np.min(outlines, axis=1), axis=0)[1], -reach, 0))
    high = np.ceil(np.clip(np.sort(np.max(outlines, axis=1), axis=0)[-2], size - 1, size + reach))
    xy = low + (pixel_grid((_STEPS, _STEPS), _STEPS) + 0.5) * (high - low) / _STEPS
    gained = (np.sum([_covers(item, xy) for item in places], axis=0) >= 2) & ~_covers(places[0], xy)
    return (low, high) if gained.mean() * np.prod(high - low) > MIN_GAIN * np.prod(size) else None


def widened(places: Sequence[Place]) -> Difference | None:
    """The first difference on a grid that holds all that two differences cover, or None if its own will do.

    Without a WCS its own is kept, since its pixels are then the only positions that a candidate has.
    """
    first = places[0].difference
    if first.wcs is None or (box := _shared_box(places)) is None:
        return None
    low, high = box
    shape = int(high[1] - low[1]) + 1, int(high[0] - low[0]) + 1
    forward = least_squares(first.mapping.nodes - low, first.mapping.grid.reshape(-1, 2), 1)
    mapping = Mapping.from_function(forward, shape)
    back = mapping.backwards
    xy, sky = [], []
    for d in (item.difference for item in places):
        if d.wcs and d.reference_id == first.reference_id:
            own = pixel_grid(d.mapping.shape)
            xy.append(back(d.mapping.points(own)))
            sky.append(pixel_to_world(d.wcs, own))
    ra, dec = np.vstack(sky).T
    wcs = fit_wcs(np.vstack(xy), ra, dec, shape, 5 if first.wcs.has_distortion else 3)
    return replace(first, mapping=mapping, wcs=wcs, stars=back(first.mapping.points(first.stars)))
