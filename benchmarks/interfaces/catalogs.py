"""`catalog` and the catalogues' Python API, on synthetic skies. Downloads come from a loopback stand-in.

STILTS runs if it is on the PATH, and LSDB if SKYDIFF_LSDB names a Python that has it. Spark takes long to start, so
it runs among the peers of `catalog match`: as a command on the small input, and from Python on the large one.
"""

import os
import shutil
import sys

from benchmarks.catalog_inputs import MJD, galaxies, write_mpcorb, write_pair
from benchmarks.interfaces.harness import Step, command, python, shell

PLACE = "--ra 187.7 --dec 12.39"
SITE = """
import numpy as np
from skydiff.catalogs.matching import Match, match_positions
from skydiff.catalogs.store import Store
from skydiff.site import Site
site = Site.find('.')
store = Store(site)
a, b = store.open('a'), store.open('b')
"""
ARRAYS = """
import pyarrow.parquet as pq
tables = map(pq.read_table, ['../a.parquet', '../b.parquet'])
(ra1, dec1), (ra2, dec2) = ([t[n].to_numpy() for n in ('ra', 'dec')] for t in tables)
"""
CONTEXT = f"""{SITE}
from skydiff.catalogs.context import Context
from skydiff.catalogs.planets import PALOMAR
rng = np.random.default_rng(83_001)
Context(site).lookup(0, 0, {MJD})
"""
CCD = f"Context(site).lookup(*rng.uniform((120, 20), (120.6, 21.15), (100, 2)).T, {MJD}, 19, observer=PALOMAR)"
SPARK = """
from skydiff.catalogs.spark import SparkCatalogs
with SparkCatalogs(site) as catalogs:
    a, b = catalogs.load('a'), catalogs.load('b')
    a.where(a.mag < 20).crossmatch(b, 1.0, nearest=True).histogram('separation_arcsec', 50, (0, 1))
"""
ASTROPY = "import astropy.units as u\nfrom astropy.coordinates import SkyCoord, search_around_sky\n"
LSDB = {
    "import": "import pandas\nfor name in 'ab': lsdb.from_dataframe(pandas.read_parquet(f'../{name}.parquet'), "
    "margin_threshold=5).write_catalog(f'{name}.hats')",
    "match": "lsdb.open_catalog('a.hats').crossmatch(lsdb.open_catalog('b.hats'), radius_arcsec=1, "
    "suffixes=('_a', '_b')).compute().to_parquet('lsdb.parquet')",
    "cone": "lsdb.open_catalog('a.hats').cone_search(187.7, 12.39, 1800).compute()",
}


def sizes(large):
    """Rows of the matched pair, rows of the text files, and orbits."""
    return (1_000_000, 200_000, 200_000) if large else (10_000, 2000, 5000)


def prepare(*, large):
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq
    from astropy.table import Table

    rng, (rows, text_rows, orbits) = np.random.default_rng(83_000), sizes(large)
    write_pair(rng, rows)
    write_mpcorb(rng, orbits)
    for name in "ab":
        table = pq.read_table(f"{name}.parquet")
        Table({column: table[column].to_numpy() for column in table.column_names}).write(f"{name}.fits")
    columns = galaxies(rng, text_rows)
    pyarrow.csv.write_csv(pa.table(columns), "galaxies.csv")
    Table(columns).write("galaxies.vot", format="votable")
    Table(columns).write("binary.vot", format="votable", tabledata_format="binary2")


def stilts(line):
    return [shell("STILTS", f"stilts {line}")] if shutil.which("stilts") else []


def lsdb(task, name="LSDB"):
    program = os.environ.get("SKYDIFF_LSDB")
    return [Step(name, [program, "-c", f"import lsdb; {LSDB[task]}"])] if program else []


def astropy(script):
    return [Step("astropy", [sys.executable, "-c", f"from astropy.table import Table\n{script}"])]


def match_peers():
    search = "search_around_sky(SkyCoord(ra1, dec1, unit='deg'), SkyCoord(ra2, dec2, unit='deg'), 1 * u.arcsec)"
    return [python("astropy, the call alone", ASTROPY + ARRAYS + "import scipy.spatial", search), *lsdb("match")]


