"""A light curve as a picture: magnitudes with upper limits above, fluxes below."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from matplotlib.figure import Figure

from skydiff.objects.point import AB_MICROJANSKY, LIMIT_SIGMA, Point

COLOURS = {
    "u": "#7b3294",
    "b": "#0072b2",
    "g": "#009e73",
    "v": "#56b4e9",
    "r": "#d55e00",
    "i": "#e69f00",
    "z": "#555555",
}


def plot_lightcurve(points: Sequence[Point], file: Path | IO[bytes], *, title: str = "", format: str = "png") -> None:
    timed, calibrated = (all(getattr(p, key) is not None for p in points) for key in ("mjd", "zero_point"))
    start = int(min((p.mjd or 0 for p in points), default=0))
    times = [(p.mjd or 0) - start if timed else number for number, p in enumerate(points, 1)]
    figure = Figure(figsize=(8, 6 if calibrated else 4), layout="constrained")
    *upper, lower = figure.subplots(1 + calibrated, sharex=True, squeeze=False)[:, 0]
    for number, band in enumerate(sorted({p.filter for p in points})):
        colour = COLOURS.get(band[:1].lower(), f"C{number}")
        for good in (True, False):
            chosen = [(t, p) for t, p in zip(times, points, strict=True) if (p.filter, p.is_good) == (band, good)]
            style = {"color": colour, "markerfacecolor": colour if good else "white", "markersize": 5, "linestyle": ""}
            units = [10 ** (0.4 * (AB_MICROJANSKY - (p.zero_point or 0))) if calibrated else 1 for _, p in chosen]
            fluxes = [
                (t, p.flux * u, (p.flux_err or 0) * u)
                for (t, p), u in zip(chosen, units, strict=True)
                if p.flux is not None
            ]
            if fluxes:
                label = f"{band or 'no filter'}{'' if good else ', poor subtraction'}".replace("$", r"\$")
                lower.errorbar(*zip(*fluxes, strict=True), marker="o", label=label, **style)
            for axes in upper:
                if seen := [(t, p.mag, p.mag_err) for t, p in chosen if p.mag is not None]:
                    axes.errorbar(*zip(*seen, strict=True), marker="o", **style)
                if limits := [(t, p.limit_mag) for t, p in chosen if p.mag is None and p.limit_mag is not None]:
                    axes.plot(*zip(*limits, strict=True), marker="v", alpha=0.5, **style)
    for axes in upper:
        axes.invert_yaxis()
        axes.set_ylabel(f"magnitude (▼ {LIMIT_SIGMA:g}-sigma limit)")
    lower.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    lower.set_ylabel(f"flux less the reference's ({'µJy' if calibrated else 'counts'})")
    lower.set_xlabel(f"MJD - {start} (UTC)" if timed else "image")
    if any(p.filter or not p.is_good for p in points if p.flux is not None):
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(file, format=format, dpi=110)
