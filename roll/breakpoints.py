"""Tells whoever must step aside that this thread is about to stop in a debugger."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_listeners: set[Callable[[], None]] = set()


def listen(listener: Callable[[], None]) -> None:
    _listeners.add(listener)
    _install()


def forget(listener: Callable[[], None]) -> None:
    _listeners.discard(listener)


@cache
def _install() -> None:
    """An audit hook also sees pdb.set_trace(), and leaves the debugger in the user's frame."""

    def hook(event: str, _: Any) -> None:
        if event in ("builtins.breakpoint", "pdb.Pdb"):
            for listener in list(_listeners):
                listener()

    sys.addaudithook(hook)
