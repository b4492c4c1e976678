"""From the trunk's output to the log-probs of the sampled tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from roll.algo.losses import entropy
from roll.model.forward import next_token_logprobs, rows_at_once


class Head(nn.Module):
    """Applies the output layer once for each distinct position, a chunk at a time."""

    def __init__(self, model: Any, temperature: float, trains_entropy: bool = False) -> None:
        super().__init__()
        layer = model.get_output_embeddings()
        # Listed here, they are gathered by ZeRO-3 once for all chunks.
        self.weight, self.bias = layer.weight, layer.bias
        self._width, self._trains_entropy = layer.out_features, trains_entropy
        self._rows_at_once = partial(rows_at_once, model)
        self._logprobs = partial(next_token_logprobs, model, temperature=temperature)

    def forward(self, hidden: Tensor, positions: Tensor, tokens: Tensor | None = None) -> Any:
        """Each token's log-prob, and the entropy where it was drawn. Without tokens, whole rows."""
        if tokens is None:
            return self._logprobs(hidden[positions])
        width, size = self._width, self._rows_at_once()
        distinct, rows = positions.unique(return_inverse=True)
        cells, pairs = (rows * width + tokens).unique(return_inverse=True)  # sorted by row
        chunks = hidden.index_select(0, distinct).split(size)
        # Logits are dropped and made again for the backward pass, which begins with the last chunk.
        again = partial(checkpoint, self._score_chunk, use_reentrant=False)
        scorers: Any = [again] * (len(chunks) - 1) + [self._score_chunk]
        chunk_of, offsets = cells // (size * width), cells % (size * width)
        scored = [scorers[i](chunk, offsets[chunk_of == i]) for i, chunk in enumerate(chunks)]
        logprobs, entropies = (torch.cat(parts).double() for parts in zip(*scored, strict=True))
        return logprobs.index_select(0, pairs), entropies.index_select(0, rows)

    def _score_chunk(self, hidden: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self._logprobs(hidden)
        chosen = logprobs.flatten().index_select(0, cells)  # a second pass stops here if it can
        return chosen, entropy(logprobs if self._trains_entropy else logprobs.detach())
