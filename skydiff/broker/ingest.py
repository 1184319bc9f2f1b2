"""The first step: read messages, drop duplicates, add each alert to its object, cross-match and store."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
from psycopg import Connection, errors

from skydiff.alerts.photometry import band_of, programid_of, without_nulls
from skydiff.alerts.reading import Message, Readable, Unreadable, read_message
from skydiff.alerts.schemas import SchemaStore
from skydiff.alerts.surveys import Packet
from skydiff.alerts.transcode import RecordReader
from skydiff.broker import crashes, queues
from skydiff.broker.alert import merge_points
from skydiff.broker.crossmatch import cross_match
from skydiff.broker.failures import Failure, describe, isolate
from skydiff.broker.step import Outcome, Step, keys_of
from skydiff.catalogs.context import Context
from skydiff.errors import InputError
from skydiff.site import Site

MAX_BATCH_BYTES = 20 << 20  # of messages; with more, each batch's memory comes fresh from the system, which is slower
ALERT_COLUMNS = {
    "id": "int8", "survey": "text", "candid": "int8", "object_id": "text", "jd": "float8", "ra": "float8",
    "dec": "float8", "band": "text", "magpsf": "float8", "programid": "int4", "body": "bytea",
}  # fmt: skip
OBJECT_COLUMNS = {
    "survey": "text", "object_id": "text", "ra": "float8", "dec": "float8", "first_jd": "float8", "last_jd": "float8",
    "alerts": "int4", "history": "bytea", "forced": "bytea",
}  # fmt: skip
CUTOUT_COLUMNS = {"alert_id": "int8", "science": "bytea", "template": "bytea", "difference": "bytea"}

pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder().decode


def _copy(conn: Connection, table: str, columns: dict[str, str], rows: Iterable[Sequence[Any]]) -> None:
    names = ", ".join(f'"{name}"' for name in columns)
    with conn.cursor() as cursor, cursor.copy(f"COPY {table} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(list(columns.values()))
        for row in rows:
            copy.write_row(row)


def _new_packets(conn: Connection, survey: str, packets: Sequence[Packet]) -> list[Packet]:
    known = conn.execute(
        "SELECT candid FROM broker_alerts WHERE survey = %s AND candid = ANY (%b::bigint[])",
        [survey, [packet.candid for packet in packets]],
        prepare=False,
    )
    seen = {candid for (candid,) in known.fetchall()}
    new = []
    for packet in packets:
        if packet.candid not in seen:
            seen.add(packet.candid)
            new.append(packet)
    return new


def _object_row(packets: list[Packet], stored: tuple[Any, ...] | None) -> tuple[Any, ...]:
    """The row of broker_objects after these alerts."""
    history = [without_nulls(packet.candidate) for packet in packets]
    history += chain.from_iterable(packet.history for packet in packets)
    forced = list(chain.from_iterable(packet.forced for packet in packets))
    seen = [(packet.candidate["jd"], packet.candidate["ra"], packet.candidate["dec"]) for packet in packets]
    first_jd, count = min(seen)[0], len(packets)
    if stored:
        ra, dec, stored_first_jd, last_jd, stored_count, stored_history, stored_forced = stored
        seen.append((last_jd, ra, dec))
        first_jd, count = min(first_jd, stored_first_jd), count + stored_count
        history, forced = unpack(stored_history) + history, unpack(stored_forced) + forced
    last_jd, ra, dec = max(seen)
    key = packets[0].survey, packets[0].object_id
    return *key, ra, dec, first_jd, last_jd, count, pack(merge_points(history)), pack(merge_points(forced))


def _update_objects(conn: Connection, survey: str, packets: Sequence[Packet]) -> None:
    """Objects are locked and made in the order of their ids, so workers that meet wait for each other."""
    groups = defaultdict(list)
    for packet in packets:
        groups[packet.object_id].append(packet)
    locked = conn.execute(
        """SELECT object_id, ra, "dec", first_jd, last_jd, alerts, history, forced FROM broker_objects
           WHERE survey = %s AND object_id = ANY (%b::text[]) ORDER BY object_id FOR UPDATE""",
        [survey, list(groups)],
        binary=True,
        prepare=False,
    )
    stored = {row[0]: row[1:] for row in locked.fetchall()}
    if stored:
        # They are written again by the same COPY as the new ones.
        conn.execute(
            "DELETE FROM broker_objects WHERE survey = %s AND object_id = ANY (%b::text[])",
            [survey, list(stored)],
            prepare=False,
        )
    rows = (_object_row(groups[name], stored.get(name)) for name in sorted(groups))
    _copy(conn, "broker_objects", OBJECT_COLUMNS, rows)


class Ingest(Step):
    """Stores the messages that it is given, and takes the site's own alerts from their queue."""

    name = "ingest"
    source = queues.INGEST
    target = queues.ENRICH

    def __init__(self, site: Site, worker: str, *, schema_folders: Sequence[Path] = ()) -> None:
        super().__init__(site, worker)
        folders = [*schema_folders, *(site.root / folder for folder in self.settings.schemas)]
        for folder in folders:
            if not folder.is_dir():
                raise InputError(f"{folder}: no such folder of schemas")
        self.schemas = SchemaStore(site.root / "schemas", folders=folders, registry=self.settings.schema_registry)
        self.context = Context(site)

    def warm_up(self) -> None:
        RecordReader("long").read(b"\0")
        self.context.lookup(0.0, 0.0, math.nan)

    def run_batch(self, conn: Connection) -> int:
        with conn.transaction():
            candids = keys_of(self.source.take(conn, self.room(conn)))
            if candids:
                query = "SELECT candid, packet FROM alerts WHERE candid = ANY (%b::bigint[]) ORDER BY candid"
                rows = conn.execute(query, [candids], binary=True).fetchall()
                messages = [Message(f"the site's alert {candid}", packet) for candid, packet in rows]
                self.store_watched(conn, messages)
        return len(candids)

    def store_watched(self, conn: Connection, messages: Sequence[Message]) -> None:
        """`store`, for messages that would come back after a crash. One that keeps killing the worker is set aside."""
        source = attrgetter("source")
        _, fatal = self.crashes.attempt(messages, source, partial(self.store, conn), size=self.settings.batch_size)
        if fatal:
            outcome = Outcome()
            for message in fatal:
                outcome.fail(Failure(self.name, "crashed", crashes.DETAIL, **message._asdict()))
            with conn.transaction():
                self.record(conn, outcome, time.monotonic())
        self.crashes.forget(map(source, messages))

    def store(
        self, conn: Connection, messages: Iterable[Message], *, between: Callable[[], None] | None = None
    ) -> Outcome:
        """Store or set aside every alert of the messages, calling `between` after each batch. Doing it again stores
        nothing twice. The failures come back without their bytes, which may add up to a whole night's."""
        total = Outcome()
        started = time.monotonic()
        for batch in batched(self._read(messages), self.settings.batch_size, strict=False):
            while True:
                try:
                    total.add(self._store_batch(conn, batch, started))
                    break
                except errors.UniqueViolation, errors.DeadlockDetected:
                    continue  # another worker got to one of these alerts or objects first, and has committed
            del batch
            if between:
                between()
            started = time.monotonic()
        return total

    def _read(self, messages: Iterable[Message]) -> Iterator[tuple[str, Readable | Unreadable]]:
        return ((source, part) for source, payload in messages for part in read_message(payload, self.schemas))

    def _store_batch(
        self, conn: Connection, batch: Sequence[tuple[str, Readable | Unreadable]], started: float
    ) -> Outcome:
        outcome = Outcome()
        surveys = defaultdict(list)
        for source, part in batch:
            if isinstance(part, Readable):
                surveys[part.packet.survey].append((source, part))
            else:
                outcome.fail(
                    Failure(self.name, part.error.reason, str(part.error), source=source, payload=part.payload)
                )
        with conn.transaction():
            for survey in sorted(surveys):
                done, failed = isolate(
                    conn, surveys[survey], lambda some: self._insert(conn, [p.packet for _, p in some])
                )
                for stored in done:
                    outcome.add(stored)
                for (source, part), error in failed:
                    outcome.fail(Failure(self.name, "error", describe(error), source=source, payload=part.payload()))
            queues.ENRICH.put(conn, outcome.stored)
            self.record(conn, outcome, started)
        outcome.failures = [failure._replace(payload=None) for failure in outcome.failures]
        return outcome

    def _insert(self, conn: Connection, offered: list[Packet]) -> Outcome:
        survey = offered[0].survey
        packets = _new_packets(conn, survey, offered)
        outcome = Outcome()
        outcome.count("stored", number=len(packets))
        outcome.count("duplicate", number=len(offered) - len(packets))
        if not packets:
            return outcome
        _update_objects(conn, survey, packets)
        matches = cross_match(self.context, packets)
        query = "SELECT nextval('broker_alerts_id_seq') FROM generate_series(1, %s)"
        outcome.stored = [id_ for (id_,) in conn.execute(query, [len(packets)]).fetchall()]
        numbered = list(zip(outcome.stored, packets, matches, strict=True))
        _copy(conn, "broker_alerts", ALERT_COLUMNS, (_alert_row(*each) for each in numbered))
        _copy(conn, "broker_cutouts", CUTOUT_COLUMNS, ((id_, *p.cutouts) for id_, p, _ in numbered if any(p.cutouts)))
        return outcome


def _alert_row(id_: int, packet: Packet, known: tuple[dict[str, Any], dict[str, Any]]) -> tuple[Any, ...]:
    c, (matches, context) = packet.candidate, known
    return (
        id_, packet.survey, packet.candid, packet.object_id, c["jd"], c["ra"], c["dec"], band_of(c), c.get("magpsf"),
        programid_of(c), pack([c, matches, packet.extra | {"context": context}]),
    )  # fmt: skip
