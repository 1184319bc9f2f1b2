"""Reading a backup: checking it, making a new site of it, and putting back lost files."""

import json
import re
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pipeline.new_site import relocate_slurm_files
from scheduler.operations import dumps
from scheduler.operations.backup import named_files
from scheduler.operations.outcomes import Outcome, attempt, some
from scheduler.operations.vault import Entry, Snapshot, Vault, copy_verified
from skydiff import db
from skydiff.console import progress
from skydiff.db.cluster import Cluster
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.plots.units import counted, size
from skydiff.site import SETTINGS_FILE, Site

UNFINISHED = ".restoring"
_STRING = re.compile(r'"{3}.*?"{3}|\'{3}.*?\'{3}|"(?:[^"\\\n]|\\.)*"|\'[^\'\n]*\'', re.DOTALL)


def verify(vault: Vault, snapshot: Snapshot) -> Iterator[Outcome]:
    """A damaged copy is renamed, which makes the next backup copy its file again."""
    entries = list(snapshot.entries())
    bad = [(name, entry) for name, entry in progress(entries, "Verifying") if not vault.verifies(name, entry)]
    for pair in bad:
        with suppress(OSError):
            vault.path(*pair).rename(f"{vault.path(*pair)}.bad")
    if bad:
        remedy = "check that disk; `skydiff night close` copies again what the site still has"
        yield Outcome("checksums", "failed", f"damaged or missing: {some([name for name, _ in bad])}", remedy)
    else:
        total = size(sum(entry.size for _, entry in entries))
        yield Outcome("checksums", "ok", f"{counted(len(entries), 'file')} ({total}) of snapshot {snapshot.name}")

    def rehearse() -> Outcome:
        with tempfile.TemporaryDirectory(prefix="skydiff-") as folder:
            Path(folder).chmod(0o711)
            rows = dumps.rehearse(vault, snapshot, sorted(snapshot.cutouts)[-1:], Path(folder, "database"))
        return Outcome("test restore", "ok", f"{counted(rows, 'row')} came back in a scratch database")

    yield from attempt("test restore", rehearse)


def with_database(text: str, url: str) -> str:
    """A settings file with only its database changed. A restored site must never use the original's."""
    tables = tomllib.loads(text)
    if tables.get("database", {}).get("url", "") == url:
        return text
    wanted, literal = tables | {"database": {"url": url}}, json.dumps(url, ensure_ascii=False)
    edits = [f"{text}\n{table}url = {literal}\n" for table in ("[database]\n", "")]
    edits += [f"{text[: at.end()]}url = {literal}\n{text[at.end() :]}" for at in re.finditer(r"database.*\].*\n", text)]
    for at in re.finditer("[\"']", text):
        if string := _STRING.match(text, at.start()):
            edits.append(text[: at.start()] + literal + text[string.end() :])
    for edit in edits:
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edit) == wanted:
                return edit
    raise SkydiffError(f"cannot set [database] url in the backup's {SETTINGS_FILE}")


def _copy_out(vault: Vault, files: dict[str, Entry], root: Path) -> Outcome:
    """One damaged file does not cost the others."""
    bad = []
    for name, entry in progress(list(files.items()), "Restoring"):
        try:
            copy_verified(vault.path(name, entry), root / name, entry)
        except SkydiffError, OSError:
            if vault.verifies(name, entry):
                raise
            bad.append(name)
    done = f"{counted(len(files) - len(bad), 'file')} restored to {root}, each verified by checksum"
    return (
        Outcome("files", "failed", f"damaged or missing in the backup: {some(bad)}; {done}")
        if bad
        else Outcome("files", "ok", done)
    )


def _check_empty(url: str) -> None:
    try:
        conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise InputError("--database-url is not a PostgreSQL URL such as postgresql://user@host/name") from None
    with psycopg.connect(url) as conn:
        if db.value(conn, "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()"):
            raise InputError("the database of --database-url has tables: give an empty one")


def new_site(vault: Vault, snapshot: Snapshot, root: Path, *, url: str = "") -> Iterator[Outcome]:
    """The settings come last, so a restore that was cut short is no site, and can be run again."""
    if root.is_dir() and any(root.iterdir()) and not (root / UNFINISHED).exists():
        raise InputError(f"{root} is not empty: restore into a new folder, so that nothing is overwritten")
    if url:
        _check_empty(url)
    files = dict(snapshot.files)
    settings = files.pop(SETTINGS_FILE)
    if not vault.verifies(SETTINGS_FILE, settings):
        raise SkydiffError(f"{vault.path(SETTINGS_FILE, settings)} is damaged or missing: choose another --snapshot")
    text = with_database(vault.path(SETTINGS_FILE, settings).read_text(encoding="utf-8-sig"), url)
    make_folder(root / "landing")
    (root / UNFINISHED).touch()
    yield _copy_out(vault, files, root)
    if changed := relocate_slurm_files(Site(root)):
        yield Outcome("slurm/", "ok", f"put this site's paths in {some(changed)}; install them as each says")

    address = url
    if not url:
        cluster = Cluster(root / "database")
        dumps.discard(cluster)
        cluster.start()
        address = cluster.address
    with psycopg.connect(address, autocommit=True) as conn:
        rows = dumps.load(conn, address, vault, snapshot)
        yield Outcome("database", "ok", f"{counted(rows, 'row')} of snapshot {snapshot.name}")
        for night, part in snapshot.cutouts.items():
            yield from attempt("cutouts", partial(_cutouts, conn, vault, night, part), night=night)
        conn.execute("UPDATE scheduler_state SET stopped_at = now() WHERE stopped_at IS NULL; ANALYZE")
    with atomic_path(root / SETTINGS_FILE) as written:
        written.chmod(vault.path(SETTINGS_FILE, settings).stat().st_mode & (0o700 if url else 0o777))
        written.write_text(text, encoding="utf-8")
        (root / UNFINISHED).unlink()


def _cutouts(conn: psycopg.Connection, vault: Vault, night: str, part: dumps.Cutouts) -> Outcome:
    dumps.load_cutouts(conn, vault, night, part)
    return Outcome("cutouts", "ok", f"{part.rows:,} restored")


def missing_files(vault: Vault, snapshot: Snapshot, site: Site) -> Iterator[Outcome]:
    with db.connect(site) as conn:
        if str(db.value(conn, "SELECT id FROM site_identity")) != snapshot.identity:
            raise InputError(f"{vault.folder} is the backup of another database: restore all of it with --to")
        absent = [name for name in named_files(conn) if not (site.root / name).exists()]
    yield _copy_out(vault, {name: snapshot.files[name] for name in absent if name in snapshot.files}, site.root)
    if lost := [name for name in absent if name not in snapshot.files]:
        yield Outcome("files", "failed", f"not in snapshot {snapshot.name}: {some(lost)}")
