"""Loads and exports a transformers model, and reads how its layers attend."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from roll.errors import ConfigError
from roll.model.files import unusable_model


def load_model(model_dir: str, threads: int | None) -> Any:
    if threads:
        torch.set_num_threads(threads)
    transformers_logging.disable_progress_bar()
    with unusable_model():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model_dir,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    model, report = loaded
    # transformers fills these with random numbers.
    if wrong := sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.path: the weights lack {', '.join(wrong[:10])} "
            "in the shape that config.json gives"
        )
    return model.eval()  # in the trainer too: dropout would part it from the sampler


def export_model(model: Any, source_dir: str, target: Path) -> None:
    """Writes a folder for `from_pretrained`, which appears whole or not at all."""
    draft = target.with_name(f"{target.name}.partial")
    # transformers refuses to save some generation settings that it loads, so copy their file.
    model.generation_config = GenerationConfig.from_model_config(model.config)
    model.save_pretrained(draft)
    if (settings := Path(source_dir, "generation_config.json")).is_file():
        shutil.copyfile(settings, draft / settings.name)
    AutoTokenizer.from_pretrained(source_dir).save_pretrained(draft)
    draft.rename(target)


def layer_types(model: Any) -> list[str]:
    config = model.config.get_text_config()
    every = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [every] * config.num_hidden_layers


def attention_window(model: Any, layer_type: str) -> int | None:
    sliding = layer_type == "sliding_attention"
    return model.config.get_text_config().sliding_window if sliding else None


def can_share_prefixes(model: Any) -> bool:
    """Whether a mask can keep the branches of a tree apart. A recurrent layer ignores masks."""
    masked = set(layer_types(model)) <= {"full_attention", "sliding_attention"}
    return masked and model.is_backend_compatible()
