"""`skydiff realbogus`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from skydiff.cli import add_json_option, report, whole_number
from skydiff.errors import InputError, SkydiffError

if TYPE_CHECKING:
    from skydiff.imaging.exposure import Exposure
    from skydiff.realbogus import Model
    from skydiff.subtraction import Reference
    from skydiff.training.evaluation import Evaluation
    from skydiff.training.examples import Examples

TRAINING_SKIES, EVALUATION_SKIES = 280, 100


def _add_sources(parser: argparse.ArgumentParser, skies_help: str, seed: int) -> None:
    parser.add_argument("science", nargs="*", metavar="SCI", help="your own images, on which fakes are put")
    parser.add_argument("--ref", help="the reference of those images")
    parser.add_argument("--site", help="also use this site's newest images and its scanners' marks")
    parser.add_argument(
        "--ccds", type=whole_number(0, 1000), default=12, help="how many of the site's (default: %(default)s)"
    )
    parser.add_argument("--skies", type=whole_number(0, 10_000), help=skies_help)
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=seed, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="ROC.png", help="draw the ROC curve")
    add_json_option(parser)


def realbogus(parser: argparse.ArgumentParser) -> None:
    """Train and test the real/bogus forest, and measure completeness with fakes"""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    train = actions.add_parser("train", help="train a model on simulated skies and on your own images")
    _add_sources(train, f"simulated pairs to learn from (default: {TRAINING_SKIES})", seed=0)
    train.add_argument("-o", "--output", type=Path, default=Path("realbogus.onnx"), help="default: %(default)s")
    train.set_defaults(run=_train)

    evaluate = actions.add_parser(
        "evaluate", help="draw a model's ROC curve; find the threshold at 1%% false positives"
    )
    _add_sources(
        evaluate, f"simulated pairs to test on (default: {EVALUATION_SKIES}, or 0 with your own images)", seed=1
    )
    evaluate.add_argument("--model", type=Path, help="default: the one that ships with skydiff")
    evaluate.add_argument("-o", "--output", type=Path, help="write the model here, with the threshold that was found")
    evaluate.set_defaults(run=_evaluate, plot=Path("roc.png"))

    fakes = actions.add_parser("fakes", help="an image's completeness, 50%% magnitude, flux bias and pull width")
    fakes.add_argument("science", metavar="SCI")
    fakes.add_argument("--ref", required=True, help="the reference image")
    fakes.add_argument("--count", type=whole_number(10, 100_000), default=1000, help="default: %(default)s")
    fakes.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0)
    fakes.add_argument("--model", type=Path, help="default: the one that ships with skydiff")
    add_json_option(fakes)
    fakes.set_defaults(run=_fakes)


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse now what would fail, or replace an image, after minutes of work."""
    import os

    from skydiff.io.atomic import make_folder

    for path, suffix in (args.output, ".onnx"), (args.plot, ".png"):
        if path is not None:
            if path.suffix.lower() != suffix or path.is_dir():
                raise InputError(f"{path}: name a file that ends in {suffix}")
            make_folder(path.parent)
            if not os.access(path.parent, os.W_OK):
                raise InputError(f"{path.parent}: cannot write in this folder")


def _pairs(args: argparse.Namespace) -> Iterator[tuple[Exposure, Reference]]:
    from skydiff.io.images import read_exposure
    from skydiff.site import Site
    from skydiff.subtraction import Reference
    from skydiff.training.marks import site_pairs

    if args.science:
        reference = Reference(read_exposure(args.ref))
        yield from ((read_exposure(path), reference) for path in args.science)
    if args.site:
        yield from site_pairs(Site.find(args.site), args.ccds)


