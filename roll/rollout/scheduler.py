"""Plays one whole batch at a time: for `rollout.schedule: batch`, and for every evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from roll.config.schema import Config
from roll.rollout.failures import (
    check_error_rate,
    log_failures,
    log_retry,
    reason_to_retry,
    retry_wait,
)
from roll.rollout.groups import GroupPlayer, in_batch_order, take_env_states
from roll.rollout.router import Client
from roll.types import Episode, GroupTask, RolloutState, Slot, Split
from roll.utils.aio import gather_or_cancel
from roll.utils.stopping import StopRequest


class RolloutBatch(NamedTuple):
    """A batch's episodes, and the values that `RolloutState` takes if the batch is accepted."""

    episodes: list[Episode]
    tasks: dict[str, int]
    states: dict[Slot, bytes]


@dataclass(kw_only=True)
class BatchScheduler:
    """Plays the batch of one step. Retries failed groups, and replaces dropped groups."""

    config: Config
    split: Split
    step: int
    player: GroupPlayer
    samplers: list[Client]
    stop: StopRequest
    retries: int = 0  # how many of `rollout.retries` the batch has used
    _sampler_of: dict[tuple[str, int], Client] = field(default_factory=dict)

    async def collect(self, state: RolloutState) -> RolloutBatch:
        """Returns the batch, or raises BatchFailed. `state` is left unchanged."""
        seeds_used, env_states = dict(state.tasks), dict(state.states) if self._trains else {}
        groups = self.player.groups_of(self.step, seeds_used)
        for index, group in enumerate(groups if self.samplers else []):
            self._sampler_of[group.group_key] = self.samplers[index % len(self.samplers)]
        episodes: list[Episode] = []
        while groups:
            played = await self._play_round(groups, env_states, episodes)
            episodes += take_env_states(played, env_states)
            dropped = {episode.task.slot.group_key for episode in played if episode.dropped}
            groups = [
                self.player.refill_of(group, seeds_used)
                for group in groups
                if group.group_key in dropped and group.refill < self.config.rollout.refill_rounds
            ]
        episodes = in_batch_order(episodes)
        if self.split != "warmup":
            check_error_rate(episodes, self.config.rollout)
        return RolloutBatch(episodes, seeds_used, dict(sorted(env_states.items())))

    def sampler_of(self, episode: Episode) -> Client:
        return self._sampler_of[episode.task.slot.group_key]

    @property
    def _trains(self) -> bool:
        return self.split == "train"

    async def _play_round(
        self, groups: list[GroupTask], env_states: Mapping[Slot, bytes], earlier: list[Episode]
    ) -> list[Episode]:
        """Plays the groups together. While too many episodes fail, plays their groups again."""
        rollout, by_group = self.config.rollout, dict[GroupTask, list[Episode]]()
        while True:
            results = await gather_or_cancel(
                *(self._play(group, env_states, is_retry=group in by_group) for group in groups)
            )
            by_group |= zip(groups, results, strict=True)
            log_failures(in_batch_order([episode for group in results for episode in group]))
            played = [episode for group in by_group.values() for episode in group]
            failure = reason_to_retry(earlier + played, played, rollout)
            if not failure or self.retries == rollout.retries or self.split == "warmup":
                return played
            groups = [group for group, each in by_group.items() if any(e.failed for e in each)]
            self.retries += 1
            wait = retry_wait(rollout, self.retries)
            what = f"{len(groups)} groups of the {self.split} batch of step {self.step}"
            log_retry(failure, what, wait, self.retries, rollout)
            await self.stop.sleep(wait)

    async def _play(
        self, group: GroupTask, env_states: Mapping[Slot, bytes], is_retry: bool
    ) -> list[Episode]:
        sampler = self._sampler_of.get(group.group_key)
        return await self.player.play(group, self.step, env_states, sampler, is_retry)
