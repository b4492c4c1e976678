"""Computes log-probs and entropies from hidden states, without holding all logits in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roll.model.forward import next_token_logprobs, output_logits

# The logits of one chunk of the vocabulary. On a CPU they should stay in the processor's cache.
CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**27}
_CHUNK_MULTIPLE = 64  # tokens; other widths make slower matrix multiplications
_LEAST = -1e20  # stands in for a logit of -inf, which would give 0 * inf in the entropy


class Head(nn.Module):
    """Applies the output layer once for each distinct position."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        layer = model.get_output_embeddings()
        # As parameters of this module, ZeRO-3 gathers the weight and bias once for all chunks.
        self.weight, self.bias = layer.weight, layer.bias
        self._vocabulary, self._temperature = layer.out_features, temperature
        self._logits = partial(output_logits, model)
        self._logprobs = partial(next_token_logprobs, model)

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        tokens: Tensor | None = None,
        temperature: float | None = None,
        with_entropy: bool = True,
    ) -> Any:
        """Returns each token's log-prob, and the entropy at its position: both [tokens].

        Without `tokens`, returns the whole distribution at each position: [positions, vocabulary].

        Args:
            hidden: [pack tokens, hidden] the pack's last hidden states.
            positions: [tokens] the row of `hidden` that predicts each token.
            temperature: Replaces the head's own temperature in this call.
            with_entropy: If false, the entropies are returned as zeros, which saves their cost.
        """
        temperature = temperature or self._temperature
        if tokens is None:
            return self._logprobs(hidden[positions], temperature)
        distinct, rows = positions.unique(return_inverse=True)
        count = max(1, len(distinct))
        # A cell is a pair of a token and a row. `unique` sorts the cells into the chunks' order.
        cells, cell_of_token = (tokens * count + rows).unique(return_inverse=True)
        width = max(1, CHUNK_LOGITS[hidden.device.type] // count // _CHUNK_MULTIPLE)
        plan = _Plan(
            logits=partial(self._logits, temperature=temperature),
            chunks=list(_chunks(self._vocabulary, width * _CHUNK_MULTIPLE, cells, count)),
            with_entropy=with_entropy,
        )
        chosen, log_totals, entropies = _ChunkedSoftmax.apply(
            hidden.index_select(0, distinct), self.weight, self.bias, plan
        )
        logprobs = chosen.index_select(0, cell_of_token) - log_totals.index_select(0, rows)
        return logprobs, entropies.index_select(0, rows)


class _Chunk(NamedTuple):
    vocabulary: slice  # the chunk's token ids
    cells: tuple[Tensor, Tensor]  # the rows and the columns of the wanted logits in the chunk


@dataclass(frozen=True, kw_only=True)
class _Plan:
    logits: Callable[..., Tensor]  # `output_logits`, with its model and temperature
    chunks: list[_Chunk]
    with_entropy: bool


def _chunks(vocabulary: int, width: int, cells: Tensor, row_count: int) -> Iterator[_Chunk]:
    starts, tokens = range(0, vocabulary, width), cells // row_count
    cuts = torch.searchsorted(tokens, tokens.new_tensor(starts[1:])).tolist()
    rows, columns = ((cells % row_count).tensor_split(cuts), (tokens % width).tensor_split(cuts))
    for start, *own_cells in zip(starts, rows, columns, strict=True):
        yield _Chunk(slice(start, start + width), (own_cells[0], own_cells[1]))


class _ChunkedSoftmax(torch.autograd.Function):
    """Goes through the vocabulary a chunk at a time, and again in the backward pass.

    With chunks of rows instead, every chunk would make a whole gradient of the output layer.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the cells' logits, and each row's logsumexp and entropy, all in float64."""
        chosen, by_chunk = [], []
        for tokens, cells in plan.chunks:
            own_bias = None if bias is None else bias[tokens]
            logits = plan.logits(hidden, weight[tokens], own_bias, first_token=tokens.start)
            chosen.append(logits[cells])
            peak = logits.amax(-1).clamp_(min=_LEAST)
            exponentials = logits.sub_(peak[:, None]).exp()
            total = exponentials.sum(-1)
            weighted = total
            if plan.with_entropy:
                weighted = exponentials.mul_(logits.clamp_(min=_LEAST)).sum(-1)
            by_chunk.append(torch.stack([peak, total, weighted]))
        peaks, totals, weighted = torch.stack(by_chunk, dim=1).double()  # each [chunks, rows]
        log_totals = (peaks + totals.log()).logsumexp(0)
        entropies = torch.zeros_like(log_totals)
        if plan.with_entropy:
            shifts = peaks - log_totals  # turn a chunk's shifted logits into log-probs
            entropies = -(shifts.exp() * (weighted + shifts * totals)).sum(0)
        context.plan = plan
        context.set_materialize_grads(False)  # most losses don't use the entropy
        context.save_for_backward(hidden, weight, bias, log_totals, entropies)
        return torch.cat(chosen).double(), log_totals, entropies

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, log_totals, entropies = context.saved_tensors
        plan, needs_grad = context.plan, context.needs_input_grad
        to_chosen, to_totals, to_entropies = (g if g is None else g.float() for g in gradients)
        log_totals, entropies = log_totals.float()[:, None], entropies.float()[:, None]
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if needs_grad[1] else None
        to_bias = torch.empty_like(bias) if needs_grad[2] else None
        first_cell = 0
        for tokens, cells in plan.chunks:
            inputs = [hidden.detach().requires_grad_(), weight[tokens].detach()]
            inputs.append(None if bias is None else bias[tokens].detach())
            trained = [inputs[i].requires_grad_() for i in (1, 2) if needs_grad[i]]
            with torch.enable_grad():
                logits = plan.logits(*inputs, first_token=tokens.start)
            logprobs = logits - log_totals
            factor = 0 if to_totals is None else to_totals[:, None]
            if to_entropies is not None:
                surprise = (logprobs + entropies).clamp_(min=_LEAST)
                factor = surprise.mul_(-to_entropies[:, None]).add_(factor)
            to_logits = logprobs.exp_().mul_(factor)
            if to_chosen is not None:
                to_logits[cells] += to_chosen[first_cell : first_cell + len(cells[0])]
                first_cell += len(cells[0])
            own, *to_trained = torch.autograd.grad(logits, [inputs[0], *trained], to_logits)
            to_hidden += own
            wholes = [whole for whole in (to_weight, to_bias) if whole is not None]
            for whole, part in zip(wholes, to_trained, strict=True):
                whole[tokens] = part
        return to_hidden.to(hidden.dtype), to_weight, to_bias, None
