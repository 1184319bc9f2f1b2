"""Stacking difference files and searching the stack, for `skydiff stack` and for the nightly ensembles alike."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skydiff.cameras.frames import find_exposure
from skydiff.cameras.profile import Profile
from skydiff.console import print_table
from skydiff.ensembles.members import Members, check_paths, filter_of, mjd_of
from skydiff.imaging.difference import Difference
from skydiff.imaging.stack import Stack, stack
from skydiff.imaging.timing import Stopwatch
from skydiff.io.atomic import make_folder
from skydiff.io.products import product_paths, read_difference, write_products
from skydiff.realbogus import Model, load_model
from skydiff.site import convert
from skydiff.subtraction import LIMIT_SIGMA, Settings, Subtraction, search

STEM = "stack"


def _cards(headers: list[dict[str, Any]], weights: list[float]) -> dict[str, Any]:
    cards: dict[str, Any] = {
        key: headers[0][key] for key in ("TELESCOP", "INSTRUME", "OBJECT", "CCDID") if key in headers[0]
    }
    cards |= {"NCOMBINE": len(headers), "EXPTIME": sum(find_exposure(h, Profile()) or 0.0 for h in headers)}
    if band := filter_of(headers[0]):
        cards["FILTER"] = band
    if len(times := [mjd for header in headers if (mjd := mjd_of(header)) is not None]) == len(headers):
        cards |= {"MJD-AVG": float(np.average(times, weights=weights)), "TIMESYS": "UTC"}
    return cards


def _without_passers_by(found: Subtraction, made: Stack) -> Subtraction:
    """What only one image shows is that image's candidate, not the stack's. It stays listed, as `one_image`."""
    columns, real = found.columns, found.columns["is_real"]
    alone = np.zeros(len(real), bool)
    alone[real] = made.in_one_image(columns["x"][real], columns["y"][real])
    columns = columns | {"is_real": real & ~alone, "one_image": alone}
    order = np.argsort(~columns["is_real"], kind="stable")
    counts = found.summary["counts"] | {"real": int(columns["is_real"].sum()), "one_image": int(alone.sum())}
    return replace(
        found,
        columns={name: column[order] for name, column in columns.items()},
        detections=found.detections[order],
        summary=found.summary | {"counts": counts},
    )


def stack_files(
    paths: Sequence[Path],
    *,
    settings: Settings | None = None,
    model: Model | None = None,
    mixed_filters: bool = False,
    threads: int = 1,
) -> Subtraction:
    clock, members, headers = Stopwatch(), Members(mixed_filters=mixed_filters), {}

    def load(path: Path) -> Difference:
        difference = read_difference(path)
        members.admit(str(path), difference.data, difference.cards)
        headers[path] = difference.cards
        return difference

    made = stack([partial(load, path) for path in paths], [str(path) for path in paths], threads=threads)
    cards = _cards([headers[path] for path in paths], made.weights) | members.cards
    difference = replace(made.difference, cards=cards)
    clock.lap("stack")
    found = _without_passers_by(search(difference, settings=settings, model=model, threads=threads, clock=clock), made)
    limits = [LIMIT_SIGMA * layer.point_source_noise for layer in made.layers]
    inputs = [
        {"difference": str(path), "weight": weight, "limiting_flux": limit}
        for path, weight, limit in zip(paths, made.weights, limits, strict=True)
    ]
    found.summary["inputs"] = inputs
    found.summary["gain_mag"] = 2.5 * float(np.log10(np.median(limits) / found.summary["limiting_flux"]))
    return found


def run_stack(args: Namespace) -> None:
    check_paths(args.differences, product_paths(args.output, STEM))
    settings, model = convert({"threshold": args.threshold}, Settings, "options"), load_model(args.model)
    found = stack_files(
        args.differences, settings=settings, model=model, mixed_filters=args.mixed_filters, threads=max(args.threads, 1)
    )
    make_folder(args.output)
    write_products(found, args.output, STEM)
    if args.plot:
        from skydiff.commands import plot_candidates

        plot_candidates(found, args.output / f"{STEM}.candidates.png", STEM)
    summary = found.summary
    row = {"inputs": len(args.differences)} | {key: summary["counts"][key] for key in ("candidates", "real")}
    row |= {key: summary[key] and round(summary[key], 2) for key in ("limiting_mag", "gain_mag")}
    print_table([row | {"quality": "; ".join(summary["quality_reasons"]) or "good"}], as_json=args.json)
