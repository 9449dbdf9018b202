"""Every shape type gives a box or a finding, and inclusive corners include their last pixel."""

import json

import numpy as np
import pytest
from datasets.io import exports, generators
from datasets.io.annotation_checks import (
    assert_corners,
    create_coco,
    create_cvat,
    create_label_studio,
    create_voc,
    format_tags,
    get_corners,
    get_error_text,
    get_finding_kinds,
    read_files,
)
from datasets.io.exports import load_dataset, write_files
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pycocotools import mask as coco_mask

from synthtrial.datasets.io.formats.coco_masks import get_mask_box

CVAT_BOX = '<box label="cat" xtl="8" ytl="6" xbr="40" ybr="36"/>'
RLE = {"size": [60, 80], "counts": [125, 10, 50, 10, 4605]}  # columns 2 and 3, rows 5 to 14
CROWD_MASK = {"bbox": [2, 5, 2, 10], "iscrowd": 1, "segmentation": RLE}
CORNERS = [[5, 7, 18, 40], [40, 21, 56, 53], [60, 15, 75, 39], [50, 40, 70, 55]]


def read_replicator_rows(root, rows, prim_paths=None):
    files = {
        "rgb_0000.png": None,
        "bounding_box_2d_tight_0000.npy": generators.encode_npy(rows),
        "bounding_box_2d_tight_labels_0000.json": json.dumps({0: {"class": "cat"}, 1: {"class": "dog"}}),
    }
    if prim_paths:
        files["bounding_box_2d_tight_prim_paths_0000.json"] = json.dumps(prim_paths)
    return load_dataset(write_files(root, files))


def test_replicator_corners_are_inclusive(tmp_path):
    rows = [(0, 0, 0, 79, 59, 0), (0, 6, 13, 6, 36, 0), (1, 38, 19, 56, 19, 0), (1, 0, 0, 0, 0, 0.5)]
    expected = [[0, 0, 80, 60], [6, 13, 7, 37], [38, 19, 57, 20], [0, 0, 1, 1]]
    assert_corners(read_replicator_rows(tmp_path, rows), expected)


def test_replicator_placeholders_are_not_objects(tmp_path):
    rows = [(0, 0, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1), (0, -1, -1, -1, -1, -1), (0, 1, 2, 3, 4, 0)]
    assert_corners(read_replicator_rows(tmp_path, rows), [1, 2, 4, 5])


def test_only_descendant_prims_of_the_same_class_are_dropped(tmp_path):
    prims = {"/W/P_1/a/Mesh": 0, "/W/P_1": 0, "/W/P_10": 0, "/W/P_1/a": 1, "/W/Q/Mesh_0": 0, "/W/Q/Mesh_1": 0}
    rows = [(class_id, index, 0, 30, 30, 0) for index, class_id in enumerate(prims.values())]
    assert read_replicator_rows(tmp_path, rows, [*prims]).boxes["asset"].to_list() == [*prims][1:]


def test_nested_prims_are_detected_without_prim_paths(tmp_path):
    rows = [
        (0, 6, 4, 24, 26, -1),
        (0, 9, 4, 21, 14, 0),
        (0, 6, 15, 24, 26, 0),
        (0, 40, 4, 70, 30, -1),
        (0, 45, 9, 50, 20, 0),
    ]
    assert_corners(read_replicator_rows(tmp_path, rows), [[6, 4, 25, 27], [40, 4, 71, 31], [45, 9, 51, 21]])


@pytest.mark.parametrize(
    ("directory", "expected"),
    [("object_detection", [8, 6, 41, 37]), ("label_2", [8, 6, 40, 36]), ("labels", [8, 6, 40, 36])],
)
def test_kitti_corners_are_inclusive_only_from_replicator(tmp_path, directory, expected):
    files = {"images/0.png": None, f"{directory}/0.txt": "cat 0.00 0 0.00 8 6 40 36" + " 0.00" * 7}
    assert_corners(load_dataset(write_files(tmp_path, files)), expected)


@pytest.mark.parametrize(("provenance", "expected"), [(None, [5, 17, 6, 42]), ("nvisii", [5, 16, 6, 41])])
def test_nvisii_corners_are_inclusive(tmp_path, provenance, expected):
    objects = [
        {"class": "cat", "provenance": provenance, "bounding_box_minx_maxx_miny_maxy": box}
        for box in ([5, 5, 17, 41], [-1, -1, -1, -1])
    ]
    assert_corners(read_files(tmp_path, {"a.json": {"camera_data": {}, "objects": objects}}), expected)


