"""The methods text of Faster R-CNN."""

from collections.abc import Iterable
from typing import Any

from synthtrial.core.errors import join_with_and
from synthtrial.detectors.faster_rcnn import MILESTONE_LR_FACTOR
from synthtrial.detectors.faster_rcnn.architecture import (
    ARCHITECTURES,
    ASPECT_RATIOS,
    FROZEN_STEM,
    get_anchor_sizes,
    get_region_limits,
)
from synthtrial.detectors.methods import NetworkMethods, TrainedStage, describe_warmup, join_alternatives


class FasterRcnnMethods(NetworkMethods):
    """Writes the methods text of a Faster R-CNN detector."""

    def describe_architecture(self) -> str:
        all_settings = [stage.settings for stage in self.stages]
        architecture = ARCHITECTURES[all_settings[0].backbone]
        return (
            f"It had a {architecture.fpn_channels}-channel FPN, {architecture.roi_size} × {architecture.roi_size} "
            f"RoIAlign and a box head of width {architecture.head_width:,}. {_describe_anchors(all_settings[0])} "
            f"In training it kept {_describe_proposals(all_settings, 'train')}, and sampled up to "
            f"{_format_limit(all_settings, 'rpn_batch_size_per_image')} anchors and "
            f"{_format_limit(all_settings, 'box_batch_size_per_image')} RoIs per image."
        )

    def describe_schedule(self, stage: TrainedStage) -> str:
        settings = stage.settings
        budget = stage.budget
        milestones = sorted(settings.get_milestones(budget.epoch_count))
        drops = [
            stage.format_boundary(epoch) for epoch in milestones if budget.get_first_batch(epoch) < budget.batch_count
        ]
        if settings.cos_lr:
            decay = "cosine decay to zero"
        elif drops:
            decay = f"the learning rate multiplied by {MILESTONE_LR_FACTOR:g} after {join_with_and(drops)}"
        else:
            decay = "a constant learning rate"
        return describe_warmup(stage.format_warmup(settings.warmup_epochs), decay)

    def describe_frozen_layers(self, stage: TrainedStage) -> str:
        if stage.settings.freeze:
            return "the backbone with its FPN and BatchNorm statistics"
        stem = f"the ResNet's {join_with_and(FROZEN_STEM)}, and all its BatchNorm layers"
        if not stage.facts and stage.settings.weights not in ("coco", "imagenet", "random"):
            return f"{stem}, unless the weights file came from a run with `weights: random`"
        return stem if stage.facts.get("has_frozen_stem", stage.settings.weights != "random") else "no layers"

    def describe_prediction(self) -> str:
        all_settings = self.prediction_settings
        max_objects = join_alternatives(f"{settings.get_min_detection_limit(None):,}" for settings in all_settings)
        anchors = "" if self.records else f"{_describe_anchors(all_settings[0])} "
        return (
            f"{anchors}In prediction it kept {_describe_proposals(all_settings, 'test')}, scored each for every class, "
            f"and applied non-maximum suppression at IoU {all_settings[0].iou:g}. It could thus detect up to "
            f"{max_objects} objects per image."
        )


def _describe_anchors(settings: Any) -> str:
    sizes = join_with_and([f"{size:g}" for size in get_anchor_sizes(settings.backbone, settings.imgsz)])
    aspect_ratios = join_with_and([f"{ratio:g}" for ratio in ASPECT_RATIOS])
    return f"Its anchors had sizes of {sizes} px, and aspect ratios of {aspect_ratios}."


def _describe_proposals(all_settings: list[Any], mode: str) -> str:
    return (
        f"{_format_limit(all_settings, f'rpn_pre_nms_top_n_{mode}')} proposals per FPN level before NMS and "
        f"{_format_limit(all_settings, f'rpn_post_nms_top_n_{mode}')} per image after it"
    )


def _format_limit(all_settings: Iterable[Any], name: str) -> str:
    limits = {get_region_limits(settings.backbone, settings.max_objects)[name] for settings in all_settings}
    return join_alternatives(f"{limit:,}" for limit in sorted(limits))
