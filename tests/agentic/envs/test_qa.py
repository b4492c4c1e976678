import json
import re
import subprocess
import sys
from bdb import BdbQuit
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from roll import ConfigError, make_env
from roll.envs.qa import dataset, scoring

MINE = '''
import asyncio, bdb, signal

def alarmed(reply, answer):
    print("scoring")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return {"18": 1, "17": 0.5, "none": None}[reply]

def said(reply, answer):
    return float(reply.content == answer and reply.reasoning == "17")

def sympified(reply, answer):
    import roll.envs.qa.math_match, sympy
    return sympy.sympify(reply)

def repeat(text: str, times: int = 2, extra: list[int] | None = None):
    """Repeats a text.

    Args:
        text: What to
            repeat.
        times (int): How often.
    """
    return text * (times + sum(extra or []))

async def bare(a, b=1):
    await asyncio.sleep(0)
    return {"sum": a + b}

def leave():
    raise bdb.BdbQuit

def odd(loop: asyncio.Lock): ...
'''
TASKS = [("Six, tripled; how much?", "18"), ("Bond's\nnumber?", "007"), ("Namibia?", "NA")]
CSV = 'question,answer\n"Six, tripled; how much?",18\n"Bond\'s\nnumber?",007\nNamibia?,NA\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in TASKS]


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "qa_mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    sys.modules.pop("qa_mine", None)

    def load(text=CSV, name="data.csv", **args):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        env = make_env("qa", path=name, **args)
        env.reset(0)
        return env

    return load


def tasks(env):
    return [(env.reset(seed)[0], env._row.answer) for seed in range(len(env.questions()))]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def numbered(numbers):
    return "question,answer\n" + "".join(f"Q{n},{n}\n" for n in numbers)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", re.sub(",(?! )", ";", CSV)),
        ("a.tsv", re.sub(",(?! )", "\t", CSV)),
        ("a.csv", "Quiz, week 1\n\n" + CSV.replace("question,answer", " Question , ANSWER\n,\n")),
        ("a.csv", CSV.replace("18", "18.0") + "question,answer\n\n"),
        ("a.jsonl", "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n").replace('"18"', "18")),
        ("a.jsonl", lines([*RECORDS, {}]).replace('"18"', "18.0").replace("answer", "Answer")),
        ("a.json", json.dumps(RECORDS, indent=2)),
    ],
)
def test_a_file_as_people_save_it(load, name, text):
    assert tasks(load(text, name)) == TASKS


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["1,5", "1,250", "1.250", "1.234,5", "18,0"], ["1.5", "1.250", "1250", "1234.5", "18"]),
        (["1.5", "1,250", "1.250"], ["1.5", "1,250", "1.250"]),
    ],
)
def test_a_semicolon_file_shows_its_decimal_mark(load, written, read):
    text = "question;answer\n" + "".join(f"Q{n};{a}\n" for n, a in enumerate(written))
    assert [answer for _, answer in tasks(load(text))] == read


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "question;answer\nQ;1,500", "line 2: 1,500 is ambiguous; write 1500 or 1.5000"),
        ("a.csv", "question\tanswer\nQ\t1,5", "line 2: 1,5 is ambiguous"),
        ("a.csv", CSV + "Q,1,000", "line 6 has 3 cells"),
        ("a.csv", CSV + "Q,", "line 6: answer is empty"),
        ("a.csv", CSV + 'Q,"1\nR,2', "line 6: .*double quote"),
        ("a.csv", "Title\nproblem;solution\nQ;1", "no column question.*problem, solution"),
        ("a.csv", "question,answer,answer\nQ,1,2", "2 columns are named answer"),
        ("a.csv", (CSV + "Café?,1").encode("cp1252"), "line 6 is not UTF-8"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.jsonl", lines(RECORDS) + '{"question": "Q"', "line 4: the JSON is broken"),
        ("a.jsonl", lines([*RECORDS, {"question": "Q"}]), "line 4: there is no column answer"),
        ("a.json", '[{"question": "Q", "answer": [1]}]', "item 1: answer is a list"),
        ("a.json", json.dumps(RECORDS)[:-1], "line 1: the file ends before its closing"),
        pytest.param("a.jsonl", '{"a":' * 10**5, "line 1: the JSON can't be read", id="deep"),
        ("a.parquet", CSV, "not a readable Parquet"),
        ("a.xlsx", CSV, "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(load, name, text, cause):
    with pytest.raises(ConfigError, match=f"{name}: .*{cause}"):
        load(text, name)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"holdout": 10}, "holdout must be a share"),
        ({"split": "test"}, "this is a file"),
        ({"scorer": "exakt"}, "Did you mean exact"),
        ({"scorer": "qa_mine:leave"}, r"must take \(reply, answer\)"),
        ({"tools": "calculator"}, "tools must be a list"),
        ({"tools": ["qa_mine:repeet"]}, "Did you mean repeat"),
        ({"tools": ["qa_mine:odd"]}, "odd must be a Python function of JSON values"),
        ({"tools": ["calculator"] * 2}, "two tools"),
    ],
)
def test_bad_arguments(load, args, cause):
    with pytest.raises(ConfigError, match=cause):
        load(**args)


