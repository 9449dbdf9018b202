"""Runs a network's inference over a dataset."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl
import torch

from synthtrial.core.boxes import CXCYWH, Floats, to_cxcywh
from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.core.pixels import Pixels
from synthtrial.core.progress import track_progress
from synthtrial.core.threads import map_in_threads
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.network import Network
from synthtrial.evaluation.detections import filter_detections
from synthtrial.training.image_cache import load_verified_image

PREDICTION_BATCH_SIZE = 16
Batch = tuple[list[str], list[Pixels]]  # the SHA-256 hashes of the files, and the images


def iterate_image_batches(
    dataset: Dataset, image_size: int | None, threads: int, cache: Cache = NO_CACHE
) -> Iterator[Batch]:
    """Yields the distinct images of `dataset` resized to `image_size`, loaded through `cache` in `threads` threads.

    The images of a batch have one shape, so that none is padded to match another.
    """
    # Without `image_size` the images keep their original size, which may be large.
    batch_size = PREDICTION_BATCH_SIZE if image_size else 1
    distinct_images = dataset.converted.images.unique("sha256").sort("width", "height", "sha256")
    for rows in distinct_images.iter_slices(batch_size):
        files = rows["path", "sha256"].rows()
        images = map_in_threads(lambda file: load_verified_image(file[0], file[1], image_size, cache), files, threads)
        for _, group in groupby(zip(rows["sha256"], images, strict=True), key=lambda pair: pair[1].shape):
            hashes, group_images = zip(*group, strict=True)
            yield list(hashes), list(group_images)


@torch.no_grad()
def predict_detections(network: Network[Any], batches: Iterable[Batch], image_count: int) -> pl.DataFrame:
    """Returns the detections of `network` on `batches` in fp32. `image_count` is the total for progress reports.

    Images are identified by `sha256`, which stays valid when their names or labels change.
    """
    # By default, recent NVIDIA GPUs round fp32 convolutions to TF32.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        outputs = track_progress(_iterate_outputs(network, batches), image_count, "predicting image")
        hashes, arrays = zip(*outputs, strict=True)
    rows = np.concatenate(arrays)
    image_indices = np.repeat(np.arange(len(hashes)), [len(array) for array in arrays])
    boxes = to_cxcywh(rows[:, :4].clip(0, 1))
    columns = {
        "sha256": pl.Series(hashes).gather(image_indices),
        "class": pl.Series(network.classes).gather(rows[:, 5].astype(np.int64)),
        "score": rows[:, 4],
    }
    detections = pl.DataFrame(columns | dict(zip(CXCYWH, boxes.T, strict=True)))
    # A box that was entirely in the padding is empty after clipping.
    detections = detections.filter(pl.col("w") > 0, pl.col("h") > 0)
    return filter_detections(detections, "sha256", network.settings.max_detections)


def _iterate_outputs(network: Network[Any], batches: Iterable[Batch]) -> Iterator[tuple[str, Floats]]:
    for hashes, images in batches:
        yield from zip(hashes, network.predict(images), strict=True)
