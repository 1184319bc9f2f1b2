from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from calib.apply import calibrate
from calib.builders import combine_flats
from calib.quality import CalibrationSettings, fault
from calib.store import find_calibration, store_calibration
from skydiff import db
from skydiff.cameras.profile import site_profile
from skydiff.cameras.raw import read_ccd
from skydiff.errors import InputError
from skydiff.imaging.exposure import Exposure
from skydiff.imaging.flags import Flag
from skydiff.imaging.robust import robust_sigma
from skydiff.simulate import Camera, Sky, Visit, bias_frame, flat_frame, observe

CAMERA = Camera(ccds=2, shape=(256, 192))
MJD = 61400.0


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def constant(value, shape=(40, 50), **more):
    return Exposure(data=np.full(shape, value, np.float32), **more)


def current(site, conn, ccd=0):
    return find_calibration(site, conn, camera="simulator", ccd=ccd, filter="R", at=datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture
def build(cli, site):
    return lambda *options: cli("calib", "build", "--site", site.root, *options)


@pytest.fixture
def biases(register):
    def add(numbers, camera=CAMERA):
        return [register(bias_frame(camera, MJD + number / 100), f"bias{number}.fits") for number in numbers]

    return add


def test_a_frame_uses_the_calibration_valid_at_its_time(site, conn):
    where = {"camera": "c", "ccd": 1}
    ids = [store_calibration(site, conn, constant(n), kind="bias", valid_from=day(n), **where) for n in (10, 20, 20)]
    store_calibration(site, conn, constant(1), kind="flat", filter="g", **where)
    found = [find_calibration(site, conn, filter="R", at=day(n), **where) for n in (5, 10, 19, 25)]
    assert [one.ids for one in found] == [{"bias": ids[n]} for n in (0, 0, 0, 2)]
    assert found[0].missing(["bias", "flat"]) == ["flat"]


def test_bias_dark_flat_and_masks_are_applied(site, conn):
    bad = np.zeros((40, 50), np.uint16)
    bad[3, 4] = Flag.BAD_PIXEL
    flat = constant(0.5)
    flat.data[7, 8] = 0
    for kind, image in {"bias": constant(10, mask=bad), "dark": constant(0.5), "flat": flat}.items():
        store_calibration(site, conn, image, camera="simulator", ccd=0, kind=kind, filter="R")
    raw = constant(140, cards={"EXPTIME": 60})
    done = calibrate(raw, current(site, conn))
    assert done.data[0, 0] == 200
    assert np.argwhere(done.mask).tolist() == [[3, 4], [7, 8]]
    assert np.isfinite(done.data).all()
    assert (raw.data == 140).all()
    with pytest.raises(InputError, match="has 30 x 30 pixels, but its calibration"):
        calibrate(constant(1, (30, 30)), current(site, conn))


def test_the_simulated_bias_flat_and_bad_pixels_are_recovered(site, conn, register, biases, build):
    biases(range(9))
    for number in range(5):
        register(flat_frame(CAMERA, MJD + 0.2 + number / 100, level=10_000 + 4000 * number), f"flat{number}.fits")
    register(flat_frame(CAMERA, MJD + 0.3, level=90_000), "glaring.fits")
    rows = build("--json").json
    assert [(row["rule"], row["state"]) for row in rows] == [("superbias", "done"), ("superflat", "done")]
    assert "glaring.fits[CCD 0] is saturated" in rows[1]["reason"]
    for ccd in CAMERA.ccd_ids:
        made, bias, flat = current(site, conn, ccd), CAMERA.bias(ccd), CAMERA.flat(ccd, "R")
        assert robust_sigma(made.bias.data - bias.data) < 1.15 * CAMERA.read_noise / CAMERA.gain(ccd) / 3
        assert robust_sigma(made.flat.data / flat.data) < 0.003
        masked, truly_bad = (made.bias.mask | made.flat.mask) != 0, (bias.mask | flat.mask) != 0
        assert masked[truly_bad].mean() > 0.9
        assert masked[~truly_bad].mean() < 1e-3
    assert {row["outcome"] for row in build("--json").json} == {"exists"}


def test_bad_members_are_named_and_the_former_best_stays(cli, site, conn, biases, build):
    biases(range(2))
    result = build()
    assert (result.status, "too few inputs: superbias" in result.err) == (1, True)
    biases([2])
    build()
    former = current(site, conn).ids

    (damaged,) = biases([3])
    path = site.root / damaged["path"]
    path.write_bytes(path.read_bytes()[:-40_000])
    result = build("--force")
    assert (result.status, "bias3.fits" in result.err, "truncated" in result.err) == (1, True, True)
    cli("ensembles", "exclude", damaged["id"], "--site", site.root)

    (odd,) = biases([4], Camera(ccds=2, shape=(128, 192)))
    assert "mixed shapes: bias4.fits[CCD 0] has 192 x 128" in build("--force").err
    assert current(site, conn).ids == former
    assert len(list((site.root / "calibrations").iterdir())) == 2
    cli("ensembles", "exclude", odd["id"], "--site", site.root)
    assert build("--force").status == 0
    assert current(site, conn).ids != former


def test_a_calibration_that_fails_its_check_does_not_become_best(site, conn, biases, build):
    biases(range(3))
    build()
    former = current(site, conn).ids
    biases(range(3, 15), replace(CAMERA, read_noise=5 * CAMERA.read_noise))
    result = build()
    assert (result.status, "times as noisy" in result.err) == (1, True)
    assert current(site, conn).ids == former
    assert db.value(conn, "SELECT version FROM ensembles WHERE is_best") == 1


def test_a_rebuild_without_the_newest_frame_replaces_what_held_it(cli, site, conn, biases, build):
    *_, newest = biases(range(4))
    build()
    cli("ensembles", "exclude", newest["id"], "--site", site.root)
    build("--force")
    assert current(site, conn).rows["bias"]["quality"]["inputs"] == 3


def test_a_failed_calibration_that_is_tried_daily_is_kept_once(site, conn, configure, biases, build):
    configure("[calibration]\nmax_bad_fraction = 0")
    biases(range(3))
    assert [build().status for _ in range(3)] == [1] * 3
    kept = {site.root / path for (path,) in conn.execute("SELECT path FROM calibrations")}
    assert (len(kept), kept) == (2, set((site.root / "calibrations").iterdir()))


def test_darks_that_a_shutter_timed_are_of_one_length(site, conn, register, biases, build):
    biases(range(3))
    for number, seconds in enumerate([29.95, 30.0, 30.04]):
        frame = bias_frame(CAMERA, MJD + 0.1 + number / 100)
        frame[0].header.update(IMAGETYP="dark", EXPTIME=seconds)
        register(frame, f"dark{number}.fits")
    assert [(row["group"], row["state"]) for row in build("--json").json] == [("bias", "done"), ("30.0 s", "done")]
    assert current(site, conn).rows["dark"]["exposure_s"] == 30


def test_the_longest_recent_dark_is_used(site, conn):
    def add(seconds, valid_from):
        key = store_calibration(site, conn, constant(1), camera="simulator", ccd=0, kind="dark", valid_from=valid_from)
        conn.execute("UPDATE calibrations SET exposure_s = %s WHERE id = %s", [seconds, key])
        return key

    add(600, day(1).replace(year=2025))
    recent = add(120, day(2))
    add(60, day(9))
    assert current(site, conn).ids == {"dark": recent}


def test_one_bias_is_a_superbias_where_the_rule_allows_it(cli, site, biases, build):
    cli("ensembles", "edit", "superbias", "--min-inputs", 1, "--site", site.root)
    biases([0])
    assert [(row["state"], row["reason"]) for row in build("--json").json] == [("done", None)]


def test_mixed_filters_are_named(cli, site, add_frame):
    add_frame("flat"), add_frame("flat", filter="g")
    everything = "SELECT 1 AS group_key, id AS input_id FROM exposures"
    cli("ensembles", "add", "all", "--sql", everything, "--pipeline", "superflat", "--site", site.root)
    assert "mixed filters: f0.fits has R, but f1.fits has g" in cli("calib", "build", "--site", site.root).err


def test_science_frames_make_a_flat_only_if_they_are_dithered():
    camera = Camera(ccds=1, shape=(256, 256))
    flat = camera.flat(0, "R").data

    def from_fields(fields):
        frames = (observe(Sky(camera, field=f), Visit(mjd=MJD + n, sky=4000), 0) for n, f in enumerate(fields))
        return combine_flats(replace(frame, data=frame.data * flat) for frame in frames)

    built = from_fields(range(24))
    ratio = np.where(flat > 0.5, built.exposure.data / np.maximum(flat, 0.5), np.nan)
    ratio -= np.nanmedian(ratio, axis=(0, 1))
    # The simulated sky has a slope, which no flat made from it can tell from the CCD's.
    steps = np.diff(ratio.reshape(64, 4, 64, 4).mean(axis=(1, 3)))
    assert np.nanmax(np.abs(steps)) < 5.5 * np.sqrt(2) * built.quality["noise"] / 4
    assert fault("flat", built, {}, CalibrationSettings()) is None
    assert "not dithered" in fault("flat", from_fields([1] * 8), {}, CalibrationSettings())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folder", ["raw-nickel", "raw-bsu-sn2022yid"])
def test_real_frames_calibrate_as_with_ccdproc(site, conn, configure, register, build, test_data, folder):
    import ccdproc
    from astropy.nddata import CCDData

    configure('[camera]\nprofile = "generic"')
    frames = [register(path) for path in sorted((test_data / "images" / folder).glob("*.fit*"))]
    assert {row["state"] for row in build("--json").json if row["id"]} == {"done"}

    def by_ccdproc(frame):
        image = CCDData.read(site.root / frame["path"], unit="adu")
        image = CCDData(image.data.astype(float), unit="adu")
        if folder == "raw-nickel":
            image = ccdproc.subtract_overscan(image, overscan=image[:, 1024:], median=True)[:, :1024]
        return image

    def combined(images, **options):
        return ccdproc.combine(images, method="median", **options)

    zero = combined([by_ccdproc(frame) for frame in frames if frame["kind"] in ("bias", "dark")])
    flats = [ccdproc.subtract_bias(by_ccdproc(frame), zero) for frame in frames if frame["kind"] == "flat"]
    flat = combined(flats, scale=lambda data: 1 / np.median(data))
    science = [frame for frame in frames if frame["kind"] == "science"]
    assert len(science) == 3
    for frame in science:
        theirs = ccdproc.flat_correct(ccdproc.subtract_bias(by_ccdproc(frame), zero), flat, norm_value=1).data
        (ccd,), when = frame["ccds"], {"at": frame["observed_at"], "exposure_s": frame["exposure_s"]}
        found = find_calibration(site, conn, camera="generic", ccd=ccd, filter=frame["filter"], **when)
        ours = calibrate(read_ccd(site.root / frame["path"], site_profile(site), ccd), found)
        good = ours.mask == 0
        noise, offsets = robust_sigma(np.diff(theirs)[good[:, 1:]]) / np.sqrt(2), (ours.data - theirs)[good]
        print(frame["name"], good.mean(), np.median(offsets) / noise, robust_sigma(offsets) / noise)
        assert good.mean() > 0.97
        assert abs(np.median(offsets)) < 0.15 * noise
        assert robust_sigma(offsets) < 0.5 * noise
