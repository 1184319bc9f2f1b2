"""Properties of the single steps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reproject import reproject_interp
from scipy import fft, ndimage

from skydiff.imaging import fourier
from skydiff.imaging.defects import label_touching
from skydiff.imaging.measure import measure
from skydiff.imaging.mesh import measure_mesh
from skydiff.imaging.photometry import fit_sources
from skydiff.imaging.psf import measure_psf
from skydiff.imaging.robust import kth_least
from skydiff.imaging.warp import Mapping, warp
from tests.imaging.skies import small_pair

seeds = st.integers(0, 2**32 - 1)


@given(st.lists(st.integers(-5, 5) | st.floats(-9, 9), min_size=1, max_size=60), seeds)
@settings(deadline=None)
def test_kth_least_is_that_of_the_sorted_values(values, seed):
    k = seed % len(values)
    assert kth_least(np.array(values, float), k) == sorted(values)[k]


@given(st.integers(7, 70), st.integers(7, 70), seeds)
def test_transforms_convolve_in_single_precision(rows, columns, seed):
    random = np.random.default_rng(seed)
    image, stamp = random.random((rows, columns), np.float32), random.random((7, 7), np.float32)
    size = (fourier.fast_length(rows + 3), fourier.fast_length(columns + 3))
    assert size[0] == fft.next_fast_len(rows + 3, real=True)
    response = fourier.transform(stamp, size)
    np.testing.assert_allclose(fourier.centred_stamps(response, size, 3), stamp, atol=1e-5)
    result = fourier.backward(fourier.forward(image, size) * response, size)[:rows, :columns]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, ndimage.convolve(image, stamp, mode="constant"), atol=1e-4)


def blob(shape, x, y, sigma):
    rows, columns = np.indices(shape)
    return (np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2)) / (2 * np.pi * sigma**2)).astype(
        np.float32
    )


@given(st.floats(0, 2 * np.pi), st.floats(0.6, 1.4), st.booleans(), st.floats(-3, 3), st.floats(-3, 3))
def test_warp_keeps_flux_and_place(angle, scale, flip, dx, dy):
    turn = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * [-1 if flip else 1, 1]
    mapping = Mapping.from_function(lambda xy: (xy - [40 + dx, 35 + dy]) @ turn + 50, (70, 81))
    image, _ = warp(blob((100, 100), 50, 50, 1.8), np.zeros((100, 100), np.uint16), mapping)
    assert image.sum() == pytest.approx(1, abs=8e-3)
    assert ndimage.center_of_mass(image) == pytest.approx((35 + dy, 40 + dx), abs=0.02)


def test_warp_agrees_with_reproject():
    pair = small_pair(40, shape=(150, 200), rotation_deg=25, distortion_px=0.1)
    smooth = ndimage.gaussian_filter(pair.reference.data - pair.settings.reference_sky, 2)
    expected, _ = reproject_interp((smooth, pair.reference.wcs), pair.wcs, (150, 200), order="bicubic")
    image, mask = warp(
        smooth, np.zeros(smooth.shape, np.uint16), Mapping.from_wcs(pair.wcs, pair.reference.wcs, (150, 200))
    )
    assert not mask.any()
    assert np.abs(image - expected).max() < 0.01 * expected.max()


@given(seeds, st.floats(0.02, 0.6))
def test_touching_pixels_are_grouped_as_scipy_does(seed, density):
    image = np.random.default_rng(seed).random((17, 23)) < density
    labels, count = ndimage.label(image, np.ones((3, 3)))
    roots = label_touching(np.flatnonzero(image), 23)
    assert len(set(roots)) == len(set(zip(roots, labels[image], strict=True))) == count


@settings(max_examples=25)
@given(seeds, st.integers(130, 300), st.integers(130, 300), st.floats(1e-6, 1e6))
def test_mesh_finds_a_sloping_sky_and_its_noise_among_outliers(seed, height, width, unit):
    rng = np.random.default_rng(seed)
    sky = 50 + 0.004 * np.arange(width) - 0.002 * np.arange(height)[:, None]
    data = (sky + rng.normal(size=sky.shape) + 100 * (rng.random(sky.shape) < 0.03)) * unit
    level, noise = measure_mesh(data.astype(np.float32), np.zeros(sky.shape, np.uint16), cell=64)
    assert np.abs(level.image() / unit - sky).max() < 0.2
    assert noise.median / unit == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("fwhm", "beta"), [(1.9, 3.5), (3.0, 2.5), (5.0, 4.0)])
def test_psf_photometry_gives_total_fluxes(fwhm, beta):
    pair = small_pair(41, shape=(900, 900), fwhm_px=fwhm, beta=beta, transients=0)
    measured = measure(pair.science)
    stars = pair.stars[(pair.stars["mag"] > 13.8) & (pair.stars["mag"] < 16.5)]
    fits = fit_sources(
        measured.data, None, measured.mask, measure_psf(measured), stars["x"] + 0.4, stars["y"], recentre=True
    )
    assert np.nanmedian(fits.flux / stars["flux"]) == pytest.approx(pair.settings.flux_scale, rel=0.015)
    assert np.median(np.hypot(fits.x - stars["x"], fits.y - stars["y"])) < 0.015 * fwhm


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fwhm", [2.5, 7.0])
def test_neither_galaxies_nor_cosmic_rays_pass_for_the_stars(seed, fwhm):
    pair = small_pair(seed, shape=(1200, 1200), fwhm_px=fwhm, stars_per_mpx=50, galaxies_per_mpx=100, transients=0)
    assert measure(pair.science).fwhm == pytest.approx(1.15 * fwhm, rel=0.15)
