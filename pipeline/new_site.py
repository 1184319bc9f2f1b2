"""Making a site."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from skydiff.db.cluster import user_name
from skydiff.errors import InputError
from skydiff.io.atomic import atomic_path, make_folder
from skydiff.site import SETTINGS_FILE, Site

PROFILE_FILE = "camera.toml"
# How each file of the `slurm` package takes a path.
QUOTING: dict[str, Callable[[str], str]] = {
    "job.sbatch": shlex.quote,
    "crontab": lambda text: shlex.quote(text).replace("%", r"\%"),
    "skydiff.service": lambda text: json.dumps(text, ensure_ascii=False).replace("%", "%%").replace("$", "$$"),
}


def write_new(path: Path, text: str) -> None:
    """A file that the operator may have edited is never replaced."""
    if not path.exists():
        with atomic_path(path) as partial:
            partial.write_text(text, encoding="utf-8")


def write_slurm_files(site: Site) -> None:
    make_folder(site.root / "slurm")
    for name, quote in QUOTING.items():
        words = {
            "@SITE@": quote(str(site.root)),
            "@PYTHON@": quote(sys.executable),
            "@USER@": user_name() or str(os.geteuid()),
        }
        pieces = re.split(f"({'|'.join(words)})", (files("slurm") / name).read_text())
        write_new(site.root / "slurm" / name, "".join(words.get(piece, piece) for piece in pieces))


def relocate_slurm_files(site: Site) -> list[str]:
    """Name this site in files copied from another, and this Python if theirs is gone. Returns those that changed."""
    paths = [path for name in QUOTING if (path := site.root / "slurm" / name).is_file()]
    texts = {path: os.fsdecode(path.read_bytes()) for path in paths}
    moves = {}
    for key, word in re.findall(r"(?m)^(SITE|PYTHON)=(.+)$", texts.get(site.root / "slurm" / "job.sbatch", "")):
        with suppress(ValueError):  # the operator has made it more than a path
            (former,) = shlex.split(word, comments=True)
            if key == "SITE" or (Path(former).is_absolute() and not Path(former).exists()):
                moves[former] = str(site.root) if key == "SITE" else sys.executable
    changed = []
    for path, text in texts.items() if moves else ():
        quote = QUOTING[path.name]
        words = {quote(former): quote(now) for former, now in moves.items()}
        pieces = re.split(rf"(?<=[\s=])({'|'.join(map(re.escape, words))})(?!\S)", text)
        if (edited := "".join(words.get(piece, piece) for piece in pieces)) != text:
            path.write_bytes(os.fsencode(edited))
            changed.append(path.name)
    return changed


def create_site(folder: Path, *, camera: str = "simulator", frames: Sequence[Path] = ()) -> tuple[Site, list[str]]:
    """Make a site, with a profile drafted from `frames` if there are any. Also returns what the draft left open."""
    site = Site(folder.expanduser().resolve())
    if (site.root / SETTINGS_FILE).exists():
        raise InputError(f"{site.root} is a site already")
    profile_text, unknowns = None, []
    if frames:
        from skydiff.cameras.draft import draft_profile

        draft = draft_profile(list(frames))
        profile_text, unknowns = draft.text, draft.unknowns
    else:
        from skydiff.cameras.profile import load_profile

        load_profile(camera)
        if Path(camera).suffix:
            profile_text = Path(camera).expanduser().read_text(encoding="utf-8-sig")
    make_folder(site.landing)
    if profile_text is not None:
        camera = PROFILE_FILE
        if (site.root / camera).exists() and (site.root / camera).read_text(encoding="utf-8-sig") != profile_text:
            raise InputError(f"{site.root / camera} exists already: give it as --camera, or move it away")
        write_new(site.root / camera, profile_text)
    write_slurm_files(site)
    settings = (files("pipeline") / SETTINGS_FILE).read_text()
    write_new(site.root / SETTINGS_FILE, settings.replace("@PROFILE@", json.dumps(camera)))
    return site, unknowns
