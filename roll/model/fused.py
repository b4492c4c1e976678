"""Replaces a model's RMS norms, rotary embeddings and SwiGLU with versions that move less memory.

transformers writes these as chains of small operations, each with a result of its own. The versions
here compute the same functions, and keep at most their inputs for the backward pass.
"""

from functools import cache
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from roll.model import cpu_linear

# The families whose RMS norm, rotary embedding and MLP are the same as Llama's.
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")
# By the class of a linear layer: how it multiplies in the forward and in the backward pass.
_PRODUCTS = {
    nn.Linear: (linear, linear),
    cpu_linear.Linear: (cpu_linear.linear, cpu_linear.backward_product),
}


def use_fused_layers(model: nn.Module) -> None:
    """Switches the layers in place. Their parameters and submodules stay as they are.

    The model can then be copied, but not pickled.
    """
    for layer in model.modules():
        original: Any = type(layer)
        name, activation = original.__name__, type(getattr(layer, "act_fn", None)).__name__
        if name.removesuffix("RMSNorm") in FAMILIES:
            layer.__class__ = _with_forward(original, _normalise)
        elif name.removesuffix("MLP") in FAMILIES and activation in ("SiLU", "SiLUActivation"):
            layer.__class__ = _with_forward(original, _feed_forward)
        elif name.removesuffix("Attention") in FAMILIES:
            layer.__class__ = _with_forward(original, _with_fused_rotation(original.forward))


@cache
def _with_forward(original: Any, forward: Any) -> type:
    return type(original.__name__, (original,), {"forward": forward})


@cache
def _with_fused_rotation(forward: Any) -> Any:
    """Returns a copy of `forward` in which `apply_rotary_pos_emb` is `_rotate`.

    Patching transformers' module instead would change every model in the process.
    """
    plain = unwrap(forward)
    names = plain.__globals__ | {"apply_rotary_pos_emb": _rotate}
    return FunctionType(plain.__code__, names, None, plain.__defaults__, plain.__closure__)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Takes [rows, heads, tokens, dim] for query and key, and [rows, tokens, dim] for the rest."""
    rotate = _Rotation.apply if torch.is_grad_enabled() else _rotated
    cos, sin = cos[:, None], sin[:, None, :, : sin.shape[-1] // 2]  # both halves are equal
    return rotate(query, cos, sin), rotate(key, cos, sin)


def _rotated(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result = vectors * cos
    (first, second), (to_first, to_second) = vectors.chunk(2, -1), result.chunk(2, -1)
    to_first.addcmul_(second, sin, value=-1)
    to_second.addcmul_(first, sin)
    return result


def _normalise(layer: Any, hidden: Tensor) -> Tensor:
    if hidden.is_cuda or hidden.dtype != torch.float32:  # torch has a fused kernel only for a GPU
        return rms_norm(hidden, hidden.shape[-1:], layer.weight, layer.variance_epsilon)
    if not torch.is_grad_enabled():
        return (hidden * _inverse_rms(hidden, layer.variance_epsilon)).mul_(layer.weight)
    return _RMSNorm.apply(hidden, layer.weight, layer.variance_epsilon)


def _feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    gate, up = layer.gate_proj(hidden), layer.up_proj(hidden)
    if not torch.is_grad_enabled():
        return layer.down_proj(silu(gate, inplace=True).mul_(up))
    down = layer.down_proj
    # LoRA's layers must be called, and so must a layer whose weight ZeRO-3's hook gathers.
    if type(down) not in _PRODUCTS or down.bias is not None or down._forward_pre_hooks:
        return down(silu(gate) * up)
    rows = _SwiGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), down.weight, _PRODUCTS[type(down)])
    return rows.view(*gate.shape[:-1], down.out_features)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    """Returns 1 / sqrt(mean(hidden ** 2) + epsilon): [..., width] -> [..., 1]."""
    norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(hidden, epsilon)
        context.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = context.saved_tensors
        width, gradient = hidden.shape[-1], gradient.contiguous()
        # An RMS norm is a layer norm that doesn't subtract the mean. So use the layer norm's fused
        # kernel with a mean of 0, and add back what that kernel subtracts for the mean's gradient.
        no_mean, wanted = torch.zeros_like(scale), [True, context.needs_input_grad[1], False]
        to_hidden, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, hidden, [width], no_mean, scale, weight, None, wanted
        )
        return to_hidden.add_((gradient @ weight)[..., None] * scale / width), to_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _rotated(vectors, cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        cos, sin = context.saved_tensors
        return _rotated(gradient, cos, -sin), None, None


class _SwiGLU(torch.autograd.Function):
    """Returns (silu(gate) * up) @ weight.T, for `gate` and `up` of [rows, intermediate]."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, weight: Tensor, products: Any) -> Tensor:
        context.save_for_backward(gate, up, weight)
        product, context.product = products
        return product(silu(gate).mul_(up), weight, None)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        gate, up, weight = context.saved_tensors
        gradient, activated, to_weight = gradient.contiguous(), silu(gate), None
        if context.needs_input_grad[2]:
            to_weight = context.product(gradient.T, (activated * up).T)
        to_gate = context.product(gradient, weight.T)
        to_up = activated.mul_(to_gate)
        torch.ops.aten.silu_backward(to_gate.mul_(up), gate, grad_input=to_gate)
        return to_gate, to_up, to_weight, None
