"""`skydiff filter`: its arguments. The work is in `actions`, which is loaded only when a command runs."""

import argparse
import re

from skydiff.broker.arguments import Actions, add_limit_option, add_survey_option, printable
from skydiff.cli import whole_number


def programme_list(text: str) -> list[int]:
    words = re.split(r"[,;\s]+", text.strip("[] "))
    if not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of programme ids, such as 1,2")
    return list(map(int, words))


def run(args: argparse.Namespace) -> None:
    from skydiff.broker.filters import actions

    actions.ACTIONS[args.action](args)


def filter_(parser: argparse.ArgumentParser) -> None:
    """Add, try and switch alert filters, written as MongoDB aggregation pipelines."""
    actions = Actions(parser)
    parser.set_defaults(run=run)

    def action(name: str, summary: str, subject: str | None = None, meaning: str = "") -> argparse.ArgumentParser:
        sub = actions.add(name, summary)
        if subject:
            sub.add_argument(subject, metavar=subject.upper(), help=meaning or "the filter's name")
        return sub

    add = action("add", "check a filter and store it, or its next version", "file", "a JSON list of stages")
    add.add_argument("--name", help="default: the file's name without .json")
    add.add_argument("--note", type=printable, help="what this version changes")
    add.add_argument("--off", action="store_true", help="store it switched off")
    action("list", "list the filters")
    show = action("show", "print a filter's pipeline", "name")
    action("versions", "list a filter's versions", "name")
    on = action("on", "switch a filter on, or go back to one of its versions", "name")
    action("off", "switch a filter off", "name")
    test = action("test", "replay stored alerts through a filter, keeping nothing", "filter", "its name, or a file")
    add_limit_option(test, 10_000)
    test.add_argument("--alert", "--candid", type=int, metavar="CANDID", help="say why this alert passed or failed")
    test.add_argument("--object", type=printable, metavar="ID", help="the same for each alert of this object")
    grant = action("grant", "set the programmes that an owner may see")
    grant.add_argument("owner", type=printable, metavar="OWNER")
    grant.add_argument("--programids", type=programme_list, required=True, metavar="1,2", help="replaces the old list")
    action("owners", "list the owners and their programmes")
    for sub in (show, on, test):
        sub.add_argument("--version", type=whole_number(1), help="default: the one in use")
    for sub in (add, test):
        add_survey_option(sub, "whose alerts it reads", required=sub is add)
        sub.add_argument("--dialect", type=str.lower, choices=("boom", "fritz"), help="default: inferred")
        sub.add_argument("--owner", type=printable, help="default: your login name")
        sub.add_argument("--programids", type=programme_list, metavar="1,2", help="default: all the owner may see")
