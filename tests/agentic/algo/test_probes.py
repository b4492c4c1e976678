"""Trains on envs so simple that every true value and advantage is known."""

from collections import defaultdict
from statistics import fmean

import pytest
from tiny import read_metrics

import roll

GAMMA = 0.8


@pytest.fixture
def probe(train, student):
    def run(estimator, paths, needs=None, steps=1, lr=0.003, **algo):
        env = {"type": "faulty_envs:Probe", "args": {"paths": paths, "needs": needs}, "groups": 2}
        return train(
            env | {"max_new_tokens": 1, "manager": "step", "history": 0, "isolation": "inline"},
            student,
            max_steps=steps,
            debug=False,
            eval={"every": 0},
            rollout={"group_size": 16, "temperature": 1.0},
            algo={"estimator": estimator, "gamma": GAMMA, **algo},
            trainer={"lr": lr, "value_lr": 0.01, "schedule": "linear"},
        )

    return run


def means(run, step, field):
    """By observation."""
    seen = defaultdict(list)
    for episode in roll.read_episodes(run, step):
        for turn in episode["turns"]:
            seen[turn["observation"]].append(turn[field])
    return {observation: fmean(values) for observation, values in seen.items()}


@pytest.mark.parametrize(
    ("paths", "values"),
    [
        ({"a": 0.7}, {"a": 0.7}),
        ({"a": 1.0, "b": -0.5}, {"a": 1.0, "b": -0.5}),
        ({"a b which": 1.0}, {"a": GAMMA**2, "b": GAMMA, "which": 1.0}),
    ],
    ids=["constant", "by observation", "delayed"],
)
@pytest.mark.ci_cases("delayed")
def test_the_critic_converges(probe, paths, values):
    run = probe("gae", paths, steps=80, lam=0.5)
    assert means(run, 80, "value") == pytest.approx(values, abs=0.03)
    assert means(run, 80, "advantage") == pytest.approx(dict.fromkeys(values, 0), abs=0.03)
    probe_prompts = [
        x for name, x in read_metrics(run)[-1].items() if "critic/first_state/" in name
    ]
    first = sorted(values[path.split()[0]] for path in paths)
    assert sorted(probe_prompts) == pytest.approx(first, abs=0.03)


@pytest.mark.parametrize("lam", [1.0, 0.5])
def test_the_least_squares_critic_is_right_within_a_few_steps(probe, lam):
    """The entropy bonus keeps moving the hidden states that the critic reads."""
    paths, values = {"a which": 1.0, "b": -0.5}, {"a": GAMMA, "which": 1.0, "b": -0.5}
    run = probe("gae", paths, steps=8, lam=lam, critic="least_squares", entropy_coef=0.1)
    assert set(means(run, 1, "value").values()) == {0}
    assert means(run, 8, "value") == pytest.approx(values, abs=0.05)
    assert read_metrics(run)[-1]["critic/explained_variance"] > 0.99


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gigpo"])
@pytest.mark.parametrize("paths", [{"a": 0.7}, {"a": 1.0, "b": -0.5}, {"a b which": 1.0}])
def test_a_reward_that_no_reply_changes_gives_no_advantage(probe, estimator, paths):
    assert set(means(probe(estimator, paths), 1, "advantage").values()) == {0}


def test_reinforce_gives_each_turn_its_discounted_return(probe):
    advantages = means(probe("reinforce", {"a which": 1.0, "b": -0.5}), 1, "advantage")
    assert advantages == pytest.approx({"a": GAMMA, "which": 1.0, "b": -0.5})


@pytest.mark.parametrize("estimator", ["gae", "grpo", "rloo", "reinforce", "gigpo"])
def test_a_delayed_reward_reaches_the_reply_that_earned_it(probe, estimator):
    run = probe(estimator, {"which b": 1.0}, needs="a", steps=40)
    _, first, *_, last = read_metrics(run)
    assert first["train/reward"] < 0.5 and last["train/reward"] > 0.9
