"""Reads the names of YOLO class ids from the files near the labels."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from synthtrial.core.class_matching import find_case_sensitive_keys, get_class_key
from synthtrial.datasets.io.file_parsers import (
    MAX_YAML_BYTES,
    UnreadableFileError,
    read_json,
    read_prefix,
    read_text,
    read_yaml,
)
from synthtrial.datasets.io.image_annotations import create_label
from synthtrial.datasets.io.naming import CLASS_LIST, YAML_SUFFIXES, get_suffix, normalize_name

CLASS_ID = re.compile(r"(\d{1,9})(\.0*(e\+?0+)?)?")
BACKGROUND_NAME = re.compile(r"_*(background|ignore|bg)_*")
HEADER_LINE = re.compile(
    r"^#|:$|^(class|label|category|name)$|(class|label|category|object)[ _]?(names?|ids?|list)\b"
    r"|(?<![a-z])(classes|labels|categories|names)(?![a-z])"
)


@dataclass
class ClassNames:
    """The class names of YOLO ids, as listed in `source`. Without a `source`, each id is its own name."""

    source: str | None = None
    by_id: dict[str, str] = field(default_factory=dict)
    has_keypoints: bool = False  # rows have keypoints after the box
    used_ids: set[str] = field(default_factory=set)  # the ids that occur in rows

    def resolve_name(self, id_text: str) -> str | None:
        """Returns the name for `id_text`, a row's first value, or None if it is no known id. Marks the id as used."""
        if id_text in self.by_id:
            self.used_ids.add(id_text)
            return self.by_id[id_text]
        match = CLASS_ID.fullmatch(id_text)
        if not match:
            return None
        class_id = str(int(match[1]))
        self.used_ids.add(class_id)
        return self.by_id.get(class_id) if self.source else self.by_id.setdefault(class_id, class_id)

    def describe_invalid_id(self, id_text: str) -> str:
        """Returns the error message for an `id_text` for which `resolve_name` returned None."""
        if not CLASS_ID.fullmatch(id_text):
            return f"'{id_text:.40}' is not a class id. Start the row with 0, 1, 2 and so on."
        return f"class id {id_text} is not among the {len(self.by_id)} of {self.source}. Correct the row or the names."

    def describe_ambiguity(self) -> str | None:
        """Returns an error message if the list's first line may not be a class, which would shift all names.

        Call it after all rows are parsed, since it depends on `used_ids`.
        """
        if not self.source or not CLASS_LIST.fullmatch(Path(self.source).name.lower()) or not self.used_ids:
            return None
        first_name = self.by_id.get("0", "")
        is_last_id_used = str(len(self.by_id) - 1) in self.used_ids
        hint = "Remove that line if ids count from the next one, or else list the classes under `names`."
        is_background = BACKGROUND_NAME.fullmatch(normalize_name(first_name))
        if is_background and "0" in self.used_ids and (not is_last_id_used or first_name[0] == "_"):
            return f"its first line is '{first_name}', which marks the background, and boxes have that id. {hint}"
        if HEADER_LINE.search(normalize_name(first_name)) and not is_last_id_used:
            return f"its first line, '{first_name}', may be a header, since no box has the last id. {hint}"
        return None

    def has_conflict_with(self, other: "ClassNames") -> bool:
        """Returns whether `other` gives any id a different name."""
        keys = find_case_sensitive_keys(self.by_id.values()) | find_case_sensitive_keys(other.by_id.values())
        return any(
            get_class_key(other.by_id.get(class_id, name), keys) != get_class_key(name, keys)
            for class_id, name in self.by_id.items()
        )


def is_data_yaml(file: Path) -> bool:
    """Returns whether `file` is a YOLO `data.yaml`, and not another YAML file such as a study or a training log."""
    if get_suffix(file.name) not in YAML_SUFFIXES:
        return False
    return bool(re.search(r"(?im)(^ ?|[{,]\s*)[\"']?(names|nc|train)[\"']?\s*:", read_prefix(file, MAX_YAML_BYTES)))


def read_class_names(file: Path) -> ClassNames | None:
    """Returns the class names that `file` lists, or None if it lists none."""
    if is_data_yaml(file):
        return _read_yaml_names(file)
    if not CLASS_LIST.fullmatch(file.name.lower()):
        return None
    if get_suffix(file.name) == ".json":
        return _read_json_names(file)
    return _read_text_names(file)


def _read_yaml_names(file: Path) -> ClassNames | None:
    content = read_yaml(file)
    names = content.get("names") or []
    if isinstance(names, str):
        names = [names]
    names_by_id = names if isinstance(names, dict) else dict(enumerate(names))
    if not all(str(class_id).isdecimal() and isinstance(name, str) for class_id, name in names_by_id.items()):
        raise UnreadableFileError(file, None, "`names` must list the class names, or map each id to one. Correct it.")
    names_by_id = {int(class_id): name for class_id, name in names_by_id.items()}
    return _create_class_names(file, names_by_id, has_keypoints="kpt_shape" in content)


def _read_json_names(file: Path) -> ClassNames | None:
    try:
        return _create_class_names(file, {int(entry["id"]): entry["name"] for entry in read_json(file)["categories"]})
    except (KeyError, TypeError, ValueError):
        return None


def _read_text_names(file: Path) -> ClassNames | None:
    lines = [line.strip() for line in read_text(file, MAX_YAML_BYTES).rstrip().splitlines()]
    if not all(lines):
        reason = "has an empty line, which may or may not stand for a class id. Remove it, or set `names`."
        raise UnreadableFileError(file, lines.index("") + 1, reason)
    id_matches = [re.fullmatch(r"(\d+)[\s:,]+(\S.*)", line) for line in lines]
    if all(match and int(match[1]) == index for index, match in enumerate(id_matches)):
        lines = [match[2] for match in id_matches if match]
    return _create_class_names(file, dict(enumerate(lines)))


def _create_class_names(
    file: Path, names_by_id: dict[int, str | None], has_keypoints: bool = False
) -> ClassNames | None:
    labels = {str(class_id): create_label(name, class_id) for class_id, name in names_by_id.items()}
    return ClassNames(str(file), labels, has_keypoints) if labels else None
