"""Applies the settings `labels` and `exclude` of a `read` to the files that its paths refer to."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.datasets.io import formats
from synthtrial.datasets.io.file_parsers import read_prefix
from synthtrial.datasets.io.naming import (
    LABEL_SUFFIXES,
    get_dataset_root,
    get_directory_key,
    get_suffix,
    list_possible_stems,
    normalize_name,
    strip_role_words,
)
from synthtrial.datasets.io.scope import Scope
from synthtrial.datasets.io.walk import is_directory, list_entries, record_access, walk_directory
from synthtrial.study.reading import Read

MAX_CORRESPONDING_DEPTH = 4
LABEL_ROW = re.compile(r"([ \t,]+[-0-9.eE]+){4}")  # four numbers, as no image list has them


class DirectorySet:
    """Tests whether a file is below one of several directories, by its path or through symbolic links."""

    def __init__(self, directories: Iterable[Path]) -> None:
        self.directories = list(directories)
        self.real_paths = [directory.resolve() for directory in self.directories]
        self.cache: dict[Path, bool] = {}

    def __contains__(self, file: Path) -> bool:
        parent = file.parent
        if parent not in self.cache:
            self.cache[parent] = any(map(parent.is_relative_to, self.directories)) or any(
                map(parent.resolve().is_relative_to, self.real_paths)
            )
        return self.cache[parent]


def get_label_paths(path: Path, spec: Read) -> list[Path]:
    """Returns the paths of `labels` for the path `path` of `read`. Lists of equal length are paired in order."""
    return [spec.labels[spec.read.index(path)]] if len(spec.labels) == len(spec.read) else spec.labels


def get_image_root(scope: Scope) -> Path:
    """Returns the deepest directory that contains all images of `scope`."""
    directories = {image.parent for image in (*(scope.images or scope.candidates), *scope.excluded_images)}
    return Path(os.path.commonpath(directories)) if directories else scope.root


def replace_labels(scope: Scope, label_paths: list[Path]) -> None:
    """Makes the files of `label_paths` the annotations of `scope`, in place of those near its images."""
    stems = {normalize_name(image.stem) for image in scope.images}
    scope.labels = [file for file in scope.labels if _may_be_image_list(file, stems)]
    scope.nearby_labels = []
    scope.fallback_descriptions = list(scope.descriptions)
    image_root = get_image_root(scope)
    own_images = set(scope.images)
    for path in label_paths:
        if record_access(path).is_dir():
            root = _find_corresponding_directory(path, image_root)
            listing = walk_directory(root)
            if root != path and not listing.labels and not listing.images:
                # Other subdirectories may name these images, but their files for single images are for other ones.
                root = path
                listing = walk_directory(root)
                listing.labels = [file for file in listing.labels if stems.isdisjoint(list_possible_stems(file.stem))]
            scope.labels += listing.labels
            scope.descriptions += listing.descriptions
            scope.ignored_files += listing.ignored_files
            scope.mask_images += [image for image in listing.images if image not in own_images]
        elif path.is_file() and get_suffix(path.name) in LABEL_SUFFIXES:
            root = path.parent
            scope.labels.append(path)
            if formats.has_companions(path):
                listing = walk_directory(root)
                scope.companions += listing.labels + listing.images
        else:
            reason = "is not a directory or an annotation file" if path.exists() else "does not exist"
            raise UserError(f"labels: {path} {reason}. Correct the path.")
        scope.label_roots.append(root)
        dataset_root = get_dataset_root(path if path.is_dir() else root)
        for directory in (root, *root.parents):
            if directory.is_relative_to(dataset_root):
                scope.descriptions += walk_directory(directory, recursive=False).descriptions
        if scope.root.is_relative_to(dataset_root.parent):  # `classes.txt` beside `trainA` and `labelA`
            scope.fallback_descriptions += walk_directory(dataset_root.parent, recursive=False).descriptions
    scope.descriptions = list(dict.fromkeys(scope.descriptions))
    scope.fallback_descriptions = list(dict.fromkeys(scope.fallback_descriptions))


def _may_be_image_list(file: Path, image_stems: set[str]) -> bool:
    """Returns whether `file` may be an image list. Those are retained, since they assign the splits."""
    is_label = not image_stems.isdisjoint(list_possible_stems(file.stem))
    return get_suffix(file.name) == ".txt" and not is_label and not LABEL_ROW.search(read_prefix(file))


def _find_corresponding_directory(label_directory: Path, image_root: Path) -> Path:
    """Returns `label_directory/train` for `images/train` if it exists, and otherwise `label_directory`."""
    names = get_directory_key(image_root)
    for depth in range(min(len(names), MAX_CORRESPONDING_DEPTH), 0, -1):
        directory: Path | None = label_directory
        for name in names[-depth:]:
            directory = directory and _find_subdirectory(directory, name)
        if directory:
            return directory
    return label_directory


def _find_subdirectory(parent: Path, base_name: str) -> Path | None:
    names = [
        entry.name
        for entry in list_entries(parent)
        if is_directory(entry) and strip_role_words(entry.name) == base_name
    ]
    return parent / names[0] if len(names) == 1 else None


def exclude_directories(scope: Scope, spec: Read) -> None:
    """Removes the files below the directories of `spec.exclude` from `scope`.

    Their images stay as candidates, so that an annotation of one is not matched to another image of the same name.
    """
    excluded = DirectorySet(path for path in spec.exclude if record_access(path).is_dir())
    if not excluded.directories:
        return
    scope.excluded_images = [image for image in (*scope.images, *scope.candidates) if image in excluded]
    if not spec.manifest:  # A manifest is compared with the excluded images too.
        scope.candidates += [image for image in scope.images if image in excluded]
        scope.images = [image for image in scope.images if image not in excluded]
    for files in (scope.labels, scope.nearby_labels, scope.descriptions, scope.ignored_files, scope.mask_images):
        files[:] = [file for file in files if file not in excluded]
