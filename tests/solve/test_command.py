import shutil
import subprocess

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

from benchmarks.solver_scenes import make_scene
from skydiff.astrometry.neighbours import pair_up
from skydiff.astrometry.sphere import unit_vectors
from skydiff.astrometry.wcs import pixel_grid, strip_wcs
from skydiff.errors import InputError
from skydiff.imaging.measure import measure
from skydiff.io.images import read_exposure
from skydiff.solve.catalog import read_catalog

SHAPE = (700, 600)
CARDS = {"OBJCTRA": "10 00 10", "OBJCTDEC": "+20 03 00", "SECPIX": 1.0}


@pytest.fixture(scope="module")
def scene():
    return make_scene(7, shape=SHAPE, reach_deg=0.6)


@pytest.fixture
def run(scene, tmp_path, cli, monkeypatch):
    """Solve the scene with these cards and options."""
    monkeypatch.chdir(tmp_path)
    Table({"ra": scene.stars.ra, "dec": scene.stars.dec, "mag": scene.stars.mag}).write("stars.csv")

    def run(cards, *options, data=scene.exposure.data):
        fits.writeto("in.fits", data, fits.Header(cards), overwrite=True)
        return cli("solve", "in.fits", "--catalog", "stars.csv", "-o", "out.fits", *options)

    return run


def worst_mas(scene):
    return scene.errors_mas(WCS(fits.getheader("out.fits")), pixel_grid(SHAPE)).max()


def test_the_output_is_the_image_with_a_wcs_and_a_zero_point(scene, run):
    counts = np.rint(scene.exposure.data).astype(np.uint16)
    result = run(CARDS | {"HISTORY": "flat-fielded", "MAGZPT": 12.0}, "--json", data=counts)
    data, header = fits.getdata("out.fits", header=True)
    assert data.dtype == np.uint16
    assert (data == counts).all()
    assert worst_mas(scene) < 150
    assert header["MAGZP"] == pytest.approx(scene.zero_point, abs=0.015)
    assert result.json["zero_point"] == pytest.approx(header["MAGZP"], abs=1e-4)
    assert "flat-fielded" in header["HISTORY"]
    assert "MAGZPT" not in header


@pytest.mark.parametrize(
    "stale",
    [
        {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "PV1_1": 1.0, "PV2_1": 1.0, "PV1_4": 0.3, "PV2_4": 0.3},
        {
            "CTYPE1": "RA---TAN-SIP",
            "CTYPE2": "DEC--TAN-SIP",
            "A_ORDER": 7,
            "B_ORDER": 7,
            "A_7_0": 1e-17,
            "B_0_7": 1e-17,
        },
    ],
)
def test_stale_distortion_cards_do_not_survive(scene, run, stale):
    linear = {"CRVAL1": 150.1, "CRVAL2": 20.1, "CRPIX1": 300, "CRPIX2": 350, "CDELT1": -2.8e-4, "CDELT2": 2.8e-4}
    assert run(linear | stale | {"CROTA2": 30.0, "CD1_1A": 2.0}).status == 0
    assert not {"PV1_4", "A_7_0", "CROTA2", "CDELT1", "CD1_1A"} & set(fits.getheader("out.fits"))
    assert worst_mas(scene) < 150


def test_the_pointing_cards_are_tried_when_the_wcs_is_wrong(scene, run):
    wrong = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0, "CRVAL2": -5.0, "CDELT1": 1e-3, "CDELT2": 1e-3}
    assert run(CARDS | wrong).status == 0
    assert worst_mas(scene) < 150


@pytest.mark.parametrize("options", [(), ("--ra", "10:00:30", "--dec", "19d50m", "--scale-arcsec", "1.1")])
def test_a_header_with_no_pointing(scene, run, options):
    assert run({"PIXSCALE": 1.0}, *options).status == 0
    assert worst_mas(scene) < 150


def test_columns_can_be_named(scene, run):
    Table({"m": scene.stars.mag, "d": scene.stars.dec, "a": scene.stars.ra}).write("stars.csv", overwrite=True)
    assert run(CARDS).status == 2
    assert "no column 'v'" in run(CARDS, "--columns", "a,d,v").err
    assert run(CARDS, "--columns", "a,d,m").status == 0


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (("--ra", "12"), 2, "both --ra and --dec"),
        (("--ra", "12", "--dec", "95"), 2, "Dec '95'"),
        (("--scale-arcsec", "0"), 2, "--scale-arcsec"),
        (("--scale-arcsec", "1e300"), 2, "--scale-arcsec"),
        (("--catalog", "none.csv"), 2, "none.csv"),
        (("-o", "in.fits"), 2, "never changed"),
        (("--ra", "12", "--dec", "-05:00:00"), 1, "does not cover the field"),
    ],
)
def test_bad_input_is_one_line_and_no_file(run, tmp_path, options, status, cause):
    result = run(CARDS, *options)
    assert (result.status, result.err.count("\n")) == (status, 1)
    assert cause in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.fits", "stars.csv"]


