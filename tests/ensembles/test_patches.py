import gzip
import shutil
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from scheduler.operations.compression import compress_difference
from skydiff.astrometry.wcs import fit_wcs, pixel_grid
from skydiff.errors import InputError
from skydiff.imaging.photometry import forced_photometry
from skydiff.io.products import read_difference, write_difference
from skydiff.objects.lightcurve import forced_point
from skydiff.objects.patches import open_patches, wcs_of
from skydiff.simulate.geometry import make_wcs
from skydiff.subtraction import subtract

PLANES = ("DIFF", "VARIANCE", "MASK", "REFERENCE")


@pytest.fixture(scope="module")
def written(heavens, tmp_path_factory):
    """A turned difference with a WCS, and the place in its reference of a bright star that has gone."""
    sky, path = heavens(8), tmp_path_factory.mktemp("patches") / "a.diff.fits"
    gone = sky.empty_places(30, 18)[20]
    reference = replace(sky.expose(noise=3, extra=[(*gone, 200_000)]), wcs=make_wcs(359.99, 70, (100, 150)))
    science = sky.expose(turn=25, NOTE="it's = 1", **{"MJD-OBS": 61100.25})
    write_difference(path, subtract(replace(science, data=science.data[:371].copy()), reference).difference)
    return path, gone


@pytest.fixture(params=["plain", "compressed"])
def path(request, written, tmp_path):
    path = shutil.copy(written[0], tmp_path / "a.diff.fits")
    if request.param == "compressed":
        compress_difference(path)
    return path


def test_patches_are_those_that_astropy_reads(path):
    corners = np.sort(np.random.default_rng(0).integers(0, [[371], [384]], (30, 2, 2)))
    patches = [np.s_[0:371, 0:384], *(np.s_[a : b + 1, c : d + 1] for (a, b), (c, d) in corners)]
    with open_patches(path) as ours, fits.open(path) as theirs:
        assert not isinstance(ours, fits.HDUList)
        assert dict(theirs["DIFF"].header["[A-D]*"]).items() - ours["DIFF"].header.items() <= {("BITPIX", -32)}
        for name in PLANES:
            for patch in patches:
                np.testing.assert_allclose(ours[name].section[patch], theirs[name].data[patch], rtol=1e-6)
        np.testing.assert_array_equal(ours["PSF"].data, theirs["PSF"].data)


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_the_wcs_is_the_one_that_astropy_reads(written, tmp_path, degree):
    whole, xy = read_difference(written[0]), pixel_grid((371, 384))
    wcs = fit_wcs(xy, *whole.wcs.all_pix2world(xy + 1e-5 * xy[:, ::-1] ** 2, 0).T, (371, 384), degree)
    write_difference(path := tmp_path / "a.fits", replace(whole, wcs=wcs))
    with open_patches(path) as hdus:
        assert wcs_of(hdus["DIFF"]).all_world2pix(wcs.all_pix2world(xy, 0), 0) == pytest.approx(xy, abs=1e-3)


def test_a_point_is_the_same_by_pixel_by_position_and_after_other_programs(path, written, tmp_path):
    whole, gone = read_difference(path), written[1]
    place = whole.mapping.inverse((384, 384)).points(gone[None])
    with fits.open(path) as hdus:
        packed = [fits.CompImageHDU(h.data, h.header, quantize_level=64) if h.name in PLANES else h for h in hdus]
        fits.HDUList(packed).writeto(tmp_path / "rice.fits")
    (tmp_path / "a.fits.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    expected = forced_photometry(whole, *place.T).flux[0]
    for file in path, tmp_path / "rice.fits", tmp_path / "a.fits.gz":
        for where in {"pixel": gone}, {"sky": whole.wcs.all_pix2world(place, 0)[0]}:
            point = forced_point(file, **where)
            assert (point.flux, point.mjd, point.filter) == (pytest.approx(expected, rel=1e-3), 61100.25, "R")
    assert forced_point(path, pixel=(1e300, np.nan)).flux is forced_point(path, sky=(180, -70)).flux is None


def test_a_point_is_at_the_middle_of_an_exposure_given_in_milliseconds(heavens, saved, tmp_path):
    sky = heavens(8)
    science, reference = saved([sky.expose(**{"MJD-OBS": 61100.25}), sky.expose(noise=3)])
    fits.setval(science, "EXPTIME", value=86_400, comment="[ms] exposure time")
    write_difference(path := tmp_path / "a.diff.fits", subtract(science, reference).difference)
    assert forced_point(path, pixel=(100, 100)).mjd == pytest.approx(61100.2505, abs=1e-8)


def test_the_limit_where_a_star_faded_counts_the_photons_that_it_would_have_had(written, tmp_path):
    path, gone = written
    whole = replace(read_difference(path), residual_fraction=0.0)
    write_difference(tmp_path / "a.fits", whole)
    fit = forced_photometry(whole, *whole.mapping.inverse((384, 384)).points(gone[None]).T)
    assert forced_point(tmp_path / "a.fits", pixel=gone).null_err > 2 * fit.flux_err[0]


def test_a_damaged_file_is_named_or_still_measured(path, written):
    original, rng, refused = path.read_bytes(), np.random.default_rng(1), 0
    with fits.open(path, disable_image_compression=True) as hdus:
        starts = [hdu.fileinfo()[key] for hdu in hdus for key in ("hdrLoc", "datLoc")]
    cut = [original[:size] for size in (0, 100, 2880, 20_000, len(original) // 2)]
    places = rng.choice(starts[:-1], 150) + 80 * rng.integers(0, 9, 150) + rng.integers(0, 30, 150)
    for content in [*cut, *(original[:at] + b"9" + original[at + 1 :] for at in places)]:
        path.write_bytes(content)
        try:
            forced_point(path, pixel=written[1])
            assert len(content) == len(original)
        except InputError as error:
            refused += str(error).startswith(f"{path}: ")
    assert refused > 20
