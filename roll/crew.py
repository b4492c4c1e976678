"""The samplers and env workers: keeps their weights current, and replaces those that die."""

import copy
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from roll.cluster.handles import Handle, call_all, together
from roll.config.schema import Config
from roll.errors import RunError, WorkerDied
from roll.records import Episode, Split
from roll.rollout.collector import Collector
from roll.run.progress import Progress

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Crew:
    config: Config
    samplers: list[Handle]
    env_workers: list[Handle]
    trainers: list[Handle]
    rebuild: Callable[[Handle], Awaitable[None]]
    _version: int = 0
    _kept: list[Any] = field(default_factory=list)  # that version, if the trainer moves on from it
    _dead: dict[Handle, WorkerDied] = field(default_factory=dict)
    _restarts: int = 0

    async def collect(self, split: Split, step: int, progress: Progress) -> list[Episode]:
        collector = Collector(self.config, self.env_workers, self.samplers)
        while True:
            await self._replace_the_dead()
            try:
                return await collector.collect(split, step, progress)
            except WorkerDied:
                await self._tell([*self.env_workers, *self.samplers], "abandon")
                if not self._dead:
                    raise

    async def sync(self, version: int) -> None:
        self._version, self._kept = version, []
        await self._send_weights(self.samplers)

    async def make_room(self) -> None:
        """For the trainer, if they share GPUs. The next sync wakes the samplers."""
        if self.config.takes_turns:
            await self._tell(self.samplers, "sleep")

    async def wake(self) -> None:
        await self.sync(self._version)

    async def _send_weights(self, samplers: list[Handle]) -> None:
        """A transaction: a sampler serves nothing until it has every tensor of the version."""
        if not self.trainers:
            return await self._tell(samplers, "use_own_weights")
        await self._tell(samplers, "begin_weights")
        for bucket in self._kept:
            await self._tell(samplers, "load_weights", bucket)
        if not self._kept:
            await self._send_from_trainer(samplers)
        await self._tell(samplers, "commit_weights", self._version)

    async def _send_from_trainer(self, samplers: list[Handle]) -> None:
        first, *others = self.trainers  # the others only lend their shards
        placement = self.config.placement
        for index in range(await first.call("count_buckets")):
            bucket = await first.hold("bucket", index)
            await together(
                call_all(others, "bucket", index), self._tell(samplers, "load_weights", bucket)
            )
            if self.config.rollout.lag and placement.remote_eval:
                self._kept.append(bucket if placement.remote_train else copy.deepcopy(bucket))

    async def _tell(self, handles: list[Handle], method: str, *args: Any) -> None:
        """Notes who dies of it. The rest go on, and the next batch replaces the dead."""

        async def tell(handle: Handle) -> None:
            try:
                await handle.call(method, *args)
            except WorkerDied as death:
                self._dead[handle] = death

        await together(*(tell(handle) for handle in handles if handle not in self._dead))

    async def _replace_the_dead(self) -> None:
        limit = self.config.placement.max_restarts
        while self._dead:
            handle, death = self._dead.popitem()
            self._restarts += 1
            if self._restarts > limit:
                raise RunError(f"{death}\nAll of cluster.max_restarts ({limit}) are used up.")
            log.warning("%s\nReplacing it (restart %d of %d)", death, self._restarts, limit)
            try:
                await self.rebuild(handle)
            except WorkerDied as again:
                self._dead[handle] = again
            if handle in self.samplers:
                await self._send_weights([handle])
