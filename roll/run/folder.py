"""Begins a run in its folder, or finds the one there and checks that this config continues it."""

import json
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from roll.config.loading import as_yaml
from roll.config.schema import Config
from roll.config.secrets import HIDDEN, Redactor
from roll.errors import ConfigError
from roll.run.checkpoints import FORMAT, check_format
from roll.run.files import Files

_CONTENTS = "config.yaml metrics.jsonl log.txt episodes checkpoints model adapter tensorboard"
_MAY_CHANGE = """output_dir max_steps eval checkpoint cluster debug track_with profiler_output_dir
    sweep system_envs.ROLL_LOG_LEVEL system_envs.RAY_PROFILING system_envs.RAY_DEBUG"""
_OF_TRACKERS = ("system_envs.WANDB_", "system_envs.MLFLOW_")
_DECIDED_ONCE = """device threads model.dtype sampler.backend trainer.backend trainer.zero_stage
    trainer.schedule_steps"""


def saved_config(files: Files) -> Config | None:
    """Of the training run in this folder. A folder with other results is refused."""
    if not files.exists("run.json"):
        check_unused(files)
        return None
    try:
        check_format(json.loads(files.read("run.json"))["format"], files)
        if not files.exists("config.yaml") and not files.exists("metrics.jsonl"):
            return None  # it was killed as it began
        saved = OmegaConf.create(files.read("config.yaml").decode())
        return Config.model_validate(OmegaConf.to_container(saved, resolve=True))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"output_dir: can't read run.json and config.yaml in {files.url}: {error}"
        ) from None


def check_unused(files: Files) -> None:
    for name in filter(files.exists, _CONTENTS.split()):
        raise ConfigError(
            f"output_dir: {files.url} already holds {name}, but no run that this command can "
            "continue. Nothing is overwritten, so choose another folder."
        )


def as_first_decided(config: Config, saved: Config) -> Config:
    """What the config leaves open stays as it was, whatever this machine would choose."""
    values, first = config.model_dump(), dict(leaves(saved.model_dump()))
    for key in _DECIDED_ONCE.split():
        section, _, name = key.rpartition(".")
        place = values[section] if section else values
        if place[name] in ("auto", None):
            place[name] = first[key]
    return Config.model_validate(values)


def check_same(config: Config, saved: Config, files: Files) -> None:
    now, first = dict(leaves(public_config(config))), dict(leaves(saved.model_dump(mode="json")))
    free = (*(f"{key}." for key in _MAY_CHANGE.split()), *_OF_TRACKERS)
    differences = [
        f"{key} was {first.get(key, 'unset')!r} and is now {now.get(key, 'unset')!r}"
        for key in sorted(now | first)
        if now.get(key) != first.get(key) and not f"{key}.".startswith(free)
        if HIDDEN not in f"{now.get(key)}{first.get(key)}"
    ]
    if differences:
        raise ConfigError(
            f"output_dir: {files.url} holds a run with another config: {'; '.join(differences)}. "
            "Restore that to continue it, or choose another folder."
        )


def write_config(files: Files, config: Config, trains: bool) -> None:
    if trains and not files.exists("run.json"):
        files.write("run.json", json.dumps({"format": FORMAT}).encode())
    files.write("config.yaml", as_yaml(public_config(config)).encode())


def public_config(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    return Redactor(values)(values)


def leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
