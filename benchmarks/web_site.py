"""A site for the pages to show: one CCD that the pipeline processed, and a busy night of rows without pixels."""

import contextlib
import io
from datetime import date
from pathlib import Path

from benchmarks.big_database import fill
from pipeline.new_site import create_site
from pipeline.simulation import simulate_night
from skydiff import cli, db
from skydiff.broker.filters.store import add_filter
from skydiff.db.cluster import Cluster
from skydiff.db.cutouts import open_night
from tests.broker import made

NIGHT = date(2026, 12, 24)
ZTF_OBJECT = "ZTF26aaaaaaa"
# Names, verdicts and cutouts for the night's real candidates, marks on two in five of them, a filter that passes one
# alert in ten, and earlier visits to the simulated field.
FURNISH = """
    UPDATE objects SET name = 'SKY25' || translate(id::text, '0123456789', 'abcdefghij') WHERE id > 1000000;
    UPDATE candidates SET verdict = (ARRAY['variable', 'star', 'asteroid', 'hosted', 'unknown'])[id / 20 % 5 + 1]
    WHERE night = '{night}' AND is_real;
    INSERT INTO cutouts SELECT '{night}', c.id, size, pixels
    FROM (SELECT id FROM candidates WHERE night = '{night}' AND is_real ORDER BY real_bogus DESC LIMIT {cutouts}) c,
         (SELECT * FROM cutouts ORDER BY size DESC, candidate_id LIMIT 1) one;
    INSERT INTO marks (candidate_id, label, author)
    SELECT id, (ARRAY['real', 'bogus', 'follow_up'])[id % 3 + 1], 'benchmark' FROM candidates
    WHERE night = '{night}' AND is_real AND random() < 0.4;
    INSERT INTO broker_alerts (survey, candid, object_id, jd, ra, dec, band, programid, body)
    SELECT 'skydiff', id, id, mjd + 2400000.5, ra, "dec", 'r', 1, ''
    FROM candidates WHERE night = '{night}' AND is_real;
    INSERT INTO broker_passes SELECT a.id, f.id, f.name, 1, '{{1}}', '{{}}' FROM broker_alerts a, filters f
    WHERE a.id % 10 = 0 AND a.survey = 'skydiff' AND f.name = 'tenth';
    INSERT INTO subtractions (frame_id, ccd, version, night, mjd, field, filter, reference_id, ra, "dec", radius_deg,
                              corners, zero_point, limiting_mag, difference_path)
    SELECT 1001 + n % (SELECT count(*) FROM frames WHERE id > 1000), 100 + n, 1, night - 1 - n, mjd - 1 - n, field,
        filter, reference_id, ra, "dec", radius_deg, corners, zero_point, limiting_mag + random() - 0.5, difference_path
    FROM subtractions, generate_series(1, {visits} - 1) n WHERE id = 1"""


def build(folder: Path, *, candidates: int, visits: int, shape: tuple[int, int]) -> None:
    """Its database is left stopped."""
    site, _ = create_site(folder)
    try:
        (frame,) = simulate_night(site, frames=1, ccds=1, shape=shape, seed=85_000)
        history = [made.point(made.JD - days, 18 + days / 50) for days in range(1, 30)]
        alerts = [made.alert(n, ZTF_OBJECT, history=history, cutouts=made.stamps(n)) for n in range(1, 31)]
        with db.connect(site) as conn, contextlib.redirect_stdout(io.StringIO()):
            for name, survey in ("tenth", "skydiff"), ("ztf", "ztf"):
                add_filter(conn, name, made.EVERYTHING, survey=survey, dialect="boom", owner="benchmark")
            for words in ["process", frame], ["broker", "replay", made.write(folder / "ztf", *alerts)]:
                assert cli.main([*map(str, words), "--site", str(folder)]) == 0
            fill(conn, candidates)
            open_night(conn, NIGHT)
            conn.execute(FURNISH.format(night=NIGHT, visits=visits, cutouts=max(500, candidates // 100)))
            conn.execute("VACUUM ANALYZE")
            ra, dec = conn.execute('SELECT ra, "dec" FROM objects ORDER BY id LIMIT 1').fetchall()[0]
            (folder / "empty_sky.txt").write_text(f"{ra + 0.01} {dec}")
    finally:
        Cluster(site.root / "database").stop()
