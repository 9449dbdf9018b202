"""Names that are data: they are hashed into run keys, seed random generators, or are stored.

Each expected value is what release 0.2.0 gives. A rename that changes one would retrain every stored run, draw other
images, or lose a field of stored results, and none of these would raise an error.
"""

import json
from typing import get_args

import numpy as np
import polars as pl
import pytest
from builders import TINY_YOLO, build_labeled_dataset, create_context, read_dataset, write_yolo
from PIL import Image

from synthtrial.core.files import compute_short_digest
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import repair, transform
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.derivations import Effect, Transform
from synthtrial.study.repairs import FACTORS, Repair

YOLO = {"type": "ultralytics", "model": "yolov8n.yaml"}
LIGHT_RCNN = {"type": "faster_rcnn", "backbone": "resnet18", "weights": "random"}
STAGES = [{"train": "second", "steps": 5}, {"train": "first", "epochs": 3, "lr_scale": 0.1, "freeze": "backbone"}]
PLAIN = {"train": "first"}
STUDIES = {
    "mix": (YOLO, {"mix": {"first": 0.25, "second": 0.75}}),
    "union": (YOLO, {"train": ["first", "second"]}),
    "stages": (YOLO, {"stages": STAGES}),
    "validation": (YOLO | {"checkpoint": "best", "iou": 0.6}, PLAIN),
    "yolo settings": (TINY_YOLO | {"optimizer": "SGD", "mosaic": 0.5, "close_mosaic": 3}, PLAIN),
    "light faster_rcnn": (LIGHT_RCNN | {"steps": 7, "lr0": 0.002}, {"stages": STAGES}),
    "command": ({"type": "command", "run": "sh train.sh {train} {images} {out}"}, PLAIN),
    "transformers": ({"type": "transformers", "model": "./network"}, PLAIN),
}
EXPECTED_KEYS = {
    "mix": ["21e0a5a5de6ffdda4d51", "226aa951b00928030993"],
    "union": ["1c66db66c17553e9613f", "226aa951b00928030993"],
    "stages": ["ed488e00948366619690", "6eda8abd8608cccfb1fd", "226aa951b00928030993"],
    "validation": ["3812290a72fdbd5549f1", "5a11606d7fa47c66d421"],
    "light faster_rcnn": ["01bd316e6da2063491b4", "c3083633bdaa5f401bbb", "ba82b387b12ca23c00eb"],
    "command": ["97b9aca0c868f6e78fc8", "d0dc094412f3fc2df1c7"],
    "transformers": ["09496e48a4a192f58f53", "d0dc094412f3fc2df1c7"],
    "yolo settings": ["86da606f9520af75cc5f", "226aa951b00928030993"],
}
EXPECTED_SEEDS = {
    "transform": "2cdd333de5008a56253a",
    "size": "5d1330e91a0950d8f087",
    "colour": "b7af306e2b674b297fb4",
    "detail": "d61157135c5d16021909",
    "background": "396e752239ed957a7e7a",
    "layout": "94efaa83aed021edf812",
    "boxes": "6e7f3f7d44ba90926ee1",
    "classes": "4ab0607a984b4cdc8cea",
}
EXPECTED_SELECTIONS = {
    "first": [1, 2, 5, 8, 10, 11],
    "fewer": [0, 1, 2, 8, 9, 10],
}


@pytest.mark.parametrize("name", STUDIES)
def test_run_keys_and_prediction_keys_are_unchanged(planned, tmp_path, name):
    (tmp_path / "train.sh").write_text("true\n")
    (tmp_path / "network").mkdir()
    (tmp_path / "network" / "config.json").write_text('{"model_type": "detr", "num_queries": 100}')
    datasets = {
        dataset_name: build_labeled_dataset(
            [[("a", 0.5, 0.5, 0.25, 0.25)], [("b", 0.25, 0.25, 0.5, 0.5)]] * (index + 1)
        )
        for index, dataset_name in enumerate(["first", "val", "held"])
    }
    second = build_labeled_dataset([[("b", 0.5, 0.5, 0.125, 0.25)]], sha256=["0" * 64])
    datasets["second"] = Dataset(
        *(table.with_columns(image_id=pl.lit("e/0")) for table in (second.images, second.boxes))
    )
    detector, regime = STUDIES[name]
    validation = {"validation": "val"} if name == "validation" else {}
    _, plan = planned(detector, {"one": regime}, datasets, **validation)
    (run,) = plan.runs
    actual = [*run.stages, run.detections["held"]]
    assert actual == EXPECTED_KEYS[name]


def read_uncompressed_dataset(directory, seed, size):
    """Returns a dataset of PPM files, whose bytes and so whose SHA-256 depend on no encoder."""
    write_yolo(directory, 8, seed, size=size)
    for index, path in enumerate(sorted(directory.glob("images/*.png"))):
        pixels = np.random.default_rng([seed, index]).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(pixels).save(path.with_suffix(".ppm"))
        path.unlink()
    return read_dataset(directory, "ab")


@pytest.mark.parametrize("name", ["transform", *FACTORS])
def test_effects_and_repairs_seed_their_generators_as_before(tmp_path, monkeypatch, name):
    synthetic = read_uncompressed_dataset(tmp_path / "synthetic", 0, (96, 64))
    real = read_uncompressed_dataset(tmp_path / "real", 1, (80, 64))
    context = create_context(tmp_path, synthetic=synthetic, real=real)
    seeds = set()
    create_generator = np.random.default_rng

    def record_seed(seed):
        seeds.add(str(seed))
        return create_generator(seed)

    monkeypatch.setattr(np.random, "default_rng", record_seed)
    if name == "transform":
        transform.build_dataset(Transform(transform="synthetic", effects=list(get_args(Effect))), context)
    else:
        repair.build_dataset(Repair(repair="synthetic", toward="real", factors=[name], imgsz=64), context)
    assert len(seeds) >= len(synthetic)
    assert compute_short_digest(sorted(seeds)) == EXPECTED_SEEDS[name]


@pytest.mark.parametrize("name", ["first", "fewer"])
def test_the_selections_of_experiments_take_the_same_images(tmp_path, name):
    library = DatasetStore(tmp_path, {"pool": build_labeled_dataset([[("a", 0.5, 0.5, 0.25, 0.25)]] * 12)})
    image_ids = library[f"pool|{json.dumps([name, 6, 3])}"].images["image_id"]
    actual = [int(image_id.removeprefix("d/")) for image_id in image_ids]
    assert actual == EXPECTED_SELECTIONS[name]
