"""Computes attention over a prefix tree on a CPU, one block of consecutive tokens at a time.

Each block attends only to itself and its ancestors. With one dense mask over the whole pack,
attention would cost more than all the linear layers together.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from roll.model import cpu_linear
from roll.model.masks import dense_mask
from roll.model.onednn_attention import BlockAttention
from roll.model.sdpa import attend

NAME = "roll_blocks"  # the name of this attention implementation in transformers
MIN_BLOCK_TOKENS = 128
_MIN_ONEDNN_DIM = 32  # with narrower heads, calling oneDNN costs more than it saves


@dataclass(frozen=True)
class Blocks:
    """How the layers with one size of sliding window, or with none, attend over a tree."""

    keys: Tensor  # the pack positions that each block attends to, concatenated over the blocks
    masks: list[Tensor]  # by block: [1, 1, queries, keys]


def split_tree(
    depth: Tensor, subtree_end: Tensor, windows: list[int | None], dtype: torch.dtype
) -> list[Blocks]:
    """Splits a packed prefix tree into blocks of queries, and returns each layer's keys and masks.

    `depth` and `subtree_end` are as in `Pack`. `windows` has each layer's sliding window, or None.
    """
    by_window = {window: _split(depth, subtree_end, window, dtype) for window in set(windows)}
    return [by_window[window] for window in windows]


def _split(depth: Tensor, subtree_end: Tensor, window: int | None, dtype: torch.dtype) -> Blocks:
    index, start = torch.arange(len(depth), device=depth.device), 0
    keys, masks = [], []
    while start < len(depth):
        # Each block copies its ancestors' keys, so a block with more is made longer to copy less.
        ancestors = min(int(depth[start]), window or len(depth))
        stop = start + max(MIN_BLOCK_TOKENS, ancestors // 4)
        is_key = subtree_end[:stop] > start
        if window:
            is_key &= depth[:stop] > depth[start:stop].min() - window
        keys.append(index[:stop][is_key])
        masks.append(dense_mask(depth, subtree_end, window, dtype, index[start:stop], keys[-1]))
        start = stop
    return Blocks(torch.cat(keys), masks)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    blocks: list[Blocks],
    **settings: Any,
) -> tuple[Tensor, None]:
    """Computes attention block by block: [1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
    own = blocks[module.layer_idx]
    query_counts, key_counts = ([mask.shape[axis] for mask in own.masks] for axis in (2, 3))
    if _is_onednn_faster(query) and settings.get("s_aux") is None:  # it has no attention sinks
        scale = settings.get("scaling") or query.shape[-1] ** -0.5
        tensors = (each.squeeze(0) for each in (query, key, value))
        output = BlockAttention.apply(*tensors, own.keys.split(key_counts), own.masks, scale)
        return output[None], None
    keys, values = (each.index_select(2, own.keys).split(key_counts, 2) for each in (key, value))
    by_block = zip(query.split(query_counts, 2), keys, values, own.masks, strict=True)
    return torch.cat([attend(*block, settings) for block in by_block], dim=1), None


def _is_onednn_faster(query: Tensor) -> bool:
    is_suitable = query.dtype == torch.float32 and query.shape[-1] >= _MIN_ONEDNN_DIM
    return is_suitable and cpu_linear.HAS_ONEDNN and not cpu_linear.INTEL


AttentionInterface.register(NAME, _attend)
