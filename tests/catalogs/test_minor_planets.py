import gzip
from contextlib import suppress

import numpy as np
import pytest
from erfa import ufunc as erfa
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from skydiff.catalogs import dynamics, geometry, nights
from skydiff.catalogs.asteroids import MinorPlanets
from skydiff.catalogs.mpc import read_orbits
from skydiff.catalogs.orbits import OrbitFiles, elements_age, now_mjd, write_orbits
from skydiff.catalogs.planets import MJD_ZERO, PALOMAR, PLANET_GM, SUN_GM, planet_table
from skydiff.errors import InputError

# Number, start of the 30 s exposure, and ZTF's position and magnitude.
ZTF = [
    (594, 2458451.7519213, 20.072026, -25.3206853, 18.49),
    (692, 2458451.7523843, 16.1528657, -16.3646752, 15.03),
    (2830, 2458451.7528472, 15.0322974, -7.3571927, 17.94),
    (3960, 2458451.7528472, 15.7624651, -11.581019, 16.38),
    (4504, 2458451.7528472, 13.9890727, -6.2732631, 17.51),
    (4826, 2458451.7519213, 26.4646313, -24.5172872, 17.60),
    (1644, 2460235.614537, 280.5276816, -19.821205, 17.04),
]
MJD = 60_000.3


def line(number, *, epoch="K2325", uncertainty="0", a=2.7):
    """An invented orbit in the Minor Planet Center's format."""
    start = f"{number:05}   15.0   0.15 {epoch} {number * 7 % 360:9.5f}   70.00000   80.00000   10.00000  0.1000000"
    return f"{start}  0.22000000 {a:11.7f}  {uncertainty}".ljust(166) + f"({number}) Test".ljust(28) + "20200101\n"


def population(site, count, **changes):
    rng = np.random.default_rng(4)
    angles = {f"{name}_deg": rng.uniform(0, 360, count) for name in ("node", "perihelion", "mean_anomaly")}
    shape = {"a_au": rng.uniform(0.8, 3, count), "e": rng.uniform(0, 0.8, count), "h": 15, "epoch_mjd": MJD - 20}
    names = [str(number) for number in range(count)]
    write_orbits(site, names, inclination_deg=rng.uniform(0, 90, count), **angles | shape | changes)
    return MinorPlanets(site)


@pytest.mark.parametrize("epoch", ["2019-04-27", "2017-02-16"])
def test_real_asteroids_are_predicted_where_ztf_saw_them(catalog, site, test_data, epoch):
    path = test_data / f"minor-planets/mpcorb-{epoch}/MPCsample.dat"
    assert catalog("orbits", "import", path, "--json").json["bad_lines"] == 0
    numbers, jd, ra, dec, mag = np.transpose(ZTF)
    found = MinorPlanets(site).match(ra, dec, jd - MJD_ZERO + 15 / 86_400, observer=PALOMAR, exposure_s=30)
    for row, number in enumerate(numbers):
        [asteroid] = found[row]
        assert asteroid.name.startswith(f"({number:.0f})")
        assert asteroid.separation_arcsec < 0.5
        assert -0.6 < mag[row] - asteroid.mag < 1.5


def test_ceres_agrees_with_horizons_two_years_from_its_epoch(catalog, test_data):
    catalog("orbits", "import", test_data / "minor-planets/mpcorb-2020-05-31/MPCORB.excerpt.DAT")
    for mjd, ra, dec in ((59_740, 101.73343, 26.78554), (59_770, 116.30339, 25.79505)):
        [ceres] = catalog("orbits", "cone", "--ra", ra, "--dec", dec, "--radius", 1, "--mjd", mjd, "--json").json
        assert ceres["name"] == "(1) Ceres"


def test_real_comets_import_and_neowise_is_under_the_plough_in_july_2020(catalog, site, test_data):
    folder = test_data / "minor-planets/comets"
    stored = catalog("orbits", "import", folder / "Cometsample.dat", folder / "CometEls.txt", "--json").json
    assert stored["bad_lines"] == 0
    assert 1049 < stored["comets"] < 1052  # a comet in both files counts once
    [comet] = [body for body in MinorPlanets(site).cone(156, 45, 4 * 3600, 59_053) if "NEOWISE" in body.name]
    assert comet.is_comet
    assert 2 < comet.mag < 7


