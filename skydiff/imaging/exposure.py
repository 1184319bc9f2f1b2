"""An image, and what is known about it before anything is measured."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.imaging.flags import Flag

if TYPE_CHECKING:
    from astropy.wcs import WCS

ZERO_POINT_CARDS = (
    "MAGZP",
    "MAGZERO",
    "ZEROPT",
    "ZP",
    "ZPT",
    "ZEROPNT",
    "PHOTZP",
    "MAGZPT",
    "IMAGEZPT",
    "L1ZP",
    "ZMAG",
)
SATURATION_CARDS = ("SATURATE", "SATURVAL", "SATLEVEL", "SATURLEV", "MAXLIN")
GAIN_CARDS = ("EGAIN", "GAIN", "CCDGAIN", "GAINA")
# All that say what an image's counts stand for.
COUNT_CARDS = frozenset({*ZERO_POINT_CARDS, *SATURATION_CARDS, *GAIN_CARDS})
UNKNOWN = (0, -99, -999, -9999, 99, 999)

type Image = NDArray[np.float32]
type Mask = NDArray[np.uint16]
type Vector = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True, eq=False)
class Exposure:
    """Pixels are native, contiguous float32, indexed [y, x] from zero. Nothing in skydiff changes them."""

    data: Image
    mask: Mask | None = None  # bits of `Flag`
    variance: Image | None = None  # only its pattern is trusted; its level is measured
    wcs: WCS | None = None
    zero_point: float | None = None  # the magnitude of one count of total flux
    saturation: float | None = None  # in counts, sky included
    gain: float | None = None  # electrons per count, as claimed
    name: str = "image"
    cards: dict[str, Any] = field(default_factory=dict)  # header cards other than structure and WCS

    def __post_init__(self) -> None:
        for name, kind in (("data", np.float32), ("mask", np.uint16), ("variance", np.float32)):
            if (plane := getattr(self, name)) is None:
                continue
            if np.ndim(plane) != 2 or np.shape(plane) != np.shape(self.data):
                raise InputError(f"{self.name}: its {name} has shape {np.shape(plane)}, not that of one 2-D image")
            if name == "mask" and plane.dtype == bool:
                plane = plane * np.uint16(Flag.BAD_PIXEL)
            object.__setattr__(self, name, np.require(plane, kind, ["C", "A", "W", "E"]))


def first_number(cards: Mapping[str, Any], names: Iterable[str]) -> float | None:
    """The first of these cards that holds a number, other than those that writers use for "unknown"."""
    for name in names:
        try:
            if np.isfinite(value := float(cards[name])) and value not in UNKNOWN and cards[name] is not True:
                return value
        except KeyError, ValueError:
            continue
    return None


def with_cards(data: Any, cards: dict[str, Any], **known: Any) -> Exposure:
    """An exposure whose zero point, saturation level and gain are those that its cards give."""
    gain = first_number(cards, GAIN_CARDS)
    return Exposure(
        data=data,
        zero_point=first_number(cards, ZERO_POINT_CARDS),
        saturation=first_number(cards, SATURATION_CARDS),
        gain=gain if gain and gain > 0 else None,
        cards=cards,
        **known,
    )


def as_exposure(image: Any, name: str) -> Exposure:
    """Accept an `Exposure`, an astropy `CCDData`, a masked array or an array."""
    if isinstance(image, Exposure):
        return image
    masked = np.asarray(getattr(image, "mask", None))
    mask = masked != 0 if masked.ndim else None
    if not hasattr(image, "uncertainty"):
        return Exposure(data=np.asarray(image), mask=mask, name=name)
    from astropy.nddata import VarianceUncertainty

    variance = None if image.uncertainty is None else image.uncertainty.represent_as(VarianceUncertainty).array
    cards = {key.upper(): value for key, value in image.meta.items() if isinstance(value, str | int | float)}
    wcs = image.wcs if image.wcs is not None and image.wcs.has_celestial else None
    return with_cards(image.data, cards, mask=mask, variance=variance, wcs=wcs, name=name)
