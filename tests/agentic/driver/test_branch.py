"""`resume_from`: a new run that goes on from another run's checkpoint."""

import shutil
from pathlib import Path

import fsspec
import pytest
import yaml
from safetensors.numpy import load_file
from tiny import decided, everything, make_config, read_metrics

import roll
from roll import ConfigError
from roll.config import resuming
from roll.config.schema import Config
from roll.debug.recorded_run import RecordedRun
from roll.debug.replay import replay
from roll.debug.view.tokens import find_tokenizer
from roll.driver.preflight import resolve_config
from roll.model.files import fetch_run_model
from roll.storage.run_dir import public_config

HERE = Path(__file__).parents[1]
VETERAN = {"type": "toy_envs:Veteran", "max_turns": 2, "max_new_tokens": 3, "eval_episodes": 1}
QUICK = {"max_steps": 3, "debug": False, "checkpoint": {"every": 1, "keep": 3}}
LAG = {"rollout": {"lag": 1}}


def at(run, step):
    return f"{run}/checkpoints/step-{step:06d}"


def beginnings(run, step):
    """Each episode's first observation, which shows its seed and its env's state."""
    return [episode["turns"][0]["observation"] for episode in roll.read_episodes(run, step)]


def trainer_state(run, step):
    return load_file(f"{at(run, step)}/trainer-0000.safetensors")


def log(run):
    return Path(run, "log.txt").read_text()


@pytest.mark.parametrize(
    "sections",
    [
        {"algo": {"estimator": "gae", "kl_coef": 0.5}, "trainer": {"schedule": "cosine"}},
        {"model": {"dtype": "bfloat16", "lora": {"rank": 2}}} | LAG,
    ],
)
def test_an_unchanged_branch_equals_the_original_even_once_that_is_deleted(train, sections):
    source = train(VETERAN, **QUICK | sections)
    expected, sections = everything(source), QUICK | sections | {"resume_from": at(source, 1)}
    branch = train(VETERAN, **sections | {"max_steps": 2, "eval": {"every": 0}})
    shutil.rmtree(source)
    train(VETERAN, output_dir=branch, **sections)
    del expected["eval-000000.jsonl"], expected["train-000001.jsonl"]
    assert everything(branch) == expected
    assert "can't keep" not in log(branch)


def test_a_new_rate_keeps_the_optimiser_and_the_refusal_points_to_branching(train):
    source, lower = train(VETERAN, **QUICK | LAG), {"trainer": {"lr": 0.001}}
    with pytest.raises(ConfigError, match=f"trainer.lr was.*resume_from={at(source, 3)}"):
        train(VETERAN, output_dir=source, **QUICK | LAG | lower)
    branch = train(VETERAN, resume_from=at(source, 1), **QUICK | LAG | lower)
    assert [line.get("policy/lr") for line in read_metrics(branch)] == [None, 0.02, 0.001, 0.001]
    assert roll.read_episodes(branch, 2) == roll.read_episodes(source, 2)
    ours, theirs = trainer_state(branch, 2), trainer_state(source, 2)
    assert all((ours[k] == theirs[k]).all() != k.endswith("/weight") for k in theirs)


def test_a_batch_from_the_old_env_is_played_again_and_the_critic_is_dropped(train):
    source = train(VETERAN, algo={"estimator": "gae"}, **QUICK | LAG)
    changed = {"algo": {"estimator": "grpo"}, "rollout": {"lag": 1, "group_size": 2}}
    branch = train(VETERAN | {"overlong_penalty": 5}, resume_from=at(source, 1), **QUICK | changed)
    for step in (2, 3):
        assert beginnings(branch, step) == [beginnings(source, step)[i] for i in (0, 1, 3, 4)]
    assert min(episode["reward"] for episode in roll.read_episodes(branch, 2)) < -2
    for lost in ("the batch collected for step 2", "the critic", "the env states of 2 slots"):
        assert f"can't keep {lost}" in log(branch)


