"""Trains a model, and sets its threshold on examples that it has not seen."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from skydiff.cli import default_threads
from skydiff.console import progress
from skydiff.errors import SkydiffError
from skydiff.realbogus import Model
from skydiff.realbogus.features import FEATURES
from skydiff.realbogus.forest import export, grow, with_threshold
from skydiff.training.detections import simulated_examples
from skydiff.training.evaluation import MIN_SNR, Evaluation, evaluate
from skydiff.training.examples import Examples
from skydiff.training.foreign import foreign_examples

HELD_OUT = 4  # one image in this many sets the threshold
_FOREIGN_PER_SKY = 2


def simulate(make: Callable[[int, int], Examples | None], seed: int, count: int, what: str) -> list[Examples]:
    """One set of examples for each sky. The result does not depend on the number of threads."""
    pool = ThreadPoolExecutor(default_threads(8))
    try:
        made = pool.map(lambda number: make(seed, number), range(count))
        return [examples for examples in progress(made, what, total=count) if examples is not None]
    finally:
        pool.shutdown(cancel_futures=True)


def _learnable(examples: Examples) -> Examples:
    """Without what may be plain noise, which would teach the forest to refuse faint sources."""
    clear = examples.real | (examples.snr > MIN_SNR) | (examples.features[:, FEATURES.index("snr")] > 1.5 * MIN_SNR)
    return examples[clear & np.isnan(examples.ruled)]


def _hold_out(parts: Sequence[Examples]) -> tuple[list[Examples], list[Examples]]:
    """Whole images are held out where there are enough, since one image's detections resemble each other."""
    if len(parts) >= HELD_OUT:
        return [part for n, part in enumerate(parts) if n % HELD_OUT], list(parts[::HELD_OUT])
    held = [(part, np.arange(len(part)) % HELD_OUT == 0) for part in parts]
    return [part[~rows] for part, rows in held], [part[rows] for part, rows in held]


def train(
    *, skies: int, seed: int = 0, local: Sequence[Examples] = (), marked: Examples | None = None, label: str = "forest"
) -> tuple[Model, Evaluation]:
    """Train on `skies` simulated pairs, on the examples of each of a user's own images, and on scanners' marks.

    Together the last two weigh as much as the simulated ones, up to twenty times each.
    """
    simulated, simulated_test = _hold_out(simulate(simulated_examples, seed, skies, "Subtracting simulated skies"))
    simulated += simulate(foreign_examples, seed, _FOREIGN_PER_SKY * skies, "Imitating other pipelines")
    own, own_test = _hold_out(local)
    marks, marks_test = _hold_out([marked] if marked else [])
    parts = [_learnable(part) for part in simulated + own + marks]
    if not parts or len(set((examples := Examples.join(parts)).real)) < 2:
        raise SkydiffError("training needs both real and bogus detections: give more images or --skies")
    first_own = sum(len(part) for part in parts[: len(simulated)])
    weight = np.ones(len(examples))
    weight[first_own:] = np.clip(first_own / max(len(examples) - first_own, 1), 1, 20)
    model = export(grow(examples.features, examples.real, weight, seed=seed), label=label)
    evaluation = evaluate(model, Examples.join(simulated_test + own_test + marks_test))
    return with_threshold(model, evaluation.working_threshold), evaluation
