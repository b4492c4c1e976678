"""Gymnasium's FrozenLake, played in words or pictures."""

import random
from typing import Any

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import MAPS, FrozenLakeEnv, generate_random_map

from roll.envs.grid import MOVES, Board, Cell, read_moves, require

_RULES = "Cross the frozen lake to the goal. Avoid holes."
_SLIPPERY = "The ice is slippery, so you may slide sideways."
_ICE = "lightcyan"
_CELLS = {
    "player": Cell("P", "you", "the red circle", _ICE, (("circle", "red"),)),
    "goal": Cell("G", "the goal", "a green triangle", _ICE, (("triangle", "green"),)),
    "hole": Cell("H", "a hole", "a black square", _ICE, (("square", "black"),)),
    "ice": Cell("F", "safe ice", "an empty cell", _ICE),
}
_LETTERS = {"S": "ice", "F": "ice", "H": "hole", "G": "goal"}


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
        answer_pattern: str | None = None,
        symbols: dict[str, str] | None = None,
        moves: dict[str, str] | None = None,
        rules: str = _RULES,
    ) -> None:
        require(view in ("position", "grid", "image"), "view is position, grid or image")
        require(isinstance(is_slippery, bool), "is_slippery is true or false")
        require(isinstance(invalid_penalty, int | float), "invalid_penalty is a number")
        self._size, self._p, self._slippery = size, p, is_slippery
        self._view, self._penalty = view, invalid_penalty
        self._map = _fixed_map(map, size, p)
        self._board = Board(_CELLS, symbols, as_image=view == "image")
        self._replies = read_moves(moves, answer_pattern)
        if instruction is None:
            legend = self._board.explain() * (view != "position")
            parts = [rules, legend, _SLIPPERY * is_slippery, self._replies.explain()]
            instruction = " ".join(filter(None, parts))
        self._instruction = instruction
        self._rows: list[str] = []
        self._random = random.Random(0)

    def reset(self, seed: int | None = None) -> tuple[str | np.ndarray, dict[str, Any]]:
        rows = self._map or generate_random_map(self._size, self._p, seed)
        if rows != self._rows:  # building the transition table costs more than an episode
            self._rows = rows
            self._lake = FrozenLakeEnv(desc=rows, is_slippery=self._slippery)
        self._cell, _ = self._lake.reset(seed=seed)
        self._random.seed(seed)
        return self._observe(), {"env_instruction": self._instruction}

    def step(self, action: str) -> tuple[str | np.ndarray, float, bool, bool, dict[str, Any]]:
        move = self._replies.read(action)
        reward, done = -float(self._penalty), False
        if move is not None:
            self._cell, earned, done, _, _ = self._lake.step(move)
            reward = float(earned)
        metrics = {
            "success": float(done and reward > 0),
            "action_is_valid": float(move is not None),
        }
        return self._observe(), reward, bool(done), False, {"metrics": metrics}

    def sample_random_action(self) -> str:
        return self._replies.write(self._random.randrange(len(MOVES)))

    def _observe(self) -> str | np.ndarray:
        row, column = divmod(self._cell, len(self._rows[0]))
        if self._view == "position":
            return f"Row {row}, column {column}"
        grid = [[_LETTERS[letter] for letter in line] for line in self._rows]
        grid[row][column] = "player"
        return self._board.show(grid)


def _fixed_map(map: str | list[str], size: int, p: float) -> list[str] | None:
    """The rows of the map, or None where each seed draws its own."""
    if map == "standard":
        require(f"{size}x{size}" in MAPS, "the standard map has size 4 or 8")
        return MAPS[f"{size}x{size}"]
    if map == "random":
        require(isinstance(size, int) and 2 <= size <= 32, "a random map has size 2 to 32")
        require(isinstance(p, int | float) and 0 < p <= 1, "p is above 0 and at most 1")
        # Gymnasium draws until a map can be crossed, which would otherwise take for ever.
        require(p >= 0.6 or p ** (2 * size - 3) > 1e-3, f"p is too low for size {size}")
        return None
    require(isinstance(map, list), "map is standard, random or a list of rows")
    rows = [str(row).upper() for row in map]
    cells = "".join(rows)
    require(len({len(row) for row in rows}) == 1, "the map's rows have one length")
    require(set(cells) <= set("SFHG"), "a map is made of S, F, H and G")
    require("S" in cells and "G" in cells, "a map has a start S and a goal G")
    return rows
