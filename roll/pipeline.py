"""The driver. Every call goes outward from here; the parts never call each other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from roll.algo.advantages import critic_inputs, estimate
from roll.algo.samples import to_samples
from roll.cluster.handles import Handle, call_all, together
from roll.config.schema import Config
from roll.errors import RunError
from roll.records import Episode, Split
from roll.rollout.collector import Collector
from roll.run.metrics import Metrics, report_failures, summarise, timed

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Pipeline:
    config: Config
    collector: Collector
    samplers: list[Handle]
    trainers: list[Handle]
    store: Handle
    reporters: list[Callable[[int, Metrics], None]]
    batches: dict[int, list[Episode]] = field(default_factory=dict)  # collected, not yet trained

    async def run(self) -> None:
        await self.sync(version=0)
        if self.config.debug:
            await self.warm_up()
        self.report(0, await self.evaluate(0))
        for step in range(1, self.config.max_steps + 1):
            self.report(step, await self.step(step) | await self.evaluate(step))
        await self.export()

    async def only_evaluate(self) -> None:
        await call_all(self.samplers, "use_own_weights")
        self.report(0, await self.record("eval", 0, await self.collector.collect("eval", 0)))

    async def step(self, step: int) -> Metrics:
        metrics: Metrics = {"time/rollout": 0.0}
        with timed(metrics, "step"):
            if step not in self.batches:
                await self.collect(step, metrics)
            if not self.config.rollout.lag or step == self.config.max_steps:
                await self.learn(step, metrics)
            elif self.config.takes_turns:
                await self.collect(step + 1, metrics)
                await self.learn(step, metrics)
            else:
                await together(self.collect(step + 1, metrics), self.learn(step, metrics))
            with timed(metrics, "sync"):
                await self.sync(version=step)
        return metrics

    async def collect(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "rollout"):
            self.batches[step] = await self.collector.collect("train", step)

    async def learn(self, step: int, metrics: Metrics) -> None:
        with timed(metrics, "train"):
            if self.config.takes_turns:
                await call_all(self.samplers, "sleep")  # the next sync wakes them
            episodes = await self.estimate(self.batches.pop(step))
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

    async def sync(self, version: int) -> None:
        """A transaction: a sampler serves nothing until it has every tensor of the version."""
        await call_all(self.samplers, "begin_weights")
        for index in range(await self.trainer("count_buckets")):
            first, *others = self.trainers  # the others only lend their shards
            bucket = await first.hold("bucket", index)
            await together(
                call_all(others, "bucket", index), call_all(self.samplers, "load_weights", bucket)
            )
        await call_all(self.samplers, "commit_weights", version)

    async def export(self) -> None:
        """The first rank may share no disk with the run folder, so its files come by call."""
        await self.trainer("export")
        while await self.store.call("add_to_export", await self.trainers[0].hold("next_chunk")):
            pass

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
