"""Writes episodes, images, checkpoints and the model to the run folder, and defines their files."""

import io
import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from roll.records import Chunk, Episode, Picture, Slot, Split, Task, Turn, plain_ids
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
        if states := {e.task.id: e.task.state for e in episodes if e.task.state}:
            with ZipFile(packed := io.BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive:
                for name, state in states.items():
                    archive.writestr(name, state)
            self._files.write(_states_file(step), packed.getvalue())
        with self._files.writing(batch_file(split, step)) as file:
            for episode in episodes:
                file.write(json.dumps(encode_episode(episode)).encode() + b"\n")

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
    return [json.loads(line) for line in Files(run_dir).read(batch_file(split, step)).splitlines()]


def read_state(files: Files, step: int, episode_id: str) -> bytes | None:
    """The pickled state in which that training episode's env began, if it had one."""
    if not files.exists(_states_file(step)):
        return None
    with ZipFile(io.BytesIO(files.read(_states_file(step)))) as archive:
        return archive.read(episode_id) if episode_id in archive.namelist() else None


def _states_file(step: int) -> str:
    return f"states/train-{step:06d}.zip"


def batch_file(split: Split, step: int) -> str:
    return f"episodes/{split}-{step:06d}.jsonl"


def _image_path(picture: Picture) -> str:
    return f"images/{picture.digest}.png"


def encode_episode(episode: Episode) -> dict[str, Any]:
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


def decode_episode(line: dict[str, Any]) -> Episode:
    """Without its images."""
    split, step, *_, last = line["id"].split("-")
    task = Task(
        split=split,
        step=int(step),
        slot=Slot(*(line[name] for name in Slot._fields)),
        seed=line["seed"],
        refill=int(last[1:]) if last.startswith("r") else 0,
    )
    turns = tuple(Turn(**turn | {"images": ()}) for turn in line["turns"])
    dropped = line.get("dropped", False)
    return Episode(
        task=task, end=line["end"], metrics=line["metrics"], turns=turns, dropped=dropped
    )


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
