import re

import numpy as np
import polars as pl
import pytest
from builders import build_labeled_dataset
from scipy.stats import ks_2samp

from synthtrial.audit import label_health
from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.dataset import Dataset

TEMPLATE = np.array([0.5, 0.5, 0.315, 0.525])


def create_dataset(boxes, per_image=1, splits=None, classes="pile"):
    image_ids = [f"d/{index}" for index in range(len(boxes) // per_image)]
    images = pl.DataFrame(
        {"image_id": image_ids, "path": image_ids, "sha256": image_ids, "split": splits or [None] * len(image_ids)}
    )
    labels = pl.lit(classes) if isinstance(classes, str) else pl.Series(classes)
    box_image_ids = pl.Series(np.repeat(image_ids, per_image).tolist(), dtype=pl.String)
    table = pl.DataFrame(np.reshape(boxes, (-1, 4)), schema=CXCYWH, orient="row")
    return Dataset.from_tables(images, table.with_columns(labels.alias("class"), image_id=box_image_ids))


def create_varied_boxes(count, seed=0):
    return np.random.default_rng(seed).uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.4, 0.4], (count, 4))


def create_jittered_boxes(count, deviation, center=TEMPLATE):
    return center + np.random.default_rng(1).normal(0, 1, (count, 4)) * deviation


def get_errors(dataset):
    return [finding for finding in label_health.check_labels("d", dataset) if finding.severity == "error"]


@pytest.mark.parametrize(
    "boxes",
    [
        create_jittered_boxes(20, 0),
        create_jittered_boxes(3200, 0),
        create_jittered_boxes(40, 0.005),
        create_jittered_boxes(200, 0.02),
        create_jittered_boxes(100, 0, [0.5, 0.5, 1, 1]),
        np.vstack([create_jittered_boxes(300, 0.01), create_varied_boxes(700)]),
        np.vstack([create_jittered_boxes(50, 0.002, center) for center in create_varied_boxes(8)]),
    ],
    ids=["few", "exact", "slight", "jitter", "whole image", "mixture", "one per scene"],
)
def test_templates_are_collapsed(boxes):
    assert [finding.kind for finding in get_errors(create_dataset(boxes))] == ["label_collapse"]


@pytest.mark.parametrize(
    "boxes",
    [
        create_varied_boxes(2000),
        create_jittered_boxes(3000, [0.01, 0.01, 0.05, 0.05]),
        create_jittered_boxes(100, [0, 0, 0.1, 0.1]),
        create_jittered_boxes(25, 0.004),
        create_jittered_boxes(500, [0.02, 0.02, 0.01, 0.01], [0.5, 0.5, 0.05, 0.05]),
        np.vstack([create_jittered_boxes(40, 0, [0.5, 0.5, 1, 1]), create_varied_boxes(60)]),
        create_varied_boxes(0),
    ],
    ids=["spread", "centered", "exactly centered", "fixed camera", "small and central", "close-ups", "empty"],
)
def test_varied_labels_are_not_collapsed(boxes):
    assert get_errors(create_dataset(boxes)) == []


def test_collapse_of_one_split_names_that_split():
    boxes = np.vstack([create_varied_boxes(900), create_jittered_boxes(50, 0.003)])
    dataset = create_dataset(boxes, splits=["train"] * 900 + ["test"] * 50)
    (error,) = get_errors(dataset)
    assert "50 of the 50" in error.message
    assert "'test'" in error.message
    assert get_errors(dataset.get_split("train")) == []


def test_several_fixed_boxes_are_collapsed():
    assert get_errors(create_dataset(np.tile(create_varied_boxes(3), (30, 1)), per_image=3))


def test_one_static_object_among_moving_ones_is_not_collapsed():
    boxes = np.hstack([create_jittered_boxes(100, 0), create_varied_boxes(100)]).reshape(-1, 4)
    assert get_errors(create_dataset(boxes, per_image=2)) == []


def test_copies_of_a_few_source_images_are_not_collapsed():
    dataset = create_dataset(np.repeat(create_varied_boxes(3), 30, axis=0))
    assert get_errors(dataset)
    parents = pl.Series([[str(index // 30)] for index in range(90)])
    assert get_errors(Dataset(dataset.images.with_columns(parents=parents), dataset.boxes)) == []


def test_measures_describe_the_boxes():
    boxes = np.vstack([create_jittered_boxes(3, 0), create_varied_boxes(3)])
    dataset = create_dataset(boxes, per_image=2, classes=["a"] * 5 + ["b"])
    dataset = dataset.with_boxes(dataset.boxes.tail(4))
    values = dict(label_health.compute_measures("d", dataset).select("measure", "value").rows())
    assert values["w_sd"] == pytest.approx(boxes[2:, 2].std(ddof=1))
    assert values["boxes_per_image_mean"] == pytest.approx(4 / 3)
    assert values["empty_images"] == 1
    assert values["commonest_box_share"] == 0.25
    assert values["class_imbalance"] == 3


def test_measures_of_an_empty_dataset_are_null():
    measures = label_health.compute_measures("d", create_dataset(create_varied_boxes(0)))
    assert measures.filter(measure="w_mean")["value"].item() is None


def test_geometry_distance_is_the_kolmogorov_smirnov_statistic():
    boxes = create_varied_boxes(60)
    test_boxes = create_varied_boxes(45, seed=2) * [1, 1, 0.2, 0.2]
    table = label_health.compare_geometry("d", create_dataset(boxes), "t", create_dataset(test_boxes))
    assert table["distance"][:4].to_list() == pytest.approx(ks_2samp(boxes, test_boxes).statistic)


def test_differences_from_the_test_set_are_findings():
    dataset = create_dataset(create_varied_boxes(60))
    similar_boxes = create_varied_boxes(45, seed=2)
    different_test = create_dataset(similar_boxes * [1, 1, 0.2, 0.2], classes="other")
    findings = label_health.check_geometry("d", dataset, "t", different_test)
    assert [finding.kind for finding in findings] == ["geometry_gap", "missing_class"]
    assert label_health.check_geometry("d", dataset, "t", create_dataset(similar_boxes)) == []


def test_geometry_gaps_are_measured_relative_to_the_longer_image_side():
    def create_squares(size, center_x, image_height):
        boxes = [[("a", center_x + index / 1000, 0.5, size, size * 100 / image_height)] for index in range(20)]
        return build_labeled_dataset(boxes, width=[100] * 20, height=[image_height] * 20)

    dataset = create_squares(0.18, 0.7, 100)
    test = create_squares(0.1, 0.4, 50)
    size_gap, position_gap = label_health.find_geometry_gaps(dataset, test)
    assert size_gap == ("size", pytest.approx(0.18), pytest.approx(0.1))
    assert position_gap == ("cx", pytest.approx(0.7095), pytest.approx(0.4095))
    # The message is the only form in which the user gets the size and the direction of each gap.
    (finding,) = label_health.check_geometry("d", dataset, "t", test)
    assert re.search(r"1\.8.*large.*30%.*right", finding.message)
