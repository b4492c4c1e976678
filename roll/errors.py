"""The errors that users can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(ValueError):
    """The config, or something that it names, can't be used. Exit status 2."""


class RunError(RuntimeError):
    """A run started and can't go on. Exit status 1."""


class Stopped(KeyboardInterrupt):
    """The user asked the run to stop, and it has saved. Exit status 1."""


class WorkerDied(RunError):
    """A part's process is gone."""


class ProtocolError(Exception):
    """An env returned something that the protocol doesn't allow. It ends one episode."""


class RewardError(ProtocolError):
    pass


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    known = sorted(known)
    if nearest := get_close_matches(name.lower(), known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "None is accepted here."
