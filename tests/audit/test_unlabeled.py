"""A training set may have a tenth of its images without annotation, and so may each of its sources."""

import pytest
from builders import create_context, write_yolo
from datasets.io.exports import load_dataset

from synthtrial.audit.unlabeled import get_unlabeled_errors, get_unlabeled_warnings
from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import read, transform
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.derivations import Transform
from synthtrial.study.reading import Read


def write_incomplete_dataset(directory, image_count, lost_count, seed=0):
    for file in sorted((write_yolo(directory, image_count, seed) / "labels").iterdir())[:lost_count]:
        file.unlink()
    return directory


@pytest.mark.parametrize(
    ("lost_count", "options", "expected"),
    [(0, {}, []), (2, {}, ["warning"]), (3, {}, ["error"]), (9, {}, ["error"]), (9, {"accept": "no_labels"}, [])],
)
def test_the_limit_is_a_tenth(tmp_path, lost_count, options, expected):
    training = {"d": load_dataset(write_incomplete_dataset(tmp_path, 20, lost_count), **options)}
    findings = [*get_unlabeled_errors(training, {}), *get_unlabeled_warnings(training)]
    assert [finding.severity for finding in findings] == expected
    for finding in findings:
        assert finding.kind == "no_labels"
        assert f"{lost_count} of its 20" in finding.message


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_intact_source_does_not_hide_lost_labels_even_in_derived_images(tmp_path, is_merged):
    paths = [write_incomplete_dataset(tmp_path / "small", 5, 2), write_yolo(tmp_path / "large", 20, 1)]
    specs = {path.name: Read(read=path) for path in paths} if is_merged else {"both": Read(read=paths)}
    sources = {
        name: (spec, read.build_dataset(spec, Context(name, None, DatasetStore(tmp_path))))
        for name, spec in specs.items()
    }
    union = DatasetStore(tmp_path, {name: dataset for name, (_, dataset) in sources.items()}).merge_datasets(
        list(sources)
    )
    derived = transform.build_dataset(
        Transform(transform="union", effects="low_light"), create_context(tmp_path, union=union)
    )
    for dataset in (union, derived):
        (finding,) = get_unlabeled_errors({"train": dataset}, {}, sources)
        assert finding.severity == "error"
        assert "2 of its 5" in finding.message
    intact = union.with_images(union.images.filter(unlabelled=False))
    assert list(get_unlabeled_errors({"train": intact}, {}, sources)) == []
