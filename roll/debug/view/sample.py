"""Chooses which episodes fit on a `roll view` page that is written to a file."""

import math
import random
from collections.abc import Collection, Iterable
from itertools import chain, zip_longest
from operator import attrgetter
from typing import TypeVar

from roll.debug.view.index import Row, group_of, grouped, kind_of, task_of

T = TypeVar("T")
_RARE = 0.05  # a kind of episode is rare below this share of its env's episodes in that split
# The largest shares of the budget for rare episodes, the rest of their groups, and evaluation
# tasks. Training groups fill what remains, and more evaluation tasks after them.
_RARE_SHARE, _RARE_GROUPS_SHARE, _EVAL_SHARE = 0.25, 0.2, 0.3


class _Budget:
    """Collects rows up to a number of episodes and a number of bytes."""

    def __init__(self, episodes: float, size: float) -> None:
        self._episodes, self._size = episodes, size
        self.chosen: dict[Row, None] = {}  # an ordered set

    def share(self, rows: Collection[Row]) -> float:
        """Returns the share of the budget that the rows take, by the tighter of the two limits."""
        return max(len(rows) / self._episodes, sum(row.size for row in rows) / self._size)

    def take(self, units: Iterable[list[Row]], share: float = 1) -> None:
        """Adds units (such as groups) whole and in order, using at most `share` of the budget."""
        left = min(share, 1 - self.share(self.chosen))
        if left <= 0:
            return
        episodes, size = left * self._episodes + 1e-6, left * self._size + 1e-6  # against rounding
        for unit in units:
            new = [row for row in unit if row not in self.chosen]
            episodes, size = episodes - len(new), size - sum(row.size for row in new)
            if episodes < 0 or size < 0:  # skipping on to smaller units would favour short episodes
                break
            self.chosen |= dict.fromkeys(new)


def choose(rows: list[Row], episodes: float, size: float) -> list[Row]:
    """Returns rows up to a budget of `episodes` episodes and `size` bytes, by priority.

    These rows are included even beyond the budget: a group of each kind (see index.KIND), the
    groups with each env's extreme rewards, a group of the first and of the last training step, and
    one evaluation task of each env.
    """
    budget = _Budget(episodes, size)
    if budget.share(rows) <= 1:
        return rows
    groups = grouped(rows, group_of)
    train = _spread_over_steps([group for key, group in groups.items() if key[0] == "train"])
    evaluated = [row for row in rows if row.split == "eval"]
    tasks = _alternate_tasks(_thin_evaluations(evaluated, budget))
    # Examples come first from the tasks and groups that the sample is going to hold anyway.
    kinds = grouped(chain(dict.fromkeys(chain(*tasks, evaluated)), *train), kind_of)
    envs = grouped(chain(*kinds.values()), attrgetter("split", "env"))

    examples = [own[0] for own in kinds.values()]
    examples += [
        pick(own, key=attrgetter("reward")) for own in envs.values() for pick in (min, max)
    ]
    examples += [pick(train, key=lambda group: group[0].step)[0] for pick in (min, max) if train]
    required = [groups[group_of(row)] for row in examples] + _first_of_each_env(tasks)
    budget.chosen |= dict.fromkeys(chain(*required))

    rare = _alternate(own for kind, own in kinds.items() if len(own) < _RARE * len(envs[kind[:2]]))
    budget.take(([row] for row in rare), _RARE_SHARE)
    budget.take((groups[group_of(row)] for row in rare), _RARE_GROUPS_SHARE)
    budget.take(tasks, _EVAL_SHARE)
    budget.take(train)
    budget.take(tasks)
    return list(budget.chosen)


def _thin_evaluations(rows: list[Row], budget: _Budget) -> list[Row]:
    """Keeps evenly spaced evaluations, so that one task of each env fits in its share."""
    one_each = [*chain(*_first_of_each_env([*grouped(rows, task_of).values()]))]
    steps = sorted({row.step for row in rows}, reverse=True)
    kept = {*steps[:: math.ceil(budget.share(one_each) / _EVAL_SHARE) or 1], *steps[-1:]}
    return [row for row in rows if row.step in kept]


def _first_of_each_env(tasks: list[list[Row]]) -> list[list[Row]]:
    return [*{task[0].env: task for task in reversed(tasks)}.values()]


def _alternate(lists: Iterable[list[T]]) -> list[T]:
    """Returns the first item of each list, then the second of each, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]


def _alternate_tasks(rows: list[Row]) -> list[list[Row]]:
    """Returns each task's rows from all steps. Envs, and solved and unsolved tasks, alternate."""
    alike = grouped(rows, attrgetter("env", "solved")).values()
    return _alternate([*grouped(own, task_of).values()] for own in alike)


def _spread_over_steps(groups: list[list[Row]]) -> list[list[Row]]:
    """Returns the groups in an order such that any prefix covers the run's steps evenly."""
    by_step = grouped(groups, lambda group: group[0].step)
    batches, rng = [*by_step.values()], random.Random(0)
    for batch in batches:
        rng.shuffle(batch)
    # Sorting the indices by their reversed bits keeps halving the gaps: 0, 4, 2, 6, 1, ...
    order = sorted(range(len(batches)), key=lambda index: f"{index:032b}"[::-1])
    return _alternate(batches[index] for index in order)