@pytest.mark.skipif(not shutil.which("solve-field"), reason="astrometry.net is not installed")
def test_solve_field_is_the_last_resort(scene, run, tmp_path):
    stars = Table({"ra": scene.stars.ra, "dec": scene.stars.dec, "mag": scene.stars.mag})
    stars.write("stars.fits")
    build = "build-astrometry-index -i stars.fits -o index.fits -P 1 -S mag -A ra -D dec -E -I 1"
    subprocess.run(build.split(), check=True, capture_output=True)
    (tmp_path / "indexes.cfg").write_text(f"index {tmp_path}/index.fits\n")
    (tmp_path / "none.cfg").write_text("")
    stars.add_row([10.0, -60.0, 15.0])  # so that the catalogue's extent is no hint
    stars.write("stars.csv", overwrite=True)
    assert "no pointing, and solve-field has no index" in run({}, "--solve-field-config", "none.cfg").err
    assert run({}, "--solve-field-config", "indexes.cfg", "--json").json["method"] == "solve-field"
    assert worst_mas(scene) < 150


def apart_arcsec(one, other, xy):
    first, second = (unit_vectors(*wcs.all_pix2world(xy, 0).T) for wcs in (one, other))
    return np.degrees(np.linalg.norm(first - second, axis=1)) * 3600


def test_the_real_sn_2015bn_field(test_data, tmp_path, cli):
    folder = test_data / "images/astrometry-sn2015bn-field"
    data, header = fits.getdata(folder / "SN2015bn_SDSS_r.fits.fz", header=True)
    fits.writeto(tmp_path / "in.fits", data, strip_wcs(header))
    options = ("--columns", "ra,dec,mag,mag_err", "--ra", "11:34:30", "--dec", "+00:30", "--scale-arcsec", "0.42")
    files = (tmp_path / "in.fits", "--catalog", folder / "SDSS_SDSS_r.cat", "-o", tmp_path / "out.fits")
    assert cli("solve", *files, *options, "--json").json["rms_mas"] < 150
    solved = read_exposure(tmp_path / "out.fits")
    xy, listed = measure(solved).sources.xy, np.loadtxt(folder / "SDSS_SDSS_r.cat")[:, :2]
    ours, theirs = (pair_up(xy, wcs.all_world2pix(listed, 0), 3.0)[2] for wcs in (solved.wcs, WCS(header)))
    assert len(ours) > 230
    assert np.median(ours) < np.median(theirs)
    assert np.sqrt(np.mean(apart_arcsec(solved.wcs, WCS(header), pixel_grid(data.shape)) ** 2)) < 0.15
    assert solved.zero_point == pytest.approx(22.5, abs=0.05)  # SDSS pixels are nanomaggies


def test_the_real_ptf_distortion_is_recovered(test_data, tmp_path, cli):
    """The catalogue is the image's own stars through PTF's solution. The crop's header is 0.45 degrees off."""
    path = test_data / "images/ptf-image-and-headers/PTF_Cropped.fits"
    exposure = read_exposure(path)
    sources, corner = measure(exposure).sources, np.array([499, 1499])
    ra, dec = exposure.wcs.all_pix2world(sources.xy + corner, 0).T
    Table({"ra": ra, "dec": dec, "mag": 27 - 2.5 * np.log10(sources.flux)}).write(tmp_path / "stars.ecsv")
    assert cli("solve", path, "--catalog", tmp_path / "stars.ecsv", "-o", tmp_path / "out.fits").status == 0
    header, grid = fits.getheader(tmp_path / "out.fits"), pixel_grid(exposure.data.shape)
    assert not [key for key in header if key.startswith("PV")]
    found, true = (
        read_exposure(tmp_path / "out.fits").wcs.all_pix2world(grid, 0),
        exposure.wcs.all_pix2world(grid + corner, 0),
    )
    assert np.abs(found - true).max() * 3600 < 0.05


@pytest.mark.parametrize("epoch", ["2016.0", "57388.5", "2457389.0", "-999", ""])
def test_epochs_as_years_or_dates_or_missing(tmp_path, epoch):
    (tmp_path / "stars.csv").write_text(f"ra,dec,mag,pmra,pmdec,epoch\n10,0,15,0,360,{epoch}\n11,0,15,0,360,2016\n")
    assert read_catalog(tmp_path / "stars.csv", mjd=61_041.0)[1].dec == pytest.approx([0.001, 0.001])


def test_a_julian_epoch_is_its_year(tmp_path):
    (tmp_path / "stars.csv").write_text("ra,dec,mag,pmra,pmdec,epoch\n10,0,15,0,360,J2000\n")
    assert read_catalog(tmp_path / "stars.csv", mjd=61_041.0)[1].dec == pytest.approx([0.0026])


@pytest.mark.parametrize("epoch", ["57,388.5", "57 388.5", "57.388", "B1950"])
def test_a_miswritten_epoch_does_not_take_the_default(tmp_path, epoch):
    (tmp_path / "stars.csv").write_text(f'ra,dec,mag,pmra,pmdec,epoch\n10,0,15,0,360,"{epoch}"\n')
    with pytest.raises(InputError, match=f"stars.csv: '?{epoch}'? in column 'epoch'"):
        read_catalog(tmp_path / "stars.csv", mjd=61_041.0)


def test_faults_in_the_table_are_named(scene, run, tmp_path):
    with (tmp_path / "stars.csv").open("a") as table:
        table.write("n/a,20.0,15.0\n")
    assert "for want of a position: 1" in run(CARDS).err
    (tmp_path / "stars.csv").write_text("ra,dec,mag\n150,20,\n150.1,20,99\n")
    assert "holds no magnitudes" in run(CARDS).err
