from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pytest
from datasets.shape_images import (
    CORNER_SHAPE,
    DIAGONAL_BAR,
    TRIANGLE,
    assert_labels_match_pixels,
    build_rectangle,
    create_operation_context,
    create_shape_dataset,
    extract_counts,
    read_public_dataset,
    select_first_by_hash,
    with_reversed_rows,
)
from PIL import ExifTags, Image

from synthtrial.core.boxes import CXCYWH, compute_iou_matrix
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.imaging.effects import EFFECTS
from synthtrial.datasets.operations import transform
from synthtrial.study.derivations import Effect, Transform


def run_transform(directory, source, name="output", threads=1, **settings):
    context = create_operation_context(directory, name, threads, source=source)
    return transform.build_dataset(Transform(transform="source", **settings), context)


def get_cxcywh(dataset):
    return dataset.boxes[CXCYWH].to_numpy()


@pytest.mark.parametrize("with_polygons", [True, False])
@pytest.mark.parametrize("effect", ["rotate", "warp", "handheld"])
def test_boxes_follow_their_objects_through_a_geometric_effect(tmp_path, effect, with_polygons):
    scenes = [
        {"red": TRIANGLE, "blue": DIAGONAL_BAR},
        {"green": CORNER_SHAPE},
        {"red": TRIANGLE, "green": CORNER_SHAPE},
    ]
    source = create_shape_dataset(tmp_path / "source", scenes * 3, with_polygons)
    output = run_transform(tmp_path, source, effects=effect)
    assert output.boxes["class"].equals(source.boxes["class"])
    assert output.boxes["polygon"].null_count() == (0 if with_polygons else output.boxes.height)
    assert np.abs(get_cxcywh(output) - get_cxcywh(source)).max(1).min() > 0.002
    # Rasterization rounds off sharp corners, and so do segmentation and blur.
    tolerance = 2.5 if with_polygons else 3.5
    if effect == "handheld":
        tolerance += 1
    assert_labels_match_pixels(output, tolerance)


def test_crowd_box_encloses_the_warped_region(tmp_path):
    source = create_shape_dataset(tmp_path / "source", [{"red": build_rectangle(60, 50, 160, 120)}] * 4)
    crowds = source.with_boxes(source.boxes.with_columns(crowd=True))
    output = run_transform(tmp_path, crowds, effects=["rotate", "warp"])
    assert output.boxes["crowd"].all()
    assert_labels_match_pixels(output, tolerance=1.5)


def test_segmentation_keeps_rotated_boxes_of_real_objects_tight(tmp_path, public_data):
    source = select_first_by_hash(read_public_dataset(tmp_path, public_data / "construction-waste" / "Amanual"), 10)
    from_polygons = run_transform(tmp_path, source, effects="rotate")
    from_boxes = run_transform(tmp_path, source.with_boxes(source.boxes.drop("polygon")), "boxes", effects="rotate")
    assert compute_iou_matrix(get_cxcywh(from_boxes), get_cxcywh(from_polygons)).diagonal().mean() > 0.88


@pytest.mark.parametrize(
    ("effect", "changes_brightness", "adds_noise"),
    [("lighting", True, False), ("noise", False, True), ("low_light", True, True)],
)
def test_photometric_effect_changes_pixels_but_not_boxes(tmp_path, effect, changes_brightness, adds_noise):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}], with_polygons=True)
    output = run_transform(tmp_path, source, effects=effect)
    source_background = load_rgb(source.images["path"][0])[140:].astype(float)
    output_background = load_rgb(output.images["path"][0])[140:].astype(float)
    assert get_cxcywh(output) == pytest.approx(get_cxcywh(source))
    assert (abs(output_background.mean() - source_background.mean()) > 3) == changes_brightness
    assert (np.diff(output_background, axis=1).std() > 2 * np.diff(source_background, axis=1).std()) == adds_noise


def test_every_effect_of_the_study_file_is_implemented():
    assert list(EFFECTS) == list(get_args(Effect))


def test_output_records_source_and_method(tmp_path):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}, {}])
    output = run_transform(tmp_path, source)
    assert output.images["method"].to_list() == list(EFFECTS) * 2
    inherited_columns = ["parents", "split", "group", "camera", "width", "height"]
    assert output.images[inherited_columns].equals(source.images[inherited_columns][[0] * 6 + [1] * 6])
    assert [hash_file(Path(path)) for path in output.images["path"]] == output.images["sha256"].to_list()
    assert output.boxes["image_id"].equals(output.images["image_id"][:6])
    assert (tmp_path / "datasets" / "output" / "contact-sheet.jpg").is_file()

    chained = run_transform(tmp_path, output, "chained", effects="noise")
    assert chained.images["parents"].equals(output.images["parents"])
    assert chained.images["method"][0] == "lighting+noise"


def test_output_depends_only_on_content_and_seed(tmp_path):
    def compute_hashes(dataset, name, **settings):
        return set(run_transform(tmp_path, dataset, name, **settings).images["sha256"])

    scenes = [{"red": TRIANGLE, "blue": DIAGONAL_BAR}] * 3
    source = create_shape_dataset(tmp_path / "source", scenes)
    renamed = with_reversed_rows(create_shape_dataset(tmp_path / "renamed", scenes))
    expected_hashes = compute_hashes(source, "output")
    assert compute_hashes(renamed, "reordered", threads=3) == expected_hashes
    assert compute_hashes(source, "one_effect", effects="warp") < expected_hashes
    assert compute_hashes(source, "other_seed", seed=1).isdisjoint(expected_hashes)


def test_byte_identical_sources_get_separate_files_and_labels(tmp_path):
    first = create_shape_dataset(tmp_path / "first", [{"red": TRIANGLE}])
    second = create_shape_dataset(tmp_path / "second", [{"red": TRIANGLE}])
    output = run_transform(tmp_path, Dataset(pl.concat([first.images, second.images]), second.boxes), effects="rotate")
    assert output.images["path"].n_unique() == 2
    assert output.boxes["image_id"].to_list() == [output.images["image_id"][1]]


def test_exif_orientation_is_applied(tmp_path):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}], with_polygons=True)
    path = source.images["path"][0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    assert_labels_match_pixels(run_transform(tmp_path, source, effects=["noise", "rotate"]), tolerance=1.5)


def test_unreadable_sources_are_skipped_and_counted(tmp_path):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}] * 2)
    first_path, second_path = map(Path, source.images["path"])
    first_path.write_bytes(b"corrupt")
    output = run_transform(tmp_path, source, effects="noise")
    assert output.images["parents"].equals(source.images["parents"][1:])
    assert [(finding.kind, finding.file) for finding in output.findings] == [
        ("skipped_sources", None),
        ("skipped_source", str(first_path)),
    ]
    second_path.unlink()
    with pytest.raises(UserError) as error:
        run_transform(tmp_path, source, effects="noise")
    assert extract_counts(str(error.value)) == [2, 2, 2]  # skipped, in total, and for the one reason