@pytest.mark.parametrize("prefix", ["D:/Renders\\solo\\{}\\", "\\\\server\\share\\{}\\", "/home/user/{}/", "{}/"])
def test_solo_image_is_located_beside_the_record(tmp_path, prefix):
    files = generators.generate_solo([[("cat", 8, 6, 40, 36)], [("dog", 1, 2, 3, 4)]], steps=1)
    for sequence in ("sequence.0", "sequence.1"):
        name = f"{sequence}/step0.frame_data.json"
        files[name] = files[name].replace(
            '"step0.camera.png"', json.dumps(f"{prefix.format(sequence)}step0.camera.png")
        )
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_error_text(dataset) == ""
    assert dataset.boxes.select("image_id", "class").rows() == [
        ("d/sequence.0/step0.camera.png", "cat"),
        ("d/sequence.1/step0.camera.png", "dog"),
    ]


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 12), st.integers(1, 12)), elements=st.integers(0, 1)), st.integers(1, 40)
)
def test_mask_box_equals_that_of_pycocotools(pattern, scale):
    encoded = coco_mask.encode(np.asfortranarray(np.kron(pattern, np.ones((scale, scale), np.uint8))))
    assert get_mask_box(encoded | {"counts": encoded["counts"].decode()}) == coco_mask.toBbox(encoded).tolist()


@pytest.mark.parametrize("bbox", [{}, {"bbox": []}, {"bbox": None}, {"bbox": [0, 0, 0, 0]}])
def test_mask_without_bbox_gives_the_box(tmp_path, bbox):
    assert_corners(read_files(tmp_path, create_coco({"segmentation": RLE} | bbox)), [2, 5, 4, 15])


@pytest.mark.parametrize("counts", [[1, 2], "ü", "o" * 1000])
def test_corrupt_mask_is_rejected(tmp_path, counts):
    assert "RLE" in get_error_text(read_files(tmp_path, create_coco({"segmentation": RLE | {"counts": counts}})))


@pytest.mark.parametrize(
    ("annotations", "options", "expected_crowd"),
    [
        ([CROWD_MASK | {"attributes": {"occluded": False}}], {}, [False]),
        ([CROWD_MASK | {"attributes": {"occluded": False}}], {"crowd_masks": "ignored"}, [True]),
        ([CROWD_MASK, {"bbox": [9, 9, 9, 9]}], {}, [True, False]),
        ([{"bbox": [9, 9, 9, 9], "iscrowd": 1}], {}, [True]),
        ([CROWD_MASK], {"crowd_masks": "objects"}, [False]),
    ],
)
def test_brush_masks_are_objects_and_crowd_regions_are_not(tmp_path, annotations, options, expected_crowd):
    assert read_files(tmp_path, create_coco(*annotations), **options).boxes["crowd"].to_list() == expected_crowd


def test_class_with_only_crowd_masks_is_rejected(tmp_path):
    files = create_coco(CROWD_MASK, CROWD_MASK, {"category_id": 2, "bbox": [9, 9, 9, 9]}, names=("cat", "dog"))
    assert "`crowd_masks: objects`" in get_error_text(read_files(tmp_path, files))


@pytest.mark.parametrize(
    "create_evidence",
    [
        lambda left, top, right, bottom: {"area": (right - left) * (bottom - top)},
        lambda left, top, right, bottom: {"segmentation": [[left, top, right, top, right, bottom]]},
        lambda *corners: {"bbox_mode": 0},
    ],
    ids=["area", "polygon", "bbox_mode"],
)
def test_coco_corners_are_detected(tmp_path, create_evidence):
    files = create_coco(*({"bbox": box} | create_evidence(*box) for box in CORNERS))
    assert_corners(read_files(tmp_path, files), CORNERS)


def test_coco_corners_without_evidence_require_box_format(tmp_path):
    files = create_coco(*({"bbox": box} for box in CORNERS))
    assert "`box_format`" in get_error_text(read_files(tmp_path, files))
    assert_corners(read_files(tmp_path, files, box_format="xyxy"), CORNERS)
    assert get_corners(read_files(tmp_path, files, box_format="xywh"))[0] == pytest.approx([5, 7, 23, 47])


def test_coco_file_that_mixes_corners_and_sizes_is_rejected(tmp_path):
    corners = [{"bbox": [5, 7, 15, 17], "area": 100}] * 2
    dataset = read_files(tmp_path, create_coco(*corners, {"bbox": [40, 30, 5, 5], "area": 25}))
    assert get_finding_kinds(dataset) == ["unreadable_file"]
    assert "2 of 3" in get_error_text(dataset)


@pytest.mark.parametrize("writer", [exports.export_voc, exports.export_csv])
def test_sizes_instead_of_maxima_are_not_read_as_swapped_corners(tmp_path, writer):
    sizes = writer({"a.jpg": [("cat", 40 + index, 30, 10, 10) for index in range(5)]})
    assert get_finding_kinds(read_files(tmp_path, sizes)) == ["swapped_corners"]
    assert get_finding_kinds(read_files(tmp_path, sizes, box_format="xyxy")) == []
    swapped = writer({"a.jpg": [("cat", 60 + index, 50, 45, 30) for index in range(5)]})
    assert_corners(read_files(tmp_path, swapped), [[45, 30, 60 + index, 50] for index in range(5)])


