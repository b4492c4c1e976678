"""What the first release documents as public: the Python API, keys, commands, envs and run folder.

The tables here are frozen copies of that release's documentation. Add to them, but change nothing.
"""

import json
import re
import shutil
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny import read_metrics, settings
from tiny_vision import make_vision_model

import roll
from roll.cli import main

RELEASE = Path(__file__).with_name("release_df39102")
MODEL = str(RELEASE / "release_model")
TALLY = {"type": "release_envs:Tally"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(RELEASE)


def write_config(file="mine.yaml", env=TALLY, **sections):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(yaml.safe_dump(settings(MODEL, env, output_dir="run", **sections)))


# The Python API


def test_the_public_names():
    functions = {"evaluate", "load_config", "make_env", "read_episodes", "train", "transcript"}
    assert functions | {"ConfigError", "RunError", "Toolbox"} <= set(roll.__all__)
    assert issubclass(roll.ConfigError, ValueError) and issubclass(roll.RunError, RuntimeError)


def test_a_program_that_uses_every_function_by_position_and_by_keyword():
    write_config(max_steps=1)
    config = roll.load_config("mine")
    assert roll.load_config("mine.yaml") == roll.load_config(Path("mine.yaml")) == config
    assert roll.load_config(yaml.safe_load(Path("mine.yaml").read_text())) == config
    longer = roll.load_config("mine", ["~cluster", "max_steps=2"])
    assert roll.load_config(name_or_path="mine", overrides=("max_steps=2",)) == longer != config

    run = roll.train(config)
    assert isinstance(run, str) and Path(run).samefile("run")
    assert roll.train(config=longer) == run
    assert [line["step"] for line in read_metrics(run)] == [0, 1, 2]

    trained, evaluated = roll.read_episodes(run, 2), roll.read_episodes(Path(run), 2, "eval")
    assert trained[0]["id"] == "train-2-toy-0-0" and evaluated[0]["id"] == "eval-2-toy-0-0"
    assert roll.read_episodes(run_dir=run, step=2, split="train") == trained
    assert roll.read_episodes(run_dir=run, step=2, split="eval") == evaluated

    first = roll.evaluate(roll.load_config("mine", ["output_dir=first"]))
    second = roll.evaluate(config=roll.load_config("mine", ["output_dir=second"]))
    episodes = roll.read_episodes(first, 0, "eval")
    assert episodes == roll.read_episodes(second, 0, "eval")
    assert [episode["seed"] for episode in episodes] == [0, 1, 2]

    text = roll.transcript(config, episodes[0])
    assert text == roll.transcript(config=config, episode=episodes[0])
    assert episodes[0]["turns"][0]["observation"] in text

    assert roll.make_env("frozen_lake", view="grid").reset(0)[0].startswith("P F F F")
    assert roll.make_env("release_envs:Tally").reset(seed=5) == ("5 1 5", {})
    assert roll.make_env("builtins:dict", type="an argument") == {"type": "an argument"}


def test_the_two_errors():
    with pytest.raises(roll.ConfigError, match="max_steps"):
        roll.load_config(settings(MODEL), ["max_stepz=1"])
    with pytest.raises(roll.ConfigError, match="frozen_lake"):
        roll.make_env("frozen_lak")
    write_config(env={"type": "faulty_envs:OldShape"})
    with pytest.raises(roll.RunError):
        roll.train(roll.load_config("mine"))


# The env protocol


class Complete:
    """Has every optional method, and gives every documented `info` entry."""

    open_objects = 0

    def __init__(self, word):
        self.word, self.episodes = word, 0
        Complete.open_objects += 1

    def reset(self, seed):
        self.episodes += 1
        tool = {"type": "function", "function": {"name": "look_up", "parameters": {}}}
        info = {"env_instruction": "The rules.", "tools": [tool], "metrics": {"depth": 1}}
        return f"{self.word} {self.episodes}", info

    def step(self, action):
        info = {"metrics": {"success": True, "depth": 4}}
        results = [
            {"role": "tool", "name": name, "content": f"{name} got {arguments}"}
            for name, arguments in action.tool_calls
        ]
        return results or "No call", 0.5, False, False, info

    def sample_random_action(self):
        return '<tool_call>{"name": "look_up", "arguments": {"page": 3}}</tool_call>'

    def get_state(self):
        return self.episodes

    def set_state(self, state):
        self.episodes = state

    def close(self):
        Complete.open_objects -= 1


def as_async(method):
    async def call(*args, **kwargs):
        return method(*args, **kwargs)

    return call


class AsyncComplete(Complete):
    reset, step = as_async(Complete.reset), as_async(Complete.step)
    get_state, set_state = as_async(Complete.get_state), as_async(Complete.set_state)
    sample_random_action, close = as_async(Complete.sample_random_action), as_async(Complete.close)


@pytest.mark.parametrize("env_class", ["Complete", "AsyncComplete"])
def test_the_optional_methods_of_an_env(env_class):
    env = {"type": f"{__name__}:{env_class}", "groups": 1, "eval_episodes": 1, "max_turns": 2}
    env |= {"args": {"word": "Training"}, "eval_args": {"word": "Evaluation"}}
    write_config(env=env, debug=False, eval={"every": 0}, rollout={"group_size": 2})
    for steps in (1, 2):  # the second call builds new envs, which need set_state to count on
        run = roll.train(roll.load_config("mine", [f"max_steps={steps}"]))
    assert roll.read_episodes(run, 2)[0]["turns"][0]["observation"].endswith("Training 2")

    overrides = ["sampler.backend=random", "output_dir=random", "envs.toy.max_new_tokens=200"]
    config = roll.load_config("mine", overrides)
    [episode] = roll.read_episodes(roll.evaluate(config), 0, "eval")
    assert episode["turns"][0]["observation"].endswith("Evaluation 1")
    assert episode["turns"][1]["observation"] == "look_up got {'page': 3}"
    assert (episode["end"], episode["reward"]) == ("max_turns", 1)
    assert episode["metrics"] == {"success": 1, "depth": 3}
    assert "The rules." in roll.transcript(config, episode)
    assert Complete.open_objects == 0


def test_the_template_fields():
    template = "{{{instruction}}} {turn_idx} {turns_played} {turns_shown} {actions_left} "
    template += "{max_response_length}\n{history}\nNow {observation}"
    env = {"type": "frozen_lake", "args": {"instruction": "Go", "map": ["SFFFG"]}}
    env |= {"manager": "step", "history": 1, "template": template, "eval_episodes": 1}
    write_config(env=env, sampler={"backend": "random"})
    config = roll.load_config("mine")
    [episode] = roll.read_episodes(roll.evaluate(config), 0, "eval")
    _, second, third = episode["turns"]
    history = f"Observation 2: {second['observation']}\nAction 2: {second['action']}"
    prompt = f"{{Go}} 3 2 1 1 5\n{history}\nNow {third['observation']}"
    assert prompt in roll.transcript(config, episode)


# Config keys

KEYS = yaml.safe_load((RELEASE / "config_keys.yaml").read_text())


def minimal_config():
    """Turns each optional section on. A second env trains when NAME has no groups."""
    return {
        "model": {"path": "some/model", "lora": {}},
        "envs": {"NAME": {"type": "frozen_lake"}, "other": {"type": "recall"}},
        "cluster": {},
        "sweep": {"early_stopping": {}},
    }


def section_of(values, key):
    return reduce(lambda section, name: section.setdefault(name, {}), key.split(".")[:-1], values)


def value_of(config, key):
    """As plain JSON, in which a tuple equals a list."""
    for name in key.split("."):
        config = config[name] if isinstance(config, dict) else getattr(config, name)
    return json.loads(json.dumps(config))


def test_every_key_has_its_default():
    config = roll.load_config(minimal_config())
    defaults = {key: values[0] for key, values in KEYS.items() if values[0] != "required"}
    del defaults["output_dir"]  # it holds the time
    assert {key: value_of(config, key) for key in defaults} == defaults
    assert re.fullmatch(r"outputs/run/\d{8}-\d{6}", config.output_dir)
    assert roll.load_config(minimal_config(), ["algo.estimator=gigpo"]).algo.gamma == 0.95


def test_the_optional_sections_are_off_by_default():
    given = {"model": {"path": "some/model"}, "envs": {"lake": {"type": "frozen_lake"}}}
    config = roll.load_config(given)
    assert config.model.lora is config.cluster is config.sweep is None
    assert roll.load_config(given | {"sweep": {"samples": 2}}).sweep.early_stopping is None


@pytest.mark.parametrize("key", [key for key, values in KEYS.items() if values[0] == "required"])
def test_a_required_key(key):
    given = minimal_config()
    del section_of(given, key)[key.rpartition(".")[2]]
    with pytest.raises(roll.ConfigError, match=key):
        roll.load_config(given)


def test_every_key_takes_its_listed_values():
    for key, values in KEYS.items():
        # A default must also be accepted when it is written out, as in a run's config.yaml.
        for value in values[values[0] == "required" or key == "output_dir" :]:
            given = minimal_config()
            section_of(given, key)[key.rpartition(".")[2]] = value
            assert value_of(roll.load_config(given), key) == value, key


def test_overrides_defaults_lists_and_interpolation():
    Path("mine.yaml").write_text(
        "defaults: [ppo, _self_]\nvars: {turns: 7}\n"
        "envs: {lake: {max_turns: '${vars.turns}', history: '${checkpoint.keep}'}}"
    )
    config = roll.load_config("mine", ["~cluster", "algo.kl_coef=0.1", "vars.turns=9"])
    assert (config.algo.estimator, config.algo.kl_coef, config.cluster) == ("gae", 0.1, None)
    assert (config.envs["lake"].max_turns, config.envs["lake"].history) == (9, 2)


SHIPPED = "ppo grpo recall sokoban sokoban_images sweep_lr gem_guess gsm8k gpu_1 gpu_2x8"
SHIPPED += " slippery sokoban_sft_rl"


@pytest.mark.parametrize("name", SHIPPED.split())
def test_a_shipped_config_loads_from_any_folder(name):
    assert roll.load_config(name).exp_name == name


# Commands, flags and exit statuses


@pytest.mark.parametrize("command", ["train", "sweep", "rollout", "play", "check-env"])
@pytest.mark.parametrize(
    "flags",
    [
        "--config-name elsewhere/mine.yaml",
        "--config_name in_configs",
        "--config-path elsewhere --config-name mine",
        "--config_path elsewhere --config_name mine.yaml",
    ],
)
def test_a_command_finds_its_config_and_refuses_a_bad_key(command, flags, capsys):
    """Only a file that was found and read can give this message, so no command gets to start."""
    for file in ("elsewhere/mine.yaml", "configs/in_configs.yaml"):
        write_config(file, trainer={"warmup_stepz": 1})
    assert main([command, *flags.split(), "seed=1", "~cluster"]) == 2
    message = capsys.readouterr().err
    assert "warmup_steps" in message and "Traceback" not in message


def test_train_and_rollout(capsys):
    write_config()
    assert main(["train", "--config-name", "mine", "max_steps=1"]) == 0
    assert read_metrics("run")[-1]["step"] == 1
    capsys.readouterr()
    assert main(["rollout", "--config-name", "mine", "output_dir=shown"]) == 0
    assert roll.read_episodes("shown", 0, "eval")[0]["id"] in capsys.readouterr().out


def test_a_failed_run_has_status_1():
    write_config(env={"type": "faulty_envs:OldShape"})
    assert main(["train", "--config-name", "mine"]) == 1


@pytest.mark.parametrize("words", ["", "dance", "train", "doctor run --colour"])
def test_bad_usage_has_status_2(words):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(words.split()))
    assert stop.value.code == 2


