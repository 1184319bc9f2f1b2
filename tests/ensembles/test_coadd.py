from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from refs.catalog import make_catalog
from refs.files import read_catalog
from refs.star_training import TRAINING_SEEDS, simulate_field
from skydiff.imaging.coadd import coadd
from skydiff.imaging.flags import Flag
from skydiff.imaging.measure import measure
from skydiff.imaging.photometry import fit_sources
from skydiff.imaging.psf import measure_psf
from skydiff.io.images import read_exposure
from skydiff.simulate import Camera, Sky, Visit, observe, simulate_pair
from skydiff.subtraction import subtract


def combine(exposures, **options):
    return coadd([lambda exposure=exposure: exposure for exposure in exposures], **options)


def fluxes(exposure, xy):
    measured = measure(exposure)
    return fit_sources(measured.data, exposure.variance, measured.mask, measure_psf(measured), *xy.T)


def inner(xy, margin=25):
    return ((xy > margin) & (xy < 384 - margin)).all(axis=1)


def test_sixteen_images_have_the_ideal_noise_and_none_of_their_blemishes(heavens):
    sky = heavens(0, stars=60)
    noise, scale = sky.rng.uniform(15, 30, 16), np.append(1, sky.rng.uniform(0.6, 1.2, 15))
    settings = list(sky.dithered(16, fwhm=list(sky.rng.uniform(2.2, 3.4, 16)), noise=list(noise), scale=list(scale)))
    spots = sky.rng.permutation(sky.empty_places(20, 22))
    streak = [(x, 40 + 0.7 * x, 250) for x in range(384)]
    images = []
    for n, own in enumerate(settings):
        asteroid = (*spots[n], 700 * 1.35**n)
        images.append(sky.expose(**own, extra=[asteroid, *(streak if n == 5 else ())]))
        images[-1].data[tuple(sky.rng.integers(0, 384, (2, 60)))] += 10 ** sky.rng.uniform(2, 4, 60)
    made = combine(images).exposure

    empty = fluxes(made, sky.empty_places(6, 22))
    ideal = np.sum((scale / noise) ** 2) ** -0.5
    assert np.sqrt(np.nanmedian(made.variance)) == pytest.approx(ideal, rel=0.05)
    assert np.std(empty.flux / empty.flux_err) == pytest.approx(1, abs=0.08)
    assert np.abs(empty.flux / empty.flux_err).max() < 4.5
    asteroids, trail = fluxes(made, spots[:16]), np.array(streak)[30:354:6, :2]
    assert np.max(asteroids.flux / asteroids.flux_err) < 3.5
    along = fluxes(made, trail[np.linalg.norm(trail[:, None] - sky.stars, axis=2).min(axis=1) > 22])
    assert abs(np.mean(along.flux / along.flux_err)) < 0.5
    y, x = np.mgrid[20:364, 20:364]
    far = np.min([np.hypot(x - u, y - v) for u, v in sky.stars], axis=0) > 22
    assert (made.data / np.sqrt(made.variance))[20:364, 20:364][far].max() < 5


def test_stars_keep_their_cores_when_the_seeing_differs(heavens):
    sky = heavens(1)
    images = [sky.expose(**own) for own in sky.dithered(8, fwhm=[3.2, 1.9, 3.0, 3.3, 5.0, 3.1, 3.2, 3.4])]
    made = combine(images)
    stars = sky.stars[inner(sky.stars)]
    assert (made.coverage[tuple(np.rint(stars.T[::-1]).astype(int))] == 8).mean() > 0.97
    ratio = fluxes(made.exposure, stars).flux / sky.flux[inner(sky.stars)]
    bright = sky.flux[inner(sky.stars)] > 20_000
    assert np.median(ratio[bright]) == pytest.approx(np.median(ratio[~bright]), abs=0.015)
    assert np.median(ratio) == pytest.approx(1, abs=0.04)
    weights = [item.weight for item in made.inputs]
    assert (np.argmax(weights), np.argmin(weights)) == (1, 4)


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_images_lose_an_asteroid_too(heavens, count):
    sky = heavens(2)
    spot = sky.empty_places(20, 16)[5]
    extra = [[(*spot, 8000)], [], []]
    made = combine([sky.expose(**own) for own in sky.dithered(count, extra=extra)])
    found = fluxes(made.exposure, spot[None])
    assert abs(found.flux[0]) < 3.5 * found.flux_err[0]


