"""The outputs of synthetic data generators and annotation tools, including several cameras and scenes."""

import json
import pickle
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import build_detections
from datasets.io import generators
from datasets.io.annotation_checks import get_error_text, get_finding_kinds
from datasets.io.exports import CAT, SIZE, build_coco_json, export_csv, get_finding_locations, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.datasets.content import list_training_images
from synthtrial.datasets.context import Context
from synthtrial.datasets.io.input_files import list_input_files
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_detections
from synthtrial.study.reading import Read

DOG = ("dog", 44, 38, 70, 58)
FRAMES = [[CAT, DOG], [], [DOG], []]
CLASSLESS_FRAMES = [[("object", *CAT[1:]), ("object", *DOG[1:])], [], [("object", *DOG[1:])], []]
TEXT_CONVERSIONS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\r\n", "\n").replace("\n", "\r\n") + "\r\n",
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n") + "\n \n",
}
active_recordings = []


def on_audit_event(event, arguments):
    if event == "open" and active_recordings:
        active_recordings[-1].add(str(arguments[0]))


sys.addaudithook(on_audit_event)  # An audit hook cannot be removed, so it is idle outside `record_opened_files`.


@contextmanager
def record_opened_files():
    paths = set()
    active_recordings.append(paths)
    try:
        yield paths
    finally:
        active_recordings.pop()


def load_run(path, **options):
    """Reads `path`, and extracts any embedded images into `results` beside it."""
    context = Context("d", None, DatasetStore(path.parent / "results"), 1, Purpose(needs_labels=True))
    return read.build_dataset(Read(read=path, **options), context)


def get_frame_boxes(dataset, class_map=None):
    """Returns the sorted boxes of each image in the form of `FRAMES`, with the classes renamed by `class_map`."""
    class_map = class_map or {}
    corners = (to_xyxy(dataset.objects.select(CXCYWH).to_numpy()) * (SIZE * 2)).round(6)
    frames = {image_id: [] for image_id in dataset.images["image_id"]}
    for (image_id, name), box in zip(dataset.objects.select("image_id", "class").rows(), corners, strict=True):
        frames[image_id].append((class_map.get(name, name), *box))
    return [sorted(boxes) for boxes in frames.values()]


def get_errors_and_warnings(dataset):
    return [str(finding) for finding in dataset.findings if finding.severity != "note"]


