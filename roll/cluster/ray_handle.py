"""A part of the run in a Ray actor."""

import asyncio
import gc
import os
import sys
from typing import Any, Self

import ray
from ray.exceptions import RayActorError, RayTaskError

from roll.cluster.handles import LocalHandle
from roll.errors import ConfigError, RunError


class Host:
    """The actor. Its methods aren't async, which keeps envs on the main thread, with signals."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._local = LocalHandle()

    def settle(
        self, driver_node: str, folder: str, path: list[str], variables: dict[str, str]
    ) -> tuple[str, bool]:
        """Beside the driver it works in the user's folder, and elsewhere in Ray's copy of it."""
        os.environ.update(variables)
        if beside_driver := ray.get_runtime_context().get_node_id() == driver_node:
            os.chdir(folder)
            sys.path[:] = dict.fromkeys([*path, *sys.path])
        return ray.util.get_node_ip_address(), beside_driver

    def do(self, operation: str, *args: Any) -> Any:
        result = self._loop.run_until_complete(getattr(self._local, operation)(*args))
        if operation == "build":
            gc.freeze()  # else each full collection walks all of torch and transformers
        return result


class RayHandle:
    node: str
    beside_driver: bool

    def __init__(self, role: str, options: dict[str, Any]) -> None:
        self._role = role
        self._actor: Any = ray.remote(Host).options(**options).remote()

    @classmethod
    async def start(cls, role: str, variables: dict[str, str], **options: Any) -> Self:
        handle, here = cls(role, options), ray.get_runtime_context().get_node_id()
        settled = handle._actor.settle.remote(here, os.getcwd(), sys.path, variables)
        handle.node, handle.beside_driver = await handle._result(settled)
        return handle

    async def apply(self, function: str, *args: Any) -> Any:
        return await self._result(self._actor.do.remote("apply", function, *args))

    async def build(self, part: str, *args: Any) -> None:
        await self._result(self._actor.do.remote("build", part, *args))

    async def call(self, method: str, *args: Any) -> Any:
        return await self._result(await self.hold(method, *args))

    async def hold(self, method: str, *args: Any) -> Any:
        return self._actor.do.remote("call", method, *args)

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            cause = error.cause
            while isinstance(cause, RayTaskError):  # an argument from `hold` had failed
                cause = cause.cause
            if isinstance(cause, ConfigError):
                where = "" if self.beside_driver else f"On the node {self.node}: "
                raise ConfigError(f"{where}{cause}") from None
            if isinstance(cause, RunError):
                raise cause from None
            raise
        except RayActorError as error:
            raise RunError(f"The {self._role} process died. Ray says: {error}") from None
