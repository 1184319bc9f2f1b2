"""Rules: checking, storing, exporting and applying them."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import psycopg
from msgspec import Meta

from skydiff import db
from skydiff.db.writing import insert
from skydiff.ensembles.running import Row, check_pipeline
from skydiff.errors import InputError
from skydiff.site import convert, read_toml, suggestion

FORMAT_VERSION = 1
MAX_SQL_CHARACTERS = 100_000

type Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    sql: Annotated[str, Meta(max_length=MAX_SQL_CHARACTERS)]
    pipelines: Annotated[tuple[str, ...], Meta(min_length=1)]
    camera: str | None = None
    active: bool = True
    of_ensembles: bool = False
    min_inputs: Count = 2
    max_inputs: Count | None = None
    every_days: Annotated[float, Meta(ge=0)] = 0.0
    stage: Annotated[int, Meta(ge=0, le=1_000_000)] = 100
    time_limit_s: Annotated[float, Meta(ge=0.01, le=3600)] = 30.0
    comment: str = ""
    author: str = ""


def list_rules(conn: psycopg.Connection) -> dict[int, Rule]:
    found = db.rows(
        conn,
        """SELECT r.*, ARRAY(SELECT pipeline FROM ensemble_rule_pipelines WHERE rule_id = r.id ORDER BY 1) AS pipelines
           FROM ensemble_rules r ORDER BY stage, id""",
    )
    return {row["id"]: Rule(**{key: row[key] for key in Rule.__struct_fields__}) for row in found}


def choose_rules(conn: psycopg.Connection, wanted: Sequence[str]) -> dict[int, Rule]:
    """Rules by id or name, alone or separated by commas."""
    rules = list_rules(conn)
    known = {rule.name.lower(): key for key, rule in rules.items()}
    chosen = set()
    for word in filter(None, re.split(r"[,\s]+", " ".join(wanted).lower())):
        key = known.get(word) or next((key for key in rules if str(key) == word), None)
        if key is None:
            raise InputError(f"no rule '{word}'{suggestion(word, known)}")
        chosen.add(key)
    return {key: rule for key, rule in rules.items() if key in chosen}


@contextmanager
def _running(conn: psycopg.Connection, rule: Rule) -> Iterator[None]:
    """A transaction under the rule's time limit, in which the database's complaints name the rule."""
    try:
        with conn.transaction():
            conn.execute("SELECT set_config('statement_timeout', %s, true)", [f"{rule.time_limit_s * 1000:.0f}"])
            yield
    except psycopg.errors.QueryCanceled as error:
        raise InputError(f"rule '{rule.name}': its SQL ran past its time limit of {rule.time_limit_s:g} s") from error
    except psycopg.DatabaseError as error:
        if conn.broken:
            raise
        hint = f" ({error.diag.message_hint})" if error.diag.message_hint else ""
        cause = " ".join(f"{error.diag.message_primary or error}{hint}".split())
        raise InputError(f"rule '{rule.name}': {cause}") from error


def save_rule(conn: psycopg.Connection, rule: Rule, *, rule_id: int | None = None) -> int:
    """Add a rule, or replace the one with `rule_id`. Its SQL is tried first."""
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", rule.name):
        raise InputError(f"rule '{rule.name}': a name is a letter, then up to 99 letters, digits, '.', '_' or '-'")
    if rule.max_inputs is not None and rule.max_inputs < rule.min_inputs:
        raise InputError(f"rule '{rule.name}': max_inputs, {rule.max_inputs}, is below min_inputs, {rule.min_inputs}")
    for key, other in list_rules(conn).items():
        if other.name.lower() == rule.name.lower() and key != rule_id:
            raise InputError(f"rule '{rule.name}' exists already; `skydiff ensembles edit` changes it")
    for pipeline in rule.pipelines:
        check_pipeline(pipeline)
    row = {key: value for key, value in msgspec.structs.asdict(rule).items() if key != "pipelines"}
    with _running(conn, rule):
        if rule_id is None:
            rule_id = insert(conn, "ensemble_rules", {"name": rule.name, "sql": rule.sql})
        # Not through `update`, to which an infinite every_days would be null.
        changes = ", ".join(f"{key} = %({key})s" for key in row)
        conn.execute(f"UPDATE ensemble_rules SET {changes} WHERE id = %(id)s", row | {"id": rule_id})
        conn.execute("DELETE FROM ensemble_rule_pipelines WHERE rule_id = %s", [rule_id])
        conn.execute(
            "INSERT INTO ensemble_rule_pipelines SELECT DISTINCT %s::int, unnest(%s::text[])",
            [rule_id, list(rule.pipelines)],
        )
        if rule.active:
            conn.execute("SELECT gather_inputs(r) FROM ensemble_rules r WHERE id = %s", [rule_id])
    return rule_id


def _outcomes(conn: psycopg.Connection, rule: Rule, call: str, arguments: list[Any]) -> list[Row]:
    with _running(conn, rule):
        return db.rows(
            conn,
            f"""SELECT ensemble_id AS id, %s AS rule, pipeline, camera, group_key AS "group",
                       cardinality(inputs) AS inputs, version, outcome FROM {call}""",
            [rule.name, *arguments],
        )


def create(
    conn: psycopg.Connection,
    rule_id: int,
    rule: Rule,
    *,
    test: bool = False,
    force: bool = False,
    groups: Sequence[str] | None = None,
) -> list[Row]:
    """Apply a rule, and return what became of each group."""
    arguments = [rule_id, test, force, None if groups is None else list(groups)]
    with conn.transaction():
        rows = _outcomes(conn, rule, "create_ensembles(%s::int, %s, %s, %s::text[])", arguments)
        if force and not test:
            conn.execute("UPDATE ensembles SET forced = true WHERE id = ANY (%s::bigint[])", [[r["id"] for r in rows]])
    return rows


def link(conn: psycopg.Connection, rule_id: int, rule: Rule, ensemble_ids: Sequence[int]) -> list[Row]:
    """Make an ensemble of existing ones for each of a rule's pipelines, without running the rule's SQL."""
    if not rule.of_ensembles:
        raise InputError(f"rule '{rule.name}' groups frames; linking needs one added with --of-ensembles")
    return _outcomes(conn, rule, "link_ensembles(%s::int, %s::bigint[])", [rule_id, sorted(set(ensemble_ids))])


def _toml(value: Any) -> str:
    if isinstance(value, str) and "\n" in value and "'''" not in value and value.replace("\n", "").isprintable():
        return f"'''\n{value}'''"
    return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def export_rules(rules: Sequence[Rule]) -> str:
    """The rules as TOML that `read_rules` takes back."""
    blocks = [f"version = {FORMAT_VERSION}\n"]
    for rule in rules:
        fields = sorted(msgspec.structs.asdict(rule).items(), key=lambda item: item[0] == "sql")
        blocks.append("[[rule]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in fields if value is not None))
    return "\n".join(blocks)


def read_rules(path: Path) -> list[Rule]:
    tables = read_toml(path)
    if tables.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: rules of version {tables['version']} need another release of skydiff")
    if not isinstance(found := tables.get("rule"), list):
        raise InputError(f"{path}: has no [[rule]] table")
    return [convert(table, Rule, f"{path}, rule {number}") for number, table in enumerate(found, 1)]
