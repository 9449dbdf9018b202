"""Decides which leaks the study key `leakage.allow` accepts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from pathlib import PurePosixPath

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.lineage import Source
from synthtrial.study.leakage import Leakage


class AllowList:
    """Applies the study's `leakage.allow`, and tracks which of its pairs have matched."""

    def __init__(self, leakage: Leakage) -> None:
        self.kinds = leakage.kinds
        self.unused_pairs = dict.fromkeys(leakage.pairs)
        self.pairs_by_file_names = defaultdict(list)
        for pair in leakage.pairs:
            for first, second in permutations(map(_split_path, pair)):
                self.pairs_by_file_names[first[-1:], second[-1:]].append((first, second, pair))

    def match_pair(self, train_images: Sequence[Source], eval_images: Sequence[Source]) -> bool:
        """Returns whether an allowed pair names one of `train_images` and one of `eval_images`, and marks it used."""
        if not self.pairs_by_file_names:
            return False
        train_paths = [_split_path(image.path) for image in train_images if image.path]
        eval_paths = [_split_path(image.path) for image in eval_images if image.path]
        has_match = False
        for train_path, eval_path in product(train_paths, eval_paths):
            for first, second, pair in self.pairs_by_file_names.get((train_path[-1:], eval_path[-1:]), []):
                if train_path[-len(first) :] == first and eval_path[-len(second) :] == second:
                    self.unused_pairs.pop(pair, None)
                    has_match = True
        return has_match

    def check_unused_pairs(self) -> Iterator[Finding]:
        """Yields a warning for each pair that has matched no leak."""
        for first, second in self.unused_pairs:
            message = (
                f"`leakage: allow` names this file and {second}, but there is no data leakage between them. "
                "Correct or remove the pair."
            )
            yield Finding("warning", "unused_allowance", first, None, message)


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(part for part in PurePosixPath(path.replace("\\", "/")).parts if part != "..")
