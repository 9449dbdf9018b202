"""Directory layouts are recognized, and every file that is read is among the tracked input files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from datasets.io.exports import (
    CAT,
    CAT_ROW,
    DOG,
    YOLO_ROW,
    build_coco_json,
    build_voc_xml,
    export_csv,
    export_cvat,
    get_box_rows,
    get_finding_locations,
    load_dataset,
    write_files,
)

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.input_files import list_input_files
from synthtrial.study.reading import Read

LABELS = {"a.jpg": [CAT]}
COCO_A = json.dumps(build_coco_json(LABELS))
COCO_EMPTY = json.dumps(build_coco_json({"a.jpg": []}))
ULTRALYTICS = {
    "ds/images/train/a.jpg": None,
    "ds/images/val/a.jpg": None,
    "ds/labels/train/a.txt": YOLO_ROW,
    "ds/labels/val/a.txt": "",
    "ds/data.yaml": "path: C:\\old\\ds\ntrain: images\\train\nval: /home/x/ds/images/val\nnames:\n  0: cat\n",
}
ROBOFLOW = {
    "ds/train/images/a.jpg": None,
    "ds/valid/images/a.jpg": None,
    "ds/train/labels/a.txt": YOLO_ROW,
    "ds/valid/labels/a.txt": "",
    "ds/data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat]",
    "ds/README.dataset.txt": "License: CC BY 4.0",
    "train/images/unrelated.jpg": None,
}
VOC = {
    "ds/JPEGImages/a.jpg": None,
    "ds/JPEGImages/b.jpg": None,
    "ds/SegmentationClass/a.png": None,
    "ds/Annotations/a.xml": build_voc_xml("stale.jpg", [CAT]),
    "ds/Annotations/b.xml": build_voc_xml("a.jpg", []),
    "ds/ImageSets/Main/train.txt": "a\n",
    "ds/ImageSets/Main/val.txt": "b\n",
    "ds/ImageSets/Main/trainval.txt": "a\nb\n",
    "ds/ImageSets/Main/cat_train.txt": "a 1\n",
    "ds/ImageSets/Segmentation/val.txt": "a\n",
}
COCO = {
    "ds/train2017/a.jpg": None,
    "ds/val2017/a.jpg": None,
    "ds/annotations/instances_train2017.json": COCO_A,
    "ds/annotations/instances_val2017.json": COCO_EMPTY,
}
DARKNET = {
    "ds/obj_train_data/a.jpg": None,
    "ds/obj_train_data/a.txt": YOLO_ROW,
    "ds/obj.names": "cat\n",
    "ds/train.txt": "data/obj_train_data/a.jpg\n",
}
LISTS = {
    "ds/images/a.jpg": None,
    "ds/images/b.jpg": None,
    "ds/labels/a.txt": YOLO_ROW,
    "ds/labels/b.txt": "",
    "ds/labels/classes.txt": "cat\n",
    "ds/fit.txt": "./images/a.jpg\n",
    "ds/held.txt": "D:\\x\\images\\b.jpg\n",
    "ds/data.yaml": "train: fit.txt\nval: held.txt\nnames: [cat]",
}
TRAIN_VAL = [("train", 1), ("val", 0)]
# The files, the path that is read, and each image's split and number of boxes.
LAYOUTS = [
    *((ULTRALYTICS, path, TRAIN_VAL) for path in ("ds", "ds/data.yaml", "ds/images", "ds/labels")),
    *((ULTRALYTICS, path, [("train", 1)]) for path in ("ds/images/train", "ds/labels/train", "ds/images/train/a.jpg")),
    *((ROBOFLOW, path, [("train", 1), ("valid", 0)]) for path in ("ds", "ds/data.yaml")),
    *((ROBOFLOW, path, [("train", 1)]) for path in ("ds/train", "ds/train/images")),
    (VOC, "ds", TRAIN_VAL),
    (VOC, "ds/ImageSets/Main/train.txt", [("train", 1)]),
    (VOC, "ds/JPEGImages", [(None, 1), (None, 0)]),
    *((COCO, path, [("train2017", 1), ("val2017", 0)]) for path in ("ds", "ds/annotations")),
    *((COCO, path, [("train2017", 1)]) for path in ("ds/train2017", "ds/annotations/instances_train2017.json")),
    *((DARKNET, path, [("train", 1)]) for path in ("ds", "ds/train.txt")),
    *((LISTS, path, TRAIN_VAL) for path in ("ds", "ds/data.yaml")),
    (LISTS, "ds/fit.txt", [(None, 1)]),
    (ULTRALYTICS | {"cfg/data.yaml": "path: ../ds\ntrain: images/train\nnames: [cat]"}, "cfg", [("train", 1)]),
    ({"images/x/y/a.jpg": None, "labels/x/y/a.txt": YOLO_ROW, "classes.txt": "cat"}, "images/x/y", [(None, 1)]),
    ({"coco/pics/a.jpg": None, "coco/b.json": COCO_A, "other/a.jpg": None}, "coco/b.json", [(None, 1)]),
    (
        {"photos/a.jpg": None, "photos/b.json": COCO_A, "coco/a.jpg": None, "coco/b.json": COCO_EMPTY},
        "photos",
        [(None, 1)],
    ),
    ({"ds/images/a.jpg": None, "ds/annotations.xml": export_cvat(LABELS)["annotations.xml"]}, "ds/images", [(None, 1)]),
    (
        {"ds/train_images/a.jpg": None, "ds/train_labels/a.xml": build_voc_xml("", [CAT])},
        "ds/train_images",
        [("train", 1)],
    ),
    ({"ds/pics/a.jpg": None, "ds/boxes/a.xml": build_voc_xml("", [CAT])}, "ds", [(None, 1)]),
    (
        {
            "ds/a.jpg": None,
            "ds/a.xml": build_voc_xml("", [CAT]),
            "ds/out/.synthtrial-results": "",
            "ds/out/b.jpg": None,
            "ds/.snakemake/c.jpg": None,
        },
        "ds",
        [(None, 1)],
    ),
]
# An audit hook cannot be removed, so it records only while this list is not empty.
opened_paths = []
sys.addaudithook(lambda event, arguments: opened_paths and event == "open" and opened_paths.append(arguments[0]))


@pytest.mark.parametrize(("files", "path", "expected"), LAYOUTS, ids=[path for _, path, _ in LAYOUTS])
def test_layouts_are_recognized_and_their_files_are_tracked(tmp_path, files, path, expected):
    write_files(tmp_path, files)
    opened_paths[:] = ["recording"]
    try:
        input_files = list_input_files(Read(read=tmp_path / path))
        assert not [name for name in opened_paths if str(name).endswith((".jpg", ".png"))]
        dataset = load_dataset(tmp_path / path, classes=("cat",))
        read_files = {Path(name) for name in opened_paths if str(name).startswith(str(tmp_path))}
    finally:
        opened_paths.clear()
    assert get_finding_locations(dataset, "error") == []
    assert get_finding_locations(dataset, "warning") == []
    boxes = dataset.boxes["image_id"].to_list()
    assert [(split, boxes.count(name)) for name, split in dataset.images.select("image_id", "split").rows()] == expected
    assert get_box_rows(dataset) == [CAT_ROW]
    assert read_files
    assert read_files <= set(input_files)


def test_listing_input_files_sees_new_files_and_tolerates_corrupt_ones(tmp_path):
    spec = Read(read=tmp_path / "ds/images/train", metadata=tmp_path / "m.csv", exclude=tmp_path / "x.csv")
    assert {tmp_path / "m.csv", tmp_path / "x.csv"} <= set(list_input_files(spec))
    write_files(tmp_path, ULTRALYTICS)
    assert {tmp_path / "ds/labels/train/a.txt", tmp_path / "ds/data.yaml"} <= set(list_input_files(spec))
    for name in ("b.yaml", "b.json", "b.xml", "b.csv", "b.txt", "b.zip"):
        (tmp_path / name).write_bytes(b"\xff[{: \0")
        assert tmp_path / name in list_input_files(Read(read=tmp_path / name))


def test_listing_input_files_imports_no_heavy_library():
    code = "import sys, synthtrial.datasets.io.input_files; print({'polars', 'numpy', 'PIL', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_links_are_followed_once(tmp_path):
    write_files(tmp_path, {"store/a.jpg": None, "ds/labels/a.txt": YOLO_ROW, "ds/classes.txt": "cat"})
    (tmp_path / "ds/images").symlink_to(tmp_path / "store")
    (tmp_path / "ds/itself").symlink_to(tmp_path / "ds/itself")
    (tmp_path / "ds/labels/loop").symlink_to(tmp_path / "ds")
    assert get_box_rows(load_dataset(tmp_path / "ds")) == [CAT_ROW]


@pytest.mark.parametrize(
    ("files", "expected_kinds"),
    [
        (ROBOFLOW | {"ds/train/labels/b.txt": YOLO_ROW, "ds/valid/images/b.jpg": None}, ["missing_image"]),
        (ROBOFLOW | {"ds/test/images/b.jpg": None}, ["no_labels"]),
        (ROBOFLOW | {f"ds/train/images/{number}.jpg": None for number in range(11)}, ["no_labels"]),
        (ROBOFLOW | {"ds/train/images/a.png": None}, ["ambiguous_image"]),
        (ROBOFLOW | {"ds/train/labels/classes.txt": "dog"}, ["conflicting_names"]),
        (ROBOFLOW | {"ds/train/labels/a.xml": build_voc_xml("a.jpg", [DOG])}, ["conflicting_labels"]),
        (ROBOFLOW | {"ds/train/labels/a.xml": build_voc_xml("a.jpg", [CAT])}, []),
        (VOC | {"ds/ImageSets/Main/val.txt": "a\nb\nc\n"}, ["missing_image", "several_splits"]),
        ({"ds/images/a.jpg": None, "ds/data.yaml": "names: [cat]"}, ["no_labels"]),
        ({"ds/a.jpg": None, "ds/export.json": '[{"image": "a.jpg"}]'}, ["no_labels"]),
        ({"ds/a.jpg": None, "ds/boxes.csv": export_csv({})["boxes.csv"]}, ["no_labels"]),
        (
            {"ds/train/a.jpg": None, "ds/b.csv": export_csv({"test/a.jpg": [CAT]})["boxes.csv"]},
            ["missing_image", "no_labels"],
        ),
        ({"ds/a.jpg": None, "ds/README.txt": "Walls", "ds/todo.txt": ""}, []),
    ],
)
def test_ambiguous_layouts_are_errors(tmp_path, files, expected_kinds):
    dataset = load_dataset(write_files(tmp_path, files) / "ds")
    assert [kind for kind, *_ in get_finding_locations(dataset, "error")] == expected_kinds


def test_options_resolve_ambiguous_layouts(tmp_path):
    extra = {"ds/train/labels/a.xml": build_voc_xml("a.jpg", [DOG]), "ds/train/classes.txt": "x", "ds/test/b.jpg": None}
    dataset = load_dataset(
        write_files(tmp_path, ROBOFLOW | extra) / "ds", format="yolo", names=["cat"], accept="no_labels"
    )
    assert get_finding_locations(dataset, "error") == []
    assert len(dataset) == 3
    assert get_box_rows(dataset) == [CAT_ROW]


def test_an_image_without_a_label_file_is_retained(tmp_path):
    dataset = load_dataset(write_files(tmp_path, ROBOFLOW | {"ds/train/images/b.jpg": None}) / "ds")
    assert get_finding_locations(dataset, "warning") == [("no_annotation", "b.jpg", None)]
    assert dataset.images["categories"].to_list() == ['{"0": "cat"}'] * 3


def test_a_file_name_that_is_not_utf8_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"caf.*UTF-8"):
        load_dataset(write_files(tmp_path / "odd", {"caf\udce9.jpg": "x"}))
    (tmp_path / "odd/caf\udce9.jpg").unlink()  # Tools that list the temporary directory may fail on it.


@pytest.mark.parametrize(("name", "expected_cause"), [("missing", "no such file"), ("empty", "no images")])
def test_a_missing_or_empty_directory_is_rejected(tmp_path, name, expected_cause):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=f"/{name}: .*{expected_cause}"):
        load_dataset(tmp_path / name)