def test_play(monkeypatch, capsys):
    write_config(envs={"lake": {"type": "frozen_lake"}, "tally": TALLY})
    monkeypatch.setattr("builtins.input", lambda *_: "Down")
    assert main(["play", "--config-name", "mine", "--env", "tally", "--seed", "42"]) == 0
    assert "42 1 42" in capsys.readouterr().out


@pytest.fixture
def stored_run():
    shutil.copytree(MODEL, "release_model")
    return shutil.copytree(RELEASE / "lag_critic", "run")


def test_view(stored_run, monkeypatch):
    monkeypatch.setattr("webbrowser.open", (opened := []).append)
    assert main(["view", stored_run, "--out", "page.html", "--step", "2"]) == 0
    page = Path("page.html").read_text()
    assert "train-2-toy-0-0" in page and "train-1-toy-0-0" not in page and not opened
    assert main(["view", stored_run]) == 0
    assert opened == [Path(stored_run, "view.html").absolute().as_uri()]


def test_replay(stored_run):
    assert main(["replay", stored_run, "train-2-toy-1-0"]) == 0
    assert main(["replay", stored_run, "eval-2-toy-0-0", "envs.toy.type=recall"]) == 1
    assert main(["replay", stored_run, "train-9-toy-0-0"]) == 2


