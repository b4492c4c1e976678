"""Renders messages as text with any chat template, working around what the template lacks.

Test conversations ("probes") reveal what a template supports. A role or a tool list that it doesn't
support is rewritten as ordinary user or system text.
"""

import json
import re
from datetime import datetime
from functools import cache
from itertools import groupby, product
from typing import Any

from jinja2 import TemplateError

from roll.envs.calls import Action
from roll.errors import ConfigError, suggest
from roll.replies.call_format import NUMBER_ARGUMENTS, PROBE_TOOL, TEXT_ARGUMENTS
from roll.replies.reasoning import (
    TAG,
    THINK_TAGS,
    ChannelReasoning,
    infer_reasoning,
    reasoning_named_in,
)
from roll.replies.tool_formats import DEFAULT_FORMAT, infer_call_format
from roll.types import Message, ToolCall, Tools, common_prefix

# REPLY is the placeholder for a sampled reply, and MARKER locates it in the rendered text. U+FDD0
# is a Unicode noncharacter, which real text doesn't contain.
MARKER = "\ufdd0reply\ufdd0"
REPLY: Message = {"role": "assistant", "content": MARKER}
TOOLS_HEADING = "You may call these tools:"
# The message keys in which chat templates may take a reply's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_call_id = "call{:05d}".format  # Mistral's templates require ids of nine letters or digits

# The test messages and the test tool with which a template is probed.
_SYSTEM: Message = {"role": "system", "content": "probe_system"}
_USER_1: Message = {"role": "user", "content": "probe_first"}
_USER_2: Message = {"role": "user", "content": "probe_next"}
_TOOL_RESULT: Message = {
    "role": "tool",
    "name": PROBE_TOOL,
    "content": "probe_result",
    "tool_call_id": _call_id(0),
}
_KEYS = {key: {"type": "string", "description": key} for key in TEXT_ARGUMENTS}
_SCHEMA = {"type": "object", "properties": _KEYS, "required": list(_KEYS)}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": PROBE_TOOL, "description": "probe", "parameters": _SCHEMA},
    }
]


