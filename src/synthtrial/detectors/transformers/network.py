"""Adapts Hugging Face detection models to the built-in training loop, which stretches their images to a square."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import cv2
import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForObjectDetection

from synthtrial.core.boxes import Floats, to_xyxy
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.pixels import Pixels
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.network import (
    Augmenter,
    Network,
    TrainingImages,
    load_with_random_flip,
    move_to_device,
    read_weights,
)
from synthtrial.detectors.transformers import HEAD_LR_SCALE, MAX_GRADIENT_NORM, Transformers
from synthtrial.detectors.transformers.processing import load_processor, preprocess_image
from synthtrial.detectors.transformers.queries import scale_query_count

transformers.logging.set_verbosity_error()
# Whether a model type has a softmax with a final "no object" class. The others have a sigmoid for each class.
HAS_NO_OBJECT_CLASS = {"detr": True, "rt_detr": False, "rt_detr_v2": False, "d_fine": False}
# Each holds the means and the standard deviations of the three channels.
IMAGENET_NORMALIZATION = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
NO_NORMALIZATION = [[0.0] * 3, [1.0] * 3]
QUERY_NOISE = 0.5  # of an added query, in standard deviations of the existing ones
Sample = tuple[torch.Tensor, dict[str, torch.Tensor]]


@dataclass
class SquareAugmenter(Augmenter):
    """Flips images horizontally at random, and stretches them to a square of `imgsz`."""

    training_images: TrainingImages
    settings: Transformers

    def sample(self, index: int, remaining_epochs: int) -> Sample:
        image, boxes = load_with_random_flip(self.training_images, index, self.settings.fliplr)
        labels = {
            "class_labels": torch.tensor(self.training_images.classes[index]),
            "boxes": torch.tensor(boxes).float(),
        }
        return _resize_to_square(image, self.settings.imgsz), labels


class TransformersNetwork(Network[Transformers]):
    """Adapts an object detection model of `transformers` to the training loop."""

    max_gradient_norm = MAX_GRADIENT_NORM
    normalization: list[list[float]]  # the channel means and standard deviations for its input
    is_pretrained = True
    processor: Any = None  # of a `checkpoints` directory; a model that we train sees squares of `imgsz`

    @classmethod
    def initial(cls, settings: Transformers, classes: Sequence[str], weights_path: Path | None) -> Self:
        assert weights_path
        network = cls._from_directory(settings, weights_path, classes)
        network._check_image_size()
        return network

    @classmethod
    def load(cls, settings: Transformers, classes: Sequence[str], weights_path: Path) -> Self:
        if weights_path.is_dir():
            network = cls._from_directory(settings, weights_path, None)
            network._check_image_size()
            return network
        state, metadata = read_weights(weights_path)
        if "config" not in metadata:
            raise UserError(
                f"{weights_path} is not a Hugging Face model. Use the directory that `save_pretrained` wrote."
            )
        config = _build_config(json.loads(metadata["config"]), weights_path)
        network = cls(settings, metadata["classes"], _build_untrained_model(config))
        network.model.load_state_dict(state)
        network.normalization = metadata["scaling"]
        return network

    @classmethod
    def _from_directory(cls, settings: Transformers, directory: Path, classes: Sequence[str] | None) -> Self:
        """Loads the model in `directory`. If `classes` need a head of another size, it is initialized from the seed."""
        try:
            config_values = json.loads((directory / "config.json").read_bytes())
            if classes:
                config_values |= {"id2label": dict(enumerate(classes)), "label2id": None, "num_labels": len(classes)}
            config = _build_config(config_values, directory)
            is_pretrained = not classes or _has_weights(directory)
            if is_pretrained:
                model = _load_pretrained_model(directory, config, allow_new_head=bool(classes))
            else:
                model = _build_untrained_model(config)
            network = cls(settings, [config.id2label[index] for index in range(config.num_labels)], model)
            network.normalization = _read_normalization(directory / "preprocessor_config.json", config.model_type)
            network.is_pretrained = is_pretrained
            if not classes:
                network.processor = load_processor(directory, config.model_type, settings.imgsz)
        except UserError:
            raise
        except Exception as error:  # The library raises many exception types for a corrupt or unrelated directory.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{directory} is not a valid Hugging Face model directory ({reason}).") from None
        return network

    def expand_for_max_objects(self) -> None:
        config = deepcopy(self.model.config)
        # Each stage scales the original count, as the plan does.
        config.original_num_queries = getattr(config, "original_num_queries", config.num_queries)
        config.num_queries = scale_query_count(config.original_num_queries, self.settings.max_objects)
        if config.num_queries <= self.model.config.num_queries:
            return
        state = self.model.state_dict()
        is_trainable = {name: parameter.requires_grad for name, parameter in self.model.named_parameters()}
        self.model = _build_untrained_model(config)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(is_trainable[name])
        for name, tensor in self.model.state_dict().items():
            if tensor.shape != state[name].shape:
                state[name] = _expand_embedding(state[name], len(tensor))
        self.model.load_state_dict(state)
        self._check_image_size()

    @property
    def detection_limit(self) -> int:
        return min(self.settings.max_detections, self.model.config.num_queries)

    @property
    def input_size(self) -> int | None:
        return None if self.processor else self.settings.imgsz

    def get_model_facts(self) -> dict[str, Any]:
        config = self.model.config
        facts = {
            "model_type": config.model_type,
            "query_count": config.num_queries,
            "is_pretrained": self.is_pretrained,
        }
        facts["frozen_backbone_fraction"] = _get_frozen_fraction(self.model.model.backbone)
        return super().get_model_facts() | facts

    def _check_image_size(self) -> None:
        """Raises `UserError` if the model cannot run at `imgsz`, as when it has more queries than feature positions."""
        try:
            with torch.no_grad():
                self.predict([np.zeros((self.settings.imgsz, self.settings.imgsz, 3), np.uint8)])
        except (RuntimeError, ValueError) as error:
            if self.processor:
                raise UserError(f"The checkpoint cannot run with its image processor ({error}).") from None
            raise UserError(
                f"{self.settings.model} with {self.model.config.num_queries} queries cannot run at imgsz "
                f"{self.settings.imgsz} ({error}). Raise imgsz."
            ) from None

    def augmenter(self, training_images: TrainingImages) -> SquareAugmenter:
        return SquareAugmenter(training_images, self.settings)

    def begin(self, budget: Budget) -> torch.optim.Optimizer:
        settings = self.settings
        backbone = self.model.model.backbone
        assert settings.lr0 is not None and settings.momentum is not None
        if settings.freeze:
            backbone.requires_grad_(False)
        elif _get_frozen_fraction(backbone) == 1:
            # The library means to freeze only the stem of DETR's ResNet, but its name patterns can match every layer.
            backbone.requires_grad_(True)
        backbone_parameters = set(backbone.parameters())
        parameters_by_scale = defaultdict(list)
        for name, parameter in self.model.named_parameters():
            if parameter in backbone_parameters:
                scale = settings.backbone_lr_scale
            else:
                scale = HEAD_LR_SCALE if _is_head(name) else 1
            parameters_by_scale[scale].append(parameter)
        # The training curve records the last group's learning rate, so the unscaled group comes last.
        scales = sorted(parameters_by_scale, key=lambda scale: scale == 1)
        groups = [{"params": parameters_by_scale[scale], "scale": scale} for scale in scales]
        betas = (settings.momentum, 0.999)
        return torch.optim.AdamW(groups, settings.lr0, betas, weight_decay=settings.weight_decay, fused=True)

    def schedule(self, optimizer: torch.optim.Optimizer, budget: Budget, batch_index: int) -> int:
        self.model.train()
        if self.settings.freeze:
            self.model.model.backbone.eval()
        cosine_factor = budget.get_cosine_factor(batch_index)
        warmup_factor = budget.get_warmup_factor(batch_index, None)
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * group["scale"] * cosine_factor * warmup_factor
        return 1

    def loss(self, batch: list[Sample]) -> torch.Tensor:
        labels = [move_to_device(target, self.device) for _, target in batch]
        return self.model(pixel_values=self._preprocess_images([image for image, _ in batch]), labels=labels).loss

    def predict(self, images: Sequence[Pixels]) -> list[Floats]:
        if self.processor:
            return [self._predict_with_processor(image) for image in images]
        pixel_values = self._preprocess_images([_resize_to_square(image, self.settings.imgsz) for image in images])
        return self._decode_output(self.model.eval()(pixel_values=pixel_values))

    def _predict_with_processor(self, image: Pixels) -> Floats:
        inputs, image_fraction_wh = preprocess_image(self.processor, image)
        (rows,) = self._decode_output(self.model.eval()(**inputs.to(self.device)))
        rows[:, :4] /= image_fraction_wh * 2
        return rows

    def _decode_output(self, output: Any) -> list[Floats]:
        """Returns rows of x1, y1, x2, y2, score and class index for each image, as fractions of the model's input."""
        detections = []
        for logits, boxes in zip(output.logits.double().cpu(), output.pred_boxes.double().cpu().numpy(), strict=True):
            query_count, class_count = logits.shape
            if HAS_NO_OBJECT_CLASS[self.model.config.model_type]:
                scores, labels = logits.softmax(1)[:, :-1].max(1)
                query_indices = torch.arange(query_count)
            else:
                scores, flat_indices = logits.sigmoid().flatten().topk(query_count)
                query_indices = flat_indices // class_count
                labels = flat_indices % class_count
            detections.append(np.column_stack([to_xyxy(boxes[query_indices.numpy()]), scores, labels]))
        return detections

    def checkpoint(self) -> dict[str, Any]:
        config = self.model.config.to_dict() | {"_name_or_path": "", "transformers_version": None}
        return super().checkpoint() | {"config": json.dumps(config, default=str), "scaling": self.normalization}

    def _preprocess_images(self, images: list[torch.Tensor]) -> torch.Tensor:
        mean, std = torch.tensor(self.normalization, device=self.device)
        pixels = torch.stack(images).to(self.device, non_blocking=True)
        return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