def test_convert(capsys):
    games = Path(__file__).with_name("from_roll") / "runs" / "games.yaml"
    assert main(["convert", str(games)]) == 0
    config = roll.load_config(yaml.safe_load(capsys.readouterr().out))
    assert (config.seed, config.max_steps, config.model.path) == (7, 300, "some/model")


def finding_codes(words, capsys):
    """Runs a command with --json, checks its exit status, and returns its findings' codes."""
    status = main([*words, "--json"])
    findings = json.loads(capsys.readouterr().out)
    assert status == bool(findings) and all(finding["message"] for finding in findings)
    return [finding["code"] for finding in findings]


CHECK_ENV_CODES = {
    "bad_shape": {"type": "faulty_envs:OldShape"},
    "bad_reward": {"type": "faulty_envs:RareNan"},
    "env_errors": {"type": "faulty_envs:Flaky"},
    "seed_ignored": {"type": "faulty_envs:Unseeded"},
    "state_lost": {"type": "faulty_envs:Forgetful"},
    "global_rng": {"type": "faulty_envs:SeedsTheGlobals", "isolation": "thread"},
    "constant_reward": {"type": "faulty_envs:Flat"},
    "slow": {"type": "faulty_envs:Slow", "timeout": 0.1},
}


@pytest.mark.parametrize("code", CHECK_ENV_CODES)
def test_a_code_of_check_env(code, capsys):
    write_config(env={"isolation": "inline"} | CHECK_ENV_CODES[code])
    assert code in finding_codes(["check-env", "--config-name", "mine"], capsys)


