"""Lets a run continue that release df39102 started from a ROLL config.

That release converted a few settings differently from how ROLL reads them. Its runs must keep
those values, though the same file now converts to others.
"""

import copy
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from roll.config.from_roll.losses import read_clip_range, variant_section
from roll.config.from_roll.source import SourceSection

# What that release assumed for a key of actor_train that the file lacks. Never change these.
_DEFAULTS = {
    "training_args.adam_beta2": 0.99,
    "training_args.learning_rate": 1e-6,
    "training_args.lr_scheduler_type": "constant",
    "training_args.per_device_train_batch_size": 1,
    "model_args.lora_rank": 16,
}
_HISTORY = 2  # the past turns that it showed for a StepEnvManager with no history_length


def as_earlier_release_read(config: DictConfig) -> DictConfig:
    """Returns a copy of a ROLL config that spells out what release df39102 took it to mean."""
    file = SourceSection(config := copy.deepcopy(config))
    if "actor_train" not in file:
        return config
    variant, (low, high) = variant_section(file).prefix, read_clip_range(file)
    defaults = {f"actor_train.{key}": value for key, value in _DEFAULTS.items()}
    defaults |= {f"{variant}cispo_epsilon_low": low, f"{variant}cispo_epsilon_high": high}
    values = {key: v for key, v in defaults.items() if OmegaConf.select(config, key) is None}
    values["ratio_type"] = "token"
    values["async_generation_ratio"] = min(1, file.get("async_generation_ratio", float, 0))

    # A norm_mean_type or norm_std_type of null switched that part of `method` off.
    norm = file["reward_normalization"]
    method = norm.get("method", str, "identity").lower()
    for name, methods in (
        ("norm_mean_type", ("mean", "mean_std", "asym_clip")),
        ("norm_std_type", ("mean_std", "asym_clip")),
    ):
        if name not in norm.names() and method in methods:
            values[norm.prefix + name] = "group"
    values["reward_normalization.method"] = "identity"

    paths = {tuple(key.split(".")): value for key, value in values.items()}
    for path, value in (paths | dict(_history_lengths(file))).items():
        _set(config, path, value)
    return config


def _history_lengths(file: SourceSection) -> Iterator[tuple[tuple[str, ...], int]]:
    """That release showed `history_length` past turns under StepEnvManager: one more than ROLL."""
    for manager in ("train_env_manager", "val_env_manager"):
        for tag in file[manager].get("tags", list[str], []):
            env = file["custom_envs"][tag]
            if env.get("env_manager_cls", str, "").rpartition(".")[2] == "StepEnvManager":
                shown = env.get("history_length", int, _HISTORY)
                yield ("custom_envs", tag, "history_length"), shown + 1


def _set(node: DictConfig, path: tuple[str, ...], value: Any) -> None:
    """Sets a nested key. `OmegaConf.update` would empty a section that is written as ${...}."""
    for name in path[:-1]:
        if node.get(name) is None:
            node[name] = {}
        node = node[name]
    node[path[-1]] = value
