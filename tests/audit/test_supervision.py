import statistics

import pytest
from builders import build_labeled_dataset

from synthtrial.audit.supervision import compute_supervision_measures
from synthtrial.core.errors import UserError

TEMPLATE = ("a", 0.5, 0.5, 0.4, 0.4)
REFERENCE = [
    [("a", 0.5, 0.5, 0.4, 0.4), ("a", 0.5, 0.5, 0.4, 0.2), ("a", 0.1, 0.1, 0.1, 0.1)],  # IoU 1, exactly 1/2, and 0
    [("b", 0.6, 0.5, 0.4, 0.4)],  # 0.12 / 0.20
    [("a", 0.5, 0.5, 0.2, 0.2), ("a", 0.9, 0.9, 0.1, 0.1)],  # 1/4, and 0
    [],
]


def test_measures_equal_the_analytic_values():
    measures = compute_supervision_measures(build_labeled_dataset([[TEMPLATE]] * 9), build_labeled_dataset(REFERENCE))
    expected = {
        "images": 4,
        "instances": 6,
        "omitted_min": 3,
        "omitted_fraction": 0.5,
        "images_matched_50": 2,
        "images_matched_75": 1,
        "instances_matched_50": 3,
        "instances_matched_75": 1,
        "best_iou_mean": (1 + 0.6 + 0.25) / 3,
        "best_iou_median": 0.6,
        "dataset_w_mean": 0.4,
        "dataset_w_sd": 0,
    }
    for index, name in enumerate(("cx", "cy", "w", "h"), 1):
        values = [box[index] for image in REFERENCE for box in image]
        expected |= {
            f"{name}_{key}": function(values)
            for key, function in (("mean", statistics.mean), ("sd", statistics.stdev), ("median", statistics.median))
        }
    assert {key: measures[key] for key in expected} == pytest.approx(expected)


def test_separately_read_annotations_are_paired_by_content():
    reference = build_labeled_dataset(REFERENCE)
    renamed = build_labeled_dataset(REFERENCE[::-1], sha256=reference.images["sha256"].reverse())
    renamed = type(renamed)(
        *(table.with_columns(image_id="other" + table["image_id"]) for table in (renamed.images, renamed.boxes))
    )
    assert compute_supervision_measures(renamed, reference)["instances_matched_75"] == 6
    with pytest.raises(UserError, match="in common"):
        compute_supervision_measures(renamed, build_labeled_dataset([[TEMPLATE]], sha256=["0"]))
