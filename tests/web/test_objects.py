import base64
import csv
import io
import re

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table
from astropy.wcs import WCS
from PIL import Image

from skydiff.coordinates import format_position
from skydiff.imaging.exposure import Exposure
from skydiff.io.images import write_exposure
from skydiff.web.finder import finder
from tests.broker import made as alerts
from tests.web import made


def test_downloads_hold_the_forced_photometry(night):
    address = f"/api/objects/{night.supernova['name']}/lightcurve"
    points = night.client.get(address).json()
    assert len(points) == 2
    assert points[-1]["mag"] == pytest.approx(night.supernova["true_mag"], abs=0.15)
    mags = [point["mag"] for point in points]
    assert list(Table.read(night.client.get(f"{address}.ecsv").text, format="ascii.ecsv")["mag"]) == mags
    assert [float(row["mag"]) for row in csv.DictReader(io.StringIO(night.client.get(f"{address}.csv").text))] == mags
    assert night.client.get(f"{address}.png").content.startswith(b"\x89PNG")


def test_an_object_has_its_annotations_and_provenance(night):
    found = night.client.get(f"/api/objects/{night.supernova['name']}").json()
    assert found["count"] == len(found["detections"]) == 2
    assert found["passes"][0]["annotations"]["mag"] == pytest.approx(night.supernova["mag"], abs=1e-3)
    assert found["matches"].keys() == night.supernova["context"]["matches"].keys()
    assert found["host"] == night.supernova["context"]["host"]
    assert found["provenance"]["frame"]["id"] == night.supernova["frame_id"]


@pytest.mark.parametrize(("survey", "folder"), [("ztf", "alerts-ztf/v4.02"), ("lsst", "alerts-rubin/v9.0-fink")])
def test_real_alerts_have_cards_and_pages(test_data, cli, site, client, survey, folder):
    alerts.add_filter(cli, site, "all", survey=survey)
    assert cli("broker", "replay", *sorted((test_data / folder).rglob("*.avro"))[:4], "--site", site.root).status == 0
    cards = client.get("/api/candidates?broker_filter=all&limit=4").json()["cards"]
    assert cards
    for card in cards:
        name, key = card["object"], card["id"]
        for path in (f"/objects/{name}", f"/parts/photometry/{name}", f"/api/cards/alerts/{key}/cutouts.png"):
            assert client.get(path).status_code == 200, path
        points = client.get(f"/api/objects/{name}/lightcurve").json()
        own = min(points, key=lambda point: abs(point["mjd"] - card["mjd"]))
        assert own["zero_point"] - 2.5 * np.log10(abs(own["flux"])) == pytest.approx(card["mag"], abs=0.01)


def test_search_takes_any_usual_spelling(conn, client):
    made.candidate(conn, made.image(conn), object_number=1, ra=187.5, dec=-0.25)
    for typed in (
        "SKY26aaaab", " sky 26 AAAAB", "187.5 -0.25", "187.5,-0.25", "12:30:00 -00:15:00", "12 30 00 -00 15 00",
        "12h30m00s \N{MINUS SIGN}0°15'00\"", "J123000.0-001500", "RA=187.5, Dec=-0.25",
    ):  # fmt: skip
        assert [each["name"] for each in client.get("/api/search", params={"q": typed}).json()["matches"]] == [
            "SKY26aaaab"
        ]
    assert client.get("/api/search?q=187.5+0.25").json()["matches"] == []
    assert client.get("/search?q=sky26aaaab").headers["location"] == "/objects/SKY26aaaab"
    assert "is not an RA and a Dec" in client.get("/search?q=187.5").text
    assert client.get("/search?q=SKY26zzzzz").status_code == 404


def test_the_draft_report_gives_the_last_limit_and_the_first_detection(conn, configure, serve):
    configure('[web.tns]\nreporter = "A survey"\nreporting_groupid = 7\ninstrumentid = 9\nfilterids = {R = 13}')
    images = [made.image(conn, number, limiting_mag=20 + number / 10) for number in range(5)]
    for key, flux in zip(images[2:], (1000.0, 2000.0, 10_000.0), strict=True):
        made.candidate(conn, key, object_number=1, flux=flux, context={"host": {"name": "NGC 1"}})
    ids = {"flux_unitid": "1", "filterid": "13", "instrumentid": "9"}
    assert serve().get("/api/objects/SKY26aaaab/tns.json").json()["at_report"]["0"] == {
        "ra": {"value": "10:01:12.00"}, "dec": {"value": "+20:30:00.0"}, "reporting_groupid": "7",
        "data_source_groupid": "7", "reporter": "A survey", "discovery_datetime": "2026-12-26 00:28:48", "at_type": "1",
        "host_name": "NGC 1", "internal_name": "SKY26aaaab",
        "non_detection": {"obsdate": "2026-12-26 00:14:24", "limiting_flux": "20.10", **ids},
        "photometry": {
            "0": ids | {"obsdate": "2026-12-26 00:28:48", "limiting_flux": "20.20",
                        "flux": "19.50", "flux_error": "0.05"},
            "1": ids | {"obsdate": "2026-12-26 00:57:36", "limiting_flux": "20.40",
                        "flux": "17.00", "flux_error": "0.01"},
        },
    }  # fmt: skip


