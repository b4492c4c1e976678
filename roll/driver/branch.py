"""Implements `resume_from`: copies another run's checkpoint into a new run folder.

The copy leaves out any state that doesn't fit the new config. From then on the new run (the branch)
resumes from its own checkpoint like any other, and never needs the old run again.
"""

import logging
from contextlib import suppress
from dataclasses import replace

import safetensors.numpy

from roll.config.resuming import dropped_entries, fixed_changes
from roll.config.schema import Config
from roll.debug.recorded_run import RecordedRun
from roll.driver.kept import VALUE_HEAD, KeptCheckpoint
from roll.errors import ConfigError
from roll.model.files import INITIAL_MODEL, fetch_model, fetch_run_model, model_shape
from roll.storage.checkpoints import TRAINER, Checkpoints, undo_batch
from roll.storage.episodes import copy_states, read_states
from roll.storage.files import Files
from roll.storage.slices import INDEX_FILE, decode_index, encode_index
from roll.types import FileChunk, RolloutState, Slot

log = logging.getLogger(__name__)
# A batch collected for a later step is discarded if a key with one of these prefixes has changed.
_ROLLOUT_KEYS = ("seed", "model.", "envs.", "rollout.")


def trains_same_parameters(config: Config, old: Config) -> bool:
    """Whether both configs train the same parameters, so that the trainer's state carries over."""

    def trained(each: Config) -> tuple[object, ...]:
        return each.model.lora, each.uses_images, each.trains_vision

    return trained(config) == trained(old)


def check_same_architecture(config: Config, source: RecordedRun) -> None:
    """Raises ConfigError if `model.path` has changed to a model that the checkpoint can't fit."""
    old, shapes = source.config, []
    if config.model.path != old.model.path:
        with suppress(ConfigError):  # the usual reason for a new path is that the old one is gone
            before = fetch_run_model(source.files.url, old.model.path)
            shapes = [model_shape(before), model_shape(fetch_model(config.model.path, False))]
    if shapes and shapes[0] != shapes[1]:
        raise ConfigError(
            f"resume_from: the checkpoint was trained from {old.model.path}, and doesn't fit the "
            f"model at {config.model.path}"
        )


def write_branch(source: KeptCheckpoint, config: Config, files: Files) -> None:
    """Writes the first checkpoint of the run in `files`, and logs what it couldn't keep."""
    old, step, target = source.run.config, source.step, Checkpoints(files)
    changes = [each for each in fixed_changes(config, old) if not each.startswith("resume_from")]
    log.info("Branching from %s. Changed: %s", source.url, "; ".join(changes) or "nothing")
    if dropped := dropped_entries(config, old):
        log.warning("The other run also had %s, which this config lacks", ", ".join(dropped))
    is_rollout_changed = any(change.startswith(_ROLLOUT_KEYS) for change in changes)
    is_model_changed = any(change.startswith("model.") for change in changes)
    copied = ("metrics.jsonl", *[TRAINER, INDEX_FILE] * trains_same_parameters(config, old))
    copied += () if is_model_changed else ("sampler-",)
    drops_critic = old.algo.used_critic not in (None, config.algo.used_critic)

    files.remove("checkpoints")  # what an interrupted start may have left
    target.begin(step)
    with source.reading() as checkpoints:
        for file in checkpoints.read_checked(step, lambda _: True):
            if file[0].startswith(copied):
                target.add(step, _without_critic(*file) if drops_critic else file)
        state = checkpoints.read_rollout_state(step, old.rollout.max_error_rate)
    _warn_of_trainer_changes(config, source.run)
    for ahead in sorted(state.batches, reverse=True):
        if is_rollout_changed:
            _not_kept(f"the batch collected for step {ahead}, whose tasks are played again")
            _replay_batch(state, ahead, read_states(source.run.files, ahead))
        else:  # for `roll replay`
            copy_states(source.run.files, files, ahead)
    _fit_to_envs(state, config, old)
    if is_model_changed:
        state.probe_prompts = []
    if drops_critic or not trains_same_parameters(config, old):
        state.critic = []
    target.add_rollout_state(step, state)
    target.write_manifest(step)


def _not_kept(what: str) -> None:
    log.warning("resume_from can't keep %s", what)


def _warn_of_trainer_changes(config: Config, source: RecordedRun) -> None:
    old = source.config
    is_path_changed = config.model.path != old.model.path
    has_initial_model = source.files.exists(f"{INITIAL_MODEL}/config.json")
    if is_path_changed and has_initial_model:
        log.warning(
            "The new model.path is not loaded. The checkpoint was trained on top of its run's "
            "initial_model/, so the branch keeps that model"
        )
    if config.rollout.lag > old.rollout.lag and config.algo.importance == "none":
        log.warning("algo.importance is none, so nothing corrects for the new rollout.lag")
    critic, old_critic = config.algo.used_critic, old.algo.used_critic
    if not trains_same_parameters(config, old):
        _not_kept(
            f"the optimiser's state{' or the critic' * bool(old_critic)}, since other parameters "
            "are trained now. The checkpoint's weights are kept, and become the reference model"
        )
        return
    if old_critic and critic and critic != old_critic:
        _not_kept(f"the {old_critic} critic, so an untrained {critic} critic replaces it")
    if old_critic and not critic:
        _not_kept(f"the critic, which {config.algo.estimator} doesn't use")
    if critic and not old_critic:
        log.warning("The checkpoint has no critic, so an untrained one is added")
    if is_path_changed and not has_initial_model:
        log.warning(
            "The trained weights come from the checkpoint. Only the frozen weights and the "
            "reference model come from the new model.path"
        )


def _without_critic(name: str, data: bytes) -> FileChunk:
    if name == INDEX_FILE:
        index = decode_index(data)
        for slices in index.values():
            slices[:] = [each for each in slices if not each.name.startswith(VALUE_HEAD)]
        return encode_index(index)
    if name.startswith(TRAINER):
        tensors = safetensors.numpy.load(data).items()
        data = safetensors.numpy.save({k: v for k, v in tensors if not k.startswith(VALUE_HEAD)})
    return name, data


def _replay_batch(state: RolloutState, step: int, began_in: dict[str, bytes]) -> None:
    """Rewinds the envs' task counters and states, so that the batch of `step` is played again."""
    if began_in:
        state.batches[step] = [
            replace(episode, task=replace(episode.task, state=began_in.get(episode.task.id)))
            for episode in state.batches[step]
        ]
    undo_batch(state, step)


def _fit_to_envs(state: RolloutState, config: Config, old: Config) -> None:
    """Removes task counters and env states whose env or slot is not in the new config."""
    if config.seed != old.seed:
        _not_kept("the order of the tasks, since the seed has changed")
    envs = config.envs
    for name, env in old.envs.items():
        if name not in envs or envs[name].type != env.type:
            if state.tasks.pop(name, 0):
                why = "has another type" if name in envs else "is no longer in the config"
                _not_kept(f"the task position or state of envs.{name}, which {why}")
            state.states = {slot: s for slot, s in state.states.items() if slot.env != name}

    def exists(slot: Slot) -> bool:
        return slot.group < envs[slot.env].max_groups and slot.member < config.rollout.group_size

    if lost := [slot for slot in state.states if not exists(slot)]:
        _not_kept(f"the env states of {len(lost)} slots, which the smaller batch no longer has")
        state.states = {slot: s for slot, s in state.states.items() if exists(slot)}
