"""Reads the dimensions that decide a model's memory use, without torch and without its weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from roll.config.schema import LoraConfig

_VISION_WORDS = ("visual", "vision")
FUSED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A decoder's dimensions. Each width is a number of elements for one token in one layer."""

    parameters: int
    vocabulary: int
    layers: int
    linear_layers: int  # how many of the layers have linear attention, and so no KV cache
    hidden: int
    query: int  # of all heads together, like `key` and `linear_value`
    key: int
    linear_value: int
    mlp: int  # of the dense MLP, or of the expert that all tokens share
    active_experts: int  # how many routed experts each token uses
    expert: int
    is_fused: bool  # whether roll.model.fused replaces the norms and the dense MLP

    @classmethod
    def read(cls, model_dir: str, with_vision: bool) -> Self:
        """Raises KeyError if config.json lacks a dimension under its usual name."""
        settings = json.loads(Path(model_dir, "config.json").read_bytes())
        return cls.from_settings(settings, _count_parameters(Path(model_dir), with_vision))

    @classmethod
    def from_settings(cls, settings: dict[str, Any], parameters: int = 0) -> Self:
        """`settings` is a config.json. Without `parameters`, counts those of a Llama-like model."""
        text = settings | (settings.get("text_config") or {})
        hidden = text.get("n_embd") or text["hidden_size"]
        layers = text.get("n_layer") or text["num_hidden_layers"]
        heads = text.get("num_attention_heads") or 1
        head = text.get("head_dim") or hidden // heads
        query, key = heads * head, (text.get("num_key_value_heads") or heads) * head
        mlp = text.get("intermediate_size") or 4 * hidden
        experts = text.get("num_experts") or text.get("num_local_experts") or 0
        active_experts = text.get("num_experts_per_tok") or 0
        expert = text.get("moe_intermediate_size") or mlp
        if active_experts:
            mlp = text.get("shared_expert_intermediate_size") or 0
        embeddings = text["vocab_size"] * (1 if text.get("tie_word_embeddings", True) else 2)
        layer = 2 * (query + key) + 3 * (mlp + experts * expert)
        value_heads = text.get("linear_num_value_heads", 0)
        return cls(
            parameters=parameters or hidden * (embeddings + layers * layer),
            vocabulary=text["vocab_size"],
            layers=layers,
            linear_layers=(text.get("layer_types") or []).count("linear_attention"),
            hidden=hidden,
            query=query,
            key=key,
            linear_value=value_heads * text.get("linear_value_head_dim", 0),
            mlp=mlp,
            active_experts=active_experts,
            expert=expert,
            is_fused=text.get("model_type") in FUSED_MODEL_TYPES,
        )

    @property
    def cached_per_token(self) -> int:
        """The number of elements that one token's keys and values take in a KV cache."""
        return 2 * self.key * (self.layers - self.linear_layers)

    def lora_parameters(self, lora: LoraConfig) -> int:
        """Returns the adapter's size. Targets with other names than Llama's count as all layers."""
        other_widths = dict.fromkeys(["q_proj", "o_proj"], self.query)
        other_widths |= dict.fromkeys(["k_proj", "v_proj"], self.key)
        other_widths |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], self.mlp)
        targets = lora.targets if set(lora.targets) <= other_widths.keys() else other_widths
        return lora.rank * self.layers * sum(self.hidden + other_widths[name] for name in targets)


def _count_parameters(folder: Path, with_vision: bool) -> int:
    """Counts the parameters in the headers of the safetensors files. Returns 0 without any file."""
    count = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118, since the file is not a dict
                if with_vision or not any(word in name for word in _VISION_WORDS):
                    per_element = 2 if name.endswith("_blocks") else 1  # MXFP4 packs two in a byte
                    count += per_element * math.prod(file.get_slice(name).get_shape())
    return count
