"""The bundle's detect.py gives the same results as the study's PyTorch code."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from synthtrial.core.geometry import PADDING_GRAY, fit_longer_side, pad_to_square
from synthtrial.core.pixels import load_rgb
from synthtrial.deployment import detect
from synthtrial.detectors.yolo.network import non_max_suppression

EXIF_ORIENTATION_TAG = 0x0112


def create_smooth_image(mode="RGB"):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 4), dtype=np.uint8)
    return Image.fromarray(pixels).resize((50, 30), Image.Resampling.BICUBIC).convert(mode)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_in_the_study(tmp_path, suffix, orientation):
    path = tmp_path / f"größe.{suffix}"
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    create_smooth_image().save(path, exif=exif)
    assert np.array_equal(detect.load_image(path), load_rgb(path))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("I;16", "png"), ("RGB", "bmp"), ("RGB", "gif")],
)
def test_color_modes_decode_as_in_the_study(tmp_path, mode, suffix):
    path = tmp_path / f"image.{suffix}"
    if mode == "I;16":
        Image.fromarray(np.asarray(create_smooth_image("L")) * np.uint16(257)).save(path)
    else:
        create_smooth_image().convert(mode).save(path)
    tolerance = 2 if mode == "CMYK" else 0
    assert np.abs(detect.load_image(path).astype(int) - load_rgb(path)).max() <= tolerance


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([64, 160]))
def test_preprocessing_matches_the_pytorch_model(height, width, input_size):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    resized = fit_longer_side(image, input_size)
    padded, left, top = pad_to_square(resized, input_size)
    input_tensor, image_xywh = detect.preprocess_image(image, {"imgsz": input_size, "padding": PADDING_GRAY})
    assert np.array_equal(input_tensor[0], padded.transpose(2, 0, 1).astype(np.float32) / 255)
    assert image_xywh == (left, top, resized.shape[1], resized.shape[0])


@given(st.integers(0, 1000), st.sampled_from([1, 3]), st.booleans(), st.sampled_from([0.3, 0.7]), st.floats(0, 1))
def test_nms_matches_ultralytics(seed, class_count, multi_label, iou, confidence):
    rng = np.random.default_rng(seed)
    centers = rng.uniform(30, 70, (2, 80))
    sizes = rng.uniform(10, 40, (2, 80))
    scores = rng.random((class_count, 80))
    output = np.concatenate([centers, sizes, scores])[None].astype(np.float32)
    settings = {"multi_label": multi_label, "iou": iou, "most_detections": 40}
    actual = detect.postprocess_output(output, (0, 0, 100, 100), settings, confidence)
    expected = non_max_suppression(torch.tensor(output), confidence, iou, multi_label=multi_label, max_det=40)[0]
    np.testing.assert_allclose(actual * [100, 100, 100, 100, 1, 1], expected.numpy(), atol=1e-4)


def test_boxes_are_fractions_of_the_image_without_the_padding():
    output = np.array([[[30, 20, 20, 10, 0.9], [50, 5, 10, 6, 0.8]]], np.float32).transpose(0, 2, 1)
    settings = {"multi_label": False, "iou": 0.7, "most_detections": 9}
    rows = detect.postprocess_output(output, (0, 10, 80, 50), settings, 0.25)
    np.testing.assert_allclose(rows, [[0.25, 0.1, 0.5, 0.3, 0.9, 0]], atol=1e-6)


def test_latency_excludes_the_warm_up_runs(tmp_path, monkeypatch):
    create_smooth_image().save(tmp_path / "a.png")
    durations = []

    def run_mock_network(input_tensor):
        is_warm_up = len(durations) < 10
        durations.append(9.0 if is_warm_up else (len(durations) - 9) / 1000)
        return np.zeros((1, 5, 3), np.float32)

    monkeypatch.setattr(detect.time, "perf_counter", lambda: sum(durations))
    settings = {"imgsz": 64, "padding": 0, "confidence": 0.25, "iou": 0.7, "multi_label": False, "most_detections": 9}
    latency = detect.Detector(run_mock_network, settings).measure_latency([tmp_path / "a.png"])
    assert len(durations) == 110
    expected = {"latency_ms": 50.5, "p95_ms": 95.05, "inference_ms": 50.5, "inference_share": 1, "load_share": 0}
    assert {name: latency[name] for name in expected} == pytest.approx(expected)
