"""Runs a model on a pack. The sampler and the trainer turn its output into log-probs here."""

from typing import Any

import torch
from torch import Tensor

from roll.model.loading import attention_window, layer_types
from roll.model.packing import Pack

LOGITS_AT_ONCE = 2**24  # bounds the memory of the output layer: 64 MB for each float32 tensor


def hidden_states(model: Any, pack: Pack) -> Tensor:
    """The trunk's output for each token of the pack: [rows * width, hidden]."""
    inputs: dict[str, Any] = {"input_ids": torch.from_numpy(pack.ids), "use_cache": False}
    if pack.depth is not None:
        depth, subtree_end = torch.from_numpy(pack.depth), torch.as_tensor(pack.subtree_end)
        masks = {
            kind: _tree_mask(depth, subtree_end, attention_window(model, kind))
            for kind in set(layer_types(model))
        }
        # Only models with several kinds of layer take a mask for each.
        inputs["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
        inputs["position_ids"] = depth[None]
    return model.get_decoder()(**inputs).last_hidden_state.flatten(0, 1)


def _tree_mask(depth: Tensor, subtree_end: Tensor, window: int | None) -> Tensor:
    index = torch.arange(len(depth))
    sees = (index <= index[:, None]) & (index[:, None] < subtree_end)  # [query, key]
    if window:
        sees &= depth > depth[:, None] - window
    # Additive, since eager attention would read a boolean mask as 0 and 1.
    return torch.where(sees, 0.0, torch.finfo(torch.float32).min)[None, None]


def rows_at_once(model: Any) -> int:
    return max(1, LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)


def next_token_logprobs(model: Any, hidden: Tensor, temperature: float | Tensor) -> Tensor:
    """The distribution that is both sampled and trained: [rows, hidden] -> [rows, vocabulary]."""
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(hidden).float()
    # What Gemma, Cohere and Granite do after their output layer.
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    return torch.log_softmax(logits * (scale / temperature), dim=-1)
