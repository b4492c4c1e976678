"""The workers of one role, such as all samplers, called together."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from roll.cluster.client import Result, WorkerClient
from roll.errors import WorkerDied
from roll.utils.aio import first_to_finish, gather_or_cancel

Worker = TypeVar("Worker")
_SECONDS_BETWEEN_PINGS = 2


@dataclass
class WorkerGroup(Generic[Worker]):
    workers: list[WorkerClient[Worker]]
    # The workers that `call_living` found dead. `RolloutManager` restarts them.
    dead: dict[WorkerClient[Worker], WorkerDied] = field(default_factory=dict)

    async def call_all(self, call: Callable[[Worker], Awaitable[Result] | Result]) -> list[Result]:
        """Calls every worker at once, and returns the results. The first failure is raised."""
        return await gather_or_cancel(*(worker.call(call) for worker in self.workers))

    async def call_living(self, call: Callable[[Worker], object]) -> None:
        """Calls every worker that isn't known to be dead, and marks crashed ones for restart."""

        async def call_one(worker: WorkerClient[Worker]) -> None:
            try:
                await worker.call(call)
            except WorkerDied as death:
                self.dead[worker] = death

        await gather_or_cancel(*map(call_one, self.living()))

    def living(self) -> list[WorkerClient[Worker]]:
        return [worker for worker in self.workers if worker not in self.dead]

    def only(self, *workers: WorkerClient[Worker]) -> Self:
        """Returns a group that holds only these workers. Both groups share one `dead` dict."""
        return replace(self, workers=list(workers))

    async def watch_during(self, job: Awaitable[Result]) -> Result:
        """Awaits `job`, but raises WorkerDied as soon as a worker dies, even an idle one."""

        async def ping_forever() -> Result:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_PINGS)
                await gather_or_cancel(*(worker.run(os.getpid) for worker in self.workers))

        return await first_to_finish(job, ping_forever())
