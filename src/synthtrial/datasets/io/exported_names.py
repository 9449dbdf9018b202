"""Finds an image by the name that an annotation tool gave to its copy."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from synthtrial.datasets.io.naming import ROBOFLOW_COPY, list_possible_stems, normalize_name, split_path, split_words

LABEL_STUDIO_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)")


class ExportedNameIndex:
    """An index of the rows of an image table, by every name that their exported copies may have."""

    def __init__(self, rows: Iterable[tuple[str, str]]) -> None:
        """Indexes `rows`, which hold each image's path and SHA-256."""
        self.by_stem: dict[str, list[int]] = defaultdict(list)
        self.by_words: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row_index, (path, sha256) in enumerate(rows):
            stem = Path(path).stem
            exported_stems = [stem, f"{stem}-{sha256[:8]}"] if sha256 else [stem]
            for exported_stem in exported_stems:
                self.by_stem[normalize_name(exported_stem)].append(row_index)
                self.by_words[tuple(split_words(exported_stem))].append(row_index)

    def find_rows(self, name: str) -> list[int]:
        """Returns the indices of the rows that match the least altered form of `name`."""
        parts = split_path(name)
        file_name = parts[-1] if parts else ""
        for exported_stem in list_possible_stems(file_name):
            for stem in _iter_original_stems(exported_stem):
                # Tools also change spaces and punctuation.
                row_indices = self.by_stem.get(stem) or self.by_words.get(tuple(split_words(stem)))
                if row_indices:
                    return row_indices
        return []


def _iter_original_stems(stem: str) -> Iterator[str]:
    """Yields `stem`, and then each stem that Roboflow or Label Studio may have renamed to it.

    Either tool may have had the file first, and the original may itself have come from one of them.
    """
    roboflow_match = ROBOFLOW_COPY.fullmatch(stem)
    names = [stem, roboflow_match[1]] if roboflow_match else [stem]
    for name in names:
        yield name
        while prefix := LABEL_STUDIO_PREFIX.match(name):
            name = name[prefix.end() :]
            yield name
