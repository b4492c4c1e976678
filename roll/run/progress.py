"""The rollout's part of a checkpoint, as JSON: a pickle of our records would not outlive them."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

from roll.records import Episode, Ids, Patch, Picture, Slot, Task, Turn, make_patch


@dataclass(kw_only=True)
class Progress:
    tasks: dict[str, int] = field(default_factory=dict)  # how many seeds each env has used
    states: dict[Slot, bytes] = field(default_factory=dict)  # each env's get_state(), pickled
    batches: dict[int, list[Episode]] = field(default_factory=dict)  # collected, not yet trained
    watched: list[Ids] = field(default_factory=list)  # first states, measured at every step


def encode(progress: Progress) -> bytes:
    pictures: dict[str, Picture] = {}

    def named(picture: Picture) -> str:
        pictures[picture.digest] = picture
        return picture.digest

    def spelt(ids: Ids) -> list[Any]:
        return [
            [named(id.picture), id.index, id.token, id.grid] if isinstance(id, Patch) else id
            for id in ids
        ]

    def turn(turn: Turn) -> dict[str, Any]:
        images = [*map(named, turn.images)]
        return vars(turn) | {"images": images, "prompt_ids": spelt(turn.prompt_ids)}

    def episode(episode: Episode) -> dict[str, Any]:
        state = episode.task.state
        return vars(episode) | {
            "task": vars(episode.task) | {"state": state and b64encode(state).decode()},
            "turns": [*map(turn, episode.turns)],
            "next_prompt": episode.next_prompt and spelt(episode.next_prompt),
            # A traceback may hold a secret, which only the log would hide.
            "error": episode.error and "Its cause was lost when the run stopped",
        }

    saved = {
        "tasks": progress.tasks,
        "states": [[*slot, b64encode(state).decode()] for slot, state in progress.states.items()],
        "batches": {step: [*map(episode, batch)] for step, batch in progress.batches.items()},
        "watched": [*map(spelt, progress.watched)],
        "pictures": {digest: b64encode(each.png).decode() for digest, each in pictures.items()},
    }
    return json.dumps(saved).encode()


def decode(data: bytes) -> Progress:
    saved = json.loads(data)
    pictures = {name: Picture(name, b64decode(png)) for name, png in saved["pictures"].items()}

    def patch(digest: str, index: int, token: int, grid: Any) -> Patch:
        return make_patch(pictures[digest], index, token, grid and tuple(grid))

    def ids(spelt: list[Any]) -> Ids:
        return tuple(patch(*id) if isinstance(id, list) else id for id in spelt)

    def turn(fields: dict[str, Any]) -> Turn:
        fields["images"] = tuple(pictures[digest] for digest in fields["images"])
        fields |= {name: ids(fields[name]) for name in ("prompt_ids", "reply_ids")}
        fields["logprobs"] = tuple(fields["logprobs"])
        return Turn(**fields)

    def episode(fields: dict[str, Any]) -> Episode:
        task = fields["task"]
        task |= {"slot": Slot(*task["slot"]), "state": task["state"] and b64decode(task["state"])}
        fields["task"] = Task(**task)
        fields["next_prompt"] = fields["next_prompt"] and ids(fields["next_prompt"])
        fields["turns"] = tuple(map(turn, fields["turns"]))
        return Episode(**fields)

    return Progress(
        tasks=saved["tasks"],
        states={Slot(*slot): b64decode(state) for *slot, state in saved["states"]},
        batches={int(step): [*map(episode, batch)] for step, batch in saved["batches"].items()},
        watched=[*map(ids, saved.get("watched", []))],
    )
