"""The `skydiff` program: finds a command among the entry points, imports it alone and runs it.

A command is a function that takes its parser, adds its arguments and sets `run` with `set_defaults`. The first line
of its docstring is its help. `run` takes the parsed arguments and returns an exit status, or None for success.
"""

import argparse
import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

from skydiff import __version__
from skydiff.errors import SkydiffError

INTERRUPTED = 130


def add_site_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--site", help="the site's folder (default: $SKYDIFF_SITE, then the current folder)")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def whole_number(low: int, high: int = 999_999_999) -> Callable[[str], int]:
    """An option's type."""

    def number(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text.strip()) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return number


def default_threads(most: int = 8) -> int:
    return min(os.process_cpu_count() or 1, most)


def add_threads_option(parser: argparse.ArgumentParser, most: int = 8) -> None:
    parser.add_argument(
        "--threads", type=whole_number(0, 4096), default=default_threads(most), help="default: %(default)s"
    )


def report(error: Exception) -> int:
    """Print the cause of a failure on standard error, and return its exit status."""
    print(f"skydiff: {error}", file=sys.stderr)
    return error.exit_status if isinstance(error, SkydiffError) else 1


def build_parser(wanted: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="skydiff", description="Find new things in the sky.", suggest_on_error=True)
    parser.add_argument("--version", action="version", version=f"skydiff {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    points = entry_points(group="skydiff.commands")
    for point in points.select(name=wanted or "") or sorted(points):
        configure = point.load()
        summary = configure.__doc__.partition("\n")[0]
        configure(subparsers.add_parser(point.name, help=summary, description=configure.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # skydiff runs its own threads and ranks; a BLAS pool beside them only spins.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing the scientific libraries makes a million objects that live to the end; collecting them is wasted.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    args = build_parser(argv[0] if argv else None).parse_args(argv)
    try:
        return args.run(args) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SkydiffError, OSError) as error:
        return report(error)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        # Only commands that use the database pay for importing its driver.
        if (psycopg := sys.modules.get("psycopg")) and isinstance(error, psycopg.OperationalError):
            return report(SkydiffError(f"the database failed: {' '.join(str(error).split())}"))
        raise
