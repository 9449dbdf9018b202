"""Conversion of a run's PyTorch model to the form that is exported. No other module here imports torch itself."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from synthtrial.core.results import Results
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment.detect import Network
from synthtrial.run_store.plan import PlannedStage
from synthtrial.training.job import StageJob
from synthtrial.training.networks import load_trained_network

OPSET = 17


class ExportableModel:
    """A stage's model, fused, with one output for every architecture: (1, cx cy w h and class scores, positions).

    Args:
        stage: The stage whose weights are loaded.
        results: The results directory that stores them.
        threads: The number of threads that PyTorch uses.
    """

    def __init__(self, stage: PlannedStage, results: Results, threads: int) -> None:
        torch.set_num_threads(threads)
        network = load_trained_network(StageJob(stage, results, DatasetStore(results.datasets)), {})
        self.classes = network.classes
        self.image_size = network.settings.imgsz
        self.needs_nms = not network.model.end2end
        self.model: Any = network.model.float().eval().fuse(verbose=False).requires_grad_(False)
        head = self.model.model[-1]
        head.export = True
        head.format = "onnx"
        head.shape = None
        # A head that needs no NMS would select its top boxes itself, and mix class indices into the output.
        head.postprocess = _decode_all_positions
        if head.reg_max > 1:
            head.dfl.forward = _compute_expected_distances
        for module in self.model.modules():
            if type(module).forward.__qualname__ == "C2f.forward":
                module.forward = module.forward_split  # This gives one Split node instead of shape arithmetic.

    def build_network(self) -> Network:
        """Returns a function that runs the PyTorch model with the interface of an exported one."""

        @torch.inference_mode()
        def run_inference(input_tensor: np.ndarray) -> np.ndarray:
            return self.model(torch.from_numpy(input_tensor)).numpy()

        return run_inference

    def export_onnx(self, output_path: Path) -> None:
        """Writes the model to `output_path` as FP32 ONNX, with inferred shapes."""
        example = torch.zeros(1, 3, self.image_size, self.image_size)
        self.model(example)  # The head builds its anchor grid now, so that the graph holds it as a constant.
        with warnings.catch_warnings(action="ignore"):
            # The newer exporter needs another library, and drops the modules' names from the nodes, so this traces.
            torch.onnx.export(
                self.model,
                (example,),
                str(output_path),
                input_names=["images"],
                output_names=["output0"],
                opset_version=OPSET,
                dynamo=False,
            )
        onnx.save(onnx.shape_inference.infer_shapes(onnx.load(output_path)), output_path)


def _compute_expected_distances(logits: torch.Tensor) -> torch.Tensor:
    """Computes the head's softmax over distance bins for all positions at once. The runtime's is slow on short rows."""
    bin_logits = logits.view(4, logits.shape[1] // 4, -1)
    weights = (bin_logits - bin_logits.amax(dim=1, keepdim=True)).exp()
    distances = torch.arange(int(bin_logits.shape[1]), dtype=torch.float32)
    sums = torch.stack([distances, torch.ones_like(distances)]) @ weights
    return (sums[:, 0] / sums[:, 1])[None]


def _decode_all_positions(predictions: torch.Tensor) -> torch.Tensor:
    """Converts (1, positions, xyxy and scores) to (1, cxcywh and scores, positions)."""
    channels = predictions.permute(0, 2, 1)
    top_left = channels[:, :2]
    bottom_right = channels[:, 2:4]
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left, channels[:, 4:]], dim=1)
