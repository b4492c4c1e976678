"""A part of the run in a Ray actor."""

import asyncio
import gc
import logging
import os
import sys
from bdb import BdbQuit
from typing import Any, Self

import ray
import ray.util.rpdb
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

from roll import breakpoints
from roll.cluster.attach import OTHERWISE, attach_advice
from roll.cluster.handles import LocalHandle
from roll.errors import ConfigError, RunError, WorkerDied
from roll.tracing import worker

log = logging.getLogger(__name__)
_SECONDS_TO_RESTART = 300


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
        os.environ.pop("PYTHONBREAKPOINT", None)  # Ray's, which no child process could serve
        os.environ.update(variables)
        if "PYTHONBREAKPOINT" not in variables:
            sys.breakpointhook = ray.util.rpdb.set_trace
        with open(os.devnull) as nothing:  # else plain pdb waits unseen on the driver's terminal
            os.dup2(nothing.fileno(), 0)
        breakpoints.listen(self._advise)
        if beside_driver := ray.get_runtime_context().get_node_id() == driver_node:
            os.chdir(folder)
            sys.path[:] = dict.fromkeys([*path, *sys.path])
        return ray.util.get_node_ip_address(), beside_driver

    def do(self, operation: str, *args: Any) -> Any:
        if operation == "build":
            worker.set(args[0])
        result = self._loop.run_until_complete(getattr(self._local, operation)(*args))
        if operation == "build":
            gc.freeze()  # else each full collection walks all of torch and transformers
        return result

    def _advise(self) -> None:
        breakpoints.forget(self._advise)
        log.warning("Reached a breakpoint. %s", attach_advice() or OTHERWISE)


class RayHandle:
    node: str
    beside_driver: bool
    is_remote = True
    _actor: Any

    def __init__(self, role: str, variables: dict[str, str], options: dict[str, Any]) -> None:
        self._role, self._variables, self._options = role, variables, options

    @classmethod
    async def start(cls, role: str, variables: dict[str, str], **options: Any) -> Self:
        handle = cls(role, variables, options)
        await handle._settle()
        return handle

    async def restart(self) -> None:
        ray.kill(self._actor)  # it may live on around a dead engine
        try:
            await asyncio.wait_for(self._settle(), _SECONDS_TO_RESTART)
        except TimeoutError:
            raise RunError(
                f"Ray found no room for a new {self._role} process in {_SECONDS_TO_RESTART} s"
            ) from None

    async def _settle(self) -> None:
        self._actor = ray.remote(Host).options(**self._options).remote()
        here = ray.get_runtime_context().get_node_id()
        settled = self._actor.settle.remote(here, os.getcwd(), sys.path, self._variables)
        self.node, self.beside_driver = await self._result(settled)

    async def apply(self, function: str, *args: Any) -> Any:
        return await self._result(self._actor.do.remote("apply", function, *args))

    async def build(self, name: str, part: str, *args: Any) -> None:
        await self._result(self._actor.do.remote("build", name, part, *args))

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
            if isinstance(cause, BdbQuit):
                raise BdbQuit(*[] if attach_advice() else [f"Stopped. {OTHERWISE}"]) from None
            if isinstance(cause, RunError):
                raise cause from None
            if isinstance(cause, RayActorError | ObjectLostError):  # not this one: its source
                raise RunError(f"A trainer's or the store's process died: {cause}") from None
            raise
        except RayActorError as error:
            raise WorkerDied(f"The {self._role} process died. Ray says: {error}") from None
