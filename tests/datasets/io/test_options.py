"""The settings of `read`: classes, metadata, groups, exclusions, the manifest and provenance."""

import json
import shutil

import pytest
from datasets.io.exports import (
    YOLO_ROW,
    get_finding_locations,
    load_dataset,
    write_files,
    write_image,
)

from synthtrial.core.files import hash_file


@pytest.fixture
def batches(tmp_path):
    files = {f"{batch}/images/1.jpg": None for batch in "ab"} | {f"{batch}/labels/1.txt": YOLO_ROW for batch in "ab"}
    return write_files(tmp_path / "all", files | {"a/classes.txt": "Cat\ndog", "b/classes.txt": "DOG\ncat"})


@pytest.mark.parametrize(
    ("class_map", "classes"),
    [
        ({}, ["cat", "dog"]),
        ({"Dog": None}, ["cat"]),
        ({"*": "DOG"}, ["dog", "dog"]),
        ({"cat": "dog", "*": None}, ["dog"]),
    ],
)
def test_batches_merge_by_class_name(batches, class_map, classes):
    for path in (batches, [batches / "a", batches / "b"]):
        dataset = load_dataset(path, classes=("cat", "dog"), class_map=class_map)
        assert get_finding_locations(dataset, "error") == []
        assert dataset.boxes["class"].to_list() == classes
        assert dataset.images["image_id"].to_list() == ["d/a/images/1.jpg", "d/b/images/1.jpg"]
        assert json.loads(dataset.images["categories"][0])["0"] == classes[0]


def test_the_error_for_an_unknown_class_lists_the_classes_with_their_counts(batches):
    (error,) = [finding for finding in load_dataset(batches, classes=("cat",)).findings if finding.severity == "error"]
    assert error.kind == "unknown_class"
    assert error.line == 1
    assert "Cat (1), DOG (1)" in error.message


def test_batches_without_names_are_not_merged_by_index(batches):
    for batch in "ab":
        (batches / batch / "classes.txt").unlink()
    assert get_finding_locations(load_dataset(batches / "a"), "error") == []
    paths = [batches / "a", batches / "b"]
    assert get_finding_locations(load_dataset(paths), "error") == [("no_class_names", None, None)]
    assert get_finding_locations(load_dataset(paths, class_map={"*": "cat"}), "error") == []


def test_metadata_keeps_its_text_and_replaces_no_reserved_column(batches):
    text = "Scenes\nFile;scene;split;Site\nb\\images\\1.jpg;02;x;n\na/images/1.JPG;01;;n\nc/images/1.jpg;03;z;s\n"
    dataset = load_dataset(batches, metadata=write_files(batches, {"cells.csv": text}) / "cells.csv", group="site")
    assert dataset.images.select("scene", "split", "metadata_split", "group").rows() == [
        ("01", None, None, "n"),
        ("02", None, "x", "n"),
    ]
    assert get_finding_locations(dataset, "error") == []


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("file,x\n1.jpg,1", ("metadata_conflict", "m.csv", 2)),
        ("file,x\n2.jpg,1", ("metadata_missing", "m.csv", None)),
        ("file,x\na/images/1.jpg,1\na/images/1.jpg,2", ("metadata_conflict", "m.csv", 3)),
    ],
)
def test_ambiguous_unmatched_and_conflicting_metadata_rows_are_errors(batches, tmp_path, text, expected_error):
    dataset = load_dataset(batches, metadata=write_files(tmp_path, {"m.csv": text}) / "m.csv")
    assert get_finding_locations(dataset, "error")[0] == expected_error


def test_a_group_pattern_must_match_every_image(tmp_path):
    write_files(tmp_path, {"v1_mp4-1.jpg": None, "v1_mp4-2.jpg": None, "x.jpg": None})
    assert get_finding_locations(load_dataset(tmp_path, group="^(.*)_mp4"), "error") == [("no_group", "x.jpg", None)]
    assert load_dataset(tmp_path, group="^(.*)_mp4|(.*)").images["group"].to_list() == ["v1", "v1", "x.jpg"]


