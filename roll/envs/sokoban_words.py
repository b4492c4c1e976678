"""Describes a Sokoban board in words, for the env's `view: words`.

A small language model learns directions far sooner from words than from a grid of symbols. The
description still determines the whole board, and uses nothing from the solver.
"""

from itertools import product
from string import ascii_lowercase

from roll.envs.grid import MOVES
from roll.envs.sokoban_levels import STEPS, Level, Place, ahead


def explain_words(size: Place | None) -> str:
    """Returns the legend. `size` is that of all levels, or None if the sizes may differ."""
    room = f"The room has {size[0] - 2} rows and {size[1] - 2} columns. " if size else ""
    return (
        f"{room}Its top left cell is a1, with b1 to the right and a2 below. "
        "After each box come the steps from that box to the targets and to you. "
        'The word "walls" lists the sides on which a box or you touch a wall.'
    )


def describe(level: Level, with_size: bool) -> str:
    """Returns the board as text. What changes least comes first, so that turns share a prefix."""
    rows, columns = level.size
    inside = product(range(1, rows - 1), range(1, columns - 1))
    lines = [f"Rows {rows - 2}, columns {columns - 2}"] if with_size else []
    lines.append(" ".join(["Walls", *(_cell(place) for place in inside if place in level.walls)]))
    for box in sorted(level.boxes):
        lines.append(f"Box {_cell(box)}{_walls_beside(box, level)}")
        lines += [f"Target {_steps(box, target)}" for target in sorted(level.targets)]
        lines.append(f"You {_steps(box, level.player)}")
    return "\n".join(lines) + _walls_beside(level.player, level)


def _cell(place: Place) -> str:
    """Returns a name such as b3. As in a spreadsheet, the column after z is aa."""
    (row, column), letters = place, ""
    while column:
        column, letter = divmod(column - 1, len(ascii_lowercase))
        letters = ascii_lowercase[letter] + letters
    return f"{letters}{row}"


def _steps(start: Place, end: Place) -> str:
    """Returns the offset as one word for each cell, whatever stands in the way."""
    down, right = end[0] - start[0], end[1] - start[1]
    words = ["up"] * -down + ["down"] * down + ["left"] * -right + ["right"] * right
    return " ".join(words) or "here"


def _walls_beside(place: Place, level: Level) -> str:
    sides = zip(MOVES, STEPS, strict=True)
    touching = [move.lower() for move, step in sides if ahead(place, step) in level.walls]
    return " ".join([" walls", *touching]) if touching else ""
