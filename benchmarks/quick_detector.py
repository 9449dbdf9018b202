"""Implements a detector that trains in seconds on one core, for benchmarks with thousands of training runs.

It is a small anchor-free head on the frozen features of an ImageNet ResNet-18. Each image's features are computed once
per process.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import safetensors.torch
import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.ops import batched_nms, box_convert, generalized_box_iou_loss, sigmoid_focal_loss

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.geometry import fit_longer_side, pad_to_square
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.content import list_training_images
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.kind import Task, Trainer

STRIDE = 8
CHANNEL_COUNT = 40
BATCH_SIZE = 6
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])


class ImageFeatures(NamedTuple):
    """Holds two feature levels of an image, and the transform from normalized xyxy boxes to the square input."""

    fine: torch.Tensor
    coarse: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor


@cache
def load_backbone(weights: Path) -> nn.Module:
    """Returns a frozen ResNet-18 with the weights in the safetensors file `weights`."""
    model = resnet18()
    model.load_state_dict(safetensors.torch.load_file(weights))
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


@lru_cache(1500)
def extract_features(weights: Path, image_size: int, path: str, sha256: str, is_flipped: bool) -> ImageFeatures:
    """Returns the features that the backbone `weights` gives the image at `path`, resized to `image_size`.

    `is_flipped` flips the image horizontally. `sha256` is only part of the cache key.
    """
    pixels = fit_longer_side(load_rgb(path), image_size)
    if is_flipped:
        pixels = pixels[:, ::-1]
    square, left, top = pad_to_square(pixels, image_size)
    image = ((torch.from_numpy(square) / 255 - IMAGENET_MEAN) / IMAGENET_STD)[None].permute(0, 3, 1, 2)
    model = load_backbone(weights)
    fine = model.layer2(model.layer1(model.maxpool(model.bn1(model.conv1(image)).relu())))
    height, width = pixels.shape[:2]
    return ImageFeatures(fine, model.layer3(fine), torch.tensor([width, height] * 2), torch.tensor([left, top] * 2))


class Head(nn.Module):
    """Predicts one box and the class logits for each cell of the fine feature level."""

    def __init__(self, class_count: int, image_size: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.fine_projection = nn.Conv2d(128, CHANNEL_COUNT, 1)
        self.coarse_projection = nn.Conv2d(256, CHANNEL_COUNT, 1)
        self.predictor = nn.Sequential(
            nn.BatchNorm2d(CHANNEL_COUNT),
            nn.ReLU(),
            nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1),
            nn.BatchNorm2d(CHANNEL_COUNT),
            nn.ReLU(),
            nn.Conv2d(CHANNEL_COUNT, 4 + class_count, 1),
        )
        self.predictor[-1].bias.data = torch.tensor([0.7] * 4 + [-4.0] * class_count)
        grid = torch.arange(image_size // STRIDE)
        self.centers = (torch.cartesian_prod(grid, grid).flip(1) + 0.5) * STRIDE

    def forward(self, fine: torch.Tensor, coarse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each cell's xyxy box and class logits, from the feature levels `fine` and `coarse`."""
        merged = self.fine_projection(fine) + nn.functional.interpolate(self.coarse_projection(coarse), scale_factor=2)
        outputs = self.predictor(merged).permute(0, 2, 3, 1).flatten(1, 2)
        distances = outputs[..., :4].clamp(max=4).exp() * STRIDE
        boxes = torch.cat([self.centers - distances[..., :2], self.centers + distances[..., 2:]], -1)
        return boxes, outputs[..., 4:]

    def assign_targets(self, boxes: torch.Tensor, classes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each cell's target box and class scores. A cell near the center of one of `boxes` gets its class."""
        target_scores = torch.zeros(len(self.centers), self.class_count)
        if not len(boxes):
            return torch.zeros(len(self.centers), 4), target_scores
        cxcywh = box_convert(boxes, "xyxy", "cxcywh")
        radii = (cxcywh[:, 2:] / 4).clamp(min=STRIDE * 0.6)
        distances = ((self.centers[:, None] - cxcywh[:, :2]).abs() / radii).amax(-1)
        min_distances, nearest_objects = distances.min(1)
        is_positive = min_distances <= 1
        target_scores[is_positive, classes[nearest_objects[is_positive]]] = 1
        return boxes[nearest_objects], target_scores


class Quick(Trainer):
    """Trains `Head` on the frozen backbone in `weights`."""

    type: Literal["quick"]
    weights: Path
    imgsz: int = 192
    steps: int = 160

    def train_and_predict(self, task: Task) -> pl.DataFrame:
        """Trains on `task.train`, and returns the detections on `task.images`."""
        torch.manual_seed(task.seed)
        head = Head(len(task.classes), self.imgsz)
        training_images = list_training_images(task.train, task.classes)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.012, self.steps, pct_start=0.1)

        @cache
        def load_sample(index: int, is_flipped: bool) -> tuple[torch.Tensor, ...]:
            sha256, labels, path = training_images[index]
            features = extract_features(self.weights, self.imgsz, path, sha256, is_flipped)
            rows = np.reshape(labels, (-1, 5))
            if is_flipped:
                rows[:, 1] = 1 - rows[:, 1]
            boxes = torch.tensor(to_xyxy(rows[:, 1:])).float() * features.scale + features.offset
            target_boxes, target_scores = head.assign_targets(boxes, torch.tensor(rows[:, 0]).long())
            return features.fine, features.coarse, target_boxes[None], target_scores[None]

        budget = Budget.from_duration(len(training_images), BATCH_SIZE, None, self.steps)
        for batch in budget.iterate_batch_indices(task.seed):
            samples = [load_sample(index, bool(torch.rand(1) < 0.5)) for index in batch]
            fine, coarse, target_boxes, target_scores = map(torch.cat, zip(*samples, strict=True))
            boxes, logits = head(fine, coarse)
            is_positive = target_scores.any(-1)
            loss = sigmoid_focal_loss(logits, target_scores, reduction="sum")
            loss += generalized_box_iou_loss(boxes[is_positive], target_boxes[is_positive], "sum")
            (loss / is_positive.sum().clamp(min=1)).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        head.eval()
        images = task.images.images["image_id", "path", "sha256"].rows()
        return pl.concat(self._predict_image(head, task, *image) for image in images)

    @torch.no_grad()
    def _predict_image(self, head: Head, task: Task, image_id: str, path: str, sha256: str) -> pl.DataFrame:
        features = extract_features(self.weights, self.imgsz, path, sha256, False)
        (cell_boxes,), (logits,) = head(features.fine, features.coarse)
        scores, flat_indices = logits.sigmoid().flatten().topk(200)
        classes = flat_indices % head.class_count
        boxes = ((cell_boxes[flat_indices // head.class_count] - features.offset) / features.scale).clamp(0, 1)
        retained = batched_nms(boxes, scores, classes, 0.45)[:40]
        coordinates = box_convert(boxes[retained], "xyxy", "cxcywh").double().numpy()
        class_names = pl.Series("class", task.classes).gather(classes[retained].numpy())
        table = pl.DataFrame(coordinates, list(CXCYWH), orient="row")
        table = table.with_columns(class_names, image_id=pl.lit(image_id), score=scores[retained].numpy())
        return table.filter(pl.col("w") > 0, pl.col("h") > 0)
