import json
from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table

from skydiff.astrometry.wcs import fit_wcs
from skydiff.imaging.photometry import forced_photometry
from skydiff.imaging.stack import stack
from skydiff.io.products import read_difference, write_difference
from skydiff.objects.lightcurve import forced_point
from skydiff.subtraction import Reference, subtract


def differences(sky, settings, **reference):
    template = Reference(sky.expose(**reference))
    return [subtract(sky.expose(**own), template).difference for own in settings]


def combine(parts):
    return stack([lambda part=part: part for part in parts], list(map(str, range(len(parts)))))


def depth(difference, xy):
    """The measured scatter of fluxes on empty sky, and the width of their pulls."""
    found = forced_photometry(difference, *xy.T)
    return np.nanstd(found.flux), np.nanstd(found.flux / found.flux_err)


@pytest.mark.parametrize(("exposures", "limit"), [(100, 0.721), (16, 0.664), (1, 0.255)])
def test_four_equal_differences_reach_the_limit_with_honest_errors(heavens, exposures, limit):
    gains, pulls = [], []
    for seed in range(2):
        sky = heavens(seed)
        parts = differences(sky, sky.dithered(4), noise=20 / np.sqrt(exposures))
        made, xy = combine(parts), sky.empty_places(4)
        singles = [depth(part, layer.mapping.points(xy))[0] for part, layer in zip(parts, made.layers, strict=True)]
        scatter, pull = depth(made.difference, xy)
        gains.append(2.5 * np.log10(np.mean(singles) / scatter))
        pulls.append(pull)
    assert np.mean(gains) == pytest.approx(limit, abs=0.03)
    assert np.mean(pulls) == pytest.approx(1, abs=0.05)


def test_unequal_seeing_and_depth_add_in_quadrature_and_keep_fluxes(heavens):
    sky = heavens(3)
    spots = sky.rng.permutation(sky.empty_places(25, 12))[:12]
    extra = tuple((*spot, 8000) for spot in spots)
    settings = sky.dithered(4, fwhm=[2, 4.5, 2.6, 3.5], noise=[40, 15, 25, 60], turn=[0, 90, 45, 180], extra=extra)
    parts = differences(sky, settings, noise=1, fwhm=1.9)
    # One image lacks the lower half of the field.
    mask = parts[1].mask.copy()
    mask[:, :190] |= 1
    whole, holed = combine(parts), combine([parts[0], replace(parts[1], mask=mask), *parts[2:]])
    xy = sky.empty_places(4)
    xy = xy[(np.linalg.norm(xy[:, None] - spots, axis=2).min(axis=1) > 14) & (np.hypot(*(xy - 192).T) < 175)]
    singles = [depth(part, layer.mapping.points(xy))[0] for part, layer in zip(parts, whole.layers, strict=True)]
    assert depth(whole.difference, xy)[0] == pytest.approx(np.sum(np.array(singles) ** -2.0) ** -0.5, rel=0.05)
    for made in (whole, holed):
        assert forced_photometry(made.difference, *spots.T).flux == pytest.approx(8000, rel=0.07)
        assert depth(made.difference, xy)[1] == pytest.approx(1, abs=0.08)


def test_a_stack_widens_to_the_sky_that_the_later_differences_share(heavens):
    sky = heavens(5)
    wcs = fit_wcs([[0, 0], [383, 0], [0, 383]], [0.05, 359.95, 0.05], [-0.05, -0.05, 0.05], sky.SHAPE, 1)
    places = sky.empty_places(20, 12)
    spots = places[(places[:, 0] < 130) & (np.hypot(*(places - 192).T) < 160)][::4]
    extra = [(*spot, 6000) for spot in spots]
    template = Reference(replace(sky.expose(noise=3), wcs=wcs))
    images = [sky.expose(extra=extra, turn=turn) for turn in (0, 20, 90)]
    images[0] = replace(images[0], data=images[0].data[:, 160:].copy())
    made = combine([subtract(image, template).difference for image in images]).difference
    x, y = made.wcs.all_world2pix(wcs.all_pix2world(spots, 0), 0).T
    assert len(spots) > 3
    assert forced_photometry(made, x, y).flux == pytest.approx(6000, rel=0.08)
    assert made.mapping.points(np.column_stack([x, y])) == pytest.approx(spots, abs=0.05)
    star = max((flux, *xy) for flux, xy in zip(sky.flux, sky.stars, strict=True) if 40 < xy[0] < 130 < xy[1] < 300)
    x, y = np.rint(made.wcs.all_world2pix(wcs.all_pix2world([star[1:]], 0), 0)[0]).astype(int)
    assert made.reference[y - 8 : y + 9, x - 8 : x + 9].sum() == pytest.approx(star[0], rel=0.1)


