"""The driver's side of the weight sync. It tells the ranks and the samplers what to transfer.

With `broadcast` and `ipc`, the driver passes on only names, shapes and handles. With
`object_store`, a `Bucket` in this file is a reference, which Ray resolves in the sampler.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from roll.config.schema import Config
from roll.types import Bucket
from roll.utils.aio import gather_or_cancel
from roll.weight_sync.backends import choose_backend
from roll.weight_sync.messages import (
    BroadcastBucket,
    Member,
    Message,
    SharedBucket,
    TransferFailed,
)

if TYPE_CHECKING:
    from roll.cluster.client import WorkerClient
    from roll.samplers.base import TrainableSampler
    from roll.samplers.client import SamplerClient
    from roll.training.client import TrainerClient

    Sampler = WorkerClient[TrainableSampler]

log = logging.getLogger(__name__)
_FAILURES_BEFORE_GIVING_UP = 3


class WeightSync:
    """Sends weights to the samplers, a bucket at a time.

    A sampler that misses a bucket of a broadcast or IPC transfer, for instance because another
    sampler died in it, gets that bucket through the object store.
    """

    def __init__(self, config: Config, trainer: "TrainerClient", samplers: "SamplerClient") -> None:
        self._config, self._trainer, self._samplers = config, trainer, samplers
        self._backend = choose_backend(config)
        self.version = 0
        # The last synced weights, kept to restore a restarted sampler if the trainer updates during
        # rollouts. None stands for a bucket that rank 0 has copied to its own CPU memory.
        self._kept: list[Bucket | None] = []
        self._members: list[Sampler] = []  # of the current broadcast group
        self._group_count = 0
        self._failures = 0  # of buckets in a row, other than by a sampler's death

    async def sync(self, version: int, buckets: list[Bucket] | None = None) -> None:
        """Gives all living samplers the weights in `buckets`, or by default the trainer's."""
        self.version, self._kept = version, list(buckets or [])
        await self._send(self._samplers, is_restart=False)

    async def restore(self, sampler: "Sampler") -> None:
        """Gives a restarted sampler the weights that the other samplers have."""
        self._members = []  # the new process is in no group
        await self._send(self._samplers.only(sampler), is_restart=True)

    async def kept_buckets(self) -> list[Bucket]:
        """Returns references to the samplers' weights, or [] if the trainer still has those."""

        async def reference(index: int, bucket: Bucket | None) -> Bucket:
            if bucket is not None:
                return bucket
            return await self._trainer.workers[0].call_ref(lambda r: r.sender.kept_bucket(index))

        return [await reference(*each) for each in enumerate(self._kept)]

    async def _send(self, samplers: "SamplerClient", is_restart: bool) -> None:
        if not samplers.workers:  # so that the trainer doesn't gather its weights for nobody
            return
        if not self._trainer.workers:
            return await samplers.use_own_weights()
        await samplers.begin_weights()
        if self._kept:
            for bucket in await self.kept_buckets():
                await samplers.load_weights(bucket)
        else:
            await self._send_from_trainer(samplers, is_restart)
        await samplers.commit_weights(self.version)

    async def _send_from_trainer(self, samplers: "SamplerClient", is_restart: bool) -> None:
        keep, kept = self._config.overlaps, []
        count = await self._trainer.workers[0].call(lambda rank: rank.sender.count_buckets())
        for index in range(count):
            lacking, bucket = samplers.workers, None
            if self._backend != "object_store" and samplers.living() and not is_restart:
                lacking = await self._send_directly(index, keep)
            if lacking:
                bucket = await self._send_through_store(index, samplers.only(*lacking))
            if keep:
                kept.append(bucket)
        self._kept = kept

    async def _send_through_store(self, index: int, samplers: "SamplerClient") -> Bucket:
        first, *others = self._trainer.workers
        bucket = await first.call_ref(lambda rank: rank.sender.bucket(index))
        gathering = [other.call(lambda rank: rank.sender.bucket(index)) for other in others]
        await gather_or_cancel(*gathering, samplers.load_weights(bucket))
        return bucket

    async def _send_directly(self, index: int, keep: bool) -> "list[Sampler]":
        """Sends one bucket by broadcast or IPC. Returns the living samplers that didn't get it."""
        samplers, errors = self._samplers.living(), list[TransferFailed]()
        lacking = list(samplers)

        async def attempt(transfer: Awaitable[Any]) -> None:
            try:
                await transfer
            except TransferFailed as error:
                errors.append(error)

        async def deliver(sampler: "Sampler", message: Message) -> None:
            await self._samplers.only(sampler).load_weights(message)
            lacking.remove(sampler)

        async def transfer() -> None:
            prepare = self._prepare_ipc if self._backend == "ipc" else self._prepare_broadcast
            messages, sending = await prepare(index, keep, samplers)
            jobs = map(attempt, [*sending, *map(deliver, samplers, messages)])
            # Every call ends before an error is raised, so that the trainer is free to save.
            for result in await asyncio.gather(*jobs, return_exceptions=True):
                if result is not None:
                    raise result

        await attempt(transfer())
        if errors:
            self._members = []
        if samplers == self._samplers.living():
            self._count_failures(errors)
        return lacking

    async def _prepare_broadcast(
        self, index: int, keep: bool, samplers: "list[Sampler]"
    ) -> tuple[list[Message], list[Awaitable[None]]]:
        """Returns each sampler's message, and rank 0's call that does the sending."""
        first, gpus = self._trainer.workers[0], self._config.sampler.tensor_parallel
        if samplers != self._members:
            self._store = await first.call(lambda rank: rank.sender.listen(first.node))
            self._members, self._group_count = samplers, self._group_count + 1
        member: Callable[..., Member] = partial(
            Member, store=self._store, group=self._group_count, size=1 + len(samplers) * gpus
        )
        [specs, *_] = await self._trainer.call_all(lambda rank: rank.sender.stage(index, keep))
        return [
            BroadcastBucket(specs, member(rank=1 + number * gpus, node=sampler.node))
            for number, sampler in enumerate(samplers)
        ], [first.call(lambda rank: rank.sender.broadcast(member(rank=0, node=first.node)))]

    async def _prepare_ipc(
        self, index: int, keep: bool, samplers: "list[Sampler]"
    ) -> tuple[list[Message], list[Awaitable[None]]]:
        """Returns each sampler's message. Rank r is on the samplers' r-th GPU: see `lay_out`."""
        gpus = self._config.sampler.tensor_parallel
        shared = await self._trainer.call_all(lambda rank: rank.sender.share(index))
        first_ranks = [self._samplers.workers.index(sampler) * gpus for sampler in samplers]
        return [
            SharedBucket(shared[0][0], [handles for _, handles in shared[first : first + gpus]])
            for first in first_ranks
        ], []

    def _count_failures(self, errors: list[TransferFailed]) -> None:
        self._failures = self._failures + 1 if errors else 0
        if not errors:
            return
        gives_up = self._failures >= _FAILURES_BEFORE_GIVING_UP
        log.warning(
            "The weight sync by %s failed, so %s through the object store: %s",
            self._backend,
            "the rest of the run sends weights" if gives_up else "one bucket goes",
            errors[0],
        )
        if gives_up:
            self._backend = "object_store"
