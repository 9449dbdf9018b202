"""Other trainers can load an export, and reading it back gives the original dataset."""

import csv
import json
import sys

import polars as pl
import pytest
from builders import run_command, run_study, write_tiny_study
from datasets.io import generators
from datasets.io.exports import CAT, DOG, export_coco, get_finding_locations, load_dataset, write_files, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from synthtrial.cli import main
from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.export import export_dataset

CLASSES = ["no", "01", 'ü: "a", #b', "unused"]
NAMES = ["a/rgb_0.png", "b/rgb_0.png", "b/RGB_0.jpg", "classes.jpg", "é 1.5.webp", "x_depth.png", "x.tif", "exif_6.jpg"]


def collect_contents(dataset):
    """Returns the pixels, the split and the boxes of each image, in a canonical order."""
    boxes = dataset.boxes.select("image_id", "class", pl.col(CXCYWH).round(7), "crowd").rows_by_key("image_id")
    rows = dataset.images.select("image_id", "path", "split").rows()
    return sorted((load_rgb(path).tobytes(), split, sorted(boxes.get(name, []))) for name, path, split in rows)


@st.composite
def generate_annotations(draw):
    """Draws the boxes of each image, in quarter pixels, and each image's split or None for all."""
    interval = st.lists(st.integers(0, 240), min_size=2, max_size=2, unique=True).map(sorted)
    box = st.builds(
        lambda name, xs, ys: (name, xs[0] / 4, ys[0] / 4, xs[1] / 4, ys[1] / 4),
        st.sampled_from(CLASSES[:3]),
        interval.filter(lambda xs: xs[1] > 8),
        interval,
    )
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, unique=True))
    split = st.sampled_from(["train", "val", "test"]) if draw(st.booleans()) else st.none()
    labels = {name: draw(st.lists(box, max_size=3, unique=True)) for name in names}
    return labels, [draw(split) for _ in names]


@pytest.mark.parametrize("layout", ["yolo", "coco"])
@settings(max_examples=25)
@given(generate_annotations())
def test_export_then_read_returns_the_same_images_and_boxes(tmp_path_factory, layout, case):
    labels, splits = case
    root = tmp_path_factory.mktemp("set")
    for name in labels:
        if name == "exif_6.jpg":
            write_image(root / "in" / name, (60, 80), orientation=6)
        else:
            write_image(root / "in" / name, (80, 60))
    source = load_dataset(write_files(root / "in", export_coco(labels)))
    source = Dataset(source.images.with_columns(split=pl.Series(splits, dtype=pl.String)), source.boxes)
    export_dataset(source, CLASSES, layout, root / "out")
    restored = load_dataset(root / "out")
    assert get_finding_locations(restored, "error") == []
    assert get_finding_locations(restored, "warning") == []
    if not source.splits:  # A `data.yaml` must assign them a split.
        restored = Dataset(restored.images.with_columns(split=None), restored.boxes)
    assert collect_contents(restored) == collect_contents(source)


def test_coco_keeps_ignored_regions_and_yolo_never_makes_objects_of_them(tmp_path):
    source = load_dataset(
        write_files(tmp_path / "in", generators.generate_kitti([[CAT, ("DontCare", 60, 0, 80, 20)], [DOG]]))
    )
    for layout in ("yolo", "coco"):
        export_dataset(source, ["cat", "dog"], layout, tmp_path / layout)
        assert load_dataset(tmp_path / layout).objects["class"].to_list() == ["cat", "dog"]
    loaded = COCO(tmp_path / "coco/annotations/instances_training.json")
    crowd_regions = loaded.loadAnns(loaded.getAnnIds(iscrowd=True))
    assert [region["category_id"] for region in crowd_regions] == [1, 2]


