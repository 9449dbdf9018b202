"""Matching of the class names of a synthetic dataset with those of the real one."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from synthtrial.core.class_matching import casefold_class_name, find_case_sensitive_keys
from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.io.naming import normalize_name

CLASS_MAP_HINT = '--set "synthetic.class_map={synthetic name: real name}"'
PLURAL_SUFFIX = re.compile("(?<=..[^s])s$|(?<=[sxz]|h)es$")
MAX_LISTED_CLASS_COUNT = 12


class ClassMatch(NamedTuple):
    """The classes of a study.

    Attributes:
        names: The classes of the real dataset, on which the detectors are evaluated.
        class_map: The `class_map` of the synthetic dataset. None drops a class.
        messages: Lines that tell the user what was matched.
    """

    names: list[str]
    class_map: dict[str, str | None]
    messages: list[str]


def match_classes(synthetic: Dataset, real: Dataset, provided_map: Mapping[str, str | None]) -> ClassMatch:
    """Matches class names that are spellings of one word. Similar names, such as `cat` and `car`, are only suggested.

    Args:
        synthetic: The synthetic dataset, which was read with `provided_map`.
        real: The real dataset.
        provided_map: The user's `class_map` for the synthetic dataset.

    Raises:
        UserError: If no class matches.
    """
    synthetic_names = _list_class_names(synthetic)
    real_names = _list_class_names(real)
    case_sensitive_keys = _find_case_sensitive_keys(synthetic) | _find_case_sensitive_keys(real)
    targets = {name: _find_target(name, real_names, case_sensitive_keys) for name in synthetic_names}
    if len(synthetic_names) == len(real_names) == 1:
        targets = {synthetic_names[0]: real_names[0]}
    if not any(targets.values()):
        raise UserError(
            f"No class of the synthetic dataset ({format_list(synthetic_names, 10)}) matches one of the real dataset "
            f"({format_list(real_names, 10)}). Map them with {CLASS_MAP_HINT}"
        )
    class_map = {}
    if "*" not in provided_map:
        class_map = {name: target for name, target in targets.items() if name != target}
    # `provided_map` was applied during reading, so its targets are mapped further.
    for name, provided_target in provided_map.items():
        class_map[name] = targets.get(provided_target, provided_target) if provided_target else None
    return ClassMatch(real_names, class_map, _describe_matches(targets, real_names))


def _describe_matches(targets: Mapping[str, str | None], real_names: list[str]) -> list[str]:
    messages = [f"Classes: {_format_names(real_names)}."]
    renamings = [f"'{name}' to '{target}'" for name, target in targets.items() if target and target != name]
    if renamings:
        messages.append(f"Mapped the synthetic classes {_format_names(renamings)}.")
    if len(real_names) > 1 and all(name.isdecimal() for name in (*targets, *real_names)):
        messages.append("The classes have only numeric ids. Check that both datasets use the same ids.")
    missing_names = [name for name in real_names if name not in targets.values()]
    dropped_names = [name for name, target in targets.items() if not target]
    if dropped_names:
        sentences = [f"NOT MATCHED, and dropped from the synthetic dataset: {_format_names(dropped_names)}."]
        for name in dropped_names:
            for similar_name in get_close_matches(name, missing_names, 1):
                sentences.append(f"Is '{name}' the real class '{similar_name}'?")
        sentences.append("To change that, edit its `class_map`.")
        messages.append(" ".join(sentences))
    if missing_names:
        messages.append(
            f"NOT MATCHED: the synthetic dataset has no {_format_names(missing_names)}, which the evaluation includes."
        )
    return messages


def _format_names(names: list[str]) -> str:
    return format_list(names, MAX_LISTED_CLASS_COUNT)


def _list_class_names(dataset: Dataset) -> list[str]:
    return sorted(dataset.boxes["class"].drop_nulls().unique())


def _find_case_sensitive_keys(dataset: Dataset) -> set[str]:
    """Returns the casefolded names that the boxes or the category tables of `dataset` have in several letter cases."""
    names = set(dataset.boxes["class"].drop_nulls())
    for categories in dataset.images["categories"].drop_nulls().unique():
        names.update(filter(None, json.loads(categories).values()))
    return find_case_sensitive_keys(names)


def _find_target(name: str, real_names: list[str], case_sensitive_keys: set[str]) -> str | None:
    """Returns the real class for `name`. A name that a dataset has in several letter cases must match exactly."""
    target = _find_equivalent_name(name, real_names)
    if target is None or target == name:
        return target
    if case_sensitive_keys & {casefold_class_name(name), casefold_class_name(target)}:
        return None
    return target


def _find_equivalent_name(name: str, candidates: list[str]) -> str | None:
    """Returns the one of `candidates` that equals `name` under the strictest normalization that leaves exactly one."""
    for normalize in (str, _normalize_spelling, _normalize_plural):
        matches = [candidate for candidate in candidates if normalize(candidate) == normalize(name)]
        if len(matches) == 1:
            return matches[0]
    return None


def _normalize_spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", normalize_name(name))


def _normalize_plural(name: str) -> str:
    return PLURAL_SUFFIX.sub("", _normalize_spelling(name))
