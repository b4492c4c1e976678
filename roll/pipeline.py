"""The driver. Every call goes outward from here; the parts never call each other."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roll.algo.advantages import critic_inputs, estimate
from roll.algo.samples import to_samples
from roll.cluster.handles import Handle
from roll.config.schema import Config
from roll.errors import RunError
from roll.records import Episode, Split
from roll.rollout.collector import Collector
from roll.run.metrics import Metrics, report_failures, summarise, timed

log = logging.getLogger(__name__)

# Far above float32's rounding, and far below what a wrong mask or position gives.
_LARGEST_GAP = 0.01


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    config: Config
    collector: Collector
    samplers: list[Handle]
    trainer: Handle
    store: Handle
    reporters: list[Callable[[int, Metrics], None]]

    async def run(self, model_dir: Path) -> None:
        await self.sync(version=0)
        if self.config.debug:
            await self.warm_up()
        self.report(0, await self.evaluate(0))
        for step in range(1, self.config.max_steps + 1):
            self.report(step, await self.step(step) | await self.evaluate(step))
        await self.trainer.call("export", model_dir)

    async def step(self, step: int) -> Metrics:
        metrics: Metrics = {}
        with timed(metrics, "step"):
            with timed(metrics, "rollout"):
                episodes = await self.collector.collect("train", step)
            with timed(metrics, "train"):
                episodes = await self.estimate(episodes)
                metrics |= await self.record("train", step, episodes)
                metrics |= await self.update(step, episodes)
            with timed(metrics, "sync"):
                await self.sync(version=step)
        return metrics

    async def estimate(self, episodes: list[Episode]) -> list[Episode]:
        values = {}
        if self.config.algo.estimator == "gae":
            states = critic_inputs(episodes)
            values = dict(zip(states, await self.trainer.call("values", states), strict=True))
        return estimate(episodes, self.config.algo, values)

    async def update(self, step: int, episodes: list[Episode]) -> Metrics:
        if not (samples := to_samples(episodes)):
            log.warning(
                "Step %d has nothing to train on: each episode failed, or its first prompt "
                "filled rollout.max_context",
                step,
            )
            return {}
        metrics = await self.trainer.call("update", samples, step)
        if metrics["policy/skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so it was not applied", step)
        if (gap := metrics["policy/logprob_gap"]) > _LARGEST_GAP:
            log.warning("Step %d: the sampler's and trainer's log-probs differ by %.3g", step, gap)
        return metrics

    async def sync(self, version: int) -> None:
        """A transaction: a sampler serves nothing until it has every tensor of the version."""
        for names in await self.trainer.call("weight_buckets"):
            bucket = await self.trainer.hold("weights", names)
            await asyncio.gather(*(s.call("load_weights", bucket) for s in self.samplers))
        await asyncio.gather(*(s.call("commit_weights", version) for s in self.samplers))

    async def evaluate(self, step: int) -> Metrics:
        every, metrics = self.config.eval.every, Metrics()
        if every and (step % every == 0 or step == self.config.max_steps):
            with timed(metrics, "eval"):
                if episodes := await self.collector.collect("eval", step):
                    metrics |= await self.record("eval", step, episodes)
        return metrics

    async def record(self, split: Split, step: int, episodes: list[Episode]) -> Metrics:
        await self.store.call("save", split, step, episodes)
        report_failures(episodes, self.config.rollout.max_error_rate)
        return summarise(split, episodes)

    def report(self, step: int, metrics: Metrics) -> None:
        for reporter in self.reporters:
            reporter(step, metrics)

    async def warm_up(self) -> None:
        """Makes a model family that our caching or packing gets wrong fail now, and loudly."""
        episodes = await self.collector.collect("warmup", 0)
        report_failures(episodes, max_error_rate=1)
        if not (samples := to_samples(episodes)):
            log.warning("The warm-up got no episode, so it has checked nothing")
            return
        few = samples[:: len(samples) // 4 + 1]  # each costs a whole forward pass
        for part, gap in (await self.trainer.call("rehearse", few)).items():
            log.debug("Warm-up: the %s's log-probs are within %.1e of transformers'", part, gap)
            if not gap < _LARGEST_GAP:
                raise RunError(
                    f"The {part}'s log-probs differ from the model's own forward pass by "
                    f"{gap:.3g}, so this model's architecture isn't supported."
                )
