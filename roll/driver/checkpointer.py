"""Decides when to save a checkpoint, saves it while training goes on, and restores one."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from roll.config.schema import CheckpointConfig, Config
from roll.driver.rank_files import RankFiles
from roll.driver.store import StoreClient
from roll.errors import RunError, suggest, summary_of
from roll.monitor.metrics import finite
from roll.monitor.tracing import tracer
from roll.rollout.manager import RolloutManager
from roll.storage.slices import Index, encode_index
from roll.training.client import TrainerClient
from roll.types import Bucket, Metrics, RolloutState

log = logging.getLogger(__name__)
_SECONDS_TO_ANSWER = 30


class Score(NamedTuple):
    value: float  # of `checkpoint.best`, negated if lower is better
    step: int


def best_score(
    settings: CheckpointConfig, lines: list[Metrics], steps: Collection[int]
) -> Score | None:
    """Returns the best of these steps by `checkpoint.best`. Of equal ones, returns the earliest.

    `lines` are those of metrics.jsonl. Step 0 never counts, since it is the untrained model.
    """
    sign = 1 if settings.best_mode == "max" else -1
    scores = [
        Score(sign * line[settings.best], int(line["step"]))
        for line in lines
        if settings.best and settings.best in line and line["step"] and line["step"] in steps
    ]
    return max(scores, key=lambda score: score.value, default=None)


@dataclass(kw_only=True)
class Checkpointer:
    config: Config
    trainer: TrainerClient
    rollout: RolloutManager
    store: StoreClient
    rank_files: RankFiles
    saved: int | None = None  # the last complete checkpoint's step
    saved_error_rate: float = 0  # rollout.max_error_rate, in the config that the checkpoint had
    best: Score | None = None  # the checkpoint that `checkpoint.best` keeps
    _has_checked_metric: bool = False
    _saving: asyncio.Task[Exception | None] | None = None  # its result is why the save failed

    def note_metrics(self, step: int, metrics: Metrics) -> None:
        """Makes `step` the best one, if its `checkpoint.best` metric beats every earlier one."""
        settings = self.config.checkpoint
        if not (settings.best and step):
            return
        score = best_score(settings, [finite(metrics) | {"step": step}], [step])
        if score and (not self.best or score.value > self.best.value):
            self.best = score
            log.info(
                "Step %d is the best so far: %s is %g", step, settings.best, metrics[settings.best]
            )
        has_every_metric = "time/eval" in metrics or not self.config.eval.every
        if has_every_metric and not (self.best or self._has_checked_metric):
            self._has_checked_metric = True
            nearest = suggest(settings.best, metrics).partition("Choose from")[0]
            log.warning(
                "checkpoint.best: step %d has no metric %s. %s", step, settings.best, nearest
            )

    def is_due(self, step: int) -> bool:
        """Whether to save this step, after it has been reported."""
        every = self.config.checkpoint.every
        return bool(every and step % every == 0) or bool(self.best and self.best.step == step)

    async def start_save(self, step: int, state: RolloutState) -> None:
        """Returns as soon as training may go on. Leaves colocated samplers offloaded."""
        with tracer.span("save", step=step):
            await self._wait_for_save()
            await self.rollout.offload()
            if self.saved != step:
                await self._begin(step, state, self.config.checkpoint.keep)

    async def save(self, step: int, state: RolloutState) -> None:
        """Returns once `step` is saved. No update follows."""
        await self.trainer.end_training()
        await self.start_save(step, state)
        await self._wait_for_save()

    async def before_update(self) -> None:
        """Waits for a save in progress, if that save can't go on during an update."""
        if self.rank_files.needs_idle_ranks:
            await self._wait_for_save()

    def raise_if_save_failed(self) -> None:
        if self._saving and self._saving.done():
            failure, self._saving = self._saving.result(), None
            if failure:
                raise failure

    async def save_after_failure(self, step: int, state: RolloutState, error: Exception) -> None:
        """Saves `step` if that is still possible. If not, adds the reason to `error` as a note."""
        if step <= (self.saved or 0):
            return
        try:
            with suppress(Exception):  # the failure has been logged, and this save may yet succeed
                await self._wait_for_save()
            if self.saved == step:
                return
            if await self._last_step_applied() > step:
                raise RunError(f"the update of step {step + 1} had begun to change the weights")
            await self.rank_files.abandon_save()
            await self.store.move_into_driver()
            await self.rollout.offload_after_failure()
            # These weights may have caused the failure, so no older checkpoint is removed for them.
            await self._begin(step, state, self.config.checkpoint.keep + 1)
            await self._wait_for_save()
        except Exception as obstacle:
            log.debug("Saving failed", exc_info=True)
            reason = str(obstacle).partition("\n")[0] or type(obstacle).__name__
            detail = "" if reason in str(error) else f": {reason}"
            error.add_note(f"Step {step} could not be saved{detail}.")

    async def restore(self, step: int) -> RolloutState:
        """Loads the state that the ranks have read, and returns the rollout's state."""
        await self.rollout.offload()
        await self.rank_files.load()
        rate = max(self.saved_error_rate, self.config.rollout.max_error_rate)
        return await self.store.read_rollout_state(step, rate)

    async def sampler_weights(self, step: int) -> list[Bucket]:
        """Returns the weights of `step - 1`, which a checkpoint has if `lacks_batch_ahead`."""
        names = await self.store.file_names(step, "sampler")
        return [await self.store.read_bucket(step, name) for name in names]

    def lacks_batch_ahead(self, step: int, state: RolloutState) -> bool:
        """Whether the update of `step` finished, but the batch that was played beside it did not.

        Never true of a stream, which plays its unfinished groups with the checkpoint's own weights.
        """
        rollout = self.config.rollout
        is_due = rollout.schedule == "batch" and rollout.lag and state.unreported is not None
        return bool(is_due and step) and step + rollout.lag not in state.batches

    async def export(self) -> None:
        """Writes the trained model to the run folder."""
        await self.trainer.begin_export()
        while await self.store.add_to_export(await self.trainer.next_export_chunk()):
            pass

    async def _begin(self, step: int, state: RolloutState, keep: int) -> None:
        """Snapshots all that the checkpoint will hold, and starts `_finish` in the background."""
        if not await self.store.begin_checkpoint(step):
            self.saved = step
            return
        await self.store.add_metrics(step, step if state.unreported is None else step - 1)
        if self.lacks_batch_ahead(step, state):
            for index, bucket in enumerate(await self.rollout.kept_buckets()):
                await self.store.add_bucket(step, index, bucket)
        indices = await self.rank_files.begin_save(step)
        best = self.best.step if self.best else None
        self._saving = asyncio.create_task(
            self._finish(step, state.snapshot(), indices, keep, best)
        )

    async def _finish(
        self, step: int, state: RolloutState, indices: list[Index], keep: int, best: int | None
    ) -> Exception | None:
        """Writes the remaining files, waits for the ranks' and commits. Returns any failure."""
        try:
            with tracer.span("save", step=step, background=True):
                await self.store.add_rollout_state(step, state)
                index = {name: slices for each in indices for name, slices in each.items()}
                await self.store.add_file(step, encode_index(index))
                await self.rank_files.finish_save(self.store.worker, step, indices)
                await self.store.commit_checkpoint(step, keep, best)
        except Exception as failure:
            log.warning("Saving step %d failed. %s", step, summary_of(failure))
            return failure
        self.saved = step
        return None

    async def _wait_for_save(self) -> None:
        """Waits for the save in progress, if there is one, and raises its failure."""
        if self._saving:
            await asyncio.wait([self._saving])  # a plain await would pass on a cancellation
        self.raise_if_save_failed()

    async def _last_step_applied(self) -> int:
        """Returns the last step that changed any weights. Raises RunError if a rank is stuck."""
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                return await self.trainer.last_step_applied()
        except TimeoutError:
            raise RunError(
                "the trainer's other ranks are waiting for the one that failed"
            ) from None
