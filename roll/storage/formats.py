"""How episodes and the rollout's state are stored: the lines of episode files, and rollout.json.

The pydantic models here define every stored name. Never rename one of their fields. If a field of
a record in `roll.types` is renamed, map it to the stored name here. Readers accept every format up
to FORMAT, so a field that a later format added needs a default. docs/runs.md lists the formats.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from operator import not_
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from roll.types import (
    End,
    Episode,
    FileChunk,
    Finish,
    GroupTask,
    Ids,
    ImageToken,
    MalformedCall,
    Picture,
    RolloutState,
    Slot,
    Split,
    Task,
    ToolCall,
    Turn,
    make_image_token,
    plain_ids,
)
from roll.utils.outlines import whole

FORMAT = 3  # of the run folder and its checkpoints
ROLLOUT_FILE = "rollout.json"
_LARGEST_INLINE_STATE = 2**16  # bytes. As JSON, a larger env state would be copied several times

Json = dict[str, Any]
Id = TypeVar("Id")
Record = TypeVar("Record", Task, Turn, Episode)
# In a checkpoint, an image's token is [the image's digest, index, token, grid]. See ImageToken.
_StoredId = int | tuple[str, int, int, tuple[int, int] | None]
_Base64 = Annotated[  # pydantic's own Base64Bytes would also decode the bytes that are to be stored
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda value: b64encode(value).decode()),
]


class _StoredCall(BaseModel):
    name: str
    arguments: Json


class _StoredMalformedCall(BaseModel):
    name: str
    error: str


class _StoredTurn(BaseModel, Generic[Id]):
    observation: str
    images: tuple[str, ...] = Field((), exclude_if=not_)  # paths, or digests in a checkpoint
    action: str
    content: str | None = Field(None, exclude_if=lambda content: content is None)
    reasoning: str = Field("", exclude_if=not_)
    tool_calls: tuple[_StoredCall, ...] = Field((), exclude_if=not_)
    malformed_calls: tuple[_StoredMalformedCall, ...] = Field((), exclude_if=not_)
    summary: bool = Field(False, exclude_if=not_)
    reward: float
    rewards: dict[str, float] = Field({}, exclude_if=not_)
    record: Any = Field(None, exclude_if=lambda record: record is None)
    advantage: float | None  # None only in a checkpoint of format 1
    keep: int
    prompt_ids: tuple[Id, ...]
    reply_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish: Finish
    version: int
    value: float | None = Field(None, exclude_if=lambda value: value is None)


class _EpisodeLine(BaseModel):
    """A line of an episode file."""

    id: str
    env: str
    group: int
    member: int
    seed: int
    end: End
    reward: float
    rewards: dict[str, float] = Field({}, exclude_if=not_)
    group_scores: dict[str, Json] = Field({}, exclude_if=not_)
    metrics: dict[str, float]
    record: Any = Field(None, exclude_if=lambda record: record is None)
    instruction: str = Field("", exclude_if=not_)
    dropped: bool = Field(False, exclude_if=not_)
    masked: bool = Field(False, exclude_if=not_)
    error: str | None = Field(None, exclude_if=not_)
    turns: list[_StoredTurn[int]]
    final_observation: str | None = None


class _StoredTask(BaseModel):
    split: Split
    step: int
    slot: tuple[str, int, int]
    seed: int
    refill: int
    state: _Base64 | None
    state_file: str | None = Field(None, exclude_if=not_)  # in place of a large `state`


class _PendingEpisode(BaseModel):
    """An episode in a checkpoint. It is yet to be trained on, so its images' tokens are kept."""

    task: _StoredTask
    end: End
    metrics: dict[str, float]
    turns: list[_StoredTurn[_StoredId]]
    next_prompt: tuple[_StoredId, ...] | None
    final_observation: str | None = None
    error: str | None = None
    dropped: bool = False
    group_scores: dict[str, Json] = Field({}, exclude_if=not_)
    record: Any = Field(None, exclude_if=lambda record: record is None)
    instruction: str = Field("", exclude_if=not_)


class _RolloutFile(BaseModel):
    tasks: dict[str, int]
    states: list[tuple[str, int, int, _Base64]]  # a slot, then its env's state
    state_files: list[tuple[str, int, int, str]] = []  # a slot, then the file with its env's state
    batches: dict[int, list[_PendingEpisode]]
    unfinished: dict[int, list[tuple[str, int, int, int]]] = Field({}, exclude_if=not_)  # GroupTask
    watched: list[tuple[_StoredId, ...]] = []  # RolloutState.probe_prompts
    critic: list[float] = Field([], exclude_if=not_)
    unreported: dict[str, int | float] | None = None
    pictures: dict[str, _Base64]  # PNG files, by digest


def image_path(picture: Picture) -> str:
    return f"images/{picture.digest}.png"


def encode_episode(episode: Episode) -> Json:
    """Returns the episode as a line of an episode file."""
    episode, task = whole(episode), episode.task
    turns = [
        _turn_fields(turn, [*map(image_path, turn.images)], plain_ids(turn.prompt_ids))
        for turn in episode.turns
    ]
    own = {"id": task.id, "seed": task.seed, "turns": turns}
    own |= {"reward": episode.reward, "rewards": episode.rewards}
    return _EpisodeLine.model_validate(vars(episode) | task.slot._asdict() | own).model_dump()


