"""Small datasets, studies and commands that many tests share."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image, ImageDraw
from ruamel.yaml import YAML

from synthtrial.core.files import compute_digest
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.evaluation.detections import DETECTIONS_SCHEMA
from synthtrial.study.reading import Read

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
TINY_YOLO = {"type": "ultralytics", "model": "yolov8n.yaml", "imgsz": 64, "batch": 4, "steps": 2, "device": "cpu"}


def build_labeled_dataset(boxes_by_image, **columns):
    """Returns a dataset without files, from a list of (class, cx, cy, w, h) for each image."""
    ids = [f"d/{index}" for index in range(len(boxes_by_image))]
    images = {"image_id": ids, "path": ids, "sha256": [compute_digest(image_id) for image_id in ids]}
    rows = [(image_id, *box) for image_id, boxes in zip(ids, boxes_by_image, strict=True) for box in boxes]
    schema = {name: dtype for name, dtype in DETECTIONS_SCHEMA.items() if name != "score"}
    return Dataset.from_tables(pl.DataFrame(images | columns), pl.DataFrame(rows, schema=schema, orient="row"))


def build_detections(rows):
    """Returns detections from rows of (image index, class, score, cx, cy, w, h)."""
    return pl.DataFrame([(f"d/{row[0]}", *row[1:]) for row in rows], schema=DETECTIONS_SCHEMA, orient="row")


def create_context(directory, classes=("a", "b"), **datasets):
    return Context("made", classes, DatasetStore(directory / "datasets", datasets))


def read_dataset(path, classes):
    return read.build_dataset(Read(read=[path]), Context(path.name, tuple(classes), DatasetStore(path.parent)))


def _draw_scene(rng, class_count, size):
    """Returns an image of colored blocks on a random background, and their (class, x, y, w, h) in pixels."""
    width, height = size
    image = Image.fromarray(rng.integers(60, 130, (6, 8, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
    boxes = []
    for _ in range(rng.integers(1, 4)):
        class_index, w, h = int(rng.integers(class_count)), *rng.integers(height // 5, height // 2, 2).tolist()
        x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
        ImageDraw.Draw(image).rectangle([x, y, x + w - 1, y + h - 1], fill=("yellow", "red", "white")[class_index % 3])
        boxes.append((class_index, x, y, w, h))
    return image, boxes


def write_yolo(directory, image_count, seed, classes=("a", "b"), size=(80, 64)):
    rng = np.random.default_rng(seed)
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    (directory / "classes.txt").write_text("\n".join(classes))
    for index in range(image_count):
        image, boxes = _draw_scene(rng, len(classes), size)
        image.save(directory / "images" / f"{seed}_{index}.png")
        rows = [
            (class_index, *(np.array([x + w / 2, y + h / 2, w, h]) / (size * 2))) for class_index, x, y, w, h in boxes
        ]
        lines = [f"{class_index} {cx:.6f} {cy:.6f} {w:.6f} {h:.6f}\n" for class_index, cx, cy, w, h in rows]
        (directory / "labels" / f"{seed}_{index}.txt").write_text("".join(lines))
    return directory


def write_coco(directory, image_count, seed, categories, size=(80, 64), prefix="img"):
    """`categories` maps id to name. Image ids start at 0, have gaps, and are not in the order of the file names."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    for index, image_id in enumerate((rng.permutation(image_count) * 3).tolist()):
        image, boxes = _draw_scene(rng, len(categories), size)
        image.save(directory / f"{prefix}{index}.png")
        coco["images"].append(
            {"id": image_id, "file_name": f"{prefix}{index}.png", "width": size[0], "height": size[1]}
        )
        for class_index, *bbox in boxes if index else ():
            annotation = {
                "image_id": image_id,
                "category_id": list(categories)[class_index],
                "bbox": bbox,
                "iscrowd": 0,
            }
            coco["annotations"].append(annotation | {"id": len(coco["annotations"]) + 1, "area": bbox[2] * bbox[3]})
    (directory / "annotations.json").write_text(json.dumps(coco))
    return coco


