"""Implements the torch sampler's KV cache, which computes only the uncached tokens of a context."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from roll.model.forward import hidden_states
from roll.model.loading import attention_window, can_cache, layer_types
from roll.model.packing import make_packs
from roll.model.vision import (
    decoder_inputs,
    distinct_pictures,
    encode_pictures,
    mrope_offsets,
    mrope_positions,
    uses_mrope,
)
from roll.samplers.torch import tree_attention
from roll.samplers.torch.context import Context
from roll.samplers.torch.prefix_index import NO_PATH, PrefixIndex
from roll.samplers.torch.state_cache import StateCache, state_bytes
from roll.samplers.torch.tree_attention import AttentionPlan, Segment, as_index, make_blocks
from roll.types import Picture

# Per forward pass, which bounds a long prompt's activation memory.
TOKENS_AT_ONCE = {"cpu": 512, "cuda": 8192}
_CACHED_PICTURES = 256
_INDEX_BYTES = 256  # the prefix index's memory for each cached token


class Cache(Protocol):
    capacity: int  # the most tokens in one `last_hidden` call, counting shared prefixes once
    max_contexts: int  # the most contexts in one `last_hidden` call

    def clear(self) -> None:
        """Forgets all cached tokens, but keeps the memory."""

    def release(self) -> None:
        """Forgets all cached tokens, and frees the memory until the next use."""

    def last_hidden(self, contexts: list[Context]) -> Tensor:
        """Returns the hidden state at the end of each distinct context: [contexts, hidden]."""


def make_cache(model: Any, budget: int, max_context: int) -> Cache:
    """Returns a TreeCache of `budget` bytes if the model supports one, and otherwise a NoCache."""
    return TreeCache(model, budget, max_context) if can_cache(model) else NoCache(model)


class TreeCache:
    """Caches each token's keys, values and last hidden state, within `budget` bytes.

    Contexts with a common prefix share its cache slots. With linear attention, half of the budget
    goes to a `StateCache`, or less if `max_context` tokens would not fit in the rest.
    """

    def __init__(self, model: Any, budget: int, max_context: int) -> None:
        model.get_decoder().set_attn_implementation(tree_attention.NAME)
        self._model = model
        self._windows = [attention_window(model, kind) for kind in layer_types(model)]
        # A picture often recurs after different prefixes, and the vision tower costs more than
        # the decoder, so image features are cached too.
        self._features = lru_cache(_CACHED_PICTURES)(
            lambda picture: encode_pictures(model, [picture])[picture]
        )
        self._state_bytes = state_bytes(model)
        self._states: StateCache | None = None
        self.capacity = self.max_contexts = 1
        self.release()
        self.last_hidden([Context(0, (0,), ())])  # run one token, to measure a token's memory
        tensors = [self._hidden, *(tensor for pair in self._store.values() for tensor in pair)]
        token_bytes = sum(tensor.nbytes for tensor in tensors) + _INDEX_BYTES
        self.max_contexts = sys.maxsize
        if self._state_bytes:
            for_states = min(budget // 2, budget - max_context * token_bytes)
            self.max_contexts = max(1, for_states // self._state_bytes)
            budget = max(0, budget - self.max_contexts * self._state_bytes)
        self.capacity = budget // token_bytes
        self.release()

    def clear(self) -> None:
        self._index = PrefixIndex(self.capacity)
        self._paths: dict[Context, np.ndarray] = {}
        if self._states:
            self._states.clear()
        mrope_slots = self.capacity if uses_mrope(self._model) else 0
        self._mrope_offsets = np.empty((mrope_slots, 4), dtype=np.int64)
        self._features.cache_clear()

    def last_hidden(self, contexts: list[Context]) -> Tensor:
        # While decoding, each context is a context of the previous call plus one token. Reusing
        # that context's path saves looking up every token in the index.
        cached_paths = [
            self._paths.get(Context(digest, prompt, reply[:-1]), NO_PATH)
            for digest, prompt, reply in contexts
        ]
        extended = self._index.extend(
            [
                (path, context.tokens_from(len(path)))
                for path, context in zip(cached_paths, contexts, strict=True)
            ]
        )
        uncached = [Segment(path, tokens) for path, tokens in extended]
        if self._state_bytes:
            self._states = self._states or StateCache(self._model, self.max_contexts)
            uncached = self._states.rewind(contexts, uncached)
        for segments in _split_into_passes(uncached, TOKENS_AT_ONCE[self._model.device.type]):
            self._compute(segments)
        self._paths = {context: path for context, (path, _) in zip(contexts, extended, strict=True)}
        return self._hidden[[int(path[-1]) for path, _ in extended]]

    def release(self) -> None:
        self._store: dict[int, tuple[Tensor, Tensor]] = {}
        self._hidden = torch.empty(0)
        self._states = None
        self.clear()

    @torch.no_grad()
    def _compute(self, segments: list[Segment]) -> None:
        """Runs one forward pass on the new tokens, and stores the results in their slots."""
        slots = np.concatenate([path[-len(tokens) :] for path, tokens in segments])
        tokens, device = (
            [token for segment in segments for token in segment.tokens],
            self._model.device,
        )
        plan = AttentionPlan(
            slots=as_index(slots, device),
            blocks=make_blocks(segments, set(self._windows), device, self._model.dtype),
            windows=self._windows,
            store=self._store,
            capacity=self.capacity,
        )
        features: dict[Picture, Tensor] = {p: self._features(p) for p in distinct_pictures(tokens)}
        output = self._model.get_decoder()(
            **decoder_inputs(self._model, tokens, features),
            position_ids=torch.as_tensor(self._positions(segments), device=device).unsqueeze(-2),
            use_cache=False,
            plan=plan,
            **({"run_plan": self._states.plan(segments)} if self._states else {}),
        ).last_hidden_state[0]
        if not len(self._hidden):
            self._hidden = output.new_empty(self.capacity, output.shape[1])
        self._hidden[plan.slots] = output

    def _positions(self, segments: list[Segment]) -> np.ndarray:
        """Returns the new tokens' position ids: [tokens], or [3, tokens] with M-RoPE."""
        if not uses_mrope(self._model):
            return np.concatenate(
                [np.arange(len(path) - len(tokens), len(path)) for path, tokens in segments]
            )
        for path, tokens in segments:
            self._mrope_offsets[path[-len(tokens) :]] = mrope_offsets(tokens)
        return np.hstack(
            [mrope_positions(self._mrope_offsets[p])[:, -len(new) :] for p, new in segments]
        )


def _split_into_passes(segments: list[Segment], limit: int) -> Iterator[list[Segment]]:
    """Splits the new tokens into forward passes, in order, so that ancestors are computed first."""
    batch, room = [], limit
    for path, tokens in segments:
        while tokens:
            taken, tokens = tokens[:room], tokens[room:]
            batch.append(Segment(path[: len(path) - len(tokens)], taken))
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


class NoCache:
    """Recomputes every context in full. This is slow, but works for any causal model."""

    capacity = max_contexts = sys.maxsize

    def __init__(self, model: Any) -> None:
        self._model = model

    def clear(self) -> None:
        pass

    release = clear

    @torch.no_grad()
    def last_hidden(self, contexts: list[Context]) -> Tensor:
        sequences = [context.tokens_from(0) for context in contexts]
        rows: dict[int, Tensor] = {}
        limit = TOKENS_AT_ONCE[self._model.device.type]
        for pack in make_packs(sequences, limit, share=False):
            ends = [int(path[-1]) for path in pack.paths.values()]
            rows.update(zip(pack.paths, hidden_states(self._model, pack)[ends], strict=True))
        return torch.stack([rows[index] for index in range(len(contexts))])
