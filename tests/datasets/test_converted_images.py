"""Every consumer of pixels gets the 8-bit copies, and users still see their own files."""

import io
import json
import shutil

import cv2
import numpy as np
import polars as pl
import pytest
import tifffile
from builders import create_context
from datasets.io.high_bit_depth import (
    YOLO_ROW,
    create_scene,
    get_findings,
    load_pixels,
    measure_object_contrast,
    read_directory,
    write_dataset,
)
from PIL import Image

from synthtrial.audit.label_health import check_geometry
from synthtrial.audit.standalone import audit_paths
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import load_rgb
from synthtrial.core.results import Results
from synthtrial.datasets.content import hash_content, hash_pixels, list_training_images
from synthtrial.datasets.export import export_dataset, write_coco
from synthtrial.datasets.freezing import export_for_annotation
from synthtrial.datasets.operations import relabel, transform
from synthtrial.deployment import detect
from synthtrial.study.derivations import Transform
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read, Relabel
from synthtrial.training.image_cache import ImageCache
from synthtrial.training.prediction import iterate_image_batches


@pytest.fixture
def directory(tmp_path):
    return write_dataset(tmp_path / "data", [create_scene(seed, 7000, 8000, np.uint16) for seed in range(3)])


def encode_all(arrays):
    return sorted(array.tobytes() for array in arrays)


def test_training_and_prediction_get_the_same_scaled_pixels(directory):
    dataset = read_directory(directory)
    image_cache = ImageCache(list_training_images(dataset, ["a"]), 64, 1)
    expected = encode_all(load_pixels(dataset))
    assert encode_all(map(image_cache.get_image, range(3))) == expected
    assert encode_all(image for _, images in iterate_image_batches(dataset, 64, 1) for image in images) == expected


def test_keys_depend_on_the_range(directory):
    def get_keys(**keys):
        dataset = read_directory(directory, **keys)
        return hash_content(list_training_images(dataset, ["a"])), hash_pixels(dataset), dataset.fingerprint

    assert get_keys(pixel_range=[7000, 8000]) == get_keys(pixel_range=[7000, 8000])
    assert set(get_keys(pixel_range=[7000, 8000])).isdisjoint(get_keys(pixel_range=[7000, 9000]))


def test_exports_contain_the_scaled_pixels_under_the_original_stems(directory, tmp_path):
    dataset = read_directory(directory)
    export_dataset(dataset, ["a"], "yolo", tmp_path / "export")
    export_for_annotation(dataset, tmp_path / "annotate", ["a"], Results(tmp_path).files)
    write_coco(dataset, ["a"], tmp_path / "command")
    for index, expected in enumerate(load_pixels(dataset)):
        assert np.array_equal(load_rgb(tmp_path / "export" / "images" / f"frame_{index}.png"), expected)
        assert np.array_equal(load_rgb(tmp_path / "annotate" / "images" / f"frame_{index}.png"), expected)
    assert encode_all(map(load_rgb, (tmp_path / "command").glob("*.png"))) == encode_all(load_pixels(dataset))


def test_an_exported_model_scales_files_as_the_study_did(directory):
    dataset = read_directory(directory)
    conversion = {"pixel_range": json.loads(dataset.images["pixel_range"][0])}
    assert np.array_equal(detect.load_image(dataset.images["path"][0], conversion), load_pixels(dataset)[0])


def test_derived_images_start_from_the_scaled_pixels(directory, tmp_path):
    source = read_directory(directory)
    derived = transform.build_dataset(
        Transform(transform="data", effects=["noise"]), create_context(tmp_path, data=source)
    )
    assert min(measure_object_contrast(pixels).min() for pixels in load_pixels(derived)) > 120
    assert derived.images["converted_path"].to_list() == [None] * 3
    assert derived.images["parents"].explode().to_list() == source.images["sha256"].to_list()


