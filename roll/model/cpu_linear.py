"""Speeds up linear layers on an x86 CPU by running them through oneDNN.

By default torch multiplies float32 matrices with MKL, which is slow for inputs with few rows and
doesn't use AVX-512 on AMD CPUs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 2**16  # for a smaller layer, calling oneDNN costs more than it saves
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
# On Intel CPUs MKL is faster in the backward pass, since MKL needn't copy a transposed matrix.
INTEL = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
_DECODING_ROWS = range(8, 33)
_PACKED_ROWS = 16  # the number of input rows for which oneDNN chooses a packed layout


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@contextmanager
def packed_weights(model: nn.Module) -> Iterator[None]:
    """Keeps a copy of each `Linear` weight in oneDNN's own layout, which speeds up decoding.

    Inside this context the weights must not change, and must not need gradients.
    """
    weights: list[Any] = [layer.weight for layer in model.modules() if isinstance(layer, Linear)]
    try:
        for weight in weights:
            weight.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_ROWS)
        yield
    finally:
        for weight in weights:
            weight.packed = None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Does what `torch.nn.functional.linear` does, through oneDNN."""
    if not input.numel():
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    if (packed := getattr(weight, "packed", None)) is not None:
        output = times_transposed(rows, packed, bias)
    elif torch.is_grad_enabled():
        output = _LinearFunction.apply(rows, weight, bias)
    elif len(rows) in _DECODING_ROWS:
        # oneDNN first rearranges its right matrix. With few rows that costs more than multiplying,
        # so the weight goes on the left. A right matrix with gaps would get a very slow kernel.
        output = times_transposed(weight, rows.contiguous()).T.contiguous()
        output = output if bias is None else output.add_(bias)
    else:
        output = times_transposed(rows, weight, bias)
    return output.view(*input.shape[:-1], -1)


def use_onednn(model: nn.Module) -> None:
    """Switches the model's large float32 linear layers to oneDNN in place, if torch supports it."""
    for layer in model.modules() if HAS_ONEDNN else []:
        large = type(layer) is nn.Linear and layer.weight.numel() >= MIN_WEIGHTS
        if large and layer.weight.dtype == torch.float32:
            layer.__class__ = Linear


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return times_transposed(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        (rows, weight), needs_grad = context.saved_tensors, context.needs_input_grad
        gradient, rows = gradient.contiguous(), rows.contiguous()
        return (
            backward_product(gradient, weight.T) if needs_grad[0] else None,
            backward_product(gradient.T, rows.T) if needs_grad[1] else None,
            gradient.sum(0) if needs_grad[2] else None,
        )


def backward_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns left @ right.T for a backward pass, in which either may be a transposed view."""
    return left @ right.T if INTEL else times_transposed(left, right)


def times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns left @ right.T + bias, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
