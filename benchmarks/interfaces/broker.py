"""`broker`, `filter` and `stage`, and the stages' test bench.

The alerts and the 25 filters are made from real ones if SKYDIFF_TEST_DATA is set, and are invented otherwise. No other
broker runs here, so the peer of a replay is fastavro, which only decodes the same files.
"""

import os
from pathlib import Path

from benchmarks.interfaces.harness import command, python, shell

DATA = Path(os.environ["SKYDIFF_TEST_DATA"]) if os.environ.get("SKYDIFF_TEST_DATA") else None
FIRST_OBJECT = "ZTF0000000000"
ADD_FILTERS = """
from benchmarks.broker_inputs import Path, Site, add_filters
from benchmarks.interfaces.broker import DATA
"""
STORED = """
from skydiff import db
from skydiff.broker.filters.store import ActiveFilters
from skydiff.broker.stages.api import Bench
from skydiff.broker.stages.running import SHIPPED
from skydiff.broker.store import stored_alerts
from skydiff.site import Site
conn = db.connect(Site.find(None))
bank, bench = ActiveFilters().refresh(conn), Bench(*SHIPPED, categories={"CLU_20190625": "galaxy"})
alerts = [alert for alert in stored_alerts(conn, limit=1000) if alert.history and alert.forced is not None]
bank.run(alerts[:1])
"""


def sizes(large):
    """Alerts, catalogue rows, external events and corrupt files."""
    return (5000, 1_000_000, 50_000, 1000) if large else (100, 10_000, 100, 10)


def prepare(*, large):
    import tarfile

    import numpy as np

    from benchmarks.broker_inputs import make_site, positions
    from skydiff.site import Site

    alerts, rows, events, corrupt = sizes(large)
    make_site(Site(Path("site").resolve()), Path("alerts"), DATA, alerts=alerts, catalog_rows=rows, seed=84_000)
    files = sorted(Path("alerts").iterdir())
    with tarfile.open("night.tar.gz", "w:gz", compresslevel=1) as archive:
        for path in files:
            archive.add(path)
    Path("corrupt").mkdir()
    for path in files[:corrupt]:
        Path("corrupt", path.name).write_bytes(path.read_bytes()[:-100])
    table = np.column_stack([np.arange(events), *positions(np.random.default_rng(84_001), events)])
    np.savetxt("events.csv", table, "GRB%d,%f,%f,2023-10-18T12:00:00", header="name,ra,dec,time", comments="")


def steps(*, large):
    alerts, rows, events, corrupt = sizes(large)
    stored, bad, some = f"{alerts:,} alerts", f"{corrupt:,} corrupt alerts", f"{min(alerts, 1000):,} alerts"
    decode = "for path in Path('../alerts').iterdir(): list(fastavro.reader(io.BytesIO(path.read_bytes())))"
    fastavro = python("fastavro, decoding only", "import io, fastavro\nfrom pathlib import Path", decode)
    on_stored = [
        "broker status", "filter list", "filter show f01", "filter versions f01",
        "filter off f01", "filter on f01", "filter grant someone --programids 1,2", "filter owners", "filter test f01",
        "stage list", "stage properties", "stage test", "stage rare", f"stage history {FIRST_OBJECT}",
    ]  # fmt: skip
    return [
        shell("the site", "cp -r ../site/. .", timed=False),
        python("the filters", ADD_FILTERS, "add_filters(Site(Path.cwd()), DATA)", timed=False),
        command("filter add filter.json --name another --survey ztf --off", "one filter"),
        command("broker replay ../alerts", f"{stored}, 25 filters, 3 x {rows:,} rows", peers=[fastavro], jobs=True),
        command("broker replay ../night.tar.gz", f"{alerts:,} duplicates in a .tar.gz", jobs=True),
        command("broker replay ../corrupt", bad, jobs=True),
        command("broker failed --limit 1000 --export exported", bad),
        command("broker retry", bad),
        command("broker run --until-idle", f"{stored} stored, none queued"),
        *(command(line, stored) for line in on_stored),
        command(f"filter test f01 --object {FIRST_OBJECT}", f"one object among {stored}"),
        command("stage external ../events.csv --source swift", f"{events:,} events"),
        python("25 filters", STORED, "bank.run(alerts)", some),
        python("Bench.run", STORED, "for alert in alerts: bench.run(alert)", f"{some}, the shipped stages"),
        command("broker prune --days 0", stored),
    ]
