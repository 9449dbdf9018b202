"""Faults of a machine, injected with a mock `nvidia-smi` and mock packages."""

import os
import platform
import re
from pathlib import Path

import pytest
from builders import run_command, write_tiny_study

from synthtrial.cli.doctor import machine
from synthtrial.core.errors import UserError
from synthtrial.datasets.hands.environment import prepare_environment
from synthtrial.training.gpus import (
    CUDA_12_INSTALL_COMMAND,
    DEFAULT_INSTALL_COMMAND,
    Gpu,
    find_incompatibility,
    list_visible_gpus,
    query_gpus,
)

IDENTICAL_GPUS = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa11)
  MIG 3g.20gb     Device  0: (UUID: MIG-cc33)
  MIG 3g.20gb     Device  1: (UUID: MIG-dd44)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb22)
"""
DIFFERENT_GPUS = "GPU 0: Quadro P400 (UUID: GPU-aa11)\nGPU 1: NVIDIA RTX A6000 (UUID: GPU-bb22)\n"


def mock_nvidia_smi(directory, list_output, query_output=""):
    """Writes a mock `nvidia-smi` to `directory`, and returns a PATH that finds it."""
    path = directory / "nvidia-smi"
    path.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo '{list_output}' || echo '{query_output}'\n")
    path.chmod(0o755)
    return f"{directory}:{os.environ['PATH']}"


def prepend_python_path(directory):
    return os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))


def parse_checks(output, status):
    """Returns the message of each check that `doctor` printed with `status`, by the check's name."""
    return dict(re.findall(rf"^{status} +(\w+): (.*)", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("list_output", "visible_devices", "expected_ids"),
    [
        (IDENTICAL_GPUS, None, ["MIG-cc33", "MIG-dd44", "GPU-bb22"]),
        (IDENTICAL_GPUS, "1", ["GPU-bb22"]),
        (IDENTICAL_GPUS, "GPU-bb", ["GPU-bb22"]),
        (IDENTICAL_GPUS, "MIG-dd44", ["MIG-dd44"]),
        (IDENTICAL_GPUS, "1, 7,0", ["GPU-bb22"]),
        (IDENTICAL_GPUS, "", []),
        (IDENTICAL_GPUS, "-1", []),
        (DIFFERENT_GPUS, None, ["GPU-aa11", "GPU-bb22"]),
        (DIFFERENT_GPUS, "0", ["0"]),
    ],
)
def test_a_gpu_has_one_id_for_any_form_of_cuda_visible_devices(
    tmp_path, monkeypatch, list_output, visible_devices, expected_ids
):
    monkeypatch.setenv("PATH", mock_nvidia_smi(tmp_path, list_output, "Tesla V100, 535.104.05, 7.0"))
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert list_visible_gpus() == expected_ids
    assert query_gpus() == [Gpu("Tesla V100", "535.104.05", 7.0)]


@pytest.mark.parametrize(("driver", "capability", "cuda_version"), [("580.65", 9.0, "13.0"), ("535.1", 7.0, "12.6")])
def test_a_pytorch_that_supports_the_gpu_is_accepted(driver, capability, cuda_version):
    assert find_incompatibility([Gpu("X100", driver, capability)], cuda_version) is None


@pytest.mark.parametrize(
    ("driver", "capability", "cuda_version", "expected_values"),
    [
        ("535.1", 8.0, "13.0", ["580", "535.1", CUDA_12_INSTALL_COMMAND]),
        ("580.65", 7.0, "13.0", ["13.0", "X100", CUDA_12_INSTALL_COMMAND]),
        ("580.65", 8.0, None, ["CPU", DEFAULT_INSTALL_COMMAND]),
        ("470.2", None, "12.6", ["470.2", "525"]),
    ],
)
def test_a_pytorch_that_cannot_use_the_gpu_is_reported_with_the_fix(driver, capability, cuda_version, expected_values):
    message = find_incompatibility([Gpu("X100", driver, capability)], cuda_version)
    assert [value for value in expected_values if value not in message] == []


def test_an_old_driver_stops_a_study_before_it_trains(tmp_path):
    write_tiny_study(tmp_path, {"device": "auto"})
    env = {"PATH": mock_nvidia_smi(tmp_path, "GPU 0: Tesla K80 (UUID: GPU-aa11)", "Tesla K80, 470.1, 3.7")}
    output = run_command("synthtrial", "run", "study.yaml", "check_detectors", cwd=tmp_path, status=1, env=env)
    assert re.search(r"Tesla K80.*470\.1", output)
    assert "`device: cpu`" in output


def test_doctor_reports_every_injected_fault(tmp_path):
    write_tiny_study(tmp_path, detectors={"net": {"type": "faster_rcnn", "weights": "missing.pt"}})
    (tmp_path / "site/cv2").mkdir(parents=True)
    (tmp_path / "site/cv2/__init__.py").write_text("raise ImportError('libGL.so.1: cannot open', name='cv2')")
    (tmp_path / "site/polars-0.1.dist-info").mkdir()
    (tmp_path / "site/polars-0.1.dist-info/METADATA").write_text("Name: polars\nVersion: 0.1\n")
    env = {
        "PATH": mock_nvidia_smi(tmp_path, "", "Tesla K80, 470.1, 3.7"),
        "PYTHONPATH": prepend_python_path(tmp_path / "site"),
    }
    output = run_command("synthtrial", "doctor", cwd=tmp_path, status=1, env=env)
    failures = parse_checks(output, "FAIL")
    assert re.search(r"polars 0\.1.*pip install 'polars", failures["versions"])
    assert "pip uninstall -y opencv-python" in failures["OpenCV"]
    assert "Tesla K80" in failures["GPU"]
    assert "study" in failures
    assert "locks" in parse_checks(output, "ok")
    assert "Traceback" not in output


def test_another_version_of_ultralytics_is_rejected_with_the_fix(tmp_path):
    (tmp_path / "ultralytics/utils").mkdir(parents=True)
    (tmp_path / "ultralytics/__init__.py").write_text("__version__ = '8.3.0'")
    (tmp_path / "ultralytics/utils/patches.py").touch()
    env = {"PYTHONPATH": prepend_python_path(tmp_path)}
    output = run_command("synthtrial", "doctor", cwd=tmp_path, status=1, env=env)
    assert re.search(r"8\.3\.0.*pip uninstall -y ultralytics", parse_checks(output, "FAIL")["versions"])


def test_mediapipe_is_rejected_on_arm_before_anything_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(UserError, match="aarch64"):
        prepare_environment(tmp_path, Path(), None)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_reported_with_the_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "MIN_FREE_BYTES", 10**18)
    with pytest.raises(UserError, match=re.escape(str(tmp_path))):
        machine._check_disk()


def test_a_file_system_without_exclusive_leases_is_reported_with_the_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Every attempt succeeds on a file system whose rename replaces a directory that is not empty.
    monkeypatch.setattr(machine.Lease, "_try_acquire", lambda lease: True)
    with pytest.raises(UserError, match=re.escape(str(tmp_path))):
        machine._check_leases()
