"""Finds the image that an annotation, an image list or a table refers to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.datasets.io.exported_names import ExportedNameIndex
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.naming import (
    get_dataset_root,
    get_directory_key,
    get_directory_split,
    get_image_stem,
    has_split_conflict,
    list_possible_stems,
    normalize_name,
    parse_split_name,
    split_path,
    strip_role_words,
)

OUTSIDE_PATH_MESSAGE = (
    "lies outside the dataset. Read a directory that contains both, or set `accept: [outside_paths]`."
)


def resolve_path(directory: Path, path_text: str) -> Path:
    """Returns `path_text`, as written on any operating system, resolved against `directory`."""
    return Path(os.path.normpath(directory / path_text.strip().replace("\\", "/")))


def describe_failed_lookup(name: str, matches: list[Path], missing_hint: str) -> str:
    """Returns the message for a `name` with several `matches`, or with none, in which case it has `missing_hint`."""
    if matches:
        return f"'{name}' may mean {format_list(matches, 3)}. Give its directory."
    return f"'{name}' matches no image. {missing_hint}"


class ImageIndex:
    """An index of image paths. Each lookup returns all best matches: none, one, or several for an ambiguous name."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.images = dict.fromkeys(images)
        self._path_suffix_indexes: dict[int, dict[tuple[str, ...], list[Path]]] = {}

    def find_by_name(self, name: str, directory: Path, strict: bool = False) -> list[Path]:
        """Returns the image at `name` relative to `directory`, or else those with the longest common path suffix.

        Without `strict`, the directory in `name` may be outdated, and need not match.
        """
        path = resolve_path(directory, name)
        if path in self.images:
            return [path]
        parts = [part for part in split_path(name) if part != ".."]
        if not parts:
            return []
        matches: list[Path] = []
        stem = self._resolve_stem(parts[-1], is_stem=False)
        for depth in range(1, len(parts) + 1):
            longer_matches = self._get_path_suffix_index(depth).get(_get_path_suffix(parts, depth, stem))
            if not longer_matches:
                break
            matches = longer_matches
            if len(matches) == 1:
                break
        split = next(filter(None, map(parse_split_name, parts[-2:-4:-1])), None)  # of its two nearest directories
        if split:
            matches = _exclude_other_splits(matches, split)
        if strict:
            directory_names = [base_name for base_name in map(strip_role_words, parts[:-1]) if base_name]
            if directory_names:
                matches = [path for path in matches if get_directory_key(path.parent)[-1:] == (directory_names[-1],)]
        return _filter_by_name(matches, parts[-1])

    def find_by_names(self, names: Sequence[str], directory: Path) -> list[list[Path]]:
        """Returns the result of `find_by_name` for each of `names`, strictly unless that matches none of them."""
        matches = [self.find_by_name(name, directory, strict=True) for name in names]
        return matches if any(matches) else [self.find_by_name(name, directory) for name in names]

    def find_by_annotations(self, annotations: ImageAnnotations, strict: bool = False) -> list[Path]:
        """Returns the images that `annotations` may describe. `strict` is as in `find_by_name`."""
        if annotations.candidate_paths:
            matches = (self._find_by_path(annotations.file, path) for path in annotations.candidate_paths)
            return next(filter(None, matches), [])
        if annotations.is_per_image_file:
            return self._find_by_file_stem(annotations)
        return self._find_by_recorded_name(annotations, strict)

    def _find_by_recorded_name(self, annotations: ImageAnnotations, strict: bool) -> list[Path]:
        """Returns the images for a record in a file that names its images."""
        directory = annotations.file.parent
        name = annotations.name
        path = resolve_path(directory, name)
        if path in self.images:
            return [path]
        matches = self._by_directory_and_stem.get(
            (get_directory_key(directory), self._resolve_stem(name, is_stem=False))
        )
        if annotations.is_renamed or not matches:
            matches = self.find_by_name(name, directory, strict)
        if not matches and annotations.is_renamed:
            matches = [self._image_list[row] for row in self._exported_names.find_rows(name)]
        return self._select_nearest(_filter_by_name(matches, name), annotations)

    def _find_by_file_stem(self, annotations: ImageAnnotations) -> list[Path]:
        """Returns the images for an annotation file that is named after its image."""
        directory = annotations.file.parent
        directory_key = get_directory_key(directory)
        stem = self._resolve_stem(annotations.file.stem, is_stem=True)
        matches = self._by_directory_and_stem.get((directory_key, stem), [])
        if not matches and directory_key not in self._directory_keys:
            matches = self._select_nearest(self._get_path_suffix_index(1).get((stem,), []), annotations)
        if not matches and annotations.image:  # The annotation file was renamed, and its image was not.
            return [
                path
                for path in self.find_by_name(annotations.image, directory)
                if get_directory_key(path.parent) == directory_key or path == resolve_path(directory, annotations.image)
            ]
        if len(matches) > 1:
            matches = [path for path in matches if path.parent == directory] or matches
            matches = [path for path in matches if annotations.file.stem in (path.stem, path.name)] or matches
            recorded_parts = split_path(annotations.image or "")
            matches = _filter_by_name(matches, recorded_parts[-1] if recorded_parts else "")
        return matches

    def _find_by_path(self, file: Path, path_text: str) -> list[Path]:
        """Returns the images at exactly `path_text` relative to `file`, in any letter case and any image format."""
        path = os.path.normpath(os.path.join(str(file), "..", path_text.strip().replace("\\", "/")))  # noqa: PTH118
        matches = self._by_path_stem.get(normalize_name(get_image_stem(path)))
        if not matches:
            matches = self._by_path_stem.get(normalize_name(path), [])
        if len(matches) > 1:
            matches = [image for image in matches if path in (str(image), get_image_stem(str(image)))] or matches
        return matches

    def _resolve_stem(self, name: str, is_stem: bool) -> str:
        """Returns the normalized stem that `name` refers to.

        `a.webp` is the stem of `a.webp.jpg`, and the name of `a.webp`. Where both files exist, `is_stem` decides.
        """
        stems = list_possible_stems(name)
        full_name = stems[0]
        if len(stems) == 1:
            return full_name
        short_stem = stems[1]
        images_by_stem = self._get_path_suffix_index(1)
        if (full_name,) not in images_by_stem:
            return short_stem
        is_file_name = any(normalize_name(path.name) == full_name for path in images_by_stem.get((short_stem,), []))
        return short_stem if is_file_name and not is_stem else full_name

    def _select_nearest(self, matches: list[Path], annotations: ImageAnnotations) -> list[Path]:
        """Returns those of the equally named `matches` that are nearest to the annotation file, and in its split."""
        directory = annotations.file.parent
        if len(matches) > 1:
            key = get_directory_key(directory), normalize_name(matches[0].stem)
            matches = [path for path in self._by_directory_and_stem.get(key, []) if path in matches] or matches
        directory_split = get_directory_split(directory, directory)
        matches = _exclude_other_splits(matches, directory_split)
        if len(matches) > 1:
            matches = [path for path in matches if path.is_relative_to(get_dataset_root(directory))] or matches
        split = directory_split or annotations.split
        if len(matches) > 1 and split:
            splits = {path: get_directory_split(path.parent, get_dataset_root(directory)) for path in matches}
            same_family = [path for path in matches if splits[path] and not has_split_conflict(split, splits[path])]
            matches = [path for path in same_family if splits[path] == split] or same_family or matches
        return matches

    def _get_path_suffix_index(self, depth: int) -> dict[tuple[str, ...], list[Path]]:
        """Returns the images by the last `depth` parts of their paths."""
        if depth not in self._path_suffix_indexes:
            index = defaultdict(list)
            for path in self.images:
                index[_get_path_suffix(path.parts, depth, normalize_name(path.stem))].append(path)
            self._path_suffix_indexes[depth] = index
        return self._path_suffix_indexes[depth]

    @cached_property
    def _by_path_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for image in self.images:
            index[normalize_name(get_image_stem(str(image)))].append(image)
        return index

    @cached_property
    def _by_directory_and_stem(self) -> dict[tuple[tuple[str, ...], str], list[Path]]:
        index = defaultdict(list)
        for path in self.images:
            index[get_directory_key(path.parent), normalize_name(path.stem)].append(path)
        return index

    @cached_property
    def _directory_keys(self) -> set[tuple[str, ...]]:
        return {directory_key for directory_key, _ in self._by_directory_and_stem}

    @cached_property
    def _image_list(self) -> list[Path]:
        return list(self.images)

    @cached_property
    def _exported_names(self) -> ExportedNameIndex:
        return ExportedNameIndex((str(path), "") for path in self._image_list)


def _get_path_suffix(parts: Sequence[str], depth: int, stem: str) -> tuple[str, ...]:
    return (*map(normalize_name, parts[-depth:-1]), stem)


def _exclude_other_splits(images: list[Path], split: str | None) -> list[Path]:
    return [path for path in images if not has_split_conflict(split, get_directory_split(path.parent, path.parent))]


def _filter_by_name(images: list[Path], name: str) -> list[Path]:
    """Returns those of `images` called `name`, in the same letter case if possible, or all if none is."""
    if len(images) < 2:
        return images
    exact_matches = [path for path in images if path.name == name]
    return exact_matches or [path for path in images if normalize_name(path.name) == normalize_name(name)] or images
