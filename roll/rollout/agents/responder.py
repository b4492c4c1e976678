"""Answers an agent's chat requests with sampled replies, and records them as turns."""

import asyncio
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from roll.chat.renderer import Renderer
from roll.envs.calls import Action
from roll.envs.protocol import as_text, pictures
from roll.replies.reasoning import THINK_TAGS
from roll.rollout.agents.history import (
    Conversation,
    History,
    SampledReply,
    prompt_ids,
    server_messages,
)
from roll.rollout.agents.request import AgentMessage, ApiError, ChatChoice, ChatRequest, as_json
from roll.rollout.episode import EpisodeRunner, make_turn
from roll.types import End, Ids, Message, NoReply, Tools, Turn, common_prefix

_NOT_RUN = "Error: this call was not run, because another call in the same reply is malformed"


class _Attempt(NamedTuple):
    """One reply that is about to be sampled."""

    conversation: Conversation
    hidden: Conversation  # the end of `conversation` that the agent hasn't seen
    prompt: Ids


class Responder:
    """Answers the chat requests of one episode, with the settings and sampler of `runner`."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self._runner, self._history = runner, History()
        self._replies_by_turn: dict[int, SampledReply] = {}
        self._turns_requested = 0
        # Why the latest request was refused, if that ends the episode. A later reply clears it.
        self.refusal: End | None = None

    async def respond(self, request: ChatRequest) -> list[ChatChoice]:
        """Returns the replies to one chat request, or raises ApiError if the request is refused.

        A reply with a malformed tool call is not returned. The model gets a tool error instead,
        and replies again.
        """
        self._check_images(request.messages)
        request = self._with_schema_shown(request)
        conversation = self._history.conversation(request.messages)
        attempts = [self._prepare(request, conversation, [])] * request.n
        choices: list[ChatChoice] = []
        while attempts:  # in rounds, so that turn numbers don't depend on which reply is faster
            numbers = self._reserve_turns(attempts)
            await asyncio.gather(*map(self._sample, [request] * len(attempts), attempts, numbers))
            attempts = []
            for number in numbers:
                sampled = self._replies_by_turn[number]
                if errors := _tool_errors(sampled.action):
                    hidden: Conversation = [*sampled.hidden, sampled, *errors]
                    attempts.append(self._prepare(request, conversation, hidden))
                else:
                    self._history.replies.append(sampled)
                    choices.append(_as_choice(number, sampled))
        return choices

    def turns(self) -> list[Turn]:
        """Returns the turns in the order of the agent's calls, whichever reply finished first."""
        turns, context = [], Ids()
        for _, sampled in sorted(self._replies_by_turn.items()):
            keep = common_prefix(context, sampled.prompt)
            observation = _new_messages(sampled.conversation)
            turns.append(
                make_turn(observation, sampled.prompt, keep, sampled.reply, sampled.action)
            )
            context = sampled.prompt + sampled.reply.ids
        return turns

    def _check_images(self, messages: list[AgentMessage]) -> None:
        roles = {message.role for message in messages if pictures(message.content)}
        if roles and self._runner.env_config.manager != "vl_traj":
            hint = "Images need a vision model, and `manager: vl_traj` in the agent's config."
            raise ApiError("invalid_value", hint)
        if roles - {"user", "tool"}:
            raise ApiError("invalid_value", "Only a user message or a tool result can hold images.")

    def _with_schema_shown(self, request: ChatRequest) -> ChatRequest:
        """Returns the request, with its reply schema added to the system message."""
        if (schema := request.reply_schema) is None:
            return request
        self._runner.env.warn(
            "schema",
            f"envs.{self._runner.task.slot.env} asks for replies in JSON. The model is shown the "
            "schema, but decoding isn't constrained, so a reply may not fit it.",
        )
        text = "Write your final answer as JSON, with no other text."
        text += f" It must fit this JSON schema:\n{as_json(schema)}" if schema else ""
        first, *rest = messages = request.messages
        if first.role == "system":
            text, messages = f"{as_text(first.content)}\n\n{text}", rest
        return replace(request, messages=[AgentMessage("system", text), *messages])

    def _prepare(self, request: ChatRequest, seen: Conversation, hidden: Conversation) -> _Attempt:
        """Renders the prompt for `seen + hidden`. A chat server takes messages, and needs none."""
        renderer, conversation = self._runner.renderer, seen + hidden
        if not isinstance(renderer, Renderer):
            return _Attempt(conversation, hidden, ())
        afresh = self._runner.env_config.render == "afresh"
        for tools in (request.tools, _with_optional_fields(request.tools)):
            try:
                return _Attempt(
                    conversation, hidden, prompt_ids(renderer, conversation, tools, afresh)
                )
            except Exception as error:  # a template is code, and may raise anything on odd input
                cause = str(error)
        raise ApiError("invalid_value", f"The chat template refuses this: {cause}")

    def _reserve_turns(self, attempts: list[_Attempt]) -> range:
        """Returns the attempts' turn numbers, or raises ApiError if they would pass a limit."""
        max_turns = self._runner.env_config.max_turns
        max_context = self._runner.config.rollout.max_context
        if self._turns_requested + len(attempts) > max_turns:
            message = f"An episode may ask for {max_turns} replies: max_turns."
            raise self._refuse("max_turns", message)
        if (length := max(len(attempt.prompt) for attempt in attempts)) >= max_context:
            raise self._refuse(
                "max_context",
                f"This model's maximum context length is {max_context} tokens "
                f"(rollout.max_context). However, your messages resulted in {length} tokens.",
            )
        first, self.refusal = self._turns_requested + 1, None
        self._turns_requested += len(attempts)
        return range(first, self._turns_requested + 1)

    async def _sample(self, request: ChatRequest, attempt: _Attempt, number: int) -> None:
        """Samples the reply of turn `number`, and records it."""
        runner, (conversation, hidden, prompt) = self._runner, attempt
        usual = runner.request(prompt, number)
        is_server = not isinstance(runner.renderer, Renderer)
        runner.tools = request.tools if request.may_call else []
        reply = await runner.generate(
            replace(
                usual,
                max_new_tokens=min(
                    usual.max_new_tokens, request.max_tokens or usual.max_new_tokens
                ),
                stop_strings=(*usual.stop_strings, *request.stop),
                chat=(server_messages(conversation), request.tools) if is_server else None,
            )
        )
        if isinstance(reply, NoReply):
            runner.details = reply.cause
            raise self._refuse(reply.end, reply.cause)
        action = runner.renderer.read(prompt, reply, request.tools if request.may_call else [])
        self._warn_of_think_tags(action)
        self._replies_by_turn[number] = SampledReply(
            request=request,
            conversation=conversation,
            hidden=hidden,
            prompt=prompt,
            reply=reply,
            action=action,
            message=_as_message(action, request.stop, number),
        )

    def _warn_of_think_tags(self, action: Action) -> None:
        """Warns an agent that may have prompted for <think> tags, and so may look for them."""
        has_tags = THINK_TAGS.opening in action or THINK_TAGS.closing in action
        if has_tags and not self._runner.renderer.knows_reasoning:
            self._runner.env.warn(
                "think_tags",
                f"A reply to the agent of envs.{self._runner.task.slot.env} has <think> tags. The "
                "agent gets that reasoning in `reasoning_content`, and `content` has neither the "
                "reasoning nor its tags. A reward that looks for the tags in `content` finds none.",
            )

    def _refuse(self, end: End, message: str) -> ApiError:
        """Returns the error to send. The episode ends with `end` unless a later call succeeds."""
        self.refusal = end
        return ApiError("context_length_exceeded" if end == "max_context" else end, message)


