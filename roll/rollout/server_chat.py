"""Stands in for Chat where a server applies the template, so that no tokenizer is needed."""

import json
from contextlib import suppress

from roll.envs.calls import Action, ToolCall
from roll.records import Message, Reply, Tools


class ServerChat:
    stop_ids: frozenset[int] = frozenset()

    def read(self, reply: Reply, tools: Tools) -> Action:
        """The calls are spelt out in the text too, so that the episode's file has them."""
        assert reply.message
        calls, lines = [], [reply.message["content"]]
        for call in reply.message.get("tool_calls", []):
            name, arguments = call["function"]["name"], {}
            with suppress(ValueError, TypeError):  # then the tool says what it lacks
                arguments = dict(json.loads(call["function"]["arguments"]))
            calls.append(ToolCall(name, arguments))
            lines.append(json.dumps({"name": name, "arguments": arguments}))
        action = Action("\n".join(filter(None, lines)))
        action.tool_calls = calls
        return action

    def as_message(self, reply: Reply, action: Action) -> Message:
        assert reply.message
        return reply.message
