"""Says what each detection on a simulated image really is."""

from collections.abc import Sequence

import numpy as np
from astropy.table import Table
from numpy.typing import ArrayLike, NDArray

from skydiff.astrometry import neighbours
from skydiff.imaging.exposure import Vector
from skydiff.simulate.artifacts import Artifact


def nearest(x: ArrayLike, y: ArrayLike, sources: Table) -> tuple[Vector, NDArray[np.intp]]:
    """The distance to the nearest source, and its row. With no source, distances are infinite."""
    row, distance = neighbours.nearest(np.column_stack([x, y]), np.column_stack([sources["x"], sources["y"]]))
    return distance, row


def artifact_kinds(x: Vector, y: Vector, artifacts: Sequence[Artifact], reach_px: float) -> NDArray[np.object_]:
    """The kind of the narrowest artifact within `reach_px` of each position, or an empty string."""
    kinds = np.full(len(x), "", object)
    for kind, x0, y0, x1, y1, radius in sorted(artifacts, key=lambda artifact: -artifact.radius):
        dx, dy = x1 - x0, y1 - y0
        along = np.clip(((x - x0) * dx + (y - y0) * dy) / max(dx * dx + dy * dy, 1e-9), 0, 1)
        kinds[np.hypot(x - x0 - along * dx, y - y0 - along * dy) < radius + reach_px] = kind
    return kinds
