"""Alerts, catalogues and filters for timing the broker. `data` is the folder of real data, or None to invent them."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import fastavro
import numpy as np

from skydiff.alerts.avro import ContainerWriter, encode
from skydiff.alerts.schema import SCHEMA
from skydiff.catalogs.store import Store
from skydiff.cli import main as skydiff
from skydiff.site import SETTINGS_FILE, Site
from tests.broker import made

FILTERS = 25
FIRST_CANDID = 3_000_000_000_000_000_000
CANDID_STEP = 1000  # leaves room between the alerts for those stored beforehand
REAL_FILTERS = (
    "boom/cats150.pipeline", "fritz/fritz_filter_101", "fritz/fritz_filter_01", "boom/cats150.pipeline",
    "boom/test_post_filter_query_body",
)  # fmt: skip
INVENTED_FILTER = [
    {"$match": {"candidate.magpsf": {"$lt": 17.5}}},
    {"$project": {"annotations.peak": {"$min": "$prv_candidates.magpsf"}}},
]


def positions(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    return rng.uniform(0, 360, count), np.degrees(np.arcsin(rng.uniform(-0.5, 1, count)))


def real_alerts(data: Path) -> tuple[list[dict[str, Any]], str]:
    """Those of version 4 that have a history, each given forced photometry; and the schema of version 4.02."""

    def read(path: Path) -> Any:
        return fastavro.reader(io.BytesIO(path.read_bytes()))

    real = [next(read(path)) for path in sorted(data.glob("alerts-ztf/v4.0*/*.avro"))]
    forced = [alert["fp_hists"] for alert in real if alert.get("fp_hists")]
    real = [alert for alert in real if alert["prv_candidates"]]
    for index, alert in enumerate(real):
        points = forced[index % len(forced)]
        shift = alert["candidate"]["jd"] - max(point["jd"] for point in points)
        alert["fp_hists"] = alert.get("fp_hists") or [point | {"jd": point["jd"] + shift} for point in points]
        alert["schemavsn"] = "4.02"
    return real, read(min(data.glob("alerts-ztf/v4.02/*.avro"))).metadata["avro.schema"]


def invented_alerts() -> tuple[list[dict[str, Any]], str]:
    history = [made.point(made.JD - days, 19.0 if days < 15 else None) for days in range(30, 0, -1)]
    alerts = [made.record(n, history=history, cutouts=made.stamps(n), magpsf=17 + n / 25) for n in range(100)]
    return alerts, json.dumps(SCHEMA)


def make_alerts(data: Path | None, folder: Path, count: int, ra: np.ndarray, dec: np.ndarray) -> None:
    """Copies under new ids and positions. Once each position has an alert, its object gets a second."""
    models, schema = real_alerts(data) if data else invented_alerts()
    writer = ContainerWriter(schema.encode())
    whole = fastavro.parse_schema(json.loads(schema))
    head = fastavro.parse_schema({"type": "record", "name": "head", "fields": whole["fields"][:5]})
    tails = [encode(whole, alert)[len(encode(head, alert)) :] for alert in models]
    folder.mkdir(parents=True)
    for number in range(count):
        again, source = divmod(number, len(ra))
        alert, candid = models[source % len(models)], FIRST_CANDID + number * CANDID_STEP
        new = {"candid": candid, "ra": ra[source], "dec": dec[source], "jd": alert["candidate"]["jd"] + 0.02 * again}
        name = f"ZTF{source * 2654435761 % 2**32:010}"
        changed = alert | {"objectId": name, "candid": candid, "candidate": alert["candidate"] | new}
        (folder / f"{candid}.avro").write_bytes(writer.wrap(encode(head, changed), tails[source % len(models)]))


def make_site(site: Site, folder: Path, data: Path | None, *, alerts: int, catalog_rows: int, seed: int) -> None:
    """Alerts in the folder, a fifth of them an object's second, and three catalogues that each hold a third."""
    rng = np.random.default_rng(seed)
    ra, dec = positions(rng, alerts * 4 // 5)
    make_alerts(data, folder, alerts, ra, dec)
    site.root.mkdir(exist_ok=True)
    (site.root / SETTINGS_FILE).touch()
    for name, kind, columns in (
        ("Gaia_DR2", "star", {"phot_g_mean_mag": (12, 21), "parallax": (0, 5), "parallax_error": (0.1, 1)}),
        ("AllWISE", "other", {"w1mpro": (14, 15), "w2mpro": (14, 15), "w3mpro": (10, 12)}),
        ("CLU_20190625", "galaxy", {"z": (0.01, 0.05), "a": (5, 30), "b2a": (0.2, 1)}),
    ):
        table = {key: rng.uniform(*bounds, catalog_rows) for key, bounds in columns.items()}
        table["ra"], table["dec"] = positions(rng, catalog_rows)
        chosen = np.flatnonzero(rng.random(len(ra)) < 1 / 3)
        table["ra"][chosen], table["dec"][chosen] = ra[chosen], dec[chosen] - 0.5 / 3600
        Store(site).write(name, table, kind=kind)


def add_filters(site: Site, data: Path | None) -> None:
    """The filters f00 to f24, each behind a cut of its own, so that no two are alike. The last stays in filter.json."""
    for number in range(FILTERS):
        name = REAL_FILTERS[number % len(REAL_FILTERS)]
        stages = json.loads((data / "filters" / f"{name}.json").read_text()) if data else INVENTED_FILTER
        stages = stages["pipeline"] if isinstance(stages, dict) else stages
        path = site.root / "filter.json"
        path.write_text(json.dumps([{"$match": {"candidate.ra": {"$gte": number}}}, *stages]))
        with contextlib.redirect_stdout(io.StringIO()):
            status = skydiff(
                ["filter", "add", str(path), "--name", f"f{number:02}", "--survey", "ztf", "--site", str(site.root)]
            )
        assert status == 0
