"""`skydiff serve` and `skydiff explain`."""

import argparse
import re

from skydiff.cli import add_json_option, add_site_option
from skydiff.errors import InputError

WEB_MODULES = ("fastapi", "uvicorn", "python_multipart")
_EXPLAINED = {"mjd": ".5f", "flux": ".4g", "flux_err": ".3g", "mag": ".2f", "limit_mag": ".2f"}


def serve(parser: argparse.ArgumentParser) -> None:
    """Serve the scanning and operations pages

    On loopback no sign-in is needed. On any other address each user needs a token, made with --add-token.
    """
    add_site_option(parser)
    parser.add_argument("--host", help="the address to listen on (default: [web] host, 127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 for any free one (default: [web] port, 8000)")
    tokens = parser.add_argument_group("tokens", "These print their result and start no server.")
    action = tokens.add_mutually_exclusive_group()
    action.add_argument("--add-token", metavar="NAME", help="make a token, and print it this once")
    action.add_argument("--revoke-token", metavar="NAME")
    action.add_argument("--list-tokens", action="store_true")
    tokens.add_argument(
        "--role", type=str.lower, choices=("viewer", "scanner", "operator"), help="of a new token (default: scanner)"
    )
    tokens.add_argument("--programmes", nargs="+", metavar="ID", help="that a new token may see (default: 1, public)")
    add_json_option(tokens)  # type: ignore[arg-type]
    parser.set_defaults(run=_serve)


def _programmes(words: list[str] | None) -> list[int]:
    ids = " ".join(words or ["1"]).replace(",", " ").split()
    if not ids or not all(re.fullmatch(r"[0-9]{1,9}", word) for word in ids):
        raise InputError("--programmes takes whole numbers, such as 1,2")
    return [int(word) for word in ids]


def _manage_tokens(args: argparse.Namespace) -> None:
    from skydiff import db
    from skydiff.console import print_json, print_table
    from skydiff.site import Site
    from skydiff.web import tokens

    with db.connect(Site.find(args.site)) as conn:
        if args.add_token is not None:
            role, programids = args.role or "scanner", _programmes(args.programmes)
            token = tokens.add_token(conn, args.add_token, role=role, programids=programids)
            if args.json:
                return print_json({"name": args.add_token, "role": role, "programmes": programids, "token": token})
            return print(token)
        if args.revoke_token is not None:
            tokens.revoke_token(conn, args.revoke_token)
        print_table(tokens.list_tokens(conn), as_json=args.json, title="Tokens")


def _serve(args: argparse.Namespace) -> None:
    from importlib.util import find_spec

    from skydiff.site import Site

    if args.add_token is None and (args.role or args.programmes):
        raise InputError("--role and --programmes go with --add-token")
    if args.add_token is not None or args.revoke_token is not None or args.list_tokens:
        return _manage_tokens(args)
    if not all(map(find_spec, WEB_MODULES)):
        raise InputError("the web pages need the web extra: pip install 'skydiff[web]'")
    from skydiff.web.server import run

    run(Site.find(args.site), host=args.host, port=args.port)


def explain(parser: argparse.ArgumentParser) -> None:
    """Say why there is nothing at a position, image by image

    For each image that covers it: rejected, failed, masked, below threshold (with forced flux and limit), scored
    bogus, matched to a known object, or found.
    """
    parser.add_argument("position", nargs="+", metavar="RA DEC", help="degrees or sexagesimal, or an object's name")
    parser.add_argument("--radius", type=float, default=2.0, metavar="ARCSEC", help="to a candidate (default: 2)")
    parser.add_argument("--night", help="only this night: its evening's date, `tonight` or `last`")
    parser.add_argument("--limit", type=int, default=100, help="the newest images to explain (default: 100)")
    add_site_option(parser)
    add_json_option(parser)
    parser.set_defaults(run=_explain)


def _explain(args: argparse.Namespace) -> None:
    from dataclasses import asdict

    from skydiff import db
    from skydiff.cameras.nights import parse_night
    from skydiff.console import print_json, print_table
    from skydiff.coordinates import format_position
    from skydiff.site import Site
    from skydiff.web import explain as explaining
    from skydiff.web.objects import find_position
    from skydiff.web.tokens import User

    if not 0 < args.radius <= 60:
        raise InputError("--radius must be above 0 and at most 60 arcseconds")
    if not 0 < args.limit <= 100_000:
        raise InputError("--limit must be from 1 to 100000")
    site = Site.find(args.site)
    night = parse_night(site, args.night) if args.night else None
    with db.connect(site) as conn:
        ra, dec = find_position(conn, User("local", "viewer", None), *args.position)
        found = explaining.explain(
            site, conn, ra, dec, radius_arcsec=args.radius, night=night, limit=args.limit, show_progress=True
        )
    if args.json:
        return print_json(asdict(found))
    rows = [
        {"frame": image.frame or "nightly stack", "ccd": image.ccd, "filter": image.filter}
        | {
            name: None if (cell := getattr(image, name)) is None else format(cell, form)
            for name, form in _EXPLAINED.items()
        }
        | {"outcome": image.outcome.replace("_", " "), "object": image.object, "why": image.why}
        for image in found.images
    ]
    if rows:
        print_table(rows, title=format_position(ra, dec))
    print(found.summary)
