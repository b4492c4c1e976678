"""Plays a batch from the driver, carrying token ids between env workers and samplers."""

import asyncio
from collections.abc import Iterable
from itertools import count
from typing import Any, TypeVar

from roll.cluster.handles import Handle
from roll.config.schema import Config
from roll.records import Episode, Reply, Request, Slot, Split, Task
from roll.seeds import first_training_seed

T = TypeVar("T")


class Collector:
    def __init__(self, config: Config, env_workers: list[Handle], samplers: list[Handle]) -> None:
        self._config, self._env_workers, self._samplers = config, env_workers, samplers
        self._seeds = {name: count(first_training_seed(config.seed)) for name in config.envs}

    async def collect(self, split: Split, step: int) -> list[Episode]:
        """Plays in lockstep: every live episode asks before any is answered, so timing is moot."""
        tasks = {task.slot: task for task in self._tasks(split, step)}
        # A slot keeps its worker, which holds its env. A group keeps the sampler with its prefix.
        worker_of = _deal(tasks, len(self._env_workers))
        groups = _deal((slot[:2] for slot in tasks), len(self._samplers))
        sampler_of = {slot: groups[slot[:2]] for slot in tasks}

        await asyncio.gather(*(sampler.call("clear_cache") for sampler in self._samplers))
        reports = await _scatter(self._env_workers, "start", tasks, worker_of)
        episodes: list[Episode] = []
        while True:
            episodes += [episode for report in reports for episode in report.finished]
            requests: dict[Slot, Request] = {}
            for report in reports:
                requests |= report.requests
            if not requests:
                return sorted(episodes, key=lambda episode: episode.task.slot)
            replies: dict[Slot, Reply] = {}
            for answers in await _scatter(self._samplers, "generate", requests, sampler_of):
                replies |= answers
            reports = await _scatter(self._env_workers, "advance", replies, worker_of)

    def _tasks(self, split: Split, step: int) -> Iterable[Task]:
        for name, env in sorted(self._config.envs.items()):
            if split == "train":
                seeds = [next(self._seeds[name]) for _ in range(env.groups)]
                members = self._config.rollout.group_size
            elif split == "eval":
                seeds, members = list(range(env.eval_episodes)), 1
            else:
                seeds, members = [0] if env.groups else [], 2
            for group, seed in enumerate(seeds):
                for member in range(members):
                    yield Task(split=split, step=step, slot=Slot(name, group, member), seed=seed)


def _deal(keys: Iterable[T], hands: int) -> dict[T, int]:
    return {key: index % hands for index, key in enumerate(dict.fromkeys(keys))}


async def _scatter(
    handles: list[Handle], method: str, items: dict[Slot, Any], owner: dict[Slot, int]
) -> list[Any]:
    """Calls each handle once, with its own items in slot order."""
    shares: dict[int, dict[Slot, Any]] = {}
    for slot in sorted(items):
        shares.setdefault(owner[slot], {})[slot] = items[slot]
    return await asyncio.gather(*(handles[i].call(method, share) for i, share in shares.items()))
