"""Writes episodes and the final model to the run folder, and defines the episode files."""

import json
from pathlib import Path
from typing import Any

from roll.records import Chunk, Episode, Split, Turn


class EpisodeStore:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._exported: set[str] = set()

    def save(self, split: Split, step: int, episodes: list[Episode]) -> None:
        """The file appears whole, so a run in progress can be read."""
        file = _file(self._run_dir, split, step)
        file.parent.mkdir(exist_ok=True)
        draft = file.with_suffix(".partial")
        with draft.open("w") as lines:
            lines.writelines(json.dumps(_encode(episode)) + "\n" for episode in episodes)
        draft.rename(file)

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
        "action": turn.action,
        "reward": turn.reward,
        "advantage": turn.advantage or 0.0,
        "keep": turn.keep,
        "prompt_ids": turn.prompt_ids,
        "reply_ids": turn.reply_ids,
        "logprobs": turn.logprobs,
        "finish": turn.finish,
        "version": turn.version,
    }
    return fields if turn.value is None else fields | {"value": turn.value}
