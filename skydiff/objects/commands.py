"""`skydiff lightcurve`."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from skydiff.cli import add_json_option, add_site_option
from skydiff.errors import InputError

if TYPE_CHECKING:
    from skydiff.objects.point import Point

_DIGITS = {
    "mjd": ".5f",
    "flux": ".5g",
    "flux_err": ".3g",
    "snr": ".1f",
    "mag": ".3f",
    "mag_err": ".3f",
    "limit_mag": ".2f",
}
_PLOT_FORMATS = ("png", "svg", "pdf")


def lightcurve(parser: argparse.ArgumentParser) -> None:
    """Forced PSF photometry at one place over all differences, with upper limits

    In a site, give an object's name or a position. Without one, give .diff.fits files, and --pixel or --ra and --dec.
    """
    parser.add_argument("targets", nargs="*", metavar="NAME | RA DEC | DIFF")
    parser.add_argument("--ra", help="degrees, or hours:minutes:seconds")
    parser.add_argument("--dec", help="degrees, or degrees:minutes:seconds")
    parser.add_argument("--pixel", type=float, nargs=2, metavar=("X", "Y"), help="of the reference, from 0")
    parser.add_argument("--stacks", action="store_true", help="measure the site's nightly stacks instead")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.ecsv", help="also write the table")
    parser.add_argument("--plot", type=Path, metavar="OUT.png", help=f"also draw it ({', '.join(_PLOT_FORMATS)})")
    add_site_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_run)


def _from_site(args: argparse.Namespace, sky: tuple[float, float] | None) -> tuple[str, list[Point]]:
    from skydiff import db
    from skydiff.coordinates import format_position, parse_position
    from skydiff.objects.lightcurve import site_lightcurve
    from skydiff.objects.naming import find_object
    from skydiff.site import Site

    if args.pixel or bool(sky) == bool(args.targets):
        raise InputError("give one object's name or one position, or .diff.fits files with --pixel X Y")
    site, text = Site.find(args.site), " ".join(args.targets).strip()
    with db.connect(site) as conn:
        name = ""
        if re.match(r"sky", text, re.IGNORECASE):
            name, *sky = find_object(conn, text)  # type: ignore[assignment]
        ra, dec = sky or parse_position(*args.targets)
        points = site_lightcurve(site, conn, ra, dec, stacks=args.stacks)
    if not points:
        raise InputError(f"no {'stack' if args.stacks else 'difference'} covers {format_position(ra, dec)}")
    return f"{name}  {format_position(ra, dec)}".strip(), points


def _measure(args: argparse.Namespace) -> tuple[str, list[Point]]:
    from skydiff.coordinates import format_position, parse_position
    from skydiff.ensembles.members import check_paths
    from skydiff.objects.lightcurve import file_lightcurve

    if (args.ra is None) != (args.dec is None):
        raise InputError("--ra and --dec go together")
    sky = None if args.ra is None else parse_position(args.ra, args.dec)
    if not any(re.search(r"\.(fits?|fz|gz)$", word, re.IGNORECASE) or Path(word).is_file() for word in args.targets):
        return _from_site(args, sky)
    if bool(args.pixel) == bool(sky):
        raise InputError("with files, give either --pixel X Y or --ra and --dec")
    check_paths(args.targets, [path for path in (args.output, args.plot) if path])
    title = format_position(*sky) if sky else "Pixel ({:g}, {:g}) of the reference".format(*args.pixel)
    return title, file_lightcurve([Path(word) for word in args.targets], pixel=args.pixel, sky=sky)


def _run(args: argparse.Namespace) -> None:
    from skydiff.console import print_table
    from skydiff.imaging.flags import flag_names
    from skydiff.io.atomic import atomic_path, make_folder
    from skydiff.objects.table import write_lightcurve

    if args.output and args.output.suffix.lower() != ".ecsv":
        raise InputError(f"{args.output}: the table's name must end in .ecsv")
    if args.plot and args.plot.suffix[1:].lower() not in _PLOT_FORMATS:
        raise InputError(f"{args.plot}: the plot's name must end in .{', .'.join(_PLOT_FORMATS)}")
    title, points = _measure(args)
    rows = [point.as_row() for point in points]
    for path in filter(None, (args.output, args.plot)):
        make_folder(path.parent)
    if args.output:
        write_lightcurve(points, args.output, title=title)
    if args.plot:
        from skydiff.objects.plot import plot_lightcurve

        with atomic_path(args.plot) as partial:
            plot_lightcurve(points, partial, title=title, format=args.plot.suffix[1:].lower())
    if not args.json:
        rows = [
            {key: None if row[key] is None else format(row[key], digits) for key, digits in _DIGITS.items()}
            | {"filter": row["filter"], "flags": " ".join(flag_names(row["flags"]) + ["poor"] * (not row["is_good"]))}
            | {"source": row["source"]}
            for row in rows
        ]
    print_table(rows, as_json=args.json, title=title)
