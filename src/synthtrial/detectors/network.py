"""The interface between a detector's model and the code for training and prediction."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import safetensors.torch
import torch

from synthtrial.core.boxes import Floats
from synthtrial.core.class_matching import match_class_names
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.pixels import Pixels
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.neural import Neural
from synthtrial.detectors.versions import EAGER_ENGINE

StateDict = dict[str, torch.Tensor]
SettingsT = TypeVar("SettingsT", bound=Neural)


class TrainingImages(Protocol):
    """A training set. Each image has an array of class indices, and an array of boxes as cx, cy, w, h."""

    classes: list[np.ndarray]
    boxes: list[Floats]
    memory_capacity: int  # Images with an index below this are held in memory.

    def get_image(self, index: int) -> Pixels:
        """Returns the RGB image `index`, with its longer side at `imgsz`. The caller must not modify it in place."""

    def sample_partner_index(self, uniform_index: int) -> int:
        """Returns the index of an image to combine with a sample, in place of the uniformly drawn `uniform_index`."""


class Augmenter(Protocol):
    """Builds training samples, possibly in a data loader worker. It may only use `random` and `numpy.random`."""

    def sample(self, index: int, remaining_epochs: int) -> Any:
        """Returns the augmented sample of image `index`, with `remaining_epochs` epochs left to train."""

    def collate(self, samples: list[Any]) -> Any:
        """Returns `samples` as the batch that `Network.loss` takes."""
        return samples


def load_with_random_flip(training_images: TrainingImages, index: int, probability: float) -> tuple[Pixels, Floats]:
    """Returns the image `index` of `training_images` and its boxes, flipped horizontally with `probability`."""
    image = training_images.get_image(index)
    boxes = training_images.boxes[index].copy()
    if random.random() < probability:
        image = image[:, ::-1]
        boxes[:, 0] = 1 - boxes[:, 0]
    return image, boxes


class Network(ABC, Generic[SettingsT]):
    """A library's model with its training recipe. All defaults in `settings` are resolved."""

    max_gradient_norm = float("inf")

    def __init__(self, settings: SettingsT, classes: Sequence[str], model: torch.nn.Module) -> None:
        self.settings = settings
        self.classes = list(classes)
        self.model: Any = model
        self.device = torch.device("cpu")

    @classmethod
    @abstractmethod
    def initial(cls, settings: SettingsT, classes: Sequence[str], weights_path: Path | None) -> Self:
        """Returns a model for `classes`. Parameters that `weights_path` lacks come from torch's global generator."""

    @classmethod
    @abstractmethod
    def load(cls, settings: SettingsT, classes: Sequence[str], weights_path: Path) -> Self:
        """Returns the trained model in `weights_path`. `classes` are used only if the file names none."""

    @classmethod
    def existing(cls, settings: SettingsT, classes: Sequence[str], weights_path: Path) -> Self:
        """Returns the model in the user's checkpoint `weights_path`, with its class names spelled as in `classes`."""
        network = cls.load(settings, classes, weights_path)
        if len(network.classes) == len(classes) == 1:
            network.classes = list(classes)
        spellings = match_class_names(network.classes, classes)
        network.classes = [spellings.get(name, name) for name in network.classes]
        missing_classes = [name for name in classes if name not in network.classes]
        if missing_classes:
            raise UserError(
                f"{weights_path} detects {format_list(network.classes, 10)}, and not the study's "
                f"{format_list(missing_classes)}."
            )
        return network

    def get_trained_image_size(self) -> int | None:
        """Returns the `imgsz` that the loaded checkpoint was trained at, if the checkpoint records it."""
        return None

    def expand_for_max_objects(self) -> None:
        """Adds the parameters that `settings.max_objects` needs, after the initial weights have been hashed."""

    @property
    def detection_limit(self) -> int:
        """The maximum number of objects that the model can detect in one image."""
        return self.settings.max_detections

    @property
    def engine(self) -> str:
        """The name of the engine that runs a training step on the current device."""
        return EAGER_ENGINE

    @property
    def input_size(self) -> int | None:
        """The longer side of the images that `predict` takes. None is each image's original size."""
        return self.settings.imgsz

    def get_model_facts(self) -> dict[str, Any]:
        """Returns what the methods text needs of the trained model and cannot derive from the settings."""
        parameters = list(self.model.parameters())
        return {
            "parameter_count": sum(parameter.numel() for parameter in parameters),
            "trained_parameter_count": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        }

    def to(self, device: torch.device) -> Self:
        """Moves the model to `device`, and returns this network."""
        self.device = device
        self.model.to(device, memory_format=torch.channels_last)
        return self

    @abstractmethod
    def augmenter(self, training_images: TrainingImages) -> Augmenter:
        """Returns the augmenter that builds samples from `training_images`."""

    @abstractmethod
    def begin(self, budget: Budget) -> torch.optim.Optimizer:
        """Freezes the layers that the settings name, and returns the optimizer for `budget`."""

    @abstractmethod
    def schedule(self, optimizer: torch.optim.Optimizer, budget: Budget, batch_index: int) -> int:
        """Sets the module modes and the learning rates of `optimizer`, as a function of `batch_index` alone.

        Returns the number of batches to accumulate for each optimizer step.
        """

    @abstractmethod
    def loss(self, batch: Any) -> torch.Tensor:
        """Returns the scalar training loss on `batch`."""

    def after_step(self, step_count: int) -> None:
        """Runs after each optimizer step. `step_count` includes that step."""

    @property
    def final(self) -> torch.nn.Module:
        """The module that predicts and is saved: the model, or a moving average of it."""
        return self.model

    @abstractmethod
    def predict(self, images: Sequence[Pixels]) -> list[Floats]:
        """Returns rows of normalized x1, y1, x2, y2, score and class index for each of `images`.

        The images come from `fit_longer_side`, and have one shape.
        """

    def checkpoint(self) -> dict[str, Any]:
        """Returns the content of the weights file that `load` reads. It holds no path, date or run name."""
        state = {name: value.cpu().contiguous() for name, value in self.model.state_dict().items()}
        return {"model": state, "classes": self.classes}


def move_to_device(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Returns the `tensors` on `device`, under the same keys."""
    return {key: tensor.to(device) for key, tensor in tensors.items()}


def read_weights(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Returns the state dict in `path`, and the checkpoint that contains it, which is empty for a bare state dict."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path), {}
        content = torch.load(path, map_location="cpu", weights_only=True)
        return (content["model"], content) if "model" in content else (content, {})
    except Exception:  # Unpickling can raise anything.
        raise UserError(f"{path} is not a PyTorch state dict. Save one with torch.save(model.state_dict()).") from None
