"""Whole runs that mix features which are otherwise tested apart."""

import json
import sys
from pathlib import Path

import pytest
import torch
from faults import check_stream_promises
from peft import PeftModel
from PIL import Image
from real_templates import talk
from rollout.test_judge import server, verdict  # noqa: F401 (a fixture)
from safetensors.torch import load_file
from tiny import HYBRID_FAMILIES, make_config, read_metrics, results
from tiny_vision import make_vision_model
from toy_envs import noise
from transformers import AutoModelForImageTextToText

import roll

MCP_SERVER = {
    "command": sys.executable,
    "args": [str(Path(__file__).parents[1] / "mcp_servers.py")],
}
TURNS = 24


class Counts:
    """Shows how often its episode has called the MCP server. Only `max_turns` ends it."""

    def __init__(self):
        self.tools = roll.Toolbox([], {"mine": MCP_SERVER})

    def reset(self, seed):
        self.tools.reset()
        return "Count.", {}

    def step(self, action):
        return self.tools.call("count"), 0, False, False, {}

    def close(self):
        self.tools.close()


@pytest.mark.slow
def test_a_stream_with_a_judge_mcp_and_compaction(train, server):  # noqa: F811
    server.answer = lambda _: verdict(0, 1)
    env = {"type": f"{__name__}:Counts", "groups": 1, "eval_episodes": 0, "judge": server.judge}
    env |= {"max_turns": TURNS, "on_full_context": "summarize"}
    rollout = {"schedule": "stream", "lag": 1, "group_size": 2, "max_context": 450}
    run = Path(train(env, max_steps=3, rollout=rollout, debug=False))
    episodes = check_stream_promises(run, lag=1, group_size=2)
    lines = read_metrics(run)[-3:]
    assert [line["queue/unfinished_groups"] for line in lines] == [1, 1, 0]  # the next step plays
    assert [episode["rewards"] for episode in episodes] == [{"judge": 0}, {"judge": 1}] * 3

    counts = ["Count.", *map(str, range(1, TURNS))]  # one MCP session lasts through the summaries
    for episode in episodes:
        turns = episode["turns"]
        assert [turn["observation"] for turn in turns if not turn.get("summary")] == counts
        lengths = [turn["keep"] + len(turn["prompt_ids"]) for turn in turns]
        summaries = [n for n, turn in enumerate(turns) if turn.get("summary")]
        assert summaries and all(lengths[n + 1] < lengths[n] for n in summaries)
        assert all(turn["advantage"] * (episode["reward"] - 0.5) > 0 for turn in turns)

    # The judge reads the turns that compaction removed, and no summary.
    shown = [e for r in server.requests for e in json.loads(r["messages"][1]["content"])]
    assert [[turn["observation"] for turn in e["turns"]] for e in shown] == [counts] * 6
    assert all(line["policy/grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize(("family", "is_frozen"), [("idefics3", False), ("qwen3_vl", True)])
def test_sft_with_images_and_lora(tmp_path, family, is_frozen):
    folder = make_vision_model(tmp_path / "model", family)
    for number in (0, 1):
        Image.fromarray(noise(number)).save(tmp_path / f"{number}.png")

    def sft(name, model_dir, replies, **sections):
        """The rows' prompts differ only in the image."""
        rows = [
            {"messages": talk("<image>Which?", reply), "image": f"{number}.png"}
            for number, reply in enumerate(replies)
        ]
        (data := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        sections |= {"sft": {"data": str(data)}, "envs": {}, "output_dir": str(tmp_path / name)}
        return roll.train_sft(make_config(model_dir, trainer={"lr": 0.01}, **sections))

    model = {"lora": {"rank": 4}, "freeze_vision": is_frozen}
    run = sft("run", folder, ["Up", "Down"], max_steps=20, model=model)
    learned, swapped = (
        read_metrics(sft(replies[0], f"{run}/model", replies, max_steps=1))[1]["sft/loss"]
        for replies in (["Up", "Down"], ["Down", "Up"])
    )
    assert learned < read_metrics(run)[1]["sft/loss"] / 4
    assert swapped > learned + 0.5  # a model that ignored the images would have equal losses

    before, after = (load_file(Path(f, "model.safetensors")) for f in (folder, f"{run}/model"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and not any("norm" in name or "embed" in name for name in changed)
    assert any("vision_model" in name or "visual.blocks" in name for name in changed) != is_frozen
    load = AutoModelForImageTextToText.from_pretrained
    merged = PeftModel.from_pretrained(load(folder), f"{run}/adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), load(f"{run}/model").state_dict())


@pytest.mark.parametrize("critic", ["joint", "least_squares"])
@pytest.mark.parametrize("family", HYBRID_FAMILIES)
@pytest.mark.ci_cases("qwen3_5-joint", "qwen3_5-least_squares")
def test_a_hybrid_with_gae_learns_values_and_resumes(train, model_of, tmp_path, family, critic):
    sections = {"model_dir": model_of(family), "algo": {"estimator": "gae", "critic": critic}}
    run = train(**sections)
    lines = read_metrics(run)[1:]
    assert all(line["policy/logprob_gap"] < 1e-4 < line["policy/grad_norm"] for line in lines)
    assert [("critic/loss" in line) for line in lines] == [critic == "joint"] * 2
    turns = [turn for episode in roll.read_episodes(run, 2) for turn in episode["turns"]]
    assert len({round(turn["value"], 4) for turn in turns}) > 1

    for steps in (1, 2):
        resumed = train(max_steps=steps, output_dir=str(tmp_path / "resumed"), **sections)
    assert roll.read_episodes(resumed, 2) == roll.read_episodes(run, 2)
    assert results(resumed)["model.safetensors"] == results(run)["model.safetensors"]
