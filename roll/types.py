"""Defines the records that the driver and the workers pass to each other.

A `Task` says which episode to play. For each turn, the env worker sends a `Request` to a sampler,
gets a `Reply`, and records a `Turn`. An `Episode` holds the turns, and is trained as `Sample`s.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Ids = tuple[int, ...]  # token ids
FileChunk = tuple[str, bytes]  # a file's name, such as model/config.json, and its next bytes
Split = Literal["train", "eval", "warmup"]  # "warmup" is the smoke test before training
# Why an episode ended. The env reports "terminated" or "truncated", as in Gymnasium. "max_turns"
# and "max_context" are the config's limits. With "timeout" or "error", the episode has failed.
End = Literal["terminated", "truncated", "max_turns", "max_context", "timeout", "error"]
# Why a reply ended: at a stop token or stop string, or at the limit on new tokens.
Finish = Literal["stop", "length"]
Message = dict[str, Any]  # a chat message in OpenAI's format, with "role" and "content"
Tools = list[dict[str, Any]]  # the JSON schemas of the tools that the model may call
Metrics = dict[str, float]
Bucket = dict[str, "np.ndarray"]  # some of the model's weights, by parameter name
UNNAMED_PART = "env"  # the reward part that holds whatever an env's named parts leave of its reward


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class MalformedCall(NamedTuple):
    """A tool call that can't be run, because it is broken or was cut off."""

    name: str  # the tool's name, or "" if that can't be read either
    error: str  # what is wrong, in words for the model


@dataclass(frozen=True)
class Picture:
    """An image in an observation, encoded as PNG. Pictures with equal pixels compare equal."""

    digest: str  # a hash of the pixels, in hexadecimal
    png: bytes = field(compare=False, repr=False)


class ImageToken(int):
    """One of the tokens that stand for an image in a prompt.

    The model uses the same placeholder id for every image. An ImageToken's integer value is instead
    a negative number derived from the image's digest. Code that sorts, compares or caches token ids
    therefore tells different images apart without knowing about images.
    """

    picture: Picture
    index: int  # this token's position among the image's tokens, from 0
    token: int  # the model's placeholder id for image tokens
    # The rows and columns of the image's tokens, if the model gives them 2-D positions (M-RoPE).
    grid: tuple[int, int] | None


def make_image_token(
    picture: Picture, index: int, token: int, grid: tuple[int, int] | None
) -> ImageToken:
    image_token = ImageToken(-1 - int(picture.digest[:15], 16))
    image_token.picture, image_token.index = picture, index
    image_token.token, image_token.grid = token, grid
    return image_token


def plain_ids(ids: Iterable[int]) -> list[int]:
    """Returns the ids as the model takes them: each ImageToken becomes the placeholder id."""
    return [id.token if isinstance(id, ImageToken) else id for id in ids]


def pictures_in(ids: Iterable[int]) -> list[Picture]:
    """Returns, in order, the images whose first token is in `ids`."""
    return [id.picture for id in ids if isinstance(id, ImageToken) and not id.index]


class Slot(NamedTuple):
    """Identifies an episode within its batch. A batch's episodes are sorted by slot.

    The episodes of one group reset their envs with the same seed, so they attempt the same problem.
    """

    env: str  # the env's name under `envs` in the config
    group: int  # the group's number within that env, from 0
    member: int  # the episode's number within the group, from 0

    @property
    def group_key(self) -> tuple[str, int]:
        """Identifies the episode's group within the batch."""
        return self.env, self.group


class GroupTask(NamedTuple):
    """One problem, which each episode of a group attempts."""

    env: str
    group: int
    seed: int
    refill: int = 0  # see `Task.refill`

    @property
    def group_key(self) -> tuple[str, int]:
        return self.env, self.group


# Identifies an episode's task, requests and replies: its slot, and a number that no other episode
# has. An agent may have several requests open at once, so their keys end with a third number.
Key = tuple[Any, ...]


