"""Measures how often `diagnose` identifies an injected domain gap, and how much of the loss its repairs recover.

    python benchmarks/diagnoses.py OUT DATASET [--way 0|1] [--cases size colour ...] [--detector quick|rcnn] [--seeds 5]
    python benchmarks/diagnoses.py OUT [--results DIRECTORY]      # summarizes all completed cases

A real dataset is split in three: one split is corrupted and serves as the synthetic set, one has the real training
images, and one the test images. Each case is an ordinary study, whose steps run in this process to save import time.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import torch
from diagnoses_injection import CORRUPTIONS
from result_tables import ResultRow, add_results_option, report_table

from synthtrial.analyses.scores import score_runs
from synthtrial.core.geometry import fit_longer_side
from synthtrial.core.results import Results
from synthtrial.datasets.building import build_and_save_dataset
from synthtrial.datasets.context import Context
from synthtrial.datasets.export import export_dataset
from synthtrial.datasets.imaging.derive import DerivedImage, create_rng, derive_dataset
from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage, Row
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.downloads import fetch_download, get_download
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.experiments import add_experiments
from synthtrial.experiments.tables import estimate_study
from synthtrial.run_store.planning import plan_runs
from synthtrial.study.repairs import FACTORS
from synthtrial.training.job import StageJob
from synthtrial.workflow.study_loading import open_study

ROOT = Path(__file__).resolve().parents[1]
WASTE_PATHS = [str(ROOT / "data/construction-waste" / name) for name in ("Amanual", "Aauto", "Bauto", "Atest", "Btest")]
TABLETOP_SPEC = {
    "read": str(ROOT / "data/waste-tabletop"),
    "class_map": {"can": "metal", "Metal": "metal", "*": "other"},
    "exclude": str(ROOT / "config/tabletop-unlabelled.txt"),
}
# Its six videos are too few groups, so frames count as independent. This biases all scores upward, and the dataset is
# used only for tuning.
CONES_SPEC = {"read": str(ROOT / "data/cones-cubes"), "accept": ["lookalikes"], "group": "^(.*)_jpg"}
DATASETS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "cones": (["cone", "cube"], CONES_SPEC),
    "construction": (["brick", "concrete", "rubber", "wood"], {"read": WASTE_PATHS}),
    "tabletop": (["metal", "other"], TABLETOP_SPEC),
}
CASES = ["none", "harmless", *FACTORS, "size+colour", "detail+boxes"]
# The descriptions of each factor's two corruptions, in the order of `CORRUPTIONS`.
CORRUPTION_DESCRIPTIONS = {
    "size": ("Camera 2 to 3 times too near", "Camera too far, with black padding"),
    "colour": ("Rotated hues", "Blue haze"),
    "detail": ("Low resolution", "Heavy render noise"),
    "background": ("White background", "Checkerboard background"),
    "layout": ("One centered object", "Most objects removed"),
    "boxes": ("Loose bounding boxes", "Tight bounding boxes"),
    "classes": ("Every second class mostly removed",) * 2,
}
IMAGE_SIZE = 192
MIN_COST = 0.1  # the loss in score from which a case counts in the totals


class DiagnosisBenchmark:
    """Runs the cases of one dataset and detector, which share a results directory and their clean runs."""

    def __init__(self, output_directory: Path, dataset: str, variant: int, detector: str, seed_count: int) -> None:
        """Builds the clean splits of `dataset`. `variant` selects one of the two corruptions of each factor."""
        self.results = Results(output_directory / dataset)
        self.variant = variant
        self.classes, read_spec = DATASETS[dataset]
        self.results.initialize_directory()
        self.store = DatasetStore(self.results.datasets)
        download = get_download("resnet18-imagenet")
        weights_path = self.results.downloads / download.file
        if not weights_path.exists():
            fetch_download(download, weights_path)
        detectors = {
            "quick": {"type": "quick", "weights": str(weights_path), "imgsz": IMAGE_SIZE},
            "rcnn": {"type": "faster_rcnn", "backbone": "resnet18", "imgsz": 160, "steps": 150},
        }
        self.base_study: dict[str, Any] = {
            "name": dataset,
            "classes": self.classes,
            "seeds": list(range(seed_count)),
            "datasets": {
                "all": read_spec,
                "some": {"sample": "all", "n": 150} if dataset == "cones" else {"merge": ["all"]},
                "photos": {"split": "some", "fractions": {"half": 0.32, "train": 0.32, "test": 0.36}},
            },
            "detectors": {detector: detectors[detector]},
            "regimes": {"clean": {"train": "photos.half"}},
            "test": "photos.test",
        }
        self.build_design(self.base_study)

    def build_design(self, study: dict[str, Any]) -> Design:
        """Builds the datasets of `study`, except for the cached clean ones, and returns its design."""
        study_path = self.results.directory / "study.yaml"
        study_path.write_text(json.dumps(study, indent=1))
        design = open_study(study_path).design
        for name, purpose in design.purposes.items():
            if name not in ("all", "some", "photos") or name not in self.store.list_names():
                self.store.loaded.pop(name, None)
                context = Context(name, tuple(self.classes), self.store, 1, purpose)
                build_and_save_dataset(design.datasets[name], context)
        return add_experiments(design, self.store)

    def train_and_score(self, design: Design) -> dict[str, pl.DataFrame]:
        """Trains the pending runs of `design`, and returns the score tables for the test split."""
        runs = {name: run._replace(eval_sets={"photos.test": ["photos.test"]}) for name, run in design.runs.items()}
        design = replace(design, runs=runs)
        plan = plan_runs(design, self.store, self.results, {})
        for key in plan.find_pending_stages(self.results).unfinished:
            StageJob(plan.stages[key], self.results, self.store).run(has_gpu=False, threads=1)
        return score_runs(design, plan, self.store, self.results, self.results.runs)

    def inject_gap(self, case: str) -> dict[str, Any]:
        """Exports the split that `case` corrupts as images and boxes, and returns a study that reads it."""
        corruptions = [CORRUPTIONS[name][self.variant] for name in case.split("+") if name in CORRUPTIONS]
        repeat_count = max((corruption.repeat_count for corruption in corruptions), default=1)

        def generate_images(row: Row, source: LabeledImage) -> list[DerivedImage]:
            pixels = fit_longer_side(source.pixels, IMAGE_SIZE)
            images = []
            for repeat in range(repeat_count):
                image = LabeledImage(pixels, [Label.from_row(box, pixels.shape[1::-1]) for box in row["labels"]])
                for corruption in corruptions:
                    image = corruption.apply(image, create_rng(repeat, row, corruption.seed_name), self.classes)
                images.append(DerivedImage(image, f"planted-{repeat}"))
            return images

        context = Context("made", None, DatasetStore(self.results.directory))
        corrupted = derive_dataset(self.store["photos.half"], generate_images, context)
        corrupted = corrupted.with_images(corrupted.images.with_columns(split=pl.lit(None, pl.String)))
        export_directory = self.results.directory / "planted" / case
        shutil.rmtree(export_directory, ignore_errors=True)
        export_dataset(corrupted, self.classes, "yolo", export_directory)
        read_spec = {"read": str(export_directory), "accept": ["lookalikes"]}
        return self.base_study | {"datasets": self.base_study["datasets"] | {"planted": read_spec}}

    def score_repair(self, study: dict[str, Any], factors: list[str], imgsz: int) -> float:
        """Returns the mean score of the corrupted set of `study` after the repair of `factors` at `imgsz`."""
        repair_spec = {"repair": "planted", "toward": "photos.train", "factors": factors, "imgsz": imgsz}
        overrides = {
            "datasets": study["datasets"] | {"repaired": repair_spec},
            "regimes": {"repaired": {"train": "repaired"}},
            # These seeds are independent of those that selected the repairs.
            "seeds": [100 + seed for seed in study["seeds"]],
        }
        return compute_mean_scores(self.train_and_score(self.build_design(study | overrides)))["repaired"]

    def run_case(self, case: str) -> dict[str, Any]:
        """Runs `diagnose` on `case`, and returns the record that `report_summary` reads."""
        study = self.inject_gap(case)
        design = self.build_design(study | {"diagnose": {"synthetic": "planted", "real": "photos.train"}})
        tables = self.train_and_score(design)
        audit_tables = {
            "audit/roles": pl.DataFrame(schema={"dataset": str, "labels": str}),
            "audit/leaks": pl.DataFrame(schema={"allowed": bool, "train_dataset": str, "eval_dataset": str}),
        }
        causes = estimate_study(design, tables | audit_tables, self.store, self.results.runs)["causes"]
        scores = compute_mean_scores(tables)
        factors = causes.filter(pl.col("factor").is_in(FACTORS))
        helpful_factors = factors.filter(verdict="helps").sort("mean", descending=True)["factor"].to_list()
        repaired_score = scores["diagnose.as-it-is"]
        if helpful_factors:
            repaired_score = self.score_repair(study, helpful_factors, design.datasets["diagnosis"].imgsz)
        return {
            "case": case,
            "clean": scores["clean"],
            "planted": scores["diagnose.as-it-is"],
            "repaired": repaired_score,
            "blamed": helpful_factors,
            "farthest": factors.sort("difference", descending=True, nulls_last=True)["factor"][0],
            "tried": factors.drop_nulls("verdict")["factor"].to_list(),
            "trainings": tables["runs"].filter(pl.col("regime") != "clean")["key"].n_unique(),
            "causes": causes.drop("regime", "baseline").drop_nulls("mean").to_dicts(),
        }


def compute_mean_scores(tables: dict[str, pl.DataFrame]) -> dict[str, float]:
    """Returns the mean of the primary metric in `tables` for each regime."""
    return dict(tables["metrics"].filter(IS_PRIMARY_METRIC).group_by("regime").agg(pl.mean("value")).rows())


def build_result_row(case: dict[str, Any]) -> ResultRow:
    """Returns the row of the manual's table for `case`, a record with the columns `run`, `cost` and `back` added."""
    dataset, variant, _ = case["run"].split()
    return {
        "dataset": dataset,
        "corruption": CORRUPTION_DESCRIPTIONS[case["case"]][int(variant)],
        "injected_factor": case["case"],
        "cost": case["cost"],
        "named_factors": " ".join(case["blamed"]),
        "farthest_factor": case["farthest"],
        "recovered": case["back"] if case["blamed"] else None,
    }