def test_parquet_with_other_columns(tmp_path):
    table = pyarrow.table({"Q": ["a", "b", None], "A": pyarrow.array([18, 0.1, None], "float32")})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    env = make_env("qa", path=tmp_path / "a.parquet", question_column="q", answer_column="a")
    assert tasks(env) == [("a", "18"), ("b", "0.1")]


def test_a_dataset_with_a_subset_and_a_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "quiz"
    for subset, split, records in [("a", "train", RECORDS[:1]), ("b", "test", RECORDS)]:
        (folder / subset).mkdir(parents=True)
        (folder / subset / f"{split}.jsonl").write_text(lines(records))
    configs = "[{config_name: a, data_dir: a}, {config_name: b, data_dir: b}]"
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    assert tasks(make_env("qa", path=folder, subset="b", split="test")) == TASKS
    with pytest.raises(ConfigError, match=r"Unknown split.*test"):
        make_env("qa", path=folder, subset="b")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ConfigError, match="pip install datasets"):
        make_env("qa", path=folder, subset="a")


def test_each_epoch_has_every_row_once(load):
    env = load(numbered(range(20)))
    epochs = [[env.reset(20 * e + n)[0] for n in range(20)] for e in (0, 1, 70_000, 1)]
    assert epochs[0] == [f"Q{n}" for n in range(20)]
    assert all(sorted(epoch) == sorted(epochs[0]) for epoch in epochs)
    assert epochs[0] != epochs[1] == epochs[3] != epochs[2]


def test_a_file_is_read_once_until_it_changes(load, monkeypatch):
    reads, read = [], dataset.read_records
    monkeypatch.setattr(dataset, "read_records", lambda *args: reads.append(args) or read(*args))
    load()
    make_env("qa", path="data.csv", part="eval", holdout=0.5)
    assert len(reads) == 1
    assert load(numbered([5])).questions() == {"Q5"}


def test_the_held_out_share_ignores_order_and_duplicates(load):
    train = load(numbered(range(50)), holdout=0.1).questions()
    other = numbered([*range(49, -1, -1), *range(25)])
    held = load(other, "other.csv", holdout=0.1, part="eval").questions()
    assert (len(train), len(held), len(train | held)) == (45, 5, 50)


def test_building_the_env_imports_nothing_heavy(load):
    load()
    script = "import roll, sys; roll.make_env('qa', path='data.csv', tools=['calculator']); "
    script += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "transformers", "sympy", "pyarrow", "datasets"} & set(modules) == set()


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "She has 9 * 2 = $<<9*2=18>>18 in 3 days.\n#### 18",
            ["18.00", "It is $18.", r"So \$18.", r"\boxed{18} in 3 days", "#### 18\nIn 3 days"],
            ["3", "180", "-18", "", "18, no: 17", "<think>18</think>No idea"],
        ),
        ("18", ["<answer>18</answer>", "Answer:18", '"18"', "#### 1. Add\nSo 18"], [r"18\pi"]),
        ("1,000", ["1000", "It costs $1,000."], ["1", "0"]),
        ("-3", ["It is -3.", "\u22123", "-$3"], ["3"]),
        ("18 eggs", ["She has 18."], ["17 eggs"]),
        ("0.0000001", ["1e-7"], ["1"]),
        (r"\frac{1}{2}", ["0.5", "It is 1/2"], ["1", "2"]),
        (r"2\sqrt{2}", [r"\sqrt{8}", r"So $2\sqrt2$."], ["2"]),
        ("(1, 2)", ["(1,2)"], ["(2, 1)", "2"]),
        ("x^2+1", ["1 + x^2"], ["1"]),
        ("Paris", ["paris.", "It is **Paris**.", r"\boxed{\text{Paris}}"], [r"\boxed{Pairs}"]),
        (r"\text{Monday}", ["Monday"], [r"\boxed{Dynamo}"]),
        ("So the answer is 18.", ["A: 18"], ["17"]),
        ("b/a", ["So $b/a$"], ["a/b"]),
        ("no", ["No.", "Answer: no"], ["It is not", "yes or no", ""]),
        ("2024-01-02", ["It was 2024-01-02."], ["2021"]),
    ],
)
def test_the_math_scorer(answer, right, wrong):
    assert [reply for reply in right + wrong if scoring.score_math(reply, answer)] == right


