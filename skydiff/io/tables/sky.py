"""Finds a table's coordinate columns and turns them into ICRS degrees."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skydiff.errors import InputError
from skydiff.io.tables import MINUS, find_column, numbers, open_table, plain_name, reading, split_unit
from skydiff.io.tables.arrow import fact, is_text, to_arrow, to_numpy

type Degrees = NDArray[np.float64]

# Headings as `plain_name` spells them. A table with several pairs is read by the first.
_PAIRS = (
    ("ra", "dec"), ("ra", "de"), ("ra", "decl"), ("radeg", "decdeg"), ("radeg", "dedeg"), ("ra", "decdeg"),
    ("rahms", "decdms"), ("raicrs", "deicrs"),
    ("raicrs", "decicrs"), ("raj2000", "dej2000"), ("raj2000", "decj2000"), ("ra2000", "dec2000"),
    ("ra2000", "de2000"), ("ramean", "decmean"), ("alphawinj2000", "deltawinj2000"), ("alphaj2000", "deltaj2000"),
    ("rightascension", "declination"), ("coordra", "coorddec"), ("alpha", "delta"), ("xwinworld", "ywinworld"),
    ("xworld", "yworld"),
)  # fmt: skip
_OTHER_PAIRS = (("rah", "ded"), ("rah", "decd"), ("glon", "glat"))
_UNITS = {
    **dict.fromkeys(["deg", "degree", "degrees", "d", "°", "dms", "d:m:s", "dd:mm:ss"], 1.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours", "hourangle", "hms", "h:m:s", "hh:mm:ss"], 15.0),
    **dict.fromkeys(["rad", "radian", "radians"], 180 / np.pi),
    "arcmin": 1 / 60,
    "arcsec": 1 / 3600,
    "mas": 1 / 3.6e6,
}
_UNIT_WORD = re.compile(r"(?i)[ _/](hours?|hrs?|rad|radians|degrees)$")
_SEXAGESIMAL = (
    r"^\s*(?P<sign>[+\-\x{2212}]?)\s*(?P<whole>\d{1,3})(?P<mark>\s*[:hHdD°]\s*|\s+)(?P<minutes>\d{1,2}(?:[.,]\d*)?)"
    r"""(?:(?:\s*[:mM'\x{2032}]\s*|\s+)(?P<seconds>\d{1,2}(?:[.,]\d*)?))?\s*(?:[sSmM"'\x{2032}\x{2033}]|'')?\s*$"""
)


def _field(schema: pa.Schema, name: str) -> pa.Field:
    return schema.field(schema.names.index(name))


def _candidates(schema: pa.Schema) -> list[tuple[str, str]]:
    """The pairs of columns that have the best claim to be the coordinates."""
    names: dict[str, list[str]] = {}
    for name in schema.names:
        names.setdefault(plain_name(_UNIT_WORD.sub("", name)), []).append(name)
    main = [
        [field.name for field in schema if re.fullmatch(pattern, fact(field, "ucd"), re.IGNORECASE)]
        for pattern in (r"pos.eq.ra;meta.main|POS_EQ_RA_MAIN", r"pos.eq.dec;meta.main|POS_EQ_DEC_MAIN")
    ]
    # VizieR adds its own _RAJ2000 beside a table's RAJ2000.
    names = {plain: [name for name in found if name[:1] != "_"] or found for plain, found in names.items()}
    usual = [[(a, d) for a in names[ra] for d in names[dec]] for ra, dec in _PAIRS if ra in names and dec in names]
    if usual:
        return next((pairs for pairs in usual if not _is_old(_field(schema, pairs[0][0]))), usual[0])
    if main[0] and main[1]:
        return list(zip(*main, strict=False))
    pairs = []
    for name in schema.names:  # such as target_ra and target_dec
        for found in re.finditer(r"(?i)(?<![a-z])ra(?![a-z])", name):
            partners = [plain_name(name[: found.start()] + dec + name[found.end() :]) for dec in ("dec", "de")]
            if not re.search(r"(?i)err|sig|pm|off|^e_|^d_", name):
                pairs += [(name, names[partner][0]) for partner in partners if partner in names]
    return pairs or [(names[a][0], names[d][0]) for a, d in _OTHER_PAIRS if a in names and d in names][:1]


def choose_table(found: Mapping[int, tuple[str, pa.Schema]], wanted: str | None) -> int:
    """The number of the wanted table or, if none is asked for, of the only one that could be meant."""
    if not found:
        raise InputError("holds no table")
    if wanted is None:
        chosen = [number for number, (_, schema) in found.items() if _candidates(schema)] or list(found)
    else:
        chosen = [number for number, (name, _) in found.items() if wanted.lower() in (str(number), name.lower())]
    if len(chosen) == 1:
        return chosen[0]
    listed = ", ".join(f"{number} {found[number][0]}".strip() for number in (chosen or list(found))[:8])
    problem = f"holds {len(chosen)} tables" if chosen else f"has no table '{wanted}'"
    raise InputError(f"{problem}; choose one with --table: {listed}{', ...' if len(chosen or found) > 8 else ''}")


def _stated_unit(field: pa.Field) -> float | None:
    """Degrees in the column's unit, if it states one."""
    declared = fact(field, "unit").strip("\"' ").lower()
    suffix = split_unit(field.name)[1].lower()
    if declared in _UNITS:
        return _UNITS[declared]
    words = [word for word in re.split(r"[^a-z:°]+", field.name.lower())[1:] if word in _UNITS]
    if words:
        return _UNITS[words[-1]]
    if declared and declared != suffix and declared.strip("-"):
        raise InputError(f"column '{field.name}' is in '{declared}', which is no known angle; give --ra-unit")
    return None


def _is_old(field: pa.Field) -> bool:
    """Whether a column refers to another equinox than 2000."""
    frame, equinox = fact(field, "frame").lower(), re.search(r"\d{4}", fact(field, "equinox"))
    if re.search("2000|icrs", field.name.lower()):
        return False
    dated = equinox is not None and equinox[0] != "2000" and frame != "icrs"
    return dated or "fk4" in frame or bool(re.search(r"(?<!\d)19[05]0(?!\d)", field.name))


def _joined(table: pa.Table, parts: Sequence[str]) -> pa.Table:
    """One sexagesimal column, named as the first part, from the parts: whole, minutes, seconds and perhaps a sign."""
    import pyarrow.compute as pc

    whole, minutes, seconds, *sign = (table[name].cast(pa.string()) for name in parts)
    if sign:
        whole = pc.binary_join_element_wise(sign[0].fill_null(""), whole, "")
    return pa.table({parts[0]: pc.binary_join_element_wise(whole, minutes, seconds.fill_null("0"), ":")})


def _sexagesimal(column: pa.ChunkedArray) -> tuple[Degrees, NDArray[np.bool_], NDArray[np.bool_]]:
    """Each cell's value, NaN if it is not sexagesimal, and whether it is marked as hours, or as degrees."""
    import pyarrow.compute as pc

    parts = pc.extract_regex(column, _SEXAGESIMAL)
    names = ("whole", "minutes", "seconds")
    cells = pa.table({name: pc.replace_substring(pc.struct_field(parts, name), ",", ".") for name in names})
    whole, minutes, seconds = (numbers(cells, name) for name in names)

    def marked(part: str, pattern: str) -> NDArray[np.bool_]:
        return to_numpy(pc.match_substring_regex(pc.struct_field(parts, part), pattern), bool)

    seconds = np.nan_to_num(seconds)
    # Exactly 60 seconds is a common rounding slip with one meaning.
    value = np.where((minutes < 60) & (seconds <= 60), whole + minutes / 60 + seconds / 3600, np.nan)
    return np.where(marked("sign", r"[^+]"), -value, value), marked("mark", "[hH]"), marked("mark", "[dD°]")


@dataclass(frozen=True)
class Coordinates:
    """Which columns hold the coordinates, and the degrees in their units where these are stated."""

    ra: str
    dec: str
    ra_unit_deg: float | None = None
    dec_unit_deg: float | None = None
    galactic: bool = False
    ra_parts: tuple[str, ...] = ()
    dec_parts: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([self.ra, self.dec, *self.ra_parts, *self.dec_parts]))

    def _angles(self, table: pa.Table, name: str, unit_deg: float | None, sexagesimal_deg: float) -> Degrees:
        values = numbers(table, name) * (unit_deg or 1.0)
        if not is_text(table[name].type) or not np.isnan(values).any():
            return values
        import pyarrow.compute as pc

        bare = pc.replace_substring_regex(table[name], rf"^([+{MINUS}-]?\d+)(?:,(\d+)|\.(\d+)\s*°)$", r"\1.\2\3")
        values = numbers(pa.table({name: bare}), name) * (unit_deg or 1.0)
        parsed, hours, degrees = _sexagesimal(table[name])
        scale = np.where(hours, 15.0, np.where(degrees, 1.0, unit_deg or sexagesimal_deg))
        if unit_deg is None and sexagesimal_deg > 1:
            over = ~hours & ~degrees & (parsed > 24)
            if over.sum() > max(1, 0.05 * np.isfinite(parsed).sum()):
                example = table[name][int(over.argmax())].as_py()
                raise InputError(f"'{example}' in column '{name}' is not hours; give --ra-unit deg or --ra-unit hour")
        return np.where(np.isnan(values), parsed * scale, values)

    def degrees(self, table: pa.Table) -> tuple[Degrees, Degrees]:
        """RA from 0 up to 360, and declination. Both are NaN in rows where either is missing or impossible."""
        ra = self._angles(_joined(table, self.ra_parts) if self.ra_parts else table, self.ra, self.ra_unit_deg, 15.0)
        dec = self._angles(
            _joined(table, self.dec_parts) if self.dec_parts else table, self.dec, self.dec_unit_deg, 1.0
        )
        if self.galactic:
            from erfa import g2icrs

            possible = (np.abs(ra) <= 360) & (np.abs(dec) <= 90)
            turned = np.degrees(g2icrs(*np.radians(np.where(possible, [ra, dec], 0))))
            ra, dec = np.where(possible, turned, np.nan)
        good = (ra >= 0) & (ra <= 360) & (np.abs(dec) <= 90)
        return np.where(good, np.where(ra == 360, 0.0, ra), np.nan), np.where(good, dec, np.nan)


