import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

from roll.algo.advantages import compute_advantages
from roll.algo.losses import kl_penalty, ppo_loss
from roll.algo.schedules import lr_factor
from roll.config.schema import AlgoConfig, TrainerConfig
from roll.types import Episode, Picture, Slot, Task, Turn


def episode(rewards, group=0, env="e", end="terminated", next_prompt=None, prompt_length=1):
    turns = tuple(
        Turn(
            observation="",
            action="",
            reward=reward,
            keep=0,
            prompt_ids=(t,) * prompt_length,
            reply_ids=(9,),
            logprobs=(-1.0,),
            finish="stop",
            version=0,
        )
        for t, reward in enumerate(rewards)
    )
    task = Task(split="train", step=1, slot=Slot(env, group, 0), seed=0)
    return Episode(task=task, end=end, metrics={}, turns=turns, next_prompt=next_prompt)


def advantages(episodes, values=None, **algo):
    """`values` has the critic's value by prompt."""
    prompts = [filter(None, [*e.prompts(), e.next_prompt]) for e in episodes if e.in_baselines]
    by_episode = [[values[prompt] for prompt in each] for each in prompts] if values else []
    estimated = compute_advantages(episodes, AlgoConfig(**algo), by_episode)
    return [[turn.advantage for turn in each.turns] for each in estimated]


def test_grpo_divides_by_the_sample_deviation():
    result = advantages([episode([reward]) for reward in (1, 0, 0, 0)])
    assert np.concatenate(result) == approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
@pytest.mark.parametrize("scores", [[0.7] * 7, [0.1] * 3, [1e9 + 0.1] * 11, [3.0]])
def test_equal_rewards_give_exactly_zero(estimator, scores):
    assert advantages([episode([x]) for x in scores], estimator=estimator) == [[0.0]] * len(scores)


def test_an_episode_has_one_vote_however_many_turns():
    short, long = advantages([episode([1.0]), episode([0.0, 0.0, 0.0])])
    assert short == approx([0.5 / np.std([1, 0], ddof=1)], abs=1e-5)
    assert long == approx([-short[0]] * 3)


@pytest.mark.parametrize("length", [1, 50])
def test_gae_discounts_by_turn(length):
    values = {(0,) * length: 0.5, (1,) * length: 0.25}
    played = [episode([0.0, 1.0], prompt_length=length)]
    [result] = advantages(played, values, estimator="gae", gamma=0.9, lam=0.8)
    assert result == approx([0.265, 0.75])


@pytest.mark.parametrize(
    ("end", "next_prompt", "expected"), [("truncated", (7,), 0.22), ("terminated", None, -0.5)]
)
def test_gae_bootstraps_only_a_truncated_episode(end, next_prompt, expected):
    played = [episode([0.0], end=end, next_prompt=next_prompt)]
    values = {(0,): 0.5, (7,): 0.8}
    assert advantages(played, values, estimator="gae", gamma=0.9) == [approx([expected])]


def test_whitening_leaves_the_critics_targets_alone():
    algo = AlgoConfig(estimator="gae", gamma=0.9, lam=0.8, whiten=True)
    [result] = compute_advantages([episode([0.0, 1.0])], algo, [[0.5, 0.25]])
    assert [turn.value_target for turn in result.turns] == approx([0.765, 1.0])


def test_failed_episodes_are_in_no_baseline():
    played = [episode([5.0], end="error"), episode([1.0]), episode([9.0], end="timeout")]
    assert advantages(played) == [[None], [0.0], [None]]


def test_an_episode_without_a_turn_is_in_no_baseline():
    played = [episode([], end="max_context"), episode([1.0]), episode([1.0])]
    assert advantages(played) == [[], [0.0], [0.0]]


@pytest.mark.parametrize("estimator", ["reinforce", "gigpo"])
def test_an_episode_left_alone_is_not_compared_with_itself(estimator):
    assert advantages([episode([1.0, 2.0])], estimator=estimator, mean_over="group") == [[0, 0]]


def test_equal_scores_are_not_divided_by_their_deviation():
    played = [episode([reward], group=reward) for reward in (0, 0, 1, 1)]
    assert advantages(played, mean_over="batch", std_over="group") == [[-0.5]] * 2 + [[0.5]] * 2


