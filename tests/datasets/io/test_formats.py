import json
from typing import get_args

import numpy as np
import pytest
from datasets.io.annotation_checks import get_error_text
from datasets.io.exports import (
    CAT,
    CAT_ROW,
    DOG,
    EXIF_ORIENTATION_TAG,
    WRITERS,
    YOLO_ROW,
    build_coco_json,
    build_voc_xml,
    get_box_rows,
    get_finding_locations,
    load_dataset,
    write_files,
    write_image,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.io.file_parsers import MAX_XML_DEPTH
from synthtrial.datasets.io.formats import DEFAULT_LOADERS, FORMATS
from synthtrial.study.annotation_formats import ANNOTATION_FORMATS
from synthtrial.study.reading import Read

XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]><annotation>&y;</annotation>'


@st.composite
def draw_labels(draw):
    """Draws an image size, and the boxes of three images. Coordinates are multiples of a quarter pixel."""

    def create_ranges(length):
        coordinates = st.integers(0, 4 * length).map(lambda quarters: quarters / 4)
        return st.lists(coordinates, min_size=2, max_size=2, unique=True).map(sorted)

    def create_box(name, x_range, y_range):
        return name, x_range[0], y_range[0], x_range[1], y_range[1]

    width = draw(st.integers(20, 90))
    height = draw(st.integers(20, 90))
    names = st.sampled_from(["cat", "no", "01", "a, b", 'ü<&">'])
    # A box that ends near the origin could be taken for normalized coordinates.
    x_ranges = create_ranges(width).filter(lambda x_range: x_range[1] > 4)
    boxes = st.lists(st.builds(create_box, names, x_ranges, create_ranges(height)), max_size=4, unique=True)
    return (width, height), {name: draw(boxes) for name in ("1.5.jpg", "a b.PNG", "é.jpeg")}


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=15)
@given(draw_labels())
def test_boxes_round_trip(tmp_path_factory, writer, case):
    (width, height), labels = case
    root = write_files(tmp_path_factory.mktemp("set"), writer(labels, (width, height)))
    for name in labels:
        write_image(root / "images" / name, (width, height))
    dataset = load_dataset(root)
    assert get_finding_locations(dataset, "error") == []
    assert get_finding_locations(dataset, "warning") == []
    assert dataset.images["image_id"].to_list() == [f"d/images/{name}" for name in labels]
    expected = [(f"d/images/{name}", *box) for name, boxes in labels.items() for box in boxes]
    assert dataset.boxes.select("image_id", "class").rows() == [row[:2] for row in expected]
    for (cx, cy, w, h), row in zip(dataset.boxes.select("cx", "cy", "w", "h").rows(), expected, strict=True):
        corners = (cx - w / 2) * width, (cy - h / 2) * height, (cx + w / 2) * width, (cy + h / 2) * height
        assert corners == pytest.approx(row[2:], abs=1e-9)


def test_yolo_values_retain_every_digit(tmp_path):
    values = (0.1234567890123456, 0.7, 0.246913, 0.6000001)
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": "0 " + " ".join(map(str, values))}))
    assert dataset.boxes.select("cx", "cy", "w", "h").rows() == [values]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 0.3 0.35 0.4 0.5\r\n\r\n",
        "0\t0,3\t0,35\t0,4\t0,5",
        "0,0.3,0.35,0.4,0.5",
        "# cats\n0.0  .3 .35 4e-1 .5 ",
    ],
)
def test_yolo_rows_may_have_any_separator_and_comments(tmp_path, text):
    assert get_box_rows(
        load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": text, "classes.txt": "cat\n"}))
    ) == [CAT_ROW]


@pytest.mark.parametrize(
    "text",
    [
        "Boxes of 2024\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\r\n;;;;;\r\nA.JPG;cat;8,0;6;40;36\r\n",
        "\ufeffimage\tclass\tcx\tcy\tw\th\na\tcat\t0.3\t0.35\t0.4\t0.5\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,8,6,32,30,C:\\old\\a.jpg\n",
        "a.jpg,8,6,40,36,cat\n",
    ],
)
def test_csv_may_have_any_delimiter_and_header(tmp_path, text):
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "boxes.csv": text}))
    assert get_box_rows(dataset) == [CAT_ROW]
    assert get_finding_locations(dataset, "error") == []


def test_coco_retains_ids_order_crowds_and_polygons(tmp_path):
    content = build_coco_json({"a.jpg": [CAT, DOG], "b.jpg": [DOG], "c.jpg": []})
    for entry, image_id in zip(content["images"], (10, 9, 0), strict=True):
        entry["id"] = image_id
    first, second, third = content["annotations"]
    first.update(image_id=10, segmentation=[[8, 6, 40, 6, 40, 36]])
    second.update(image_id=10, iscrowd=1, segmentation={"counts": "abc", "size": [60, 80]})
    third.update(image_id=9)
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "c.jpg": None, "set.json": json.dumps(content)})
    dataset = load_dataset(tmp_path, classes=("Cat",), class_map={"dog": "cat"})
    assert dataset.images["source_id"].to_list() == [
        str(image_id) for image_id in np.unique(COCO(tmp_path / "set.json").getImgIds())
    ]
    assert json.loads(dataset.images["categories"][0]) == {"0": "Cat", "3": "Cat"}
    assert dataset.boxes.select("image_id", "crowd", "polygon").rows() == [
        ("d/b.jpg", False, None),
        ("d/a.jpg", False, [0.1, 0.1, 0.5, 0.1, 0.5, 0.6]),
        ("d/a.jpg", True, None),
    ]


