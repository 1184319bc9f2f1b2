"""What the `broker`, `filter` and `stage` commands share."""

import argparse
from typing import TYPE_CHECKING

from skydiff.broker import SURVEYS
from skydiff.cli import add_json_option, add_site_option, whole_number

if TYPE_CHECKING:
    from psycopg import Connection


class Actions:
    """A command's subcommands. The name of the chosen one is `action` among the parsed arguments."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(dest="action", title="commands", metavar="COMMAND", required=True)

    def add(self, name: str, summary: str | None, *, table: bool = True) -> argparse.ArgumentParser:
        sub = self._subparsers.add_parser(name, help=summary, description=summary)
        add_site_option(sub)
        if table:
            add_json_option(sub)
        return sub


def printable(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 1000:
        raise argparse.ArgumentTypeError("needs one line of text, of at most 1,000 characters")
    return text.strip()


def add_survey_option(parser: argparse.ArgumentParser, meaning: str, *, required: bool = False) -> None:
    def survey(text: str) -> str:
        return "lsst" if text.lower() == "rubin" else text.lower()

    parser.add_argument("--survey", type=survey, choices=SURVEYS, required=required, help=meaning)


def add_limit_option(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--limit", type=whole_number(1), default=default, help="how many of the latest (default: %(default)s)"
    )


def connect(args: argparse.Namespace) -> Connection:
    from skydiff import db
    from skydiff.site import Site

    return db.connect(Site.find(args.site))
