"""Measures how often the import rejects predictions with an injected loss, and how often it rejects complete ones.

python benchmarks/lost_detections.py [TRIAL_COUNT] [--results DIRECTORY]
"""

import argparse
import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from result_tables import ResultRow, add_results_option, report_table

from synthtrial.core.errors import UserError
from synthtrial.datasets.dataset import Dataset
from synthtrial.design.model import RunName
from synthtrial.detectors.predictions import Predictions
from synthtrial.detectors.predictions.consistency import summarize_run
from synthtrial.detectors.predictions.reading import read_predictions

CLASSES = ["a", "b", "c"]
IMAGE_SIZE = 640
IMAGE_COUNTS = (24, 80, 240)
Results = list[dict[str, Any]]


class Detector(NamedTuple):
    """A simulated detector."""

    recall: float
    false_positives_per_image: float
    min_score: float


DETECTORS = {
    "low_threshold": Detector(0.9, 20, 0.001),
    "strong": Detector(0.95, 0.3, 0.25),
    "weak": Detector(0.4, 0.3, 0.25),
}
# Each returns the mask of the images that are lost, from their indexes.
IMAGE_LOSSES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "every fourth image": lambda indexes, rng: indexes % 4 == rng.integers(4),
    "one of eight interleaved shards": lambda indexes, rng: indexes % 8 == rng.integers(8),
    "one of eight contiguous shards": lambda indexes, rng: indexes * 8 // len(indexes) == rng.integers(8),
    "a random tenth": lambda indexes, rng: rng.permutation(indexes) < len(indexes) / 10,
    "one image": lambda indexes, rng: indexes == rng.choice(indexes),
    "all images": lambda indexes, rng: indexes >= 0,
}
FAULTS = [*IMAGE_LOSSES, "a class", "a repeated shard", "another seed", "another test set"]
NO_FAULT = "none"
# The faults and the forms of input that each row of the table combines.
CASES_BY_ROW = {
    "Complete, as a plain list": ([NO_FAULT], ["plain"]),
    "Complete, with an image list or `complete: true`": ([NO_FAULT], ["image list", "complete"]),
    "Lost images in one seed: every fourth, one of eight shards, a random tenth, one, or all": (
        list(IMAGE_LOSSES),
        ["plain", "image list"],
    ),
    "A lost class": (["a class"], ["plain", "image list"]),
    "A repeated shard, or another seed's file": (
        ["a repeated shard", "another seed"],
        ["plain", "image list", "complete"],
    ),
    "Another test set's file, with an image list without file names": (["another test set"], ["image list"]),
}


def simulate_dataset(image_count: int, rng: np.random.Generator) -> Dataset:
    """Returns a dataset without files, with ids from 0, in which a tenth of the images have no objects."""
    image_ids = np.array([f"test/frame{index}" for index in range(image_count)])
    object_counts = (1 + rng.poisson(1.5, image_count)) * (rng.random(image_count) > 0.1)
    total = object_counts.sum()
    boxes = {"image_id": np.repeat(image_ids, object_counts), "class": rng.choice(CLASSES, total, p=[0.5, 0.3, 0.2])}
    boxes |= {name: rng.uniform(0.15, 0.85, total) for name in ("cx", "cy")}
    boxes |= {name: rng.uniform(0.1, 0.3, total) for name in ("w", "h")}
    images = pl.DataFrame({"image_id": image_ids, "path": image_ids, "sha256": image_ids})
    images = images.with_columns(width=IMAGE_SIZE, height=IMAGE_SIZE, source_id=pl.int_range(image_count))
    return Dataset.from_tables(images, pl.DataFrame(boxes))


