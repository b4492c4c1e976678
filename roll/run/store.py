"""Writes episodes, images, checkpoints and the model to the run folder, and defines their files."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roll.records import Chunk, Episode, Picture, Split, Turn, plain_ids
from roll.run.checkpoints import Checkpoints
from roll.run.files import Files

_EXPORTED = re.compile(r"\w+/(adapter_)?(config\.json|model[\w-]*\.safetensors.*)|.*\.partial")


class EpisodeStore:
    def __init__(self, run_dir: str | Path) -> None:
        self._files = Files(run_dir)
        self.checkpoints = Checkpoints(self._files)
        self._images: set[str] = set()
        self._exporting = ""
        self._open = ExitStack()

    def save(self, split: Split, step: int, episodes: list[Episode]) -> None:
        for picture in {p for episode in episodes for turn in episode.turns for p in turn.images}:
            if picture.digest not in self._images:
                self._files.write(_image_path(picture), picture.png)
                self._images.add(picture.digest)
        with self._files.writing(_name(split, step)) as file:
            for episode in episodes:
                file.write(json.dumps(_encode(episode)).encode() + b"\n")

    def add_to_export(self, chunk: Chunk | None) -> bool:
        """Whether more is to come."""
        name, data = chunk or ("", b"")
        if not self._exporting:  # an older export must not mix with this one
            for old in sorted(self._files.names("model") + self._files.names("adapter")):
                if _EXPORTED.fullmatch(old):
                    self._files.remove(old)
        if name != self._exporting:
            self._open.close()
            self._file: Any = name and self._open.enter_context(self._files.writing(name))
            self._exporting = name
        with self._open:  # so that a failure discards the file
            if chunk:
                self._file.write(data)
            self._open = self._open.pop_all()
        return bool(chunk)


def read_episodes(run_dir: str | Path, step: int, split: Split = "train") -> list[dict[str, Any]]:
    """A step's episodes, each as the dict on its line of the file."""
    return [json.loads(line) for line in Files(run_dir).read(_name(split, step)).splitlines()]


def _name(split: Split, step: int) -> str:
    return f"episodes/{split}-{step:06d}.jsonl"


def _image_path(picture: Picture) -> str:
    return f"images/{picture.digest}.png"


def _encode(episode: Episode) -> dict[str, Any]:
    return {
        "id": episode.task.id,
        **episode.task.slot._asdict(),
        "seed": episode.task.seed,
        "end": episode.end,
        "reward": episode.reward,
        "metrics": episode.metrics,
        **({"dropped": True} if episode.dropped else {}),
        "turns": [_encode_turn(turn) for turn in episode.turns],
    }


def _encode_turn(turn: Turn) -> dict[str, Any]:
    fields = {
        "observation": turn.observation,
        **({"images": [*map(_image_path, turn.images)]} if turn.images else {}),
        "action": turn.action,
        "reward": turn.reward,
        "advantage": turn.advantage or 0.0,
        "keep": turn.keep,
        "prompt_ids": plain_ids(turn.prompt_ids),
        "reply_ids": turn.reply_ids,
        "logprobs": turn.logprobs,
        "finish": turn.finish,
        "version": turn.version,
    }
    return fields if turn.value is None else fields | {"value": turn.value}
