"""Computes the `qa` env's named, weighted rewards. A function's parameters choose its inputs."""

import copy
import inspect
import json
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from roll.envs.calls import as_action
from roll.envs.qa.columns import column_key
from roll.envs.qa.dataset import Row
from roll.envs.qa.scorer_process import call_in_process
from roll.envs.qa.scoring import find_scorer
from roll.envs.qa.unit_tests import has_test_column, score_unit_tests
from roll.errors import ConfigError, RewardError, suggest
from roll.tools.functions import awaited
from roll.tools.sandbox.limits import read_limits
from roll.tools.sandbox.process import check_sandbox
from roll.types import Message
from roll.utils.blocking import on_main_thread
from roll.utils.imports import find

Result = tuple[float | None, dict[str, Any]]  # the score if the reward applies, and what to record

_NAMES = ("reply", "answer", "row", "messages")
_VERL_NAMES = ("solution_str", "ground_truth", "data_source", "extra_info")
_UNIT_TESTS = "unit_tests"
_EXAMPLE = "{correct: {fn: math, weight: 1.0}}"


class Reward:
    """One entry of `rewards`: a built-in scorer or a user's function, and its weight."""

    def __init__(self, name: str, entry: Any) -> None:
        entry = {"fn": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, Mapping):
            raise ConfigError(f"write it as in {_EXAMPLE}")
        keys = ["fn", "weight"] + ["limits"] * (entry.get("fn") == _UNIT_TESTS)
        if unknown := [str(key) for key in entry if key not in keys]:
            raise ConfigError(f"there is no key {unknown[0]}. {suggest(unknown[0], keys)}")
        self.name, self.function, self.weight = name, entry.get("fn", ""), entry.get("weight", 1.0)
        if not isinstance(self.function, str) or not self.function:
            raise ConfigError("fn must be math, exact, unit_tests or module:function")
        if type(self.weight) not in (int, float) or not math.isfinite(self.weight):
            raise ConfigError(f"weight must be a number, not {self.weight!r}")
        self.is_built_in = ":" not in self.function and self.function != _UNIT_TESTS  # a scorer
        if self.function == _UNIT_TESTS:
            self._limits = read_limits(entry.get("limits", {}))
            check_sandbox(self._limits)
            self._required: list[str] = []
            return
        function = find_scorer(self.function) if self.is_built_in else find(self.function)
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise ConfigError(f"{self.function} must take its arguments by name")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._takes_everything = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._parameters = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]

    def check_parameters(self, columns: Iterable[str]) -> None:
        """Raises ConfigError if the function requires a value that no row can give."""
        known = [*_NAMES, *_VERL_NAMES, *map(column_key, columns)]
        for parameter in self._required:
            if column_key(parameter) not in known:
                raise ConfigError(
                    f"rewards.{self.name}: {self.function} takes {parameter}, which is none of "
                    f"{', '.join(list(dict.fromkeys(known))[:40])}"
                )

    def needs_answer(self, columns: Iterable[str]) -> bool:
        if self.function == _UNIT_TESTS:
            return not has_test_column(columns)
        is_column = "ground_truth" in map(column_key, columns)
        return "answer" in self._required or ("ground_truth" in self._required and not is_column)

    def __call__(self, reply: str, row: Row, messages: list[Message]) -> Result:
        if self.function == _UNIT_TESTS:
            return score_unit_tests(reply, row, self._limits)
        if self.is_built_in:
            return find_scorer(self.function)(reply, row.answer), {}
        call = partial(_call, self.function, self._arguments(reply, row, messages))
        # A reward may use signals, which work only on a main thread.
        return call() if on_main_thread() else call_in_process(self.function, call)

    def _arguments(self, reply: str, row: Row, messages: list[Message]) -> dict[str, Any]:
        cells = row.cells or {}
        # A column of the same name overrides these defaults, but not `_NAMES` or `solution_str`.
        values: dict[str, Any] = {
            "ground_truth": row.ground_truth,
            "data_source": None,
            "extra_info": {},
        }
        values |= {column_key(name): cell for name, cell in cells.items()}
        values |= {"reply": reply, "solution_str": _solution(reply), "answer": row.answer}
        values |= {"row": cells, "messages": messages}
        arguments = dict(values) if self._takes_everything else {}
        for name in self._parameters:
            arguments.pop(key := column_key(name), None)
            is_own_column = name in cells and key not in (*_NAMES, "solution_str")
            value = cells[name] if is_own_column else values.get(key)
            if value is not None or name in self._required:
                arguments[name] = value
        return copy.deepcopy(arguments)  # one reward's changes must not reach the next


def read_rewards(rewards: Any) -> list[Reward]:
    """Returns the rewards that the env's `rewards` argument lists, or raises ConfigError."""
    if not isinstance(rewards, Mapping) or not rewards:
        raise ConfigError(f"rewards must give each reward a name, as in {_EXAMPLE}")
    found = []
    for name, entry in rewards.items():
        try:
            found.append(Reward(str(name), entry))
        except ConfigError as error:
            raise ConfigError(f"rewards.{name}: {error}") from None
    return found


def has_unit_tests(rewards: Any) -> bool:
    """Returns whether the env's `rewards` argument, which may be invalid, lists `unit_tests`."""
    entries = rewards.values() if isinstance(rewards, Mapping) else []
    return _UNIT_TESTS in [e.get("fn") if isinstance(e, Mapping) else e for e in entries]


def total_reward(
    rewards: list[Reward], reply: str, row: Row, messages: list[Message]
) -> tuple[float, dict[str, Any]]:
    """Returns the weighted sum of the rewards that apply, and the `info` of the env's last step."""
    scores, parts, record = [], {}, {}
    for reward in rewards:
        score, entries = reward(reply, row, messages)
        if score is not None:
            scores.append(score)
            parts[reward.name] = float(reward.weight * score)
        if entries:
            record[reward.name] = entries
    metrics = {"success": float(scores[0] >= 1)} if scores else {}
    info = {"metrics": metrics, "rewards": parts} | ({"record": record} if record else {})
    return math.fsum(parts.values()), info


def _solution(reply: str) -> str:
    """Returns verl's `solution_str`: the whole text, unless the reply has only reasoning.

    verl's functions search all of the text, so they would reward an answer that was only drafted.
    """
    action = as_action(reply)
    return "" if action.reasoning and not action.content.strip() else str(reply)


def _call(name: str, arguments: dict[str, Any]) -> Result:
    """Calls the user's function `name` (module:function), and checks what it returns."""
    score, entries = awaited(find(name)(**arguments)), {}
    if isinstance(score, Mapping) and "score" in score:
        entries = {str(key): value for key, value in score.items() if key != "score"}
        score = score["score"]
    if score is not None:
        if not hasattr(score, "__float__"):
            raise RewardError(
                f'the reward {name} must return a number, None or a dict with "score", '
                f"not a {type(score).__name__}"
            )
        if not math.isfinite(score := float(score)):
            raise RewardError(f"the reward {name} returned {score}")
    # verl's functions return NumPy values, SymPy expressions and NaN, which JSON doesn't have.
    text = json.dumps(entries, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return score, json.loads(text, parse_constant=lambda _: None)
