"""Ambiguous input is either resolved by the rest of the data, or rejected with an error that names the cause."""

import numpy as np
import pytest
from datasets.io.annotation_checks import get_error_text, get_finding_kinds
from datasets.io.exports import (
    CAT,
    CAT_ROW,
    YOLO_ROW,
    export_coco,
    export_csv,
    export_labelme,
    export_voc,
    export_yolo,
    get_box_rows,
    get_finding_locations,
    load_dataset,
    write_files,
    write_image,
)
from PIL import Image

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.datasets.context import Context
from synthtrial.datasets.io.metadata import normalize_spellings
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose
from synthtrial.study.reading import Read

XYXY_HEADER = "filename;class;xmin;ymin;xmax;ymax"
XYWH_HEADER = "filename;class;xmin;ymin;w;h"


def read_large_image(root, header, *boxes):
    write_image(root / "a.png", (2000, 1500))
    rows = [f"a.png;cat;{box}" for box in boxes]
    return load_dataset(write_files(root, {"boxes.csv": "\n".join([header, *rows])}))


def read_extra_columns(root, header, cells):
    table = f"file,xmin,ymin,xmax,ymax,{header}\na.jpg,8,6,40,36,{cells}"
    return load_dataset(write_files(root, {"a.jpg": None, "b.csv": table}))


def write_dataset_with_variants(root, variant_prefix):
    """Writes three labeled images, and for each an unlabeled image whose path begins with `variant_prefix`."""
    files = {}
    for index in range(3):
        files[f"images/{index}.jpg"] = None
        files[f"labels/{index}.txt"] = YOLO_ROW
        files[f"{variant_prefix}{index}.png"] = None
    return write_files(root / "ds", files)


@pytest.mark.parametrize(
    ("header", "boxes", "expected_left"),
    [
        (XYWH_HEADER, ["1,234;10;50;50", "1,100.5;10;50;50"], 1234),
        (XYWH_HEADER, ["1,234;10;50;50", "100.5;10;50;50"], 1234),
        (XYWH_HEADER, ["1.234;10;50;50", "100,5;10;50;50"], 1234),
        (XYWH_HEADER, ["1.234;10;50;50", "1.100,5;10;50;50"], 1234),
        (XYWH_HEADER, ["1 234;10;50;50", "1'100;10;50;50"], 1234),
        (f"{XYWH_HEADER};image_width;image_height", ["1,234;10;50;50;2,000;1,500"], 1234),
        (XYXY_HEADER, ["1,234;10;1,300;50"], 1234),
        (XYXY_HEADER, ["1,234;10;1,900;50", "900;10;1,100;50"], 1234),
        (XYWH_HEADER, ["1,234;10;50;50", "100,5;10;50;50"], 1.234),
        (XYWH_HEADER, ["1.234;10;50;50", "1100;10;50;50"], 1.234),
        (XYWH_HEADER, ["1.234;10;50;50", "100.125;10;50;50"], 1.234),
        (XYXY_HEADER, ["1,234;10;300;50"], 1.234),
    ],
)
def test_separator_is_inferred_from_the_rest_of_the_table(tmp_path, header, boxes, expected_left):
    dataset = read_large_image(tmp_path, header, *boxes)
    assert get_error_text(dataset) == ""
    assert to_xyxy(dataset.boxes.select(CXCYWH).to_numpy())[0, 0] * 2000 == pytest.approx(expected_left)


@pytest.mark.parametrize("number", ["1,234", "1.234"])
def test_ambiguous_separator_in_csv_is_an_error(tmp_path, number):
    dataset = read_large_image(tmp_path, XYWH_HEADER, "5;5;50;50", f"{number};10;50;50")
    assert get_finding_locations(dataset, "error") == [("unreadable_file", "boxes.csv", 3)]
    assert f"'{number}'" in get_error_text(dataset)


def test_ambiguous_separator_in_xml_is_an_error(tmp_path):
    files = {"a.jpg": None} | export_voc({"a.jpg": [("cat", "1,234", 6, 40, 36)]})
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_finding_locations(dataset, "error") == [("bad_number", "a.xml", 2)]
    assert "'1,234'" in get_error_text(dataset)


@pytest.mark.parametrize("writer", [export_yolo, export_coco, export_labelme, export_voc, export_csv])
def test_stem_may_end_in_an_image_suffix(tmp_path, writer):
    labels = {"a.webp.jpg": [CAT], "a.jpg": [], "b.PNG.png": [CAT]}
    dataset = load_dataset(write_files(tmp_path, dict.fromkeys(f"images/{name}" for name in labels) | writer(labels)))
    assert get_box_rows(dataset) == [CAT_ROW] * 2
    assert not dataset.images["unlabelled"].any()
    assert [name.rpartition("/")[2] for name in dataset.boxes["image_id"]] == ["a.webp.jpg", "b.PNG.png"]


def test_label_file_may_retain_the_image_suffix(tmp_path):
    files = {
        "a.webp.jpg": None,
        "a.webp.txt": YOLO_ROW,
        "b.jpg": None,
        "b.jpg.txt": YOLO_ROW,
        "list.txt": "a.webp.jpg\nb.jpg",
    }
    write_files(tmp_path, files)
    assert load_dataset(tmp_path).boxes.height == 2
    assert load_dataset(tmp_path / "list.txt").boxes.height == 2


