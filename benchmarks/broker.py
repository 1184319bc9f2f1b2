"""Alerts a second through the whole broker, database included.

    python -m benchmarks.broker DATA WORK [--alerts 30000] [--stored 1000000] [--kafka]

DATA is the folder of real test data. WORK keeps the alerts and catalogues, which are made once (2.4 GB). The alerts are
real ones of versions 4.01 and 4.02 under new ids and positions, all with forced photometry, written with the 4.02
schema; a fifth are a second alert of an object. The site has the forest, the shipped stages, three catalogues of a
million rows and 25 filters, each of which must pass at least 1% of the alerts.

By default `broker replay` reads files and writes files. With --kafka, `broker run` reads and writes librdkafka's mock
cluster, which runs in this process. Times include starting the workers.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.broker_inputs import FIRST_CANDID, add_filters, make_site
from benchmarks.interfaces.harness import SKYDIFF
from skydiff import db
from skydiff.db.cluster import Cluster
from skydiff.site import SETTINGS_FILE, Site
from tests.broker.kafka import MockKafka

CATALOG_ROWS = 1_000_000


def store_others(site: Site, sample: list[Path], count: int) -> None:
    """Copy a few real rows under ids that are scattered among those of the alerts to come."""
    run(site, *sample)
    with db.connect(site) as conn:
        conn.execute("SET synchronous_commit = off")
        conn.execute(
            """CREATE TEMP TABLE sample AS SELECT row_number() OVER () - 1 AS place, a.*, history, forced, e.*
               FROM broker_alerts a JOIN broker_objects USING (survey, object_id)
                   JOIN broker_enrichments e ON alert_id = id"""
        )
        conn.execute("TRUNCATE broker_alerts, broker_objects, broker_enrichments, broker_cutouts, broker_passes")
        conn.execute("TRUNCATE broker_counts")
        rows = f"""(SELECT n, 'ZTF' || lpad((n / 2 * 2654435761 % 4294967296)::text, 10, '0') || 'x' AS name
                    FROM generate_series(1::bigint, {count}) n) g JOIN sample ON place = n % {len(sample)}"""
        conn.execute(
            f"""INSERT INTO broker_alerts SELECT n, survey, {FIRST_CANDID} + n * 30 + 1, name, jd, ra, "dec", band,
                    magpsf, programid, received_at, 1, body FROM {rows};
                INSERT INTO broker_enrichments SELECT n, classifications, properties FROM {rows};
                INSERT INTO broker_objects SELECT survey, name, ra, "dec", jd, jd, 2, 1, history, forced FROM {rows}
                    WHERE n % 2 = 0;
                SELECT setval('broker_alerts_id_seq', {count})"""
        )
        conn.execute("VACUUM ANALYZE")
        conn.execute("CHECKPOINT")


def run(site: Site, *paths: Path) -> dict[str, Any]:
    command = [SKYDIFF, "broker", "replay", *paths, "--site", site.root, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@contextlib.contextmanager
def kafka_run(site: Site, alerts: list[Path]) -> Iterator[Callable[[], dict[str, Any]]]:
    def consume() -> dict[str, Any]:
        command = [SKYDIFF, "broker", "run", "--site", site.root]
        left = """SELECT EXISTS (SELECT FROM queue_items)
                  OR (SELECT coalesce(sum(total), 0) FROM broker_counts
                      WHERE step = 'ingest' AND unit = 'alerts') < %s"""
        with db.connect(site) as conn, subprocess.Popen(command, stderr=subprocess.DEVNULL) as broker:
            while db.value(conn, left, [len(alerts)]) and broker.poll() is None:
                time.sleep(0.25)
            broker.terminate()
            totals = "SELECT reason, sum(total) FROM broker_counts WHERE status = %s GROUP BY 1"
            stored, passed, errors = (
                dict(conn.execute(totals, [s]).fetchall()) for s in ("stored", "passed", "failed")
            )
        return {"stored": stored.get(""), "passed": passed, "errors": errors}

    with MockKafka() as kafka:
        kafka.create("in", len(alerts) // 30 + 1)
        for some in itertools.batched(alerts, 500, strict=False):
            kafka.send("in", map(Path.read_bytes, some))
        (site.root / SETTINGS_FILE).write_text(
            f"[broker.kafka]\nservers = '{kafka.servers}'\n"
            f"[broker.streams.ztf]\nservers = '{kafka.servers}'\ngroup = 'benchmark'\ntopics = ['{kafka.prefix}in']\n"
        )
        yield consume


def database_cpu_s(cluster: Cluster) -> float:
    """Of the server, its live processes and those that have ended."""
    server = (cluster.data / "postmaster.pid").read_text().split()[0]
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15])) if server in (path.parent.name, fields[1]) else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--alerts", type=int, default=30_000)
    parser.add_argument("--stored", type=int, default=0, help="alerts to store beforehand, without cutouts")
    parser.add_argument("--kafka", action="store_true")
    args = parser.parse_args()

    site = Site(args.work.resolve() / f"site-{args.alerts}")
    alerts = site.root / "input"
    if not (site.root / "made").exists():
        shutil.rmtree(site.root, ignore_errors=True)
        make_site(site, alerts, args.data, alerts=args.alerts, catalog_rows=CATALOG_ROWS, seed=1)
        (site.root / "made").touch()
    cluster = Cluster(site.root / "database")
    (site.root / SETTINGS_FILE).write_text("")
    stack = contextlib.ExitStack()
    try:
        add_filters(site, args.data)
        if args.stored:
            store_others(site, sorted(alerts.iterdir())[:163], args.stored)
        consume = stack.enter_context(kafka_run(site, sorted(alerts.iterdir()))) if args.kafka else None
        server_before, before, started = database_cpu_s(cluster), os.times(), time.monotonic()
        counts = consume() if consume else run(site, alerts)
        wall_s, after = time.monotonic() - started, os.times()
        server_s = database_cpu_s(cluster) - server_before
    finally:
        stack.close()
        cluster.stop(mode="immediate")
        shutil.rmtree(cluster.folder)
        shutil.rmtree(site.root / "filtered", ignore_errors=True)
    workers_s = after.children_user + after.children_system - before.children_user - before.children_system
    passed = sorted(number / args.alerts for number in counts["passed"].values())
    print(f"{args.alerts} alerts after {args.stored}: {wall_s:.1f} s, {args.alerts / wall_s:.0f} a second")
    print(f"CPU ms an alert: workers {1e3 * workers_s / args.alerts:.2f}, database {1e3 * server_s / args.alerts:.2f}")
    print(f"{len(passed)} filters passed {passed[0]:.1%} to {passed[-1]:.1%}: {sum(passed):.2f} messages out an alert")
    if counts["stored"] != args.alerts or counts["errors"] or passed[0] < 0.01:
        sys.exit(f"not a valid run: {counts}")


if __name__ == "__main__":
    main()
