"""Datasets are looked up by reference, and are loaded as they were saved."""

from dataclasses import replace

import polars as pl
import pytest
from builders import build_labeled_dataset

from synthtrial.core.errors import UserError
from synthtrial.datasets.findings import Finding, finalize_findings
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.references import DatasetReference


@pytest.fixture
def store(tmp_path):
    dataset = build_labeled_dataset([[("a", 0.5, 0.5, 0.2, 0.2)]] * 4)
    images = dataset.images.with_columns(
        split=pl.Series(["train", "train", "train", "valid"]), height_m=pl.Series(["1.5", "2.5", "2.5", "2.5"])
    )
    dataset.with_images(images).save(tmp_path / "real@2")
    return DatasetStore(tmp_path)


@pytest.mark.parametrize("reference_type", [str, DatasetReference])
@pytest.mark.parametrize(
    ("reference", "expected_count"),
    [
        ("real@2", 4),
        ("real@2.train", 3),
        ("real@2.val", 1),
        ('real@2|["without", "height_m", {"is": "1.5"}]', 3),
        ('real@2.train|["without", "height_m", {"is": "1.5"}]', 2),
    ],
)
def test_a_reference_selects_the_fold_the_split_and_the_subset(store, reference_type, reference, expected_count):
    assert len(store[reference_type(reference)]) == expected_count


def test_an_unknown_split_is_named_in_the_error(store):
    with pytest.raises(UserError, match=r"real@2\.tset"):
        store["real@2.tset"]


def test_a_selection_has_the_classes_of_its_dataset(store):
    store.save_classes("real@2", ["b", "a"])
    assert store.get_classes(DatasetReference("real@2").with_selection("first", 2, 0)) == ["b", "a"]


def test_findings_are_deduplicated_sorted_and_reloaded_unchanged(store, tmp_path):
    note = Finding("note", "licence", None, None, "CC0")
    error = Finding("error", "bad_number", tmp_path / "a.txt", 3, "is not a number.")
    findings = finalize_findings([note, error, note], "copy")
    replace(store["real@2"], findings=findings).save(tmp_path / "copy")
    assert store["copy"].findings == (replace(error, dataset="copy"), replace(note, dataset="copy"))
