"""Parses replies with transformers' parser, using the tokenizer's `response_template`."""

from typing import Any, Self

from roll.chat.template import REASONING_FIELDS, Template
from roll.replies.arguments import PARSE_ERRORS, parameters_by_name, typed_call
from roll.replies.call_format import CUT_OFF, MAX_CALLS
from roll.replies.tool_formats import DEFAULT_FORMAT, call_from_json
from roll.types import Finish, MalformedCall, ToolCall, Tools

# After each tag, transformers rescans all the text that it holds. Small chunks keep that cheap.
_CHUNK = 1024


class ResponseSchema:
    """Wraps transformers' streaming parser, since `parse_response` hides unclosed tool calls."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer = tokenizer
        self._compiled = load_response_template(tokenizer.response_template)

    @classmethod
    def if_needed(cls, tokenizer: Any, template: Template) -> Self | None:
        """Returns a parser if only `response_template` gives the call or reasoning format.

        Otherwise roll's parser is better: the published response templates strip an argument's
        indentation, and let an argument with no closing tag swallow the next one.
        """
        fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        adds_calls = "tool_calls" in fields and template.call_format is DEFAULT_FORMAT
        adds_reasoning = not template.knows_reasoning and any(
            name in fields and fields[name].get("close") != template.reasoning.closing
            for name in REASONING_FIELDS
        )
        return cls(tokenizer) if adds_calls or adds_reasoning else None

    def parse(
        self, prompt_end: str, text: str, tools: Tools, finish: Finish
    ) -> tuple[str, str, list[ToolCall], list[MalformedCall]]:
        """Returns a reply's content, reasoning, calls and malformed calls."""
        stream = self._tokenizer.get_response_parser(self._compiled, prefix=prompt_end)
        events: list[dict[str, Any]] = []
        calls, malformed, schemas = [], [], parameters_by_name(tools)
        try:
            for start in range(0, len(text), _CHUNK):
                events += stream.feed(text[start : start + _CHUNK])
            # A delimiter at the very end is held back until the parser sees what follows it.
            events += stream.feed(" ")
            closed_by_model = len(events)
            events += stream.finalize()[1]
        except (*PARSE_ERRORS, LookupError):
            closed_by_model = len(events)
            malformed.append(MalformedCall("", CUT_OFF if finish == "length" else "invalid syntax"))
        for index, event in enumerate(events):
            if (event["type"], event["field"]) == ("region_close", "tool_calls"):
                try:
                    if finish == "length" and index >= closed_by_model:
                        raise ValueError(CUT_OFF)
                    value = event["value"]
                    for call in map(call_from_json, value if isinstance(value, list) else [value]):
                        calls.append(typed_call(call, schemas.get(call.name)))
                except PARSE_ERRORS as error:
                    malformed.append(MalformedCall("", str(error)))

        def text_of(*fields: str) -> str:
            chunks = (e for e in events if e["type"] == "region_chunk" and e["field"] in fields)
            return "".join(chunk["text"] for chunk in chunks).strip()

        limit = MAX_CALLS if tools else 0
        return text_of("content"), text_of(*REASONING_FIELDS), calls[:limit], malformed[:limit]
