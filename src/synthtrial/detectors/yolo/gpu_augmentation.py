"""Applies a batch's augmentation parameters with tensor operations, which equal OpenCV's up to rounding."""

import torch
from torch import Tensor

from synthtrial.core.geometry import PADDING_GRAY
from synthtrial.detectors.network import TrainingImages
from synthtrial.detectors.yolo.deferred_samples import Tile
from synthtrial.detectors.yolo.samples import Labels

HUE_LEVEL_COUNT = 180  # in OpenCV's 8-bit HSV


class GpuImageCache:
    """Caches the first `cached_image_count` training images on `device`, each from its first use."""

    def __init__(
        self, training_images: TrainingImages, cached_image_count: int, canvas_size: int, device: torch.device
    ) -> None:
        self.training_images = training_images
        self.cached_image_count = cached_image_count
        self.canvas_size = canvas_size
        self.device = device
        self._images: dict[int, Tensor] = {}

    def build_inputs(self, batch: Labels) -> list[Tensor]:
        """Returns the tensors of `batch` for `apply_augmentations`. Their shapes depend only on the batch size."""
        uncached_pixels = batch["uncached_pixels"].to(self.device, non_blocking=True)
        parameters = [
            batch[key].to(self.device, non_blocking=True) for key in ("inverse_warps", "hsv_tables", "is_bgr")
        ]
        shape = (len(batch["inverse_warps"]), self.canvas_size, self.canvas_size, 3)
        canvas = torch.full(shape, PADDING_GRAY, dtype=torch.uint8, device=self.device)
        for sample_index, *tile_fields in batch["tiles"].tolist():
            tile = Tile(*tile_fields)
            region = canvas[sample_index, tile.y : tile.y + tile.height, tile.x : tile.x + tile.width]
            if tile.image_index < self.cached_image_count:
                region.copy_(tile.crop_image(self._get_image(tile.image_index)))
            else:
                region.copy_(uncached_pixels[: region.numel()].view_as(region))
                uncached_pixels = uncached_pixels[region.numel() :]
        return [canvas, *parameters]

    def _get_image(self, index: int) -> Tensor:
        if index not in self._images:
            self._images[index] = torch.tensor(self.training_images.get_image(index), device=self.device)
        return self._images[index]


def apply_augmentations(
    image_size: int, canvas: Tensor, inverse_warps: Tensor, hsv_tables: Tensor, is_bgr: Tensor
) -> Tensor:
    """Returns NCHW samples of `image_size` pixels, with integer values from 0 to 255.

    Each image of `canvas` is resampled through `inverse_warps`, mapped through `hsv_tables`, and has its channels
    reversed where `is_bgr` is set.
    """
    with torch.autocast(canvas.device.type, enabled=False):
        samples = _warp_canvas(image_size, canvas, inverse_warps)
        if len(hsv_tables):
            samples = _adjust_hsv(samples, hsv_tables)
        return torch.where(is_bgr[:, None, None, None], samples.flip(1), samples)


def _warp_canvas(image_size: int, canvas: Tensor, inverse_warps: Tensor) -> Tensor:
    coordinates = torch.arange(image_size, dtype=torch.float32, device=canvas.device)
    x_coefficients, y_coefficients, shift = inverse_warps[:, None, None].unbind(-1)
    points = x_coefficients * coordinates[:, None] + (y_coefficients * coordinates[:, None, None] + shift)
    grid = (points[..., :2] / points[..., 2:]).mul_(2 / (canvas.shape[1] - 1)).sub_(1)
    # Subtracting the padding value makes the zero padding outside the canvas gray too.
    source = canvas.permute(0, 3, 1, 2).float().sub_(PADDING_GRAY)
    return torch.nn.functional.grid_sample(source, grid, align_corners=True).add_(PADDING_GRAY).round_()


def _adjust_hsv(samples: Tensor, hsv_tables: Tensor) -> Tensor:
    red, green, blue = samples.unbind(1)
    value = samples.amax(1)
    chroma = value - samples.amin(1)
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    hue = (scaled_hue * (HUE_LEVEL_COUNT / 6) / chroma.clamp(min=1) + 0.5).floor_() % HUE_LEVEL_COUNT
    saturation = (chroma * 255 / value.clamp(min=1) + 0.5).floor_()

    planes = torch.stack([hue, saturation, value], 1)
    hue, saturation, value = hsv_tables.float().gather(2, planes.flatten(2).long()).view_as(planes).split(1, 1)
    # In the conversion from HSV, red, green and blue have phase offsets of 5, 3 and 1 sixths of the hue circle.
    phases = (torch.arange(5, 0, -2, device=samples.device)[:, None, None] + hue * (6 / HUE_LEVEL_COUNT)) % 6
    attenuation = phases.sub_(2).abs_().neg_().add_(2).clamp_(0, 1)
    # OpenCV also truncates.
    return torch.addcmul(value, attenuation, value * saturation, value=-1 / 255).add_(1e-3).floor_()
