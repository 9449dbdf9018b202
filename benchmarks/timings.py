"""Measures the time and memory of each command and feature, on small and large inputs. Run it on an idle machine.

    python benchmarks/timings.py                       # all cases
    python benchmarks/timings.py audit --times 10      # one case, at ten times its size

Its images and detections are simulated, so it needs no data. `against_stock.py` measures studies that train.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import psutil
from result_tables import ResultRow, add_results_option, report_table

SNAKEFILE_PATH = Path(__file__).resolve().parents[1] / "Snakefile"
SYNTHTRIAL_COMMAND = (sys.executable, "-m", "synthtrial")
SNAKEMAKE_COMMAND = (sys.executable, "-m", "snakemake", "--snakefile", str(SNAKEFILE_PATH))
RUN_COMMAND = (*SYNTHTRIAL_COMMAND, "run", "study.yaml")
OBJECTS_PER_IMAGE = 6
MOSAIC_IMAGE_COUNT = 8


class SimulatedObject(NamedTuple):
    file_name: str
    class_id: int
    box_xywh: tuple[int, int, int, int]  # In pixels.


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def measure_command(directory: Path, *command: str) -> Measurement:
    """Runs `command` in `directory`, and returns its time and memory.

    The CPU time is that of the whole machine, and the memory is the peak of the command's largest process.
    """
    start_time = time.monotonic()
    start_cpu_seconds = _get_cpu_seconds()
    peak_bytes = 0
    output_path = directory / "output.txt"
    with output_path.open("w") as output:
        process = psutil.Popen(command, cwd=directory, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    peak_bytes = max(peak_bytes, member.memory_info().rss)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        sys.exit(output_path.read_text())
    wall_seconds = time.monotonic() - start_time
    cpu_seconds = _get_cpu_seconds() - start_cpu_seconds
    return Measurement(wall_seconds, cpu_seconds, peak_bytes / 1e9)


def _get_cpu_seconds() -> float:
    cpu_times = psutil.cpu_times()
    return cpu_times.user + cpu_times.system


def write_images(
    directory: Path, indices: range, size_wh: tuple[int, int], suffix: str, class_count: int
) -> list[SimulatedObject]:
    """Writes textured images with rectangles as a YOLO dataset in `directory`, and returns the rectangles.

    Args:
        directory: The dataset's directory, which may already have other images.
        indices: The file stems, which also seed the images.
        size_wh: The size of each image.
        suffix: The suffix of the image files, which selects their format.
        class_count: The number of classes.
    """
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(_list_class_names(class_count)))
    objects = []
    for index in indices:
        rng = np.random.default_rng([index, len(directory.name)])
        grid_sizes = (5, 20, min(size_wh) // 4)
        image = sum(cv2.resize(rng.integers(0, 85, (size, size, 3), np.uint8), size_wh) for size in grid_sizes)
        label_lines = []
        for class_id in rng.integers(class_count, size=OBJECTS_PER_IMAGE).tolist():
            width, height = (rng.uniform(0.1, 0.3, 2) * size_wh).astype(int).tolist()
            left = int(rng.integers(size_wh[0] - width))
            top = int(rng.integers(size_wh[1] - height))
            image[top : top + height, left : left + width] //= rng.integers(1, 5, 3, np.uint8)
            normalized_box = np.array([left + width / 2, top + height / 2, width, height]) / (*size_wh, *size_wh)
            label_lines.append(" ".join(map(str, (class_id, *normalized_box))))
            objects.append(SimulatedObject(f"{index}{suffix}", class_id, (left, top, width, height)))
        cv2.imwrite(str(directory / "images" / f"{index}{suffix}"), image)
        (directory / "labels" / f"{index}.txt").write_text("\n".join(label_lines))
    return objects


def _list_class_names(class_count: int) -> list[str]:
    return [f"c{class_id}" for class_id in range(class_count)]


def prepare_study(
    directory: Path, image_count: int, class_count: int, regime_count: int, detections_per_object: int
) -> Callable[[int], None]:
    """Writes a test set in `directory`. Returns a function that writes a study of it with a given number of seeds."""
    objects = write_images(directory / "test", range(image_count), (96, 96), ".jpg", class_count)
    targets = []
    for simulated_object in objects:
        targets += [simulated_object] * detections_per_object

    def write_study(seed_count: int) -> None:
        for regime_index, seed in np.ndindex(regime_count, seed_count):
            path = directory / f"r{regime_index}-{seed}.json"
            if not path.exists():
                _write_detections(path, targets, np.random.default_rng([regime_index, seed]))
        study = {
            "name": "timed",
            "classes": _list_class_names(class_count),
            "seeds": list(range(seed_count)),
            "datasets": {"test": {"read": "test", "accept": "lookalikes"}},
            "detectors": {"net": {"type": "predictions", "files": "{regime}-{seed}.json", "complete": True}},
            "regimes": {f"r{index}": {} for index in range(regime_count)},
            "test": ["test"],
            "baseline": "r0",
        }
        (directory / "study.yaml").write_text(json.dumps(study))

    return write_study


def _write_detections(path: Path, targets: list[SimulatedObject], rng: np.random.Generator) -> None:
    """Writes COCO results with one noisy detection for each of `targets`."""
    true_boxes = np.array([target.box_xywh for target in targets])
    boxes = np.abs(true_boxes + rng.normal(0, 3, true_boxes.shape)).round(1) + 0.1
    scores = (rng.random(len(targets)) ** 8).round(5)
    detections = [
        {"image_id": target.file_name, "category_id": target.class_id, "bbox": box, "score": score}
        for target, box, score in zip(targets, boxes.tolist(), scores.tolist(), strict=True)
    ]
    path.write_text(json.dumps(detections))


def measure_study(directory: Path, workload: str) -> ResultRow:
    """Runs the study in `directory`, and returns its row of the table `study_times`, named `workload`."""
    return {"workload": workload} | measure_command(directory, *RUN_COMMAND)._asdict()


def benchmark_commands(directory: Path, study_description: str, results_directory: Path | None) -> None:
    """Measures the commands that work on the finished study in `directory`."""
    commands = {
        "help": (*SYNTHTRIAL_COMMAND, "--help"),
        "status": (*SYNTHTRIAL_COMMAND, "status", "study.yaml"),
        "run": RUN_COMMAND,
        "snakemake": (*SNAKEMAKE_COMMAND, "--configfile", "study.yaml"),
        "dry_run": (*RUN_COMMAND, "-n"),
        "report": (*SYNTHTRIAL_COMMAND, "report", "results/timed"),
        "export": (*SYNTHTRIAL_COMMAND, "export", "results/timed", "test", "--format", "coco", "--out", "exported"),
    }
    row: ResultRow = {"study": study_description}
    for name, command in commands.items():
        row[f"{name}_seconds"] = measure_command(directory, *command).seconds
    row["no_op_seconds"] = max(row["run_seconds"], row["snakemake_seconds"])
    report_table("command_times", [row], results_directory, key_columns=["study"])


def benchmark_runs(directory: Path, scale: float, results_directory: Path | None) -> None:
    """Measures a study of 100 × `scale` runs."""
    regime_count = round(5 * scale)
    write_study = prepare_study(directory, 50, 4, regime_count, detections_per_object=20)
    write_study(20)
    first_row = measure_study(directory, f"{regime_count * 20:,} runs, each with 6,000 detections on 50 test images")
    write_study(21)
    second_row = measure_study(directory, f"One more seed, which adds {regime_count:,} runs")
    report_table("study_times", [first_row, second_row], results_directory, key_columns=["workload"])
    benchmark_commands(directory, f"{regime_count * 21:,} runs", results_directory)


def benchmark_classes(directory: Path, scale: float, results_directory: Path | None) -> None:
    """Measures a study with 80 classes and 500 × `scale` test images."""
    image_count = round(500 * scale)
    write_study = prepare_study(directory, image_count, 80, regime_count=2, detections_per_object=5)
    write_study(2)
    row = measure_study(directory, f"4 runs with 80 classes on {image_count:,} test images")
    report_table("study_times", [row], results_directory, key_columns=["workload"])
    benchmark_commands(directory, f"{image_count:,} test images", results_directory)


def benchmark_audit(directory: Path, scale: float, results_directory: Path | None) -> None:
    """Measures the audit of 200 × `scale` images, with an empty cache and with a full one."""
    image_count = round(200 * scale)
    command = (*SYNTHTRIAL_COMMAND, "audit", "train", "--against", "held", "--out", "out")
    write_images(directory / "held", range(30), (640, 480), ".jpg", 4)
    write_images(directory / "train", range(image_count), (640, 480), ".jpg", 4)
    first = measure_command(directory, *command)
    repeat = measure_command(directory, *command)
    write_images(directory / "train", range(image_count, round(image_count * 1.01)), (640, 480), ".jpg", 4)
    extended = measure_command(directory, *command)
    row = {
        "image_count": image_count,
        "first_seconds": first.seconds,
        "first_cpu_seconds": first.cpu_seconds,
        "first_peak_gigabytes": first.peak_gigabytes,
        "repeat_seconds": repeat.seconds,
        "extended_seconds": extended.seconds,
        "later_peak_gigabytes": max(repeat.peak_gigabytes, extended.peak_gigabytes),
    }
    report_table("audit_times", [row], results_directory, key_columns=["image_count"])


def benchmark_samples(directory: Path, scale: float, results_directory: Path | None) -> None:
    """Measures 100 × `scale` mosaic samples from large images, with the stock loader and with synthtrial's."""
    cv2.setNumThreads(0)
    timings = {}
    for file_type, size_wh, suffix in (("png", (1920, 1080), ".png"), ("jpeg", (4000, 3000), ".jpg")):
        dataset_directory = directory / suffix.removeprefix(".")
        write_images(dataset_directory, range(MOSAIC_IMAGE_COUNT), size_wh, suffix, 4)
        timings[file_type] = _measure_mosaics(dataset_directory, round(100 * scale))
    rows = [
        {
            "loader": loader,
            "memory_milliseconds": np.mean([timing[loader, "in memory"] for timing in timings.values()]),
            "png_milliseconds": timings["png"][loader, "on disk"],
            "jpeg_milliseconds": timings["jpeg"][loader, "on disk"],
        }
        for loader in ("Stock", "synthtrial")
    ]
    report_table("mosaic_times", rows, results_directory)


