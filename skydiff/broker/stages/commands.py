"""`skydiff stage`: its arguments. The work is in `actions`, which is loaded only when a command runs."""

import argparse

from skydiff.broker.arguments import Actions, add_limit_option, add_survey_option, printable


def run(args: argparse.Namespace) -> None:
    from skydiff.broker.stages import actions

    actions.ACTIONS[args.action](args)


def stage(parser: argparse.ArgumentParser) -> None:
    """List and try the broker's Python stages, and see what they found."""
    action = Actions(parser).add
    parser.set_defaults(run=run)
    action("list", "check the site's stages and list them in the order in which they run")
    action("properties", "list the properties of every context")
    test = action("test", "run the stages on stored alerts, keeping nothing")
    add_survey_option(test, "default: all")
    add_limit_option(test, 10_000)
    add_limit_option(action("rare", "list the latest alerts that a stage marked as rare"), 100)
    history = action("history", "show all that the stages wrote for an object")
    history.add_argument("object", type=printable, metavar="OBJECT", help="its id, such as ZTF20aacbyec")
    external = action("external", "store another telescope's events, for stages to combine with alerts")
    external.add_argument("file", metavar="FILE", help="a table with name, ra, dec, time and optionally radius_arcsec")
    external.add_argument("--source", type=printable, required=True, help="the telescope or service")
