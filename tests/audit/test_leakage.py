from pathlib import Path

import polars as pl
import pytest
from builders import read_dataset, write_yolo
from duplicates.generated_images import create_tiny_images, draw_scene, save_dataset
from PIL import ImageOps
from pydantic import ValidationError

from synthtrial.audit.leakage import LEAKS_SCHEMA, find_leaks
from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import read, simulate
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read
from synthtrial.study.simulation import Simulate


def audit_leaks(train, test, sources=(), allow=()):
    return find_leaks({"train": train}, {}, {"test": test}, sources, Leakage(allow=allow), 1)


def shorten_path(path):
    return "/".join(Path(path).parts[-2:])


def get_leak_pairs(report):
    rows = report.leaks.select("train_path", "eval_path", "kind").iter_rows()
    return {(shorten_path(train_path), shorten_path(eval_path), kind) for train_path, eval_path, kind in rows}


def get_excluded_paths(report):
    return {shorten_path(path) for path in report.exclude["path"]}


def get_severities(report):
    return sorted(finding.severity for finding in report.findings)


def read_paths(directory, *paths, **options):
    return read.build_dataset(Read(read=list(paths), **options), Context("data", None, DatasetStore(directory)))


@pytest.fixture
def leaking_sets(tmp_path):
    train = [draw_scene(0), ImageOps.mirror(draw_scene(1)), draw_scene(5), draw_scene(6)]
    return (
        save_dataset(tmp_path, "train", train, group=[None, None, "film", "other"]),
        save_dataset(tmp_path, "test", [draw_scene(0), draw_scene(1), draw_scene(2)], group=[None, None, "film"]),
    )


def test_leaks_are_classified_and_stop_the_study(leaking_sets):
    report = audit_leaks(*leaking_sets)
    assert get_leak_pairs(report) == {
        ("train/0.png", "test/0.png", "same_bytes"),
        ("train/1.png", "test/1.png", "same_picture"),
        ("train/2.png", "test/2.png", "same_group"),
    }
    assert report.leaks["stops"].all()
    assert get_severities(report) == ["error"] * 3
    assert get_excluded_paths(report) == {"train/0.png", "train/1.png", "train/2.png"}


def test_clean_study_gives_empty_tables(tmp_path):
    report = audit_leaks(
        save_dataset(tmp_path, "train", [draw_scene(0)]), save_dataset(tmp_path, "test", [draw_scene(1)])
    )
    assert report.leaks.schema == LEAKS_SCHEMA
    assert report.leaks.is_empty()
    assert report.exclude.is_empty()
    assert report.findings == ()


def test_exclude_list_removes_the_leaks_and_retains_the_test_copies(leaking_sets, tmp_path):
    report = audit_leaks(*leaking_sets)
    assert not set(report.exclude["sha256"]) & set(leaking_sets[1].images["sha256"])
    report.exclude.write_csv(tmp_path / "leaks.csv")
    remaining = read_paths(tmp_path, tmp_path / "train", tmp_path / "test", exclude=tmp_path / "leaks.csv")
    assert {shorten_path(path) for path in remaining.images["path"]} == {
        "train/3.png",
        "test/0.png",
        "test/1.png",
        "test/2.png",
    }


@pytest.mark.parametrize(
    ("allow", "blocking_indices"),
    [
        ("all", []),
        ("same_group", [0, 1]),
        (["same_bytes", ["train/1.png", "../test/1.png"]], [2]),
        ([["test\\0.png", "train\\0.png"], ["2.png", "2.png"]], [1]),
    ],
)
def test_allowed_leaks_are_warnings_and_do_not_stop(leaking_sets, allow, blocking_indices):
    report = audit_leaks(*leaking_sets, allow=allow)
    expected = {f"train/{index}.png" for index in blocking_indices}
    assert {shorten_path(path) for path in report.leaks.filter("stops")["train_path"]} == expected
    assert get_excluded_paths(report) == expected
    assert get_severities(report) == ["error"] * len(expected) + ["warning"] * (3 - len(expected))


def test_allowed_pair_that_matches_nothing_is_reported(leaking_sets):
    report = audit_leaks(*leaking_sets, allow=[["ain/1.png", "test/1.png"]])
    assert [finding.file for finding in report.findings if finding.kind == "unused_allowance"] == ["ain/1.png"]
    assert report.leaks["stops"].all()


def test_allowed_leak_does_not_hide_another_leak_of_the_same_image(tmp_path):
    train = save_dataset(tmp_path, "train", [draw_scene(0).rotate(180)], group=["film"])
    test = save_dataset(tmp_path, "test", [draw_scene(0), draw_scene(1)], group=["film", "film"])
    assert audit_leaks(train, test, allow="same_group").leaks.filter("stops")["kind"].to_list() == ["same_picture"]
    blocking_leaks = audit_leaks(train, test, allow=[["train/0.png", "test/0.png"]]).leaks.filter("stops")
    assert [shorten_path(path) for path in blocking_leaks["eval_path"]] == ["test/1.png"]


@pytest.mark.parametrize(
    ("allow", "expected_detail"), [(["overlaps"], "'overlap'"), (["a.jpg", "b.jpg"], "brackets"), ([["a.jpg"]], "pair")]
)
def test_malformed_allow_entry_is_rejected_with_a_hint(allow, expected_detail):
    with pytest.raises(ValidationError) as error:
        Leakage(allow=allow)
    assert expected_detail in error.value.errors()[0]["msg"]


