"""The last resort: ask astrometry.net's solve-field where an image is."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from astropy.io import fits

from skydiff.astrometry.solution import Field
from skydiff.astrometry.solver import Hint
from skydiff.io.fitsfiles import read_wcs

STARS = 300


def blind_hint(field: Field, scale_arcsec: float | None, *, seconds: float, config: Path | None = None) -> Hint | str:
    """Where solve-field puts the image, or why it does not. Its answer is only a hint, for our solver to check."""
    if seconds <= 0:
        return "solve-field is turned off"
    if (program := shutil.which("solve-field")) is None:
        return "solve-field, which needs none, is not installed"
    sources = field.sources[:STARS]
    with tempfile.TemporaryDirectory(prefix="skydiff-") as folder:
        stars = np.rec.fromarrays([sources.x + 1, sources.y + 1], names="X,Y")
        fits.BinTableHDU(stars).writeto(Path(folder, "stars.xyls"))
        command = [program, "stars.xyls", "--width", str(field.shape[1]), "--height", str(field.shape[0])]
        command += ["--no-plots", "--no-remove-lines", "--uniformize", "0", "--no-tweak", "--crpix-center"]
        command += ["--temp-dir", ".", "--cpulimit", str(max(1, round(seconds)))]
        command += ["--config", str(config.resolve())] if config else []
        if scale_arcsec:
            command += ["--scale-units", "arcsecperpix"]
            command += ["--scale-low", str(scale_arcsec / 2.2), "--scale-high", str(scale_arcsec * 2.2)]
        output = _run(command, folder, 3 * seconds)
        solved = Path(folder, "stars.wcs")
        wcs = read_wcs(fits.getheader(solved)) if solved.exists() else None
    if wcs is None:
        return "solve-field has no index files" if "at least one index" in output else "solve-field found no match"
    ra, dec = wcs.all_pix2world(field.middle, 0)[0]
    scale = 3600 * float(np.sqrt(abs(np.linalg.det(wcs.pixel_scale_matrix))))
    return Hint(centre=(float(ra), float(dec)), scale_arcsec=scale, origin="solve-field")


def _run(command: list[str], folder: str, seconds: float) -> str:
    """Run a program that starts others, and end them all if it overruns."""
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", process_group=0
    ) as process:
        try:
            return process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            return ""
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
