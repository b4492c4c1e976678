"""Checkpoints that are written while training goes on, and read once."""

import asyncio
import errno
import os
import shutil
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import wait_for
from tiny import everything

from roll import ConfigError, RunError
from roll.cli import main
from roll.cluster.local import LocalClient
from roll.storage.checkpoints import Checkpoints
from roll.storage.files import Files
from roll.storage.probe import Probe, probing
from roll.training import checkpoint_state, saver
from roll.training.worker import TrainerWorker

ENV = {"type": "toy_envs:Veteran", "max_turns": 1, "max_new_tokens": 2}
QUICK = {"max_steps": 4, "debug": False, "eval": {"every": 0}, "checkpoint": {"every": 2}}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """The embedding alone then fills several files."""
    monkeypatch.setattr(checkpoint_state, "_WEIGHTS_PER_FILE", 5003)


@pytest.fixture
def run(tmp_path):
    return str(tmp_path / "run")


def saved_steps(run):
    return Checkpoints(Files(run)).steps()


def hold_writer(patch, step, until, then=lambda: None):
    """Keeps the trainer's first file of `step` unwritten until the update of `until` has ended."""
    updated = threading.Event()

    def write(checkpoints, now, name, data, real=Checkpoints.write):
        if (now, name) == (step, "trainer-0000.safetensors") and not updated.is_set():
            assert updated.wait(30), "training waited for the save"
            then()
        return real(checkpoints, now, name, data)

    def update(trainer, batch, now, *args, real=TrainerWorker.update):
        metrics = real(trainer, batch, now, *args)
        if now == until:
            updated.set()
        return metrics

    patch.setattr(Checkpoints, "write", write)
    patch.setattr(TrainerWorker, "update", update)


def test_training_goes_on_during_a_save_and_a_kill_then_loses_no_checkpoint(
    train, run, tmp_path, monkeypatch
):
    sections = QUICK | {"checkpoint": {"every": 1, "keep": 1}, "max_steps": 3}
    killed, late = tmp_path / "killed", tmp_path / "late"

    def commit(checkpoints, step, *args, real=Checkpoints.commit):
        if step == 2:
            shutil.copytree(run, killed)  # what a kill at this moment would leave
        real(checkpoints, step, *args)
        if step == 2:
            shutil.copytree(run, late)

    with monkeypatch.context() as patch:
        hold_writer(patch, step=2, until=3)
        patch.setattr(Checkpoints, "commit", commit)
        expected = everything(train(ENV, output_dir=run, **sections))
    assert (saved_steps(killed), saved_steps(late)) == ([1], [2])
    for copy in (killed, late):  # the second fails if step 3's update leaked into step 2's files
        assert everything(train(ENV, output_dir=str(copy), **sections)) == expected


def test_with_little_memory_the_update_waits_for_the_save(train, run, monkeypatch):
    waiting, copied = threading.Event(), []

    def virtual_memory():
        waiting.set()
        return SimpleNamespace(percent=99)

    def encode(file, real=checkpoint_state.StateFile.encode):
        assert waiting.wait(30)
        return real(file)

    monkeypatch.setattr(saver, "psutil", SimpleNamespace(virtual_memory=virtual_memory))
    monkeypatch.setattr(checkpoint_state.StateFile, "encode", encode)
    monkeypatch.setattr(checkpoint_state.StateFile, "copy", lambda file: copied.append(file))
    expected = everything(train(ENV, output_dir=run, **QUICK))
    assert waiting.is_set() and not copied
    shutil.rmtree(f"{run}/checkpoints/step-000004")
    assert everything(train(ENV, output_dir=run, **QUICK)) == expected


def test_an_optimiser_step_waits_for_the_file_that_is_being_encoded(train, run, monkeypatch):
    is_stepping, has_stepped = threading.Event(), threading.Event()

    def save(tensors, real=checkpoint_state.save):
        assert is_stepping.wait(30)
        has_stepped.wait(0.5)  # runs out, unless the step goes ahead
        return real(tensors)

    def copy_unwritten(self, real=saver.CheckpointSaver.copy_unwritten):
        if self._unwritten:
            is_stepping.set()
        real(self)

    def update(trainer, *args, real=TrainerWorker.update):
        metrics = real(trainer, *args)
        if is_stepping.is_set():
            has_stepped.set()
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_state, "save", save)
        patch.setattr(saver.CheckpointSaver, "copy_unwritten", copy_unwritten)
        patch.setattr(TrainerWorker, "update", update)
        expected = everything(train(ENV, output_dir=run, **QUICK))
    shutil.rmtree(f"{run}/checkpoints/step-000004")
    assert everything(train(ENV, output_dir=run, **QUICK)) == expected