def test_an_episode_left_alone_stays_at_zero_under_whitening():
    played = [episode([1.0]), episode([0.0, 0.0, 0.0]), episode([3.0], group=1)]
    assert advantages(played, whiten=True)[2] == [0.0]


@pytest.mark.parametrize("seed", range(20))
def test_estimators_match_their_definitions(seed):
    rng = random.Random(seed)
    gamma, lam = rng.random(), rng.random()
    values = {(t,): rng.gauss(0, 1) for t in range(6)}
    keys = [(env, group) for env in "ab" for group in range(2) for _ in range(rng.randint(2, 5))]
    rewards = [[rng.gauss(0, 3) for _ in range(rng.randint(1, 6))] for _ in keys]
    played = [episode(r, group, env) for r, (env, group) in zip(rewards, keys, strict=True)]
    got = {
        name: advantages(played, values, estimator=name, gamma=gamma, lam=lam)
        for name in ("grpo", "rloo", "reinforce", "gae")
    }
    for i, r in enumerate(rewards):
        n = len(r)
        group = [sum(other) for other, key in zip(rewards, keys, strict=True) if key == keys[i]]
        v = [values[t,] for t in range(n)] + [0]
        errors = [r[t] + gamma * v[t + 1] - v[t] for t in range(n)]
        expected = {
            "grpo": [(sum(r) - np.mean(group)) / (np.std(group, ddof=1) + 1e-6)] * n,
            "rloo": [sum(r) - (sum(group) - sum(r)) / (len(group) - 1)] * n,
            "reinforce": [sum(gamma**k * x for k, x in enumerate(r[t:])) for t in range(n)],
            "gae": [
                sum((gamma * lam) ** k * x for k, x in enumerate(errors[t:])) for t in range(n)
            ],
        }
        for name in got:
            assert got[name][i] == approx(expected[name]), name
    white = np.concatenate(advantages(played, estimator="reinforce", whiten=True))
    assert (white.mean(), white.std(ddof=1)) == approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_scores_are_normalised_among_their_peers_then_clipped_whitened_and_clipped(seed):
    rng = random.Random(seed)
    mean_over, std_over = rng.choices(["group", "env", "batch", "none"], k=2)
    estimator = rng.choice(["grpo", "reinforce"])
    played = [
        episode([rng.gauss(1, 3) for _ in range(rng.randint(1, 3))], group, env)
        for env in "ab"
        for group in (0, 0, 0, 1, 1)
    ]
    if estimator == "grpo":
        scored = [(e.task.slot, e.reward, len(e.turns)) for e in played]
    else:
        returns = [(e, e.turns[t:]) for e in played for t in range(len(e.turns))]
        scored = [(e.task.slot, sum(turn.reward for turn in rest), 1) for e, rest in returns]

    def peers(slot, scope):
        fields = {"batch": [], "env": ["env"], "group": ["env", "group"]}[scope]
        return [x for s, x, _ in scored if all(getattr(s, f) == getattr(slot, f) for f in fields)]

    expected = []
    for slot, score, turns in scored:
        score -= np.mean(peers(slot, mean_over)) if mean_over != "none" else 0
        score /= np.std(peers(slot, std_over), ddof=1) + 1e-6 if std_over != "none" else 1
        expected += [np.clip(score, -1.5, 1.5)] * turns
    expected = np.clip((expected - np.mean(expected)) / np.std(expected, ddof=1), -0.9, 0.9)
    algo = {"mean_over": mean_over, "std_over": std_over, "score_clip": 1.5, "advantage_clip": 0.9}
    result = advantages(played, estimator=estimator, whiten=True, **algo)
    assert np.concatenate(result) == approx(expected, abs=1e-4)


def test_gae_pays_a_normalised_score_at_the_end():
    played, values = [episode([3.0, 0.0]), episode([1.0])], {(0,): 0.0, (1,): 0.0}
    result = advantages(played, values, estimator="gae", mean_over="group", gamma=0.5, lam=1)
    assert result == [[0.5, 1.0], [-1.0]]


