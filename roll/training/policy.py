"""The model being trained, with PPO's value head on its trunk."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from roll.algo.losses import entropy
from roll.model.forward import hidden_states, next_token_logprobs, rows_at_once
from roll.model.packing import Pack
from roll.training.batch import Microbatch


class Scores(NamedTuple):
    logprobs: Tensor  # [tokens]
    entropies: Tensor  # [tokens]
    values: Tensor | None  # [turns]


class Policy(nn.Module):
    """Its outputs are float64, so that thousands of samples can add up on one shared token.

    They are gathered with index_select, whose backward pass adds in a fixed order. That of
    `tensor[index]` doesn't, and runs would not repeat.
    """

    def __init__(self, model: Any, temperature: float, critic: bool) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature
        self._kept: tuple[Pack, Tensor] | None = None
        self.value_head = None
        if critic:
            self.value_head = nn.Linear(model.get_output_embeddings().in_features, 1)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, batch: Microbatch) -> Scores:
        hidden = self._take_kept(batch.pack)
        if hidden is None:
            hidden = hidden_states(self.model, batch.pack)
        values = self.values(hidden, batch.value_positions) if self.value_head else None
        return Scores(*self._score(hidden, batch.positions, batch.tokens), values)

    def keep(self, pack: Pack) -> Tensor:
        """Runs the trunk ahead of the update, which reuses the pass if its pack is the same."""
        self._kept = None
        with torch.enable_grad():
            self._kept = pack, hidden_states(self.model, pack)
        return self._kept[1]

    def _take_kept(self, pack: Pack) -> Tensor | None:
        kept, self._kept = self._kept, None  # the weights may change after this pass
        return kept[1] if kept and kept[0].same_input(pack) else None

    def values(self, hidden: Tensor, positions: Tensor) -> Tensor:
        assert self.value_head is not None
        distinct, rows = positions.unique(return_inverse=True)
        values = self.value_head(rms_norm(hidden.index_select(0, distinct), hidden.shape[-1:]))
        return values.flatten().double().index_select(0, rows)

    def checkpoint_layers(self) -> None:
        """transformers' own switch works only in training mode, which also turns dropout on."""
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def _score(self, hidden: Tensor, positions: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the output layer once for each distinct position, a chunk at a time."""
        width = self.model.get_output_embeddings().out_features
        distinct, rows = positions.unique(return_inverse=True)
        cells, pairs = (rows * width + tokens).unique(return_inverse=True)  # sorted by row
        size = rows_at_once(self.model)
        chunks = hidden.index_select(0, distinct).split(size)
        # With several chunks, each one's logits are dropped and made again for the backward pass.
        score: Any = self._score_chunk
        if len(chunks) > 1:
            score = partial(checkpoint, score, use_reentrant=False)
        chunk_of, offsets = cells // (size * width), cells % (size * width)
        scored = [score(chunk, offsets[chunk_of == i]) for i, chunk in enumerate(chunks)]
        logprobs, entropies = (torch.cat(parts).double() for parts in zip(*scored, strict=True))
        return logprobs.index_select(0, pairs), entropies.index_select(0, rows)

    def _score_chunk(self, hidden: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = next_token_logprobs(self.model, hidden, self.temperature)
        return logprobs.flatten().index_select(0, cells), entropy(logprobs)
