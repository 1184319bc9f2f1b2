"""A backup folder: copies that never change, named by their checksums, and snapshots that list them.

files/raw/2026-12-25/9f86d081884c7d65.frame.fits
snapshots/20261226T203000.123456Z.json
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Buffer, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

import msgspec

from pipeline.checksums import checksum
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import atomic_path

FORMAT = 1
DUMP = "database/skydiff.dump"
# Old versions of these go with the last snapshot that lists them. Nothing else is ever removed.
REPLACEABLE = (DUMP, "catalogs/", "reports/")


class Entry(msgspec.Struct, frozen=True, array_like=True):
    sha256: str
    size: int
    mtime_ns: int = 0


class Cutouts(msgspec.Struct, frozen=True):
    rows: int
    fingerprint: str
    entry: Entry


class Snapshot(msgspec.Struct, kw_only=True):
    """The whole site at one moment."""

    format: int = FORMAT
    name: str
    version: str
    site: str
    identity: str  # of the database
    rows: dict[str, int]  # of each table in the dump
    dump: Entry
    cutouts: dict[str, Cutouts]  # by night
    files: dict[str, Entry]  # by path within the site

    def entries(self) -> Iterator[tuple[str, Entry]]:
        yield DUMP, self.dump
        yield from ((cutouts_name(night), part.entry) for night, part in self.cutouts.items())
        yield from self.files.items()


def cutouts_name(night: object) -> str:
    return f"database/{night}/cutouts.copy"


def new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"


def digest_on_disk(path: Path) -> str:
    """The checksum of what the disk holds, and not of what memory remembers writing to it."""
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return checksum(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sweep(folder: Path, *, older_than_s: float = 0) -> None:
    """Remove the half-written files of a run that was killed."""
    for path in folder.glob(".*.partial"):
        with suppress(FileNotFoundError):
            if not older_than_s or time.time() - path.stat().st_mtime > older_than_s:
                path.unlink()


def copy_verified(source: Path, target: Path, entry: Entry) -> None:
    """`target` appears only with the entry's checksum."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)
        if digest_on_disk(partial) != entry.sha256:
            raise SkydiffError(f"{source}: its copy has the wrong checksum")
        with suppress(PermissionError):  # some network disks keep neither
            shutil.copymode(source, partial)
            os.utime(partial, ns=(entry.mtime_ns, entry.mtime_ns))
    _sync(target.parent)


@dataclass(frozen=True)
class Vault:
    folder: Path

    def create(self) -> None:
        """Only the last part of the path is made, so that a disk that is not mounted is noticed."""
        if not self.folder.parent.is_dir():
            raise SkydiffError(f"{self.folder.parent} is not there: is the backup's disk mounted?")
        for name in ("", "files", "snapshots"):
            (self.folder / name).mkdir(mode=0o700, exist_ok=True)

    def path(self, name: str, entry: Entry) -> Path:
        inner = PurePosixPath(name)
        return (
            self.folder / "files" / inner.parent / f"{entry.sha256[:16]}.{os.fsdecode(os.fsencode(inner.name)[-230:])}"
        )

    def has(self, name: str, entry: Entry) -> bool:
        """By its size alone."""
        path = self.path(name, entry)
        return path.is_file() and path.stat().st_size == entry.size

    def verifies(self, name: str, entry: Entry) -> bool:
        try:
            return digest_on_disk(self.path(name, entry)) == entry.sha256
        except OSError:
            return False

    def store(self, name: str, chunks: Iterable[Buffer]) -> Entry:
        """Keep what is not a file of the site."""
        folder, digest = self.folder / "files" / PurePosixPath(name).parent, hashlib.sha256()
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / ".stream.partial"
        try:
            with partial.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            entry = Entry(digest.hexdigest(), partial.stat().st_size)
            if digest_on_disk(partial) != entry.sha256:
                raise SkydiffError(f"{folder}: {name} read back with the wrong checksum")
            partial.replace(self.path(name, entry))
        finally:
            partial.unlink(missing_ok=True)
        _sync(folder)
        return entry

    def names(self) -> list[str]:
        """Of the snapshots, oldest first."""
        return sorted(path.stem for path in (self.folder / "snapshots").glob("[0-9]*.json"))

    def snapshot(self, name: str | None = None) -> Snapshot:
        if not (names := self.names()):
            raise InputError(f"{self.folder} holds no backup; `skydiff night close` makes one")
        name = Path(name).name.removesuffix(".json") if name else names[-1]
        if name not in names:
            raise InputError(f"{self.folder} has no snapshot '{name}'; it has {', '.join(names[-10:])}")
        path = self.folder / "snapshots" / f"{name}.json"
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"{path}: has format {fields['format']}, and needs a newer skydiff")
            snapshot = msgspec.convert(fields, Snapshot)
            for inner, entry in snapshot.entries():
                if inner.startswith("/") or ".." in inner.split("/") or not entry.sha256.isalnum():
                    raise ValueError(f"{inner} is outside the site")
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise SkydiffError(f"{path} is damaged ({error}): move it away, and the one before is used") from error
        return snapshot

    def commit(self, snapshot: Snapshot) -> None:
        path = self.folder / "snapshots" / f"{snapshot.name}.json"
        with atomic_path(path) as partial:
            partial.write_text(json.dumps(msgspec.to_builtins(snapshot), separators=(",", ":")))
            _sync(partial)
        _sync(path.parent)

    def prune(self, days: int) -> None:
        """Keep the last snapshot of each of so many days, so that running again pushes out no earlier day."""
        names = self.names()
        kept = list({name[:8]: name for name in names}.values())[-days:]
        dropped = [name for name in names if name not in kept]

        def replaceable(chosen: list[str]) -> set[Path]:
            entries = (pair for name in chosen for pair in self.snapshot(name).entries())
            return {self.path(*pair) for pair in entries if pair[0].startswith(REPLACEABLE)}

        dumps = {*(self.folder / "files").glob(DUMP.replace("/", "/*."))}  # also those of runs that failed
        unused = (replaceable(dropped) | dumps) - replaceable(kept)
        for path in (*(self.folder / "snapshots" / f"{name}.json" for name in dropped), *unused):
            path.unlink(missing_ok=True)
