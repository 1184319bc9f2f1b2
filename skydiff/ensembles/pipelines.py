"""The ensemble pipeline that stacks a field's differences."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from skydiff import db
from skydiff.cameras.times import from_mjd
from skydiff.catalogs.context import Context
from skydiff.db import results
from skydiff.db.cutouts import open_night
from skydiff.db.footprints import footprint
from skydiff.ensembles.running import PartError, Row, Run
from skydiff.ensembles.stacking import stack_files
from skydiff.io.atomic import make_folder
from skydiff.io.products import write_difference
from skydiff.objects.naming import name_objects
from skydiff.realbogus import load_model
from skydiff.subtraction import Settings, Subtraction

CUTOUT_PX, MAX_CUTOUTS = 63, 200
_FROM_FIRST = ("ccd", "field", "filter", "reference_id", "zero_point")


def _store(run: Run, row: Row, found: Subtraction, context: Context) -> None:
    """Prepare a stack's rows now, while its pixels are in memory, and write them when the ensemble commits."""
    columns: dict[str, Any] = dict(found.columns)
    real = np.flatnonzero(columns["is_real"])
    verdicts = context.lookup(columns["ra"], columns["dec"], row["mjd"], columns["mag"], positive=columns["flux"] > 0)
    columns |= {
        "mag_err": 2.5 / np.log(10) / np.abs(columns["snr"]),
        "verdict": [one.verdict for one in verdicts],
        "verdict_reason": [one.reason for one in verdicts],
        "context": msgspec.to_builtins(verdicts),
        "object_id": [None] * len(verdicts),
    }
    shown = min(len(verdicts), max(len(real), MAX_CUTOUTS))
    cutouts = [*(found.cutouts(slice(shown), CUTOUT_PX) if shown else ()), *[None] * (len(verdicts) - shown)]
    open_night(run.conn, row["night"])

    def write() -> None:
        named = name_objects(run.conn, columns["ra"][real], columns["dec"][real], seen_at=from_mjd(row["mjd"]))
        for index, (object_id, _) in zip(real, named, strict=True):
            columns["object_id"][index] = object_id
        results.store(run.conn, row, columns, cutouts)

    run.on_commit(write)


def _stack_ccd(run: Run, inputs: list[Row], context: Context) -> None:
    run.require(len(inputs), "good differences")
    if len(inputs) < 2:
        raise PartError("too few inputs: a stack needs 2 good differences")
    ensemble, first, site = run.ensemble, inputs[0], run.site
    model = site.tables.get("pipeline", {}).get("model")
    found = stack_files(
        [site.root / one["difference_path"] for one in inputs],
        settings=site.settings("subtraction", Settings),
        model=load_model(site.root / model if model else None),
    )
    summary, night = found.summary, max(one["night"] for one in inputs)
    for one, used in zip(inputs, summary["inputs"], strict=True):
        used |= {"difference": one["difference_path"], "subtraction": one["id"]}
    name = re.sub(r"[^\w.-]+", "_", f"{first['field']}-{first['filter']}", flags=re.ASCII)[:60]
    path = Path("products", str(night), "stacks", f"{ensemble['id']}-{name}.ccd{first['ccd']:02d}.diff.fits")
    make_folder(site.root / path.parent)
    run.files.append(path)
    write_difference(
        site.root / path, replace(found.difference, cards=found.difference.cards | {"ENSEMBLE": ensemble["id"]})
    )
    seeing = first["seeing_arcsec"] and first["seeing_arcsec"] / first["summary"]["seeing_px"]
    row = {key: first[key] for key in _FROM_FIRST} | {
        **footprint(found.difference.wcs, found.difference.data.shape),
        "frame_id": None,
        "stack_key": f"{ensemble['rule_id']}/{ensemble['camera']}/{ensemble['group_key']}/{first['ccd']}",
        "version": ensemble["version"],
        "night": night,
        "mjd": float(
            np.average([one["mjd"] for one in inputs], weights=[used["weight"] for used in summary["inputs"]])
        ),
        "exposure_s": sum(one["exposure_s"] or 0 for one in inputs),
        "seeing_arcsec": seeing and seeing * summary["difference_fwhm_px"],
        "limiting_mag": summary["limiting_mag"],
        "is_good": not summary["quality_reasons"],
        "reason": "; ".join(summary["quality_reasons"]) or None,
        "difference_path": str(path),
        "summary": summary,
        "provenance": run.provenance(
            subtractions=[one["id"] for one in inputs], model=summary["real_bogus_model"], settings=summary["settings"]
        ),
    }
    _store(run, row, found, context)


def stack(run: Run) -> None:
    """Stack, for each CCD, the current differences of good quality."""
    run.shared("filter")
    differences = db.rows(
        run.conn,
        """SELECT * FROM subtractions WHERE frame_id = ANY (%s) AND is_current AND is_good
           AND difference_path IS NOT NULL ORDER BY mjd, id""",
        [[frame["id"] for frame in run.frames]],
    )
    context = Context(run.site)
    run.for_each_ccd(lambda ccd: _stack_ccd(run, [one for one in differences if one["ccd"] == ccd], context))
