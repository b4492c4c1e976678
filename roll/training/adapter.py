"""LoRA, through peft. Samplers get merged weights, so they needn't know of it."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear, LoraLayer
from torch import Tensor

from roll.config.schema import Config
from roll.errors import ConfigError, suggest
from roll.seeds import derive_seed


class Adapter:
    """Changes `model` in place, and freezes all but the adapter."""

    def __init__(self, model: Any, config: Config) -> None:
        lora = config.model.lora
        assert lora is not None
        targets: Any = lora.targets[0] if lora.targets == ["all-linear"] else lora.targets
        names = [name for name, _ in model.named_modules()]
        for target in lora.targets if isinstance(targets, list) else []:
            if not any(f".{name}".endswith(f".{target}") for name in names):  # peft would go on
                nearest = suggest(target, {name.rpartition(".")[2] for name in names})
                raise ConfigError(f"model.lora.targets: the model has no {target}. {nearest}")
        alpha: Any = lora.alpha
        settings = LoraConfig(
            task_type="CAUSAL_LM", r=lora.rank, lora_alpha=alpha, target_modules=targets
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(config.seed, "lora"))
            try:
                # In the model's own type: the engine keeps the float32 masters.
                self._peft = get_peft_model(model, settings, autocast_adapter_dtype=False)
            except ValueError as error:
                raise ConfigError(f"model.lora.targets: {error}") from None
        self._peft.peft_config["default"].base_model_name_or_path = config.model.path
        model.eval()
        self.layers: dict[str, Any] = {}  # by the name of the weight that each one changes
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                if not isinstance(layer, Linear) or layer is model.get_output_embeddings():
                    raise ConfigError(
                        f"model.lora.targets: {name} is not a linear layer of the trunk"
                    )
                self.layers[f"{name}.weight"] = layer

    def switched_off(self) -> AbstractContextManager[Any]:
        return self._peft.disable_adapter()

    def merged(self, name: str) -> Tensor:
        layer = self.layers[name]
        weight = layer.get_base_layer().weight
        return (weight.float() + layer.get_delta_weight("default")).to(weight.dtype)

    def parameters(self) -> dict[str, Any]:
        return {name: p for name, p in self._peft.named_parameters() if p.requires_grad}

    def save(self, weights: dict[str, Tensor], folder: Path) -> None:
        # Left to decide for itself, peft would ask the hub whether the vocabulary has changed.
        self._peft.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
