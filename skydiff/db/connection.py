"""Connections to a site's database."""

import os
import time
from typing import Any

import msgspec
import psycopg
from psycopg.abc import Params, QueryNoTemplate
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row

from skydiff.db import migrate as migrations
from skydiff.db.cluster import Cluster
from skydiff.errors import InputError, SkydiffError
from skydiff.site import Site

# The private server refuses connections while it starts, recovers or stops.
PRIVATE_PATIENCE_S = 20


class DatabaseSettings(msgspec.Struct, forbid_unknown_fields=True):
    url: str = ""  # a PostgreSQL URL; empty for the site's private cluster


class DatabaseUnavailableError(SkydiffError):
    """The server cannot be reached now."""


def private_cluster(site: Site) -> Cluster | None:
    """The site's own cluster, or None when its settings name a server."""
    return None if site.settings("database", DatabaseSettings).url else Cluster(site.root / "database")


def conninfo(site: Site) -> str:
    """The connection string, for psycopg or PostgreSQL's own programs. It may hold a password."""
    if cluster := private_cluster(site):
        return cluster.address
    try:
        return make_conninfo(**{"connect_timeout": 10} | conninfo_to_dict(site.tables["database"]["url"]))  # type: ignore[arg-type]
    except psycopg.ProgrammingError:
        raise InputError("[database] url is not a PostgreSQL URL such as postgresql://user@host/name") from None


def connect(site: Site, *, start: bool = True, migrate: bool = True) -> psycopg.Connection:
    """An autocommit connection, in UTC. Starts the private cluster when needed, except from a Slurm job."""
    cluster = private_cluster(site)
    start = start and "SLURM_JOB_ID" not in os.environ
    deadline = time.monotonic() + PRIVATE_PATIENCE_S
    while True:
        if cluster and not cluster.is_running():
            if not start:
                raise DatabaseUnavailableError(
                    f"the private database of {site.root} is not running on this machine: "
                    "run `skydiff db start`, or set [database] url to a server that every node reaches"
                )
            cluster.start()
        try:
            return _open(conninfo(site), migrate=migrate)
        except psycopg.OperationalError as error:
            if not cluster or time.monotonic() > deadline:
                raise DatabaseUnavailableError(f"cannot reach the database: {str(error).splitlines()[0]}") from error
            time.sleep(0.1)


def _open(address: str, *, migrate: bool) -> psycopg.Connection:
    conn = psycopg.connect(address, autocommit=True)
    try:
        conn.execute("SET timezone = 'UTC'; SET jit = off")
        if migrate:
            migrations.migrate(conn)
    except BaseException:
        conn.close()
        raise
    return conn


def rows(conn: psycopg.Connection, query: QueryNoTemplate, params: Params | None = None) -> list[dict[str, Any]]:
    """A query's rows, as dictionaries."""
    with conn.cursor(row_factory=dict_row) as cursor:
        return cursor.execute(query, params).fetchall()


def value(conn: psycopg.Connection, query: QueryNoTemplate, params: Params | None = None) -> Any:
    """The first column of a query's first row, or None when there is no row."""
    row = conn.execute(query, params).fetchone()
    return row[0] if row else None


def reachable_only_here(site: Site) -> bool:
    """Whether the database is named by a socket or a loopback address, which mean nothing on another machine."""
    named = conninfo_to_dict(conninfo(site))
    host = str(named.get("host") or named.get("hostaddr") or os.environ.get("PGHOST") or "/")
    return "service" not in named and (host.startswith(("/", "@", "127.")) or host in ("localhost", "::1"))
