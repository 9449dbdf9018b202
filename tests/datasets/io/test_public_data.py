"""Public datasets are read with the counts that their sources publish, and are not modified."""

import re
from collections import Counter

import polars as pl
import pytest
from datasets.io.exports import get_finding_locations, load_dataset

from synthtrial.audit import label_health

EXPORTS = "labelimg-voc labelme labelstudio-yolo roboflow-coco roboflow-yolo-augmented roboflow-yolo-bursts"
DATASETS = ["cones-cubes", "construction-waste", "hands", "waste-isolated", "waste-tabletop"]
DATASETS += [f"exports/{name}" for name in [*EXPORTS.split(), "roboflow-yolo-polygons"]]


def get_file_states(directory):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in directory.rglob("*")}


@pytest.mark.parametrize("name", DATASETS)
def test_counts_equal_the_published_ones(public_data, name):
    root = public_data / name
    states_before = get_file_states(root)
    # The published counts of that dataset name its only class by its id.
    dataset = load_dataset(root, class_map={"Defect": "0"} if "labelstudio" in name else {})
    published = re.findall(r"^\| (\S+) \| (\d+) \| \d+ \| (.*?) ?\|$", (root / "SOURCE.md").read_text(), re.MULTILINE)
    assert sum(int(image_count) for _, image_count, _ in published) == len(dataset)
    for directory, image_count, classes in published:
        prefix = "d/" if directory == "all" else f"d/{directory}/"
        subset = dataset.with_images(dataset.images.filter(pl.col("image_id").str.starts_with(prefix)))
        expected = {label: int(count) for label, count in re.findall(r"(?:^|, )(.+?) (\d+)(?=,|$)", classes)}
        assert len(subset) == int(image_count)
        assert Counter(subset.boxes["class"]) == expected
        assert "label_collapse" not in [finding.kind for finding in label_health.check_labels("d", subset)]
    assert get_finding_locations(dataset, "error") == []
    assert "label_collapse" not in [finding.kind for finding in label_health.check_labels("d", dataset)]
    assert get_file_states(root) == states_before
