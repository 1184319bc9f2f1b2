"""How good the ensembles are: python -m benchmarks.ensembles [superbias coadd stack stars] [--no-peers]

`superbias` times 100 full raw biases beside ccdproc, which takes four minutes and 6 GB of disk. The other commands'
times come from `python -m benchmarks.interfaces ensembles`.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.interfaces.harness import SKYDIFF, measure
from skydiff import db
from skydiff.site import Site

FULL_SIZE = (4096, 2048)
CCDPROC = """
import ccdproc, sys
ccdproc.combine(sys.argv[2:], sys.argv[1], method="median", mem_limit=2e9, dtype="float32", unit="adu", hdu=1)
"""


def register_biases(site: Site, count: int) -> list[Path]:
    from pipeline.frames import register
    from skydiff.cameras.frames import read_frame
    from skydiff.cameras.profile import site_profile
    from skydiff.simulate import Camera, bias_frame

    camera = Camera(ccds=1, shape=FULL_SIZE)
    with db.connect(site) as conn:
        for number in range(count):
            bias_frame(camera, 61400 + number / 1000).writeto(path := site.landing / f"bias{number}.fits")
            register(site, conn, path, read_frame(path, site_profile(site)))
        return [site.root / path for (path,) in conn.execute("SELECT path FROM frames")]


def superbias(folder: Path, peers: bool) -> None:
    measure([SKYDIFF, "init", folder / "site"])
    site = Site(folder / "site")
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # a child's peak memory starts from its parent's
            paths = pool.submit(register_biases, site, 100).result()
        print("calib build, 100 biases:", measure([SKYDIFF, "calib", "build", "--site", site.root]))
        if peers:
            print("ccdproc.combine:", measure([sys.executable, "-c", CCDPROC, folder / "median.fits", *paths]))
    finally:
        subprocess.run([SKYDIFF, "db", "stop", "--site", site.root], stdout=subprocess.DEVNULL)


def write_visits(folder: Path, count: int, shape: tuple[int, int]) -> float:
    """Returns the noise of the ideal, inverse-variance coadd."""
    from skydiff.io.images import write_exposure
    from skydiff.simulate import Camera, Sky, Visit, observe

    camera = Camera(ccds=1, shape=shape)
    sky, visits = Sky(camera, seed=11), [Visit.random(11, mjd=61400.1 + n / 100) for n in range(count)]
    for number, visit in enumerate(visits):
        write_exposure(folder / f"visit{number:02d}.fits", observe(sky, visit, 0))
    variance = np.array([v.sky_counts / camera.gain(0) + (camera.read_noise / camera.gain(0)) ** 2 for v in visits])
    return np.sum(np.array([v.throughput / visits[0].throughput for v in visits]) ** 2 / variance) ** -0.5


def aperture_noise(path: Path) -> float:
    """The noise of one pixel, as 4 x 4 sums on empty sky show it; resampling hides some of it from single pixels."""
    from skydiff.imaging.robust import clipped_moments
    from skydiff.io.images import read_exposure

    data = read_exposure(path).data
    sums = data.reshape(len(data) // 4, 4, -1, 4).sum(axis=(1, 3))[16:-16, 16:-16]
    return clipped_moments(np.diff(sums).ravel(), 5)[1] / np.sqrt(32)


def coadd(folder: Path, peers: bool) -> None:
    ideal = write_visits(folder, 16, FULL_SIZE)
    measure([SKYDIFF, "coadd", *sorted(folder.glob("visit*.fits")), "-o", folder / "coadd.fits"])
    print(f"coadd of 16 full CCDs: noise {aperture_noise(folder / 'coadd.fits') / ideal:.2f} of the ideal")


def write_differences(folder: Path, depth: int) -> None:
    from skydiff.io.products import write_difference
    from skydiff.simulate import Camera, Sky, Visit, observe, reference
    from skydiff.subtraction import Reference, subtract

    sky = Sky(Camera(ccds=1, shape=FULL_SIZE), seed=12)
    weather = {"fwhm_px": 2.4, "beta": 3.5, "sky": 1000.0, "transparency": 1.0, "streaks": 0}
    template = Reference(reference(sky, 0, depth=depth, fwhm_px=2.4))
    for number in range(4):
        science = observe(sky, Visit.random(12, mjd=61400.1 + number / 50, **weather), 0)
        write_difference(folder / f"{number}.diff.fits", subtract(science, template).difference)


def scatter(path: Path) -> tuple[float, float]:
    """Of forced fluxes at random places, and of their pulls."""
    from skydiff.imaging.photometry import forced_photometry
    from skydiff.imaging.robust import clipped_moments
    from skydiff.io.products import read_difference

    xy = np.random.default_rng(0).uniform(60, np.array(FULL_SIZE[::-1]) - 60, (100_000, 2))
    found = forced_photometry(read_difference(path), *xy.T)
    flux, pull = (
        clipped_moments(values.astype(np.float32), 5)[1] for values in (found.flux, found.flux / found.flux_err)
    )
    return flux, pull


def stack(folder: Path, peers: bool) -> None:
    for depth in (100, 16):
        write_differences(folder, depth)
        paths = [folder / f"{number}.diff.fits" for number in range(4)]
        measure([SKYDIFF, "stack", *paths, "-o", folder])
        print(f"stack of 4 full CCDs, against a reference {depth} deep:")
        (single, _), (stacked, pull) = scatter(paths[0]), scatter(folder / "stack.diff.fits")
        limit = 1.25 * np.log10((1 + 1 / depth) / (1 / 4 + 1 / depth))
        print(f"  {2.5 * np.log10(single / stacked):.3f} mag deeper (limit {limit:.3f}), pull width {pull:.2f}")


def stars(folder: Path, peers: bool) -> None:
    from refs.catalog import make_catalog
    from refs.star_training import simulate_field
    from skydiff.imaging.psf import measure_psf

    parts = []
    for field in map(simulate_field, range(2000, 2030)):
        catalog = make_catalog(field.measured, measure_psf(field.measured))
        parts.append([field.labels(catalog), catalog["star_score"], catalog["is_star"], catalog["mag"]])
    label, score, cut, mag = np.concatenate(parts, axis=1)
    for name, chosen in (("all sources", True), ("brighter than 20", mag < 20)):
        star, galaxy = chosen & (label == 1), chosen & (label == 0)
        found = np.mean(score[star] > np.quantile(score[galaxy], 0.95))
        cuts = f"the cuts {cut[star].mean():.0%} at {cut[galaxy].mean():.1%}"
        print(f"{name}: the forest finds {found:.0%} of stars at 5% of galaxies; {cuts}")


def main() -> None:
    known = {function.__name__: function for function in (superbias, coadd, stack, stars)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(known))
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    for name in args.names or known:
        with tempfile.TemporaryDirectory() as folder:
            known[name](Path(folder), args.peers)


if __name__ == "__main__":
    main()
