"""The `broker` command."""

import argparse
import sys
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skydiff.broker import ROLES
from skydiff.broker.arguments import Actions, add_limit_option, connect
from skydiff.cli import whole_number
from skydiff.errors import InputError

if TYPE_CHECKING:
    from skydiff.broker.workers import Plan

STEPS = ("ingest", "enrich", "stage", "filter", "publish", "announce")
SHOWN_FAILURES = 5
CHOSEN = """(%(ids)s::numeric[] = '{}' OR id = ANY (%(ids)s::numeric[])) AND (%(step)s::text IS NULL OR step = %(step)s)
    AND (%(name)s::text IS NULL OR name = %(name)s) AND (%(reason)s::text IS NULL OR reason = %(reason)s)"""


def _date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a date such as 2027-01-05 or 20270105") from None


def broker(parser: argparse.ArgumentParser) -> None:
    """Store, enrich and filter the alerts of this site, ZTF and Rubin."""
    actions = Actions(parser)

    def command(name: str, run: Any, *, schemas: bool = False, table: bool = True) -> argparse.ArgumentParser:
        sub = actions.add(name, run.__doc__, table=table)
        sub.set_defaults(run=run, since=None)
        if schemas:
            sub.add_argument(
                "--schemas", type=Path, action="append", default=[], metavar="DIR", help="a folder of Rubin's schemas"
            )
        return sub

    sub = command("run", _run, schemas=True, table=False)
    for role in ROLES:
        sub.add_argument(f"--{role}", type=whole_number(0, 128), metavar="N", help=f"{role} workers (default: 1)")
    sub.add_argument("--since", type=_date, metavar="DATE", help="read nightly topics from this UTC date on")
    sub.add_argument("--metrics-port", type=whole_number(0, 65535), metavar="PORT", help="serve Prometheus metrics")
    sub.add_argument("--until-idle", action="store_true", help="work in one process, and stop when nothing is left")

    sub = command("replay", _replay, schemas=True)
    sub.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="Avro files, folders or tar archives")
    sub.add_argument(
        "--workers", type=whole_number(1, 128), metavar="N", help="processes (default: one a core, up to 8)"
    )

    command("status", _status)

    listing = command("failed", _failed)
    add_limit_option(listing, 50)
    listing.add_argument("--export", type=Path, metavar="DIR", help="also write each message as DIR/ID.avro")
    listing.add_argument("--discard", action="store_true", help="forget the failures that are shown")
    for sub in (listing, command("retry", _retry, schemas=True)):
        sub.add_argument("ids", nargs="*", type=int, metavar="ID", help="only these failures")
        sub.add_argument("--step", choices=STEPS, help="only those of this step")
        sub.add_argument("--name", help="only those of this filter, stage or classifier")
        sub.add_argument("--reason", help="only those with this reason")

    sub = command("prune", _prune)
    sub.add_argument(
        "--days", type=whole_number(0, 100_000), required=True, help="keep those received in the last N days"
    )


def _plan(args: argparse.Namespace) -> Plan:
    from skydiff.broker.workers import Plan
    from skydiff.site import Site

    return Plan(Site.find(args.site), tuple(folder.resolve() for folder in args.schemas), args.since)


def _run(args: argparse.Namespace) -> int:
    """Consume the site's own alerts and its Kafka streams."""
    from contextlib import ExitStack

    from skydiff.broker import supervisor
    from skydiff.broker.metrics import serving_metrics
    from skydiff.broker.settings import broker_settings

    plan = _plan(args)
    settings = broker_settings(plan.site)
    asked = {role: getattr(args, role) for role in ROLES}
    counts = {role: getattr(settings, f"{role}_workers") if n is None else n for role, n in asked.items()}
    if not any(counts.values()):
        raise InputError("no workers were asked for")
    connect(args).close()
    with ExitStack() as stack:
        if port := settings.metrics_port if args.metrics_port is None else args.metrics_port:
            stack.enter_context(serving_metrics(plan.site, settings.metrics_host, port))
        if args.until_idle:
            supervisor.run_until_idle(plan, counts)
            print("No work is left for these steps. `skydiff broker status` counts what passed and what was set aside")
            return 0
        return supervisor.supervise(plan, counts)


