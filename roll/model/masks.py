"""Builds a prefix tree's attention mask: dense for SDPA, or block-sparse for FlexAttention.

`depth` and `subtree_end` are as in `roll.model.packing.Pack`. `window` is a sliding window's size.
"""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128  # tokens on each side of a FlexAttention block


def dense_mask(
    depth: Tensor, subtree_end: Tensor, window: int | None, dtype: torch.dtype, *subset: Tensor
) -> Tensor:
    """Returns an additive attention mask: [1, 1, queries, keys].

    The mask covers the whole tree, unless `subset` gives the pack positions of queries and of keys.
    """
    queries, keys = subset or [torch.arange(len(depth), device=depth.device)] * 2
    sees = (keys <= queries[:, None]) & (queries[:, None] < subtree_end[keys])
    if window:
        sees &= depth[keys] > depth[queries, None] - window
    # Additive, since eager attention would read a boolean mask as 0 and 1.
    return torch.where(sees, depth.new_zeros((), dtype=dtype), torch.finfo(dtype).min)[None, None]


def block_mask(depth: Tensor, subtree_end: Tensor, window: int | None) -> BlockMask:
    """Returns FlexAttention's mask, without ever building a [queries, keys] tensor.

    The number of tokens must be a multiple of BLOCK.
    """
    # Layers with and without a window use the same `sees`, so they share one compiled kernel.
    earliest = depth - window if window else torch.full_like(depth, -1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (depth[key] > earliest[query])

    ends, depths, earliest_depths = (
        each.view(-1, BLOCK) for each in (subtree_end, depth, earliest)
    )
    keys = torch.arange(0, len(depth), BLOCK, device=depth.device)  # where each block starts
    queries = keys[:, None]
    any_visible = (
        (keys <= queries)
        & (queries < ends.amax(1))
        & (depths.amax(1) > earliest_depths.amin(1)[:, None])
    )
    all_visible = (keys < queries) & (queries + BLOCK <= ends.amin(1))
    all_visible &= depths.amin(1) > earliest_depths.amax(1)[:, None]
    return BlockMask.from_kv_blocks(
        *_counts_and_indices(any_visible & ~all_visible),
        *_counts_and_indices(all_visible),
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
    )


def _counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Converts a boolean [query blocks, key blocks] matrix to the form that BlockMask takes.

    Returns each row's number of True entries, and its column indices with the True columns first.
    """
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()