def test_poor_and_foreign_images_are_left_out(heavens):
    sky = heavens(3)
    images = [sky.expose(**own) for own in sky.dithered(6, fwhm=[2.5] * 5 + [6.5], scale=[1, 1, 0.1, 1, 1, 1])]
    made = combine([heavens(4, stars=400).expose(), *images])
    causes = [item.left_out or "" for item in made.inputs]
    assert ["aligned" in causes[0], "shallower" in causes[3], "seeing" in causes[6]] == [True] * 3
    assert made.exposure.cards["NCOMBINE"] == 4
    assert combine(images, max_inputs=2).exposure.cards["NCOMBINE"] == 2


def test_the_union_keeps_positions_and_marks_saturation_and_gaps():
    sky = Sky(Camera(ccds=1, shape=(320, 320)), stars_per_mpx=2000)
    offsets = [(0, 0), (20, 25), (25, 20), (-20, -25), (-25, -20)]
    images = [observe(sky, Visit(mjd=61000 + n, offset_arcsec=offset), 0) for n, offset in enumerate(offsets)]
    made = combine(images, union=True).exposure
    assert min(made.data.shape) > 355
    assert (np.isnan(made.data) == (made.mask & (Flag.NO_DATA | Flag.BAD_PIXEL) != 0)).all()
    assert np.isnan(made.data).any()
    assert (made.mask & Flag.SATURATED).any()
    stars = sky.stars[(sky.stars["mag"] > 15) & (sky.stars["mag"] < 18)]
    xy = np.column_stack(made.wcs.all_world2pix(stars["ra"], stars["dec"], 0))
    measured = measure(made)
    found = fit_sources(measured.data, None, measured.mask, measure_psf(measured), *xy.T, recentre=True)
    seen = found.masked < 0.01
    assert np.median(np.hypot(found.x - xy[:, 0], found.y - xy[:, 1])[seen]) < 0.15
    assert np.median(made.zero_point - 2.5 * np.log10(found.flux[seen]) - stars["mag"][seen]) == pytest.approx(
        0, abs=0.03
    )


def test_the_command_writes_a_reference_that_finds_a_transient(cli, heavens, saved, tmp_path):
    sky = heavens(5)
    paths = saved([sky.expose(**own) for own in sky.dithered(5, turn=[0, 90, 180, 33, -2])])
    rows = cli("coadd", *paths, "-o", tmp_path / "new" / "ref.fits", "--json").json
    assert sum(row["weight"] for row in rows) == pytest.approx(1, abs=0.001)
    with fits.open(tmp_path / "new" / "ref.fits") as hdus:
        assert [hdu.name for hdu in hdus] == ["PRIMARY", "MASK", "VARIANCE", "PSF", "CATALOG", "COVERAGE", "INPUTS"]
        assert hdus[0].header["MAGZP"] == pytest.approx(27, abs=0.02)
    catalog = read_catalog(tmp_path / "new" / "ref.fits")
    assert np.mean(catalog["star_score"][:80] > 0.5) > 0.85
    spot = sky.empty_places(20, 14)[40]
    found = subtract(sky.expose(extra=[(*spot, 2000)]), read_exposure(tmp_path / "new" / "ref.fits")).candidates
    (real,) = found[found["is_real"]]
    assert np.hypot(real["x"] - spot[0], real["y"] - spot[1]) < 0.7


