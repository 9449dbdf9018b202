"""Steps replayed from CUDA graphs against eager steps. Without a GPU, recorded operations mock the graphs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from builders import read_dataset, write_yolo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training.helpers import build_image_cache

from synthtrial.detectors.yolo import Ultralytics
from synthtrial.detectors.yolo.network import Yolo
from synthtrial.training.hardware import configure_hardware
from synthtrial.training.loop import Training

HAS_GPU = torch.cuda.is_available()
CASES = [("yolov8n", "fp32", {}), ("yolo26n", "fp32", {"freeze": "backbone", "mixup": 0.5})]
if HAS_GPU:
    CASES += [(name, "bf16", {}) for name in ("yolov5n", "yolov9t", "yolov10n", "yolo11n", "yolo12n", "yolo26n")]
    CASES += [("yolov8n", precision, {}) for precision in ("bf16", "fp16")]
SYNCHRONIZING_OPERATIONS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


def list_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class MockCudaGraph(TorchDispatchMode):
    """Like a CUDA graph, its capture changes no tensor, and its replay skips the model's code and reuses the memory."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.saved_storages = {}

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        assert operation not in SYNCHRONIZING_OPERATIONS
        for tensor in list_tensors(args, kwargs):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.saved_storages:
                self.saved_storages[storage.data_ptr()] = (storage, storage.clone())
        outputs = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, outputs))
        return outputs

    @contextmanager
    def capture_operations(self, **_):
        with self:
            yield
        for storage, saved_storage in self.saved_storages.values():
            storage.copy_(saved_storage)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, static_outputs in self.calls:
            outputs = operation(*args, **kwargs)
            for static_output, output in zip(list_tensors(static_outputs), list_tensors(outputs), strict=True):
                if static_output.data_ptr() != output.data_ptr():
                    static_output.data.copy_(output)


def mock_cuda(monkeypatch):
    mocks = dict.fromkeys(("Stream", "graph_pool_handle", "synchronize"), lambda: None)
    mocks |= {"CUDAGraph": MockCudaGraph, "graph": MockCudaGraph.capture_operations, "stream": nullcontext}
    mocks["get_device_properties"] = lambda _: SimpleNamespace(total_memory=2**20)
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(Yolo, "uses_fast_gpu", True)


def flatten_weights(network):
    return torch.cat([tensor.flatten().double().cpu() for tensor in network.model.state_dict().values()])


@pytest.mark.parametrize(("model", "precision", "overrides"), CASES)
def test_replayed_steps_produce_the_weights_of_eager_steps(tmp_path, monkeypatch, model, precision, overrides):
    """The run has gradient accumulation, a smaller batch in each epoch, and a final epoch without mosaic."""
    if not HAS_GPU:
        mock_cuda(monkeypatch)
    recipe = {"model": f"{model}.yaml", "epochs": 3, "nbs": 12, "warmup_epochs": 1, "close_mosaic": 1} | overrides
    keys = {"type": "ultralytics", "imgsz": 64, "batch": 4, "optimizer": "SGD", "precision": precision}
    settings = Ultralytics.model_validate(keys | recipe | {"fast_gpu": True}).resolved(2)
    image_cache = build_image_cache(read_dataset(write_yolo(tmp_path / "set", 10, 0), "ab"))

    def compute_weight_update():
        torch.manual_seed(0)
        network = Yolo.initial(settings, "ab", None)
        initial_weights = flatten_weights(network)
        Training(network, image_cache, 0, configure_hardware(settings, HAS_GPU, 1), tmp_path / "state").run()
        return flatten_weights(network) - initial_weights

    replayed_update = compute_weight_update()
    monkeypatch.setattr("synthtrial.detectors.yolo.network.GraphedForward", lambda forward, _: forward)
    assert replayed_update.abs().sum() > 0
    assert torch.equal(replayed_update, compute_weight_update())