def test_check_env_passes_a_healthy_env():
    write_config(env=TALLY | {"isolation": "inline"})
    assert main(["check-env", "--config-name", "mine"]) == 0


HEALTHY_STEP = {
    "train/toy/reward": 0.5,
    "train/toy/success": 0.5,
    "train/toy/errors": 0,
    "episodes/train/toy/count": 64,
    "episodes/train/toy/reward_min": 0,
    "episodes/train/toy/reward_max": 1,
    "policy/entropy": 1,
    "policy/grad_norm": 1,
}
# For each code, the metrics that replace the healthy ones in the last 4 of 12 steps.
DOCTOR_CODES = {
    "env_errors": {"train/toy/errors": 20},
    "context_full": {"episodes/train/toy/context_full": 0.5},
    "replies_cut": {"episodes/train/toy/replies_cut": 1},
    "invalid_actions": {"train/toy/action_is_valid": 0},
    "constant_reward": {"episodes/train/toy/reward_min": 0.5, "episodes/train/toy/reward_max": 0.5},
    "no_group_variance": {"episodes/train/toy/uniform_groups": 1},
    "reward_collapse": {"train/toy/reward": 0},
    "logprob_gap": {"policy/logprob_gap": 1, "policy/logprob_gap_mean": 0.5},
    "gradient_spike": {"policy/grad_norm": 1000},
    "kl_spike": {"policy/step_kl": 5},
    "clip_saturated": {"policy/clip_fraction": 0.5},
    "entropy_collapse": {"policy/entropy": 0.001},
    "critic_not_learning": {"critic/error": 10},
}


