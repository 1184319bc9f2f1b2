import json

import msgspec
import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM

from skydiff.catalogs import matching, writer
from skydiff.catalogs.asteroids import MinorPlanets
from skydiff.catalogs.context import Context
from skydiff.catalogs.orbits import write_orbits
from skydiff.catalogs.planets import PALOMAR
from skydiff.errors import InputError
from tests.catalogs.skies import astropy_pairs, clumps

MJD = 61_041.0  # the start of 2026
ARCSEC = 1 / 3600


def at(*ras, **columns):
    return {"ra": np.array(ras, float), "dec": np.zeros(len(ras))} | columns


def test_each_kind_of_source_gives_its_verdict_and_reason(site, store):
    store.write(
        "stars", at(10, 20, 30, 50, 60, name=list("abcde"), parallax=[0, 0, 0, 0, 9.0], parallax_error=[1.0] * 5)
    )
    store.write("vsx", at(20, name=["RR Lyr"]))
    store.write("quasars", at(30, z=[np.nan]))
    store.write("clu", at(40, 50, 60, name=["NGC 1", "NGC 2", "NGC 3"], distmpc=[100.0] * 3))
    store.write("misc", at(70))
    store.write("scratch", at(80), kind="none")
    found = Context(site).lookup(
        [10, 20, 30, 40, 50, 60, 70, 80, np.nan], [ARCSEC] * 3 + [10 * ARCSEC] + [0] * 5, MJD, 17
    )
    verdicts = ["star", "variable", "agn", "hosted", "nuclear", "star", "unknown", "unknown", "unknown"]
    assert [each.verdict for each in found] == verdicts
    assert found[1].reason == '1.0" from variable star RR Lyr (vsx)'
    assert found[3].reason == '10.0" from galaxy NGC 1 (clu), 4.6 kpc at 100 Mpc, absolute magnitude -18.0'
    assert "misc" in found[6].reason
    assert "minor planets were not checked" in found[7].reason
    assert found[8].matches == {"clu": [], "misc": [], "quasars": [], "stars": [], "vsx": []}
    plain = json.loads(json.dumps(msgspec.to_builtins(found), allow_nan=False))
    assert plain[2]["matches"]["quasars"] == [{"ra": 30, "dec": 0, "z": None, "separation_arcsec": pytest.approx(1)}]


def test_a_hosts_reach_is_in_kpc_and_fixed_for_near_galaxies(site, store):
    store.write("glade", at(10, 20, 30, 40, z=[0.1, 0.005, np.nan, -0.001]))
    offsets = np.array([16, 17, 290, 4, 6, 100])
    found = Context(site).lookup([10, 10, 20, 30, 30, 40], offsets * ARCSEC, MJD, 20)
    assert [each.host is not None for each in found] == [True, False, True, True, False, True]
    universe = FlatLambdaCDM(70, 0.3)
    assert found[0].host.offset_kpc == pytest.approx(16 / universe.arcsec_per_kpc_proper(0.1).value, rel=1e-4)
    assert found[0].host.absolute_mag == pytest.approx(20 - universe.distmod(0.1).value, abs=1e-3)
    assert found[0].matches["glade"][0]["distance_kpc"] == found[0].host.offset_kpc
    assert (found[3].host.offset_kpc, found[5].host.absolute_mag) == (None, None)


def test_the_host_is_the_galaxy_whose_reach_the_candidate_is_deepest_in(site, store):
    store.write("galaxies", at(10 + 12 * ARCSEC, 10 - 30 * ARCSEC, name=["far", "near"], distmpc=[500.0, 50.0]))
    [found] = Context(site).lookup(10, 0, MJD)
    assert (found.host.name, [row["name"] for row in found.matches["galaxies"]]) == ("near", ["far", "near"])


def test_a_reason_reads_plainly_for_a_distant_galaxy(site, store):
    store.write("hosts", at(10, name=["galaxy 7"], distmpc=[1063.0]))
    assert Context(site).lookup(10, 0, MJD)[0].reason == '0.0" from galaxy 7 (hosts), 0.0 kpc at 1060 Mpc'


