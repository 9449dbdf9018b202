"""The operations `largest`, `template`, `permute`, `sample` and `merge`."""

from collections import Counter

import polars as pl
import pytest
from builders import build_labeled_dataset, create_context, read_dataset, write_yolo
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.datasets.operations import largest, merge, permute, sample, template
from synthtrial.study.selections import Largest, Merge, Permute, Sample, Template


def create_dataset(image_count, **columns):
    return build_labeled_dataset(
        [[("a", 0.5, 0.5, 0.1 + index / 1000, 0.2)] for index in range(image_count)], **columns
    )


def get_image_ids(dataset):
    return set(dataset.images["image_id"])


def get_widths_in_hash_order(dataset):
    return dataset.images.join(dataset.boxes, on="image_id").sort("sha256")["w"].to_list()


def test_largest_breaks_ties_by_cx_then_cy(tmp_path):
    source = build_labeled_dataset(
        [
            [("a", 0.1, 0.1, 0.1, 0.1), ("b", 0.7, 0.7, 0.3, 0.3)],
            [("a", 0.6, 0.2, 0.1, 0.3 * 2), ("b", 0.4, 0.8, 0.2, 0.3)],
            [("a", 0.4, 0.8, 0.2, 0.2), ("b", 0.4, 0.3, 0.2, 0.2)],
            [],
        ]
    )
    dataset = largest.build_dataset(Largest(largest="s"), create_context(tmp_path, s=source))
    assert len(dataset) == 4
    assert dataset.boxes.select("class", "cx", "cy").rows() == [("b", 0.7, 0.7), ("b", 0.4, 0.8), ("b", 0.4, 0.3)]


def test_template_labels_every_image(tmp_path):
    spec = Template(template="s", box=(0.5, 0.5, 0.315, 0.525))
    source = build_labeled_dataset([[("a", 0.1, 0.1, 0.1, 0.1)] * 2, []])
    dataset = template.build_dataset(spec, create_context(tmp_path, ("a",), s=source))
    assert dataset.boxes.select("class", *CXCYWH).rows() == [("a", 0.5, 0.5, 0.315, 0.525)] * 2
    with pytest.raises(UserError, match="d/1"):
        template.build_dataset(spec, create_context(tmp_path, s=source))


def test_permute_is_a_cyclic_shift_in_hash_order(tmp_path):
    source = create_dataset(320)
    dataset = permute.build_dataset(Permute(permute="s", offset=137), create_context(tmp_path, s=source))
    widths = get_widths_in_hash_order(source)
    assert get_widths_in_hash_order(dataset) == widths[137:] + widths[:137]
    with pytest.raises(UserError, match="offset: 640"):
        permute.build_dataset(Permute(permute="s", offset=640), create_context(tmp_path, s=source))


@pytest.mark.parametrize(
    ("size_options", "expected_count"),
    [
        ({"ratio": 0.25, "of": "real"}, 22),
        ({"ratio": 0.5, "of": "real"}, 43),
        ({"ratio": 1, "of": "real"}, 86),
        ({"ratio": 2, "of": "real"}, 172),
        ({"fraction": 0.0025}, 1),
        ({"fraction": 0.0725}, 15),
        ({"n": 200}, 200),
    ],
)
def test_sample_counts_round_half_up(tmp_path, size_options, expected_count):
    context = create_context(tmp_path, pool=create_dataset(200), real=create_dataset(86))
    assert len(sample.build_dataset(Sample(sample="pool", **size_options), context)) == expected_count


def test_a_sample_larger_than_its_source_fails(tmp_path):
    with pytest.raises(UserError, match=r"\b11\b.*\b10\b"):
        sample.build_dataset(Sample(sample="s", n=11), create_context(tmp_path, s=create_dataset(10)))


@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 99))
def test_samples_nest_whatever_the_row_order(tmp_path_factory, small_count, extra_count, seed):
    source = create_dataset(60)
    directory = tmp_path_factory.getbasetemp()
    context = create_context(directory, s=source, reversed=source.with_images(source.images.reverse()))
    small_sample = sample.build_dataset(Sample(sample="s", n=small_count, seed=seed), context)
    large_sample = sample.build_dataset(Sample(sample="reversed", n=small_count + extra_count, seed=seed), context)
    assert get_image_ids(small_sample) <= get_image_ids(large_sample)
    assert set(small_sample.boxes["image_id"]) == get_image_ids(small_sample)


def test_a_stratified_sample_is_frozen_and_exported(tmp_path):
    source = read_dataset(write_yolo(tmp_path / "photos", 12, 0), "ab")
    source = source.with_images(source.images.with_columns(cell=pl.Series(["x", "y"] * 6)))
    spec = Sample(sample="s", per_stratum=2, strata=["cell"])
    dataset = sample.build_dataset(spec, create_context(tmp_path, s=source))
    expected = {sha for cell in "xy" for sha in sorted(source.images.filter(cell=cell)["sha256"])[:2]}
    assert set(dataset.images["sha256"]) == expected
    exported = read_dataset(tmp_path / "frozen" / "made" / "images", "ab")
    assert set(exported.images["sha256"]) == expected

    assert get_image_ids(sample.build_dataset(spec, create_context(tmp_path, s=source))) == get_image_ids(dataset)
    reduced = source.with_images(source.images.filter(pl.col("sha256") != min(expected)))
    with pytest.raises(UserError, match=r"manifest\.csv: 1 .* 1 "):
        sample.build_dataset(spec, create_context(tmp_path, s=reduced))
    with pytest.raises(UserError, match=r"per_stratum.* 7 .* x \D*6"):
        sample.build_dataset(spec.model_copy(update={"per_stratum": 7}), create_context(tmp_path, s=source))


def test_merge_counts_a_shared_image_once_and_rejects_conflicting_labels(tmp_path):
    full = create_dataset(5)
    subset = full.with_images(full.images.head(2))
    relabeled = full.with_boxes(full.boxes.with_columns(cx=0.4))
    context = create_context(tmp_path, full=full, subset=subset, relabeled=relabeled)
    merged = merge.build_dataset(Merge(merge=["subset", "full"]), context)
    assert Counter(merged.boxes["image_id"]) == Counter(full.images["image_id"])
    with pytest.raises(UserError, match=r"full, relabeled.*d/0"):
        merge.build_dataset(Merge(merge=["full", "relabeled"]), context)
