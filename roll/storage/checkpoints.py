"""Writes, verifies and reads checkpoints.

A checkpoint is a folder of files. It is complete only once its manifest, which lists every file's
checksum, has been written.
"""

import json
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from math import inf
from typing import Any

import numpy as np
import safetensors.numpy

from roll.errors import ConfigError
from roll.storage.files import Files
from roll.storage.formats import FORMAT, decode_rollout_state, encode_rollout_state
from roll.storage.slices import INDEX_FILE, Index, decode_index
from roll.types import FileChunk, RolloutState

log = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
TRAINER = "trainer-"  # begins the name of each file with the trainer's state


class DamagedCheckpoint(ConfigError):
    """A file of a checkpoint is missing, or doesn't match its checksum."""


class Checkpoints:
    """A run's checkpoints. To save one, call `begin`, then `add` for each file, then `commit`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._checksums: dict[str, str] = {}

    def begin(self, step: int) -> bool:
        """Removes what failed saves have left. Returns False if `step` is already saved."""
        if step in (complete := self.steps()):
            return False
        self._checksums = {}
        for incomplete in set(self._steps()).difference(complete):
            self._files.remove(checkpoint_folder(incomplete))
        return True

    def write(self, step: int, name: str, data: bytes) -> str:
        """Writes a file for another process to `commit`, and returns its checksum."""
        self._files.write(f"{checkpoint_folder(step)}/{name}", data)
        return checksum(data)

    def write_receipt(self, step: int, rank: int, checksums: dict[str, str]) -> None:
        """Records that a rank has written all of its files, with their checksums.

        The receipt is a file, because a rank can't answer the driver's calls during an update.
        """
        self.write(step, f"receipt-{rank}.json", json.dumps(checksums).encode())

    def take_receipt(self, step: int, rank: int) -> bool:
        """Adds the rank's files to the checkpoint. Returns False if it is still writing them."""
        if not self._files.exists(path := f"{checkpoint_folder(step)}/receipt-{rank}.json"):
            return False
        self._checksums |= json.loads(self._files.read(path))
        self._files.remove(path)
        return True

    def add(self, step: int, chunk: FileChunk) -> None:
        self._checksums[chunk[0]] = self.write(step, *chunk)

    def add_metrics(self, step: int, reported: int) -> None:
        """Adds metrics.jsonl up to the step `reported`. A failure may have left part of a line."""
        lines = self._files.read("metrics.jsonl").splitlines(keepends=True)
        self.add(step, ("metrics.jsonl", b"".join(lines[: reported + 1])))

    def add_rollout_state(self, step: int, state: RolloutState) -> None:
        for file in encode_rollout_state(state):
            self.add(step, file)

    def add_bucket(self, step: int, index: int, bucket: dict[str, np.ndarray]) -> None:
        """Adds one bucket (a group of tensors) of the samplers' weights."""
        self.add(step, (f"sampler-{index:04d}.safetensors", safetensors.numpy.save(bucket)))

    def commit(self, step: int, keep: int, best: int | None) -> None:
        """Completes the checkpoint. Keeps only the newest `keep`, and that of the step `best`."""
        self.write_manifest(step)
        write_run_info(self._files, saved=True)
        for older in self.steps()[:-keep]:
            if older != best:
                self._remove(older)

    def write_manifest(self, step: int) -> None:
        """Marks the checkpoint as complete, with the files that were added since `begin`."""
        manifest, self._checksums = {"format": FORMAT, "step": step, "files": self._checksums}, {}
        text = json.dumps(manifest | {"sha256": _manifest_checksum(manifest)}, indent=1)
        self._files.write(f"{checkpoint_folder(step)}/{_MANIFEST}", text.encode())

    def steps(self) -> list[int]:
        """Returns, in order, the steps of the complete checkpoints."""
        return self._steps(_MANIFEST)

    def checksums(self, step: int) -> dict[str, str]:
        """Returns each file's checksum. Raises DamagedCheckpoint if the manifest is damaged."""
        try:
            manifest = self._manifest(step)
            if manifest.pop("sha256") != _manifest_checksum(manifest):
                raise DamagedCheckpoint(f"{_MANIFEST} has changed")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{_MANIFEST} is missing") from None
        except (json.JSONDecodeError, UnicodeError, KeyError):
            raise DamagedCheckpoint(f"{_MANIFEST} has changed") from None
        check_format(manifest["format"], self._files)
        return manifest["files"]

    def names(self, step: int, owner: str) -> list[str]:
        """Returns the files of `owner`: "trainer" for its state, or "sampler" for its weights."""
        return [name for name in self.checksums(step) if name.startswith(f"{owner}-")]

    def index(self, step: int) -> Index:
        """Returns which slices of the parameters each of the trainer's files holds."""
        for _, data in self.read_checked(step, lambda name: name == INDEX_FILE):
            return decode_index(data)
        return {name: [] for name in self.names(step, "trainer")}

    def read(self, step: int, name: str) -> bytes:
        return self._files.read(f"{checkpoint_folder(step)}/{name}")

    def read_checked(self, step: int, is_wanted: Callable[[str], bool]) -> Iterator[FileChunk]:
        """Yields the wanted files in the order of their names, or raises DamagedCheckpoint.

        Other errors propagate, so that a network failure doesn't discard a good checkpoint.
        """
        for name, expected in sorted(self.checksums(step).items()):
            if is_wanted(name):
                try:
                    data = self.read(step, name)
                except FileNotFoundError:
                    raise DamagedCheckpoint(f"{name} is missing") from None
                if checksum(data) != expected:
                    raise DamagedCheckpoint(f"{name} has changed")
                yield name, data

    def read_bucket(self, step: int, name: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.read(step, name))

    def read_rollout_state(self, step: int, max_error_rate: float) -> RolloutState:
        """Returns the rollout's state at `step`, without a saved next batch that had failed.

        A batch has failed if the fraction of its episodes that failed is above `max_error_rate`.
        """
        state = decode_rollout_state(partial(self.read, step))
        next_batch = state.batches.get(step + 1, [])
        failures = sum(episode.failed for episode in next_batch)
        # Format 1 saved the next batch even if it had failed.
        if self._manifest(step)["format"] == 1 and failures > max_error_rate * len(next_batch):
            log.warning(
                "The saved batch of step %d had failed, so it is collected again. The weights "
                "that first sampled it weren't saved, so those of step %d sample it now.",
                *(step + 1, step),
            )
            undo_batch(state, step + 1)
        return state

    def last_intact(self, began_with_one: bool = False, before: float = inf) -> int | None:
        """Returns the step of the newest intact checkpoint, or None if the run never saved one.

        The trainer's files only have to exist: the ranks verify them as they read them.

        Raises ConfigError if no checkpoint is intact, although the run has saved one or, as a
        branch does, began with one.
        """
        for step in reversed([step for step in self._steps() if step < before]):
            if not (damage := self._find_damage(step)):
                return step
            log.warning("%s is not whole: %s", checkpoint_folder(step), damage)
        if began_with_one or self.steps() or read_run_info(self._files).get("saved"):
            raise ConfigError(
                f"output_dir: {self._files.url} has no whole checkpoint to continue from. "
                "To start again, choose another folder."
            )
        return None

    def rewind(self, step: int | None, lag: int = 1) -> None:
        """Removes what the run wrote after the checkpoint `step`, since resuming writes it again.

        With None, removes the metrics, episodes and checkpoints of every step.
        """
        files, last = self._files, -1 if step is None else step
        files.write("metrics.jsonl", b"" if step is None else self.read(step, "metrics.jsonl"))
        # A checkpoint may hold the next `lag + 1` batches. Their env states were written when they
        # were collected, and won't be written again.
        for folder, kept in {"episodes": last, "states": last + lag + 1}.items():
            for name in files.names(folder):
                found = re.fullmatch(r"\w+/\w+-(\d+)\.(?:jsonl|zip)(\.\d+\.partial)?", name)
                if found and (found[2] or int(found[1]) > kept):
                    files.remove(name)
        whole = self.steps()
        for other in self._steps():
            if other > last or other not in whole:
                self._remove(other)

    def _find_damage(self, step: int) -> str | None:
        """Returns which file of the checkpoint is missing or changed, or None if it is intact."""
        try:
            deque(self.read_checked(step, lambda name: not name.startswith(TRAINER)), maxlen=0)
        except DamagedCheckpoint as damage:
            return str(damage)
        found = {name.rpartition("/")[2] for name in self._files.names(checkpoint_folder(step))}
        missing = self.checksums(step).keys() - found
        return f"{min(missing)} is missing" if missing else None

    def _manifest(self, step: int) -> dict[str, Any]:
        return json.loads(self.read(step, _MANIFEST))

    def _steps(self, file_pattern: str = ".*") -> list[int]:
        """Returns, in order, the steps whose folders hold a file that matches the regex."""
        pattern = re.compile(rf"checkpoints/step-(\d+)/{file_pattern}")
        matches = map(pattern.fullmatch, self._files.names("checkpoints"))
        return sorted({int(found[1]) for found in matches if found})

    def _remove(self, step: int) -> None:
        # The manifest goes first, so that a half-removed checkpoint never looks complete.
        self._files.remove(f"{checkpoint_folder(step)}/{_MANIFEST}")
        self._files.remove(checkpoint_folder(step))


