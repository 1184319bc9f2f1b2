"""How significant a detection must be, from a budget of peaks of pure noise."""

from dataclasses import dataclass

import numpy as np

from skydiff.imaging.difference import Difference
from skydiff.imaging.exposure import Image, Vector
from skydiff.imaging.psf import Psf
from skydiff.imaging.robust import robust_sigma
from skydiff.imaging.stamps import cut, node_grid

# The positive noise peaks allowed in a million pixels: on empty sky, and on galaxies and stars. These cover little
# of the sky and hold many of the transients, so their share of the budget buys a lower threshold.
SKY_PEAKS_PER_MPX, HOST_PEAKS_PER_MPX = 0.15, 0.06
LEAST_ON_SKY, LEAST_ON_HOST = 5.0, 4.7
# A crowded field has more that can change, so its hosts keep this much of their advantage, in sigma.
HOST_ALLOWANCE = 0.3
# A host is where the reference is this many sigma of one pixel of the difference.
HOST_LIGHT = 0.35


def _light(reference: Image, x: Vector, y: Vector) -> Image:
    return cut(reference, x, y, 3).mean(axis=(1, 2))


@dataclass(frozen=True)
class Thresholds:
    sky: float
    host: float  # for a source that brightens
    host_light: float = np.inf

    def at(self, reference: Image, x: Vector, y: Vector, sign: Vector) -> Vector:
        return np.where((sign > 0) & (_light(reference, x, y) > self.host_light), self.host, self.sky)


def _level(psf: Psf, peaks_per_mpx: float) -> float:
    """The significance that white noise, filtered with this PSF, reaches so often."""
    power = np.abs(np.fft.fft2(psf.terms[0])) ** 2
    kx, ky = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(len(power))] * 2)
    xx, yy, xy = (np.average(k, weights=power) for k in (kx * kx, ky * ky, kx * ky))
    density, level = 1e6 * np.sqrt(xx * yy - xy**2) / (2 * np.pi) ** 1.5, 5.0
    for _ in range(4):
        level = float(np.sqrt(2 * np.log(max(density * level / peaks_per_mpx, 1.0))))
    return level


def choose_thresholds(difference: Difference) -> Thresholds:
    d = difference
    light = _light(d.reference, *node_grid(d.psf.shape, 70))
    host_light = max(HOST_LIGHT * float(np.sqrt(np.median(d.variance[::32, ::32]))), 4 * robust_sigma(light))
    sky = max(_level(d.psf, SKY_PEAKS_PER_MPX), LEAST_ON_SKY)
    host = _level(d.psf, HOST_PEAKS_PER_MPX / max(float((light > host_light).mean()), 1e-3))
    return Thresholds(sky, max(min(host, sky - HOST_ALLOWANCE), LEAST_ON_HOST), host_light)
