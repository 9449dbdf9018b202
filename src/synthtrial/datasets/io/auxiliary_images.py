"""Detects auxiliary images in a dataset: depth maps, normal maps, masks, and previews with boxes drawn in."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.naming import normalize_name, split_words

AUXILIARY_WORD = re.compile(
    r"depths?|distance|disparity|normals?|(ped)?masks?|seg|segs|segmentations?|segmaps?|semantics?|instances?|flow|albedo"
    r"|previews?|vis|viz|visuali[sz]ations?|visuali[sz]ed|overlays?|debug|annotated|bbox|bboxes"
)
AMBIGUOUS_WORDS = {"normal"}  # also the usual name for images without defects
PREVIEW_DIRECTORY = re.compile(r"((bbox(es)?|box(es)?|labels?)[_ -])?(visuali[sz]ations?|previews?)")
MAX_SUFFIX_WORD_COUNT = 4  # the words or numbers that an auxiliary image's name adds to that of its primary image


def find_auxiliary_images(
    images: Collection[Path], annotated: Collection[Path], root: Path
) -> Iterator[tuple[Path, bool]]:
    """Yields each of `images` that is not `annotated` and is named after another, and whether it is surely auxiliary.

    That is decided by its path below `root`. `0001_depth.png`, `depth/0001.png` and `depth_0001.png` beside
    `rgb_0001.png` are surely auxiliary, and `0001_b.png` is not.
    """
    auxiliary_words = {image: _find_auxiliary_words(image, root) for image in images if image not in annotated}
    primary_images = [image for image in images if not auxiliary_words.get(image)]
    if not auxiliary_words or not primary_images:
        return
    images_by_stem: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for image in primary_images:
        images_by_stem[tuple(split_words(image.stem))].append(image)
    last_words = {stem[-1] for stem in images_by_stem if stem}
    has_unambiguous_word = bool(set().union(*auxiliary_words.values()) - AMBIGUOUS_WORDS)
    images_by_suffix: dict[object, list[Path]] = defaultdict(list)
    for image, words in auxiliary_words.items():
        stem = tuple(split_words(image.stem))
        min_length = max(1, len(stem) - MAX_SUFFIX_WORD_COUNT)
        prefixes = [stem[:length] for length in range(len(stem), min_length - 1, -1)]
        is_named_after = any(prefix in images_by_stem for prefix in prefixes) or last_words & set(stem[-1:])
        if words and has_unambiguous_word and (is_named_after or _is_preview(image)):
            yield image, True
            continue
        for prefix in prefixes:
            if any(primary in annotated for primary in images_by_stem.get(prefix, ())):
                images_by_suffix[image.parent, stem[len(prefix) :]].append(image)
                break
    # One such name is a coincidence. A suffix that accompanies most annotated images marks a variant of each.
    for variants in images_by_suffix.values():
        if len(variants) >= max(2, 0.8 * len(annotated)):
            yield from ((image, False) for image in variants)


def find_unrecorded_images(
    records_by_image: dict[Path, list[ImageAnnotations]], root: Path
) -> Iterator[tuple[Path, Literal["photo", "pass", "other"]]]:
    """Yields each image without annotation in the output of a tool that records all its images, with its type.

    An image of `records_by_image` belongs to such a tool if the nearest annotated images do. Its type is `photo` for a
    primary image, which is named like those, and `pass` for a render pass, which its path below `root` may also show.
    """
    if not any(_has_complete_record(records) for records in records_by_image.values()):
        return
    # These use strings for directories, which are much faster than paths.
    name_patterns: dict[str, set[str | None]] = defaultdict(set)  # None where a primary image may have any name
    is_complete_below: dict[str, bool] = {}  # whether such tools recorded all annotated images below a directory
    sparse_directories = set()  # where empty images may have no record
    for image, records in records_by_image.items():
        if not records:
            continue
        directory, _, name = str(image).rpartition("/")
        is_generated = any(record.is_generated for record in records)
        name_patterns[directory].add(_get_name_pattern(name) if is_generated else None)
        if any(record.omits_empty_images for record in records):
            sparse_directories.add(directory)
        is_complete = _has_complete_record(records)
        while directory and (directory not in is_complete_below or (is_complete_below[directory] and not is_complete)):
            is_complete_below[directory] = is_complete
            directory = directory.rpartition("/")[0]

    for image, records in records_by_image.items():
        if records:
            if all(record.is_unlabeled for record in records):
                yield image, "photo"
            continue
        directory, _, name = str(image).rpartition("/")
        ancestor = directory
        while ancestor and ancestor not in is_complete_below:
            ancestor = ancestor.rpartition("/")[0]
        if not is_complete_below.get(ancestor) or directory in sparse_directories:
            continue
        sibling_patterns = name_patterns.get(directory, set())
        if _get_name_pattern(name) in sibling_patterns:
            yield image, "photo"
        elif (sibling_patterns and None not in sibling_patterns) or _find_auxiliary_words(image, root):
            yield image, "pass"
        else:
            yield image, "photo" if sibling_patterns else "other"


def _has_complete_record(records: list[ImageAnnotations]) -> bool:
    return any(record.is_complete or record.is_generated for record in records)


def _is_preview(image: Path) -> bool:
    return bool(PREVIEW_DIRECTORY.fullmatch(normalize_name(image.parent.name)))


def _get_name_pattern(name: str) -> str:
    return re.sub(r"[0-9a-f]{32}|\d+", "#", name.lower())


def _find_auxiliary_words(image: Path, root: Path) -> set[str]:
    directories = image.parent.relative_to(root).parts if image.is_relative_to(root) else ()
    words = set(re.findall(r"[^\W\d_]+", normalize_name(" ".join([*directories[-2:], image.stem]))))
    if words & {"no", "without", "with"}:  # `with_mask` and `no_mask` describe the content.
        return set()
    return {word for word in words if AUXILIARY_WORD.fullmatch(word)}
