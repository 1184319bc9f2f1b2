"""A private PostgreSQL cluster in one folder, reached through a socket that only the folder's owner can open."""

import fcntl
import os
import pwd
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from skydiff.errors import SkydiffError
from skydiff.io.atomic import make_folder

USER = "skydiff"
SOCKET = ".s.PGSQL.5432"
MAX_SOCKET_BYTES = 107
LAUNCH_PATIENCE_S = 20
NOBODY = 65534
AS_NOBODY = ("unshare", "--user", f"--map-user={NOBODY}", f"--map-group={NOBODY}")
SETTINGS = """
listen_addresses = ''
port = 5432
unix_socket_directories = '.'
max_connections = 200
shared_buffers = 256MB
max_wal_size = 2GB
random_page_cost = 1.1
jit = off
timezone = 'UTC'
dynamic_shared_memory_type = mmap
"""


def program(name: str, *, major: str | None = None) -> Path:
    """One of PostgreSQL's programs: of the major version asked for, else the newest installed."""
    packaged = {
        folder.parent.name.removeprefix("pgsql-"): folder
        for pattern in ("lib/postgresql/*/bin", "pgsql-*/bin")
        for folder in Path("/usr").glob(pattern)
        if (folder / name).exists()
    }
    if major in packaged:
        return packaged[major] / name
    if packaged and major is None:
        return packaged[max(packaged, key=float)] / name
    if found := shutil.which(name):
        return Path(found)
    raise SkydiffError(
        f"PostgreSQL{f' {major}' if major else ''} is not installed (no {name}): "
        "run `sudo apt-get install postgresql`, or set [database] url to a server"
    )


def client(name: str, address: str, *, major: str | None = None) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a program that connects. A password goes where `ps` does not show it."""
    options = {key: str(text) for key, text in conninfo_to_dict(address).items()}
    environment = os.environ | ({"PGPASSWORD": options.pop("password")} if "password" in options else {})
    return [str(program(name, major=major)), f"--dbname={make_conninfo(**options)}"], environment


def user_name(uid: int | None = None) -> str | None:
    """Of this process by default. None in a container whose user is not in the password file."""
    try:
        return pwd.getpwuid(os.geteuid() if uid is None else uid).pw_name
    except KeyError:
        return None


def _run_as(uid: int, gid: int, command: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    """PostgreSQL refuses root and nameless users, so they become `nobody` in a user namespace."""
    other = uid != os.geteuid()
    return subprocess.run(
        command if uid and user_name(uid) else [*AS_NOBODY, *command],
        cwd=folder,
        env={key: text for key, text in os.environ.items() if not key.startswith("PG")},
        user=uid if other else None,
        group=gid if other else None,
        extra_groups=[] if other else None,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def _can_reach(uid: int, gid: int, folder: Path) -> bool:
    """In a user namespace, even root cannot enter another user's private folder."""
    with suppress(OSError):
        return _run_as(uid, gid, ["/bin/sh", "-c", 'test -d "$0"', str(folder)], folder).returncode == 0
    return False


@cache
def _alias(folder: Path, inode: int, pid: int) -> str:
    """A short name for a folder, valid while this process lives."""
    return f"/proc/{pid}/fd/{os.open(folder, os.O_PATH)}"


