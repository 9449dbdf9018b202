"""Infers splits that only the entire dataset reveals: from sibling directories, file names, image lists or a table."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from synthtrial.datasets.io.file_parsers import UnreadableFileError, normalize_column_name, read_json
from synthtrial.datasets.io.image_index import ImageIndex
from synthtrial.datasets.io.image_lists import read_entries, read_table_entries
from synthtrial.datasets.io.naming import get_dataset_root, get_suffix, has_split_conflict, parse_split_name
from synthtrial.datasets.io.scope import ParsedScope
from synthtrial.datasets.io.split_names import (
    SPLIT_TOKEN,
    find_contrasting_splits,
    get_split_family,
    has_several_families,
    parse_exact_split,
    parse_possible_split,
    tokenize_name,
)

SPLIT_COLUMNS = ("split", "subset", "set", "partition", "datasplit", "phase")
Splits = dict[Path, str]  # by image


class DirectorySplits:
    """The split of each directory that contains images or annotation files of `parsed`."""

    def __init__(self, parsed: ParsedScope) -> None:
        self.root = parsed.scope.root
        records = [annotations for annotations, _ in parsed.iter_matches()]
        labels = {shape.label for annotations in records for shape in annotations.shapes}
        self.class_names = set(map(tokenize_name, labels))
        directories = {image.parent for image in parsed.annotations_by_image}
        directories |= {annotations.file.parent for annotations in records}
        self.ancestors = {directory: self._list_ancestors(directory) for directory in directories}
        children = defaultdict(set)
        for directory in set().union(*self.ancestors.values()):
            children[directory.parent].add(directory.name)
        self.contrasting: dict[Path, str] = {}
        self.class_directories: set[Path] = set()
        for parent, names in children.items():
            splits = find_contrasting_splits(filter(self._may_be_split, names))
            self.contrasting |= {parent / name: split for name, split in splits.items()}
            classes = [name for name in names if tokenize_name(name) in self.class_names]
            # COCO has a class `train`, so a directory `train` is a class only beside that of another class.
            self.class_directories |= {parent / name for name in classes if classes[1:] or not parse_exact_split(name)}
        self.named = {directory: self._find_split(directory, infer=False) for directory in directories}
        self.inferred = {directory: self._find_split(directory, infer=True) for directory in directories}

    def _list_ancestors(self, directory: Path) -> list[Path]:
        """Returns `directory` and its parents below the dataset's own directory, nearest first."""
        dataset_root = get_dataset_root(self.root if directory.is_relative_to(self.root) else directory)
        ancestors = []
        while directory != dataset_root:
            ancestors.append(directory)
            directory = directory.parent
        return ancestors

    def _may_be_split(self, name: str) -> bool:
        """Returns whether a directory `name` may be a split. The class `train` may, and the class `test tube` not."""
        return bool(parse_exact_split(name)) or tokenize_name(name) not in self.class_names

    def _find_split(self, directory: Path, infer: bool) -> str | None:
        """Returns the split of `directory`. Without `infer`, only the spellings of train, val and test count."""
        candidates = []
        for ancestor in self.ancestors[directory]:
            if not parse_possible_split(ancestor.name) and ancestor not in self.contrasting:
                continue
            is_below_root = ancestor != self.root and ancestor.is_relative_to(self.root)
            is_contrasting = ancestor in self.contrasting
            split = parse_split_name(ancestor.name, allow_extra_words=is_below_root, conventional_only=True)
            if infer and not split:
                split = self.contrasting.get(ancestor) or (_parse_held_out(ancestor.name) if is_below_root else None)
            is_class = is_below_root and ancestor in self.class_directories
            if split and (is_contrasting or not is_class):
                is_exact = bool(parse_exact_split(ancestor.name))
                candidates.append((split, (is_contrasting, is_exact or not is_contrasting)))
        if not candidates:
            return None
        # In `val/train_station` and `train/test_01`, the directory with sibling splits decides.
        decisive = max(candidates, key=lambda candidate: candidate[1])[0]
        return next(split for split, _ in candidates if not has_split_conflict(split, decisive))


