"""Redaction of the user's local directories from a page that is meant to be shared."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from synthtrial.report.data import ReportData


def build_path_redactor(data: ReportData) -> Callable[[str], str]:
    """Returns a function that shortens each path in a text, so that it begins at a dataset's directory in `data`."""
    prefixes: set[str] = set()
    for root in _iter_root_directories(data):
        prefixes.update(str(parent) for parent in root.parents if parent.parent != parent)
    alternatives = "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./+-])(?:{alternatives})(?:/|(?![\w.-]))")

    def redact_paths(text: str) -> str:
        return pattern.sub("", text) if prefixes and "/" in text else text

    return redact_paths


def _iter_root_directories(data: ReportData) -> Iterator[Path]:
    """Yields the paths whose parent directories are redacted."""
    yield data.results.directory.absolute()
    yield data.results.directory.resolve()
    yield Path.home() / "any"
    study = data.study if data.has_rows("study") else {}
    yield from _iter_absolute_paths(study)
    if not data.has_rows("audit/inventory"):
        return
    dataset_paths = list(_iter_absolute_paths(study.get("datasets")))
    for images in data.get_table("audit/inventory").partition_by("dataset"):
        directory = Path(os.path.commonpath([path.rpartition("/")[0] or "/" for path in images["path"]]))
        # For the images in `renders/images`, redacting the parents would remove the dataset's own name.
        if not any(directory.is_relative_to(path) for path in dataset_paths):
            yield directory


def _iter_absolute_paths(value: Any) -> Iterator[Path]:
    """Yields the absolute paths in the JSON `value`, including those that are arguments of a command line."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_absolute_paths(item)
    elif isinstance(value, str):
        is_single_path = value.startswith("/") and " /" not in value
        words = [value] if is_single_path else value.split()
        yield from (Path(word) for word in words if word.startswith("/"))
