"""The catalogue store at sizes that take too long for `benchmarks.interfaces`, on synthetic skies.

python -m benchmarks.catalogs match [--rows N]                beside astropy, and LSDB if SKYDIFF_LSDB names its Python
python -m benchmarks.catalogs large [--rows N] [--orbits N]   memory of a match, and one CCD's context
python -m benchmarks.catalogs broker [--orbits N]             context for alerts all over the sky
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

from benchmarks.catalog_inputs import MJD, galaxies, scattered, write_mpcorb, write_pair
from benchmarks.interfaces.catalogs import lsdb, match_peers
from benchmarks.interfaces.harness import command, run


def report(*steps):
    for step in steps:
        cost = run(step)
        print(f"{step.name:28} {cost.wall_s:.2f} s, {cost.cpu_s:.2f} CPU s, {cost.peak_mb:.0f} MB", flush=True)


def write_input(write, *arguments):
    """In another process, since a child's peak memory starts at its parent's."""
    with chdir(".."), multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(write, arguments)


def import_and_match(rng, rows):
    write_input(write_pair, rng, rows)
    report(
        command("catalog import ../a.parquet --name a --kind star"),
        command("catalog import ../b.parquet --name b --kind none"),
        command("catalog match a b --radius 1 -o pairs.parquet"),
    )


def add_orbits(rng, count):
    write_input(write_mpcorb, rng, count)
    report(command("catalog orbits import ../MPCORB.DAT"), command(f"catalog orbits prepare --mjd {MJD}"))


def open_context():
    from skydiff.catalogs.context import Context
    from skydiff.site import Site

    return Context(Site.find("."))


def lookup_ms(context, ra, dec, mjd):
    """Without a context, opening one counts too."""
    from skydiff.catalogs.planets import PALOMAR

    start = time.process_time()
    (context or open_context()).lookup(ra, dec, mjd, 19, observer=PALOMAR)
    return 1000 * (time.process_time() - start)


def match(rng, args):
    import_and_match(rng, args.rows or 5_000_000)
    report(*lsdb("import", "LSDB's import of both"), *match_peers())


def large(rng, args):
    import_and_match(rng, args.rows or 100_000_000)
    for path in "../a.parquet", "../b.parquet", "pairs.parquet":
        Path(path).unlink()
    add_orbits(rng, args.orbits)
    open_context().store.write("galaxies", galaxies(rng, 1_000_000))
    lookup_ms(None, 0, 0, MJD)
    for candidates in (100, 1000):
        fresh, kept, context = [], [], open_context()
        for longitude in np.radians(np.arange(40, 180, 7)):  # along the ecliptic, where asteroids crowd
            ra = np.degrees(np.arctan2(0.917 * np.sin(longitude), np.cos(longitude))) + rng.uniform(0, 0.6, candidates)
            dec = np.degrees(np.arcsin(0.398 * np.sin(longitude))) + rng.uniform(0, 1.15, candidates)
            fresh.append(lookup_ms(None, ra, dec, MJD))
            kept.append(lookup_ms(context, ra, dec, MJD))
        for label, times in (("opening everything", fresh), ("already open", kept)):
            print(f"context of {candidates}, {label}: median {np.median(times):.1f}, most {max(times):.1f} ms")


def broker(rng, args):
    context = open_context()
    for name in ("stars", "quasars"):
        ra, dec = scattered(rng, rows := 1_000_000)
        context.store.write(name, {"id": np.arange(rows), "ra": ra, "dec": dec, "mag": rng.uniform(12, 21, rows)})
    context.store.write("galaxies", galaxies(rng, rows))
    lookup_ms(None, 0, 0, MJD)
    for label in ("three catalogues", "and orbits"):
        if label == "and orbits":
            add_orbits(rng, args.orbits)
        times = []
        for _ in range(10):
            alerts, known = np.array(scattered(rng, 1000)), rng.integers(0, rows, 500)
            alerts[:, :500] = ra[known], dec[known]
            times.append(lookup_ms(context, *alerts, MJD + rng.uniform(0, 0.3, 1000)))
        print(f"{label}: first batch {times[0]:.0f} ms, then {np.median(times):.1f} microseconds an alert")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("which", choices=("match", "large", "broker"))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--orbits", type=int, default=1_400_000)
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.pop("SKYDIFF_SITE", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "site").mkdir()
        with chdir(f"{folder}/site"):
            Path("skydiff.toml").touch()
            globals()[args.which](np.random.default_rng(1), args)
