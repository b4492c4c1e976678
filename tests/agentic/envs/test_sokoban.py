import random

import numpy as np
import pytest

import roll

STEPS = {"Up": -1j, "Down": 1j, "Left": -1, "Right": 1}
LEVELS = "; first\n#####\n#@$.#\n#####\n\nSecond\n  ####\n###  #\n#+$ *#\n#    #\n######\n"
SHOWN = [
    "# # # # #\n# @ $ . #\n# # # # #",
    "_ _ # # # #\n# # # _ _ #\n# + $ _ * #\n# _ _ _ _ #\n# # # # # #",
]


def find(observation, marks):
    rows = enumerate(line.split() for line in observation.splitlines())
    return frozenset(x + y * 1j for y, row in rows for x, mark in enumerate(row) if mark in marks)


def solve(observation):
    """A shortest solution, found forwards from the text alone."""
    walls, targets, boxes, (player,) = (find(observation, m) for m in ("#", ".*+", "$*", "@+"))
    ways, queue = {(player, boxes): []}, [(player, boxes)]
    for player, boxes in queue:
        if boxes == targets:
            return ways[player, boxes]
        for move, step in STEPS.items():
            moved = frozenset(box + step * (box == player + step) for box in boxes)
            state = (player + step, moved)
            if len(moved) == len(boxes) and not walls & {state[0], *moved} and state not in ways:
                ways[state] = [*ways[player, boxes], move]
                queue.append(state)
    pytest.fail(f"No solution:\n{observation}")


@pytest.fixture
def load(tmp_path):
    def load(text, **args):
        path = tmp_path / "levels.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return roll.make_env("sokoban", path=str(path), **args)

    return load


@pytest.mark.parametrize(
    ("size", "boxes", "depth", "seeds"),
    [
        ([6, 6], 1, None, 200),
        ([6, 6], 1, 1, 30),
        ([6, 6], 4, 300, 8),
        ([5, 8], 2, 7, 60),
        ([7, 7], 2, None, 20),
        ([3, 5], 1, None, 10),
        ([5, 3], 1, None, 10),
    ],
)
def test_each_level_is_unsolved_and_solvable_within_the_depth(size, boxes, depth, seeds):
    env = roll.make_env("sokoban", size=size, boxes=boxes, depth=depth)
    for seed in range(seeds):
        observation, _ = env.reset(seed)
        assert [len(row.split()) for row in observation.splitlines()] == [size[1]] * size[0]
        assert len(find(observation, "$*")) == boxes
        moves = solve(observation)
        assert 1 <= len(moves) <= (depth or 10 * boxes)
        _, rewards, ends, _, infos = zip(*map(env.step, moves), strict=True)
        assert sum(rewards) == pytest.approx(1)
        assert ends == (False,) * (len(moves) - 1) + (True,)
        assert tuple(info["metrics"]["success"] for info in infos) == ends


def test_the_words_of_a_level(load):
    assert load(LEVELS, view="words").reset(0)[0] == (
        "Rows 1, columns 3\nWalls\nBox b1 walls down up\nTarget right\nYou left walls left down up"
    )


@pytest.mark.parametrize("boxes", [1, 2])
def test_the_words_determine_the_grid(boxes):
    def cell(name):
        return "_abcd".index(name[0]) + int(name[1]) * 1j

    grid, words = (roll.make_env("sokoban", boxes=boxes, view=view) for view in ("grid", "words"))
    for seed in range(40):
        shown, said = grid.reset(seed)[0], words.reset(seed)[0]
        for _ in range(5):
            places = {"Box": set(), "Target": set(), "You": set()}
            [_, *walls], *lines = (line.split(" walls")[0].split() for line in said.splitlines())
            for kind, *rest in lines:
                if kind == "Box":
                    box, rest = cell(rest[0]), []
                places[kind].add(box + sum(STEPS.get(word.title(), 0) for word in rest))
            assert [*places.values()] == [find(shown, marks) for marks in ("$*", ".*+", "@+")]
            inner = {wall for wall in find(shown, "#") if 0 < wall.real < 5 and 0 < wall.imag < 5}
            assert {*map(cell, walls)} == inner
            move = grid.sample_random_action()
            shown, said = grid.step(move)[0], words.step(move)[0]


def test_the_seed_alone_chooses_the_level():
    one, other, before = roll.make_env("sokoban"), roll.make_env("sokoban"), random.getstate()
    levels = [one.reset(seed)[0] for seed in range(50)]
    assert [other.reset(seed)[0] for seed in reversed(range(50))] == levels[::-1]
    assert len(set(levels)) > 45
    assert random.getstate() == before


