"""Restores the process-wide settings that a run changes, for callers such as notebooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_undo_stacks: list[ExitStack] = []
_is_roll_process = False


def claim() -> None:
    """Marks this process as roll's own (the CLI or a Ray actor), so changes may be permanent."""
    global _is_roll_process
    _is_roll_process = True


def is_roll_process() -> bool:
    """Returns whether `claim` was called. If not, roll is running inside a user's program."""
    return _is_roll_process


def in_run() -> bool:
    """Returns whether a run is in progress, or this process is roll's own (see `claim`)."""
    return bool(_undo_stacks) or _is_roll_process


def undo_later(undo: Callable[..., object], *args: object) -> None:
    """Calls `undo(*args)` when the run ends. Does nothing outside a run, as in a Ray actor."""
    if _undo_stacks:
        _undo_stacks[-1].callback(undo, *args)


def set_until_run_ends(owner: object, name: str, value: object) -> None:
    """Sets an attribute, and restores its previous value when the run ends."""
    undo_later(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def restored_afterwards() -> Iterator[None]:
    """Wraps a run. On exit, calls everything passed to `undo_later`, in reverse order."""
    with ExitStack() as stack:
        _undo_stacks.append(stack)
        stack.callback(_undo_stacks.remove, stack)
        yield
