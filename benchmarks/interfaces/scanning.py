"""`serve`, `explain` and `realbogus`, and scoring from Python. benchmarks/web.py times the pages themselves."""

from pathlib import Path

from benchmarks.interfaces.harness import SKYDIFF, command, python, shell

SCORING = """
import numpy as np
from skydiff.realbogus import load_model
model, cutouts = load_model(), np.resize(np.load("../cutouts.npy"), ({count}, 3, 31, 31))
model.score(cutouts[:1])"""
PAIR = """
import skydiff
from skydiff.training.fakes import measure_completeness
science, reference = skydiff.read_exposure("../sci.fits"), skydiff.Reference(skydiff.read_exposure("../ref.fits"))
plain = skydiff.subtract(science, reference)"""


def sizes(large):
    """The images' shape, and the site's candidates and visits."""
    return ((4096, 2048), 220_000, 300) if large else ((900, 900), 4400, 10)


def prepare(*, large):
    import numpy as np

    from benchmarks.web_site import build
    from skydiff import subtract
    from skydiff.io.images import write_exposure
    from skydiff.simulate import simulate_pair

    shape, candidates, visits = sizes(large)
    pair = simulate_pair(85_001, shape=shape, transients=20, variables=10, streaks=3, ghosts=25, moved_stars=40)
    write_exposure(Path("sci.fits"), pair.science)
    write_exposure(Path("ref.fits"), pair.reference)
    np.save("cutouts.npy", subtract(pair.science, pair.reference).cutouts(size=31))
    build(Path("site").resolve(), candidates=candidates, visits=visits, shape=shape)


def steps(*, large):
    shape, candidates, visits = sizes(large)
    size, rows, count = "{1} x {0}".format(*shape), f"{candidates:,} candidates", 50_000 if large else 500
    skies, scoring, files = 40 if large else 8, SCORING.format(count=count), "../sci.fits --ref ../ref.fits"
    once = [
        command("serve --add-token night --site ../site", "with `--add-token`"),
        command("serve --revoke-token night --site ../site", timed=False),
        python("load_model", "from skydiff.realbogus import load_model", "load_model()", "the shipped forest"),
    ]
    explain = f"{SKYDIFF} explain $(cat ../site/empty_sky.txt) --site ../site --limit {visits}"
    return [
        command("db start --site ../site", timed=False),
        command("serve --port 0 --site ../site", f"{rows}, to the first page", server=True),
        *once * (not large),
        shell("explain", explain, f"{visits} images of {size}"),
        command(f"realbogus fakes {files} --count {2000 if large else 200}", f"{size}, {2000 if large else 200} fakes"),
        command(f"realbogus evaluate {files}", size),
        command(
            f"realbogus train --site ../site --ccds 1 --skies {skies}", f"{skies} skies, a CCD of {size} and the marks"
        ),
        python("Model.score", scoring, "model.score(cutouts)", f"{count:,} cutouts"),
        python("measure_completeness", PAIR, "measure_completeness(science, reference, subtraction=plain)", size),
    ]
