import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS

from skydiff.catalogs import sorting, writer, zones
from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.store import Store, guess_kind
from skydiff.errors import InputError, SkydiffError
from tests.catalogs.skies import AWKWARD, clumps, coords


def ids(table):
    return sorted(table["id"].to_pylist())


@pytest.fixture
def sky(store, monkeypatch):
    monkeypatch.setattr(writer, "GROUP_ROWS", 16)
    rows = clumps(3, 2000, 400)
    return rows, store.write("sky", rows)


@pytest.mark.parametrize("run_bytes", [1 << 20, 3000])
def test_buckets_hold_their_zones_in_order_whether_or_not_rows_were_spilled(store, monkeypatch, run_bytes):
    monkeypatch.setattr(sorting, "RUN_BYTES", run_bytes)
    monkeypatch.setattr(writer, "GROUP_ROWS", 50)
    rows = pa.table(clumps(1, 300, 500)).take(np.random.default_rng(0).permutation(4500))
    catalog = store.write_batches("sky", rows.schema, (rows.slice(start, 100) for start in range(0, 4500, 100)))
    for path in catalog.path.glob("rows_*"):
        table = pq.read_table(path)
        zone = zones.zone_of(table["dec"].to_numpy())
        keys = list(zip(zone.tolist(), table["ra"].to_pylist(), strict=True))
        assert keys == sorted(keys)
        assert {zones.bucket_file(each % 64) for each in zone} == {path.name}
    assert catalog.read().sort_by("id").to_pydict() == rows.sort_by("id").to_pydict()
    assert not list(catalog.path.glob("*.arrow"))


def test_cones_find_what_astropy_finds_nearest_first(sky):
    rows, catalog = sky
    for ra, dec in AWKWARD:
        separation = coords(rows).separation(SkyCoord(ra, dec, unit="deg")).arcsec
        for radius in (300, 4000, 400_000):
            found = catalog.cone(ra, dec, radius)
            assert ids(found) == np.flatnonzero(separation <= radius).tolist()
            np.testing.assert_allclose(found["separation_arcsec"], np.sort(separation[ids(found)]), atol=1e-6)


def test_boxes_run_through_ra_zero(sky):
    rows, catalog = sky
    ra, dec = rows["ra"], rows["dec"]
    assert ids(catalog.box(359.5, 0.2, -1, 30)) == list(
        np.flatnonzero(((ra >= 359.5) | (ra <= 0.2)) & (dec >= -1) & (dec <= 30))
    )
    assert ids(catalog.box(0, 360, 89.5, 90)) == list(np.flatnonzero(dec >= 89.5))


@pytest.mark.parametrize("centre", [(0, 30), (123, 89.9)])
@pytest.mark.parametrize("mirror", [1, -1])
def test_a_footprint_holds_the_rows_on_the_ccd(sky, centre, mirror):
    rows, catalog = sky
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], centre, [1000, 2000]
    wcs.wcs.cd = np.array([[0.8 * mirror, 0.6], [-0.6 * mirror, 0.8]]) / 3600
    corners = wcs.pixel_to_world_values([0, 2000, 2000, 0], [0, 0, 4000, 4000])
    x, y = wcs.world_to_pixel_values(rows["ra"], rows["dec"])
    near = coords(rows).separation(SkyCoord(*centre, unit="deg")) < 5 * units.deg
    for margin in (0, 200):
        inside = near & (abs(x - 1000) <= 1000 + margin) & (abs(y - 2000) <= 2000 + margin)
        assert ids(catalog.footprint(*corners, margin)) == list(np.flatnonzero(inside))
    with pytest.raises(InputError, match="convex"):
        catalog.footprint(*(values[[0, 2, 1, 3]] for values in corners))


def test_a_search_reads_only_nearby_row_groups(sky, monkeypatch):
    _, catalog = sky
    read, original = [], Catalog.read_groups
    monkeypatch.setattr(Catalog, "read_groups", lambda self, *args: read.append(original(self, *args)) or read[-1])
    assert len(catalog.cone(180, 0.25, 30, ["id"])) > 0
    assert len(read[0]) <= 4 * 16


