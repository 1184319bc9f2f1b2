"""A site's catalogues. Each is a folder whose manifest names its current generation of files."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from skydiff.catalogs import zones
from skydiff.catalogs.catalog import Catalog
from skydiff.catalogs.progress import Progress
from skydiff.catalogs.settings import CatalogRule, CatalogSettings
from skydiff.catalogs.writer import write_generation
from skydiff.errors import InputError, SkydiffError
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.io.tables.arrow import to_arrow
from skydiff.io.tables.sky import Coordinates, find_coordinates
from skydiff.site import Site, suggestion

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}")
_GENERATION = "data-"
FETCHED = "_fetched"
_KIND_WORDS: dict[zones.Kind, str] = {
    "agn": "agns?|qsos?|quasars?|milliquas",
    "variable": "variables?|vsx|gcvs",
    "galaxy": "galaxy|galaxies|hosts?|clu|glade",
    "star": "stars?|gaia(e?dr)?|tycho|hipparcos",
}


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a catalogue: use a letter or digit, then up to 99 of those and _ . + -")


def guess_kind(name: str) -> zones.Kind:
    """What a catalogue holds, as far as its name tells."""
    words = re.findall("[a-z]+", name.lower())
    found = (kind for kind, pattern in _KIND_WORDS.items() if any(re.fullmatch(pattern, word) for word in words))
    return next(found, "other")


@contextmanager
def exclusive(lock_file: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock that ends with the process. Without `wait`, raises BlockingIOError if another holds it."""
    with lock_file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Store:
    def __init__(self, site: Site, folder: str | None = None) -> None:
        self.settings = site.settings("catalogs", CatalogSettings)
        self.root = site.root / Path(folder or self.settings.folder).expanduser()

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob(f"*/{zones.MANIFEST_FILE}"))

    def __contains__(self, name: str) -> bool:
        return bool(_NAME.fullmatch(name)) and (self.root / name / zones.MANIFEST_FILE).is_file()

    def _check_stored(self, name: str) -> None:
        if name not in self:
            known = suggestion(name, self.names()) if self.names() else "; see `skydiff catalog import`"
            raise InputError(f"no catalogue '{name}' in {self.root}{known}")

    def manifest(self, name: str) -> zones.Manifest:
        self._check_stored(name)
        path = self.root / name / zones.MANIFEST_FILE
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if fields.get("format") != zones.FORMAT:
                raise InputError(f"{path}: format {fields.get('format')} needs a newer skydiff")
            return msgspec.convert(fields, zones.Manifest)
        except msgspec.DecodeError as error:
            raise SkydiffError(f"catalogue '{name}' is damaged; import it again: {path}: {error}") from error

    def rules_in_use(self, stated: Mapping[str, CatalogRule]) -> dict[str, CatalogRule]:
        """The stated rules, and the default for every other catalogue, with `catalog` and `kind` filled in."""
        ruled = {rule.catalog or name for name, rule in stated.items()}
        rules = {}
        for name, rule in ({name: CatalogRule() for name in self.names() if name not in ruled} | dict(stated)).items():
            catalog = rule.catalog or name
            if (kind := rule.kind or self.manifest(catalog).kind) != "none":
                rules[name] = msgspec.structs.replace(rule, catalog=catalog, kind=kind)
        return rules

    def open(self, name: str) -> Catalog:
        while True:
            manifest = self.manifest(name)
            try:
                return Catalog(self.root / name, manifest)
            except FileNotFoundError as error:
                if self.manifest(name) == manifest:  # otherwise an import has just replaced it
                    raise SkydiffError(f"catalogue '{name}' is damaged; import it again: {error}") from error

    def write(self, name: str, rows: pa.Table | Mapping[str, Any], *, kind: zones.Kind | None = None) -> Catalog:
        """Store a table that is in memory, in place of any catalogue of that name."""
        if not isinstance(rows, pa.Table):
            rows = pa.Table.from_arrays([to_arrow(values) for values in rows.values()], names=list(rows))
        return self.write_batches(name, rows.schema, [rows], kind=kind)

    def write_batches(
        self,
        name: str,
        schema: pa.Schema,
        batches: Iterable[pa.Table],
        *,
        coordinates: Coordinates | None = None,
        kind: zones.Kind | None = None,
        source: str = "",
        progress: Progress = lambda stage, rows: None,
    ) -> Catalog:
        """Store a stream of rows. Until the last is safely on disk, the former catalogue stays as it was."""
        check_name(name)
        if kind not in (None, *zones.KINDS):
            raise InputError(f"unknown kind '{kind}'{suggestion(str(kind), zones.KINDS)}")
        coordinates = coordinates or find_coordinates(schema)
        buckets, margin_arcsec = self.settings.buckets, self.settings.margin_arcsec
        folder = self.root / name
        make_folder(folder)
        with exclusive(folder / zones.LOCK_FILE):
            former = self._sweep(name)
            generation = folder / f"{_GENERATION}{secrets.token_hex(6)}"
            generation.mkdir()
            try:
                (generation / zones.LOCK_FILE).touch()
                counts = write_generation(
                    generation, schema, batches, coordinates,
                    buckets=buckets, margin_arcsec=margin_arcsec, progress=progress,
                )  # fmt: skip
                if counts.bad_rows and not counts.rows:
                    raise InputError(
                        f"none of the {counts.bad_rows} rows has a possible position "
                        f"in the columns '{coordinates.ra}' and '{coordinates.dec}'"
                    )
                manifest = zones.Manifest(
                    generation=generation.name,
                    rows=counts.rows,
                    bad_rows=counts.bad_rows,
                    row_bytes=max(16, counts.bytes // max(1, counts.rows)),
                    buckets=buckets,
                    margin_arcsec=margin_arcsec,
                    kind=kind or (former.kind if former else guess_kind(name)),
                    source=source,
                    created=datetime.now(UTC).isoformat(timespec="seconds"),
                )
                with atomic_path(folder / zones.MANIFEST_FILE) as partial:
                    partial.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
                    _flush([*generation.iterdir(), generation, partial])
                _flush([folder])
                return Catalog(folder, manifest)
            finally:
                self._sweep(name)

    def remove(self, name: str) -> None:
        self._check_stored(name)
        with exclusive(self.root / name / zones.LOCK_FILE):
            (self.root / name / zones.MANIFEST_FILE).unlink()
            shutil.rmtree(self.root / name / FETCHED, ignore_errors=True)
            self._sweep(name)

    def _sweep(self, name: str) -> zones.Manifest | None:
        """Delete the generations that are neither current nor open anywhere, and return the current manifest."""
        try:
            current = self.manifest(name) if name in self else None
        except SkydiffError:
            return None
        for generation in (self.root / name).glob(f"{_GENERATION}*"):
            if current is None or generation.name != current.generation:
                with suppress(BlockingIOError), exclusive(generation / zones.LOCK_FILE, wait=False):
                    shutil.rmtree(generation, ignore_errors=True)
        return current
