"""Measures how often a contrast's 95% confidence interval covers the true difference in mAP50, and the false verdicts.

    python benchmarks/interval_coverage.py [--trials 600] [--null-trials 200] [--processes 2] [--results DIRECTORY]

Each trial draws a new test set and new seeds. Whether an object is detected, and with what score, depends on the
regime, the seed, the image, its group and noise. Everything after the boxes is the product's code: grouping, matching,
scoring, the bootstrap and the verdict. The true difference is measured on very large test sets, over many seeds.
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image, ImageDraw
from result_tables import ResultRow, add_results_option, report_table
from scipy.special import expit, ndtri

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.files import hash_file
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.near_duplicates import group_near_duplicates
from synthtrial.design.expansion import build_difference_contrasts
from synthtrial.design.model import RunName
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.matching import Matches, match_detections
from synthtrial.evaluation.metrics import score_matches
from synthtrial.evaluation.runs import concatenate_run_tables
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.estimates import Estimator

BASE_LOGIT = 0.2
RESAMPLE_COUNT = 200  # fewer than the product's, which only adds noise to the variance
MARGIN = 0.02
FRAME_SIZE = 96


@dataclass(frozen=True)
class Setting:
    """Describes a simulated study. Standard deviations and the gain are in logits."""

    name: str
    seed_count: int
    image_count: int
    seed_sd: float  # of a run's detection logit
    image_sd: float  # of the interaction between a group and a regime
    group_size: int = 1
    class_fractions: tuple[float, ...] = (0.5, 0.3, 0.2)
    gain: float = 0.6  # of every regime over the baseline
    regime_count: int = 2
    rare_object_count: int = 0  # in one more class. A regime detects each such object with all seeds, or with none.
    is_video: bool = False  # whether groups are rendered as videos instead of being declared
    ungrouped_image_count: int = 0


SETTINGS = (
    Setting("Image variance dominates", 3, 30, 0.03, 1.2),
    Setting("Seed variance dominates", 3, 300, 0.3, 0.2),
    Setting("Both variances matter", 4, 31, 0.2, 0.7),
    Setting("Image variance dominates", 5, 100, 0.03, 1.2),
    Setting("Seed variance dominates", 5, 60, 0.4, 0.2),
    Setting("10 groups of 20 images", 4, 200, 0.05, 0.6, group_size=20),
    Setting("A class with 3% of the objects", 4, 60, 0.05, 0.9, class_fractions=(0.6, 0.37, 0.03)),
)
NULL_SETTINGS = (
    Setting("A class with one object", 3, 90, 0.03, 0.9, class_fractions=(1.0,), gain=0, rare_object_count=1),
    Setting("A class with six objects", 3, 90, 0.03, 0.9, class_fractions=(1.0,), gain=0, rare_object_count=6),
    Setting("4 ungrouped videos", 3, 48, 0.03, 1.2, group_size=12, gain=0, is_video=True),
    Setting("8 ungrouped videos", 3, 48, 0.03, 1.2, group_size=6, gain=0, is_video=True),
    Setting(
        "One group of 40 images, and 6 single images", 3, 46, 0.03, 1.2, group_size=40, gain=0, ungrouped_image_count=6
    ),
    Setting("20 regimes", 3, 40, 0.1, 0.9, gain=0, regime_count=20),
)


class SimulatedTestSet:
    """Draws a random test set for a setting, and simulates runs on it."""

    def __init__(self, setting: Setting, rng: np.random.Generator) -> None:
        self.setting = setting
        self.rng = rng
        image_indices = np.arange(setting.image_count)
        ungrouped_count = setting.ungrouped_image_count
        group_indices = ungrouped_count + (image_indices - ungrouped_count) // setting.group_size
        self.image_groups = np.where(image_indices < ungrouped_count, image_indices, group_indices)
        object_counts = 1 + rng.poisson(1.0, setting.image_count)
        if setting.is_video:
            object_counts = object_counts[self.image_groups]
        self.object_images = np.repeat(image_indices, object_counts)
        object_count = len(self.object_images)
        self.object_classes = rng.choice(len(setting.class_fractions), object_count, p=setting.class_fractions)

        group_count = self.image_groups.max() + 1
        object_groups = self.image_groups[self.object_images]
        shared_logits = rng.normal(0, 0.8, group_count)[object_groups] + rng.normal(0, 0.7, object_count)
        self.regime_logits = [
            shared_logits + rng.normal(0, setting.image_sd, group_count)[object_groups]
            for _ in range(setting.regime_count)
        ]
        if setting.rare_object_count:
            rare_objects = rng.choice(object_count, setting.rare_object_count, replace=False)
            self.object_classes[rare_objects] = len(setting.class_fractions)
            for logits in self.regime_logits:
                logits[rare_objects] = rng.choice([-9, 9], setting.rare_object_count)
        self.dataset = self._build_dataset()

    def _build_dataset(self) -> Dataset:
        """Puts each object in a cell of a 4 x 4 grid. In a video, the camera pans by one pixel per frame."""
        setting = self.setting
        cells = np.arange(len(self.object_images)) - np.searchsorted(self.object_images, self.object_images)
        pan = self.object_images % setting.group_size / FRAME_SIZE if setting.is_video else 0
        labels = {"image_id": self.object_images.astype(str), "class": self.object_classes.astype(str)}
        coordinates = {"cx": 0.25 + cells % 4 * 0.2 - pan, "cy": 0.2 + cells // 4 * 0.2, "w": 0.125, "h": 0.125}
        boxes = pl.DataFrame(labels | coordinates)
        images = pl.DataFrame({"image_id": np.arange(setting.image_count).astype(str)})
        if not setting.is_video:
            images = images.with_columns(sha256=pl.col("image_id").str.zfill(9), group=self.image_groups)
            return Dataset.from_tables(images, boxes)
        with tempfile.TemporaryDirectory() as directory:
            paths = [self._write_frame(index, boxes, Path(directory)) for index in range(setting.image_count)]
            images = images.with_columns(path=pl.Series(map(str, paths)), sha256=pl.Series(map(hash_file, paths)))
            return group_near_duplicates(Dataset.from_tables(images, boxes), "thorough", 1)

    def _write_frame(self, image_index: int, boxes: pl.DataFrame, directory: Path) -> Path:
        test_set_seed = int(abs(self.regime_logits[0][0]) * 1e9)
        video_rng = np.random.default_rng([int(self.image_groups[image_index]), test_set_seed])
        texture = Image.fromarray(video_rng.integers(40, 200, (16, 20, 3), np.uint8))
        background = texture.resize((120, FRAME_SIZE), Image.BICUBIC)
        left = image_index % self.setting.group_size
        frame = background.crop((left, 0, left + FRAME_SIZE, FRAME_SIZE))
        centers = boxes.filter(image_id=str(image_index)).select(pl.col("cx", "cy") * FRAME_SIZE)
        for cx, cy in centers.iter_rows():
            color = tuple(video_rng.integers(0, 255, 3).tolist())
            ImageDraw.Draw(frame).ellipse((cx - 6, cy - 6, cx + 5, cy + 5), color)
        noisy_pixels = np.asarray(frame) + self.rng.normal(0, 2, (FRAME_SIZE, FRAME_SIZE, 3))
        # The file name reveals neither the video nor the order of its frames.
        path = directory / f"{self.rng.integers(2**62):x}.jpg"
        Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        return path

    def simulate_run(self, regime: int, seed_effect: float) -> Matches:
        """Returns the matches of a run of `regime`, where 0 is the baseline. `seed_effect` is a z-score."""
        rng = self.rng
        setting = self.setting
        gain = setting.gain if regime > 0 else 0
        run_logit = BASE_LOGIT + gain + seed_effect * setting.seed_sd
        logits = run_logit + self.regime_logits[regime] + rng.normal(0, 0.4, len(self.object_images))
        is_detected = logits > -1.5
        false_positive_count = rng.poisson(1.5 * setting.image_count)
        scores = expit(np.concatenate([logits[is_detected], rng.normal(-0.8, 1, false_positive_count)]))
        image_indices = rng.integers(setting.image_count, size=false_positive_count)
        classes = rng.choice(len(setting.class_fractions), false_positive_count, p=setting.class_fractions)
        false_positives = pl.DataFrame(
            {"image_id": image_indices.astype(str), "class": classes.astype(str)} | dict.fromkeys(CXCYWH, 0.02)
        )
        true_positives = self.dataset.boxes.filter(is_detected).select(false_positives.columns)
        return match_detections(self.dataset, pl.concat([true_positives, false_positives]).with_columns(score=scores))


def compute_map50(matches: Matches) -> float:
    """Returns the mAP50 of `matches`."""
    return score_matches(matches).filter(IS_PRIMARY_METRIC)["value"].item()


def estimate_true_difference(setting: Setting, rng: np.random.Generator, test_set_count: int) -> float:
    """Returns the mean difference in mAP50 in `setting` over `test_set_count` large test sets drawn from `rng`."""
    differences = []
    for seed_effect in ndtri((np.arange(test_set_count) + 0.5) / test_set_count):
        test_set = SimulatedTestSet(replace(setting, image_count=10_000, group_size=1), rng)
        regime_map50 = compute_map50(test_set.simulate_run(1, seed_effect))
        baseline_map50 = compute_map50(test_set.simulate_run(0, seed_effect))
        differences.append(regime_map50 - baseline_map50)
    return float(np.mean(differences))


def simulate_study(setting: Setting, rng: np.random.Generator) -> pl.DataFrame:
    """Returns the mAP50 contrast of each regime against regime 0, in one study of `setting` drawn from `rng`."""
    test_set = SimulatedTestSet(setting, rng)
    regimes = range(setting.regime_count)
    matches_by_run = {
        RunName("d", str(regime), seed): test_set.simulate_run(regime, rng.normal())
        for seed in range(setting.seed_count)
        for regime in reversed(regimes)
    }
    scores = [(run, score_matches(matches)) for run, matches in matches_by_run.items()]
    metrics = concatenate_run_tables(scores, eval_set="test")
    family = build_difference_contrasts(matches_by_run, [(str(regime), "0") for regime in regimes[1:]])
    bootstrap = ClusterBootstrap.from_dataset(test_set.dataset, RESAMPLE_COUNT)
    estimator = Estimator.from_matches(metrics, bootstrap, matches_by_run.__getitem__, family)
    return estimator.estimate_contrasts(family, MARGIN).filter(IS_PRIMARY_METRIC)


def measure_coverage(setting: Setting, trial_count: int, seed: int = 0, test_set_count: int = 24) -> dict[str, float]:
    """Returns the statistics of `trial_count` studies of `setting`, drawn with `seed`.

    The true difference is estimated on `test_set_count` large test sets. `verdict_rate` is the fraction of the studies
    with any `helps` or `hurts`, and `zero_exclusion_rate` the fraction with any interval that excludes zero.
    """
    rng = np.random.default_rng(seed)
    true_difference = estimate_true_difference(setting, rng, test_set_count) if setting.gain else 0.0
    contrasts = pl.concat(simulate_study(setting, rng).with_columns(trial=index) for index in range(trial_count))
    is_covered = pl.lit(true_difference).is_between("low", "high")
    has_verdict = pl.col("verdict").is_in(["helps", "hurts"])
    excludes_zero = (pl.col("low") > 0) | (pl.col("high") < 0)
    statistics = contrasts.select(
        coverage=is_covered.mean(),
        covered_count=is_covered.sum(),
        seed_coverage=pl.lit(true_difference).is_between("seed_low", "seed_high").mean(),
        width=(pl.col("high") - pl.col("low")).mean(),
        seed_width=(pl.col("seed_high") - pl.col("seed_low")).mean(),
        power=(pl.col("verdict") == "helps").mean(),
        verdict_rate=pl.col("trial").filter(has_verdict).n_unique() / trial_count,
        zero_exclusion_rate=pl.col("trial").filter(excludes_zero).n_unique() / trial_count,
        group_count=pl.col("n_groups").mean(),
    )
    return statistics.row(0, named=True) | {"true_difference": true_difference}


def _measure_row(seed: int, setting: Setting, trial_count: int) -> ResultRow:
    row = {"setting": setting.name, "seed_count": setting.seed_count, "image_count": setting.image_count}
    return row | measure_coverage(setting, trial_count, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=600)
    parser.add_argument("--null-trials", type=int, default=200, help="for the settings with no effect, which cost more")
    parser.add_argument("--processes", type=int, default=2)
    add_results_option(parser)
    arguments = parser.parse_args()
    jobs = [
        (index, setting, arguments.trials if setting.gain else arguments.null_trials)
        for index, setting in enumerate(SETTINGS + NULL_SETTINGS)
    ]
    with get_context("spawn").Pool(arguments.processes) as pool:
        rows = pool.starmap(_measure_row, jobs, chunksize=1)
    report_table("interval_coverage", rows[: len(SETTINGS)], arguments.results)
    report_table("false_verdicts", rows[len(SETTINGS) :], arguments.results)


if __name__ == "__main__":
    main()
