"""Runs a model on a pack. The sampler and the trainer turn its output into log-probs here."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from roll.model.loading import attention_window, layer_types
from roll.model.masks import BLOCK, block_mask, dense_mask
from roll.model.packing import Pack, pad_tree

# Bounds the memory of the output layer: 64 MB for each float32 tensor, and 512 MB on a GPU.
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


def hidden_states(model: Any, pack: Pack) -> Tensor:
    """The trunk's output for each token of the pack: [rows * width, hidden]."""
    flex = model.config._attn_implementation == "flex_attention"
    padded = pad_tree(pack, BLOCK) if flex else pack
    inputs: dict[str, Any] = {"input_ids": torch.as_tensor(padded.ids, device=model.device)}
    if pack.depth is not None:
        depth = torch.as_tensor(padded.depth, device=model.device)
        subtree_end = torch.as_tensor(padded.subtree_end, device=model.device)
        make_mask = block_mask if flex else partial(dense_mask, dtype=model.dtype)
        masks = {
            kind: make_mask(depth, subtree_end, attention_window(model, kind))
            for kind in set(layer_types(model))
        }
        # Only models with several kinds of layer take a mask for each.
        inputs["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
        inputs["position_ids"] = depth[None]
    output = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
    return output.flatten(0, 1)[: pack.ids.size]


def rows_at_once(model: Any) -> int:
    return max(1, LOGITS_AT_ONCE[model.device.type] // model.config.get_text_config().vocab_size)


def next_token_logprobs(model: Any, hidden: Tensor, temperature: float | Tensor) -> Tensor:
    """The distribution that is both sampled and trained: [rows, hidden] -> [rows, vocabulary]."""
    config = model.config.get_text_config()
    # Past its hooks: ZeRO-3's would wait for other ranks, which make fewer or more such calls.
    logits = model.get_output_embeddings().forward(hidden).float()
    # What Gemma, Cohere and Granite do after their output layer.
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    return torch.log_softmax(logits * (scale / temperature), dim=-1)