def integrated(state, start, end, planets=True):
    def slope(time, y):
        total = -SUN_GM * y[:3] / np.linalg.norm(y[:3]) ** 3
        if planets:
            places = erfa.plan94(MJD_ZERO, time, np.arange(1, 9, dtype=np.int32))[0]["p"]
            places[2] = erfa.epv00(MJD_ZERO, time)[0]["p"]
            places = np.vstack([places, places[2] + erfa.moon98(MJD_ZERO, time)["p"]])
            for offset, sign in ((places - y[:3], 1), (places, -1)):
                total += sign * PLANET_GM @ (offset / np.linalg.norm(offset, axis=1, keepdims=True) ** 3)
        return np.concatenate([y[3:], total])

    return solve_ivp(slope, (start, end), state, "DOP853", rtol=1e-11, atol=1e-13).y[:, -1]


@pytest.mark.parametrize("e", [0, 0.3, 0.97, 0.999999, 1, 1.000001, 3.4])
@pytest.mark.parametrize("days", [-900.0, 3.0])
def test_conics_of_every_shape_agree_with_numerical_integration(e, days):
    x, y, vx, vy = dynamics.conic_states(np.array([0.8]), np.array([float(e)]), np.array([days]))[0]
    expected = integrated([0.8, 0, 0, 0, np.sqrt(SUN_GM * (1 + e) / 0.8), 0], 0, days, planets=False)
    np.testing.assert_allclose([x, y, 0, vx, vy, 0], expected, atol=1e-8)


def test_propagation_agrees_with_a_careful_integrator_through_close_approaches():
    planets = planet_table(60_000, 60_001).states[0]
    past_earth = planets[2] + [0.002, 0, 0.001, 0, 0.005, 0.002]
    past_jupiter = planets[4] + [0.1, 0, 0.05, 0, 0.003, 0]
    for state in ([2.5, 0, 0, 0, 0.011, 0.002], [0.15, 0, 0, 0, 0.058, 0.01], past_earth, past_jupiter):
        before = integrated(state, 60_000, 59_950)
        moved = nights.propagate(before[None], np.array([59_950.0]), 60_100.0)[0]
        assert np.linalg.norm(moved[:3] - integrated(state, 60_000, 60_100)[:3]) < 2e-6  # 0.4" from 1 au


def test_the_index_loses_no_body_at_either_end_of_the_day(site):
    planets = population(site, 3000)
    assert len(planets.day(MJD).tiers) >= 4
    for mjd in (60_000.001, 60_000.999):
        everything = planets.cone(0, 0, 648_000, mjd, PALOMAR)
        assert len(everything) == 3000
        found = planets.match(
            [body.ra for body in everything], [body.dec for body in everything], mjd, observer=PALOMAR
        )
        assert [found[row][0].name for row in range(3000)] == [body.name for body in everything]


def test_a_body_passing_the_earth_is_found_with_its_parallax(site, monkeypatch):
    planets = population(site, 1, epoch_mjd=60_000.0)
    state = planet_table(60_000, 60_001).states[0, 2] + [0.001, -0.002, 0.001, 0, 0.006, 0]
    monkeypatch.setattr(nights, "conic_states", lambda *_: state[None])
    [seen], [central] = (planets.cone(0, 0, 648_000, MJD, observer) for observer in (PALOMAR, None))
    assert geometry.separation_arcsec(seen.ra, seen.dec, central.ra, central.dec) > 1000
    [matched] = planets.match(seen.ra, seen.dec, MJD, observer=PALOMAR, exposure_s=60)[0]
    assert matched.radius_arcsec > seen.radius_arcsec + 100  # it trails


