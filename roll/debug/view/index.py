"""Indexes a run's episode files for `roll view`, without parsing the episodes' turns."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from pydantic_core import from_json

from roll.debug.recorded_run import RecordedRun
from roll.errors import ConfigError
from roll.storage.episodes import batch_file
from roll.types import Split

T = TypeVar("T")
Batch = tuple[Split, int]
Json = dict[str, Any]
DAMAGE = (ValueError, KeyError, TypeError, AttributeError)  # what parsing a damaged line raises
_FAILED = ("error", "timeout")  # the ends of a failed episode
KIND = ("split", "env", "end", "success")  # the fields by which episodes are counted
kind_of, task_of = attrgetter(*KIND), attrgetter("split", "env", "seed")
batch_of, group_of = attrgetter("split", "step"), attrgetter("split", "step", "group")


@dataclass(slots=True, eq=False)
class Row:
    """One episode's place in its file, and the fields by which episodes are filtered."""

    id: str
    split: Split
    step: int
    env: str
    seed: int
    group: int  # numbers the groups of the batch, over all envs and refills
    end: str
    reward: float
    success: str  # "yes" or "no", or "" if the env never reports success
    start: int  # the line's first byte
    size: int
    solved: str = ""  # how often the run solved this task: "always", "sometimes", "never" or ""


class Index:
    """A run's episodes, as `rows` in the order in which they were played."""

    def __init__(self, run: RecordedRun, step: int | None = None) -> None:
        self.run, self._step = run, step
        self.rows: list[Row] = []
        self.batches: dict[Batch, list[Row]] = {}
        self.catalog: Json = self._catalog({})
        self._stamps: dict[Batch, object] = {}
        self._damaged: dict[Batch, int] = {}

    def refresh(self) -> None:
        """Reads the files that are new or changed, and forgets those that a resume has deleted."""
        stamps = {b: x for b, x in self.run.batch_stamps().items() if self._step in (None, b[1])}
        if stamps == self._stamps:
            return
        for batch, stamp in stamps.items():
            if self._stamps.get(batch) != stamp:
                self.batches[batch], self._damaged[batch] = _scan(self.read(batch), batch)
        self._stamps, self.batches = stamps, {batch: self.batches[batch] for batch in stamps}
        self.rows = [row for rows in self.batches.values() for row in rows]
        self.catalog = self._catalog(_classify_tasks(self.rows))

    def read(self, batch: Batch, start: int | None = None, end: int | None = None) -> bytes:
        """Returns bytes of the batch's episode file, or b"" if the file no longer exists."""
        files, name = self.run.files, batch_file(*batch)
        try:
            job = partial(files.fs.cat_file, files.path(name), start=start, end=end)
            return files.with_deadline("read", name, job)
        except FileNotFoundError:  # a resumed run deletes the episodes after its checkpoint
            return b""
        except Exception as error:  # each storage backend has its own exception types
            raise ConfigError(f"Can't read {files.url}/{name}: {error}") from None

    def lines(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes]]:
        """Yields each row with its line, file by file. Each file takes one read."""
        for batch, own in grouped(rows, batch_of).items():
            start = min(row.start for row in own)
            data = self.read(batch, start, max(row.start + row.size for row in own))
            for row in own:
                yield row, data[row.start - start : row.start - start + row.size]

    def _catalog(self, tasks: dict[tuple[str, str, int], str]) -> Json:
        """Returns the counts of all episodes and tasks, including those that a sample omits."""
        seeds = defaultdict(list)
        for (split, env, seed), solved in tasks.items():
            seeds[split, env, solved].append(str(seed))
        return {
            "steps": sorted({step for _, step in self.batches}),
            "kinds": [
                dict(zip(KIND, kind, strict=True), count=count)
                for kind, count in sorted(Counter(map(kind_of, self.rows)).items())
            ],
            "tasks": [
                {"split": split, "env": env, "solved": solved, "count": len(own), "seeds": own[:50]}
                for (split, env, solved), own in sorted(seeds.items())
            ],
            "damaged": {batch_file(*b): n for b in self.batches if (n := self._damaged[b])},
        }


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    """Returns the items by their key. Keys and items keep their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def shown_reward(reward: float) -> float:
    """Returns the reward as the page shows it. The reward filter accepts this value too."""
    return round(reward) if 1e3 <= abs(reward) < 1e6 else float(f"{reward:.3g}")


def _scan(data: bytes, batch: Batch) -> tuple[list[Row], int]:
    """Returns the rows of an episode file, and the number of damaged lines."""
    rows: list[Row] = []
    groups: dict[object, int] = {}
    (split, step), damaged, start = batch, int(not data), 0
    while start < len(data):
        stop = data.find(b"\n", start) + 1 or len(data)
        try:
            head = _head(data, start, stop)
            id, env, end, seed = head["id"], str(head["env"]), str(head["end"]), int(head["seed"])
            refill = last if (last := id.rpartition("-")[2]).startswith("r") else ""
            group = groups.setdefault((env, head["group"], refill), len(groups))
            reward, score = float(head["reward"]), head["metrics"].get("success")
            success = "" if score is None or end in _FAILED else "yes" if score >= 1 else "no"
            size = stop - start
            rows.append(Row(id, split, step, env, seed, group, end, reward, success, start, size))
        except DAMAGE:
            damaged += 1
        start = stop
    return rows, damaged


def _head(data: bytes, start: int, stop: int) -> Json:
    """Parses the fields of a line that come before its turns, or else the whole line."""
    turns = data.find(b', "turns": [', start, stop)  # a JSON string would escape these quotes
    if turns > 0 and data.endswith(b"}\n", start, stop):  # a line that was cut short ends otherwise
        with suppress(ValueError):  # a record has "turns" too, or a text has a lone surrogate
            return from_json(data[start:turns] + b"}")  # three times as fast as json.loads
    return json.loads(data[start:stop])


def _classify_tasks(rows: list[Row]) -> dict[tuple[str, str, int], str]:
    """Sets each row's `solved`, and returns it by task. Failed episodes don't count for a task.

    As in the metrics, once an env reports `success`, its episodes without one count as unsolved.
    """
    envs_with_success = {row.env for row in rows if row.success}
    tasks = {}
    for task, own in grouped(rows, task_of).items():
        if task[1] in envs_with_success:
            seen = {row.success == "yes" for row in own if row.end not in _FAILED}
            if seen:
                tasks[task] = "sometimes" if len(seen) > 1 else "always" if any(seen) else "never"
            for row in own:
                row.success, row.solved = row.success or "no", tasks.get(task, "")
    return tasks
