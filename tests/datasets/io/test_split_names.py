"""Splits that directories, files and tables define are kept apart, and other names define no splits."""

import json
import shutil

import polars as pl
import pytest
from datasets.io.exports import (
    CAT,
    YOLO_ROW,
    build_coco_json,
    build_voc_xml,
    get_finding_locations,
    load_dataset,
    write_files,
)

from synthtrial.audit.standalone import audit_paths
from synthtrial.core.results import Results
from synthtrial.core.tables import read_table
from synthtrial.datasets.io.split_names import get_split_roles
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read


def get_roles(dataset):
    """Returns the role of each image, in the order of their paths."""
    roles = get_split_roles(dataset.splits)
    return [roles.get(split) for split in dataset.images.sort("path")["split"]]


def write_directories(root, names, class_name="cat"):
    """Writes one labeled image into each directory of `names`. Its stem is the directory's index."""
    files = {"classes.txt": class_name}
    for index, name in enumerate(names):
        files |= {f"{name}/{index}.jpg": None, f"{name}/{index}.txt": YOLO_ROW}
    return write_files(root / "ds", files)


def get_splits_by_stem(dataset):
    return dataset.images.sort(pl.col("path").str.extract("([^/]*)$"))["split"].to_list()


def get_roles_by_stem(dataset):
    roles = get_split_roles(dataset.splits)
    return [roles.get(split) for split in get_splits_by_stem(dataset)]


@pytest.mark.parametrize(
    "names",
    [
        "trains vals",
        "trains tests",
        "train2017 val2017",
        "training_set validation_set",
        "TrainImages ValImages",
        "trainset testset",
        "trainingData testingData",
        "train_images val_images",
        "train eval",
        "train dev",
        "Train Hold-Out",
        "train heldout",
        "train evaluation",
        "trn tst",
        "01_Train 02_Testing",
        "WasteTrain WasteTest",
        "wastetrain wastetest",
        "waste_train_v2 waste_val_v2",
        "VisDrone2019-DET-train VisDrone2019-DET-test-dev",
        "trainA testA",
        "train2014 minival2014",
        "entraînement validation",
        "训练集 测试集",
        "trains/day vals/day",
        "train/test_tube val/train_station",
        "trains/test_01 holdout/train_01",
    ],
)
def test_sibling_directories_are_a_training_and_an_evaluation_split(tmp_path, names):
    dataset = load_dataset(write_directories(tmp_path, names.split()))
    training_role, evaluation_role = get_roles_by_stem(dataset)
    assert training_role == "train"
    assert evaluation_role in ("validation", "test")
    assert get_finding_locations(dataset, "error") == []
    assert get_finding_locations(dataset, "warning") == []


@pytest.mark.parametrize("names", ["train dev eval", "train eval test", "train val holdout", "trains vals tests"])
def test_three_splits_have_three_roles(tmp_path, names):
    dataset = load_dataset(write_directories(tmp_path, names.split()))
    assert get_roles_by_stem(dataset) == ["train", "validation", "test"]


@pytest.mark.parametrize(
    ("names", "class_name"),
    [
        ("trainA trainB", "cat"),
        ("valves pipes", "cat"),
        ("contest latest constraint", "cat"),
        ("trains cars", "cat"),
        ("dev prod", "cat"),
        ("test_tube beaker", "Test Tube"),
    ],
)
def test_other_names_are_no_splits(tmp_path, names, class_name):
    assert load_dataset(write_directories(tmp_path, names.split(), class_name)).splits == []


@pytest.mark.parametrize(("names", "expected"), [(["train", "bus"], []), (["train"], ["train"])])
def test_a_directory_called_train_is_a_class_only_beside_another_class(tmp_path, names, expected):
    files = {f"{name}/1.xml": build_voc_xml("1.jpg", [(name, *CAT[1:])]) for name in names}
    files |= {f"{name}/1.jpg": None for name in names}
    assert load_dataset(write_files(tmp_path / "ds", files)).splits == expected


def test_a_class_called_train_stays_in_the_split_above_it(tmp_path):
    root = write_directories(tmp_path, ["train/train", "train/bus", "val/train", "val/bus"], "train")
    assert get_splits_by_stem(load_dataset(root)) == ["train", "train", "val", "val"]


FLAT = {"a.jpg": None, "a.xml": build_voc_xml("a.jpg", [CAT]), "b.jpg": None, "b.xml": build_voc_xml("b.jpg", [CAT])}
IMAGES = {"images/a.jpg": None, "images/b.jpg": None}
COCO_A = json.dumps(build_coco_json({"a.jpg": [CAT]}))
COCO_B = json.dumps(build_coco_json({"b.jpg": [CAT]}))
BOXES = "filename,class,xmin,ymin,xmax,ymax,split\na.jpg,cat,8,6,40,36,train\nb.jpg,cat,8,6,40,36,holdout\n"


