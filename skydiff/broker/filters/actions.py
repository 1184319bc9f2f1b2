"""What each `skydiff filter` command does and prints."""

import getpass
import json
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from psycopg import Connection

from skydiff import db
from skydiff.broker.arguments import connect
from skydiff.broker.filters import dialects, store, trial
from skydiff.broker.filters.bank import StoredFilter
from skydiff.broker.filters.mongo.values import InvalidFilter
from skydiff.broker.filters.source import Source, read_filter
from skydiff.broker.settings import catalog_kinds, classifier_names
from skydiff.broker.store import stored_alerts
from skydiff.console import print_json, print_table, progress
from skydiff.errors import InputError
from skydiff.site import Site

CLAUSE_WIDTH = 110


def owner_of(args: Namespace) -> str:
    try:
        return args.owner or getpass.getuser()
    except OSError:
        return f"uid{os.getuid()}"


def asked_programmes(args: Namespace, source: Source, survey: str) -> list[int] | None:
    asked = args.programids or source.permissions
    if type(asked) is dict:
        asked = {name.lower(): ids for name, ids in asked.items()}.get(survey)
    if asked is not None and (type(asked) is not list or not all(type(number) is int for number in asked)):
        raise InputError("the file's 'permissions' must be a list of programme ids")
    return asked or None


def draft(args: Namespace, path: Path, survey: str) -> tuple[StoredFilter, list[int] | None, str]:
    """A file's filter, checked; the programmes that it asks for; and the ground for its dialect."""
    source = read_filter(path)
    dialect, ground = (args.dialect, "as given") if args.dialect else dialects.infer(source.stages, survey)
    stored = StoredFilter(name=path.stem, pipeline=source.stages, dialect=dialect, survey=survey, owner=owner_of(args))
    try:
        _ = stored.compiled
    except InvalidFilter as error:
        raise InvalidFilter(f"{path}: {error}") from error
    return stored, asked_programmes(args, source, survey), ground


def warnings(site: Site, stored: StoredFilter) -> dict[str, list[str]]:
    def absent(parent: str, present: Any) -> list[str]:
        read = dialects.names_under(stored.pipeline, parent)
        return sorted(set(read) - set(present(site))) if read else []

    return {
        "missing_catalogs": absent("cross_matches", catalog_kinds),
        "missing_classifiers": absent("classifications", classifier_names),
        "unknown_fields": [] if stored.survey == "lsst" else dialects.unknown_fields(stored.pipeline),
        "doubtful_comparisons": dialects.doubtful_comparisons(stored.pipeline),
    }


def describe(stored: StoredFilter) -> dict[str, Any]:
    return {key: getattr(stored, key) for key in ("name", "version", "survey", "dialect", "owner", "programids")}


def print_warnings(doubts: dict[str, list[str]]) -> None:
    for name in doubts["missing_catalogs"]:
        print(f"Warning: it reads the catalogue {name}, which this site lacks, so no alert has a match in it.")
    for name in doubts["missing_classifiers"]:
        print(f"Warning: it reads the classifier {name}, which this site lacks, so no alert has that score.")
    for name in doubts["unknown_fields"]:
        print(f"Warning: it reads candidate.{name}, which is not a field of the survey's alerts. Is it misspelt?")
    for text in doubts["doubtful_comparisons"]:
        print(f"Warning: {text} compares text, not a number. Is a number in quotes, or a field without its $?")


def add(args: Namespace) -> None:
    site = Site.find(args.site)
    new, programids, ground = draft(args, Path(args.file), args.survey)
    doubts = warnings(site, new)
    with db.connect(site) as conn:
        stored = store.add_filter(
            conn,
            new.name if args.name is None else args.name,
            new.pipeline,
            survey=new.survey,
            dialect=new.dialect,
            owner=new.owner,
            programids=programids,
            active=not args.off,
            note=args.note or "",
        )
    if args.json:
        print_json(describe(stored) | {"active": not args.off} | doubts)
        return
    print(f"{stored.name} version {stored.version} is {'off' if args.off else 'on'}, for {stored.survey} alerts.")
    print(f"Owner: {stored.owner}. Programmes: {', '.join(map(str, stored.programids)) or 'none'}.")
    print(f"Dialect: {stored.dialect} ({ground}).{'' if args.dialect else ' Give --dialect if that is wrong.'}")
    print_warnings(doubts)


def list_(args: Namespace) -> None:
    with connect(args) as conn:
        print_table(store.list_filters(conn), as_json=args.json, title="Filters")


