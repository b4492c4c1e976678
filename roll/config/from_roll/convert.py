"""From a config of Alibaba's ROLL to ours. Its vocabulary stays in this package."""

from collections import defaultdict
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from roll.config.from_roll.envs import read_envs
from roll.config.from_roll.learning import read_algo, read_optimiser
from roll.config.from_roll.reasons import why_unread
from roll.config.from_roll.roles import read_roles
from roll.config.from_roll.source import Source, given
from roll.errors import ConfigError


class Converted(NamedTuple):
    values: dict[str, Any]
    notes: list[str]


def is_rolls(config: DictConfig) -> bool:
    return "train_env_manager" in config.keys()  # noqa: SIM118


def convert(config: DictConfig) -> Converted:
    """Raises ConfigError with all that we can't honour."""
    file, trains = Source(config), config.get("actor_train") is not None
    steps = file.get("max_steps", int, 500) * trains
    if not trains:
        file.change("max_steps", "0, as there is no actor_train. Run this with `roll rollout`")
    roles, values = read_roles(file, trains), _read_run(file, steps)
    values |= {"model": roles.model, **read_envs(file, trains)}
    values["rollout"] |= given(max_context=file.get("sequence_length", int), lag=_lag(file))
    trainer = roles.trainer
    if trains:
        values["algo"] = read_algo(file)
        epochs = values["algo"].get("epochs", 1)
        values["algo"]["minibatches"], rates = read_optimiser(file, values, roles.copies, epochs)
        trainer |= rates
    values |= given(sampler=roles.sampler, trainer=trainer) | {"cluster": roles.cluster}
    if file.refusals:
        raise ConfigError("\n  ".join(["we can't run this ROLL config:", *file.refusals]))
    return Converted(values, _notes(file, trains))


def _read_run(file: Source, steps: int) -> dict[str, Any]:
    every, keep = max(0, file.get("save_steps", int, 50)), file.get("max_ckpt_to_keep", int)
    if keep is not None and keep <= 0:  # all
        keep = steps // (every or steps or 1) + 1
    if isinstance(file.get("resume_from_checkpoint", bool | str), str):
        file.refuse("resume_from_checkpoint", "export that model, and name it as pretrain")
    file.ignore("resume_from_checkpoint", "a run continues whenever its output_dir holds it")
    tracker, envs = file.get("track_with", str, "tensorboard").lower(), file["system_envs"]
    if tracker not in ("tensorboard", "wandb", "mlflow", "stdout"):
        file.change("track_with", f"tensorboard, as we lack {tracker}")
        tracker = "tensorboard"
    variables = {name: envs.get(name, Any) for name in envs.names() if name != "USE_MODELSCOPE"}
    if tracker == "wandb":
        variables |= given(WANDB_API_KEY=file["tracker_kwargs"].secret("api_key"))
        for name in ("project", "entity", "name", "notes", "tags", "mode"):
            value = file["tracker_kwargs"].get(name, str | list[str])
            variables[f"WANDB_{name.upper()}"] = ",".join(value) if type(value) is list else value
    for name in file["tracker_kwargs"].names() * (tracker != "wandb"):
        file["tracker_kwargs"].ignore(name, f"{tracker} takes no settings here")
    envs.ignore("USE_MODELSCOPE", "models come from a folder or the Hugging Face hub")
    return given(
        exp_name=file.get("exp_name", str),
        seed=file.get("seed", int),
        output_dir=file.get("output_dir", str),
        max_steps=steps,
        checkpoint=given(every=every, keep=keep),
        system_envs=given(**variables),
    ) | {"track_with": [tracker] * (tracker != "stdout")}


def _lag(file: Source) -> int:
    if (age := file.get("async_generation_ratio", float, 0)) not in (0, 1):
        file.change("async_generation_ratio", "a batch is at most one step old: rollout.lag")
    if age > 0 and "train_infer_correction" not in file:
        file.change("async_generation_ratio", "old tokens get weights, up to algo.importance_cap")
    return int(age > 0)


def _notes(file: Source, trains: bool) -> list[str]:
    text, keys = str(OmegaConf.to_container(file.node)), defaultdict(list)
    unread = {key: why_unread(key, text, trains) for key in file.unread()}
    for key, reason in sorted((file.ignored | unread).items()):
        keys[reason].append(key)
    changed = [f"changed {change}" for change in dict.fromkeys(file.changes)]
    return changed + [f"ignored {', '.join(names)}: {reason}" for reason, names in keys.items()]
