"""Computes attention of new tokens over the KV cache, as a transformers attention implementation.

The model runs on the new tokens of all contexts as one unpadded row. Only attention needs to know
which context a token belongs to. It works in blocks of queries that share most of their keys.
Decoding works in padded batches instead: a GPU copies each context's keys, and a CPU uses
`sparse_attention`, unless it runs in bfloat16 or the contexts share nearly all their keys.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from roll.model.sdpa import attend
from roll.samplers.torch.sparse_attention import SparseAttention
from roll.types import Ids

NAME = "roll_tree"  # the name of this attention implementation in transformers
# An extra block costs about as much as this many masked query-key pairs.
_BLOCK_OVERHEAD = {"cpu": 2048, "cuda": 2**20}
# The most keys, with padding, in one batch of decoding contexts.
BATCH_KEYS = {"cpu": 2**16, "cuda": 2**18}
# On these devices a call costs more than its arithmetic, so decoding always works in batches.
ALWAYS_BATCHES = {"cuda"}
# If a batch would read the average cached key more often than this, blocks are faster on a CPU.
MOST_READS = 16


class Segment(NamedTuple):
    """Consecutive tokens of one context that have yet to be computed."""

    path: np.ndarray  # the context's cache slots, ending with the slots of `tokens`
    tokens: Ids


class Block(NamedTuple):
    """The queries and keys of one attention call. Each row has the same number of queries."""

    queries: slice  # positions in the row of new tokens
    keys: dict[int | None, Tensor]  # by sliding window size: [rows, keys] cache slots
    masks: dict[int | None, Tensor]  # by sliding window size: [rows, 1, queries, keys]
    sparse: dict[int | None, SparseAttention]  # by sliding window size, for decoding on a CPU


@dataclass(frozen=True, kw_only=True)
class AttentionPlan:
    """What every layer's attention needs in one forward pass."""

    slots: Tensor | slice  # [tokens] the cache slot of each new token
    blocks: list[Block]
    windows: list[int | None]  # each layer's sliding window, or None
    store: dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values, [capacity, heads, dim]
    capacity: int


def as_index(slots: np.ndarray, device: torch.device) -> Tensor | slice:
    """Returns an index for the slots. It is a slice if possible, which is faster to write."""
    if (np.diff(slots) == 1).all():
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return torch.as_tensor(slots, device=device)


def make_blocks(
    segments: list[Segment], windows: set[int | None], device: torch.device, dtype: torch.dtype
) -> list[Block]:
    """Groups the segments into attention blocks, each with keys and a mask for every window."""
    groups: Iterable[tuple[list[Segment], np.ndarray | None]]
    is_decoding = all(len(segment.tokens) == 1 for segment in segments)
    is_sparse = is_decoding and _suits_sparse_attention(segments, device, dtype)
    if is_sparse or (is_decoding and device.type in ALWAYS_BATCHES):
        groups = ((batch, None) for batch in _batch_segments(segments, BATCH_KEYS[device.type]))
    else:
        groups = _group_segments(segments, _BLOCK_OVERHEAD[device.type])
    blocks, start = [], 0
    for members, keys in groups:
        stop = start + sum(len(segment.tokens) for segment in members)
        blocks.append(block := Block(slice(start, stop), {}, {}, {}))
        for window in windows:
            if keys is None:
                own_keys, mask = _padded_keys_and_mask(members, window)
            else:
                own_keys, mask = (each[None] for each in _keys_and_mask(members, keys, window))
            block.keys[window] = torch.as_tensor(own_keys, device=device)
            block.masks[window] = torch.as_tensor(mask[:, None], device=device)
            if is_sparse:
                block.sparse[window] = SparseAttention(block.keys[window], block.masks[window])
        start = stop
    return blocks


def _suits_sparse_attention(
    segments: list[Segment], device: torch.device, dtype: torch.dtype
) -> bool:
    if device.type != "cpu" or dtype != torch.float32:
        return False
    paths = [segment.path for segment in segments]
    distinct_keys = np.count_nonzero(np.bincount(np.concatenate(paths)))
    return bool(len(paths) * max(map(len, paths)) <= MOST_READS * distinct_keys)


