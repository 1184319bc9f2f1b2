"""The Minor Planet Center's one-line formats for asteroids (MPCORB.DAT) and comets (CometEls.txt)."""

import io
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from erfa import ufunc as erfa

from skydiff.catalogs.geometry import Floats
from skydiff.catalogs.orbits import KINDS, OrbitFiles, elements_table, from_mean_anomaly, possible
from skydiff.console import progress
from skydiff.errors import InputError, SkydiffError
from skydiff.io.tables import numbers, open_bytes, reading
from skydiff.io.tables.arrow import text_array, to_arrow, to_numpy

BLOCK_CHARACTERS = 4 << 20
MAX_LINE_CHARACTERS = 10_000
# Comets jet gas, so they stray from their orbits about as fast as a poorly known asteroid.
COMET_UNCERTAINTY = 4
LEAST_SHARE_ON_REFRESH = 0.9

_ASTEROID = r"^\S.{19}[I-L]\d\d[1-9A-C][1-9A-V] .{3}\..{5}  .{3}\..{5}  .{3}\..{5}  .{3}\..{5}  \d\..{30}\d"
_COMET = r"^[ \d]{4}[A-Z].{9}[ \d-]{3}\d [ \d]\d [ \d]\d\..{51}\d"


@dataclass(frozen=True)
class OrbitFile:
    """The orbits in a file by kind, and the numbers of the lines that hold none though they should."""

    elements: dict[str, pa.Table]
    bad_lines: list[int]


def _text(lines: pa.Array, first: int, last: int) -> pa.Array:
    """Columns are counted from 1, as the Center's documents count them."""
    return pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(lines, first - 1, last))


def _number(lines: pa.Array, first: int, last: int) -> Floats:
    return numbers(pa.table({"field": _text(lines, first, last)}), "field")


def _mjd(year: Floats, month: Floats, day: Floats) -> Floats:
    """NaN for what is no date."""
    whole = [np.nan_to_num(part).clip(-9999, 9999).astype(np.int32) for part in (year, month, day)]
    _, mjd, status = erfa.cal2jd(*whole)
    return np.where((status == 0) & np.isfinite(year), mjd + day - whole[2], np.nan)


def _date(lines: pa.Array, first: int) -> Floats:
    digits = _number(lines, first, first + 7)
    digits = np.where(np.isfinite(digits), digits, np.nan)
    return _mjd(digits // 10_000, digits // 100 % 100, digits % 100)


def _asteroids(lines: pa.Array) -> pa.Table:
    packed = _text(lines, 21, 25).dictionary_encode()
    parts = np.array(
        [(int(p[0], 36) * 100 + int(p[1:3]), int(p[3], 36), int(p[4], 36)) for p in packed.dictionary.to_pylist()],
        float,
    )
    epoch = _mjd(*parts.reshape(-1, 3).T)[to_numpy(packed.indices, np.int64)]
    readable, last_seen = _text(lines, 167, 194), _date(lines, 195)
    return elements_table(
        pc.if_else(to_arrow(to_numpy(pc.binary_length(readable)) > 0), readable, _text(lines, 1, 7)),
        **from_mean_anomaly(epoch, _number(lines, 93, 103), _number(lines, 71, 79), _number(lines, 27, 35)),
        perihelion_deg=_number(lines, 38, 46),
        node_deg=_number(lines, 49, 57),
        inclination_deg=_number(lines, 60, 68),
        h=_number(lines, 9, 13),
        slope=np.nan_to_num(_number(lines, 15, 19), nan=0.15),
        uncertainty=np.nan_to_num(_number(lines, 106, 106), nan=9),
        last_seen_mjd=np.where(np.isnan(last_seen), epoch, last_seen),
    )


def _comets(lines: pa.Array) -> pa.Table:
    perihelion = _mjd(_number(lines, 15, 18), _number(lines, 20, 21), _number(lines, 23, 29))
    name = _text(lines, 103, 158)
    return elements_table(
        pc.if_else(to_arrow(to_numpy(pc.binary_length(name)) > 0), name, _text(lines, 1, 12)),
        epoch_mjd=_date(lines, 82),
        q_au=_number(lines, 31, 39),
        e=_number(lines, 42, 49),
        perihelion_deg=_number(lines, 52, 59),
        node_deg=_number(lines, 62, 69),
        inclination_deg=_number(lines, 72, 79),
        perihelion_mjd=perihelion,
        h=_number(lines, 92, 95),
        slope=np.nan_to_num(_number(lines, 97, 100), nan=4.0),
        uncertainty=COMET_UNCERTAINTY,
        last_seen_mjd=perihelion,
    )


def _blocks(path: Path) -> Iterator[pa.Array]:
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="replace") as file:
        while text := file.read(BLOCK_CHARACTERS):
            yield text_array((text + file.readline(MAX_LINE_CHARACTERS)).removesuffix("\n").split("\n"))


