"""Float32 matrix products through oneDNN, since MKL, the default, leaves AVX-512 unused on AMD.

oneDNN compiles a kernel for each shape, so callers keep to a few shapes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from heron_bench.models.numerics import fast_path_enabled

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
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
        and fast_path_enabled()
    ):
        outputs: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return outputs
    return functional.linear(inputs, weight, bias)


@contextmanager
def all_products_through_onednn() -> Iterator[None]:
    """Attention's batched products too. It pays where the same few shapes come many times."""
    applies = _HAS_ONEDNN and fast_path_enabled() and _stays_exact()
    with _allowing_bfloat16() if applies else nullcontext():
        yield


@contextmanager
def _allowing_bfloat16() -> Iterator[None]:
    """This is torch's only switch for it, and most processors make no use of the licence."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def _stays_exact() -> bool:
    matrices = torch.rand(4, 256, 256, generator=torch.Generator().manual_seed(0)).float()
    with _allowing_bfloat16():
        product = matrices @ matrices
    return torch.allclose(product.double(), matrices.double() @ matrices.double(), rtol=1e-5)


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