def _tool_errors(action: Action) -> list[AgentMessage]:
    """Returns an error message for each tool call if any call is malformed, or else [].

    The model gets these errors and replies again. A reply that was cut off goes to the agent
    instead, since another try would most likely meet the same token limit.
    """
    if not action.malformed_calls or action.finish == "length":
        return []
    errors = [(call.name, _NOT_RUN) for call in action.tool_calls]
    errors += [(c.name, f"Error: malformed tool call: {c.error}") for c in action.malformed_calls]
    return [AgentMessage("tool", text, name=name or "tool") for name, text in errors]


def _with_optional_fields(tools: Tools) -> Tools:
    """Fills in the fields of a tool that the APIs allow to be absent, but some templates need."""

    def filled(function: Message) -> Message:
        given = function.get("parameters")
        parameters = {k: v for k, v in given.items() if v} if isinstance(given, dict) else {}
        empty = {"type": "object", "properties": {}, "required": []}
        return {"description": ""} | function | {"parameters": empty | parameters}

    return [tool | {"function": filled(tool["function"])} for tool in tools]


def _as_message(action: Action, stops: tuple[str, ...], number: int) -> AgentMessage:
    content = action.content
    for stop in stops:  # the APIs leave the stop string out
        content = content.partition(stop)[0]
    calls = tuple(action.tool_calls)
    ids = tuple(f"call_{number}_{index}" for index in range(len(calls)))
    return AgentMessage("assistant", content, calls, reasoning=action.reasoning, call_ids=ids)


def _as_choice(number: int, sampled: SampledReply) -> ChatChoice:
    reply, text = sampled.reply, sampled.action
    stop = min((s for s in sampled.request.stop if s in text), key=text.index, default=None)
    return ChatChoice(
        number, sampled.message, reply.finish, stop, len(sampled.prompt), len(reply.ids)
    )


def _new_messages(conversation: Conversation) -> list[Message]:
    """Returns a turn's observation: the user's and tools' messages since the last reply."""
    new = takewhile(
        lambda entry: isinstance(entry, AgentMessage) and entry.role != "assistant",
        reversed(conversation),
    )
    shown = [m for m in new if isinstance(m, AgentMessage) and m.role != "system"]
    return [{"role": message.role, "content": message.content} for message in reversed(shown)]
