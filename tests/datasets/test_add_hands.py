"""These tests create MediaPipe's environment once, and run the real model."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from datasets.shape_images import (
    CORNER_SHAPE,
    DIAGONAL_BAR,
    TRIANGLE,
    create_operation_context,
    create_shape_dataset,
    extract_counts,
    mask_color,
    read_public_dataset,
    select_first_by_hash,
    with_reversed_rows,
)

from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.hands import environment, landmarks
from synthtrial.datasets.hands.compositing import add_hand
from synthtrial.datasets.hands.cutout import FINGERS, extract_hand
from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage
from synthtrial.datasets.operations import add_hands
from synthtrial.study.derivations import AddHands

# In each scene, the largest box is blue.
SCENES = [
    {"blue": TRIANGLE},
    {"blue": DIAGONAL_BAR},
    {"blue": CORNER_SHAPE},
    {"green": TRIANGLE, "blue": DIAGONAL_BAR},
] * 3


def run_add_hands(directory, source, hand_images, name="output", threads=1, **settings):
    spec = AddHands(add_hands="source", cutouts_from="hand_images", **settings)
    context = create_operation_context(directory, name, threads, source=source, hand_images=hand_images)
    return add_hands.build_dataset(spec, context)


def is_at_border(mask):
    return mask[[0, -1]].any() or mask[:, [0, -1]].any()


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results with spaces")
    requirements = Path(__file__).parents[2] / "envs" / "hands.txt"
    environment.prepare_environment(directory / "tools" / "hands", requirements, None)
    return directory


@pytest.fixture(scope="module")
def tool_paths(results_directory):
    directory = results_directory / "tools" / "hands"
    return {"python": directory / environment.PYTHON_PATH, "model": directory / environment.MODEL_PATH}


@pytest.fixture(scope="module")
def hand_images(public_data, results_directory):
    return read_public_dataset(results_directory, public_data / "hands")


@pytest.fixture(scope="module")
def source(results_directory):
    return create_shape_dataset(results_directory / "source", [*SCENES, {}])


@pytest.fixture(scope="module")
def output(hand_images, results_directory, source):
    return run_add_hands(results_directory, source, hand_images)


@pytest.fixture(scope="module")
def detected_hand(public_data, tool_paths):
    """The pixels of an image with one hand in front of a gray wall, and the hand's landmarks."""
    path = public_data / "hands" / "plain-wall" / "l_test.jpg"
    [[hand_landmarks]] = landmarks.find_hands([str(path)], **tool_paths)
    return load_rgb(path), hand_landmarks


def test_finding_counts_the_hands_and_the_cutouts(output):
    [finding] = output.findings
    hand_count, image_count, cutout_count = extract_counts(finding.message)
    assert finding.kind == "hand_cutouts"
    assert image_count == 52
    assert hand_count >= 45
    assert 25 <= cutout_count <= hand_count


def test_output_has_the_source_labels_and_a_second_parent(output, source, hand_images):
    assert output.boxes.drop("image_id").equals(source.boxes.drop("image_id"))
    assert output.images["parents"].list.first().equals(source.images["sha256"])
    assert set(output.images["parents"].list.len()) == {2}
    assert set(output.images["parents"].list.last()) <= set(hand_images.images["sha256"])
    assert set(output.images["method"]) == {"hands"}


def test_hand_reaches_from_the_border_to_the_object_and_changes_nothing_else(output, source):
    for source_path, output_path in zip(source.images["path"], output.images["path"], strict=True):
        pixels = load_rgb(output_path)
        hand_mask = (pixels != load_rgb(source_path)).any(2)
        object_mask = mask_color(source_path, "blue")
        assert 0.01 < hand_mask.mean() < 0.3
        assert np.median(pixels[hand_mask, 0].astype(int) - pixels[hand_mask, 2]) > 10  # Skin is more red than blue.
        assert is_at_border(hand_mask)
        # The hand and the object form one connected component, without stray pixels.
        foreground = np.uint8(hand_mask | object_mask | mask_color(source_path, "green"))
        _, components = cv2.connectedComponents(cv2.dilate(foreground, None))
        assert len(np.unique(components[hand_mask | object_mask])) == 1
        if object_mask.any():
            assert 0.005 < hand_mask[object_mask].mean() < 0.35


def test_second_parent_is_the_image_of_the_composited_hand(output, source, hand_images, results_directory, tool_paths):
    parent = hand_images.with_images(hand_images.images.filter(sha256=output.images["parents"][0][1]))
    parent_output = run_add_hands(results_directory / "single_hand", source, parent, **tool_paths)
    assert parent_output.findings[0].severity == "warning"

    def compute_skin_chromaticity(dataset):
        pixels = load_rgb(dataset.images["path"][0])
        color = np.median(pixels[(pixels != load_rgb(source.images["path"][0])).any(2)], axis=0)
        return color / color.sum()

    assert compute_skin_chromaticity(output) == pytest.approx(compute_skin_chromaticity(parent_output), abs=0.02)


