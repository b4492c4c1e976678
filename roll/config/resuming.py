"""Compares a config with the saved config of the run that it resumes, and merges the two."""

import logging
from collections.abc import Iterator
from typing import Any

from roll.config.earlier import as_when_run_began
from roll.config.loading import validate
from roll.config.schema import Config
from roll.config.secrets import HIDDEN, Redactor, without_hidden
from roll.config.section import OnResume, Section
from roll.errors import ConfigError

log = logging.getLogger(__name__)
Key = tuple[str, ...]

# By section: for each key that an old saved config may lack, the value that gives the behaviour
# from before the key existed. Never change these values, even when a default changes.
BEFORE_THE_KEY_EXISTED: dict[str, dict[str, Any]] = {
    "": {"stall_timeout": None, "resume_from": None},
    "envs.NAME": {
        "start_timeout": None,
        "overlong_penalty": 0.0,
        "failure_reward": None,
        "score_group": None,
        "judge": None,
        "on_full_context": "stop",
    },
    "rollout": {"retries": 0, "schedule": "batch"},
    "sampler": {"lockstep": True},
    "algo": {
        "episode_weight": 1.0,
        "mean_over": "auto",
        "std_over": "auto",
        "score_clip": None,
        "advantage_clip": None,
        "dual_clip": None,
        "ratio": "token",
        "average": "tokens",
        "mask_overlong": False,
        "args": {},
        "importance": "none",  # but "token" under rollout.lag: see `upgrade`
        "teacher": None,
        "critic": "joint",
    },
}
# Keys whose `auto` or `null` is resolved when a run first starts, each with the keys that the
# result depends on. A resumed run keeps the saved result, unless one of those keys has changed.
_RESOLVED_FROM = {
    "device": [],
    "threads": [],
    "model.dtype": [],
    "sampler.backend": ["device", "sampler.tensor_parallel"],
    "trainer.backend": ["trainer.workers", "trainer.zero_stage", "trainer.deepspeed"],
    "trainer.zero_stage": ["trainer.workers", "trainer.backend", "trainer.deepspeed"],
    "trainer.schedule_steps": ["trainer.schedule"],
    "algo.importance": [],  # but a branch may resolve it again: see `with_saved_values`
}
# By section: the keys whose saved value is void once one of the listed keys beside them changes.
_CHOSEN_FOR = {
    "algo": {"gamma": ["estimator"], "args": ["estimator", "loss"]},
    "envs": {"args": ["type"], "eval_args": ["type"]},
}
# Prefixes of the `system_envs` variables that can't affect training.
_HARMLESS_VARIABLES = ("ROLL_LOG_LEVEL", "RAY_PROFILING", "RAY_DEBUG", "WANDB_", "MLFLOW_")
_EFFECTS = {
    OnResume.NUMERICS: "From here on, the run may differ in its last bits from one that never "
    "stopped, so it no longer repeats bit for bit.",
    OnResume.LIMIT: "That changes results only where a call fails or is late.",
    OnResume.FREE: "That changes no training result.",
}


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a saved config's values under the current keys, with the behaviour unchanged."""
    saved = BEFORE_THE_KEY_EXISTED[""] | saved
    if saved.get("rollout", {}).get("lag"):
        saved["algo"] = {"importance": "token"} | saved.get("algo", {})
    for name, values in BEFORE_THE_KEY_EXISTED.items():
        if name in Config.model_fields:
            saved[name] = values | saved.get(name, {})
    if not saved["algo"].pop("divide_by_std", True):
        saved["algo"]["std_over"] = "none"
    old_env = BEFORE_THE_KEY_EXISTED["envs.NAME"]
    return saved | {"envs": {name: old_env | env for name, env in saved["envs"].items()}}


def with_saved_values(config: Config, saved: Config, is_branch: bool = False) -> Config:
    """Returns `config` with the saved run's values for the keys that it leaves unset or at `auto`.

    A default that has changed since the run began then can't change the run. Saved values are not
    used for keys that change no result. A mapping such as `args` counts as one value, which only a
    branch inherits: an ordinary run refuses to continue without it.
    """
    if not is_branch:
        config = as_when_run_began(config, saved)
    given, before = dict(_key_values(config, only_set=True)), dict(_key_values(saved))
    changed = {
        ".".join(key) for key, value in given.items() if value not in ("auto", before.get(key))
    }
    # A saved `algo.importance` that `auto` would not have given was the user's own choice.
    was_auto = saved.algo.importance == saved.auto_importance
    if is_branch and (was_auto or ("algo", "importance") in given):
        del before["algo", "importance"]
    values, inherited = config.model_dump(), dict(_unset_sections(config, saved))
    for key, value in _key_values(config):
        name, old = ".".join(key), before.get(key, value)
        may_inherit = is_branch or saved.resume_from or not isinstance(old, dict)
        if name in _RESOLVED_FROM:
            if value in ("auto", None) and changed.isdisjoint(_RESOLVED_FROM[name]):
                _parent_of(values, key)[key[-1]] = old
        elif key not in given and old != value and may_inherit and _can_restore(key, old, changed):
            inherited[key] = old
    kept, secrets = without_hidden({".".join(key): old for key, old in inherited.items()})
    for key in inherited:
        if (name := ".".join(key)) in kept:
            _parent_of(values, key)[key[-1]] = kept[name]
    if kept:
        listed = "; ".join(f"{name} is {old!r}" for name, old in kept.items())
        log.info("Keys that aren't set keep the run's saved values: %s", listed)
    if secrets:
        log.warning("config.yaml keeps no secrets, so %s stays unset", " and ".join(secrets))
    return validate(values)


