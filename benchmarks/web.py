"""Every route of `skydiff serve`, on a small site and on one with a million candidates in a night.

python benchmarks/web.py [--size small|large] [--each] [--sites FOLDER]

Times are wall milliseconds. Cold is a route's first request to a new server, in the table's order, and warm is the
median of the next three. A row gives the slowest of its requests; `--each` lists them all. `--sites` keeps the sites
for the next run.
"""

import argparse
import contextlib
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from fastapi.routing import iter_route_contexts

from benchmarks.interfaces.harness import SKYDIFF
from benchmarks.web_site import NIGHT, ZTF_OBJECT, build
from skydiff import db
from skydiff.db.cluster import Cluster
from skydiff.plots.charts import CHARTS
from skydiff.site import Site
from skydiff.web.app import create_app
from skydiff.web.tokens import add_token

SITES: dict[str, dict[str, Any]] = {
    "small": {"candidates": 4400, "visits": 10, "shape": (1024, 1024)},
    "large": {"candidates": 1_000_000, "visits": 301, "shape": (4096, 2048)},
}
REPEATS = 3
VIEWS = (
    "night=all", "show=rejected", "field=old1", "verdict=hosted&min_score=0.5", "verdict=agn&show=rejected",
    "mark=unmarked&verdict=new", "night=all&mark=follow_up", "broker_filter=tenth", "broker_filter=tenth&show=rejected",
    "broker_filter=ztf&night=all",
)  # fmt: skip
BODIES = {"/api/cards/candidates/1/marks": {"json": {"label": "real"}}}

type Times = dict[str, tuple[float, float]]  # cold and warm


def requests(name: str = "NAME", place: str = "0+0") -> dict[str, list[str]]:
    """The table's rows, each with its requests. One with no method is a GET."""
    night, own, card = f"night={NIGHT}", f"/api/objects/{name}", "/api/cards/candidates/1"
    return {
        "Scanning": [f"/?{night}"],
        "Its styles and scripts": ["/static/base.css", "/static/scanning.js"],
        "A card's cutouts": [f"{card}/cutouts.png", "/api/cards/alerts/1/cutouts.png"],
        "A card's light curve": ["/parts/curve/candidates/1", "/parts/curve/alerts/1"],
        "Search, the first to wait for astropy and matplotlib": [f"/search?q={place}", f"/api/search?q={name}"],
        "More cards": [f"/parts/cards?{night}&after={NIGHT}_0.5_0", f"/api/candidates?{night}", card, "/candidates/1"],
        f"{len(VIEWS)} filtered views": [f"/?{view}" if "night" in view else f"/?{night}&{view}" for view in VIEWS],
        "1,000 candidates as JSON": [f"/api/candidates?{night}&show=rejected&limit=1000"],
        "A mark; its undoing": [f"POST {card}/marks", f"DELETE {card}/marks/{{mark}}"],
        "An object": [f"/objects/{name}", own, f"/objects/{ZTF_OBJECT}"],
        "Its finder chart": [f"{own}/finder.svg"],
        "Its forced photometry, which is then kept": [f"/parts/photometry/{name}"],
        "That as JSON, CSV, ECSV or a TNS draft": [
            f"{own}/{file}" for file in ("lightcurve", "lightcurve.csv", "lightcurve.ecsv", "tns.json")
        ],
        "That as a plot": [f"{own}/lightcurve.png"],
        "Explain": [f"/explain?q={place}"],
        "Its forced photometry, of up to 100 images": [f"/parts/explain?q={place}", f"/api/explain?q={place}"],
        "Operations": [f"/operations?{night}", f"/api/status?{night}", f"/api/frames?{night}", "/api/nights"],
        "A frame; a retry": [
            "/frames/1001", "/api/frames/1001", "POST /api/frames/1001/retry", f"POST /api/nights/{NIGHT}/retry",
        ],
        "Timing": [f"/timing?{night}", f"/api/timing?{night}&against={NIGHT}"],
        f"{len(CHARTS)} charts": [f"/api/charts/{chart}.svg?{night}" for chart in CHARTS],
        "A difference's page": ["/subtractions/1", "/api/subtractions/1"],
        "Its preview": ["/api/subtractions/1/image.png", "/api/subtractions/1/image.png?plane=science&mask=true"],
        "Its every pixel; its FITS file": [
            "/api/subtractions/1/image.png?full=true", "/api/subtractions/1/difference.fits",
        ],
        "Broker": ["/broker", "/api/broker"],
        "The API's description": ["/api", "/api/openapi.json"],
        "Signing in and out": ["/api/me", "/login", "POST /login", "POST /logout"],
    }  # fmt: skip


