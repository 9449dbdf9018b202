"""Adapts YOLO models to the built-in training loop, with Ultralytics' training recipe."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import synthtrial.detectors.yolo.offline  # noqa: F401

# isort: split
import numpy as np
import torch
import torchvision  # noqa: F401  # Ultralytics uses its NMS only if it has been imported.
import ultralytics
from ultralytics.cfg import get_cfg
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import DetectionModel, load_checkpoint, yaml_model_load
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.torch_utils import ModelEMA

from synthtrial.core.boxes import Floats
from synthtrial.core.errors import UserError
from synthtrial.core.geometry import pad_to_square
from synthtrial.core.pixels import Pixels
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.network import Network, TrainingImages
from synthtrial.detectors.replay import GraphedForward
from synthtrial.detectors.versions import CUDA_GRAPH_ENGINE
from synthtrial.detectors.yolo import MAX_GRADIENT_NORM, Ultralytics
from synthtrial.detectors.yolo.deferred_samples import DeferredYoloAugmenter
from synthtrial.detectors.yolo.gpu_augmentation import GpuImageCache, apply_augmentations
from synthtrial.detectors.yolo.samples import Labels, YoloAugmenter
from synthtrial.evaluation.detections import CONFIDENCE_FLOOR
from synthtrial.evaluation.limits import NMS_CANDIDATES_PER_DETECTION

IMAGE_CACHE_GPU_MEMORY_FRACTION = 0.05


class Yolo(Network[Ultralytics]):
    """Adapts an Ultralytics detection model to the training loop."""

    max_gradient_norm = MAX_GRADIENT_NORM
    ema: Any = None
    gpu_image_cache: GpuImageCache | None = None

    @classmethod
    def initial(cls, settings: Ultralytics, classes: Sequence[str], weights_path: Path | None) -> Self:
        pretrained_model = _load_model(weights_path) if weights_path and weights_path.suffix == ".pt" else None
        try:
            if pretrained_model:
                architecture = deepcopy(pretrained_model.yaml)
            else:
                architecture = yaml_model_load(weights_path or settings.model)
            architecture.pop("yaml_file", None)
            model = DetectionModel(architecture, nc=len(classes), ch=3, verbose=False)
        except FileNotFoundError:
            raise UserError(f"Ultralytics has no architecture '{settings.model}'. Try yolov8n.yaml.") from None
        except Exception as error:  # The library raises many exception types for an invalid architecture.
            raise UserError(f"{settings.model} is not a YOLO model for box detection ({error!r:.200}).") from None
        _require_detector(model, settings.model)
        if pretrained_model:
            if pretrained_model.is_fused():
                raise UserError(
                    f"{weights_path} is fused for inference, and cannot be trained. Use the unfused checkpoint."
                )
            # With the class names already set, Ultralytics would copy the head's rows for classes of the same name.
            model.load(pretrained_model, verbose=False)
        model.names = dict(enumerate(classes))
        model.nc = len(classes)
        model.pt_path = None
        max_stride = int(model.stride.max())
        if settings.imgsz % max_stride:
            raise UserError(
                f"{settings.model} needs an imgsz that is a multiple of {max_stride}, not {settings.imgsz}."
            )
        layer_count = len(model.model)
        if isinstance(settings.freeze, int) and settings.freeze >= layer_count:
            raise UserError(f"freeze: {settings.freeze} leaves nothing to train in a model of {layer_count} layers.")
        return cls(settings, classes, model)

    @classmethod
    def load(cls, settings: Ultralytics, classes: Sequence[str], weights_path: Path) -> Self:
        model = _load_model(weights_path)
        model.pt_path = None
        return cls(settings, [model.names[index] for index in range(len(model.names))], model)

    def get_trained_image_size(self) -> int | None:
        image_size = self.model.args.get("imgsz")
        return image_size and int(np.max(image_size))

    @property
    def detection_limit(self) -> int:
        cell_count = sum((self.settings.imgsz // int(stride)) ** 2 for stride in self.model.stride)
        return min(self.settings.max_detections, cell_count)

    @property
    def uses_fast_gpu(self) -> bool:
        """Whether training uses GPU augmentation and CUDA graphs."""
        return self.settings.fast_gpu and self.device.type == "cuda"

    @property
    def engine(self) -> str:
        return CUDA_GRAPH_ENGINE if self.uses_fast_gpu else super().engine

    def get_model_facts(self) -> dict[str, Any]:
        return super().get_model_facts() | {
            "strides": [int(stride) for stride in self.model.stride],
            "is_end_to_end": bool(self.model.end2end),
            "frozen_layer_count": len(self.frozen_layers),
        }

    def augmenter(self, training_images: TrainingImages) -> YoloAugmenter:
        settings = self.settings
        # MixUp and CutMix blend finished samples, which `AugmentationParameters` cannot express.
        if not self.uses_fast_gpu or settings.mixup or settings.cutmix:
            return YoloAugmenter(training_images, self.model.args)
        capacity_bytes = IMAGE_CACHE_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(self.device).total_memory
        cached_image_count = min(int(capacity_bytes / (3 * settings.imgsz**2)), training_images.memory_capacity)
        canvas_size = settings.imgsz * (2 if settings.mosaic else 1)
        self.gpu_image_cache = GpuImageCache(training_images, cached_image_count, canvas_size, self.device)
        return DeferredYoloAugmenter(training_images, self.model.args, cached_image_count)

    def begin(self, budget: Budget) -> torch.optim.Optimizer:
        settings = self.settings
        own_settings = {"type", "model", "steps", "checkpoint", "precision", "freeze", "least_warmup_batches"}
        overrides = settings.model_dump(exclude=own_settings)
        overrides = {key: value for key, value in overrides.items() if key not in settings.outside_protocol}
        # `augmentations` is empty, since an installed albumentations would otherwise add its own.
        self.model.args = get_cfg(overrides=overrides | {"epochs": budget.epoch_count, "augmentations": []})

        frozen_count = len(self.model.yaml["backbone"]) if settings.freeze == "backbone" else settings.freeze or 0
        self.frozen_layers = self.model.model[:frozen_count]
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(".dfl" not in name)
        self.frozen_layers.requires_grad_(False)

        self.ema = ModelEMA(self.model)
        self.model.train()
        self.frozen_layers.eval()
        self.forward: Callable[..., Labels] = partial(_compute_head_outputs, self.model, settings.imgsz)
        if self.uses_fast_gpu:
            self.forward = GraphedForward(self.forward, self.model)
        self.model.criterion = self.model.init_criterion()
        self.criterion_epoch = 0
        self.accumulation_count = settings.get_accumulation()
        decay = settings.weight_decay * settings.batch * self.accumulation_count / self.model.args.nbs
        self.accumulation_count = min(self.accumulation_count, budget.batch_count)
        optimizer = BaseTrainer.build_optimizer(
            SimpleNamespace(), self.model, settings.optimizer, settings.lr0, settings.momentum, decay
        )
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
            if settings.optimizer in ("Adam", "AdamW"):
                group["fused"] = True
        return optimizer

    def schedule(self, optimizer: torch.optim.Optimizer, budget: Budget, batch_index: int) -> int:
        settings = self.settings
        epoch = budget.get_epoch(batch_index)
        while self.criterion_epoch < epoch and hasattr(self.model.criterion, "update"):
            self.model.criterion.update()
            self.criterion_epoch += 1

        progress = epoch / budget.epoch_count
        decay_fraction = (1 - math.cos(math.pi * progress)) / 2 if settings.cos_lr else progress
        factor = 1 - decay_fraction * (1 - settings.lrf)
        warmup_batch_count = settings.get_warmup_batches(budget)
        warmup_fraction = min(batch_index / warmup_batch_count, 1.0) if warmup_batch_count else 1.0

        def interpolate_warmup(start: Any, end: Any) -> float:
            return float(end if warmup_fraction == 1 else start + (end - start) * warmup_fraction)

        for group in optimizer.param_groups:
            warmup_start_lr = settings.warmup_bias_lr if group["param_group"] == "bias" else 0.0
            group["lr"] = interpolate_warmup(warmup_start_lr, group["initial_lr"] * factor)
            if "momentum" in group:
                group["momentum"] = interpolate_warmup(settings.warmup_momentum, settings.momentum)
        return max(1, round(interpolate_warmup(1, self.accumulation_count)))

    def loss(self, batch: Labels) -> torch.Tensor:
        labels = {key: batch[key].to(self.device, non_blocking=True) for key in ("batch_idx", "cls", "bboxes")}
        if self.gpu_image_cache:
            inputs = self.gpu_image_cache.build_inputs(batch)
        else:
            inputs = [batch["img"].to(self.device, non_blocking=True)]
        heads = self.forward(*inputs)
        with torch.autocast(self.device.type, enabled=False):
            return self.model.criterion(heads, labels)[0].sum()

    def after_step(self, step_count: int) -> None:
        self.ema.updates = step_count - 1
        self.ema.update(self.model)

    @property
    def final(self) -> torch.nn.Module:
        return self.ema.ema if self.ema else self.model

    def predict(self, images: Sequence[Pixels]) -> list[Floats]:
        squares, lefts, tops = zip(*(pad_to_square(image, self.settings.imgsz) for image in images), strict=True)
        model: Any = self.final.eval()
        max_detections = self.settings.max_detections
        model.model[-1].max_det = max_detections  # An end-to-end head selects its best boxes itself.
        output = model(torch.from_numpy(np.stack(squares)).to(self.device).permute(0, 3, 1, 2).float() / 255)[0]
        if not output.isfinite().all():
            raise UserError("The model's output is not finite. Lower lr0, or use precision: fp32.")
        nms_outputs = non_max_suppression(
            output,
            CONFIDENCE_FLOOR,
            self.settings.iou,
            multi_label=self.settings.multi_label,
            max_det=max_detections,
            max_nms=NMS_CANDIDATES_PER_DETECTION * max_detections,
            max_time_img=math.inf,  # Past its time limit the rest of the batch would get no detections.
            end2end=model.end2end,
        )
        detections = [rows.double().cpu().numpy() for rows in nms_outputs]
        height, width = images[0].shape[:2]
        for rows in detections:
            rows[:, :4] = (rows[:, :4] - [lefts[0], tops[0]] * 2) / ([width, height] * 2)
        return detections

    def checkpoint(self) -> dict[str, Any]:
        model: Any = deepcopy(self.final).cpu().to(memory_format=torch.contiguous_format)
        head = model.model[-1]
        # The head's cached values from the last prediction would make equal weights hash differently.
        head.shape = None
        head.anchors = torch.empty(0)
        head.strides = torch.empty(0)
        vars(head).pop("max_det", None)
        model.args = {"task": "detect", "imgsz": self.settings.imgsz}
        return {"model": model, "train_args": model.args, "version": ultralytics.__version__}


def _compute_head_outputs(model: Any, image_size: int, *inputs: torch.Tensor) -> Labels:
    """Returns the outputs of `model` for the loss. `inputs` are images, or the inputs of `apply_augmentations`."""
    images = apply_augmentations(image_size, *inputs) if len(inputs) > 1 else inputs[0]
    outputs = model(images.contiguous(memory_format=torch.channels_last).float() / 255)
    if "one2one" in outputs:
        return {name: _cast_head_to_fp32(head) for name, head in outputs.items()}
    return _cast_head_to_fp32(outputs)


def _cast_head_to_fp32(head: Labels) -> Labels:
    """Returns `head` in fp32. With its eight bits, bf16 would quantize a box edge to 4 px at 640 px."""
    empty_features = [feature_map.detach()[:0].float() for feature_map in head["feats"]]  # Only their shapes are used.
    return {"boxes": head["boxes"].float(), "scores": head["scores"].float(), "feats": empty_features}


def _load_model(weights_path: Path) -> Any:
    try:
        model, _ = load_checkpoint(weights_path)
    except Exception as error:  # Unpickling can raise anything.
        raise UserError(
            f"{weights_path} is not an Ultralytics checkpoint that can be loaded without running code from it "
            f"({str(error).splitlines()[:1]}). For a model with custom layers, use `type: command`."
        ) from None
    _require_detector(model, weights_path)
    return model


def _require_detector(model: Any, source: object) -> None:
    if type(model.model[-1]).__name__ not in (Detect.__name__, "v10Detect"):
        raise UserError(f"{source} is not a YOLO model for box detection. Use one such as yolov8n.")
