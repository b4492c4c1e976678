"""Converts between chat messages and token ids, for any chat template.

Sampled ids are never decoded and encoded again, which could change them. Instead, the placeholder
message `REPLY` stands for each sampled reply while the template renders, and the sampled ids are
joined to the rendered text's ids afterwards.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from roll.chat.parser import ReplyParser
from roll.chat.stop_tokens import StopTokens
from roll.chat.template import MARKER, REPLY, Template, as_parts, text_after
from roll.config.schema import Config
from roll.envs.calls import Action, make_action
from roll.model.files import end_token_ids
from roll.model.images import ImageReader
from roll.model.tokenizer import load_tokenizer
from roll.replies.reasoning import THINK_TAGS
from roll.types import Ids, Message, Picture, Reply, ToolCall, Tools
from roll.utils.text import well_formed

# Marks where `_encode` splits a text, so that no token spans that position. U+FDD1 is a Unicode
# noncharacter, which real text doesn't contain.
_SPLIT = "\ufdd1break\ufdd1"


class Renderer:
    """Builds prompts with the model's chat template, and decodes replies into actions."""

    def __init__(self, config: Config, model_dir: str) -> None:
        self._tokenizer = load_tokenizer(model_dir)
        self._template = template = Template(self._tokenizer, config.model.template_args)
        self._images = ImageReader(config, model_dir) if config.uses_images else None

        self._image_placeholder = self._images.placeholder if self._images else ""
        # Control tokens give a conversation its structure, as <|im_start|> does. Some tokenizers
        # don't flag them as special, so any added token that the template writes counts too.
        template_text = template.all_roles_example + self._image_placeholder
        self._control_tokens = {
            id: token.content
            for id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in template_text)
        }
        # Matches the first character of a control token. Group 1 is the whole token.
        self._control_pattern = re.compile(
            f"(?=({'|'.join(map(re.escape, self._control_tokens.values())) or '(?!)'})).", re.DOTALL
        )
        eos_ids = {self._tokenizer.eos_token_id, *end_token_ids(model_dir)} - {None}
        self._stop_tokens = StopTokens(template, eos_ids, self._control_tokens, self._tokenize)
        self.stop_ids = self._stop_tokens.ids
        self._parser = ReplyParser(self._tokenizer, template, self.stop_ids)
        self.knows_reasoning = template.knows_reasoning
        # Which of "reasoning" and "tool calls" the template writes in a form that we can't parse.
        self.unreadable = [] if self._parser.schema else template.unreadable
        # Cached because a group's episodes, and often a whole batch's, render the same messages.
        self._encode_suffix_cached = lru_cache(maxsize=256)(self._encode_suffix)

    def render(self, messages: list[Message], tools: Tools) -> Ids:
        """Returns the prompt ids for `messages`, ending with the generation prompt.

        If `messages` contains REPLY placeholders, returns only the ids after the last placeholder.
        """
        ids = self._encode_suffix_cached(json.dumps([messages, tools], default=_omit_picture))
        if not self._images:
            return ids
        start = max((i for i, message in enumerate(messages) if message == REPLY), default=0)
        parts = [part for message in messages[start:] for part in as_parts(message["content"])]
        return self._images.insert(ids, [part["image"] for part in parts if "image" in part])

    def append_turn(self, prompt: Ids, reply: Reply, messages: list[Message], tools: Tools) -> Ids:
        """Returns the next prompt: `prompt`, the sampled `reply`, then the new messages' ids.

        `messages` is the whole conversation. Its last REPLY placeholder stands for `reply`.
        """
        suffix = self._stop_tokens.strip_sampled_ending(self.render(messages, tools), reply)
        if reply.ids[-1] not in self.stop_ids and self._parser.ends_in_reasoning(prompt, reply):
            suffix = self._encode(_SPLIT + self._template.reasoning.before_answer) + suffix
        return prompt + reply.ids + suffix

    def read(self, prompt: Ids, reply: Reply, tools: Tools) -> Action:
        """Returns the action that an env gets: the reply's text, with its parts parsed."""
        return self._parser.parse(prompt, reply, tools)

    def as_message(self, reply: Reply, action: Action) -> Message:
        """Returns a sampled reply as an assistant message, for `render: afresh`.

        The message's "sampled" key lists the control tokens that the model sampled, so that
        `render` encodes those as control tokens again and not as plain text.
        """
        text = self._parser.decode(reply).removesuffix(self._stop_tokens.reply_tail)
        sampled = {self._control_tokens[id] for id in reply.ids if id in self._control_tokens}
        if action.reasoning:  # either tag may be unsampled: in the prompt, or cut off
            tags = {self._template.reasoning.opening, self._template.reasoning.closing}
            sampled |= tags.intersection(self._control_tokens.values())
        message = self._template.assistant_message(make_action(text, **vars(action)))
        return message | {"sampled": sorted(sampled - {self._image_placeholder})}

    def as_unsampled_message(
        self, content: str, calls: list[ToolCall], reasoning: str = ""
    ) -> Message:
        """Returns an assistant message for a reply that an agent or a dataset supplies."""
        text = content
        if not self._template.call_separator:  # the template can't render tool calls itself
            as_json = (
                json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
                for name, arguments in calls
            )
            text += "".join(f"<tool_call>\n{call}\n</tool_call>" for call in as_json)
        return self._template.assistant_message(make_action(text, content, reasoning, calls))

    def as_reply(self, prompt: Ids, text: str) -> Reply:
        """Returns `text` as if the model had sampled it, with a stop token and zero log-probs.

        If the prompt opens reasoning and `text` doesn't close it, the reasoning is left empty.
        """
        reasoning = self._template.reasoning
        skips_reasoning = self._parser.opens_reasoning(prompt) and reasoning.closing not in text
        whole = reasoning.before_answer * skips_reasoning + self._escape(text, [reasoning.closing])
        ids = (*self._encode(_SPLIT + whole), *self._stop_tokens.default_ending)
        message = {"role": "assistant", "content": text}
        return Reply(ids=ids, logprobs=(0.0,) * len(ids), finish="stop", version=0, message=message)

    def write_reply(
        self, prompt: Ids, content: str, calls: list[ToolCall], reasoning: str = ""
    ) -> tuple[Reply, list[str]]:
        """Returns the reply that the model would have to sample after `prompt` to say this.

        The reply has the chat template's own form of reasoning and tool calls, and ends with the
        stop token. Also returns the names of the parts that the template has left out.
        """
        tags = self._template.reasoning
        if self._template.knows_reasoning and not reasoning and THINK_TAGS.closing in content:
            reasoning, [answer], _ = THINK_TAGS.split(content, starts_open=False, finish="stop")
            content = answer.text
        keep = [] if self._template.knows_reasoning else [tags.opening, tags.closing]
        content, reasoning = self._escape(content, keep), self._escape(reasoning.strip())
        calls = [ToolCall(*self._escape([*call])) for call in calls]
        text = self._reply_text(prompt, content, calls, reasoning)
        ending = self._stop_tokens.call_ending if calls else self._stop_tokens.default_ending
        ids = (*self._encode(_SPLIT + text), *ending)
        ids = ids[: next((n for n, id in enumerate(ids, 1) if id in self.stop_ids), None)]
        names = [call.name for call in calls]
        shown = {
            "reasoning": reasoning in text,
            "text": content.strip() in text,
            "tool calls": all(text.count(name) >= names.count(name) for name in names),
        }
        reply = Reply(ids=ids, logprobs=(0.0,) * len(ids), finish="stop", version=0)
        return reply, [part for part, is_shown in shown.items() if not is_shown]

    def _reply_text(self, prompt: Ids, content: str, calls: list[ToolCall], reasoning: str) -> str:
        """Returns the template's text for a reply, from the end of the generation prompt on."""
        template, tags = self._template, self._template.reasoning

        def write(reasoning: str) -> str:
            return template.after_user(self.as_unsampled_message(content, calls, reasoning))

        opened, written = self._generation_prompt, write(reasoning)
        has_reasoning = not reasoning or (reasoning in written and written != write(""))
        if written.startswith(opened) and has_reasoning:
            return written.removeprefix(opened)
        # Either the template leaves reasoning out, or only its generation prompt has the tags.
        answer = text_after(opened, written)
        if template.knows_reasoning and tags.closing in answer:
            answer = answer.rpartition(tags.closing)[2].lstrip()
        if self._parser.opens_reasoning(prompt):
            return reasoning + tags.before_answer + answer
        if reasoning and tags.closing not in opened:  # else the prompt has turned reasoning off
            return tags.opening + reasoning + tags.before_answer + answer
        return answer

    @cached_property
    def _generation_prompt(self) -> str:
        """The template's text between a user's message and the sampled reply."""
        return self._template.after_user()

    def _encode_suffix(self, conversation: str) -> Ids:
        """Returns `render`'s ids, without images. Takes [messages, tools] as JSON, for caching."""
        messages, tools = json.loads(conversation)
        escaped = [m if m == REPLY else self._escape(m, m.pop("sampled", ())) for m in messages]
        _, marker, suffix = self._template.render(escaped, self._escape(tools)).rpartition(MARKER)
        if REPLY not in messages:
            return self._encode(suffix)
        if not marker:
            raise TemplateError("The chat template left the last reply out")
        message_after_reply = messages[-messages[::-1].index(REPLY)]
        if message_after_reply["role"] == "tool":
            # The marker stood inside a dummy tool call. The sampled reply ends its own call.
            suffix = suffix.removeprefix(self._stop_tokens.call_tail)
        return self._encode(_SPLIT + suffix)

    def _escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Returns `value` with every control token in its strings made plain text, except `keep`.

        A _SPLIT after the token's first character stops the tokenizer from recognising the token.
        Otherwise an observation could start a new turn. MARKER is escaped in the same way.
        """
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item, keep) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item, keep) for item in value]
        if not isinstance(value, str):
            return value
        value = value.replace(MARKER, MARKER[0] + _SPLIT + MARKER[1:])
        return self._control_pattern.sub(
            lambda match: match[0] if match[1] in keep else match[0] + _SPLIT, value
        )

    def _encode(self, text: str) -> Ids:
        """Tokenises `text`, treating the pieces between _SPLIT marks separately."""
        first, *rest = text.split(_SPLIT)
        ids = self._tokenize(first)
        # SentencePiece adds a space before a text's first word, but not after a special token. So
        # each later piece is tokenised after an EOS token, which is then removed.
        anchor = self._tokenizer.eos_token or ""
        for piece in rest:
            ids += self._tokenize(anchor + piece)[bool(anchor) :]
        return tuple(ids)

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False)


def _omit_picture(value: Any) -> None:
    """Makes `json.dumps` write a Picture as null: the template needs only its position."""
    if not isinstance(value, Picture):
        raise TypeError(f"A message or tool holds a {type(value).__name__}, which isn't JSON")