def find_coordinates(
    schema: pa.Schema, *, ra: str | None = None, dec: str | None = None, ra_unit: str | None = None
) -> Coordinates:
    """The coordinate columns: those named, or else the usual ones. `ra_unit` is deg, hour or rad."""
    listed = ", ".join(schema.names[:20]) + (", ..." if len(schema) > 20 else "")
    if ra or dec:
        if not (ra and dec):
            raise InputError("name both coordinate columns, or neither")
        for name in (ra, dec):
            if find_column(schema, name) is None:
                raise InputError(f"no column '{name}' among {listed}")
        pairs = [(str(find_column(schema, ra)), str(find_column(schema, dec)))]
    else:
        pairs = _candidates(schema)
    if not pairs and schema.names[:1] == ["col1"]:
        raise InputError("no header line names the columns; name them in order with --columns, such as ra,dec,mag")
    if not pairs:
        raise InputError(f"no RA and declination columns among {listed}; name them")
    if len(pairs) > 1:
        raise InputError(f"the coordinates could be {' or '.join('/'.join(pair) for pair in pairs[:4])}; name them")
    ra, dec = pairs[0]
    if _is_old(_field(schema, ra)) and plain_name(ra) != "glon":
        raise InputError(f"column '{ra}' is not in J2000 or ICRS; convert it, or name other columns")
    if plain_name(ra) == "rah" and find_column(schema, "ram"):
        stem = plain_name(dec)[:-1]
        parts = [find_column(schema, name) for name in ("ram", "ras", f"{stem}m", f"{stem}s")]
        if None in parts:
            raise InputError(f"the coordinates in '{ra}' and '{dec}' lack a column of minutes or seconds")
        sign = [name for name in schema.names if plain_name(name) in (stem, f"{stem}sign")]
        rest = list(filter(None, parts))
        return Coordinates(ra, dec, 15.0, 1.0, ra_parts=(ra, *rest[:2]), dec_parts=(dec, *rest[2:], *sign[:1]))
    if ra_unit:
        units: tuple[float | None, ...] = _UNITS[ra_unit], _UNITS["rad" if ra_unit == "rad" else "deg"]
    else:
        hours = 15.0 if plain_name(ra) == "rah" else None
        units = _stated_unit(_field(schema, ra)) or hours, _stated_unit(_field(schema, dec))
    return Coordinates(ra, dec, units[0], units[1], galactic=plain_name(ra) == "glon")


@dataclass(frozen=True)
class SkyTable:
    """The rows of a table that have a position. `bad_rows` counts the others, for the caller to report."""

    table: pa.Table
    ra: Degrees
    dec: Degrees
    bad_rows: int
    headerless: bool


def read_sky_table(
    path: str | Path,
    *,
    ra: str | None = None,
    dec: str | None = None,
    ra_unit: str | None = None,
    names: Sequence[str] | None = None,
) -> SkyTable:
    opened = open_table(path, names=names)
    table = opened.read()
    with reading(Path(path)):
        ras, decs = find_coordinates(table.schema, ra=ra, dec=dec, ra_unit=ra_unit).degrees(table)
    good = np.isfinite(ras)
    return SkyTable(table.filter(to_arrow(good)), ras[good], decs[good], int((~good).sum()), opened.headerless)
