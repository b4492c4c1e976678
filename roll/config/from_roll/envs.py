"""ROLL's env managers: which envs play, how often, and what the model is shown."""

import re
from string import Formatter
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from roll.config.from_roll.games import read_game
from roll.config.from_roll.source import Source, given
from roll.errors import ConfigError, suggest

_MANAGERS = {"TrajEnvManager": "traj", "StepEnvManager": "step", "VLTrajEnvManager": "vl_traj"}
_SAME = ("observation", "turn_idx", "actions_left", "max_response_length", "history")
_FIELDS = {name: name for name in _SAME} | {
    "current_observation": "observation",
    "suffix": "observation",
    "current_step": "turn_idx",
    "env_instruction": "instruction",
    "history_length": "turns_shown",
    "step_count": "turns_played",
}


def read_envs(file: Source, trains: bool) -> dict[str, Any]:
    """The sections envs, rollout and eval."""
    train, custom = file["train_env_manager"], file["custom_envs"]
    size = train.get("group_size", PositiveInt, 1)
    if trains:
        val = file["val_env_manager"]
        groups = _counts(file, train, "rollout_batch_size", size)
        played = _counts(file, val, "val_batch_size") if val.get("tags", list[str]) else {}
    else:
        val, groups, played = train, {}, _counts(file, train, "rollout_batch_size")
        file.ignore("val_env_manager", "with no actor_train, only train_env_manager plays")
    if val.get("group_size", PositiveInt, 1) > 1:
        val.change("group_size", "each evaluation episode has a seed of its own")

    envs = {}
    for tag in dict.fromkeys([*groups, *played]):
        if tag not in custom:
            raise ConfigError(f"custom_envs has no {tag}. {suggest(tag, custom.names())}")
        counts = {"groups": groups.get(tag, 0), "eval_episodes": played.get(tag, 0)}
        env = _env(file, custom[tag], train if tag in groups else val)
        envs[re.sub(r"[^\w.-]", "_", tag)] = env | counts
    for tag in set(custom.names()) - groups.keys() - played.keys():
        custom.ignore(tag, "no manager gives it an episode")
    every = max(0, file.get("eval_steps", int, 10)) if trains else None
    heat = _generating(file, train, "temperature", float)
    return {
        "envs": envs,
        "rollout": given(group_size=size, temperature=heat if trains else None),
        "eval": given(every=every, temperature=_generating(file, val, "temperature", float)),
    }


def _counts(file: Source, manager: Source, key: str, group_size: int = 1) -> dict[str, int]:
    """Shares the batch out among the manager's tags."""
    tags = manager.get("tags", list[str], [])
    weights = manager.get("num_groups_partition", list[NonNegativeInt], [1] * len(tags))
    if len(weights) != len(tags) or not sum(weights):
        raise ConfigError(f"{manager.prefix}tags needs envs, and num_groups_partition one for each")
    slots = manager.get("num_env_groups", PositiveInt, sum(weights))
    if (episodes := file.get(key, int, 128)) < 0:
        episodes = slots * manager.get("group_size", PositiveInt, 1)
        if manager.prefix == "train_env_manager." and "actor_train" in file:
            file.refuse(key, "we can't train on a whole dataset at each step; give a number")
        file.change(key, f"{episodes} episodes, as we don't know the size of the dataset")
    total = episodes // group_size
    counts = dict.fromkeys(tags, 0)
    for index, tag in enumerate(tags):  # rounding the running sum keeps the total
        start, stop = (round(total * sum(weights[:n]) / sum(weights)) for n in (index, index + 1))
        counts[tag] += stop - start
    if any(episodes * weight % (sum(weights) * group_size) for weight in weights):
        shares = ", ".join(f"{count * group_size} of {tag}" for tag, count in counts.items())
        file.change(key, f"rounded to whole groups: {shares}")
    return {tag: count for tag, count in counts.items() if count}


def _generating(file: Source, manager: Source, name: str, kind: Any) -> Any:
    own = manager["generating_args"]
    sampler = file["actor_infer"]["generating_args"]
    return (sampler if name in sampler else own).get(name, kind)


def _env(file: Source, env: Source, manager: Source) -> dict[str, Any]:
    path = env.get("env_manager_cls", str, "TrajEnvManager")
    if not (kind := _MANAGERS.get(path.rpartition(".")[2])):
        env.refuse("env_manager_cls", f"we lack {path}, and have {', '.join(_MANAGERS)}")
    if "tool_wrapper" in env:
        env.refuse("tool_wrapper", "we lack GEM's tools; our qa env takes Python functions")
    game, turns = read_game(env)
    tokens = [
        env.get("max_tokens_per_step", int),
        _generating(file, manager, "max_new_tokens", int),
    ]
    template = _template(env, kind)
    history = None
    if kind == "step":
        history = env.get("history_length", int) if "{history}" in (template or "") else 0
        env.change("env_manager_cls", "{history} lists the past turns in our own words")
    return game | given(
        manager=kind or "traj",
        max_turns=min(filter(None, [env.get("max_steps", int), turns]), default=None),
        max_new_tokens=min(filter(None, tokens), default=None),
        stop=_generating(file, manager, "stop_strings", list[str] | str),
        history=history,
        system_prompt=env.get("agent_system_template", str),
        template=template,
    )


def _template(env: Source, kind: str | None) -> str | None:
    key, around = "agent_template", ("pre_step_template", "next_step_template")
    if kind == "vl_traj" and any(name in env for name in around):
        key, text = " or ".join(around), "{observation}".join(env.get(n, str, "") for n in around)
    elif not (text := env.get(key, str)):
        return None
    try:
        pieces = [piece[:2] for piece in Formatter().parse(text)]
    except ValueError as error:
        raise ConfigError(f"{env.prefix}{key}: {error}") from None
    names, template = {name for _, name in pieces}, ""
    for literal, name in pieces:
        template += literal.replace("{", "{{").replace("}", "}}")
        if name == "suffix" and names & {"observation", "current_observation"}:
            env.change(key, "{suffix} is left out, as our {observation} holds the board")
        elif name in _FIELDS:
            template += f"{{{_FIELDS[name]}}}"
        elif name is not None:
            env.refuse(key, f"we lack the field {{{name}}}")
    return template
