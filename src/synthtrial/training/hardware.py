"""Selects the device and the precision of a job."""

import os
import platform
from dataclasses import dataclass

import cv2
import torch

from synthtrial.core.errors import UserError
from synthtrial.detectors.neural import Neural
from synthtrial.training.cpu import get_processor_name
from synthtrial.training.gpus import find_incompatibility, query_gpus

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Hardware:
    """The resolved device, precision and thread count of a job."""

    device: torch.device
    precision: str
    threads: int

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return get_processor_name()

    def enable_autocast(self) -> torch.autocast:
        """Returns a context manager that runs in `precision`."""
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32")


def configure_hardware(settings: Neural, has_gpu: bool, threads: int) -> Hardware:
    """Configures PyTorch for `settings` and `threads` threads, and returns the selected hardware.

    `has_gpu` tells whether a GPU was allocated to the job. If PyTorch cannot use it, the job fails, and never falls
    back to the CPU.
    """
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpu)
    default_precision = "fp32"
    if on_gpu:
        _require_cuda(has_gpu)
        # Older GPUs only emulate bf16, which is slower than fp32.
        default_precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    precision = default_precision if settings.precision == "auto" else settings.precision
    if precision == "fp16" and not on_gpu:
        raise UserError("precision: fp16 needs a GPU, and this job has none. Use auto, fp32 or bf16.")
    torch.set_num_threads(threads)
    cv2.setNumThreads(0)
    if on_gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.deterministic = True
        # By default, recent GPUs round fp32 convolutions to TF32.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), precision, threads)


def _require_cuda(has_gpu: bool) -> None:
    message = find_incompatibility(query_gpus(), torch.version.cuda)
    if message:
        raise UserError(message)
    if not torch.cuda.is_available():
        raise UserError(
            f"This job {'was allocated' if has_gpu else 'needs'} a GPU, but PyTorch {torch.__version__} detects none "
            f"on {platform.node()}. Check the driver and PyTorch's CUDA build, or set the detector's `device: cpu`."
        )