@pytest.mark.parametrize("code", [None, *DOCTOR_CODES])
def test_a_code_of_the_doctor(code, capsys):
    write_config("run/config.yaml", max_steps=12)
    steps = [HEALTHY_STEP] * 8 + [HEALTHY_STEP | DOCTOR_CODES.get(code, {})] * 4
    lines = [json.dumps({"step": step} | metrics) for step, metrics in enumerate(steps, 1)]
    Path("run/metrics.jsonl").write_text("\n".join(lines) + "\n")
    assert finding_codes(["doctor", "run"], capsys) == ([code] if code else [])
    assert main(["doctor", "run"]) == bool(code)


# Built-in envs

GAME_ARGUMENTS = {
    "invalid_penalty": (0.1, 0.5),
    "instruction": (None, "Win."),
    "rules": (..., "Win."),
    "answer_pattern": (None, "<answer>(.*?)</answer>"),
    "symbols": (None, {"player": "Y"}),
    "moves": (None, {"left": "West", "down": "South", "right": "East", "up": "North"}),
}
# Each row has an env's type, the arguments that it always gets, and for each argument under test
# its default (... where that can't be written) and then values that change what the env does.
ENV_ARGUMENTS = [
    ("frozen_lake", {}, {"map": ("standard", "random", ["SFH", "FFG"]), "size": (4, 8)}),
    ("frozen_lake", {}, {"is_slippery": (False, True), "view": ("position", "grid", "image")}),
    ("frozen_lake", {"map": "random", "view": "grid"}, {"p": (0.8, 1.0), "size": (4, 2, 32)}),
    ("frozen_lake", {"view": "grid"}, GAME_ARGUMENTS),
    ("sokoban", {}, {"size": (6, 7, [5, 8]), "boxes": (1, 2), "depth": (10, 1)}),
    ("sokoban", {}, {"path": (None, "levels.txt"), "view": ("grid", "image")} | GAME_ARGUMENTS),
    ("recall", {}, {"words": ("train", "eval"), "facts": (4, 6), "questions": (3, 1)}),
    ("gym:FrozenLake-v1", {}, {"action_names": (None, ["Left", "Down", "Right", "Up"])}),
    ("gym:FrozenLake-v1", {}, {"invalid_penalty": (0.1, 0.5), "instruction": (None, "Win.")}),
    ("gym:FrozenLake-v1", {}, {"render_mode": (None, "ansi"), "is_slippery": (True, False)}),
    ("qa", {"path": "rows.csv"}, {"question_column": ("question", "HINT"), "subset": (None,)}),
    ("qa", {"path": "rows.csv"}, {"answer_column": ("answer", "hint"), "split": (None,)}),
    ("qa", {"path": "rows.csv"}, {"scorer": ("math", "exact", "release_envs:shared_digits")}),
    ("qa", {"path": "rows.csv"}, {"tools": (None, ["calculator"], ["release_envs:stock"])}),
    ("qa", {"path": "rows.csv"}, {"holdout": (0, 0.5)}),
    ("qa", {"path": "rows.csv", "holdout": 0.5}, {"part": ("train", "eval")}),
]


def behaviour(env_type, args):
    """All that an env returns in four short episodes, with random replies and then "paris"."""
    env, results = roll.make_env(env_type, **args), []
    for seed in range(4):
        results.append(env.reset(seed))
        for turn in range(4):
            is_last = turn == 3 or env_type == "qa"
            results.append(env.step("paris" if is_last else env.sample_random_action()))
            if results[-1][2]:
                break
    return json.dumps(results, default=lambda value: np.asarray(value).tolist())


@pytest.mark.parametrize(("env_type", "fixed", "arguments"), ENV_ARGUMENTS)
def test_the_arguments_of_a_built_in_env(env_type, fixed, arguments):
    Path("levels.txt").write_text("#####\n#@$.#\n#####\n")
    Path("rows.csv").write_text(
        "question,answer,hint\nFrance?,Paris,Seine\nAustria?,Vienna,Danube\n"
    )
    usual = behaviour(env_type, fixed)
    for name, (default, *others) in arguments.items():
        if default is not ...:
            assert behaviour(env_type, fixed | {name: default}) == usual, name
        for value in others:
            assert behaviour(env_type, fixed | {name: value}) != usual, (name, value)