def split(request: str) -> tuple[str, str]:
    method, _, address = request.rpartition(" ")
    return method or "GET", address


def untimed(site: Site) -> list[str]:
    asked = [split(request.partition("?")[0]) for row in requests().values() for request in row]
    return [
        route.path
        for route in iter_route_contexts(create_app(site).routes)
        if not any(route.path_regex.match(path) and method in (route.methods or ["GET"]) for method, path in asked)
    ]


def next_candidate_ms(url: str) -> list[float]:
    """From each key press until the frame after the next card, with its cutouts, is drawn."""
    from playwright.sync_api import sync_playwright

    press = """async () => {
        const start = performance.now();
        document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "j", bubbles: true}));
        await document.querySelector(".current img").decode();
        await new Promise(requestAnimationFrame);
        return performance.now() - start;
    }"""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page()
        page.goto(f"{url}?night={NIGHT}", wait_until="networkidle")
        times = []
        for _ in range(50):
            page.wait_for_timeout(300)
            times.append(page.evaluate(press))
        assert page.locator("#progress").inner_text() == "No. 51"
        return times


@contextlib.contextmanager
def serving(site: Site) -> Iterator[tuple[httpx.Client, Path]]:
    """A client, and the server's folder in /proc."""
    command = [SKYDIFF, "serve", "--site", site.root, "--port", "0"]
    with (
        httpx.Client(timeout=600, trust_env=False) as client,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            client.base_url = re.findall(r"http://\S+", server.stdout.readline())[0]
            yield client, Path(f"/proc/{server.pid}")
        finally:
            server.terminate()


def measure(site: Site, *, each: bool) -> Times:
    with db.connect(site) as conn:
        conn.execute("DELETE FROM web_tokens")
        token = add_token(conn, "benchmark", role="viewer", programids=[1])
        name = db.value(conn, "SELECT name FROM objects WHERE id < 1000000 ORDER BY id LIMIT 1")
    place = (site.root / "empty_sky.txt").read_text().replace(" ", "+")
    bodies, mark, times = BODIES | {"/login": {"data": {"token": token}}}, None, {}

    def timed_ms(request: str) -> float:
        nonlocal mark
        method, address = split(request.format(mark=mark))
        start = time.perf_counter()
        response = client.request(method, address, **bodies.get(address, {}) if method == "POST" else {})
        taken = 1000 * (time.perf_counter() - start)
        # A frame that is done has nothing to retry.
        assert response.status_code in (200, 201, 303, 409), (request, response.text)
        mark = response.json()["id"] if response.status_code == 201 else mark
        return taken

    start = time.perf_counter()
    with serving(site) as (client, process):
        client.get("/api/me").raise_for_status()
        times["Starting the server"] = 1000 * (time.perf_counter() - start), None
        for row, asked in requests(name, place).items():
            found = {one: (timed_ms(one), statistics.median(timed_ms(one) for _ in range(REPEATS))) for one in asked}
            if each:
                times |= {one.replace(name, "NAME").replace(place, "PLACE"): pair for one, pair in found.items()}
            else:
                times[row] = tuple(map(max, zip(*found.values(), strict=True)))
        if shutil.which("chromium"):
            presses = next_candidate_ms(str(client.base_url))
            times["In Chromium, a key to the next card: slowest, median"] = max(presses), statistics.median(presses)
        peak_kb = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]
    return times | {"The server's peak memory, MB": (None, int(peak_kb) / 1024)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SITES)
    parser.add_argument("--each", action="store_true")
    parser.add_argument("--sites", type=Path)
    args = parser.parse_args()
    columns = {}
    with contextlib.nullcontext(args.sites) if args.sites else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(exist_ok=True)
        Path(folder).chmod(0o755)
        for size in [args.size] if args.size else SITES:
            if not (root := Path(folder, size).resolve()).exists():
                build(root, **SITES[size])
            if missing := untimed(Site(root)):
                raise SystemExit(f"no request times {', '.join(missing)}")
            try:
                columns[size] = measure(Site(root), each=args.each)
            finally:
                Cluster(root / "database").stop()
    print("| Milliseconds |", *(f"{size.capitalize()}: cold | warm |" for size in columns))
    print("|---" * (1 + 2 * len(columns)) + "|")
    for row in next(iter(columns.values())):
        cells = ["" if cell is None else f"{cell:,.0f}" for times in columns.values() for cell in times[row]]
        print("|", " | ".join([row, *cells]), "|")


if __name__ == "__main__":
    main()
