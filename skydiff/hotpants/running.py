"""HOTPANTS's inputs into a subtraction, and the subtraction into HOTPANTS's outputs."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import IntFlag
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from skydiff import __version__
from skydiff.cameras.headers import image_header
from skydiff.cli import default_threads
from skydiff.errors import InputError
from skydiff.imaging.exposure import ZERO_POINT_CARDS, Exposure, Image, Mask
from skydiff.imaging.flags import MISSING, Flag
from skydiff.imaging.mesh import Mesh
from skydiff.io.atomic import atomic_path
from skydiff.io.fitsfiles import make_header, split_extension, write_hdu
from skydiff.io.images import read_exposure
from skydiff.subtraction import Subtraction, subtract


class Bit(IntFlag):
    """The bits of HOTPANTS's output mask."""

    NO_VALUE = 0x01
    HIGH = 0x02
    LOW = 0x04
    NAN = 0x08
    MASKED = 0x20
    SUSPECT = 0x40
    BAD_INPUT = 0x80
    BAD = 0x8000


_BITS = {
    MISSING | Flag.BAD_PIXEL: Bit.NO_VALUE | Bit.BAD_INPUT | Bit.BAD,
    Flag.SATURATED | Flag.BLEED: Bit.HIGH | Bit.BAD_INPUT | Bit.BAD,
    Flag.COSMIC_RAY | Flag.REFERENCE_DEFECT | Flag.STREAK | Flag.HALO: Bit.SUSPECT,
}
_OUTPUTS = ("outim", "oni", "omi", "ond", "oci")
_INPUTS = ("inim", "tmplim", "ini", "tni", "imi", "tmi")


@dataclass(frozen=True)
class _Layer:
    title: str
    data: Image
    fill: float
    scaling: tuple[float, float] | None  # BSCALE and BZERO, for 16-bit output


def _check_outputs(args: Namespace) -> dict[str, Path]:
    outputs = {flag: Path(name) for flag in _OUTPUTS if (name := getattr(args, flag))}
    taken = {split_extension(name)[0].resolve(): flag for flag in _INPUTS if (name := getattr(args, flag))}
    for flag, path in outputs.items():
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise InputError(f"{path}: -{flag} would replace the file of -{other}")
        if path.is_dir() or (args.nc and path.exists()):
            raise InputError(f"{path}: " + ("is a folder" if path.is_dir() else "exists, and -nc forbids replacing it"))
    if "outim" not in outputs:
        raise InputError("-outim names no file")
    return outputs


def _same_size(name: str, shape: tuple[int, ...], args: Namespace) -> Exposure:
    exposure = read_exposure(name, with_wcs=False)  # the images are aligned, whatever their headers say
    if shape and exposure.data.shape != shape:
        (rows, columns), hint = exposure.data.shape, "`skydiff subtract` takes images that are not aligned"
        raise InputError(f"{name}: has {columns} x {rows} pixels, and {args.inim} {shape[1]} x {shape[0]}; {hint}")
    return exposure


def _read(args: Namespace, name: str, letter: str, shape: tuple[int, ...] = ()) -> tuple[Exposure, Mask]:
    """One input with its limits, noise and mask applied, and HOTPANTS's bits for the pixels that they rule out."""
    high, low, gain, pedestal, noise, masked = (getattr(args, letter + end) for end in ("u", "l", "g", "p", "ni", "mi"))
    exposure = _same_size(name, shape, args)
    data = exposure.data
    mask = np.zeros(data.shape, np.uint16) if exposure.mask is None else exposure.mask.copy()
    bits = np.zeros(data.shape, np.uint16)

    def rule_out(pixels: Any, flag: Flag, bit: Bit) -> None:
        places = np.flatnonzero(pixels)
        mask.flat[places] |= np.uint16(flag)
        bits.flat[places] |= np.uint16(bit | Bit.BAD_INPUT | Bit.BAD)

    rule_out(np.isnan(data), Flag.NO_DATA, Bit.NAN)
    rule_out(data == np.float32(args.fi), Flag.NO_DATA, Bit.NO_VALUE)
    if high is not None:
        rule_out(data >= high, Flag.SATURATED, Bit.HIGH)
    if low is not None:
        rule_out(data <= low, Flag.BAD_PIXEL, Bit.LOW)
    if masked:
        rule_out(_same_size(masked, data.shape, args).data != 0, Flag.BAD_PIXEL, Bit.MASKED)
    if args.gd:
        left, right, bottom, top = (max(edge, 0) for edge in args.gd)
        outside = np.ones(data.shape, bool)
        outside[bottom : top or None, left : right or None] = False
        rule_out(outside, Flag.NO_DATA, Bit(0))
    if np.count_nonzero(bits) > 0.95 * bits.size:
        raise InputError(f"{name}: -{letter}l, -{letter}u, -{letter}mi and -gd leave under 5% of its pixels")
    saturation = exposure.saturation if high is None else high
    return replace(
        exposure,
        data=data - np.float32(pedestal) if pedestal else data,
        mask=mask,
        variance=np.square(_same_size(noise, data.shape, args).data) if noise else exposure.variance,
        saturation=saturation and saturation - pedestal,
        gain=gain or exposure.gain,
    ), bits


