"""Checks a config's envs before any worker starts."""

import inspect
import logging
from typing import Any

from roll.config.schema import Config, EnvConfig
from roll.envs.registry import (
    BUILT_IN,
    REPLY_METHODS,
    adapter_of,
    env_args,
    find_agent,
    find_env,
    is_agent,
    make_env,
    step_argument,
)
from roll.envs.runner import env_deadline
from roll.errors import ConfigError, EnvTimeout, suggest
from roll.types import Split
from roll.utils.blocking import run_interruptibly

log = logging.getLogger(__name__)


def check_envs(envs: dict[str, EnvConfig], backend: str = "auto") -> None:
    """Raises ConfigError if an env doesn't exist or doesn't take its arguments.

    `backend` is `sampler.backend`. Under `random` and `expert`, each env must supply the replies.
    """
    for name, env in envs.items():
        try:
            with env_deadline(env.start_timeout, "loading the env", "start_timeout"):
                run_interruptibly(_check_agent if is_agent(env.type) else _check_env, env, backend)
        except (ConfigError, EnvTimeout) as error:
            notes = getattr(error.__cause__, "__notes__", [])  # what the env awaited at its timeout
            raise ConfigError(". ".join([f"envs.{name}: {error}", *notes])) from None


def _check_env(env: EnvConfig, backend: str) -> None:
    if env.max_groups:
        _check_type_and_args(env.type, env_args(env, "train"))
    _check_type_and_args(env.type, args := env_args(env, "eval"))
    if env.type in BUILT_IN and args.get("view") == "image" and env.manager != "vl_traj":
        raise ConfigError("view: image needs manager: vl_traj, and a vision model")
    method = REPLY_METHODS.get(backend)
    if method and env.eval_episodes and _surely_lacks(env.type, method):
        raise ConfigError(f"sampler.backend: {backend} needs {env.type}.{method}")


def _check_type_and_args(type: str, args: dict[str, Any]) -> None:
    if adapter := adapter_of(type):
        adapter.check(type.partition(":")[2], args)
        return
    cls = find_env(type)
    if _surely_lacks(type, "reset") or _surely_lacks(type, "step"):
        raise ConfigError(f"{type} needs a reset and a step method")
    _check_arguments(type, cls, args)
    if type in BUILT_IN:  # a user's env may be costly to start, so only a worker builds it
        env = make_env(type, **args)  # for `qa`, this also tries the MCP servers and the sandbox
        if hasattr(env, "close"):
            env.close()


def _check_agent(env: EnvConfig, backend: str) -> None:
    splits: list[Split] = ["train", "eval"] if env.max_groups else ["eval"]
    for args in (env_args(env, split) for split in splits):
        if adapter_of(env.type):
            _check_type_and_args(env.type, args)
        else:
            function = find_agent(env.type)
            args = step_argument(function, 0) | args
            _check_arguments(env.type, function, args, "client", "seed")
    for key in ("manager", "system_prompt", "template", "on_full_context"):
        # `manager: vl_traj` only loads the model's vision tower, for an agent that sends images.
        allowed = [EnvConfig.model_fields[key].default, *["vl_traj"] * (key == "manager")]
        if getattr(env, key) not in allowed:
            raise ConfigError(f"an agent writes its own messages, so remove {key}")
    if env.isolation == "process":
        raise ConfigError("an agent's isolation must be thread or inline")
    if backend in REPLY_METHODS:
        raise ConfigError(f"sampler.backend: {backend} has no replies for an agent")


def _check_arguments(type: str, target: Any, args: dict[str, Any], *positional: str) -> None:
    """Raises ConfigError unless `target(*positional, **args)` fits the target's signature."""
    signature = inspect.signature(target)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if not takes_any and (unknown := args.keys() - signature.parameters.keys()):
        name = next(iter(unknown))
        raise ConfigError(f"{type} takes no argument {name}. {suggest(name, signature.parameters)}")
    try:
        signature.bind(*positional, **args)
    except TypeError as error:
        raise ConfigError(f"{type}: {error}") from None


def _surely_lacks(type: str, method: str) -> bool:
    """Returns whether the env's class lacks the method.

    Returns False for a factory or a wrapper with `__getattr__`, whose methods are unknown until
    the env is built.
    """
    cls = find_env(type)
    return inspect.isclass(cls) and not hasattr(cls, "__getattr__") and not hasattr(cls, method)


def warn_of_train_eval_overlap(envs: dict[str, EnvConfig]) -> None:
    """Warns if any evaluation question of a `qa` env is also a training question.

    Questions are compared across envs too, since an evaluation file often has an env of its own.
    """
    qa_envs = {name: env for name, env in envs.items() if env.type == "qa"}
    trained = [_without_tools(e, "train") for e in qa_envs.values() if e.max_groups]
    for name, env in qa_envs.items():
        if not env.eval_episodes:
            continue
        shared, total = _without_tools(env, "eval").count_shared(trained)
        if shared:
            log.warning(
                "envs.%s: %d of the %d evaluation questions are also trained on. Set args.holdout, "
                "or give eval_args a path of its own.",
                *(name, shared, total),
            )


def _without_tools(env: EnvConfig, split: Split) -> Any:
    return make_env("qa", **env_args(env, split) | {"tools": None, "mcp": None})


def check_can_compact(config: Config) -> None:
    """Raises ConfigError if `sampler.backend` can't serve an env's `on_full_context`."""
    for name, env in config.envs.items():
        key = f"envs.{name}.on_full_context"
        if config.sampler.backend == "openai" and env.on_full_context != "stop":
            raise ConfigError(
                f"{key}: {env.on_full_context} counts the prompt's tokens, and sampler.backend: "
                f"openai has no tokenizer. Set {key}=stop"
            )
        if config.sampler.backend == "expert" and env.on_full_context == "summarize":
            log.warning("%s: an env's expert writes no summaries, so turns are only dropped", key)
