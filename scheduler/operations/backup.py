"""Backing up a site: its database at one moment, then every file that is new or has changed."""

import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psycopg

from pipeline.checksums import checksum
from scheduler.operations import dumps
from scheduler.operations.outcomes import Outcome, some
from scheduler.operations.settings import night_settings
from scheduler.operations.status import night_bytes
from scheduler.operations.vault import Entry, Snapshot, Vault, copy_verified, cutouts_name, new_name, sweep
from skydiff import __version__, db
from skydiff.console import progress
from skydiff.db.cluster import program
from skydiff.errors import SkydiffError
from skydiff.plots.units import counted, size
from skydiff.site import SETTINGS_FILE, Site

LEFT_OUT = ("database", "cache", "landing", "logs")
# A backup on the site's own disk stops before it leaves less than this beyond what the next night needs.
RESERVE_BYTES = 2 * 10**9
NAMED_FILES = """
    SELECT path, checksum FROM frames WHERE NOT starts_with(path, 'landing/')
    UNION ALL SELECT difference_path, NULL FROM subtractions WHERE difference_path IS NOT NULL
    UNION ALL SELECT path, NULL FROM calibrations
    UNION ALL SELECT path, NULL FROM reference_images"""


def named_files(conn: psycopg.Connection) -> dict[str, str | None]:
    """The files that the database refers to, with the checksums of the raw frames."""
    return dict(conn.execute(NAMED_FILES).fetchall())


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def site_files(site: Site, vault: Vault) -> Iterator[str]:
    """Links to other disks are followed. Backups, this one or another, are not backed up."""
    seen = {str(vault.folder), *(os.path.realpath(site.root / name) for name in LEFT_OUT)}
    for top, folders, names in os.walk(site.root, onerror=_raise, followlinks=True):
        folder = Path(top)
        if (real := str(folder.resolve())) in seen or sorted(folders) == ["files", "snapshots"]:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: ((folder / name).is_symlink(), name))
        for name in sorted(names):
            if not (name.startswith(".") and name.endswith((".partial", ".lock"))) and (folder / name).is_file():
                yield str((folder / name).relative_to(site.root))


