"""What each `skydiff stage` command does and prints."""

import json
import math
from argparse import Namespace
from itertools import batched
from pathlib import Path
from typing import Any

from skydiff import db
from skydiff.alerts.photometry import MJD_ZERO
from skydiff.broker.arguments import connect
from skydiff.broker.stages.properties import WRITABLE, Property
from skydiff.broker.stages.running import StageRunner, site_plan
from skydiff.broker.stages.sources import ExternalAlert
from skydiff.broker.stages.storage import add_external
from skydiff.broker.store import CHUNK, stored_alerts
from skydiff.console import print_json, print_table, progress
from skydiff.errors import InputError
from skydiff.site import Site

MAX_EXTERNAL_ROWS = 100_000
TIME_COLUMNS = ("time", "jd", "mjd", "date", "utc", "dateobs")
RADIUS_COLUMNS = {"radius_arcsec": 1.0, "radius_arcmin": 60.0, "radius_deg": 3600.0}


def list_(args: Namespace) -> None:
    plan = site_plan(Site.find(args.site))
    rows = [
        {"name": item.name, "level": item.level, "on": item in plan.stages, "summary": item.summary}
        for item in plan.declared
    ]
    print_table(rows, as_json=args.json, title="Stages")


def origin(item: Property) -> str:
    if item.read:
        return "base"
    if item.derive:
        return f"derived from {', '.join(item.needs)}"
    return "assigned" if any(item.key[:2] in contexts for contexts in WRITABLE.values()) else "never set"


def properties(args: Namespace) -> None:
    rows = [
        {"property": key, "kind": item.kind.__name__, "origin": origin(item), "meaning": item.doc}
        for key, item in sorted(site_plan(Site.find(args.site)).schema.items())
    ]
    print_table(rows, as_json=args.json, title="Properties")


def test(args: Namespace) -> None:
    site = Site.find(args.site)
    runner, tested = StageRunner(site), 0
    rows: dict[str, dict[str, Any]] = {
        name: {"stage": name, "diverted": 0, "rare": 0, "errors": 0, "example": None} for name in runner.names
    }
    with db.connect(site) as conn:
        alerts = progress(stored_alerts(conn, args.survey, limit=args.limit, oldest_first=True), "Replaying")
        for batch in batched(alerts, CHUNK, strict=False):
            staged = runner.run(conn, batch, keep=False)
            tested += len(batch)
            events = [(found.stage, found.kind, found.alert, found.reason) for found in staged.decisions]
            events += [(found.name, "errors", found.alert, found.reason) for found in staged.failures]
            for name, kind, alert, reason in events:
                rows[name][kind] += 1
                if kind == "errors" or not rows[name]["errors"]:
                    rows[name]["example"] = f"{alert.object_id}: {reason}"
    if args.json:
        print_json({"tested": tested, "stages": list(rows.values())})
    else:
        print_table(list(rows.values()), title=f"Stages on {tested:,} alerts")


def rare(args: Namespace) -> None:
    query = """SELECT survey, object_id, candid, jd, stage, reason FROM stage_writes
               WHERE decision = 'rare' ORDER BY id DESC LIMIT %s"""
    with connect(args) as conn:
        print_table(db.rows(conn, query, [args.limit]), as_json=args.json, title="Rare alerts")


def history(args: Namespace) -> None:
    query = """SELECT candid, jd, stage, level, number, decision, reason, written, replicas, combos
               FROM stage_writes WHERE object_id = %s ORDER BY jd, id"""
    with connect(args) as conn:
        rows = db.rows(conn, query, [args.object])
    for row in () if args.json else rows:
        row["written"] = ", ".join(f"{key} = {json.dumps(item[0])}" for key, item in (row["written"] or {}).items())
        row["replicas"], row["combos"] = len(row["replicas"] or ()), len(row["combos"] or ())
    print_table(rows, as_json=args.json, title=args.object)


def read_events(path: Path, source: str) -> list[ExternalAlert]:
    from skydiff.cameras.times import parse_time, to_mjd
    from skydiff.io.tables import find_column, numbers
    from skydiff.io.tables.sky import read_sky_table

    sky = read_sky_table(path)
    table = sky.table
    name, time = find_column(table.schema, "name", "id", "event"), find_column(table.schema, *TIME_COLUMNS)
    if name is None or time is None:
        raise InputError(f"{path}: needs a column 'name', and one of {', '.join(TIME_COLUMNS)}")
    if sky.bad_rows:
        raise InputError(f"{path}: {sky.bad_rows} rows have no valid position")
    if len(table) > MAX_EXTERNAL_ROWS:
        raise InputError(f"{path}: more than {MAX_EXTERNAL_ROWS:,} events; import it as a catalogue instead")
    radii = [0.0] * len(table)
    for wanted, arcsec in RADIUS_COLUMNS.items():
        if found := find_column(table.schema, wanted):
            radii = (numbers(table, found) * arcsec).tolist()
            break
    else:
        if found := find_column(table.schema, "radius", "error_radius"):
            raise InputError(f"{path}: give the unit of {found!r} by naming it one of {', '.join(RADIUS_COLUMNS)}")
    events: list[ExternalAlert] = []
    for row, ra, dec, radius in zip(table.to_pylist(), sky.ra.tolist(), sky.dec.tolist(), radii, strict=True):
        if row[name] in (None, "") or "\\u0000" in json.dumps(row, default=str) or not 0 <= radius < math.inf:
            raise InputError(f"{path}: event {len(events) + 1} needs a name, plain text and a radius of 0 or more")
        try:
            jd = to_mjd(parse_time(row[time])) + MJD_ZERO
        except InputError as error:
            raise InputError(f"{path}: event {row[name]}: {error}") from error
        events.append(ExternalAlert(source, str(row[name]).strip(), jd, ra, dec, radius, row))
    return events


def external(args: Namespace) -> None:
    events = read_events(Path(args.file), args.source)
    with connect(args) as conn:
        add_external(conn, events)
    rows = [{key: getattr(event, key) for key in ("name", "jd", "ra", "dec", "radius_arcsec")} for event in events]
    if args.json:
        print_json(rows)
    else:
        print_table(rows[:20], title=f"Stored {len(events):,} events of {args.source}")


ACTIONS = {
    "list": list_,
    "properties": properties,
    "test": test,
    "rare": rare,
    "history": history,
    "external": external,
}
