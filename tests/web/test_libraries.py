import subprocess
import sys

import pytest

SCRIPT = """
import sys
import skydiff.web.server
from skydiff.web import libraries
loaded = lambda: print(*(name in sys.modules for name in ("astropy", "matplotlib")))
loaded()
libraries.load()
loaded()
"""


def test_the_server_starts_without_its_slowest_imports():
    pytest.importorskip("fastapi")
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "False False\nTrue True\n"
