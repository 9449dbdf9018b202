"""Times a whole study against stock training scripts with the same protocol and batches.

    python benchmarks/against_stock.py --runs 16 --images 1600        # on a CPU, with nothing else running
    python benchmarks/against_stock.py --data tabletop --imgsz 320 --mosaic --detector yolo
    python benchmarks/against_stock.py --gpu --imgsz 640 --mosaic --runs-per-gpu 4 --alone 4

The study has two regimes. The stock trainer has no step budget, so both arms train for the number of epochs in which a
regime sees about `--images` images. Our time is that of `synthtrial run` into an empty directory, including reading,
audit, confidence intervals and report. The scripts' time covers only training and prediction, and not converting their
data or scoring their detections. Speeds are relative to the first row.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from result_tables import ResultRow, add_results_option, report_table
from ruamel.yaml import YAML
from scipy import stats

from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName
from synthtrial.evaluation.detections import DETECTIONS_SCHEMA, IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_detections
from synthtrial.workflow.study_loading import open_study

ROOT = Path(__file__).resolve().parents[1]
WASTE = ROOT / "data/construction-waste"
TABLETOP = ROOT / "data/waste-tabletop"
# Each study has the training sets `fewer` and `more`, with these image counts.
SIZES = {"fewer": 48, "more": 64}
STUDIES: dict[str, dict[str, Any]] = {
    "waste": {
        "classes": ["brick", "concrete", "rubber", "wood"],
        "datasets": {
            "pool": {"read": [str(WASTE / name) for name in ("Amanual", "Acp", "Bcp")]},
            "held_out": {"read": [str(WASTE / "Atest"), str(WASTE / "Btest")]},
        },
    },
    "tabletop": {
        "classes": ["object"],
        "datasets": {
            name: {"read": str(TABLETOP / split), "class_map": {"*": "object"}, "accept": ["no_labels"]}
            for name, split in (("pool", "train"), ("held_out", "valid"))
        },
        "leakage": {"allow": ["overlap"]},  # The published split has data leakage, which biases both arms equally.
    },
}
DETECTORS: dict[str, dict[str, Any]] = {
    "yolo": {"type": "ultralytics", "model": "yolov8n.yaml", "batch": 16, "nbs": 16},
    "rcnn": {"type": "faster_rcnn", "backbone": "resnet18", "batch": 4},
}
CORE_COUNT = len(os.sched_getaffinity(0))
CPU_KEY_COLUMNS = ("detector", "data", "imgsz", "mosaic", "images", "run_count", "precision")
SYNTHTRIAL_COLUMNS = ("difference", "difference_low", "difference_high", "training_fraction", "images_per_second")


@dataclass
class Timing:
    seconds: float = 0.0
    gpu_utilization: float | None = None  # a fraction


@contextmanager
def measure_time(label: str, use_gpu: bool) -> Iterator[Timing]:
    """Measures the wall time and, if `use_gpu`, the first GPU's mean utilization, sampled twice per second."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = f"nvidia-smi -i {gpu} --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 500".split()
    timing = Timing()
    with tempfile.TemporaryFile("w+") as samples:
        sampler = subprocess.Popen(query, stdout=samples) if use_gpu else None
        start_time = time.monotonic()
        try:
            yield timing
            timing.seconds = time.monotonic() - start_time
        finally:
            if sampler:
                sampler.terminate()
                sampler.wait()
        samples.seek(0)
        percentages = [int(line) for line in samples if line.strip().isdigit()]
    if percentages:
        timing.gpu_utilization = float(np.mean(percentages)) / 100
    print(f"{label}: {timing.seconds:.0f} s", file=sys.stderr)