def compute_map50(dataset, detections):
    return score_detections(dataset, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def merge_files(*file_sets):
    return {name: content for files in file_sets for name, content in files.items()}


def generate_two_solo_cameras(is_second_labeled):
    files = {}
    for index, boxes in enumerate(FRAMES):
        captures = [
            generators.create_solo_capture(0, "a", boxes),
            generators.create_solo_capture(0, "b", boxes if is_second_labeled else None),
            {"filename": None},
        ]
        files[f"sequence.{index}/step0.frame_data.json"] = json.dumps({"step": 0, "captures": captures})
        files |= {f"sequence.{index}/step0.{camera}.png": None for camera in "ab"}
    return files


def write_masks(root, directory, values, dtype=np.uint8):
    files = {}
    for index, boxes in enumerate(FRAMES):
        files[f"{directory}/{index}_mask.png"] = generators.encode_mask(boxes, values, dtype=dtype)
        files[f"images/{index}.png"] = None
    return write_files(root / directory, files)


@st.composite
def draw_frames(draw):
    """Draws frames in which each class stays in its half of the image, so that masks show complete boxes."""

    def create_ranges(minimum, maximum):
        return st.lists(st.integers(minimum, maximum), min_size=2, max_size=2, unique=True).map(sorted)

    frames = [[("a cat", 30, 20, 38, 30), DOG]]  # As xywh, the first box is invalid in the format xyxy.
    for _ in range(draw(st.integers(1, 4))):
        boxes = []
        for name, min_x in (("a cat", 2), ("dog", 42)):
            if draw(st.booleans()):
                left, right = draw(create_ranges(min_x, min_x + 38))
                top, bottom = draw(create_ranges(0, 60))
                boxes.append((name, left, top, right, bottom))
        frames.append(boxes)
    return frames


@pytest.mark.parametrize("generate", generators.GENERATORS)
@settings(max_examples=6)
@given(draw_frames())
def test_images_and_boxes_round_trip_using_only_tracked_files(tmp_path_factory, generate, frames):
    root = write_files(tmp_path_factory.mktemp("run") / "out", generate(frames))
    paths_before = set(root.rglob("*"))
    with record_opened_files() as opened_paths:
        dataset = load_run(root)
    opened_inputs = {Path(path) for path in opened_paths if path.startswith(str(root))}
    assert get_errors_and_warnings(dataset) == []
    assert get_frame_boxes(dataset, {"1": "a cat", "2": "dog"}) == frames
    assert opened_inputs <= set(list_input_files(Read(read=root)))
    assert set(root.rglob("*")) == paths_before


@pytest.mark.parametrize("generate", generators.GENERATORS)
@pytest.mark.parametrize("conversion", TEXT_CONVERSIONS)
def test_text_conventions_do_not_change_the_result(tmp_path, generate, conversion):
    convert = TEXT_CONVERSIONS[conversion]
    files = {
        name: convert(content) if isinstance(content, str) else content for name, content in generate(FRAMES).items()
    }
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_errors_and_warnings(dataset) == []
    assert get_frame_boxes(dataset, {"1": "cat", "2": "dog"}) == FRAMES


@pytest.mark.parametrize("generate", generators.GENERATORS)
def test_upper_case_suffixes_do_not_change_the_result(tmp_path, generate):
    files = {}
    for name, content in generate(FRAMES).items():
        stem, _, suffix = name.rpartition(".")
        is_renamed = suffix != "json" and "masks/" not in name
        files[f"{stem}.{suffix.upper()}" if is_renamed else name] = content
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_errors_and_warnings(dataset) == []
    assert get_frame_boxes(dataset, {"1": "cat", "2": "dog"}) == FRAMES


@pytest.mark.parametrize(
    "files",
    [
        merge_files(*(generators.generate_replicator(FRAMES, f"{camera}/", nested=True) for camera in "ab")),
        merge_files(*(generators.generate_replicator(FRAMES, nested=True, prefix=f"{camera}_") for camera in "ab")),
        merge_files(*(generators.generate_kitti_writer(FRAMES, camera, ("image_02", "label_02")) for camera in "ab")),
        merge_files(*(generators.generate_kitti_writer(FRAMES, f"RenderProduct_{camera}/Camera") for camera in "ab")),
        merge_files(*(generators.generate_ndds(FRAMES, f".{camera}") for camera in "ab")),
        generate_two_solo_cameras(is_second_labeled=True),
    ],
    ids=["directories", "common directory", "kitti", "render products", "ndds", "solo"],
)
def test_cameras_have_their_own_boxes_and_share_a_group_per_frame(tmp_path, files):
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_errors_and_warnings(dataset) == []
    assert dataset.images["camera"].n_unique() == 2
    for (camera,), images in dataset.images.group_by("camera"):
        assert get_frame_boxes(dataset.with_images(images)) == FRAMES, camera
    assert dataset.images.group_by("unit").agg(pl.col("camera").n_unique())["camera"].to_list() == [2] * 4


@pytest.mark.parametrize(
    ("files", "scenes"),
    [
        (generators.generate_solo(FRAMES), ["sequence.0", "sequence.1"]),
        (generators.generate_unity_legacy(FRAMES), ["Datasetc3/s0", "Datasetc3/s1"]),
        (
            generators.generate_bop(FRAMES[:2]) | generators.generate_bop(FRAMES[2:], "test/000000", "_cam1"),
            ["test/000000", "train_pbr/000000"],
        ),
        (generators.generate_kubric(FRAMES[:2]) | generators.generate_kubric(FRAMES[2:], "1/"), ["0", "1"]),
    ],
    ids=["solo", "legacy", "bop", "kubric"],
)
def test_scenes_are_independent_groups(tmp_path, files, scenes):
    images = load_run(write_files(tmp_path / "out", files)).images
    assert sorted(images.group_by("unit").agg("scene")["scene"].to_list()) == [[scene] * 2 for scene in scenes]


def test_scene_groups_differ_between_runs_and_match_in_a_part_of_one_run(tmp_path):
    first_run = write_files(tmp_path / "a", generators.generate_solo(FRAMES))
    second_run = write_files(tmp_path / "b", generators.generate_solo(FRAMES))
    first_groups = set(load_run(first_run).images["group"])
    assert first_groups.isdisjoint(load_run(second_run).images["group"])
    assert set(load_run(first_run / "sequence.1").images["group"]) < first_groups


SOLO_METRICS = [
    {
        "@type": f"{generators.SOLO_TYPE_PREFIX}OcclusionMetric",
        "sensorId": "camera",
        "values": [{"instanceId": 0, "percentVisible": 0.25}],
    },
    {"id": "metadata", "values": [{"light": {"intensity": 2.5}, "instances": []}]},
    {"id": "scenario_iteration", "value": 3},
]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            generators.generate_solo(FRAMES, metrics=SOLO_METRICS),
            {"camera": "camera", "light_intensity": "2.5", "visibility": "0.25"},
        ),
        (
            generators.generate_replicator(FRAMES, occlusion=0.75),
            {"asset": "/World/cat; /World/dog", "visibility": "0.25"},
        ),
        (generators.generate_kubric(FRAMES), {"asset": "cat_01; dog_01", "background": "studio", "frame": "0"}),
        (generators.generate_datadreamer(FRAMES), {"prompt": "prompt 0"}),
        (generators.generate_hf_directory(FRAMES), {"light": "dim", "split": "train"}),
    ],
    ids=["solo", "replicator", "kubric", "datadreamer", "huggingface"],
)
def test_generator_metadata_becomes_columns(tmp_path, files, expected):
    first_image = load_run(write_files(tmp_path / "out", files)).images.row(0, named=True)
    assert {name: first_image[name] for name in expected} == expected
    assert "scenario_iteration" not in first_image


