"""Finds an env's class by the `type` in a config."""

import inspect
import os
import sys
from importlib import import_module
from typing import Any

from roll.errors import ConfigError, suggest

BUILT_IN = {"frozen_lake": "roll.envs.frozen_lake:FrozenLake"}


def make_env(type: str, /, **args: Any) -> Any:
    """Builds a built-in env by its name, or your own as `module:Class`."""
    return _find_class(type)(**args)


def check_env(type: str, args: dict[str, Any]) -> None:
    """Raises ConfigError if the env doesn't exist or doesn't take these arguments."""
    signature = inspect.signature(_find_class(type))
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
            "Name your own as module:Class."
        )
    if os.getcwd() not in sys.path:  # last, so that a stray file hides no installed package
        sys.path.append(os.getcwd())
    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise ConfigError(
            f"Can't import {module_name} for the env {type}: {error}. "
            "The module must be installed or in the current folder, and named without .py."
        ) from None
    if not callable(getattr(module, name, None)):
        classes = [name for name, _ in inspect.getmembers(module, inspect.isclass)]
        raise ConfigError(f"{module.__file__} has no class {name}. {suggest(name, classes)}")
    return getattr(module, name)
