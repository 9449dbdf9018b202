"""Training on a shared machine: parallel runs, stop signals, and the node's temporary storage."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from builders import TINY_YOLO
from training.helpers import inject_sigterm

from synthtrial.core import temporary_storage
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.pack_files import INDEX_RECORD, MAGIC
from synthtrial.datasets.content import list_training_images
from synthtrial.training import image_cache
from synthtrial.training.sharing import run_in_parallel

BYTES_PER_IMAGE = 3 * 64**2


def test_one_failure_stops_no_other_task(tmp_path):
    tasks = {"killed": lambda: os.kill(os.getpid(), signal.SIGKILL), "successful": (tmp_path / "output").touch}
    assert run_in_parallel(tasks) == ["killed"]
    assert (tmp_path / "output").exists()


def test_sigterm_saves_the_state_and_loses_no_step(trained, monkeypatch):
    detector = TINY_YOLO | {"steps": 4}
    (uninterrupted,) = trained(detector)
    trained_indices = inject_sigterm(monkeypatch, batch_index=1, signal_count=2)
    with pytest.raises(UserError, match="2 of 4"):
        trained(detector, results_name="stopped")
    (resumed,) = trained(detector, results_name="stopped")
    assert trained_indices == [0, 1, 2, 3]
    assert hash_file(resumed.weights) == hash_file(uninterrupted.weights)


@pytest.mark.parametrize(
    ("file_system", "disk_capacity", "expected_staged_count"), [("xfs", 100, 4), ("xfs", 2, 2), ("tmpfs", 100, 0)]
)
def test_images_that_exceed_the_memory_are_staged_up_to_the_disk_capacity(
    tiny_datasets, monkeypatch, tmp_path, file_system, disk_capacity, expected_staged_count
):
    images = list_training_images(tiny_datasets["first"], "ab")
    in_memory = image_cache.ImageCache(images, 64, 1)
    monkeypatch.setattr(image_cache, "MAX_CACHED_BYTES", 2 * BYTES_PER_IMAGE)
    monkeypatch.setattr(temporary_storage, "MAX_TEMPORARY_BYTES", disk_capacity * BYTES_PER_IMAGE)
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype=file_system),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    staged = image_cache.ImageCache(images, 64, 2)
    for index in [*range(6), *range(6)]:
        assert np.array_equal(staged.get_image(index), in_memory.get_image(index))
    index_bytes = sum(path.stat().st_size - len(MAGIC) for path in tmp_path.glob("*/index-*"))
    assert index_bytes / INDEX_RECORD.size == expected_staged_count
    staged.close()
    assert not list(tmp_path.iterdir())
