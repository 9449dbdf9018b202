"""Parses segmentation masks without an annotation file: 0 is the background, other values are instances or classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from synthtrial.core.errors import UserError, format_list
from synthtrial.core.progress import track_progress
from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.image_annotations import DEFAULT_CLASS, ImageAnnotations, ParseOptions
from synthtrial.datasets.io.naming import get_suffix, split_words

MaskValues = NDArray[np.int64]
MaskType = Literal["instances", "classes"]
PixelBox = tuple[int, int, int, int]  # left, top, width, height
MASK_WORD = re.compile(r"(ped)?masks?|segs?|segmentations?|segmaps?|instances?|semantics?")
IMAGE_WORD = re.compile(r"(png|jpeg)?images?|imgs?|rgba?|colou?r|photos?|pictures?|renders?")
VOID_VALUE = 255  # the border that VOC and DAVIS draw around objects
MAX_SAMPLE_COUNT = 100  # the masks from which their type is inferred
EIGHT_CONNECTIVITY = np.ones((3, 3))


def parse_masks(
    images: Collection[Path], candidates: Sequence[Path], options: ParseOptions, are_masks: bool = False
) -> list[tuple[ImageAnnotations, Path]]:
    """Returns a record and the image's path for each of `images` that has a mask among `candidates`.

    Unless `are_masks`, a candidate counts only if its path has a word such as `mask`. `options` may set the mask type.
    """
    images_by_key = {_get_pairing_key(image): image for image in images}
    files_by_image = defaultdict(list)
    for file in candidates:
        if are_masks or any(map(MASK_WORD.fullmatch, _get_path_words(file))):
            image = images_by_key.get(_get_pairing_key(file))
            if image:
                files_by_image[image].append(file)
    if not files_by_image:
        return []
    preferred_word = "semantic" if options.spec.masks == "classes" else "instance"
    mask_files = {image: _select_mask(image, files, preferred_word) for image, files in files_by_image.items()}
    mask_type = options.spec.masks or _infer_mask_type(list(mask_files.values()))
    pairs = []
    for image, file in track_progress(mask_files.items(), len(mask_files), "Reading masks"):
        pairs.append((_parse_mask(file, mask_type), image))
    message = f"the values of these {len(pairs)} masks are read as {mask_type}, and each object gets a bounding box."
    pairs[0][0].add_finding("note", "masks", None, message)
    return pairs


def load_mask(file: Path, as_rgb: bool = False) -> MaskValues:
    """Returns each pixel's gray value or palette index, or its color as 0xRRGGBB if `file` has colors or `as_rgb`."""
    if get_suffix(file.name) in (".jpg", ".jpeg"):
        reason = "is a JPEG mask, and lossy compression has changed its values. Write the masks as PNG."
        raise UnreadableFileError(file, None, reason)
    try:
        with Image.open(file) as image:
            if len(image.getbands()) == 1 and not as_rgb:
                return np.asarray(image, np.int64)
            red, green, blue, alpha = np.asarray(image.convert("RGBA"), np.int64).transpose(2, 0, 1)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableFileError(file, None, f"cannot be read as a mask ({error}). Restore it.") from None
    is_gray = not as_rgb and (red == green).all() and (green == blue).all()
    values = red if is_gray else red << 16 | green << 8 | blue
    return values * (alpha > 0)


def find_value_boxes(mask: MaskValues) -> dict[int, PixelBox]:
    """Returns the bounding box of each nonzero value in `mask`."""
    from scipy import ndimage

    pixels = mask.ravel()
    run_values = pixels[np.flatnonzero(np.diff(pixels, append=-1))]  # Runs are far fewer than pixels.
    unique_values = np.union1d(run_values, [0])
    regions = ndimage.find_objects(np.searchsorted(unique_values, mask) + 1)
    boxes = {}
    for value, region in zip(unique_values, regions, strict=False):
        if value and region:
            rows, columns = region
            boxes[int(value)] = (columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)
    return boxes


def _get_path_words(file: Path) -> list[str]:
    return split_words(" ".join([*file.parts[-3:-1], file.stem]))


def _get_pairing_key(file: Path) -> tuple[str, ...]:
    """Returns the words that the paths of an image and of its mask have in common."""
    words = split_words(str(file.with_suffix("")))
    return tuple(word for word in words if not MASK_WORD.fullmatch(word) and not IMAGE_WORD.fullmatch(word))


def _select_mask(image: Path, files: list[Path], preferred_word: str) -> Path:
    files = [file for file in files if preferred_word in " ".join(_get_path_words(file))] or files
    if len(files) > 1:
        raise UserError(f"{image}: has several masks ({format_list(files, 3)}). Keep one type in the dataset.")
    return files[0]


def _find_component_boxes(mask: MaskValues, value: int, box: PixelBox) -> list[PixelBox]:
    """Returns the bounding box of each connected component of `value`, all of which are inside `box`."""
    from scipy import ndimage

    left, top, width, height = box
    components, _ = ndimage.label(mask[top : top + height, left : left + width] == value, EIGHT_CONNECTIVITY)
    return [(left + x, top + y, w, h) for x, y, w, h in find_value_boxes(components).values()]


def _find_object_boxes(mask: MaskValues) -> dict[int, PixelBox]:
    boxes = find_value_boxes(mask)
    has_void_border = len(boxes) > 1 and max(boxes) == VOID_VALUE and sorted(boxes)[-2] < VOID_VALUE / 4
    if has_void_border:
        del boxes[VOID_VALUE]
    return boxes


def _infer_mask_type(files: list[Path]) -> MaskType:
    """Returns `instances` if `files` are clearly instance masks, and raises `UserError` otherwise.

    Unlike class ids, instance ids count 1, 2, 3 without a gap in every mask, and nearly each is one component.
    """
    path_text = " ".join(_get_path_words(files[0]))
    if re.search("instance|pedmask", path_text):
        return "instances"
    value_counts = set()
    is_connected = []
    has_gap = False
    stride = len(files) // MAX_SAMPLE_COUNT + 1
    for file in files[::stride]:
        mask = load_mask(file)
        boxes = _find_object_boxes(mask)
        value_counts.add(len(boxes))
        has_gap |= max(boxes, default=0) != len(boxes)
        is_connected += [len(_find_component_boxes(mask, value, box)) == 1 for value, box in boxes.items()]
    has_varied_counts = len(value_counts - {0}) >= 2 and max(value_counts) >= 3
    if has_gap or "semantic" in path_text or not has_varied_counts or np.mean(is_connected) < 0.8:
        raise UserError(
            f"{files[0]}: the values of these masks may be instance ids or class ids. Set `masks: instances` for one "
            "object per value, or `masks: classes` for one object per connected component."
        )
    return "instances"


def _parse_mask(file: Path, mask_type: MaskType) -> ImageAnnotations:
    mask = load_mask(file)
    size = (mask.shape[1], mask.shape[0])
    record = ImageAnnotations("masks", file, size=size, is_per_image_file=True, is_complete=True)
    for value, box in _find_object_boxes(mask).items():
        if mask_type == "instances":
            record.add_box(DEFAULT_CLASS, box, f"value {value}")
            continue
        for component_box in _find_component_boxes(mask, value, box):
            record.add_box(str(value), component_box, f"value {value}")
    return record