def test_a_failed_background_save_stops_the_run_and_is_tried_again(train, run, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hold_writer(monkeypatch, step=2, until=3, then=fail)
    with pytest.raises(RunError, match=r"Can't save step 2: .*No space left") as error:
        train(ENV, output_dir=run, **QUICK | {"max_steps": 9})
    [step] = saved_steps(run)
    assert step in (3, 4) and f"Step {step} is saved" in error.value.__notes__[-1]
    assert os.listdir(f"{run}/checkpoints") == [f"step-{step:06d}"]


@pytest.mark.parametrize("reaches_folder", [True, False])
def test_slices_are_read_once_verified_and_exported(train, run, monkeypatch, reaches_folder):
    monkeypatch.setattr(Probe, "succeeds", lambda _: reaches_folder)
    expected, reads = everything(train(ENV, output_dir=run, **QUICK)), Counter()
    assert main(["export", run, "--out", f"{run}-out"]) == 0
    assert Path(f"{run}-out/model.safetensors").read_bytes() == expected["model.safetensors"]

    def read(files, name, real=Files.read):
        reads[name] += "trainer-" in name
        return real(files, name)

    def damage(step):
        file = max(Path(run).glob(f"checkpoints/step-00000{step}/trainer-*"))
        file.write_bytes(file.read_bytes()[:-1] + b"?")

    monkeypatch.setattr(Files, "read", read)
    damage(4)
    assert everything(train(ENV, output_dir=run, **QUICK)) == expected
    assert max(reads.values()) == 1 and reads.total() > 10
    damage(2), damage(4)
    with pytest.raises(ConfigError, match="no whole checkpoint"):
        train(ENV, output_dir=run, **QUICK)
    assert everything(run) == expected and saved_steps(run) == [2, 4]


def test_a_probe_fails_in_another_folder_and_leaves_nothing(tmp_path):
    with probing(Files(tmp_path)) as probe:
        assert probe.succeeds()
        assert not replace(probe, url=str(tmp_path / "another node's")).succeeds()
    assert not os.listdir(tmp_path)


def test_a_rank_with_other_bucket_settings_makes_no_request(url, monkeypatch):
    with probing(Files(url)) as probe, monkeypatch.context() as patch:
        assert probe.succeeds()
        patch.setenv("AWS_ACCESS_KEY_ID", "another-id")  # which the mock server would accept
        assert not probe.succeeds()
    assert not Files(url).names("")


@pytest.mark.parametrize("reaches_folder", [True, False])
def test_a_save_is_complete_without_any_answer_from_ranks_in_an_update(
    train, run, monkeypatch, reaches_folder
):
    """On Ray, a rank answers no call during an update. Here, step 3 takes until the save ends."""
    monkeypatch.setattr(Probe, "succeeds", lambda _: reaches_folder)
    is_updating, saved_meanwhile = [], []

    async def send(client, call, real=LocalClient.send):
        if call.method == "update" and call.args[1] == 3:
            is_updating.append(client)
            async with asyncio.timeout(20):
                while not saved_steps(run):
                    await asyncio.sleep(0.01)
            saved_meanwhile.extend(saved_steps(run))
            is_updating.clear()
        while client in is_updating:
            await asyncio.sleep(0.01)
        return await real(client, call)

    def write(checkpoints, step, name, data, real=Checkpoints.write):
        if reaches_folder and (step, name) == (2, "trainer-0000.safetensors"):
            wait_for(lambda: is_updating, 20)
        return real(checkpoints, step, name, data)

    monkeypatch.setattr(LocalClient, "send", send)
    monkeypatch.setattr(Checkpoints, "write", write)
    train(ENV, output_dir=run, **QUICK)
    assert saved_meanwhile == [2] and not [*Path(run).glob("checkpoints/*/receipt*")]
