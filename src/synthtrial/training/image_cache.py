"""The images and labels of one training stage. Each image is decoded and resized once."""

import random
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.core.files import require_unchanged
from synthtrial.core.geometry import fit_longer_side
from synthtrial.core.pixels import Pixels, load_rgb
from synthtrial.core.temporary_storage import get_temporary_capacity
from synthtrial.core.threads import map_in_threads
from synthtrial.datasets.content import TrainingImage
from synthtrial.detectors.budget import Mix

MAX_CACHED_BYTES = 4_000_000_000


def load_verified_image(path: str, sha256: str, image_size: int | None, cache: Cache = NO_CACHE) -> Pixels:
    """Returns the RGB image in `path`, which must hash to `sha256`.

    Unless `image_size` is None, the longer side is resized to it, and the result is stored in `cache`.
    """
    if image_size is None:
        return load_rgb(require_unchanged(path, sha256))
    key = (sha256, image_size, cv2.__version__)
    return cache.get_pixels(key, path, lambda: fit_longer_side(load_rgb(require_unchanged(path, sha256)), image_size))


class ImageCache:
    """Holds `images` resized to `image_size`, and implements `TrainingImages`.

    The first images are in memory, the next in the node's temporary directory, and the rest only in `cache`.
    """

    def __init__(
        self, images: Sequence[TrainingImage], image_size: int, threads: int, mix: Mix = (), cache: Cache = NO_CACHE
    ) -> None:
        self.image_size = image_size
        self.mix = mix
        self._images = images
        self._cache = cache
        labels = [np.array(image.labels, np.float64).reshape(-1, 5) for image in images]
        self.classes = [rows[:, 0].astype(np.int64) for rows in labels]
        self.boxes = [rows[:, 1:] for rows in labels]
        bytes_per_image = 3 * image_size**2
        self.memory_capacity = MAX_CACHED_BYTES // bytes_per_image
        disk_capacity = get_temporary_capacity() // bytes_per_image
        self._disk_indices = range(self.memory_capacity, min(len(images), self.memory_capacity + disk_capacity))
        self._temporary_directory = Path(tempfile.mkdtemp(prefix="synthtrial-"))
        self.close = weakref.finalize(self, shutil.rmtree, self._temporary_directory, ignore_errors=True)
        # These are loaded before the data loader forks, so that its workers share the memory.
        self._preloaded = map_in_threads(self._load_image, images[: self.memory_capacity], threads)

    def __len__(self) -> int:
        return len(self.boxes)

    def get_image(self, index: int) -> Pixels:
        """Returns the resized RGB image `index`. The caller must not modify it in place."""
        if index < len(self._preloaded):
            return self._preloaded[index]
        if index not in self._disk_indices:
            return self._load_image(self._images[index])
        # An image is staged on first use, since a short budget may never see most of a large dataset.
        disk_cache = Cache(self._temporary_directory)
        return disk_cache.get_arrays(index, lambda: {"pixels": self._load_image(self._images[index])})["pixels"]

    def sample_partner_index(self, uniform_index: int) -> int:
        """Returns `uniform_index`, or for a mix a new draw, so that mosaics also follow the sampling weights."""
        if not self.mix:
            return uniform_index
        (dataset_index,) = random.choices(range(len(self.mix)), [weight for _, weight in self.mix])
        offset = sum(size for size, _ in self.mix[:dataset_index])
        return offset + random.randrange(self.mix[dataset_index][0])

    def _load_image(self, image: TrainingImage) -> Pixels:
        return load_verified_image(image.path, image.sha256, self.image_size, self._cache)
