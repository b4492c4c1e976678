"""Writes a run's config to its folder, and reads the config of a run that is already there."""

import json
from typing import Any

from omegaconf import OmegaConf

from roll.config.loading import as_yaml
from roll.config.resuming import upgrade
from roll.config.schema import Config
from roll.config.secrets import Redactor
from roll.errors import ConfigError
from roll.storage.checkpoints import check_format, read_run_info, write_run_info
from roll.storage.files import Files

_RUN_OUTPUTS = (
    "config.yaml metrics.jsonl log.txt episodes checkpoints model adapter initial_model tensorboard"
)


def saved_config(files: Files, command: str = "train") -> Config | None:
    """Returns the config of the folder's training run, or None if there is no run to resume.

    Raises ConfigError if the folder holds other results, a run that can't be read, or a run of
    another command.
    """
    if not files.exists("run.json"):
        check_unused(files)
        return None
    try:
        check_format(json.loads(files.read("run.json"))["format"], files)
        if not files.exists("config.yaml") and not files.exists("metrics.jsonl"):
            return None  # the run was killed before it wrote its config
        if (other := command_of(files)) != command:
            raise ConfigError(
                f"output_dir: {files.url} holds a run of `roll {other}`, which `roll {command}` "
                f"can't continue. To start from its model, set model.path={files.url}/model and "
                "another output_dir."
            )
        saved = OmegaConf.create(files.read("config.yaml").decode())
        values: Any = OmegaConf.to_container(saved, resolve=True)
        return Config.model_validate(upgrade(values))
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"output_dir: can't read run.json and config.yaml in {files.url}: {error}"
        ) from None


def check_unused(files: Files) -> None:
    """Raises ConfigError if the folder already holds any of a run's outputs."""
    if name := next(filter(files.exists, _RUN_OUTPUTS.split()), None):
        raise ConfigError(
            f"output_dir: {files.url} already holds {name}, but no run that this command can "
            "continue. Nothing is overwritten, so choose another folder."
        )


def command_of(files: Files) -> str:
    """Returns the command that trains the run in this folder: "train" or "sft"."""
    return read_run_info(files).get("command", "train")


def mark_as_run(files: Files, command: str) -> None:
    """Writes run.json, which says that `command` can continue the run in this folder."""
    if command_of(files) == command:  # without the key, run.json means "train"
        write_run_info(files)
    else:
        write_run_info(files, command=command)


def write_config(files: Files, config: Config) -> None:
    files.write("config.yaml", as_yaml(public_config(config)).encode())


def public_config(config: Config) -> dict[str, Any]:
    """Returns the config as JSON values, with its secrets hidden."""
    values = config.model_dump(mode="json")
    return Redactor(values)(values)
