"""Claims the run folder and keeps the run's log in it."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from roll.config.schema import Config
from roll.config.secrets import Redactor
from roll.errors import ConfigError

_CONTENTS = ("config.yaml", "metrics.jsonl", "episodes", "model", "adapter", "log.txt")


def check_unused(config: Config) -> Path:
    folder = Path(config.output_dir).expanduser().absolute()
    for name in _CONTENTS:
        if os.path.lexists(folder / name):
            raise ConfigError(
                f"output_dir: {folder} already holds {name}. This version can't continue a run "
                "and overwrites nothing, so choose another folder."
            )
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(f"output_dir: {existing} is not a folder that you can write to")
    return folder


def create_run_folder(folder: Path, config: Config) -> None:
    values = config.model_dump(mode="json")
    text = OmegaConf.to_yaml(_escape(Redactor(values)(values)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "config.yaml").open("x", encoding="utf-8") as file:  # one of two runs wins
            file.write(text)
    except OSError as error:
        raise ConfigError(f"output_dir: can't start a run in {folder}: {error}") from None


def _escape(value: Any) -> Any:
    """Keeps a literal ${ from being resolved when the saved config is loaded."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def logging_to(handler: logging.Handler, config: Config, form: str) -> Iterator[None]:
    """Sends the run's log to `handler`, without secrets."""
    redact = Redactor(config.model_dump())

    class Redacting(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return redact(super().format(record))

    level = os.environ.get("ROLL_LOG_LEVEL", "INFO").upper()
    if level not in logging.getLevelNamesMapping():
        raise ConfigError(f"ROLL_LOG_LEVEL is DEBUG, INFO, WARNING or ERROR, not {level}")
    log = logging.getLogger("roll")
    log.setLevel(level)
    log.propagate = False  # other handlers would show the secrets
    handler.setFormatter(Redacting(form))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
