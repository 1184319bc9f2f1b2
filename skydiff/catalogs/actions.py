"""What the `skydiff catalog` commands do. Each imports only what it needs, since start-up counts."""

import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from skydiff.catalogs import zones
from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.importing import import_table
from skydiff.catalogs.progress import row_progress
from skydiff.catalogs.store import Store
from skydiff.catalogs.writer import write_parquet
from skydiff.console import print_json, print_table
from skydiff.coordinates import parse_position
from skydiff.errors import InputError
from skydiff.io.tables import find_column, numbers, open_table, reading
from skydiff.io.tables.arrow import plain_rows
from skydiff.io.tables.parquet import SUFFIXES
from skydiff.io.tables.sky import read_sky_table
from skydiff.site import Site

MAX_FIELD_RADIUS_DEG = 30


def _warn(message: str) -> None:
    print(f"skydiff: {message}", file=sys.stderr)


def _say(args: Namespace, facts: dict[str, Any], sentence: str) -> None:
    print_json(facts) if args.json else print(sentence)


def _some(values: list[int]) -> str:
    return ", ".join(map(str, values[:5])) + (", ..." if len(values) > 5 else "")


def _report_bad_rows(catalog: Catalog, source: object, *, kept: bool = True) -> None:
    if count := catalog.manifest.bad_rows:
        path = catalog.path / zones.REJECTED_FILE
        first = next(open_table(path).batches())[0][:6].to_pylist()
        where = f"; they are kept in {path}" if kept else ""
        rows = f"{count} row{'s' * (count > 1)}"
        _warn(f"{source}: left out {rows} with missing or impossible coordinates (data row {_some(first)}){where}")


def _stored(args: Namespace, catalog: Catalog, source: object) -> None:
    _report_bad_rows(catalog, source)
    bad = catalog.manifest.bad_rows
    facts = {"name": catalog.name, "rows": catalog.rows, "bad_rows": bad, "kind": catalog.kind}
    sentence = f"Stored {catalog.rows} rows as '{catalog.name}', of kind {catalog.kind}"
    _say(args, facts | {"columns": catalog.columns}, sentence + (f"; {bad} left out" if bad else ""))


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: the output is Parquet, so its name must end in .parquet")
    if path.is_dir():
        raise InputError(f"{path} is a folder")


def import_(args: Namespace) -> None:
    catalog = import_table(
        Store(Site.find(args.site)),
        args.file,
        args.name,
        kind=args.kind,
        ra=args.ra_column,
        dec=args.dec_column,
        ra_unit=args.ra_unit,
        columns=args.columns,
        table=args.table,
    )
    _stored(args, catalog, args.file)


def list_(args: Namespace) -> None:
    store = Store(Site.find(args.site))
    keys = ("rows", "bad_rows", "kind", "source", "created")
    manifests = {name: store.manifest(name) for name in store.names()}
    rows = [{"name": name} | {key: getattr(manifest, key) for key in keys} for name, manifest in manifests.items()]
    print_table(rows, as_json=args.json)


def remove(args: Namespace) -> None:
    Store(Site.find(args.site)).remove(args.name)
    _say(args, {"removed": args.name}, f"Removed '{args.name}'")


def cone(args: Namespace) -> None:
    catalog = Store(Site.find(args.site)).open(args.name)
    table = catalog.cone(*parse_position(args.ra, args.dec), args.radius, args.columns)
    if args.output:
        _check_output(args.output)
        write_parquet(args.output, table.schema, [table])
        _say(args, {"rows": len(table), "output": args.output}, f"Wrote {len(table)} rows to {args.output}")
    else:
        print_table(plain_rows(table), as_json=args.json)


def match(args: Namespace) -> None:
    from skydiff.catalogs.matching import Match

    _check_output(args.output)
    given = (args.first, args.second)
    site = Site.find(args.site)
    store = Store(site)
    if any(name not in store and args.output.resolve().is_relative_to(Path(name).resolve()) for name in given):
        raise InputError(f"{args.output} is one of the inputs, or inside one")
    with ExitStack() as stack:
        catalogs = []
        for name in given:
            if name in store or not Path(name).exists():
                catalogs.append(store.open(name))
            else:
                scratch = Store(site, stack.enter_context(tempfile.TemporaryDirectory(prefix=".match-", dir=site.root)))
                catalogs.append(import_table(scratch, Path(name), "file"))
                _report_bad_rows(catalogs[-1], name, kept=False)
        job = Match(catalogs[0], catalogs[1], args.radius, nearest=args.nearest)
        if args.spark:
            from skydiff.catalogs.spark import match_on_spark

            batches = match_on_spark(site, job)
        else:
            batches = job.batches(stack.enter_context(row_progress(catalogs[0].rows)))
        pairs = write_parquet(args.output, job.schema, batches)
    _say(args, {"pairs": pairs, "output": args.output}, f"Wrote {pairs} pairs to {args.output}")


