"""The driver's side of the checkpoint files that each trainer rank writes and reads by itself.

A rank that can't reach the run folder exchanges its files with the store, one at a time and by
reference. No file passes through the driver, unless the store runs there.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from roll.cluster.client import WorkerClient
from roll.storage.checkpoints import Checkpoints, checkpoint_folder
from roll.storage.files import Files
from roll.storage.probe import probing
from roll.storage.slices import Index
from roll.storage.worker import StoreWorker
from roll.training.client import TrainerClient
from roll.utils.aio import first_to_finish, gather_or_cancel

if TYPE_CHECKING:
    from roll.training.worker import TrainerWorker

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_CHECKS = 0.2
Rank: TypeAlias = WorkerClient["TrainerWorker"]
Store: TypeAlias = WorkerClient[StoreWorker]


@dataclass
class RankFiles:
    trainer: TrainerClient
    files: Files  # the run folder
    _reaches_folder: dict[Rank, bool] = field(default_factory=dict)

    async def read_last_intact(self, store: Store, step: int | None) -> int | None:
        """Has the ranks read the checkpoint of `step` or, if that is damaged, an earlier one.

        Returns the step that was read. `load` then gives it to the optimiser. The ranks verify the
        files as they read them, so that no file is read twice.
        """
        checkpoints = Checkpoints(self.files)
        while step is not None and (changed := await self._read(store, checkpoints, step)):
            log.warning("%s is not whole: %s has changed", checkpoint_folder(step), changed)
            step = checkpoints.last_intact(before=step)
        return step

    async def load(self) -> None:
        await self.trainer.call_all(lambda rank: rank.saver.end_load())

    async def begin_save(self, step: int) -> list[Index]:
        """Starts to save the trainer's present state. Returns what each rank's files will hold."""
        await self._connect()
        return await self.trainer.call_all(lambda rank: rank.saver.begin_save(step))

    @property
    def needs_idle_ranks(self) -> bool:
        """Whether some rank hands its files to the store, which it can't do during an update."""
        return not all(self._reaches_folder.values())

    async def finish_save(self, store: Store, step: int, indices: list[Index]) -> None:
        """Returns once every rank's files are written, and the store has their checksums."""

        async def relay(rank: Rank, index: Index) -> None:
            async def pass_on_next_file() -> None:
                file = await rank.call_ref(lambda rank: rank.saver.next_file())
                await store.call(lambda store: store.checkpoints.add(step, file))

            for _ in index:
                await pass_on_next_file()

        async def wait_for_receipt(number: int) -> None:
            start = time.monotonic()
            while not await store.call(lambda store: store.checkpoints.take_receipt(step, number)):
                await asyncio.sleep(min(1, 0.005 + (time.monotonic() - start) / 10))

        async def collect_files() -> None:
            for number, (rank, index) in enumerate(zip(self.trainer.workers, indices, strict=True)):
                await (
                    wait_for_receipt(number) if self._reaches_folder[rank] else relay(rank, index)
                )

        async def watch_for_failures() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
                await self.trainer.call_all(lambda rank: rank.saver.raise_if_failed())

        await first_to_finish(collect_files(), watch_for_failures())

    async def abandon_save(self) -> None:
        await self.trainer.call_all(lambda rank: rank.saver.abandon())

    async def _connect(self) -> None:
        """Finds out, once, which ranks can reach the run folder."""
        if self._reaches_folder:
            return
        with probing(self.files) as probe:
            answers = await self.trainer.call_all(lambda rank: rank.saver.connect(probe))
        self._reaches_folder = dict(zip(self.trainer.workers, answers, strict=True))
        if not all(answers):
            log.info(
                "%d of %d trainer ranks can't reach the run folder, so their checkpoint files go "
                "through this node",
                *(answers.count(False), len(answers)),
            )

    async def _read(self, store: Store, checkpoints: Checkpoints, step: int) -> str | None:
        """Returns the name of a file that doesn't match its checksum, or None if all do."""
        await self._connect()
        index, checksums = checkpoints.index(step), checkpoints.checksums(step)

        async def read_file(rank: Rank, name: str) -> bool:
            expected, slices = checksums[name], index[name]
            if self._reaches_folder[rank]:
                return await rank.call(lambda r: r.saver.read_file(step, name, expected, slices))
            data = await store.call_ref(lambda store: store.checkpoints.read(step, name))
            return await rank.call(lambda rank: rank.saver.take_file(data, expected, slices))

        async def read_shard(rank: Rank) -> str | None:
            for name in await rank.call(lambda rank: rank.saver.begin_load(index)):
                if not await read_file(rank, name):
                    return name
            return None

        changed = await gather_or_cancel(*map(read_shard, self.trainer.workers))
        return next(filter(None, changed), None)
