"""Localization of the first tensor at which an invalid export diverges from its source model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from synthtrial.deployment.detect import Network
from synthtrial.deployment.quantization import build_tensor_probe

COLLAPSE_THRESHOLD = 0.5  # the relative RMS error from which little of a tensor's signal is left
ROUNDING_TOLERANCE = 1e-4  # the relative RMS error that a different order of additions explains
OUTPUT_NAME = "output0"
# These are compared separately, because the coordinates are so much larger that they would mask errors in the scores.
OUTPUT_SLICES = {"box output": slice(0, 4), "class-score output": slice(4, None)}


class QuantizedTensor(NamedTuple):
    """A tensor of the INT8 model after dequantization, and the size of its quantization step."""

    name: str
    scale: float


@dataclass
class TensorError:
    """The difference in one tensor between a source model and its export, accumulated over several images."""

    tensor_name: str
    title: str
    channels: slice = field(default_factory=lambda: slice(None))
    scale: float | None = None
    signal_energy: float = 0.0
    error_energy: float = 0.0
    ranges: list[list[float]] = field(default_factory=list)

    def add_sample(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """Adds one image's tensor, `expected` from the source model and `actual` from the export."""
        if self.tensor_name == OUTPUT_NAME:
            expected = expected[:, self.channels]
            actual = actual[:, self.channels]
        self.signal_energy += float(np.square(expected, dtype=np.float64).sum())
        self.error_energy += float(np.square(actual - expected, dtype=np.float64).sum())
        self.ranges.append([expected.min(), expected.max(), actual.min(), actual.max()])

    @property
    def relative_error(self) -> float:
        """The RMS error over the RMS of the source model's tensor. It is infinite if a value is not finite."""
        if not np.isfinite(self.error_energy):
            return np.inf
        return (self.error_energy / self.signal_energy) ** 0.5 if self.signal_energy else 0.0

    def describe_error(self, source_format: str, export_format: str) -> str:
        """Returns the error, and the tensor's range in the models named `source_format` and `export_format`."""
        expected_min, _, actual_min, _ = np.min(self.ranges, axis=0)
        _, expected_max, _, actual_max = np.max(self.ranges, axis=0)
        text = (
            f"{self.title}: {expected_min:.3g} to {expected_max:.3g} in {source_format}, {actual_min:.3g} to "
            f"{actual_max:.3g} in {export_format}"
        )
        if self.scale is not None:
            text += f" at a scale of {self.scale:.3g} a step"
        if not np.isfinite(self.relative_error):
            return f"{text}, with values that are not finite"
        return f"{text}, with an error of {self.relative_error:.0%}"


def diagnose_int8(fp32_path: Path, int8_path: Path, inputs: Sequence[np.ndarray], threads: int) -> str:
    """Returns a description of the first tensor that quantization destroys.

    Args:
        fp32_path: The source model.
        int8_path: Its quantized form.
        inputs: The preprocessed images on which both are run.
        threads: The number of threads for inference.
    """
    fp32_model = onnx.load(fp32_path)
    int8_model = onnx.load(int8_path)
    quantized_tensors = _find_quantized_tensors(int8_model)
    errors = []
    for node in fp32_model.graph.node:
        for name in node.output:
            if name in quantized_tensors and name != OUTPUT_NAME and node.op_type != "Constant":
                title = f"the output of node {node.name} ({node.op_type})"
                errors.append(TensorError(name, title, scale=quantized_tensors[name].scale))
    int8_names = {error.tensor_name: quantized_tensors[error.tensor_name].name for error in errors}
    quantized_output = quantized_tensors.get(OUTPUT_NAME)
    int8_names[OUTPUT_NAME] = quantized_output.name if quantized_output else OUTPUT_NAME
    output_scale = quantized_output.scale if quantized_output else None
    errors += _create_output_errors(output_scale)
    compute_fp32_tensors = build_tensor_probe(fp32_model, list(int8_names), threads)
    compute_int8_tensors = build_tensor_probe(int8_model, list(int8_names.values()), threads)
    for input_tensor in inputs:
        expected = compute_fp32_tensors(input_tensor)
        actual = compute_int8_tensors(input_tensor)
        for error in errors:
            error.add_sample(expected[error.tensor_name], actual[int8_names[error.tensor_name]])
    text = _summarize_errors(errors, "FP32", "INT8")
    if output_scale and errors[-1].relative_error >= COLLAPSE_THRESHOLD:
        text += (
            f" Box coordinates and class scores share the output's scale, so a score below {output_scale / 2:.3g} "
            "rounds to zero. The default recipe, float_head, leaves them in floating point."
        )
    return text


def diagnose_fp32(pytorch_network: Network, fp32_network: Network, inputs: Sequence[np.ndarray]) -> str:
    """Returns a description of how the outputs of `pytorch_network` and `fp32_network` differ on `inputs`."""
    errors = _create_output_errors(None)
    for input_tensor in inputs:
        expected = pytorch_network(input_tensor)
        actual = fp32_network(input_tensor)
        for error in errors:
            error.add_sample(expected, actual)
    if max(error.relative_error for error in errors) < ROUNDING_TOLERANCE:
        return (
            "On the same input it gives PyTorch's outputs, so the cause lies outside the network: OpenCV decodes the "
            "test images differently, or a GPU computed PyTorch's detections at a lower precision."
        )
    return _summarize_errors(errors, "PyTorch", "FP32")


def _create_output_errors(scale: float | None) -> list[TensorError]:
    return [
        TensorError(OUTPUT_NAME, f"the {label} ({OUTPUT_NAME})", channels, scale)
        for label, channels in OUTPUT_SLICES.items()
    ]


def _summarize_errors(errors: Sequence[TensorError], source_format: str, export_format: str) -> str:
    """Describes `errors`, which are in the order of computation and end with the class scores."""
    first_collapse = next((error for error in errors if error.relative_error >= COLLAPSE_THRESHOLD), None)
    reported = first_collapse or max(errors, key=lambda error: error.relative_error)
    opening = "The first tensor to collapse is" if first_collapse else "No tensor collapses. The least exact is"
    text = f"{opening} {reported.describe_error(source_format, export_format)}."
    if reported is errors[-1]:
        return text
    return f"{text} At the end is {errors[-1].describe_error(source_format, export_format)}."


def _find_quantized_tensors(model: onnx.ModelProto) -> dict[str, QuantizedTensor]:
    """Returns the quantized activations of `model`, by their names in the FP32 model."""
    initializers = {initializer.name: initializer for initializer in model.graph.initializer}
    tensors = {}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] not in initializers:
            fp32_name = node.input[0].removesuffix("_QuantizeLinear_Output")
            tensors[fp32_name] = QuantizedTensor(node.output[0], to_array(initializers[node.input[1]]).item())
    return tensors
