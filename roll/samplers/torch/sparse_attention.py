"""Computes a CPU's attention during decoding, reading keys and values in place in the KV cache.

With one query for each context, copying the contexts' keys out of the cache would cost as much as
the attention itself. Here the scores are the entries of a sparse matrix of queries by cache rows,
and the output is a weighted sum of cache rows, which is what `embedding_bag` computes.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class SparseAttention:
    """Attends over the same slots in every layer.

    `slots` is [contexts, keys], and `mask` is [contexts, 1, 1, keys].
    """

    def __init__(self, slots: Tensor, mask: Tensor) -> None:
        self._slots, self._bias = slots, torch.where(mask, 0.0, -torch.inf)
        self._patterns: dict[tuple[int, ...], Tensor] = {}

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, settings: dict[str, Any]
    ) -> Tensor:
        """Maps [contexts, heads, dim] and two [slots, key heads, dim] to [contexts, heads, dim].

        `settings` has the keyword arguments that transformers passes to an attention function.
        """
        contexts, heads, dim = query.shape
        if (sizes := (heads, *keys.shape[:2])) not in self._patterns:
            self._patterns[sizes] = self._pattern(*sizes)
        pattern, scale = self._patterns[sizes], settings.get("scaling") or dim**-0.5
        scores = torch.sparse.sampled_addmm(
            pattern, query.reshape(-1, dim), keys.view(-1, dim).T, alpha=scale
        )
        logits = scores.values().view(contexts, heads, -1)
        if (sinks := settings.get("s_aux")) is not None:  # one more logit, with no value
            logits = torch.cat([logits, sinks[:, None].expand(contexts, -1, 1)], dim=-1)
        weights = logits.softmax(-1)[..., : self._slots.shape[1]].flatten(0, 1)
        rows = pattern.col_indices().view_as(weights)
        output = embedding_bag(rows, values.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return output.view(contexts, heads, -1)

    def _pattern(self, heads: int, capacity: int, key_heads: int) -> Tensor:
        """Returns the additive mask as a sparse [contexts * heads, slots * key heads] matrix."""
        (contexts, keys), key_head = self._slots.shape, torch.arange(heads) // (heads // key_heads)
        columns = self._slots[:, None] * key_heads + key_head[:, None]
        return torch.sparse_csr_tensor(
            torch.arange(contexts * heads + 1) * keys,
            columns.flatten(),
            self._bias.repeat(1, heads, 1, 1).flatten(),
            (contexts * heads, capacity * key_heads),
            check_invariants=False,  # `sampled_addmm` takes unsorted and repeated columns
        )
