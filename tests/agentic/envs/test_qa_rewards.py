"""Tests the `qa` env's named rewards, verl's and TRL's files, images, and large files."""

import base64
import json
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from tiny_vision import make_vision_model

import roll
from roll import ConfigError, make_env
from roll.envs.calls import make_action
from roll.envs.protocol import content_items, read_reset
from roll.envs.qa import dataset, text_files
from roll.errors import RewardError

MINE = """
import asyncio, signal
import numpy as np

def short(reply, limit):
    return None if limit is None else len(reply.content) <= limit

async def explained(reply, answer):
    await asyncio.sleep(0)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return {"score": 0.5, "got": reply.content, "wanted": answer, "acc": np.bool_(True)}

def vandal(row, messages):
    row.clear(), messages[0].clear()
    return 0

def seen(row, messages, answer=None, spare=7):
    return {"score": None, "row": row, "messages": messages, "rest": [answer, spare]}

def everything(**values):
    return {"score": 0, "names": sorted(values)}

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 1.0, "got": [data_source, solution_str, ground_truth, extra_info]}

def truth(ground_truth):
    return ground_truth

def echo(reply):
    return {"nan": float("nan"), "text": "1", "dict": {"value": 1}}[reply]
"""
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 * 3?"}]
SUM = {"question": "6 * 3?", "answer": 18}


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "qa_rewards.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    sys.modules.pop("qa_rewards", None)

    def load(rows, *functions, name="data.jsonl", **args):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
        else:
            Path(name).write_text(rows if isinstance(rows, str) else lines(rows))
        rewards = {function: {"fn": f"qa_rewards:{function}"} for function in functions}
        env = make_env("qa", **{"path": name, "rewards": rewards or None} | args)
        env.reset(0)
        return env

    return load


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def verl_row(ground_truth="18", **more):
    reward_model = {"style": "rule", "ground_truth": ground_truth}
    row = {"data_source": "sums", "prompt": CHAT, "reward_model": reward_model}
    return row | {"extra_info": {"index": 0}} | more


def png(width):
    Image.new("RGB", (width, 32), "red").save(file := BytesIO(), "PNG")
    return file.getvalue()


def shown(env, seed=0):
    """Returns the texts that the model sees, with each image's width in the image's place."""
    items = content_items(read_reset(env.reset(seed)).observation)
    return [i if isinstance(i, str) else Image.open(BytesIO(i.png)).width for i in items]


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_weighted_parts_add_up(load, on_a_thread):
    rewards = {"correct": {"fn": "math", "weight": 2}, "why": "qa_rewards:explained"}
    rewards["short"] = {"fn": "qa_rewards:short", "weight": -0.25}
    env = load([SUM | {"Limit": 2}, SUM], rewards=rewards)
    with ThreadPoolExecutor(1) as thread:
        step = (lambda reply: thread.submit(env.step, reply).result()) if on_a_thread else env.step
        _, reward, done, _, info = step("<think>Hm.</think>18")
        assert (reward, done, info["metrics"]) == (2.25, True, {"success": 1})
        assert info["rewards"] == {"correct": 2, "why": 0.5, "short": -0.25}
        assert info["record"] == {"why": {"got": "18", "wanted": "18", "acc": True}}
        env.reset(1)
        assert step("18")[4]["rewards"] == {"correct": 2, "why": 0.5}


def test_only_the_first_reward_decides_success(load):
    rewards = {"correct": {"fn": "exact", "weight": 0.5}, "bonus": "qa_rewards:compute_score"}
    env = load([SUM], rewards=rewards)
    assert [env.step(reply)[4]["metrics"]["success"] for reply in ("18", "17")] == [1, 0]


def test_a_reward_sees_the_row_and_the_conversation_unchanged(load):
    row = {"prompt": CHAT, "tests": [1, 2], "messages": "a column"}
    env = load([row], "vandal", "seen", "everything", tools=["calculator"])
    call = {"name": "calculator", "arguments": {"expression": "6*3"}}
    env.step(f"<tool_call>{json.dumps(call)}</tool_call>")
    record = env.step("<think>Done.</think>18")[4]["record"]
    assert record["seen"]["row"] == row and record["seen"]["rest"] == [None, 7]
    assert record["seen"]["messages"] == [
        *CHAT,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "name": "calculator", "content": "18"},
        {"role": "assistant", "content": "18", "reasoning_content": "Done."},
    ]
    assert {"reply", "tests", "solution_str", "extra_info"} < set(record["everything"]["names"])
    env.reset(0)
    assert len(env.step("18")[4]["record"]["seen"]["messages"]) == 3


