"""The database's part of a backup. Each night's cutouts are a file of their own, written only when they change."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import psycopg
from psycopg import sql

from scheduler.operations.vault import DUMP, Cutouts, Entry, Snapshot, Vault, cutouts_name
from skydiff import db
from skydiff.console import progress, progress_bar
from skydiff.db.cluster import Cluster, client
from skydiff.db.cutouts import open_night
from skydiff.errors import SkydiffError

CHUNK = 1 << 20
TABLES = """SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'
                AND NOT relispartition AND has_table_privilege(oid, 'SELECT')"""
CUTOUTS = """SELECT night, count(*), concat_ws(' ', count(*), sum(candidate_id),
                                               (SELECT sum(id) FROM subtractions s WHERE s.night = c.night))
             FROM cutouts c WHERE {} GROUP BY night"""


def _run(name: str, conn: psycopg.Connection, address: str, *arguments: str) -> Iterator[bytes]:
    """The output of one of PostgreSQL's programs."""
    command, environment = client(name, address, major=str(conn.info.server_version // 10_000))
    command += ["--no-password", *arguments]
    with tempfile.TemporaryFile() as complaints, progress_bar(f"Running {name}"):
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=complaints) as child:
            assert child.stdout
            while chunk := child.stdout.read(CHUNK):
                yield chunk
        if child.returncode:
            complaints.seek(0)
            raise SkydiffError(f"{name} failed: {' '.join(complaints.read(500).decode(errors='replace').split())}")


def _count(conn: psycopg.Connection, tables: Iterable[str]) -> dict[str, int]:
    return {name: db.value(conn, sql.SQL("SELECT count(*) FROM {}").format(sql.Identifier(name))) for name in tables}


def cutout_state(conn: psycopg.Connection, night: date | None = None) -> dict[str, tuple[int, str]]:
    """The number and the fingerprint of each night's cutouts, or of one night's."""
    found = conn.execute(CUTOUTS.format("night = %(night)s" if night else "true"), {"night": night})
    return {str(night): (rows, fingerprint) for night, rows, fingerprint in found}


def store_query(conn: psycopg.Connection, vault: Vault, name: str, statement: sql.Composed) -> Entry:
    with conn.cursor().copy(statement) as copy:
        return vault.store(name, copy)


def dump(conn: psycopg.Connection, address: str, vault: Vault) -> tuple[Entry, dict[str, int]]:
    """All but the cutouts, as the open transaction sees it, and the number of rows in each table."""
    moment, schema = db.value(conn, "SELECT pg_export_snapshot()"), db.value(conn, "SELECT current_schema()")
    arguments = [
        "--format=custom",
        "--compress=1",
        f"--snapshot={moment}",
        f'--exclude-table-data="{schema}".cutouts_*',
    ]
    entry = vault.store(DUMP, _run("pg_dump", conn, address, *arguments))
    return entry, _count(conn, [name for (name,) in conn.execute(TABLES)])


def dump_cutouts(conn: psycopg.Connection, vault: Vault, earlier: dict[str, Cutouts]) -> dict[str, Cutouts]:
    parts = {}
    for night, (rows, fingerprint) in progress(list(cutout_state(conn).items()), "Backing up cutouts"):
        part = earlier.get(night)
        if not (part and part.fingerprint == fingerprint and vault.has(cutouts_name(night), part.entry)):
            query = "COPY (SELECT * FROM cutouts WHERE night = {}) TO STDOUT (FORMAT BINARY)"
            entry = store_query(conn, vault, cutouts_name(night), sql.SQL(query).format(date.fromisoformat(night)))
            part = Cutouts(rows, fingerprint, entry)
        parts[night] = part
    return parts


def load(conn: psycopg.Connection, address: str, vault: Vault, snapshot: Snapshot) -> int:
    """Fill an empty database, but for its cutouts, and return the number of rows."""
    if not vault.verifies(DUMP, snapshot.dump):
        raise SkydiffError(f"{vault.path(DUMP, snapshot.dump)} is damaged or missing: choose another --snapshot")
    arguments = "--no-owner", "--no-acl", "--single-transaction", str(vault.path(DUMP, snapshot.dump))
    b"".join(_run("pg_restore", conn, address, *arguments))
    for table, rows in _count(conn, snapshot.rows).items():
        if rows != snapshot.rows[table]:
            raise SkydiffError(f"the restored table {table} has {rows:,} rows, not {snapshot.rows[table]:,}")
    return sum(snapshot.rows.values())


def load_cutouts(conn: psycopg.Connection, vault: Vault, night: str, part: Cutouts) -> None:
    path = vault.path(cutouts_name(night), part.entry)
    if not vault.verifies(cutouts_name(night), part.entry):
        raise SkydiffError(f"{path} is damaged or missing")
    open_night(conn, date.fromisoformat(night))
    with path.open("rb") as file, conn.cursor() as cursor, progress_bar(f"Loading the cutouts of {night}"):
        with cursor.copy("COPY cutouts FROM STDIN (FORMAT BINARY)") as copy:
            shutil.copyfileobj(file, copy, CHUNK)
        if cursor.rowcount != part.rows:
            raise SkydiffError(f"{path} has {cursor.rowcount:,} cutouts, not {part.rows:,}")


def discard(cluster: Cluster) -> None:
    cluster.stop(mode="immediate")
    shutil.rmtree(cluster.folder, ignore_errors=True)


@contextmanager
def _scratch(folder: Path) -> Iterator[str]:
    cluster = Cluster(folder)
    discard(cluster)  # of a run that was killed
    try:
        cluster.start()
        yield cluster.address
    finally:
        discard(cluster)


def rehearse(vault: Vault, snapshot: Snapshot, nights: Iterable[str], folder: Path) -> int:
    """Restore the database, with these nights' cutouts, into a cluster that is then thrown away."""
    with _scratch(folder) as address, psycopg.connect(address, autocommit=True) as conn:
        conn.execute("ALTER SYSTEM SET fsync = off")
        conn.execute("SELECT pg_reload_conf()")
        rows = load(conn, address, vault, snapshot)
        for night in nights:
            load_cutouts(conn, vault, night, snapshot.cutouts[night])
            rows += snapshot.cutouts[night].rows
    return rows
