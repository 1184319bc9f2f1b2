"""Filters in the database: their versions, owners, permissions and switches."""

import json
from collections.abc import Collection
from typing import Any

from psycopg import Connection

from skydiff import db
from skydiff.alerts.photometry import PUBLIC
from skydiff.broker.filters.bank import FilterBank, StoredFilter
from skydiff.broker.filters.compiled import CompiledFilter
from skydiff.broker.settings import check_name
from skydiff.errors import InputError
from skydiff.site import suggestion

FILTERS = """
    SELECT f.id, f.name, f.survey, f.owner, f.active, f.active_version AS version, v.dialect,
        ARRAY(SELECT p FROM unnest(o.programids) p WHERE f.programids IS NULL OR p = ANY (f.programids) ORDER BY p)
            AS programids
    FROM filters f JOIN filter_owners o ON o.name = f.owner
        JOIN filter_versions v ON v.filter_id = f.id AND v.version = f.active_version"""


def grant(conn: Connection, owner: str, programids: Collection[int]) -> None:
    """Set the programmes that an owner may see. Their filters follow from the next batch on."""
    conn.execute(
        "INSERT INTO filter_owners VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET programids = excluded.programids",
        [owner, sorted(set(programids))],
    )


def permitted(conn: Connection, owner: str, wanted: Collection[int] | None) -> list[int]:
    """The programmes that a filter of this owner would see."""
    allowed = db.value(conn, "SELECT programids FROM filter_owners WHERE name = %s", [owner])
    allowed = [PUBLIC] if allowed is None else allowed
    if refused := sorted(set(wanted or ()) - set(allowed)):
        raise InputError(
            f"{owner} may not see programme {', '.join(map(str, refused))}: leave it out with --programids, or run "
            f"`skydiff filter grant {owner} --programids {','.join(map(str, sorted([*allowed, *refused])))}`"
        )
    return allowed if wanted is None else sorted(set(wanted))


def add_filter(
    conn: Connection,
    name: str,
    stages: list[Any],
    *,
    survey: str,
    dialect: str,
    owner: str,
    programids: Collection[int] | None = None,
    active: bool = True,
    note: str = "",
) -> StoredFilter:
    """Store a new filter, or the next version of this owner's filter of that name, and make it the one in use.

    The same pipeline again makes no new version. Without `programids`, an existing filter keeps its own.
    """
    check_name(name, "a filter")
    CompiledFilter(stages, dialect)
    text = json.dumps(stages)
    with conn.transaction():
        conn.execute("LOCK filters IN SHARE ROW EXCLUSIVE MODE")
        narrowed = None if programids is None else permitted(conn, owner, programids)
        conn.execute("INSERT INTO filter_owners (name) VALUES (%s) ON CONFLICT DO NOTHING", [owner])
        conn.execute(
            "INSERT INTO filters (name, survey, owner, active_version) VALUES (%s, %s, %s, 1) ON CONFLICT DO NOTHING",
            [name, survey, owner],
        )
        same_name = "SELECT * FROM filters WHERE replace(lower(name), '.', '_') = replace(lower(%s), '.', '_')"
        [row] = db.rows(conn, same_name, [name])
        if (row["name"], row["owner"], row["survey"]) != (name, owner, survey):
            raise InputError(f"the name is taken by {row['owner']}'s filter {row['name']} for {row['survey']}")
        stored = versions(conn, row["id"])
        same = [old["version"] for old in stored if (old["pipeline"], old["dialect"]) == (text, dialect)]
        version = same[0] if same else len(stored) + 1
        if not same:
            conn.execute(
                "INSERT INTO filter_versions VALUES (%s, %s, %s, %s, %s)", [row["id"], version, dialect, text, note]
            )
        conn.execute(
            "UPDATE filters SET active = %s, active_version = %s, programids = coalesce(%s, programids) WHERE id = %s",
            [active, version, narrowed, row["id"]],
        )
        return load_filter(conn, name)


def list_filters(conn: Connection) -> list[dict[str, Any]]:
    return db.rows(conn, f"{FILTERS} ORDER BY f.name")


def versions(conn: Connection, filter_id: int) -> list[dict[str, Any]]:
    query = "SELECT version, dialect, created_at, note, pipeline FROM filter_versions WHERE filter_id = %s ORDER BY 1"
    return db.rows(conn, query, [filter_id])


def with_pipeline(conn: Connection, row: dict[str, Any], version: int) -> StoredFilter:
    query = "SELECT dialect, pipeline FROM filter_versions WHERE filter_id = %s AND version = %s::numeric"
    found = conn.execute(query, [row["id"], version]).fetchone()
    if found is None:
        raise InputError(f"{row['name']} has no version {version}; see `skydiff filter versions {row['name']}`")
    own = {key: row[key] for key in ("id", "name", "survey", "owner")}
    return StoredFilter(
        **own, version=version, dialect=found[0], pipeline=json.loads(found[1]), programids=tuple(row["programids"])
    )


def load_filter(conn: Connection, name: str, version: int | None = None) -> StoredFilter:
    rows = {row["name"]: row for row in list_filters(conn)}
    if name not in rows:
        raise InputError(f"there is no filter {name!r}{suggestion(name, rows) if rows else ''}")
    return with_pipeline(conn, rows[name], rows[name]["version"] if version is None else version)


def switch(conn: Connection, name: str, *, active: bool, version: int | None = None) -> StoredFilter:
    stored = load_filter(conn, name, version)
    conn.execute(
        "UPDATE filters SET active = %s, active_version = %s WHERE id = %s", [active, stored.version, stored.id]
    )
    return stored


class ActiveFilters:
    """A worker's compiled filters. Each is compiled once, and again only when its version or permissions change."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], StoredFilter] = {}

    def refresh(self, conn: Connection) -> FilterBank:
        rows = db.rows(conn, f"{FILTERS} WHERE f.active ORDER BY f.id")
        keyed = {(row["id"], row["version"], *row["programids"]): row for row in rows}
        self._known = {
            key: self._known.get(key) or with_pipeline(conn, row, row["version"]) for key, row in keyed.items()
        }
        return FilterBank(self._known.values())
