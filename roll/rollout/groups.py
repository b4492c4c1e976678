"""Plays and scores one group of episodes, which is the unit of work of both schedules."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product

from roll.config.schema import Config
from roll.rollout.client import EnvWorkerClient
from roll.rollout.group_scores import GroupScoring
from roll.rollout.router import Client, Router
from roll.types import Episode, GroupTask, Slot, Split, Task
from roll.utils.aio import gather_or_cancel
from roll.utils.seeds import first_training_seed


class GroupPlayer:
    """Plays the groups of one split. `on_episode` gets each episode before its group is scored."""

    def __init__(
        self,
        config: Config,
        split: Split,
        router: Router,
        env_workers: EnvWorkerClient,
        scoring: GroupScoring,
        on_episode: Callable[[Episode], None],
    ) -> None:
        self._config, self._split, self._router = config, split, router
        self._scoring, self._on_episode = scoring, on_episode
        sizes = {"train": config.rollout.group_size, "eval": config.eval.samples, "warmup": 2}
        self._members = range(sizes[split])
        # Workers are assigned to the slots of all steps, also to those that a schedule for `groups`
        # leaves out now. A slot that moved to another worker would leave its env object behind.
        slots = [Slot(*key, member) for key, member in product(self._all_groups(), self._members)]
        self._env_worker_of = env_workers.assign(slots, config)

    def groups_of(self, step: int, seeds_used: dict[str, int]) -> list[GroupTask]:
        """Returns the groups of a step's batch, and counts their training seeds in `seeds_used`."""
        if self._split != "train":  # every evaluation has the same problems
            return [GroupTask(env, group, seed=group) for env, group in self._all_groups()]
        return [
            GroupTask(name, group, self._next_seed(name, seeds_used))
            for name, env in sorted(self._config.envs.items())
            for group in range(env.groups_at(step))
        ]

    def refill_of(self, group: GroupTask, seeds_used: dict[str, int]) -> GroupTask:
        """Returns the new problem that replaces a dropped group, and counts its seed."""
        return group._replace(seed=self._next_seed(group.env, seeds_used), refill=group.refill + 1)

    async def play(
        self,
        group: GroupTask,
        step: int,
        env_states: Mapping[Slot, bytes],
        sampler: Client | None,
        is_retry: bool,
    ) -> list[Episode]:
        """Returns the group's scored episodes, marked as `dropped` if their rewards are equal.

        Only a training group is dropped, and only with `rollout.drop_uniform_groups`.
        All episodes use the same `sampler`, which then has their common prefix in its cache.
        """
        tasks = {
            slot: Task(
                split=self._split,
                step=step,
                slot=slot,
                seed=group.seed,
                refill=group.refill,
                state=env_states.get(slot),
                is_retry=is_retry,
            )
            for slot in (Slot(group.env, group.group, member) for member in self._members)
        }
        played = await gather_or_cancel(*(self._play(task, sampler) for task in tasks.values()))
        episodes = await self._scoring.score(played)
        # Demonstrations are never dropped: an expert earns the same reward in every episode.
        may_drop = self._config.rollout.drop_uniform_groups and self._config.sampler.has_weights
        is_uniform = len({episode.reward for episode in episodes if episode.trained}) < 2
        dropped = may_drop and is_uniform and self._split == "train"
        # Env workers return a task without the env state that it began in.
        return [replace(e, task=tasks[e.task.slot], dropped=dropped) for e in episodes]

    async def _play(self, task: Task, sampler: Client | None) -> Episode:
        episode = await self._router.play(task, self._env_worker_of[task.slot], sampler)
        self._on_episode(episode)
        return episode

    def _next_seed(self, env: str, seeds_used: dict[str, int]) -> int:
        seeds_used[env] = seeds_used.get(env, 0) + 1
        return first_training_seed(self._config.seed) + seeds_used[env] - 1

    def _all_groups(self) -> list[tuple[str, int]]:
        """Returns, in order, every group that this split has in any step."""
        groups = []
        for name, env in sorted(self._config.envs.items()):
            counts = {"train": env.max_groups, "eval": env.eval_episodes}
            groups += [(name, n) for n in range(counts.get(self._split, min(1, env.max_groups)))]
        return groups


def take_env_states(episodes: list[Episode], env_states: dict[Slot, bytes]) -> list[Episode]:
    """Moves the state in which each env ended into `env_states`, and returns the bare episodes."""
    env_states |= {episode.task.slot: episode.state for episode in episodes if episode.state}
    return [replace(episode, state=None) if episode.state else episode for episode in episodes]


def in_batch_order(episodes: list[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: (episode.task.slot, episode.task.refill))
