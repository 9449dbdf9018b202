"""Resolves the `category_id` of each entry to a class of the study.

The ground-truth classes of the matched objects select a numbering only if the evidence is unambiguous, so that the
selection never amounts to picking the better score.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import linear_sum_assignment

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.predictions.boxes import match_objects

DATASET_NUMBERING = "dataset"
DECLARED_NUMBERING = "declared"
MIN_AGREEMENT_FRACTION = 0.8  # of the matches, which a numbering must classify correctly to replace the default
# Both thresholds are in standard deviations of a sign test.
CLEAR_Z_SCORE = 2.2
SUSPECT_Z_SCORE = 3.0
CATEGORIES_HINT = "Set the class of each id in the detector, as in `categories: {0: cone, 1: cube}`."
Numbering = Mapping[str, str | None]  # the class of each category id, or None if the study drops that category
CategoryKey = tuple[str, str]  # the `categories` of an entry's image, and the entry's category id
ClassMapping = dict[CategoryKey, str | None]
Votes = list[tuple[CategoryKey, str]]  # for each matched object, its entry's category and its ground-truth class


class CategoryError(UserError):
    """Category ids that cannot be resolved. `reason` omits the hint, which only fits a `predictions` detector."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} {CATEGORIES_HINT}"


def resolve_classes(
    entries: pl.DataFrame,
    matches: list[tuple[int, str]],
    classes: Sequence[str],
    declared_categories: Mapping[int, str | None] | None,
    first_id: int | None,
) -> pl.Series:
    """Returns the class among `classes` of each of `entries`, or null if the study drops its category.

    `declared_categories` decide if there are any. Otherwise the `matches` from `match_objects` can replace the default
    numbering, which starts at `first_id` if the tool that wrote the file is known to start there.
    """
    entry_keys = entries.select(pl.col("categories").fill_null(""), "category")
    keys: list[CategoryKey] = entry_keys.unique(maintain_order=True).rows()
    if declared_categories:
        declared = {str(category_id): name for category_id, name in declared_categories.items()}
        numberings: dict[str, dict[str, Numbering]] = {text: {DECLARED_NUMBERING: declared} for text, _ in keys}
    else:
        numberings = {text: _list_numberings(text, classes) for text, _ in keys}
    mappings = {}
    for name in numberings[keys[0][0]]:
        if all(category in numberings[text][name] for text, category in keys):
            mappings[name] = {(text, category): numberings[text][name][category] for text, category in keys}

    if declared_categories:
        default_name = DECLARED_NUMBERING
        mapping = mappings.get(default_name)
    else:
        default_name = f"from {first_id}" if f"from {first_id}" in mappings else DATASET_NUMBERING
        matched_keys = entry_keys[[row_index for row_index, _ in matches]].rows()
        votes = list(zip(matched_keys, (true_class for _, true_class in matches), strict=True))
        mapping = _select_mapping(mappings.get(default_name), list(mappings.values()), votes)
    if mapping is None:
        text, category = next(key for key in keys if key[1] not in numberings[key[0]][default_name])
        valid_ids = format_list((f"{key} ({name})" for key, name in numberings[text][default_name].items()), 20)
        entry_number = entry_keys.rows().index((text, category)) + 1
        raise CategoryError(f"entry {entry_number} has category_id {category}, and the valid ids are {valid_ids}.")
    class_table = pl.DataFrame(
        [(*key, name) for key, name in mapping.items()],
        dict.fromkeys([*entry_keys.columns, "class"], pl.String),
        orient="row",
    )
    return entry_keys.join(class_table, on=entry_keys.columns, how="left", maintain_order="left")["class"]


def get_declared_categories(
    names: Mapping[int, str | None], entries: pl.DataFrame, classes: Sequence[str]
) -> Mapping[int, str | None] | None:
    """Returns a file's own category `names` if those that its `entries` use are all exactly among `classes`."""
    used_names = {int(category): names.get(int(category)) for category in entries["category"].unique()}
    return used_names if all(name in classes for name in used_names.values()) else None


def require_class_order(detections: pl.DataFrame, dataset: Dataset, weights_path: Path | None) -> None:
    """Raises `UserError` if `detections` on `dataset` show that `weights_path` has its classes in another order.

    A state dict need not name its classes, in which case they are assumed to be in the study's order.
    """
    matches = match_objects(detections, dataset)
    votes = [(("", detections["class"][row_index]), true_class) for row_index, true_class in matches]
    assumed: ClassMapping = {key: key[1] for key, _ in votes}
    if len(assumed) <= 1:
        return
    optimal = _find_optimal_mapping(votes)
    if _is_clearly_better(optimal, assumed, votes):
        key = next(key for key in assumed if optimal[key] not in (None, key[1]))
        raise UserError(
            f"{weights_path} seems to have its classes in another order than the study: its detections of '{key[1]}' "
            f"match objects of '{optimal[key]}'. List the study's `classes` in the order that it was trained with."
        )


