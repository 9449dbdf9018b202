"""A metadata column may have any name, even one that Polars reads as a pattern or that the code uses itself."""

import polars as pl
import pytest
from builders import create_context, write_yolo
from datasets.io.exports import load_dataset

from synthtrial.audit.provenance import count_images_and_boxes
from synthtrial.datasets.operations import sample
from synthtrial.datasets.selections import exclude_matching, exclude_random
from synthtrial.experiments.subsets import build_subset_rules
from synthtrial.study.selections import Sample


def compute_results(directory, name):
    """Returns the result of each consumer of metadata for a column `name`, beside one that its pattern matches."""
    lines = [f"filename,{name},lighting", *(f"0_{index}.png,{index // 2},x" for index in range(6))]
    (directory / "meta.csv").write_text("\n".join(lines))
    dataset = load_dataset(directory / "ds", metadata=directory / "meta.csv", group=name)
    sampled = sample.build_dataset(
        Sample(sample="d", strata=[name], per_stratum=1), create_context(directory, d=dataset)
    )
    rules = [*build_subset_rules(dataset, name, None).values(), *build_subset_rules(dataset, name, [1]).values()]
    return {
        "counts": count_images_and_boxes("d", dataset).filter(pl.col("by") == name).drop("by").rows(),
        "units": dataset.images["unit"].to_list(),
        "sample": sampled.images["image_id"].to_list(),
        "without": [exclude_matching(dataset, name, rule)["image_id"].to_list() for rule in rules],
        "fewer": [exclude_random(dataset, 2, seed)["image_id"].to_list() for seed in range(4)],
    }


@pytest.mark.parametrize("name", ["^light.*$", "*", "^($", "row", "rank", "value", "index", "len"])
def test_the_name_of_a_column_changes_no_result(tmp_path, name):
    write_yolo(tmp_path / "ds", 6, 0)
    assert compute_results(tmp_path, name) == compute_results(tmp_path, "plain")
