import gymnasium
import numpy as np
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


def test_the_number_view_with_rare_slips():
    lake, cells = (
        roll.make_env("frozen_lake", view="number", is_slippery=True, success_rate=0.9),
        [],
    )
    for seed in range(400):
        assert lake.reset(seed)[0] == "0"
        cells.append(lake.step("Down")[0])
    assert set(cells) == {"0", "1", "4"} and 340 < cells.count("4") < 380
    with pytest.raises(roll.ConfigError, match="needs is_slippery"):
        roll.make_env("frozen_lake", success_rate=0.9)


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


def test_the_default_instructions():
    rules = "Cross the frozen lake to the goal. Avoid holes."
    form = "Reply with one word: Left, Down, Right or Up."
    assert roll.make_env("frozen_lake").reset(0)[1] == {"env_instruction": f"{rules} {form}"}
    _, info = roll.make_env("frozen_lake", view="grid", is_slippery=True).reset(0)
    assert info["env_instruction"] == (
        f"{rules} P is you, G the goal, H a hole and F safe ice. "
        f"The ice is slippery, so you may slide sideways. {form}"
    )


def test_the_picture_shows_what_the_instruction_says():
    env = roll.make_env("frozen_lake", map=["SFH", "FFG"], view="image")
    first, info = env.reset(0)
    second = env.step("Right")[0]
    assert (first.shape, first.dtype) == ((64, 96, 3), np.uint8)
    red, black, green, ice = [255, 0, 0], [0, 0, 0], [0, 128, 0], [224, 255, 255]
    assert first[16::32, 16::32].tolist() == [[red, ice, black], [ice, ice, green]]
    assert second[16::32, 16::32].tolist() == [[ice, red, black], [ice, ice, green]]
    assert "the red circle is you, a green triangle is the goal" in info["env_instruction"]


def test_own_symbols_and_moves():
    own = {"symbols": {"ice": "_", "hole": 0}, "moves": {"right": "go east", "left": "go"}}
    env = roll.make_env("frozen_lake", map=["SFH", "FFG"], view="grid", **own)
    instruction = env.reset(0)[1]["env_instruction"]
    assert "0 a hole and _ safe ice. Reply with one of: go, Down, go east or Up." in instruction
    assert env.step("Right")[:2] == ("P _ 0\n_ _ G", -0.1)
    assert env.step("Go East!")[:2] == ("_ P 0\n_ _ G", 0)


@pytest.mark.parametrize(
    ("pattern", "reply", "valid"),
    [
        ("<answer>(.*?)</answer>", "Not up. <ANSWER>\ndown\n</answer>", 1),
        ("<answer>(.*?)</answer>", "<answer>Right</answer> no, <answer>Down</answer>", 1),
        ("<answer>(.*?)</answer>", "<answer>Down</answer> no, <answer>wait</answer>", 0),
        ("<answer>(.*?)</answer>", "<answer>Down Right</answer>", 0),
        ("<answer>(.*?)</answer>", "Down", 0),
        ("<think>(.*)</think>(.*)", "<think>Right</think>Down", 1),
        (r"<(\w+)>|\[(\w+)\]", "<Down>", 1),
        ("down|right", "Right, or rather down", 1),
        ("(.*)", "Down", 1),
    ],
)
def test_the_answer_is_the_last_group_of_the_last_match(pattern, reply, valid):
    env = roll.make_env("frozen_lake", answer_pattern=pattern, instruction="")
    env.reset(0)
    assert env.step(reply)[:2] == (f"Row {valid}, column 0", 0 if valid else -0.1)


@pytest.mark.parametrize(
    ("pattern", "form"),
    [
        ("<answer>(.*?)</answer>", "<answer>MOVE</answer>"),
        (r"^<think>(.+?)</think>\s*<a>(.*?)</a>$", "<think>...</think> <a>MOVE</a>"),
        (r"\\boxed\{([^}]*)\}", r"\boxed{MOVE}"),
        (r"(?:Move|Action):\s*(up|down|left|right)", "Move: MOVE"),
        (r"(?<=Answer: )[a-z]+", "Answer: MOVE"),
    ],
)
def test_the_instruction_and_random_actions_fit_the_pattern(pattern, form):
    env = roll.make_env("frozen_lake", answer_pattern=pattern)
    assert f" {form} where MOVE is Left, " in env.reset(0)[1]["env_instruction"]
    replies = {env.sample_random_action() for _ in range(40)}
    assert replies == {form.replace("MOVE", move) for move in MOVES}
    assert all(env.step(reply)[4]["metrics"]["action_is_valid"] for reply in replies)


@pytest.mark.parametrize(
    "args",
    [
        {"view": "picture"},
        {"answer_pattern": "<answer>(.*"},
        {"answer_pattern": 5},
        {"answer_pattern": r"(\d+)"},
        {"symbols": {"wall": "#"}},
        {"symbols": {"hole": None}},
        {"symbols": ["P"]},
        {"moves": {"up": "down"}},
        {"moves": {"up": " "}},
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