def _get_frozen_fraction(module: torch.nn.Module) -> float:
    parameters = list(module.parameters())
    frozen_count = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    return frozen_count / sum(parameter.numel() for parameter in parameters)


def _expand_embedding(embedding: torch.Tensor, row_count: int) -> torch.Tensor:
    """Returns `embedding` followed by perturbed copies of its rows. Equal queries would predict equal boxes."""
    copies = embedding[torch.arange(len(embedding), row_count) % len(embedding)]
    noise = torch.randn(copies.shape, generator=torch.Generator().manual_seed(0))
    return torch.cat([embedding, copies + QUERY_NOISE * embedding.std() * noise])


def _resize_to_square(image: Pixels, image_size: int) -> torch.Tensor:
    return torch.from_numpy(cv2.resize(image, (image_size, image_size), interpolation=cv2.INTER_LINEAR))


def _build_config(config_values: dict[str, Any], source: Path) -> Any:
    """Returns a config of one of the library's own classes, so that no code that a model names is run."""
    model_type = config_values.get("model_type")
    if model_type not in HAS_NO_OBJECT_CLASS:
        raise UserError(f"{source} has model_type '{model_type}'. Use one of {format_list(HAS_NO_OBJECT_CLASS)}.")
    return type(AutoConfig.for_model(model_type)).from_dict(config_values)


