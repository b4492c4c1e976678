"""Checks what an env returns, so that a wrong shape is named where it arises."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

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
    system: str | None = None
    instruction: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)


def read_reset(result: Any) -> Outcome:
    observation, info = _unpack(result, "reset", "observation", "info")
    observation, system = _observation(observation), None
    # A system message holds for the episode, also after its first turn has left the window.
    if not isinstance(observation, str) and observation[1:] and observation[0]["role"] == "system":
        system = observation.pop(0)["content"]
    return Outcome(
        observation=observation,
        metrics=_metrics(info),
        system=system,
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
        raise ProtocolError(f"{method} must return ({', '.join(names)}), not {_describe(result)}")
    if not isinstance(result[-1], Mapping):
        raise ProtocolError(f"{method} must return a dict as its info, not {_describe(result[-1])}")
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
        f"not {_describe(value)}"
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and isinstance(value.get("content"), str)


def _metrics(info: Mapping[str, Any]) -> dict[str, float]:
    metrics = dict(info.get("metrics") or {})
    return {str(name): _number(value, f"the metric {name}") for name, value in metrics.items()}


def _number(value: Any, what: str) -> float:
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ProtocolError(f"{what} must be a finite number, not {_describe(value)}")
    return float(value)


def _describe(value: Any) -> str:
    """Without its text, which may be huge or hold a secret."""
    if isinstance(value, tuple | list):
        kinds = ", ".join(type(item).__name__ for item in value[:8])
        return f"a {type(value).__name__} of ({kinds})"
    return repr(value) if value is None or isinstance(value, Real) else f"a {type(value).__name__}"
