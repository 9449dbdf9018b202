"""Searches for the labels of a directory that has none. The result is only a hint in an error, and is never read."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from synthtrial.datasets.io.file_parsers import read_prefix
from synthtrial.datasets.io.naming import (
    LABEL_SUFFIXES,
    get_dataset_root,
    get_directory_key,
    get_suffix,
    is_image,
    normalize_name,
)

MAX_FILE_COUNT = 50_000
MAX_OPENED_COUNT = 50
MAX_DEPTH = 3


def suggest_label_path(root: Path, images: Collection[Path]) -> Path | None:
    """Returns a directory near `root` whose files are named like `images`, or else a file that mentions one."""
    stems = {normalize_name(image.stem) for image in images}
    subdirectories = {image.parent.relative_to(root).parts for image in images if image.is_relative_to(root)}
    own_images = set(images)
    names = [image.name for image in islice(images, 100)]
    for search_root in dict.fromkeys([root, root.parent, get_dataset_root(root).parent]):
        all_files = list(islice(_iter_files(search_root), MAX_FILE_COUNT))
        # A label file that has an image of its own, as in another dataset, is not for one of `images`.
        paired_keys = {_get_pairing_key(file) for file in all_files if is_image(file.name) and file not in own_images}
        files = [file for file in all_files if get_suffix(file.name) in LABEL_SUFFIXES]
        directories = Counter(
            _strip_shared_subdirectories(file.parent, subdirectories)
            for file in files
            if normalize_name(file.stem) in stems and _get_pairing_key(file) not in paired_keys
        )
        if directories:
            return directories.most_common(1)[0][0]
        for file in islice((file for file in files if get_suffix(file.name) != ".txt"), MAX_OPENED_COUNT):
            text = read_prefix(file, 1_000_000)
            if any(name in text for name in names):
                return file
    return None


def _get_pairing_key(file: Path) -> tuple[tuple[str, ...], str]:
    return get_directory_key(file.parent), normalize_name(file.stem)


def _strip_shared_subdirectories(label_directory: Path, subdirectories: set[tuple[str, ...]]) -> Path:
    """Returns `labelA` for `labelA/day`, where `day` is one of the images' `subdirectories`."""
    parts = label_directory.parts
    depth = next((depth for depth in range(len(parts) - 1, 0, -1) if parts[-depth:] in subdirectories), 0)
    return Path(*parts[: len(parts) - depth])


def _iter_files(search_root: Path) -> Iterator[Path]:
    for directory, subdirectories, files in os.walk(search_root):
        is_deep = len(Path(directory).parts) - len(search_root.parts) >= MAX_DEPTH
        subdirectories[:] = [] if is_deep else sorted(name for name in subdirectories if not name.startswith("."))
        yield from (Path(directory, name) for name in sorted(files))
