"""Decodes image files, identically for audits, operations, training and prediction."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from synthtrial.core.errors import UserError

Pixels = NDArray[np.uint8]

MIN_TRANSPARENT_FRACTION = 0.01  # Fewer transparent pixels are a rounded corner or a seam.


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Opens the image at `path` from a stream. Given a path, Pillow scrambles uncompressed TIFFs that EXIF rotates."""
    with Path(path).open("rb") as stream, Image.open(stream) as image:
        yield image


def get_alpha_channel(image: Image.Image) -> Image.Image | None:
    """Returns the alpha channel of `image`, or None if it has none or an opaque one, as many renderers write."""
    if not image.has_transparency_data:
        return None
    alpha = (image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A")
    transparent_count = sum(alpha.histogram()[:128])
    return alpha if transparent_count > MIN_TRANSPARENT_FRACTION * image.width * image.height else None


def load_alpha(path: str | Path) -> NDArray[np.float32] | None:
    """Returns the opacity, from 0 to 1, of the EXIF-transposed image at `path`, or None if it is opaque."""
    with open_image(path) as image:
        alpha = get_alpha_channel(ImageOps.exif_transpose(image)) if image.has_transparency_data else None
    return None if alpha is None else np.divide(np.asarray(alpha), 255, dtype=np.float32)


def load_rgb(path: str | Path, min_size: int | None = None) -> Pixels:
    """Returns the EXIF-transposed image at `path` with the shape (height, width, 3).

    Args:
        path: The image file.
        min_size: If set, a JPEG may be decoded at a reduced scale at which both sides are at least this long.
    """
    try:
        with open_image(path) as source:
            if min_size:
                source.draft(None, (min_size, min_size))
            ImageOps.exif_transpose(source, in_place=True)
            image: Image.Image = source
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips 16-bit gray to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}). Replace it, or `exclude` it.") from None