def against_stand_in(line, size):
    argv = [sys.executable, "-m", "benchmarks.catalog_inputs", *line.split()]
    return Step(command(line).name.removesuffix(" gaia"), argv, size)


def steps(*, large):
    rows, text, orbits = (f"{count:,}" for count in sizes(large))
    pair, rows, orbits = f"{rows} x {rows}", f"{rows} rows", f"{orbits} orbits"
    tmatch = "tmatch2 in1=../a.fits in2=../b.fits matcher=sky params=1 values1='ra dec' values2='ra dec' find=all"
    tcone = "tpipe ../a.fits cmd='select skyDistanceDegrees(ra,dec,187.7,12.39)<0.5'"
    acone = "t = Table.read('../a.fits')\nc = SkyCoord(t['ra'], t['dec'], unit='deg')\n"
    acone += "print(t[c.separation(SkyCoord(187.7, 12.39, unit='deg')) < 0.5 * u.deg])"
    spark = command("catalog match a b --radius 1 --spark -o pairs.parquet", jobs=True)._replace(name="`--spark`")
    if large:
        spark = Step("`SparkCatalogs`", [sys.executable, "-c", SITE + SPARK], jobs=True)
    imports = [
        command(
            f"catalog import ../{file} --name galaxies",
            f"{text} rows, {form}",
            peers=stilts(f"tcopy ../{file} copy.fits") + astropy(f"Table.read('../{file}')"),
        )
        for file, form in (("galaxies.csv", "CSV"), ("galaxies.vot", "VOTable"), ("binary.vot", "binary VOTable"))
    ]
    return [
        shell("a site", "touch skydiff.toml", timed=False),
        command("catalog import ../a.fits --name a --kind star", f"{rows}, FITS"),
        command(
            "catalog import ../b.parquet --name b --kind none",
            f"{rows}, Parquet",
            peers=lsdb("import", "LSDB, both files"),
        ),
        *imports,
        command("catalog list", "3 catalogues"),
        command(
            f"catalog cone a {PLACE} --radius 1800",
            rows,
            peers=stilts(tcone) + astropy(ASTROPY + acone) + lsdb("cone"),
        ),
        command(
            "catalog match a b --radius 1 -o pairs.parquet",
            pair,
            peers=stilts(f"{tmatch} out=pairs.fits progress=none") + match_peers() + [spark],
        ),
        command("catalog match ../a.fits ../b.fits --radius 1 -o pairs.parquet", f"{pair}, from FITS files"),
        against_stand_in(
            f"catalog fetch gaia --ra 187.7 --dec 12.5 --radius-deg {1.5 if large else 0.01}",
            f"{'a field of 3°' if large else 'one place'}, 10,000 stars a tile",
        ),
        command("catalog remove gaia", "the fetched catalogue"),
        against_stand_in("catalog orbits refresh", orbits),
        command("catalog orbits import ../MPCORB.DAT", orbits),
        command(f"catalog orbits prepare --mjd {MJD}", orbits),
        command(f"catalog orbits cone {PLACE} --radius 1800 --mjd {MJD}", orbits),
        command(f"catalog context {PLACE} --mjd {MJD} --mag 18", f"{rows}, {orbits}"),
        python("Context.lookup", CONTEXT, CCD, f"100 candidates, {rows}, {orbits}"),
        python("Store.write", SITE + ARRAYS, "store.write('mine', {'ra': ra1, 'dec': dec1}, kind='none')", rows),
        python("Catalog.cone", SITE, "a.cone(187.7, 12.39, 1800)", rows),
        python("Catalog.box", SITE, "a.box(359, 1, -1, 1)", rows),
        python("Catalog.footprint", SITE, "a.footprint([10, 10.6, 10.6, 10], [5, 5, 6.1, 6.1], 10)", rows),
        python("Match.table", SITE, "Match(a, b, 1.0).table()", pair),
        python("match_positions", SITE + ARRAYS, "match_positions(ra1, dec1, ra2, dec2, 1.0)", pair),
    ]
