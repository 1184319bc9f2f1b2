"""`skydiff catalog`: the arguments. The work is in `actions`, which is imported only to run."""

import argparse
from collections.abc import Callable
from pathlib import Path

from skydiff.cli import add_json_option, add_site_option

_KINDS = ("star", "variable", "agn", "galaxy", "other", "none")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _action(name: str) -> Callable[[argparse.Namespace], None]:
    def run(args: argparse.Namespace) -> None:
        from skydiff.catalogs import actions

        getattr(actions, name)(args)

    return run


def _add(group: argparse._SubParsersAction, name: str, action: str, summary: str) -> argparse.ArgumentParser:
    parser = group.add_parser(name, help=summary, description=summary)
    add_site_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_action(action))
    return parser


def _add_kind(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kind", choices=_KINDS, help="what its rows are, for verdicts; none keeps it out of context")


def _add_cone(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ra", required=True, help="degrees, or hours as 12:30:49.4")
    parser.add_argument("--dec", required=True, help="degrees, or 12:23:28; write a negative one as --dec=-05:12:00")
    parser.add_argument("--radius", type=float, required=True, metavar="ARCSEC")


def catalog(parser: argparse.ArgumentParser) -> None:
    """Import, fetch, search and cross-match catalogues, and keep minor planets' orbits."""
    group = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    command = _add(group, "import", "import_", "Store a CSV, ECSV, FITS, Parquet or VOTable file of any size.")
    command.add_argument("file", type=Path, help="or a folder of Parquet files")
    command.add_argument("--name", required=True, help="replaces any catalogue of this name")
    _add_kind(command)
    command.add_argument("--ra-column", metavar="NAME")
    command.add_argument("--dec-column", metavar="NAME")
    command.add_argument("--ra-unit", choices=("deg", "hour", "rad"), help="overrides the file; rad applies to both")
    command.add_argument("--columns", type=_names, metavar="A,B", help="columns to keep, or a headerless file's names")
    command.add_argument("--table", help="the name or number of one of several tables in the file")

    _add(group, "list", "list_", "List the stored catalogues.")
    _add(group, "remove", "remove", "Delete a stored catalogue.").add_argument("name")

    command = _add(group, "cone", "cone", "Show the rows around a position, nearest first.")
    command.add_argument("name")
    _add_cone(command)
    command.add_argument("--columns", type=_names, metavar="A,B")
    command.add_argument("-o", "--output", type=Path, metavar="OUT.parquet", help="write the rows instead")

    command = _add(group, "match", "match", "Cross-match two catalogues.")
    command.add_argument("first", metavar="A", help="a stored catalogue, or a table file")
    command.add_argument("second", metavar="B", help="a stored catalogue, or a table file")
    command.add_argument("--radius", type=float, required=True, metavar="ARCSEC")
    command.add_argument("--nearest", action="store_true", help="keep only the nearest B for each A")
    command.add_argument("--spark", action="store_true", help="run on Spark, at the master in the settings")
    command.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.parquet")

    command = _add(group, "fetch", "fetch", "Download a catalogue for a survey's fields. Run it again to resume.")
    command.add_argument(
        "source", help="gaia, sdss-stars, sdss-quasars, panstarrs, or a VizieR table such as B/vsx/vsx"
    )
    command.add_argument("--name", help="the catalogue to write (default: named after the source)")
    command.add_argument("--fields", type=Path, metavar="TABLE", help="a table of field centres, with ra and dec")
    command.add_argument("--ra", help="the centre of one field")
    command.add_argument("--dec")
    command.add_argument("--radius-deg", type=float, help="of each field, unless the table has a radius_deg column")
    command.add_argument("--mag-limit", type=float, help="the faintest G or r magnitude to fetch")
    command.add_argument("--columns", type=_names, metavar="A,B", help="of a VizieR table, instead of its usual ones")
    _add_kind(command)

    command = _add(group, "context", "context", "Say what is known at a position.")
    command.add_argument("--ra", required=True)
    command.add_argument("--dec", required=True)
    command.add_argument("--mjd", type=float, help="UTC (default: now)")
    command.add_argument("--mag", type=float)

    orbits = group.add_parser("orbits", help="Keep the orbits of minor planets and comets.")
    group = orbits.add_subparsers(title="commands", metavar="COMMAND", required=True)
    command = _add(group, "import", "orbits_import", "Store MPCORB.DAT, CometEls.txt or files in their formats.")
    command.add_argument("files", type=Path, nargs="+", metavar="FILE")
    _add(group, "refresh", "orbits_refresh", "Download current orbits, and propagate them to the coming night.")
    command = _add(group, "prepare", "orbits_prepare", "Propagate the orbits to one UTC day and the next.")
    command.add_argument("--mjd", type=float, help="a time on the first day (default: now)")
    command = _add(group, "cone", "orbits_cone", "Show the minor planets around a position, seen from the geocentre.")
    _add_cone(command)
    command.add_argument("--mjd", type=float, help="UTC (default: now)")
