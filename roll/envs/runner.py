"""Owns one env object: builds it, calls it, and replaces it after a failure."""

import asyncio
import copy
import inspect
from contextlib import suppress
from typing import Any

from roll.envs.generators import OwnGenerators, SharedGenerators
from roll.envs.protocol import Outcome, read_reset, read_step
from roll.envs.registry import BUILT_IN, make_env


class EnvTimeout(Exception):
    """An env's method passed its deadline."""


class EnvRunner:
    """Runs the env on the calling thread, so pdb and signals work inside it."""

    def __init__(self, type: str, args: dict[str, Any], timeout: float) -> None:
        self._type, self._args, self._timeout = type, args, timeout
        self._env: Any = None
        self._saved: list[Any] = []  # the state before the last episode, if the env has one
        self._generators = SharedGenerators() if type in BUILT_IN else OwnGenerators()

    async def reset(self, seed: int) -> Outcome:
        if self._env is None:
            self._generators.seed(seed)
            args = copy.deepcopy(self._args)
            self._env = self._generators.run(lambda: make_env(self._type, **args))
            if self._saved:
                await self._call("set_state", *copy.deepcopy(self._saved))
        if hasattr(self._env, "get_state") and hasattr(self._env, "set_state"):
            self._saved = [copy.deepcopy(await self._call("get_state"))]
        self._generators.seed(seed)
        return read_reset(await self._call("reset", seed=seed))

    async def step(self, action: str) -> Outcome:
        return read_step(await self._call("step", action))

    async def close(self) -> None:
        """Drops the env. A later `reset` builds a new one, from the saved state."""
        if hasattr(self._env, "close"):
            with suppress(Exception):  # a broken env often can't close either
                await self._call("close")
        self._env = None

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        result = self._generators.run(lambda: getattr(self._env, method)(*args, **kwargs))
        if not inspect.isawaitable(result):
            return result
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                return await self._generators.drive(result)
        except TimeoutError:
            if deadline.expired():
                raise EnvTimeout(f"{method} took more than {self._timeout:g} s") from None
            raise
