"""Classes that differ only in letter case, and classes without a name."""

import json

import pytest
from datasets.io import exports, generators
from datasets.io.annotation_checks import (
    create_coco,
    get_error_text,
    get_finding_kinds,
    read_files,
)
from datasets.io.exports import load_dataset, write_files

from synthtrial.cli.init.classes import match_classes
from synthtrial.core.class_matching import match_class_names
from synthtrial.datasets.export import export_dataset

UNNAMED = create_coco({"bbox": [8, 6, 9, 9]}, {"category_id": 2, "bbox": [1, 2, 3, 4]}, names=(None, "dog"))


def read_labels(root, writer, names, **options):
    boxes = [(name, 8 + index, 6, 40, 36) for index, name in enumerate(names)]
    return load_dataset(write_files(root, {"images/a.jpg": None} | writer({"a.jpg": boxes})), **options)


def get_classes(dataset):
    assert get_error_text(dataset) == ""
    return dataset.boxes["class"].to_list()


@pytest.mark.parametrize("writer", [exports.export_yolo, exports.export_coco, exports.export_cvat])
def test_class_list_distinguishes_letter_case(tmp_path, writer):
    assert get_classes(read_labels(tmp_path, writer, ["King", "king"])) == ["King", "king"]


@pytest.mark.parametrize(
    "writer", [generators.generate_solo, generators.generate_datadreamer, generators.generate_label_studio]
)
def test_label_config_distinguishes_letter_case(tmp_path, writer):
    frames = [[("King", 8, 6, 40, 36)], [("king", 8, 6, 40, 36)]]
    assert get_classes(load_dataset(write_files(tmp_path, writer(frames)))) == ["King", "king"]


@pytest.mark.parametrize("writer", exports.WRITERS)
def test_single_letters_are_distinct_in_every_format(tmp_path, writer):
    assert get_classes(read_labels(tmp_path, writer, ["K", "k"])) == ["K", "k"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["King", "King"]),
        ({"classes": ("KING",)}, ["KING", "KING"]),
        ({"class_map": {"KING": "piece"}}, ["piece", "piece"]),
        ({"classes": ("king", "King")}, ["King", "king"]),
        ({"class_map": {"King": "white", "king": "black"}}, ["white", "black"]),
    ],
)
def test_undeclared_spellings_merge_unless_the_study_distinguishes_them(tmp_path, options, expected):
    assert get_classes(read_labels(tmp_path, exports.export_voc, ["King", "king"], **options)) == expected


def test_merged_spellings_are_reported(tmp_path):
    assert get_finding_kinds(read_labels(tmp_path, exports.export_voc, ["King", "king"]), "warning") == [
        "merged_classes"
    ]


@pytest.mark.parametrize(
    ("class_map", "expected"),
    [
        ({"K": "white"}, ["white", "k", "Pawn"]),
        ({"K": None, "pawn": "P"}, ["k", "P"]),
        ({"K": "k"}, ["k", "k", "Pawn"]),
        ({"K": "k", "k": "K"}, ["k", "K", "Pawn"]),
    ],
)
def test_class_map_key_selects_one_declared_case(tmp_path, class_map, expected):
    assert get_classes(read_labels(tmp_path, exports.export_yolo, ["K", "k", "Pawn"], class_map=class_map)) == expected


def test_study_with_one_case_does_not_absorb_the_other(tmp_path):
    dataset = read_labels(tmp_path, exports.export_coco, ["King", "king"], classes=("king",))
    assert get_finding_kinds(dataset) == ["unknown_class"]


def test_class_lists_that_swap_cases_conflict(tmp_path):
    files = {"a.txt": exports.YOLO_ROW, "classes.txt": "K\nk", "data.yaml": "names: [k, K]"}
    assert get_finding_kinds(read_files(tmp_path, files)) == ["conflicting_names"]


@pytest.mark.parametrize("layout", ["yolo", "coco"])
def test_export_and_reimport_retain_letter_case(tmp_path, layout):
    export_dataset(
        read_labels(tmp_path / "source", exports.export_yolo, ["King", "king"]),
        ["king", "King"],
        layout,
        tmp_path / "out",
    )
    assert get_classes(load_dataset(tmp_path / "out")) == ["King", "king"]


def test_init_does_not_match_across_declared_cases(tmp_path):
    synthetic = read_labels(tmp_path / "synthetic", exports.export_yolo, ["K", "k", "PAWN"])
    real = read_labels(tmp_path / "real", exports.export_yolo, ["K", "pawn"])
    assert match_classes(synthetic, real, {}).class_map == {"k": None, "PAWN": "pawn"}


def test_names_match_in_any_case_unless_a_list_has_both():
    assert match_class_names(["K", "k", "CAT", "q"], ["k", "cat", "Q", "q"]) == {"k": "k", "CAT": "cat", "q": "q"}


@pytest.mark.parametrize(
    "files",
    [
        UNNAMED,
        create_coco({"bbox": [8, 6, 9, 9]}, names=(" ",)),
        create_coco({"bbox": [8, 6, 9, 9]}, names=(float("nan"),)),
        {"a.txt": "1 .5 .5 .1 .1", "notes.json": {"categories": [{"id": 1, "name": None}]}},
        {"a.txt": "1 .5 .5 .1 .1", "data.yaml": "names:\n  0: cat\n  1:\n"},
        {"annotations.json": {"a.jpg": {"labels": [1], "boxes": [[1, 2, 3, 4]]}, "class_names": ["cat", None]}},
        {
            "step0.frame_data.json": {
                "captures": [
                    {
                        "filename": "a.jpg",
                        "annotations": [{"values": [{"labelId": 1, "origin": [1, 2], "dimension": [3, 4]}]}],
                    }
                ]
            }
        },
    ],
    ids=["coco null", "coco blank", "coco nan", "notes.json", "data.yaml", "datadreamer", "unity"],
)
def test_class_without_a_name_must_be_mapped(tmp_path, files):
    assert get_finding_kinds(read_files(tmp_path, files)) == ["unnamed_class"]
    assert get_classes(read_files(tmp_path, files, class_map={"1": "cat"}))[0] == "cat"


def test_unnamed_category_is_not_the_study_class_that_equals_the_id(tmp_path):
    assert get_finding_kinds(read_files(tmp_path, UNNAMED, classes=("1", "dog"))) == ["unnamed_class"]


def test_unused_unnamed_category_is_no_class(tmp_path):
    dataset = read_files(tmp_path, create_coco({"category_id": 2, "bbox": [1, 2, 3, 4]}, names=(None, "dog")))
    assert get_classes(dataset) == ["dog"]
    assert json.loads(dataset.images["categories"][0]) == {"1": None, "2": "dog"}


@pytest.mark.parametrize(
    ("class_map", "expected"), [({"*": "part"}, ["part"]), ({"": "part"}, ["part"]), ({}, []), ({"*": None}, [])]
)
def test_blank_class_is_read_only_if_class_map_names_it(tmp_path, class_map, expected):
    dataset = load_dataset(write_files(tmp_path, generators.generate_ndds([[("", 8, 6, 40, 36)]])), class_map=class_map)
    assert dataset.boxes["class"].to_list() == expected
    assert get_finding_kinds(dataset) == ([] if expected else ["bad_row"])