def write_study(directory: Path, options: argparse.Namespace, variant: dict[str, Any]) -> Path:
    """Writes the study for `options` to `directory`, with the detector settings `variant`, and returns its path."""
    detector = DETECTORS[options.detector] | {"imgsz": options.imgsz} | variant
    detector["device"] = "cuda" if options.gpu else "cpu"
    if options.detector == "yolo":
        detector |= {"mosaic": float(options.mosaic), "close_mosaic": 0}
    datasets = dict(STUDIES[options.data]["datasets"])
    regimes = {}
    for name, image_count in SIZES.items():
        datasets[name] = {"sample": "pool", "n": image_count}
        regimes[name] = {"stages": [{"train": name, "epochs": max(round(options.images / image_count), 1)}]}
    study = STUDIES[options.data] | {
        "name": "speed",
        "seeds": list(range(options.first_seed, options.first_seed + options.runs // 2)),
        "datasets": datasets,
        "detectors": {options.detector: detector},
        "regimes": regimes,
        "test": ["held_out"],
        "baseline": "fewer",
        "runs_per_gpu": options.runs_per_gpu,
    }
    directory.mkdir(parents=True)
    YAML().dump(study, directory / "study.yaml")
    return directory / "study.yaml"


def run_synthtrial(study_path: Path, use_gpu: bool) -> Timing:
    with study_path.with_name("log.txt").open("w") as log, measure_time(study_path.parent.name, use_gpu) as timing:
        command = [sys.executable, "-m", "synthtrial", "run", study_path.name, "--results", "results"]
        subprocess.run(command, cwd=study_path.parent, stdout=log, stderr=log, check=True)
    return timing


def export_yolo_dataset(dataset: Dataset, classes: list[str], directory: Path) -> str:
    """Writes `dataset` to `directory` with its files named by row index, and returns the image directory."""
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    for index, (image_id, path) in enumerate(dataset.images.select("image_id", "path").iter_rows()):
        shutil.copyfile(path, directory / "images" / f"{index}{Path(path).suffix}")
        boxes = dataset.objects.filter(image_id=image_id).select("class", *CXCYWH).iter_rows()
        lines = [" ".join(map(str, (classes.index(name), *box))) for name, *box in boxes]
        (directory / "labels" / f"{index}.txt").write_text("\n".join(lines))
    YAML().dump({"train": "images", "val": "images", "names": classes}, directory / "data.yaml")
    return str(directory / "images")


def write_stock_job(design: Design, run: RunName, dataset_store: DatasetStore, directory: Path, use_gpu: bool) -> Path:
    """Writes the data and the settings of `run` for a stock script, and returns the path of the job file."""
    detector: Any = design.detectors[run.detector]
    training_set = dataset_store.merge_datasets(design.get_training_sources(run.regime))
    datasets = {"own": training_set, design.tests[0]: dataset_store[design.tests[0]]}
    images = {
        name: export_yolo_dataset(dataset, design.classes, directory / name) for name, dataset in datasets.items()
    }
    train_arguments = {
        "data": str(directory / "own" / "data.yaml"),
        "epochs": design.regimes[run.regime][0].epochs,
        **detector.model_dump(include={"imgsz", "batch", "nbs", "mosaic", "close_mosaic"}),
        "seed": run.seed,
        "device": 0 if use_gpu else "cpu",
        "amp": "bf16" if use_gpu else False,
        "project": str(directory),
        "val": False,
        "plots": False,
        "patience": 0,
    }
    if use_gpu:  # These are the fastest stock settings on a GPU.
        train_arguments |= {"cache": "ram", "deterministic": False}
    job = {
        "settings": detector.model_dump(mode="json", exclude_none=True),
        "train": train_arguments,
        "images": images,
        "weights": str(detector.get_initial_weights_path(run, dataset_store.directory.parent / "weights")),
        "classes": design.classes,
        "threads": 8 if use_gpu else 1,
    }
    (directory / "job.json").write_text(json.dumps(job))
    # Ultralytics would download a font if it had none.
    (directory / "Ultralytics").mkdir()
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), directory / "Ultralytics" / "Arial.ttf")
    return directory / "job.json"


def run_stock_script(job_path: Path, detector_name: str) -> None:
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(job_path.parent)}
    command = [sys.executable, str(Path(__file__).resolve().with_name(f"stock_{detector_name}.py")), str(job_path)]
    with job_path.with_name("log.txt").open("w") as log:
        subprocess.run(command, cwd=job_path.parent, env=os.environ | offline, stdout=log, stderr=log, check=True)


def score_stock_job(job_path: Path, test_set: Dataset, classes: list[str]) -> float:
    """Returns the mAP50 on `test_set` of the detections of `job_path`, by our evaluator."""
    rows = [
        (test_set.images["image_id"][image_index], classes[class_index], *values)
        for set_name, image_index, class_index, *values in json.loads(job_path.with_name("detections.json").read_text())
        if set_name != "own"
    ]
    detections = pl.DataFrame(rows, schema=DETECTIONS_SCHEMA, orient="row")
    return score_detections(test_set, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def run_stock_scripts(
    design: Design,
    dataset_store: DatasetStore,
    directory: Path,
    use_gpu: bool,
    concurrency: int,
    max_run_count: int | None = None,
) -> tuple[Timing, np.ndarray]:
    """Returns the time and each run's mAP50. The time of `max_run_count` runs is extrapolated to all runs."""
    runs = sorted(design.runs, key=lambda run: run.seed)[:max_run_count] if max_run_count else design.runs
    job_paths = [write_stock_job(design, run, dataset_store, directory / str(run), use_gpu) for run in runs]
    with measure_time(directory.name, use_gpu) as timing, ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(run_stock_script, job_paths, [run.detector for run in runs]))
    timing.seconds *= len(design.runs) / len(job_paths)
    test_set = dataset_store[design.tests[0]]
    return timing, np.array([score_stock_job(path, test_set, design.classes) for path in job_paths])


