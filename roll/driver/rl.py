"""The training loop. `train` and `train_step` show the whole algorithm.

The driver makes every call. Trainer, samplers, env workers and store never call each other, but
weights and tokens pass between them without going through the driver.
"""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property

from roll.algo.samples import choose_probe_prompts
from roll.config.schema import Config
from roll.driver.checkpointer import Checkpointer
from roll.driver.estimator import estimate_within_deadline
from roll.driver.schedule import SCHEDULES, BatchSchedule, write_if_failed
from roll.driver.smoke_test import smoke_test
from roll.driver.store import StoreClient
from roll.errors import RunError
from roll.monitor.metrics import MetricsAggregator, staleness_metrics, timed
from roll.monitor.tracing import tracer
from roll.rollout.failures import BatchFailed
from roll.rollout.manager import RolloutManager
from roll.training.client import TrainerClient
from roll.types import Episode, Metrics, RolloutState
from roll.utils.stopping import RolloutDropped

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RLPipeline:
    config: Config
    rollout: RolloutManager
    trainer: TrainerClient
    store: StoreClient
    checkpointer: Checkpointer
    aggregator: MetricsAggregator
    reporters: list[Callable[[int, Metrics], None]]
    step: int = 0  # the last step whose update is complete
    state: RolloutState = field(default_factory=lambda: RolloutState(unreported={}))

    async def train(self) -> bool:
        """Trains until `max_steps` or a stop request. Returns whether the run is finished."""
        config = self.config
        with suppress(RolloutDropped):  # the run was asked to stop during a long rollout
            await self.start()
            while self.step < config.max_steps and not self.rollout.stop.is_asked():
                await self.train_step(self.step + 1)
                await self.evaluate_and_report()
                self.checkpointer.raise_if_save_failed()
                if self.checkpointer.is_due(self.step):
                    await self.checkpointer.start_save(self.step, self.state)
                    await self.rollout.onload()
        await self.rollout.close()
        return await self.finish()

    async def train_step(self, step: int) -> None:
        """Collects episodes, computes advantages, updates the policy and syncs the samplers."""
        metrics: Metrics = {"time/rollout": 0.0}
        with self.idle_times(metrics), timed(metrics, "step", step):
            episodes = await self.schedule.collect(step, metrics)
            await self.checkpointer.before_update()
            async with self.schedule.during_update(step, metrics):  # later batches may be played
                with timed(metrics, "train", step):
                    await self.rollout.offload()
                    episodes = await self.with_advantages(episodes)
                    await self.store.write_episodes("train", step, episodes)
                    metrics |= self.aggregator.summarise("train", episodes)
                    metrics |= await self.update(step, episodes)
                # From here on, a failure saves this step.
                del self.state.batches[step]
                self.step, self.state.unreported = step, metrics
                await self.raise_if_loss_failed()
            with timed(metrics, "sync", step):
                await self.rollout.sync_weights(version=step)
        self.schedule.after_sync(version=step)
        self.rollout.refund_one_restart()

    # The parts of a step

    @cached_property
    def schedule(self) -> BatchSchedule:
        """Decides when episodes are played. It is first used after `self.state` is restored."""
        return SCHEDULES[self.config.rollout.schedule](
            config=self.config,
            state=self.state,
            rollout=self.rollout,
            store=self.store,
            aggregator=self.aggregator,
        )

    @contextmanager
    def idle_times(self, metrics: Metrics) -> Iterator[None]:
        """Adds to `metrics` how long the trainer and the samplers had no work during the step."""
        sampler_time = self.rollout.router.sampler_time
        busy_before = sampler_time.seconds
        yield
        seconds = metrics["time/step"] - metrics["time/sync"]
        metrics["time/trainer_idle"] = max(0, seconds - metrics["time/train"])
        metrics["time/sampler_idle"] = max(0, seconds - (sampler_time.seconds - busy_before))

    async def with_advantages(self, episodes: list[Episode]) -> list[Episode]:
        values, is_stopping = await self.critic_values(episodes), self.rollout.stop.is_asked
        return await estimate_within_deadline(episodes, self.config, values, is_stopping)

    async def critic_values(self, episodes: list[Episode]) -> list[list[float]]:
        """Returns the values that `compute_advantages` takes. Only GAE has a critic."""
        if not self.config.algo.used_critic:
            return []
        scored = [episode for episode in episodes if episode.in_baselines]
        return await self.trainer.values(scored, self.state.critic, self.store.run_on)

    async def update(self, step: int, episodes: list[Episode]) -> Metrics:
        if not (trained := [episode for episode in episodes if episode.trained]):
            log.warning("Step %d has nothing to train on: %s", step, _why_no_samples(episodes))
            return {}
        if not self.state.probe_prompts:
            self.state.probe_prompts = await self.store.run_on(choose_probe_prompts, episodes)
        # The store plans the fit now, since a failure of the store after the update loses the step.
        fits_critic = self.config.algo.used_critic == "least_squares"
        to_fit = await self.trainer.plan_fit(trained, self.store.run_on) if fits_critic else []
        metrics = await self.trainer.update(
            trained, step, self.state.probe_prompts, self.store.run_on
        )
        if fits_critic:  # on the updated model's hidden states
            self.state.critic = await self.trainer.fit_critic(to_fit, self.state.critic)
        if self.config.rollout.schedule == "stream" or self.config.rollout.lag > 1:
            metrics |= staleness_metrics(episodes, version=step - 1)
            tracer.count("staleness", mean=metrics["staleness/mean"], max=metrics["staleness/max"])
        if metrics["policy/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so it was not applied", step)
        return metrics

    async def raise_if_loss_failed(self) -> None:
        """Raises RunError if the trainer skipped a minibatch because the user's loss failed."""
        if self.config.algo.has_own_loss and (error := await self.trainer.loss_error()):
            raise RunError(
                f"{error}\nStep {self.step} was finished without the failed minibatches."
            )

    async def evaluate_and_report(self) -> None:
        step, every = self.step, self.config.eval.every
        metrics = dict(self.state.unreported or {})
        if every and (step % every == 0 or step == self.config.max_steps):
            with timed(metrics, "eval", step):
                try:
                    metrics |= await self.evaluate()
                except BatchFailed as failure:
                    if step == 0:  # more likely a mistake in the config or env than an outage
                        raise
                    log.warning(
                        "Step %d has no evaluation, and training goes on. %s", step, failure
                    )
        self.report(metrics)

    async def evaluate(self) -> Metrics:
        if not (episodes := await self.play_evaluation()):
            return {}
        await self.store.write_episodes("eval", self.step, episodes)
        return self.aggregator.summarise("eval", episodes)

    async def play_evaluation(self) -> list[Episode]:
        """Plays the evaluation episodes. No sync comes meanwhile, so all have the same weights."""
        playing = self.rollout.collect("eval", self.step, self.state)
        return (await write_if_failed(playing, self.store, "eval", self.step)).episodes

    def report(self, metrics: Metrics) -> None:
        self.store.check_lock()
        for reporter in self.reporters:
            reporter(self.step, metrics)
        self.state.unreported = None

    # Starting and ending

    async def run(self) -> bool:
        """Calls `train`. Whatever error ends it, the last whole step is saved if possible."""
        try:
            return await self.trainer.watch_during(self.train())
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # the frames may hold all the memory
            await self.rollout.close()
            await self.checkpointer.save_after_failure(self.step, self.state, error)
            raise

    async def start(self) -> None:
        """Restores the last checkpoint, if any, and does what is left to do of `self.step`.

        That is the first evaluation in a new run, and whatever a stop cut off in a resumed run.
        """
        step, checkpointer = self.step, self.checkpointer
        if checkpointer.saved is not None:
            self.state = await checkpointer.restore(checkpointer.saved)
            self.aggregator.remember(self.state.unreported or {})
        await self.rollout.sync_weights(version=step)
        if self.config.debug:
            await smoke_test(self.config, self.rollout, self.trainer)
        self.schedule.after_sync(version=step)
        if self.state.unreported is None:
            return
        if checkpointer.lacks_batch_ahead(step, self.state) and step < self.config.max_steps:
            await self.rollout.sync_weights(step - 1, await checkpointer.sampler_weights(step))
            await self.schedule.collect_ahead(step, self.state.unreported)
            await self.rollout.sync_weights(step)
        await self.evaluate_and_report()

    async def finish(self) -> bool:
        """Saves the last step. If the run is finished, exports the model and returns True."""
        await self.checkpointer.save(self.step, self.state)
        if is_finished := self.step == self.config.max_steps and self.state.unreported is None:
            await self.checkpointer.export()
        return is_finished


def _why_no_samples(episodes: list[Episode]) -> str:
    if any(episode.masked for episode in episodes):
        return (
            "every usable episode is overlong, so algo.mask_overlong left it out. Raise the envs' "
            "max_new_tokens or rollout.max_context"
        )
    return (
        "each episode failed, was dropped with its group, or filled rollout.max_context with its "
        "first prompt"
    )