def test_a_reply_that_takes_for_ever_scores_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "MATH_SECONDS", 0.2)
        assert scoring.score_math("9**9**9**9", "18") == 0
    assert scoring.score_math("It is 18", "18") == 1


def test_sympy_runs_no_code_beside_math_verify(load, tmp_path):
    step = load(scorer="qa_mine:sympified").step
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(step, "1 + 2").result()[1] == 3
        with pytest.raises(RuntimeError, match="only arithmetic"):
            thread.submit(step, "open('made', 'w')").result()
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("scorer", "reply"),
    [("math", "It is 18."), ("qa_mine:alarmed", "18"), ("qa_mine:said", "<think>17</think>18")],
)
def test_scoring_off_the_main_thread(load, scorer, reply):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(load(scorer=scorer).step, reply).result()
    assert result == ("", 1.0, True, False, {"metrics": {"success": 1.0}})


def test_exact_and_own_scorers(load, monkeypatch):
    exact = load(scorer="exact")
    assert [exact.step(r)[1] for r in (" 18\n", "18.0", "#### 18", "It is 18")] == [1, 1, 1, 0]
    own = load(scorer="qa_mine:alarmed")
    assert own.step("17")[1::3] == (0.5, {"metrics": {"success": 0.0}})
    with pytest.raises(TypeError, match="must return a number"):
        own.step("none")


def test_an_episode_with_a_tool(load):
    env, asking = load(tools=["calculator"]), call("calculator", expression="6 * 3")
    answer = [{"role": "tool", "name": "calculator", "content": "18"}]
    assert env.step(asking)[:3] == (answer, 0.0, False)
    assert env.step("It is 18.")[1:3] == (1.0, True)
    assert load().step(asking)[1:3] == (0.0, True)


def test_schemas(load):
    repeat, bare = load(tools=["qa_mine:repeat", "qa_mine:bare"]).reset(0)[1]["tools"]
    extra = {"type": "array", "items": {"type": "integer"}, "default": None, "description": ""}
    properties = {
        "text": {"type": "string", "description": "What to repeat."},
        "times": {"type": "integer", "default": 2, "description": "How often."},
        "extra": extra,
    }
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": "repeat", "description": "Repeats a text.", "parameters": parameters}
    assert repeat == {"type": "function", "function": function}
    assert bare["function"]["parameters"]["required"] == ["a"]


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (call("repeat", text=7, times="2", extra="[1]"), "777"),
        (call("repeat", text="a", times=9999), r"a{4000}\.\.\. \(cut short\)"),
        (call("bare", a=1, b="2"), '{"sum": 3}'),
        (call("bare", a="x"), "Error: TypeError: .*"),
        (call("repeet"), "Error: there is no tool repeet. Did you mean repeat."),
        (call("repeat", txt="a"), "Error: text: Missing.*; txt: Unexpected.*"),
        (call("bare", a=1) * 9, "Error: at most 8 calls run in a turn"),
    ],
)
def test_what_a_tool_answers(load, reply, text):
    messages = load(tools=["qa_mine:repeat", "qa_mine:bare"]).step(reply)[0]
    assert len(messages) == reply.count("<tool_call>")
    assert re.fullmatch(text, messages[-1]["content"])


def test_quitting_pdb_in_a_tool_ends_the_run(load):
    with pytest.raises(BdbQuit):
        load(tools=["qa_mine:leave"]).step(call("leave"))


def test_joined_files_and_decimal_commas_with_units(load):
    text = 'question;answer;\nA?;3,50 €\n\ufeff"Question";Answer\nB?;2,5 kg\nC?;1,5E+03\n'
    env = load(text)
    assert env.questions() == {"A?", "B?", "C?"}
    for seed, reply in enumerate(["3.5", "2.5", "1500"]):
        env.reset(seed)
        assert env.step(reply)[1] == 1
    with pytest.raises(ConfigError, match="has 3 cells"):
        load("question,answer,\nWhat is 1,000+1?,1001\n", "other.csv")


def test_only_the_last_box_after_the_thinking_counts():
    assert scoring.score_math(r"First \boxed{17}. That is wrong, so \boxed{18}", "18 Eggs") == 1
    assert scoring.score_math(r"\boxed{18}, or rather \boxed{17}", "18") == 0
    assert scoring.score_math("<think>It could be 18", "18") == 0
