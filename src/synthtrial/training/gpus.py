"""Lists the machine's NVIDIA GPUs through the driver, and checks that the installed PyTorch can use them."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.errors import UserError

# For each major version of CUDA: the minimum driver, and the minimum compute capability of PyTorch's wheels.
MIN_REQUIREMENTS = {12: (525, 5.0), 13: (580, 7.5)}
# PyTorch's own index has the builds for CUDA 12.6, and uv knows where that is.
CUDA_12_INSTALL_COMMAND = (
    "pip install uv && uv pip install --reinstall --torch-backend cu126 'torch>=2.11,<2.15' torchvision"
)
DEFAULT_INSTALL_COMMAND = "pip install --force-reinstall 'torch>=2.11,<2.15' torchvision"
DEVICE_LINE = re.compile(r"^\s*(?:GPU \d+: (.*?)|MIG .*?) \(UUID: (\S+)\)", re.MULTILINE)  # of `nvidia-smi -L`


class Gpu(NamedTuple):
    """A GPU as `nvidia-smi` reports it."""

    name: str
    driver: str
    capability: float | None


def list_visible_gpus() -> list[str]:
    """Returns the GPUs and MIG instances that CUDA_VISIBLE_DEVICES allows, by UUID, which all processes share."""
    instances_by_gpu: dict[str, list[str]] = {}
    model_names = set()
    for model_name, uuid in DEVICE_LINE.findall(_run_nvidia_smi("-L")):
        if model_name:
            instances_by_gpu[uuid] = []
            model_names.add(model_name)
        else:
            instances_by_gpu[list(instances_by_gpu)[-1]].append(uuid)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [uuid for gpu, instances in instances_by_gpu.items() for uuid in instances or [gpu]]

    # CUDA orders different GPU models by speed, and the driver orders them by bus.
    has_driver_order = len(model_names) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    all_uuids = [*instances_by_gpu, *chain.from_iterable(instances_by_gpu.values())]
    devices = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdecimal() and int(entry) < len(instances_by_gpu):
            device = all_uuids[int(entry)] if has_driver_order else entry
        else:
            device = next((uuid for uuid in all_uuids if entry and uuid.startswith(entry)), "")
        if not device:
            break  # CUDA also stops at the first invalid entry.
        devices += instances_by_gpu.get(device) or [device]
    return list(dict.fromkeys(devices))


def query_gpus() -> list[Gpu]:
    """Returns all GPUs of the machine, or an empty list if it has no NVIDIA driver."""
    rows = _query_fields("name,driver_version,compute_cap")
    gpus = [Gpu(row[0], row[1], float(row[2])) for row in rows if len(row) == 3 and re.fullmatch(r"\d+\.\d+", row[2])]
    if gpus:
        return gpus
    # Drivers before 510 do not support `compute_cap`.
    return [Gpu(row[0], row[1], None) for row in _query_fields("name,driver_version") if len(row) == 2]


def get_min_gpu_memory_mb() -> float:
    """Returns the memory of the machine's smallest GPU, or 0 if it is unknown, as for MIG instances."""
    sizes = _run_nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits").split()
    if not sizes or not all(map(str.isdecimal, sizes)) or "MIG " in _run_nvidia_smi("-L"):
        return 0
    return min(map(int, sizes))


def get_torch_cuda_version() -> str | None:
    """Returns the CUDA version that PyTorch was built for. It avoids importing PyTorch, which takes seconds."""
    spec = find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    match = re.search(r"^cuda\b.*= *'([\d.]+)'", text, re.MULTILINE)
    return match[1] if match else None


def require_usable_gpus(detectors: Iterable[object]) -> None:
    """Raises `UserError` if one of `detectors` would use this PyTorch on GPUs that it does not support."""
    if not any(map(_can_use_torch_gpu, detectors)):
        return
    message = find_incompatibility(query_gpus(), get_torch_cuda_version())
    if message:
        raise UserError(f"{message}\nTo train on the CPU, set `device: cpu` in the detectors.")


def find_incompatibility(gpus: list[Gpu], cuda_version: str | None) -> str | None:
    """Returns an error message with the fix if a PyTorch built for `cuda_version` supports none of `gpus`."""
    messages = [_describe_incompatibility(gpu, cuda_version) for gpu in gpus]
    return messages[0] if messages and all(messages) else None


def _can_use_torch_gpu(detector: object) -> bool:
    return bool(getattr(detector, "network", None)) and getattr(detector, "device", "cpu") != "cpu"


def _describe_incompatibility(gpu: Gpu, cuda_version: str | None) -> str | None:
    min_driver, _ = MIN_REQUIREMENTS[12]
    if _parse_major_version(gpu.driver) < min_driver:
        return f"The {gpu.name} has driver {gpu.driver}, and PyTorch needs {min_driver} or later. Have it upgraded."
    if cuda_version is None:
        command = CUDA_12_INSTALL_COMMAND if _find_unmet_requirement(gpu, 13) else DEFAULT_INSTALL_COMMAND
        return f"This PyTorch is built for the CPU alone. To use the {gpu.name}: {command}"
    reason = _find_unmet_requirement(gpu, _parse_major_version(cuda_version))
    if reason is None:
        return None
    return (
        f"This PyTorch is built for CUDA {cuda_version}, which {reason}. "
        f"Install a compatible build: {CUDA_12_INSTALL_COMMAND}"
    )


def _find_unmet_requirement(gpu: Gpu, cuda_major_version: int) -> str | None:
    min_driver, min_capability = MIN_REQUIREMENTS.get(cuda_major_version, (0, 0.0))
    if gpu.capability and gpu.capability < min_capability:
        return f"has no code for the {gpu.name}"
    if _parse_major_version(gpu.driver) < min_driver:
        return f"needs driver {min_driver}, and the {gpu.name} has {gpu.driver}"
    return None


def _parse_major_version(version: str) -> int:
    return int(version.partition(".")[0])


def _query_fields(field_names: str) -> list[list[str]]:
    output = _run_nvidia_smi(f"--query-gpu={field_names}", "--format=csv,noheader")
    return [line.split(", ") for line in output.splitlines()]


def _run_nvidia_smi(*arguments: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False).stdout
