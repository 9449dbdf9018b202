"""Checks the machine on which `synthtrial doctor` runs."""

import math
import platform
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from pkgutil import resolve_name

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from synthtrial.cli.doctor import Check
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.leases import Lease
from synthtrial.core.temporary_storage import is_memory_backed
from synthtrial.training.gpus import find_incompatibility, get_torch_cuda_version, list_visible_gpus, query_gpus

MIN_FREE_BYTES = 2_000_000_000
# These install the same modules as the distribution that we require, and work equally well.
ALTERNATIVE_DISTRIBUTIONS = {
    "opencv-python-headless": ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    "ultralytics-opencv-headless": ("ultralytics",),
}


def iter_checks(study: Path | None, trains_here: bool, needs_gpu: bool = False) -> Iterator[Check]:
    """Yields the checks of this machine.

    Args:
        study: A study file whose data and models are checked too.
        trains_here: Whether this machine trains. A cluster's login node does not.
        needs_gpu: Whether a missing GPU is an error.
    """
    yield "versions", _check_versions
    yield "OpenCV", _check_opencv
    if trains_here:
        yield "GPU", partial(_check_gpu, needs_gpu)
        yield "training", partial(_check_training, needs_gpu)
    yield "disk", _check_disk
    yield "locks", _check_leases
    if study:
        yield "study", partial(_check_study, study)


def _check_versions() -> str:
    installed_versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        if distribution.name:  # Python imports the first of several with one name.
            installed_versions.setdefault(canonicalize_name(distribution.name), distribution.version)
    unsuitable = []
    install_arguments = []
    for requirement in map(Requirement, metadata.requires("synthtrial") or ()):
        if requirement.marker:
            continue
        name = canonicalize_name(requirement.name)
        candidates = (name, *ALTERNATIVE_DISTRIBUTIONS.get(name, ()))
        versions = [installed_versions[candidate] for candidate in candidates if candidate in installed_versions]
        if not any(requirement.specifier.contains(version, prereleases=True) for version in versions):
            unsuitable.append(f"{name} {versions[0]}" if versions else f"no {name}")
            install_arguments.append(f"'{requirement}'")
    if unsuitable:
        raise UserError(f"This environment has {', '.join(unsuitable)}. Run: pip install {' '.join(install_arguments)}")
    import_module("synthtrial.detectors.yolo.offline")  # This checks the version of the Ultralytics that is imported.
    return (
        f"Python {platform.python_version()}, PyTorch {installed_versions['torch']}, "
        f"Snakemake {installed_versions['snakemake']}"
    )


def _check_opencv() -> str:
    return str(import_module("cv2").__version__)


def _check_gpu(needs_gpu: bool) -> str:
    gpus = query_gpus()
    cuda_version = get_torch_cuda_version()
    incompatibility = find_incompatibility(gpus, cuda_version)
    if incompatibility:
        raise UserError(incompatibility)
    if not gpus and needs_gpu:
        raise UserError(f"The job was allocated a GPU, but `nvidia-smi` lists none on {platform.node()}.")
    if not gpus:
        return "none, so runs train on the CPU"
    return f"{len(list_visible_gpus())} visible: {gpus[0].name}, driver {gpus[0].driver}, CUDA {cuda_version}"


def _check_training(needs_gpu: bool) -> str:
    """Trains a small YOLO for two steps, on the device and in the precision that a run would use."""
    from PIL import Image

    from synthtrial.datasets.content import TrainingImage
    from synthtrial.detectors.yolo import Ultralytics
    from synthtrial.training.hardware import configure_hardware
    from synthtrial.training.image_cache import ImageCache
    from synthtrial.training.loop import Training

    settings = Ultralytics(type="ultralytics", model="yolov8n.yaml", imgsz=64, batch=2, steps=2).resolved(1)
    hardware = configure_hardware(settings, needs_gpu or bool(list_visible_gpus()), 2)
    with tempfile.TemporaryDirectory() as directory:
        image_path = Path(directory, "noise.png")
        Image.effect_noise((64, 64), 50).save(image_path)
        image = TrainingImage(hash_file(image_path), [(0, 0.5, 0.5, 0.5, 0.5)], str(image_path))
        network = resolve_name(settings.network).initial(settings, ["thing"], None)
        progress = Training(network, ImageCache([image], 64, 1), 0, hardware, Path(directory, "state")).run()
    assert math.isfinite(progress.curve[-1]["loss"])
    return f"{progress.steps} steps in {hardware.precision} on {hardware.name}"


def _check_disk() -> str:
    free_bytes = shutil.disk_usage(".").free
    if free_bytes < MIN_FREE_BYTES:
        raise UserError(
            f"{Path.cwd()} has {free_bytes / 1e9:.1f} GB free. Work on a larger file system, or `prune` old results."
        )
    summary = f"{free_bytes / 1e9:,.0f} GB free"
    temporary_directory = Path(tempfile.gettempdir())
    if is_memory_backed(temporary_directory):
        summary += f". {temporary_directory} is in memory, so no images are staged there"
    return summary


def _check_leases() -> str:
    try:
        with tempfile.TemporaryDirectory(prefix=".synthtrial-", dir=".") as directory:
            first_lease = Lease(Path(directory))
            second_lease = Lease(Path(directory))
            is_exclusive = first_lease.acquire(wait=False) and not second_lease.acquire(wait=False)
            first_lease.release()
    except OSError as error:
        raise UserError(f"{Path.cwd()} cannot hold results ({error.strerror}). Work in another directory.") from None
    if not is_exclusive:
        raise UserError(f"Renames are not atomic in {Path.cwd()}, as in a mounted bucket. Work in another directory.")
    return "one writer at a time"


def _check_study(path: Path) -> str:
    """Checks the data and models of the study at `path`. It downloads their weights, as the first run would."""
    from synthtrial.datasets.hands.environment import get_unavailable_reason
    from synthtrial.detectors import get_detectors
    from synthtrial.detectors.downloads import fetch_download
    from synthtrial.run_store.planning import check_detectors
    from synthtrial.workflow.context import resolve_results
    from synthtrial.workflow.study_loading import iter_detector_files, open_study

    study_file, design = open_study(path)
    data_paths = []
    for name, spec in design.datasets.items():
        data_paths += [(("datasets", name, key), data_path) for key, data_path in spec.get_paths()]
    study_file.require_paths([*data_paths, *iter_detector_files(design, required=True)])
    if any(spec.needs_mediapipe for spec in design.datasets.values()):
        unavailable_reason = get_unavailable_reason()
        if unavailable_reason:
            raise UserError(unavailable_reason)
    results = resolve_results(design, None)
    for detector in get_detectors(design).values():
        for download in detector.get_downloads():
            weights_path = results.downloads / download.file
            if not download.is_intact(weights_path):
                results.initialize_directory()
                with results.files.record_writes():
                    fetch_download(download, weights_path)
    check_detectors(design, results)
    return f"{path} finds its data, and its models and weights open"
