"""Gymnasium's FrozenLake, played in words."""

import random
import re
from typing import Any

from gymnasium.envs.toy_text.frozen_lake import MAPS, FrozenLakeEnv, generate_random_map

from roll.errors import ConfigError

MOVES = ("Left", "Down", "Right", "Up")  # in the order of Gymnasium's action numbers
_MOVE = re.compile(r"\b(?:(left)|(down)|(right)|(up))\b", re.IGNORECASE)
_RULES = "Cross the frozen lake to the goal. Avoid holes."
_LEGEND = "P is you, G the goal, H a hole and F safe ice."
_SLIPPERY = "The ice is slippery, so you may slide sideways."
_FORMAT = "Reply with one word: Left, Down, Right or Up."


class FrozenLake:
    def __init__(
        self,
        map: str | list[str] = "standard",
        size: int = 4,
        p: float = 0.8,
        is_slippery: bool = False,
        view: str = "position",
        invalid_penalty: float = 0.1,
        instruction: str | None = None,
    ) -> None:
        _require(view in ("position", "grid"), "view is position or grid")
        _require(isinstance(is_slippery, bool), "is_slippery is true or false")
        _require(isinstance(invalid_penalty, int | float), "invalid_penalty is a number")
        self._size, self._p, self._slippery = size, p, is_slippery
        self._view, self._penalty = view, invalid_penalty
        self._map = _fixed_map(map, size, p)
        if instruction is None:
            parts = [_RULES, _LEGEND * (view == "grid"), _SLIPPERY * is_slippery, _FORMAT]
            instruction = " ".join(filter(None, parts))
        self._instruction = instruction
        self._rows: list[str] = []
        self._random = random.Random(0)

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        rows = self._map or generate_random_map(self._size, self._p, seed)
        if rows != self._rows:  # building the transition table costs more than an episode
            self._rows = rows
            self._lake = FrozenLakeEnv(desc=rows, is_slippery=self._slippery)
        self._cell, _ = self._lake.reset(seed=seed)
        self._random.seed(seed)
        return self._observe(), {"env_instruction": self._instruction}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        named = {match.lastindex or 0 for match in _MOVE.finditer(action)}
        valid = len(named) == 1
        reward, done = -float(self._penalty), False
        if valid:
            self._cell, earned, done, _, _ = self._lake.step(named.pop() - 1)
            reward = float(earned)
        metrics = {"success": float(done and reward > 0), "action_is_valid": float(valid)}
        return self._observe(), reward, bool(done), False, {"metrics": metrics}

    def sample_random_action(self) -> str:
        return self._random.choice(MOVES)

    def _observe(self) -> str:
        row, column = divmod(self._cell, len(self._rows[0]))
        if self._view == "position":
            return f"Row {row}, column {column}"
        grid = [list(line.replace("S", "F")) for line in self._rows]
        grid[row][column] = "P"
        return "\n".join(" ".join(line) for line in grid)  # spaces give each cell its own token


def _fixed_map(map: str | list[str], size: int, p: float) -> list[str] | None:
    """The rows of the map, or None where each seed draws its own."""
    if map == "standard":
        _require(f"{size}x{size}" in MAPS, "the standard map has size 4 or 8")
        return MAPS[f"{size}x{size}"]
    if map == "random":
        _require(isinstance(size, int) and 2 <= size <= 32, "a random map has size 2 to 32")
        _require(isinstance(p, int | float) and 0 < p <= 1, "p is above 0 and at most 1")
        # Gymnasium draws until a map can be crossed, which would otherwise take for ever.
        _require(p >= 0.6 or p ** (2 * size - 3) > 1e-3, f"p is too low for size {size}")
        return None
    _require(isinstance(map, list), "map is standard, random or a list of rows")
    rows = [str(row).upper() for row in map]
    cells = "".join(rows)
    _require(len({len(row) for row in rows}) == 1, "the map's rows have one length")
    _require(set(cells) <= set("SFHG"), "a map is made of S, F, H and G")
    _require("S" in cells and "G" in cells, "a map has a start S and a goal G")
    return rows


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ConfigError(f"frozen_lake: {rule}")