def _parse_held_out(name: str) -> str | None:
    """Returns the split of a name such as `holdout`, which needs no sibling. `dev` and `trains` have other meanings."""
    split = parse_exact_split(name)
    return split if split and get_split_family(split) not in ("train", "dev") else None


def infer_from_annotation_files(parsed: ParsedScope) -> dict[Path, str]:
    """Returns the split of each annotation file whose name contrasts with another's, as `waste_dev.json` may."""
    files = {annotations.file for annotations, _ in parsed.iter_matches() if not annotations.is_per_image_file}
    return _find_contrasting_files(files)


def infer_from_lists(parsed: ParsedScope) -> dict[Path, dict[str, Path]]:
    """Returns, for each image, the splits and paths of the lists that contain it, such as `train_files.txt`."""
    files = [file for file in parsed.other_files if get_suffix(file.name) in (".txt", ".csv", ".tsv")]
    index = ImageIndex(parsed.annotations_by_image)
    listed: dict[Path, dict[str, Path]] = defaultdict(dict)
    families = []
    for file, split in _find_contrasting_files(files).items():
        with suppress(UnreadableFileError):
            matches = index.find_by_names([entry.name or "" for entry in read_entries(file)], file.parent)
            images = [match[0] for match in matches if len(match) == 1]
            if images:
                families.append(get_split_family(split))
            for image in images:
                listed[image][split] = file
    # The lists of several folds or of several classes overlap by design.
    has_overlap = any(has_several_families(splits) for splits in listed.values())
    return {} if has_overlap and len(families) > len(set(families)) else listed


def infer_from_tables(parsed: ParsedScope) -> Splits:
    """Returns the splits in the first table with a `split` column, or JSON object of lists, that divides `parsed`."""
    index = ImageIndex(parsed.annotations_by_image)
    for file in [*parsed.scope.split_tables, *parsed.other_files]:
        try:
            rows = _read_split_rows(file)
        except UnreadableFileError:  # It need not be a table of images.
            continue
        matches = index.find_by_names([name for name, _ in rows], file.parent) if rows else []
        splits = {match[0]: split for match, (_, split) in zip(matches, rows, strict=True) if len(match) == 1}
        # Rows of `test` beside rows of `fit` divide the dataset too: images in no split count as training images.
        has_evaluation_split = any(get_split_family(split) != "train" for split in splits.values())
        is_partial = len(splits) < len(parsed.annotations_by_image)
        if has_several_families(splits.values()) or (has_evaluation_split and is_partial):
            return splits
    return {}


def _read_split_rows(file: Path) -> list[tuple[str, str]]:
    """Returns the image name and the split of each row of `file`."""
    rows = []
    if get_suffix(file.name) in (".csv", ".tsv"):
        for entry in read_table_entries(file) or []:
            cells = {normalize_column_name(title): cell for title, cell in entry.cells.items()}
            rows += [(entry.name, cells[key]) for key in SPLIT_COLUMNS if key in cells][:1]
    elif get_suffix(file.name) == ".json" and any("split" in token for token in tokenize_name(file.stem)):
        content = read_json(file)
        for key, names in content.items() if isinstance(content, dict) else ():
            if isinstance(names, list):
                rows += [(name, key) for name in names if isinstance(name, str)]
    return [(name, split) for name, value in rows if name and (split := parse_possible_split(value))]


def infer_from_image_names(images: Collection[Path]) -> Splits:
    """Returns the splits in names such as `train_001.jpg` and `val_001.jpg`, if every one of `images` has one."""
    splits = {}
    for image in images:
        match = next(filter(None, map(SPLIT_TOKEN.fullmatch, tokenize_name(image.stem))), None)
        if not match:
            return {}
        splits[image] = match["word"].rstrip("0123456789")
    return splits if has_several_families(splits.values()) else {}


def _find_contrasting_files(files: Iterable[Path]) -> dict[Path, str]:
    by_directory = defaultdict(list)
    for file in sorted(files):
        by_directory[file.parent].append(file)
    splits = {}
    for siblings in by_directory.values():
        by_stem = find_contrasting_splits(file.stem for file in siblings)
        for file in siblings:
            if file.stem in by_stem:
                splits[file] = parse_split_name(file.stem, allow_extra_words=True) or by_stem[file.stem]
    return splits
