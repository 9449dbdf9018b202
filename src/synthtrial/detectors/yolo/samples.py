"""Applies Ultralytics' augmentation to `TrainingImages`, without staging, caching or repairing any file.

The samples are bit-identical to those of the stock dataset. They stay in RGB and channels-last, as the network needs.
"""

import random
from copy import copy
from typing import Any

import synthtrial.detectors.yolo.offline  # noqa: F401

# isort: split
import cv2
import numpy as np
import torch
from ultralytics.data.augment import Format, RandomFlip, RandomHSV
from ultralytics.data.dataset import YOLODataset

from synthtrial.core.pixels import Pixels
from synthtrial.detectors.network import TrainingImages

Labels = dict[str, Any]


def sample_hsv_tables(transform: RandomHSV) -> np.ndarray | None:
    """Returns lookup tables for hue, saturation and value, sampled as `transform` does, or None if it is disabled."""
    max_gains = (transform.hgain, transform.sgain, transform.vgain)
    if not any(max_gains):
        return None
    hue_gain, saturation_gain, value_gain = np.random.uniform(-1, 1, 3) * max_gains
    levels = np.arange(256.0)
    tables = [
        (levels + hue_gain * 180) % 180,
        (levels * (saturation_gain + 1)).clip(0, 255),
        (levels * (value_gain + 1)).clip(0, 255),
    ]
    return np.array(tables).astype(np.uint8)


class _RgbRandomHsv(RandomHSV):
    def apply_image(self, labels: Labels, params: Any = None) -> Labels:
        tables = sample_hsv_tables(self)
        if tables is not None:
            image = cv2.cvtColor(labels["img"], cv2.COLOR_RGB2HSV, dst=labels["img"])
            planes = [cv2.LUT(plane, table) for plane, table in zip(cv2.split(image), tables, strict=True)]
            cv2.cvtColor(cv2.merge(planes, image), cv2.COLOR_HSV2RGB, dst=image)
        return labels


class _Flip(RandomFlip):
    def apply_image(self, labels: Labels, params: Any) -> Labels:
        if params["flip"]:
            labels["img"] = cv2.flip(labels["img"], int(self.direction == "horizontal"))
        return labels


class _ChannelsLastFormat(Format):
    def _format_img(self, img: Pixels) -> torch.Tensor:
        return torch.from_numpy(img if random.uniform(0, 1) > self.bgr else cv2.cvtColor(img, cv2.COLOR_RGB2BGR))


class YoloAugmenter(YOLODataset):
    """An `Augmenter` that runs Ultralytics' transforms with the hyperparameters `hyp` on the CPU."""

    replacements: dict[type, type] = {RandomHSV: _RgbRandomHsv, RandomFlip: _Flip, Format: _ChannelsLastFormat}

    def __init__(self, training_images: TrainingImages, hyp: Any) -> None:
        # The parent's constructor scans directories and drops images, so its attributes are set here instead.
        self.training_images = training_images
        self.labels = training_images.boxes
        self.imgsz = hyp.imgsz
        self.augment = True
        self.rect = False
        self.data: dict[str, Any] = {}
        self.use_segments = False
        self.use_keypoints = False
        self.use_obb = False
        self.cache = "ram"  # Mosaic then samples from all images, not from those that this worker loaded last.
        self.closing_epochs = hyp.close_mosaic
        self.main_transforms = self.build_transforms(copy(hyp))
        self.close_mosaic(copy(hyp))
        self.closing_transforms = self.transforms

    def build_transforms(self, hyp: Any) -> Any:
        pipeline = super().build_transforms(hyp)
        geometric_pipeline, *other_transforms = pipeline.transforms
        for transform in (*geometric_pipeline.transforms, *other_transforms):
            transform.__class__ = self.replacements.get(type(transform), type(transform))
        return pipeline

    def get_image_and_label(self, index: int) -> Labels:
        """Returns another image for a mosaic or a blend. Ultralytics' transforms call it with a uniform `index`."""
        return self._load_example(self.training_images.sample_partner_index(index))

    def sample(self, index: int, remaining_epochs: int) -> Labels:
        transforms = self.closing_transforms if remaining_epochs <= self.closing_epochs else self.main_transforms
        augmented = transforms(self._load_example(index))
        return {key: augmented[key] for key in ("img", "cls", "bboxes", "batch_idx")}

    def collate(self, samples: list[Labels]) -> Labels:
        batch = self.collate_fn(samples)
        return batch | {"img": batch["img"].permute(0, 3, 1, 2)}

    def _load_image(self, index: int) -> Any:
        # No copy is needed, since the warp precedes every in-place transform.
        return self.training_images.get_image(index)

    def _load_example(self, index: int) -> Labels:
        image = self._load_image(index)
        return self.update_labels_info(
            {
                "im_file": "",
                "img": image,
                **dict.fromkeys(("ori_shape", "resized_shape"), image.shape[:2]),
                "cls": self.training_images.classes[index].astype(np.float32)[:, None],
                "bboxes": self.training_images.boxes[index].astype(np.float32),
                "normalized": True,
                "bbox_format": "xywh",
            }
        )
