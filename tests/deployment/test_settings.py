"""Which runs a study exports, on which images they are calibrated, and which export is recommended."""

import polars as pl
import pytest
from builders import TINY_YOLO, build_labeled_dataset, write_study

from synthtrial.core.errors import UserError
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment.calibration import select_calibration_images
from synthtrial.deployment.timing import mark_recommended_exports
from synthtrial.workflow.study_loading import open_study


def build_design(directory, edge, **keys):
    detectors = {"yolo": TINY_YOLO, "rcnn": {"type": "faster_rcnn"}}
    regimes = {
        "a": {"train": "train"},
        "b": {"train": "train", "seeds": [5]},
        "c": {"train": "train", "detectors": ["rcnn"]},
    }
    datasets = {name: {"read": name} for name in ("train", "val", "test", "other")}
    defaults = {"seeds": [7, 5], "datasets": datasets, "detectors": detectors, "regimes": regimes, "edge": edge}
    return open_study(write_study(directory, test=["test", "other"], **defaults | keys)).design


@pytest.mark.parametrize(
    ("edge", "expected_runs"),
    [
        (None, []),
        ({"regimes": ["a", "b"]}, ["yolo/a/seed-7", "yolo/b/seed-5"]),
        ({"regimes": ["a", "b"], "seeds": [5, 7]}, ["yolo/a/seed-7", "yolo/a/seed-5", "yolo/b/seed-5"]),
        ({"regimes": "a", "seeds": 5, "detectors": "yolo"}, ["yolo/a/seed-5"]),
    ],
)
def test_edge_selects_the_exported_runs(tmp_path, edge, expected_runs):
    assert list(map(str, build_design(tmp_path, edge).exported_runs)) == expected_runs


@pytest.mark.parametrize(
    ("edge", "expected_pattern"),
    [
        ({"regimes": ["A"]}, "'A'.*'a'"),
        ({"regimes": ["c"]}, "'c'"),
        ({"regimes": ["b"], "seeds": [7]}, "'b'"),
        ({"regimes": ["a"], "seeds": [7, 9]}, r"seeds?\b.*\b9\b"),
        ({"regimes": ["a"], "detectors": ["rcnn"]}, "'rcnn'"),
        ({"regimes": ["a"], "calibration": "validation"}, "`validation`"),
        ({"regimes": ["a"], "calibration": "test"}, "train, validation"),
    ],
)
def test_an_invalid_setting_is_rejected_with_the_value(tmp_path, edge, expected_pattern):
    with pytest.raises(UserError, match=f"(?s)edge.*{expected_pattern}"):
        build_design(tmp_path, edge)


def test_calibration_excludes_every_image_that_shares_pixels_with_a_test_set(tmp_path):
    def build_images(**parents_by_hash):
        hashes = list(parents_by_hash)
        return build_labeled_dataset([[]] * len(hashes), sha256=hashes, parents=list(parents_by_hash.values()))

    train = build_images(z=["z"], t=["t"], derived=["x", "o"], like_test=["like_test"], like_val=["like_val"], b=["b"])
    datasets = {
        "train": train,
        "val": build_images(v=["v"]),
        "test": build_images(t=["t"]),
        "other": build_images(o=["o"]),
    }
    leaks = pl.DataFrame({"train_sha256": ["like_test", "like_val"], "eval_sha256": ["t", "v"]})

    def select_hashes(**edge):
        design = build_design(tmp_path, {"regimes": ["a"]} | edge, validation="val", leakage={"allow": "all"})
        run = next(iter(design.runs))
        return select_calibration_images(design, run, DatasetStore(tmp_path, dict(datasets)), leaks)["sha256"].to_list()

    assert select_hashes() == ["b", "like_val", "z"]
    assert select_hashes(calibration_images=1) == ["b"]
    assert select_hashes(calibration="validation") == ["v"]
    datasets["val"] = datasets["test"]
    with pytest.raises(UserError, match=r"edge\.calibration.* val "):
        select_hashes(calibration="validation")


def test_only_the_fastest_valid_export_is_recommended():
    table = pl.DataFrame(
        {
            "seed": [0, 0, 0, 1, 1, 1, 2, 2, 2],
            "format": ["torch", "fp32", "int8"] * 3,
            "latency_ms": [1.0, 3.0, 2.0] * 3,
            "valid": [True, True, True, True, True, False, True, False, False],
        }
    ).with_columns(detector=pl.lit("d"), regime=pl.lit("r"), fold=None)
    assert mark_recommended_exports(table).filter("recommended")["seed", "format"].rows() == [(0, "int8"), (1, "fp32")]