def show(args: Namespace) -> None:
    with connect(args) as conn:
        print_json(store.load_filter(conn, args.name, args.version).pipeline)


def versions(args: Namespace) -> None:
    with connect(args) as conn:
        stored = store.load_filter(conn, args.name)
        rows = [
            {key: value for key, value in row.items() if key != "pipeline"}
            | {"in_use": row["version"] == stored.version}
            for row in store.versions(conn, stored.id)
        ]
    print_table(rows, as_json=args.json, title=args.name)


def switch(args: Namespace) -> None:
    with connect(args) as conn:
        stored = store.switch(conn, args.name, active=args.action == "on", version=getattr(args, "version", None))
    if args.json:
        print_json(describe(stored) | {"active": args.action == "on"})
    else:
        print(f"{stored.name} version {stored.version} is {args.action}.")


def owners(args: Namespace) -> None:
    with connect(args) as conn:
        if args.action == "grant":
            store.grant(conn, args.owner, args.programids)
        print_table(db.rows(conn, "SELECT * FROM filter_owners ORDER BY name"), as_json=args.json, title="Owners")


def chosen(conn: Connection, args: Namespace) -> StoredFilter:
    """The stored filter of that name, else the file's."""
    names = [row["name"] for row in store.list_filters(conn)]
    if args.filter in names or not (args.filter.endswith(".json") or Path(args.filter).exists()):
        stored = store.load_filter(conn, args.filter, args.version)
        stored = replace(stored, dialect=args.dialect or stored.dialect, survey=args.survey or stored.survey)
        if not args.owner and not args.programids:
            return stored
        stored, programids = replace(stored, owner=args.owner or stored.owner), args.programids
    else:
        stored, programids, _ = draft(args, Path(args.filter), args.survey or "ztf")
    return replace(stored, programids=tuple(store.permitted(conn, stored.owner, programids)))


def shortened(text: str) -> str:
    return text if len(text) <= CLAUSE_WIDTH else text[: CLAUSE_WIDTH - 3] + "..."


def print_explanation(found: dict[str, Any]) -> None:
    print(f"Alert {found['candid']} of {found['object']}: {found['outcome']}")
    if "reason" in found:
        print(f"  {found['reason']}")
    if "annotations" in found:
        print(f"  annotations: {json.dumps(found['annotations'])}")
    for unmet in found.get("clauses", ()):
        print(f"  stage {unmet['stage']} needs {shortened(unmet['clause'])}")
        for name, value in unmet["values"].items():
            print(f"      {name} = {value if str(value).startswith('(') else json.dumps(value)}")
        if "error" in unmet:
            print(f"      {unmet['error']}")


def print_tally(stored: StoredFilter, result: dict[str, Any]) -> None:
    print(
        f"{stored.name} ({stored.dialect} dialect) on {result['tested']:,} {stored.survey} alerts: "
        f"{result['passed']:,} passed, {result['rejected']:,} rejected, {result['errors']:,} errors"
    )
    print_table([row | {"clause": shortened(row["clause"])} for row in result["clauses"]])
    if result["passes"]:
        rows = [row | {"annotations": shortened(json.dumps(row["annotations"]))} for row in result["passes"]]
        print_table(rows, title="Latest passes")
    if result["failures"]:
        print_table(result["failures"], title="Latest errors")


def test(args: Namespace) -> None:
    site = Site.find(args.site)
    with db.connect(site) as conn:
        stored = chosen(conn, args)
        alerts = stored_alerts(conn, stored.survey, limit=args.limit, candid=args.alert, object_id=args.object)
        if args.alert is None and args.object is None:
            result = trial.tally(stored, progress(alerts, "Replaying"))
        else:
            result = {"alerts": [trial.explain(stored, alert) for alert in alerts if trial.may_see(stored, alert)]}
            if not result["alerts"]:
                raise InputError(f"no such {stored.survey} alert is stored in the programmes that the filter may see")
    doubts = warnings(site, stored)
    if args.json:
        print_json(describe(stored) | result | doubts)
        return
    for found in result.get("alerts", ()):
        print_explanation(found)
    if "clauses" in result:
        print_tally(stored, result)
    print_warnings(doubts)


ACTIONS = {
    "add": add, "list": list_, "show": show, "versions": versions, "on": switch, "off": switch, "test": test,
    "grant": owners, "owners": owners,
}  # fmt: skip
