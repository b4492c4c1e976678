"""Between chat messages and token ids, for any chat template.

Sampled ids are never decoded and encoded again. A marker stands in for each reply while the
template renders, and the sampled ids take its place afterwards.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from roll.envs.protocol import Message
from roll.errors import ConfigError
from roll.model.files import end_token_ids
from roll.records import Ids, Reply

# Both hold a Unicode noncharacter, which real text doesn't.
_MARKER = "\ufdd0reply\ufdd0"
_BREAK = "\ufdd1break\ufdd1"
REPLY: Message = {"role": "assistant", "content": _MARKER}

# Some templates print today's date, which would make tomorrow's run differ.
_TODAY = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Tools = list[dict[str, Any]]


class Chat:
    def __init__(self, model_dir: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
        self._template = _DATE_CALL.sub(
            lambda call: call[1] + _TODAY.strftime(call[2]) + call[1],
            self._tokenizer.get_chat_template(),
        )
        probe = [{"role": "user", "content": "first"}, REPLY, {"role": "user", "content": "next"}]
        two_turns = self._render(probe, prompt=False)
        if two_turns.count(_MARKER) != 1:
            raise ConfigError("its chat template doesn't show an earlier reply exactly once")
        self._keeps_system = self._probe_system(probe)

        added = self._tokenizer.added_tokens_decoder
        # Some tokenizers don't flag their role tokens as special, so look in the template too.
        self._control = {
            id: token.content
            for id, token in added.items()
            if token.special or (token.content.strip() and token.content in two_turns)
        }
        starts = "|".join(map(re.escape, self._control.values())) or "(?!)"
        self._control_start = re.compile(f"(?={starts}).", re.DOTALL)

        closing = self._render(probe[:2], prompt=False).partition(_MARKER)[2]
        turn_end = self._control.keys() & self._tokenize(closing.strip())[:1]
        ends = {self._tokenizer.eos_token_id, *end_token_ids(model_dir), *turn_end}
        self.stop_ids = frozenset(ends - {None})

        # A group, and often a whole batch, repeats the same conversations.
        self._last_piece = lru_cache(maxsize=256)(self._encode_last_piece)

    def open(self, messages: list[Message], tools: Tools) -> Ids:
        """The prompt of a conversation with no reply yet."""
        return self._last_piece(json.dumps([messages, tools]))

    def extend(self, prompt: Ids, reply: Reply, messages: list[Message], tools: Tools) -> Ids:
        """A prompt, its reply, then whatever follows the last REPLY in `messages`."""
        seam = self._last_piece(json.dumps([messages, tools]))
        # The model may have written the template's end of turn itself. A space may precede it.
        if reply.finish == "stop" and reply.ids[-1] in seam[:2]:
            seam = seam[seam.index(reply.ids[-1]) + 1 :]
        return prompt + reply.ids + seam

    def decode(self, reply: Reply) -> str:
        ids = reply.ids[:-1] if reply.finish == "stop" else reply.ids
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _encode_last_piece(self, conversation: str) -> Ids:
        messages, tools = json.loads(conversation)
        if not self._keeps_system:
            messages = _fold_system(messages)
        messages = [m if m == REPLY else self._escape(m) for m in messages]
        _, marker, piece = self._render(messages, tools=self._escape(tools)).rpartition(_MARKER)
        if REPLY in messages and not marker:
            raise TemplateError("The chat template left the last reply out")
        return self._encode(_BREAK + piece if marker else piece)

    def _escape(self, value: Any) -> Any:
        """Breaks each control token after its first character, so that it is encoded as text."""
        if isinstance(value, dict):
            return {key: self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if not isinstance(value, str):
            return value
        value = value.replace(_MARKER, _MARKER[0] + _BREAK + _MARKER[1:])
        return self._control_start.sub(lambda start: start[0] + _BREAK, value)

    def _encode(self, text: str) -> Ids:
        first, *rest = text.split(_BREAK)
        ids = self._tokenize(first)
        # SentencePiece puts a space before a text's first word, but not after a special token.
        anchor = self._tokenizer.eos_token or ""
        for part in rest:
            ids += self._tokenize(anchor + part)[bool(anchor) :]
        return tuple(ids)

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], prompt: bool = True, tools: Any = None) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=self._template,
            add_generation_prompt=prompt,
            tokenize=False,
        )

    def _probe_system(self, probe: list[Message]) -> bool:
        """False for a template that refuses a system message, drops it or moves it to the end."""
        with suppress(TemplateError):
            text = self._render([{"role": "system", "content": _BREAK}, *probe])
            return _BREAK in text.partition(_MARKER)[0]
        return False


def _fold_system(messages: list[Message]) -> list[Message]:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
