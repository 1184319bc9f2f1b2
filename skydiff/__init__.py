"""skydiff finds new things in the sky. `skydiff.subtract(science, reference)` is the short way in."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that commands that need no pixels start quickly.
_HOMES = {
    "subtract": "skydiff.subtraction",
    "Reference": "skydiff.subtraction",
    "Settings": "skydiff.subtraction",
    "Exposure": "skydiff.imaging.exposure",
    "Flag": "skydiff.imaging.flags",
    "read_exposure": "skydiff.io.images",
    "write_products": "skydiff.io.products",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'skydiff' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
