"""A prefix tree's attention mask: dense for SDPA, and in blocks for FlexAttention."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


def dense_mask(
    depth: Tensor, subtree_end: Tensor, window: int | None, dtype: torch.dtype, *part: Tensor
) -> Tensor:
    """Of the whole tree, or of a `part`: the places of some queries, and of some keys."""
    queries, keys = part or [torch.arange(len(depth), device=depth.device)] * 2
    sees = (keys <= queries[:, None]) & (queries[:, None] < subtree_end[keys])
    if window:
        sees &= depth[keys] > depth[queries, None] - window
    # Additive, since eager attention would read a boolean mask as 0 and 1.
    return torch.where(sees, depth.new_zeros((), dtype=dtype), torch.finfo(dtype).min)[None, None]


def block_mask(depth: Tensor, subtree_end: Tensor, window: int | None) -> BlockMask:
    """The length is a multiple of BLOCK. No tensor of all queries by all keys is made."""
    # One rule with and without a window, so that one compiled kernel serves every layer.
    earliest = depth - window if window else torch.full_like(depth, -1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (depth[key] > earliest[query])

    ends, depths, floors = (each.view(-1, BLOCK) for each in (subtree_end, depth, earliest))
    keys = torch.arange(0, len(depth), BLOCK, device=depth.device)  # where each block starts
    queries = keys[:, None]
    some = (keys <= queries) & (queries < ends.amax(1)) & (depths.amax(1) > floors.amin(1)[:, None])
    every = (keys < queries) & (queries + BLOCK <= ends.amin(1))
    every &= depths.amin(1) > floors.amax(1)[:, None]
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are marked, and those first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()