def test_objects_below_min_visibility_are_ignored_regions(tmp_path):
    files = generators.generate_replicator(FRAMES, "a/") | generators.generate_replicator([[CAT]], "b/", occlusion=0.95)
    root = write_files(tmp_path / "out", files)
    assert load_run(root).objects.height == 4
    dataset = load_run(root, min_visibility=0.1)
    assert dataset.boxes["crowd"].to_list() == [False, False, False, True]
    assert sum(len(image.labels) for image in list_training_images(dataset, ["cat", "dog"])) == 3


def test_bop_has_a_default_min_visibility(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_bop(FRAMES, visibility=0.05))
    assert load_run(root).objects.height == 0
    assert load_run(root, min_visibility=0).objects.height == 3


def test_min_visibility_without_visibility_values_is_an_error(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_kitti(FRAMES))
    assert get_finding_kinds(load_run(root, min_visibility=0.1)) == ["no_visibility"]


def test_dont_care_region_is_ignored_in_every_class(tmp_path):
    files = generators.generate_kitti([[CAT, ("DontCare", 60, 0, 80, 20)], [DOG]])
    dataset = load_run(write_files(tmp_path / "out", files))
    dataset = dataset.with_boxes(dataset.boxes)
    true_positives = dataset.objects.select("image_id", "class", score=0.5, **{name: name for name in CXCYWH})
    in_region = build_detections([(0, name, 0.9, 0.9, 0.1, 0.1, 0.1) for name in ("cat", "dog")])
    in_region = in_region.with_columns(image_id=pl.lit(dataset.images["image_id"][0]))
    detections = pl.concat([true_positives, in_region])
    assert compute_map50(dataset, detections) == pytest.approx(1)
    assert compute_map50(dataset.with_boxes(dataset.objects), detections) < 0.6


def test_replicator_loose_boxes_are_read_on_request_or_without_tight_boxes(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_replicator([[CAT]]))
    assert get_frame_boxes(load_run(root, boxes="whole")) == [[("cat", 6, 6, 40, 36)]]
    for file in root.glob("*tight*"):
        file.unlink()
    assert get_frame_boxes(load_run(root)) == [[("cat", 6, 6, 40, 36)]]


def test_bop_visible_boxes_are_read_on_request(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_bop([[CAT]]))
    assert get_frame_boxes(load_run(root, boxes="visible")) == [[("1", 8, 6, 12, 10)]]


