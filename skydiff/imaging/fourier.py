"""Real 2-D transforms over the last two axes, in the precision of their input.

They are numpy's, since importing scipy.fft takes as long as half a small subtraction. numpy keeps single precision,
which is four times faster, only in a transform that it scales, so `forward` and `backward` are the unitary pair.
"""

import math
from functools import cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from skydiff.imaging.exposure import Image

type Spectrum = NDArray[np.complex64]


@cache
def fast_length(least: int) -> int:
    """The next length with no prime factor above five."""
    return next(length for length in count(least) if pow(30, 64, length) == 0)


def forward(image: Image, size: tuple[int, int] | None = None) -> Spectrum:
    """The spectrum of an image, padded with zeros to `size`."""
    if size is not None:
        image = np.pad(image, [(0, 0)] * (image.ndim - 2) + [(0, size[n] - image.shape[n]) for n in (-2, -1)])
    spectrum = np.fft.rfft(image, norm="ortho")
    return np.fft.fft(spectrum, axis=-2, norm="ortho", out=spectrum)


def backward(spectrum: Spectrum, size: tuple[int, int]) -> Image:
    """The image of a spectrum, which is overwritten."""
    return np.fft.irfft(np.fft.ifft(spectrum, axis=-2, norm="ortho", out=spectrum), size[1], norm="ortho")


def transform(stamps: Image, size: tuple[int, int]) -> Spectrum:
    """What convolving with centred stamps multiplies a spectrum by, on a larger grid."""
    half = stamps.shape[-1] // 2
    padded = np.zeros((*stamps.shape[:-2], *size), np.float32)
    offsets = np.arange(-half, half + 1)
    padded[..., offsets[:, None], offsets] = stamps * math.sqrt(math.prod(size))
    return forward(padded)


def centred_stamps(responses: NDArray[np.inexact], size: tuple[int, int], half: int) -> Image:
    """The inverse of `transform`, cut to a half size."""
    offsets = np.arange(-half, half + 1)
    images = np.fft.irfft2(responses, size)
    return np.ascontiguousarray(images[..., offsets[:, None], offsets], np.float32)
