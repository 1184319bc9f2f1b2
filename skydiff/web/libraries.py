"""astropy and matplotlib take as long to import as the rest of the server, and the scanning page needs neither.

So routes import them where they use them. Two threads that enter such a package at once can find it half made, so
those routes first wait for `load`, which imports them in one thread.
"""

import threading
from importlib import import_module

from fastapi import Depends

MODULES = (
    "astropy.table", "astropy.wcs", "skydiff.objects.lightcurve", "skydiff.objects.plot", "skydiff.plots.charts",
    "skydiff.web.finder", "skydiff.web.previews",
)  # fmt: skip
_loading = threading.Lock()


def load() -> None:
    with _loading:
        for name in MODULES:
            import_module(name)


LOADED = [Depends(load)]