def _is_head(parameter_name: str) -> bool:
    """Returns whether the parameter's shape depends on the number of classes."""
    return "class" in parameter_name or "score" in parameter_name


def _has_weights(directory: Path) -> bool:
    return any(file.suffix in (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5") for file in directory.iterdir())


def _build_untrained_model(config: Any) -> Any:
    return AutoModelForObjectDetection.from_config(config, trust_remote_code=False, dtype=torch.float32)


def _load_pretrained_model(directory: Path, config: Any, allow_new_head: bool) -> Any:
    options = {"trust_remote_code": False, "use_safetensors": True, "dtype": torch.float32}
    model, loading_info = AutoModelForObjectDetection.from_pretrained(
        directory, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    # The library initializes missing and mismatched tensors randomly.
    random_names = [*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])]
    missing_names = sorted(name for name in random_names if not (allow_new_head and _is_head(name)))
    if missing_names:
        raise UserError(
            f"The weights in {directory} do not match its config.json: they lack {format_list(missing_names, 3)}."
        )
    return model


def _read_normalization(path: Path, model_type: str) -> list[list[float]]:
    config = json.loads(path.read_bytes()) if path.exists() else {}
    if not config.get("do_normalize", HAS_NO_OBJECT_CLASS[model_type]):
        return NO_NORMALIZATION
    default_mean, default_std = IMAGENET_NORMALIZATION
    return [config.get("image_mean", default_mean), config.get("image_std", default_std)]
