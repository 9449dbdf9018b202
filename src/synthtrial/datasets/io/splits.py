"""Assigns each image its split, from directories, annotation files, image lists and `data.yaml`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.class_names import is_data_yaml
from synthtrial.datasets.io.data_yaml import iter_yaml_entries
from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_lines
from synthtrial.datasets.io.image_index import ImageIndex
from synthtrial.datasets.io.layout import resolve_listed_images
from synthtrial.datasets.io.naming import get_suffix, has_split_conflict, normalize_name, parse_split_name
from synthtrial.datasets.io.scope import ParsedScope, describe_unreadable_file
from synthtrial.datasets.io.split_inference import (
    DirectorySplits,
    infer_from_annotation_files,
    infer_from_image_names,
    infer_from_lists,
    infer_from_tables,
)
from synthtrial.datasets.io.split_names import get_split_family, has_several_families

COMBINED_SPLITS = ("trainval", "train_val")
SplitSources = dict[
    Path, dict[str, Path]
]  # for each image, the splits that it is in, each with the file that states it


def assign_splits(parsed: ParsedScope) -> dict[Path, str | None]:
    """Returns the split of each image of `parsed`, and records images that are in several splits or in none."""
    scope = parsed.scope
    if scope.is_list and scope.split:
        return dict.fromkeys(parsed.annotations_by_image, scope.split)
    entries = list(_iter_yaml_splits(parsed))
    yaml_keys = {path: key for key, path in reversed(entries) if path.is_dir()}
    listed = _read_split_lists(parsed, {path: key for key, path in reversed(entries)}, bool(yaml_keys))
    directories = DirectorySplits(parsed)
    directory_splits = {
        image: _get_directory_split(image, parsed, directories, yaml_keys) for image in parsed.annotations_by_image
    }
    stated_splits = _get_stated_splits(parsed, listed, directory_splits, has_yaml=bool(entries or scope.list_files))
    splits: dict[Path, str | None] = {}
    for image, stated in stated_splits.items():
        if len(stated) > 1:
            stated.pop("trainval", None)
        stated_split = next(iter(stated), None)
        if any(has_split_conflict(stated_split, other) for other in stated):
            names = format_list(f"{name} ({file})" for name, file in stated.items())
            message = f"is in the splits {names}. Keep it in one."
            parsed.findings.append(Finding("error", "several_splits", image, None, message))
        # Files may divide a directory again. Where they agree with it, the directory's spelling stays.
        directory_split = directory_splits[image]
        if directory_split and not has_split_conflict(directory_split, stated_split):
            splits[image] = directory_split
        else:
            splits[image] = stated_split or directories.inferred[image.parent]
    if not any(splits.values()):
        splits |= infer_from_tables(parsed) or infer_from_image_names(parsed.annotations_by_image)
    if any(splits.values()):
        unassigned = [image.name for image, split in splits.items() if split is None]
        if unassigned:
            message = f"{len(unassigned)} images are in none of the splits: {format_list(unassigned, 3)}."
            parsed.findings.append(Finding("warning", "no_split", scope.root, None, message))
    return splits


def _get_directory_split(
    image: Path, parsed: ParsedScope, directories: DirectorySplits, yaml_keys: dict[Path, str]
) -> str | None:
    """Returns the split that the directory of `image`, a `data.yaml` or the directory of its annotation gives it."""
    key = parsed.scope.split
    if key is None and yaml_keys:
        key = next((yaml_keys[parent] for parent in image.parents if parent in yaml_keys), None)
    split = directories.named[image.parent]
    if split and key and get_split_family(split) == "train" and has_split_conflict(split, key):
        return key  # `val: images/train_subset` is evaluated, whatever its name.
    inferred = directories.inferred[image.parent]
    if not key and split and has_split_conflict(split, inferred):
        return inferred  # `holdout/train_station`
    records = parsed.annotations_by_image[image]
    return split or key or (directories.named[records[0].file.parent] if records else None)


def _get_stated_splits(
    parsed: ParsedScope, listed: SplitSources, directory_splits: dict[Path, str | None], has_yaml: bool
) -> SplitSources:
    """Returns the splits that annotation files and image lists state for each image."""
    file_splits = infer_from_annotation_files(parsed)
    inferred_lists = {} if has_yaml else infer_from_lists(parsed)
    candidates: SplitSources = {}
    siblings: dict[str | None, set[str]] = defaultdict(set)  # the stated splits within each split of directories
    for image, records in parsed.annotations_by_image.items():
        named = {annotations.split or file_splits.get(annotations.file): annotations.file for annotations in records}
        candidates[image] = {split: file for split, file in named.items() if split}
        candidates[image] |= listed.get(image, {}) | inferred_lists.get(image, {})
        siblings[directory_splits[image]].update(candidates[image])
    is_divided = {split: has_several_families(stated) for split, stated in siblings.items()}
    is_divided[None] = has_several_families(filter(None, set(siblings).union(*siblings.values())))
    sources: SplitSources = {}
    for image, stated in candidates.items():
        certain = {
            annotations.split
            for annotations in parsed.annotations_by_image[image]
            if annotations.split and _is_conventional(annotations.split)
        }
        certain.update(listed.get(image, {}))
        sources[image] = {split: file for split, file in stated.items() if split in certain}
        # A lone `eval.json` divides nothing, and `eval.txt` may repeat `val.txt`.
        if is_divided[directory_splits[image]] and not (has_yaml and directory_splits[image]):
            for split, file in stated.items():
                has_new_role = all(_is_training(split) != _is_training(other) for other in sources[image])
                if has_new_role and split not in COMBINED_SPLITS:
                    sources[image][split] = file
    return sources


def _is_conventional(split: str) -> bool:
    return bool(parse_split_name(split, allow_extra_words=True, conventional_only=True))


def _is_training(split: str) -> bool:
    return get_split_family(split) == "train"


def _iter_yaml_splits(parsed: ParsedScope) -> Iterator[tuple[str, Path]]:
    if parsed.scope.list_files:
        return
    for file in parsed.scope.descriptions:
        if file.is_relative_to(parsed.scope.root) and is_data_yaml(file):
            try:
                yield from ((key, path) for key, _, path in iter_yaml_entries(file) if path)
            except UnreadableFileError:  # It is reported with the class names, if those are needed.
                continue


def _read_split_lists(parsed: ParsedScope, yaml_keys: dict[Path, str], has_yaml_directories: bool) -> SplitSources:
    """Returns, for each image, the splits whose lists contain it. `yaml_keys` has the lists that `data.yaml` names."""
    index = ImageIndex([*parsed.annotations_by_image, *parsed.scope.excluded_images])
    listed: dict[Path, dict[str, Path]] = {}
    for file in parsed.other_files:
        split = parse_split_name(file.stem)
        # Of VOC's image sets only `Main` is for detection, and a `data.yaml` overrides lists that it does not name.
        is_other_task = (
            normalize_name(file.parent.parent.name) == "imagesets" and normalize_name(file.parent.name) != "main"
        )
        is_split_list = file in yaml_keys or (split and not is_other_task and not has_yaml_directories)
        if get_suffix(file.name) == ".txt" and is_split_list:
            try:
                for image in resolve_listed_images(file, read_lines(file), index, parsed.findings):
                    listed.setdefault(image, {})[split or yaml_keys[file]] = file
            except UnreadableFileError as error:
                parsed.findings.append(describe_unreadable_file(error))
    return listed
