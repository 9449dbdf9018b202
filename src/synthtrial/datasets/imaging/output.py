"""Writes the image files of an operation."""

import hashlib
import io

from PIL import Image

from synthtrial.core.files import atomic_write
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.context import Context
from synthtrial.datasets.imaging.labeled_image import Row

CONTACT_SHEET_FILE = "contact-sheet.jpg"
MAX_JPEG_SIDE = 65_500


def save_image(pixels: Pixels, stem: str, context: Context, lossless: bool = False) -> Row:
    """Writes one image file, and returns the columns of `Dataset.images` that describe it.

    Args:
        pixels: The RGB image.
        stem: The file name without its suffix.
        context: The context of the calling operation. The file is written to `images` in its directory.
        lossless: Whether to write a PNG instead of a JPEG. An image that is too large for JPEG is always a PNG.
    """
    buffer = io.BytesIO()
    if lossless or max(pixels.shape) > MAX_JPEG_SIDE:
        suffix = "png"
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    else:
        suffix = "jpg"
        Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    path = (context.directory / "images" / f"{stem}.{suffix}").absolute()
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())
    return {
        "image_id": f"{context.name}/{path.name}",
        "path": str(path),
        "sha256": hashlib.sha256(buffer.getvalue()).hexdigest(),
        "width": pixels.shape[1],
        "height": pixels.shape[0],
        "converted_path": None,
        "converted_sha256": None,
    }