@dataclass
class Backup:
    """One run. `snapshot` is set only when all of it is on the backup's disk and verified."""

    site: Site
    vault: Vault
    nights: Collection[str]  # whose earlier copies are verified again
    snapshot: Snapshot | None = None
    _reserve_bytes: float = RESERVE_BYTES
    _swept: set[Path] = field(default_factory=set)
    _copied: list[int] = field(default_factory=list)

    def run(self, conn: psycopg.Connection) -> Iterator[Outcome]:
        self.vault.create()
        identity = str(db.value(conn, "SELECT id FROM site_identity"))
        earlier = self._earlier(identity)
        sound = {
            night: part
            for night, part in (earlier.cutouts if earlier else {}).items()
            if night not in self.nights or self.vault.verifies(cutouts_name(night), part.entry)
        }
        self._reserve_bytes = RESERVE_BYTES + night_bytes(conn)
        self._check_room(0)
        with conn.transaction():
            conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            dump, rows = dumps.dump(conn, db.conninfo(self.site), self.vault)
            cutouts, named = dumps.dump_cutouts(conn, self.vault, sound), named_files(conn)
        try:
            files, warnings = self._copy_files(earlier.files if earlier else {}, named)
            snapshot = Snapshot(
                name=new_name(), version=__version__, site=str(self.site.root), identity=identity,
                rows=rows, dump=dump, cutouts=cutouts, files=files,
            )  # fmt: skip
            rehearsal = self._rehearse(snapshot, [night for night in cutouts if cutouts[night] != sound.get(night)])
        except BaseException:
            if not earlier or dump != earlier.dump:
                self.vault.path(dumps.DUMP, dump).unlink()
            raise
        self.vault.commit(snapshot)
        self.snapshot = snapshot
        copied = f"{counted(len(self._copied), 'new file')} ({size(sum(self._copied))}) of {len(files):,}"
        yield Outcome("backup", "ok", f"{copied} and the database, verified by checksum, in {self.vault.folder}")
        yield from (*warnings, rehearsal)
        self.vault.prune(night_settings(self.site).snapshots)

    def _earlier(self, identity: str) -> Snapshot | None:
        """The last snapshot. A database that was lost and made anew must not push the real one out."""
        if not self.vault.names():
            return None
        earlier = self.vault.snapshot()
        if earlier.identity != identity:
            raise SkydiffError(
                f"{self.vault.folder} is the backup of another database, of {earlier.site}: "
                "restore it with `skydiff night restore`, or set another [night] backup_folder"
            )
        if Path(earlier.site).resolve() != self.site.root and Path(earlier.site, SETTINGS_FILE).exists():
            raise SkydiffError(
                f"{self.vault.folder} is the backup of {earlier.site}, which still exists: "
                "move that site away, or set another [night] backup_folder"
            )
        return earlier

    def _check_room(self, n_bytes: int) -> None:
        free = shutil.disk_usage(self.vault.folder).free
        if self.vault.folder.stat().st_dev == self.site.root.stat().st_dev and free - n_bytes < self._reserve_bytes:
            raise SkydiffError(
                f"the backup would leave too little of the site's own disk for the next night ({size(free)} free): "
                "set [night] backup_folder to another disk"
            )

    def _copy_files(
        self, earlier: dict[str, Entry], named: dict[str, str | None]
    ) -> tuple[dict[str, Entry], list[Outcome]]:
        files = {}
        for name in progress(list(site_files(self.site, self.vault)), "Backing up"):
            try:
                files[name] = self._keep(name, earlier.get(name))
            except FileNotFoundError:
                if (self.site.root / name).exists():
                    raise
        changed = [name for name, digest in named.items() if digest and name in files and files[name].sha256 != digest]
        absent = [name for name in named if name not in files]
        # What the site has lost or spoilt stays in the snapshot as it was.
        files |= {name: earlier[name] for name in (*changed, *absent) if name in earlier}
        troubles = (
            ("not as it arrived", changed, "move it away, then run `skydiff night restore --missing`"),
            ("only in the backup", [n for n in absent if n in files], "`skydiff night restore --missing` puts it back"),
            ("in neither the site nor the backup", [n for n in absent if n not in files], ""),
        )
        return files, [
            Outcome("backup", "warning", f"{what}: {some(names)}", fix) for what, names, fix in troubles if names
        ]

    def _keep(self, name: str, earlier: Entry | None) -> Entry:
        path = self.site.root / name
        facts = path.stat()
        if earlier and (earlier.size, earlier.mtime_ns) == (facts.st_size, facts.st_mtime_ns):
            again = any(part in self.nights for part in name.split("/")[1:2])
            if (self.vault.verifies if again else self.vault.has)(name, earlier):
                return earlier
        entry = Entry(checksum(path), facts.st_size, facts.st_mtime_ns)
        if not self.vault.verifies(name, entry):
            if (folder := self.vault.path(name, entry).parent) not in self._swept:
                self._swept.add(folder)
                sweep(folder)
            self._check_room(entry.size)
            copy_verified(path, self.vault.path(name, entry), entry)
        self._copied.append(entry.size)
        return entry

    def _rehearse(self, snapshot: Snapshot, nights: list[str]) -> Outcome:
        if not night_settings(self.site).test_restore:
            return Outcome("test restore", "skipped", "[night] test_restore is off")
        try:
            program("initdb")
        except SkydiffError:
            remedy = "install postgresql here, or set [night] test_restore = false"
            return Outcome("test restore", "warning", "this machine has no PostgreSQL server to restore into", remedy)
        rows = dumps.rehearse(self.vault, snapshot, nights, self.site.root / "cache" / "test-restore")
        return Outcome("test restore", "ok", f"{counted(rows, 'row')} came back in a scratch database")