@pytest.mark.parametrize("reply", ["nan", "text", "dict"])
def test_a_bad_result_names_its_function(load, reply):
    with pytest.raises(RewardError, match="qa_rewards:echo"):
        load([SUM], "echo").step(reply)


@pytest.mark.parametrize(
    ("row", "args", "cause"),
    [
        (SUM, {"rewards": ["math"]}, "give each reward a name"),
        (SUM, {"rewards": {"a": {"fn": "math", "wieght": 1}}}, "rewards.a: .*Did you mean weight"),
        (SUM, {"rewards": {"a": {"fn": "math", "weight": "1"}}}, "weight must be a number"),
        (SUM, {"rewards": {"a": {"weight": 1}}}, "fn must be"),
        (SUM, {"rewards": {"a": "qa_rewards:short"}}, "takes limit, which is none of.*question"),
        (SUM, {"rewards": {"a": "math"}, "scorer": "exact"}, "set scorer to null"),
        (SUM, {"scorer": "qa_rewards:compute_score"}, "goes under rewards"),
        ({"prompt": CHAT}, {}, "line 1: there is no column answer"),
        ({"prompt": CHAT}, {"rewards": {"a": "qa_rewards:truth"}}, "no column answer"),
        (verl_row([1]), {"rewards": {"a": "math"}}, "reward_model.ground_truth is a list"),
        (verl_row(None), {}, "line 1: reward_model.ground_truth is empty"),
        (verl_row(prompt=[]), {}, "line 1: prompt is empty"),
        ({"prompt": "", "limit": 1}, {"rewards": {"a": "qa_rewards:short"}}, "prompt is empty"),
        (verl_row(prompt=["Hi"]), {}, "line 1: .*must hold messages"),
        (verl_row(prompt=[{"role": "user"}]), {}, "user message has no text"),
        (verl_row(prompt=CHAT[:1]), {}, "must end with a user message"),
        (SUM | {"image": "gone.png"}, {}, "line 1: an image can't be read.*gone.png"),
        (SUM | {"image": "~no-such-user/a.png"}, {}, "line 1: an image can't be read"),
        (SUM | {"image": "data:image/png;base64,AAAA"}, {}, "an image can't be read"),
        (SUM | {"question": "<image><image>", "image": "a.png"}, {}, "2 images, and the row has 1"),
        (SUM, {"image_column": "photo"}, "no column photo.*image_column"),
    ],
)
def test_bad_rewards_and_rows(load, row, args, cause):
    with pytest.raises(ConfigError, match=cause):
        load([row], **args)


def test_verls_parquet_needs_no_settings(load):
    env = load([verl_row(question="A left-over column")], name="train.parquet")
    assert env.reset(0)[0] == CHAT
    assert [env.step(reply)[1] for reply in ("#### 18", "#### 17")] == [1, 0]


@pytest.mark.parametrize("ground_truth", [" 18.0", 18, {"target": ["a", "b"]}])
def test_compute_score_gets_what_verl_gives(load, ground_truth):
    env = load([verl_row(ground_truth, answer="other")], "compute_score", name="train.parquet")
    got = env.step(reply := "<think>a</think>b")[4]["record"]["compute_score"]["got"]
    assert got == ["sums", reply, ground_truth, {"index": 0}]


def test_trls_files(load):
    assert load([{"prompt": CHAT, "ground_truth": 3}], "truth").step("a")[1] == 3
    assert load('Prompt;Note\nHi;"a;b"\n', "seen", name="a.csv").reset(0)[0] == "Hi"
    both = [SUM | {"prompt": CHAT}]
    assert [load(both).reset(0)[0], load(both, "seen").reset(0)[0]] == ["6 * 3?", CHAT]


def test_images_in_each_form(load):
    Path("data").mkdir()
    Path("data/a.png").write_bytes(png(40))
    url = f"data:image/png;base64,{base64.b64encode(png(50)).decode()}"
    text, inline = {"type": "text", "text": "Q"}, {"type": "image_url", "image_url": {"url": url}}
    rows = [
        {"question": "Q", "Image": "a.png"},
        {"prompt": CHAT, "images": ["data/a.png", url]},
        {
            "prompt": [{"role": "user", "content": [text, {"type": "image"}, inline]}],
            "image": "a.png",
        },
        {"question": "What is <image>?", "image": "python:3.11"},
    ]
    env = load(rows, "seen", name="data/rows.jsonl")
    expected = [[40, "Q"], [40, 50, "6 * 3?"], ["Q", 40, 50], ["What is <image>?"]]
    assert [shown(env, seed) for seed in range(4)] == expected
    assert shown(load([SUM | {"photo": url}], image_column="photo")) == [50, "6 * 3?"]