def test_roboflow_copies_are_one_group_within_an_export(tmp_path):
    directories = ("one/train/images", "one/test/images", "two/test/images")
    write_files(
        tmp_path / "images",
        {f"{directory}/0001_jpg.rf.{str(index) * 32}.jpg": None for index, directory in enumerate(directories)},
    )
    train, test, other = (load_dataset(tmp_path / "images" / directory).images["group"][0] for directory in directories)
    assert train == test
    assert other != test
    assert load_dataset(tmp_path / "images/one").images["group"].to_list() == [train, train]


@pytest.mark.parametrize(
    "text",
    ["a/images/1.jpg\n", "{sha}\n", "sha256,path\n{sha},/moved/x.jpg\n" + "0" * 64 + ",b/images/1.jpg", "{sha} *x.jpg"],
)
def test_exclude_takes_names_and_hashes(batches, tmp_path, text):
    write_files(
        tmp_path, {"out.csv": text.format(sha=hash_file(batches / "a/images/1.jpg")), "all/a/labels/1.txt": "bad"}
    )
    dataset = load_dataset(batches, exclude=tmp_path / "out.csv")
    assert get_finding_locations(dataset, "error") == []
    assert dataset.images["image_id"].to_list() == ["d/b/images/1.jpg"]


def test_exclude_keeps_the_copy_that_it_does_not_name(batches, tmp_path):
    leaked = shutil.copy(batches / "b/images/1.jpg", batches / "a/images/1.jpg")
    write_files(tmp_path, {"out.csv": f"sha256,path\n{hash_file(leaked)},{leaked}\n"})
    assert load_dataset(batches, exclude=tmp_path / "out.csv").images["image_id"].to_list() == ["d/b/images/1.jpg"]


def test_exclude_ignores_a_file_of_another_dataset(batches, tmp_path):
    (tmp_path / "out.csv").write_text(f"sha256,path\n,{batches}/a/images/1.jpg\n")
    assert (batches / "a/images/1.jpg").exists()
    dataset = load_dataset(batches / "b", exclude=tmp_path / "out.csv")
    assert get_finding_locations(dataset, "error") == []
    assert len(dataset) == 1


def test_exclude_resolves_errors_and_reports_unmatched_names(batches, tmp_path):
    write_files(
        tmp_path, {"all/a/images/2.jpg": "", "all/a/labels/3.txt": YOLO_ROW, "out.txt": "2.jpg\n3.png\n1.jpg\n4.jpg"}
    )
    errors = get_finding_locations(load_dataset(batches, exclude=tmp_path / "out.txt"), "error")
    assert errors == [("exclude_unmatched", "out.txt", 3), ("exclude_unmatched", "out.txt", 4)]


def test_a_manifest_reveals_changed_missing_and_added_images(tmp_path):
    root = write_files(tmp_path / "ds", dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]))
    write_files(tmp_path, {"sums": "".join(f"{hash_file(path)}  ./{path.name}\n" for path in sorted(root.iterdir()))})
    assert ("manifest_match", "sums", None) in get_finding_locations(
        load_dataset(root, manifest=tmp_path / "sums"), "note"
    )
    write_image(root / "a.jpg", seed=1)
    write_image(root / "d.jpg")
    (root / "b.jpg").unlink()
    errors = get_finding_locations(load_dataset(root, manifest=tmp_path / "sums"), "error")
    assert [error[1:] for error in errors] == [("sums", 1), ("sums", 2), ("d.jpg", None)]


def test_a_missing_license_or_source_is_noted(batches):
    assert [kind for kind, *_ in get_finding_locations(load_dataset(batches), "note")] == ["no_licence", "no_source"]
    write_files(batches, {"README.md": "- Licence: CC0"})
    license_note, source_note = load_dataset(batches, source="our lab").findings
    assert license_note.kind == "licence"
    assert license_note.message.endswith("CC0")
    assert source_note.kind == "source"
    assert source_note.message.endswith("our lab")
