"""Read one CCD of a raw frame: take off each amplifier's overscan, trim, and put the amplifiers together."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from skydiff.astrometry.wcs import fit_wcs, pixel_grid
from skydiff.cameras.cards import CommentedCards, first_positive, unflipped
from skydiff.cameras.frames import describe, frame_cards, open_frame
from skydiff.cameras.layout import Readout, find_ccds, readouts
from skydiff.cameras.profile import Profile
from skydiff.errors import InputError
from skydiff.imaging.exposure import Exposure, Image, Mask
from skydiff.imaging.flags import Flag
from skydiff.imaging.robust import MAD_TO_SIGMA
from skydiff.io.fitsfiles import header_cards, read_wcs

if TYPE_CHECKING:
    from astropy.wcs import WCS

SMOOTHING_ROWS = 51
_ROWS_AT_ONCE = 64  # few enough to stay in the processor's cache between steps
_RAW_ONLY = ("DATASEC", "BIASSEC", "TRIMSEC", "SATUR", "SATLEVEL", "MAXLIN", "EGAIN")


def read_ccd(path: Path, profile: Profile, ccd: int) -> Exposure:
    """The CCD in counts above its overscan. Amplifiers of unequal gain are scaled to their mean gain."""
    with open_frame(path) as hdus:
        ccds = find_ccds(hdus, profile)
        if ccd not in ccds:
            raise InputError(f"has no CCD {ccd}; it has {', '.join(map(str, sorted(ccds)))}")
        frame = describe(frame_cards(hdus, ccds), profile)
        parts = readouts(hdus, ccds[ccd], profile)
        header = hdus[parts[0].extension].header
        shape = max(part.position[0].stop for part in parts), max(part.position[1].stop for part in parts)
        gains = [part.gain for part in parts if part.gain]
        gain = float(np.mean(gains)) if len(gains) == len(parts) else None
        data, mask = np.empty(shape, np.float32), np.zeros(shape, np.uint16)
        if sum(data[unflipped(part.position)].size for part in parts) < data.size:
            data[:], mask[:] = 0, Flag.NO_DATA
            for part in parts:
                mask[unflipped(part.position)] = 0
        levels = [
            _read_amplifier(hdus[part.extension], part, part.gain / gain if part.gain and gain else 1.0, data, mask)
            for part in parts
        ]
        headers = [hdus[0].header, header]
        read_noise = profile.read_noise or first_positive(CommentedCards(headers), profile.keywords.read_noise)
        cards = {key: value for key, value in header_cards(*headers).items() if not key.startswith(_RAW_ONLY)}
        cards |= {"MJD-AVG": frame.mjd, "EXPTIME": frame.exposure_s, "FILTER": frame.filter, "CCDID": ccd}
        cards |= {"READNOI": read_noise} if read_noise else {}
        return Exposure(
            data=data,
            mask=mask,
            wcs=_trimmed_wcs(read_wcs(header), parts[0], shape) if frame.kind == "science" else None,
            saturation=min((level for level in levels if level), default=None),
            # The header's gains still balance its amplifiers where the profile states that of the whole.
            gain=gain if profile.amplifiers else profile.gain or gain,
            name=f"{path.name}[CCD {ccd}]",
            cards=_in_utc(cards, profile),
        )


def _in_utc(cards: dict[str, Any], profile: Profile) -> dict[str, Any]:
    """Declare UTC, which MJD-AVG is in, and drop the times that the camera wrote on another scale."""
    if (profile.time.scale or str(cards.get("TIMESYS", "UTC")).upper()) != "UTC":
        stale = ("DATE-", "MJD", "JD", "TIME-")
        cards = {key: value for key, value in cards.items() if key == "MJD-AVG" or not key.startswith(stale)}
    return cards | {"TIMESYS": "UTC"}


def _read_amplifier(hdu: Any, part: Readout, factor: float, data: Image, mask: Mask) -> float | None:
    """Fill this amplifier's part of the image and mask. Returns its saturation, in the image's counts."""
    stored = hdu.data.reshape(hdu.shape[-2:])
    ceiling = float(np.iinfo(stored.dtype).max) if stored.dtype.kind in "iu" and stored.itemsize <= 2 else np.inf
    ceiling = min(ceiling, part.saturation or np.inf)
    level = np.broadcast_to(overscan_level(stored, part) if part.overscan else 0.0, len(data[unflipped(part.position)]))
    flips = slice(None, None, part.position[0].step), slice(None, None, part.position[1].step)
    source = stored[unflipped(part.data)]
    target, flags = data[unflipped(part.position)][flips], mask[unflipped(part.position)][flips]
    offsets = level.astype(np.float32)[:, None]
    for start in range(0, len(source), _ROWS_AT_ONCE):
        band = slice(start, start + _ROWS_AT_ONCE)
        block = target[band]
        block[:] = source[band]
        if not block.max() < ceiling:
            flags[band][block >= ceiling] = Flag.SATURATED
        block -= offsets[band]
        if factor != 1:
            block *= np.float32(factor)
    return float((ceiling - level.max()) * factor) if np.isfinite(ceiling) else None


def overscan_level(stored: NDArray[Any], part: Readout) -> NDArray[np.float64]:
    """The bias level of each row of data. It follows single rows only as far as they differ by more than noise."""
    assert part.overscan is not None
    rows, wanted = part.overscan[0], part.data[0]
    strip = stored[unflipped(part.overscan)].astype(np.float32)
    if not np.isfinite(strip).all():
        strip[~np.isfinite(strip)] = np.median(strip[np.isfinite(strip)]) if np.isfinite(strip).any() else 0
    if rows.stop <= wanted.start or rows.start >= wanted.stop:
        strip = strip.reshape(1, -1)
    middle = np.median(strip, axis=1, keepdims=True)
    # Clipping, since charge trails into the overscan; a mean, since the median of integers moves in steps.
    noise = max(MAD_TO_SIGMA * float(np.median(np.abs(strip[::8] - middle[::8]))), 0.5)
    clean = np.abs(strip - middle) <= 4 * noise
    level = middle[:, 0] + np.where(clean, strip - middle, 0).sum(axis=1, dtype=float) / clean.sum(axis=1).clip(1)
    padded = np.pad(level, SMOOTHING_ROWS // 2, mode="symmetric")
    smooth = np.median(sliding_window_view(padded, SMOOTHING_ROWS), axis=1)
    scatter = MAD_TO_SIGMA * np.median(np.abs(level - smooth))
    level = smooth + max(0.0, 1 - 1.3 * noise**2 / strip.shape[1] / max(scatter**2, 1e-12)) * (level - smooth)
    return level[np.clip(np.arange(wanted.start, wanted.stop) - rows.start, 0, len(level) - 1)]


def _trimmed_wcs(wcs: WCS | None, part: Readout, shape: tuple[int, int]) -> WCS | None:
    """The header's WCS, moved to the pixels of the assembled CCD."""
    if wcs is None:
        return None
    if all(
        place.step == 1 and place.start == source.start for place, source in zip(part.position, part.data, strict=True)
    ):
        wcs.pixel_shape = shape[::-1]
        return wcs
    grid = pixel_grid(shape)
    y, x = (
        source.start + (along - place.start if place.step == 1 else place.stop - 1 - along)
        for along, place, source in zip(grid.T[::-1], part.position, part.data, strict=True)
    )
    ra, dec = wcs.all_pix2world(x, y, 0, ra_dec_order=True)
    return fit_wcs(grid, ra, dec, shape) if np.isfinite([ra, dec]).all() else None
