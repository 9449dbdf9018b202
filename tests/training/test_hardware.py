"""The choice of device and precision, with a mocked CUDA runtime."""

import pytest
import torch

from synthtrial.detectors.yolo import Ultralytics
from synthtrial.training.hardware import configure_hardware


@pytest.mark.parametrize(("supports_bf16", "expected_precision"), [(True, "bf16"), (False, "fp16")])
def test_auto_precision_on_a_gpu_follows_the_native_support(monkeypatch, supports_bf16, expected_precision):
    monkeypatch.setattr("synthtrial.training.hardware.query_gpus", list)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation or supports_bf16
    )
    # Patching these restores them after the test.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    hardware = configure_hardware(Ultralytics(type="ultralytics"), True, 1)
    assert hardware.is_gpu
    assert hardware.precision == expected_precision
    assert torch.backends.cudnn.deterministic
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("device", "has_gpu"), [("auto", False), ("cpu", True)])
def test_auto_precision_on_a_cpu_is_fp32(device, has_gpu):
    hardware = configure_hardware(Ultralytics(type="ultralytics", device=device), has_gpu, 1)
    assert not hardware.is_gpu
    assert hardware.precision == "fp32"
