"""The ensemble pipeline that makes references."""

import math
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from astropy.io.fits import Header
from astropy.wcs import WCS

from calib.apply import calibrate
from calib.pipelines import calibration_of
from calib.store import forget_pixels
from refs.files import describe_inputs
from refs.store import record_reference, write_site_reference
from skydiff import db
from skydiff.cameras.profile import site_profile
from skydiff.cameras.raw import read_ccd
from skydiff.ensembles.running import PartError, Row, Run
from skydiff.imaging.coadd import MAX_INPUTS, TooFewInputsError, coadd
from skydiff.imaging.exposure import Exposure


class ReferenceSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_images: Annotated[int, msgspec.Meta(ge=2, le=MAX_INPUTS)] = 40


def _load(run: Run, frame: Row, solved: Row) -> Exposure:
    """A CCD calibrated again from its raw frame, with the WCS and zero point that its processing found."""
    with run.reading(frame) as path:
        raw = read_ccd(path, site_profile(run.site), solved["ccd"])
        exposure = calibrate(raw, calibration_of(run, frame, solved["ccd"]))
    with warnings.catch_warnings(action="ignore"):
        wcs = WCS(Header.fromstring(solved["wcs"]))
    return replace(exposure, wcs=wcs, zero_point=solved["zero_point"])


def _build_ccd(run: Run, ccd: int, row: Row) -> None:
    frames = {frame["id"]: frame for frame in run.frames}
    most = run.site.settings("references", ReferenceSettings).max_images
    # The limiting magnitude weighs seeing, transparency and sky together. A few spare frames allow for bad ones.
    solved = db.rows(
        run.conn,
        """SELECT frame_id, ccd, wcs, zero_point FROM frame_ccds WHERE frame_id = ANY (%s) AND ccd = %s
           AND wcs IS NOT NULL ORDER BY limiting_mag DESC NULLS LAST, frame_id LIMIT %s""",
        [list(frames), ccd, min(most + 5, MAX_INPUTS)],
    )
    run.require(len(solved), "frames have it solved")
    with run.scratch() as stream:
        try:
            loaders = [partial(_load, run, frames[one["frame_id"]], one) for one in solved]
            made = coadd(loaders, union=True, max_inputs=most, stream=stream)
        except TooFewInputsError as error:
            raise PartError(str(error)) from error
    if (used := made.exposure.cards["NCOMBINE"]) < most:
        run.require(used, "frames are good enough")
    row = row | write_site_reference(run.site, made)
    run.files.append(Path(row["path"]))
    inputs = [{"frame": one["frame_id"]} | use for one, use in zip(solved, describe_inputs(made), strict=True)]
    run.on_commit(partial(record_reference, run.conn, row | {"ccd": ccd, "provenance": run.provenance(inputs=inputs)}))


def _lasting(run: Run) -> set[int]:
    """The CCDs that an earlier version gave a reference for ever. Only a forced version replaces those."""
    if run.ensemble["forced"] or math.isfinite(run.ensemble["every_days"]):
        return set()
    made = run.conn.execute(
        """SELECT ccd FROM reference_images r JOIN ensembles e ON e.id = r.ensemble_id
           WHERE (rule_id, e.camera, group_key) = (%(rule_id)s, %(camera)s, %(group_key)s)""",
        run.ensemble,
    )
    return {ccd for (ccd,) in made}


def reference(run: Run) -> None:
    row = {"camera": run.shared("camera"), "filter": run.shared("filter") or "", "ensemble_id": run.ensemble["id"]}
    fields = {frame["field"] for frame in run.frames}
    row["field"] = min(fields) if len(fields) == 1 else None
    if kept := _lasting(run):
        run.notes.append(f"kept the references of CCD {', '.join(map(str, sorted(kept)))}")
    try:
        run.for_each_ccd(lambda ccd: None if ccd in kept else _build_ccd(run, ccd, row))
    finally:
        forget_pixels()
