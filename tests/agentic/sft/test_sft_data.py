"""Reading `sft.data`: files, datasets and run folders."""

import json
import shutil
import threading
import tracemalloc
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from real_templates import saved, talk
from tiny import make_config, make_tokenizer
from toy_envs import Script

import roll
from roll.envs.qa import text_files
from roll.errors import ConfigError
from roll.sft.dataset import SFTDataset

TOOLS = [
    {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}},
    {"name": "say", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}},
]
CALLS = [{"name": "add", "arguments": {"a": 1}}, {"name": "say", "arguments": {"text": "é"}}]
OPENAI = {
    "messages": [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"function": call} for call in CALLS]},
        {"role": "tool", "content": "2"},
        {"role": "tool", "content": "said"},
        {"role": "assistant", "content": "Done"},
    ],
    "tools": [{"type": "function", "function": tool} for tool in TOOLS],
}
SHAREGPT = {
    "system": "Help.",
    "conversations": [
        {"from": "human", "value": "Go"},
        {"from": "function_call", "value": json.dumps(CALLS)},
        {"from": "observation", "value": "2"},
        {"from": "observation", "value": "said"},
        {"from": "GPT", "value": "Done"},
        {"from": "human", "value": "never answered"},
    ],
    "tools": json.dumps(TOOLS),
}
GOOD = json.dumps({"messages": talk("Hi", "Hello")})


def load(model, data, sections=None, **sft):
    dataset = SFTDataset(
        make_config(str(model), sft={"data": str(data)} | sft, **sections or {}), str(model)
    )
    try:
        dataset.load()
    except ConfigError:
        dataset.close()
        raise
    return dataset


def read(model, data, **settings):
    """Returns every conversation's ids, each with whether it is trained."""
    with closing(load(model, data, batch_size=10**6, **settings)) as dataset:
        return marked(dataset.batch(0))


def marked(samples):
    return sorted(tuple(zip(s.ids, s.loss_mask.tolist(), strict=True)) for s in samples)


def trained_text(conversations):
    decode = make_tokenizer().decode
    return sorted(decode([id for id, is_trained in each if is_trained]) for each in conversations)


