"""Resampling an image onto another pixel grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import ArrayLike

from skydiff.astrometry.polynomial import least_squares
from skydiff.imaging.exposure import Image, Mask, Vector
from skydiff.imaging.flags import Flag
from skydiff.imaging.parallel import over_rows
from skydiff.jit import jit

if TYPE_CHECKING:
    from astropy.wcs import WCS

GRID_STEP = 64
PHASES = 2048
TAPS, LANES = 6, 8
# Where a mapping is not defined, it points here.
NOWHERE = -1e6
_NO_DATA = np.uint16(Flag.NO_DATA)


def _nodes(shape: tuple[int, int]) -> Vector:
    y, x = np.mgrid[: (shape[0] - 1) // GRID_STEP + 2, : (shape[1] - 1) // GRID_STEP + 2] * float(GRID_STEP)
    return np.stack([x, y], axis=-1)


@dataclass(frozen=True, eq=False)
class Mapping:
    """From the pixels of one image to those of another: exact every GRID_STEP pixels, and linear between."""

    grid: Vector  # (rows, columns, 2): the other image's x and y
    shape: tuple[int, int]

    @classmethod
    def from_function(cls, function: Callable[[Vector], Vector], shape: tuple[int, int]) -> Mapping:
        """`function` maps (N, 2) points."""
        nodes = _nodes(shape)
        mapped = np.nan_to_num(function(nodes.reshape(-1, 2)), nan=NOWHERE, posinf=NOWHERE, neginf=NOWHERE)
        return cls(np.clip(mapped, NOWHERE, -NOWHERE).reshape(nodes.shape), shape)

    @classmethod
    def from_wcs(cls, wcs_out: WCS, wcs_in: WCS, shape: tuple[int, int]) -> Mapping:
        return cls.from_function(lambda xy: world_to_pixel(wcs_in, pixel_to_world(wcs_out, xy)), shape)

    @property
    def nodes(self) -> Vector:
        return _nodes(self.shape).reshape(-1, 2)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> tuple[Vector, Vector]:
        u, v = np.asarray(x, float) / GRID_STEP, np.asarray(y, float) / GRID_STEP
        i = np.clip(u.astype(int), 0, self.grid.shape[1] - 2)
        j = np.clip(v.astype(int), 0, self.grid.shape[0] - 2)
        u, v, grid = (u - i)[..., None], (v - j)[..., None], self.grid
        mapped = (grid[j, i] * (1 - u) + grid[j, i + 1] * u) * (1 - v)
        mapped += (grid[j + 1, i] * (1 - u) + grid[j + 1, i + 1] * u) * v
        return mapped[..., 0], mapped[..., 1]

    def points(self, xy: Vector) -> Vector:
        return np.column_stack(self(*xy.T))

    @cached_property
    def backwards(self) -> Callable[[Vector], Vector]:
        """The way back, for any (N, 2) points."""
        return least_squares(self.grid.reshape(-1, 2), self.nodes, min(5, min(self.grid.shape[:2]) - 1))

    def inverse(self, shape: tuple[int, int]) -> Mapping:
        """The way back, for the other image, whose shape this is."""
        return Mapping.from_function(self.backwards, shape)

    @property
    def area(self) -> float:
        """How many of the other image's pixels one pixel covers."""
        across, down = np.diff(self.grid, axis=1)[:-1], np.diff(self.grid, axis=0)[:, :-1]
        return float(np.median(np.abs(across[..., 0] * down[..., 1] - across[..., 1] * down[..., 0]))) / GRID_STEP**2


def pixel_to_world(wcs: WCS, xy: Vector) -> Vector:
    """(N, 2) pixels to (N, 2) ICRS right ascension and declination."""
    if not len(xy):
        return np.empty((0, 2))
    if _is_plain_equatorial(wcs):
        return wcs.all_pix2world(xy, 0)
    sky = wcs.pixel_to_world(*xy.T).icrs
    return np.column_stack([sky.ra.deg, sky.dec.deg])


def world_to_pixel(wcs: WCS, radec: Vector) -> Vector:
    with np.errstate(all="ignore"):
        if not _is_plain_equatorial(wcs):
            from astropy.coordinates import SkyCoord

            return np.column_stack(wcs.world_to_pixel(SkyCoord(*radec.T, unit="deg")))
        return wcs.all_world2pix(radec, 0, quiet=True) if wcs.has_distortion else wcs.wcs_world2pix(radec, 0)


def _is_plain_equatorial(wcs: WCS) -> bool:
    """J2000 is taken for ICRS: they differ by 0.03 arcseconds, and converting costs a slow import."""
    frame, equinox = wcs.wcs.radesys, wcs.wcs.equinox
    return wcs.wcs.ctype[0].startswith("RA") and (frame == "ICRS" or (frame != "FK4" and not abs(equinox - 2000) > 0))


def lanczos_table(lobes: int, width: int) -> Image:
    """Weights for each of PHASES + 1 offsets from 0 to 1, for `width` pixels starting `lobes - 1` to the left.

    They are corrected to keep a source's flux and centre, which plain Lanczos weights move by up to 0.02 pixels.
    """
    distance = np.arange(width) - (lobes - 1) - np.linspace(0, 1, PHASES + 1)[:, None]
    window = np.where(np.abs(distance) < lobes, np.sinc(distance / lobes), 0)
    weights = np.sinc(distance) * window
    spread = np.stack([window**2, window**2 * distance], axis=1)
    moments = np.stack([np.ones_like(distance), distance], axis=1)
    missing = np.array([1.0, 0.0]) - np.einsum("pmw,pw->pm", moments, weights)
    amounts = np.linalg.solve(moments @ spread.transpose(0, 2, 1), missing[..., None])
    return (weights + (amounts * spread).sum(axis=1)).astype(np.float32)