def test_polygons_stay_with_their_boxes(tmp_path):
    text = "0 .1 .1 .2 .1 .2 .2\n0 .5 .5 .1 .1\n0 .3 .3 .4 .3 .4 .4 .3 .4\n"
    assert load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": text})).boxes["polygon"].to_list() == [
        [0.1, 0.1, 0.2, 0.1, 0.2, 0.2],
        None,
        [0.3, 0.3, 0.4, 0.3, 0.4, 0.4, 0.3, 0.4],
    ]


def test_other_shapes_become_boxes(tmp_path):
    shapes = [
        {"label": "round", "shape_type": "circle", "points": [[40, 30], [43, 34]]},
        {"label": "cat", "points": [[8, 6], [20, 6], [20, 20]], "group_id": 1},
        {"label": "cat", "points": [[30, 30], [40, 30], [40, 36]], "group_id": 1},
        {"label": "tip", "shape_type": "point", "points": [[1, 1]]},
    ]
    rotated_box = '<box label="bar" xtl="25" ytl="26" xbr="55" ybr="34" rotation="90"/>'
    files = {
        "a.json": json.dumps({"shapes": shapes}),
        "x.xml": f'<annotations><image name="b.jpg">{rotated_box}</image></annotations>',
    }
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None} | files))
    assert get_box_rows(dataset) == [("round", 0.5, 0.5, 0.125, 0.166666667), CAT_ROW, ("bar", 0.5, 0.5, 0.1, 0.5)]
    assert get_finding_locations(dataset, "warning") == [("not_a_box", "a.json", None)]


def test_keypoints_are_skipped_and_difficult_objects_are_ignored_regions(tmp_path):
    files = {"data.yaml": "names: [cat]\nkpt_shape: [2, 3]", "a.txt": "0 .3 .35 .4 .5 .1 .1 2 .9 .9 2"}
    files["b.xml"] = build_voc_xml("b.jpg", [CAT]).replace("<bndbox>", "<difficult>1</difficult><bndbox>")
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None} | files))
    assert get_box_rows(dataset) == [CAT_ROW, CAT_ROW]
    assert dataset.boxes["crowd"].to_list() == [False, True]


def test_repaired_rows_are_reported(tmp_path):
    text = f"{YOLO_ROW}{YOLO_ROW}\n0 .5 .5 0 .1\n0 .9 .5 .4 .2\n"
    system_files = {
        ".ipynb_checkpoints/a-checkpoint.jpg": None,
        "._a.jpg": "x",
        "__MACOSX/a.txt": "x",
        "Thumbs.db": "x",
    }
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": text, "classes.txt": "cat"} | system_files))
    assert len(dataset) == 1
    assert get_box_rows(dataset) == [CAT_ROW, ("cat", 0.85, 0.5, 0.3, 0.2)]
    assert get_finding_locations(dataset, "warning") == [
        ("repeated_box", "a.txt", 2),
        ("zero_area", "a.txt", 4),
        ("overhang", "a.txt", 5),
    ]
    assert [kind for kind, *_ in get_finding_locations(dataset, "note")].count("litter") == 4


def test_all_ambiguous_cases_are_reported_at_once(tmp_path):
    text = (
        "0 24 21 32 30\n1 .5 .5 .1 .1\n0 nan .5 .1 .1\n0 .5 .5 .1 .1 22.5\n0 .5 .5 -.1 .1\n0 1.3 .5 .1 .1\n-1 .5 .5 "
        ".1 .1"
    )
    jpeg_bytes = write_image(tmp_path / "cut.jpg", (400, 300)).read_bytes()
    files = {"a.jpg": None, "a.txt": text, "classes.txt": "cat", "gone.txt": YOLO_ROW, "cut.jpg": jpeg_bytes[:-900]}
    files |= {"b.jpg": None, "b.xml": build_voc_xml("b.jpg", [CAT, ("cat", 1, 2, "inf", 4)]), "empty.png": b""}
    files |= {"c.jpg": None, "c.xml": build_voc_xml("c.jpg", [("cat", 0.1, 0.1, 0.5, 0.6)])}
    assert set(get_finding_locations(load_dataset(write_files(tmp_path, files), threads=2), "error")) == {
        ("pixel_values", "a.txt", 1),
        ("unknown_class_id", "a.txt", 2),
        ("bad_number", "a.txt", 3),
        ("bad_row", "a.txt", 4),
        ("bad_row", "a.txt", 5),
        ("outside_image", "a.txt", 6),
        ("unknown_class_id", "a.txt", 7),
        ("bad_number", "b.xml", 3),
        ("fraction_values", "c.xml", 2),
        ("missing_image", "gone.txt", None),
        ("unreadable_image", "cut.jpg", None),
        ("unreadable_image", "empty.png", None),
    }


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_image_size_is_that_after_exif_transpose(tmp_path, suffix, orientation):
    path = write_image(tmp_path / f"a.{suffix}", orientation=orientation)
    assert load_dataset(tmp_path).images.select("height", "width").row(0) == load_rgb(path).shape[:2]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_follow_the_exif_transpose(tmp_path, orientation):
    pixels = np.zeros((60, 80), np.uint8)
    pixels[6:36, 8:40] = 255
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    ys, xs = np.nonzero(load_rgb(tmp_path / "a.png")[..., 0])
    (box,) = get_box_rows(load_dataset(write_files(tmp_path, {"a.xml": build_voc_xml("a.png", [CAT])})))
    assert box[1:] == pytest.approx(
        [(xs.mean() + 0.5) / 60, (ys.mean() + 0.5) / 80, (np.ptp(xs) + 1) / 60, (np.ptp(ys) + 1) / 80]
    )


