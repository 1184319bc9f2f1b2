"""`coadd`, `stack`, `lightcurve`, `calib`, `refs` and `ensembles`.

SWarp runs if it is on the PATH, and ccdproc, on the small input, if it is installed. benchmarks/ensembles.py has
ccdproc on full CCDs, which takes minutes.
"""

import shutil
import subprocess
import sys
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.interfaces.harness import SKYDIFF, command, shell

SEED = 83_000
WEEKLY = "SELECT concat_ws('/', to_char(night, 'IYYY-IW'), field) AS group_key, id AS input_id FROM exposures"
NO_GROUPS = "SELECT 1 AS group_key, id AS input_id FROM ensembles WHERE false"
SWARP_OPTIONS = "-c /dev/null -VERBOSE_TYPE QUIET -WRITE_XML N -NTHREADS 1"
CCDPROC = "import ccdproc, sys; ccdproc.combine(sys.argv[1:], 'b.fits', method='median', unit='adu', hdu=1)"
DIFFERENCES, FIELD_FRAMES, CALIBRATION_FRAMES = 4, 5, 10


class Size(NamedTuple):
    shape: tuple[int, int]
    visits: int  # of the coadd
    points: int  # of the light curve
    frames: int  # that rules group
    planned: int


def size(large):
    return Size((4096, 2048), 16, 300, 100_000, 20_000) if large else Size((1024, 1024), 16, 20, 1000, 400)


def skydiff(*words):
    subprocess.run([SKYDIFF, *words], check=True, capture_output=True)


def _write_images(of):
    from scheduler.operations.compression import compress_difference
    from skydiff.io.images import write_exposure
    from skydiff.io.products import write_difference
    from skydiff.simulate import Camera, Sky, Visit, observe, reference
    from skydiff.subtraction import Reference, subtract

    sky = Sky(Camera(ccds=1, shape=of.shape), seed=SEED)
    write_exposure(Path("ref.fits"), deep := reference(sky, 0))
    template = Reference(deep)
    for number in range(of.visits):
        image = observe(sky, Visit.random(SEED, mjd=sky.epoch_mjd + number / 100), 0)
        write_exposure(Path(f"visit{number}.fits"), image)
        if number < DIFFERENCES:
            write_difference(Path(f"{number}.diff.fits"), subtract(image, template).difference)
    compress_difference(Path(shutil.copy("0.diff.fits", "closed.fits")))
    for number in range(of.points):
        Path(f"plain{number}.fits").hardlink_to(f"{number % DIFFERENCES}.diff.fits")
        Path(f"packed{number}.fits").hardlink_to("closed.fits")


def _fill_site(of):
    """Raw biases and flats, and solved frames that wait for their reference."""
    from pipeline.simulation import FIRST_NIGHT, simulate_calibrations, simulate_night
    from skydiff import db
    from skydiff.site import Site

    site = Site(Path("site").absolute())
    simulate_night(site, frames=FIELD_FRAMES, ccds=1, shape=of.shape, seed=SEED)
    simulate_calibrations(site, frames=CALIBRATION_FRAMES, night=FIRST_NIGHT + timedelta(1))
    with db.connect(site) as conn:
        conn.execute("DELETE FROM reference_images")
    skydiff("scheduler", "run", "--until-idle", "--site", "site")


def _fill_archive(of):
    """The rows of many frames, without their files, and a schedule of more."""
    from skydiff import db
    from skydiff.site import Site

    with db.connect(Site(Path("archive").absolute())) as conn:
        conn.execute(
            """INSERT INTO frames (checksum, name, path, kind, camera, field, filter, night, observed_at, state)
               SELECT n, '', '', CASE WHEN mod(n, 50) = 0 THEN 'bias' ELSE 'science' END, 'simulator', mod(n, 100), 'R',
                      date '2026-01-01' + n / 400, timestamptz '2026-01-01' + n * interval '216 s', 'done'
               FROM generate_series(1, %s) n""",
            [of.frames],
        )
        conn.execute("ANALYZE")
    rows = (f"{62_000 + number / 400},{number % 100},R\n" for number in range(of.planned))
    Path("plan.csv").write_text("mjd,field,filter\n" + "".join(rows))


def prepare(*, large):
    _write_images(size(large))
    for name, fill in ("site", _fill_site), ("archive", _fill_archive):
        try:
            skydiff("init", name)
            fill(size(large))
        finally:
            skydiff("db", "stop", "--site", name)


def steps(*, large):
    of = size(large)
    pixels, frames = "{1} x {0}".format(*of.shape), f"{of.frames:,} frames"

    def files(pattern, count):
        return " ".join(f"../{pattern.format(number)}.fits" for number in range(count))

    def start(name):
        return shell("copy", f"cp -a ../{name} . && {SKYDIFF} db start --site {name}", timed=False)

    def in_site(line, input, **options):
        return command(f"{line} --site site", input, **options)

    def rules(line, input=frames, **options):
        return command(f"ensembles {line} --site archive", input, **options)

    visits, program = files("visit{}", of.visits), shutil.which("SWarp") or shutil.which("swarp")
    swarp = [shell("SWarp", f"{program} {visits} {SWARP_OPTIONS}")] if program else []
    ccdproc = [shell("ccdproc", f'{sys.executable} -W ignore -c "{CCDPROC}" site/raw/*/*_bias.fits')]
    ccdproc *= bool(find_spec("ccdproc")) and not large
    curve = f"{of.points} differences of {pixels}"
    return [
        command(f"coadd {visits} -o reference.fits", f"{of.visits} of {pixels}", peers=swarp),
        command(f"stack {files('{}.diff', DIFFERENCES)} -o deep", f"{DIFFERENCES} of {pixels}"),
        command(f"lightcurve {files('plain{}', of.points)} --pixel 500 400", curve),
        command(f"lightcurve {files('packed{}', of.points)} --pixel 500 400", f"{curve}, compressed"),
        start("site"),
        in_site("calib build --kind bias", f"{CALIBRATION_FRAMES} biases of {pixels}", peers=ccdproc),
        in_site("calib build --kind flat", f"{CALIBRATION_FRAMES} flats of {pixels}"),
        in_site("calib list", "4 calibrations"),
        in_site("refs build", f"{FIELD_FRAMES} of {pixels}"),
        in_site("refs import ../ref.fits --filter R", pixels),
        in_site("refs list", "2 references"),
        start("archive"),
        rules("create"),
        rules("create", f"{frames}, again"),
        rules("list"),
        rules(f'add weekly --pipeline stack --sql "{WEEKLY}"'),
        rules("edit weekly --min-inputs 4"),
        rules("rules"),
        rules("export -o rules.toml"),
        rules("import rules.toml"),
        rules(f'add linked --pipeline stack --of-ensembles --sql "{NO_GROUPS}"', timed=False),
        rules("link linked 2 3"),
        rules("exclude 1 2"),
        rules("schedule ../plan.csv", f"{of.planned:,} planned exposures"),
        rules("run --submit", f"{frames}, with `--submit`"),
    ]
