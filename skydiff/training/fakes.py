"""An image's completeness and flux accuracy, from fakes that go through the unchanged subtraction.

The fakes are put on a copy, and only figures come back, so no fake can become a candidate or an alert.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skydiff.console import progress
from skydiff.errors import SkydiffError
from skydiff.imaging.exposure import Vector
from skydiff.imaging.robust import robust_sigma
from skydiff.realbogus import Model
from skydiff.simulate.populations import counts, stream
from skydiff.subtraction import Reference, Settings, Subtraction, subtract
from skydiff.training.injection import inject, place, recover

FORMAT_VERSION = 1
BRIGHTER_MAG, FAINTER_MAG = 3.0, 1.0  # the fakes' range about the image's 5-sigma limit
BIN_MAG = 0.5
PIXELS_PER_FAKE = 4000  # any denser, and the fakes would sway the kernel and the sky
MAX_PASSES = 50


def measure_completeness(
    science: Any,
    reference: Reference,
    *,
    subtraction: Subtraction | None = None,
    settings: Settings | None = None,
    model: Model | None = None,
    count: int = 200,
    seed: int = 0,
    threads: int = 1,
    show_progress: bool = False,
) -> dict[str, Any]:
    """A report fit for JSON. `subtraction` is the pair's own, if it is at hand.

    Without a zero point, magnitudes are those of the reference's counts. A small image is subtracted several times.
    """
    options: dict[str, Any] = {"settings": settings, "model": model, "threads": threads}
    plain = subtraction or subtract(science, reference, **options)
    if plain.match is None:
        raise SkydiffError("fakes need a single science image, not a stack")
    rng, zero_point = stream(seed, "fakes"), plain.difference.zero_point or 0.0
    limit = zero_point - 2.5 * math.log10(plain.summary["limiting_flux"])
    room = max(1, plain.difference.data.size // PIXELS_PER_FAKE)
    wanted = rng.permutation(np.linspace(limit - BRIGHTER_MAG, limit + FAINTER_MAG, min(count, room * MAX_PASSES)))
    passes, batches = [], np.array_split(wanted, math.ceil(len(wanted) / room))
    for mags in progress(batches, "Subtracting with fakes") if show_progress else batches:
        fakes = place(plain, reference, counts(mags, zero_point), rng)
        result = subtract(inject(plain.match, fakes, rng), reference, **options)
        rows = recover(fakes, result)
        measured = (np.append(result.columns[name], 0)[rows] for name in ("is_real", "flux", "flux_err"))
        passes.append(np.array([fakes.flux, fakes.kind != "hostless", *measured]))
    true, on_host, found, flux, flux_err = np.hstack(passes)
    if not len(true):
        raise SkydiffError(f"{plain.match.science.exposure.name}: there is no room for a fake")
    on_host, found, mag = on_host > 0, found > 0, zero_point - 2.5 * np.log10(true)

    # Well above the limit, so that being detected does not favour the fakes that noise made brighter.
    strong, clear = (found & (true > snr / 5 * plain.summary["limiting_flux"]) for snr in (20, 10))
    return {
        "version": FORMAT_VERSION,
        "injected": len(mag),
        "recovered": int(found.sum()),
        "on_host": int(on_host.sum()),
        "zero_point": plain.difference.zero_point,
        "limiting_mag": round(limit, 3),
        "mag_50": half_point(mag, found),
        "mag_50_on_host": half_point(mag[on_host], found[on_host]),
        "mag_50_off_host": half_point(mag[~on_host], found[~on_host]),
        "flux_bias": round(float(np.median(flux[strong] / true[strong])) - 1, 4) if strong.sum() >= 5 else None,
        "pull_width": round(robust_sigma((flux - true)[clear] / flux_err[clear]), 3) if clear.sum() >= 10 else None,
        "bins": _bins(mag, found, on_host),
        "real_bogus_model": plain.summary["real_bogus_model"],
    }


def half_point(mag: Vector, found: NDArray[np.bool_]) -> float | None:
    """Where the likeliest logistic curve passes 50%; None if the fakes do not show it."""
    if len(mag) < 10 or found.all() or not found.any():
        return None
    best, likeliest = None, -np.inf
    middle = np.linspace(mag.min(), mag.max(), 201)
    steps, step = np.unique(mag.round(2), return_inverse=True)
    seen, lost = np.bincount(step, found), np.bincount(step, ~found)
    for width in 0.06, 0.1, 0.15, 0.25, 0.4:
        fall = 1 / (1 + np.exp(np.clip((steps - middle[:, None]) / width, -30, 30)))
        for plateau in 0.995, 0.97, 0.93, 0.85, 0.75, 0.6, 0.45:  # masks and blends cost bright sources too
            chance = 0.002 + plateau * fall
            score = np.log(chance) @ seen + np.log1p(-chance) @ lost
            if score.max() > likeliest:
                likeliest, at = score.max(), int(score.argmax())
                shown = plateau > 0.5 and 0 < at < len(middle) - 1
                best = round(float(middle[at]) + width * math.log(2 * plateau - 1), 3) if shown else None
    return best


def _bins(mag: Vector, found: NDArray[np.bool_], on_host: NDArray[np.bool_]) -> list[dict[str, Any]]:
    def share(rows: NDArray[np.bool_]) -> float | None:
        return round(float(found[rows].mean()), 3) if rows.any() else None

    centres, bins = (np.floor(mag / BIN_MAG) + 0.5) * BIN_MAG, []
    for centre in np.unique(centres):
        rows = centres == centre
        shares = {"completeness": share(rows), "on_host": share(rows & on_host), "off_host": share(rows & ~on_host)}
        bins.append({"mag": float(centre), "injected": int(rows.sum())} | shares)
    return bins