def test_light_curves_of_bright_constant_stars_show_no_change(heavens, tmp_path):
    sky, pulls = heavens(6), []
    sky.flux[:25] = 5e6
    for part in differences(sky, sky.dithered(2, fwhm=[3.4, 2.9]), noise=5):
        write_difference(path := tmp_path / "one.diff.fits", part)
        pulls += [snr for xy in sky.stars[:25] if (snr := forced_point(path, pixel=xy).snr) is not None]
    assert len(pulls) > 20
    assert np.mean(np.abs(pulls) > 3) < 0.05


@pytest.fixture(scope="module")
def night(heavens, tmp_path_factory):
    """Four difference files with a source too faint for each, an asteroid in one, and a nova in the last two."""
    sky, folder = heavens(4), tmp_path_factory.mktemp("night")
    faint, asteroid, nova = sky.empty_places(40, 16)[[8, 14, 20]]
    extra = [[(*faint, 410)], [(*faint, 410), (*asteroid, 6000)], *[[(*faint, 410), (*nova, 3000)]] * 2]
    settings = sky.dithered(
        4, extra=extra, EXPTIME=60, **{"DATE-OBS": [f"2026-03-01T0{h}:00:00" for h in (3, 2, 4, 5)]}
    )
    paths = [folder / f"{number}.diff.fits" for number in range(4)]
    for path, part in zip(paths, differences(sky, settings, noise=3), strict=True):
        write_difference(path, part)
    return paths, faint, asteroid, nova


def test_the_command_finds_what_no_single_image_shows(cli, night, tmp_path):
    paths, faint, asteroid, nova = night
    (row,) = cli("stack", *paths, "-o", tmp_path, "--json", "--threads", 0).json
    found = Table.read(tmp_path / "stack.candidates.ecsv")

    def at(spot):
        (near,) = found[np.hypot(found["x"] - spot[0], found["y"] - spot[1]) < 1.5]
        return near

    assert [at(spot)["is_real"] for spot in (faint, asteroid, nova)] == [True, False, True]
    assert at(asteroid)["one_image"]
    assert (row["real"], row["gain_mag"]) == (2, pytest.approx(0.72, abs=0.05))
    assert 1.05 * json.loads((tmp_path / "stack.summary.json").read_text())["inputs"][0]["limiting_flux"] > 410
    assert read_difference(tmp_path / "stack.diff.fits").cards["MJD-AVG"] == pytest.approx(61100 + 3.51 / 24, abs=0.003)
    for again in ([paths[0], tmp_path / "stack.diff.fits"], [tmp_path / "stack.diff.fits", paths[0]]):
        result = cli("stack", *again, "-o", tmp_path / "again")
        assert (result.status, "count twice" in result.err) == (2, True)


def test_a_stack_of_stacks_remembers_the_original_differences(cli, night, tmp_path):
    paths = night[0]
    inner, outer, other = (tmp_path / name / "stack.diff.fits" for name in ("inner", "outer", "other"))
    # As many as push the cards' names past FITS's eight letters.
    earlier = {f"STKIN{number:03d}": f"{number:016x}" for number in range(1000)}
    part = read_difference(paths[2])
    write_difference(deep := tmp_path / "deep.diff.fits", replace(part, cards=part.cards | earlier))
    for inputs, made in (paths[:2], inner), ([deep, inner], outer), (paths[1::2], other):
        assert cli("stack", *inputs, "-o", made.parent).status == 0
    for again in [outer, paths[0]], [paths[1], outer], [outer, inner], [other, outer]:
        result = cli("stack", *again, "-o", tmp_path / "again")
        assert (result.status, "count twice" in result.err) == (2, True)
    assert cli("stack", outer, paths[3], "-o", tmp_path / "again").status == 0


