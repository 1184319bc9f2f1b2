from dataclasses import replace

import numpy as np
import pytest

from benchmarks.solver import OWN_SOLVER, draw, trial
from benchmarks.solver_scenes import make_scene
from skydiff.astrometry.solver import Hint, SolveError
from skydiff.astrometry.sphere import deproject, project
from skydiff.astrometry.stars import Stars
from skydiff.astrometry.wcs import pixel_grid
from skydiff.astrometry.zeropoint import _calibrators
from skydiff.imaging.exposure import Exposure
from skydiff.imaging.measure import measure
from skydiff.solve.catalog import StarCatalog
from skydiff.solve.image import calibrate

SHAPE = (768, 768)


def solve(scene, *, exposure=None, stars=None, hint=None):
    catalog = StarCatalog("test", (scene.stars if stars is None else stars).cone, "mag")
    return calibrate(measure(exposure or scene.exposure), catalog, [hint or scene.hint], settings=OWN_SOLVER)


def worst_mas(scene, result):
    return scene.errors_mas(result.solution.wcs, pixel_grid(scene.exposure.data.shape)).max()


@pytest.fixture(scope="module")
def scene():
    return make_scene(1, shape=(1024, 1024), reach_deg=1.3, distortion_px=2.0)


@pytest.mark.parametrize("seed", range(10))
def test_sparse_to_crowded_across_ra_zero_and_at_the_pole(seed):
    outcome = trial(draw(seed, (4096, 2048) if seed % 4 < 2 else (1024, 1024))[1])
    assert outcome["map mas"] < (1000, 300, 50, 50)[seed % 4]
    assert outcome["zero point mmag"] < 25


@pytest.mark.parametrize("centre", [(0.0, 10.0), (123.0, 90.0), (300.0, -89.95)])
def test_pointing_off_by_half_a_degree_in_awkward_places(centre):
    scene = make_scene(2, centre=centre, off_deg=0.5, shape=SHAPE, reach_deg=1.0)
    result = solve(scene)
    assert result.summary["method"] == "wide search"
    assert worst_mas(scene, result) < 150


def test_mirrored_and_rotated_cameras():
    seen = set()
    for seed in range(6):
        scene = make_scene(seed, shape=(400, 400), reach_deg=0.3, distortion_px=0.0)
        result = solve(scene)
        assert worst_mas(scene, result) < 150
        assert result.summary["mirrored"] == (np.linalg.det(scene.turn) < 0)
        seen.add(result.summary["mirrored"])
    assert seen == {True, False}


def test_a_nearly_empty_field():
    scene = make_scene(3, shape=(1024, 1024), stars_per_mpx=25, galaxies_per_mpx=5, off_deg=0.05, distortion_px=0.0)
    result = solve(scene)
    assert result.summary["stars"] < 12
    assert worst_mas(scene, result) < 700


@pytest.mark.parametrize("scale", [2.02, 0.34, None])
def test_a_wrong_or_unknown_scale_is_searched_for(scene, scale):
    result = solve(scene, hint=replace(scene.hint, scale_arcsec=scale))
    assert result.solution.scale_arcsec == pytest.approx(1.01, rel=2e-3)


def test_bright_stars_within_30_mas_and_10_mmag(scene):
    outcome = trial(scene)
    assert outcome["star mas"] < 30
    assert outcome["map mas"] < 30
    assert outcome["star mmag"] < 10
    assert outcome["zero point mmag"] < 10


@pytest.mark.parametrize(("stars_per_mpx", "fwhm_px", "beta"), [(6000, 6.0, 2.5), (3000, 9.0, 3.2), (3000, 8.0, 5.0)])
def test_crowding_in_poor_seeing_leaves_the_zero_point_true(stars_per_mpx, fwhm_px, beta):
    scene = make_scene(11, shape=(1024, 1024), stars_per_mpx=stars_per_mpx, fwhm_px=fwhm_px, beta=beta, reach_deg=0.25)
    assert solve(scene).zero_point.mean == pytest.approx(scene.zero_point, abs=0.015)


@pytest.mark.parametrize("off_mag", [0.2, -0.2, 0.05])
def test_a_catalogue_whose_brightest_stars_are_saturated_leaves_the_zero_point_true(scene, off_mag):
    clean = solve(scene)
    used = clean.solution.stars.mag[_calibrators(measure(scene.exposure), clean.solution)]
    brightest = scene.stars.mag < np.quantile(used, 0.15)
    zero = solve(scene, stars=replace(scene.stars, mag=scene.stars.mag + off_mag * brightest)).zero_point
    assert zero.mean == pytest.approx(clean.zero_point.mean, abs=0.015)


def test_a_catalogue_with_unstated_errors_keeps_its_bright_stars(scene):
    noisy = replace(scene.stars, mag=scene.stars.mag + np.random.default_rng(0).normal(0, 0.1, len(scene.stars)))
    zero = solve(scene, stars=noisy).zero_point
    assert zero.stars >= solve(scene).zero_point.stars - 2
    assert zero.mean == pytest.approx(scene.zero_point, abs=3 * zero.error)


