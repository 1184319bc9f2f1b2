"""The messages in files, folders and tar archives."""

import gzip
import io
import lzma
import math
import mmap
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from skydiff.alerts.avro import MAGIC
from skydiff.alerts.container import MAX_BLOCK_BYTES, Header
from skydiff.alerts.errors import BadAlert
from skydiff.alerts.reading import Message
from skydiff.errors import InputError

ALERTS = (".avro", ".avro.gz")
ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
WHOLE_BYTES = 4 << 20  # a larger container is handed out a few blocks at a time


class Loose(NamedTuple):
    """A small file, which the worker that gets it reads for itself."""

    source: str
    size: int


class Unusable(NamedTuple):
    """A file or archive, or the rest of one, that cannot be read."""

    source: str
    reason: str
    detail: str


type Piece = Message | Loose | Unusable


def _is_alert(name: str) -> bool:
    return name.lower().endswith(ALERTS) and not name.startswith(".")


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def _is_gzipped(name: str) -> bool:
    return name.lower().endswith(".gz")


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")


def _walk(top: Path) -> Iterator[str]:
    """Every alert file and archive under a folder. Links to folders are followed, and each folder is read once."""
    seen = set()
    for folder, subfolders, names in os.walk(top, onerror=_refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (f"{folder}/{name}" for name in names if _is_alert(name) or is_archive(name))


def find_files(paths: Sequence[Path]) -> list[str]:
    """The files named, and the Avro files and archives anywhere in the folders named."""
    files = []
    for path in paths:
        if path.is_dir():
            found = sorted(_walk(path))
            if not found:
                raise InputError(f"{path}: no .avro files or tar archives in this folder")
            files += found
        elif path.is_file():
            files.append(str(path))
        else:
            raise InputError(f"{path}: no such file or folder")
    return files


def _split(source: str, data: bytes | mmap.mmap) -> Iterator[Piece]:
    try:
        if len(data) <= WHOLE_BYTES or data[: len(MAGIC)] != MAGIC:
            if len(data) > MAX_BLOCK_BYTES:
                raise BadAlert("too_large", f"not an Avro container, and over {MAX_BLOCK_BYTES >> 20} MiB")
            yield Message(source, data[:])
            return
        header = Header.read(data)
        for blocks in by_size(header.blocks(data), len, max_bytes=WHOLE_BYTES):
            yield Message(source, b"".join((data[: header.size], *blocks)))
    except BadAlert as error:
        yield Unusable(source, error.reason, str(error))


def _gunzip(source: str, file: str | io.BytesIO) -> Iterator[Piece]:
    try:
        with gzip.open(file) as stream:
            data = stream.read(MAX_BLOCK_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        yield Unusable(source, "corrupt", f"it cannot be decompressed: {error}")
        return
    if len(data) > MAX_BLOCK_BYTES:
        yield Unusable(source, "too_large", f"over {MAX_BLOCK_BYTES >> 20} MiB: decompress it first")
    else:
        yield from _split(source, data)


def _members(source: str) -> Iterator[Piece]:
    """Archives are read as a stream, and nothing is extracted."""
    found = False
    try:
        with tarfile.open(source, stream=True) as archive:  # type: ignore[call-overload]
            for member in archive:
                if member.isfile() and _is_alert(PurePosixPath(member.name).name):
                    found, name = True, f"{source}:{member.name}"
                    if member.size > MAX_BLOCK_BYTES:
                        yield Unusable(name, "too_large", f"over {MAX_BLOCK_BYTES >> 20} MiB: extract it first")
                    elif file := archive.extractfile(member):
                        data = file.read()
                        yield from _gunzip(name, io.BytesIO(data)) if _is_gzipped(name) else _split(name, data)
            # tarfile takes a damaged or missing header for the end, where there should be zeros up to the checksum.
            ending = {any(rest) for rest in iter(lambda: archive.fileobj.read(tarfile.RECORDSIZE), b"")}
            if ending != {False}:
                raise tarfile.ReadError("it is cut short or damaged")
        if not found:
            yield Unusable(source, "unreadable", "no .avro files in this archive")
    except (tarfile.TarError, EOFError, ValueError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        yield Unusable(source, "corrupt", f"the rest of the archive cannot be read: {str(error).splitlines()[0]}")


def pieces(files: Iterable[str]) -> Iterator[Piece]:
    for source in files:
        try:
            if is_archive(source):
                yield from _members(source)
            elif _is_gzipped(source):
                yield from _gunzip(source, source)
            elif (size := Path(source).stat().st_size) <= WHOLE_BYTES:
                yield Loose(source, size)
            else:
                with Path(source).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                    yield from _split(source, data)
        except OSError as error:
            yield Unusable(source, "unreadable", error.strerror or str(error))


def size_of(piece: Piece) -> int:
    return piece.size if isinstance(piece, Loose) else len(piece.payload) if isinstance(piece, Message) else 0


def by_size[T](
    items: Iterable[T], size: Callable[[T], int], *, max_bytes: int, max_items: float = math.inf
) -> Iterator[list[T]]:
    """Groups of items, each closed as soon as it reaches one of the limits."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= max_bytes or len(group) >= max_items:
            yield group
            group, total = [], 0
    if group:
        yield group