def _local_examples(args: argparse.Namespace) -> tuple[list[Examples], Examples | None]:
    """One set for each of the user's images that can be subtracted, and one of the marks."""
    from skydiff.console import progress
    from skydiff.simulate.populations import stream
    from skydiff.site import Site
    from skydiff.training.detections import injected_examples
    from skydiff.training.marks import marked_examples

    if bool(args.science) != bool(args.ref):
        raise InputError("give science images and --ref together")
    parts, most = [], len(args.science) + (args.ccds if args.site else 0)
    for number, (science, reference) in enumerate(progress(_pairs(args), "Injecting fakes", total=most)):
        try:
            parts.append(injected_examples(science, reference, stream(args.seed, "injection", number)))
        except SkydiffError as error:
            report(error)
    marked = marked_examples(Site.find(args.site)) if args.site else None
    if (args.science or args.site) and not (parts or marked):
        raise SkydiffError("there is no image that can be subtracted, and no marked candidate")
    return parts, marked


def _finish(args: argparse.Namespace, model: Model, evaluation: Evaluation) -> None:
    from skydiff.console import print_json, print_table
    from skydiff.io.atomic import atomic_path
    from skydiff.training.evaluation import MIN_SNR, plot_roc

    if args.output:
        with atomic_path(args.output) as partial:
            partial.write_bytes(model.content)
    if args.plot:
        plot_roc({model.name: evaluation}, args.plot)
    rates = evaluation.rates(evaluation.threshold) | {"working_threshold": evaluation.working_threshold}
    if args.json:
        print_json(
            {"model": model.name, **rates, "kinds": evaluation.by_kind(), "output": args.output, "plot": args.plot}
        )
        return
    print_table(evaluation.by_kind(), title=f"Detections above S/N {MIN_SNR:g}, and the share that passes")
    print(
        f"{model.name} misses {rates['missed']:.2%} at {rates['false_positives']:.2%} false positives,"
        f" with a threshold of {evaluation.threshold:.3f}. With the flags' vetoes, {evaluation.working_threshold:.3f}"
        " is enough; a model that is written stores that one."
    )
    for path in filter(None, (args.output, args.plot)):
        print(f"Wrote {path}")


def _train(args: argparse.Namespace) -> None:
    from skydiff.training.recipe import train

    _check_outputs(args)
    local, marked = _local_examples(args)
    skies, label = TRAINING_SKIES if args.skies is None else args.skies, "local" if local or marked else "forest"
    _finish(args, *train(skies=skies, seed=args.seed, local=local, marked=marked, label=label))
    if not args.json:
        print(f'To use it: `skydiff subtract --model`, or model = "{args.output.resolve()}" in a site\'s [pipeline].')


def _evaluate(args: argparse.Namespace) -> None:
    from skydiff.realbogus import load_model
    from skydiff.realbogus.forest import with_threshold
    from skydiff.training.detections import simulated_examples
    from skydiff.training.evaluation import evaluate
    from skydiff.training.examples import Examples
    from skydiff.training.recipe import simulate

    model = load_model(args.model)
    _check_outputs(args)
    parts, marked = _local_examples(args)
    parts += [marked] if marked else []
    skies = (0 if parts else EVALUATION_SKIES) if args.skies is None else args.skies
    parts += simulate(simulated_examples, args.seed, skies, "Subtracting simulated skies")
    if not parts:
        raise InputError("there is nothing to test on: give images, --site or --skies")
    evaluation = evaluate(model, Examples.join(parts))
    _finish(args, with_threshold(model, evaluation.working_threshold) if args.output else model, evaluation)


def _fakes(args: argparse.Namespace) -> None:
    from skydiff.console import print_json, print_table
    from skydiff.io.images import read_exposure
    from skydiff.realbogus import load_model
    from skydiff.subtraction import Reference
    from skydiff.training.fakes import measure_completeness

    model, science, reference = load_model(args.model), read_exposure(args.science), Reference(read_exposure(args.ref))
    found = measure_completeness(science, reference, model=model, count=args.count, seed=args.seed, show_progress=True)
    if args.json:
        print_json(found)
        return
    print_table(
        found.pop("bins"), title="Completeness" if found["zero_point"] else "Completeness, by instrumental magnitude"
    )
    print_table([{"figure": name, "value": value} for name, value in found.items() if name != "version"])
