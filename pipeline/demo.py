"""`skydiff demo`: a small simulated night, from raw frames to candidates beside the truth."""

import shlex
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import psycopg
from astropy.table import Table

from pipeline.link import Link
from pipeline.manual import process_frame
from pipeline.new_site import create_site
from pipeline.processing import check_done, publish
from pipeline.simulation import simulate_night, truth_path
from pipeline.workers import Pool
from pipeline.world import World
from skydiff import db
from skydiff.console import print_json, print_table
from skydiff.db.connection import private_cluster
from skydiff.db.cutouts import read_cutouts
from skydiff.errors import InputError, SkydiffError
from skydiff.imaging.flags import Flag
from skydiff.io.contact_sheet import write_contact_sheet
from skydiff.site import SETTINGS_FILE, Site

FRAMES, CCDS, SHAPE = 3, 2, (1024, 1024)
SHEET_SIZE = 24
MARKER = ".demo"
MATCH_PX = 2.0
MUST_FIND_SNR = 10.0
COUNTED_SNR = 6
# The first that a rejected candidate has is given as the cause.
CAUSES = {
    Flag.SATURATED | Flag.BLEED: "it lies on a saturated star",
    Flag.HALO: "it lies in the glare of a bright star",
    Flag.STREAK: "it lies on a satellite's trail",
    Flag.EDGE: "it lies at the edge of the data",
    Flag.RESIDUAL: "it is within the subtraction error of a bright source",
    Flag.LOW_SNR: "it is too faint once all noise is counted",
}


def run_demo(folder: Path, *, seed: int, as_json: bool) -> int:
    site = _demo_site(folder)
    cluster = private_cluster(site)
    was_running = cluster is None or cluster.is_running()
    try:
        with World() as world, Link(site, start=True) as link, Pool(site, world) as pool:
            _say(f"Simulating {FRAMES} raw frames of {CCDS} CCDs in {site.root}")
            paths = simulate_night(site, frames=FRAMES, ccds=CCDS, seed=seed, shape=SHAPE)
            _say("Processing them (the first run also compiles the pixel loops)")
            for path in paths:
                frame_id = process_frame(site, link, world, pool, path)
                assert frame_id is not None
                check_done(link.conn, frame_id)
                path.unlink()
            publish(site, link.conn)
            found = db.rows(
                link.conn,
                """SELECT c.*, o.name AS object FROM candidates c LEFT JOIN objects o ON o.id = object_id
                   WHERE frame_id = %s AND is_current ORDER BY is_real DESC, abs(snr) DESC""",
                [frame_id],
            )
            sheet = _contact_sheet(site, link.conn, found)
    finally:
        if cluster and not was_running:
            cluster.stop()
    rows = compare(Table.read(truth_path(site, paths[-1].name)), found)
    _report(site, rows, sheet, as_json=as_json)
    missed = [
        row for row in rows if row["truth"] == "supernova" and row["true_snr"] > MUST_FIND_SNR and not row["is_real"]
    ]
    if 2 * len(missed) > sum(row["truth"] == "supernova" for row in rows):
        raise SkydiffError(f"{len(missed)} bright supernovae were missed")
    return 0


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _demo_site(folder: Path) -> Site:
    """A new site, or the one that an earlier demo made; never a survey's own."""
    if (folder / MARKER).exists() and (folder / SETTINGS_FILE).exists():
        return Site.find(folder)
    if (folder / SETTINGS_FILE).exists():
        raise InputError(f"{folder} is a site that the demo did not make: give --site a new folder")
    site, _ = create_site(folder)
    (site.root / MARKER).touch()
    return site


def compare(truth: Table, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each true source, and for each real candidate that is none of them."""

    def row(source: Any, candidate: dict[str, Any]) -> dict[str, Any]:
        def rounded(number: float | None, digits: int) -> float | None:
            return None if number is None else round(float(number), digits)

        place = candidate or source
        return {
            "ccd": int(place["ccd"]),
            "x": rounded(place["x"], 1),
            "y": rounded(place["y"], 1),
            "truth": str(source["kind"]) if source else "nothing",
            "true_mag": rounded(source["mag"], 2) if source else None,
            "true_snr": rounded(source["snr"], 1) if source else None,
            "mag": rounded(candidate.get("mag"), 2),
            "snr": rounded(candidate.get("snr"), 1),
            "real_bogus": rounded(candidate.get("real_bogus"), 2),
            "is_real": candidate.get("is_real", False),
            "verdict": candidate.get("verdict", "not detected"),
            "object": candidate.get("object"),
            "why_missed": _why_missed(candidate),
        }

    left, rows = list(found), []
    for source in sorted(map(dict, truth), key=lambda each: (each["kind"] != "supernova", each["kind"], each["mag"])):
        near = (
            c
            for c in left
            if c["ccd"] == source["ccd"] and np.hypot(c["x"] - source["x"], c["y"] - source["y"]) < MATCH_PX
        )
        if match := next(near, {}):
            left.remove(match)
        rows.append(row(source, match))
    return rows + [row(None, candidate) for candidate in left if candidate["is_real"]]


def _why_missed(candidate: dict[str, Any]) -> str | None:
    if not candidate:
        return "nothing was detected there"
    if candidate["is_real"]:
        return None
    causes = (cause for flags, cause in CAUSES.items() if candidate["flags"] & flags)
    return f"detected, but kept as a reject: {next(causes, 'it does not look enough like a star')}"


def _program() -> list[str]:
    """In full, since `scripts/demo`, `uv run` and `uvx` put skydiff on the PATH only while they run."""
    script = Path(sysconfig.get_path("scripts"), "skydiff")
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "skydiff"]


def _contact_sheet(site: Site, conn: psycopg.Connection, found: list[dict[str, Any]]) -> Path:
    shown = [row for row in found if row["is_real"]][:SHEET_SIZE]
    path = site.root / "candidates.png"
    if shown:
        cutouts = read_cutouts(conn, shown[0]["night"], [row["id"] for row in shown])
        captions = [f"{row['object']}  {row['verdict']}  {row['mag']:.1f} mag  S/N {row['snr']:.0f}" for row in shown]
        write_contact_sheet(
            path, np.stack([cutouts[row["id"]][:, 11:-11, 11:-11] for row in shown]), captions, "skydiff demo"
        )
    return path


def _report(site: Site, rows: list[dict[str, Any]], sheet: Path, *, as_json: bool) -> None:
    serve = shlex.join([*_program(), "serve", "--site", str(site.root)])
    if as_json:
        print_json({"site": site.root, "contact_sheet": sheet, "serve": serve, "candidates": rows})
        return
    shown = [{name: cell for name, cell in row.items() if name != "why_missed"} for row in rows]
    print_table(shown, title="The last frame's candidates beside the truth")
    for kind, plural in (("supernova", "supernovae"), ("asteroid", "asteroids"), ("variable", "variable stars")):
        of_kind = [row for row in rows if row["truth"] == kind and abs(row["true_snr"]) > COUNTED_SNR]
        missed = [row for row in of_kind if not row["is_real"]]
        print(f"Found {len(of_kind) - len(missed)} of the {len(of_kind)} {plural} above S/N {COUNTED_SNR}")
        for row in missed:
            print(f"  CCD {row['ccd']} at {row['x']:.0f}, {row['y']:.0f}: {row['why_missed']}")
    print(f"False candidates: {sum(row['truth'] == 'nothing' for row in rows)}")
    print(f"Contact sheet: {sheet}")
    print(f"To open this night in the browser: {serve}")
