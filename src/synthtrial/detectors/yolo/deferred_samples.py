"""Builds samples whose pixel operations are deferred to the GPU.

Ultralytics' code draws the random numbers and transforms the boxes, as it does for the CPU. Each transform only records
its parameters, and `gpu_augmentation` applies them to a whole batch.
"""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import synthtrial.detectors.yolo.offline  # noqa: F401

# isort: split
import numpy as np
import torch
from ultralytics.data.augment import Format, Mosaic, RandomFlip, RandomHSV, RandomPerspective

from synthtrial.core.pixels import Pixels
from synthtrial.detectors.network import TrainingImages
from synthtrial.detectors.yolo.samples import Labels, YoloAugmenter, sample_hsv_tables


class Tile(NamedTuple):
    """A rectangle of a source image, and its position (`y`, `x`) on the canvas."""

    image_index: int
    top: int
    left: int
    height: int
    width: int
    y: int
    x: int

    def crop_image(self, image: Any) -> Any:
        """Returns a view of this rectangle in `image`, which is an array or a tensor."""
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


@dataclass
class AugmentationParameters:
    """The recorded transforms of one sample. It takes the place of the image array in Ultralytics' pipeline."""

    shape: tuple[int, ...]
    tiles: list[Tile]
    warp: np.ndarray = field(default_factory=lambda: np.eye(3))  # from the canvas to the sample
    hsv_tables: np.ndarray | None = None
    is_bgr: bool = False


class _Mosaic(Mosaic):
    def apply_image(self, labels: Labels, params: Any = None) -> Labels:
        tiles = [
            Tile(
                image_index=patch["labels_patch"]["img"].tiles[0].image_index,
                top=patch["y1b"],
                left=patch["x1b"],
                height=patch["y2a"] - patch["y1a"],
                width=patch["x2a"] - patch["x1a"],
                y=patch["y1a"],
                x=patch["x1a"],
            )
            for patch in params["layout"]
        ]
        labels["img"] = AugmentationParameters((2 * self.imgsz, 2 * self.imgsz, 3), tiles)
        return labels


class _Perspective(RandomPerspective):
    def apply_image(self, labels: Labels, params: Any = None) -> Labels:
        labels["img"].warp = params["M"].astype(np.float64)
        labels["img"].shape = (*params["size"][::-1], 3)
        return labels


class _Hsv(RandomHSV):
    def apply_image(self, labels: Labels, params: Any = None) -> Labels:
        labels["img"].hsv_tables = sample_hsv_tables(self)
        return labels


class _Flip(RandomFlip):
    def apply_image(self, labels: Labels, params: Any) -> Labels:
        if params["flip"]:
            parameters = labels["img"]
            axis = int(self.direction == "vertical")
            parameters.warp[axis] = (parameters.shape[1 - axis] - 1) * parameters.warp[2] - parameters.warp[axis]
        return labels


class _Format(Format):
    def _format_img(self, img: Any) -> Any:
        img.is_bgr = random.uniform(0, 1) <= self.bgr
        return img


class DeferredYoloAugmenter(YoloAugmenter):
    """An `Augmenter` whose batches hold augmentation parameters instead of images.

    The first `cached_image_count` images are on the GPU. A batch includes the pixels that it needs of the others.
    """

    replacements = {
        Mosaic: _Mosaic,
        RandomPerspective: _Perspective,
        RandomHSV: _Hsv,
        RandomFlip: _Flip,
        Format: _Format,
    }

    def __init__(self, training_images: TrainingImages, hyp: Any, cached_image_count: int) -> None:
        super().__init__(training_images, hyp)
        self.cached_image_count = cached_image_count
        self._source_images: dict[int, Pixels] = {}  # the source images of the current batch

    def collate(self, samples: list[Labels]) -> Labels:
        all_parameters: list[AugmentationParameters] = [sample.pop("img") for sample in samples]
        tile_rows = []
        uncached_pixels = [np.empty(0, np.uint8)]
        for sample_index, parameters in enumerate(all_parameters):
            for tile in parameters.tiles:
                tile_rows.append((sample_index, *tile))
                if tile.image_index >= self.cached_image_count:
                    uncached_pixels.append(tile.crop_image(self._source_images[tile.image_index]).ravel())
        self._source_images.clear()
        inverse_warps = np.linalg.inv([parameters.warp for parameters in all_parameters])
        hsv_tables = [parameters.hsv_tables for parameters in all_parameters if parameters.hsv_tables is not None]
        return self.collate_fn(samples) | {
            "tiles": torch.tensor(tile_rows),
            "uncached_pixels": torch.from_numpy(np.concatenate(uncached_pixels)),
            "inverse_warps": torch.from_numpy(inverse_warps).float(),
            "hsv_tables": torch.from_numpy(np.array(hsv_tables, np.uint8)),
            "is_bgr": torch.tensor([parameters.is_bgr for parameters in all_parameters]),
        }

    def _load_image(self, index: int) -> Any:
        if index not in self._source_images:
            self._source_images[index] = self.training_images.get_image(index)
        shape = self._source_images[index].shape
        return AugmentationParameters(shape, [Tile(index, 0, 0, shape[0], shape[1], 0, 0)])
