import polars as pl
import pytest

from synthtrial.audit import provenance
from synthtrial.datasets.dataset import Dataset


@pytest.fixture
def dataset():
    """`a` and `b` are the same bytes, `c` is derived from them, and `d` and `e` are Roboflow's copies of one image."""
    images = {
        "image_id": list("abcde"),
        "path": list("abcde"),
        "sha256": list("11234"),
        "parents": [["1"], ["1"], ["1", "9"], ["3"], ["4"]],
        "group": [None, None, None, "roboflow:x/1", "roboflow:x/1"],
        "copy_of": [None, None, None, "3", "3"],
        "split": ["train", "train", "train", "test", "test"],
        "scene": ["01", "01", "02", "02", None],
        "prompt": list("vwxyz"),
    }
    boxes = pl.DataFrame({"image_id": list("aabdd"), "class": list("xyxxx"), "crowd": [False] * 4 + [True]})
    return Dataset.from_tables(pl.DataFrame(images), boxes.with_columns(cx=0.5, cy=0.5, w=0.1, h=0.1))


def test_counts_are_grouped_by_split_stratum_and_class(dataset):
    table = provenance.count_images_and_boxes("d", dataset).drop("dataset")
    assert table.filter(pl.col("by") != "scene").rows() == [
        ("all", "all", None, 5, 4),
        ("all", "all", "x", 3, 3),
        ("all", "all", "y", 1, 1),
        ("split", "test", None, 2, 1),
        ("split", "test", "x", 1, 1),
        ("split", "train", None, 3, 3),
        ("split", "train", "x", 2, 2),
        ("split", "train", "y", 1, 1),
    ]
    scenes = table.filter(pl.col("class").is_null(), by="scene").select("value", "images")
    assert scenes.rows() == [(None, 1), ("01", 2), ("02", 2)]


def test_inventory_and_measures_count_objects_and_source_images(dataset):
    assert provenance.build_inventory("d", dataset)["boxes"].to_list() == [2, 1, 0, 1, 0]
    assert dict(provenance.compute_measures("d", dataset).select("measure", "value").rows()) == {
        "images": 5,
        "distinct_images": 4,
        "source_objects": 2,
        "units": 2,
        "boxes": 4,
        "crowd_regions": 1,
    }


def test_duplicates_are_reported_with_whether_their_labels_differ(dataset):
    assert provenance.find_duplicates("d", dataset).select("path", "same_labels").rows() == [("a", False), ("b", False)]
    assert [finding.kind for finding in provenance.check_provenance("d", dataset)] == [
        "duplicate_labels_differ",
        "few_sources",
    ]
    identically_labeled = dataset.with_boxes(dataset.boxes.filter(pl.col("class") == "x"))
    assert provenance.check_provenance("d", identically_labeled)[0].kind == "duplicate"
