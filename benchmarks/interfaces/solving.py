"""`solve`, raw frames and the simulator.

The peers run if they are on the PATH. solve-field gets an index made beforehand and finds no zero point. SCAMP gets a
local catalogue and a WCS within a few pixels, and runs in its fastest form, without pattern matching.
"""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from benchmarks.interfaces.harness import command, python, shell

SOLVE_FIELD = "solve-field ../image.fits --config ../indexes.cfg --dir . --ra 150.1 --dec 20.1 --radius 1 -u app -L 0.9"
SOLVE_FIELD += " -H 1.1 --no-plots --cpulimit 20 --no-remove-lines --uniformize 0 && test -f image.wcs"
SCAMP = "source-extractor ../rough.fits -c /dev/null -PARAMETERS_NAME ../columns -FILTER N -DETECT_THRESH 5"
SCAMP += " -SATUR_LEVEL 44000 -CATALOG_TYPE FITS_LDAC -CATALOG_NAME found.cat && scamp found.cat -c /dev/null"
SCAMP += " -ASTREF_CATALOG FILE -ASTREFCAT_NAME ../stars.ldac -CHECKPLOT_DEV NULL -WRITE_XML N -NTHREADS 1"
SCAMP += " -MATCH N -CROSSID_RADIUS 6"
SCAMP_COLUMNS = "XWIN_IMAGE YWIN_IMAGE ERRAWIN_IMAGE ERRBWIN_IMAGE ERRTHETAWIN_IMAGE FLUX_AUTO FLUXERR_AUTO FLAGS"
HINT = "--ra 150.1 --dec 20.1 --scale-arcsec 1.0"


def shape(large):
    return (4096, 2048) if large else (768, 768)


def prepare(*, large):
    import numpy as np
    from astropy.io import fits
    from astropy.table import Table

    from benchmarks.solver_scenes import make_scene
    from skydiff.astrometry.wcs import fit_wcs, pixel_grid
    from skydiff.io.images import write_exposure
    from skydiff.simulate import Camera, Sky, Visit, science_frame

    scene, other = (make_scene(seed, shape=shape(large), reach_deg=1.5 if large else 0.4) for seed in (82_000, 82_001))
    grid = pixel_grid(shape(large))
    write_exposure(Path("image.fits"), scene.exposure)
    write_exposure(Path("other.fits"), other.exposure)
    write_exposure(
        Path("rough.fits"), replace(scene.exposure, wcs=fit_wcs(grid + 3, *scene.true_sky(grid), shape(large), 1))
    )
    stars = Table({"ra": scene.stars.ra, "dec": scene.stars.dec, "mag": scene.stars.mag})
    stars.write("stars.csv")
    if shutil.which("solve-field"):
        stars.write("stars.fits")
        build = f"build-astrometry-index -i stars.fits -o index.fits -P {5 if large else 1} -S mag -A ra -D dec -E -I 1"
        subprocess.run(build.split(), check=True, capture_output=True)
        Path("indexes.cfg").write_text(f"index {Path('index.fits').resolve()}\n")
    stars.rename_columns(["ra", "dec", "mag"], ["X_WORLD", "Y_WORLD", "MAG"])
    for name, value in {"ERRA_WORLD": 3e-6, "ERRB_WORLD": 3e-6, "MAGERR": 0.005, "OBSDATE": 2027.0}.items():
        stars[name] = value
    head = Table({"Field Header Card": np.array([["END".ljust(80)] * 2], "S80")})
    tables = fits.BinTableHDU(head, name="LDAC_IMHEAD"), fits.BinTableHDU(stars, name="LDAC_OBJECTS")
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto("stars.ldac")
    Path("columns").write_text("\n".join(SCAMP_COLUMNS.split()))
    camera = Camera(ccds=2, shape=shape(large))
    science_frame(Sky(camera, seed=82_002), Visit(mjd=61400.3)).writeto("raw.fits")


def steps(*, large):
    size = "{1} x {0}".format(*shape(large))
    solve_field = [shell("solve-field", SOLVE_FIELD)] if shutil.which("solve-field") else []
    scamp = [shell("SExtractor and SCAMP", SCAMP)] if shutil.which("scamp") and shutil.which("source-extractor") else []
    files = "--catalog ../stars.csv -o solved.fits"
    raw = """
from pathlib import Path
from skydiff.cameras.frames import read_frame
from skydiff.cameras.profile import load_profile
from skydiff.cameras.raw import read_ccd
path, profile = Path("../raw.fits"), load_profile("simulator")
"""
    ccds = 11 if large else 2
    simulator = f"""
from skydiff.simulate import *
simulate_pair(shape=(128, 128))
camera = Camera(ccds={ccds}, shape={shape(large)})
sky, visit = Sky(camera, seed=82_003), Visit.random(82_003, mjd=61400.3)
"""
    mosaic = f"{ccds} CCDs of {size}"
    return [
        command(f"solve ../image.fits {files} {HINT}", f"{size}, 0.14 degrees off", peers=solve_field),
        command(f"solve ../rough.fits {files}", f"{size}, with a rough WCS", peers=scamp),
        command(f"solve ../other.fits {files} {HINT}", f"{size}, failing: another field's catalogue", status=1),
        python("cameras.read_frame", raw, "read_frame(path, profile)", f"2 CCDs of {size}"),
        python("cameras.read_ccd", raw, "read_ccd(path, profile, 1)", size),
        python("simulate.simulate_pair", simulator, f"simulate_pair(82_004, shape={shape(large)})", size),
        python("simulate.science_frame", simulator, "science_frame(sky, visit)", mosaic),
        python("simulate.bias_frame", simulator, "bias_frame(camera, visit.mjd)", mosaic),
        python("simulate.flat_frame", simulator, "flat_frame(camera, visit.mjd)", mosaic),
        python("simulate.observe", simulator, "observe(sky, visit)", size),
        python("simulate.reference", simulator, "reference(sky)", size),
        python("simulate.truth", simulator, "truth(sky, visit)", mosaic),
    ]
