"""Continuing a run from its folder, in one process."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from commands import finish
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import everything, read_metrics, settings
from tiny_vision import make_vision_model

import roll
from roll import ConfigError, RunError
from roll.cli import main
from roll.training.worker import TrainerWorker

VETERAN = {"type": "toy_envs:Veteran"}
SIX = {"max_steps": 6, "checkpoint": {"every": 2}, "eval": {"every": 3}}


@pytest.fixture
def run(tmp_path):
    return str(tmp_path / "again")


@pytest.fixture
def crash(train, run, monkeypatch):
    """Trains until the update of a step, and like a kill leaves no chance to save."""

    def until(step, *args, **sections):
        def update(trainer, samples, now, probe_prompts, real=TrainerWorker.update):
            return real(trainer, samples, now, probe_prompts) if now < step else 1 / 0

        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(TrainerWorker, "update", update)
            patch.setattr(TrainerWorker, "last_step_applied", lambda _: step)
            train(*args, output_dir=run, **sections)

    return until


def steps(run):
    return sorted(int(folder.name[5:]) for folder in Path(run, "checkpoints").iterdir())


def contents(run):
    return {file: file.read_bytes() for file in Path(run).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "sections",
    [
        {"algo": {"estimator": "gae", "kl_coef": 0.5}, "trainer": {"schedule": "cosine"}},
        {"model": {"dtype": "bfloat16", "lora": {"rank": 2}}, "rollout": {"lag": 1}},
        {"trainer": {"backend": "deepspeed"}, "model": {"dtype": "bfloat16"}},
        {"rollout": {"lag": 1, "drop_uniform_groups": True}},
    ],
)
def test_it_ends_as_if_it_had_not_stopped(train, crash, run, sections):
    small = {"groups": 2, "eval_episodes": 2, "max_new_tokens": 3}
    envs = {
        "old": VETERAN,
        "mixed": {"type": "toy_envs:Mixed"},
        "faulty": {"type": "toy_envs:Faulty", "args": {"fault": "boom", "every": 3}},
    }
    sections = SIX | sections | {"envs": {name: env | small for name, env in envs.items()}}
    sections["track_with"] = ["tensorboard"]
    for step in (2, 4):  # before the first checkpoint, and after it
        crash(step, **sections)
    train(output_dir=run, **sections)
    assert everything(run) == everything(train(**sections))
    board = EventAccumulator(f"{run}/tensorboard").Reload().Scalars("train/reward")
    assert [event.step for event in board] == [1, 2, 3, 4, 5, 6]
    assert steps(run) == [4, 6]


def test_the_test_needs_the_envs_state(train, crash, run, monkeypatch):
    crash(4, VETERAN, **SIX)
    monkeypatch.setattr("toy_envs.Veteran.set_state", lambda *_: None)
    assert everything(train(VETERAN, output_dir=run, **SIX)) != everything(train(VETERAN, **SIX))


def test_what_an_envs_constructor_draws_is_drawn_again(train, crash, run):
    env = {"type": "toy_envs:Drawn", "isolation": "inline"}
    crash(4, env, **SIX)
    assert everything(train(env, output_dir=run, **SIX)) == everything(train(env, **SIX))


def test_the_batch_collected_ahead_keeps_its_images(train, crash, run, tmp_path):
    given = (
        {"type": "toy_envs:Gallery", "manager": "vl_traj"},
        make_vision_model(tmp_path / "m", "qwen2_vl"),
    )
    sections = {"max_steps": 2, "checkpoint": {"every": 1}, "rollout": {"lag": 1}, "debug": False}
    crash(2, *given, **sections)
    assert everything(train(*given, output_dir=run, **sections)) == everything(
        train(*given, **sections)
    )


@pytest.mark.parametrize("lag", [0, 1])
def test_a_larger_max_steps_extends_it(train, run, lag):
    here = {f"remote_{part}": False for part in ("train", "eval", "env", "storage")}
    sections = SIX | {"rollout": {"lag": lag}}
    for length in (0, 3, 3):
        train(VETERAN, output_dir=run, **sections | {"max_steps": length})
    turns = here | {"env_workers": 3, "share_gpus": True}
    train(VETERAN, output_dir=run, debug=False, cluster=turns, **sections)
    assert everything(run) == everything(train(VETERAN, **sections))
    with pytest.raises(ConfigError, match="at step 6 already"):
        train(VETERAN, output_dir=run, **sections | {"max_steps": 5})


def test_it_keeps_its_schedule_and_what_it_first_decided(train, run, capsys):
    linear = {"schedule": "linear", "lr": 0.004}
    train(output_dir=run, max_steps=2, threads=1, trainer=linear)
    train(output_dir=run, max_steps=4, threads=None, trainer=linear | {"backend": "auto"})
    assert [line["policy/lr"] for line in read_metrics(run)[1:]] == [0.004, 0.002, 0, 0]
    saved = roll.load_config(f"{run}/config.yaml")
    assert (saved.trainer.backend, saved.threads, saved.max_steps) == ("torch", 1, 4)
    assert "later steps have a learning rate of 0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["manifest.json", "rollout.json", "trainer-0000.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "missing", "byte"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, run, capsys, name, damage):
    sections = {"checkpoint": {"every": 1}, "debug": False, "eval": {"every": 0}}
    expected = everything(train(VETERAN, output_dir=run, **sections))
    file = Path(run, "checkpoints/step-000002", name)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data if damage == "byte" else file.read_bytes()[:-9])
    if damage == "missing":
        file.unlink()
    assert everything(train(VETERAN, output_dir=run, **sections)) == expected
    printed = capsys.readouterr().out
    assert f"step-000002 is not whole: {name}" in printed and "from step 1" in printed


@pytest.mark.parametrize("lost", ["", "step-000002/rollout.json", "step-000002/manifest.json"])
def test_with_no_whole_checkpoint_nothing_is_overwritten(train, crash, run, lost):
    crash(4, **SIX)
    path = Path(run, "checkpoints", lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(run)
    with pytest.raises(ConfigError, match="no whole checkpoint"):
        train(output_dir=run, **SIX)
    assert contents(run) == before


def test_a_full_disk_spares_the_only_checkpoint(train, run, monkeypatch):
    def fsync(descriptor):
        if "step-000004/metrics" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sections = SIX | {"checkpoint": {"every": 2, "keep": 1}}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        train(output_dir=run, **sections)
    assert [f.parent.name for f in Path(run).rglob("manifest.json")] == ["step-000002"]
    assert everything(train(output_dir=run, **sections)) == everything(train(**sections))
    assert steps(run) == [6]


def test_another_config_is_refused_by_its_keys(train, run):
    train({"args": {"text": "a"}}, output_dir=run, system_envs={"MY_API_KEY": "the-first-key"})
    before = contents(run)
    with pytest.raises(ConfigError, match=r"args\.text was 'a'.*trainer\.lr was 0.02 and is now 1"):
        train(output_dir=run, trainer={"lr": 1}, cluster={})
    with pytest.raises(ConfigError, match="already holds"):
        roll.evaluate(roll.load_config(f"{run}/config.yaml"))
    assert contents(run) == before
    logging = {"MY_API_KEY": "the-next-key", "ROLL_LOG_LEVEL": "DEBUG"}
    train({"args": {"text": "a"}}, output_dir=run, system_envs=logging, eval={"every": 1})


def test_keys_that_save_memory_or_set_limits_may_change(train, run):
    train(VETERAN, output_dir=run)
    changes = {
        "trainer": {"pack_tokens": 64, "gradient_checkpointing": True, "backend": "deepspeed"},
        "sampler": {"workers": 2, "cache_gb": 0.5},
        "rollout": {"max_error_rate": 0.1},
        "system_envs": {"SERVICE": "another"},
    }
    train(VETERAN | {"timeout": 9, "eval_episodes": 1}, output_dir=run, max_steps=3, **changes)
    lines = Path(run, "log.txt").read_text().splitlines()
    [numerics] = [line for line in lines if "no longer repeats bit for bit" in line]
    assert "trainer.pack_tokens was 2048 and is now 64" in numerics and "timeout" not in numerics
    for key in ("timeout was 60", "eval_episodes was 3", "max_error_rate was 0.5", "SERVICE was"):
        assert any(key in line for line in lines), key
    ours, straight = read_metrics(run)[3], read_metrics(train(VETERAN, max_steps=3))[3]
    assert ours["train/reward"] == straight["train/reward"]
    assert ours["policy/step_kl"] == approx(straight["policy/step_kl"], rel=1e-2)


@pytest.mark.slow
@pytest.mark.full
def test_a_run_continues_on_more_ranks(start, train, tmp_path):
    sections = {"algo": {"estimator": "gae"}, "max_steps": 3, "trainer": {"lr": 1e-3}}
    train(output_dir=str(tmp_path / "run"), **sections | {"max_steps": 2})
    ranks = ["trainer.backend=deepspeed", "trainer.workers=2", "trainer.zero_stage=3"]
    output = finish(start(*ranks, "cluster.env_workers=2", sections=sections))
    assert "trainer.workers was 1 and is now 2" in output
    ours, straight = read_metrics(tmp_path / "run")[3], read_metrics(train(**sections))[3]
    assert ours["policy/step_kl"] == approx(straight["policy/step_kl"], rel=1e-2)


def test_a_users_own_files_are_no_run(train, tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 1")
    with pytest.raises(ConfigError, match=r"already holds config\.yaml"):
        train(output_dir=str(tmp_path))
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"seed: 1"}


def test_a_users_file_beside_the_model_stays(train, run):
    (card := Path(train(output_dir=run, max_steps=0), "model/README.md")).write_text("mine")
    train(output_dir=run, max_steps=1)
    assert card.read_text() == "mine"


def test_the_command_to_continue_shows_no_secret(llama, run, tmp_path, capsys, monkeypatch):
    (file := tmp_path / "mine.yaml").write_text(json.dumps(settings(llama, output_dir=run)))
    assert main(["train", "--config-name", str(file), "max_steps=0", "vars.password=hunter2"]) == 0
    assert f"max_steps=0 'vars.password=<hidden>' output_dir={run}" in capsys.readouterr().out
    assert not any(b"hunter2" in data for data in contents(run).values())


def test_a_later_format_is_refused(train, run):
    Path(train(output_dir=run, max_steps=0), "run.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="has format 99"):
        train(output_dir=run)


def test_a_run_folder_of_format_1_continues(tmp_path, monkeypatch):
    """Never make this fixture again: it stands for what users have stored."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "copy"))
    past = read_metrics("run")
    roll.train(roll.load_config("run/config.yaml", ["max_steps=4"]))
    assert read_metrics("run")[:3] == past and roll.read_episodes("run", 2)[0]["turns"]
    expected = json.loads(Path("continued.json").read_text())
    for step in (3, 4):
        turns = [turn for episode in roll.read_episodes("run", step) for turn in episode["turns"]]
        assert [turn["observation"] for turn in turns] == expected[str(step)]["observations"]
        assert [turn["value"] for turn in turns] == approx(expected[str(step)]["values"], abs=1e-4)
