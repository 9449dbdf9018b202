"""Builds torchvision's Faster R-CNN and loads local weights, without any download."""

from pathlib import Path

import torch
from torchvision.models import resnet
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

from synthtrial.core.errors import UserError
from synthtrial.detectors.faster_rcnn import FasterRcnn
from synthtrial.detectors.faster_rcnn.architecture import (
    ARCHITECTURES,
    ASPECT_RATIOS,
    FROZEN_STEM,
    get_anchor_sizes,
    get_region_limits,
)
from synthtrial.detectors.network import StateDict
from synthtrial.evaluation.detections import CONFIDENCE_FLOOR

PREDICTOR_PREFIX = "roi_heads.box_predictor."


def build_model(settings: FasterRcnn, n_classes: int, frozen_norm_eps: float | None) -> FasterRCNN:
    """Returns a randomly initialized model of `settings` for `n_classes` classes.

    BatchNorm is frozen with epsilon `frozen_norm_eps`. If that is None it is trainable, for training from scratch.
    """

    def build_frozen_norm(channels: int) -> FrozenBatchNorm2d:
        return FrozenBatchNorm2d(channels, eps=frozen_norm_eps)

    body = getattr(resnet, settings.backbone)(norm_layer=None if frozen_norm_eps is None else build_frozen_norm)
    if frozen_norm_eps is not None:
        for name in FROZEN_STEM:
            body.get_submodule(name).requires_grad_(False)
    architecture = ARCHITECTURES[settings.backbone]
    channels = architecture.fpn_channels
    anchor_sizes = tuple((size,) for size in get_anchor_sizes(settings.backbone, settings.imgsz))
    options = {
        "min_size": settings.imgsz,
        "max_size": settings.imgsz,
        "rpn_anchor_generator": AnchorGenerator(anchor_sizes, (ASPECT_RATIOS,) * len(anchor_sizes)),
        "box_score_thresh": CONFIDENCE_FLOOR,
        "box_nms_thresh": settings.iou,
        "box_detections_per_img": settings.max_detections,
        **get_region_limits(settings.backbone, settings.max_objects),
    }
    if settings.backbone == "resnet50":
        # torchvision builds the heads. Building them here would change the weights that a seed gives.
        layers = {f"layer{index + 1}": str(index) for index in range(4)}
        return FasterRCNN(BackboneWithFPN(body, layers, [256, 512, 1024, 2048], channels), n_classes + 1, **options)
    layers = {f"layer{index + 2}": str(index) for index in range(3)}
    return FasterRCNN(
        BackboneWithFPN(body, layers, [128, 256, 512], channels),
        box_roi_pool=MultiScaleRoIAlign(list(layers.values()), output_size=architecture.roi_size, sampling_ratio=2),
        box_head=TwoMLPHead(channels * architecture.roi_size**2, architecture.head_width),
        box_predictor=FastRCNNPredictor(architecture.head_width, n_classes + 1),
        **options,
    )


def load_state(module: torch.nn.Module, state: StateDict, path: Path, skipped_prefix: str | tuple[()] = ()) -> None:
    """Loads `state` into `module`, except the tensors whose name starts with `skipped_prefix`.

    Raises `UserError`, naming the file `path`, if any other tensor is missing or has the wrong shape.
    """
    # A plain dict has no version metadata, so torchvision also translates the older layer names of its COCO file.
    merged_state = {name: value for name, value in state.items() if not name.startswith(skipped_prefix)}
    merged_state |= {name: value for name, value in module.state_dict().items() if name.startswith(skipped_prefix)}
    try:
        module.load_state_dict(merged_state)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:200]
        raise UserError(f"{path} does not fit this detector's backbone ({detail}...). Check `backbone`.") from None
