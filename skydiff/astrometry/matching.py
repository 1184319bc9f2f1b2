"""Find the map between two lists of stars, and prove that it is no coincidence."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from skydiff.astrometry.neighbours import Indices, Points, as_points, k_nearest, pair_up
from skydiff.astrometry.polynomial import Polynomial, fit_polynomial, fit_similarity
from skydiff.astrometry.triangles import guesses

UNKNOWN_SCALE = (0.24, 4.2)
DEPTHS = (12, 48, 192, 384)  # the stars of a that each round uses
MAX_DEPTH_B = 6144
MIN_STARS = 4


@dataclass(frozen=True, eq=False)
class Match:
    transform: Polynomial  # affine, from a to b
    index_a: Indices
    index_b: Indices
    rms: float  # per axis, in b's units
    log10_false_alarm: float  # of the number of matches this good that two unrelated lists would give


def match_patterns(
    xy_a: ArrayLike,
    xy_b: ArrayLike,
    *,
    scale_range: tuple[float, float] | None = None,
    tolerance: float = 2.0,
    max_false_alarm: float = 1e-4,
    max_depth: int = DEPTHS[-1],
) -> Match | None:
    """Match two (N, 2) lists of finite positions, each brightest first, at any shift, rotation and parity.

    `scale_range` bounds b's units per unit of a. `tolerance` is how far, in a's units, a star may be from where an
    affine map puts it. `max_depth` is how many stars of a to try before giving up.
    """
    a, b = as_points(xy_a), as_points(xy_b)
    if min(len(a), len(b)) < MIN_STARS:
        return None
    low, high = scale_range or UNKNOWN_SCALE
    # Where b covers more sky, more of its stars are needed to reach a's density. Rounding lets like tries share
    # their triangles.
    wider = max(1.0, np.round(2 * _area(b) / (_area(a) * low * high)) / 2) if high < 2 * low else 1.0
    # Each way to lay two stars of a on two of b is one chance of a coincidence, if its scale is allowed.
    log_share = math.log10(min(1.0, math.log(high / low) + 0.02))
    needed, tried = math.log10(max_false_alarm) - log_share, None
    for depth in (depth for depth in DEPTHS if depth <= max_depth):
        counts = min(depth, len(a)), min(round(2 * depth * wider), MAX_DEPTH_B, len(b))
        if counts == tried:
            break
        tried = counts
        bright_a, bright_b = a[: counts[0]], b[: counts[1]]
        for in_a, in_b, mirrored in guesses(bright_a, bright_b, scale_range=(low, high), tolerance=tolerance):
            deep_a, deep_b = a[: 4 * counts[0]], b[: 4 * counts[1]]
            transform, fitted = _grow(deep_a, deep_b, in_a, in_b, mirrored, tolerance)
            if not 0.98 * low <= transform.scale <= 1.02 * high:
                continue
            radius = tolerance * transform.scale
            chance = log_chance(transform(deep_a), deep_b, radius, fitted=fitted, searched=True, needed=needed)
            if chance < needed:
                in_a, in_b, _ = pair_up(transform(a), b, radius)
                fit = fit_polynomial(a[in_a], b[in_b], max_degree=1)
                return Match(fit.transform, in_a[fit.kept], in_b[fit.kept], fit.rms, float(chance + log_share))
    return None


def _area(xy: Points) -> float:
    return max(float(np.prod(np.ptp(xy, axis=0))), 1e-300)


def _grow(
    a: Points, b: Points, in_a: Indices, in_b: Indices, mirrored: bool, tolerance: float
) -> tuple[Polynomial, int]:
    """Spread a match outward from one triangle. Returns the map, and how many stars its terms could fit exactly."""
    transform, fitted = fit_similarity(a[in_a], b[in_b], mirrored=mirrored), 2
    radius = tolerance * transform.scale
    distance = np.hypot(*(a - a[in_a].mean(axis=0)).T)
    reach = max(distance[in_a].max(), np.sort(distance)[:10][-1])
    for widening in (2.0, 1.5, *[1.0] * 8):
        near = np.flatnonzero(distance <= 2 * reach)
        in_a, in_b, error = pair_up(transform(a[near]), b, radius * widening)
        if len(in_a) < MIN_STARS:
            break
        in_a = near[in_a]
        if len(in_a) < 8:
            weights = 1 / (error**2 + (radius * widening / 3) ** 2)
            transform, fitted = fit_similarity(a[in_a], b[in_b], mirrored=mirrored, weights=weights), 2
        else:
            fit = fit_polynomial(a[in_a], b[in_b], max_degree=1)
            stretch = np.linalg.svdvals(fit.transform.matrix)
            if stretch[0] > 1.1 * stretch[1]:
                break
            transform, fitted = fit.transform, 3
        if len(near) == len(a) and widening == 1:
            break
        reach *= 2
    return transform, fitted


def log_chance(
    mapped_a: Points, b: Points, radius: float, *, fitted: int = 0, searched: bool = False, needed: float = math.inf
) -> float:
    """The log10 of the chance that unrelated lists, both brightest first, agree as well as these.

    The number of close pairs is compared with what b's local density gives, so that one star cluster laid on another
    proves nothing. The best of several depths and radii counts, less the freedom to choose it. `fitted` pairs are
    not evidence, and `searched` allows for having tried every way to lay one list on the other. A result above
    `needed` is not worked out, and may be too high.
    """
    low, high = b.min(axis=0) - radius, b.max(axis=0) + radius
    inside = np.flatnonzero(((mapped_a >= low) & (mapped_a <= high)).all(axis=1))
    seen, radii, area = mapped_a[inside], radius * 0.6 ** np.arange(6), np.prod(high - low)
    discs, depths_a, depths_b = np.pi * radii**2, _ladder(len(mapped_a)), _ladder(len(b))
    log_choices, best, trials = math.log(len(depths_a) * len(depths_b)), math.inf, []
    for depth_b in depths_b:
        paired, _, error = pair_up(seen, b[:depth_b], radius)
        close, density = error[:, None] <= radii, None
        for depth_a, count in zip(depths_a, np.searchsorted(inside, depths_a).tolist(), strict=True):
            within = close[: np.searchsorted(paired, count)]
            freedom = 2 * math.log(depth_a * depth_b) if searched else 0.0
            for step, pairs in enumerate(within.sum(axis=0).tolist()):
                # No density is taken as below the mean, so most trials fail without the cost of the local one.
                least = _log_tail(pairs - fitted, discs[step] * count * depth_b / area)
                if least + freedom + log_choices >= needed * math.log(10):
                    continue
                if density is None:
                    reach = k_nearest(seen, b[:depth_b], min(5, depth_b))[1][:, -1]
                    density = np.maximum(depth_b / area, 3 / (np.pi * (reach**2 + radius**2)))
                rows = inside[paired[np.flatnonzero(within[:, step])]]
                trials.append((pairs - fitted, discs[step] * density[:count].sum(), freedom, rows))
    for extra, mean, freedom, rows in sorted(trials, key=lambda trial: _log_tail(*trial[:2]) + trial[2]):
        if _log_tail(extra, mean) + freedom >= best:
            break
        best = min(best, _log_tail(extra - _repeats_in_line(mapped_a[rows], radius), mean) + freedom)
    return (best + log_choices) / math.log(10)


def _ladder(count: int) -> list[int]:
    return [*(depth for depth in (6 * 3**step for step in range(12)) if depth * 1.3 < count), count]


def _log_tail(count: float, mean: float) -> float:
    """The log of a bound on the Poisson chance of this count or more. Under two is no evidence."""
    if count < 2 or count <= mean:
        return math.inf
    return count * math.log(mean) - mean - math.lgamma(count + 1) - math.log1p(-mean / (count + 1))


def _repeats_in_line(xy: Points, width: float) -> float:
    """How many of the points only repeat a line, as the false stars of a bad column or a trail do in both lists."""
    z = xy[:: len(xy) // 100 + 1] @ [1, 1j]
    first, second = np.triu_indices(min(len(z), 14), 1)
    direction = np.exp(-1j * np.angle(z[second] - z[first]))
    on_line = int((np.abs(((z - z[first, None]) * direction[:, None]).imag) < 1.5 * width).sum(axis=1).max())
    return (on_line - 2) * len(xy) / len(z) if on_line > 3 or on_line == len(z) else 0.0
