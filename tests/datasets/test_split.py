"""The operation `split`, and the allocation of units to splits."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from duplicates.generated_images import create_tiny_images, draw_scene, save_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps
from pydantic import ValidationError

from synthtrial.audit.leakage import find_leaks
from synthtrial.core.errors import UserError
from synthtrial.datasets.allocation import allocate_units
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.near_duplicates import group_near_duplicates
from synthtrial.datasets.operations import read, split
from synthtrial.datasets.store import DatasetStore
from synthtrial.datasets.units import LINK_REASONS
from synthtrial.duplicates import links, search
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read
from synthtrial.study.splitting import Split


def split_dataset(dataset, **options):
    store = DatasetStore(Path(), {"photos": group_near_duplicates(dataset, "thorough", 2)})
    return split.build_dataset(Split(split="photos", **options), Context("parts", None, store, 2))


def assign_classes(dataset, classes):
    boxes = pl.DataFrame({"image_id": dataset.images["image_id"], "class": list(classes)})
    return dataset.with_boxes(boxes.with_columns(cx=0.5, cy=0.5, w=0.5, h=0.5))


def list_split_leaks(dataset):
    splits = ({name: dataset.get_split(name)} for name in ("train", "val", "test"))
    return find_leaks(*splits, [dataset], Leakage(), 2).leaks.rows()


def test_class_counts_round_to_nearest_and_training_takes_the_remainder(tmp_path):
    classes = "a" * 8 + "b" * 28 + "c" * 34 + "d" * 78
    dataset = split_dataset(assign_classes(save_dataset(tmp_path, "p", create_tiny_images(0, 148)), classes))
    expected_counts = {"a": 2, "b": 6, "c": 7, "d": 16}
    assert Counter(dataset.get_split("val").boxes["class"]) == expected_counts
    assert Counter(dataset.get_split("test").boxes["class"]) == expected_counts
    assert len(dataset.get_split("train")) == 86
    assert dataset.findings == ()


@given(st.lists(st.integers(8, 100), min_size=1, max_size=5), st.integers(10, 35), st.integers(10, 35), st.randoms())
def test_single_objects_are_counted_exactly(sizes, val_percent, test_percent, random):
    classes = [index for index, size in enumerate(sizes) for _ in range(size)]
    random.shuffle(classes)
    unit_counts = np.eye(len(sizes) + 2, dtype=int)[classes]
    unit_counts[:, -1] = 1
    fractions = [(100 - val_percent - test_percent) / 100, val_percent / 100, test_percent / 100]
    counts = Counter(zip(classes, allocate_units(unit_counts, fractions), strict=True))
    for index, size in enumerate(sizes):
        assert [counts[index, 1], counts[index, 2]] == [
            (percent * size + 50) // 100 for percent in (val_percent, test_percent)
        ]


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 2)), min_size=3, max_size=12))
def test_uneven_groups_fill_every_split_and_distribute_every_class(groups):
    unit_counts = np.zeros((len(groups), 5), int)
    for row, (size, class_index) in enumerate(groups):
        unit_counts[row, [class_index, -1]] = size
    assignment = allocate_units(unit_counts, [0.8, 0.1, 0.1])
    assert set(assignment) == {0, 1, 2}
    for column in unit_counts.T[:3]:
        assert len(set(assignment[column > 0])) == min(3, np.count_nonzero(column))


def test_splits_depend_only_on_content_and_seed(tmp_path):
    def reverse_rows_and_ids(table):
        return table.reverse().with_columns(pl.col("image_id").str.reverse())

    def get_split_by_hash(dataset, **options):
        return dict(split_dataset(dataset, **options).images.select("sha256", "split").iter_rows())

    source = assign_classes(save_dataset(tmp_path, "p", create_tiny_images(0, 30)), "abc" * 10)
    renamed = Dataset(reverse_rows_and_ids(source.images), reverse_rows_and_ids(source.boxes))
    expected = get_split_by_hash(source)
    assert get_split_by_hash(renamed, fractions={"test": 0.2, "val": 0.2, "train": 0.6}) == expected
    assert get_split_by_hash(source, seed=1) != expected


@pytest.mark.parametrize("seed", range(3))
def test_groups_copies_parents_and_near_duplicates_stay_together(tmp_path, seed):
    images = [draw_scene(index, (128, 96)) for index in range(12)]
    images[1] = images[0]
    images[3] = ImageOps.mirror(images[2].crop((10, 5, 120, 90)))
    groups = [None] * 4 + ["video"] * 2 + [None] * 6
    parents = [None] * 6 + [["f" * 64]] * 2 + [None] * 4
    dataset = split_dataset(save_dataset(tmp_path, "p", images, group=groups, parents=parents), seed=seed)
    assert dataset.images["split"][0:8:2].to_list() == dataset.images["split"][1:8:2].to_list()
    assert Counter(dataset.images["split"]) == {"train": 8, "val": 2, "test": 2}
    assert list_split_leaks(dataset) == []


def test_copies_that_only_a_search_between_splits_finds_stay_together(tmp_path, monkeypatch):
    # In a search of the entire dataset, each image now finds only itself.
    monkeypatch.setattr(search, "KEYPOINT_CANDIDATE_COUNT", 1)
    monkeypatch.setattr(search, "THUMBNAIL_CANDIDATE_COUNT", 1)
    images = [draw_scene(index // 2, (128, 96)).rotate(180 * (index % 2)) for index in range(16)]
    dataset = split_dataset(save_dataset(tmp_path, "p", images))
    assert dataset.images["split"][::2].to_list() == dataset.images["split"][1::2].to_list()


def test_a_large_set_is_searched_in_blocks_and_still_keeps_copies_together(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "MAX_FULL_SEARCH_COUNT", 10)
    monkeypatch.setattr(links, "BLOCK_SIZE", 5)
    images = [draw_scene(index // 2, (128, 96)).rotate(180 * (index % 2)) for index in range(20)]
    dataset = split_dataset(save_dataset(tmp_path, "p", images))
    assert dataset.images["split"][::2].to_list() == dataset.images["split"][1::2].to_list()
    assert dataset.images["unit"].n_unique() == 10


def test_one_chain_of_frames_cannot_be_split(tmp_path):
    panorama = draw_scene(0, (500, 128))
    frames = save_dataset(tmp_path, "p", [panorama.crop((left, 0, left + 160, 128)) for left in range(0, 340, 50)])
    with pytest.raises(UserError, match=rf"'photos'.* 7 \D* 1 .*{LINK_REASONS['lookalike']}"):
        split_dataset(frames)


def test_an_uneven_split_and_a_missing_class_are_reported(tmp_path):
    source = assign_classes(
        save_dataset(tmp_path, "p", create_tiny_images(0, 20), group=["video"] * 18 + [None] * 2), "b" + "a" * 19
    )
    findings = split_dataset(source).findings
    assert [finding.kind for finding in findings] == ["uneven_split"] + ["class_missing_from_split"] * 2
    assert re.search(r"train 90%\D*60%", findings[0].message)
    assert re.search(r"\b18\D*20\b", findings[0].message)


@pytest.mark.parametrize("fractions", [{"train": 0.6, "test": 0.2}, {"train": 80, "test": 20}, {}])
def test_fractions_must_add_up_to_one(fractions):
    with pytest.raises(ValidationError, match="fractions"):
        Split(split="photos", fractions=fractions)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("cones-cubes", {"group": "^(.*)_mp4"}), ("waste-tabletop", {})])
def test_public_sets_split_without_leaks(public_data, tmp_path, name, options):
    dataset = split_dataset(
        read.build_dataset(Read(read=[public_data / name], **options), Context("photos", None, DatasetStore(tmp_path)))
    )
    assert dataset.findings == ()
    assert list_split_leaks(dataset) == []
