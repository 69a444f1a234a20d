"""Float32 matrix products through oneDNN.

Torch's default for them, MKL, leaves AVX-512 unused on AMD processors and runs at half the speed.
oneDNN compiles a kernel for each shape, so callers keep to a few shapes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == (
    "AVX512"
)
# Under this many multiplications, the call costs more than it saves.
_SMALLEST_PRODUCT = 4_000_000


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` for a matrix of inputs."""
    if (
        _HAS_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and len(inputs) * weight.numel() >= _SMALLEST_PRODUCT
        and not torch.is_autocast_enabled("cpu")
    ):
        outputs: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return outputs
    return functional.linear(inputs, weight, bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _product(gradient, weight.T) if for_inputs else None,
            _weight_gradient(gradient, inputs) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    # The left operand gets copied to transpose it, so the narrower one goes there.
    if gradient.shape[1] <= inputs.shape[1]:
        return _product(gradient.T, inputs.T)
    return _product(inputs.T, gradient.T).T
