"""The ensemble pipelines that make calibrations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from calib import builders, store
from calib.apply import HAS_BIAS_CARD, calibrate
from calib.quality import CalibrationSettings, fault
from calib.store import Calibration
from skydiff.cameras.profile import site_profile
from skydiff.cameras.raw import read_ccd
from skydiff.console import progress
from skydiff.ensembles.running import PartError, Row, Run
from skydiff.errors import InputError
from skydiff.imaging.exposure import Exposure

# What each kind has taken off its frames before they are combined, and the kinds of frame that it is made from.
_BEFORE = {"bias": (), "dark": ("bias",), "flat": ("bias", "dark")}
_MADE_FROM = {"bias": ("bias",), "dark": ("dark",), "flat": ("flat", "science")}
# The shipped rule groups darks by their length to a tenth of a second.
DARK_TOLERANCE_S = 0.1


def calibration_of(run: Run, frame: Row, ccd: int, *, exposure_s: float | None = None) -> Calibration:
    return store.find_calibration(
        run.site,
        run.conn,
        camera=frame["camera"],
        ccd=ccd,
        filter=frame["filter"],
        at=frame["observed_at"],
        exposure_s=frame["exposure_s"] if exposure_s is None else exposure_s,
    )


def _before(run: Run, kind: str, frame: Row, ccd: int) -> Calibration:
    # For a dark, a length of -1 matches no earlier dark, which would otherwise stand in for the bias.
    return calibration_of(run, frame, ccd, exposure_s=-1 if kind == "dark" else None).only(*_BEFORE[kind])


def _frames(run: Run, kind: str, frames: list[Row], ccd: int) -> Iterator[Exposure]:
    profile = site_profile(run.site)
    for frame in progress(frames, "Reading frames"):
        before = _before(run, kind, frame, ccd)
        if kind == "flat" and "bias" in before.missing(profile.calibrations):
            raise PartError("there is no superbias to take off its frames")
        with run.reading(frame) as path:
            yield calibrate(read_ccd(path, profile, ccd), before)


def _build_ccd(run: Run, kind: str, ccd: int, row: Row) -> None:
    frames = [frame for frame in run.frames if ccd in frame["ccds"]]
    run.require(len(frames), "frames have this CCD")
    combine = builders.combine_flats if kind == "flat" else builders.combine_levels
    with run.scratch() as stream:
        try:
            built = combine(_frames(run, kind, frames, ccd), stream)
        except builders.NoUsableFrameError as error:
            raise PartError(f"no usable frame: {error}") from error
    if built.left_out:
        run.notes.append(f"left out {len(built.left_out)}: {', '.join(built.left_out[:3])}")
    run.require(int(built.quality["inputs"]), "frames are usable")

    exposure, newest = built.exposure, frames[-1]
    before = _before(run, kind, newest, ccd)
    if kind == "dark":
        row = row | {"has_bias": "bias" not in before.rows}
        seconds = np.float32(1 if row["has_bias"] else row["exposure_s"])
        cards = exposure.cards | {HAS_BIAS_CARD: row["has_bias"], "EXPTIME": row["exposure_s"]}
        exposure = replace(exposure, data=exposure.data / seconds, cards=cards)
    former = calibration_of(run, newest, ccd).rows.get(kind, {}).get("quality", {})
    cause = fault(kind, built, former, run.site.settings("calibration", CalibrationSettings))
    path = store.write_calibration(run.site, exposure, kind=kind, ccd=ccd)
    run.files.append(path)
    row = row | {
        "ccd": ccd,
        "path": str(path),
        "valid_from": run.frames[-1]["observed_at"],
        "is_best": cause is None,
        "quality": built.quality | ({"fault": cause} if cause else {}),
        "provenance": run.provenance(frames=[frame["id"] for frame in frames], calibrations=before.ids),
    }
    run.on_commit(partial(store.record_calibration, run.conn, row))
    if cause:
        raise PartError(f"failed its quality check: {cause}")


def _build(run: Run, kind: str, **columns: object) -> None:
    for frame in run.frames:
        if frame["kind"] not in _MADE_FROM[kind]:
            raise InputError(f"{frame['name']} is a {frame['kind']} frame, which cannot go into a super{kind}")
    row = {"kind": kind, "camera": run.shared("camera"), "ensemble_id": run.ensemble["id"], **columns}
    run.on_commit(partial(store.discard_attempt, run.site, run.conn, run.ensemble["id"]))
    try:
        run.for_each_ccd(lambda ccd: _build_ccd(run, kind, ccd, row))
    finally:
        store.forget_pixels()


def superbias(run: Run) -> None:
    _build(run, "bias")


def superdark(run: Run) -> None:
    lengths = np.array([frame["exposure_s"] or 0 for frame in run.frames])
    if np.ptp(lengths) > DARK_TOLERANCE_S:
        short, long = run.frames[lengths.argmin()]["name"], run.frames[lengths.argmax()]["name"]
        raise InputError(f"mixed exposure times: {short} has {lengths.min():g} s, but {long} has {lengths.max():g} s")
    if not (seconds := float(np.median(lengths))):
        raise InputError(f"{run.frames[0]['name']} has no exposure time")
    _build(run, "dark", exposure_s=round(seconds, 1) or seconds)


def superflat(run: Run) -> None:
    _build(run, "flat", filter=run.shared("filter") or "")
