import gymnasium
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import roll
from roll.envs.frozen_lake import MOVES


@pytest.mark.parametrize("slippery", [True, False])
@pytest.mark.parametrize("kind", ["standard", "random"])
def test_it_follows_gymnasium(kind, slippery):
    ours = roll.make_env("frozen_lake", map=kind, is_slippery=slippery)
    for seed in range(30):
        rows = generate_random_map(4, 0.8, seed) if kind == "random" else None
        theirs = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=slippery).unwrapped
        ours.reset(seed)
        theirs.reset(seed=seed)
        done = False
        while not done:
            move = ours.sample_random_action()
            cell, reward, done, _, _ = theirs.step(MOVES.index(move))
            *result, info = ours.step(move)
            assert result == [f"Row {cell // 4}, column {cell % 4}", reward, done, False]
            assert info["metrics"] == {"success": reward, "action_is_valid": 1}


@pytest.mark.parametrize(
    ("reply", "valid"),
    [(" down", 1), ("I go DOWN.", 1), ("", 0), ("download", 0), ("Down or Right", 0)],
)
def test_an_invalid_reply_costs_a_little_and_does_not_move(reply, valid):
    env = roll.make_env("frozen_lake")
    env.reset(0)
    observation, reward, _, _, info = env.step(reply)
    assert (observation, reward) == (f"Row {valid}, column 0", 0 if valid else -0.1)
    assert info["metrics"]["action_is_valid"] == valid


def test_the_grid_view():
    env = roll.make_env("frozen_lake", map=["SFH", "FFG"], view="grid")
    observation, info = env.reset(0)
    assert observation == "P F H\nF F G"
    assert "P is you" in info["env_instruction"]
    assert env.step("Right")[0] == "F P H\nF F G"


@pytest.mark.parametrize(
    "args",
    [
        {"view": "image"},
        {"size": 5},
        {"map": "random", "size": 1},
        {"map": "random", "size": 20, "p": 0.1},
        {"map": ["SF", "G"]},
        {"map": ["SFF"]},
        {"is_slippery": "no"},
    ],
)
def test_bad_arguments_are_refused(args):
    with pytest.raises(roll.ConfigError):
        roll.make_env("frozen_lake", **args)
