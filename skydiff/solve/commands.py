"""`skydiff solve`."""

import argparse
import sys
from pathlib import Path

from skydiff.cli import add_json_option
from skydiff.errors import InputError


def solve(parser: argparse.ArgumentParser) -> None:
    """Find an image's WCS and zero point from a table of stars.

    The pointing and scale need only be rough, and rotation and parity are found. By default they come from the
    image's WCS, or from its RA, DEC and PIXSCALE cards and their synonyms.
    """
    parser.add_argument("image", help="a FITS image, or one extension as 'frame.fits[2]'")
    parser.add_argument("--catalog", required=True, type=Path, metavar="TABLE", help="stars, with ra, dec and mag")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the FITS file to write")
    parser.add_argument(
        "--columns",
        nargs="+",
        default=[],
        metavar="RA,DEC,MAG",
        help="the table's columns of RA, Dec and magnitude; or, if it has no header, a name for each column in order",
    )
    parser.add_argument("--ra", help="of the image's centre: degrees, or hours as 11:33:41.6")
    parser.add_argument("--dec", help="degrees, decimal or as -05:30:00")
    parser.add_argument("--scale-arcsec", type=float, help="the size of a pixel")
    parser.add_argument("--search-deg", type=float, default=1.0, help="how far off the pointing may be (default: 1)")
    parser.add_argument("--epoch", type=float, default=2016.0, help="of a table with no epoch column (default: 2016)")
    parser.add_argument("--profile", default="generic", help="the camera profile that names the header's keywords")
    parser.add_argument("--solve-field-config", metavar="FILE", help="the list of solve-field's index files")
    add_json_option(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if (args.ra is None) != (args.dec is None):
        raise InputError("give both --ra and --dec, or neither")
    if args.scale_arcsec is not None and not 0.001 <= args.scale_arcsec <= 3600:
        raise InputError(f"--scale-arcsec must be from 0.001 to 3600, not {args.scale_arcsec:g}")
    from skydiff.cameras.profile import load_profile
    from skydiff.console import print_json
    from skydiff.coordinates import format_position, parse_position
    from skydiff.site import convert
    from skydiff.solve.files import solve_file
    from skydiff.solve.image import AstrometrySettings

    options = {name: getattr(args, name) for name in ("search_deg", "epoch", "solve_field_config")}
    result = solve_file(
        args.image,
        args.catalog,
        args.output,
        columns=[name.strip() for name in ",".join(args.columns).split(",") if name.strip()],
        pointing=None if args.ra is None else parse_position(args.ra, args.dec),
        scale_arcsec=args.scale_arcsec,
        profile=load_profile(args.profile),
        settings=convert(options, AstrometrySettings, "options"),
    )
    for warning in result.warnings:
        print(f"skydiff: {args.image}: {warning}", file=sys.stderr)
    found = result.summary
    if args.json:
        print_json(found)
        return
    print(f"{args.output}: centre {format_position(found['ra'], found['dec'])}, {found['scale_arcsec']:.4f} arcsec/px")
    print(f"  {found['stars']} stars, {found['rms_mas']:.0f} mas rms on each axis, degree {found['degree']}")
    if zero := result.zero_point:
        print(
            f"  zero point {zero.mean:.3f} +/- {zero.error:.3f} from {zero.stars} stars; limit {zero.limiting_mag:.2f}"
        )