def test_bad_input_is_named_and_the_former_file_stays(cli, heavens, saved, tmp_path):
    sky, out = heavens(6), tmp_path / "ref.fits"
    a, b = (sky.expose() for _ in range(2))
    good, other, green, small, blank, twin, cut, foreign = saved(
        [
            a,
            b,
            sky.expose(FILTER="g"),
            replace(b, data=b.data[:300]),
            replace(a, data=0 * a.data),
            a,
            b,
            heavens(7).expose(),
        ]
    )
    cut.write_bytes(cut.read_bytes()[:100_000])
    out.write_text("former")
    cases = {
        "too few inputs": [], "mixed filters": [green], "blank": [blank], "twice": [good],
        "same pixels": [twin], "truncated": [cut], "No such file": [tmp_path / "gone.fits"], "aligned": [foreign],
    }  # fmt: skip
    for cause, more in cases.items():
        result = cli("coadd", good, *more, "-o", out)
        assert (result.status, result.err.count("\n"), cause in result.err) == (2, 1, True), result.err
        assert all(path.name in result.err for path in more)
    assert "would be replaced" in cli("coadd", good, other, "-o", other).err
    assert out.read_text() == "former"
    result = cli("coadd", good, small, green, "-o", out, "--mixed-filters")
    assert (result.status, f"mixed shapes: {small}" in result.err) == (0, True), result.err


def test_images_with_too_few_stars_to_align_are_not_averaged_as_they_lie(cli, heavens, saved, tmp_path):
    sky = heavens(0)
    sky.stars, sky.flux = np.array([[100.0, 120], [250, 290], [280, 90]]), np.array([5e4, 3e4, 2e4])
    result = cli("coadd", *saved([sky.expose(turn=turn) for turn in (0, 40, 170)]), "-o", tmp_path / "ref.fits")
    assert (result.status, "few stars" in result.err) == (2, True), result.err
    near = saved([sky.expose(shift=(shift, 0)) for shift in (0, 4, -9)])
    assert cli("coadd", *near, "-o", tmp_path / "ref.fits").out.endswith(" 3 sources\n")


def test_real_cut_outs_of_different_sizes_make_a_reference(cli, test_data, tmp_path):
    frames = sorted((test_data / "images" / "series-decam-legacy").glob("*_ooi_z_*.fits"))
    assert cli("coadd", *frames[:3], "-o", tmp_path / "ref.fits").status == 0
    assert cli("subtract", frames[3], "--ref", tmp_path / "ref.fits", "-o", tmp_path, "--json").json[0]["real"] == 0


def test_the_forest_beats_the_four_cuts_on_fields_it_has_not_seen():
    labels, scores, cuts = [], [], []
    for seed in range(TRAINING_SEEDS.stop, TRAINING_SEEDS.stop + 5):
        field = simulate_field(seed)
        catalog = make_catalog(field.measured, measure_psf(field.measured))
        labels.append(field.labels(catalog))
        scores.append(catalog["star_score"])
        cuts.append(catalog["is_star"])
    label, score, cut = map(np.concatenate, (labels, scores, cuts))
    found = np.mean(score[label == 1] > np.quantile(score[label == 0], 0.95))
    assert cut[label == 0].mean() < 0.05
    assert 0.2 < cut[label == 1].mean() < 0.6 < found


def test_a_catalogued_star_does_not_take_in_its_neighbours_light():
    crowd = measure(simulate_pair(61, shape=(500, 500), stars_per_mpx=6000, galaxies_per_mpx=0).reference)
    catalog = make_catalog(crowd, measure_psf(crowd))
    clear = (catalog["psf_flux"] > 20 * catalog["psf_flux_err"]) & ~catalog["saturated"]
    assert clear.sum() > 300
    assert np.mean(np.abs(catalog["mag"] - catalog["psf_mag"])[clear] < 0.3) > 0.93
