"""Where the schema behind a Rubin packet's id is found: local folders first, then a registry."""

import json
import re
import time
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

from fastavro.schema import load_schema

from skydiff.alerts.errors import BadAlert
from skydiff.alerts.transcode import RecordReader
from skydiff.io.atomic import atomic_path, make_folder

RUBIN_FILE = re.compile(r"lsst\.v(\d+)_(\d+)\.alert\.avsc")
NUMBERED_FILE = re.compile(r"(\d+)\.(avsc|json)")
MAX_SCHEMA_BYTES = 4 << 20
REGISTRY_TIMEOUT_SECONDS = 10
ASK_AGAIN_SECONDS = 30


def _id_of(name: str) -> int | None:
    if match := RUBIN_FILE.fullmatch(name):
        return 100 * int(match[1]) + int(match[2])
    return int(match[1]) if (match := NUMBERED_FILE.fullmatch(name)) else None


class SchemaStore:
    """Readers by schema id.

    A folder holds, at any depth, Rubin's own files (`lsst.v9_0.alert.avsc` and its parts, for id 900) or whole schemas
    named by id (`900.avsc`, or `900.json` as in Rubin's archive).
    What the registry sends is kept in `cache` in the second form.
    """

    def __init__(self, cache: Path, *, folders: Sequence[Path] = (), registry: str | None = None) -> None:
        self._cache = cache
        self._folders = [*folders, cache]
        self._registry = registry
        self._readers: dict[int, RecordReader] = {}
        self._missing: dict[int, tuple[float, str]] = {}
        self._registry_down: tuple[float, str] = (0.0, "")

    def reader(self, schema_id: int) -> RecordReader:
        if schema_id not in self._readers:
            until, detail = self._missing.get(schema_id, (0.0, ""))
            if time.monotonic() < until:
                raise BadAlert("unknown_schema", detail)
            try:
                self._readers[schema_id] = self._from_folders(schema_id) or self._from_registry(schema_id)
            except BadAlert as error:
                detail = f"schema id {schema_id}: {error}"
                self._missing[schema_id] = time.monotonic() + ASK_AGAIN_SECONDS, detail
                raise BadAlert("unknown_schema", detail) from error
        return self._readers[schema_id]

    def _from_folders(self, schema_id: int) -> RecordReader | None:
        for folder in self._folders:
            for path in sorted(folder.rglob("*")):
                if _id_of(path.name) == schema_id:
                    try:
                        whole = path.suffix == ".json"
                        schema = json.loads(path.read_bytes()) if whole else load_schema(str(path), _write_hint=False)
                    except Exception as error:  # fastavro lets a malformed schema raise nearly anything
                        raise BadAlert("unknown_schema", f"{path} cannot be read: {error!r}") from error
                    return RecordReader(schema)
        return None

    def _from_registry(self, schema_id: int) -> RecordReader:
        if not self._registry:
            raise BadAlert("unknown_schema", "not found; give its folder with --schemas, or set schema_registry")
        schema = self._fetch(f"{self._registry.rstrip('/')}/schemas/ids/{schema_id}")
        reader = RecordReader(schema)
        make_folder(self._cache)
        with atomic_path(self._cache / f"{schema_id}.avsc") as partial:
            partial.write_text(json.dumps(schema))
        return reader

    def _fetch(self, url: str) -> Any:
        until, detail = self._registry_down
        if time.monotonic() < until:
            raise BadAlert("unknown_schema", detail)
        try:
            with urllib.request.urlopen(url, timeout=REGISTRY_TIMEOUT_SECONDS) as response:
                return json.loads(json.loads(response.read(MAX_SCHEMA_BYTES))["schema"])
        except urllib.request.HTTPError as error:
            error.close()
            raise BadAlert("unknown_schema", f"the registry answered {error.code} {error.reason}") from error
        except (OSError, HTTPException) as error:
            detail = f"the registry cannot be reached: {error}"
            self._registry_down = time.monotonic() + ASK_AGAIN_SECONDS, detail
            raise BadAlert("unknown_schema", detail) from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadAlert("unknown_schema", "the registry's answer holds no schema") from error