def test_a_least_squares_critic_is_saved_and_can_replace_a_joint_one(train, tmp_path):
    def values(run, step):
        return {turn["value"] for each in roll.read_episodes(run, step) for turn in each["turns"]}

    fitted = QUICK | {"algo": {"estimator": "gae", "critic": "least_squares"}, "eval": {"every": 0}}
    source = train(**fitted)
    train(output_dir=str(tmp_path / "parts"), **fitted | {"max_steps": 2})
    assert everything(train(output_dir=str(tmp_path / "parts"), **fitted)) == everything(source)
    assert values(train(resume_from=at(source, 2), **fitted), 3) == values(source, 3) != {0}

    joint = train(resume_from=at(source, 1), **fitted | {"algo": {"critic": "joint"}})
    back = train(resume_from=at(joint, 2), **fitted)
    assert values(joint, 2) == values(back, 3) == {0}
    assert "can't keep the joint critic" in log(back)


@pytest.mark.slow
def test_other_parameters_and_another_env_keep_the_weights(train):
    source = train(VETERAN, **QUICK | {"max_steps": 1})
    weights = Path(source, "model/model.safetensors").read_bytes()
    sections = QUICK | {"model": {"lora": {"rank": 2}}, "trainer": {"lr": 0}, "resume_from": source}
    branch = train(**sections | {"max_steps": 2})
    assert "can't keep the optimiser" in log(branch) and "state of envs.toy" in log(branch)
    shutil.rmtree(source)
    train(output_dir=branch, **sections)
    assert Path(branch, "model/model.safetensors").read_bytes() == weights


def test_a_bad_source_is_refused_and_leaves_no_folder(train, model_of, tmp_path):
    source, out = train(VETERAN, **QUICK | {"max_steps": 2}), tmp_path / "branch"
    Path(at(source, 2), "rollout.json").write_text("{}")
    deeper = model_of("llama", num_hidden_layers=3)
    for message, sections in {
        "resume_from: .* no checkpoint of step 7. It keeps 1, 2": {"resume_from": at(source, 7)},
        "resume_from: .* is not a run folder": {"resume_from": str(tmp_path / "none")},
        "is damaged: rollout.json has changed": {"resume_from": at(source, 2)},
        "doesn't fit": {"resume_from": at(source, 1), "model_dir": deeper},
        "at step 1 already": {"resume_from": at(source, 1), "max_steps": 0},
    }.items():
        with pytest.raises(ConfigError, match=message):
            train(VETERAN, output_dir=str(out), **QUICK | sections)
        assert not out.exists()


@pytest.mark.slow
def test_a_checkpoint_in_the_middle_of_a_step_branches_as_it_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(HERE / "format_2", tmp_path / "copy"))
    monkeypatch.syspath_prepend(folder)
    shutil.copytree(HERE / "format_1/first_model", "first_model")
    branching = ["~cluster", "output_dir=branch", f"resume_from={at('run', 2)}"]
    branch = everything(roll.train(roll.load_config("run/config.yaml", branching)))
    resumed = everything(roll.train(roll.load_config("run/config.yaml", ["~cluster"])))
    assert "train-000004.jsonl" in branch and branch == {name: resumed[name] for name in branch}


@pytest.mark.parametrize(("lag", "expected"), [(0, "none"), (1, "token")])
def test_an_old_run_keeps_its_importance_correction_with_vllm(lag, expected):
    saved = yaml.safe_load((HERE / "format_1/run/config.yaml").read_text())
    saved["rollout"]["lag"], saved["sampler"]["backend"] = lag, "vllm"
    old = Config.model_validate(resuming.upgrade(saved))
    for algo in ({}, {"importance": "auto"}):
        given = Config.model_validate(saved | {"algo": algo})
        assert resuming.with_saved_values(given, old).algo.importance == expected


def test_a_killed_start_branches_again_but_a_branch_without_checkpoints_is_refused(train):
    sections = QUICK | {"max_steps": 1, "eval": {"every": 0}}
    sections |= {"resume_from": train(VETERAN, **sections)}
    branch = train(VETERAN, **sections)
    for name in ("config.yaml", "metrics.jsonl", "checkpoints/step-000001/manifest.json"):
        Path(branch, name).unlink()  # what a kill during the copy leaves unwritten
    train(VETERAN, output_dir=branch, **sections)
    expected = read_metrics(branch)
    shutil.rmtree(f"{branch}/checkpoints")
    with pytest.raises(ConfigError, match="no whole checkpoint"):
        train(VETERAN, output_dir=branch, **sections)
    assert read_metrics(branch) == expected