@pytest.mark.parametrize(
    "files",
    [
        FLAT | {"train.txt": "a.jpg", "dev.txt": "b.jpg"},
        FLAT | {"train_files.txt": "a", "test_files.txt": "b"},
        FLAT | {"trainlist.txt": "a.jpg", "vallist.txt": "b.jpg"},
        FLAT | {"train.csv": "filename\na.jpg", "test.csv": "filename\nb.jpg"},
        FLAT | {"splits.csv": "filename;Split\na.jpg;Training\nb.jpg;Eval"},
        FLAT | {"splits.json": '{"train": ["a.jpg"], "val": ["b.jpg"]}'},
        IMAGES | {"annotations/instances_train.json": COCO_A, "annotations/instances_eval.json": COCO_B},
        IMAGES | {"waste_train_v2.json": COCO_A, "waste_dev_v2.json": COCO_B},
        IMAGES | {"boxes.csv": BOXES},
        {f"{stem}.{suffix}": text for stem in ("train_01", "val_01") for suffix, text in (("jpg", None), ("txt", ""))},
        {"TrainImages/1.jpg": None, "ValImages/1.jpg": None, "TrainLabels/1.txt": "", "ValLabels/1.txt": ""},
    ],
    ids=lambda files: list(files)[-1],
)
def test_files_and_tables_assign_splits(tmp_path, files):
    dataset = load_dataset(write_files(tmp_path / "ds", files))
    assert get_roles(dataset) in (["train", "validation"], ["train", "test"])
    assert get_finding_locations(dataset, "error") == []
    assert get_finding_locations(dataset, "warning") == []


def test_a_metadata_column_assigns_splits_where_nothing_else_does(tmp_path):
    write_files(tmp_path, {"meta.csv": "filename,split\na.jpg,train\nb.jpg,test"})
    dataset = load_dataset(write_files(tmp_path / "ds", FLAT), metadata=tmp_path / "meta.csv")
    assert dataset.images["split", "metadata_split"].rows() == [("train", "train"), ("test", "test")]


def test_a_table_may_name_only_the_evaluation_split(tmp_path):
    dataset = load_dataset(write_files(tmp_path / "ds", FLAT | {"splits.csv": "filename,split\na.jpg,fit\nb.jpg,test"}))
    assert dataset.images["split"].to_list() == [None, "test"]


def test_an_image_in_a_training_and_an_evaluation_list_is_an_error(tmp_path):
    dataset = load_dataset(write_files(tmp_path / "ds", FLAT | {"train.txt": "a.jpg\nb.jpg", "dev.txt": "b.jpg"}))
    assert get_finding_locations(dataset, "error") == [("several_splits", "b.jpg", None)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (FLAT | {"train_0.txt": "a", "val_0.txt": "b", "train_1.txt": "b", "val_1.txt": "a"}, []),
        (FLAT | {"train.txt": "a", "val.txt": "b", "eval.txt": "b"}, ["train", "val"]),
        (IMAGES | {"eval.json": json.dumps(build_coco_json({"a.jpg": [CAT], "b.jpg": [CAT]}))}, []),
        ({"train_1.jpg": None, "train_1.txt": "", "car_1.jpg": None, "car_1.txt": ""}, []),
    ],
)
def test_folds_repeated_lists_and_lone_names_add_no_split(tmp_path, files, expected):
    dataset = load_dataset(write_files(tmp_path / "ds", files))
    assert dataset.splits == expected
    assert get_finding_locations(dataset, "error") == []


@pytest.mark.parametrize("path", ["", "data.yaml"])
@pytest.mark.parametrize("name", ["dev", "TestImages", "train_subset"])
def test_the_keys_of_data_yaml_override_unconventional_names(tmp_path, name, path):
    root = write_directories(tmp_path, ["trains", name])
    (root / "data.yaml").write_text(f"train: trains\nval: {name}\nnames: [cat]")
    assert get_splits_by_stem(load_dataset(root / path)) == ["train", "val"]


@pytest.mark.parametrize("names", [("trains", "vals"), ("TrainSet", "holdout")])
def test_the_audit_finds_a_leak_between_inferred_splits(tmp_path, names):
    root = write_directories(tmp_path, names)
    paths = [root / names[0] / "0.jpg", root / names[1] / "1.jpg"]
    shutil.copyfile(*paths)
    assert audit_paths(Read(read=root), None, Results(tmp_path / "out"), 1, 64, Leakage()) == 1
    leaks = read_table(tmp_path / "out/audit/leaks.parquet")
    assert leaks["train_path", "eval_path"].rows() == [tuple(map(str, paths))]
