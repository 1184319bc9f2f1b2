"""Real/bogus on skies that it was not trained on, and on real alerts and stamps.

python benchmarks/realbogus.py [--skies 80] [--plot docs/images/realbogus-roc.png]
Real data come from the folder in SKYDIFF_TEST_DATA.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from skydiff.console import print_table
from skydiff.realbogus import Model, load_model
from skydiff.simulate import simulate_pair
from skydiff.subtraction import subtract
from skydiff.training.detections import label_detections, simulated_examples
from skydiff.training.evaluation import evaluate, plot_roc
from skydiff.training.examples import Examples
from skydiff.training.foreign import foreign_examples
from skydiff.training.recipe import simulate
from tests.realbogus.real_stamps import hits_supernovae, ztf_asteroids

SEED = 7_000_001  # training uses 0


def survey_examples(seed: int, number: int) -> Examples:
    """A night at a survey like iPTF: ordinary seeing, plain or crowded, with every kind of artifact."""
    rng = np.random.default_rng([seed, number])
    pair = simulate_pair(
        seed + number, fwhm_px=rng.uniform(1.7, 3.2), stars_per_mpx=15000 if number % 4 == 0 else 900,
        galaxies_per_mpx=100, transients=60, nuclear=20, variables=20, vanished=5, bright_stars=1, bleeds=True,
        halos=True, ghosts=2, streaks=number % 2, bad_columns=1, hot_pixels=10, moved_stars=6,
    )  # fmt: skip
    return label_detections(pair, subtract(pair.science, pair.reference), rng)


def real_data(model: Model, data: Path) -> None:
    hits, names, plain_snr = hits_supernovae(data)
    passed = model.score(hits) >= model.threshold
    groups = {
        "ZTF asteroids": model.score(ztf_asteroids(data)) >= model.threshold,
        "HiTS stamps, S/N above 6 in the survey's light curve": passed,
        "HiTS stamps, S/N above 6 in the plain difference too": passed[plain_snr > 6],
        "HiTS supernovae, at one such epoch or more": np.array([passed[names == n].any() for n in np.unique(names)]),
    }
    print_table([{"sample": name, "count": len(p), "real": f"{p.mean():.1%}"} for name, p in groups.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skies", type=int, default=80, help="of each family; half as many of the survey's")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    model, evaluations = load_model(), {}
    print(f"{model.name}, threshold {model.threshold}")
    for name, make, count in (
        ("Survey nights", survey_examples, args.skies // 2),
        ("Hard skies", simulated_examples, args.skies),
        ("Cutouts alone", foreign_examples, args.skies),
    ):
        examples = Examples.join(simulate(make, SEED, count, name))
        evaluations[name] = evaluation = evaluate(model, examples)
        print_table(evaluation.by_kind(), title=f"{name}, at 1% false positives")
        rates = [evaluation.rates(threshold) for threshold in (evaluation.threshold, model.threshold)]
        print_table([{key: round(value, 4) for key, value in row.items()} for row in rates])
        alone = evaluate(model, examples[np.isnan(examples.ruled)])
        print(f"Less the detections scored by rule: {alone.rates(alone.threshold)['missed']:.2%} missed")
        faint = examples[examples.real & (examples.snr > 5) & (examples.snr <= 6)]
        print(f"Real, S/N 5 to 6: {np.mean(model.score_features(faint.features) >= model.threshold):.1%} pass\n")
    if args.plot:
        plot_roc(evaluations, args.plot)
    if data := os.environ.get("SKYDIFF_TEST_DATA"):
        real_data(model, Path(data))


if __name__ == "__main__":
    main()
