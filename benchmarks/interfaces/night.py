"""A site from `init` to a restored backup.

The large site has three frames of one full-size CCD, and an earlier night of 400 frames as rows without pixels.
The peers are the plain tools that an operator would use for the same work; fpack runs if it is on the PATH.
"""

import shutil
from datetime import date
from pathlib import Path

from benchmarks.interfaces.harness import SKYDIFF, command, python, shell

NIGHT, BUSY_NIGHT = date(2026, 12, 25), date(2026, 11, 1)
CANDIDATES = """
    UPDATE subtractions SET mjd = 61346.1 + frame_id / 864.0;
    INSERT INTO candidates (subtraction_id, frame_id, ccd, night, mjd, field, filter, x, y, ra, "dec", flux, flux_err,
                            snr, mag, real_bogus, is_real, verdict)
    SELECT id, frame_id, ccd, night, mjd, field, filter, 2048 * random(), 4096 * random(), ra + 0.5 * random(),
        "dec" + random(), 900 * random(), 100 * random(), 9 * random(), 19 + random(), random(), n % 20 = 0, 'unknown'
    FROM subtractions, generate_series(1, 50) n"""
SITE = "from skydiff import db\nfrom skydiff.site import Site\nsite = Site.find('.')\n"
CUTOUTS = f"""{SITE}
from skydiff.db.cutouts import read_cutouts
conn = db.connect(site)
night = db.value(conn, "SELECT min(night) FROM cutouts")
ids = db.value(conn, "SELECT array_agg(candidate_id) FROM cutouts")"""
COMPRESS = """
import pathlib, shutil
from scheduler.operations.compression import compress_difference
path = shutil.copy(min(pathlib.Path().glob("products/*/*/*.fits")), pathlib.Path("../one.fits"))"""


def prepare(*, large):
    from pipeline.new_site import create_site
    from skydiff import db
    from skydiff.db.cluster import Cluster
    from tests.operations import made

    site, _ = create_site(Path("site"))
    try:
        with db.connect(site) as conn:
            if large:
                made.night(conn, BUSY_NIGHT, frames=400, seed=84_000)
                conn.execute(CANDIDATES)
                conn.execute("VACUUM ANALYZE")
    finally:
        Cluster(site.root / "database").stop()


def steps(*, large):
    ccd = "2048 x 4096" if large else "512 x 512"
    ccds = f"3 frames of {ccd}"
    rows = "400 frames with 220,000 candidates" if large else "3 frames"
    psql = "psql -h $PWD/database/data -U skydiff postgres -c"
    first = "$(ls products/*/*/*.fits | head -1)"
    fpack = [shell("fpack", f"fpack -g2 -q 0 -S {first} > ../one.fz")] if shutil.which("fpack") else []
    busy = f"--night {BUSY_NIGHT if large else NIGHT}"
    once = [
        command("init new", "none"),
        command("db start --site new", "a new cluster"),
        command("demo", "6 CCDs of 1024 x 1024", jobs=True),
        shell("remove them", f"{SKYDIFF} db stop --site new; rm -r new skydiff-demo", timed=False),
    ]
    return [
        *once * (not large),
        shell("copy the site", "cp -a ../site/. .", timed=False),
        command("db start", rows),
        command("db migrate", rows),
        command("db shell", rows),
        command(f"simulate night --frames 3 --seed 84001 --ccds 1 --size {ccd.replace(' ', '')}", ccds),
        shell("hold one back", "mv landing/*_022400_* ../frame.fits", timed=False),
        command("process ../frame.fits", ccd, jobs=True),
        command("scheduler run --until-idle", f"2 frames of {ccd}", jobs=True),
        *(command(f"scheduler {action}", rows) for action in ("pause", "resume", "drain", "first --newest")),
        command("retry", rows),
        command(f"status {busy}", rows),
        command("status --prometheus", f"{rows}, with `--prometheus`"),
        command("doctor", rows),
        command("candidates", rows),
        command(
            "candidates -o ../candidates.ecsv",
            f"{rows}, to ECSV",
            peers=[shell("psql", f"{psql} '\\copy candidates to ../candidates.csv csv'")],
        ),
        command("candidates -o ../candidates.parquet", f"{rows}, to Parquet"),
        python("db.connect", f"{SITE}db.connect", "db.connect(site)", rows),
        python("db.rows", f"{SITE}conn = db.connect(site)", "db.rows(conn, 'SELECT * FROM candidates')", rows),
        python("read_cutouts", CUTOUTS, "read_cutouts(conn, night, ids)", f"those of {ccds}"),
        command(f"report night {busy}", rows),
        command(f"report timing {busy}", rows),
        python("compress a difference", COMPRESS, "compress_difference(path)", f"{ccd}, read back", peers=fpack),
        python("compress, rounded", COMPRESS, "compress_difference(path, rounded=True)", f"{ccd}, read back"),
        command(f"night close --night {NIGHT}", f"{ccds}, with their stack"),
        command(
            "night verify", ccds, peers=[shell("sha256sum", "find backup -type f -exec sha256sum {} + > /dev/null")]
        ),
        command("night restore backup --to restored", ccds, peers=[shell("cp", "cp -r backup copy; sync -f copy")]),
        command("simulate calibrations --frames 2", f"4 frames of {ccd}"),
        command("db stop", rows),
    ]
