"""Nearest neighbours on a plane, by a sweep along x. It needs no tree, and clustering does not slow it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skydiff.jit import jit_exact

type Points = NDArray[np.float64]  # (N, 2)
type Indices = NDArray[np.int64]


def as_points(xy: ArrayLike) -> Points:
    return np.require(xy, np.float64, ["C", "W"]).reshape(-1, 2)


@jit_exact
def _sweep(queries: Points, points: Points, starts: Indices, index: Indices, squares: Points) -> None:
    last = index.shape[1] - 1
    for i in range(len(queries)):
        x, y = queries[i, 0], queries[i, 1]
        left, right = starts[i] - 1, starts[i]
        while left >= 0 or right < len(points):
            if right == len(points) or (left >= 0 and x - points[left, 0] < points[right, 0] - x):
                j, left = left, left - 1
            else:
                j, right = right, right + 1
            square = (points[j, 0] - x) ** 2
            if not square < squares[i, last]:
                break
            square += (points[j, 1] - y) ** 2
            if square < squares[i, last]:
                slot = last
                while slot > 0 and squares[i, slot - 1] > square:
                    squares[i, slot], index[i, slot] = squares[i, slot - 1], index[i, slot - 1]
                    slot -= 1
                squares[i, slot], index[i, slot] = square, j


@jit_exact
def _within_reach(queries: Points, points: Points, radius: float) -> Indices:
    """The finite points within the radius of the queries' bounding box. Only they need sorting."""
    left, right, bottom, top = np.inf, -np.inf, np.inf, -np.inf
    for i in range(len(queries)):
        x, y = queries[i, 0], queries[i, 1]
        if abs(x) + abs(y) < np.inf:
            left, right, bottom, top = min(left, x), max(right, x), min(bottom, y), max(top, y)
    rows, count = np.empty(len(points), np.int64), 0
    for j in range(len(points)):
        if left - radius < points[j, 0] < right + radius and bottom - radius < points[j, 1] < top + radius:
            rows[count] = j
            count += 1
    return rows[:count]


def k_nearest(xy_a: ArrayLike, xy_b: ArrayLike, k: int, radius: float = np.inf) -> tuple[Indices, Points]:
    """For each point of a, its k nearest in b, as (N, k) indices and distances; -1 and inf where there are fewer."""
    a, b = as_points(xy_a), as_points(xy_b)
    order = _within_reach(a, b, float(radius))
    order = order[np.argsort(b[order, 0])]
    index = np.full((len(a), k), -1, np.int64)
    squares = np.full((len(a), k), float(radius) ** 2)
    b = b[order]
    _sweep(a, b, np.searchsorted(b[:, 0], a[:, 0]), index, squares)
    return np.append(order, -1)[index], np.where(index < 0, np.inf, np.sqrt(squares))


def nearest(xy_a: ArrayLike, xy_b: ArrayLike, radius: float = np.inf) -> tuple[Indices, NDArray[np.float64]]:
    """For each point of a, the nearest in b and its distance; -1 and inf where none is within the radius."""
    index, distance = k_nearest(xy_a, xy_b, 1, radius)
    return index[:, 0], distance[:, 0]


def pair_up(xy_a: ArrayLike, xy_b: ArrayLike, radius: float) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """One-to-one pairs within the radius, in the order of a: indices in a, indices in b and distances."""
    index, distance = nearest(xy_a, xy_b, radius)
    found = np.flatnonzero(index >= 0)
    found = found[np.argsort(distance[found], kind="stable")]
    found = np.sort(found[np.unique(index[found], return_index=True)[1]])
    return found, index[found], distance[found]