def test_the_radius_grows_with_uncertainty_and_age_up_to_a_limit(site):
    def radius(**changes):
        return population(site, 1, **changes).cone(0, 0, 648_000, MJD, PALOMAR)[0].radius_arcsec

    assert 3 < radius() < radius(epoch_mjd=MJD - 2000) < radius(uncertainty=4) < radius(uncertainty=9) == 60


def test_a_day_is_made_once_and_later_ones_continue_from_it(site, monkeypatch):
    planets = population(site, 50, epoch_mjd=MJD - 300)
    direct = planets.cone(0, 0, 648_000, MJD + 8)
    for path in planets.files.folder.glob("day-*"):
        path.unlink()
    MinorPlanets(site).day(MJD)
    monkeypatch.setattr(OrbitFiles, "read", None)
    monkeypatch.setattr(nights, "KEPT_BYTES", 0)
    for day in range(9):
        continued = MinorPlanets(site).cone(0, 0, 648_000, MJD + day)
    assert [body.dec for body in continued] == pytest.approx([body.dec for body in direct], abs=0.02 / 3600)
    assert len(list(planets.files.folder.glob("day-*"))) == nights.KEPT_DAYS[0]
    monkeypatch.setattr(nights, "propagate", None)
    assert len(MinorPlanets(site).day(MJD + 8).states) == 50


def test_lines_without_an_orbit_are_reported(catalog, site, tmp_path):
    assert elements_age(site) is None
    path = tmp_path / "MPCORB.DAT"
    text = "A header\n" + "-" * 160 + "\n" + line(1) + "\n" + line(2, a=-1) + line(3, uncertainty="E") + line(4)[:60]
    path.write_text(text.replace("\n", "\r\n"))
    result = catalog("orbits", "import", path)
    assert "2 asteroids" in result.out
    assert "2 lines with no possible orbit: 5, 7" in result.err
    age = elements_age(site)
    assert (age.orbits, age.imported_days, age.epoch_days) == pytest.approx((2, 0, now_mjd() - 59_980), abs=0.01)
    path.write_text("ra,dec\n1,2\n")
    assert catalog("orbits", "import", path).status == 2


def test_a_damaged_first_line_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "orbits").write_text(line(1)[:60] + "\n" + line(2))
    assert read_orbits(tmp_path / "orbits").bad_lines == [1]


@pytest.mark.parametrize("mjd", [MJD, MJD + 1])
@pytest.mark.parametrize("kept_bytes", [0, 2000])
def test_a_day_cut_short_on_disk_is_made_again(site, mjd, kept_bytes):
    population(site, 50).day(MJD)
    [path] = OrbitFiles(site).folder.glob("day-*")
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert len(MinorPlanets(site).day(mjd).states) == 50


def test_refresh_keeps_the_former_orbits_unless_the_download_is_whole(catalog, configure, serve, site):
    replies = [gzip.compress("".join(map(line, range(1, 21))).encode())]
    configure(f'[catalogs]\norbit_urls = ["{serve(lambda *_: replies[0])}/MPCORB.DAT.gz"]')
    assert catalog("orbits", "refresh", "--json").json["asteroids"] == 20
    assert len(list(OrbitFiles(site).folder.glob("day-*"))) >= 2
    for reply in (replies[0][:-20], line(1).encode(), b"<html>Down for maintenance</html>"):
        replies[0] = reply
        result = catalog("orbits", "refresh")
        assert (result.status, "former orbits stay" in result.err, elements_age(site).orbits) == (1, True, 20)


COMET = "    CK20A010  2020 07  3.6813  0.500000  0.999000   37.0000   61.0000  128.0000  20200723   7.5  4.0  C/Test\n"


@settings(max_examples=200)
@given(st.sampled_from([line(1), COMET]), st.integers(0, 200), st.text("09 -.eKV\né", min_size=1, max_size=4))
def test_any_line_gives_a_finite_orbit_or_a_message(tmp_path, text, place, damage):
    path = tmp_path / "orbits"
    path.write_text(text[:place] + damage + text[place + len(damage) :])
    with suppress(InputError):
        for elements in read_orbits(path).elements.values():
            assert np.isfinite(nights.conic_states(elements, np.full(len(elements), MJD))).all()
