"""Tool calls, as an env gets them."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

_ARGUMENTS = ("arguments", "parameters", "args")
_MOST_TRIED = 256  # opening braces, so that a reply of nothing else is still read quickly


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Action(str):
    """A reply's text, with the calls that it makes in its chat template's format."""

    tool_calls: list[ToolCall]


def read_calls(action: str) -> list[ToolCall]:
    return action.tool_calls if isinstance(action, Action) else json_calls(action)


def json_calls(text: str) -> list[ToolCall]:
    """Each JSON object with a name and arguments, whatever tags stand around it."""
    calls, end = [], 0
    for start in [brace.start() for brace in re.finditer(r'\{\s*"', text)][:_MOST_TRIED]:
        if start >= end:
            with suppress(ValueError, RecursionError):
                found, stop = json.JSONDecoder(strict=False).raw_decode(text, start)
                arguments = next((found[key] for key in _ARGUMENTS if key in found), None)
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                    calls.append(ToolCall(found["name"], arguments))
                    end = stop
    return calls
