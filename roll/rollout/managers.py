"""Env managers. They differ only in how they make an episode's next prompt."""

from typing import NamedTuple

from roll.config.schema import EnvConfig
from roll.envs.protocol import Message, Observation, Outcome, as_text
from roll.records import Ids, Reply
from roll.rollout.chat import REPLY, Chat


class Exchange(NamedTuple):
    """A turn that has been played."""

    observation: Observation
    prompt: Ids
    reply: Reply
    action: str


class TrajManager:
    """Appends each turn to the last prompt, so an episode is one growing sequence."""

    def __init__(self, config: EnvConfig, chat: Chat, start: Outcome) -> None:
        self.config, self.chat, self.start = config, chat, start
        self.past: list[Exchange] = []

    def prompt(self, observation: Observation) -> Ids:
        messages = self.conversation([*(turn.observation for turn in self.past), observation])
        if not self.past:
            return self.chat.open(messages, self.start.tools)
        last = self.past[-1]
        return self.chat.extend(last.prompt, last.reply, messages, self.start.tools)

    def conversation(
        self, observations: list[Observation], first: int = 0, quoted: str = ""
    ) -> list[Message]:
        """The messages of the turns from number `first` on, with a REPLY between each two."""
        messages: list[Message] = []
        for index, observation in enumerate(observations, first):
            messages += [*self._present(observation, index, quoted), REPLY]
        messages.pop()
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if self.start.instruction and users:
            opening = f"{self.start.instruction}\n\n{messages[users[0]]['content']}"
            messages[users[0]] = messages[users[0]] | {"content": opening}
        system = [s for s in (self.config.system_prompt, self.start.system) if s is not None]
        if system:
            messages.insert(0, {"role": "system", "content": "\n\n".join(system)})
        return messages

    def _present(self, observation: Observation, index: int, quoted: str) -> list[Message]:
        if not isinstance(observation, str):
            return observation
        content = self.config.template.format(
            observation=observation,
            turn_idx=index + 1,
            actions_left=self.config.max_turns - index,
            max_response_length=self.config.max_new_tokens,
            history=quoted,
        )
        return [{"role": "user", "content": content}]


class StepManager(TrajManager):
    """Shows the last `history` turns: as messages, or quoted where the template has {history}."""

    def prompt(self, observation: Observation) -> Ids:
        first = max(0, len(self.past) - self.config.history)
        window, tools = self.past[first:], self.start.tools
        if self.config.quotes_history:
            quoted = "\n".join(
                f"Observation {n}: {as_text(turn.observation)}\nAction {n}: {turn.action}"
                for n, turn in enumerate(window, first + 1)
            )
            return self.chat.open(self.conversation([observation], len(self.past), quoted), tools)
        if not first:
            return super().prompt(observation)
        # Built turn by turn, so that each reply follows the opening that it was sampled after.
        shown = [*(turn.observation for turn in window), observation]
        prompt = self.chat.open(self.conversation(shown[:1], first), tools)
        for count, turn in enumerate(window, 2):
            messages = self.conversation(shown[:count], first)
            prompt = self.chat.extend(prompt, turn.reply, messages, tools)
        return prompt


MANAGERS = {"traj": TrajManager, "step": StepManager}
