"""The dates to which a catalogue's positions refer."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skydiff.astrometry.stars import julian_year
from skydiff.cameras.times import JD_OF_MJD_ZERO
from skydiff.errors import InputError
from skydiff.io.tables import numbers
from skydiff.io.tables.arrow import is_text

GAIA_DR3_EPOCH = 2016.0


def epoch_years(table: pa.Table, name: str, default: float, *, strict: bool = False) -> NDArray[np.float64]:
    """A column of years, also as `J2015.5`, of MJDs as in Pan-STARRS, or of JDs.

    A blank, or a stand-in such as -999, takes the default. So does a miswritten date, unless `strict` refuses it.
    """
    if is_text(table[name].type):
        import pyarrow.compute as pc

        table = pa.table({name: pc.replace_substring_regex(table[name], r"^\s*[Jj] ?(\d{4}(?:\.\d*)?)\s*$", r"\1")})
    epochs = numbers(table, name, strict=strict)
    if strict and (small := epochs[(epochs >= 1) & (epochs < 99)]).size:  # such as 57.388 for MJD 57388
        raise InputError(f"{small[0]:g} in column '{name}' is no year, MJD or JD; write it in full, as 2016 or 57388")
    mjd = np.where(epochs > JD_OF_MJD_ZERO, epochs - JD_OF_MJD_ZERO, epochs)
    years = np.where(epochs > 10_000, julian_year(mjd), epochs)
    return np.where(np.abs(years - 2000) <= 200, years, default)
