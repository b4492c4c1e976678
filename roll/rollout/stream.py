"""Plays the groups of several steps at once, for `rollout.schedule: stream`.

Each group belongs to one step from the start, and is never dropped for being late. Step `n` trains
the weights of version `n - 1`, and its groups start once the samplers have version `n - 1 - lag`.
No token can therefore be more than `rollout.lag` versions old.

`RolloutState` changes only when a step starts or a group ends, so a checkpoint may be taken at any
time. After a resume, the groups in `RolloutState.unfinished` are played from their start.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from roll.config.schema import Config
from roll.monitor.tracing import tracer
from roll.rollout.failures import (
    check_error_rate,
    log_failures,
    log_retry,
    reason_to_retry,
    retry_wait,
    too_many_failures,
)
from roll.rollout.groups import GroupPlayer, in_batch_order, take_env_states
from roll.rollout.router import Client
from roll.types import Episode, GroupTask, Metrics, RolloutState
from roll.utils.aio import gather_or_cancel
from roll.utils.stopping import RolloutDropped, StopRequest

GroupKey = tuple[str, int]


@dataclass
class _Step:
    """A step whose groups are playing."""

    number: int
    # By group: resolved when that group of the previous step has ended, which frees its envs. None
    # if this process has started no such group.
    envs_free_before: dict[GroupKey, asyncio.Future[None] | None]
    envs_free_after: dict[GroupKey, asyncio.Future[None]]  # resolved when this step's group ends
    # Groups with too many failed episodes. They stay in `RolloutState.unfinished` for now.
    failed_groups: dict[GroupTask, list[Episode]] = field(default_factory=dict)
    unlogged: list[Episode] = field(default_factory=list)  # accepted since the last log_failures
    is_awaited: asyncio.Event = field(default_factory=asyncio.Event)  # the trainer needs the step
    retries: int = 0


@dataclass(kw_only=True)
class StreamScheduler:
    """Plays the groups of up to `rollout.lag + 1` steps, and records them in `state`."""

    config: Config
    state: RolloutState
    player: GroupPlayer
    samplers: Iterator[Client]  # endless; each group takes the next one
    stop: StopRequest
    _steps: dict[int, tuple[_Step, asyncio.Task[None]]] = field(default_factory=dict)
    # By group: resolved when the group of the latest step has ended, and its envs are free.
    _envs_free: dict[GroupKey, asyncio.Future[None]] = field(default_factory=dict)
    # By env name: resolved once an episode has shown that the env keeps no state.
    _is_stateless: dict[str, asyncio.Future[None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._is_stateless = {name: asyncio.Future() for name in self.config.envs}

    def start_steps(self, version: int) -> None:
        """Starts the steps up to `version + 1 + lag`. Called once the samplers have `version`."""
        state, last = self.state, min(version + 1 + self.config.rollout.lag, self.config.max_steps)
        for step in range(version + 1, last + 1):
            if step not in state.batches:
                groups = self.player.groups_of(step, state.tasks)
                state.batches[step] = []
                state.unfinished[step] = {group.group_key: group for group in groups}
            if step in state.unfinished and step not in self._steps:
                self._start_step(step)
        self._trace_queue()

    async def wait_for(self, step: int) -> list[Episode]:
        """Waits for the step's last group. Returns the step's batch, or raises BatchFailed."""
        progress, playing = self._steps[step]
        progress.is_awaited.set()
        await playing
        del self._steps[step]
        return in_batch_order(self.state.batches[step])

    def queue_metrics(self) -> Metrics:
        """Returns how many groups wait for the trainer, and how many have yet to end."""
        size, state = self.config.rollout.group_size, self.state
        return {
            "queue/finished_groups": sum(map(len, state.batches.values())) // size,
            "queue/unfinished_groups": sum(map(len, state.unfinished.values())),
        }

    async def close(self) -> None:
        """Abandons the unfinished groups. They stay in `state.unfinished`."""
        tasks = [playing for _, playing in self._steps.values()]
        for playing in tasks:
            playing.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start_step(self, number: int) -> None:
        keys = self.state.unfinished[number]
        before = {key: self._envs_free.get(key) for key in keys}
        step = _Step(number, before, {key: asyncio.Future() for key in keys})
        self._envs_free |= step.envs_free_after

        async def play() -> None:
            await self.stop.within_grace(self._play_step(step))

        self._steps[number] = step, asyncio.create_task(play())

    async def _play_step(self, step: _Step) -> None:
        """Plays the step's unfinished groups, or raises BatchFailed."""
        while unfinished := list(self.state.unfinished[step.number].values()):
            await gather_or_cancel(*(self._play_group(step, group) for group in unfinished))
            await self._retry_failed_groups(step)
            # If the run stops here, the resumed run plays the failed groups again, from the same
            # env states. Otherwise they are accepted, and their refills are played next.
            if step.failed_groups:
                check_error_rate(self._episodes_so_far(step), self.config.rollout)
            while step.failed_groups:
                self._accept(step, *step.failed_groups.popitem())

    async def _play_group(
        self, step: _Step, group: GroupTask | None, is_retry: bool = False
    ) -> None:
        """Plays the group and its refills, until one of them is usable or has failed."""
        while group:
            # An env with state has one object for each slot, so that the state has one history.
            if envs_free := step.envs_free_before[group.group_key]:
                either = [envs_free, self._is_stateless[group.env]]
                if not any(future.done() for future in either):
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            states, sampler = self.state.states, next(self.samplers)
            episodes = await self.player.play(group, step.number, states, sampler, is_retry)
            if self.stop.is_overdue():  # the stop may have cut its env calls off
                raise RolloutDropped
            if too_many_failures(episodes, self.config.rollout.max_error_rate):
                step.failed_groups[group] = episodes
                return
            step.unlogged += episodes
            group, is_retry = self._accept(step, group, episodes), False

    async def _retry_failed_groups(self, step: _Step) -> None:
        """Plays the failed groups again, for as long as a `batch` run would.

        A retry waits until the trainer needs the step. Otherwise an outage would use up the retries
        of `lag + 1` steps at once.
        """
        rollout, clock = self.config.rollout, asyncio.get_running_loop().time
        while True:
            failed = [episode for group in step.failed_groups.values() for episode in group]
            log_failures(in_batch_order(step.unlogged + failed))
            step.unlogged, episodes = [], self._episodes_so_far(step)
            reason = failed and reason_to_retry(episodes, episodes, rollout)
            if not reason or step.retries == rollout.retries:
                return
            step.retries += 1
            retry_at = clock() + retry_wait(rollout, step.retries)
            await step.is_awaited.wait()
            groups, step.failed_groups = step.failed_groups, {}
            wait = max(0, round(retry_at - clock(), 1))
            what = f"{len(groups)} groups of the train batch of step {step.number}"
            log_retry(reason, what, wait, step.retries, rollout)
            await self.stop.sleep(wait)
            await gather_or_cancel(*(self._play_group(step, group, True) for group in groups))

    def _episodes_so_far(self, step: _Step) -> list[Episode]:
        failed = [episode for group in step.failed_groups.values() for episode in group]
        return in_batch_order(self.state.batches[step.number] + failed)

    def _accept(self, step: _Step, group: GroupTask, episodes: list[Episode]) -> GroupTask | None:
        """Records the group's episodes and env states, in one move that no checkpoint can split.

        Returns the group's refill, if it needs one.
        """
        state, is_stateless = self.state, self._is_stateless[group.env]
        if not is_stateless.done() and any(not (e.failed or e.state) for e in episodes):
            is_stateless.set_result(None)
        state.batches[step.number] += take_env_states(episodes, state.states)
        unfinished, key = state.unfinished[step.number], group.group_key
        if episodes[0].dropped and group.refill < self.config.rollout.refill_rounds:
            unfinished[key] = self.player.refill_of(group, state.tasks)
        else:
            del unfinished[key]
            step.envs_free_after[key].set_result(None)
        self._trace_queue()
        return unfinished.get(key)

    def _trace_queue(self) -> None:
        if tracer.enabled:
            groups = self.queue_metrics()
            tracer.count("queue", **{name.removeprefix("queue/"): n for name, n in groups.items()})
