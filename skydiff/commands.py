"""`skydiff subtract`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skydiff.cli import add_json_option, add_threads_option, report
from skydiff.errors import InputError, SkydiffError

if TYPE_CHECKING:
    from skydiff.subtraction import Subtraction


def subtract(parser: argparse.ArgumentParser) -> None:
    """Subtract a reference from science images, and list what changed

    Writes STEM.diff.fits, STEM.candidates.ecsv and STEM.summary.json for each. It needs no site.
    """
    parser.add_argument("science", nargs="+", metavar="SCI", help="a FITS image; 'frame.fits[2]' names an extension")
    parser.add_argument("--ref", required=True, help="the reference image")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the folder for the products")
    parser.add_argument("--plot", action="store_true", help="also draw the best candidates in STEM.candidates.png")
    parser.add_argument("--threshold", type=float, metavar="SIGMA", help="default: about 5.2, and less on galaxies")
    parser.add_argument("--min-real-bogus", type=float, metavar="SCORE", help="default: the model's own threshold")
    parser.add_argument("--model", type=Path, help="a real/bogus model from `skydiff realbogus train`")
    add_threads_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_run_subtract)


def plot_candidates(subtraction: Subtraction, path: Path, title: str) -> None:
    from skydiff.imaging.flags import flag_names
    from skydiff.io.contact_sheet import MAX_CANDIDATES, write_contact_sheet

    captions = [
        f"({row['x']:.1f}, {row['y']:.1f})  S/N {row['snr']:.1f}  score {row['real_bogus']:.2f}  "
        + ("REAL" if row["is_real"] else " ".join(flag_names(row["flags"])[-2:]) or "bogus")
        for row in subtraction.candidates[:MAX_CANDIDATES]
    ]
    cutouts = subtraction.cutouts(slice(MAX_CANDIDATES), 2 * max(15, int(4 * subtraction.difference.psf.fwhm)) + 1)
    write_contact_sheet(path, cutouts, captions, f"{title}: science, reference, difference")


def _stems(args: argparse.Namespace) -> dict[str, str]:
    """Each science image by its stem. No product may replace another, or an input."""
    from skydiff.io.fitsfiles import split_extension, stem
    from skydiff.io.products import product_paths

    stems: dict[str, str] = {}
    inputs = {split_extension(path)[0].resolve() for path in (*args.science, args.ref)}
    for path in args.science:
        if (name := stem(path)) in stems:
            raise InputError(f"{path}: its stem '{name}' clashes with that of {stems[name]}; rename one")
        if clash := inputs & {product.resolve() for product in product_paths(args.output, name)}:
            raise InputError(f"{clash.pop()}: this input would be replaced by a product; choose another folder")
        stems[name] = path
    return stems


def _reuse_freed_memory() -> None:
    """Have glibc keep freed arrays for the next image, which saves the kernel clearing 200 MB for each."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_max = -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def _run_subtract(args: argparse.Namespace) -> int:
    from skydiff import subtraction
    from skydiff.console import print_table, progress
    from skydiff.io.atomic import make_folder
    from skydiff.io.images import read_exposure
    from skydiff.io.products import write_products
    from skydiff.realbogus import load_model
    from skydiff.site import convert

    chosen = {"threshold": args.threshold, "min_real_bogus": args.min_real_bogus}
    settings, stems, model = convert(chosen, subtraction.Settings, "options"), _stems(args), load_model(args.model)
    reference = subtraction.Reference(read_exposure(args.ref), threads=args.threads)
    make_folder(args.output)
    if len(stems) > 1:
        _reuse_freed_memory()

    def process(name: str, path: str) -> dict[str, Any]:
        result = subtraction.subtract(path, reference, settings=settings, model=model, threads=args.threads)
        summary = result.summary
        summary |= {"science": path, "reference": args.ref}
        write_products(result, args.output, name)
        if args.plot:
            plot_candidates(result, args.output / f"{name}.candidates.png", name)
        if summary["quality_reasons"]:
            print(f"skydiff: {path}: marked bad: {'; '.join(summary['quality_reasons'])}", file=sys.stderr)
        figures = {key: summary[key] and round(summary[key], 2) for key in ("seeing_px", "limiting_mag")}
        counts = {key: summary["counts"][key] for key in ("candidates", "real")}
        return {"image": name, **counts, **figures, "quality": summary["quality"]}

    rows, status = [], 0
    for name, path in progress(stems.items(), "Subtracting", total=len(stems)):
        try:
            rows.append(process(name, path))
        except SkydiffError as error:
            status = max(status, report(error))
        except (OSError, MemoryError, ValueError, ArithmeticError) as error:
            cause = str(error) or "out of memory"
            status = max(status, report(SkydiffError(f"{path}: the subtraction failed: {cause}")))
    if rows or args.json:
        print_table(rows, as_json=args.json)
    return status
