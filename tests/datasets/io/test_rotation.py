"""Each format's rotated box gives the enclosing axis-aligned box. The image is not square."""

import math

import cv2
import numpy as np
import pytest
from datasets.io.annotation_checks import (
    assert_corners,
    create_coco,
    create_cvat,
    create_label_studio,
    create_voc,
    format_tags,
    get_error_text,
    get_finding_kinds,
    read_files,
)
from hypothesis import given, settings
from hypothesis import strategies as st

BOX = "<bndbox>" + format_tags(xmin=25, ymin=25, xmax=55, ymax=35) + "</bndbox>"
CVAT_BOX = 'xtl="25" ytl="25" xbr="55" ybr="35"'
YOLO_BOX = f"0 0.5 0.5 {30 / 80} {10 / 60}"
UNROTATED = [25, 25, 55, 35]


def get_vertices(degrees):
    """Returns the bottom left, top left, top right and bottom right corner, computed by OpenCV."""
    return cv2.boxPoints(((40, 30), (30, 10), degrees)).astype(float)


def get_enclosing_box(degrees):
    return [*get_vertices(degrees).min(axis=0), *get_vertices(degrees).max(axis=0)]


def join_values(values, separator=" "):
    return separator.join(f"{value:.6f}" for value in np.ravel(values))


def write_label_studio(degrees):
    x, y = get_vertices(degrees)[1]
    value = {"x": x / 0.8, "y": y / 0.6, "width": 30 / 0.8, "height": 10 / 0.6, "rotation": degrees}
    return create_label_studio(value | {"rectanglelabels": ["cat"]})


def write_cvat_track(degrees):
    track = f'<track id="0" label="cat"><box frame="0" {CVAT_BOX} rotation="{degrees}"/></track>'
    return {"video.xml": f"<annotations>{track}</annotations>", "frame_000000.jpg": None}


def write_voc_corners(degrees):
    names = ("left_bottom", "left_top", "right_top", "right_bottom")
    tags = {
        f"{axis}_{name}": value
        for name, vertex in zip(names, get_vertices(degrees), strict=True)
        for axis, value in zip("xy", vertex, strict=True)
    }
    return create_voc(f"<robndbox>{format_tags(**tags)}</robndbox><angle>{degrees}</angle>")


WRITERS = {
    "cvat": lambda degrees: create_cvat(f'<box label="cat" {CVAT_BOX} rotation="{degrees}"/>'),
    "cvat track": write_cvat_track,
    "cvat coco": lambda degrees: create_coco({"bbox": [25, 25, 30, 10], "attributes": {"rotation": degrees}}),
    "coco with its unrotated rectangle": lambda degrees: create_coco(
        {
            "bbox": [25, 25, 30, 10],
            "segmentation": [[25, 25, 55, 25, 55, 35, 25, 35]],
            "attributes": {"rotation": degrees},
        }
    ),
    "coco with its rotated polygon": lambda degrees: create_coco(
        {"bbox": [25, 25, 30, 10], "segmentation": [get_vertices(degrees).ravel().tolist()], "angle": degrees}
    ),
    "detectron2": lambda degrees: create_coco({"bbox": [40, 30, 30, 10, -degrees], "bbox_mode": 4}),
    "cvat voc": lambda degrees: create_voc(
        f"{BOX}<attributes><attribute>{format_tags(name='rotation', value=degrees)}</attribute></attributes>"
    ),
    "rolabelimg": lambda degrees: create_voc(
        f"<robndbox>{format_tags(cx=40, cy=30, w=30, h=10, angle=math.radians(degrees))}</robndbox>"
    ),
    "voc corners": write_voc_corners,
    "label studio": write_label_studio,
    "labelme": lambda degrees: {
        "a.json": {"shapes": [{"label": "cat", "shape_type": "rotation", "points": get_vertices(degrees).tolist()}]}
    },
    "yolo obb": lambda degrees: {"a.txt": f"0 {join_values(get_vertices(degrees) / (80, 60))}"},
    "dota": lambda degrees: {"labelTxt/a.txt": f"gsd:null\n{join_values(get_vertices(degrees))} small car 0"},
    "csv corners": lambda degrees: {
        "b.csv": f"file,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg,{join_values(get_vertices(degrees), ',')},cat"
    },
    "csv radians": lambda degrees: {"b.csv": f"file,cx,cy,w,h,Angle (rad)\na.jpg,40,30,30,10,{math.radians(degrees)}"},
    "csv fractions": lambda degrees: {"b.csv": f"file,cx,cy,w,h,angle_deg\na.jpg,.5,.5,.375,{1 / 6},{degrees}"},
}


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=6)
@given(degrees=st.sampled_from([33, 90, 152.5, -20, 0, 301]))
def test_rotated_box_is_enclosed(tmp_path_factory, writer, degrees):
    dataset = read_files(tmp_path_factory.mktemp("rotated"), WRITERS[writer](degrees))
    assert_corners(dataset, get_enclosing_box(degrees))


