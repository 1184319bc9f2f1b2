"""Where compiled loops go, tried on a copy of `skydiff.jit` laid out as an installation."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import skydiff

LOOPS = """
import sys
from skydiff.constants import STEP
from skydiff.inner import scaled
from skydiff.jit import jit

@jit
def advance(x):
    return scaled(x) + STEP

print(flush=True)
sys.stdin.read()
print(advance(1), "loaded" if advance.stats.cache_hits else "compiled")
"""
INNER = """
from skydiff.jit import jit

@jit
def scaled(x):
    return {factor} * x
"""
# Root may write anywhere until it gives up its capabilities.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


class Installation:
    def __init__(self, root):
        self.root, self.package = root, root / "lib" / "skydiff"
        for name in "lib/skydiff", "home", "tmp":
            (root / name).mkdir(parents=True)
        for name in "__init__.py", "jit.py":
            shutil.copy(Path(skydiff.__file__).with_name(name), self.package)
        (self.package / "loops.py").write_text(LOOPS)
        self.install()

    def install(self, *, step=1, factor=1):
        (self.package / "constants.py").write_text(f"STEP = {step}")
        (self.package / "inner.py").write_text(INNER.format(factor=factor))

    def run_together(self, count):
        """What each of some processes says, that are let go once they have all started."""
        command = [*UNPRIVILEGED, sys.executable, "-B", "-m", "skydiff.loops"]
        environment = {"HOME": self.root / "home", "TMPDIR": self.root / "tmp", "PATH": os.environ["PATH"]}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with ExitStack() as stack:
            ranks = [
                stack.enter_context(subprocess.Popen(command, cwd=self.package.parent, env=environment, **pipes))
                for _ in range(count)
            ]
            for rank in ranks:
                rank.stdout.readline()
            for rank in ranks:
                rank.stdin.close()
            return sorted(rank.stdout.read().strip() for rank in ranks)

    def run(self):
        return self.run_together(1)[0]

    def holders(self):
        return {path.relative_to(self.root).parts[0] for path in self.root.rglob("*.nbc")}


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


@pytest.mark.parametrize(("read_only", "holder"), [(["lib/skydiff"], "home"), (["lib/skydiff", "home"], "tmp")])
def test_a_read_only_installation_compiles_once(installation, read_only, holder):
    for name in read_only:
        (installation.root / name).chmod(0o555)
    assert [installation.run(), installation.run()] == ["2 compiled", "2 loaded"]
    assert installation.holders() == {holder}


def test_a_temporary_folder_that_others_can_write_is_not_used(installation):
    for name in "lib/skydiff", "home":
        (installation.root / name).chmod(0o555)
    shared = installation.root / "tmp" / f"skydiff-{os.geteuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert installation.run() == "2 compiled"
    assert installation.holders() == set()


def test_an_upgrade_of_another_file_compiles_again(installation):
    assert installation.run() == "2 compiled"
    assert installation.holders() == {"lib"}
    installation.install(step=5)
    assert installation.run() == "6 compiled"
    installation.install(step=5, factor=3)
    assert [installation.run(), installation.run()] == ["8 compiled", "8 loaded"]


def test_one_of_eleven_processes_that_start_together_compiles_and_the_others_load(installation):
    assert installation.run_together(11) == ["2 compiled"] + ["2 loaded"] * 10


def test_a_cache_that_can_no_longer_be_written_stops_nothing(installation):
    installation.run()
    for folder in installation.package.glob("__pycache__/kernels/*"):
        folder.chmod(0o555)
    installation.install(step=5)
    assert [installation.run(), installation.run()] == ["6 compiled", "6 compiled"]


def test_an_upgrade_whose_code_could_not_be_saved_does_not_run_the_former_code(installation):
    """numba writes the index first, and uses the names of the former files again."""
    installation.run()
    former = {path: path.read_bytes() for path in installation.package.rglob("*.nbc")}
    (installation.package / "loops.py").write_text(LOOPS.replace("+ STEP", "- STEP"))
    assert installation.run() == "0 compiled"
    for path, content in former.items():
        path.write_bytes(content)
    assert installation.run_together(2) == ["0 compiled", "0 loaded"]


def test_damaged_files_are_replaced(installation):
    def blanked(content):
        start = content.index(b"\x7fELF") + 64
        return content[:start] + bytes(512) + content[start + 512 :]

    installation.run()
    for pattern, damage in ("*.nbi", lambda _: b""), ("*.nbc", lambda content: content[:999]), ("*.nbc", blanked):
        for path in installation.package.rglob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert installation.run_together(2) == ["2 compiled", "2 loaded"]


def test_files_that_another_user_keeps_private_are_replaced(installation):
    installation.run()
    for path in installation.package.rglob("*.nb?"):
        path.chmod(0)
    assert [installation.run(), installation.run()] == ["2 compiled", "2 loaded"]