def test_bop_scene_is_read_from_the_native_files_or_else_the_coco_file(tmp_path):
    coco_text = json.dumps(build_coco_json({"rgb/000000.jpg": [("1", 8, 6, 12, 10)]}))
    extra_files = {"train_pbr/000000/scene_gt_coco.json": coco_text, "models/obj_1.png": None}
    root = write_files(tmp_path / "out", generators.generate_bop([[CAT]]) | extra_files)
    dataset = load_run(root)
    assert get_frame_boxes(dataset) == [[("1", *CAT[1:])]]
    assert get_finding_kinds(dataset, "warning") == ["unrecorded"]
    assert get_finding_kinds(dataset, "error") == []
    (root / "train_pbr/000000/scene_gt_info.json").unlink()
    assert get_frame_boxes(load_run(root)) == [[("1", 8, 6, 12, 10)]]
    (root / "train_pbr/000000/scene_gt_coco.json").unlink()
    with pytest.raises(UserError, match="calc_gt_info"):
        load_run(root)


def test_generated_boxes_are_clipped_or_dropped_without_a_warning(tmp_path):
    files = generators.generate_ndds([[("cat", -9, 6, 40, 99), ("dog", 90, 6, 99, 9), ("dog", 0, 0, 0, 0)]])
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_frame_boxes(dataset) == [[("cat", 0, 6, 40, 60)]]
    assert get_errors_and_warnings(dataset) == []


def test_replicator_row_of_an_invisible_object_is_dropped(tmp_path):
    invisible_row = (0, 2**31 - 1, 2**31 - 1, 1 - 2**31, 1 - 2**31, -1)
    array = generators.encode_npy([invisible_row, (0, 8, 6, 39, 35, np.nan)])
    files = generators.generate_replicator([[CAT, CAT]]) | {"bounding_box_2d_tight_0000.npy": array}
    assert get_frame_boxes(load_run(write_files(tmp_path / "out", files))) == [[CAT]]


def test_render_without_a_record_is_not_an_empty_image_unless_accepted(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_solo(FRAMES))
    (root / "sequence.1/step0.frame_data.json").unlink()
    dataset = load_run(root)
    assert get_frame_boxes(dataset) == [FRAMES[0], [], []]
    assert get_finding_kinds(dataset, "warning") == ["unrecorded"]
    assert len(load_run(root, accept="no_labels")) == 4


def test_camera_without_a_box_labeler_is_skipped(tmp_path):
    dataset = load_run(write_files(tmp_path / "out", generate_two_solo_cameras(is_second_labeled=False)))
    assert set(dataset.images["camera"]) == {"a"}
    assert get_finding_kinds(dataset, "warning") == ["unrecorded"]


def test_run_with_only_3d_boxes_is_an_error(tmp_path):
    dataset = load_run(write_files(tmp_path / "out", generators.generate_solo([None, None])))
    assert get_finding_kinds(dataset) == ["no_labels"]


def test_kitti_may_omit_empty_label_files_and_the_unlabeled_camera_is_skipped(tmp_path):
    files = {name: content for name, content in generators.generate_kitti(FRAMES).items() if content != ""}
    files |= {f"training/image_3/{index:06}.png": None for index in range(4)}
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_frame_boxes(dataset) == FRAMES
    assert get_finding_kinds(dataset) == []


def test_label_studio_upload_matches_an_image_that_roboflow_renamed(tmp_path):
    names = [f"a_jpg.rf.{index:032x}.jpg" for index in range(4)]
    tasks = [
        generators.create_studio_task(f"/data/upload/1/0a1b2c3d-{name}", generators.create_studio_values(boxes))
        for name, boxes in zip(names, FRAMES, strict=True)
    ]
    root = write_files(tmp_path / "out", dict.fromkeys(names) | {"p.json": json.dumps(tasks)})
    assert get_frame_boxes(load_run(root)) == FRAMES


def test_corrupt_label_studio_cell_is_an_error(tmp_path):
    files = generators.generate_label_studio_csv(FRAMES)
    files["project.csv"] = files["project.csv"].replace('1.jpg,""', "1.jpg,see image")
    dataset = load_run(write_files(tmp_path / "out", files))
    assert get_finding_locations(dataset, "error")[0] == ("unreadable_file", "project.csv", 3)
    assert "`label`" in get_error_text(dataset)