def test_output_depends_only_on_content(source, hand_images, results_directory):
    subset = select_first_by_hash(hand_images, 6)
    expected_hashes = run_add_hands(results_directory, source, subset, "ordered").images["sha256"]
    reordered = run_add_hands(
        results_directory, with_reversed_rows(source), with_reversed_rows(subset), "reordered", threads=3
    )
    assert reordered.images["sha256"].reverse().equals(expected_hashes)


def test_cutout_contains_the_hand_without_the_background(detected_hand):
    cutout = extract_hand(*detected_hand)
    opaque_pixels = cutout.rgba[cutout.rgba[..., 3] > 200].astype(int)
    assert (opaque_pixels[:, 0] - opaque_pixels[:, 2] > 8).mean() > 0.98  # The wall is gray.
    x, y = cutout.landmarks.astype(int).T
    assert (cutout.rgba[y, x, 3] > 0).mean() > 0.9


def test_occluded_hand_gives_no_cutout(detected_hand):
    pixels, hand_landmarks = detected_hand
    finger_points = (hand_landmarks[np.ravel(FINGERS)] * pixels.shape[1::-1]).astype(np.int32)
    occluded = cv2.fillConvexPoly(pixels.copy(), cv2.convexHull(finger_points), (20, 90, 200))
    assert extract_hand(occluded, hand_landmarks) is None


@pytest.mark.parametrize("size", [(64, 64), (600, 90), (90, 600), (1600, 1200)])
@pytest.mark.parametrize("normalized_xyxy", [(0, 0, 1, 1), (0.45, 0.45, 0.55, 0.55), (0, 0.9, 0.1, 1)])
def test_arm_reaches_the_border_for_any_image_size_and_box(detected_hand, size, normalized_xyxy):
    label = Label("object", np.multiply(normalized_xyxy, np.tile(size, 2), dtype=float))
    image = LabeledImage(np.full((size[1], size[0], 3), 128, np.uint8), [label])
    pixels, _ = add_hand(image, [extract_hand(*detected_hand)], np.random.default_rng(0))
    hand_mask = (pixels != image.pixels).any(2)
    assert is_at_border(hand_mask)
    left, top, right, bottom = label.xyxy.round().astype(int)
    assert 0 < hand_mask[top:bottom, left:right].mean() < 0.35


def test_images_without_hands_are_rejected(results_directory, source):
    with pytest.raises(UserError, match=r"`cutouts_from`.*hand_images") as error:
        run_add_hands(results_directory, source, source, "no_hands")
    assert extract_counts(str(error.value)) == [0, 13, 0]  # hands, images and cutouts


def test_error_names_a_missing_interpreter(tmp_path, source):
    with pytest.raises(UserError, match=r"tools/hands/venv/bin/python.*`python`"):
        run_add_hands(tmp_path, source, source)


def test_error_names_an_interpreter_without_mediapipe(tmp_path, source, tool_paths):
    with pytest.raises(UserError, match=r"(?s)mediapipe.*`python`") as error:
        run_add_hands(tmp_path, source, source, python=sys.executable, model=tool_paths["model"])
    assert sys.executable in str(error.value)


def test_error_names_an_invalid_model(tmp_path, source, tool_paths):
    invalid_model = source.images["path"][0]
    with pytest.raises(UserError, match="`model`") as error:
        run_add_hands(tmp_path, source, source, python=tool_paths["python"], model=invalid_model)
    assert invalid_model in str(error.value)


def test_mediapipe_version_with_telemetry_is_not_imported(tmp_path):
    metadata_directory = tmp_path / "mediapipe-0.10.35.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: mediapipe\nVersion: 0.10.35\n")
    command = [sys.executable, landmarks.SCRIPT_PATH, "model", tmp_path]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    # An attempted import would raise ModuleNotFoundError, because only the metadata is installed.
    exception_type, _, message = process.stderr.splitlines()[-1].partition(": ")
    assert exception_type == "RuntimeError"
    assert "0.10.35" in message


def test_wheel_with_another_hash_is_rejected(tmp_path):
    (tmp_path / "mediapipe.whl").write_bytes(b"other")
    with pytest.raises(UserError, match=environment.WHEEL_SHA256):
        environment.build_task_file(tmp_path / "mediapipe.whl", tmp_path / "model.task")
    assert not (tmp_path / "model.task").exists()
