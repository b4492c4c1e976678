"""Moves the trainer's state to the run folder and back. Ranks need no disk in common with it."""

from dataclasses import dataclass

from roll.cluster.handles import Handle, call_all, together
from roll.config.schema import Config
from roll.run.progress import Progress, decode, encode
from roll.tracing import tracer

_PROGRESS = "rollout.json"


@dataclass(kw_only=True)
class Saver:
    config: Config
    trainers: list[Handle]
    store: Handle

    async def save(self, step: int, progress: Progress) -> None:
        with tracer.span("save", step=step):
            await self._save(step, progress)

    async def _save(self, step: int, progress: Progress) -> None:
        first, *others = self.trainers  # the others only lend their shards
        for index in range((await call_all(self.trainers, "begin_state"))[0]):
            piece = await first.hold("state_piece", index)
            await together(
                call_all(others, "state_piece", index),
                self.store.call("checkpoints.add", step, piece),
            )
        await call_all(self.trainers, "end_state")
        await self.store.call("checkpoints.add", step, (_PROGRESS, encode(progress)))
        await self.store.call("checkpoints.commit", step, self.config.checkpoint.keep)

    async def restore(self, step: int) -> Progress:
        await call_all(self.trainers, "begin_state")
        for name in await self.store.call("checkpoints.names", step):
            if name.endswith(".safetensors"):
                piece = await self.store.hold("checkpoints.read", step, name)
                await call_all(self.trainers, "load_state_piece", piece)
        await call_all(self.trainers, "end_state")
        return decode(await self.store.call("checkpoints.read", step, _PROGRESS))

    async def export(self) -> None:
        await call_all(self.trainers, "export")
        while await self.store.call("add_to_export", await self.trainers[0].hold("next_chunk")):
            pass