@pytest.mark.parametrize(
    "files",
    [
        create_cvat('<ellipse label="cat" cx="40" cy="30" rx="15" ry="5" rotation="33"/>'),
        create_label_studio({"x": 50, "y": 50, "radiusX": 15 / 0.8, "radiusY": 5 / 0.6, "rotation": 33}),
    ],
)
def test_rotated_ellipse_is_enclosed(tmp_path, files):
    points = cv2.ellipse2Poly((4000, 3000), (1500, 500), 33, 0, 360, 1) / 100
    assert_corners(read_files(tmp_path, files), [*points.min(axis=0), *points.max(axis=0)], tolerance=0.02)


def test_mask_of_a_rotated_ellipse_is_not_rotated_again(tmp_path):
    mask = {"size": [60, 80], "counts": "unused"}
    attributes = {"occluded": False, "rotation": 33}
    files = create_coco({"bbox": [25, 25, 30, 10], "iscrowd": 1, "segmentation": mask, "attributes": attributes})
    assert_corners(read_files(tmp_path, files), UNROTATED)


@pytest.mark.parametrize(
    "files",
    [
        {"b.csv": "file,xmin,ymin,xmax,ymax,rotation\na.jpg,25,25,55,35,1.2"},
        {"b.csv": "file,cx,cy,w,h,theta\na.jpg,40,30,30,10,1.2"},
        {"b.csv": "file,cx,cy,w,h,r\na.jpg,40,30,30,10,1.2"},
        {"a.txt": f"{YOLO_BOX} 1.2"},
        create_coco({"bbox": [25, 25, 30, 10], "angle": 1.2}),
        create_voc(f"{BOX}<angle>1.2</angle>"),
        {
            "a.json": {
                "shapes": [
                    {"label": "cat", "shape_type": "rectangle", "points": [[25, 25], [55, 35]], "direction": 1.2}
                ]
            }
        },
        {"metadata.jsonl": '{"file_name": "a.jpg", "objects": {"bbox": [[25, 25, 30, 10]], "angle": [1.2]}}'},
    ],
    ids=["csv corners", "csv center", "csv r", "yolo", "coco", "voc", "labelme", "huggingface"],
)
def test_undefined_angle_requires_angle_unit(tmp_path, files):
    assert "`angle_unit`" in get_error_text(read_files(tmp_path, files))
    assert_corners(read_files(tmp_path, files, angle_unit="radians"), get_enclosing_box(math.degrees(1.2)))
    assert_corners(read_files(tmp_path, files, angle_unit="degrees"), get_enclosing_box(1.2))
    assert_corners(read_files(tmp_path, files, angle_unit="none"), UNROTATED)


@pytest.mark.parametrize("value", ["0", "", "front"])
def test_column_without_angles_needs_no_option(tmp_path, value):
    files = {"b.csv": f"file,class,xmin,ymin,xmax,ymax,angle\na.jpg,cat,25,25,55,35,{value}"}
    assert_corners(read_files(tmp_path, files), UNROTATED)


