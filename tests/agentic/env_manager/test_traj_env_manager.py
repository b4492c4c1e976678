"""Plays an env under each manager, and prints what the model sees. Trained tokens are in ⟦ ⟧.

    pip install -r requirements_em_local_debug.txt
    python tests/agentic/env_manager/test_traj_env_manager.py

For your own env, copy `play` and call it with type="module:Class". It all runs in this process, so
breakpoint() works in the env. Replies come from its sample_random_action(), so only the tokenizer
is downloaded; with backend="torch", the model replies.
"""

import re
import sys
import tempfile
from pathlib import Path

sys.path += map(str, Path(__file__).resolve().parents[3:4])  # a clone that isn't installed

import roll

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def play(model, backend="random", **env):
    """Prints one episode. Returns its turns, and its transcript."""
    with tempfile.TemporaryDirectory() as folder:
        config = roll.load_config(
            {
                "model": {"path": model},
                "envs": {"debug": {"eval_episodes": 1, "max_turns": 3, **env}},
                "sampler": {"backend": backend},
                "output_dir": folder,
                "track_with": [],
            }
        )
        [episode] = roll.read_episodes(roll.evaluate(config), 0, "eval")
    print(text := roll.transcript(config, episode), end="\n\n")
    return episode["turns"], text


def trained(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


def test_debug_traj_env_manager():
    turns, text = play(TEXT_MODEL, type="sokoban", manager="traj")
    assert trained(text) == [turn["action"] + "<|im_end|>" for turn in turns]
    assert len(turns) == 3 and "new sample" not in text


def test_debug_vl_traj_env_manager():
    turns, text = play(VISION_MODEL, type="sokoban", manager="vl_traj", args={"view": "image"})
    assert trained(text) == [turn["action"] + "<end_of_utterance>" for turn in turns]
    assert len(turns) == text.count("<image>*64") == 3


def test_debug_step_env_manager():
    template = "{history}\nYou have {actions_left} moves left.\n{observation}"
    turns, text = play(TEXT_MODEL, type="sokoban", manager="step", history=1, template=template)
    assert trained(text) == [turn["action"] + "<|im_end|>" for turn in turns]
    *_, last = samples = text.split("new sample")
    assert len(samples) == 3 and f"Action 2: {turns[1]['action']}" in last
    assert "Action 1" not in last


if __name__ == "__main__":
    test_debug_traj_env_manager()
    test_debug_vl_traj_env_manager()
    test_debug_step_env_manager()
