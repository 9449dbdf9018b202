"""Edits with which a test image can leak into a training set. They use only Pillow, and none of the code under test."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

Box = tuple[float, float, float, float]  # normalized cx, cy, w, h


def resize_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Scales `image` to between 35% and 130%. Half of the time, it is stretched to a square, as in exports."""
    scale = rng.uniform(0.35, 1.3)
    width = round(image.width * scale)
    height = width if rng.random() < 0.5 else round(image.height * scale)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def flip_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Flips `image` horizontally or vertically."""
    return ImageOps.mirror(image) if rng.random() < 0.5 else ImageOps.flip(image)


def rotate_by_right_angle(image: Image.Image, rng: Generator) -> Image.Image:
    """Rotates `image` by 90, 180 or 270 degrees."""
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def apply_color_jitter(image: Image.Image, rng: Generator) -> Image.Image:
    """Changes the brightness, contrast, saturation and color balance of `image`, and adds sensor noise."""
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
    pixels = np.asarray(image) * rng.uniform(0.85, 1.15, 3)
    noise = rng.normal(0, rng.uniform(2, 8), pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype("uint8"))


def rotate_by_small_angle(image: Image.Image, rng: Generator) -> Image.Image:
    """Rotates `image` by 3 to 20 degrees in either direction."""
    return image.rotate(rng.uniform(3, 20) * rng.choice([-1, 1]), Image.Resampling.BILINEAR)


def crop_image(image: Image.Image, rng: Generator, subject: Box | None = None) -> Image.Image:
    """Crops `image` to between 55% and 90% of each side, with the center of `subject` well inside the crop."""
    width = round(image.width * rng.uniform(0.55, 0.9))
    height = round(image.height * rng.uniform(0.55, 0.9))
    origin = np.array([rng.integers(image.width - width + 1), rng.integers(image.height - height + 1)])
    if subject:
        center = np.array(subject[:2]) * image.size
        size = np.array([width, height])
        origin = origin.clip(center - 0.85 * size, center - 0.15 * size).clip(0, image.size - size).astype(int)
    left, top = origin.tolist()
    return image.crop((left, top, left + width, top + height))


def apply_combined_edits(image: Image.Image, rng: Generator) -> Image.Image:
    """Flips, rotates, crops and recolors `image`."""
    for apply_edit in (flip_image, rotate_by_small_angle, crop_image, apply_color_jitter):
        image = apply_edit(image, rng)
    return image


def paste_subject(
    image: Image.Image, subject: Box, background: Image.Image, rng: Generator, is_blended: bool = False
) -> Image.Image:
    """Pastes the region of `image` around `subject`, 25% to 50% of each side, at a random position of `background`.

    The region keeps about its relative size. With `is_blended`, it is a feathered ellipse, rotated by any angle.
    """
    size = np.clip(subject[2:], 0.25, 0.5)
    top_left = (np.array(subject[:2]) - size / 2).clip(0, 1 - size)
    xyxy = np.rint(np.concatenate([top_left, top_left + size]) * (image.size * 2))
    region = image.crop(tuple(xyxy.astype(int).tolist()))
    scale = max(background.size) / max(image.size) * rng.uniform(0.8, 1.2)
    region = region.resize((round(region.width * scale), round(region.height * scale)), Image.Resampling.BICUBIC)
    mask = Image.new("L", region.size, 0 if is_blended else 255)
    if is_blended:
        ImageDraw.Draw(mask).ellipse((4, 4, region.width - 4, region.height - 4), 255)
        angle = rng.uniform(0, 360)
        region = region.rotate(angle, Image.Resampling.BICUBIC, expand=True)
        mask = mask.filter(ImageFilter.GaussianBlur(3)).rotate(angle, Image.Resampling.BICUBIC, expand=True)
    left = int(rng.integers(max(1, background.width - region.width)))
    top = int(rng.integers(max(1, background.height - region.height)))
    composite = background.copy()
    composite.paste(region, (left, top), mask)
    return composite


# The keys are the row names of the table of results.
EDITS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "re-encoded": lambda image, _: image,
    "resized": resize_image,
    "mirrored": flip_image,
    "turned": rotate_by_right_angle,
    "recoloured": apply_color_jitter,
    "tilted": rotate_by_small_angle,
    "combined": apply_combined_edits,
}
BASIC_KINDS = ["copied", "re-encoded", "resized", "mirrored", "turned", "recoloured", "tilted", "cropped", "pasted"]
HARD_KINDS = ["combined", "blended"]


def load_image(path: Path | str) -> Image.Image:
    """Returns the RGB image at `path`, with its EXIF orientation applied."""
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def inject_leak(
    kind: str, source_path: Path, subject: Box, background_path: Path, output_path: Path, rng: Generator
) -> None:
    """Writes a near-duplicate of a test image.

    Args:
        kind: One of `BASIC_KINDS` or `HARD_KINDS`.
        source_path: The test image.
        subject: The object that a crop or a pasted region contains.
        background_path: The image into which a region is pasted.
        output_path: The JPEG file to write.
        rng: The random generator.
    """
    if kind == "copied":
        output_path.write_bytes(source_path.read_bytes())
        return
    image = load_image(source_path)
    if kind == "cropped":
        leak = crop_image(image, rng, subject)
    elif kind in ("pasted", "blended"):
        leak = paste_subject(image, subject, load_image(background_path), rng, is_blended=kind == "blended")
    else:
        leak = EDITS[kind](image, rng)
    quality = rng.integers(30, 71) if kind == "re-encoded" else rng.integers(80, 96)
    leak.save(output_path, "JPEG", quality=int(quality))
