"""`skydiff subtract` beside the classic chain on the same full-size pairs: CPU time, cold start, memory and scaling.

python -m benchmarks.subtract [--classic PATH/classic.py] [--seed S]
The classic chain is a script that takes a folder with sci.fits and ref.fits and writes classic/times.json there.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.interfaces import harness

FIELDS = {"plain": 900, "crowded": 15000}
FURTHER = 6
SIMULATE = """
import sys
from pathlib import Path
from skydiff.io.images import write_exposure
from skydiff.simulate import simulate_pair
seed, rows, columns, stars = map(int, sys.argv[2:])
pair = simulate_pair(seed, shape=(rows, columns), stars_per_mpx=stars, transients=rows * columns // 60_000)
write_exposure(Path(sys.argv[1], "sci.fits"), pair.science)
write_exposure(Path(sys.argv[1], "ref.fits"), pair.reference)
"""


def run(*command):
    return harness.measure([sys.executable, *command])


def skydiff(folder, images):
    for n in range(images):
        if not (folder / f"sci{n}.fits").exists():
            (folder / f"sci{n}.fits").hardlink_to(folder / "sci.fits")
    with tempfile.TemporaryDirectory(dir=folder) as out:
        names = [folder / f"sci{n}.fits" for n in range(images)]
        return run("-m", "skydiff", "subtract", *names, "--ref", folder / "ref.fits", "-o", out)


def measure(folder, further, repeats):
    """One image from a cold start, many images, and the CPU time of each further one."""
    one, many = (min(skydiff(folder, images) for _ in range(repeats)) for images in (1, 1 + further))
    return one, many, (many.cpu_s - one.cpu_s) / further


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classic", type=Path)
    parser.add_argument("--seed", type=int, default=70_000)
    args = parser.parse_args()
    for name, stars in FIELDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            run("-c", SIMULATE, folder, args.seed, 4096, 2048, stars)
            one, many, each = measure(folder, FURTHER, 3)
            print(f"{name}: each further image {each:.3f} CPU s and {(many.wall_s - one.wall_s) / FURTHER:.3f} s wall")
            print(
                f"  one pair, with start-up {one.wall_s:.2f} s wall, {one.cpu_s:.2f} CPU s; peak {many.peak_mb:.0f} MB"
            )
            if args.classic:
                chain = run("-W", "ignore", args.classic, folder)
                cpu = sum(json.loads((folder / "classic/times.json").read_text()).values())
                print(f"  classic chain {cpu:.2f} CPU s ({cpu / each:.1f}x)")
                print(f"  classic chain {chain.wall_s:.2f} s wall ({chain.wall_s / one.wall_s:.1f}x)")
    with tempfile.TemporaryDirectory() as scratch:
        run("-c", SIMULATE, scratch, args.seed, 10240, 8192, FIELDS["plain"])
        one, many, each = measure(Path(scratch), 2, 1)
        print(f"ten times the area: each further image {each:.2f} CPU s; peak {many.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
