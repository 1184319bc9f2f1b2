"""A picture of the best candidates: science, reference and difference side by side."""

from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageDraw

from skydiff.imaging.exposure import Image
from skydiff.imaging.robust import robust_sigma
from skydiff.io.atomic import atomic_path

MAX_CANDIDATES, PER_ROW = 24, 3
PLANE_PX, GAP_PX, TEXT_PX = 124, 4, 30


def stretch(triplet: Image) -> Image:
    """Science, reference and difference as greys from 0 to 1. The first two share a scale; the last has zero at 0.5."""
    planes = [plane[np.isfinite(plane)] for plane in triplet]
    noise = [(robust_sigma(plane) if plane.size else 0) or 1.0 for plane in planes]
    sky = np.array([np.median(plane) if plane.size else 0 for plane in planes])
    levels = np.arcsinh((triplet - sky[:, None, None]) / (2 * np.array([noise[0], noise[0], noise[2]]))[:, None, None])
    middle = slice(triplet.shape[1] // 3, -triplet.shape[1] // 3)
    top = np.nan_to_num(np.abs(levels[:, middle, middle])).max(axis=(1, 2)).clip(min=1.8)
    levels[:2] = (levels[:2] + 0.9) / (top[:2].max() + 0.9)
    levels[2] = 0.5 + 0.5 * levels[2] / top[2]
    return np.clip(levels, 0, 1)


def write_contact_sheet(path: Path, cutouts: Image, captions: list[str], title: str) -> None:
    width, height = 3 * PLANE_PX + 7 * GAP_PX, PLANE_PX + TEXT_PX + GAP_PX
    rows = max(1, -(-len(cutouts) // PER_ROW))
    sheet = PIL.Image.new("L", (PER_ROW * width, rows * height + 2 * TEXT_PX), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((sheet.width // 2, TEXT_PX), " ".join(title.split()), "black", anchor="ms", font_size=16)
    if not len(cutouts):
        pen.text((sheet.width // 2, height), "No candidates", "black", anchor="ms", font_size=16)
    for n, (triplet, caption) in enumerate(zip(cutouts, captions, strict=True)):
        left, top = n % PER_ROW * width, n // PER_ROW * height + 5 * TEXT_PX // 2
        pen.text((left + width // 2, top - GAP_PX), caption, "black", anchor="md", font_size=12)
        for place, plane in enumerate(np.nan_to_num(stretch(triplet), nan=1)):
            picture = PIL.Image.fromarray(np.rint(255 * plane[::-1]).astype(np.uint8))
            picture = picture.resize((PLANE_PX, PLANE_PX), PIL.Image.Resampling.NEAREST)
            sheet.paste(picture, (left + 2 * GAP_PX + place * (PLANE_PX + GAP_PX), top))
    with atomic_path(path) as partial:
        sheet.save(partial, format="png", compress_level=3)