def test_searching_imports_no_heavy_library(sky, site):
    script = (
        "import sys, pathlib; from skydiff.site import Site; from skydiff.catalogs.store import Store;"
        "assert len(Store(Site(pathlib.Path(sys.argv[1]))).open('sky').cone(0, 0, 999));"
        "print(sorted({'numba', 'pandas', 'astropy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, site.root], text=True) == "[]\n"


def test_a_killed_import_leaves_the_former_catalogue_whole(store, site):
    store.write("c", {"ra": [1.0], "dec": [2.0]})
    script = (
        "import os, sys, pathlib, pyarrow as pa\n"
        "from skydiff.site import Site; from skydiff.catalogs.store import Store\n"
        "rows = pa.table({'ra': [5.0, 6.0], 'dec': [5.0, 60.0]})\n"
        "Store(Site(pathlib.Path(sys.argv[1]))).write_batches('c', rows.schema, [rows],"
        " progress=lambda stage, _: stage == 'Writing' and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, site.root]).returncode == -signal.SIGKILL
    assert store.open("c").read().to_pylist() == [{"ra": 1, "dec": 2}]
    assert len(list(store.root.glob("c/data-*"))) == 2
    store.write("c", {"ra": [3.0], "dec": [4.0]})
    assert len(list(store.root.glob("c/data-*"))) == 1


def test_an_open_catalogue_survives_its_replacement(store):
    old = store.write("c", {"ra": [1.0], "dec": [2.0]}, kind="agn")
    new = store.write("c", {"ra": [3.0], "dec": [4.0]})
    assert (old.read()["ra"].to_pylist(), new.read()["ra"].to_pylist(), new.kind) == ([1], [3], "agn")


def test_bad_rows_are_counted_reported_and_kept(catalog, store, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("id,ra,dec\n1,10,20\n2,,20\n3,10,90.1\n4,-3,0\n5,361,0\n6,here,0\n7,360,-90\n8,nan,inf\n")
    result = catalog("import", path, "--name", "t", "--json")
    assert (result.json["rows"], result.json["bad_rows"]) == (2, 6)
    assert "left out 6 rows" in result.err
    assert ids(store.open("t").read()) == [1, 7]
    assert pq.read_table(store.open("t").path / zones.REJECTED_FILE)["_row"].to_pylist() == [2, 3, 4, 5, 6, 8]
    path.write_text("id,ra,dec\n1,20,100\n")
    assert catalog("import", path, "--name", "t").status == 2
    assert store.open("t").rows == 2


def test_import_list_cone_and_remove(catalog, tmp_path):
    path = tmp_path / "t.txt"
    path.write_text("ra,RAJ2000,DEJ2000,mag,x\nno,12:00:00,-05:30:00,,1\n")
    assert catalog("import", path, "--name", "my_stars", "--columns", "RA,mag").status == 0
    assert [(row["name"], row["kind"]) for row in catalog("list", "--json").json] == [("my_stars", "star")]
    [row] = catalog("cone", "my_stars", "--ra", "12:00:00", "--dec=-5.5", "--radius", 1, "--json").json
    assert (row["ra"], row["dec"], row["mag"], row["ra_original"], "x" in row) == (180, -5.5, None, "no", False)
    assert catalog("remove", "my_stars").status == 0
    assert catalog("list", "--json").json == []


@pytest.mark.parametrize("name", ["../up", "", "_orbits", "a/b", "x" * 101])
def test_names_stay_inside_the_store(store, name):
    with pytest.raises(InputError, match="cannot name"):
        store.write(name, {"ra": [1.0], "dec": [1.0]})


def test_an_empty_catalogue_can_be_searched(store):
    catalog = store.write("none", {"ra": np.empty(0), "dec": np.empty(0)})
    assert catalog.cone(0, 0, 10).column_names == ["ra", "dec", "separation_arcsec"]


def test_damage_and_newer_formats_are_named(site, store):
    catalog = store.write("c", {"ra": [1.0], "dec": [2.0]})
    next(catalog.path.glob("rows_*")).write_bytes(b"lost")
    with pytest.raises(SkydiffError, match="damaged"):
        catalog.cone(1, 2, 1)
    manifest = store.root / "c" / zones.MANIFEST_FILE
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="newer skydiff"):
        Store(site).open("c")


def test_kinds_are_guessed_from_whole_words():
    names = ["Gaia_DR3", "CLU_20190625", "milliquas_v8", "variable-stars", "clusters", "starbursts"]
    assert list(map(guess_kind, names)) == ["star", "galaxy", "agn", "variable", "other", "other"]


def test_every_kind_of_parquet_column_comes_through_a_match(catalog, tmp_path):
    columns = {
        "view": pa.array(["a", None, "c"], pa.string_view()),
        "bytes": pa.array([b"a", b"", b"c"], pa.binary_view()),
        "category": pa.array(["x", "y", "x"]).dictionary_encode(),
        "lists": pa.array([[1], [2, 3], None]),
        "gaps": pa.array([None, 2**62 + 1, 3]),
        "large": pa.array([2**63 + 5, 2, 3], pa.uint64()),
        "small": pa.array([-1, 2, 3], pa.int8()),
        "flag": pa.array([True, False, True]),
    }
    pq.write_table(pa.table({"ra": [1.0, 2.0, 3.0], "dec": [0.0] * 3} | columns), tmp_path / "in.parquet")
    assert catalog("import", tmp_path / "in.parquet", "--name", "x").status == 0
    assert catalog("match", "x", "x", "--radius", 1, "-o", tmp_path / "out.parquet").status == 0
    pairs = pq.read_table(tmp_path / "out.parquet")
    for name, values in columns.items():
        assert pairs[f"{name}_a"].to_pylist() == pairs[f"{name}_b"].to_pylist() == values.to_pylist()


def test_a_stored_catalogues_folder_imports_and_matches_without_its_margins(catalog, store, tmp_path):
    folder = store.write("first", {"ra": [1.0, 2.0], "dec": [0.0001, 0.1]}).path
    assert list(folder.glob("margin_*"))
    assert catalog("import", folder, "--name", "again", "--json").json["rows"] == 2
    assert catalog("match", folder, "first", "--radius", 1, "-o", tmp_path / "p.parquet", "--json").json["pairs"] == 2
    assert catalog("match", folder, "first", "--radius", 1, "-o", folder / "p.parquet").status == 2


def test_a_catalogue_with_a_damaged_manifest_can_be_removed(catalog, store):
    store.write("broken", {"ra": [1.0], "dec": [2.0]})
    (store.root / "broken/catalog.json").write_text("{")
    assert (catalog("remove", "broken").status, store.names()) == (0, [])


def test_displaced_coordinate_columns_never_share_a_name(catalog, store, tmp_path):
    (path := tmp_path / "t.csv").write_text("ra,ra_original,x,y\n1,2,3,4\n")
    catalog("import", path, "--name", "t", "--ra-column", "x", "--dec-column", "y")
    assert list(store.open("t").read().to_pylist()[0].values()) == [1, 2, 3, 4, 3, 4]