def test_a_run_with_an_initial_model_needs_neither_model_path_nor_its_spelling(train, tmp_path):
    one = QUICK | {"max_steps": 1, "eval": {"every": 0}}
    old = train(VETERAN, **one)
    source = train(VETERAN, at(old, 1), model={"lora": {"rank": 2}}, **one)
    shutil.rmtree(old)
    branch = train(VETERAN, at(old, 1) + "/", resume_from=source, **one)
    assert "The new model.path is not loaded" in log(branch)
    for name in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        assert Path(branch, name).read_bytes() == Path(source, name).read_bytes()

    shutil.rmtree(f"{source}/model")
    episode = roll.read_episodes(source, 1)[0]
    assert "<|im_start|>" in roll.transcript(RecordedRun(source).config, episode)
    moved = RecordedRun(str(Path(source).rename(tmp_path / "moved")))
    assert replay(moved, episode["id"]) and find_tokenizer(moved)
    fsspec.filesystem("memory").put(f"{moved.files.url}/initial_model/", "/run/initial_model", True)
    assert Path(fetch_run_model("memory://run", at(old, 1)), "tokenizer.json").exists()


def branched(old, new):
    """Returns the config of a branch with the overrides `new`, and that of its source."""
    file = {"model": {"path": "any"}, "envs": {"toy": {"type": "sokoban"}}}
    saved = resolve_config(roll.load_config(file, old), gpus=0)
    saved = Config.model_validate(public_config(saved))
    config = resuming.with_saved_values(roll.load_config(file, new), saved, is_branch=True)
    return resolve_config(config, gpus=0), saved


def test_a_branch_inherits_unset_sections_and_mappings():
    judge = "envs.toy.judge={base_url:'http://localhost',model:m,rubric:r,api_key:abcdefgh1}"
    old = [judge, "model.lora.rank=2", "algo.teacher.path=t", "algo.args={a:1,b:2}"]
    old += ["envs.toy.args.size=3", "envs.toy.groups={0:1,5:2}", "cluster={}"]
    config, saved = branched(old, [])
    assert not resuming.fixed_changes(config, saved)
    same_command = roll.load_config(
        {"model": {"path": "any"}, "envs": {"toy": {"type": "sokoban"}}}
    )
    branch = config.model_copy(update={"resume_from": "source"})
    assert not resuming.fixed_changes(resuming.with_saved_values(same_command, branch), branch)
    assert config.cluster is None and config.envs["toy"].judge.api_key is None
    new = ["model.lora=null", "algo.teacher=null", "algo.args.a=1", "envs.toy.type=frozen_lake"]
    config, saved = branched(old, new)
    assert config.model.lora is None and config.algo.teacher is None
    assert resuming.dropped_entries(config, saved) == ["envs.toy.args.size", "algo.args.b"]


@pytest.mark.parametrize(
    ("old", "new", "key", "expected"),
    [
        ([], ["rollout.lag=1"], "importance", "token"),
        (["rollout.lag=1", "algo.importance=none"], [], "importance", "none"),
        (
            ["rollout.lag=1", "algo.importance=none"],
            ["algo.importance=auto"],
            "importance",
            "token",
        ),
        (["algo.importance=sequence"], ["rollout.lag=1"], "importance", "sequence"),
        ([], ["algo.estimator=gigpo"], "gamma", 0.95),
        (["algo.estimator=gigpo", "algo.gamma=0.5"], ["algo.estimator=gigpo"], "gamma", 0.5),
    ],
)
def test_what_a_branch_chooses_again(old, new, key, expected):
    assert getattr(branched(old, new)[0].algo, key) == expected


def test_continuing_with_another_sampler_keeps_the_importance_correction():
    given = make_config("any", sampler={"backend": "vllm"})
    config = resuming.with_saved_values(given, decided("any"))
    assert resolve_config(config, gpus=0).algo.importance == "none"
