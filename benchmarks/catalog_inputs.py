"""Synthetic catalogues and orbits, and a loopback stand-in for the services that publish them.

python -m benchmarks.catalog_inputs ARGUMENT ...   runs `skydiff ARGUMENT ...` on the site here, against the stand-in
"""

import base64
import os
import random
import re
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from benchmarks.interfaces.harness import SKYDIFF, measure

MJD = 61_405.3
STARS_PER_TILE = 10_000


def scattered(rng, rows):
    import numpy as np

    return rng.uniform(0, 360, rows), np.degrees(np.arcsin(rng.uniform(-1, 1, rows)))


def write_pair(rng, rows):
    """a.parquet and b.parquet, in random order. Half of the second's rows are the first's, measured again."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"id": pa.int64(), "ra": pa.float64(), "dec": pa.float64(), "mag": pa.float32()})
    with pq.ParquetWriter("a.parquet", schema) as first, pq.ParquetWriter("b.parquet", schema) as second:
        for start in range(0, rows, 1_000_000):
            count = min(1_000_000, rows - start)
            ra, dec = scattered(rng, count)
            again, error = rng.random(count) < 0.5, rng.normal(0, 0.2 / 3600, (2, count))
            near = (ra + error[0] / np.cos(np.radians(dec))) % 360, np.clip(dec + error[1], -90, 90)
            other = rng.permutation(np.where(again, near, scattered(rng, count)), axis=1)
            for writer, place in ((first, (ra, dec)), (second, other)):
                mag = rng.uniform(12, 21, count).astype(np.float32)
                writer.write_table(pa.table([np.arange(start, start + count), *place, mag], schema=schema))


def galaxies(rng, rows):
    import numpy as np

    ra, dec = scattered(rng, rows)
    names = np.strings.add("G", np.arange(rows).astype(str))
    return {"name": names, "ra": ra, "dec": dec, "distmpc": 400 * rng.random(rows) ** (1 / 3)}


def write_mpcorb(rng, count):
    """MPCORB.DAT: a main belt 100 days before `MJD`, with one orbit in forty coming near the Earth's."""
    import numpy as np

    near = rng.random(count) < 0.025
    e = np.where(near, rng.uniform(0.2, 0.7, count), rng.uniform(0, 0.3, count))
    a = np.where(near, rng.uniform(0.8, 2.5, count), rng.uniform(2.1, 3.3, count))
    columns = rng.uniform(14, 19, count), *rng.uniform(0, 360, (3, count)), rng.rayleigh(7, count), e, a
    form = "{0:07} {1:5.2f}  0.15 K269M {2:9.5f}  {3:9.5f}  {4:9.5f}  {5:9.5f}  {6:9.7f}  0.22000000 {7:11.7f}  1"
    with Path("MPCORB.DAT").open("w") as file:
        for row in np.transpose([np.arange(count), *columns]).tolist():
            file.write(f"{form.format(int(row[0]), *row[1:]):166}{f'({row[0]:.0f})':28}20260101\n")


def _votable(names, rows):
    """As Gaia's archive replies: BINARY2, here an identifier and then doubles."""
    fields = "".join(f'<FIELD name="{name}" datatype="{"double" if i else "long"}"/>' for i, name in enumerate(names))
    form = struct.Struct(f">{(len(names) + 7) // 8}xq{len(names) - 1}d")
    data = base64.encodebytes(b"".join(form.pack(*row) for row in rows)).decode()
    table = f'<TABLE>{fields}<DATA><BINARY2><STREAM encoding="base64">{data}</STREAM></BINARY2></DATA></TABLE>'
    return f'<?xml version="1.0"?><VOTABLE version="1.4"><RESOURCE>{table}</RESOURCE></VOTABLE>'.encode()


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(Path("../MPCORB.DAT").read_bytes())

    def do_POST(self):
        [query] = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["QUERY"]
        if "COUNT" in query:
            return self.reply(_votable(["n"], [[STARS_PER_TILE]]))
        box = [float(edge) for edge in re.findall(r"(?:ra|dec) [<>]=? (\S+)", query)]
        names, rng = re.search(r"TOP \d+ (.*) FROM", query)[1].split(", "), random.Random(query)
        rest = [2016.0] + [1.0] * (len(names) - 4)
        rows = [(n, rng.uniform(*box[:2]), rng.uniform(*box[2:]), *rest) for n in range(STARS_PER_TILE)]
        return self.reply(_votable(names, rows))

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        addresses = f'gaia_url = "{url}/tap"\nsdss_url = "{url}"\nvizier_url = "{url}"\norbit_urls = ["{url}/orbits"]'
        Path("skydiff.toml").write_text(f"[catalogs]\n{addresses}\n")
        print("the call took", *measure([SKYDIFF, *sys.argv[1:]])[:2])