def test_derived_image_leaks_through_the_source_images(tmp_path):
    test = save_dataset(tmp_path, "test", [draw_scene(0), draw_scene(1), draw_scene(2)], group=[None, "film", None])
    pool = save_dataset(
        tmp_path, "pool", [draw_scene(4), draw_scene(2).reduce(2), draw_scene(5)], group=["film", None, None]
    )
    frame, copy, unrelated = pool.images["sha256"]
    parents = [[unrelated, test.images["sha256"][0]], [unrelated, frame], [copy], [unrelated]]
    derived = save_dataset(tmp_path, "derived", create_tiny_images(0, 4), parents=parents)
    report = audit_leaks(derived, test, [pool, test, derived])
    assert get_leak_pairs(report) == {
        ("derived/0.png", "test/0.png", "shared_parent"),
        ("derived/1.png", "test/1.png", "same_group"),
        ("derived/2.png", "test/2.png", "same_picture"),
    }
    assert get_excluded_paths(report) == {"pool/0.png", "pool/1.png"}
    # The shared parent is a test image, so excluding it is no fix.
    assert "`exclude`" not in report.findings[0].message
    assert "`exclude`" in report.findings[1].message
    assert get_excluded_paths(audit_leaks(derived, test, [pool], allow=[["pool/1.png", "test/2.png"]])) == {
        "pool/0.png"
    }


def test_shared_parent_is_a_leak_even_if_no_dataset_has_it(tmp_path):
    train = save_dataset(tmp_path, "a", create_tiny_images(0, 1), parents=[["f" * 64]])
    test = save_dataset(tmp_path, "b", create_tiny_images(1, 1), parents=[["f" * 64]])
    assert get_leak_pairs(audit_leaks(train, test)) == {("a/0.png", "b/0.png", "shared_parent")}


def test_validation_must_differ_from_test_but_test_sets_may_overlap(tmp_path):
    validation, first, second = (save_dataset(tmp_path, name, create_tiny_images(0, 1)) for name in ("val", "a", "b"))
    report = find_leaks({}, {"val": validation}, {"a": first, "b": second}, [], Leakage(), 1)
    assert report.leaks.select("train_dataset", "eval_dataset", "stops").rows() == [
        ("val", "a", True),
        ("val", "b", True),
        ("a", "b", False),
    ]
    assert get_severities(report) == ["error", "error", "warning"]
    assert get_excluded_paths(report) == {"val/0.png"}


def test_video_in_both_sets_gives_one_row_per_frame(tmp_path):
    train = save_dataset(tmp_path, "a", create_tiny_images(0, 300), group=["film"] * 300)
    test = save_dataset(tmp_path, "b", create_tiny_images(300, 300), group=["film"] * 300)
    report = audit_leaks(train, test)
    assert report.leaks.height == 300
    assert report.exclude.height == 300
    assert len(report.findings) == 1


@pytest.mark.parametrize("domain", ["render", "field"])
def test_simulated_scenes_of_other_seeds_are_clean(tmp_path, domain):
    specs = [Simulate(simulate="piles", domain=domain, n=32, seed=seed, size=128) for seed in (0, 1)]
    train, test = (
        simulate.build_dataset(spec, Context(f"s{spec.seed}", None, DatasetStore(tmp_path))) for spec in specs
    )
    assert get_leak_pairs(audit_leaks(train, test)) == set()


def audit_own_splits(directory, path):
    dataset = read_paths(directory, path)
    return find_leaks(
        {"train": dataset.get_split("train")},
        {"valid": dataset.get_split("valid")},
        {"test": dataset.get_split("test")},
        [],
        Leakage(),
        2,
    )


def test_burst_sequences_are_detected(public_data, tmp_path):
    assert audit_own_splits(tmp_path, public_data / "exports/roboflow-yolo-bursts").exclude.height >= 15


def test_shared_background_object_is_not_a_leak(public_data, tmp_path):
    assert get_leak_pairs(audit_own_splits(tmp_path, public_data / "exports/roboflow-yolo-polygons")) == set()


@pytest.mark.slow
def test_randomly_split_video_frames_are_detected(public_data, tmp_path):
    leaks = audit_own_splits(tmp_path, public_data / "cones-cubes").leaks
    videos = leaks.select(pl.col("train_path", "eval_path").str.extract(r"([^/]*)_mp4"))
    assert leaks["eval_path"].n_unique() >= 80
    assert (videos["train_path"] == videos["eval_path"]).mean() > 0.98


@pytest.mark.slow
def test_fixed_camera_over_a_conveyor_is_not_a_leak(public_data, tmp_path):
    directory = public_data / "construction-waste"
    train = read_paths(tmp_path, directory / "Amanual", directory / "Acp", directory / "Bcp")
    assert get_leak_pairs(audit_leaks(train, read_paths(tmp_path, directory / "Atest", directory / "Btest"))) == set()


@pytest.mark.parametrize("size", [(40, 32), (80, 64), (160, 128)])
def test_tiny_images_of_simple_shapes_are_not_leaks(tmp_path, size):
    train = read_dataset(write_yolo(tmp_path / "120", 120, 120, "a", size), "a")
    test = read_dataset(write_yolo(tmp_path / "40", 40, 40, "a", size), "a")
    assert audit_leaks(train, test).leaks.rows() == []