def _flux_scale(result: Subtraction) -> Image:
    """Image counts for one template count, at each pixel."""
    assert result.match is not None
    return Mesh.from_function(result.match.flux_scale.at, (16, 16), result.match.science.shape).image()


def _header(args: Namespace, result: Subtraction, convolved: str, units: str) -> fits.Header:
    header, summary = image_header(args.inim), result.summary
    if units == "t":
        for keyword in ZERO_POINT_CARDS:
            header.remove(keyword, ignore_missing=True, remove_all=True)
    rows, columns = result.difference.data.shape
    cards = {
        "SOFTNAME": "skydiff",
        "SOFTVERS": __version__,
        "REGION00": f"[1:{columns},1:{rows}]",
        "CONVOL00": "TEMPLATE" if convolved == "t" else "IMAGE",
        "KSUM00": f"{summary['flux_scale'] ** (1 if convolved == 't' else -1):.6g}",
        "TARGET": args.inim,
        "TEMPLATE": args.tmplim,
        "DIFFIM": args.outim,
        "PHOTNORM": args.n,
        "NREGION": 1,
        "MASKVAL": args.fi,
        "MAGZP": result.difference.zero_point if units == "t" else None,
        "DIFFFWHM": summary["difference_fwhm_px"],
        "DIFFQUAL": summary["quality"],
    }
    header.update(make_header(cards))
    return header


def _stored(layer: _Layer, bad: Any, header: fits.Header) -> tuple[np.ndarray, fits.Header]:
    data, header = np.where(bad, np.float32(layer.fill), layer.data), header.copy()
    if layer.title:
        header.update(make_header({"OBJECT": layer.title, "MASKVAL": layer.fill}))
    if layer.scaling:
        header["BSCALE"], header["BZERO"] = scale, zero = layer.scaling
        return np.nan_to_num(np.rint((data - zero) / scale)).clip(-32768, 32767).astype(np.int16), header
    return data, header


def run(args: Namespace) -> dict[str, Any]:
    """Subtract, and write every file or none. Returns the subtraction's summary."""
    outputs = _check_outputs(args)
    with ExitStack() as stack:
        partials = {flag: stack.enter_context(atomic_path(path)) for flag, path in outputs.items()}
        image, bits = _read(args, args.inim, "i")
        template, template_bits = _read(args, args.tmplim, "t", image.data.shape)
        result = subtract(image, template, threads=default_threads())
        difference, summary = result.difference, result.summary
        bits |= template_bits
        flagged = np.flatnonzero((difference.mask != 0) & (bits == 0))
        for flags, bit in _BITS.items():
            bits.flat[flagged[difference.mask.flat[flagged] & np.uint16(flags) != 0]] |= np.uint16(bit)
        bad = bits >= np.uint16(Bit.BAD) if args.mous >= 0 else difference.mask & np.uint16(MISSING) != 0

        convolved = args.c or ("t" if summary["reference_seeing_px"] <= summary["seeing_px"] else "i")
        units = {"t": "i", "i": "t"}[convolved] if args.n == "u" else args.n
        scale = _flux_scale(result)
        factor = scale if units == "i" else np.float32(1)
        change, noise = difference.data * factor, np.sqrt(difference.variance) * factor
        scaling = (args.obs, args.obz) if args.sht else None
        layers = {"outim": _Layer("", change, args.fi, scaling)}
        if args.oci or args.cim or args.allm:
            assert result.match is not None
            repaired = result.match.science.data + result.match.science.sky.image()
            matched = repaired * (factor / scale) - change if convolved == "t" else template.data * factor + change
            layers["oci"] = _Layer("Convolved Image", matched, args.fi, scaling)
        if args.ond or args.ndm or args.allm:
            with np.errstate(all="ignore"):
                layers["ond"] = _Layer("Difference over noise", change / noise, args.fi, scaling)
        layers["oni"] = _Layer("Noise Image", noise, args.fin, (args.nbs, args.nbz) if args.nsht else scaling)

        header = _header(args, result, convolved, units)
        extensions = [flag for flag, on in (("oci", args.cim), ("ond", args.ndm), ("oni", args.nim)) if on or args.allm]
        for flag, partial in partials.items():
            with partial.open("wb") as file:
                if flag == "omi":
                    write_hdu(file, "PRIMARY", bits, header)
                    continue
                write_hdu(file, "PRIMARY", *_stored(layers[flag], bad, header))
                for layer in extensions if flag == "outim" else ():
                    name = {"oci": "CONVOLVED", "ond": "SCALED", "oni": "NOISE"}[layer]
                    write_hdu(file, name, *_stored(layers[layer], bad, fits.Header()))
    return summary
