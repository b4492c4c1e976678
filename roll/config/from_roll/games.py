"""ROLL's envs, as ours."""

import re
from typing import Any, NamedTuple

from roll.config.from_roll.source import Source, given


class _Game(NamedTuple):
    cells: dict[str, str]  # in the order of ROLL's codes, with its symbols
    moves: tuple[str, ...]  # likewise
    differs: str


_GAMES = {
    "frozen_lake": _Game(
        {"player": "P", "ice": "_", "hole": "O", "goal": "G"},
        ("left", "down", "right", "up"),
        "our frozen_lake draws its own maps, and words and paints them its own way",
    ),
    "sokoban": _Game(
        {"wall": "#", "floor": "_", "target": "O", "box_on_target": "√", "box": "X"}
        | {"player": "P", "player_on_target": "S"},
        ("up", "down", "left", "right"),
        "our sokoban has its own levels, words and pictures; a solution earns 1; moves are free",
    ),
}


def read_game(env: Source) -> tuple[dict[str, Any], int | None]:
    """Its type and args, and the game's own limit on turns."""
    kind, args = env.get("env_type", str, "an env with no env_type"), env["env_config"]
    if re.fullmatch(r"\w+:[\w.-]+", kind):
        own = {name: args.get(name, Any) for name in args.names()}
        return given(type=f"gem:{kind}", args=own), None
    if kind not in _GAMES:
        env.refuse("env_type", f"we lack {kind}, and have {', '.join(_GAMES)} and GEM's envs")
        return {}, None
    env.change("env_type", _GAMES[kind].differs)
    if kind == "sokoban":
        own = given(
            size=args.get("dim_room", list[int]),
            boxes=args.get("num_boxes", int),
            depth=args.get("search_depth", int),
        )
    else:
        own = {"map": "random", "size": args.get("size", int, 4), "p": args.get("p", float, 0.8)}
        own["is_slippery"] = args.get("is_slippery", bool, True)
    return {"type": kind, "args": own | _on_a_grid(args, _GAMES[kind])}, args.get("max_steps", int)


def _on_a_grid(args: Source, game: _Game) -> dict[str, Any]:
    symbols = args.get("grid_lookup", dict[int, str], {})
    moves = [name for _, name in sorted(args.get("action_lookup", dict[int, str], {}).items())]
    if len(moves) not in (0, len(game.moves)):
        args.refuse("action_lookup", "our games have four moves")
    args.ignore("grid_vocab", "the env explains the symbols in its own words")
    return given(
        view=args.choose("render_mode", {"text": "grid", "rgb_array": "image"}, "text"),
        rules=args.get("env_instruction", str),
        invalid_penalty=0 - args.get("format_penalty", float, 0),
        answer_pattern=args.get("action_pattern", str),
        symbols={name: symbols.get(code, s) for code, (name, s) in enumerate(game.cells.items())},
        moves=dict(zip(game.moves, moves, strict=False)),
    )
