"""Checks what an env returns, so that a wrong shape is named where it arises."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

Message = dict[str, Any]
Observation = str | list[Message]


class ProtocolError(Exception):
    """An env returned something that the protocol doesn't allow."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one `reset` or `step` returned."""

    observation: Observation
    metrics: dict[str, float]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    instruction: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)


def read_reset(result: Any) -> Outcome:
    observation, info = _unpack(result, "reset", "observation", "info")
    return Outcome(
        observation=_observation(observation),
        metrics=_metrics(info),
        instruction=str(info.get("env_instruction") or ""),
        tools=list(info.get("tools") or []),
    )


def read_step(result: Any) -> Outcome:
    names = ("observation", "reward", "terminated", "truncated", "info")
    observation, reward, terminated, truncated, info = _unpack(result, "step", *names)
    unseen = terminated or (truncated and observation is None)
    return Outcome(
        observation="" if unseen else _observation(observation),
        metrics=_metrics(info),
        reward=_number(reward, "the reward"),
        terminated=bool(terminated),
        truncated=bool(truncated),
    )


def as_text(observation: Observation) -> str:
    if isinstance(observation, str):
        return observation
    return "\n".join(message["content"] for message in observation)


def _unpack(result: Any, method: str, *names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ProtocolError(f"{method} must return ({', '.join(names)}), not {result!r:.200}")
    if not isinstance(result[-1], Mapping):
        raise ProtocolError(f"{method} must return a dict as its info, not {result[-1]!r:.200}")
    return tuple(result)


def _observation(value: Any) -> Observation:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value:
        if all(isinstance(part, str) for part in value):
            return "\n".join(value)
        if all(_is_message(part) for part in value):
            return [dict(message) for message in value]  # the env may change its own later
    raise ProtocolError(
        "an observation must be text, or a list of chat messages with text for their content, "
        f"not {value!r:.200}"
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and isinstance(value.get("content"), str)


def _metrics(info: Mapping[str, Any]) -> dict[str, float]:
    metrics = dict(info.get("metrics") or {})
    return {str(name): _number(value, f"the metric {name}") for name, value in metrics.items()}


def _number(value: Any, what: str) -> float:
    if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
        raise ProtocolError(f"{what} must be a finite number, not {value!r:.200}")
    return float(value)
