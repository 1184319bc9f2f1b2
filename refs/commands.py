"""`skydiff coadd` and `skydiff refs`."""

import argparse
import sys
from pathlib import Path

from skydiff.cli import add_json_option, add_site_option, add_threads_option, report
from skydiff.ensembles.commands import add_build_options, build
from skydiff.errors import InputError


def coadd(parser: argparse.ArgumentParser) -> None:
    """Combine images of one field into a reference

    The images are aligned by their stars, scaled, weighted and cleared of cosmic rays, asteroids and streaks. The
    result has the grid and the flux scale of the first. It needs no site.
    """
    parser.add_argument("images", nargs="+", metavar="IMG", help="calibrated FITS images")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT.fits")
    parser.add_argument("--best", type=int, metavar="N", help="use only the N deepest images")
    parser.add_argument("--keep-poor", action="store_true", help="also use images of poor seeing or depth")
    parser.add_argument("--union", action="store_true", help="widen the grid to all that two images cover")
    parser.add_argument("--mixed-filters", action="store_true", help="allow images in different filters")
    add_threads_option(parser, 4)
    add_json_option(parser)
    parser.set_defaults(run=_run_coadd)


def _run_coadd(args: argparse.Namespace) -> None:
    import tempfile
    from functools import partial

    from refs.files import describe_inputs, write_reference
    from skydiff.console import print_table
    from skydiff.ensembles.members import Members, check_paths
    from skydiff.imaging.coadd import coadd
    from skydiff.imaging.exposure import Exposure
    from skydiff.io.atomic import make_folder
    from skydiff.io.images import read_exposure

    if args.best is not None and args.best < 2:
        raise InputError(f"too few inputs: --best is {args.best}, and a coadd needs 2")
    if args.output.is_dir():
        raise InputError(f"{args.output}: is a folder; give the name of the file to write")
    check_paths(args.images, [args.output])
    members = Members(mixed_filters=args.mixed_filters)

    def load(path: str) -> Exposure:
        exposure = read_exposure(path)
        members.admit(path, exposure.data, exposure.cards)
        return exposure

    make_folder(args.output.parent)
    try:
        stream = tempfile.TemporaryFile(dir=args.output.parent)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{args.output.parent}: cannot write in this folder: {error.strerror}") from error
    with stream:
        made = coadd(
            [partial(load, path) for path in args.images],
            union=args.union,
            keep_poor=args.keep_poor,
            max_inputs=args.best,
            stream=stream,
            threads=args.threads,
        )
    figures = write_reference(args.output, made, threads=args.threads)
    for item in made.inputs:
        if item.left_out:
            print(f"skydiff: {item.name}: left out, as {item.left_out}", file=sys.stderr)
    width, height = made.exposure.data.shape[::-1]
    if not args.union and (other := made.other_shape):
        print(
            f"skydiff: mixed shapes: {other.name} has {other.measured.shape[1]} x {other.measured.shape[0]} pixels, "
            f"and the coadd has {width} x {height}, as the first image does; --union widens it",
            file=sys.stderr,
        )
    depth = "" if figures["limiting_mag"] is None else f", 5-sigma limit {figures['limiting_mag']:.2f} mag"
    print_table(describe_inputs(made), as_json=args.json)
    if not args.json:
        count = made.exposure.cards["NCOMBINE"]
        print(f"{args.output}: {count} images, FWHM {figures['fwhm_px']:.2f} px{depth}, {figures['sources']} sources")


def refs(parser: argparse.ArgumentParser) -> None:
    """Build, import or list the site's reference images."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    building = actions.add_parser("build", help="build a reference for each field that has frames enough and none yet")
    building.add_argument("--field", help="only this field")
    building.add_argument("--filter", help="only this filter")
    add_build_options(building)
    building.set_defaults(run=_run_build)
    importing = actions.add_parser("import", help="install finished references")
    importing.add_argument("images", nargs="+", metavar="IMG", help="FITS images with a WCS")
    importing.add_argument("--filter", help="default: the header's")
    importing.add_argument("--zero-point", type=float, metavar="MAG", help="of one count (default: the header's)")
    add_site_option(importing)
    importing.set_defaults(run=_run_import)
    listing = actions.add_parser("list", help="list the references")
    add_site_option(listing)
    add_json_option(listing)
    listing.set_defaults(run=_run_list)


def _run_build(args: argparse.Namespace) -> int:
    def wanted(key: str) -> bool:
        field, _, band = key.rpartition("/")
        return (args.field or field).lower() == field.lower() and args.filter in (None, band)

    return build(args, ["reference"], wanted if args.field or args.filter else None)


def _run_import(args: argparse.Namespace) -> int:
    from dataclasses import replace

    from refs.store import store_reference
    from skydiff import db
    from skydiff.cameras.frames import find_filter
    from skydiff.cameras.profile import site_profile
    from skydiff.console import progress
    from skydiff.io.images import read_exposure
    from skydiff.site import Site

    if args.zero_point is not None and not abs(args.zero_point) < 100:
        raise InputError(f"--zero-point is {args.zero_point}, which is not a magnitude")
    site, status = Site.find(args.site), 0
    profile = site_profile(site)
    with db.connect(site) as conn:
        for path in progress(args.images, "Importing"):
            try:
                exposure = read_exposure(path)
                if args.zero_point is not None:
                    exposure = replace(exposure, zero_point=args.zero_point)
                if not (band := args.filter or find_filter(exposure.cards, profile)):
                    raise InputError(f"{path}: its header names no filter; give --filter")
                if profile.filters and band not in profile.filters:
                    allowed = ", ".join(profile.filters)
                    raise InputError(f"{path}: its filter '{band}' is not the camera's ({allowed}); give --filter")
                print(f"{path}: reference {store_reference(site, conn, exposure, filter=band)}, filter {band}")
                if exposure.zero_point is None:
                    print(f"skydiff: {path}: has no zero point; --zero-point gives one", file=sys.stderr)
            except InputError as error:
                status = report(error)
    return status


def _run_list(args: argparse.Namespace) -> None:
    from skydiff import db
    from skydiff.console import print_table
    from skydiff.site import Site

    with db.connect(Site.find(args.site)) as conn:
        rows = db.rows(
            conn,
            """SELECT id, field, ccd, filter, version, is_best, round(ra::numeric, 4)::float8 AS ra,
                      round("dec"::numeric, 4)::float8 AS "dec", n_images,
                      round(seeing_arcsec::numeric, 2)::float8 AS seeing_arcsec,
                      round(limiting_mag::numeric, 2)::float8 AS limiting_mag, path
               FROM reference_images ORDER BY field, filter, ccd, id""",
        )
    print_table(rows, as_json=args.json, title="References")