def _can_restore(key: Key, value: Any, changed: set[str]) -> bool:
    """Whether a saved value may fill in an unset key, given the names of the keys that changed."""
    chosen_for = _CHOSEN_FOR.get(key[0], {}).get(key[-1], [])
    if any(".".join([*key[:-1], name]) in changed for name in chosen_for):
        return False
    if isinstance(value, dict):  # the other mappings, such as sampler.vllm, suit one machine
        return on_resume(key) is OnResume.FIXED
    return on_resume(key) is not OnResume.FREE


def _unset_sections(section: Section, saved: Section, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields the saved values of each optional section, such as `model.lora`, that is unset now.

    A section without `Fixed` keys, such as `cluster`, is not part of the experiment.
    """
    for name, value in section:
        if not (kind := section.nested_section(name)) or (old := getattr(saved, name)) is None:
            continue
        has_fixed_key = OnResume.FIXED in map(kind.on_resume, kind.model_fields)
        if isinstance(value, dict):
            for env in (env for env in value if env in old):
                yield from _unset_sections(value[env], old[env], (*path, name, env))
        elif value is not None:
            yield from _unset_sections(value, old, (*path, name))
        elif name not in section.model_fields_set and has_fixed_key:
            yield (*path, name), old.model_dump()


def dropped_entries(config: Config, saved: Config) -> list[str]:
    """Names the entries of the saved mappings, such as `algo.args`, that `config` lacks."""
    now = dict(_key_values(config))
    return [
        ".".join(entry)
        for key, old in _key_values(saved)
        if isinstance(old, dict) and key in now and key[-1] != "groups"
        for entry in ((*key, name) for name in old if name not in now[key])
        if on_resume(entry) is not OnResume.FREE
    ]


def check_same_experiment(
    config: Config, saved: Config, folder: str, checkpoint: str | None
) -> None:
    """Raises ConfigError if a `Fixed` key differs from its value in the saved config.

    `checkpoint` is the run's last checkpoint, which the error suggests branching from.
    """
    if refused := fixed_changes(config, saved):
        branch = f" To branch with the new values, also set resume_from={checkpoint}"
        raise ConfigError(
            f"output_dir: {folder} holds a run with another config: {'; '.join(refused)}. "
            "Restore the old values to continue that run, or choose another folder."
            + (branch if checkpoint else "")
        )


def fixed_changes(config: Config, saved: Config) -> list[str]:
    """Describes each difference that makes another experiment. Each text starts with its key."""
    return _changes(config, saved)[OnResume.FIXED]


def log_changes(config: Config, saved: Config) -> None:
    """Logs the allowed differences from the saved config, and how they affect the results."""
    changes = _changes(config, saved)
    for kind, effect in _EFFECTS.items():
        if changes[kind]:
            level = logging.WARNING if kind is OnResume.NUMERICS else logging.INFO
            log.log(level, "%s. %s", "; ".join(changes[kind]), effect)


def on_resume(key: Key) -> OnResume:
    """Returns the effect of changing a key on a resumed run.

    `key` may also point inside a key's value, as ("envs", "lake", "args", "size") does.
    """
    if key[0] == "system_envs" and key[-1].startswith(_HARMLESS_VARIABLES):
        return OnResume.FREE
    section: Any = Config
    without_env_name = key[:1] + key[2:] if key[0] == "envs" else key
    for name in without_env_name:
        if kind := section.on_resume(name):
            return kind
        section = section.nested_section(name)
    raise KeyError(key)


def _changes(config: Config, saved: Config) -> dict[OnResume, list[str]]:
    """Describes each difference between the two configs, grouped by its effect on the run.

    A secret never counts as changed, since the saved config holds only its placeholder.
    """
    redact = Redactor(config.model_dump())
    after = dict(_leaves(redact(config.model_dump(mode="json"))))
    before = dict(_leaves(saved.model_dump(mode="json")))
    changes: dict[OnResume, list[str]] = {kind: [] for kind in OnResume}
    for key in sorted(after | before):
        old, new = before.get(key), after.get(key)
        if old != new and HIDDEN not in f"{old}{new}":
            was, is_now = (repr(each[key]) if key in each else "unset" for each in (before, after))
            changes[on_resume(key)].append(f"{'.'.join(key)} was {was} and is now {is_now}")
    return changes


def _key_values(
    section: Section, only_set: bool = False, path: Key = ()
) -> Iterator[tuple[Key, Any]]:
    """Yields each config key's path and value. With `only_set`, only the keys that the user set."""
    for name, value in section:
        if only_set and name not in section.model_fields_set:
            continue
        if not section.nested_section(name):
            yield (*path, name), value
        elif isinstance(value, dict):
            for env_name, env in value.items():
                yield from _key_values(env, only_set, (*path, name, env_name))
        elif value is not None:
            yield from _key_values(value, only_set, (*path, name))


def _leaves(values: dict[str, Any], path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _parent_of(values: dict[str, Any], key: Key) -> dict[str, Any]:
    """Returns the dict, within `values`, that holds the last name of `key`."""
    for name in key[:-1]:
        values = values[name]
    return values
