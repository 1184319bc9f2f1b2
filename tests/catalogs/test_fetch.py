"""Fetching, against a loopback server that replays the rows of real replies in the services' own forms."""

import io
import json
import re
import warnings
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table

from skydiff.catalogs import fetch, services
from skydiff.catalogs.geometry import separation_arcsec
from skydiff.catalogs.tiles import tiles_for
from tests.catalogs.skies import AWKWARD, clumps

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")


def as_votable(table):
    table.write(file := io.BytesIO(), format="votable")
    return file.getvalue()


def as_skyserver(table):
    table.write(file := io.StringIO(), format="ascii.csv")
    return b"#Table1\n" + file.getvalue().encode()


class Replay:
    """Answers the three services from one table, and cuts replies at `limit` rows as they do."""

    def __init__(self):
        self.table, self.limit, self.fail_after, self.asked, self.ending = None, 10**6, 10**6, [], b""

    def __call__(self, path, body):
        if len(self.asked) >= self.fail_after:
            raise OSError("the service is down")
        if "viz-bin" in path:
            self.asked.append(body.decode())
            return self.vizier(body.decode())
        gaia = "tap" in path
        [query] = parse_qs(body.decode())["QUERY"] if gaia else parse_qs(urlsplit(path).query)["cmd"]
        self.asked.append(query)
        box = re.search(r"ra >= (\S+) AND ra < (\S+) AND dec >= (\S+) AND dec <= (\S+)", query).groups()
        ra, dec, box = self.table["ra"], self.table["dec"], [float(edge) for edge in box]
        rows = self.table[(ra >= box[0]) & (ra < box[1]) & (dec >= box[2]) & (dec <= box[3])]
        if "COUNT" in query:
            rows = Table({"n": [len(rows)]})
        else:
            wanted = re.search(r"TOP \d+ (.*) FROM", query)[1].split(", ")
            rows = rows[wanted if gaia else [name for name in wanted if name in rows.colnames]][: self.limit]
        return as_votable(rows) if gaia else as_skyserver(rows)

    def vizier(self, script):
        ra, dec = map(float, re.search(r"-c=([\d.]+)([+-][\d.]+)", script).groups())
        radius = float(re.search(r"-c.rd=(.*)", script)[1]) * 3600
        near = separation_arcsec(ra, dec, self.table["_RAJ2000"], self.table["_DEJ2000"]) <= radius
        note = self.ending if near.sum() > self.limit else b""
        return as_votable(self.table[near][: self.limit]).replace(b"</RESOURCE>", note + b"</RESOURCE>")


@pytest.fixture
def replay(serve, configure, monkeypatch):
    monkeypatch.setattr(services, "SDSS_PAUSE_S", 0)
    monkeypatch.setattr(fetch, "RETRY_PAUSES_S", (0,))
    url = serve(server := Replay())
    configure(f'[catalogs]\ngaia_url = "{url}/tap-server/tap"\nsdss_url = "{url}"\nvizier_url = "{url}"')
    return server


@pytest.fixture
def gaia(replay, test_data):
    """Fifty real rows within an arcminute or so of 280, -60."""
    reply = json.loads((test_data / "catalogs/gaia/cone_search.json").read_text())
    columns = dict(
        zip([column["name"].lower() for column in reply["metadata"]], zip(*reply["data"], strict=True), strict=True)
    )
    wanted = services._GAIA_COLUMNS.split(", ")
    replay.table = Table({name: [np.nan if cell is None else cell for cell in columns[name]] for name in wanted})
    return replay


@pytest.fixture
def young_stars(replay, test_data):
    with warnings.catch_warnings(action="ignore"):
        table = Table.read(test_data / "catalogs/vizier/kang2010.xml", use_names_over_ids=True)
    place = SkyCoord(table["_Glon"], table["_Glat"], frame="galactic").icrs
    replay.table = table["Seq", "SSTGLMC", "Jmag"]
    replay.table["_RAJ2000"], replay.table["_DEJ2000"] = place.ra.deg, place.dec.deg
    return replay


GAIA_FIELD = ("--ra", 280, "--dec=-60", "--radius-deg", 0.05, "--json")
VIZIER_FIELD = ("J/ApJ/706/83/ysos", "--name", "ysos", "--ra", 290.6, "--dec", 13.9, "--radius-deg", 0.7, "--json")


@pytest.mark.parametrize("limit", [1000, 12])
def test_gaia_arrives_whole_even_if_the_service_silently_cuts_replies(catalog, store, gaia, limit):
    gaia.limit = limit
    assert catalog("fetch", "gaia", *GAIA_FIELD).json["kind"] == "star"
    assert sorted(store.open("gaia").read()["source_id"].to_pylist()) == sorted(gaia.table["source_id"])


