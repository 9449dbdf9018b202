"""Discovers the files that a path refers to. The reader opens no other file, so `input_files` cannot miss one."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.findings import Finding, Severity
from synthtrial.datasets.io import formats
from synthtrial.datasets.io.class_names import is_data_yaml
from synthtrial.datasets.io.data_yaml import iter_yaml_entries
from synthtrial.datasets.io.file_parsers import MAX_JSON_BYTES, read_bytes, read_lines
from synthtrial.datasets.io.image_annotations import ParseOptions
from synthtrial.datasets.io.image_index import ImageIndex, describe_failed_lookup, resolve_path
from synthtrial.datasets.io.naming import (
    FORMAT_WORDS,
    IMAGE_WORDS,
    LABEL_SUFFIXES,
    LABEL_WORDS,
    NAMING_SUFFIXES,
    YAML_SUFFIXES,
    get_dataset_root,
    get_directory_words,
    get_suffix,
    is_image,
    list_possible_stems,
    normalize_name,
    parse_split_name,
    split_words,
    strip_role_words,
)
from synthtrial.datasets.io.scope import Scope
from synthtrial.datasets.io.scope_options import exclude_directories, get_label_paths, replace_labels
from synthtrial.datasets.io.split_names import get_split_family
from synthtrial.datasets.io.walk import is_directory, list_entries, record_access, walk_directory
from synthtrial.study.annotations import AnnotationOperation
from synthtrial.study.reading import Read

# Parsing a large COCO file takes many seconds, and this search a fraction of one.
JSON_IMAGE_NAME = re.compile(rb'"(?:file_name|imagePath)"\s*:\s*("[^"\\]*(?:\\.[^"\\]*)*")')
COUNTERPART_DIRECTORIES = {"images": "labels", "labels": "images"}


def discover_scopes(path: Path, spec: AnnotationOperation) -> list[Scope]:
    """Returns the files that `path` refers to under the options of `spec`."""
    scopes = _find_scopes(path, spec)
    if isinstance(spec, Read):
        for scope in scopes:
            if spec.labels:
                replace_labels(scope, get_label_paths(path, spec))
            exclude_directories(scope, spec)
            scope.split_tables = [spec.metadata] if spec.metadata else []
    return scopes


def _find_scopes(path: Path, spec: AnnotationOperation) -> list[Scope]:
    if path.is_dir():
        scope = _scan_directory(path, spec)
        yaml_files = [file for file in scope.descriptions if file.parent == path and is_data_yaml(file)]
        if not scope.images and len(yaml_files) == 1:
            with suppress(UserError):
                yaml_scopes = _scan_data_yaml(yaml_files[0], spec)
                if any(yaml_scope.images for yaml_scope in yaml_scopes):
                    return yaml_scopes
        return [scope]
    if not path.is_file():
        raise UserError(f"{path}: there is no such file or directory. Correct the path.")
    suffix = get_suffix(path.name)
    if suffix in YAML_SUFFIXES:
        return _scan_data_yaml(path, spec)
    if suffix == ".txt":
        return [_scan_image_list(path)]
    if suffix in LABEL_SUFFIXES:
        scope = Scope(path.parent, candidates=_find_referenced_images([path], path.parent, spec), labels=[path])
        if formats.has_companions(path):
            listing = walk_directory(path.parent)
            scope.companions = listing.labels + listing.images
        return [_add_descriptions(scope)]
    if is_image(path.name):
        return [_add_label_files(Scope(path.parent, images=[path]))]
    raise UserError(
        f"{path}: is not a directory, an annotation file, a data.yaml or an image list. Unpack an archive first."
    )


def _scan_data_yaml(file: Path, spec: AnnotationOperation) -> list[Scope]:
    scopes: dict[Path, Scope] = {}
    findings = []
    for key, path_text, path in iter_yaml_entries(file):
        if path is None:
            message = f"`{key}: {path_text}` does not exist. Correct the path, or read the dataset's directory instead."
            # Roboflow names a test directory even when it exports none.
            severity: Severity = "warning" if key == "test" else "error"
            findings.append(Finding(severity, "missing_split", file, None, message))
        elif path in scopes:
            message = f"`{key}` names the same images as `{scopes[path].split}`, so there is no such split."
            findings.append(Finding("warning", "repeated_split", file, None, message))
        else:
            scope = _scan_directory(path, spec) if path.is_dir() else _scan_image_list(path)
            is_named = scope.split and parse_split_name(scope.split, allow_extra_words=True, conventional_only=True)
            is_training = get_split_family(scope.split or "") == "train"
            if not is_named or (is_training and key != "train"):
                scope.split = key
            scope.list_files.append(file)
            scope.descriptions.append(file)
            scopes[path] = scope
    if not scopes:
        message = format_list([finding.message for finding in findings], 1) or "has no `train`, `val` or `test`."
        raise UserError(f"{file}: {message}")
    next(iter(scopes.values())).findings += findings
    return list(scopes.values())


def _scan_directory(root: Path, spec: AnnotationOperation) -> Scope:
    listing = walk_directory(root)
    scope = Scope(
        root,
        listing.images,
        labels=listing.labels,
        descriptions=listing.descriptions,
        ignored_files=listing.ignored_files,
    )
    if scope.images:
        _add_counterpart_labels(scope)
        _add_nearby_labels(scope)
    else:
        for directory in _find_counterparts(root, IMAGE_WORDS):
            scope.images += walk_directory(directory).images
    if not scope.images or spec.allows_outside_paths:
        own_images = set(scope.images)
        referenced_images = _find_referenced_images(_filter_naming_files(scope.labels), root, spec)
        scope.candidates = [image for image in referenced_images if image not in own_images]
    return _add_descriptions(scope)


def _add_counterpart_labels(scope: Scope) -> None:
    """Adds the files of the label directories that correspond to `scope.root`."""
    for directory in _find_counterparts(scope.root, LABEL_WORDS):
        listing = walk_directory(directory)
        # A directory `coco` with its own images, beside `photos`, is another dataset.
        if listing.images and set(split_words(directory.name)) <= FORMAT_WORDS:
            continue
        scope.labels += listing.labels
        scope.descriptions += listing.descriptions
        scope.ignored_files += listing.ignored_files


def _add_nearby_labels(scope: Scope) -> None:
    """Adds the annotation files above `scope.root` that may name its images."""
    for ancestor in _list_dataset_ancestors(scope.root)[1:]:
        for directory in (ancestor, *_find_role_directories(ancestor, LABEL_WORDS, "")):
            scope.nearby_labels += _filter_naming_files(walk_directory(directory, recursive=False).labels)


def _filter_naming_files(files: list[Path]) -> list[Path]:
    """Returns those of `files` that are in a format whose annotations name their images."""
    return [file for file in files if get_suffix(file.name) in NAMING_SUFFIXES and not formats.is_companion_file(file)]


def _scan_image_list(file: Path) -> Scope:
    lines = read_lines(file)
    index = ImageIndex(_find_images_near(file.parent, {resolve_path(file.parent, name) for _, name in lines}))
    split = parse_split_name(file.stem, allow_extra_words=True)
    scope = Scope(file.parent, list_files=[file], split=split, is_list=True)
    scope.images = list(dict.fromkeys(resolve_listed_images(file, lines, index, scope.findings)))
    return _add_label_files(scope)


def resolve_listed_images(
    file: Path, lines: list[tuple[int, str]], index: ImageIndex, findings: list[Finding]
) -> Iterator[Path]:
    """Yields the image of `index` for each of the numbered `lines` of the image list `file`.

    A line that matches no image, or several, is appended to `findings` as an error.
    """
    matches_by_line = index.find_by_names([name for _, name in lines], file.parent)
    for (line, name), matches in zip(lines, matches_by_line, strict=True):
        if len(matches) == 1:
            yield matches[0]
        else:
            message = describe_failed_lookup(f"{name:.200}", matches, "Remove the line.")
            findings.append(Finding("error", "missing_image", file, line, message))


def _add_label_files(scope: Scope) -> Scope:
    """Adds the label files of the selected images of `scope`, whose directories contain other images too."""
    stems_by_directory: dict[Path, set[str]] = {}
    for image in scope.images:
        stems_by_directory.setdefault(image.parent, set()).add(normalize_name(image.stem))
    for image_directory, stems in stems_by_directory.items():
        for directory in (image_directory, *_find_counterparts(image_directory, LABEL_WORDS)):
            listing = walk_directory(directory, recursive=False)
            scope.labels += [file for file in listing.labels if stems.intersection(list_possible_stems(file.stem))]
            scope.descriptions += listing.descriptions
    return _add_descriptions(scope)


def _read_image_names(file: Path) -> list[str]:
    """Returns the image paths as they are written in the annotation file `file`."""
    suffix = get_suffix(file.name)
    if suffix not in NAMING_SUFFIXES:
        return []
    try:
        json_names = JSON_IMAGE_NAME.findall(read_bytes(file, MAX_JSON_BYTES)) if suffix == ".json" else []
        if json_names:
            return list(map(json.loads, json_names))
        names = []
        for annotations in formats.parse_annotation_file(file, ParseOptions(AnnotationOperation())) or []:
            names += [name for name in annotations.candidate_paths or [annotations.image] if name]
        return names
    except (UserError, ValueError):  # The error is reported when the dataset is read.
        return []


def _find_referenced_images(files: list[Path], root: Path, spec: AnnotationOperation) -> list[Path]:
    """Returns the images that the annotation `files` may refer to. Of a path outside the dataset, the name counts."""
    dataset_root = _list_dataset_ancestors(root)[-1]
    paths = {resolve_path(file.parent, name) for file in files for name in _read_image_names(file)}
    if not spec.allows_outside_paths:
        paths = {path if path.parent.is_relative_to(dataset_root) else root / path.name for path in paths if path.name}
    return _find_images_near(root, paths)


def _find_images_near(root: Path, paths: set[Path]) -> list[Path]:
    """Returns the images in the directories of `paths`, and in the dataset of `root` if some paths do not exist."""
    directories = sorted({path.parent for path in paths})
    images = [image for directory in directories for image in walk_directory(directory, recursive=False).images]
    missing_stems = {stem for path in paths - set(images) for stem in list_possible_stems(path.name)}
    if not missing_stems:
        return images
    # The search widens no further than needed, since other datasets may contain the same names.
    for ancestor in _list_dataset_ancestors(root):
        ancestor_images = walk_directory(ancestor).images
        if any(normalize_name(image.stem) in missing_stems for image in ancestor_images) or (
            images and ancestor == root
        ):
            return list(dict.fromkeys(images + ancestor_images))
    return images


def _find_counterparts(directory: Path, roles: frozenset[str]) -> list[Path]:
    """Returns the directories that mirror `directory` under one of `roles`, as `labels/train` does `images/train`."""
    for ancestor in _list_dataset_ancestors(directory):
        words = set(get_directory_words(ancestor.name))
        if words & (IMAGE_WORDS | LABEL_WORDS) and not words & roles:
            siblings = _find_role_directories(ancestor.parent, roles, strip_role_words(ancestor.name))
            counterparts = [sibling / directory.relative_to(ancestor) for sibling in siblings]
            return [counterpart for counterpart in counterparts if record_access(counterpart).is_dir()]
    return []


def _find_role_directories(parent: Path, roles: frozenset[str], base_name: str) -> list[Path]:
    """Returns the subdirectories of `parent` whose name is `base_name` with a word of `roles`."""
    names = [entry.name for entry in list_entries(parent) if is_directory(entry)]
    return [
        parent / name
        for name in names
        if strip_role_words(name) == base_name and set(get_directory_words(name)) & roles
    ]


def _list_dataset_ancestors(directory: Path) -> list[Path]:
    """Returns `directory` and its parents up to the dataset's root, nearest first.

    A counterpart under `labels` reveals the root of a deep directory such as `images/train/night/1` too.
    """
    dataset_root = get_dataset_root(directory)
    for parent in directory.parents:
        if parent.name not in COUNTERPART_DIRECTORIES:
            continue
        counterpart = parent.with_name(COUNTERPART_DIRECTORIES[parent.name]) / directory.relative_to(parent)
        if record_access(counterpart).is_dir():
            dataset_root = min(dataset_root, get_dataset_root(parent))
            break
    return [directory, *directory.parents][: len(directory.parts) - len(dataset_root.parts) + 1]


def _add_descriptions(scope: Scope) -> Scope:
    """Adds the class lists and licenses that are above the files of `scope`, inside the same dataset."""
    directories = {scope.root} | {file.parent for file in (*scope.images, *scope.candidates, *scope.labels)}
    ancestors = {ancestor for directory in directories for ancestor in _list_dataset_ancestors(directory)}
    for ancestor in sorted(ancestors - directories):
        scope.descriptions += walk_directory(ancestor, recursive=False).descriptions
    if not scope.images or scope.is_list:
        scope.descriptions += walk_directory(scope.root, recursive=False).descriptions
    scope.descriptions = list(dict.fromkeys(scope.descriptions))
    return scope