def _fields(args: Namespace) -> list[tuple[float, float, float]]:
    """The centre and radius of each field."""
    radius = np.nan if args.radius_deg is None else args.radius_deg
    if args.fields and not (args.ra or args.dec):
        sky = read_sky_table(args.fields)
        if sky.bad_rows or not len(sky.ra):
            raise InputError(f"{args.fields}: {sky.bad_rows or 'all'} fields have missing or impossible coordinates")
        column = find_column(sky.table.schema, "radius_deg")
        with reading(args.fields):
            stated = numbers(sky.table, column, strict=True) if column else np.full(len(sky.ra), np.nan)
        radii = np.nan_to_num(stated, nan=radius)
        fields = list(zip(sky.ra.tolist(), sky.dec.tolist(), radii.tolist(), strict=True))
    elif args.ra and args.dec and not args.fields:
        fields = [(*parse_position(args.ra, args.dec), radius)]
    else:
        raise InputError("say where to fetch: give either --fields TABLE, or --ra and --dec")
    if not all(0 < field[2] <= MAX_FIELD_RADIUS_DEG for field in fields):
        raise InputError(f"each field needs a radius above 0 and up to {MAX_FIELD_RADIUS_DEG} degrees: --radius-deg")
    return fields


def fetch(args: Namespace) -> None:
    from skydiff.catalogs.fetch import fetch
    from skydiff.catalogs.services import find_service
    from skydiff.catalogs.tiles import tiles_for

    store = Store(Site.find(args.site))
    service, kind = find_service(args.source, store.settings, mag_limit=args.mag_limit, columns=args.columns)
    tiles = {tile for field in _fields(args) for tile in tiles_for(*field)}
    name = args.name or (args.source.lower() if kind else args.source.replace("/", "_"))
    _stored(args, fetch(store, name, service, tiles, kind=args.kind or kind, source=args.source), args.source)


def _mjd(args: Namespace) -> float:
    from skydiff.catalogs.orbits import now_mjd

    return now_mjd() if getattr(args, "mjd", None) is None else args.mjd


def context(args: Namespace) -> None:
    from skydiff.catalogs.asteroids import check_date
    from skydiff.catalogs.context import Context

    check_date(mjd := _mjd(args))
    [found] = Context(Site.find(args.site)).lookup(*parse_position(args.ra, args.dec), mjd, args.mag)
    _say(args, msgspec.to_builtins(found), f"{found.verdict}: {found.reason}")
    for name, rows in found.matches.items():
        if rows and not args.json:
            print_table(rows, title=name)


def _store_orbits(args: Namespace, site: Site, read: dict[Any, Any]) -> None:
    import pyarrow as pa

    from skydiff.catalogs.orbits import KINDS, OrbitFiles

    counts = dict.fromkeys(KINDS, 0)
    for source, file in read.items():
        if file.bad_lines:
            _warn(f"{source}: left out {len(file.bad_lines)} lines with no possible orbit: {_some(file.bad_lines)}")
    for kind in KINDS:
        if parts := [file.elements[kind] for file in read.values() if kind in file.elements]:
            counts[kind] = OrbitFiles(site).write(kind, pa.concat_tables(parts))
    sentence = "Stored the orbits of " + " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    _say(args, counts | {"bad_lines": sum(len(file.bad_lines) for file in read.values())}, sentence)


def _minor_planets(site: Site) -> Any:
    from skydiff.catalogs.asteroids import MinorPlanets

    planets = MinorPlanets(site)
    if not planets.files.kinds():
        raise InputError("the site has no orbits; run `skydiff catalog orbits refresh` or `import`")
    return planets


def _prepare(site: Site, mjd: float) -> int:
    planets = _minor_planets(site)
    planets.day(mjd)
    return len(planets.day(mjd + 1).states)


def orbits_import(args: Namespace) -> None:
    from skydiff.catalogs.mpc import read_orbits

    _store_orbits(args, Site.find(args.site), {path: read_orbits(path) for path in args.files})


def orbits_refresh(args: Namespace) -> None:
    from skydiff.catalogs.mpc import download_orbits
    from skydiff.catalogs.orbits import OrbitFiles

    site = Site.find(args.site)
    try:
        _store_orbits(args, site, download_orbits(Store(site).settings.orbit_urls, OrbitFiles(site)))
    finally:  # the night is prepared with the former orbits if there are no new ones
        if OrbitFiles(site).kinds():
            _prepare(site, _mjd(args))


def orbits_prepare(args: Namespace) -> None:
    mjd = _mjd(args)
    bodies = _prepare(Site.find(args.site), mjd)
    _say(args, {"orbits": bodies, "mjd": int(mjd)}, f"Propagated {bodies} orbits to MJD {int(mjd)} and the day after")


def orbits_cone(args: Namespace) -> None:
    planets = _minor_planets(Site.find(args.site))
    found = planets.cone(*parse_position(args.ra, args.dec), args.radius, _mjd(args))
    print_table(msgspec.to_builtins(found), as_json=args.json)
