"""`subtract` and `hotpants`, as commands and from Python.

The classic chain runs if SKYDIFF_CLASSIC names its script, and HOTPANTS if it is on the PATH.
"""

import os
import shutil
from pathlib import Path

from benchmarks.interfaces.harness import command, python, shell

FLAGS = "-inim ../i.fits -tmplim ../t.fits -outim d.fits -oni n.fits -omi m.fits -c t -n i -iu 44000 -tu 44000"
FLAGS += " -r 6 -rss 14"


def shape(large):
    return (4096, 2048) if large else (1024, 1024)


def prepare(*, large):
    from astropy.io import fits

    from skydiff.io.images import write_exposure
    from skydiff.simulate import simulate_pair

    pair = simulate_pair(81_000, shape=shape(large), stars_per_mpx=900, transients=140 if large else 20)
    write_exposure(Path("sci.fits"), pair.science)
    write_exposure(Path("ref.fits"), pair.reference)
    pair = simulate_pair(81_001, shape=shape(large), rotation_deg=0.0, reference_margin_px=0, distortion_px=0.0)
    fits.writeto("i.fits", pair.science.data)
    fits.writeto("t.fits", pair.reference.data)


def steps(*, large):
    size = "{1} x {0}".format(*shape(large))
    script = os.environ.get("SKYDIFF_CLASSIC")
    load = f"import pathlib, runpy\nrun_chain = runpy.run_path({script!r})['run_chain']"
    classic = [python("classic chain", load, "run_chain(pathlib.Path('..').resolve())")] if script else []
    hotpants = [shell("HOTPANTS", f"hotpants {FLAGS}")] if shutil.which("hotpants") else []
    read = "import skydiff\nscience, reference = map(skydiff.read_exposure, ['../sci.fits', '../ref.fits'])\n"
    subtracted = read + "reference = skydiff.Reference(reference)\nresult = skydiff.subtract(science, reference)"
    return [
        *[command("--help", "none")] * (not large),
        command("subtract ../sci.fits --ref ../ref.fits -o out", size, peers=classic),
        command("subtract ../sci.fits --ref ../ref.fits -o out --plot", f"{size}, with `--plot`"),
        command(f"hotpants {FLAGS}", size, peers=hotpants),
        python("skydiff.read_exposure", "from skydiff import read_exposure", "read_exposure('../sci.fits')", size),
        python("skydiff.Reference", subtracted, "skydiff.Reference(science)", size),
        python("skydiff.subtract", subtracted, "skydiff.subtract(science, reference)", size),
        python("Subtraction.cutouts", subtracted, "result.cutouts(size=31)", size),
        python(
            "skydiff.write_products",
            subtracted + "\nimport pathlib",
            "skydiff.write_products(result, pathlib.Path('out'), 'a')",
            size,
        ),
    ]