@pytest.mark.parametrize(
    ("header", "cells", "expected_class"),
    [("Werkzeug", "saw", "saw"), ("site,object type", "yard,saw", "saw"), ("score", "0.9", "object")],
)
def test_class_column_may_have_any_name(tmp_path, header, cells, expected_class):
    dataset = read_extra_columns(tmp_path, header, cells)
    assert dataset.boxes["class"].to_list() == [expected_class]
    assert get_error_text(dataset) == ""


def test_several_possible_class_columns_are_an_error(tmp_path):
    dataset = read_extra_columns(tmp_path, "site,tool", "yard,saw")
    assert dataset.boxes.is_empty()
    assert get_finding_locations(dataset, "error") == [("unreadable_file", "b.csv", 1)]
    assert "`site`, `tool`" in get_error_text(dataset)


@pytest.mark.parametrize(
    ("first_line", "class_ids", "is_ambiguous"),
    [
        ("Class names", "01", True),
        ("label", "01", True),
        ("label", "02", False),
        ("cat", "01", False),
        ("_background_", "12", False),
        ("background", "01", True),
    ],
)
def test_class_list_is_rejected_if_the_first_line_may_not_be_a_class(tmp_path, first_line, class_ids, is_ambiguous):
    files = {
        "a.jpg": None,
        "a.txt": "".join(f"{class_id}{YOLO_ROW[1:]}" for class_id in class_ids),
        "classes.txt": f"{first_line}\ndog\nfox",
    }
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_finding_locations(dataset, "error") == ([("doubtful_names", "classes.txt", 1)] if is_ambiguous else [])
    assert (f"'{first_line}'" in get_error_text(dataset)) == is_ambiguous
    assert get_error_text(load_dataset(tmp_path, names=["x", "y", "z"])) == ""


def test_keypoints_are_not_read_as_polygons(tmp_path):
    centers = np.random.default_rng(0).uniform(0.4, 0.8, (10, 2))
    text = "".join(f"0 {x} {y} 0.2 0.2 {x - 0.05} {y} {x + 0.05} {y + 0.05}\n" for x, y in centers)
    assert "`kpt_shape`" in get_error_text(load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": text})))


@pytest.mark.parametrize("prefix", ["depth/", "semantic_segmentation/", "images/mask_", "previews/"])
def test_render_passes_and_previews_are_skipped(tmp_path, prefix):
    dataset = load_dataset(write_dataset_with_variants(tmp_path, prefix))
    assert len(dataset) == 3
    assert get_error_text(dataset) == ""


@pytest.mark.parametrize("prefix", ["normal/", "no_mask/", "extra/"])
def test_other_images_with_the_same_names_must_be_accepted(tmp_path, prefix):
    root = write_dataset_with_variants(tmp_path, prefix)
    assert get_finding_kinds(load_dataset(root)) == ["side_pictures"]
    dataset = load_dataset(root, accept="no_labels")
    assert len(dataset) == 6
    assert get_error_text(dataset) == ""


def test_labeled_images_of_face_masks_are_not_segmentation_masks(tmp_path):
    files = {"mask/1.jpg": None, "mask/1.txt": YOLO_ROW, "bare/1.jpg": None, "bare/1.txt": YOLO_ROW}
    assert load_dataset(write_files(tmp_path, files)).boxes.height == 2


@pytest.mark.parametrize(("transparent_size", "expected_errors"), [(0, []), (1, []), (40, ["transparent"])])
def test_transparent_image_must_be_accepted(tmp_path, transparent_size, expected_errors):
    image = Image.open(write_image(tmp_path / "a.png")).convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, transparent_size, transparent_size))
    image.save(tmp_path / "a.png")
    assert get_finding_kinds(load_dataset(tmp_path)) == expected_errors
    assert get_error_text(load_dataset(tmp_path, accept="transparent")) == ""


@pytest.mark.parametrize(
    ("label_files", "label_path"),
    [
        ({"ds/gt/a.txt": YOLO_ROW}, "ds/gt"),
        ({"ds/gt/all.csv": export_csv({"../frames/a.jpg": [CAT]})["boxes.csv"]}, "ds/gt/all.csv"),
    ],
)
def test_error_for_a_directory_without_labels_names_nearby_labels(tmp_path, label_files, label_path):
    write_files(tmp_path, {"ds/frames/a.jpg": None} | label_files)
    images = tmp_path / "ds" / "frames"
    labels = tmp_path / label_path
    context = Context("d", None, DatasetStore(tmp_path), 1, Purpose(needs_labels=True))
    assert f"`labels: {labels}`" in get_error_text(read.build_dataset(Read(read=images), context))
    assert read.build_dataset(Read(read=images, labels=labels), context).boxes.height == 1
    # It is no error where labels are not needed, as for backgrounds.
    assert get_error_text(load_dataset(images)) == ""


@pytest.mark.parametrize(("key", "expected_errors"), [("cats", ["unused_class_map"]), ("bird", [])])
def test_misspelled_class_map_key_does_not_let_the_wildcard_drop_the_class(tmp_path, key, expected_errors):
    write_files(tmp_path, {"a.jpg": None, "a.txt": YOLO_ROW, "classes.txt": "cat"})
    assert get_finding_kinds(load_dataset(tmp_path, class_map={key: "dog", "*": None})) == expected_errors


def test_spellings_of_one_metadata_value_are_merged():
    assert normalize_spellings(["Yard", "yard", "Yard.", "Yard", None, "a", "A"]) == [*["Yard"] * 4, None, "a", "A"]
