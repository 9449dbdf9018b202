"""Static INT8 quantization of an exported YOLO model."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static
from onnxruntime.quantization.calibrate import TensorsData, save_tensors_data
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from synthtrial.deployment.detect import open_session

TensorProbe = Callable[[np.ndarray], dict[str, np.ndarray]]
# The convolutions that output the box distances (cv2) and the class logits (cv3) at each scale.
LAST_CONVOLUTION_PATTERN = re.compile(r"cv[23]\.\d+\.2/Conv$")


def quantize_model(
    fp32_path: Path, output_path: Path, calibration_inputs: Iterable[np.ndarray], recipe: str, threads: int
) -> None:
    """Writes the INT8 form of an ONNX model.

    Args:
        fp32_path: The model to quantize.
        output_path: The file to write.
        calibration_inputs: The preprocessed images on which the ranges of activations are measured.
        recipe: `float_head`, or `everything` for ONNX Runtime's defaults.
        threads: The number of threads for calibration.
    """
    model = onnx.load(fp32_path)
    add_pre_process_metadata(model)  # The model is already fused, and has inferred shapes.
    options = {}
    if recipe == "float_head":
        options = {
            "nodes_to_exclude": _find_head_nodes(model),
            "per_channel": True,
            # With signed activations the runtime leaves most convolutions in floating point, and is slower than FP32.
            "activation_type": QuantType.QUInt8,
            # Full-range weights overflow on x86 without VNNI, which would then not give the results that were checked.
            "reduce_range": True,
        }
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The library's own calibration has no option for the number of threads.
        ranges_path = Path(temporary_directory, "ranges.json")
        save_tensors_data(_measure_tensor_ranges(model, calibration_inputs, threads), ranges_path)
        quantize_static(model, output_path, calibration_cache_path=ranges_path, **options)


def build_tensor_probe(model: onnx.ModelProto, tensor_names: Sequence[str], threads: int) -> TensorProbe:
    """Returns a function that runs `model` on `threads` threads, and returns its tensors `tensor_names` by name."""
    probed_model = onnx.ModelProto()
    probed_model.CopyFrom(model)
    del probed_model.graph.output[:]
    probed_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensor_names)
    session = open_session(probed_model.SerializeToString(), threads, optimize=False)

    def compute_tensors(input_tensor: np.ndarray) -> dict[str, np.ndarray]:
        tensors = session.run(list(tensor_names), {"images": input_tensor})
        return dict(zip(tensor_names, tensors, strict=True))

    return compute_tensors


def _measure_tensor_ranges(model: onnx.ModelProto, inputs: Iterable[np.ndarray], threads: int) -> TensorsData:
    output_names = [name for node in model.graph.node for name in node.output]
    compute_tensors = build_tensor_probe(model, ["images", *output_names], threads)
    ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for input_tensor in inputs:
        for name, values in compute_tensors(input_tensor).items():
            if values.dtype == np.float32:
                zero = np.zeros(1, np.float32)  # A quantized range always contains zero.
                low, high = ranges.get(name, (zero, zero))
                ranges[name] = (np.minimum(low, values.min(initial=0)), np.maximum(high, values.max(initial=0)))
    return TensorsData(CalibrationMethod.MinMax, ranges)


def _find_head_nodes(model: onnx.ModelProto) -> list[str]:
    """Returns the last convolutions and all later nodes. They mix pixels and probabilities, which share no scale."""
    node_names = []
    tensor_names: set[str] = set()
    for node in model.graph.node:
        if LAST_CONVOLUTION_PATTERN.search(node.name) or tensor_names.intersection(node.input):
            node_names.append(node.name)
            tensor_names.update(node.output)
    return node_names
