"""Matching of class names. Letter case is ignored, unless one list of classes holds a name in two cases."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable


def normalize_class_name(name: str) -> str:
    """Returns `name` in Unicode form NFKC without surrounding spaces. Letter case is retained."""
    return unicodedata.normalize("NFKC", name).strip()


def casefold_class_name(name: str) -> str:
    """Returns the key that all spellings of `name` share."""
    return normalize_class_name(name).casefold()


def find_case_sensitive_keys(class_list: Iterable[str]) -> set[str]:
    """Returns the casefolded names that `class_list` holds in several letter cases, such as `k` for `[K, k]`."""
    counts = Counter(name.casefold() for name in set(map(normalize_class_name, class_list)))
    return {key for key, count in counts.items() if count > 1}


def get_class_key(name: str, case_sensitive_keys: Collection[str]) -> str:
    """Returns a key that is equal for two names exactly if they denote the same class."""
    key = casefold_class_name(name)
    return normalize_class_name(name) if key in case_sensitive_keys else key


def match_class_names(source_names: Collection[str], target_names: Collection[str]) -> dict[str, str]:
    """Maps each of `source_names` to its spelling in `target_names`. Names without a match are omitted."""
    case_sensitive_keys = find_case_sensitive_keys(source_names) | find_case_sensitive_keys(target_names)
    targets = {get_class_key(name, case_sensitive_keys): name for name in target_names}
    keys = {name: get_class_key(name, case_sensitive_keys) for name in source_names}
    return {name: targets[key] for name, key in keys.items() if key in targets}
