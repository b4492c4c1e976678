"""A part of the run in a Ray actor."""

import asyncio
import gc
import os
import sys
from pkgutil import resolve_name
from typing import Any, Self

import ray
from ray.exceptions import RayActorError, RayTaskError

from roll.cluster.handles import LocalHandle
from roll.errors import ConfigError, RunError


class Host:
    """The actor. Its methods aren't async, which keeps envs on the main thread, with signals."""

    def build(
        self, folder: str, path: list[str], variables: dict[str, str], part: str, *args: Any
    ) -> None:
        os.chdir(folder)
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        os.environ.update(variables)
        cls = resolve_name(part)  # only now, since libraries read variables on import
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._local = LocalHandle(cls(*args))
        gc.freeze()  # else each full collection walks all of torch and transformers

    def call(self, method: str, *args: Any) -> Any:
        return self._loop.run_until_complete(self._local.call(method, *args))


class RayHandle:
    def __init__(self, name: str) -> None:
        self._name = name
        # The parts take turns on the cores, so each reserves only a sliver of one.
        self._actor: Any = ray.remote(Host).options(num_cpus=0.01).remote()

    @classmethod
    async def start(cls, part: str, args: tuple[Any, ...]) -> Self:
        handle = cls(part.partition(":")[2])
        # The driver's variables, with the real home folder that Ray's own processes don't get.
        built = handle._actor.build.remote(os.getcwd(), sys.path, dict(os.environ), part, *args)
        await handle._result(built)
        return handle

    async def call(self, method: str, *args: Any) -> Any:
        return await self._result(await self.hold(method, *args))

    async def hold(self, method: str, *args: Any) -> Any:
        return self._actor.call.remote(method, *args)

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            if isinstance(error.cause, ConfigError | RunError):
                raise error.cause from None
            raise
        except RayActorError as error:
            raise RunError(f"The {self._name} process died. Ray says: {error}") from None
