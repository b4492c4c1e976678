"""The placement seam: the driver calls a part in the same way wherever it lives."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, Protocol

from roll.config.schema import ClusterConfig


class Handle(Protocol):
    async def call(self, method: str, *args: Any) -> Any: ...

    async def hold(self, method: str, *args: Any) -> Any:
        """A call whose result is only for passing to another, so the driver needn't copy it."""


class LocalHandle:
    """A plain call in this process, so pdb steps straight into it."""

    def __init__(self, target: Any) -> None:
        self.target = target

    async def call(self, method: str, *args: Any) -> Any:
        values = [await _arrived(arg) for arg in args]
        return await _arrived(getattr(self.target, method)(*values))

    hold = call


async def _arrived(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def place(part: str, *args: Any, remote: bool) -> Handle:
    """Builds the `module:Class` in a Ray actor or here. Only that process imports it."""
    if not remote:
        return LocalHandle(resolve_name(part)(*args))
    from roll.cluster.ray_handle import RayHandle

    return await RayHandle.start(part, args)


@contextmanager
def open_cluster(cluster: ClusterConfig) -> Iterator[None]:
    """Runs a private Ray for the duration, unless every part stays in the driver."""
    if cluster.remote_train or cluster.remote_eval or cluster.remote_env or cluster.remote_storage:
        from roll.cluster.private_ray import private_ray

        with private_ray():
            yield
    else:
        yield
