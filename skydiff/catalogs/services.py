"""The remote catalogues, asked through astroquery for one tile of sky at a time."""

import io
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import pyarrow as pa

from skydiff.catalogs.settings import CatalogSettings
from skydiff.catalogs.tiles import Tile
from skydiff.catalogs.zones import Kind
from skydiff.errors import InputError, SkydiffError
from skydiff.io.tables.astropy import from_astropy
from skydiff.io.tables.votable import open_votable
from skydiff.site import suggestion

ROW_LIMIT = 50_000
TIMEOUT_S = 300
# SkyServer allows sixty queries a minute.
SDSS_PAUSE_S = 1.05
SDSS_RELEASE = 17

_GAIA_COLUMNS = (
    "source_id, ra, dec, ref_epoch, parallax, parallax_error, pmra, pmdec, ruwe, phot_g_mean_mag, "
    "phot_g_mean_flux_over_error, phot_bp_mean_mag, phot_rp_mean_mag, bp_rp, phot_variable_flag"
)
_SDSS_MAGNITUDES = [f"psfMag{error}_{band}" for error in ("", "Err") for band in "ugriz"]
_PANSTARRS_COLUMNS = ["objID", "RAJ2000", "DEJ2000", "Nd", "Qual", "rKmag"] + [
    f"{error}{band}mag" for error in ("", "e_") for band in "grizy"
]


class Service(Protocol):
    def rows(self, tile: Tile) -> pa.Table | None:
        """At least the tile's rows, or None if the reply would be cut short. No rows may come with no columns."""


def _box(tile: Tile) -> str:
    return f"ra >= {tile.ra_min!r} AND ra < {tile.ra_max!r} AND dec >= {tile.dec_min!r} AND dec <= {tile.dec_max!r}"


def _counted(ask: Any, columns: str, table: str, condition: str) -> pa.Table | None:
    """Ask how many rows there are, and then for them. These services cut a reply without saying so."""
    expected = int(ask(f"SELECT COUNT(*) AS n FROM {table} WHERE {condition}")["n"][0])
    if expected > ROW_LIMIT:
        return None
    if not expected:
        return pa.table({})
    reply = ask(f"SELECT TOP {ROW_LIMIT} {columns} FROM {table} WHERE {condition}")
    return from_astropy(reply) if reply is not None and len(reply) >= expected else None


@contextmanager
def _socket_timeout() -> Iterator[None]:
    """astroquery's TAP client has no time limit of its own."""
    former = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_S)
    try:
        yield
    finally:
        socket.setdefaulttimeout(former)


@dataclass(frozen=True)
class Gaia:
    url: str
    mag_limit: float | None

    def _ask(self, query: str) -> Any:
        from astroquery.utils.tap.core import TapPlus

        with _socket_timeout():
            return TapPlus(url=self.url, use_names_over_ids=True).launch_job(query).get_results()

    def rows(self, tile: Tile) -> pa.Table | None:
        ra, dec, radius = tile.cone()
        condition = (
            f"1 = CONTAINS(POINT('ICRS', ra, dec), CIRCLE('ICRS', {ra!r}, {dec!r}, {radius!r})) AND {_box(tile)}"
        )
        if self.mag_limit is not None:
            condition += f" AND phot_g_mean_mag <= {self.mag_limit!r}"
        table = _counted(self._ask, _GAIA_COLUMNS, "gaiadr3.gaia_source", condition)
        return None if table is None else table.rename_columns([name.lower() for name in table.column_names])


@dataclass(frozen=True)
class Sdss:
    url: str
    mag_limit: float | None
    quasars: bool

    def _ask(self, query: str) -> Any:
        from astroquery.sdss import SDSSClass, conf

        time.sleep(SDSS_PAUSE_S)
        client = SDSSClass()
        with conf.set_temp("skyserver_baseurl", self.url), client._session:
            reply = client.query_sql_async(query, timeout=TIMEOUT_S, data_release=SDSS_RELEASE, cache=False)
        reply.raise_for_status()
        if not reply.text.endswith("\n"):
            raise SkydiffError("the reply ends in the middle of a row")
        return client._parse_result(reply)

    def rows(self, tile: Tile) -> pa.Table | None:
        condition = _box(tile)
        if self.quasars:
            table, columns = "SpecObj", ["specobjid", "ra", "dec", "z", "zErr"]
            condition += " AND class = 'QSO' AND zWarning = 0"
        else:
            table, columns = "Star", ["objid", "ra", "dec", *_SDSS_MAGNITUDES]
            condition += "" if self.mag_limit is None else f" AND psfMag_r <= {self.mag_limit!r}"
        reply = _counted(self._ask, ", ".join(columns), table, condition)
        if not reply:
            return reply
        # A text reply has no types, and a tile may happen to hold only whole numbers.
        return reply.cast(pa.schema((n, pa.uint64() if "objid" in n else pa.float64()) for n in reply.column_names))


