"""A site's own images, made again from the raw frames, for retraining the real/bogus forest."""

from collections.abc import Iterator

from pipeline.steps import calibrate, reference
from pipeline.target import RawFrame
from skydiff import db
from skydiff.cameras.raw import read_ccd
from skydiff.cli import report
from skydiff.errors import SkydiffError
from skydiff.imaging.exposure import Exposure
from skydiff.site import Site
from skydiff.subtraction import Reference


def site_pairs(site: Site, count: int) -> Iterator[tuple[Exposure, Reference]]:
    """The calibrated CCD and the reference of each of the newest good subtractions, if their files remain."""
    with db.connect(site) as conn:
        newest = conn.execute(
            """SELECT frame_id, ccd, corners FROM subtractions WHERE is_current AND is_good AND frame_id IS NOT NULL
               ORDER BY night DESC, mjd DESC, ccd LIMIT %s""",
            [count],
        )
        for frame_id, ccd, corners in newest.fetchall():
            try:
                frame = RawFrame.load(site, conn, frame_id)
                science, _ = calibrate.run(conn, frame, ccd, read_ccd(frame.path, frame.profile, ccd))
                yield science, reference.run(conn, frame, corners)[0]
            except SkydiffError as error:
                report(error)
