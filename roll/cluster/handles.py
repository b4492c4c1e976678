"""The placement seam: the driver calls a part in the same way wherever it lives."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from roll.config.schema import ClusterConfig


class Handle(Protocol):
    async def call(self, method: str, *args: Any) -> Any: ...


class LocalHandle:
    """A plain call in this process, so pdb steps straight into it."""

    def __init__(self, target: Any) -> None:
        self.target = target

    async def call(self, method: str, *args: Any) -> Any:
        result = getattr(self.target, method)(*args)
        return await result if inspect.isawaitable(result) else result


async def place(cls: type, *args: Any, remote: bool) -> Handle:
    """Builds `cls(*args)` in a Ray actor or here."""
    if not remote:
        return LocalHandle(cls(*args))
    from roll.cluster.ray_handle import RayHandle

    return await RayHandle.start(cls, args)


@contextmanager
def open_cluster(cluster: ClusterConfig) -> Iterator[None]:
    """Runs a private Ray for the duration, unless every part stays in the driver."""
    if cluster.remote_train or cluster.remote_eval or cluster.remote_env or cluster.remote_storage:
        from roll.cluster.private_ray import private_ray

        with private_ray():
            yield
    else:
        yield