@dataclass(frozen=True)
class Cluster:
    folder: Path

    @property
    def data(self) -> Path:
        return self.folder / "data"

    @property
    def log(self) -> Path:
        return self.folder / "postgres.log"

    @property
    def host(self) -> str:
        """The socket's folder, as libpq wants it: short, and with no comma."""
        fits = len(os.fsencode(self.data / SOCKET)) <= MAX_SOCKET_BYTES and "," not in str(self.data)
        if fits or not self.data.exists():
            return str(self.data)
        return _alias(self.data, self.data.stat().st_ino, os.getpid())

    @property
    def address(self) -> str:
        """The connection string."""
        return make_conninfo(host=self.host, port=5432, user=USER, dbname="postgres")

    def is_running(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return self.data.exists() and probe.connect_ex(f"{self.host}/{SOCKET}") == 0

    def start(self) -> bool:
        """Start the server, making the cluster first if need be. False if it was running already."""
        with self._locked():
            if self.is_running():
                return False
            self._refuse_other_host()
            if not self.data.exists():
                self._create()
            self._forget_original()
            self._launch()
            (self.folder / "host").write_text(socket.gethostname())
            return True

    def stop(self, *, mode: str = "fast") -> bool:
        """Stop the server. False if it was not running."""
        if not self.data.exists():
            return False
        with self._locked():
            if not self.is_running():
                return False
            self._run("pg_ctl", "stop", "--wait", "-D", "data", "-m", mode)
            return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        make_folder(self.folder)
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _refuse_other_host(self) -> None:
        """PostgreSQL's own lock cannot see a server on another machine, and two would destroy the data."""
        marker = self.folder / "host"
        if (self.data / "postmaster.pid").exists() and marker.exists():
            host = marker.read_text()
            if host != socket.gethostname():
                raise SkydiffError(
                    f"the site's private database was left running on {host}: work there, or set [database] url. "
                    f"If it no longer runs there, remove {marker}"
                )

    def _forget_original(self) -> None:
        """A copy of a site whose server was running has that server's lock files, and would wait for it to end."""
        lock = self.data / "postmaster.pid"
        with suppress(OSError, IndexError):
            if not Path(os.fsdecode(lock.read_bytes().splitlines()[1])).samefile(self.data):
                (self.data / f"{SOCKET}.lock").unlink(missing_ok=True)
                lock.unlink()

    def _launch(self) -> None:
        """The locks may be held by a server that was killed and is going, or by one whose starter was killed."""
        deadline = time.monotonic() + LAUNCH_PATIENCE_S
        while True:
            try:
                return self._run("pg_ctl", "start", "--wait", "--timeout=600", "-D", "data", "-l", self.log.name)
            except SkydiffError as error:
                if self.is_running():
                    return None
                if time.monotonic() > deadline or not re.search("lock file|still in use", str(error)):
                    raise
                time.sleep(0.3)

    def _create(self) -> None:
        new = self.folder / "new"
        shutil.rmtree(new, ignore_errors=True)
        if os.geteuid() == 0:
            self._choose_owner()
        self._run("initdb", "-D", new.name, "-U", USER, "-E", "UTF8", "--locale=C", "--auth=trust", "--no-sync")
        with (new / "postgresql.conf").open("a") as settings:
            settings.write(SETTINGS)
        new.rename(self.data)

    def _choose_owner(self) -> None:
        """Root keeps the folder if it can. Else it goes to the owner of a folder above, as under sudo in a home."""
        owners = [(facts.st_uid, facts.st_gid) for facts in map(Path.stat, [self.folder, *self.folder.parents])]
        for uid, gid in dict.fromkeys([*owners, (NOBODY, NOBODY)]):
            if _can_reach(uid, gid, self.folder):
                os.chown(self.folder, uid, gid)
                return

    def _run(self, name: str, *arguments: str) -> None:
        """One of PostgreSQL's programs. Root runs it as the folder's owner."""
        version = self.data / "PG_VERSION"
        command = [str(program(name, major=version.read_text().strip() if version.exists() else None)), *arguments]
        owner = self.folder.stat()
        uid, gid = (owner.st_uid, owner.st_gid) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        # A program that cannot find its way back to this folder would go on in the one where it is installed.
        if not _can_reach(uid, gid, self.folder):
            raise SkydiffError(
                f"{self.folder}: PostgreSQL must run as an ordinary user, and none can reach this folder: "
                "allow it with `chmod o+x` on the folders above, work as another user, or set [database] url"
            )
        done = _run_as(uid, gid, command, self.folder)
        if done.returncode:
            lines = self.log.read_text(errors="replace").splitlines()[-5:] if self.log.exists() else []
            cause = next((line for line in reversed(lines) if "FATAL" in line), " ".join(done.stderr.split()))
            raise SkydiffError(f"{self.folder}: {name} failed: {cause}")
