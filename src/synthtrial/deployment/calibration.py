"""Selection of the images on which the ranges of INT8 quantization are measured."""

import polars as pl

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName


def select_calibration_images(
    design: Design, run: RunName, dataset_store: DatasetStore, leaks: pl.DataFrame
) -> pl.DataFrame:
    """Returns the calibration images of `run`, in the order of their hashes.

    None of them shares pixels with a test set, even if the study allows that data leakage in training.

    Args:
        design: A design with the key `edge`.
        run: The run to export.
        dataset_store: The built datasets.
        leaks: The table audit/leaks.
    """
    assert design.edge
    references = design.runs[run].stages[-1].train
    if design.edge.calibration == "validation":
        assert design.validation
        references = [design.folds.resolve_reference(design.validation, run.fold)]
    test_sets = (dataset_store.merge_datasets(design.runs[run].eval_sets[name]) for name in design.tests)
    test_images = pl.concat(test_set.images.select("sha256", "parents") for test_set in test_sets)
    test_hashes = {*test_images["sha256"], *test_images["parents"].explode()}
    leak_pairs = leaks.select("train_sha256", "eval_sha256").rows()
    excluded_hashes = test_hashes | {train_hash for train_hash, eval_hash in leak_pairs if eval_hash in test_hashes}
    source = dataset_store.merge_datasets(references)
    images = source.images.unique("sha256").sort("sha256")
    is_eligible = [
        sha256 not in excluded_hashes and test_hashes.isdisjoint(parents)
        for sha256, parents in images["sha256", "parents"].rows()
    ]
    if not any(is_eligible):
        raise UserError(
            f"edge.calibration is '{design.edge.calibration}', but every image of {format_list(references)} shares "
            "pixels with a test set, so none is left to calibrate INT8 on. Set it to other images."
        )
    return source.with_images(images.filter(is_eligible).head(design.edge.calibration_images)).converted.images
