"""The constants of each Faster R-CNN variant. The model builder and the methods text both read them here."""

from dataclasses import dataclass

from synthtrial.evaluation.limits import scale_limit

FROZEN_STEM = ("conv1", "layer1")  # ResNet modules that keep their pretrained weights
ASPECT_RATIOS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Architecture:
    """The layer sizes and the default region limits of one variant."""

    fpn_channels: int
    roi_size: int
    head_width: int
    # The remaining fields are per-image limits for sparse images.
    pre_nms_train: int
    pre_nms_test: int
    post_nms_train: int
    post_nms_test: int
    sampled_anchors: int
    sampled_rois: int


ARCHITECTURES = {
    "resnet50": Architecture(  # torchvision's defaults
        fpn_channels=256,
        roi_size=7,
        head_width=1024,
        pre_nms_train=2000,
        pre_nms_test=1000,
        post_nms_train=2000,
        post_nms_test=1000,
        sampled_anchors=256,
        sampled_rois=512,
    ),
    "resnet18": Architecture(
        fpn_channels=64,
        roi_size=5,
        head_width=256,
        pre_nms_train=200,
        pre_nms_test=200,
        post_nms_train=64,
        post_nms_test=64,
        sampled_anchors=64,
        sampled_rois=64,
    ),
}


def get_anchor_sizes(backbone: str, imgsz: int) -> list[float]:
    """Returns the anchor size in pixels at each level of the feature pyramid of `backbone`, at input size `imgsz`."""
    if backbone == "resnet50":
        return [32 * 2**level for level in range(5)]
    return [imgsz * 2**level / 10 for level in range(4)]


def get_region_limits(backbone: str, max_objects: int | None) -> dict[str, int]:
    """Returns the `FasterRCNN` arguments that limit proposals and samples, for `max_objects` objects per image."""
    defaults = ARCHITECTURES[backbone]
    proposal_factor = scale_limit(defaults.post_nms_test, max_objects) // defaults.post_nms_test
    sample_factor = scale_limit(defaults.sampled_rois, max_objects) // defaults.sampled_rois
    return {
        "rpn_pre_nms_top_n_train": defaults.pre_nms_train * proposal_factor,
        "rpn_pre_nms_top_n_test": defaults.pre_nms_test * proposal_factor,
        "rpn_post_nms_top_n_train": defaults.post_nms_train * proposal_factor,
        "rpn_post_nms_top_n_test": defaults.post_nms_test * proposal_factor,
        "rpn_batch_size_per_image": defaults.sampled_anchors * sample_factor,
        "box_batch_size_per_image": defaults.sampled_rois * sample_factor,
    }
