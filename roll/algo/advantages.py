"""Advantages, one for each turn, in float64."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roll.config.schema import AlgoConfig
from roll.records import Episode, Ids

EPSILON = 1e-6


def grpo(scores: Sequence[float], divide: bool = True) -> np.ndarray:
    centred = _centre(scores)
    return centred / (centred.std(ddof=1) + EPSILON) if divide and len(scores) > 1 else centred


def rloo(scores: Sequence[float]) -> np.ndarray:
    """Each score less the mean of the others."""
    return _centre(scores) * len(scores) / max(1, len(scores) - 1)


def compare_turns(group: Sequence[Episode], gamma: float, divide: bool) -> list[np.ndarray]:
    """GiGPO's second term: each turn's return, against the group's turns in the same state."""
    rows = [discounted_sums([turn.reward for turn in episode.turns], gamma) for episode in group]
    states = defaultdict(list)
    for row, episode in zip(rows, group, strict=True):
        for t, turn in enumerate(episode.turns):
            states[turn.observation, turn.images].append((row, t))
    for visits in states.values():
        scores = grpo([row[t] for row, t in visits], divide)
        for (row, t), score in zip(visits, scores, strict=True):
            row[t] = score
    return rows


def gae(
    rewards: Sequence[float], values: Sequence[float], next_value: float, gamma: float, lam: float
) -> np.ndarray:
    errors = np.add(rewards, gamma * np.append(values, next_value)[1:]) - values
    return discounted_sums(errors.tolist(), gamma * lam)


def discounted_sums(terms: Sequence[float], factor: float) -> np.ndarray:
    sums, total = np.zeros(len(terms)), 0.0
    for index in reversed(range(len(terms))):
        sums[index] = total = terms[index] + factor * total
    return sums


def _centre(scores: Sequence[float]) -> np.ndarray:
    shifted = np.subtract(scores, scores[0], dtype=np.float64)  # equal scores become exactly 0
    return shifted - shifted.mean()


def critic_inputs(episodes: list[Episode]) -> list[Ids]:
    """The distinct states whose values GAE needs."""
    states = {s for e in episodes if e.trained for s in (*e.prompts(), e.next_prompt) if s}
    return sorted(states)


def estimate(
    episodes: list[Episode], algo: AlgoConfig, values: Mapping[Ids, float]
) -> list[Episode]:
    """The episodes with each turn's advantage filled in. Those not trained take no part."""
    played = {i: episode for i, episode in enumerate(episodes) if episode.trained}
    rewards = {i: [turn.reward for turn in episode.turns] for i, episode in played.items()}
    critic: dict[int, list[float]] = {}
    targets: dict[int, np.ndarray] = {}
    advantages: dict[int, np.ndarray] = {}
    alone: set[int] = set()  # with no one to be compared with, these stay at 0
    if algo.estimator == "gae":
        for i, episode in played.items():
            critic[i] = [values[prompt] for prompt in episode.prompts()]
            next_value = values[episode.next_prompt] if episode.next_prompt else 0.0
            advantages[i] = gae(rewards[i], critic[i], next_value, algo.gamma, algo.lam)
            targets[i] = advantages[i] + critic[i]
    elif algo.estimator == "reinforce":
        advantages = {i: discounted_sums(rewards[i], algo.gamma) for i in played}
    else:
        groups = defaultdict(list)
        for i, episode in played.items():
            groups[episode.task.slot[:2]].append(i)
        alone = {members[0] for members in groups.values() if len(members) == 1}
        for members in groups.values():
            advantages.update(
                zip(members, _compare([played[i] for i in members], algo), strict=True)
            )
    if algo.whiten:
        advantages |= _whiten({i: row for i, row in advantages.items() if i not in alone})

    estimated = list(episodes)
    for i, episode in played.items():
        turns = tuple(
            replace(
                turn,
                advantage=float(advantages[i][t]),
                value=critic[i][t] if critic else None,
                value_target=float(targets[i][t]) if targets else None,
            )
            for t, turn in enumerate(episode.turns)
        )
        estimated[i] = replace(episode, turns=turns)
    return estimated


def _compare(group: list[Episode], algo: AlgoConfig) -> list[np.ndarray]:
    rewards = [episode.reward for episode in group]  # one vote each, however many turns it has
    scores = rloo(rewards) if algo.estimator == "rloo" else grpo(rewards, algo.divide_by_std)
    rows = [np.full(len(episode.turns), x) for episode, x in zip(group, scores, strict=True)]
    if algo.estimator == "gigpo" and len(group) > 1:
        for row, turns in zip(
            rows, compare_turns(group, algo.gamma, algo.divide_by_std), strict=True
        ):
            row += algo.step_weight * turns
    return rows


def _whiten(advantages: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Standardises over all turns of the batch."""
    flat = [value for row in advantages.values() for value in row.tolist()]
    if not flat:
        return advantages
    ends = np.cumsum([len(row) for row in advantages.values()])
    return dict(zip(advantages, np.split(grpo(flat), ends[:-1]), strict=True))
