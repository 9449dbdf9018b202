"""Measures the time and the peak memory of reading and checking a large dataset.

python benchmarks/read_large.py --images 100000 --format yolo

The images are small, so the figures show the cost per file and per box. Decoding real images adds
what `--photos data/cones-cubes` measures.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from result_tables import ResultRow, add_results_option, report_table

from synthtrial.audit import label_health, provenance
from synthtrial.datasets.context import Context
from synthtrial.datasets.io.input_files import list_input_files
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Read

BOXES_PER_IMAGE = 7
IMAGE_SIZE = 64
LINKS_PER_FILE = 1000
REPLICATOR_DTYPE = np.dtype(
    [*((name, "<i4") for name in ("semanticId", "x_min", "y_min", "x_max", "y_max")), ("occlusionRatio", "<f4")]
)


def write_generator_output(root: Path, image_count: int, layout: str) -> None:
    """Writes `image_count` frames in the format `layout`, `replicator` or `solo`, each with a mask beside it."""
    rng = np.random.default_rng(0)
    write_annotations = write_replicator_annotations if layout == "replicator" else write_solo_annotations
    for index in range(image_count):
        boxes = rng.integers(4, IMAGE_SIZE // 2, (BOXES_PER_IMAGE, 4)).tolist()
        image_path, mask_path = write_annotations(root, index, boxes)
        pixels = rng.integers(0, 255, (8, 8, 4), np.uint8) | np.uint8([0, 0, 0, 255])
        Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.NEAREST).save(image_path)
        mask_path.hardlink_to(image_path)


def write_replicator_annotations(root: Path, index: int, boxes: list[list[int]]) -> tuple[Path, Path]:
    """Writes `boxes` as the tight and the loose boxes of frame `index`, and returns its image and mask paths."""
    rows = [(box_index % 3, x, y, x + w, y + h, 0.1) for box_index, (x, y, w, h) in enumerate(boxes)]
    labels = {class_id: {"class": name} for class_id, name in enumerate("abc")}
    prim_paths = [f"/World/part_{box_index}" for box_index in range(len(boxes))]
    for name in ("bounding_box_2d_tight", "bounding_box_2d_loose"):
        np.save(root / f"{name}_{index:04}.npy", np.array(rows, REPLICATOR_DTYPE))
        (root / f"{name}_labels_{index:04}.json").write_text(json.dumps(labels))
        (root / f"{name}_prim_paths_{index:04}.json").write_text(json.dumps(prim_paths))
    return root / f"rgb_{index:04}.png", root / f"semantic_segmentation_{index:04}.png"


def write_solo_annotations(root: Path, index: int, boxes: list[list[int]]) -> tuple[Path, Path]:
    """Writes `boxes` as the only frame of the sequence `index`, and returns its image and mask paths."""
    directory = root / f"sequence.{index}"
    directory.mkdir()
    image_path = directory / "step0.camera.png"
    values = [
        {"instanceId": box_index, "labelName": "abc"[box_index % 3], "origin": box[:2], "dimension": box[2:]}
        for box_index, box in enumerate(boxes)
    ]
    annotation = {"@type": "type.unity.com/unity.solo.BoundingBox2DAnnotation", "values": values}
    size = [IMAGE_SIZE, IMAGE_SIZE]
    capture = {"id": "camera", "filename": image_path.name, "dimension": size, "annotations": [annotation]}
    (directory / "step0.frame_data.json").write_text(json.dumps({"step": 0, "captures": [capture]}, indent=2))
    return image_path, directory / "step0.camera.instance segmentation.png"


def write_dataset(root: Path, image_count: int, layout: str) -> None:
    """Writes a dataset of `image_count` images in the format `layout` into `root`."""
    if layout in ("replicator", "solo"):
        write_generator_output(root, image_count, layout)
        return
    rng = random.Random(0)
    (root / "images").mkdir()
    (root / "labels").mkdir()
    (root / "classes.txt").write_text("a\nb\nc\n")
    images = []
    annotations = []
    for index in range(image_count):
        path = root / f"images/{index}.jpg"
        if index % LINKS_PER_FILE:
            path.hardlink_to(root / f"images/{index - index % LINKS_PER_FILE}.jpg")
        else:
            Image.effect_noise((IMAGE_SIZE, IMAGE_SIZE), 50).save(path)
        boxes = [[rng.uniform(0.25, 0.5) for _ in range(4)] for _ in range(BOXES_PER_IMAGE)]
        if layout == "yolo":
            rows = [f"{rng.randrange(3)} " + " ".join(f"{value:.6f}" for value in box) for box in boxes]
            (root / f"labels/{index}.txt").write_text("\n".join(rows))
            continue
        images.append({"id": index, "file_name": path.name, "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        for box in boxes:
            polygon = [round(rng.uniform(0, IMAGE_SIZE), 2) for _ in range(20)]
            shape = {"bbox": [round(value * IMAGE_SIZE, 2) for value in box], "segmentation": [polygon]}
            annotations.append({"id": len(annotations), "image_id": index, "category_id": 0} | shape)
    if layout == "coco":
        content = {"images": images, "annotations": annotations, "categories": [{"id": 0, "name": "a"}]}
        (root / "labels/instances.json").write_text(json.dumps(content))


def measure_reading(root: Path) -> ResultRow:
    """Returns the CPU time of listing, reading and checking the dataset at `root`, and the peak memory."""
    spec = Read(read=[root])
    start_time = time.process_time()
    list_input_files(spec)
    list_end_time = time.process_time()
    dataset = read.build_dataset(spec, Context("data", None, DatasetStore(root)))
    read_end_time = time.process_time()
    for check in (
        provenance.count_images_and_boxes,
        provenance.check_provenance,
        label_health.compute_measures,
        label_health.check_labels,
    ):
        check("data", dataset)
    return {
        "image_count": len(dataset),
        "box_count": dataset.boxes.height,
        "list_seconds": list_end_time - start_time,
        "read_seconds": read_end_time - list_end_time,
        "check_seconds": time.process_time() - read_end_time,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def measure_generated_dataset(image_count: int, format_name: str) -> ResultRow:
    """Returns `measure_reading` of a temporary dataset of `image_count` images in the format `format_name`."""
    with tempfile.TemporaryDirectory() as directory:
        # A separate process writes the files, so that its memory does not count toward the peak.
        writer = multiprocessing.get_context("spawn").Process(
            target=write_dataset, args=(Path(directory), image_count, format_name)
        )
        writer.start()
        writer.join()
        return measure_reading(Path(directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--format", choices=["yolo", "coco", "replicator", "solo"], default="yolo")
    parser.add_argument("--photos", type=Path, help="read this dataset instead of a generated one")
    add_results_option(parser)
    options = parser.parse_args()
    if options.photos:
        row = {"option": f"--photos {options.photos}"} | measure_reading(options.photos)
    else:
        row = {"option": f"--format {options.format}"} | measure_generated_dataset(options.images, options.format)
    report_table("reading_times", [row], options.results, ["option", "image_count"])


if __name__ == "__main__":
    main()
