"""`skydiff db`."""

import argparse

from skydiff.cli import add_site_option
from skydiff.errors import InputError


def db(parser: argparse.ArgumentParser) -> None:
    """Start, stop or migrate the site's database, or open psql on it."""
    parser.add_argument("action", choices=["start", "stop", "migrate", "shell"])
    add_site_option(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    import signal
    import subprocess

    from skydiff.db.cluster import client
    from skydiff.db.connection import connect, conninfo, private_cluster
    from skydiff.db.migrate import migrate
    from skydiff.site import Site

    site = Site.find(args.site)
    cluster = private_cluster(site)
    if args.action == "migrate":
        with connect(site, migrate=False) as conn:
            applied = migrate(conn)
        print(f"Applied {', '.join(applied)}" if applied else "The database is up to date")
    elif args.action == "shell":
        connect(site).close()
        command, environment = client("psql", conninfo(site))
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C cancels psql's query, and must not end the session
        return subprocess.run(command, env=environment).returncode
    elif not cluster:
        raise InputError(f"this site uses the server in [database] url, which skydiff does not {args.action}")
    elif args.action == "start":
        started = cluster.start()
        connect(site).close()
        print(f"Started the database in {cluster.folder}" if started else "The database is running already")
    else:
        print("Stopped the database" if cluster.stop() else "The database is not running")
    return 0