@pytest.mark.parametrize("copies", ["none", "original", "converted", "16-bit PNG"])
def test_relabel_matches_any_copy_of_a_converted_image(directory, tmp_path, copies):
    source = read_directory(directory)
    annotations = write_dataset(tmp_path / "annotations", [])
    for index, (path, converted_path) in enumerate(source.images["path", "converted_path"].rows()):
        stem = annotations / "images" / f"frame_{index}"
        (annotations / "labels" / f"frame_{index}.txt").write_text(f"0 0.{index + 2} 0.5 0.1 0.1\n")
        if copies == "original":
            shutil.copy(path, f"{stem}.tiff")
        elif copies == "converted":
            shutil.copy(converted_path, f"{stem}.png")
        elif copies == "16-bit PNG":
            cv2.imwrite(f"{stem}.png", tifffile.imread(path))
    dataset = relabel.build_dataset(
        Relabel(relabel="data", annotations=annotations), create_context(tmp_path, data=source)
    )
    assert get_findings(dataset) == []
    assert dataset.boxes["cx"].to_list() == pytest.approx([0.2, 0.3, 0.4])
    assert encode_all(load_pixels(dataset)) == encode_all(load_pixels(source))


def test_relabel_rejects_boxes_on_a_blank_image(tmp_path):
    source = read_directory(write_dataset(tmp_path / "data", [np.zeros((48, 64), np.uint8)], "png", label=""))
    annotations = write_dataset(tmp_path / "annotations", [])
    (annotations / "labels" / "frame_0.txt").write_text(YOLO_ROW)
    dataset = relabel.build_dataset(
        Relabel(relabel="data", annotations=annotations), create_context(tmp_path, data=source)
    )
    assert [finding.kind for finding in get_findings(dataset)] == ["blank_image"]


def test_different_ranges_of_training_and_test_data_are_reported(directory):
    narrow = read_directory(directory, pixel_range=[7000, 8000])
    wide = read_directory(directory, pixel_range=[7000, 9000])
    assert [finding.kind for finding in check_geometry("a", narrow, "b", wide)] == ["different_pixel_ranges"]
    assert check_geometry("a", narrow, "b", narrow) == []


@pytest.mark.parametrize(("suffix", "kind"), [("tiff", "same_bytes"), ("png", "same_picture")])
def test_a_copy_leaks_across_datasets_with_different_ranges(tmp_path, suffix, kind):
    arrays = [cv2.resize(create_scene(0, 7000, 8000, np.uint16), (256, 192))]
    train = write_dataset(tmp_path / "first", arrays)
    test = write_dataset(tmp_path / "second", arrays, suffix)
    results = Results(tmp_path / "audit")
    audit_paths(Read(read=train), Read(read=test, pixel_range=[6500, 9000]), results, 1, 64, Leakage())
    original = train / "images" / "frame_0.tiff"
    (leak,) = pl.read_parquet(results.audit / "leak_pictures.parquet").rows(named=True)
    assert leak["kind"] == kind
    assert leak["train_path"] == str(original)
    assert leak["train_sha256"] == hash_file(original)
    assert pl.read_csv(results.audit / "exclude.csv")["path"].to_list() == [str(original)]
    thumbnails = [leak["train_jpeg"], *pl.read_parquet(results.audit / "samples.parquet")["jpeg"]]
    assert min(np.asarray(Image.open(io.BytesIO(jpeg)).convert("L")).std() for jpeg in thumbnails) > 20


def test_extreme_aspect_ratios_are_audited(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(1, 60_000), (60_000, 1), (2, 2)]
    first, second = (
        write_dataset(tmp_path / name, [rng.integers(0, 256, shape, np.uint8) for shape in shapes], "png")
        for name in ("first", "second")
    )
    results = Results(tmp_path / "audit")
    assert audit_paths(Read(read=first), Read(read=second), results, 1, 64, Leakage()) == 0
    thumbnails = pl.read_parquet(results.audit / "samples.parquet")["jpeg"]
    assert {Image.open(io.BytesIO(jpeg)).size for jpeg in thumbnails} == {(320, 1), (1, 320), (320, 320)}