def summarize_timing(method: str, timing: Timing, baseline_timing: Timing, scores: np.ndarray) -> ResultRow:
    """Returns the columns that the stock scripts and synthtrial share. `scores` holds each run's mAP50."""
    return {
        "method": method,
        "seconds": timing.seconds,
        "speedup": baseline_timing.seconds / timing.seconds,
        "gpu_utilization": timing.gpu_utilization,
        "map50": scores.mean(),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="train on CUDA")
    parser.add_argument("--data", choices=STUDIES, default="waste")
    parser.add_argument("--detector", choices=DETECTORS, default="yolo")
    parser.add_argument("--imgsz", type=int, default=160)
    parser.add_argument("--mosaic", action="store_true")
    parser.add_argument("--runs", type=int, default=16, help="the number of runs, half of them in each regime")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=3200, help="the number of images that a run sees")
    parser.add_argument("--precisions", nargs="+", help="default: bf16, and on a CPU also fp32")
    parser.add_argument("--runs-per-gpu", type=int, default=1)
    parser.add_argument("--at-once", type=int, help="concurrent stock scripts; default: the core count, or 4 on a GPU")
    parser.add_argument("--alone", type=int, metavar="N", help="also time N stock scripts serially, and extrapolate")
    parser.add_argument("--out", type=Path, help="a new directory for all results")
    add_results_option(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    output_directory = (options.out or Path(tempfile.mkdtemp(prefix="synthtrial-benchmark-"))).absolute()
    precisions = options.precisions or (["bf16"] if options.gpu else ["bf16", "fp32"])
    variants: dict[str, dict[str, Any]] = {name: {"precision": name} for name in precisions}
    if options.gpu and options.detector == "yolo":
        variants |= {f"{name}-fast_gpu": {"precision": name, "fast_gpu": True} for name in precisions}
    study_paths = {name: write_study(output_directory / name, options, variant) for name, variant in variants.items()}
    timings = {name: run_synthtrial(path, options.gpu) for name, path in study_paths.items()}

    design = open_study(study_paths[precisions[0]]).design
    dataset_store = DatasetStore(output_directory / precisions[0] / "results" / "datasets")
    concurrency = options.at_once or (4 if options.gpu else CORE_COUNT)
    stock_results = {}
    if options.alone:
        directory = output_directory / "stock-alone"
        stock_results[1] = run_stock_scripts(design, dataset_store, directory, options.gpu, 1, options.alone)
    directory = output_directory / f"stock-{concurrency}"
    stock_results[concurrency] = run_stock_scripts(design, dataset_store, directory, options.gpu, concurrency)
    baseline_timing, _ = next(iter(stock_results.values()))
    _, stock_scores = stock_results[concurrency]

    stock_rows = []
    for script_count, (timing, scores) in stock_results.items():
        row = summarize_timing(f"Stock scripts, {script_count} at a time", timing, baseline_timing, scores)
        stock_rows.append(row | dict.fromkeys(SYNTHTRIAL_COLUMNS))
    rows = []
    for name, timing in timings.items():
        runs = pl.read_parquet(output_directory / name / "results" / "runs.parquet")
        metrics = pl.read_parquet(output_directory / name / "results" / "metrics.parquet")
        scores = metrics.filter(IS_PRIMARY_METRIC, eval_set=design.tests[0])["value"].to_numpy()
        low, high = stats.ttest_rel(scores, stock_scores).confidence_interval()
        print(f"{name}, paired differences:", (scores - stock_scores).round(4).tolist(), file=sys.stderr)
        training_seconds = float(runs["seconds"].sum())
        training_fraction = training_seconds / (timing.seconds * (options.runs_per_gpu if options.gpu else CORE_COUNT))
        throughput = sum(record["images_seen"] for (record,) in map(json.loads, runs["records"])) / training_seconds
        row = summarize_timing(f"synthtrial, {name}", timing, baseline_timing, scores) | {
            "difference": (scores - stock_scores).mean(),
            "difference_low": low,
            "difference_high": high,
            "training_fraction": training_fraction,
            "images_per_second": throughput,
        }
        if not options.gpu:
            row |= {key: getattr(options, key) for key in ("detector", "data", "imgsz", "mosaic", "images")}
            row |= {"run_count": options.runs, "precision": name, "step_count": runs["steps"].mean()}
            row["stock_seconds"] = baseline_timing.seconds
        rows.append(row)
    if options.gpu:
        report_table("gpu_study", stock_rows + rows, options.results)
    else:
        report_table("Stock scripts", stock_rows, results_directory=None)
        report_table("cpu_studies", rows, options.results, CPU_KEY_COLUMNS)
    print(f"\nOn {runs['device_name'][0]}, with {CORE_COUNT} cores. Results are in {output_directory}")


if __name__ == "__main__":
    main()
