"""Runs transformers' own forward pass on one unpacked sequence.

The smoke test checks the sampler's and the packed trainer's log-probs against this pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from roll.model import cpu_attention as blocks
from roll.model.forward import for_sampling
from roll.model.loading import attention_kind
from roll.model.sdpa import SINK_FAMILIES
from roll.model.vision import native_inputs
from roll.types import Ids
from roll.utils.deadlines import report_progress

# The sequence runs in chunks, since eager attention and SDPA's sliding-window mask both take
# [queries, keys] memory.
QUERIES_AT_ONCE = 256


def plain_logprobs(model: Any, ids: Ids, positions: list[int], temperature: float) -> Tensor:
    """Returns the log-probs of the tokens at `positions`, using less memory than training does."""
    current = attention_kind(model)
    is_sparse = current in ("flex_attention", blocks.NAME)
    # Only eager attention computes all that FlexAttention does, such as Gemma 2's soft cap.
    needs_eager = current == "flex_attention" and not model.images
    plain = "eager" if needs_eager or model.config.model_type in SINK_FAMILIES else "sdpa"
    # Without sparse attention, training runs whole sequences too, so chunks aren't needed.
    # With images, a chunk might end inside an image.
    size = QUERIES_AT_ONCE if is_sparse and not model.images else len(ids)
    logits, cache = [], None
    # Newer versions of transformers have renamed the argument, and warn about the old name.
    cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    with _use_attention(model, plain if is_sparse else current):
        for start in range(0, len(ids) - 1, size):
            report_progress()
            rows = [at - 1 - start for at in positions if start <= at - 1 < start + size]
            inputs = native_inputs(model, [ids[start : start + size]])
            inputs |= {} if cache is None else {cache_name: cache}
            with _logits_only_at(model, rows or [0]):
                output = model(**inputs, use_cache=size < len(ids))
            cache = output.get(cache_name)
            logits.append(output.logits[0, : len(rows)].float())
    logprobs = for_sampling(model, torch.cat(logits), temperature).log_softmax(-1)
    return logprobs[range(len(positions)), [ids[at] for at in positions]]


@contextmanager
def _use_attention(model: Any, kind: str) -> Iterator[None]:
    before = attention_kind(model)
    model.get_decoder().set_attn_implementation(kind)
    try:
        yield
    finally:
        model.get_decoder().set_attn_implementation(before)


def _logits_only_at(model: Any, rows: list[int]) -> Any:
    """Returns a hook under which the output layer computes logits only at these positions.

    Not every model takes `logits_to_keep`, which would do the same.
    """
    return model.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][:, rows])
