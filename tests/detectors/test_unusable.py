"""Invalid models and weights are rejected before any job starts, and no code in them is run."""

import pytest
import torch
from builders import TINY_YOLO, write_tiny_study
from training.helpers import build_yolo

from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.run_store.planning import check_detectors
from synthtrial.workflow.study_loading import open_study

RCNN = {"type": "faster_rcnn", "backbone": "resnet18", "imgsz": 64}


def check_detector(directory, detector):
    study_path = write_tiny_study(directory, detectors={"net": detector}, regimes={"one": {"train": "first"}})
    check_detectors(open_study(study_path).design, Results(directory))


@pytest.mark.parametrize(
    ("detector", "expected_pattern"),
    [
        (TINY_YOLO | {"model": "rtdetr-l.pt"}, "type: transformers"),
        (TINY_YOLO | {"model": "yolov8n-seg.yaml"}, r"yolov8n-seg\.yaml .*box detection"),
        (TINY_YOLO | {"model": "yolov99z.yaml"}, r"architecture 'yolov99z\.yaml'"),
        (TINY_YOLO | {"model": "junk.pt"}, r"junk\.pt .*Ultralytics checkpoint"),
        (TINY_YOLO | {"model": "other.pt", "sha256": "0" * 8}, r"other\.pt .*SHA-256.*00000000"),
        (TINY_YOLO | {"freeze": 99}, "freeze: 99"),
        (TINY_YOLO | {"checkpoints": "other.pt"}, r"other\.pt .*x, y.*a, b"),
        (RCNN | {"weights": "junk.pt"}, r"junk\.pt .*state dict"),
        ({"type": "transformers", "model": "first"}, "first .*Hugging Face model"),
    ],
)
def test_an_invalid_model_is_rejected(tmp_path, detector, expected_pattern):
    (tmp_path / "junk.pt").write_text("<html>")
    torch.save(build_yolo("xy").checkpoint(), tmp_path / "other.pt")
    with pytest.raises(UserError, match=rf"detectors\.net.*{expected_pattern}"):
        check_detector(tmp_path, detector)


class FileWritingPayload:
    """An object that creates `file` when it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize(
    "detector", [TINY_YOLO | {"model": "w.pt"}, TINY_YOLO | {"checkpoints": "w.pt"}, RCNN | {"weights": "w.pt"}]
)
def test_loading_weights_runs_no_code(tmp_path, detector):
    torch.save(build_yolo().checkpoint() | {"extra": FileWritingPayload(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(UserError):
        check_detector(tmp_path, detector)
    assert not (tmp_path / "ran").exists()


def test_the_architecture_in_a_checkpoint_runs_no_code(tmp_path):
    checkpoint = build_yolo().checkpoint()
    checkpoint["model"].yaml["activation"] = f"open({str(tmp_path / 'ran')!r}, 'w') and nn.ReLU()"
    torch.save(checkpoint, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"w\.pt .*YOLO model"):
        check_detector(tmp_path, TINY_YOLO | {"model": "w.pt"})
    assert not (tmp_path / "ran").exists()
