"""What the games on a grid share: reading a move from a reply, and showing the board."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from roll.errors import ConfigError, suggest

MOVES = ("Left", "Down", "Right", "Up")  # in the order of Gymnasium's action numbers
_TILE = 32  # pixels
_SLOT = "\0"  # where the move goes in a reply


class Replies:
    """Reads which one of `names` a reply chooses."""

    def __init__(self, names: Sequence[str], pattern: str | None = None) -> None:
        if len({name.lower() for name in names}) < len(names):
            raise ConfigError(f"{listing(names, 'and')} must differ in more than letter case")
        self._names = names
        # Longest first, so that "up left" isn't read as "up".
        self._order = sorted(range(len(names)), key=lambda index: -len(names[index]))
        groups = "|".join(f"({re.escape(names[index])})" for index in self._order)
        self._name = re.compile(rf"(?<!\w)(?:{groups})(?!\w)", re.IGNORECASE)
        self._pattern = None if pattern is None else _compile(pattern)
        forms = [_SLOT] if pattern is None else _shortest_forms(pattern)
        self._form = next(filter(self._is_read, forms), None)

    def read(self, reply: str) -> int | None:
        """The name's index, or None unless the reply names exactly one."""
        if self._pattern:
            # A pattern such as (.*) also matches the nothing at the end.
            matches = [match for match in self._pattern.finditer(reply) if match[0]]
            if not matches:
                return None
            last = matches[-1]
            reply = [text for text in (last[0], *last.groups()) if text is not None][-1]
        named = {match.lastindex or 0 for match in self._name.finditer(reply)}
        return self._order[named.pop() - 1] if len(named) == 1 else None

    def write(self, index: int) -> str:
        return (self._form or _SLOT).replace(_SLOT, self._names[index])

    def explain(self) -> str:
        """The sentence that tells the model how to reply."""
        names = listing(self._names, "or")
        if self._form is None:
            raise ConfigError(
                f"Can't make a reply with {names} that fits answer_pattern. "
                "Correct the pattern, or explain the format in instruction."
            )
        if self._form != _SLOT:
            return f"Reply in the format {self._form.replace(_SLOT, 'MOVE')} where MOVE is {names}."
        return f"Reply with one {'word' if ''.join(self._names).isalpha() else 'of'}: {names}."

    def _is_read(self, form: str) -> bool:
        return all(self.read(form.replace(_SLOT, name)) == i for i, name in enumerate(self._names))


def read_moves(moves: Mapping[str, str] | None, pattern: str | None) -> Replies:
    names = _renamed("moves", {move.lower(): move for move in MOVES}, moves)
    return Replies(list(names.values()), pattern)


class Cell(NamedTuple):
    symbol: str
    meaning: str
    looks: str  # in words
    ground: str  # a colour
    shapes: tuple[tuple[str, str], ...] = ()  # (shape, colour), drawn in this order


class Board:
    """Shows rows of cell names as text or as a picture."""

    def __init__(
        self, cells: dict[str, Cell], symbols: Mapping[str, str] | None, as_image: bool
    ) -> None:
        self._cells, self._as_image = cells, as_image
        self._symbols = _renamed("symbols", {n: cell.symbol for n, cell in cells.items()}, symbols)

    def show(self, rows: list[list[str]]) -> str | np.ndarray:
        if self._as_image:
            return np.vstack([np.hstack([_tile(self._cells[n]) for n in row]) for row in rows])
        # Spaces give each cell its own token.
        return "\n".join(" ".join(self._symbols[name] for name in row) for row in rows)

    def explain(self) -> str:
        parts = [
            f"{cell.looks if self._as_image else self._symbols[name]} "
            f"{'is ' * (index == 0 or self._as_image)}{cell.meaning}"
            for index, (name, cell) in enumerate(self._cells.items())
        ]
        return f"{'In the picture, ' * self._as_image}{listing(parts, 'and')}."


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ConfigError(rule)


def listing(words: Sequence[str], last: str) -> str:
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def as_names(argument: str, values: Iterable[Any]) -> list[str]:
    values = list(values)
    for value in values:
        # YAML reads a bare No as false, and a bare # as the start of a comment.
        if type(value) not in (str, int) or not str(value).strip():
            raise ConfigError(f"{argument} needs visible text, not {value!r}. Put it in quotes.")
    return [str(value).strip() for value in values]


def _renamed(argument: str, usual: dict[str, str], own: Mapping[str, str] | None) -> dict[str, str]:
    if own is None:
        return usual
    if not isinstance(own, Mapping):
        raise ConfigError(f"{argument} is a mapping, with keys among {', '.join(usual)}")
    for key in own.keys() - usual.keys():
        raise ConfigError(f"{argument} has no key {key}. {suggest(str(key), usual)}")
    return usual | dict(zip(own, as_names(argument, own.values()), strict=True))


@cache
def _tile(cell: Cell) -> np.ndarray:
    image = Image.new("RGB", (_TILE, _TILE), cell.ground)
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, _TILE - 1, _TILE - 1), outline="darkgray")  # so that cells can be counted
    for shape, colour in cell.shapes:
        match shape:
            case "circle":
                pen.ellipse((6, 6, 25, 25), colour)
            case "square":
                pen.rectangle((5, 5, 26, 26), colour)
            case "triangle":
                pen.polygon([(16, 4), (28, 27), (4, 27)], colour)
            case "cross":
                pen.line((4, 4, 27, 27), colour, width=5)
                pen.line((4, 27, 27, 4), colour, width=5)
    return np.asarray(image)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE | re.DOTALL)
    except (re.error, TypeError) as error:
        raise ConfigError(f"answer_pattern is not a regular expression: {error}") from None


@cache
def _shortest_forms(pattern: str) -> list[str]:
    """Replies that may fit the pattern, with a slot for the move. The caller tries them."""
    return sorted([_SLOT, *_forms(_parser.parse(pattern))], key=len)


def _forms(nodes: Any) -> Iterator[str]:
    texts = [_example(*node) for node in nodes]
    for index, (kind, value) in enumerate(nodes):
        if kind.name != "LITERAL":
            for form in (_SLOT, *_forms(_inside(kind, value))):
                yield "".join([*texts[:index], form, *texts[index + 1 :]])


def _inside(kind: Any, value: Any) -> Any:
    if kind.name == "BRANCH":
        return value[1][0]
    return value[-1] if kind.name in ("SUBPATTERN", "ASSERT") or "REPEAT" in kind.name else []


def _example(kind: Any, value: Any) -> str:
    """Text that one node of a parsed pattern matches."""
    inside = "".join(_example(*node) for node in _inside(kind, value))
    match kind.name:
        case "LITERAL":
            return chr(value)
        case "RANGE":
            return chr(value[0])
        case "ANY" | "NOT_LITERAL" | "NEGATE":
            return "."
        case "IN":
            return _example(*value[0])
        case "CATEGORY":
            return {"CATEGORY_SPACE": " ", "CATEGORY_DIGIT": "1"}.get(value.name, "a")
        case "MIN_REPEAT" | "MAX_REPEAT" | "POSSESSIVE_REPEAT":
            return inside * min(max(value[0], {".": 3, " ": 1}.get(inside, 0)), value[1])
    return inside