def _print_summary(summary: dict[str, Any], *, as_json: bool) -> None:
    from skydiff.console import print_json, print_table

    if as_json:
        print_json(summary)
    else:
        print_table([{key: summary[key] for key in ("read", "stored", "duplicate", "failed")}])
        print_table([{"filter": name, "passed": n} for name, n in summary["passed"].items()], title="Filters")
    for where, number in summary["errors"].items():
        print(f"skydiff: {where} failed on {number} of the stored alerts", file=sys.stderr)
    if summary["failed"] or summary["errors"]:
        print("skydiff: `skydiff broker failed` lists what was set aside", file=sys.stderr)


def _replay(args: argparse.Namespace) -> None:
    """Send Avro files through the whole broker."""
    from skydiff.broker.replay import replay

    summary, failures = replay(_plan(args), args.paths, workers=args.workers)
    for failure in failures[:SHOWN_FAILURES]:
        print(f"skydiff: {failure.source}: {failure.detail}", file=sys.stderr)
    _print_summary(summary, as_json=args.json)


def _status(args: argparse.Namespace) -> None:
    """Show the workers, the queues and the counts."""
    from skydiff.broker import metrics
    from skydiff.console import print_json, print_table

    with connect(args) as conn:
        counts = [row for row in metrics.count_rows(conn) if row.pop("unit") == "alerts"]
        tables = {
            "workers": metrics.worker_rows(conn),
            "queues": [row | {"oldest_s": round(row["oldest_s"], 1)} for row in metrics.queue_rows(conn)],
            "counts": [row | {"total": round(row["total"])} for row in counts],
            "failures": metrics.failure_rows(conn),
        }
    if args.json:
        print_json(tables)
        return
    for title, rows in tables.items():
        print_table(rows, title=title.capitalize())


def _failed(args: argparse.Namespace) -> None:
    """List what was set aside, and why."""
    from skydiff import db
    from skydiff.console import print_table
    from skydiff.io.atomic import atomic_path, make_folder

    with connect(args) as conn:
        rows = db.rows(
            conn,
            f"""SELECT id, date_trunc('second', failed_at) AS failed_at, step, name, reason, source, CASE step
                    WHEN 'announce' THEN alert_id ELSE (SELECT candid FROM broker_alerts a WHERE a.id = alert_id)
                END AS candid, detail
                FROM broker_failures WHERE {CHOSEN} ORDER BY id DESC LIMIT %(limit)s""",
            vars(args),
        )
        if args.export:
            make_folder(args.export)
            for row in rows:
                if payload := db.value(conn, "SELECT payload FROM broker_failures WHERE id = %s", [row["id"]]):
                    with atomic_path(args.export / f"{row['id']}.avro") as partial:
                        partial.write_bytes(payload)
        if args.discard:
            conn.execute("DELETE FROM broker_failures WHERE id = ANY (%s)", [[row["id"] for row in rows]])
    print_table(rows, as_json=args.json, title="Discarded" if args.discard else "Set aside")


def _retry(args: argparse.Namespace) -> None:
    """Try again what was set aside, from the step at which it failed."""
    from skydiff.broker.announce import publish_pending
    from skydiff.broker.replay import retry

    plan = _plan(args)
    with connect(args) as conn:
        ids = [id_ for (id_,) in conn.execute(f"SELECT id FROM broker_failures WHERE {CHOSEN} ORDER BY id", vars(args))]
        if unknown := set(args.ids) - set(ids):
            raise InputError(f"no failure has the id {min(unknown)}")
        summary = retry(plan, conn, ids)
        publish_pending(conn, plan.site)
    _print_summary(summary, as_json=args.json)


def _prune(args: argparse.Namespace) -> None:
    """Remove the cutouts of old alerts, which take most of the space. The alerts stay."""
    from skydiff.console import print_table

    with connect(args) as conn:
        removed = conn.execute(
            """DELETE FROM broker_cutouts USING broker_alerts a
               WHERE a.id = alert_id AND received_at < now() - make_interval(days => %s)
                   AND NOT EXISTS (SELECT FROM queue_items WHERE key = a.id AND starts_with(queue, 'broker.'))
                   AND NOT EXISTS (SELECT FROM broker_failures f WHERE f.alert_id = a.id)""",
            [args.days],
        ).rowcount
    print_table([{"cutouts_removed": removed}], as_json=args.json)