def test_record_does_not_match_an_image_of_another_scene(tmp_path):
    root = write_files(tmp_path / "out", generators.generate_solo(FRAMES))
    (root / "sequence.0/step0.camera.png").unlink()
    assert get_finding_kinds(load_run(root)) == ["missing_image"]


def test_video_may_start_late_and_skip_frames(tmp_path):
    dataset = load_run(write_files(tmp_path / "out", generators.generate_cvat_video(FRAMES, first=30, step=5)))
    assert get_frame_boxes(dataset) == FRAMES
    assert dataset.images["frame"].to_list() == ["30", "35", "40", "45"]
    assert dataset.images["unit"].n_unique() == 1
    assert dataset.boxes["track"].to_list() == ["00", "01", "20"]


def test_numpy_files_are_never_unpickled(tmp_path):
    marker = tmp_path / "unpickled"

    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (marker,)

    for payload in (generators.encode_npy([MarkerWriter()], object), pickle.dumps(MarkerWriter())):
        files = generators.generate_replicator([[CAT]]) | {"bounding_box_2d_tight_0000.npy": payload}
        assert "unreadable_file" in get_finding_kinds(load_run(write_files(tmp_path / "out", files)))
    assert not marker.exists()


OUTSIDE_IMAGE = "../far/a.jpg"
OUTSIDE_CAPTURE = generators.create_solo_capture(0, "c", [CAT]) | {"filename": OUTSIDE_IMAGE}


@pytest.mark.parametrize(
    "files",
    [
        {"b.json": json.dumps(build_coco_json({OUTSIDE_IMAGE: [CAT]}))},
        export_csv({OUTSIDE_IMAGE: [CAT]}),
        {
            "metadata.jsonl": json.dumps(
                {"file_name": OUTSIDE_IMAGE, "objects": generators.create_hf_objects([CAT, DOG])}
            )
        },
        {"step0.frame_data.json": json.dumps({"captures": [OUTSIDE_CAPTURE]})},
    ],
    ids=["coco", "csv", "huggingface", "solo"],
)
def test_image_path_outside_the_dataset_must_be_accepted(tmp_path, files):
    write_files(tmp_path, {"far/a.jpg": None})
    root = write_files(tmp_path / "ds", files)
    (annotation_file,) = files
    for path in (root, root / annotation_file):
        with pytest.raises(UserError, match="outside_paths"):
            load_run(path)
        assert tmp_path / "far/a.jpg" not in list_input_files(Read(read=path))
        assert get_frame_boxes(load_run(path, accept="outside_paths"))[0][0] == CAT


def test_mask_path_outside_the_dataset_is_an_error(tmp_path):
    files = generators.generate_cocosynth([[CAT]])
    files["../mask.png"] = files["masks/0.png"]
    files["mask_definitions.json"] = files["mask_definitions.json"].replace("masks/0", "../mask")
    assert "outside_paths" in get_error_text(load_run(write_files(tmp_path / "out", files)))


@pytest.mark.parametrize("stored_path", ["../../../x.png", None])
def test_embedded_images_are_extracted_only_into_the_results(tmp_path, stored_path):
    root = write_files(tmp_path / "hub", generators.generate_hf_parquet(FRAMES, stored_path))
    paths = load_run(root).images["path"]
    assert paths.n_unique() == 4
    assert all(Path(path).resolve().is_relative_to(tmp_path / "results/d") for path in paths)


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
@pytest.mark.parametrize("unit_size", [(1, 1), SIZE], ids=["pixels", "normalized"])
def test_hugging_face_box_format_is_inferred_if_only_one_fits(tmp_path, box_format, unit_size):
    def create_objects(boxes):
        objects = []
        for name, left, top, right, bottom in boxes:
            values = [left, top, right, bottom]
            if box_format == "cxcywh":
                values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            objects.append({"bbox": np.divide(values, unit_size * 2).tolist(), "label": name})
        return objects

    root = write_files(tmp_path / "out", generators.generate_hf_directory(FRAMES, create_objects))
    assert get_frame_boxes(load_run(root)) == FRAMES
    assert get_frame_boxes(load_run(root, box_format=box_format)) == FRAMES


