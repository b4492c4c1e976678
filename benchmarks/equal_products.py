"""Gives TRL the oneDNN matrix multiplications that roll uses, wherever roll uses them.

Without this, a comparison on an AMD CPU would mostly measure oneDNN against MKL.
"""

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl.kernels import chunked_logprob

from roll.model import cpu_linear
from roll.model.cpu_attention import MIN_BLOCK_TOKENS
from roll.model.onednn_attention import BlockAttention


def lend_products(model) -> None:
    """Switches the model's linear layers, TRL's own output layer and the update's attention."""
    cpu_linear.use_onednn(model)
    if not cpu_linear.HAS_ONEDNN:
        return
    # TRL multiplies by the output layer's weight itself, without calling the layer.
    chunked_logprob.torch = _TorchWithOneDnn()
    chunked_logprob._addmm_fp32 = lambda total, a, b: total.add_(
        cpu_linear.backward_product(a, b.T)
    )
    if not cpu_linear.INTEL:
        AttentionInterface.register("sdpa", _attend)


class _TorchWithOneDnn:
    def __getattr__(self, name):
        return getattr(torch, name)

    def mm(self, left, right, out):
        return out.copy_(cpu_linear.times_transposed(left, right.T))


def _attend(module, query, key, value, mask, scaling, **settings):
    """Runs roll's attention kernel on each row. Shorter rows are faster with torch's kernel."""
    length = query.shape[2]
    if not torch.is_grad_enabled() or length < 2 * MIN_BLOCK_TOKENS:
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **settings)
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril().expand(len(query), 1, -1, -1)
    stops = [*range(MIN_BLOCK_TOKENS, length, MIN_BLOCK_TOKENS), length]
    keys, outputs = [torch.arange(stop) for stop in stops], []
    for *tensors, sees in zip(query, key, value, mask, strict=True):
        blocks = zip(sees[None].split(MIN_BLOCK_TOKENS, 2), stops, strict=True)
        masks = [torch.where(block[..., :stop], 0.0, -1e30) for block, stop in blocks]
        outputs.append(BlockAttention.apply(*tensors, keys, masks, scaling))
    return torch.stack(outputs), None
