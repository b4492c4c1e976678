"""Runs each shipped config for one step with a tiny model. test_layout.py runs the GPU configs."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import finish
from tiny import read_metrics, results
from tiny_vision import make_vision_model

import roll
from roll.config.loading import SHIPPED_CONFIGS


@pytest.fixture
def run(llama, tmp_path):
    def one_step(name, *overrides, model=llama):
        [env] = roll.load_config(name).envs
        small = [f"envs.{env}.{key}=2" for key in ("groups", "eval_episodes", "max_new_tokens")]
        small += [f"model.path={model}", "max_steps=1", "rollout.group_size=2", "device=cpu"]
        small += ["trainer.backend=torch", "threads=1", f"output_dir={tmp_path / 'run'}"]
        folder = roll.train(roll.load_config(name, [*small, *overrides]))
        metrics = read_metrics(folder)[1]
        assert metrics["policy/logprob_gap"] < 1e-4
        assert metrics["train/errors"] == metrics["eval/errors"] == 0
        return [roll.read_episodes(folder, 1, split) for split in ("train", "eval")]

    return one_step


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_frozen_lake(run, name):
    [first, *_], _ = run(name, "~cluster")
    assert first["turns"][0]["observation"] == "0"


def test_slippery(run):
    episodes, _ = run("slippery", "envs.lake.groups=16")
    assert len({episode["turns"][0]["observation"] for episode in episodes}) > 4


@pytest.mark.parametrize("name", ["ppo", "grpo", "sokoban", "mine"])
@pytest.mark.ci_cases("ppo", "sokoban", "mine")
def test_a_run_of_a_config_as_first_shipped_continues_with_its_values(
    name, llama, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("defaults: [grpo, _self_]")
    earlier = SHIPPED_CONFIGS / "earlier" / f"{name.replace('mine', 'grpo')}.yaml"
    [env] = roll.load_config(name).envs
    small = [f"model.path={llama}", "cluster=null", "trainer.backend=torch", "device=cpu"]
    small += ["threads=1", "rollout.group_size=2", "eval.every=0", "debug=false", "track_with=[]"]
    small += [f"envs.{env}.max_turns=1"]
    for folder, steps in {"whole": 2, "parts": 1}.items():
        roll.train(
            roll.load_config(earlier, [*small, f"output_dir={folder}", f"max_steps={steps}"])
        )
    again = [*small, "output_dir=parts", "max_steps=2"]
    with pytest.raises(roll.ConfigError, match="holds a run with another config"):
        roll.train(roll.load_config(name, [*again, "trainer.lr=0.5"]))
    assert results(roll.train(roll.load_config(name, again))) == results("whole")
    assert "The run keeps its own" in Path("parts/log.txt").read_text()


def test_a_users_file_among_the_shipped_configs_has_its_earlier_values():
    """slippery.yaml, which the first release lacked, stands in for that file."""
    config = roll.load_config(SHIPPED_CONFIGS / "earlier" / ".." / "slippery.yaml")
    assert (config.algo.critic, config.origin.earlier.algo.critic) == ("least_squares", "joint")


def test_the_agent_example(run, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3] / "examples/agent")
    [first, *_], _ = run("agent", "eval.every=1")
    assert len(first["turns"]) == 2


@pytest.mark.slow
def test_sweep_lr(start, llama, tmp_path):
    small = [f"model.path={llama}", "max_steps=1", "envs.lake.groups=1", "output_dir=run"]
    finish(start(*small, command=[sys.executable, "-m", "roll", "sweep", "--config-name=sweep_lr"]))
    trials = sorted((tmp_path / "run").glob("trial-*"))
    assert [read_metrics(trial)[1]["policy/lr"] for trial in trials] == [1e-6, 3e-5]


def test_sokoban(run):
    [first, *_], _ = run("sokoban")
    assert "$" in first["turns"][0]["observation"]
    algo = roll.load_config("sokoban").algo
    assert (algo.estimator, algo.gamma, algo.step_weight) == ("gigpo", 0.95, 1)


@pytest.mark.full
def test_make_sokoban_runs_every_stage_and_prints_the_table(llama, tmp_path):
    script = Path(__file__).parents[3] / "benchmarks/sokoban.py"
    small = ["max_steps=1", "envs.sokoban.groups=1", "envs.sokoban.eval_episodes=4", "threads=1"]
    command = [sys.executable, script, "--runs", tmp_path, f"model.path={llama}", *small]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| SFT, then RL | " in printed and printed.count(" ± ") == 7
    assert "sft/model" in (tmp_path / "seed-0/sft_rl/config.yaml").read_text()


def test_sokoban_from_images(run, tmp_path):
    [first, *_], _ = run("sokoban_images", model=make_vision_model(tmp_path / "seer", "idefics3"))
    assert [len(turn["images"]) for turn in first["turns"]] == [1, 1, 1]


@pytest.mark.skipif(not find_spec("gem"), reason="GEM is not installed")
def test_gem_guess(run):
    [first, *_], _ = run("gem_guess")
    assert "guess" in first["turns"][0]["observation"].lower()


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_gsm8k_on_a_file(run, tmp_path, capsys, holdout):
    rows = [{"question": f"{n} and 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(10)]
    (file := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    args = [
        f"args.path={file}",
        f"args.holdout={holdout}",
        "args.subset=null",
        "eval_args.split=null",
    ]
    batches = run("gsm8k", *(f"envs.gsm8k.{arg}" for arg in args))
    trained, asked = ({e["turns"][0]["observation"] for e in batch} for batch in batches)
    assert len(asked) == 2 and not (holdout and trained & asked)
    assert ("10 of the 10 evaluation questions" in capsys.readouterr().out) == (not holdout)


def test_recall_evaluates_on_other_names_and_things(run):
    run("recall")
    config = roll.load_config("recall").envs["recall"]

    def words(args):
        env = roll.make_env("recall", **args)
        return {w.strip(".?") for seed in range(500) for w in env.reset(seed)[0].split()}

    assert words(config.args) & words(config.eval_args) == {"has", "the", "Who"}


def test_recall_rewards_the_owner_alone():
    env = roll.make_env("recall")
    facts, question = env.reset(3)[0].split("\n")
    owners = {fact.split()[-1]: fact.split()[0] for fact in facts[:-1].split(". ")}
    outcomes = []
    for form in ("{}", "It is {}.", "{}"):
        question, reward, done, _, info = env.step(form.format(owners[question.split()[-1][:-1]]))
        outcomes.append((reward, done, info["metrics"]["success"]))
    assert outcomes == [(1, False, 0), (0.8, False, 0), (1, True, 1)]
    env.reset(3)
    assert env.step(" ".join(owners.values()))[1:3] == (0, True)
