"""`skydiff subtract`: its files, and its answers to bad input."""

import gzip
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

from skydiff.errors import InputError
from skydiff.imaging.photometry import forced_photometry
from skydiff.io.fitsfiles import stem
from skydiff.io.images import read_exposure, write_exposure
from skydiff.io.products import read_difference
from tests.imaging.skies import small_pair

PAIR = small_pair(30, shape=(400, 320), transients=8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_exposure(tmp_path / "sci.fits", PAIR.science)
    write_exposure(tmp_path / "ref.fits", PAIR.reference)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def real_count(path):
    return Table.read(path)["is_real"].sum()


def test_products(folder, cli):
    before = (folder / "sci.fits").read_bytes()
    (row,) = cli("subtract", "sci.fits", "--ref", "ref.fits", "-o", "out", "--plot", "--json").json
    assert sorted(path.name for path in folder.iterdir()) == ["out", "ref.fits", "sci.fits"]
    assert (folder / "sci.fits").read_bytes() == before
    assert (folder / "out/sci.candidates.png").read_bytes().startswith(b"\x89PNG")

    table, summary = Table.read("out/sci.candidates.ecsv"), json.loads((folder / "out/sci.summary.json").read_text())
    assert table["is_real"].dtype == bool
    assert row["real"] == summary["counts"]["real"] == table["is_real"].sum() == 8
    assert table.meta["real_bogus_model"] == summary["real_bogus_model"]
    assert summary["flux_scale"] == pytest.approx(PAIR.settings.flux_scale, rel=0.03)

    real = table[table["is_real"]]
    with fits.open("out/sci.diff.fits") as hdus:
        hdus.verify("exception")
        assert [hdu.name for hdu in hdus[1:6]] == ["DIFF", "VARIANCE", "MASK", "PSF", "KERNEL"]
        assert hdus["DIFF"].shape == PAIR.science.data.shape
        ra, dec = WCS(hdus["DIFF"].header).all_pix2world(real["x"], real["y"], 0)
    assert np.allclose([ra, dec], [real["ra"], real["dec"]], rtol=0, atol=1e-7)
    again = forced_photometry(read_difference("out/sci.diff.fits"), real["x"], real["y"])
    assert np.allclose(again.flux, real["flux"], rtol=2e-3)


def test_without_wcs_or_zero_point_those_columns_are_empty(folder, cli):
    write_exposure(folder / "bare.fits", replace(PAIR.science, wcs=None))
    write_exposure(folder / "ref.fits", replace(PAIR.reference, wcs=None, zero_point=None))
    assert cli("subtract", "bare.fits", "--ref", "ref.fits", "-o", "out").status == 0
    table = Table.read("out/bare.candidates.ecsv")
    assert all(table[name].mask.all() for name in ("ra", "dec", "mag"))


def test_every_way_to_store_an_image(folder, cli):
    data, header = fits.getdata("sci.fits", header=True)
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(data, header)]).writeto("tiled.fits.fz")
    fits.HDUList([fits.PrimaryHDU(), fits.BinTableHDU(Table({"a": [1]})), fits.ImageHDU(data, header)]).writeto(
        "deep.fits"
    )
    fits.writeto("integer.FIT", np.rint(data).astype(np.uint16), header)
    fits.writeto("flat cube.fits", data[None].astype(float), header)
    (folder / "zipped.fits.gz").write_bytes(gzip.compress((folder / "sci.fits").read_bytes()))
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(data * 0), fits.ImageHDU(data, header)]).writeto("two.fits")
    names = ["tiled.fits.fz", "deep.fits", "integer.FIT", "flat cube.fits", "zipped.fits.gz", "two.fits[2]"]
    assert cli("subtract", *names, "--ref", "ref.fits", "-o", "out").status == 0
    for name in ("tiled", "deep", "integer", "flat cube", "zipped", "two.2"):
        assert real_count(f"out/{name}.candidates.ecsv") == 8


def elsewhere(path):
    write_exposure(path, small_pair(31, shape=(400, 320), ra_deg=20).science)