def simulate_results(dataset: Dataset, detector: Detector, rng: np.random.Generator) -> Results:
    """Returns the complete COCO results of `detector` on `dataset`."""
    indexes = {image_id: index for index, image_id in enumerate(dataset.images["image_id"])}
    rows = []
    for image_id, name, cx, cy, w, h in dataset.objects["image_id", "class", "cx", "cy", "w", "h"].rows():
        if rng.random() < detector.recall:
            box = np.array([cx - w / 2, cy - h / 2, w, h]) + rng.normal(0, 0.005, 4)
            rows.append((indexes[image_id], CLASSES.index(name), box, rng.uniform(0.3, 1)))
    for _ in range(rng.poisson(detector.false_positives_per_image * len(dataset))):
        box = rng.uniform([0, 0, 0.1, 0.1], [0.7, 0.7, 0.3, 0.3])
        rows.append((rng.integers(len(dataset)), rng.integers(3), box, detector.min_score + rng.beta(1, 20) / 2))
    return [
        {"image_id": int(index), "category_id": int(category), "bbox": (box * IMAGE_SIZE).tolist(), "score": score}
        for index, category, box, score in rows
    ]


def inject_fault(
    fault: str, runs: list[Results], dataset: Dataset, detector: Detector, rng: np.random.Generator
) -> tuple[Results, list[int]]:
    """Returns the last of `runs` with `fault`, and the indexes of the images that it then covers."""
    results = runs[-1]
    indexes = np.arange(len(dataset))
    if fault in IMAGE_LOSSES:
        is_lost = np.zeros(len(dataset), bool)
        has_objects = dataset.images["image_id"].is_in(dataset.objects["image_id"].implode()).to_numpy()
        while not (is_lost & has_objects).any():
            is_lost = IMAGE_LOSSES[fault](indexes, rng)
        return [result for result in results if not is_lost[result["image_id"]]], indexes[~is_lost].tolist()
    if fault == "a class":
        results = [result for result in results if result["category_id"] != 1]
    elif fault == "a repeated shard":
        results = results + [result for result in results if result["image_id"] % 4 == 0]
    elif fault == "another seed":
        results = runs[0]
    elif fault == "another test set":
        results = simulate_results(simulate_dataset(len(dataset), rng), detector, rng)
    return results, indexes.tolist()


def is_rejected(fault: str, detector: Detector, form: str, image_count: int, seed: int, directory: Path) -> bool:
    """Imports three seeds, the last with `fault`. `form` is `plain`, `image list` or `complete`."""
    rng = np.random.default_rng(seed)
    dataset = simulate_dataset(image_count, rng)
    runs = [simulate_results(dataset, detector, rng) for _ in range(3)]
    files = [(results, list(range(image_count))) for results in runs[:-1]]
    files.append(inject_fault(fault, runs, dataset, detector, rng))
    spec = Predictions(type="predictions", files="-", complete=form == "complete")
    summaries = []
    try:
        for run_seed, (results, indexes) in enumerate(files):
            document = {"images": [{"id": index} for index in indexes], "annotations": results}
            path = directory / f"{run_seed}.json"
            path.write_text(json.dumps(document if form == "image list" else results))
            detections = read_predictions(path, spec, dataset, CLASSES)
            summaries.append(summarize_run(str(path), RunName("net", "one", run_seed), "test", dataset, detections))
        spec.validate_summaries(summaries)
    except UserError:
        return True
    return False


def count_rejections(fault: str, detector: Detector, form: str, trial_count: int, directory: Path) -> int:
    """Returns the number of rejected studies among `trial_count` with `fault`, `detector` and `form`."""
    return sum(
        is_rejected(fault, detector, form, IMAGE_COUNTS[seed % 3], seed, directory) for seed in range(trial_count)
    )


def measure_row(label: str, trial_count: int, directory: Path) -> ResultRow:
    """Returns each detector's worst count among the cases of the row `label`."""
    faults, forms = CASES_BY_ROW[label]
    select_worst = max if faults == [NO_FAULT] else min
    row: ResultRow = {"input": label}
    for name, detector in DETECTORS.items():
        row[name] = select_worst(
            count_rejections(fault, detector, form, trial_count, directory) for fault, form in product(faults, forms)
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial_count", type=int, nargs="?", default=30)
    add_results_option(parser)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        rows = [measure_row(label, options.trial_count, Path(directory)) for label in CASES_BY_ROW]
    report_table("lost_detections", rows, options.results)


if __name__ == "__main__":
    main()