def read_run_info(files: Files) -> dict[str, Any]:
    """Returns the content of run.json, the file that marks a folder as a training run."""
    return json.loads(files.read("run.json")) if files.exists("run.json") else {}


def write_run_info(files: Files, **values: object) -> None:
    """Adds the values, and the present format, to run.json."""
    files.write("run.json", json.dumps(read_run_info(files) | {"format": FORMAT} | values).encode())


def check_format(version: int, files: Files) -> None:
    """Raises ConfigError if the run folder's format is newer than this version can read."""
    if version > FORMAT:
        raise ConfigError(
            f"output_dir: {files.url} has format {version}, and this version of roll reads up to "
            f"{FORMAT}. Upgrade roll."
        )


def undo_batch(state: RolloutState, step: int) -> None:
    """Removes the batch of `step`, and resets the seed counts and env states to before it."""
    tasks = [episode.task for episode in state.batches.pop(step)]
    seeds = {(task.slot.env, task.seed) for task in tasks}
    seeds |= {(group.env, group.seed) for group in state.unfinished.pop(step, {}).values()}
    used = Counter(env for env, _ in seeds)
    state.tasks = {env: count - used[env] for env, count in state.tasks.items()}
    before = state.states | {task.slot: task.state for task in tasks if not task.refill}
    state.states = {slot: env_state for slot, env_state in before.items() if env_state}


def checkpoint_folder(step: int) -> str:
    return f"checkpoints/step-{step:06d}"


def checksum(data: bytes) -> str:
    return sha256(data).hexdigest()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return checksum(json.dumps(manifest, sort_keys=True).encode())