def test_large_coco_boxes_are_not_corners(tmp_path):
    assert_corners(read_files(tmp_path, create_coco({"bbox": [5, 7, 50, 40], "area": 2000})), [5, 7, 55, 47])


def create_vector(points, is_closed=True):
    vertices = [{"id": index, "prevPointId": index - 1} | point for index, point in enumerate(points)]
    return {"vertices": vertices, "closed": is_closed, "vectorlabels": ["cat"]}


TRIANGLE = [{"x": 10, "y": 10}, {"x": 50, "y": 10}, {"x": 30, "y": 60}]
CUBOID = 'xtl1="8" ytl1="10" xbl1="8" ybl1="36" xtr1="30" ytr1="10" xbr1="30" ybr1="36" '
CUBOID += 'xtl2="18" ytl2="6" xbl2="18" ybl2="30" xtr2="40" ytr2="6" xbr2="40" ybr2="30"'


@pytest.mark.parametrize(
    "files",
    [
        create_label_studio(create_vector(TRIANGLE)),
        {"min.json": [{"annotation_id": 1, "annotator": 1, "image": "a.jpg", "tag": [create_vector(TRIANGLE)]}]},
        {"b.tsv": f"annotation_id\tannotator\timage\ttag\n1\t1\ta.jpg\t{json.dumps([create_vector(TRIANGLE)])}"},
        create_cvat(f'<cuboid label="cat" {CUBOID}/>'),
        create_cvat('<mask label="cat" rle="0" left="8" top="6" width="32" height="30"/>'),
        {"a.json": {"shapes": [{"label": "cat", "shape_type": "mask", "points": [[8, 6], [39, 35]]}]}},
        create_voc(f"<polygon>{format_tags(x1=8, y1=6, x2=40, y2=6, x3=20, y3=36)}</polygon>"),
        create_voc(
            "<polygon>"
            + "".join(f"<pt>{format_tags(x=x, y=y)}</pt>" for x, y in ((8, 6), (40, 6), (9, 36)))
            + "</polygon>"
        ),
        {
            "a.xml": "<annotation><objects><object><possibleresult><name>cat</name></possibleresult><points>"
            "<point>8,6</point><point>40,6</point><point>40,36</point></points></object></objects></annotation>"
        },
        create_coco({"segmentation": [8, 6, 40, 6, 20, 36]}),
    ],
    ids=range(10),
)
def test_shape_gives_the_box(tmp_path, files):
    assert_corners(read_files(tmp_path, files), [8, 6, 40, 36])


def test_bezier_curve_extends_the_box(tmp_path):
    start = {"x": 10, "y": 50, "isBezier": True, "controlPoint2": {"x": 10, "y": 10}}
    end = {"x": 50, "y": 50, "isBezier": True, "controlPoint1": {"x": 50, "y": 10}}
    # The apex of a symmetric cubic is three quarters of the way to its control points.
    assert_corners(read_files(tmp_path, create_label_studio(create_vector([start, end]))), [8, 12, 40, 30])


@pytest.mark.parametrize(
    "files",
    [
        create_cvat('<blob label="cat"/>'),
        create_voc("<circle/>"),
        create_label_studio({"spline": [1, 2], "splinelabels": ["cat"]}),
        create_label_studio({"rle": [1, 2], "brushlabels": ["cat"]}),
        {"a.json": {"shapes": [{"label": "cat", "shape_type": "arc", "points": [[8, 6], [39, 35]]}]}},
    ],
    ids=range(5),
)
def test_unknown_shape_type_is_an_error(tmp_path, files):
    assert get_finding_kinds(read_files(tmp_path, files)) == ["bad_row"]


@pytest.mark.parametrize(
    ("shape", "options", "is_error"),
    [
        ('<polyline label="cat" points="50,40;70,55"/>', {}, True),
        ('<skeleton label="cat"><points label="ear" points="50,40"/></skeleton>', {}, True),
        ('<polyline label="crack" points="50,40;70,55"/>', {"classes": ("cat", "crack")}, True),
        ('<skeleton label="cat"><points label="ear" points="10,10"/></skeleton>', {}, False),
        ('<polyline label="lane" points="50,40;70,55"/>', {"classes": ("cat",)}, False),
        ('<points label="nose" points="50,40"/>', {"class_map": {"*": "animal"}}, False),
    ],
)
def test_point_or_line_is_an_error_if_an_object_would_be_lost(tmp_path, shape, options, is_error):
    dataset = read_files(tmp_path, create_cvat(CVAT_BOX + shape), **options)
    assert get_finding_kinds(dataset) == (["not_a_box"] if is_error else [])
    assert get_finding_kinds(dataset, "warning") == ["not_a_box"]


def test_open_vector_of_a_detected_class_is_an_error(tmp_path):
    files = create_label_studio(create_vector(TRIANGLE, is_closed=False))
    assert get_finding_kinds(read_files(tmp_path, files, classes=("cat",))) == ["not_a_box"]