def _list_numberings(categories_json: str, classes: Sequence[str]) -> dict[str, Numbering]:
    """Returns, by name, the numberings that a tool may use for a dataset with the categories `categories_json`."""
    dataset_numbering: Numbering = json.loads(categories_json) if categories_json else _enumerate_classes(classes, 0)
    all_names = list(dataset_numbering.values())
    # Roboflow's COCO files begin with a category 0 that is the parent of the others, and that trainers omit.
    has_parent = "0" in dataset_numbering and (all_names[0] is None or all_names[0] in all_names[1:])
    orders: dict[str, Sequence[str | None]] = {
        "": all_names[1:] if has_parent else all_names,
        ", with the parent": all_names,
        ", in the study's order": classes,
    }
    numberings = {DATASET_NUMBERING: dataset_numbering}
    for suffix, names in orders.items():
        for first_id in (0, 1):
            numberings[f"from {first_id}{suffix}"] = _enumerate_classes(names, first_id)
    return numberings


def _enumerate_classes(names: Sequence[str | None], first_id: int) -> Numbering:
    return {str(category_id): name for category_id, name in enumerate(names, first_id)}


def _get_agreement_mask(mapping: ClassMapping | None, votes: Votes) -> np.ndarray:
    """Returns whether `mapping` gives each of `votes` its ground-truth class."""
    return np.array([(mapping or {}).get(key) == true_class for key, true_class in votes], bool)


def _count_agreements(mapping: ClassMapping, votes: Votes) -> int:
    return int(_get_agreement_mask(mapping, votes).sum())


def _compute_z_score(mapping: ClassMapping, baseline: ClassMapping | None, votes: Votes) -> float:
    """Returns the sign test's statistic for `mapping` agreeing with more of `votes` than `baseline` does."""
    agrees = _get_agreement_mask(mapping, votes)
    baseline_agrees = _get_agreement_mask(baseline, votes)
    gained_count = (agrees & ~baseline_agrees).sum()
    lost_count = (baseline_agrees & ~agrees).sum()
    return (gained_count - lost_count) / math.sqrt(max(gained_count + lost_count, 1))


def _is_clearly_better(mapping: ClassMapping, baseline: ClassMapping | None, votes: Votes) -> bool:
    return (
        _compute_z_score(mapping, baseline, votes) >= CLEAR_Z_SCORE
        and _get_agreement_mask(mapping, votes).mean() >= MIN_AGREEMENT_FRACTION
    )


def _select_mapping(default: ClassMapping | None, candidates: list[ClassMapping], votes: Votes) -> ClassMapping | None:
    """Returns `default` unless `votes` clearly favor one of `candidates`. Raises `CategoryError` if in conflict."""
    if not votes or not candidates:
        return default
    best = max(candidates, key=lambda mapping: _count_agreements(mapping, votes))
    best_count = _count_agreements(best, votes)
    optimal = _find_optimal_mapping(votes)
    # A weak model may predict one class for every object. Only a second id, or a dropped one, identifies a numbering.
    is_identifiable = (
        not default or len({key[1] for key, _ in votes}) > 1 or any(default[key] is None for key, _ in votes)
    )
    is_unique_best = all(mapping == best or _count_agreements(mapping, votes) < best_count for mapping in candidates)
    # If the default lacks some ids, the only numbering that has them is used, unless another class order fits better.
    is_only_candidate = (
        not default
        and all(mapping == best for mapping in candidates)
        and best_count >= max(MIN_AGREEMENT_FRACTION * _count_agreements(optimal, votes), 1)
    )
    selected = default
    if is_only_candidate or (_is_clearly_better(best, default, votes) and is_identifiable and is_unique_best):
        selected = best
    if selected is None:
        return None
    if _is_clearly_better(best, selected, votes) or _compute_z_score(best, selected, votes) >= SUSPECT_Z_SCORE:
        raise _build_numbering_error(selected, best, votes)
    if _is_clearly_better(optimal, selected, votes):
        raise _build_numbering_error(selected, optimal, votes)
    return selected


def _build_numbering_error(selected: ClassMapping, better: ClassMapping, votes: Votes) -> CategoryError:
    """Returns an error that names the first of `votes` that agrees with `better` and not with `selected`."""
    is_gained = _get_agreement_mask(better, votes) & ~_get_agreement_mask(selected, votes)
    key, true_class = votes[int(is_gained.argmax())]
    selected_class = f"'{selected[key]}'" if selected[key] else "a category that the study does not use"
    return CategoryError(
        f"its categories seem to be numbered differently from the dataset's: category_id {key[1]} would be "
        f"{selected_class}, and its boxes match objects of '{true_class}'."
    )


def _find_optimal_mapping(votes: Votes) -> ClassMapping:
    """Returns the one-to-one mapping that agrees with the most `votes`, which reveals a different class order."""
    category_ids, rows = np.unique([key[1] for key, _ in votes], return_inverse=True)
    true_classes, columns = np.unique([true_class for _, true_class in votes], return_inverse=True)
    counts = np.zeros((len(category_ids), len(true_classes)))
    np.add.at(counts, (rows, columns), 1)
    assignment = zip(*linear_sum_assignment(-counts), strict=True)
    class_by_id = {category_ids[row]: str(true_classes[column]) for row, column in assignment}
    return {key: class_by_id.get(key[1]) for key, _ in votes}
