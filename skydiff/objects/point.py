"""One point of a light curve."""

import math
from dataclasses import dataclass
from typing import Any

DETECTION_SIGMA, LIMIT_SIGMA = 3.0, 5.0
AB_MICROJANSKY = 23.9


@dataclass(frozen=True, kw_only=True)
class Point:
    """The change since the reference, in its counts. What is not known is None."""

    mjd: float | None  # the exposure's middle, in UTC
    filter: str
    flux: float | None = None
    flux_err: float | None = None
    null_err: float | None = None  # the error had nothing changed here
    zero_point: float | None = None
    flags: int = 0
    is_good: bool = True  # whether the subtraction was
    source: str = ""
    subtraction_id: int | None = None
    reference: str = ""  # fluxes against different references differ by a constant
    recorded_limit_mag: float | None = None  # of the whole image, where its pixels are gone

    @property
    def snr(self) -> float | None:
        return self.flux / self.flux_err if self.flux is not None and self.flux_err else None

    @property
    def detected(self) -> bool:
        return abs(self.snr or 0) >= DETECTION_SIGMA

    def _magnitude(self, flux: float | None) -> float | None:
        return None if self.zero_point is None or not flux or flux < 0 else self.zero_point - 2.5 * math.log10(flux)

    @property
    def mag(self) -> float | None:
        return self._magnitude(self.flux) if self.detected else None

    @property
    def mag_err(self) -> float | None:
        return None if self.mag is None or not self.snr else 2.5 / math.log(10) / self.snr

    @property
    def limit_mag(self) -> float | None:
        return self.recorded_limit_mag or self._magnitude(LIMIT_SIGMA * (self.null_err or self.flux_err or 0))

    def as_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COLUMNS}


COLUMNS = (
    "mjd", "filter", "flux", "flux_err", "snr", "detected", "mag", "mag_err", "limit_mag", "zero_point", "flags",
    "is_good", "reference", "source",
)  # fmt: skip