BAD = {
    "No such file": lambda path: None,
    "not a FITS": lambda path: path.write_text("ra dec\n" * 900),
    "not a FITS file, or one cut short": lambda path: path.touch(),
    "truncated": lambda path: path.write_bytes((path.parent / "sci.fits").read_bytes()[:200_000]),
    "cube": lambda path: fits.writeto(path, np.ones((3, 50, 50))),
    "no image": lambda path: Table({"a": [1]}).write(path),
    "blank": lambda path: fits.writeto(path, np.full((99, 99), 7.0)),
    "is blank": lambda path: fits.writeto(path, np.full((99, 99), np.nan)),
    "too small": lambda path: fits.writeto(path, np.eye(9)),
    "Is a directory": lambda path: path.mkdir(),
    "does not overlap": elsewhere,
    "stars do not match": lambda path: fits.writeto(path, small_pair(32, shape=(400, 320)).science.data),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_named_and_does_not_stop_the_others(folder, cli, cause):
    BAD[cause](folder / "bad.fits")
    result = cli("subtract", "bad.fits", "sci.fits", "--ref", "ref.fits", "-o", "out")
    (line,) = result.err.splitlines()
    assert result.status == 2
    assert "bad.fits" in line
    assert cause in line
    assert {path.name.partition(".")[0] for path in (folder / "out").iterdir()} == {"sci"}


def test_a_file_that_ends_at_its_last_pixel_is_whole_and_one_a_byte_shorter_is_not(tmp_path):
    pixels, path = np.arange(2500, dtype=np.float32).reshape(50, 50), tmp_path / "camera.fits"
    fits.writeto(path, pixels)
    os.truncate(path, 2880 + pixels.nbytes)
    np.testing.assert_array_equal(read_exposure(path).data, pixels)
    os.truncate(path, 2880 + pixels.nbytes - 1)
    with pytest.raises(InputError, match="truncated"):
        read_exposure(path)


def test_truncated_gzip(folder):
    (folder / "cut.fits.gz").write_bytes(gzip.compress((folder / "sci.fits").read_bytes())[:90_000])
    with pytest.raises(InputError, match=r"cut.fits.gz.*(truncated|cut short)"):
        read_exposure("cut.fits.gz")


def test_a_folder_that_cannot_be_made(folder, cli):
    result = cli("subtract", "sci.fits", "--ref", "ref.fits", "-o", "ref.fits/out")
    assert result.status == 2
    assert "ref.fits/out: cannot make this folder" in result.err


def test_clashing_stems_and_products_that_would_replace_an_input_are_refused(folder, cli):
    shutil.copy("sci.fits", "sci.fit")
    shutil.copy("ref.fits", "sci.diff.fits")
    assert "clashes" in cli("subtract", "sci.fits", "sci.fit", "--ref", "ref.fits", "-o", "out").err
    assert "would be replaced" in cli("subtract", "sci.fits", "--ref", "sci.diff.fits", "-o", ".").err
    assert not (folder / "out").exists()


def test_a_failed_write_leaves_nothing(folder, cli, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("skydiff.io.products._candidates_ecsv", full)
    result = cli("subtract", "sci.fits", "--ref", "ref.fits", "-o", "out")
    assert result.status == 1
    assert "No space left" in result.err
    assert list((folder / "out").iterdir()) == []


def test_stems():
    assert [stem(name) for name in ("a/b.fits.fz", "v1.2.FIT.gz", "plain", ".fits")] == ["b", "v1.2", "plain", ".fits"]


def test_awkward_real_files(test_data):
    folder = test_data / "images/odd-fits-and-headers"
    assert (read_exposure(folder / "m13_rice.fits").data == read_exposure(folder / "m13.fits").data).all()
    for name in ("comp.fits", "dss.14.29.56-62.41.05.fits.gz", "sip-wcs.fit", "tpv.fits", "zpn.fits", "test0.fits[2]"):
        assert read_exposure(folder / name).wcs is not None
    with pytest.raises(InputError, match="holds 4 images"):
        read_exposure(folder / "test0.fits")


def test_tan_with_pv_cards_is_read_as_tpv(test_data, tmp_path):
    data, header = fits.getdata(path := test_data / "images/odd-fits-and-headers/tpv.fits", header=True)
    header["CTYPE1"], header["CTYPE2"] = "RA---TAN", "DEC--TAN"
    fits.writeto(tmp_path / "tan.fits", data, header, output_verify="silentfix+ignore")
    corners = [read_exposure(p).wcs.calc_footprint() for p in (path, tmp_path / "tan.fits")]
    assert np.allclose(*corners, rtol=0, atol=1e-9)


def test_odd_cards(folder, cli):
    with fits.open("ref.fits", mode="update") as hdus:
        hdus[0].header.update(CRVAL1=str(hdus[0].header["CRVAL1"]), MAGZP=-999)
    with fits.open("sci.fits", mode="update") as hdus:
        hdus[0].header.update(CTYPE1=3, SERIAL=10**25, NOTE="long " * 40)
    assert cli("subtract", "sci.fits", "--ref", "ref.fits", "-o", "out").status == 0
    table = Table.read("out/sci.candidates.ecsv")
    assert table["mag"].mask.all()
    assert np.abs(table["ra"] - PAIR.settings.ra_deg).max() < 0.1


def test_only_the_bad_bits_of_a_rubin_mask_count(tmp_path):
    mask = fits.ImageHDU(np.array([[32, 1], [34, 0]], np.int32), fits.Header({"MP_BAD": 0, "MP_SAT": 1}), name="MASK")
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(np.ones((2, 2)), name="IMAGE"), mask]).writeto(tmp_path / "a.fits")
    assert (read_exposure(tmp_path / "a.fits").mask != 0).tolist() == [[False, True], [True, False]]