def test_an_export_that_fails_on_a_changed_image_leaves_no_file(tmp_path):
    source = load_dataset(write_files(tmp_path / "in", generators.generate_kitti([[CAT], [DOG]])))
    write_image(tmp_path / "in/training/image_2/000001.png", seed=1)
    with pytest.raises(UserError, match=r"000001\.png"):
        export_dataset(source, ["cat", "dog"], "yolo", tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


def test_a_failed_export_keeps_files_that_it_did_not_write(tmp_path, monkeypatch):
    source = load_dataset(write_files(tmp_path / "in", generators.generate_kitti([[CAT], [DOG]])))
    foreign_files = {"notes.md": "mine", "images/training/own.txt": "mine too", "metadata.csv": "also mine"}

    def write_foreign_files(path, sha256):
        write_files(tmp_path / "out", foreign_files)
        return path

    monkeypatch.setattr("synthtrial.datasets.export.require_unchanged", write_foreign_files)
    with pytest.raises(UserError, match=r"metadata\.csv"):
        export_dataset(source, ["cat", "dog"], "yolo", tmp_path / "out")
    remaining = {str(file.relative_to(tmp_path / "out")): file for file in (tmp_path / "out").rglob("*.*")}
    assert {name: file.read_text() for name, file in remaining.items()} == foreign_files
    assert not (tmp_path / "out/labels").exists()


@pytest.mark.parametrize("layout", ["yolo", "coco"])
def test_metadata_classes_and_file_names_survive_the_round_trip(tmp_path, layout):
    labels = {"-15.JPG": [("-15", *CAT[1:])], "=1+1.png": [("=A1", *DOG[1:])]}
    source = load_dataset(write_files(tmp_path / "in", dict.fromkeys(labels) | export_coco(labels)))
    metadata = {
        "angle": ["-15", "+1.5e-3"],
        "=note": ["=1+1", "'@quoted"],
        "^light.*$": ["-", "-2 to 3"],
        "image_path": ["old/x.jpg", "old/y.jpg"],
        "checksum": ["1f", "2e"],
    }
    source = Dataset(source.images.hstack(pl.DataFrame(metadata)), source.boxes)
    export_dataset(source, ["-15", "=A1"], layout, tmp_path / "out")
    with (tmp_path / "out/metadata.csv").open(newline="") as stream:
        written = list(csv.DictReader(stream))
    assert [row["angle"] for row in written] == ["-15", "+1.5e-3"]
    assert written[0]["'=note"] == "'=1+1"
    restored = load_dataset(tmp_path / "out", metadata=tmp_path / "out/metadata.csv")
    assert {name: restored.images[name].to_list() for name in metadata} == metadata
    assert restored.boxes["class"].to_list() == ["-15", "=A1"]
    assert [path.rpartition("/")[2] for path in restored.images["path"]] == list(labels)


ULTRALYTICS_LOADER = """
import json, sys
import synthtrial.detectors.yolo.offline
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.utils import check_det_dataset
data = check_det_dataset(sys.argv[1], autodownload=False)
labels = {key: build_yolo_dataset(get_cfg(), data[key], 2, data, mode="val").labels for key in ("train", "val", "test")}
counts = {key: [len(rows), sum(len(row["cls"]) for row in rows)] for key, rows in labels.items()}
print(json.dumps([data["names"], counts]))
"""


def test_the_command_writes_splits_that_ultralytics_and_pycocotools_load(tmp_path, capsys):
    datasets = {name: {"read": name} for name in ("first", "second", "held")}
    datasets["parts"] = {"split": "first", "fractions": {"train": 0.67, "test": 0.33}}
    write_tiny_study(tmp_path, datasets=datasets, classes=["no", "b", "a"])
    run_study(tmp_path, "datasets")
    results = tmp_path / "results/trial"
    dataset = Dataset.load(results / "datasets/parts")
    counts = {name: [len(dataset.get_split(name)), dataset.get_split(name).objects.height] for name in dataset.splits}

    def run_export(reference, layout, output_name):
        return main(["export", str(results), reference, "--format", layout, "--out", str(tmp_path / output_name)])

    assert run_export("parts", "yolo", "yolo") == 0
    environment = {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)}
    output = run_command(
        sys.executable, "-c", ULTRALYTICS_LOADER, tmp_path / "yolo/data.yaml", cwd="/", env=environment
    )
    class_names, loaded_counts = json.loads(output.splitlines()[-1])
    assert class_names == {"0": "no", "1": "b", "2": "a"}
    assert loaded_counts == counts | {"val": counts["train"]}

    assert run_export("parts", "coco", "coco") == 0
    for split, (image_count, box_count) in counts.items():
        coco = COCO(tmp_path / f"coco/annotations/instances_{split}.json")
        assert len(coco.imgs) == image_count
        assert len(coco.anns) == box_count
        assert all((tmp_path / "coco/images" / split / image["file_name"]).is_file() for image in coco.imgs.values())

    paths_before = sorted((tmp_path / "yolo").rglob("*"))
    capsys.readouterr()
    assert run_export("parts.test", "coco", "yolo") == 2
    assert str(tmp_path / "yolo") in capsys.readouterr().err
    assert sorted((tmp_path / "yolo").rglob("*")) == paths_before

    assert run_export("part", "coco", "new") == 2
    assert "'parts'" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