@dataclass(frozen=True, kw_only=True)
class Task:
    """Tells an env worker to play one episode."""

    split: Split
    step: int  # the training step whose batch, or evaluation, the episode belongs to
    slot: Slot
    seed: int  # passed to the env's `reset`
    # How many episodes this slot has already played in this step. It is above 0 only when
    # `rollout.drop_uniform_groups` has dropped the slot's group, and a new problem replaces it.
    refill: int = 0
    # The pickled `get_state()` of the slot's env. The worker restores it if it has to build the
    # env again, as after a resume or a crash.
    state: bytes | None = None
    # Whether the task has been played before. Its env is then built again, from `state`.
    is_retry: bool = False

    @property
    def id(self) -> str:
        """The episode's name in logs and episode files, such as `train-3-lake-0-1`."""
        return "-".join(map(str, self.key))

    @property
    def key(self) -> tuple[int | str, ...]:
        """Identifies the task within the run.

        Sampling seeds are derived from this tuple's `repr`, so its form must never change.
        """
        first = (self.split, self.step, self.slot.env, self.slot.group, self.slot.member)
        return (*first, f"r{self.refill}") if self.refill else first


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks a sampler to generate one reply."""

    prompt: Ids  # the whole context, with the chat template applied
    max_new_tokens: int
    stop_ids: frozenset[int]  # sampling any of these tokens ends the reply
    temperature: float
    seed: int  # seeds the sampling of this reply alone
    stop_strings: tuple[str, ...] = ()  # the reply also ends once its text contains one of these
    # The messages and tools, which an OpenAI-compatible chat server is sent instead of `prompt`.
    chat: tuple[list[Message], Tools] | None = None


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a sampler generated for one `Request`."""

    ids: Ids  # the sampled tokens, including the stop token if one was sampled
    logprobs: tuple[float, ...]  # one for each id, from the logits divided by the temperature
    finish: Finish
    # How many training steps the sampler's weights had been through. If the weights changed during
    # the reply, this is the oldest version.
    version: int
    # Set if the reply came as text: from a chat server, an env's random action, or a person.
    message: Message | None = None


@dataclass(frozen=True)
class NoReply:
    """Takes the place of a `Reply` when a chat server fails. Only the request's episode ends."""

    end: End  # recorded as the episode's `end`
    cause: str  # the error message


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One step of an episode: an observation, the model's reply, and the reward for that reply.

    To save space, a turn holds only the new part of its prompt. The whole prompt is the first
    `keep` ids of the previous turn's prompt and reply, followed by `prompt_ids`. `Episode.prompts`
    rebuilds it.
    """

    observation: str  # the env's text that the model replied to
    images: tuple[Picture, ...] = ()  # the images in the observation
    action: str  # the reply as text, as passed to the env's `step`
    # The parts of the action, as the reply parser found them.
    content: str | None = None  # None if the content is the whole action
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    malformed_calls: tuple[MalformedCall, ...] = ()
    # Whether the reply is a summary of the episode so far (`on_full_context: summarize`). The env
    # never sees such a reply.
    summary: bool = False
    # From the env's `step`. The last turn's also includes any overlong penalty and group scores.
    reward: float
    rewards: dict[str, float] = field(default_factory=dict)  # its named parts, which add up to it
    record: Any = None  # the JSON that the env's `step` gave as info["record"]
    advantage: float | None = None  # set by `compute_advantages`; shared by all reply tokens
    keep: int  # how many leading ids the prompt shares with the previous turn's prompt and reply
    prompt_ids: Ids  # the rest of the prompt, after those `keep` ids
    reply_ids: Ids  # the sampled tokens
    logprobs: tuple[float, ...]  # the sampler's log-prob of each sampled token
    finish: Finish
    version: int  # see `Reply.version`
    value: float | None = None  # the critic's value of the prompt, before the update (GAE only)
    value_target: float | None = None  # the return that the critic is trained towards (GAE only)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """The result of playing one `Task`: a trajectory from the env's reset to its end."""

    task: Task
    end: End
    metrics: dict[str, float]  # reported by the env: the last `success`, and other metrics' means
    turns: tuple[Turn, ...]
    record: Any = None  # the JSON that the env's `reset` gave as info["record"]
    # The system prompt and `env_instruction`, which no turn's observation holds. Set only if the
    # env has a `judge` or a `score_group`, which need to know what was asked.
    instruction: str = ""
    # What "judge" and "score_group" said of the episode: a "score", and perhaps a "reason".
    group_scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    # If the env truncated the episode, the prompt that the next turn would have had. GAE
    # bootstraps from the critic's value of this prompt.
    next_prompt: Ids | None = None
    final_observation: str | None = None  # the env's last text, which the model didn't reply to
    error: str | None = None  # the exception's type and message, if the episode failed
    # A failure's traceback. It is logged but not stored, since tracebacks would make the episode
    # files of otherwise identical runs differ.
    details: str | None = None
    # Whether `rollout.drop_uniform_groups` left the episode out of training, because all episodes
    # of its group got the same reward.
    dropped: bool = False
    # Whether `algo.mask_overlong` left the episode out of the loss. Set by `compute_advantages`.
    masked: bool = False
    # The env's pickled `get_state()` after the episode. The driver moves it into RolloutState.
    state: bytes | None = None

    @property
    def reward(self) -> float:
        """The undiscounted sum of the turns' rewards."""
        return sum((turn.reward for turn in self.turns), 0.0)

    @property
    def rewards(self) -> dict[str, float]:
        """The parts of `reward`, each summed over the turns. Empty if no turn names a part."""
        totals: dict[str, float] = {}
        for turn in self.turns if any(turn.rewards for turn in self.turns) else ():
            unnamed = {UNNAMED_PART: turn.reward} if turn.reward else {}
            for name, value in (turn.rewards or unnamed).items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @property
    def failed(self) -> bool:
        return self.end in ("timeout", "error")

    @property
    def overlong(self) -> bool:
        """Whether the episode filled the context, or has a reply that was cut off."""
        return self.end == "max_context" or any(turn.finish == "length" for turn in self.turns)

    @property
    def in_baselines(self) -> bool:
        """Whether the episode gets advantages: it has a turn, and didn't fail or get dropped."""
        return bool(self.turns) and not (self.failed or self.dropped)

    @property
    def trained(self) -> bool:
        """Whether the episode's replies enter the loss."""
        return self.in_baselines and not self.masked

    def prompts(self) -> Iterator[Ids]:
        """Yields each turn's whole prompt."""
        context: Ids = ()
        for turn in self.turns:
            prompt = context[: turn.keep] + turn.prompt_ids
            yield prompt
            context = prompt + turn.reply_ids


