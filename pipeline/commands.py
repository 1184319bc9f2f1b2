"""`skydiff init`, `process`, `candidates`, `simulate` and `demo`."""

import argparse
import shlex
from pathlib import Path

from skydiff.cli import add_json_option, add_site_option, whole_number


def _size(text: str) -> tuple[int, int]:
    columns, _, rows = text.lower().partition("x")
    return whole_number(256, 16384)(rows or columns), whole_number(256, 16384)(columns)


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--frame", action="append", default=[], help="a frame's id or file name; may be repeated")
    parser.add_argument("--field", help="the frames of a field")
    parser.add_argument("--night", help="the frames of a night: its evening's date, `tonight` or `last`")


def init(parser: argparse.ArgumentParser) -> None:
    """Make a new site: its settings, landing folder and job script."""
    parser.add_argument("site", type=Path, metavar="SITE")
    camera = parser.add_mutually_exclusive_group()
    camera.add_argument("--camera", default="simulator", help="simulator (the default), ptf, generic or a TOML file")
    camera.add_argument(
        "--from",
        dest="frames",
        type=Path,
        nargs="+",
        default=[],
        metavar="FRAME",
        help="draft a profile from raw frames",
    )
    parser.set_defaults(run=_init)


def _init(args: argparse.Namespace) -> None:
    from pipeline.new_site import PROFILE_FILE, create_site

    site, unknowns = create_site(args.site, camera=args.camera, frames=args.frames)
    option = f"--site {shlex.quote(str(site.root))}"
    print(f"Made the site {site.root}; its settings are in skydiff.toml")
    if args.frames:
        print(f"Drafted {site.root / PROFILE_FILE}" + (". The frames did not tell:" if unknowns else ""))
        for unknown in unknowns:
            print(f"  - {unknown}")
    elif args.camera == "simulator":
        print(f"Its camera is the simulator's (see --camera and --from): skydiff simulate night {option} --frames 2")
    print(f"Frames go in {site.landing}, and this processes them: skydiff scheduler run {option}")


def process(parser: argparse.ArgumentParser) -> None:
    """Take raw frames to scored candidates now, or again as a new version.

    Under mpiexec or srun the ranks share each frame's CCDs.
    """
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("frames", type=Path, nargs="*", default=[], metavar="FRAME")
    given.add_argument("--job", type=int, help="run a job that the scheduler submitted")
    parser.add_argument("--ranks", type=whole_number(1, 100_000), help="without MPI (default: one a core)")
    parser.add_argument("--force", action="store_true", help="process a frame that validation rejects")
    add_site_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_process)


def _process(args: argparse.Namespace) -> int:
    from pipeline import workers
    from skydiff.site import Site

    site = Site.find(args.site)
    workers.preload()
    from pipeline import processing

    if args.job is not None:
        return processing.submitted_job(site, args.job)
    return processing.frames(site, args.frames, force=args.force, ranks=args.ranks, as_json=args.json)


def candidates(parser: argparse.ArgumentParser) -> None:
    """List the current real candidates, or write all of them, rejects included, to a file."""
    parser.add_argument("-o", "--output", type=Path, help="an .ecsv, .csv or .parquet file")
    add_selection(parser)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--real", action="store_true", help="leave the rejects out of a file")
    kinds.add_argument("--all", action="store_true", help="list the rejects too")
    parser.add_argument("--stacks", action="store_true", help="those of the nightly stacks instead")
    parser.add_argument("--limit", type=whole_number(1, 10**12), help="the newest only (default: 50 in a list)")
    add_site_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_candidates)


def _candidates(args: argparse.Namespace) -> None:
    from pipeline import export
    from pipeline.selection import chosen_frames
    from skydiff import db
    from skydiff.site import Site

    site = Site.find(args.site)
    with db.connect(site) as conn:
        frame_ids = chosen_frames(site, conn, args)
        if args.output:
            export.write(
                conn, export.Choice(frame_ids, args.real, args.limit, args.stacks), args.output, as_json=args.json
            )
        else:
            limit = args.limit or (None if args.json else 50)
            export.show(conn, export.Choice(frame_ids, not args.all, limit, args.stacks), as_json=args.json)


def simulate(parser: argparse.ArgumentParser) -> None:
    """Simulate raw frames whose truth is known."""
    kinds = parser.add_subparsers(metavar="WHAT", required=True)

    def add(name: str, summary: str, max_frames: int) -> argparse.ArgumentParser:
        kind = kinds.add_parser(name, help=summary, description=summary)
        kind.add_argument("--frames", type=whole_number(1, max_frames), required=True)
        kind.add_argument("--ccds", type=whole_number(1, 11), help="default: as before in this site, or 11")
        kind.add_argument("--size", type=_size, help="of a CCD (default: as before in this site, or 2048x4096)")
        kind.add_argument("--night", default="2026-12-25", help="the evening's date (default: %(default)s)")
        add_site_option(kind)
        kind.set_defaults(run=_simulate, what=name)
        return kind

    night = add(
        "night", "put raw frames in landing/, and install their calibrations, references and catalogues", 100_000
    )
    night.add_argument("--seed", type=whole_number(0, 2**63 - 1), default=0)
    night.add_argument("--fields", type=whole_number(1, 100), default=1, help="visited in turn (default: 1)")
    night.add_argument("--bare", action="store_true", help="install only the catalogues: build the rest yourself")
    add("calibrations", "put so many raw biases, and as many dome flats, in landing/", 100)


def _simulate(args: argparse.Namespace) -> None:
    from skydiff.cameras.nights import parse_night
    from skydiff.site import Site

    site = Site.find(args.site)
    options = {"frames": args.frames, "ccds": args.ccds, "shape": args.size, "night": parse_night(site, args.night)}
    from pipeline.simulation import simulate_calibrations, simulate_night

    if args.what == "calibrations":
        print(f"Wrote {len(simulate_calibrations(site, **options))} biases and flats to {site.landing}")
        return
    paths = simulate_night(site, seed=args.seed, fields=args.fields, bare=args.bare, **options)
    print(f"Wrote {len(paths)} frame{'s' * (len(paths) > 1)} to {site.landing}, and the truth to {site.root / 'truth'}")


def demo(parser: argparse.ArgumentParser) -> None:
    """Simulate a small night, process it, and show what was found beside the truth."""
    parser.add_argument("--site", type=Path, default=Path("skydiff-demo"), help="its folder (default: skydiff-demo)")
    parser.add_argument("--seed", type=whole_number(0, 2**63 - 1), default=0)
    add_json_option(parser)
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> int:
    from pipeline import workers

    workers.preload()
    from pipeline.demo import run_demo

    return run_demo(args.site, seed=args.seed, as_json=args.json)
