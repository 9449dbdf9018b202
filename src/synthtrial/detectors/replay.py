"""Runs a network's forward pass and backward pass as one CUDA graph each.

A small detector has a thousand kernels per step, so a fast GPU waits for Python to launch them. The graphs hold the
same kernels, so the gradients are the same. `torch.cuda.make_graphed_callables` is not used: it returns gradients that
its next replay overwrites, which corrupts gradient accumulation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


class GraphedForward:
    """Replaces `forward`, a function that runs `model`.

    Each call needs its backward pass before the next call, and the model's train and eval modes must not change.
    """

    def __init__(self, forward: Callable[..., Any], model: torch.nn.Module) -> None:
        self._forward = forward
        self._model = model
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._gradient_sums = [torch.zeros_like(parameter) for parameter in self._parameters]
        # The last batch of an epoch may be smaller.
        self._graphs_by_shapes: dict[tuple[torch.Size, ...], _GraphPair] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs_by_shapes:
            self._graphs_by_shapes[shapes] = self._capture_graphs([tensor.clone() for tensor in inputs])
        if self._parameters[0].grad is None:
            torch._foreach_zero_(self._gradient_sums)
            for parameter, gradient_sum in zip(self._parameters, self._gradient_sums, strict=True):
                parameter.grad = gradient_sum
        return self._graphs_by_shapes[shapes].replay_forward(inputs)

    def _capture_graphs(self, inputs: list[Tensor]) -> "_GraphPair":
        graphs = _GraphPair(inputs)
        # The data loader's thread pins memory during the capture, which the default mode forbids.
        capture = partial(torch.cuda.graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        self._warm_up(inputs)
        with capture(graphs.forward), _disable_autocast_cache():
            outputs, graphs.structure = tree_flatten(self._forward(*inputs))
        graphs.output_gradients = {
            index: torch.empty_like(output) for index, output in enumerate(outputs) if output.requires_grad
        }
        with capture(graphs.backward):
            torch._foreach_add_(
                self._gradient_sums, self._compute_gradients(outputs, [*graphs.output_gradients.values()])
            )
        graphs.outputs = [output.detach() for output in outputs]
        return graphs

    def _warm_up(self, inputs: list[Tensor]) -> None:
        """Runs both passes and restores the buffers. cuDNN loads kernels on first use, which a graph cannot capture."""
        saved_buffers = [buffer.clone() for buffer in self._model.buffers()]
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            with _disable_autocast_cache():
                outputs = tree_leaves(self._forward(*inputs))
            self._compute_gradients(outputs, [torch.ones_like(output) for output in outputs if output.requires_grad])
        torch.cuda.synchronize()
        for buffer, saved_buffer in zip(self._model.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)

    def _compute_gradients(self, outputs: list[Tensor], output_gradients: list[Tensor]) -> tuple[Tensor, ...]:
        differentiable_outputs = [output for output in outputs if output.requires_grad]
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(
                differentiable_outputs, self._parameters, output_gradients, materialize_grads=True
            )


class _GraphPair:
    """The forward and backward graphs for one batch shape, and the static tensors that they read and write."""

    outputs: list[Tensor]
    structure: Any
    output_gradients: dict[int, Tensor]  # the gradient of the loss, by the index of each differentiable output

    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs = inputs
        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()

    def replay_forward(self, inputs: Sequence[Tensor]) -> Any:
        """Returns the outputs for `inputs`. Backpropagating through them replays the backward graph."""
        for static_input, new_input in zip(self.inputs, inputs, strict=True):
            static_input.copy_(new_input)
        self.forward.replay()
        differentiable_outputs = _GraphedBackward.apply(torch.empty(0, requires_grad=True), self)
        replacements = dict(zip(self.output_gradients, differentiable_outputs, strict=True))
        outputs = [replacements.get(index, output) for index, output in enumerate(self.outputs)]
        return tree_unflatten(outputs, self.structure)


class _GraphedBackward(torch.autograd.Function):
    """Connects the loss to the backward graph, which accumulates the parameters' gradients itself."""

    @staticmethod
    def forward(context: Any, _: Tensor, graphs: _GraphPair) -> tuple[Tensor, ...]:
        context.graphs = graphs
        return tuple(graphs.outputs[index].detach() for index in graphs.output_gradients)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        for static_gradient, gradient in zip(context.graphs.output_gradients.values(), gradients, strict=True):
            static_gradient.copy_(gradient)
        context.graphs.backward.replay()
        return None, None


@contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """Disables autocast's cache, from which every replay of a graph would read the weights of the first step."""
    dtype = torch.get_autocast_dtype("cuda")
    is_enabled = torch.is_autocast_enabled("cuda")
    with torch.autocast("cuda", dtype, enabled=is_enabled, cache_enabled=False):
        yield
