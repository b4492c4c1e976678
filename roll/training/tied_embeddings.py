"""Gives tied input embeddings and output layer one gradient tensor, in place of one each.

torch makes a dense gradient for the embeddings, although a pack uses few of their rows. On a CPU,
allocating and adding that tensor takes a few percent of a small model's update, and sets its peak
memory. So these rows are added to the output layer's gradient, which is dense anyway.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Rows = list[tuple[Tensor, Tensor]]  # token ids, [tokens], and their gradients, [tokens, hidden]


def share_gradient(model: Any) -> None:
    """Makes tied, trained embeddings add their gradient's rows to the output layer's gradient.

    Afterwards, every backward pass through the embeddings must also go through the output layer.
    """
    layer = model.get_input_embeddings()
    is_tied = type(layer) is nn.Embedding and layer.weight is model.get_output_embeddings().weight
    if not (is_tied and layer.weight.requires_grad):
        return
    rows: Rows = []

    # Autograd calls this once both uses of the weight have had their backward pass.
    def add_rows(gradient: Tensor) -> None:
        while rows:
            gradient.index_add_(0, *rows.pop())

    layer.weight.register_hook(add_rows)
    layer.forward = partial(_Lookup.apply, layer.weight, layer.padding_idx, rows)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, padding: Any, rows: Rows, ids: Tensor) -> Tensor:
        context.ids, context.padding, context.rows = ids, padding, rows
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[None, ...]:
        is_trained = context.ids != (-1 if context.padding is None else context.padding)
        context.rows.append((context.ids[is_trained], gradient[is_trained]))
        return None, None, None, None