@dataclass(frozen=True)
class Vizier:
    url: str
    table: str
    columns: Sequence[str]
    filters: dict[str, str]

    @cached_property
    def _client(self) -> Any:
        from astroquery.vizier import VizierClass

        client = VizierClass(columns=[*self.columns, "_RAJ2000", "_DEJ2000"], row_limit=ROW_LIMIT, timeout=TIMEOUT_S)
        client._server_to_url = lambda return_type="votable": f"{self.url.rstrip('/')}/viz-bin/{return_type}"
        return client

    def rows(self, tile: Tile) -> pa.Table | None:
        from astropy import units
        from astropy.coordinates import SkyCoord

        ra, dec, radius = tile.cone()
        # VizieR may select by positions of another epoch than those it returns.
        radius += min(radius / 4, 0.05)
        with self._client._session:
            reply = self._client.query_region_async(
                SkyCoord(ra, dec, unit="deg"),
                radius=radius * units.deg,
                catalog=self.table,
                column_filters=self.filters,
                frame="icrs",
                cache=False,
            )
        reply.raise_for_status()
        document = reply.content
        notes = re.findall(rb"""<INFO\b[^>]*?\bname=["']([^"']*)["'][^>]*?\bvalue=(?:"([^"]*)"|'([^']*)')""", document)
        said = [(name.decode(), (double or single).decode(errors="replace")) for name, double, single in notes]
        if ("QUERY_STATUS", "OVERFLOW") in said or any("truncated result" in value for _, value in said):
            return None
        errors = [value for name, value in said if name == "Error"]
        if errors or ("QUERY_STATUS", "ERROR") in said:
            raise SkydiffError("; ".join(errors) or "VizieR reports an error")
        if not document.rstrip().endswith(b"</VOTABLE>"):
            raise SkydiffError("the reply is cut short, or is no VOTable")
        if b"<FIELD" not in document:
            return pa.table({})
        names = [name.decode() for name in re.findall(rb'<TABLE\b[^>]*\bname="([^"]*)"', document)]
        if len(names) > 1 and self.table not in names:
            raise InputError(f"{self.table} has several tables; fetch one of {', '.join(names[:10])}")
        try:
            table = open_votable(lambda: io.BytesIO(document), self.table if len(names) > 1 else None).read()
        except InputError as error:  # the reply's fault, so it is worth asking again
            raise SkydiffError(str(error)) from error
        limits = [int(value) for name, value in said if name == "-out.max" and value.isdigit()]
        return table if len(table) < min([ROW_LIMIT, *limits]) else None


def find_service(
    source: str, settings: CatalogSettings, *, mag_limit: float | None = None, columns: Sequence[str] | None = None
) -> tuple[Service, Kind | None]:
    """The service for a source's name or a VizieR table, and the kind of its rows where that is known."""
    bright = {} if mag_limit is None else {"rmag": f"<={mag_limit}"}
    known: dict[str, tuple[Service, Kind]] = {
        "gaia": (Gaia(settings.gaia_url, mag_limit), "star"),
        "sdss-stars": (Sdss(settings.sdss_url, mag_limit, quasars=False), "star"),
        "sdss-quasars": (Sdss(settings.sdss_url, None, quasars=True), "agn"),
        # Pan-STARRS lists stars and galaxies alike, and rows with few detections are mostly artefacts.
        "panstarrs": (Vizier(settings.vizier_url, "II/349/ps1", _PANSTARRS_COLUMNS, {"Nd": ">2", **bright}), "other"),
    }
    name = source.lower().replace("_", "-").replace("pan-starrs", "panstarrs")
    if name not in known and not re.fullmatch(r"[\w.+-]+(/[\w.+-]+)+", source):
        raise InputError(f"'{source}' is neither a VizieR table nor a known source{suggestion(source, known)}")
    if mag_limit is not None and (name not in known or name == "sdss-quasars"):
        raise InputError(f"--mag-limit does not apply to {source}")
    if columns and name in known:
        raise InputError(f"--columns applies to VizieR tables, not to {source}")
    return known.get(name) or (Vizier(settings.vizier_url, source, list(columns or ["*"]), {}), None)
