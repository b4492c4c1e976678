"""Runs a model on a pack, and turns hidden states into log-probs for both sampler and trainer."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from roll.model import cpu_attention as blocks
from roll.model import cpu_linear
from roll.model.images import IMAGE_TOKEN_BIAS
from roll.model.linear_attention import EMPTY_STATE, LAYER_TYPE, Run, RunPlan, tree_runs
from roll.model.loading import attention_kind, attention_window, layer_types
from roll.model.masks import BLOCK, block_mask, dense_mask
from roll.model.packing import Pack, pad_tree
from roll.model.vision import (
    decoder_inputs,
    distinct_pictures,
    encode_pictures,
    mrope_offsets,
    mrope_positions,
    native_inputs,
    uses_mrope,
)
from roll.utils.deadlines import report_progress

# The most logits computed in one chunk. In float32 that is 64 MB on a CPU, and 512 MB on a GPU.
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


def hidden_states(model: Any, pack: Pack) -> Tensor:
    """Returns the last hidden state of each token of the pack: [rows * width, hidden]."""
    report_progress()
    if pack.depth is None:
        backbone = model.base_model if model.images else model.get_decoder()
        output = backbone(**native_inputs(model, pack.tokens), use_cache=False)
    else:
        output = model.get_decoder()(**_tree_inputs(model, pack), use_cache=False)
    return output.last_hidden_state.flatten(0, 1)[: pack.ids.size]


def _tree_inputs(model: Any, pack: Pack) -> dict[str, Any]:
    """Returns the decoder's inputs for a prefix tree: tokens, positions and attention masks."""
    padded = pad_tree(pack, BLOCK) if attention_kind(model) == "flex_attention" else pack
    recurrence, pack = _linear_attention_inputs(model, pack, padded.ids.size - pack.size), padded
    [tokens] = pack.tokens
    depth = torch.as_tensor(pack.depth, device=model.device)
    subtree_end = torch.as_tensor(pack.subtree_end, device=model.device)
    positions = depth[None]
    if uses_mrope(model):
        offsets, grid = mrope_offsets(tokens), np.zeros((3, len(tokens)), dtype=np.int64)
        for path in pack.paths.values():
            grid[:, path] = mrope_positions(offsets[path])
        positions = torch.as_tensor(grid, device=model.device)[:, None]
    pictures = distinct_pictures(tokens) if model.images else []
    inputs = decoder_inputs(model, tokens, encode_pictures(model, pictures) if pictures else {})
    attention = _attention_inputs(model, depth, subtree_end)
    return inputs | {"position_ids": positions} | attention | recurrence


def _linear_attention_inputs(model: Any, pack: Pack, padding: int) -> dict[str, Any]:
    """Returns the tree's runs, if the model has linear attention. The padding is one more run."""
    if LAYER_TYPE not in layer_types(model):
        return {}
    assert pack.depth is not None and pack.subtree_end is not None
    runs = tree_runs(pack.depth, pack.subtree_end)
    return {"run_plan": RunPlan(model, [*runs, Run(padding, EMPTY_STATE)] if padding else runs)}


def _attention_inputs(model: Any, depth: Tensor, subtree_end: Tensor) -> dict[str, Any]:
    """Returns the tree's masks, in the form that the model's attention implementation takes."""
    windows = {kind: attention_window(model, kind) for kind in layer_types(model)}
    if attention_kind(model) == blocks.NAME:
        by_layer = [windows[kind] for kind in layer_types(model)]
        return {"blocks": blocks.split_tree(depth, subtree_end, by_layer, model.dtype)}
    flex = attention_kind(model) == "flex_attention"
    make_mask = block_mask if flex else partial(dense_mask, dtype=model.dtype)
    masks = {
        kind: None if kind == LAYER_TYPE else make_mask(depth, subtree_end, window)
        for kind, window in windows.items()
    }
    # transformers takes a dict of masks only for models that mix several types of layer.
    return {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]}


def logit_chunk_rows(model: Any) -> int:
    """Returns how many positions' logits may be computed in one chunk."""
    return max(1, LOGITS_AT_ONCE[model.device.type] // model.config.get_text_config().vocab_size)


def next_token_logprobs(model: Any, hidden: Tensor, temperature: float | Tensor) -> Tensor:
    """Returns the next token's log-probs after temperature: [rows, hidden] -> [rows, vocabulary].

    The torch sampler samples from this distribution, and the trainer trains the same one.
    """
    layer = model.get_output_embeddings()
    return output_logits(model, hidden, layer.weight, layer.bias, temperature).log_softmax(-1)


def output_logits(
    model: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float | Tensor,
    first_token: int = 0,
) -> Tensor:
    """Returns float32 logits after temperature: [rows, hidden] -> [rows, tokens].

    `weight` and `bias` are the output layer's, or their rows from `first_token` on. The layer
    itself isn't called: ZeRO-3's hooks on it would wait for ranks that make fewer such calls.
    """
    config = model.config.get_text_config()
    is_onednn = isinstance(model.get_output_embeddings(), cpu_linear.Linear)
    logits = (cpu_linear.linear if is_onednn else linear)(hidden, weight, bias).float()
    # Gemma soft-caps the logits after its output layer, and Cohere and Granite scale them.
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    return for_sampling(model, logits if scale == 1 else logits * scale, temperature, first_token)


def for_sampling(
    model: Any, logits: Tensor, temperature: float | Tensor, first_token: int = 0
) -> Tensor:
    """Returns the logits of the tokens from `first_token` on, divided by the temperature.

    For a vision model, first lowers the image token's logit in place, so that it is never sampled.
    """
    if model.images and 0 <= (column := model.images.token - first_token) < logits.shape[1]:
        logits[:, column] += IMAGE_TOKEN_BIAS
    is_unscaled = not isinstance(temperature, Tensor) and temperature == 1
    return logits if is_unscaled else logits * (1 / temperature)
