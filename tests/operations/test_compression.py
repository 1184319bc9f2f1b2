import itertools
import shutil
import subprocess

import numpy as np
import pytest
from astropy.io import fits

from scheduler.operations import compression
from skydiff.errors import SkydiffError
from skydiff.io.products import read_difference, write_difference
from skydiff.objects.lightcurve import forced_point


@pytest.fixture
def differences(processed_once, tmp_path):
    return [
        shutil.copy(path, tmp_path / f"{n}.diff.fits")
        for n, path in enumerate(sorted(processed_once.root.glob("products/*/*/*.fits")))
    ]


def test_lossless_keeps_every_bit_and_card(differences):
    path = differences[0]
    before = read_difference(path)
    before.data[0, :3], before.variance[1, :2], before.mask[2, 0] = (np.nan, -0.0, 1e38), (np.inf, 0), 65535
    write_difference(path, before)
    before, n_bytes = read_difference(path), path.stat().st_size
    assert compression.compress_difference(path) and not compression.compress_difference(path)
    after = read_difference(path)
    for name in ("data", "variance", "mask", "reference", "stars"):
        assert getattr(after, name).tobytes() == getattr(before, name).tobytes()
    assert (after.cards, after.zero_point, after.reference_id) == (before.cards, before.zero_point, before.reference_id)
    assert after.wcs.to_header_string(relax=True) == before.wcs.to_header_string(relax=True)
    assert path.stat().st_size < 0.7 * n_bytes
    with fits.open(path, disable_image_compression=True) as hdus:
        hdus.verify("exception")


@pytest.mark.parametrize("rounded", [False, True])
def test_light_curves_and_stacks_read_the_same(differences, cli, tmp_path, rounded):
    def measure(name):
        assert cli("stack", *differences, "-o", tmp_path / name).status == 0
        points = [forced_point(path, pixel=(200, 170)) for path in differences]
        return read_difference(tmp_path / name / "stack.diff.fits"), np.array([(p.flux, p.flux_err) for p in points])

    stack, points = measure("before")
    for path in differences:
        compression.compress_difference(path, rounded=rounded)
    new_stack, new_points = measure("after")
    assert np.abs((new_points - points) / points[:, 1:]).max() <= 0.06 * rounded
    good = (stack.mask == 0) & (stack.variance > 0)
    assert np.std((new_stack.data - stack.data)[good] / np.sqrt(stack.variance[good])) <= 0.03 * rounded


@pytest.mark.parametrize("shape", [(1, 1), (100, 300), (257, 129)])
def test_astropy_and_cfitsio_read_tiles_cut_by_the_edge(tmp_path, shape):
    path, pixels = tmp_path / "odd.fits", np.random.default_rng(0).normal(size=shape).astype("f4")
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(pixels, name="DIFF")]).writeto(path)
    assert compression.compress_difference(path)
    assert np.array_equal(fits.getdata(path, "DIFF"), pixels)
    if shutil.which("funpack"):
        subprocess.run(["funpack", "-O", tmp_path / "plain.fits", path], check=True)
        assert np.array_equal(fits.getdata(tmp_path / "plain.fits", "DIFF"), pixels)


def test_the_original_stays_if_anything_is_wrong(differences, monkeypatch):
    whole, cut = differences[:2]
    cut.write_bytes(cut.read_bytes()[:800_000])
    before = whole.read_bytes(), cut.read_bytes()
    gzip, numbers = compression._gzip, itertools.count()
    monkeypatch.setattr(compression, "_gzip", lambda tile: gzip(tile if next(numbers) else tile[::-1].copy()))
    for path, cause in ((whole, "read back differently"), (cut, "truncated")):
        with pytest.raises(SkydiffError, match=cause):
            compression.compress_difference(path)
    assert (whole.read_bytes(), cut.read_bytes()) == before and not list(whole.parent.glob(".*"))