_LANCZOS3 = lanczos_table(3, LANES)


@intrinsic
def _weighted_block(_context: Any, data: Any, start: Any, stride: Any, table: Any, across: Any, down: Any) -> Any:
    """The sum over a block of TAPS rows of LANES pixels, weighted by two rows of the table.

    Spelled out as vector operations, which numba does not find for so short a loop; it is three times faster.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pixels, weights = (context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 3))
        vector, index, fast = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32), ("fast",)

        def load(base: Any, offset: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(base, [offset]), vector.as_pointer()), align=4)

        def pick(values: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(values, values, ir.Constant(ir.VectorType(index, len(lanes)), lanes))

        offset, column_weights, total = arguments[1], load(weights, arguments[5]), None
        for row in range(TAPS):
            term = builder.fmul(load(pixels, offset), pick(column_weights, [row] * LANES), flags=fast)
            total = term if total is None else builder.fadd(total, term, flags=fast)
            offset = builder.add(offset, arguments[2])
        total = builder.fmul(total, load(weights, arguments[4]), flags=fast)
        for half in (4, 2, 1):
            lanes = list(range(2 * half))
            total = builder.fadd(pick(total, lanes[:half]), pick(total, lanes[half:]), flags=fast)
        return builder.extract_element(total, index(0))

    return types.float32(data, types.intp, types.intp, table, types.intp, types.intp), generate


@jit
def _warp_rows(
    data: Image, mask: Mask, grid: Vector, table: Image, out: Image, out_mask: Mask, gain: float, start: int, stop: int
) -> None:
    (height, width), columns, factor = data.shape, out.shape[1], np.float32(gain)
    flat_mask = mask.reshape(-1)
    unit, half = 1 << 32, 1 << 31  # positions are fixed-point numbers with 32 bits of fraction
    for y in range(start, stop):
        node, v = y // GRID_STEP, y % GRID_STEP / GRID_STEP
        line = (grid[node] * (1 - v) + grid[node + 1] * v) * unit
        row, bits = out[y], out_mask[y]
        for cell in range((columns - 1) // GRID_STEP + 1):
            at_x, at_y = np.int64(line[cell, 0]), np.int64(line[cell, 1])
            step_x = np.int64((line[cell + 1, 0] - line[cell, 0]) / GRID_STEP)
            step_y = np.int64((line[cell + 1, 1] - line[cell, 1]) / GRID_STEP)
            for x in range(np.uint64(cell * GRID_STEP), np.uint64(min((cell + 1) * GRID_STEP, columns))):
                left, top = (at_x >> 32) - 2, (at_y >> 32) - 2
                near_x, near_y = (at_x + half) >> 32, (at_y + half) >> 32
                across = (((at_x & (unit - 1)) * PHASES + half) >> 32) * LANES
                down = (((at_y & (unit - 1)) * PHASES + half) >> 32) * LANES
                at_x += step_x
                at_y += step_y
                if 0 <= left <= width - LANES and 0 <= top <= height - TAPS:
                    row[x] = factor * _weighted_block(data, top * width + left, width, table, across, down)  # type: ignore[call-arg]
                    bits[x] = flat_mask[np.uint64(near_y * width + near_x)]
                elif 0 <= near_x < width and 0 <= near_y < height:
                    total = np.float32(0)
                    for j in range(TAPS):
                        for i in range(TAPS):
                            value = data[min(max(top + j, 0), height - 1), min(max(left + i, 0), width - 1)]
                            total += value * table[down // LANES, j] * table[across // LANES, i]
                    row[x], bits[x] = factor * total, mask[near_y, near_x]
                else:
                    row[x], bits[x] = 0, _NO_DATA


def warp(data: Image, mask: Mask, mapping: Mapping, *, threads: int = 1) -> tuple[Image, Mask]:
    """Lanczos-3 resampling that keeps total flux. The mask is that of the nearest pixel, and NO_DATA outside.

    `data` must be finite, and less its sky.
    """
    data, mask = np.ascontiguousarray(data, np.float32), np.ascontiguousarray(mask, np.uint16)
    out, out_mask, area = np.empty(mapping.shape, np.float32), np.empty(mapping.shape, np.uint16), mapping.area
    over_rows(
        lambda a, b: _warp_rows(data, mask, mapping.grid, _LANCZOS3, out, out_mask, area, a, b), len(out), threads
    )
    return out, out_mask


def warp_nearest(plane: Image, mapping: Mapping, *, threads: int = 1) -> Image:
    """The value of the nearest pixel, unscaled, and zero outside. For a variance or a weight, which must be finite."""
    table = np.zeros_like(_LANCZOS3)
    table[: PHASES // 2, 2] = table[PHASES // 2 :, 3] = 1
    plane, mask = np.ascontiguousarray(plane, np.float32), np.zeros(plane.shape, np.uint16)
    out, out_mask = np.empty(mapping.shape, np.float32), np.empty(mapping.shape, np.uint16)
    over_rows(lambda a, b: _warp_rows(plane, mask, mapping.grid, table, out, out_mask, 1.0, a, b), len(out), threads)
    return out
