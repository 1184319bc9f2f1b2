"""Closing nights: stack, compress, back up, report, then apply retention. Every step is safe to repeat."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta
from functools import partial

import psycopg

from scheduler.operations import alarms
from scheduler.operations.backup import Backup
from scheduler.operations.compression import compress_difference
from scheduler.operations.outcomes import Outcome, attempt, failures, some
from scheduler.operations.reports import NightReport
from scheduler.operations.retention import Retention
from scheduler.operations.settings import backup_folder, check, night_settings
from scheduler.operations.vault import Vault, sweep
from skydiff import db
from skydiff.cameras.nights import night_of
from skydiff.cameras.profile import site_profile
from skydiff.cli import default_threads
from skydiff.console import progress
from skydiff.db.writing import as_json
from skydiff.errors import InputError, SkydiffError
from skydiff.plots.nights import load
from skydiff.plots.units import counted, size
from skydiff.site import Site

MAX_THREADS = 4
AGAIN = "put it right and run `skydiff night close` again"
NIGHTS = """
    SELECT night, f.fingerprint, (c.ok AND c.fingerprint = f.fingerprint) IS NOT TRUE AS is_due FROM (
        SELECT night, md5(string_agg(concat_ws(' ', id, state, finished_at), ',' ORDER BY id)) AS fingerprint
        FROM frames GROUP BY night
        UNION ALL SELECT %(watched)s, '' WHERE %(watched)s::date NOT IN (SELECT night FROM frames)) f
    LEFT JOIN night_closings c USING (night) WHERE night IS NOT NULL ORDER BY night"""
RECORD = """
    INSERT INTO night_closings AS c (night, fingerprint, ok, steps) VALUES (%s, %s, %s, %s)
    ON CONFLICT (night) DO UPDATE
    SET fingerprint = excluded.fingerprint, ok = excluded.ok, steps = excluded.steps, closed_at = now(),
        expired = CASE WHEN c.fingerprint = excluded.fingerprint THEN c.expired ELSE '{}' END"""


def close(site: Site, night: date | None = None) -> Iterator[Outcome]:
    """Close one night, or all that have ended and are new, changed or were not closed well. Failure is an alarm."""
    check(site)
    failed: list[str] = []
    try:
        with db.connect(site) as conn:
            if not db.value(conn, "SELECT pg_try_advisory_lock(hashtext('skydiff night close'))"):
                yield Outcome("close", "skipped", "another `skydiff night close` is at work on this site")
                return
            for outcome in _close(site, conn, night):
                failed += [f"{each.name}: {each.detail}" for each in failures([outcome])]
                yield outcome
    except InputError:
        raise
    except (SkydiffError, psycopg.OperationalError) as error:
        failed.append(" ".join(str(error).split()))
        yield Outcome("close", "failed", failed[-1], AGAIN)
    for channel in alarms.channels(site).values() if failed else ():
        yield from attempt("alarm", partial(_sound, channel, f"Closing the night failed. {some(failed)}"))


def _sound(channel: alarms.Channel, message: str) -> Outcome:
    channel("close_failed", "raised", message)
    return Outcome("alarm", "ok", "the operator has been told")


def _watched(site: Site, conn: psycopg.Connection, night: date) -> date | None:
    """The night, if a scheduler ran in it: one that was clouded out has its report too."""
    (times,) = conn.execute("SELECT started_at, heartbeat_at FROM scheduler_state")
    if not all(times):
        return None
    first, last = (night_of(time, site_profile(site)) for time in times)
    return night if first <= night <= last else None


def _close(site: Site, conn: psycopg.Connection, chosen: date | None) -> Iterator[Outcome]:
    tonight = night_of(datetime.now(UTC), site_profile(site))
    known = db.rows(conn, NIGHTS, {"watched": _watched(site, conn, tonight - timedelta(days=1))})
    wanted = [row for row in known if (row["night"] == chosen if chosen else row["is_due"] and row["night"] != tonight)]
    if chosen and not wanted:
        raise InputError(f"the night of {chosen} has no frames")
    if not wanted:
        is_open = any(row["night"] == tonight and row["is_due"] for row in known)
        hint = f"; {tonight} lasts until noon (`--night tonight` closes it now)" if is_open else ""
        yield Outcome("close", "skipped", f"no night is waiting to be closed{hint}")
    steps: list[Outcome] = []
    for night in (row["night"] for row in wanted):
        for name, step in (("frames", _frames), ("stack", _stack), ("compress", _compress)):
            done = attempt(name, partial(step, site, conn, night), AGAIN, night=str(night))
            steps += done
            yield from done

    folder, backup = backup_folder(site), None
    done = [Outcome("backup", "skipped", "[night] backup_folder is empty")]
    if folder:
        backup = Backup(site, Vault(folder), {str(row["night"]) for row in wanted})
        done = attempt("backup", partial(backup.run, conn), AGAIN)
    steps += done
    yield from done

    for row in wanted:
        own = [step for step in steps if step.night in (None, str(row["night"]))]
        done = attempt("report", partial(_report, site, conn, row, own), AGAIN, night=str(row["night"]))
        own += done
        conn.execute(RECORD, [row["night"], row["fingerprint"], not failures(own), as_json(list(map(asdict, own)))])
        yield from done

    if not night_settings(site).retention_days:
        yield Outcome("retention", "skipped", "off: everything is kept")
    elif backup and backup.snapshot:
        yield from Retention(site, conn, backup.vault, backup.snapshot).apply(tonight)
    else:
        yield Outcome("retention", "warning", "nothing is removed without a verified backup")


def _frames(site: Site, conn: psycopg.Connection, night: date) -> Iterator[Outcome]:
    query = "SELECT count(*) FROM frames WHERE night = %s AND state IN ('queued', 'running')"
    if unfinished := db.value(conn, query, [night]):
        remedy = "once they are done, the next `skydiff night close` takes them in"
        yield Outcome("frames", "warning", f"{unfinished:,} still queued or running", remedy)


def _stack(site: Site, conn: psycopg.Connection, night: date) -> Outcome:
    if not night_settings(site).stack:
        return Outcome("stack", "skipped", "[night] stack is off")
    from skydiff.ensembles.building import stack_night

    stacks = stack_night(site, night)
    made = sum(row["state"] in ("done", "partial") for row in stacks)
    if troubles := [f"{row['group']} ({row['reason'] or row['state']})" for row in stacks if row["state"] != "done"]:
        return Outcome("stack", "warning", f"{made} of {len(stacks)} made; {some(troubles)}", "see `skydiff ensembles`")
    return Outcome("stack", "ok", counted(made, "stack") if made else "no field has enough visits")


def _compress(site: Site, conn: psycopg.Connection, night: date) -> Iterator[Outcome]:
    if (how := night_settings(site).compression) == "none":
        yield Outcome("compress", "skipped", "[night] compression is off")
        return
    query = "SELECT DISTINCT difference_path FROM subtractions WHERE night = %s AND difference_path IS NOT NULL"
    paths = [path for (name,) in conn.execute(query, [night]) if (path := site.root / name).exists()]
    for folder in {path.parent for path in paths}:
        sweep(folder, older_than_s=3600)  # a job may be writing a newer one
    before, changed, unreadable = sum(path.stat().st_size for path in paths), 0, []
    pool = ThreadPoolExecutor(default_threads(MAX_THREADS))
    try:
        for work in progress(
            [pool.submit(compress_difference, p, rounded=how == "rounded") for p in paths], "Compressing"
        ):
            try:
                changed += work.result()
            except SkydiffError as error:
                unreadable.append(error)
    finally:
        pool.shutdown(cancel_futures=True)
    after = sum(path.stat().st_size for path in paths)
    saving = f", {how}, from {size(before)} to {size(after)}" if changed else ""
    yield Outcome("compress", "ok", f"{changed:,} of {counted(len(paths), 'difference')}{saving}")
    if unreadable:
        yield Outcome("compress", "warning", some(unreadable), "`skydiff retry --all --frame ID` makes one again")


def _report(site: Site, conn: psycopg.Connection, row: dict, steps: list[Outcome]) -> Iterator[Outcome]:
    night = row["night"]
    conn.execute(RECORD, [night, row["fingerprint"], False, as_json(list(map(asdict, steps)))])
    report = NightReport(site, load(conn, night))
    yield Outcome("report", "ok", str(report.write()))
    key = f"{row['fingerprint']} {len(failures(steps))}"
    yield from attempt("mail", partial(_mail, site, conn, report, key), AGAIN)


def _mail(site: Site, conn: psycopg.Connection, report: NightReport, key: str) -> Outcome:
    """A report is mailed once, and again only if the night or the outcome of closing it has changed."""
    night, to = report.facts["night"], night_settings(site).mail_to
    mailed = db.value(conn, "SELECT mailed FROM night_closings WHERE night = %s", [night])
    if not to or mailed == key:
        return Outcome("mail", "skipped", "sent before" if to else "[night] mail_to is empty")
    refused = report.mail(update=bool(mailed))
    conn.execute("UPDATE night_closings SET mailed = %s WHERE night = %s", [key, night])
    if refused:
        return Outcome("mail", "warning", f"the server refused {some(refused)}", "correct [night] mail_to")
    return Outcome("mail", "ok", f"sent to {to if isinstance(to, str) else ', '.join(to)}")
