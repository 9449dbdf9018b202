"""The operation `split` divides a dataset into splits that share no unit, stratified by class."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, combinations

import numpy as np
import polars as pl

from synthtrial.core.errors import UserError, format_list
from synthtrial.core.files import compute_digest
from synthtrial.datasets.allocation import Counts, allocate_units
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import VALIDATION_SPELLINGS, Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.lineage import Lineage
from synthtrial.datasets.units import assign_units, describe_units
from synthtrial.duplicates.features import Candidate
from synthtrial.duplicates.links import DuplicateLink
from synthtrial.duplicates.search import DuplicateSearch
from synthtrial.study.references import DatasetReference
from synthtrial.study.splitting import TEST_SPLIT, Split

MAX_FRACTION_ERROR = 0.1  # of all images
FOLD_SPLITS_COLUMN = "part_in_each_fold"  # replaces `split` where there are folds or repeats
SplitByUnit = dict[str, str]


def build_dataset(spec: Split, context: Context) -> Dataset:
    """Returns `spec.split` with the column `split`, or with `FOLD_SPLITS_COLUMN` if `spec` has folds or repeats."""
    dataset = context.library[spec.split]
    fractions = _sort_by_role(spec.split_fractions)
    lineage = Lineage([dataset])
    with DuplicateSearch.from_cache(context.threads, context.library.cache) as search:
        # A search within one split finds candidates that a search of the entire dataset ranked too low. So the splits
        # are searched as the audit will search them, and are assigned again until no near-duplicate crosses them.
        while True:
            folds = assign_folds(dataset, spec)
            links = _find_cross_split_links(folds, list(fractions), lineage, search, context)
            if not links:
                break
            dataset = Dataset(assign_units(dataset.images, links), dataset.boxes)
    if not spec.fold_count:
        return Dataset(folds[0].images, dataset.boxes, tuple(_check_balance(folds[0], fractions, context.name)))

    findings: list[Finding] = []
    split_columns = []
    for number, fold in enumerate(folds, 1):
        fold_name = str(DatasetReference(context.name).with_fold(number))
        findings += _check_balance(fold, fractions, fold_name)
        split_columns.append(fold.images["split"].alias(fold_name))
    fold_splits = pl.concat_str(split_columns, separator=",").alias(FOLD_SPLITS_COLUMN)
    images = dataset.images.with_columns(fold_splits, split=pl.lit(None, pl.String))
    return Dataset(images, dataset.boxes, tuple(findings))


def _find_cross_split_links(
    folds: list[Dataset], split_names: list[str], lineage: Lineage, search: DuplicateSearch, context: Context
) -> list[DuplicateLink]:
    """Returns the near-duplicates that are in different splits of any of `folds`."""
    split_pairs: list[tuple[list[Candidate], list[Candidate]]] = []
    for fold in folds:
        candidates = [lineage.get_candidates(lineage.group_by_source(fold.get_split(name))) for name in split_names]
        split_pairs += combinations(candidates, 2)
    matches = chain.from_iterable(search.find_matches(split_pairs))
    return [DuplicateLink.from_match(match) for match in matches if match.is_copy or context.purpose.depth != "copies"]


def assign_folds(dataset: Dataset, spec: Split) -> list[Dataset]:
    """Returns `dataset` with the splits of each fold or repeat of `spec`, or once if `spec` has neither."""
    fractions = _sort_by_role(spec.fractions)
    if spec.folds:
        fold_fractions = {str(index): 1 / spec.folds for index in range(spec.folds)}
        test_fold_by_unit = _assign_splits(dataset, fold_fractions, spec, spec.seed)
        assignments = []
        for index in range(spec.folds):
            remaining = dataset.images.filter(pl.col("unit").replace_strict(test_fold_by_unit) != str(index))
            splits = _assign_splits(dataset.with_images(remaining), fractions, spec, (spec.seed, index))
            assignments.append(dict.fromkeys(test_fold_by_unit, TEST_SPLIT) | splits)
    else:
        seeds = [spec.seed, *((spec.seed, index) for index in range(1, spec.repeats or 1))]
        assignments = [_assign_splits(dataset, fractions, spec, seed) for seed in seeds]
    return [
        Dataset(dataset.images.with_columns(split=pl.col("unit").replace_strict(assignment)), dataset.boxes)
        for assignment in assignments
    ]


def _sort_by_role(fractions: dict[str, float]) -> dict[str, float]:
    """Returns `fractions` with training first (the largest split, if none is `train`), then validation, then others."""
    first = "train" if "train" in fractions else min(fractions, key=lambda name: (-fractions[name], name))
    names = sorted(fractions, key=lambda name: (name != first, name not in VALIDATION_SPELLINGS, name))
    return {name: fractions[name] for name in names}


def _assign_splits(dataset: Dataset, fractions: dict[str, float], spec: Split, seed: object) -> SplitByUnit:
    unit_hashes = dataset.images.group_by("unit").agg(pl.col("sha256").min())
    units = [unit for unit, _ in sorted(unit_hashes.iter_rows(), key=lambda row: compute_digest(seed, row[1]))]
    if len(units) < len(fractions):
        requested = format_list(spec.split_fractions)
        if spec.folds:
            requested = f"{spec.folds} folds of {requested}"
        raise UserError(
            f"'{spec.split}' cannot be split into {requested}, because an independent group is never divided. It "
            f"{describe_units(dataset.images)} Add images of other scenes, declare finer groups, or request fewer "
            "splits. If the near-duplicates are in fact independent, give their `read` the key `accept: [lookalikes]`."
        )
    names = list(fractions)
    split_indices = allocate_units(_count_unit_classes(dataset, units), list(fractions.values()))
    return {unit: names[index] for unit, index in zip(units, split_indices, strict=True)}


def _count_unit_classes(dataset: Dataset, units: list[str]) -> Counts:
    """Returns the `unit_counts` of `allocate_units`, with one row for each of `units`."""
    class_columns = {name: index for index, name in enumerate(dataset.objects["class"].unique().sort())}
    empty_column = len(class_columns)
    total_column = empty_column + 1
    columns_by_image = defaultdict(set)
    for image_id, name in dataset.objects.select("image_id", "class").iter_rows():
        columns_by_image[image_id].add(class_columns[name])
    rows = {unit: index for index, unit in enumerate(units)}
    counts = np.zeros((len(units), total_column + 1), np.int64)
    for image_id, unit in dataset.images.select("image_id", "unit").iter_rows():
        counts[rows[unit], [*columns_by_image.get(image_id, [empty_column]), total_column]] += 1
    return counts


def _check_balance(dataset: Dataset, fractions: dict[str, float], dataset_name: str) -> Iterator[Finding]:
    """Yields warnings if the split sizes of `dataset` are far from `fractions`, or if a split lacks a class."""
    sizes = Counter(dataset.images["split"])
    tolerance = max(1, MAX_FRACTION_ERROR * len(dataset))
    if any(abs(sizes[split] - fraction * len(dataset)) > tolerance for split, fraction in fractions.items()):
        max_unit_size = max(Counter(dataset.images["unit"]).values())
        deviations = [
            f"{split} {sizes[split] / len(dataset):.0%} instead of {fraction:.0%}"
            for split, fraction in fractions.items()
        ]
        message = (
            f"The split sizes are far from `fractions`: {format_list(deviations, 20)}. Every split needs each class, "
            f"and an independent group is never divided: the largest has {max_unit_size} of {len(dataset)} images."
        )
        yield Finding("warning", "uneven_split", None, None, message, dataset=dataset_name)
    classes = set(dataset.objects["class"])
    for split in fractions:
        missing_classes = sorted(classes - set(dataset.get_split(split).objects["class"]))
        if missing_classes:
            message = f"The split '{split}' has no {format_list(missing_classes)}: too few independent images show it."
            yield Finding("warning", "class_missing_from_split", None, None, message, dataset=dataset_name)