def test_an_interrupted_fetch_stores_nothing_and_resumes(catalog, store, gaia):
    gaia.fail_after = 3
    result = catalog("fetch", "gaia", *GAIA_FIELD)
    assert (result.status, "resume" in result.err, store.names()) == (1, True, [])
    before, gaia.asked, gaia.fail_after = gaia.asked, [], 10**6
    assert catalog("fetch", "gaia", *GAIA_FIELD).json["rows"] == 50
    assert before[0] not in gaia.asked
    gaia.fail_after = 0
    assert catalog("fetch", "gaia", *GAIA_FIELD).json["rows"] == 50
    assert catalog("fetch", "gaia", "--mag-limit", 15, *GAIA_FIELD).status == 1  # another request shares no tiles


def test_overlapping_and_later_fields_give_each_row_once(catalog, gaia, tmp_path):
    (fields := tmp_path / "fields.csv").write_text("RA;Dec;radius_deg\n18:40:00;-60:00:00;0.1\n280.01;-60;\n")
    assert catalog("fetch", "gaia", "--fields", fields).status == 2
    assert catalog("fetch", "gaia", "--fields", fields, "--radius-deg", 0.1, "--json").json["rows"] == 50
    assert catalog("fetch", "gaia", "--ra", 10, "--dec", 10.5, "--radius-deg", 0.1, "--json").json["rows"] == 50
    fields.write_text("ra,dec,radius_deg\n280,-60,0.2 deg\n")
    assert "'0.2 deg' in column" in catalog("fetch", "gaia", "--fields", fields, "--radius-deg", 0.1).err


@pytest.mark.parametrize(
    ("source", "reply", "column", "kind"),
    [("sdss-stars", "xid_im.txt", "objid", "star"), ("sdss-quasars", "xid_sp.txt", "specobjid", "agn")],
)
def test_sdss_keeps_its_identifiers(catalog, store, replay, test_data, source, reply, column, kind):
    replay.table = Table.read(test_data / "catalogs/sdss" / reply, format="ascii.csv", comment="#")
    assert catalog("fetch", source, "--ra", 2.02, "--dec", 14.84, "--radius-deg", 0.01, "--json").json["kind"] == kind
    assert sorted(store.open(source).read()[column].to_pylist()) == sorted(replay.table[column])


@pytest.mark.parametrize(
    "ending",
    [b'<INFO name="QUERY_STATUS" value="OVERFLOW"/>', b'<INFO ID="MaxTuples" name="-out.max" value="20"/>', b""],
)
def test_vizier_arrives_whole_however_the_cut_shows(catalog, store, young_stars, monkeypatch, ending):
    young_stars.limit, young_stars.ending = 20, ending
    if not ending:
        monkeypatch.setattr(services, "ROW_LIMIT", 20)
    assert catalog("fetch", *VIZIER_FIELD).json["rows"] == 50
    assert sorted(store.open("ysos").read()["Seq"].to_pylist()) == list(range(1, 51))


def test_a_real_reply_at_its_row_limit_is_never_taken_as_whole(catalog, store, replay, test_data):
    replay.vizier = lambda _: (test_data / "catalogs/vizier/kang2010.xml").read_bytes()
    result = catalog("fetch", *VIZIER_FIELD)
    assert (result.status, "cuts its reply short" in result.err, store.names()) == (1, True, [])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(b'<VOTABLE><INFO name="Error" value="Table not found"/></VOTABLE>', "Table not found"), (b"<VOTABLE><RE", "cut")],
)
def test_a_failed_reply_is_not_an_empty_sky(catalog, replay, reply, cause):
    replay.vizier = lambda _: reply
    result = catalog("fetch", *VIZIER_FIELD)
    assert (result.status, cause in result.err) == (1, True)


def test_panstarrs_is_asked_of_vizier(catalog, replay):
    replay.table = Table({"objID": [2**57 + 1], "_RAJ2000": [10.5], "_DEJ2000": [0.5], "rmag": [19.0]})
    result = catalog(
        "fetch", "Pan-STARRS", "--ra", 10.5, "--dec", 0.5, "--radius-deg", 0.1, "--mag-limit", 21, "--json"
    )
    assert result.json["rows"] == 1
    assert {"-source=II/349/ps1", "rmag=<=21.0"} <= set(replay.asked[0].splitlines())
    assert catalog("fetch", "gaja", *GAIA_FIELD).status == 2


@pytest.mark.parametrize("centre", AWKWARD)
def test_tiles_cover_a_field_exactly_once(centre):
    rows, tiles = clumps(1, 2400, 500, [centre]), tiles_for(*centre, 2)
    assert (sum(tile.holds(rows["ra"], rows["dec"]).astype(int) for tile in tiles) == 1).all()
    for tile in tiles:
        ra, dec, radius = tile.cone()
        inside = tile.holds(rows["ra"], rows["dec"])
        assert (separation_arcsec(ra, dec, rows["ra"], rows["dec"])[inside] <= radius * 3600).all()
