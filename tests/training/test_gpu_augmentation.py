"""GPU augmentation against OpenCV's. The same tensor operations also run on a CPU."""

import numpy as np
import pytest
import torch
from builders import read_dataset, write_yolo
from PIL import Image
from training.helpers import build_yolo

from synthtrial.datasets.content import list_training_images
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.yolo.deferred_samples import DeferredYoloAugmenter
from synthtrial.detectors.yolo.gpu_augmentation import GpuImageCache, apply_augmentations
from synthtrial.training.batches import iterate_batches
from synthtrial.training.image_cache import ImageCache

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RECIPES = {
    "default": {},
    "minimal": {"mosaic": 0, "hsv_h": 0, "hsv_s": 0, "hsv_v": 0},
    "heavy": {"mosaic": 0.5, "degrees": 40, "shear": 10, "perspective": 0.001, "flipud": 0.5, "bgr": 0.5, "hsv_h": 0.5},
}


@pytest.fixture
def noise_images(tmp_path):
    """Six images of two sizes. Each pixel differs from its neighbors, so that a shift of 0.1 px is detectable."""
    images = []
    for seed, (width, height) in enumerate([(150, 97), (80, 128)]):
        directory = write_yolo(tmp_path / str(seed), 3, seed, size=(width, height))
        for path in (directory / "images").iterdir():
            Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
        images += list_training_images(read_dataset(directory, "ab"), "ab")
    return ImageCache(images, 64, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_batch_has_opencvs_boxes_and_pixels_up_to_rounding(noise_images, recipe, device):
    network = build_yolo(steps=20, **RECIPES[recipe])
    budget = Budget.from_duration(6, 4, None, 20)
    network.begin(budget)
    gpu_cache = GpuImageCache(noise_images, 3, 128 if network.settings.mosaic else 64, torch.device(device))
    opencv_batches = iterate_batches(network.augmenter(noise_images), budget, 0, 0, 0, False)
    deferred_augmenter = DeferredYoloAugmenter(noise_images, network.model.args, 3)
    deferred_batches = iterate_batches(deferred_augmenter, budget, 0, 0, 0, False)
    for expected, deferred in zip(opencv_batches, deferred_batches, strict=True):
        for key in ("cls", "bboxes", "batch_idx"):
            assert torch.equal(deferred[key], expected[key])
        error = apply_augmentations(64, *gpu_cache.build_inputs(deferred)).cpu() - expected["img"]
        assert error.abs().max() <= 12  # One level of hue is up to nine levels of a channel.
        assert (error.abs() > 1).float().mean() < 0.01
        assert error.mean().abs() < 0.3
