"""Owns one env object: builds it, calls it, and replaces it after a failure."""

import asyncio
import copy
import inspect
import random
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from roll.envs.protocol import Outcome, read_reset, read_step
from roll.envs.registry import make_env


class EnvTimeout(Exception):
    """An env's method passed its deadline."""


class EnvRunner:
    """Runs the env on the calling thread, so pdb and signals work inside it."""

    def __init__(self, type: str, args: dict[str, Any], timeout: float) -> None:
        self._type, self._args, self._timeout = type, args, timeout
        self._env: Any = None
        self._saved: list[Any] = []  # the state before the last episode, if the env has one
        self._generators = _Generators()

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


class _Generators:
    """One env's own copy of the global `random` and NumPy generators."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: np.random.BitGenerator = np.random.MT19937(0)

    def seed(self, seed: int) -> None:
        self.run(lambda: (random.seed(seed), np.random.seed(seed)))

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        self._swap()
        try:
            return function(*args)
        finally:
            self._swap()

    @types.coroutine
    def drive(self, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Awaits it, swapping the generators out whenever it lets other episodes run."""
        steps = awaitable.__await__()
        resume: Any = steps.send
        value = None
        while True:
            try:
                waiting_for = self.run(resume, value)
            except StopIteration as done:
                return done.value
            try:
                resume, value = steps.send, (yield waiting_for)
            except BaseException as error:
                resume, value = steps.throw, error

    def _swap(self) -> None:
        python, numpy = random.getstate(), get_bit_generator()
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        self._python, self._numpy = python, numpy
