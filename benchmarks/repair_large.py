"""Measures the time and memory of `synthtrial run ... datasets` for `diagnose` on a large synthetic set.

    python benchmarks/repair_large.py OUT [--images 5000] [--factors size colour detail background]

The synthetic set consists of random crops of the construction-waste composites, at 640 x 480, tinted and blurred.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from synthtrial.core.geometry import fit_longer_side
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.imaging.derive import list_rows_with_boxes
from synthtrial.datasets.imaging.labeled_image import Label, build_similarity, clip_labels, warp_pixels
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Read

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "data" / "construction-waste"
CLASSES = ["brick", "concrete", "rubber", "wood"]
IMAGE_SIZE = (640, 480)


def write_renders(output_directory: Path, image_count: int) -> None:
    """Writes a synthetic YOLO dataset of `image_count` images to `output_directory`."""
    output_directory.mkdir(parents=True)
    (output_directory / "classes.txt").write_text("\n".join(CLASSES))
    spec = Read(read=[DATA_DIRECTORY / "Acp", DATA_DIRECTORY / "Bcp"])
    source = read.build_dataset(spec, Context("source", tuple(CLASSES), DatasetStore(output_directory)))
    source_rows = list_rows_with_boxes(source)
    source_images = [
        cv2.blur(fit_longer_side(load_rgb(row["path"]), 640), (3, 3)) // np.uint8([1, 1, 2]) for row in source_rows
    ]
    rng = np.random.default_rng(0)
    for index in range(image_count):
        source_index = index % len(source_rows)
        pixels = source_images[source_index]
        size = np.array(pixels.shape[1::-1])
        crop_center = size * rng.uniform(0.35, 0.65, 2)
        homography = build_similarity(crop_center, np.array(IMAGE_SIZE) / 2, rng.uniform(1.5, 1.9))
        cv2.imwrite(str(output_directory / f"{index}.jpg"), warp_pixels(pixels, homography, IMAGE_SIZE)[..., ::-1])
        labels = [Label.from_row(box, size) for box in source_rows[source_index]["labels"]]
        labels = clip_labels([label.apply_homography(homography, label.corners) for label in labels], IMAGE_SIZE)
        boxes = [label.to_row(IMAGE_SIZE) for label in labels if not label.crowd]
        lines = ["{} {cx} {cy} {w} {h}\n".format(CLASSES.index(box["class"]), **box) for box in boxes]
        (output_directory / f"{index}.txt").write_text("".join(lines))


def time_dataset_build(output_directory: Path, **study_keys: object) -> float:
    """Builds the datasets of a study with `study_keys` in `output_directory`, and returns the wall time in seconds."""
    study = {
        "name": "large",
        "classes": CLASSES,
        "datasets": {
            "renders": {"read": "renders", "accept": ["lookalikes"]},
            "real": {"read": str(DATA_DIRECTORY / "Amanual")},
            "held_out": {"read": str(DATA_DIRECTORY / "Atest")},
        },
        "detectors": {"yolo": {"type": "ultralytics", "model": "yolov8n.yaml"}},
        "regimes": {"renders": {"train": "renders"}, "real": {"train": "real"}},
        "test": "held_out",
    }
    (output_directory / "study.yaml").write_text(json.dumps(study | study_keys))
    command = [sys.executable, "-m", "synthtrial", "run", "study.yaml", "datasets"]
    start_time = time.monotonic()
    subprocess.run(command, cwd=output_directory, check=True)
    return time.monotonic() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--factors", nargs="+", default=["size", "colour", "detail", "background"])
    arguments = parser.parse_args()
    write_renders(arguments.out / "renders", arguments.images)
    time_dataset_build(arguments.out)  # This reads the inputs, so that the second build times only `diagnose`.
    diagnose = {"synthetic": "renders", "real": "real", "factors": arguments.factors}
    seconds = time_dataset_build(arguments.out, diagnose=diagnose)
    diagnosis = DatasetStore(arguments.out / "results/large/datasets")["diagnosis"]
    disk_gigabytes = sum(Path(path).stat().st_size for path in diagnosis.images["path"].unique()) / 1e9
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(
        f"{seconds:.0f} s and {peak_gigabytes:.2f} GB for {len(diagnosis.splits)} sets: "
        f"{len(diagnosis):,} images, {disk_gigabytes:.1f} GB"
    )


if __name__ == "__main__":
    main()