@pytest.mark.parametrize(
    ("env_type", "cells"),
    [
        ("frozen_lake", {"player": "P", "goal": "G", "hole": "H", "ice": "F"}),
        ("sokoban", {"player": "@", "box": "$", "target": ".", "wall": "#", "floor": "_"}),
        ("sokoban", {"box_on_target": "*", "player_on_target": "+"}),
    ],
)
def test_the_cell_names_and_symbols_of_a_game(env_type, cells):
    grid = {"view": "grid"}
    assert behaviour(env_type, grid | {"symbols": cells}) == behaviour(env_type, grid)


# The run folder

EPISODE_FIELDS = "id env group member seed end reward metrics turns"
TURN_FIELDS = (
    "observation action reward advantage keep prompt_ids reply_ids logprobs finish version"
)
METRICS = """
    policy/loss policy/entropy policy/kl policy/clip_fraction policy/approx_kl policy/step_kl
    policy/grad_norm policy/lr policy/skipped_updates policy/logprob_gap policy/logprob_gap_mean
    critic/loss critic/first_state/0 critic/value critic/target critic/target_std critic/error
    critic/explained_variance layers/weight/00 layers/gradient/00 layers/activation/00
    tokens/total tokens/trained tokens/computed
    time/step time/rollout time/train time/sync time/eval
    episodes/train/toy/uniform_groups
"""
METRICS_OF_EACH_SPLIT = """
    {0}/reward {0}/success {0}/turns {0}/errors
    {0}/toy/reward {0}/toy/success {0}/toy/turns {0}/toy/errors
    episodes/{0}/toy/count episodes/{0}/toy/reward_min episodes/{0}/toy/reward_max
    episodes/{0}/toy/context_full episodes/{0}/toy/replies_cut
"""
FILES = """
    config.yaml run.json metrics.jsonl log.txt states tensorboard profile model/config.json
    episodes/train-000001.jsonl episodes/eval-000000.jsonl checkpoints/step-000001/manifest.json
"""


def test_the_files_episode_fields_and_metric_names_of_a_run():
    """test_release.py covers the metrics that only `rollout.lag: 1` has."""
    algo, variables = {"estimator": "gae", "kl_coef": 0.1}, {"RAY_PROFILING": "1"}
    shown = {"track_with": ["tensorboard"], "system_envs": variables}
    write_config(algo=algo, checkpoint={"every": 1}, **shown)
    run = roll.train(roll.load_config("mine"))
    assert [name for name in FILES.split() if not Path(run, name).exists()] == []
    names = METRICS + METRICS_OF_EACH_SPLIT.format("train") + METRICS_OF_EACH_SPLIT.format("eval")
    assert set(names.split()) - read_metrics(run)[-1].keys() == set()
    for split, further_fields in [("train", ["value"]), ("eval", [])]:
        episode = roll.read_episodes(run, 2, split)[0]
        assert episode.keys() >= set(EPISODE_FIELDS.split())
        assert episode["turns"][0].keys() >= {*TURN_FIELDS.split(), *further_fields}


def test_the_fields_of_a_dropped_group():
    rollout = {"drop_uniform_groups": True, "refill_rounds": 1, "group_size": 2}
    env = {"type": "faulty_envs:Flat", "groups": 1}
    write_config(env=env, rollout=rollout, max_steps=1, debug=False, eval={"every": 0})
    run = roll.train(roll.load_config("mine"))
    first, refill, *_ = roll.read_episodes(run, 1)
    assert first["dropped"] is True and refill["id"] == f"{first['id']}-r1"
    assert read_metrics(run)[-1]["train/dropped_groups"] == 2


def test_a_turn_names_its_images(tmp_path):
    env = {"type": "frozen_lake", "args": {"view": "image"}, "manager": "vl_traj"}
    model = {"path": make_vision_model(tmp_path / "model", "idefics3")}
    write_config(env=env | {"eval_episodes": 1}, model=model, sampler={"backend": "random"})
    run = roll.evaluate(roll.load_config("mine"))
    [image] = roll.read_episodes(run, 0, "eval")[0]["turns"][0]["images"]
    assert re.fullmatch(r"images/\w+\.png", image) and Path(run, image).is_file()
