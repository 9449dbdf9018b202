"""Simulates images, and a learner whose accuracy depends on the particular images that it is trained on.

An object is a point in a feature space, near those of its class and its group. The learner detects an object better the
more training objects are near it. Each image also has a quality, which shifts the accuracy of every model that trains
on it. That component of the variance is shared between folds, so it is the hardest for an interval to cover.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.spatial.distance import cdist
from scipy.special import expit

from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.dataset import Dataset
from synthtrial.evaluation.matching import Matches, match_detections

FEATURE_COUNT = 3


@dataclass(frozen=True)
class Population:
    """Holds the parameters of the simulated data and of the learner."""

    quality_effect: float = 1.0  # the change in logits per unit of the training images' mean quality
    seed_sd: float = 0.12
    domain_shift: float = 1.0  # the distance between the features of synthetic and real objects
    synthetic_image_count: int = 40
    class_fractions: tuple[float, ...] = (0.6, 0.4)
    group_size: int = 1


def simulate_dataset(
    population: Population, name: str, image_count: int, rng: np.random.Generator, domain_shift: float = 0
) -> Dataset:
    """Returns the dataset `name` with `image_count` images of `population`, drawn from `rng`.

    The features, offset by `domain_shift`, and the quality are additional columns that only the learner reads.
    """
    image_groups = np.arange(image_count) // population.group_size
    group_count = image_groups.max() + 1
    object_images = np.repeat(np.arange(image_count), 1 + rng.poisson(1.5, image_count))
    object_count = len(object_images)
    classes = rng.choice(len(population.class_fractions), object_count, p=population.class_fractions)
    group_features = rng.normal(0, 0.8, (group_count, FEATURE_COUNT))
    object_offsets = rng.normal(domain_shift / FEATURE_COUNT**0.5, 0.6, (object_count, FEATURE_COUNT))
    features = group_features[image_groups[object_images]] + object_offsets
    hashes = [f"{rng.integers(2**60):016x}" for _ in range(image_count)]
    image_ids = np.array([f"{name}/{sha256}" for sha256 in hashes])

    cells = np.arange(object_count) - np.searchsorted(object_images, object_images)
    coordinates = {"cx": 0.2 + cells % 4 * 0.2, "cy": 0.2 + cells // 4 * 0.2, "w": 0.125, "h": 0.125}
    boxes = pl.DataFrame({"image_id": image_ids[object_images], "class": classes.astype(str)} | coordinates)
    boxes = boxes.with_columns(
        pl.Series(f"feature{axis}", features[:, axis] + 3.0 * classes) for axis in range(FEATURE_COUNT)
    )
    qualities = rng.normal(0, 1, group_count)[image_groups]
    if name == "synthetic":
        qualities = np.zeros_like(qualities)
    units = [f"{name}{group}" for group in image_groups]
    images = pl.DataFrame({"image_id": image_ids, "sha256": hashes, "quality": qualities, "unit": units})
    return Dataset.from_tables(images, boxes)


def simulate_run(
    population: Population,
    training_sets: Sequence[tuple[Dataset, float]],
    test_set: Dataset,
    seed_effect: float,
    rng: np.random.Generator,
) -> Matches:
    """Returns the matches on `test_set` of the learner of `population`, with noise from `rng`.

    `training_sets` holds each dataset with its sampling weight. A seed's `seed_effect` is the same in every fold.
    """
    training_features = np.vstack([_get_features(dataset) for dataset, _ in training_sets])
    density = np.exp(-cdist(_get_features(test_set), training_features, "sqeuclidean") / 0.8).sum(axis=1)
    quality = sum(weight * dataset.images["quality"].mean() for dataset, weight in training_sets)
    run_logit = population.quality_effect * quality + population.seed_sd * (seed_effect + rng.normal()) / 2**0.5
    logits = 0.9 * np.log(density + 0.03) - 0.3 + run_logit + rng.normal(0, 0.5, len(density))
    is_detected = logits > -2
    false_positive_count = rng.poisson(2 * len(test_set))
    image_ids = rng.choice(test_set.images["image_id"].to_numpy(), false_positive_count)
    classes = rng.choice(len(population.class_fractions), false_positive_count, p=population.class_fractions)
    false_positives = pl.DataFrame({"image_id": image_ids, "class": classes.astype(str)} | dict.fromkeys(CXCYWH, 0.02))
    true_positives = test_set.boxes.filter(is_detected).select(false_positives.columns)
    scores = expit(np.concatenate([logits[is_detected], rng.normal(-0.6, 1, false_positive_count)]))
    return match_detections(test_set, pl.concat([true_positives, false_positives]).with_columns(score=scores))


def _get_features(dataset: Dataset) -> np.ndarray:
    return dataset.boxes.select("^feature.*$").to_numpy()