def test_pushes_and_their_rewards(load):
    env = load("########\n#@$. $.#\n########")
    env.reset(0)
    for reply, row, reward in [
        ("Up", "@$._$.", 0),
        ("Up or Right", "@$._$.", -0.1),
        ("Right", "_@*_$.", 0.5),
        ("Right", "__+$$.", -0.5),
        ("Right", "__+$$.", 0),
        ("Left", "_@.$$.", 0),
    ]:
        observation, earned, done, _, info = env.step(reply)
        assert (observation.splitlines()[1], earned, done) == (" ".join(f"#{row}#"), reward, False)
        assert info["metrics"] == {"success": 0, "action_is_valid": reward != -0.1}


def test_a_box_stops_at_a_wall(load):
    env = load("#####\n#.@$#\n#####")
    assert env.reset(0)[0] == env.step("Right")[0]


@pytest.mark.parametrize(
    "text",
    [
        LEVELS,
        "\ufeff" + LEVELS.removeprefix("; first\n").replace("\n", "\r\n"),
        LEVELS.replace(" ", "-"),
        LEVELS.replace(" ", "_").rstrip(),
        "".join(f"\t  {line}  \n" for line in LEVELS.splitlines()),
        LEVELS.replace("\n\nSecond", " ; easy\nTitle: #2 by Ren\xe9\n-----").encode("latin-1"),
        LEVELS.replace("\nSecond", "# Level 2"),
    ],
)
def test_each_run_of_seeds_is_an_epoch_of_the_file(load, text):
    env = load(text)
    assert [env.reset(seed)[0] for seed in range(4)] == SHOWN * 2


def test_a_file_is_parsed_once_until_it_changes(load):
    assert load(LEVELS)._levels is load(LEVELS)._levels
    assert "# . $ @ #" in load(LEVELS.replace("@$.", ".$@")).reset(0)[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("#####|#@$x#|#####", "line 14: 'x'"),
        ("#####|# $.#|#####", "line 13: .* 0 players"),
        ("######|#@@$.#|######", "line 13: .* 2 players"),
        ("######|#@$$.#|######", "line 13: .* 2 and 1"),
        ("####|#@*#|####", "line 13: .* already solved"),
        ("#####|#@$.#|## ##", "line 15: .* gap"),
        ("#####|#@$.#|###", "line 14: .* gap"),
        ("######|#@$#.#|######", "line 14: walls cut"),
    ],
)
def test_a_bad_level_is_named_by_its_line(load, rows, message):
    with pytest.raises(roll.ConfigError, match=f"levels.txt: {message}"):
        load(LEVELS + "\n" + rows.replace("|", "\n"))


def test_each_kind_of_cell_has_its_own_tile(load):
    (picture, info), tiles = load(LEVELS, view="image").reset(1), {}
    assert (picture.shape, picture.dtype) == ((160, 192, 3), np.uint8)
    assert "the blue circle is you" in info["env_instruction"]
    env, text = load(LEVELS, view="image"), load(LEVELS)
    for seed in (0, 1):
        picture = env.reset(seed)[0]
        for y, row in enumerate(text.reset(seed)[0].splitlines()):
            for x, mark in enumerate(row.split()):
                tile = picture[32 * y :, 32 * x :][:32, :32].tobytes()
                assert tiles.setdefault(mark, tile) == tile
    assert len(set(tiles.values())) == 7


def test_own_symbols_moves_and_pattern(load):
    own = {"symbols": {"box": "X", "box_on_target": "√"}, "moves": {"right": "E"}}
    env = load(LEVELS, answer_pattern="<a>(.*?)</a>", **own)
    instruction = env.reset(0)[1]["env_instruction"]
    assert "X a box" in instruction
    assert "<a>MOVE</a> where MOVE is Left, Down, E or Up" in instruction
    assert "<a>E</a>" in {env.sample_random_action() for _ in range(40)}
    assert env.step("<a>e</a>")[:3] == ("# # # # #\n# _ @ √ #\n# # # # #", 1, True)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"size": 4}, "at least 5"),
        ({"size": [2, 9]}, "3 to 20"),
        ({"size": [6]}, "rows, columns"),
        ({"size": "6"}, "rows, columns"),
        ({"boxes": 0}, "1 to 4"),
        ({"boxes": 5}, "1 to 4"),
        ({"depth": 0}, "at least 1"),
        ({"view": "position"}, "grid, words or image"),
        ({"symbols": {"boxes": "X"}}, "Did you mean box"),
        ({"path": "no/such/file"}, "can't read"),
        ({"path": "/dev/null"}, "no levels"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(roll.ConfigError, match=message):
        roll.make_env("sokoban", **args)