def test_the_clip_has_separate_bounds():
    logprobs = torch.tensor([2.0, 0.5, 2.0, 0.5]).log().requires_grad_()
    signs = torch.tensor([1.0, -1.0, -1.0, 1.0])
    losses, clipped = ppo_loss(logprobs, torch.zeros(4), signs, clip_low=0.1, clip_high=0.3)
    losses.sum().backward()
    assert losses.tolist() == approx([-1.3, 0.9, 2.0, -0.5])
    assert clipped.tolist() == [True, True, False, False]
    assert logprobs.grad.tolist() == approx([0, 0, 2.0, -0.5])


def test_the_kl_estimate_averages_to_the_divergence():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    assert float(p @ kl_penalty(p.log(), q.log())) == approx(float(p @ (p / q).log()))


def test_schedules():
    def rates(**settings):
        return [lr_factor(TrainerConfig(**settings), step, 4) for step in (1, 2, 3, 4)]

    assert rates() == [1, 1, 1, 1]
    assert rates(schedule="linear", warmup_steps=2) == [0.5, 1, 1, 0.5]
    assert rates(schedule="cosine") == approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)


def walk(states, rewards, **place):
    played = episode(rewards, **place)
    turns = (replace(t, observation=s) for t, s in zip(played.turns, states, strict=True))
    return replace(played, turns=tuple(turns))


def test_gigpo_by_hand():
    """Returns at a: 0.95, 0.9025 and 0.95 on the second visit, and 0. At b: 1 and 1."""
    group = [walk("ab", [0, 1]), walk("aab", [0, 0, 1]), walk("ac", [0, 0])]
    mean = (0.95 + 0.9025 + 0.95) / 4
    result = advantages(group, estimator="gigpo", std_over="none")
    assert result[0] == approx([1 / 3 + 0.95 - mean, 1 / 3])
    assert result[1] == approx([1 / 3 + 0.9025 - mean, 1 / 3 + 0.95 - mean, 1 / 3])
    assert result[2] == approx([-2 / 3 - mean, -2 / 3])
    assert advantages(group, estimator="gigpo", step_weight=0) == advantages(group)
    own = advantages(group, estimator="gigpo", std_over="none", episode_weight=0)
    assert own[2] == approx([-mean, 0])


@pytest.mark.parametrize("elsewhere", [{"group": 1}, {"env": "other"}])
def test_gigpo_keeps_one_observation_in_two_groups_apart(elsewhere):
    here = [walk("a", [1]), walk("a", [0])]
    there = [walk("a", [9], **elsewhere), walk("a", [9], **elsewhere)]
    result = advantages(here + there, estimator="gigpo", std_over="none")
    assert result == [[1.0], [-1.0], [0.0], [0.0]]


def test_gigpo_tells_states_apart_by_their_images():
    def shown(digest, reward):
        played = episode([reward])
        return replace(played, turns=(replace(played.turns[0], images=(Picture(digest, b""),)),))

    def first(*group):
        return advantages(list(group), estimator="gigpo", std_over="none")[0]

    assert first(shown("x", 1), shown("x", 0)) == [1.0]
    assert first(shown("x", 1), shown("y", 0)) == [0.5]


@pytest.mark.parametrize("seed", range(20))
def test_gigpo_follows_its_definition(seed):
    rng = random.Random(seed)
    gamma, weight = rng.random(), 2 * rng.random()
    batch = [
        walk(rng.choices("abcd", k=n), [rng.gauss(0, 1) for _ in range(n)], group=i % 2, end=end)
        for i, end in enumerate(rng.choices(["terminated", "error"], [5, 1], k=10))
        for n in [rng.randint(1, 5)]
    ]

    def score(value, values):
        return (value - np.mean(values)) / (np.std(values, ddof=1) + 1e-6) if values[1:] else 0

    def to_go(played, t):
        return sum(turn.reward * gamma**k for k, turn in enumerate(played.turns[t:]))

    result = advantages(batch, estimator="gigpo", gamma=gamma, step_weight=weight)
    for played, row in zip(batch, result, strict=True):
        peers = [e for e in batch if e.task.slot == played.task.slot and not e.failed]
        if played.failed or len(peers) < 2:
            assert not any(row)
            continue
        visits = [(x.observation, to_go(e, t)) for e in peers for t, x in enumerate(e.turns)]
        for t, turn in enumerate(played.turns):
            step = score(to_go(played, t), [g for state, g in visits if state == turn.observation])
            assert row[t] == approx(score(played.reward, [e.reward for e in peers]) + weight * step)
