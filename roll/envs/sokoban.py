"""The `sokoban` env: a box-pushing puzzle, with text replies and text or image views."""

import random
from os import PathLike
from typing import Any

import numpy as np

from roll.envs.grid import Board, Cell, read_moves, require
from roll.envs.sokoban_holdout import draw_in_part, levels_in_part
from roll.envs.sokoban_levels import STEPS, Place, ahead, draw_level, read_levels
from roll.envs.sokoban_solver import Plan, solve
from roll.envs.sokoban_words import describe, explain_words

_RULES = (
    "Push every box onto a target. Walk into a box to push it. "
    "You can't pull a box, or push it into a wall or another box."
)
_PLAYER, _TARGET = ("circle", "blue"), ("cross", "red")
_CELLS = {
    "player": Cell("@", "you", "the blue circle", "white", (_PLAYER,)),
    "box": Cell("$", "a box", "an orange square", "white", (("square", "darkorange"),)),
    "target": Cell(".", "a target", "a red cross", "white", (_TARGET,)),
    "box_on_target": Cell(
        "*", "a box on a target", "a green square", "white", (("square", "limegreen"),)
    ),
    "player_on_target": Cell(
        "+", "you on a target", "a blue circle on a red cross", "white", (_TARGET, _PLAYER)
    ),
    "wall": Cell("#", "a wall", "a black cell", "black"),
    "floor": Cell("_", "floor", "a white cell", "white"),
}


class Sokoban:
    """The player pushes every box onto a target, in a generated level or a level from `path`.

    A reply that names no single move costs `invalid_penalty`. docs/games.md lists the arguments.
    """

    # Defaults for a stored env that was pickled without these attributes.
    _holdout = 0.0
    _plan: Plan | None = None
    _in_words = False

    def __init__(
        self,
        size: int | list[int] = 6,
        boxes: int = 1,
        depth: int | None = None,
        path: str | None = None,
        view: str = "grid",
        invalid_penalty: float = 0.1,
        instruction: str | None = None,
        answer_pattern: str | None = None,
        symbols: dict[str, str] | None = None,
        moves: dict[str, str] | None = None,
        rules: str = _RULES,
        holdout: float = 0.0,
        part: str = "train",
    ) -> None:
        require(view in ("grid", "words", "image"), "view must be grid, words or image")
        require(isinstance(invalid_penalty, int | float), "invalid_penalty must be a number")
        require(isinstance(path, str | PathLike | None), "path must name a file of levels")
        is_share = isinstance(holdout, int | float) and 0 <= holdout < 1
        require(is_share, "holdout must be a share from 0 to below 1, such as 0.1")
        require(part in ("train", "eval"), "part must be train or eval")
        self._settings, self._holdout, self._part = _settings(size, boxes, depth), holdout, part
        self._levels = () if path is None else read_levels(path)
        if holdout and self._levels:
            self._levels = levels_in_part(self._levels, holdout, part)
        elif holdout:  # if the part has no levels, fail before the run starts
            draw_in_part(self._settings, holdout, part, seed=0)
        self._penalty = float(invalid_penalty)
        self._board = Board(_CELLS, symbols, as_image=view == "image")
        self._replies = read_moves(moves, answer_pattern)
        self._in_words = view == "words"
        if instruction is None:
            legend = self._board.explain()
            if self._in_words:
                legend = explain_words(None if self._levels else self._settings[0])
            instruction = f"{rules} {legend} {self._replies.explain()}"
        self._instruction = instruction
        self._random = random.Random(0)

    def reset(self, seed: int | None = None) -> tuple[str | np.ndarray, dict[str, Any]]:
        seed = self._random.getrandbits(32) if seed is None else int(seed)
        self._random.seed(seed)
        if self._levels:
            self._level = self._levels[seed % len(self._levels)]
        elif self._holdout:
            self._level = draw_in_part(self._settings, self._holdout, self._part, seed)
        else:
            self._level = draw_level(*self._settings, self._random)
        self._player, self._boxes, self._plan = self._level.player, self._level.boxes, None
        return self._observe(), {"env_instruction": self._instruction}

    def step(self, action: str) -> tuple[str | np.ndarray, float, bool, bool, dict[str, Any]]:
        move = self._replies.read(action)
        reward = -self._penalty if move is None else self._move(STEPS[move])
        solved = self._boxes == self._level.targets
        metrics = {"success": float(solved), "action_is_valid": float(move is not None)}
        return self._observe(), reward, solved, False, {"metrics": metrics}

    def sample_random_action(self) -> str:
        return self._replies.write(self._random.randrange(len(STEPS)))

    def expert_action(self) -> str:
        """Returns the next move of a solution, or any move if no solution is left."""
        position = self._player, self._boxes
        if self._plan is None or position not in self._plan:
            self._plan = solve(self._level._replace(player=self._player, boxes=self._boxes))
        return self._replies.write(self._plan.get(position, 0))

    def _move(self, step: Place) -> float:
        """Moves the player by `step` unless the way is blocked, and returns the reward.

        Pushing a box onto a target earns 1/n, and pushing a box off a target costs 1/n, where n
        boxes started off the targets. A solution's rewards therefore sum to 1.
        """
        level, near, far = self._level, ahead(self._player, step), ahead(self._player, step, 2)
        pushes = near in self._boxes
        if near in level.walls or (pushes and (far in level.walls or far in self._boxes)):
            return 0.0
        self._player = near
        if not pushes:
            return 0.0
        self._boxes = self._boxes - {near} | {far}
        return ((far in level.targets) - (near in level.targets)) / len(level.boxes - level.targets)

    def _observe(self) -> str | np.ndarray:
        if self._in_words:
            now = self._level._replace(player=self._player, boxes=self._boxes)
            return describe(now, with_size=bool(self._levels))
        rows, columns = map(range, self._level.size)
        return self._board.show([[self._name((row, column)) for column in columns] for row in rows])

    def _name(self, place: Place) -> str:
        """Returns the key in `_CELLS` for what is at this position."""
        on_target = place in self._level.targets
        if place == self._player:
            return "player_on_target" if on_target else "player"
        if place in self._boxes:
            return "box_on_target" if on_target else "box"
        return "target" if on_target else "wall" if place in self._level.walls else "floor"


def _settings(size: int | list[int], boxes: int, depth: int | None) -> tuple[Place, int, int]:
    """Validates the level generator's arguments, and returns ((rows, columns), boxes, depth)."""
    sides = size if isinstance(size, list | tuple) else [size, size]
    require(
        [type(side) for side in sides] == [int, int], "size must be a number or [rows, columns]"
    )
    rows, columns = sides
    require(
        min(sides) >= 3 and 5 <= max(sides) <= 20,
        "size counts the outer walls: each side must be 3 to 20, and the longer side at least 5",
    )
    max_boxes = min(max(1, (rows - 2) * (columns - 2) // 4), 10)
    require(
        type(boxes) is int and 1 <= boxes <= max_boxes,
        f"boxes must be 1 to {max_boxes} for this size",
    )
    depth = 10 * boxes if depth is None else depth
    require(type(depth) is int and depth >= 1, "depth must be a whole number, at least 1")
    return (rows, columns), boxes, depth