@pytest.mark.parametrize(
    ("stated_size", "box", "pixels_of", "expected"),
    [
        ((0, 0), CAT, None, [CAT_ROW]),
        ((500, 500), CAT, None, [CAT_ROW]),
        ((800, 600), ("cat", 80, 60, 400, 360), None, [CAT_ROW]),
        ((160, 120), CAT, None, []),
        ((40, 40), ("cat", 4, 4, 20, 24), None, []),
        ((40, 40), ("cat", 4, 4, 20, 24), "annotation", [CAT_ROW]),
        ((160, 120), CAT, "image", [CAT_ROW]),
        ((160, 120), CAT, "annotation", [("cat", 0.15, 0.175, 0.2, 0.25)]),
    ],
)
def test_stated_size_that_differs_is_resolved_or_rejected(tmp_path, stated_size, box, pixels_of, expected):
    dataset = load_dataset(
        write_files(tmp_path, {"a.jpg": None, "a.xml": build_voc_xml("a.jpg", [box], stated_size)}), pixels_of=pixels_of
    )
    assert get_box_rows(dataset) == expected
    assert get_finding_locations(dataset, "error") == ([] if expected else [("size_mismatch", "a.xml", None)])


def test_stated_size_is_ignored_if_boxes_in_another_file_exceed_it(tmp_path):
    files = {"a.xml": build_voc_xml("a.jpg", [CAT], (40, 40)), "b.xml": build_voc_xml("b.jpg", [DOG], (40, 40))}
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "b.jpg": None} | files))
    assert get_finding_locations(dataset, "error") == []
    assert get_box_rows(dataset)[0] == CAT_ROW


@pytest.mark.parametrize(
    ("name", "content", "expected_kind", "expected_line", "expected_detail"),
    [
        ("a.xml", XML_WITH_ENTITIES, "unreadable_file", None, "DOCTYPE"),
        ("a.xml", build_voc_xml("a.jpg", [CAT])[:-30], "unreadable_file", 2, "XML"),
        ("a.xml", "<a>" * 1000, "unreadable_file", 1, str(MAX_XML_DEPTH)),
        ("a.json", json.dumps(build_coco_json({"a.jpg": [CAT]}))[:-30], "unreadable_file", 1, "JSON"),
        ("a.json", "[" * 100_000, "unreadable_file", None, "JSON"),
        ("a.json", '{"images": [{"id": 1}], "categories": []}', "unreadable_file", None, "'file_name'"),
        ("a.csv", "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,8,6", "bad_row", 2, "4 cells"),
        ("a.txt", "0 0.3 0.35 0.", "bad_row", 1, "4 values"),
        ("a.txt", YOLO_ROW.encode("utf-16"), "unreadable_file", 1, "UTF-8"),
    ],
    ids=range(9),
)
def test_corrupt_file_is_rejected(tmp_path, name, content, expected_kind, expected_line, expected_detail):
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, name: content}))
    assert get_finding_locations(dataset, "error") == [(expected_kind, name, expected_line)]
    assert expected_detail in get_error_text(dataset)


@pytest.mark.parametrize("name", ["a.json", "a.xml", "a.csv", "a.txt"])
def test_oversized_file_is_rejected(tmp_path, name):
    with (write_files(tmp_path, {"a.jpg": None}) / name).open("wb") as stream:
        stream.truncate(2**30)
    with pytest.raises(UserError, match=f"{name}.*1,024 MB"):
        load_dataset(tmp_path)


def test_registered_formats_are_the_values_of_the_study_key():
    assert get_args(get_args(Read.model_fields["format"].annotation)[0]) == tuple(ANNOTATION_FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_registered_format_has_a_loader_for_every_suffix(name):
    assert set(FORMATS[name].suffixes) <= {*DEFAULT_LOADERS, *FORMATS[name].loaders}