def _batch_segments(segments: list[Segment], limit: int) -> Iterator[list[Segment]]:
    """Splits the segments, in order, into batches of at most `limit` keys with padding."""
    batch: list[Segment] = []
    longest = 0
    for segment in segments:
        longest = max(longest, len(segment.path))
        if batch and (len(batch) + 1) * longest > limit:
            yield batch
            batch, longest = [], len(segment.path)
        batch.append(segment)
    yield batch


def _padded_keys_and_mask(
    members: list[Segment], window: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys of segments of one token each, [segments, keys], and [segments, 1, keys]."""
    paths = [path[-window:] if window else path for path, _ in members]
    lengths = np.array([len(path) for path in paths])
    mask = np.arange(lengths.max()) < lengths[:, None]
    keys = np.full(mask.shape, paths[0][-1])  # an unwritten slot may hold NaN, which no mask hides
    keys[mask] = np.concatenate(paths)
    return keys, mask[:, None]


def _keys_and_mask(
    members: list[Segment], keys: np.ndarray, window: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of the sorted `keys` that lie in some query's window, and [queries, keys]."""
    if window:
        members = [Segment(path[-len(new) - window + 1 :], new) for path, new in members]
        keys = np.unique(np.concatenate([segment.path for segment in members]))
    rows = []
    for path, tokens in members:
        if len(tokens) == 1 and len(path) == len(keys):  # a long context that decodes by itself
            rows.append(np.ones((1, len(keys)), dtype=bool))
            continue
        depths = np.arange(len(path), dtype=np.int32)
        key_depths = np.full(len(keys), len(path), dtype=np.int32)  # other paths' keys come "later"
        key_depths[np.searchsorted(keys, path)] = depths
        query_depths = depths[-len(tokens) :, None]
        rows.append(key_depths <= query_depths)
        if window:
            rows[-1] &= key_depths > query_depths - window
    return keys, np.concatenate(rows)


def _group_segments(
    segments: list[Segment], overhead: int
) -> Iterator[tuple[list[Segment], np.ndarray]]:
    """Yields each block's segments, and the sorted cache slots of its keys.

    Neighbouring segments join a block while about half of its query-key pairs remain visible.
    """
    members: list[Segment] = []
    keys, queries, visible = np.arange(0), 0, 0
    for segment in segments:
        new, added = _not_among(keys, segment.path), len(segment.tokens) * len(segment.path)
        pairs = (queries + len(segment.tokens)) * (len(keys) + len(new))
        if members and pairs > 2 * (visible + added) + overhead:
            yield members, keys
            members, keys, new, queries, visible = [], keys[:0], segment.path, 0, 0
        members.append(segment)
        # Slots are mostly given out in order, and a stable sort takes linear time on such input.
        keys = np.sort(np.concatenate([keys, new]), kind="stable")
        queries, visible = queries + len(segment.tokens), visible + added
    yield members, keys


def _not_among(keys: np.ndarray, path: np.ndarray) -> np.ndarray:
    """Returns the path's slots that the sorted `keys` lack.

    The keys include each key's ancestors, so those slots are the end of the path.
    """

    def is_missing(position: int) -> bool:
        at = keys.searchsorted(path[position])
        return bool(at == len(keys) or keys[at] != path[position])

    return path[bisect_left(range(len(path)), True, key=is_missing) :]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    plan: AttentionPlan,
    **settings: Any,
) -> tuple[Tensor, None]:
    """Stores the new keys and values in the cache, then attends over the cache.

    The shapes are [1, heads, tokens, dim] -> [1, tokens, heads, dim].
    """
    layer = module.layer_idx
    if layer not in plan.store:  # memory is committed only as slots are written
        plan.store[layer] = (
            key.new_empty(plan.capacity, key.shape[1], key.shape[3]),
            value.new_empty(plan.capacity, value.shape[1], value.shape[3]),
        )
    keys, values = plan.store[layer]
    keys[plan.slots], values[plan.slots] = key[0].transpose(0, 1), value[0].transpose(0, 1)
    window, outputs = plan.windows[layer], []
    for block in plan.blocks:
        if sparse := block.sparse.get(window):
            queries = query[0, :, block.queries].transpose(0, 1)
            outputs.append(sparse(queries, keys, values, settings))
            continue
        slots = block.keys[window]
        own_keys, own_values = (
            each.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for each in (keys, values)
        )
        queries = query[0, :, block.queries].unflatten(1, (len(slots), -1)).transpose(0, 1)
        output = attend(queries, own_keys, own_values, block.masks[window], settings)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(NAME, _attend)