@pytest.mark.parametrize("value", ["\N{MINUS SIGN}33", "-33°", '"-33,0"', "-33 deg"])
def test_angle_is_read_as_spreadsheets_write_it(tmp_path, value):
    files = {"b.csv": f"file,cx,cy,w,h,angle\na.jpg,40,30,30,10,{value}"}
    assert_corners(read_files(tmp_path, files), get_enclosing_box(-33))


@pytest.mark.parametrize("value", ["(33)", "33-", "inf"])
def test_malformed_angle_is_rejected(tmp_path, value):
    files = {"b.csv": f"file,cx,cy,w,h,angle\na.jpg,40,30,30,10,{value}"}
    assert f"'{value}'" in get_error_text(read_files(tmp_path, files))


def test_large_angles_determine_degrees(tmp_path):
    assert_corners(
        read_files(tmp_path / "csv", {"b.csv": "file,cx,cy,w,h,angle\na.jpg,40,30,30,10,33"}), get_enclosing_box(33)
    )
    files = create_voc(f"<robndbox>{format_tags(cx=40, cy=30, w=30, h=10, angle=33)}</robndbox>")
    assert_corners(read_files(tmp_path / "voc", files, angle_unit="none"), get_enclosing_box(33))


def write_sixth_values(frames):
    files = {f"frame_{index}.jpg": None for index in range(len(frames))} | {"a.txt": ""}
    for index, values in enumerate(frames):
        rows = (f"0 {0.5 + offset / 80} 0.5 {30 / 80} {10 / 60} {value}" for offset, value in enumerate(values))
        files[f"frame_{index}.txt"] = "\n".join(rows)
    return files


@pytest.mark.parametrize(
    ("frames", "meaning"),
    [
        ([[40, 40, 152], [0, 1]], "degrees"),
        ([[-33], [20]], "degrees"),
        ([[33.5], [120.25]], "degrees"),
        ([[0.9, 0.4], [1]], "no angle"),
        ([[index] for index in range(20, 32)], "no angle"),
        ([[17, 140], [17, 140], [140, 203]], "no angle"),
        ([[1200], [35]], "no angle"),
        ([[40, 152], [97], [12]], "ambiguous"),
        ([[90], [90], [45]], "ambiguous"),
        ([[87, 87], [93]], "ambiguous"),
        ([[-0.4], [0.7]], "ambiguous"),
    ],
)
def test_sixth_yolo_value_is_classified_from_all_rows(tmp_path, frames, meaning):
    dataset = read_files(tmp_path, write_sixth_values(frames))
    if meaning == "ambiguous":
        assert "`angle_unit`" in get_error_text(dataset)
        return
    expected = [
        np.add(get_enclosing_box(value if meaning == "degrees" else 0), [offset, 0, offset, 0])
        for values in frames
        for offset, value in enumerate(values)
    ]
    assert_corners(dataset, expected)
    if meaning == "degrees":
        assert "model_labelled" not in get_finding_kinds(dataset, "note")


def test_coco_box_of_five_values_is_rejected(tmp_path):
    dataset = read_files(tmp_path, create_coco({"bbox": [25, 25, 30, 10, 0.5]}))
    assert get_finding_kinds(dataset) == ["bad_number"]
    assert "`segmentation`" in get_error_text(dataset)


def test_dota_reads_difficult_flags_and_empty_files(tmp_path):
    files = {
        "labelTxt/a.txt": "\ufeff1 1 9 1 9 9 1 9 car 1\r\n\r\n20 1 29 1 29 9 20 9\t7\r\n",
        "labelTxt/b.txt": "imagesource:GoogleEarth\ngsd:0.1\n",
        "b.jpg": None,
    }
    dataset = read_files(tmp_path, files)
    assert dataset.boxes.select("class", "crowd").rows() == [("car", True), ("7", False)]
    assert not dataset.images["unlabelled"].any()
    files["labelTxt/b.txt"] += "1 1 9 1 9 9 car"
    assert get_finding_kinds(read_files(tmp_path, files)) == ["bad_row"]