@dataclass(kw_only=True)
class RolloutState:
    """What the driver saves in a checkpoint, so that a resumed run repeats and skips no task."""

    # How many training seeds each env has used, by the env's name.
    tasks: dict[str, int] = field(default_factory=dict)
    # The pickled `get_state()` of each slot's env.
    states: dict[Slot, bytes] = field(default_factory=dict)
    # The episodes that have been collected but not yet trained on, by step.
    batches: dict[int, list[Episode]] = field(default_factory=dict)
    # Under `rollout.schedule: stream`, the groups that each step's batch still lacks. A step stays
    # here until the driver takes its batch. A resumed run plays these groups from their start.
    unfinished: dict[int, dict[tuple[str, int], GroupTask]] = field(default_factory=dict)
    # A few first-turn prompts, chosen once, on which the diagnostics measure every update.
    probe_prompts: list[Ids] = field(default_factory=list)
    # The weights of `algo.critic: least_squares`. Empty until its first fit.
    critic: list[float] = field(default_factory=list)
    # The last step's metrics, held from the end of its update until the step has been evaluated
    # and reported. None at all other times.
    unreported: Metrics | None = None

    def snapshot(self) -> "RolloutState":
        """Returns a copy that stays as it is while episodes go on ending."""
        return replace(
            self,
            tasks=dict(self.tasks),
            states=dict(sorted(self.states.items())),
            batches={step: list(episodes) for step, episodes in self.batches.items()},
            unfinished={step: dict(groups) for step, groups in self.unfinished.items()},
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """One token sequence to train on. It holds one or more turns of an episode."""

    group: tuple[str, int]  # the env's name and the group's number
    ids: Ids  # [tokens] a tuple, since an array would lose what an ImageToken carries
    loss_mask: "np.ndarray"  # [tokens] True for the tokens that the policy sampled
    logprobs: "np.ndarray"  # [tokens] the sampler's log-probs; 0 outside the mask
    advantages: "np.ndarray"  # [tokens] the advantage of the token's turn; 0 outside the mask
    turn_starts: "np.ndarray"  # [turns] the position of each reply's first token
    value_targets: "np.ndarray"  # [turns] the critic's targets; 0 without a critic
    episode_reward: float = 0.0  # of the whole episode, before any clipping or normalisation


def cut_at_stop(text: str, stops: Iterable[str]) -> str:
    """Returns the text up to and including the stop string that ends first, or the whole text."""
    return text[: min((text.index(s) + len(s) for s in stops if s in text), default=None)]


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Returns the length of the longest common prefix of two token sequences or strings."""
    low, high = 0, min(len(a), len(b))
    while low < high:  # bisects with slices, which compare far faster than single items
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