def decode_episode(line: Json) -> Episode:
    """Returns the episode on a line of an episode file, without its images."""
    stored = _EpisodeLine.model_validate(line)
    split, step, *_, last = line["id"].split("-")
    task = Task(
        split=split,
        step=int(step),
        slot=Slot(stored.env, stored.group, stored.member),
        seed=stored.seed,
        refill=int(last[1:]) if last.startswith("r") else 0,
    )
    turns = tuple(_to_turn(turn, images=()) for turn in stored.turns)
    return _to_record(Episode, stored, task=task, turns=turns)


def encode_rollout_state(state: RolloutState) -> Iterator[FileChunk]:
    """Yields the rollout's files in a checkpoint: each large env state, then rollout.json."""
    pictures: dict[str, bytes] = {}
    state_files: dict[bytes, str] = {}

    def digest(picture: Picture) -> str:
        pictures[picture.digest] = picture.png
        return picture.digest

    def ids(ids: Ids) -> list[Any]:
        return [
            (digest(id.picture), id.index, id.token, id.grid) if isinstance(id, ImageToken) else id
            for id in ids
        ]

    def state_file(env_state: bytes | None) -> str | None:
        """Returns the name of the file for a large env state, and None for a small one."""
        if not env_state or len(env_state) <= _LARGEST_INLINE_STATE:
            return None
        return state_files.setdefault(env_state, f"env-state-{len(state_files):04d}.pickle")

    def pending(episode: Episode) -> Json:
        episode = whole(episode)
        task = vars(episode.task)
        if name := state_file(episode.task.state):
            task = task | {"state": None, "state_file": name}
        turns = [
            _turn_fields(t, [*map(digest, t.images)], ids(t.prompt_ids)) for t in episode.turns
        ]
        last = episode.next_prompt and ids(episode.next_prompt)
        return vars(episode) | {"task": task, "turns": turns, "next_prompt": last}

    inline, in_files = [], list[tuple[Any, ...]]()
    for slot, env_state in state.states.items():
        if name := state_file(env_state):
            in_files.append((*slot, name))
        else:
            inline.append((*slot, env_state))
    fields = {
        "tasks": state.tasks,
        "states": inline,
        "state_files": in_files,
        "batches": {step: [*map(pending, batch)] for step, batch in state.batches.items()},
        "unfinished": {step: [*groups.values()] for step, groups in state.unfinished.items()},
        "watched": [*map(ids, state.probe_prompts)],
        "critic": state.critic,
        "unreported": state.unreported,
        "pictures": pictures,
    }
    yield from ((name, env_state) for env_state, name in state_files.items())
    yield ROLLOUT_FILE, json.dumps(_RolloutFile.model_validate(fields).model_dump()).encode()


def decode_rollout_state(read: Callable[[str], bytes]) -> RolloutState:
    """`read` returns a file of the checkpoint, given its name."""
    stored = _RolloutFile.model_validate(json.loads(read(ROLLOUT_FILE)))
    pictures = {digest: Picture(digest, png) for digest, png in stored.pictures.items()}

    def ids(ids: tuple[_StoredId, ...]) -> Ids:
        return tuple(
            id if isinstance(id, int) else make_image_token(pictures[id[0]], *id[1:]) for id in ids
        )

    def turn(turn: _StoredTurn[_StoredId]) -> Turn:
        images = tuple(pictures[digest] for digest in turn.images)
        return _to_turn(turn, images=images, prompt_ids=ids(turn.prompt_ids))

    def episode(pending: _PendingEpisode) -> Episode:
        began_in = read(name) if (name := pending.task.state_file) else pending.task.state
        task = _to_record(Task, pending.task, slot=Slot(*pending.task.slot), state=began_in)
        turns = tuple(map(turn, pending.turns))
        last = pending.next_prompt and ids(pending.next_prompt)
        return _to_record(Episode, pending, task=task, turns=turns, next_prompt=last)

    states = {Slot(*row[:3]): row[3] for row in stored.states}
    states |= {Slot(*row[:3]): read(row[3]) for row in stored.state_files}
    return RolloutState(
        tasks=stored.tasks,
        states=dict(sorted(states.items())),
        batches={step: [*map(episode, batch)] for step, batch in stored.batches.items()},
        unfinished={
            step: {row[:2]: GroupTask(*row) for row in rows}
            for step, rows in stored.unfinished.items()
        },
        probe_prompts=[*map(ids, stored.watched)],
        critic=stored.critic,
        unreported=stored.unreported,
    )


def _to_record(kind: type[Record], stored: BaseModel, **decoded: Any) -> Record:
    """Builds a record from `decoded`, and from the stored fields that have its fields' names."""
    fields = {name: value for name, value in stored if name in kind.__dataclass_fields__}
    return kind(**fields | decoded)


def _to_turn(stored: _StoredTurn[Any], **decoded: Any) -> Turn:
    calls = tuple(ToolCall(call.name, call.arguments) for call in stored.tool_calls)
    malformed = tuple(MalformedCall(call.name, call.error) for call in stored.malformed_calls)
    return _to_record(Turn, stored, tool_calls=calls, malformed_calls=malformed, **decoded)


def _turn_fields(turn: Turn, images: list[str], prompt_ids: list[Any]) -> Json:
    return vars(turn) | {
        "images": images,
        "prompt_ids": prompt_ids,
        "advantage": turn.advantage or 0.0,
        "tool_calls": [call._asdict() for call in turn.tool_calls],
        "malformed_calls": [call._asdict() for call in turn.malformed_calls],
    }