def test_the_limit_is_that_of_a_five_sigma_point_source(scene):
    area = scene.pair.psf.noise_area(512, 512, (1024, 1024))[0]
    expected = scene.zero_point - 2.5 * np.log10(5 * scene.pair.noise * np.sqrt(area))
    assert solve(scene).zero_point.limiting_mag == pytest.approx(expected, abs=0.1)


def test_zero_point_gradient_and_colour_term(scene):
    tilt = np.linspace(-0.1, 0.1, 1024)
    dimmed = replace(scene.exposure, data=(scene.exposure.data * 10 ** (0.4 * tilt)).astype(np.float32))
    dimmed.data[scene.exposure.data >= dimmed.saturation] = 60_000
    color = np.random.default_rng(0).uniform(0, 1.5, len(scene.stars))
    stars = replace(scene.stars, mag=scene.stars.mag + 0.2 * (color - 0.75), color=color)
    zero = solve(scene, exposure=dimmed, stars=stars).zero_point
    assert zero.color_term == pytest.approx(0.2, abs=0.015)
    at_middle_colour = zero.at([[100, 500], [923, 500]]) + zero.color_term * (0.75 - zero.color_pivot)
    assert at_middle_colour == pytest.approx(scene.zero_point + tilt[[100, 923]], abs=0.015)


def test_proper_motions_are_applied(scene):
    motion = np.random.default_rng(0).normal([40, -20], 30, (len(scene.stars), 2))
    ra, dec = deproject(project(scene.stars.ra, scene.stars.dec, scene.centre) - 10 * motion / 3.6e6, scene.centre)
    old = replace(scene.stars, ra=ra, dec=dec, pmra=motion[:, 0], pmdec=motion[:, 1], epoch=np.full(len(ra), 2016.0))
    assert worst_mas(scene, solve(scene, stars=old)) > 300
    assert worst_mas(scene, solve(scene, stars=old.at(61_041.0))) < 100


def test_a_catalogue_of_other_stars_is_never_matched():
    for seed, density in enumerate((30, 300, 5000)):
        scene = make_scene(seed, shape=(512, 512), stars_per_mpx=density, reach_deg=0.3)
        other = make_scene(seed + 50, shape=(512, 512), stars_per_mpx=density, reach_deg=0.3)
        with pytest.raises(SolveError):
            solve(scene, stars=other.stars)


def noise(level, sigma):
    data = np.random.default_rng(0).normal(level, sigma, SHAPE).astype(np.float32)
    data.flat[::9001] += 3000  # hot pixels
    return Exposure(data=data, gain=1.6)


def failure(scene, **changes):
    with pytest.raises(SolveError) as caught:
        solve(scene, **changes)
    return caught.value


def test_a_closed_dome_is_named(scene):
    error = failure(scene, exposure=noise(0.5, 4))
    assert (error.cause, "dome" in str(error)) == ("closed_dome", True)


def test_clouds_are_named(scene):
    error = failure(scene, exposure=noise(3000, 43))
    assert (error.cause, "clouds" in str(error)) == ("clouds", True)


@pytest.mark.parametrize("trail_px", [8.0, 20.0, 60.0])
def test_trailed_stars_are_named(trail_px):
    scene = make_scene(4, shape=SHAPE, trail_px=trail_px, reach_deg=0.3)
    try:
        result = solve(scene)
    except SolveError as error:
        assert error.cause == "trailed"
    else:
        assert "trailed" in result.warnings[0]
        assert worst_mas(scene, result) < 1000 * trail_px


def test_a_catalogue_that_does_not_cover_the_field_is_named(scene):
    error = failure(scene, hint=Hint(centre=(30.0, -40.0), scale_arcsec=1.0))
    assert error.cause == "not_covered"
    assert "RA 30.000, Dec -40.000" in str(error)
    assert failure(scene, stars=Stars(ra=np.empty(0), dec=np.empty(0), mag=np.empty(0))).cause == "not_covered"


def test_a_catalogue_over_part_of_the_field_gives_a_warning(scene):
    assert not solve(scene).warnings
    assert "extrapolated" in solve(scene, stars=scene.stars.cone(scene.centre, 0.07)).warnings[-1]


def test_a_catalogue_that_lacks_the_bright_stars():
    scene = make_scene(1, shape=SHAPE, stars_per_mpx=8000, reach_deg=0.2)
    assert worst_mas(scene, solve(scene, stars=scene.stars[scene.stars.mag > 15.5])) < 100


def test_cosmic_rays_that_passed_for_the_stars_do_no_harm():
    scene = make_scene(5, shape=(2048, 2048), stars_per_mpx=12, fwhm_px=3.8, off_deg=0.2, reach_deg=1.2)
    measured = measure(scene.exposure)
    misled = replace(measured, fwhm=1.8, sources=replace(measured.sources, is_star=measured.sources.fwhm < 2.5))
    assert worst_mas(scene, calibrate(misled, scene.catalog, [scene.hint], settings=OWN_SOLVER)) < 1000
