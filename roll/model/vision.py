"""Builds a model's inputs from token sequences that may contain images.

`model.images` is the model's ImageReader, or None. Image tokens have negative ids.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roll.model.images import TOKEN_TYPES
from roll.types import ImageToken, Picture, pictures_in, plain_ids

# The vision models that can share prefixes: their image tokens use causal attention, and their
# decoders take what `decoder_inputs` returns. M-RoPE gives a token a time, a row and a column.
PLAIN_ROPE_FAMILIES = ("idefics3", "smolvlm")
MROPE_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")


def native_inputs(model: Any, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Returns the inputs for the model's own forward pass, which works for every model family.

    All rows must have the same length.
    """
    inputs = {"input_ids": torch.tensor([plain_ids(row) for row in rows])}
    if model.images and (pictures := [each for row in rows for each in pictures_in(row)]):
        processed = model.images.process(pictures)
        types = {name: (torch.tensor(rows) < 0).long() for name in TOKEN_TYPES if name in processed}
        inputs = processed | inputs | types
    return _to_model_device(model, inputs)


def encode_pictures(model: Any, pictures: Sequence[Picture]) -> dict[Picture, Tensor]:
    """Runs the vision tower once, and returns each picture's features: [tokens, layers, hidden].

    Layer 0 is the input embedding. Further layers are Qwen3-VL's DeepStack features, which are
    added to the outputs of the first decoder layers.
    """
    processed = model.images.process(pictures)
    pixels = {name: processed[name] for name in processed.keys() - {"input_ids", *TOKEN_TYPES}}
    output = model.base_model.get_image_features(
        **_to_model_device(model, pixels), return_dict=True
    )
    layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    features = torch.stack(
        [torch.cat([x.view(-1, x.shape[-1]) for x in each]) for each in layers], 1
    )
    sizes = [sum(id < 0 for id in model.images.tokens(picture)) for picture in pictures]
    return dict(zip(pictures, features.split(sizes), strict=True))


def distinct_pictures(tokens: Sequence[int]) -> list[Picture]:
    return list({id.picture: None for id in tokens if isinstance(id, ImageToken)})


def decoder_inputs(
    model: Any, tokens: Sequence[int], features: Mapping[Picture, Tensor]
) -> dict[str, Any]:
    """Returns the decoder's inputs for one row of tokens, with image features as embeddings.

    The row may hold only some of an image's tokens. `features` comes from `encode_pictures`.
    """
    if not model.images:
        return {"input_ids": torch.tensor([tokens], device=model.device)}
    embeds = model.get_input_embeddings()(torch.tensor([plain_ids(tokens)], device=model.device))
    if not (image_tokens := [id for id in tokens if isinstance(id, ImageToken)]):
        return {"inputs_embeds": embeds}
    starts = dict(
        zip(features, np.cumsum([0, *map(len, features.values())]).tolist(), strict=False)
    )
    rows = torch.tensor([starts[token.picture] + token.index for token in image_tokens])
    first, *deeper = (
        torch.cat([*features.values()]).index_select(0, rows.to(model.device)).unbind(1)
    )
    mask = torch.tensor([tokens], device=model.device) < 0
    inputs = {"inputs_embeds": embeds.masked_scatter(mask[..., None], first.to(embeds.dtype))}
    return inputs | (
        {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper} if deeper else {}
    )


def uses_mrope(model: Any) -> bool:
    """Whether the model takes M-RoPE position ids, [3, tokens], as Qwen-VL does with images."""
    return bool(model.images) and model.config.model_type in MROPE_FAMILIES


def mrope_offsets(tokens: Sequence[int]) -> np.ndarray:
    """Returns how far each token advances the position, and its time, row and column: [tokens, 4].

    A text token advances the position by 1. An image's tokens share one position, to which their
    row and column are added. The last of them advances the position by the grid's longer side.
    """
    offsets = np.tile([1, 0, 0, 0], (len(tokens), 1))
    for at, id in enumerate(tokens):
        if isinstance(id, ImageToken) and id.grid:
            last = id.index == id.grid[0] * id.grid[1] - 1
            offsets[at] = [max(id.grid) if last else 0, 0, *divmod(id.index, id.grid[1])]
    return offsets


def mrope_positions(offsets: np.ndarray) -> np.ndarray:
    """Turns a whole sequence's `mrope_offsets` into position ids: [tokens, 4] -> [3, tokens]."""
    return offsets[:, 0].cumsum() - offsets[:, 0] + offsets[:, 1:].T


def _to_model_device(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Moves the tensors to the model's device, and casts floating-point ones to its dtype."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
