"""Splits the critic's forward pass among the ranks, in time and space linear in distinct tokens.

GAE needs the value of each turn's prompt. An episode's prompts are prefixes of a few sequences,
usually of one. So a prompt is given here as a sequence's index and a length, and is never copied.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from roll.algo.samples import critic_sequences
from roll.model.packing import partition_sorted
from roll.types import Episode, Ids, common_prefix


class Prompt(NamedTuple):
    sequence: int  # the index of a sequence that begins with this prompt
    length: int
    shared: int  # how many of its tokens the model also computes for the prompt before it


@dataclass(frozen=True, kw_only=True)
class CriticBatch:
    """One rank's share of the distinct prompts, in the order of their tokens."""

    prompts: list[Prompt]
    sequences: dict[int, Ids] = field(default_factory=dict)  # by index
    # Episodes that stand in for `sequences`, by the index of their first sequence.
    episodes: dict[int, Episode] = field(default_factory=dict)

    def load_sequences(self) -> dict[int, Ids]:
        return self.sequences | {
            index: ids
            for first, episode in self.episodes.items()
            for index, (ids, _) in enumerate(critic_sequences(episode), first)
        }

    def by_tree(self, limit: int) -> Iterator[list[Prompt]]:
        """Yields the prompts of each prefix tree, divided as `make_packs` would divide them."""
        members: list[Prompt] = []
        size = 0
        for prompt in self.prompts:
            size += prompt.length - (prompt.shared if members else 0)
            if members and size > max(limit, prompt.length):
                yield members
                members, size = [], prompt.length
            members.append(prompt)
        if members:
            yield members


class CriticPlan(NamedTuple):
    shares: list[list[Prompt]]  # by rank
    first_sequences: list[int]  # by episode: the index of its first sequence
    # By episode: where the values of its prompts are among all ranks' values, joined in rank order.
    value_numbers: list[list[int]]


def plan_values(episodes: list[Episode], ranks: int, share_prefixes: bool) -> CriticPlan:
    """Returns which rank computes which prompt. Fetches one episode at a time, and keeps ids."""
    sequences: list[tuple[Sequence[int], list[int]]] = []
    bounds = [0]
    for episode in episodes:
        sequences += [(array("q", ids), lengths) for ids, lengths in critic_sequences(episode)]
        bounds.append(len(sequences))
    shares, numbers = split_prompts(sequences, ranks, share_prefixes)
    by_episode = [[n for each in numbers[a:b] for n in each] for a, b in pairwise(bounds)]
    return CriticPlan(shares, bounds[:-1], by_episode)


def mean_targets(plan: CriticPlan, episodes: list[Episode]) -> list[list[tuple[float, int]]]:
    """Returns, by rank and prompt, the mean value target of the prompt's turns and their number."""
    by_prompt: list[list[float]] = [[] for share in plan.shares for _ in share]
    for episode, numbers in zip(episodes, plan.value_numbers, strict=True):
        for turn, number in zip(episode.turns, numbers, strict=False):  # `next_prompt` has no turn
            assert turn.value_target is not None
            by_prompt[number].append(turn.value_target)
    means = ((sum(targets) / max(1, len(targets)), len(targets)) for targets in by_prompt)
    return [list(islice(means, len(share))) for share in plan.shares]


def split_prompts(
    sequences: Sequence[tuple[Sequence[int], list[int]]], ranks: int, share_prefixes: bool
) -> tuple[list[list[Prompt]], list[list[int]]]:
    """Returns each rank's prompts, and for each sequence its prompts' numbers in the joined shares.

    Args:
        sequences: Token ids, each with the lengths of the prompts that are its prefixes.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index][0])  # type: ignore[arg-type, return-value]
    common = [0] + [common_prefix(sequences[a][0], sequences[b][0]) for a, b in pairwise(order)]
    # A prompt's key is the first place in `order` whose sequence begins with it, and its length.
    # Equal prompts then have equal keys, and the keys sort as the prompts' tokens would.
    keys: dict[int, list[tuple[int, int]]] = {}
    path: list[tuple[int, int]] = []  # each place that added tokens to this sequence, after depth
    for place, index in enumerate(order):
        del path[bisect_left(path, (common[place],)) :]
        path.append((common[place], place))
        keys[index] = [(path[bisect_left(path, (n,)) - 1][1], n) for n in sequences[index][1]]

    distinct = sorted({key for each in keys.values() for key in each})
    prompts = []
    for (last_place, last_length), (place, length) in pairwise([(0, 0), *distinct]):
        # Without a prefix tree, only the prompts of one sequence share their tokens, in one row.
        is_shared = share_prefixes or place == last_place
        shared = min(last_length, length, *common[last_place + 1 : place + 1]) if is_shared else 0
        prompts.append(Prompt(order[place], length, shared))
    slices = partition_sorted([p.length for p in prompts], [p.shared for p in prompts], ranks)
    number_of = {key: number for number, key in enumerate(distinct)}
    numbers = [[number_of[key] for key in keys[index]] for index in range(len(sequences))]
    return [[prompts[number] for number in each] for each in slices], numbers
