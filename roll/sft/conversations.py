"""Turns a row in OpenAI's, ShareGPT's or TRL's format into a checked conversation."""

import json
import re
from base64 import b64encode
from pathlib import Path
from typing import Any, NamedTuple

from roll.chat.template import join_contents
from roll.envs.qa.image_cells import IMAGE_MARK, image_bytes, image_file, source_in_part
from roll.errors import ConfigError
from roll.rollout.agents.apis.common import function_tool, join_parts, picture_from_base64
from roll.rollout.agents.request import ApiError
from roll.rollout.env_managers import as_chat_content
from roll.types import Message, Picture, ToolCall, Tools

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function"], "tool"),
}


class WrittenReply(NamedTuple):
    """An assistant's message in the data."""

    content: str
    calls: list[ToolCall]
    reasoning: str
    is_trained: bool
    is_in_prompt: bool = False  # in a TRL row's `prompt`, so RL would never have sampled it


class Conversation(NamedTuple):
    messages: list[Message | WrittenReply]  # the last is a trained reply
    tools: Tools
    has_images: bool


def read_conversation(row: Any, folder: Path) -> Conversation | None:
    """Returns the row's conversation, or None for an empty row. Raises ConfigError for a bad one.

    An image's relative path starts from `folder`, or else from the current folder.
    """
    if row is None or not any((row := _fields(row, "a row")).values()):
        return None
    images = row.get("images") or row.get("image") or []
    images = images if isinstance(images, list) else [images]
    reader = _MessageReader([*images], folder)
    messages: list[Message | WrittenReply] = []
    for number, (message, may_train) in enumerate(_given_messages(row), 1):
        try:
            messages.append(reader.read(message, may_train))
        except (ConfigError, ApiError) as error:
            raise ConfigError(f"message {number}: {error}") from None
    if images and len(reader.unplaced_images) == len(images):
        reader.put_images_first(messages)
    if reader.unplaced_images:
        raise ConfigError(f"the row has more images than its messages have places ({IMAGE_MARK})")
    while messages and not (isinstance(messages[-1], WrittenReply) and messages[-1].is_trained):
        messages.pop()
    if not messages:
        raise ConfigError("there is no assistant message to train on")
    if isinstance(first := messages[0], WrittenReply):
        raise ConfigError("the first message is the assistant's, so it has no prompt")
    if row.get("system") and first["role"] != "system":
        messages.insert(0, reader.read({"role": "system", "content": row["system"]}, False))
    tools = [*map(_tool, _list(row.get("tools") or [], "tools"))]
    return Conversation(messages, tools, reader.has_images)


def _given_messages(row: dict[str, Any]) -> list[tuple[Any, bool]]:
    """Returns (message, may_train) pairs. `may_train` is False in a TRL row's prompt."""
    for name in ("messages", "conversations", "conversation"):
        if row.get(name) is not None:
            return [(message, True) for message in _list(row[name], name)]
    if row.get("prompt") is None or row.get("completion") is None:
        raise ConfigError(
            "a row needs messages, conversations, or both prompt and completion. This row has "
            + ", ".join(name[:40] for name in [*row][:20])
        )

    def as_messages(name: str, role: str) -> list[Any]:
        is_text = isinstance(row[name], str)
        return [{"role": role, "content": row[name]}] if is_text else _list(row[name], name)

    prompt, completion = as_messages("prompt", "user"), as_messages("completion", "assistant")
    return [*((m, False) for m in prompt), *((m, True) for m in completion)]


