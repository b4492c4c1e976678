"""Computes the attention of `cpu_attention`'s blocks with oneDNN's matrix multiplication.

torch's own attention kernel multiplies with MKL, which on an AMD CPU is up to half as fast.
Like that kernel, this one computes the attention weights again in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from roll.model.cpu_linear import times_transposed

_QUERIES_AT_ONCE = 256  # bounds the memory of the attention weights in a long block


class BlockAttention(torch.autograd.Function):
    """Takes [heads, tokens, dim] for query, key and value, and returns [tokens, heads, dim].

    `keys` has each block's pack positions, and `masks` each block's [1, 1, queries, keys].
    """

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: list[Tensor],
        masks: list[Tensor],
        scale: float,
    ) -> Tensor:
        query = _by_key_head(query.transpose(0, 1), len(key))
        query = torch.mul(query, scale, out=query.new_empty(query.shape))  # makes it contiguous
        key, value = key.contiguous(), value.contiguous()
        context.save_for_backward(query, key, value)
        context.blocks, context.scale = (keys, masks), scale
        output = query.new_empty(query.shape[1], len(key), query.shape[2], value.shape[2])
        for head, positions, parts in _heads_and_blocks(len(key), keys, masks):
            own_keys, own_values = (each[head].index_select(0, positions) for each in (key, value))
            for tokens, mask in parts:
                weights = _attention_weights(query[head, tokens], own_keys, mask)
                mixed = times_transposed(weights, own_values.T)
                output[tokens, head] = mixed.view(len(mask), query.shape[2], -1)
        return output.flatten(1, 2)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        query, key, value = context.saved_tensors
        gradient = _by_key_head(gradient, len(key)).contiguous()
        to_query = query.new_empty(query.shape[1], len(key), *query.shape[2:])
        to_key, to_value = torch.zeros_like(key), torch.zeros_like(value)
        for head, positions, parts in _heads_and_blocks(len(key), *context.blocks):
            own_keys, own_values = (each[head].index_select(0, positions) for each in (key, value))
            for tokens, mask in parts:
                queries, to_mixed = query[head, tokens], gradient[head, tokens].flatten(0, 1)
                weights = _attention_weights(queries, own_keys, mask)
                to_weights = times_transposed(to_mixed, own_values)
                to_scores = torch._softmax_backward_data(to_weights, weights, -1, weights.dtype)
                to_query[tokens, head] = times_transposed(to_scores, own_keys.T).view_as(queries)
                # oneDNN copies a transposed left matrix, so the narrow matrix goes on the left.
                to_own_keys = times_transposed(queries.flatten(0, 1).T, to_scores.T).T
                to_own_values = times_transposed(to_mixed.T, weights.T).T
                _add_rows(to_key[head], positions, to_own_keys)
                _add_rows(to_value[head], positions, to_own_values)
        to_query = to_query.mul_(context.scale).flatten(1, 2).transpose(0, 1)
        return to_query, to_key, to_value, None, None, None


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Views [tokens, heads, dim] as [key heads, tokens, heads that share a key head, dim]."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)


def _heads_and_blocks(
    key_heads: int, keys: list[Tensor], masks: list[Tensor]
) -> Iterator[tuple[int, Tensor, list[tuple[slice, Tensor]]]]:
    """Yields a key head, a block's keys, and the block's parts: their queries and their masks."""
    start = 0
    for positions, mask in zip(keys, masks, strict=True):
        parts = []
        for rows in mask[0, 0].split(_QUERIES_AT_ONCE):
            parts.append((slice(start, start + len(rows)), rows))
            start += len(rows)
        for head in range(key_heads):
            yield head, positions, parts


def _attention_weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Maps [tokens, heads, dim], [keys, dim] and [tokens, keys] to [tokens * heads, keys]."""
    scores = times_transposed(queries.flatten(0, 1), keys)
    scores.view(*queries.shape[:2], -1).add_(mask[:, None])
    return scores.softmax(-1)


def _add_rows(whole: Tensor, positions: Tensor, rows: Tensor) -> None:
    """Adds `rows` to `whole` at distinct positions. `index_add_` is several times slower."""
    whole.index_copy_(0, positions, whole.index_select(0, positions).add_(rows))
