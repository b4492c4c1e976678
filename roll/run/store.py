"""Writes episodes, images and the final model to the run folder, and defines their files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from roll.records import Chunk, Episode, Picture, Split, Turn, plain_ids


class EpisodeStore:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._exported: set[str] = set()

    def save(self, split: Split, step: int, episodes: list[Episode]) -> None:
        """The file appears whole, so a run in progress can be read."""
        for picture in {p for episode in episodes for turn in episode.turns for p in turn.images}:
            if not (file := self._run_dir / _image_path(picture)).exists():
                _write(file, [picture.png])
        lines = (json.dumps(_encode(episode)).encode() + b"\n" for episode in episodes)
        _write(_file(self._run_dir, split, step), lines)

    def add_to_export(self, chunk: Chunk | None) -> bool:
        """Whether more is to come. Each folder appears only after the last chunk."""
        if chunk is None:
            for folder in sorted(self._exported):
                (self._run_dir / f"{folder}.partial").rename(self._run_dir / folder)
            return False
        name, data = chunk
        folder, rest = name.split("/", 1)
        file = self._run_dir / f"{folder}.partial" / rest
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as output:
            output.write(data)
        self._exported.add(folder)
        return True


def read_episodes(run_dir: str | Path, step: int, split: Split = "train") -> list[dict[str, Any]]:
    """A step's episodes, each as the dict on its line of the file."""
    with _file(Path(run_dir).expanduser(), split, step).open() as lines:
        return [json.loads(line) for line in lines]


def _file(run_dir: Path, split: Split, step: int) -> Path:
    return run_dir / "episodes" / f"{split}-{step:06d}.jsonl"


def _image_path(picture: Picture) -> str:
    return f"images/{picture.digest}.png"


def _write(file: Path, parts: Iterable[bytes]) -> None:
    file.parent.mkdir(exist_ok=True)
    with (draft := file.with_suffix(".partial")).open("wb") as output:
        output.writelines(parts)
    draft.rename(file)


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