def read_orbits(path: Path) -> OrbitFile:
    found: dict[str, list[pa.Table]] = {kind: [] for kind in KINDS}
    bad_lines: list[int] = []
    passed = 0
    with reading(path):
        for lines in progress(_blocks(path), "Reading orbits"):
            bad = ~to_numpy(pc.match_substring_regex(lines, r"^\s*(#|$)"), bool)
            first = len(lines)
            for kind, pattern, parse in (("asteroids", _ASTEROID, _asteroids), ("comets", _COMET, _comets)):
                rows = np.flatnonzero(to_numpy(pc.match_substring_regex(lines, pattern), bool))
                if len(rows):
                    elements = parse(lines.take(to_arrow(rows)))
                    good = possible(elements)
                    found[kind].append(elements.filter(to_arrow(good)))
                    bad[rows[good]], first = False, min(first, rows[0])
            if not passed:  # the Center's header ends in a rule
                rules = np.flatnonzero(to_numpy(pc.starts_with(lines[:first], "-----"), bool))
                bad[: rules.max(initial=-1) + 1] = False
            bad_lines += (np.flatnonzero(bad) + passed + 1).tolist()
            passed += len(lines)
        elements = {kind: pa.concat_tables(parts) for kind, parts in found.items() if sum(map(len, parts))}
        if not elements:
            raise InputError("holds no orbit in the Minor Planet Center's one-line formats for asteroids or comets")
    return OrbitFile(elements, bad_lines)


def _download(url: str) -> OrbitFile:
    from http.client import HTTPException
    from urllib.request import urlopen

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "download"
        try:
            with urlopen(url, timeout=120) as reply, path.open("wb") as file:
                pieces = math.ceil((getattr(reply, "length", None) or 0) / 2**20) or None
                file.writelines(progress(iter(lambda: reply.read(2**20), b""), "Downloading orbits", total=pieces))
                if getattr(reply, "length", 0):
                    raise HTTPException("the download was cut short")
            return read_orbits(path)
        except (OSError, HTTPException, ValueError, InputError) as error:
            cause = str(error).removeprefix(f"{path}: ")
            raise SkydiffError(f"{url}: {cause}; the former orbits stay in use") from error


def download_orbits(urls: Sequence[str], files: OrbitFiles) -> dict[str, OrbitFile]:
    """Read the orbits at each address. Far fewer asteroids than the site has are taken for a file cut short."""
    if not urls:
        raise InputError("[catalogs] orbit_urls is empty, so there is nothing to refresh from")
    read = {url: _download(url) for url in urls}
    new = sum(len(file.elements.get("asteroids", ())) for file in read.values())
    old = int(files.facts("asteroids")["orbits"]) if "asteroids" in files.kinds() else 0
    if 0 < new < LEAST_SHARE_ON_REFRESH * old:
        raise SkydiffError(
            f"the download has only {new} asteroids, against {old} so far; the former orbits stay in use"
        )
    return read
