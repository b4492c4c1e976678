"""Checks what the config names, before any worker starts or any file is written."""

import logging

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from roll.config.schema import Config
from roll.errors import ConfigError
from roll.model.files import fetch_model
from roll.rollout.chat import Chat

log = logging.getLogger(__name__)


def check_model(config: Config) -> tuple[Config, str]:
    """Returns the config with what was left open decided, and the model's local folder."""
    model_dir = fetch_model(config.model.path)
    try:
        architecture = AutoConfig.from_pretrained(model_dir, trust_remote_code=False)
        if type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ConfigError(f"{architecture.model_type} is not a causal language model")
        Chat(model_dir)
    except Exception as error:  # damaged files and foreign templates raise all kinds
        raise ConfigError(f"model.path: can't use {config.model.path}: {error}") from None

    text, rollout = architecture.get_text_config(), config.rollout
    positions = getattr(text, "max_position_embeddings", rollout.max_context)
    # Rotary positions go on past the trained length. A table of learned ones just ends.
    if positions < rollout.max_context and not getattr(text, "rope_parameters", None):
        log.warning("rollout.max_context is lowered to the model's %d positions", positions)
        rollout = rollout.model_copy(update={"max_context": positions})
    # Thread counts change the last bits, so every placement gets the driver's.
    threads = config.threads or torch.get_num_threads()
    return config.model_copy(update={"rollout": rollout, "threads": threads}), model_dir