def picture_rows():
    prompt = [{"role": "user", "content": "Is <image> red?"}]
    images = [[{"bytes": png(width), "path": None}] for width in range(32, 42)]
    return [verl_row("yes", prompt=prompt, images=each) for each in images]


def test_one_question_about_different_images_can_be_held_out(load):
    env = load(picture_rows(), name="a.parquet", holdout=0.2)
    held_out = make_env("qa", path="a.parquet", holdout=0.2, part="eval")
    assert shown(env)[::2] == ["Is ", " red?"]
    assert held_out.count_shared([env]) == (0, 2)
    assert make_env("qa", path="a.parquet").count_shared([env]) == (8, 10)


def test_training_on_images_and_ignoring_them_without_vl_traj(load, train, tmp_path):
    load(picture_rows(), name="a.parquet")
    env = {"type": "qa", "args": {"path": "a.parquet"}, "manager": "vl_traj"}
    run = train(env, make_vision_model(tmp_path / "seer", "idefics3"), max_steps=1)
    assert {len(e["turns"][0]["images"]) for e in roll.read_episodes(run, 1)} == {1}
    Path("b.jsonl").write_text(lines([SUM | {"image": "gone.png"}]))
    run = train({"type": "qa", "args": {"path": "b.jsonl"}}, max_steps=1)
    assert {e["turns"][0]["observation"] for e in roll.read_episodes(run, 1)} == {"6 * 3?"}


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_json_is_the_same_in_pieces_of_any_size(load, monkeypatch, chunk):
    monkeypatch.setattr(text_files, "_CHARACTERS_AT_ONCE", chunk)
    rows = [{"question": f"é [{n}]," * n, "answer": n} for n in range(1, 9)]
    text = f"{json.dumps(rows[:4], indent=1)}\n[]\nnull\n{lines(rows[4:])}"
    env = load(text)
    assert [env.reset(seed)[0] for seed in range(8)] == [row["question"] for row in rows]
    for broken in (text + ' {"a":\n  1 2}', json.dumps(rows).replace(": 8}", ": 8 9}")):
        with pytest.raises(ConfigError, match="is broken") as error:
            load(broken)
        column = 5 if broken.startswith(text) else broken.index("9}") + 1
        assert f"(line {broken.count(chr(10)) + 1}, column {column})" in str(error.value)


def test_threads_share_one_read_that_is_smaller_than_twice_the_file(load, monkeypatch):
    rng, reads, read = random.Random(0), [], dataset.read_records
    rows = [{"question": f"{n}: {rng.randbytes(40).hex()}", "answer": n} for n in range(10_000)]
    load([SUM], "seen")  # for the imports
    size = Path("large.jsonl").write_text(lines(rows))
    monkeypatch.setattr(dataset, "read_records", lambda *args: reads.append(args) or read(*args))
    args = {"path": "large.jsonl", "rewards": {"a": "qa_rewards:seen"}}
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(4) as threads:
            envs = list(threads.map(lambda n: make_env("qa", holdout=n / 10, **args), range(4)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(reads) == 1 and peak < 2 * size
    seeds = [*range(500), 9_999]
    assert [envs[0].reset(seed)[0] for seed in seeds] == [rows[s]["question"] for s in seeds]


def test_the_first_reward_that_applies_decides_success(load):
    env = load([SUM | {"limit": None}], rewards={"short": "qa_rewards:short", "correct": "exact"})
    assert [env.step(reply)[4]["metrics"]["success"] for reply in ("18", "17")] == [1, 0]


def test_verls_function_gets_no_text_from_a_reply_that_only_reasons(load):
    env, draft = load([verl_row()], "compute_score"), r"so maybe \boxed{18}"
    replies = [make_action(draft, "", draft), f"<think>{draft}", f"<think>{draft}</think>18"]
    texts = [env.step(reply)[4]["record"]["compute_score"]["got"][1] for reply in replies]
    assert texts == ["", "", replies[2]]


def test_json_columns_are_decoded(load):
    cells = {"prompt": CHAT, "answer": "18", "extra": None}
    columns = {
        name: pyarrow.array([cell and json.dumps(cell)], pyarrow.json_())
        for name, cell in cells.items()
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "json.parquet")
    env = load([], "seen", path="json.parquet")
    assert env.step("18")[4]["record"]["seen"]["row"] == cells
