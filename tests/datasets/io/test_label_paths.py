"""The key `labels`, and directories in `exclude`."""

import json
import shutil
from pathlib import Path

import pytest
from datasets.io import generators
from datasets.io.exports import (
    CAT,
    CAT_ROW,
    DOG,
    WRITERS,
    YOLO_ROW,
    build_coco_json,
    get_box_rows,
    get_finding_locations,
    load_dataset,
    write_files,
)
from PIL import Image

from synthtrial.core.errors import UserError
from synthtrial.datasets.context import Context
from synthtrial.datasets.io.input_files import get_input_states, list_input_files
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose
from synthtrial.study.reading import Read

LABELS = {"a.jpg": [CAT], "b.jpg": [DOG, CAT]}
SIBLINGS = {
    "trainA/1.jpg": None,
    "trainA/2.jpg": None,
    "trainB/9.jpg": None,
    "labelA/1.txt": YOLO_ROW,
    "labelA/2.txt": "",
}
OTHER_ROW = "0 0.5 0.5 0.2 0.2\n"


def assert_no_findings(dataset):
    assert get_finding_locations(dataset, "error") == []
    assert get_finding_locations(dataset, "warning") == []


@pytest.mark.parametrize("writer", WRITERS)
def test_every_annotation_format_is_read_from_another_directory(tmp_path, writer):
    images = {f"images/{name}": None for name in LABELS}
    expected = load_dataset(write_files(tmp_path / "together", images | writer(LABELS)))
    labels = write_files(tmp_path / "elsewhere/truth", writer(LABELS))
    dataset = load_dataset(write_files(tmp_path / "frames", dict.fromkeys(LABELS)), labels=labels)
    assert_no_findings(dataset)
    assert get_box_rows(dataset) == get_box_rows(expected)


@pytest.mark.parametrize(
    "writer",
    [
        generators.generate_replicator,
        generators.generate_kitti_writer,
        generators.generate_kitti,
        generators.generate_solo,
        generators.generate_unity_legacy,
        generators.generate_bop,
        generators.generate_kubric,
        generators.generate_ndds,
        generators.generate_datadreamer,
        generators.generate_cocosynth,
        generators.generate_label_studio,
        generators.generate_cvat_video,
    ],
)
def test_every_generator_is_read_with_its_images_moved_away(tmp_path, writer):
    root = write_files(tmp_path / "run", writer([[CAT], [DOG, CAT]]))
    expected = load_dataset(root)
    images = [path for path in map(Path, expected.images["path"]) if path.is_relative_to(root)]
    for image in images:
        target = tmp_path / "moved" / image.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(image, target)
    dataset = load_dataset(tmp_path / "moved", labels=root)
    assert get_finding_locations(dataset, "error") == []
    assert get_box_rows(dataset) == get_box_rows(expected)


def test_masks_are_read_from_another_directory(tmp_path):
    write_files(tmp_path, {"frames/1.jpg": None})
    mask = Image.new("L", (80, 60))
    mask.paste(1, CAT[1:])
    (tmp_path / "gt").mkdir()
    mask.save(tmp_path / "gt/1.png")
    dataset = load_dataset(tmp_path / "frames", labels=tmp_path / "gt", masks="instances", class_map={"*": "cat"})
    assert get_box_rows(dataset) == [CAT_ROW]


@pytest.mark.parametrize("class_list", ["classes.txt", "trainA/classes.txt", "labelA/classes.txt"])
def test_class_names_are_read_beside_the_images_or_the_labels(tmp_path, class_list):
    write_files(tmp_path, SIBLINGS | {class_list: "cat"})
    spec = Read(read=tmp_path / "trainA", labels=tmp_path / "labelA")
    dataset = load_dataset(spec.read, labels=spec.labels)
    assert_no_findings(dataset)
    assert len(dataset) == 2
    assert get_box_rows(dataset) == [CAT_ROW]
    assert tmp_path / class_list in list_input_files(spec)


def test_labels_replace_the_annotations_beside_the_images_and_keep_their_splits(tmp_path):
    write_files(tmp_path, {"ds/1.jpg": None, "ds/1.txt": OTHER_ROW, "ds/val.txt": "1.jpg", "new/1.txt": YOLO_ROW})
    dataset = load_dataset(tmp_path / "ds", labels=tmp_path / "new/1.txt", names=["cat"])
    assert_no_findings(dataset)
    assert dataset.splits == ["val"]
    assert get_box_rows(dataset) == [CAT_ROW]


@pytest.mark.parametrize(("path", "image_count"), [("frames", 2), ("frames/day", 1)])
def test_subdirectories_distinguish_equal_names(tmp_path, path, image_count):
    files = {"frames/day/1.jpg": None, "frames/night/1.jpg": None, "gt/day/1.txt": YOLO_ROW, "gt/night/1.txt": ""}
    write_files(tmp_path, files | {"gt/dusk/1.txt": OTHER_ROW})
    dataset = load_dataset(tmp_path / path, labels=tmp_path / "gt", names=["cat"])
    assert get_finding_locations(dataset, "error") == []
    assert len(dataset) == image_count
    assert get_box_rows(dataset) == [CAT_ROW]
    assert dataset.boxes["image_id"][0] == dataset.images["image_id"][0]


