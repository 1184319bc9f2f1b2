"""Examples from a site: its newest images with fakes, and the candidates that scanners have marked."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from itertools import batched, groupby

from skydiff import db
from skydiff.console import progress
from skydiff.db.cutouts import read_cutouts
from skydiff.imaging.exposure import Exposure
from skydiff.realbogus.features import MIN_SIZE
from skydiff.site import Site
from skydiff.subtraction import Reference
from skydiff.training.examples import Examples

MAX_MARKS = 50_000
_BATCH = 500  # cutouts in memory at once

_NEWEST_MARKS = """
SELECT * FROM (
    SELECT DISTINCT ON (c.id) c.id, c.night, c.snr, m.label, m.id AS mark,
           (s.summary ->> 'difference_fwhm_px')::float8 AS fwhm
    FROM marks m JOIN candidates c ON c.id = m.candidate_id JOIN subtractions s ON s.id = c.subtraction_id
    WHERE m.undone_at IS NULL
    ORDER BY c.id, m.id DESC
) newest ORDER BY night DESC, mark DESC LIMIT %s
"""


def site_pairs(site: Site, count: int) -> Iterator[tuple[Exposure, Reference]]:
    """The newest calibrated CCDs with their references. The pipeline, which the library never imports, makes them."""
    yield from entry_points(group="skydiff.training")["site_pairs"].load()(site, count)


def marked_examples(site: Site) -> Examples | None:
    """Each marked candidate that still has its cutouts, by its newest mark. One marked for follow-up is real."""
    parts = []
    with db.connect(site) as conn:
        nights = groupby(db.rows(conn, _NEWEST_MARKS, [MAX_MARKS]), lambda row: row["night"])
        batches = [(night, batch) for night, rows in nights for batch in batched(rows, _BATCH, strict=False)]
        for night, batch in progress(batches, "Measuring marked candidates"):
            cutouts = read_cutouts(conn, night, [row["id"] for row in batch])
            for row in batch:
                if (cutout := cutouts.get(row["id"])) is not None and cutout.shape[-1] >= MIN_SIZE:
                    real = row["label"] != "bogus"
                    parts.append(Examples.measure(cutout[None], row["fwhm"], real=real, kind="marked", snr=row["snr"]))
    return Examples.join(parts) if parts else None