def test_stack_names_bad_input(cli, night, heavens, saved, tmp_path):
    first, second = night[0][:2]
    part = read_difference(second)
    green, foreign, cut = (tmp_path / f"{name}.diff.fits" for name in ("green", "foreign", "cut"))
    write_difference(green, replace(part, cards={"FILTER": "g"}))
    write_difference(foreign, replace(part, reference_id="other"))
    cut.write_bytes(second.read_bytes()[:700_000])
    cases = {
        "too few inputs": [], "twice": [first], "mixed filters": [green], "another reference": [foreign],
        "truncated": [cut], "not a difference": saved([heavens(0).expose()]),
    }  # fmt: skip
    for cause, more in cases.items():
        result = cli("stack", first, *more, "-o", tmp_path / "out")
        assert (result.status, result.err.count("\n"), cause in result.err) == (2, 1, True), result.err
        assert all(path.name in result.err for path in more)
    assert not (tmp_path / "out").exists()


def test_a_light_curve_from_files_has_limits_then_detections(cli, night, tmp_path):
    paths, *_, nova = night
    files = ("-o", tmp_path / "new" / "curve.ecsv", "--plot", tmp_path / "curve.png")
    rows = cli("lightcurve", *paths, "--pixel", *nova, *files, "--json").json
    assert [row["source"] for row in rows] == [str(paths[n]) for n in (1, 0, 2, 3)]
    assert rows[0]["mjd"] == pytest.approx(61100 + (2 * 3600 + 30) / 86400, abs=1e-6)
    assert [row["mag"] for row in rows] == [None, None, *[pytest.approx(27 - 2.5 * np.log10(3000), abs=0.2)] * 2]
    assert rows[0]["limit_mag"] == pytest.approx(27 - 2.5 * np.log10(5 * rows[0]["flux_err"]), abs=0.01)
    assert rows[2]["limit_mag"] == pytest.approx(rows[0]["limit_mag"], abs=0.04)
    whole = forced_photometry(read_difference(paths[0]), *nova)
    assert (rows[1]["flux"], rows[1]["flux_err"]) == pytest.approx((whole.flux[0], whole.flux_err[0]), abs=3)
    assert Table.read(tmp_path / "new" / "curve.ecsv")["mag"].mask.tolist() == [True, True, False, False]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "no difference covers" in cli("lightcurve", *paths, "--pixel", 9000, -5).err
    assert "has no WCS" in cli("lightcurve", *paths, "--ra", "10:00:00", "--dec", "-05:00:00").err


def test_the_saao_series_gives_its_variables_light_curve(cli, test_data, tmp_path):
    frames = sorted((test_data / "images" / "series-saao-crowded").glob("*.fits"))
    # Relative fluxes in a 5-pixel aperture, from the data's own notes.
    rough = [1, 1.2, 1.4, 1.1, 1.2, 0.8, 0.9, 0.9, 1, 1.1, 1.9, 1.8, 1.5, 1.2, 0.9, 0.8, 0.8, 0.6, 0.8, 0.6]
    assert cli("coadd", *frames, "-o", tmp_path / "ref.fits").status == 0
    assert cli("subtract", *frames, "--ref", tmp_path / "ref.fits", "-o", tmp_path).status == 0
    rows = cli("lightcurve", *tmp_path.glob("*.diff.fits"), "--pixel", 253, 251, "--json").json
    flux = np.array([row["flux"] for row in rows])
    assert np.corrcoef(flux, rough)[0, 1] > 0.93
    assert (np.diff(flux[10:18]) < 0).all()
    assert rows[10]["snr"] > 20
