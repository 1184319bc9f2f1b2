"""Guesses at the map between two star lists, from similar triangles of neighbouring stars."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from skydiff.astrometry.neighbours import Indices, Points, k_nearest
from skydiff.jit import jit_exact

NEIGHBOURS = 7  # each star makes triangles with this many, and with all others in the shallowest list
PROBES = 14  # stars around a triangle that vote on a guess
SHALLOWEST = 12
GUESSES = 6


@dataclass(frozen=True, eq=False)
class Triangles:
    """Triangles among the brightest 12, 24, 48, ... stars, so that some depth suits any other list's density."""

    corners: Indices  # (N, 3): the ends of the longest side, then the apex, which is nearer the first
    table: NDArray[np.float64]  # (N, 5): the apex along and across that side over its length, length, depth, density
    probes: Indices  # (N, PROBES), -1 where there are fewer; no columns unless they were asked for


@lru_cache(12)
def _triangles(points: bytes, min_side: float, *, probed: bool) -> Triangles:
    """Remembered, since a search lays one list on many others."""
    xy = np.frombuffer(points).reshape(-1, 2)
    corners, probes, depths, densities = [], [], [], []
    depth = SHALLOWEST
    while True:
        count = min(depth, len(xy))
        k = min(count - 1, SHALLOWEST if depth == SHALLOWEST else NEIGHBOURS)
        index, distance = k_nearest(xy[:count], xy[:count], k + 1)
        first, second = np.triu_indices(k, 1)
        anchors = np.repeat(np.arange(count), len(first))
        corners.append(np.column_stack([anchors, index[:, 1 + first].ravel(), index[:, 1 + second].ravel()]))
        near = k_nearest(xy[:count], xy[: count * 3 // 2], PROBES)[0] if probed else index[:, :0]
        probes.append(near[anchors])
        depths.append(np.full(len(anchors), count))
        densities.append((k / (np.pi * distance[:, -1] ** 2 + min_side**2))[anchors])
        if depth >= len(xy):
            break
        depth *= 2
    corner = np.sort(np.concatenate(corners), axis=1)
    rows = np.unique(corner @ [len(xy) ** 2, len(xy), 1], return_index=True)[1]
    corner, z = corner[rows], xy @ [1, 1j]
    opposite = abs(z[corner[:, [1, 2, 0]]] - z[corner[:, [2, 0, 1]]])
    corner = np.take_along_axis(corner, np.argsort(opposite, axis=1)[:, [1, 0, 2]], axis=1)
    wide = opposite.min(axis=1) > min_side
    corner, rows = corner[wide], rows[wide]
    side = z[corner[:, 1]] - z[corner[:, 0]]
    apex = (z[corner[:, 2]] - z[corner[:, 0]]) / side
    table = np.column_stack(
        [apex.real, apex.imag, abs(side), np.concatenate(depths)[rows], np.concatenate(densities)[rows]]
    )
    order = np.argsort(apex.real)
    return Triangles(np.ascontiguousarray(corner[order]), table[order], np.concatenate(probes)[rows[order]])


@jit_exact
def _vote(
    a: NDArray[np.complex128], corners_a: Indices, table_a: Points, probes: Indices, windows: Indices, slack: Points,
    b: NDArray[np.complex128], corners_b: Indices, table_b: Points, sorted_b: Points, ranks: Indices,
    low: float, high: float, tolerance: float, best: Points,
) -> None:  # fmt: skip
    """Fill `best` with rows of score, triangle of a, triangle of b and parity, best first."""
    for i in range(len(table_a)):
        across, shortest, longest = abs(table_a[i, 1]), low * table_a[i, 2], high * table_a[i, 2]
        for j in range(windows[i, 0], windows[i, 1]):
            if abs(abs(table_b[j, 1]) - across) > slack[i] or not shortest <= table_b[j, 2] <= longest:
                continue
            mirrored = table_a[i, 1] * table_b[j, 1] < 0
            origin, target = a[corners_a[i, 0]], b[corners_b[j, 0]]
            side = a[corners_a[i, 1]] - origin
            turn = (b[corners_b[j, 1]] - target) / (side.conjugate() if mirrored else side)
            reach = tolerance * table_b[j, 2] / table_a[i, 2]
            score, floor = 0.0, (0.15 * reach) ** 2
            for count in range(probes.shape[1]):
                probe = probes[i, count]
                if probe < 0 or (count == 10 and score < 6):
                    break
                if probe == corners_a[i, 0] or probe == corners_a[i, 1]:
                    continue
                step = a[probe] - origin
                spot = target + turn * (step.conjugate() if mirrored else step)
                left, right = 0, len(ranks)
                while left < right:
                    middle = (left + right) >> 1
                    if sorted_b[middle, 0] < spot.real - reach:
                        left = middle + 1
                    else:
                        right = middle
                chance = 0.2
                while left < len(ranks) and sorted_b[left, 0] < spot.real + reach:
                    square = (sorted_b[left, 0] - spot.real) ** 2 + (sorted_b[left, 1] - spot.imag) ** 2
                    if square < reach * reach:
                        density = table_b[j, 4] * max(1.0, ranks[left] / table_b[j, 3])
                        chance = min(chance, np.pi * density * (square + floor))
                    left += 1
                if chance < 0.2:
                    score += np.log(0.2 / chance)
            slot = len(best) - 1
            if score > best[slot, 0]:
                while slot > 0 and best[slot - 1, 0] < score:
                    for column in range(4):
                        best[slot, column] = best[slot - 1, column]
                    slot -= 1
                best[slot, 0], best[slot, 1], best[slot, 2], best[slot, 3] = score, i, j, mirrored


def guesses(
    xy_a: Points, xy_b: Points, *, scale_range: tuple[float, float], tolerance: float
) -> list[tuple[Indices, Indices, bool]]:
    """The likeliest pairs of triangles, best first: corners in a, corners in b, and whether they are mirrored."""
    low, high = scale_range
    a = _triangles(xy_a.tobytes(), 2 * tolerance, probed=True)
    b = _triangles(xy_b.tobytes(), 2 * tolerance * low, probed=False)
    slack = np.clip(0.75 * tolerance / a.table[:, 2], 0.003, 0.015)
    windows = np.searchsorted(b.table[:, 0], a.table[:, :1] + np.outer(slack, [-1, 1]))
    ranks = np.argsort(xy_b[:, 0])
    best = np.zeros((GUESSES, 4))
    _vote(
        xy_a[:, 0] + 1j * xy_a[:, 1], a.corners, a.table, a.probes, windows, slack,
        xy_b[:, 0] + 1j * xy_b[:, 1], b.corners, np.asfortranarray(b.table), xy_b[ranks], ranks,
        float(low), float(high), 1.5 * tolerance, best,
    )  # fmt: skip
    return [(a.corners[int(i)], b.corners[int(j)], bool(mirrored)) for score, i, j, mirrored in best if score > 0]