class _MessageReader:
    """Converts one row's messages in order, as the chat endpoint converts an agent's messages."""

    def __init__(self, images: list[Any], folder: Path) -> None:
        self.unplaced_images, self._folder = images, folder
        self._has_image_column, self.has_images = bool(images), False
        self._unanswered: list[tuple[Any, str]] = []  # each open tool call's id and name

    def read(self, given: Any, may_train: bool) -> Message | WrittenReply:
        message = _fields(given, "a message")
        given_role = message.get("role") or message.get("from")
        if not (role := _ROLES.get(speaker := str(given_role).strip().lower())):
            raise ConfigError(f"the role is {given_role!r:.40}, and not one of {', '.join(_ROLES)}")
        content = message.get("content", message.get("value"))
        if role == "assistant":
            if speaker == "function_call":
                message, content = message | {"tool_calls": content}, None
            return self._reply(message, content, may_train)
        plain = {"role": role, "content": as_chat_content(self._content(content, role))}
        return plain | {"name": self._tool_name(message)} if role == "tool" else plain

    def put_images_first(self, messages: list[Message | WrittenReply]) -> None:
        """Puts the row's images before the first user message's text, as TRL and `qa` do."""
        for message in messages:
            if not isinstance(message, WrittenReply) and message["role"] == "user":
                try:
                    shown = self._content([{"type": "image"}] * len(self.unplaced_images), "user")
                except ApiError as error:
                    raise ConfigError(str(error)) from None
                message["content"] = join_contents(as_chat_content(shown), message["content"])
                return

    def _reply(self, message: dict[str, Any], content: Any, may_train: bool) -> WrittenReply:
        given = _parsed(message.get("tool_calls") or message.get("function_call") or [], "a call")
        listed = given if isinstance(given, list) else [given]
        calls = [_fields(call, "a tool call") for call in listed]
        names = ("reasoning_content", "reasoning", "thinking")
        reasoning = next(filter(None, map(message.get, names)), "")
        if not isinstance(reasoning, str):
            raise ConfigError(f"the reasoning must be text, not {_kind(reasoning)}")
        if (weight := message.get("weight")) not in (None, 0, 1):
            raise ConfigError(f"weight must be 0 or 1, not {weight!r:.40}")
        text = "" if content is None and calls else self._content(content, "assistant")
        is_trained = may_train and weight != 0
        reply = WrittenReply(str(text), [*map(_call, calls)], reasoning, is_trained, not may_train)
        self._unanswered = [(c.get("id"), r.name) for c, r in zip(calls, reply.calls, strict=True)]
        return reply

    def _tool_name(self, message: dict[str, Any]) -> str:
        """Returns the name of the call with the result's id, or else of the next open call."""
        ids = [id for id, _ in self._unanswered]
        index = ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0
        called = self._unanswered.pop(index)[1] if ids else "tool"
        return str(message.get("name") or called)

    def _content(self, content: Any, role: str) -> str | tuple[str | Picture, ...]:
        if isinstance(content, str) and not self._has_image_column:
            return content
        if isinstance(content, str):
            pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
            content = [{"type": "image"} if piece == IMAGE_MARK else piece for piece in pieces]
        if not isinstance(content, list):
            raise ConfigError(f"the content must be text or a list of parts, not {_kind(content)}")
        joined = join_parts(map(self._part, content))
        if not isinstance(joined, str) and role not in ("user", "tool"):
            raise ConfigError("only a user's message or a tool's result can hold an image")
        return joined

    def _part(self, given: Any) -> str | Picture:
        if isinstance(given, str):
            return given
        part = _fields(given, "a part of the content")
        if part.get("type") not in ("image", "image_url"):
            if not isinstance(part.get("text"), str):
                raise ConfigError(
                    f"a part of type {part.get('type')!r:.40} is not text or an image"
                )
            return part["text"]
        self.has_images = True
        if source := source_in_part(part):
            return self._picture(source)
        if not self.unplaced_images:
            raise ConfigError("the messages have more places for images than the row has images")
        return self._picture(self.unplaced_images.pop(0))

    def _picture(self, source: Any) -> Picture:
        data = image_bytes(image_file(source, self._folder))
        return picture_from_base64(b64encode(data).decode())


def _call(call: dict[str, Any]) -> ToolCall:
    function = _function(call, "a tool call")
    arguments = _parsed(function.get("arguments") or {}, "a call's arguments")
    if not isinstance(arguments, dict):
        raise ConfigError(f"a call's arguments must be a JSON object, not {_kind(arguments)}")
    return ToolCall(function["name"], arguments)


def _tool(tool: Any) -> dict[str, Any]:
    return function_tool(_function(_fields(tool, "a tool"), "a tool"))


def _function(entry: dict[str, Any], what: str) -> dict[str, Any]:
    """Returns a tool's or a call's function, which OpenAI nests and ShareGPT doesn't."""
    function = _fields(entry.get("function", entry), what)
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ConfigError(f"{what} has no name")
    return function


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Returns a JSON object with its keys in lower case."""
    if not isinstance(value := _parsed(value, what), dict):
        raise ConfigError(f"{what} must be a JSON object, not {_kind(value)}")
    return {key.strip().lower(): item for key, item in value.items()}


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := _parsed(value, what), list):
        raise ConfigError(f"{what} must be a list, not {_kind(value)}")
    return value


def _parsed(value: Any, what: str) -> Any:
    """Parses text as JSON, since datasets often store a nested value as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{what} can't be read as JSON: {error}") from None


def _kind(value: Any) -> str:
    return "null" if value is None else f"a value of type {type(value).__name__}"
