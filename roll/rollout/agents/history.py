"""Recognises sampled replies among an agent's messages, and builds prompts that reuse their ids."""

from dataclasses import dataclass, replace

from roll.chat.renderer import Renderer
from roll.chat.template import REPLY
from roll.envs.calls import Action, as_action
from roll.envs.protocol import as_text
from roll.rollout.agents.apis.chat_completions import assistant_message
from roll.rollout.agents.request import AgentMessage, ChatRequest
from roll.rollout.env_managers import as_chat_content
from roll.types import Ids, Message, Reply, Tools

# What the model sees: the agent's messages, with the record of each sampled reply in its place.
Conversation = list["AgentMessage | SampledReply"]


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledReply:
    """Records a reply that the policy sampled for an agent, with the request that led to it."""

    request: ChatRequest
    conversation: Conversation  # the messages of the reply's prompt, ending with `hidden`
    # The earlier tries at this request, each a reply with a malformed call and then its errors.
    # The agent never sees them, so they are put back whenever the agent sends this reply.
    hidden: Conversation
    prompt: Ids
    reply: Reply
    action: Action
    message: AgentMessage  # the reply as the agent receives it


class History:
    """Remembers the replies that an agent has received, to recognise them when they come back."""

    def __init__(self) -> None:
        self.replies: list[SampledReply] = []

    def conversation(self, messages: list[AgentMessage]) -> Conversation:
        """Returns the messages, with each sampled reply replaced by its record."""
        conversation: Conversation = []
        for index, message in enumerate(messages):
            before = messages[:index]
            sampled = self._find(message, before) if before else None
            if not sampled:
                conversation.append(message)
            elif sampled.request.messages == before:
                conversation = [*sampled.conversation, sampled]
            else:
                conversation += [*sampled.hidden, sampled]
        return conversation

    def _find(self, message: AgentMessage, before: list[AgentMessage]) -> SampledReply | None:
        """Returns the reply with this message's text and calls, or None if there is none.

        Several replies may match, with different reasoning or different ids for the same text.
        The call ids, the reasoning and the preceding messages decide between them, in that order.
        In a tie, the latest reply wins.
        """
        if message.role != "assistant":
            return None
        text = as_text(message.content)
        # Some frameworks write the reasoning back into the text, in <think> tags.
        texts = {text.strip(), as_action(text).content.strip()}

        def matches(sampled: SampledReply) -> bool:
            sent = sampled.message
            is_same = sent.calls == message.calls and as_text(sent.content).strip() in texts
            return is_same and not _is_older(message, before, sampled.request.messages)

        def evidence(sampled: SampledReply) -> tuple[bool, ...]:
            sent = sampled.message
            return (
                bool(message.calls) and sent.call_ids == message.call_ids,
                bool(message.reasoning) and sent.reasoning == message.reasoning.strip(),
                sampled.request.messages == before,
            )

        return max(filter(matches, reversed(self.replies)), key=evidence, default=None)


def _is_older(message: AgentMessage, before: list[AgentMessage], asked: list[AgentMessage]) -> bool:
    """Returns whether `message`, which follows `before`, was already in the request `asked`.

    A few-shot example is such a message. It can't be the reply to `asked`, even if its text is the
    same. The exception is an agent that drops its oldest messages (a sliding window): the real
    reply may then move to the index at which `asked` had an equal, earlier reply.
    """
    index = len(before)
    has_slid = asked[-1] == before[-1] and asked[:index] != before
    return asked[index : index + 1] == [message] and not has_slid


def prompt_ids(renderer: Renderer, conversation: Conversation, tools: Tools, afresh: bool) -> Ids:
    """Returns the prompt. Sampled replies keep their ids, unless it is rendered `afresh`."""

    def as_message(entry: AgentMessage | SampledReply) -> Message:
        if isinstance(entry, SampledReply):
            return renderer.as_message(entry.reply, entry.action) if afresh else REPLY
        if entry.role != "assistant":
            return _plain_message(entry)
        text = as_text(entry.content)
        return renderer.as_unsampled_message(text, [*entry.calls], entry.reasoning)

    messages = [*map(as_message, conversation)]
    sampled_at = {i: e for i, e in enumerate(conversation) if isinstance(e, SampledReply)}
    if afresh or not sampled_at:
        return renderer.render(messages, tools)
    indices = [*sampled_at, len(messages)]
    # Start from the recorded prompt of the last reply whose preceding messages are unchanged.
    unchanged = [
        index
        for index, sampled in sampled_at.items()
        if (sampled.conversation, sampled.request.tools) == (conversation[:index], tools)
    ]
    start = max(unchanged, default=indices[0])
    prompt = sampled_at[start].prompt if unchanged else renderer.render(messages[:start], tools)
    for index, end in zip(sampled_at, indices[1:], strict=True):
        if index >= start:
            prompt = renderer.append_turn(prompt, sampled_at[index].reply, messages[:end], tools)
    return prompt


def server_messages(conversation: Conversation) -> list[Message]:
    """Returns the conversation for a chat server, which takes messages in place of prompt ids."""

    def as_message(entry: AgentMessage | SampledReply) -> Message:
        if isinstance(entry, SampledReply):
            # Servers refuse a call whose arguments aren't JSON, so such a call is sent as text.
            as_plain_text = replace(entry.message, content=str(entry.action), calls=(), call_ids=())
            entry = as_plain_text if entry.action.malformed_calls else entry.message
        if entry.role != "assistant":
            return _plain_message(entry)
        return assistant_message(entry) | {"content": entry.content}

    return [*map(as_message, conversation)]


def _plain_message(message: AgentMessage) -> Message:
    name = {"name": message.name} if message.role == "tool" else {}
    return {"role": message.role, "content": as_chat_content(message.content)} | name