def simulate_results(coco, recall, seed):
    """Returns COCO results that detect about `recall` of the objects, with whole-pixel boxes and many tied scores."""
    rng, results = np.random.default_rng(seed), []
    for annotation in coco["annotations"]:
        for probability, max_offset in ((recall, 1), (0.4, 7)):
            if rng.random() < probability:
                bbox = np.maximum(annotation["bbox"] + rng.integers(-max_offset, max_offset + 1, 4), 1).tolist()
                category_id = (
                    annotation["category_id"]
                    if rng.random() < 0.9
                    else rng.choice([category["id"] for category in coco["categories"]])
                )
                score = round(rng.uniform(0.1, 1 if max_offset == 1 else 0.5), 1)
                results.append(
                    {"image_id": annotation["image_id"], "category_id": int(category_id), "bbox": bbox, "score": score}
                )
    return results


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_study(directory, **keys):
    study = {"name": "trial", "classes": ["a", "b"], "seeds": [0]} | keys
    directory.mkdir(exist_ok=True)
    YAML(pure=True).dump(json.loads(json.dumps(study, default=str)), directory / "study.yaml")
    return directory / "study.yaml"


def run_command(*arguments, cwd, status=0, env=None, timeout=900):
    """Runs a program, checks that it exits with `status`, and returns its stdout and stderr."""
    process = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=_build_environment(env),
        text=True,
        timeout=timeout,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.returncode == status, process.stdout[-6000:]
    return process.stdout


def require_tool(condition, reason):
    """Skips the test where a system tool is missing, except in CI, which installs them all."""
    if not condition:
        (pytest.fail if os.environ.get("SYNTHTRIAL_REQUIRE_TOOLS") else pytest.skip)(reason)


def start_process(*arguments, cwd, log, env=None):
    """Starts a program in its own process group."""
    with log.open("a") as stream:
        options = {"stdout": stream, "stderr": subprocess.STDOUT, "start_new_session": True}
        return subprocess.Popen(list(map(str, arguments)), cwd=cwd, env=_build_environment(env), **options)


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)
    return value


def _build_environment(overrides):
    environment = os.environ | (overrides or {})
    return environment | {"PATH": f"{BIN}{os.pathsep}{environment['PATH']}"}


def write_tiny_study(directory, detector=None, **keys):
    """Writes a study of two regimes that train for two steps, and returns its path."""
    for seed, name in enumerate(("first", "second", "held")):
        if not (directory / name).exists():
            write_yolo(directory / name, 6, seed)
    study = {
        "datasets": {name: {"read": name} for name in ("first", "second", "held")},
        "detectors": {"net": TINY_YOLO | (detector or {})},
        "regimes": {"one": {"train": "first"}, "two": {"train": "second"}},
        "test": ["held"],
        "baseline": "one",
    }
    return write_study(directory, **(study | keys))


def parse_jobs(output):
    """Returns the runs that Snakemake's `output` shows as trained, and those that it shows as only predicted.

    Output that cannot be parsed fails the test, so that it never passes for a run that trained nothing.
    """
    assert re.search(r"^(Job stats:|Nothing to be done)", output, re.MULTILINE), output[-2000:]
    jobs = re.findall(r"^(?:local)?rule (train|predict):\n(?:    .*\n)*?    wildcards: run=(.*),", output, re.MULTILINE)
    log_paths = set(re.findall(r"/logs/(train|predict)/(\S+)_[0-9a-f+]+\.log", output))
    assert set(jobs) == log_paths, output[-2000:]
    return tuple(sorted(run for rule, run in jobs if rule == kind) for kind in ("train", "predict"))


def run_study(directory, *arguments, **options):
    return run_command("synthtrial", "run", "study.yaml", *arguments, "--verbose", cwd=directory, **options)


def read_summary(directory):
    return json.loads((directory / "results" / "trial" / "summary.json").read_text())


def read_result(directory, name):
    return pl.read_parquet(directory / "results" / "trial" / f"{name}.parquet")