def test_a_new_image_joins_a_light_curve_that_was_already_measured(conn, client):
    made.candidate(conn, made.image(conn), object_number=1)
    assert len(client.get("/api/objects/SKY26aaaab/lightcurve").json()) == 1
    made.image(conn, 1)
    assert [point["detected"] for point in client.get("/api/objects/SKY26aaaab/lightcurve").json()] == [True, False]


def test_a_doubtful_draft_says_why(conn, client):
    image = made.image(conn)
    made.candidate(conn, image, object_number=1, verdict="asteroid", verdict_reason="minor planet 4")
    text = client.get("/parts/photometry/SKY26aaaab").text
    for warning in (
        "Fill in reporter",
        "the filterid of R",
        "No earlier image",
        "only one detection",
        "minor planet 4",
    ):
        assert warning in text
    made.candidate(conn, image, object_number=2, flux=-1000.0, dec=20.6)
    assert "no brightening" in client.get("/api/objects/SKY26aaaac/tns.json").json()["detail"]


@pytest.mark.parametrize(("angle", "parity"), [(0.0, -1), (2.0, 1)])
def test_a_finder_chart_has_north_up_and_east_left(tmp_path, angle, parity):
    wcs, target = WCS(naxis=2), SkyCoord(0.001, 70, unit="deg")
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.crpix = ["RA---TAN", "DEC--TAN"], [0.01, 70], [150, 150]
    wcs.wcs.cd = np.array([[parity * np.cos(angle), -np.sin(angle)], [parity * np.sin(angle), np.cos(angle)]]) / 3600
    x, y = wcs.world_to_pixel(target.spherical_offsets_by(60 * units.arcsec, 20 * units.arcsec))
    rows, columns = np.indices((300, 300))
    pixels = 60 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 4) + np.random.default_rng(0).normal(size=(300, 300))
    write_exposure(tmp_path / "reference.fits", Exposure(data=pixels.astype(np.float32), wcs=wcs))
    chart = finder(tmp_path / "reference.fits", 0.001, 70, width_arcmin=3)
    greys = np.array(Image.open(io.BytesIO(base64.b64decode(chart["png"]))).convert("L"))
    assert np.argwhere(greys < 60).mean(axis=0) == pytest.approx([299.5 - 20 / 0.3, 299.5 - 60 / 0.3], abs=1)


def test_offsets_lead_from_each_star_to_the_target(night):
    name = night.supernova["name"]
    target, chart = (night.client.get(f"/api/objects/{name}{part}") for part in ("", "/finder.svg?width_arcmin=6"))
    target = SkyCoord(format_position(target.json()["ra"], target.json()["dec"]), unit=("hourangle", "deg"))
    stars = re.findall(r'x="26">(.+?)<.*?([\d.]+)″ ([EW]).*?([\d.]+)″ ([NS])', chart.text, re.DOTALL)
    assert len(stars) == 3
    for place, east, east_word, north, north_word in stars:
        offsets = float(east) * (1 if east_word == "E" else -1), float(north) * (1 if north_word == "N" else -1)
        arrived = SkyCoord(place, unit=("hourangle", "deg")).spherical_offsets_by(*offsets * units.arcsec)
        assert arrived.separation(target).arcsec < 0.2


def test_a_preview_puts_a_source_where_its_circle_is(night):
    found = night.supernova
    for plane in ("difference", "science"):
        picture = night.client.get(f"/api/subtractions/{found['subtraction_id']}/image.png?plane={plane}").content
        greys = np.array(Image.open(io.BytesIO(picture)).convert("L"))
        assert greys[511 - round(found["y"]), round(found["x"])] > np.median(greys) + 60
    page = night.client.get(f"/subtractions/{found['subtraction_id']}").text
    assert f'cy="{round(100 - 100 * (found["y"] + 0.5) / 512, 3)}%"' in page
    assert night.client.get(f"/api/subtractions/{found['subtraction_id']}/difference.fits").content[:6] == b"SIMPLE"
