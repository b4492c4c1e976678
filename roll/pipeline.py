"""The driver. Every call goes outward from here; the parts never call each other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roll.algo.advantages import critic_inputs, estimate
from roll.algo.samples import to_samples
from roll.cluster.handles import Handle, call_all, together
from roll.config.schema import Config
from roll.crew import Crew
from roll.errors import RunError
from roll.records import Episode, Split
from roll.run.metrics import Metrics, report_failures, summarise, timed
from roll.run.progress import Progress
from roll.saving import Saver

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
            await self.warm_up()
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
        with timed(metrics, "step"):
            if step not in self.progress.batches:
                await self.collect(step, metrics)
            if not self.config.rollout.lag:
                await self.learn(step, metrics)
            elif self.config.takes_turns:
                await self.collect(step + 1, metrics)
                await self.learn(step, metrics)
            else:
                await together(self.collect(step + 1, metrics), self.learn(step, metrics))
            with timed(metrics, "sync"):
                await self.crew.sync(version=step)
        return metrics

    async def collect(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "rollout"):
            self.progress.batches[step] = await self.crew.collect("train", step, self.progress)

    async def learn(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "train"):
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
        metrics = await self.trainer("update", samples, step)
        if metrics["policy/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so it was not applied", step)
        gap, mean = (metrics.get(f"policy/logprob_gap{kind}", 0.0) for kind in ("", "_mean"))
        if not self.is_rounding(gap, mean):
            log.warning("Step %d: the sampler's and trainer's log-probs differ by %.3g", step, gap)
        return metrics

    async def save(self, step: int) -> None:
        await self.crew.make_room()
        self.check_lock()
        await self.saver.save(step, self.progress)
        self.saved = step
        if self.config.takes_turns:
            await self.crew.sync(version=step)

    async def evaluate(self, step: int) -> Metrics:
        every, metrics = self.config.eval.every, Metrics()
        if every and (step % every == 0 or step == self.config.max_steps):
            with timed(metrics, "eval"):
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

    async def warm_up(self) -> None:
        """Makes a model family that our caching or packing gets wrong fail now, and loudly."""
        episodes = await self.crew.collect("warmup", 0, self.progress)
        report_failures(episodes, max_error_rate=1)
        if not (samples := to_samples(episodes)):
            log.warning("The warm-up got no episode, so it has checked nothing")
            return
        few = samples[:: len(samples) // 4 + 1]  # each costs a whole forward pass
        for part, (gap, mean) in (await self.trainer("rehearse", few)).items():
            log.debug("Warm-up: the %s's log-probs are within %.1e of transformers'", part, gap)
            if not self.is_rounding(gap, mean):
                raise RunError(
                    f"The {part}'s log-probs differ from the model's own forward pass by "
                    f"{gap:.3g}, so this model's architecture isn't supported."
                )

    def is_rounding(self, largest: float, mean: float) -> bool:
        """Whether differences in log-probs are far below what a wrong mask or position gives."""
        if self.config.model.dtype == "bfloat16":  # one token among many may be far off by chance
            return mean * min(1, self.config.rollout.temperature) < 0.3
        return largest < 0.01
