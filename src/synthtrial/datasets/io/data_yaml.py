"""Resolves the paths of the splits in an Ultralytics `data.yaml`."""

from collections.abc import Iterator
from pathlib import Path

from synthtrial.datasets.io.file_parsers import read_yaml
from synthtrial.datasets.io.image_index import resolve_path
from synthtrial.datasets.io.naming import parse_split_name, split_path
from synthtrial.datasets.io.walk import record_access

YAML_SPLITS = ("train", "val", "valid", "validation", "test")


def iter_yaml_entries(file: Path) -> Iterator[tuple[str, str, Path | None]]:
    """Yields the split, the path as written, and the existing directory or image list, for each entry of `file`."""
    content = read_yaml(file)
    base = content.get("path")
    if not isinstance(base, str):
        base = ""
    for key in YAML_SPLITS:
        value = content.get(key)
        for path_text in value if isinstance(value, list) else [value]:
            if isinstance(path_text, str) and path_text.lower() not in ("", "~", "null", "none"):
                yield key, path_text, _resolve_yaml_path(file.parent, base, path_text)


def _resolve_yaml_path(directory: Path, base: str, path_text: str) -> Path | None:
    """Returns the path as written if it exists, or else its longest suffix that exists below `directory`."""
    parts = [part for part in split_path(path_text) if part != ".."]
    literal_paths = [resolve_path(resolve_path(directory, base), path_text), resolve_path(directory, path_text)]
    # No suffix begins just after a split's name, so that `images` does not replace a missing `test/images`.
    suffix_paths = [
        directory.joinpath(*parts[start:])
        for start in range(len(parts))
        if start == 0 or not parse_split_name(parts[start - 1])
    ]
    candidates = literal_paths + suffix_paths
    if split_path(path_text)[:1] == ("..",):  # Roboflow writes `../train/images` for a directory beside the file.
        candidates = suffix_paths[:1] + candidates
    return next((path for path in candidates if record_access(path).exists()), None)