def report_summary(output_directory: Path, results_directory: Path | None) -> None:
    """Prints each case that is stored in `output_directory`, and the totals of the cases that lower the score.

    Those cases are also written to `results_directory` if that is not None.
    """
    paths = sorted(output_directory.glob("found/*/*.json"))
    rows = [json.loads(path.read_text()) | {"run": path.parent.name, "causes": None} for path in paths]
    table = pl.DataFrame(rows).drop("causes")
    table = table.with_columns(cost=pl.col("clean") - pl.col("planted"), back=pl.col("repaired") - pl.col("planted"))
    costly_cases = table.filter(pl.col("case").is_in(FACTORS), pl.col("cost") >= MIN_COST)
    totals = costly_cases.group_by("run", maintain_order=True).agg(
        faults=pl.len(),
        leads=(pl.col("blamed").list.first() == pl.col("case")).sum(),
        by_distance=(pl.col("farthest") == pl.col("case")).sum(),
        won_back=pl.col("back").sum() / pl.col("cost").sum(),
    )
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=200, float_precision=2, fmt_table_cell_list_len=9):
        print(table.with_columns(pl.col("blamed", "tried").list.join(" ")).select("run", pl.exclude("run")), totals)
    report_table("diagnoses", [build_result_row(case) for case in costly_cases.to_dicts()], results_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("dataset", nargs="?", choices=DATASETS)
    parser.add_argument("--way", type=int, choices=(0, 1), default=0, help="which of each factor's two corruptions")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--detector", choices=("quick", "rcnn"), default="quick")
    parser.add_argument("--seeds", type=int, default=5)
    add_results_option(parser)
    arguments = parser.parse_args()
    if arguments.dataset:
        torch.set_num_threads(1)
        DETECTOR_TYPES.import_paths["quick"] = "quick_detector:Quick"
        benchmark = DiagnosisBenchmark(
            arguments.out.absolute(), arguments.dataset, arguments.way, arguments.detector, arguments.seeds
        )
        record_directory = arguments.out / "found" / f"{arguments.dataset} {arguments.way} {arguments.detector}"
        record_directory.mkdir(parents=True, exist_ok=True)
        for case in arguments.cases:
            (record_directory / f"{case}.json").write_text(json.dumps(benchmark.run_case(case)))
    report_summary(arguments.out, arguments.results)


if __name__ == "__main__":
    main()