@pytest.mark.parametrize("epoch", [2016.0, 57388.5, 2457389.0, -999.0, "J2016.0"])
def test_stars_are_moved_to_the_date(site, store, epoch):
    store.write("gaia", at(0, pmra=[-600.0], pmdec=[800.0], ref_epoch=[epoch]))
    then, now = Context(site).lookup([0, 360 - 6 * ARCSEC], [0, 8 * ARCSEC], MJD)
    assert (then.verdict, now.verdict) == ("unknown", "star")
    assert now.matches["gaia"][0]["separation_arcsec"] < 0.01


def test_rules_set_the_name_radius_columns_and_distance_rule(site, store, configure):
    store.write("ned", at(10, 10 + ARCSEC, 20, shift=[0.05] * 3, x=[1, 2, 3]))
    rule = 'catalog = "ned"\nradius_arcsec = 60\ncolumns = ["x"]\nmax_matches = 1\nredshift_column = "shift"'
    configure(f"[context.catalogs.NED_2024]\n{rule}\ndistance_max_kpc = 10")
    context = Context(site)
    inside, outside = context.lookup([10, 20], [9 * ARCSEC, 11 * ARCSEC], MJD)
    [row] = inside.matches["NED_2024"]
    assert (row["x"], outside.matches) == (1, {"NED_2024": []})
    assert list(row) == ["x", "ra", "dec", "separation_arcsec", "distance_kpc"]
    configure('[context.catalogs.ned]\ncolumns = ["shfit"]')
    with pytest.raises(InputError, match="did you mean 'shift'"):
        Context(site).lookup(10, 0, MJD)


@pytest.mark.parametrize("memory_mb", [0, 100])
def test_matches_are_astropys_from_disk_and_from_memory(site, store, configure, monkeypatch, memory_mb):
    monkeypatch.setattr(writer, "GROUP_ROWS", 8)
    monkeypatch.setattr(matching, "CHUNK_BYTES", 1000)
    stars, alerts = clumps(1, 2), clumps(2, 2)
    store.write("stars", stars)
    configure(f"[context]\nmemory_mb = {memory_mb}\ncatalogs.stars.max_matches = 100")
    found = Context(site).lookup(alerts["ra"], alerts["dec"], MJD)
    pairs = [(row, match["id"]) for row, each in enumerate(found) for match in each.matches["stars"]]
    assert sorted(pairs) == sorted(astropy_pairs(alerts, stars, 2))


def test_a_new_import_is_noticed(site, store):
    context = Context(site)
    assert context.lookup([], [], MJD) == []
    for ra, verdict in ((10, "star"), (20, "unknown")):
        store.write("stars", at(ra))
        assert context.lookup(10, 0, MJD)[0].verdict == verdict
        assert context.lookup([], [], MJD) == []


def test_an_asteroid_claims_only_what_it_could_be(site, store, catalog):
    angles = dict.fromkeys(["inclination_deg", "node_deg", "perihelion_deg", "mean_anomaly_deg"], 33)
    write_orbits(site, ["(1) Test"], epoch_mjd=MJD, a_au=2.5, e=0.1, h=15, **angles)
    [body] = MinorPlanets(site).cone(0, 0, 648_000, MJD, PALOMAR)
    mags, dates = body.mag + np.array([0, -5, 0, 0, 0]), [MJD, MJD, MJD, MJD + 0.1, np.nan]
    found = Context(site).lookup(body.ra, body.dec, dates, mags, observer=PALOMAR, positive=[1, 1, 0, 1, 1])
    assert [each.verdict for each in found] == ["asteroid", *["unknown"] * 4]
    assert "too faint" in found[1].reason
    said = catalog("context", "--ra", body.ra, f"--dec={body.dec}", "--mjd", MJD).out
    assert said.startswith("asteroid: ")
