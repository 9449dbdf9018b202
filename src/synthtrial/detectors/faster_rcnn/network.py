"""Adapts Faster R-CNN to the built-in training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torchvision.ops import FrozenBatchNorm2d

from synthtrial.core.boxes import Floats, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import Pixels
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.downloads import DOWNLOADS
from synthtrial.detectors.faster_rcnn import MILESTONE_LR_FACTOR, FasterRcnn
from synthtrial.detectors.faster_rcnn.models import PREDICTOR_PREFIX, build_model, load_state
from synthtrial.detectors.network import (
    Augmenter,
    Network,
    TrainingImages,
    load_with_random_flip,
    move_to_device,
    read_weights,
)

Sample = tuple[torch.Tensor, dict[str, torch.Tensor]]
DEFAULT_NORM_EPS = 1e-5
MIN_BOX_SIZE = 0.01  # in pixels; torchvision rejects a box whose width or height rounds to zero


@dataclass
class FlipAugmenter(Augmenter):
    """Flips images horizontally with `probability`, and converts their labels to torchvision's targets."""

    training_images: TrainingImages
    probability: float

    def sample(self, index: int, remaining_epochs: int) -> Sample:
        image, boxes = load_with_random_flip(self.training_images, index, self.probability)
        boxes *= [image.shape[1], image.shape[0]] * 2
        boxes[:, 2:] = boxes[:, 2:].clip(min=MIN_BOX_SIZE)
        labels = self.training_images.classes[index] + 1  # 0 is the background.
        target = {"boxes": torch.from_numpy(to_xyxy(boxes)).float(), "labels": torch.from_numpy(labels)}
        return torch.from_numpy(image.copy()), target


class FasterRcnnNetwork(Network[FasterRcnn]):
    """Adapts torchvision's Faster R-CNN to the training loop."""

    @classmethod
    def initial(cls, settings: FasterRcnn, classes: Sequence[str], weights_path: Path | None) -> Self:
        if weights_path is None:
            return cls(settings, classes, build_model(settings, len(classes), None))
        state, metadata = read_weights(weights_path)
        is_coco = hash_file(weights_path).startswith(DOWNLOADS["resnet50-coco"].sha256)
        eps = metadata.get("frozen_norm_eps", 0.0 if is_coco else DEFAULT_NORM_EPS)
        model = build_model(settings, len(classes), eps)
        if "conv1.weight" in state:
            load_state(model.backbone.body, state, weights_path, skipped_prefix="fc.")
        else:
            load_state(model, state, weights_path, skipped_prefix=PREDICTOR_PREFIX)
        return cls(settings, classes, model)

    @classmethod
    def load(cls, settings: FasterRcnn, classes: Sequence[str], weights_path: Path) -> Self:
        state, metadata = read_weights(weights_path)
        classes = metadata.get("classes", classes)
        class_count = len(state.get(f"{PREDICTOR_PREFIX}cls_score.bias", [])) - 1
        if class_count != len(classes):
            raise UserError(
                f"{weights_path} is not a Faster R-CNN with the study's {len(classes)} classes and background."
            )
        # A bare state dict does not store eps. torchvision sets it to 0 in models that started from COCO.
        eps = metadata.get("frozen_norm_eps", 0.0 if settings.weights == "coco" else DEFAULT_NORM_EPS)
        model = build_model(settings, len(classes), eps)
        load_state(model, state, weights_path)
        return cls(settings, classes, model)

    @property
    def detection_limit(self) -> int:
        return min(self.model.roi_heads.detections_per_img, self.model.rpn._post_nms_top_n["testing"])

    def get_model_facts(self) -> dict[str, Any]:
        return super().get_model_facts() | {
            "has_frozen_stem": isinstance(self.model.backbone.body.bn1, FrozenBatchNorm2d)
        }

    def augmenter(self, training_images: TrainingImages) -> FlipAugmenter:
        return FlipAugmenter(training_images, self.settings.fliplr)

    def begin(self, budget: Budget) -> torch.optim.Optimizer:
        settings = self.settings
        assert settings.lr0 is not None and settings.momentum is not None
        if settings.freeze:
            self.model.backbone.requires_grad_(False)
        trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if settings.optimizer == "SGD":
            return torch.optim.SGD(
                trainable_parameters, settings.lr0, settings.momentum, weight_decay=settings.weight_decay
            )
        betas = (settings.momentum, 0.999)
        return torch.optim.AdamW(
            trainable_parameters, settings.lr0, betas, weight_decay=settings.weight_decay, fused=True
        )

    def schedule(self, optimizer: torch.optim.Optimizer, budget: Budget, batch_index: int) -> int:
        settings = self.settings
        self.model.train()
        if settings.freeze:
            self.model.backbone.eval()
        if settings.cos_lr:
            factor = budget.get_cosine_factor(batch_index)
        else:
            milestones = settings.get_milestones(budget.epoch_count)
            factor = MILESTONE_LR_FACTOR ** sum(budget.get_epoch(batch_index) >= milestone for milestone in milestones)
        factor *= budget.get_warmup_factor(batch_index, settings.warmup_epochs)
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
        return 1

    def loss(self, batch: list[Sample]) -> torch.Tensor:
        targets = [move_to_device(target, self.device) for _, target in batch]
        images = [self._preprocess_image(image) for image, _ in batch]
        losses = self.model(images, targets)
        return torch.stack(list(losses.values())).sum()

    def predict(self, images: Sequence[Pixels]) -> list[Floats]:
        height, width = images[0].shape[:2]
        outputs = self.model.eval()([self._preprocess_image(torch.from_numpy(image)) for image in images])
        detections = []
        for output in outputs:
            boxes, scores, labels = (output[key].double().cpu().numpy() for key in ("boxes", "scores", "labels"))
            detections.append(np.column_stack([boxes / ([width, height] * 2), scores, labels - 1]))
        return detections

    def checkpoint(self) -> dict[str, Any]:
        norm = self.model.backbone.body.bn1
        return super().checkpoint() | {"frozen_norm_eps": norm.eps if isinstance(norm, FrozenBatchNorm2d) else None}

    def _preprocess_image(self, image: torch.Tensor) -> torch.Tensor:
        return image.to(self.device, non_blocking=True).permute(2, 0, 1).float() / 255
