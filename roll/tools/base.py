"""Defines what a source of tools provides. An MCP server is one, and so is the sandbox."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from roll.types import Tools

# What the model is shown for one call: text, or a list of texts and PIL images.
ToolResult = str | list[Any]


class ToolSource(Protocol):
    """Serves one env object, so one episode at a time. Any thread may call its methods."""

    schemas: Tools  # in OpenAI's function format

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Runs a tool. A fault of the model's, such as a wrong argument, is returned as text.

        An exception means that the tool itself has failed, and fails the episode.
        """

    def reset(self) -> None:
        """Forgets the last episode, and frees what it held. Later calls start afresh."""

    def close(self) -> None: ...


_overhead_seconds = 0.0


@contextmanager
def starting_or_stopping() -> Iterator[None]:
    """Times a server's start or stop, which `roll check-env` leaves out of the env's time."""
    global _overhead_seconds
    start = time.perf_counter()
    try:
        yield
    finally:
        _overhead_seconds += time.perf_counter() - start


def overhead_seconds() -> float:
    """Returns how long this process has spent in `starting_or_stopping`."""
    return _overhead_seconds