class Template:
    """Wraps a tokenizer's chat template, and holds what the probes found out about it.

    Raises ConfigError if the template can't render a multi-turn conversation, or doesn't use one of
    `arguments` (model.template_args).
    """

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        if unused := arguments.keys() - words:
            name = next(iter(unused))
            nearest = suggest(name, words).partition("Choose from")[0]
            raise ConfigError(
                f"its chat template doesn't use model.template_args.{name}. {nearest}"
            )

        self.unreadable: list[str] = []  # what the template writes in a form that we can't parse
        self.needs_parts = self._needs_json_arguments = False
        # Some templates, such as vision models', render content only if it is a list of parts.
        self.needs_parts = MARKER not in self._probe([_USER_1, REPLY, _USER_2])
        two_turns = self._apply([_USER_1, REPLY, _USER_2], [], generation_prompt=False)
        if two_turns.count(MARKER) != 1 or _USER_2["content"] not in two_turns:
            raise ConfigError("its chat template doesn't show each message exactly once")
        one_turn = self._apply([_USER_1, REPLY], [], generation_prompt=False)
        # The text after a reply that ends the conversation. ChatML: "<|im_end|>\n".
        before_reply, _, self.closing = one_turn.partition(MARKER)
        # The text between a reply and the next user text. ChatML: "<|im_end|>\n<|im_start|>user\n".
        self.separator = two_turns.partition(MARKER)[2].partition(_USER_2["content"])[0]
        first_prompt = self._probe([_USER_1])
        without_prompt = self._probe([_USER_1], generation_prompt=False)
        self.always_adds_generation_prompt = first_prompt == without_prompt
        # The text between the generation prompt and a past answer, such as gpt-oss's channel name.
        self.answer_prefix = text_after(first_prompt, before_reply)

        system = self._probe([_SYSTEM, _USER_1, REPLY, _USER_2])
        self.keeps_system = "probe_system" in system.partition(MARKER)[0]
        self.lists_tools = PROBE_TOOL in self._probe([_USER_1], _TOOLS)
        self.shows_tool_results = self._shows_after_reply(_TOOL_RESULT)
        self.shows_late_system = self._shows_after_reply(_SYSTEM)
        self.all_roles_example = two_turns + system + self._probe([_USER_1, REPLY, _TOOL_RESULT])
        self._probe_reasoning()
        self._probe_tool_calls()
        self.supports_tools = self.lists_tools and self.call_format is not DEFAULT_FORMAT

    def _shows_after_reply(self, message: Message) -> bool:
        """Returns whether the template supports the role of `message` after a reply.

        Some templates render every unknown role as the assistant, which doesn't count as support.
        """
        as_reply = self._probe([_USER_1, REPLY, message | {"role": "assistant"}])
        text = self._probe([_USER_1, REPLY, message])
        return message["content"] in text.partition(MARKER)[2] and text != as_reply

    def _probe_reasoning(self) -> None:
        """Finds the message field that holds reasoning, and the tags that surround it."""
        self._reasoning_field, found = "", None
        # Gemma 4 writes reasoning only before a tool call.
        call = self._tool_call_message("", [ToolCall(PROBE_TOOL, TEXT_ARGUMENTS)])
        for reply, field in product([REPLY, call], REASONING_FIELDS):
            text = self._probe([_USER_1, reply | {field: "probe_thought"}], generation_prompt=False)
            before, shown, after = text.partition("probe_thought")
            if shown:
                opening = text_after(self._probe([_USER_1]), before)
                if not TAG.search(opening):  # the generation prompt already holds the opening tag
                    opening = before[
                        max((tag.start() for tag in TAG.finditer(before)), default=0) :
                    ]
                closing = TAG.search(after)
                end = after.find(MARKER) if MARKER in after else closing.end() if closing else 0
                self._reasoning_field, found = field, infer_reasoning(opening, after[:end])
                self.unreadable += [] if found else ["reasoning"]
                break
        found = found or reasoning_named_in(str(self._tokenizer.chat_template))
        self.knows_reasoning, self.reasoning = bool(found), found or THINK_TAGS

    def _probe_tool_calls(self) -> None:
        """Finds the template's tool call format, and the text that it writes after a call."""
        header_ends = (
            self.reasoning.header_ends if isinstance(self.reasoning, ChannelReasoning) else ()
        )

        def render_calls(arguments: dict[str, Any], count: int = 1) -> str:
            """Returns the template's text for `count` test calls, without the rest of the turn."""
            message = self._tool_call_message("", [ToolCall(PROBE_TOOL, arguments)] * count)
            text = self._probe([_USER_1, message], _TOOLS, generation_prompt=False)
            text = text_after(self._probe([_USER_1], _TOOLS), text)
            text = text if header_ends else text.rpartition(self.reasoning.closing)[2]
            return text.removeprefix(self.answer_prefix).removesuffix(self.closing)

        # Some templates take a call's arguments as a JSON string, and others as a dict.
        self._needs_json_arguments = "text_b" not in render_calls(TEXT_ARGUMENTS)
        example = render_calls(TEXT_ARGUMENTS)
        found = infer_call_format(example, render_calls(NUMBER_ARGUMENTS), header_ends)
        self.call_format = found or DEFAULT_FORMAT
        self.unreadable += ["tool calls"] if "text_b" in example and not found else []
        # Some templates refuse more than one call in a message.
        self._max_calls = None if render_calls(TEXT_ARGUMENTS, 2) else 1
        call = self._tool_call_message("", [ToolCall(PROBE_TOOL, {"key_a": MARKER})])
        after_call = self._probe([_USER_1, call, _TOOL_RESULT], _TOOLS).partition(MARKER)[2]
        separator, shown, _ = after_call.partition(_TOOL_RESULT["content"])
        # The text between a call's last argument value and the tool's result. Empty if the
        # template can't render a tool call followed by its result.
        self.call_separator = separator if found and shown else ""
        ends_with_call = self._probe([_USER_1, call], _TOOLS, generation_prompt=False)
        # The text after the last argument value of a call that ends the conversation.
        self.call_closing = ends_with_call.partition(MARKER)[2]

    def render(self, messages: list[Message], tools: Tools) -> str:
        """Returns the conversation as text, ending with the generation prompt.

        exported_template.py repeats this method's changes to the messages in Jinja.
        """
        messages = self._adapt_roles(messages)
        if tools and not self.supports_tools:
            listed = [TOOLS_HEADING, *(json.dumps(tool, ensure_ascii=False) for tool in tools)]
            lines = [*([] if self.lists_tools else listed), self.call_instructions()]
            messages = _add_to_system(messages, "\n".join(lines))
        if not self.keeps_system and messages[1:] and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [prepend_text(first, system["content"]), *rest]
        return self._apply(messages, tools if self.lists_tools else [], generation_prompt=True)

    def after_user(self, reply: Message | None = None) -> str:
        """Returns the text after a user's message: `reply`, or else the generation prompt."""
        messages = [_USER_1, reply] if reply else [_USER_1]
        text = self._apply(messages, [], generation_prompt=not reply)
        return text.partition(_USER_1["content"])[2]

    def assistant_message(self, action: Action) -> Message:
        """Returns a past reply as a message, with reasoning and calls in the template's fields.

        What the template has no field for stays in the text, in the form that the model wrote.
        """
        reasoning, extra = self.reasoning, {}
        text = self._strip_answer_prefix(action)
        if self.knows_reasoning and text.lstrip().startswith(reasoning.closing):
            text = text.partition(reasoning.closing)[2].lstrip()  # the reasoning was empty
        has_calls = bool(action.tool_calls and self.call_separator)
        keeps_calls_as_text = bool(action.tool_calls or action.malformed_calls) and not has_calls
        if action.reasoning and self._reasoning_field:
            extra[self._reasoning_field] = action.reasoning
            after_reasoning = text.rpartition(reasoning.closing)[2].lstrip()
            text = after_reasoning if keeps_calls_as_text else action.content
        elif has_calls or (action.reasoning and not action.content and not keeps_calls_as_text):
            # Built anew, because the text holds the calls, or reasoning that was never closed.
            thought = f"{reasoning.opening}{action.reasoning}{reasoning.before_answer}"
            if has_calls or self.knows_reasoning:
                text = (thought if action.reasoning else "") + action.content
        if has_calls:
            message = self._tool_call_message(text, action.tool_calls[: self._max_calls]) | extra
            if self._probe([_USER_1, message], generation_prompt=False):
                return message
            return message | {"content": ""}  # gpt-oss takes reasoning or content, but not both
        message = REPLY | {"content": text} | extra
        # Some templates raise on an empty reply, or on reasoning that was cut off. That must not
        # end the episode, so such a reply is shown as a space.
        return message if self._probe([_USER_1, message, _USER_2]) else REPLY | {"content": " "}

    def _strip_answer_prefix(self, text: str) -> str:
        """Returns the text after the answer prefix, since the template writes that prefix itself.

        If the prefix names a channel, as in gpt-oss, earlier channels are dropped too.
        """
        if not self.answer_prefix.strip() or "</think>" in self.answer_prefix:
            return text.removeprefix(self.answer_prefix)
        return text.rpartition(self.answer_prefix)[2]

    def _adapt_roles(self, messages: list[Message]) -> list[Message]:
        """Rewrites tool results and later system messages into a form that the template shows."""
        adapted: list[Message] = []
        any_as_user = False
        for role, same in groupby(messages, lambda message: message["role"]):
            run = list(same)
            as_user = role == "system" and bool(adapted) and not self.shows_late_system
            if role == "tool":
                run = [{"name": "tool", "tool_call_id": _call_id(n)} | m for n, m in enumerate(run)]
                if self.call_separator and adapted[-1:] == [REPLY]:
                    # Some templates show a tool result only after a call, so the placeholder
                    # becomes a dummy call, with MARKER as its last argument value.
                    *first, last = [result["name"] for result in run[: self._max_calls]]
                    calls = [ToolCall(name, {}) for name in first]
                    calls.append(ToolCall(last, {"key_a": MARKER}))
                    adapted[-1] = self._tool_call_message("", calls)
                elif not self.shows_tool_results and not (adapted and "tool_calls" in adapted[-1]):
                    tagged = (
                        join_contents("<tool_response>\n", m["content"], "\n</tool_response>")
                        for m in run
                    )
                    run, as_user = [{"content": content} for content in tagged], True
            any_as_user |= as_user
            if as_user:
                run = [{"role": "user", "content": m["content"]} for m in run]
            for message in run:
                if any_as_user and adapted and adapted[-1]["role"] == message["role"] == "user":
                    # Merged because many templates require the roles to alternate.
                    content = join_contents(adapted.pop()["content"], "\n", message["content"])
                    message = message | {"content": content}
                adapted.append(message)
        return adapted

    def call_instructions(self) -> str:
        """Returns the system text on how to call a tool, for a template without tool support."""
        example = self.call_format.example.replace(PROBE_TOOL, "TOOL").replace("key_", "ARGUMENT_")
        return f"To call a tool, write:\n{example.replace('text_', 'VALUE_').strip()}"

    def _tool_call_message(self, content: str, calls: list[ToolCall]) -> Message:
        functions = [
            {
                "name": n,
                "arguments": json.dumps(a, ensure_ascii=False) if self._needs_json_arguments else a,
            }
            for n, a in calls
        ]
        listed = [
            {"id": _call_id(n), "type": "function", "function": f} for n, f in enumerate(functions)
        ]
        return {"role": "assistant", "content": content, "tool_calls": listed}

    def _probe(
        self, messages: list[Message], tools: Tools | None = None, generation_prompt: bool = True
    ) -> str:
        """Returns the rendered text, or an empty string if the template rejects the messages."""
        try:
            return self._apply(messages, tools or [], generation_prompt)
        except (TemplateError, TypeError):
            return ""

    def _apply(self, messages: list[Message], tools: Tools, generation_prompt: bool) -> str:
        if self.needs_parts:
            messages = [m | {"content": as_parts(m["content"])} for m in messages]
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=_with_fixed_date(self._tokenizer.get_chat_template(tools=tools or None)),
            add_generation_prompt=generation_prompt,
            tokenize=False,
            **self._arguments,
        )


def as_parts(content: str | list[Message]) -> list[Message]:
    """Returns a message's content as a list of text and image parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def join_contents(*contents: str | list[Message]) -> str | list[Message]:
    """Concatenates message contents. The result is a string if all of the contents are text.

    Adjacent text parts are merged, because some templates strip the whitespace around each part.
    """
    parts: list[Message] = []
    for part in (part for content in contents for part in as_parts(content)):
        if parts and part["type"] == parts[-1]["type"] == "text":
            part = part | {"text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts


def prepend_text(message: Message, text: str) -> Message:
    """Returns `message` with `text` and a blank line before its content."""
    return message | {"content": join_contents(f"{text}\n\n", message["content"])}


@cache
def _with_fixed_date(source: str) -> str:
    """Returns the template's source with a constant date, so that a run repeats on any day."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda m: m[1] + datetime(2025, 1, 1).strftime(m[2]) + m[1], source)


def _add_to_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def text_after(prompt: str, text: str) -> str:
    """Returns the rest of `text` after its common prefix with `prompt`.

    If the two first differ inside a <tag>, the result starts with that whole tag.
    """
    same = re.sub(r"<[^<>]*$", "", prompt[: common_prefix(prompt, text)])
    return text[len(same) :]
