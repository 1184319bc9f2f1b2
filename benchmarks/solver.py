"""How often, how well and how fast CCDs are solved: `python -m benchmarks.solver [--ccds 500]`."""

import argparse
import time
from typing import Any

import numpy as np

from benchmarks.solver_scenes import Scene, make_scene
from skydiff.astrometry.growth import total_fluxes
from skydiff.astrometry.neighbours import nearest
from skydiff.astrometry.solver import SolveError
from skydiff.astrometry.wcs import pixel_grid
from skydiff.console import print_table, progress
from skydiff.imaging.measure import Measured, measure
from skydiff.solve.image import AstrometrySettings, Calibrated, calibrate

OWN_SOLVER = AstrometrySettings(solve_field_s=0)
DENSITIES = {"nearly empty": (5, 30), "sparse": (30, 300), "usual": (300, 3000), "crowded": (3000, 20_000)}
FWHM_PX = (1.8, 4.0)
WRONG_MAS = 5000.0


def draw(seed: int, shape: tuple[int, int], fwhm_px: tuple[float, float] = FWHM_PX) -> tuple[str, Scene]:
    rng = np.random.default_rng(seed)
    kind = list(DENSITIES)[seed % 4]
    anywhere = rng.uniform(0, 360), np.degrees(np.arcsin(rng.uniform(-1, 1)))
    on_zero = rng.uniform(-0.2, 0.2) % 360, rng.uniform(-60, 60)
    on_pole = rng.uniform(0, 360), rng.choice([-1, 1]) * min(90, rng.uniform(89.6, 90.1))
    return kind, make_scene(
        seed,
        centre=(anywhere, anywhere, anywhere, on_zero, on_pole)[seed % 5],
        off_deg=0.5 * rng.random() ** 0.5,
        shape=shape,
        stars_per_mpx=np.exp(rng.uniform(*np.log(DENSITIES[kind]))),
        fwhm_px=rng.uniform(*fwhm_px),
        beta=rng.uniform(2.5, 5),
        distortion_px=rng.uniform(0, 4),
        bright_stars=int(rng.integers(0, 3)),
        streaks=int(rng.random() < 0.2),
        hot_pixels=50,
        bad_columns=1,
        bleeds=True,
    )


def bright_star_errors(scene: Scene, measured: Measured, result: Calibrated) -> tuple[float, float]:
    """The median errors in mas and mmag of unsaturated stars above S/N 100, as measured and calibrated."""
    stars, truth = measured.sources[measured.sources.is_star & (measured.sources.snr > 100)][:200], scene.pair.stars
    true_xy = np.column_stack([truth["x"], truth["y"]])
    index, _ = nearest(stars.xy, true_xy, 1.0)
    stars, index = stars[index >= 0], index[index >= 0]
    if len(stars) < 3 or result.zero_point is None:
        return np.nan, np.nan
    noise = measured.noise.at(stars.x, stars.y)
    flux = total_fluxes(measured.data, measured.mask, stars.xy, stars.fwhm, noise, measured.gain).total
    mag = result.zero_point.at(stars.xy) - 2.5 * np.log10(flux)
    offsets = scene.errors_mas(result.solution.wcs, stars.xy, true_xy[index])
    return float(np.median(offsets)), 1000 * float(np.nanmedian(np.abs(mag - truth["mag"].data[index])))


def trial(scene: Scene) -> dict[str, Any]:
    start = time.process_time()
    measured = measure(scene.exposure)
    middle = time.process_time()
    try:
        result = calibrate(measured, scene.catalog, [scene.hint], settings=OWN_SOLVER)
    except SolveError as error:
        return {"failure": str(error)}
    seconds = time.process_time() - middle
    errors = scene.errors_mas(result.solution.wcs, pixel_grid(measured.shape))
    star_mas, star_mmag = bright_star_errors(scene, measured, result)
    return {
        "wrong": errors.max() > WRONG_MAS,
        "map mas": np.sqrt(np.mean(errors**2)),
        "star mas": star_mas,
        "zero point mmag": 1000 * abs(result.zero_point.mean - scene.zero_point) if result.zero_point else np.nan,
        "star mmag": star_mmag,
        "solve s": seconds,
        "measure s": middle - start,
    }


def summarise(kind: str, trials: list[dict[str, Any]]) -> dict[str, Any]:
    solved = [one for one in trials if "failure" not in one]
    row = {"field": kind, "solved": f"{len(solved)}/{len(trials)}", "wrong": sum(one["wrong"] for one in solved)}
    for name in ("map mas", "star mas", "zero point mmag", "star mmag", "solve s", "measure s"):
        middle, high = np.nanpercentile([one[name] for one in solved], [50, 90])
        row[name] = f"{middle:.3f}, {high:.3f}" if name.endswith(" s") else f"{middle:.1f}, {high:.1f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ccds", type=int, default=500)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 2048), metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--seed", type=int, default=20_000)
    parser.add_argument("--fwhm-px", type=float, nargs=2, default=FWHM_PX, metavar=("LEAST", "MOST"))
    parser.add_argument("--only", choices=DENSITIES, help="just the CCDs of one kind of field")
    args = parser.parse_args()
    trial(draw(2, (512, 512))[1])  # loads the compiled code
    trials: dict[str, list[dict[str, Any]]] = {kind: [] for kind in DENSITIES}
    for number in progress(range(args.ccds), "Solving"):
        if args.only not in (None, list(DENSITIES)[(args.seed + number) % 4]):
            continue
        kind, scene = draw(args.seed + number, tuple(args.shape), args.fwhm_px)
        trials[kind].append(outcome := trial(scene))
        if "failure" in outcome or outcome["wrong"]:
            print(f"seed {args.seed + number} ({kind}): {outcome}", flush=True)
    trials["all"] = [one for group in trials.values() for one in group]
    print_table(
        [summarise(*group) for group in trials.items() if group[1]], title="Median and 90th percentile over CCDs"
    )


if __name__ == "__main__":
    main()
