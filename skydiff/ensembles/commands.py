"""`skydiff ensembles` and `skydiff stack`, and what `calib build` and `refs build` share with them."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from skydiff.cli import add_json_option, add_site_option, add_threads_option, report
from skydiff.errors import InputError


def _later(action: str) -> Any:
    """Run a function of `actions`, which is imported only then."""

    def run(args: argparse.Namespace) -> int | None:
        from skydiff import db
        from skydiff.site import Site

        site = Site.find(args.site)
        with db.connect(site) as conn:
            return getattr(import_module("skydiff.ensembles.actions"), action)(site, conn, args)

    return run


def _add_rule_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--sql", help="a query that gives group_key, input_id and, optionally, rank")
    source.add_argument("--sql-file", type=Path, metavar="FILE", help="a file with that query")
    parser.add_argument("--pipeline", dest="pipelines", action="append", help="a pipeline to feed; may be repeated")
    parser.add_argument("--camera", help="only this camera's frames ('' for all)")
    parser.add_argument("--min-inputs", type=int, metavar="N")
    parser.add_argument("--max-inputs", type=int, metavar="N", help="keep the N of lowest rank (0 for all)")
    parser.add_argument("--every-days", type=float, metavar="DAYS", help="how long a version lasts ('inf' for ever)")
    parser.add_argument("--stage", type=int, help="run after the queued ensembles of lower stages")
    parser.add_argument("--time-limit-s", type=float, metavar="SECONDS", help="for the query (default: 30)")
    parser.add_argument("--active", action=argparse.BooleanOptionalAction)
    parser.add_argument("--of-ensembles", action=argparse.BooleanOptionalAction, help="input_id is an ensemble's")
    parser.add_argument("--comment")
    parser.add_argument("--author")


def ensembles(parser: argparse.ArgumentParser) -> None:
    """Manage the rules that group frames, and create and run their ensembles."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, summary: str, *, table: bool = False) -> argparse.ArgumentParser:
        sub = actions.add_parser(name, help=summary, description=summary)
        add_site_option(sub)
        if table:
            add_json_option(sub)
        sub.set_defaults(run=_later(f"run_{name}"))
        return sub

    action("rules", "list the rules", table=True)
    sub = action("add", "add a rule, once its SQL is checked")
    sub.add_argument("name")
    _add_rule_options(sub)
    sub = action("edit", "change a rule")
    sub.add_argument("rule", help="its id or name")
    _add_rule_options(sub)
    sub = action("export", "write rules as TOML")
    sub.add_argument("rules", nargs="*", metavar="RULE", help="ids or names (default: all)")
    sub.add_argument("-o", "--output", type=Path, metavar="FILE")
    action("import", "add or replace rules from a TOML file").add_argument("file", type=Path)

    sub = action("schedule", "load an observing schedule, so that ensembles can be created before their frames")
    sub.add_argument("file", type=Path, help="a table with time (UTC), field, filter and, optionally, kind")
    sub.add_argument("--wait-hours", type=float, default=12, help="how long a late frame is waited for (default: 12)")
    sub = action("create", "create the ensembles that rules call for", table=True)
    sub.add_argument("rules", nargs="*", metavar="RULE", help="ids or names (default: all active rules)")
    sub.add_argument("--test", action="store_true", help="show what would be made, and fill only the working tables")
    sub.add_argument("--force", action="store_true", help="make a new version of each group, due or not")
    sub.add_argument("--group", dest="groups", action="append", metavar="KEY", help="only this group")
    sub = action("link", "make an ensemble of existing ones", table=True)
    sub.add_argument("rule", help="a rule added with --of-ensembles, which names the pipelines")
    sub.add_argument("ids", type=int, nargs="+", metavar="ENSEMBLE")
    sub = action("list", "list ensembles", table=True)
    sub.add_argument("--limit", type=int, default=100, help="how many of the newest (default: 100)")
    sub = action("run", "run the ensembles whose inputs are in", table=True)
    sub.add_argument("ids", type=int, nargs="*", metavar="ENSEMBLE", help="only these; a failed one is tried again")
    sub.add_argument("--submit", action="store_true", help="queue them for the scheduler")
    sub = action("exclude", "leave frames out of all ensembles from now on")
    sub.add_argument("frames", type=int, nargs="+", metavar="FRAME_ID")
    sub.add_argument("--undo", action="store_true")


def add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="build a new version even if none is due")
    parser.add_argument("--submit", action="store_true", help="queue the work for the scheduler")
    add_site_option(parser)
    add_json_option(parser)


def report_failures(rows: Sequence[dict[str, Any]]) -> int:
    """Name each ensemble that failed, whole or in part, on standard error. Returns the exit status."""
    failed = [row for row in rows if row["state"] in ("failed", "partial")]
    for row in failed:
        print(f"skydiff: ensemble {row['id']} ({row['rule']}, {row['group']}): {row['reason']}", file=sys.stderr)
    return 1 if failed else 0


def build(args: argparse.Namespace, pipelines: Sequence[str], choose: Callable[[str], bool] | None = None) -> int:
    """Create what is due for these pipelines, and run it. `choose` says from a group's key whether it is wanted."""
    from skydiff import db
    from skydiff.console import print_table
    from skydiff.ensembles.building import create_all, finish, rules_feeding
    from skydiff.ensembles.rules import Rule, create
    from skydiff.site import Site

    def apply(rule_id: int, rule: Rule) -> list[dict[str, Any]]:
        keys = None
        if choose:
            keys = [row["group"] for row in create(conn, rule_id, rule, test=True) if choose(row["group"])]
        return create(conn, rule_id, rule, force=args.force, groups=keys)

    site = Site.find(args.site)
    with db.connect(site) as conn:
        rules = rules_feeding(conn, pipelines)
        groups, errors = create_all(rules, apply)
        rows = finish(site, conn, groups, submit=args.submit)
    if choose and not rows and not errors:
        raise InputError(
            "no rule groups any frame of that field and filter; `skydiff ensembles create --test` lists groups"
        )
    least = {rule.name: rule.min_inputs for rule in rules.values()}
    for row in rows:
        if row["outcome"] == "too few inputs":
            row["reason"] = f"has {row['inputs']} frames, and needs {least[row['rule']]}"
    status = report_failures([row for row in rows if row.pop("ran")])
    print_table(rows, as_json=args.json, title="Ensembles")
    if rows and all(row["outcome"] == "too few inputs" for row in rows):
        first = rows[0]
        print(f"skydiff: too few inputs: {first['rule']} '{first['group']}' {first['reason']}", file=sys.stderr)
        status = 1
    return max([status, *map(report, errors)])


def stack(parser: argparse.ArgumentParser) -> None:
    """Stack differences of one field with optimal weights, and search the stack."""
    parser.add_argument("differences", nargs="+", type=Path, metavar="DIFF", help=".diff.fits files from `subtract`")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--plot", action="store_true", help="also draw the best candidates in stack.candidates.png")
    parser.add_argument("--mixed-filters", action="store_true", help="allow differences in different filters")
    parser.add_argument("--threshold", type=float, metavar="SIGMA", help="default: about 5.2, and less on galaxies")
    parser.add_argument("--model", type=Path, help="a real/bogus model from `skydiff realbogus train`")
    add_threads_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=lambda args: import_module("skydiff.ensembles.stacking").run_stack(args))
