"""Imported once by the process that workers are forked from, so that they start warm and share its memory."""

import gc

gc.disable()

import astropy.wcs  # noqa: E402, F401
import pyarrow.compute  # noqa: E402, F401

import pipeline.serving  # noqa: E402, F401

gc.freeze()
gc.enable()
