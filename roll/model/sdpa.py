"""Calls torch's attention kernel for one block of queries, with gpt-oss's attention sinks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

SINK_FAMILIES = ("gpt_oss",)  # transformers gives these no SDPA, only because of their sinks
_EXTRA_DIMS = 8  # a sink needs one, but GPU kernels want a multiple of 8


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: dict[str, Any]
) -> Tensor:
    """Returns attention's output: [rows, heads, queries, dim] -> [rows, queries, heads, dim].

    `settings` has the keyword arguments that transformers passes to an attention function.
    """
    scale, sinks, dim = settings.get("scaling"), settings.get("s_aux"), value.shape[-1]
    if sinks is not None:
        # A sink is one more logit in a head's softmax, with no value. It becomes one more key, and
        # the logit comes from an extra dimension, in which all other keys are 0.
        scale = scale or query.shape[-1] ** -0.5
        logits = (sinks / scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
        query = torch.cat([query, pad(logits, (_EXTRA_DIMS - 1, 0))], dim=-1)
        key, value = (pad(each, (0, _EXTRA_DIMS, 0, 1)) for each in (key, value))
        key[:, :, -1, -1] = 1
        mask = pad(mask, (0, 1), value=mask.dtype == torch.bool)  # True, or an additive 0
    shape = query.shape[:3]
    if shape[2] == 1:  # the heads that share a key head become queries, which read its keys once
        query = query.reshape(*key.shape[:2], -1, query.shape[-1])
    elif query.is_cuda:  # the GPU's fast kernel for masks takes no shared key heads
        key, value = (each.repeat_interleave(shape[1] // key.shape[1], 1) for each in (key, value))
    shares_keys = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=shares_keys
    )
    return output[..., :dim].reshape(*shape, dim).transpose(1, 2)
