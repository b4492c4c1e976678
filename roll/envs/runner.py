"""Owns one env object: builds it, calls it, and replaces it after a failure."""

import copy
import inspect
import logging
from typing import Any

from roll.envs.generators import OwnGenerators, SharedGenerators
from roll.envs.loops import deadline, outside_loop
from roll.envs.protocol import Outcome, read_reset, read_step
from roll.envs.registry import BUILT_IN, make_env
from roll.errors import ProtocolError

log = logging.getLogger(__name__)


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
            with outside_loop():
                self._env = self._generators.run(lambda: make_env(self._type, **args))
            if self._saved:
                await self._call("set_state", *copy.deepcopy(self._saved))
        if hasattr(self._env, "get_state") and hasattr(self._env, "set_state"):
            self._saved = [copy.deepcopy(await self._call("get_state"))]
        self._generators.seed(seed)
        return read_reset(await self._call("reset", seed=seed))

    async def step(self, action: str) -> Outcome:
        return read_step(await self._call("step", action))

    async def random_action(self) -> str:
        if not hasattr(self._env, "sample_random_action"):
            raise ProtocolError(f"sampler.backend: random needs {self._type}.sample_random_action")
        return str(await self._call("sample_random_action"))

    async def close(self) -> None:
        """Drops the env. A later `reset` builds a new one, from the saved state."""
        try:
            if hasattr(self._env, "close"):
                await self._call("close")
        except Exception as error:  # a broken env often can't close either
            log.warning("Closing %s raised %s", self._type, type(error).__name__)
        self._env = None

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with outside_loop():
            result = self._generators.run(lambda: getattr(self._env, method)(*args, **kwargs))
        if not inspect.isawaitable(result):
            return result
        async with deadline(self._timeout, method):
            return await self._generators.drive(result)