def test_several_paths_share_one_file_or_have_one_each(tmp_path):
    write_files(tmp_path, {"x/a.jpg": None, "y/b.jpg": None, "gt/all.json": json.dumps(build_coco_json(LABELS))})
    dataset = load_dataset([tmp_path / "x", tmp_path / "y"], labels=tmp_path / "gt/all.json")
    assert_no_findings(dataset)
    assert dataset.boxes.height == 3
    assert get_finding_locations(load_dataset(tmp_path / "x", labels=tmp_path / "gt"), "warning") == [
        ("missing_image", "all.json", None)
    ]

    write_files(tmp_path, {"p/1.jpg": None, "q/1.jpg": None, "one/1.txt": YOLO_ROW, "two/1.txt": ""})
    paths = [tmp_path / "p", tmp_path / "q"]
    assert get_box_rows(load_dataset(paths, labels=[tmp_path / "one", tmp_path / "two"], names=["cat"])) == [CAT_ROW]
    shared = load_dataset(paths, labels=tmp_path / "one", names=["cat"])
    assert get_finding_locations(shared, "error") == [("ambiguous_image", "1.txt", None)]


def test_labels_that_are_missing_or_match_no_image_are_errors(tmp_path):
    write_files(tmp_path, SIBLINGS)
    assert ("missing_image", "1.txt", None) in get_finding_locations(
        load_dataset(tmp_path / "trainB", labels=tmp_path / "labelA"), "error"
    )
    with pytest.raises(UserError, match="labelB"):
        load_dataset(tmp_path / "trainA", labels=tmp_path / "labelB")


def test_edited_added_and_removed_label_files_change_the_input_state(tmp_path):
    root = write_files(tmp_path / "ds", SIBLINGS)
    spec = Read(read=root / "trainA", labels=root / "labelA")
    states = [get_input_states(spec, tmp_path / "cache.json")]
    assert get_input_states(spec, tmp_path / "cache.json") == states[0]
    for files in ({"labelA/2.txt": OTHER_ROW}, {"labelA/more/3.txt": ""}):
        write_files(root, files)
        states.append(get_input_states(spec, tmp_path / "cache.json"))
    (root / "labelA/1.txt").unlink()
    assert len({*states, get_input_states(spec, tmp_path / "cache.json")}) == 4


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            SIBLINGS
            | {f"copy/{name}.{suffix}": text for name in "12" for suffix, text in (("jpg", None), ("txt", ""))},
            "labelA",
        ),
        ({"trainA/x/1.jpg": None, "trainA/y/1.jpg": None, "gt/x/1.txt": "", "gt/y/1.txt": ""}, "gt"),
        ({"trainA/a.jpg": None, "gt/all.json": json.dumps(build_coco_json({"a.jpg": [CAT]}))}, "gt/all.json"),
    ],
)
def test_the_hint_names_a_labels_path_that_works(tmp_path, files, expected):
    root = write_files(tmp_path / "ds", files)
    context = Context("d", None, DatasetStore(tmp_path), 1, Purpose(needs_labels=True))
    dataset = read.build_dataset(Read(read=root / "trainA"), context)
    assert f"`labels: {root / expected}`" in dataset.findings[0].message
    corrected = read.build_dataset(Read(read=root / "trainA", labels=root / expected), context)
    assert get_finding_locations(corrected, "error") == []


@pytest.mark.parametrize("as_list", [False, True])
def test_an_excluded_directory_is_not_read(tmp_path, as_list):
    root = write_files(tmp_path, SIBLINGS | {"trainB/broken.jpg": "not an image", "skip.lst": "trainB/"})
    dataset = load_dataset(root, exclude=root / ("skip.lst" if as_list else "trainB"), names=["cat"])
    assert_no_findings(dataset)
    assert dataset.images["image_id"].to_list() == ["d/trainA/1.jpg", "d/trainA/2.jpg"]


@pytest.mark.parametrize(
    "labels",
    [
        {"labels/good/1.txt": YOLO_ROW, "labels/bad/1.txt": OTHER_ROW},
        {"labels/1.txt": YOLO_ROW, "images/bad/notes.json": "{"},
        {"all.json": json.dumps(build_coco_json({"images/good/1.jpg": [CAT], "images/bad/1.jpg": [DOG]}))},
    ],
)
def test_the_labels_of_an_excluded_directory_reach_no_other_image(tmp_path, labels):
    root = write_files(tmp_path / "ds", {"images/good/1.jpg": None, "images/bad/1.jpg": None} | labels)
    (tmp_path / "link").symlink_to(root / "images/bad")
    dataset = load_dataset(root, exclude=tmp_path / "link", names=["cat"])
    assert_no_findings(dataset)
    assert len(dataset) == 1
    assert get_box_rows(dataset) == [CAT_ROW]


def test_labels_and_an_excluded_directory_combine(tmp_path):
    files = {"frames/good/1.jpg": None, "frames/bad/1.jpg": None, "gt/good/1.txt": YOLO_ROW, "gt/bad/1.txt": OTHER_ROW}
    write_files(tmp_path, files)
    dataset = load_dataset(tmp_path / "frames", labels=tmp_path / "gt", exclude=tmp_path / "frames/bad", names=["cat"])
    assert_no_findings(dataset)
    assert len(dataset) == 1
    assert get_box_rows(dataset) == [CAT_ROW]
