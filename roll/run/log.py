"""Sends the run's log to the terminal and the run folder, without secrets."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from roll.config.schema import Config
from roll.config.secrets import Redactor
from roll.errors import ConfigError, RunError
from roll.run.files import Files, Journal


class LogFile(logging.Handler):
    """It only fails where the run is about to, which then says why."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._journal = Journal(files, "log.txt")
        self._journal.write(b"")

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RunError):
            self._journal.write(f"{self.format(record)}\n".encode(errors="replace"))

    def publish(self) -> None:
        with suppress(RunError):
            self._journal.publish()

    def close(self) -> None:
        self.publish()
        super().close()


@contextmanager
def logging_to(handler: logging.Handler, config: Config, form: str) -> Iterator[None]:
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
