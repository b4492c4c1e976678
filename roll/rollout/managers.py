"""Env managers. They differ only in how they make an episode's next prompt."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from roll.config.schema import EnvConfig
from roll.envs.protocol import Message, Observation, Outcome, as_text
from roll.records import Ids, Reply
from roll.rollout.chat import REPLY, Chat


class Exchange(NamedTuple):
    """A turn that has been played."""

    number: int  # from 1
    observation: Observation
    prompt: Ids
    reply: Reply
    action: str


class Manager(ABC):
    def __init__(self, config: EnvConfig, chat: Chat, start: Outcome) -> None:
        self.config, self.chat, self.start = config, chat, start
        self.past: list[Exchange] = []

    @abstractmethod
    def prompt(self, observation: Observation) -> Ids: ...

    def conversation(
        self, shown: list[Exchange], observation: Observation, quoted: str = ""
    ) -> list[Message]:
        """The system prompt, the turns shown and the new observation."""
        messages: list[Message] = []
        for turn in shown:
            messages += [*self._present(turn.observation, turn.number), REPLY]
        messages += self._present(observation, len(self.past) + 1, quoted)
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if self.start.instruction and users:
            first = messages[users[0]]
            messages[users[0]] = first | {
                "content": f"{self.start.instruction}\n\n{first['content']}"
            }
        if self.config.system_prompt is not None:
            messages.insert(0, {"role": "system", "content": self.config.system_prompt})
        return messages

    def _present(self, observation: Observation, number: int, quoted: str = "") -> list[Message]:
        if not isinstance(observation, str):
            return observation
        content = self.config.template.format(
            observation=observation,
            turn_idx=number,
            actions_left=self.config.max_turns - number + 1,
            max_response_length=self.config.max_new_tokens,
            history=quoted,
        )
        return [{"role": "user", "content": content}]


class TrajManager(Manager):
    """Appends each turn to the last prompt, so an episode is one growing sequence."""

    def prompt(self, observation: Observation) -> Ids:
        messages = self.conversation(self.past, observation)
        if not self.past:
            return self.chat.prompt(messages, [], self.start.tools)
        last = self.past[-1]
        return self.chat.extend(last.prompt, last.reply, messages, self.start.tools)


class StepManager(Manager):
    """Shows the last `history` turns: as messages, or quoted where the template has {history}."""

    def prompt(self, observation: Observation) -> Ids:
        window = self.past[max(0, len(self.past) - self.config.history) :]
        if self.config.quotes_history:
            quoted = "\n".join(
                f"Observation {turn.number}: {as_text(turn.observation)}\n"
                f"Action {turn.number}: {turn.action}"
                for turn in window
            )
            return self.chat.prompt(
                self.conversation([], observation, quoted), [], self.start.tools
            )
        messages = self.conversation(window, observation)
        return self.chat.prompt(messages, [turn.reply for turn in window], self.start.tools)


MANAGERS: dict[str, type[Manager]] = {"traj": TrajManager, "step": StepManager}
