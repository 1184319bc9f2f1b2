"""Every command and Python entry point, on small and large inputs, cold and warm, beside its peers.

python -m benchmarks.interfaces [SUITE ...] [--size small|large] [--warm-only] [--untimed]

The cold pass begins with no compiled kernel, as after an installation, so each step compiles those that no earlier
step of its suite needed. It prints one Markdown table for each suite.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks.interfaces.harness import SKYDIFF, Cost, Step, run
from benchmarks.interfaces.tables import Result, table
from skydiff.cli import build_parser

ROOT = Path(__file__).parents[2]
SUITES = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"harness", "tables"})
SIZES = ("small", "large")


def steps_of(suite: str, size: str) -> list[Step]:
    return import_module(f"benchmarks.interfaces.{suite}").steps(large=size == "large")


def leaves(parser: argparse.ArgumentParser, words: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    branches = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not branches:
        verbs = [verb for action in parser._actions if action.dest == "action" for verb in action.choices]
        yield from [(*words, verb) for verb in verbs] or [words]
    for branch in branches:
        for name, child in branch.choices.items():
            yield from leaves(child, (*words, name))


def command_words(step: Step) -> tuple[str, ...]:
    """The command that a step runs, without its arguments."""
    return next((words for words in COMMANDS if tuple(step.name.split()[: len(words)]) == words), ())


def untimed() -> list[str]:
    timed = {command_words(step) for suite in SUITES for size in SIZES for step in steps_of(suite, size) if step.timed}
    return [" ".join(words) for words in COMMANDS if words not in timed]


def one_pass(steps: list[Step], folder: Path, *, with_peers: bool) -> list[tuple[Cost, dict[str, Cost]]]:
    folder.mkdir()
    results = []
    try:
        for step in steps:
            cost = run(step, folder)
            peers = [peer for peer in step.peers if with_peers]
            results.append((cost, {peer.name: run(peer, folder) for peer in peers}))
        return results
    finally:
        for settings in folder.parent.rglob("skydiff.toml"):
            subprocess.run([SKYDIFF, "db", "stop", "--site", settings.parent], capture_output=True)


def measure_suite(suite: str, size: str, *, warm_only: bool) -> list[Result]:
    steps = steps_of(suite, size)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)
        os.environ.pop("NUMBA_CACHE_DIR", None)
        prepare = f"from benchmarks.interfaces.{suite} import prepare; prepare(large={size == 'large'})"
        subprocess.run([sys.executable, "-c", prepare], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        if not warm_only:
            os.environ["NUMBA_CACHE_DIR"] = f"{folder}/kernels"
        cold = [(None, {})] * len(steps) if warm_only else one_pass(steps, folder / "cold", with_peers=False)
        warm = one_pass(steps, folder / "warm", with_peers=True)
    return [
        Result(" ".join(command_words(step)) or step.name, step.input, first, *again)
        for step, (first, _), again in zip(steps, cold, warm, strict=True)
        if step.timed
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--warm-only", action="store_true", help="one pass, with the kernels that are cached already")
    parser.add_argument("--untimed", action="store_true", help="only list the commands that no suite times")
    args = parser.parse_args()
    if args.untimed:
        sys.exit("\n".join(untimed()) or None)
    for package in "skydiff", "pipeline", "scheduler", "calib", "refs":
        compileall.compile_dir(ROOT / package, quiet=1)
    os.environ.pop("SKYDIFF_SITE", None)
    os.environ["PYTHONPATH"] = str(ROOT)
    for suite in args.suites or SUITES:
        sizes = [measure_suite(suite, size, warm_only=args.warm_only) for size in ([args.size] if args.size else SIZES)]
        print(f"\n### {suite}\n\n{table(*sizes)}", flush=True)


COMMANDS = list(leaves(build_parser(None)))

if __name__ == "__main__":
    main()