def test_ambiguous_box_format_names_the_candidates_and_the_key(tmp_path):
    with pytest.raises(UserError, match=r"`xywh`.*`xyxy`.*`box_format`"):
        load_run(write_files(tmp_path / "hub", generators.generate_hf_directory([[CAT]])))


def test_ambiguous_file_format_names_the_candidates_and_the_key(tmp_path):
    content = build_coco_json({"a.jpg": [CAT]}) | {"shapes": []}
    root = write_files(tmp_path / "out", {"a.jpg": None, "a.json": json.dumps(content)})
    assert re.search("coco.*labelme.*`format`", get_error_text(load_run(root)))
    assert get_frame_boxes(load_run(root, format="coco")) == [[CAT]]


def test_instance_masks_are_recognized_by_their_directory(tmp_path):
    dataset = load_run(write_masks(tmp_path, "instances", (300, 4000), np.uint16))
    assert get_frame_boxes(dataset) == CLASSLESS_FRAMES


def test_ambiguous_masks_require_their_type(tmp_path):
    root = write_masks(tmp_path, "masks", (255, 255))
    with pytest.raises(UserError, match=r"`masks: instances`.*`masks: classes`"):
        load_run(root)
    assert get_frame_boxes(load_run(root, masks="classes"), {"255": "object"}) == CLASSLESS_FRAMES


def test_label_studio_reads_every_shape_and_skips_cancelled_tasks(tmp_path):
    (rectangle,) = generators.create_studio_values([CAT])
    del rectangle["rectanglelabels"]
    values_by_task = [
        [rectangle, rectangle | {"labels": ["cat"]}, rectangle | {"text": ["a comment"]}],
        [{"points": [[10, 10], [50, 10], [30, 60]], "polygonlabels": ["cat"]}],
        [{"x": 30, "y": 35, "radiusX": 18.75, "radiusY": 16 / 0.6, "rotation": 90, "ellipselabels": ["cat"]}],
        [],
    ]
    tasks = [
        generators.create_studio_task(f"s3://bucket/{index}.jpg", values) for index, values in enumerate(values_by_task)
    ]
    tasks[2]["annotations"][0]["result"][0] |= {"original_width": 80, "original_height": 60}
    tasks[3]["annotations"][0]["was_cancelled"] = True
    root = write_files(tmp_path / "out", {f"{index}.jpg": None for index in range(4)} | {"p.json": json.dumps(tasks)})
    for path in (root, root / "p.json"):
        dataset = load_run(path)
        assert get_frame_boxes(dataset) == [[CAT]] * 3
        assert get_finding_kinds(dataset, "warning")[0] == "unrecorded"


def test_label_studio_annotations_of_one_task_must_agree(tmp_path):
    annotations = [generators.create_studio_values([box]) for box in (CAT, DOG)]
    tasks = [generators.create_studio_task("0.jpg", *annotations)]
    dataset = load_run(write_files(tmp_path / "out", {"0.jpg": None, "p.json": json.dumps(tasks)}))
    assert get_finding_kinds(dataset) == ["conflicting_labels"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("0 .3 .35 .4 .5 .9 1\n0 .5 .5 .2 .2 .8 2", {}),
        ("0 .3 .35 .4 .5 .9 1\n0 .5 .5 .2 .2 .8", {}),
        ("0 .3 .35 .4 .5 .9 1", {"box_format": "cxcywh"}),
    ],
)
def test_yolo_row_may_end_in_a_confidence_and_a_track_id(tmp_path, text, options):
    dataset = load_run(write_files(tmp_path / "out", {"a.jpg": None, "a.txt": text, "classes.txt": "cat"}), **options)
    assert get_errors_and_warnings(dataset) == []
    assert get_frame_boxes(dataset)[0][0] == CAT


@pytest.mark.parametrize(
    ("text", "expected_detail"),
    [("0 .3 .35 .4 .5 .9 1", "`box_format: cxcywh`"), ("0 .97 .3 .35 .4 .5", "`class confidence cx cy w h`")],
)
def test_yolo_row_with_ambiguous_extra_values_is_an_error(tmp_path, text, expected_detail):
    dataset = load_run(write_files(tmp_path / "out", {"a.jpg": None, "a.txt": text, "classes.txt": "cat"}))
    assert get_finding_kinds(dataset) == ["bad_row"]
    assert expected_detail in get_error_text(dataset)