def write(folder, *lines, name="data.jsonl"):
    (file := folder / name).write_text(
        "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    )
    return file


def test_every_format_gives_the_same_tokens(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHARACTERS_AT_ONCE", 7)  # so that rows span several reads
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    expected = read(llama, write(tmp_path, OPENAI, OPENAI))
    assert trained_text(expected)[0].endswith('"é"}}\n</tool_call><|im_end|>Done<|im_end|>')
    (dataset := tmp_path / "dataset").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([OPENAI] * 2), dataset / "train.parquet")
    sources = [
        write(tmp_path, f"\ufeff{json.dumps(SHAREGPT)}\r", "", "{}", SHAREGPT, "", name="a.JSONL"),
        write(tmp_path, json.dumps([OPENAI, SHAREGPT], indent=2), name="b.json"),
        dataset / "train.parquet",
        dataset,
    ]
    for source in sources:
        assert read(llama, source) == expected, source


def test_a_json_array_that_is_cut_between_rows_is_refused(llama, tmp_path):
    with pytest.raises(ConfigError, match="ends before its closing"):
        read(llama, write(tmp_path, f"[{json.dumps(OPENAI)},", name="cut.json"))


def test_a_bad_row_of_an_array_on_one_line_is_named_by_its_number(llama, tmp_path):
    with pytest.raises(ConfigError, match="line 1, item 3: a row needs messages"):
        read(llama, write(tmp_path, [OPENAI, OPENAI, {"text": "Hi"}], name="array.json"))


def test_a_dataset_whose_content_is_text_in_one_row_and_parts_in_another(
    llama, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "dataset").mkdir()
    parts = {"messages": talk([{"type": "text", "text": "Hi"}], "7")}
    file = write(folder, GOOD, parts, name="train.jsonl")
    assert read(llama, folder) == read(llama, file)


def test_only_completions_and_weighted_replies_are_trained(llama, tmp_path):
    first, skipped, *rest = talk("a", "b", "c", "d")
    weighted = {"messages": [first, skipped | {"weight": 0}, *rest]}
    completion = {"prompt": talk("a", "b", "c"), "completion": "d"}
    conversations = read(llama, write(tmp_path, weighted, completion))
    assert conversations[0] == conversations[1]
    assert trained_text(conversations) == ["d<|im_end|>"] * 2


def reply(**fields):
    return {"messages": [*talk("Hi"), {"role": "assistant"} | fields]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD[:-3], "the JSON is broken"),
        ("7", "a row must be a JSON object"),
        ({"text": "Hi"}, "a row needs messages.* This row has text"),
        ({"messages": talk("Hi")}, "there is no assistant message"),
        ({"messages": talk("Hi", "Hello")[1:]}, "the first message is the assistant's"),
        (reply(role="robot", content="a"), "message 2: the role is 'robot'"),
        (reply(content=None), "message 2: the content must be text"),
        (reply(content="a", weight=0.5), "message 2: weight must be 0 or 1"),
        (reply(tool_calls=[{"name": "f", "arguments": "{"}]), "message 2: a call's arguments"),
        (reply(content="a") | {"images": ["a.png"]}, "an image can't be read"),
        ({"messages": talk("<image>", "a"), "images": ["no.png"]}, "message 1: an image can't"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(llama, tmp_path, row, message):
    with pytest.raises(ConfigError, match=rf"data\.jsonl: line 3: {message}"):
        load(llama, write(tmp_path, GOOD, "", row, GOOD))


def test_other_bad_data(llama, tmp_path):
    (latin := tmp_path / "latin.jsonl").write_bytes(f'{GOOD}\n"é"'.encode("latin-1"))
    for data, settings, message in [
        (latin, {}, "line 2 is not UTF-8"),
        (tmp_path / "no.jsonl", {}, "No such file"),
        (write(tmp_path, "", name="empty.jsonl"), {}, "there are no conversations"),
        (write(tmp_path, GOOD, name="a.parquet"), {}, "not a readable Parquet file"),
        (write(tmp_path, GOOD), {"min_reward": 1}, "is for a run folder"),
        (write(tmp_path, GOOD), {"holdout": 0.1}, "leaves none of the 1"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(llama, data, **settings)


def test_a_row_that_the_template_refuses_is_found_at_the_start(tmp_path):
    saved(tmp_path, "gemma3")
    with pytest.raises(ConfigError, match=r"line 2: the model's chat template refuses.*alternate"):
        load(tmp_path, write(tmp_path, GOOD, {"messages": talk("a") + talk("b", "c")}))


def test_overlong_rows_are_counted_and_not_cut(llama, tmp_path, caplog):
    file = write(
        tmp_path, GOOD, *({"messages": talk("Hi", "x" * size)} for size in (300, 301, 400))
    )
    fits = len(sorted(read(llama, file), key=len)[1])
    with closing(load(llama, file, {"rollout": {"max_context": fits}})) as dataset:
        assert dataset.overlong == 2
        assert trained_text(marked(dataset.batch(0))) == [
            "Hello<|im_end|>",
            "x" * 300 + "<|im_end|>",
        ]
    assert "2 of 4 conversations are longer" in caplog.text
    assert f"at line 3, and the longest has {fits + 100} tokens" in caplog.text


def test_each_epoch_has_every_row_once_and_no_held_out_row(llama, tmp_path):
    file = write(tmp_path, *({"messages": talk("Hi", str(n))} for n in range(10)))
    with closing(load(llama, file, batch_size=4, holdout=0.2)) as dataset:
        batches = [marked(dataset.batch(position)) for position in (0, 4, 8, 12)]
        [held_out] = map(marked, dataset.held_out_batches())
    assert len(held_out) == 2
    assert sorted(batches[0] + batches[1] + held_out) == read(llama, file)
    assert sorted(batches[2] + batches[3]) == sorted(batches[0] + batches[1])
    assert batches[2] not in batches[:2]


@pytest.mark.slow
def test_rows_stay_out_of_memory(llama, tmp_path):
    row = {"messages": talk("Hi " * 100, "Hello " * 100)}
    file = write(tmp_path, json.dumps([row] * 20_000), name="one_line.json")
    load(llama, write(tmp_path, GOOD)).close()  # imports
    tracemalloc.start()
    load(llama, file).close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.stat().st_size / 2


# Run folders


def stored(run, split, step):
    return roll.read_episodes(run, step, split)


def test_a_runs_own_ids_are_used_and_filtered_by_reward(llama, train):
    run = Path(train(max_steps=1, debug=False, eval={"every": 0}))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("toy_envs:Chatter", "gone:Env"))
    episodes = stored(run, "train", 1)
    best = max(episode["reward"] for episode in episodes)
    expected = [
        [id for turn in episode["turns"] for id in turn["reply_ids"]]
        for episode in episodes
        if episode["reward"] == best
    ]
    assert len(expected) < len(episodes)
    taken = read(llama, run, min_reward=best)
    assert sorted([id for id, is_trained in each if is_trained] for each in taken) == sorted(
        expected
    )
    with pytest.raises(ConfigError, match=r"no episode to train on.* 6 below sft\.min_reward"):
        load(llama, run, min_reward=best + 1)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_another_models_episodes_equal_this_models_own(llama, tmp_path, caplog, name):
    lake = {"type": "frozen_lake", "manager": "step", "history": 1, "system_prompt": "Walk."}
    saved(student := tmp_path / "student", name)
    shutil.copy(Path(llama, "config.json"), student)
    own, foreign = (
        roll.evaluate(
            make_config(
                str(model), lake, sampler={"backend": "expert"}, output_dir=f"{tmp_path}/{n}"
            )
        )
        for n, model in enumerate([student, llama])
    )
    assert stored(own, "eval", 0) != stored(foreign, "eval", 0)
    assert read(student, foreign) == read(student, own)
    assert "has only evaluation episodes" in caplog.text


@pytest.fixture
def chat_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": "Done", "reasoning_content": "Hm"}
            if body["messages"][-1]["role"] == "user":
                functions = [call | {"arguments": json.dumps(call["arguments"])} for call in CALLS]
                calls = [{"id": f["name"], "type": "function", "function": f} for f in functions]
                message = {"role": "assistant", "content": None, "tool_calls": calls}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield {"backend": "openai", "openai": {"base_url": url, "api_key": "a-key"}}
        server.shutdown()


def test_a_chat_servers_episodes_equal_the_written_conversation(chat_server, tmp_path, monkeypatch):
    saved(model := tmp_path / "model", "qwen3")
    args = {"observations": ["Go", OPENAI["messages"][3:5]], "tools": OPENAI["tools"]}
    env = {"type": "toy_envs:Script", "args": args, "system_prompt": "Help.", "eval_episodes": 1}
    run = roll.evaluate(make_config("big", env, sampler=chat_server, output_dir=f"{tmp_path}/run"))
    *earlier, last = OPENAI["messages"]
    written = OPENAI | {"messages": [*earlier, last | {"reasoning": "Hm"}]}
    assert read(model, run) == read(model, write(tmp_path, written))

    monkeypatch.setattr(Script, "step", lambda *_: ("Something else", 0, False, False, {}))
    with pytest.raises(ConfigError, match=r"1 not repeated by their env.*eval-0-toy-0-0"):
        load(model, run)
