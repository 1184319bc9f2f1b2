"""A light curve as an ECSV table."""

from collections.abc import Sequence
from pathlib import Path

from skydiff.io.atomic import atomic_path
from skydiff.objects.point import COLUMNS, Point

_TYPES = {"filter": str, "detected": bool, "flags": int, "is_good": bool, "reference": str, "source": str}


def write_lightcurve(points: Sequence[Point], path: Path, *, title: str = "") -> None:
    from astropy.table import MaskedColumn, Table

    columns = []
    for name in COLUMNS:
        values, blank = [getattr(point, name) for point in points], _TYPES.get(name, float)()
        columns.append(MaskedColumn([value or blank for value in values], name, mask=[v is None for v in values]))
    with atomic_path(path) as partial:
        Table(columns, meta={"title": title}).write(partial, format="ascii.ecsv", overwrite=True)
