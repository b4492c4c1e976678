"""The `frozen_lake` env: Gymnasium's FrozenLake, with text replies and text or image views."""

import random
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import MAPS, FrozenLakeEnv, generate_random_map

from roll.envs.grid import MOVES, Board, Cell, listing, read_moves, require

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
_EXPERT_DISCOUNT = 0.99  # below 1, so that the expert prefers the shorter of two safe ways


class FrozenLake:
    """The player crosses a grid to the goal, for a reward of 1. A hole ends the episode.

    A reply that names no single move costs `invalid_penalty`. docs/games.md lists the arguments.
    """

    _success_rate = 1 / 3  # for a stored env that was pickled without this attribute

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
        success_rate: float = 1 / 3,
    ) -> None:
        views = ("position", "number", "grid", "image")
        require(view in views, f"view must be {listing(views, 'or')}")
        require(isinstance(is_slippery, bool), "is_slippery must be true or false")
        require(isinstance(invalid_penalty, int | float), "invalid_penalty must be a number")
        is_chance = isinstance(success_rate, int | float) and 0 <= success_rate <= 1
        require(is_chance, "success_rate must be a probability, from 0 to 1")
        require(is_slippery or success_rate == 1 / 3, "success_rate needs is_slippery: true")
        self._success_rate = success_rate
        self._size, self._p, self._slippery = size, p, is_slippery
        self._view, self._penalty = view, invalid_penalty
        self._map = _fixed_map(map, size, p)
        self._board = Board(_CELLS, symbols, as_image=view == "image")
        self._replies = read_moves(moves, answer_pattern)
        if instruction is None:
            legend = self._board.explain() if view in ("grid", "image") else ""
            parts = [rules, legend, _SLIPPERY if is_slippery else "", self._replies.explain()]
            instruction = " ".join(filter(None, parts))
        self._instruction = instruction
        self._rows: list[str] = []
        self._random = random.Random(0)

    def reset(self, seed: int | None = None) -> tuple[str | np.ndarray, dict[str, Any]]:
        rows = self._map or generate_random_map(self._size, self._p, seed)
        if rows != self._rows:  # building the transition table costs more than an episode
            self._rows = rows
            self._lake = _make_lake(rows, self._slippery, self._success_rate)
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

    def expert_action(self) -> str:
        """Returns the best move, which on ice that isn't slippery is along a shortest path."""
        moves = _best_moves(tuple(self._rows), self._slippery, self._success_rate)
        return self._replies.write(moves[self._cell])

    def _observe(self) -> str | np.ndarray:
        if self._view == "number":  # Gymnasium's own observation
            return str(self._cell)
        row, column = divmod(self._cell, len(self._rows[0]))
        if self._view == "position":
            return f"Row {row}, column {column}"
        grid = [[_LETTERS[letter] for letter in line] for line in self._rows]
        grid[row][column] = "player"
        return self._board.show(grid)


def _make_lake(rows: list[str], is_slippery: bool, success_rate: float) -> FrozenLakeEnv:
    return FrozenLakeEnv(desc=rows, is_slippery=is_slippery, success_rate=success_rate)


@lru_cache(maxsize=64)
def _best_moves(rows: tuple[str, ...], is_slippery: bool, success_rate: float) -> list[int]:
    """Returns the optimal move in each cell, by value iteration on Gymnasium's transitions."""
    table = _make_lake(list(rows), is_slippery, success_rate).P
    transitions = [
        (cell * len(MOVES) + move, *outcome)
        for cell, moves in table.items()
        for move, outcomes in moves.items()
        for outcome in outcomes
    ]
    choice, chance, after, reward, _ = map(np.array, zip(*transitions, strict=True))
    values = np.zeros(len(table))  # a hole and the goal lead only to themselves, and stay at 0
    while True:
        returns = chance * (reward + _EXPERT_DISCOUNT * values[after])
        move_values = np.bincount(choice, returns).reshape(-1, len(MOVES))
        before, values = values, move_values.max(axis=1)
        if np.allclose(before, values, rtol=1e-6, atol=0):
            return move_values.argmax(axis=1).tolist()


def _fixed_map(map: str | list[str], size: int, p: float) -> list[str] | None:
    """Validates the map arguments, and returns the rows, or None if each seed gets a new map."""
    if map == "standard":
        require(f"{size}x{size}" in MAPS, "size must be 4 or 8 for the standard map")
        return MAPS[f"{size}x{size}"]
    if map == "random":
        require(isinstance(size, int) and 2 <= size <= 32, "size must be 2 to 32 for a random map")
        require(isinstance(p, int | float) and 0 < p <= 1, "p must be above 0 and at most 1")
        # Gymnasium samples maps until one can be crossed, which takes for ever if p (the chance
        # that a cell is ice) is too low.
        require(p >= 0.6 or p ** (2 * size - 3) > 1e-3, f"p is too low for size {size}")
        return None
    require(isinstance(map, list), "map must be standard, random or a list of rows")
    rows = [str(row).upper() for row in map]
    cells = "".join(rows)
    require(len({len(row) for row in rows}) == 1, "the map's rows must all have the same length")
    require(set(cells) <= set("SFHG"), "a map must be made of S, F, H and G")
    require("S" in cells and "G" in cells, "a map must have a start S and a goal G")
    return rows
