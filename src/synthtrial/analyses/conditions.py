"""Selects the evaluation images of each condition."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import polars as pl

from synthtrial.core.columns import get_column
from synthtrial.core.errors import UserError, suggest_choice
from synthtrial.core.geometry import fit_longer_side
from synthtrial.core.pixels import Pixels, load_rgb
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.study.conditions import Condition
from synthtrial.study.references import DatasetReference

MEASUREMENT_IMAGE_SIZE = 512
MAX_VALUE_COUNT = 50  # of the column in `by`


@dataclass(frozen=True)
class Subset:
    """Holds the images of one condition, or of one value of its column."""

    name: str
    sources: list[DatasetReference]
    diagnostic: bool  # whether it includes validation images, so that its score is not held out
    dataset: Dataset


class ResolvedCondition(NamedTuple):
    """Holds a condition with the images that it selects from."""

    name: str
    condition: Condition
    sources: list[DatasetReference]
    dataset: Dataset


def iter_subsets(design: Design, dataset_store: DatasetStore) -> Iterator[Subset]:
    """Yields the subsets of `dataset_store` that the conditions of `design` select, except those without objects."""
    for name, condition, sources, candidates in validate_conditions(design, dataset_store):
        for label, images in _select_images(name, condition, candidates):
            dataset = candidates.with_images(images)
            if not dataset.objects.is_empty():
                yield Subset(label, sources, design.validation in sources, dataset)


def validate_conditions(design: Design, dataset_store: DatasetStore) -> list[ResolvedCondition]:
    """Returns the conditions of `design` with their images in `dataset_store`. An invalid one raises a `UserError`.

    The function opens no image, so that planning can reject a condition before anything is trained.
    """
    resolved_conditions = []
    for name, condition in design.conditions.items():
        sources = condition.of or design.tests[:1]
        if design.folds.count:
            references = [reference for source in sources for reference in design.folds.resolve_all(source)]
            dataset = dataset_store.merge_folds(references)
        else:
            dataset = dataset_store.merge_datasets(sources)
        _validate_condition(name, condition, dataset)
        resolved_conditions.append(ResolvedCondition(name, condition, sources, dataset))
    return resolved_conditions


def _validate_condition(name: str, condition: Condition, dataset: Dataset) -> None:
    image_count = condition.darkest or condition.most_reflective or 0
    if image_count > len(dataset):
        raise UserError(f"conditions.{name} asks for {image_count} images, and there are {len(dataset)}.")
    if not condition.by:
        return
    columns = [*dataset.metadata_columns, "group", "split"]
    if condition.by not in columns:
        hint = suggest_choice(condition.by, columns)
        raise UserError(f"conditions.{name}: there is no column '{condition.by}'. {hint}")
    value_count = get_column(dataset.images, condition.by).drop_nulls().n_unique()
    if not 0 < value_count <= MAX_VALUE_COUNT:
        raise UserError(
            f"conditions.{name}: '{condition.by}' has {value_count} values, and `by` needs 1 to {MAX_VALUE_COUNT}."
        )


def _select_images(name: str, condition: Condition, dataset: Dataset) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yields the label and the rows of `dataset.images` for each subset of `condition`."""
    if condition.by:
        column = get_column(dataset.images, condition.by)
        for value in column.drop_nulls().unique().sort():
            yield f"{name}: {value}", dataset.images.filter(column == value)
        return
    measure = measure_darkness if condition.darkest else measure_highlight_fraction
    size = MEASUREMENT_IMAGE_SIZE
    paths = dataset.converted.images["path"]
    values = pl.Series([measure(fit_longer_side(load_rgb(path, size), size)) for path in paths])
    top_images = dataset.images.sort(-values, "sha256").head(condition.darkest or condition.most_reflective or 0)
    yield name, dataset.images.join(top_images, on="image_id", how="semi", maintain_order="left")


def measure_darkness(image: Pixels) -> float:
    """Returns 1 minus the mean brightness of the RGB `image`, from 0 to 1."""
    return 1 - float(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).mean()) / 255


def measure_highlight_fraction(image: Pixels) -> float:
    """Returns the fraction of the pixels of the RGB `image` that are in specular highlights.

    Such pixels are nearly white and, unlike those of a white wall, much brighter than their surroundings.
    """
    _, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    local_contrast = cv2.morphologyEx(value, cv2.MORPH_TOPHAT, np.ones((31, 31), np.uint8))
    return float(((value >= 230) & (saturation <= 50) & (local_contrast >= 40)).mean())
