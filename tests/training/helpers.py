"""Helpers for tests that train real networks."""

import json
import os
import signal

import polars as pl
import torch
from builders import TINY_YOLO

from synthtrial.datasets.content import list_training_images
from synthtrial.detectors.yolo import Ultralytics
from synthtrial.detectors.yolo.network import Yolo
from synthtrial.training.image_cache import ImageCache
from synthtrial.training.loop import Training


def build_yolo(classes="ab", weights_path=None, seed=0, **settings):
    torch.manual_seed(seed)
    resolved_settings = Ultralytics.model_validate(TINY_YOLO | settings).resolved(len(classes))
    return Yolo.initial(resolved_settings, classes, weights_path)


def build_image_cache(dataset, mix=()):
    return ImageCache(list_training_images(dataset, "ab"), 64, 1, mix)


def read_record(stage):
    return json.loads(stage.record.read_text())


def read_state_dict(stage):
    model = torch.load(stage.weights, weights_only=False)["model"]
    return model if isinstance(model, dict) else model.state_dict()


def list_changed_tensors(state, other_state):
    return [name for name in state if not torch.equal(state[name], other_state[name])]


def assert_same_detections(stage, reference_stage):
    """Asserts that the only prediction of `stage` equals the one of `reference_stage` with the same key."""
    (path,) = (stage.directory / "detections").iterdir()
    assert pl.read_parquet(path).equals(pl.read_parquet(reference_stage.get_detections_path(path.stem)))


def inject_sigterm(monkeypatch, batch_index, signal_count=1):
    """Sends SIGTERM to this process before `batch_index` is trained. Returns a live list of the trained indices."""
    train_batch = Training._learn
    trained_indices = []

    def train_batch_with_signal(training, batch):
        if training.progress.batches == batch_index:
            for _ in range(signal_count):
                os.kill(os.getpid(), signal.SIGTERM)
        trained_indices.append(training.progress.batches)
        train_batch(training, batch)

    monkeypatch.setattr(Training, "_learn", train_batch_with_signal)
    return trained_indices