def _measure_mosaics(directory: Path, sample_count: int) -> dict[tuple[str, str], float]:
    """Returns the CPU milliseconds for one sample of the dataset in `directory`, by loader and cache state."""
    from synthtrial.core.cache import Cache
    from synthtrial.core.files import hash_file
    from synthtrial.datasets.content import TrainingImage
    from synthtrial.detectors.yolo.samples import YoloAugmenter
    from synthtrial.training import image_cache

    # isort: split
    from ultralytics.cfg import get_cfg
    from ultralytics.data.dataset import YOLODataset

    images = []
    for path in directory.glob("images/*"):
        label_lines = (directory / "labels" / f"{path.stem}.txt").read_text().splitlines()
        labels = [tuple(map(float, line.split())) for line in label_lines]
        images.append(TrainingImage(hash_file(path), labels, str(path)))
    hyperparameters = get_cfg(overrides={"augmentations": []})
    data = {"names": dict(enumerate("abcd"))}
    stock_dataset = YOLODataset(str(directory / "images"), 640, "ram", hyp=hyperparameters, data=data)
    stock_milliseconds = _measure_milliseconds(stock_dataset.__getitem__, sample_count)
    # With its buffer of recent images, the stock loader decodes one file for each sample.
    decode_milliseconds = _measure_milliseconds(
        lambda index: cv2.resize(cv2.imread(images[index].path), (640, 480)), MOSAIC_IMAGE_COUNT
    )
    timings = {
        ("Stock", "in memory"): stock_milliseconds,
        ("Stock", "on disk"): stock_milliseconds + decode_milliseconds,
    }
    for location, capacity_bytes in (("in memory", 10**9), ("on disk", 0)):
        image_cache.MAX_CACHED_BYTES = capacity_bytes
        cached_images = image_cache.ImageCache(images, 640, 1, (), Cache(directory / "cache"))
        create_sample = partial(YoloAugmenter(cached_images, hyperparameters).sample, remaining_epochs=100)
        _measure_milliseconds(create_sample, MOSAIC_IMAGE_COUNT)  # This fills the caches.
        timings["synthtrial", location] = _measure_milliseconds(create_sample, sample_count)
    return timings


def _measure_milliseconds(create_sample: Callable[[int], object], sample_count: int) -> float:
    random.seed(0)
    start_time = time.process_time()
    for index in range(sample_count):
        create_sample(index % MOSAIC_IMAGE_COUNT)
    return (time.process_time() - start_time) / sample_count * 1000


CASES = {"runs": benchmark_runs, "classes": benchmark_classes, "audit": benchmark_audit, "samples": benchmark_samples}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--times", type=float, default=1, help="the scale of the input. 100 audits 20,000 images")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the files")
    add_results_option(parser)
    options = parser.parse_args()
    output_directory = options.keep or Path(tempfile.mkdtemp(prefix="synthtrial-timings-"))
    for case in options.cases or CASES:
        (output_directory / case).mkdir(parents=True)
        CASES[case](output_directory / case, options.times, options.results)
    if not options.keep:
        shutil.rmtree(output_directory)


if __name__ == "__main__":
    main()
