"""Finds an env's class by the `type` in a config."""

import inspect
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from typing import Any

from roll.config.schema import EnvConfig
from roll.errors import ConfigError, suggest

BUILT_IN = {
    "frozen_lake": "roll.envs.frozen_lake:FrozenLake",
    "sokoban": "roll.envs.sokoban:Sokoban",
    "qa": "roll.envs.qa:QA",
    "recall": "roll.envs.recall:Recall",
}
_ADAPTERS = {"gym": "roll.envs.adapters:GymEnv", "gem": "roll.envs.adapters:GemEnv"}


def make_env(type: str, /, **args: Any) -> Any:
    """Builds a built-in env by its name, `gym:ID`, `gem:ID`, or your own as `module:Class`."""
    if adapter := adapter_of(type):
        return _find_class(_ADAPTERS[adapter])(type.partition(":")[2], **args)
    return _find_class(type)(**args)


def adapter_of(type: str) -> str | None:
    """The library that the env comes from, gym or gem. A user's own gym.py or gem.py wins."""
    prefix, colon, name = type.partition(":")
    own = name.isidentifier() and os.path.exists(f"{prefix}.py")
    return prefix if colon and prefix in _ADAPTERS and not own else None


def check_envs(envs: dict[str, EnvConfig]) -> None:
    """Raises ConfigError if an env doesn't exist or doesn't take its arguments."""
    for name, env in envs.items():
        try:
            if env.groups:
                _check(env.type, env.args)
            _check(env.type, env.args | env.eval_args)
        except ConfigError as error:
            raise ConfigError(f"envs.{name}: {error}") from None


def _check(type: str, args: dict[str, Any]) -> None:
    if adapter := adapter_of(type):
        _find_class(_ADAPTERS[adapter]).check(type.partition(":")[2], args)
        return
    cls = _find_class(type)
    forwards = hasattr(cls, "__getattr__") or not inspect.isclass(cls)  # a wrapper or a factory
    if not forwards and not (hasattr(cls, "reset") and hasattr(cls, "step")):
        raise ConfigError(f"{type} needs a reset and a step method")
    signature = inspect.signature(cls)
    if all(p.kind is not p.VAR_KEYWORD for p in signature.parameters.values()):
        for name in args.keys() - signature.parameters.keys():
            raise ConfigError(
                f"{type} takes no argument {name}. {suggest(name, signature.parameters)}"
            )
    try:
        signature.bind(**args)
    except TypeError as error:
        raise ConfigError(f"{type}: {error}") from None
    if type in BUILT_IN:  # a user's env may be costly to start, so only a worker builds it
        make_env(type, **args)


def _find_class(type: str) -> Any:
    module_name, colon, name = BUILT_IN.get(type, type).partition(":")
    if not colon:
        raise ConfigError(
            f"{type} is not a built-in env. {suggest(type, BUILT_IN)} "
            "Name others as gym:ID, gem:ID or module:Class."
        )
    if module_name == "agent" and not os.path.exists("agent.py"):
        raise ConfigError("agent: envs are not supported in this version")
    if os.getcwd() not in sys.path:  # last, so that a stray file hides no installed package
        sys.path.append(os.getcwd())
    try:
        module = _import(module_name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise ConfigError(
            f"Can't import {module_name} for the env {type}: {error}. "
            "The module must be installed or in the current folder, and named without .py."
        ) from None
    if not callable(getattr(module, name, None)):
        mine = os.path.abspath(f"{module_name}.py")
        if os.path.exists(mine) and getattr(module, "__file__", None) != mine:
            raise ConfigError(f"The installed module {module_name} hides {mine}; rename the file")
        classes = [name for name, _ in inspect.getmembers(module, inspect.isclass)]
        raise ConfigError(f"{module_name} has no class {name}. {suggest(name, classes)}")
    return getattr(module, name)


def _import(name: str) -> Any:
    if name in _ADAPTERS:  # installing GEM must not hide a user's gem.py
        mine, found = os.path.abspath(f"{name}.py"), find_spec(name)
        if found and found.origin != mine:
            return _import_file(f"_own_{name}", mine)
    return import_module(name)


@cache
def _import_file(name: str, path: str) -> Any:
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
