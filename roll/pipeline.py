"""The driver. Every call goes outward from here; the parts never call each other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roll.algo.advantages import critic_inputs, estimate
from roll.algo.samples import first_states, to_samples
from roll.cluster.handles import Handle, call_all, together
from roll.config.schema import Config
from roll.crew import Crew
from roll.records import Episode, Split
from roll.run.metrics import Metrics, report_failures, summarise, timed
from roll.run.progress import Progress
from roll.saving import Saver
from roll.warm_up import warm_up

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Pipeline:
    config: Config
    crew: Crew
    trainers: list[Handle]
    store: Handle
    saver: Saver
    reporters: list[Callable[[int, Metrics], None]]
    check_lock: Callable[[], None]
    should_stop: Callable[[], bool] = bool
    saved: int | None = None  # the last checkpoint's step
    progress: Progress = field(default_factory=Progress)

    async def run(self) -> int:
        """Returns the last step that it trained."""
        config, step = self.config, self.saved or 0
        if self.saved is not None:
            await self.crew.make_room()
            self.progress = await self.saver.restore(step)
        await self.crew.sync(version=step)
        if config.debug:
            await warm_up(config, self.crew, self.trainers)
        if self.saved is None:
            self.report(0, await self.evaluate(0))
        while step < config.max_steps and not self.should_stop():
            step += 1
            self.report(step, await self.step(step) | await self.evaluate(step))
            if config.checkpoint.every and step % config.checkpoint.every == 0:
                await self.save(step)
        if self.saved != step:
            await self.save(step)
        if step == config.max_steps:
            await self.saver.export()
        return step

    async def only_evaluate(self) -> None:
        await self.crew.sync(version=0)
        episodes = await self.crew.collect("eval", 0, self.progress)
        self.report(0, await self.record("eval", 0, episodes))

    async def step(self, step: int) -> Metrics:
        metrics: Metrics = {"time/rollout": 0.0}
        with timed(metrics, "step", step):
            if step not in self.progress.batches:
                await self.collect(step, metrics)
            if not self.config.rollout.lag:
                await self.learn(step, metrics)
            elif self.config.takes_turns:
                await self.collect(step + 1, metrics)
                await self.learn(step, metrics)
            else:
                await together(self.collect(step + 1, metrics), self.learn(step, metrics))
            with timed(metrics, "sync", step):
                await self.crew.sync(version=step)
        return metrics

    async def collect(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "rollout", step):
            self.progress.batches[step] = await self.crew.collect("train", step, self.progress)

    async def learn(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "train", step):
            await self.crew.make_room()
            episodes = await self.estimate(self.progress.batches.pop(step))
            metrics |= await self.record("train", step, episodes)
            metrics |= await self.update(step, episodes)

    async def trainer(self, method: str, *args: Any) -> Any:
        """Every rank gets the whole call and takes its own share. They give one answer."""
        return (await call_all(self.trainers, method, *args))[0]

    async def estimate(self, episodes: list[Episode]) -> list[Episode]:
        values = {}
        if self.config.algo.estimator == "gae":
            states = critic_inputs(episodes)
            values = dict(zip(states, await self.trainer("values", states), strict=True))
        return estimate(episodes, self.config.algo, values)

    async def update(self, step: int, episodes: list[Episode]) -> Metrics:
        if not (samples := to_samples(episodes)):
            log.warning(
                "Step %d has nothing to train on: each episode failed, was dropped with its group, "
                "or filled rollout.max_context with its first prompt",
                step,
            )
            return {}
        self.progress.watched = self.progress.watched or first_states(episodes)
        metrics = await self.trainer("update", samples, step, self.progress.watched)
        if metrics["policy/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so it was not applied", step)
        return metrics

    async def save(self, step: int) -> None:
        await self.crew.make_room()
        self.check_lock()
        await self.saver.save(step, self.progress)
        self.saved = step
        if self.config.takes_turns:
            await self.crew.wake()

    async def evaluate(self, step: int) -> Metrics:
        every, metrics = self.config.eval.every, Metrics()
        if every and (step % every == 0 or step == self.config.max_steps):
            with timed(metrics, "eval", step):
                if episodes := await self.crew.collect("eval", step, self.progress):
                    metrics |= await self.record("eval", step, episodes)
        return metrics

    async def record(self, split: Split, step: int, episodes: list[Episode]) -> Metrics:
        self.check_lock()
        await self.store.call("save", split, step, episodes)
        report_failures(episodes, self.config.rollout.max_error_rate)
        return summarise(split, episodes)

    def report(self, step: int, metrics: Metrics) -> None:
        self.check_lock()
        for reporter in self.reporters:
            reporter(step, metrics)
