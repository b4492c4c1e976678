"""Tests `openenv:URL`. The tests marked `full` use a real server from .venv-openenv."""

import os
import random
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest
from real_templates import saved
from scripted_batch import call, play
from tiny import make_config

import roll
from roll.cli.main import main
from roll.debug.check_env import check_env
from roll.envs.adapters.openenv_actions import FieldActions
from roll.envs.adapters.openenv_session import InvalidAction, http_url
from roll.envs.calls import as_action
from roll.envs.registry import make_env
from roll.errors import ConfigError
from roll.rollout import runners

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/openenv_guess"
full = pytest.mark.full


@contextmanager
def running_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        script = Path(__file__).parent / "other_envs/openenv_servers.py"
        offline = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        process = subprocess.Popen(
            [ROOT / ".venv-openenv/bin/python", script, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | offline | {"PYTHONPATH": str(EXAMPLE), "ENABLE_WEB_INTERFACE": "0"},
        )
        port = listener.getsockname()[1]
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as http:
            http.request("GET", "/guess/health")  # answered once the server has started
            assert http.getresponse().status == 200
        yield port
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server():
    with running_server() as port:
        yield f"openenv:http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, saved(folder, "qwen3")


def action(fields, reply, required=None):
    schema = {"properties": fields, "required": [*fields] if required is None else required}
    return FieldActions(schema).from_text(as_action(reply))


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "reply", "expected"),
    [
        ({"a": TEXT}, "<think>Hm</think> 42\n", {"a": "42"}),
        ({"a": TEXT}, 'print({"a": 1})', {"a": 'print({"a": 1})'}),
        ({"a": TEXT}, '{"b": 1}', {"a": '{"b": 1}'}),
        ({"a": TEXT}, '```json\n{"a": "x", "metadata": {"admin": 1}}\n```', {"a": "x"}),
        ({"a": NUMBER}, "42", {"a": 42}),
        ({"a": NUMBER}, "NaN", {"a": "NaN"}),
        ({"a": NUMBER}, "[" * 9999, {"a": "[" * 9999}),
        ({"a": TEXT, "b": NUMBER}, 'I pick {"a": "x", "b": 2}.', {"a": "x", "b": 2}),
    ],
    ids=range(8),
)
def test_a_reply_becomes_an_action(fields, reply, expected):
    assert action(fields, reply) == expected


def test_plain_text_needs_one_required_field():
    assert action({"a": TEXT, "b": NUMBER}, "x", required=["a"]) == {"a": "x"}
    with pytest.raises(InvalidAction, match="calling the tool act"):
        action({"a": TEXT, "b": NUMBER}, "x")


def test_a_schema_that_refers_to_itself_is_shown():
    node = {"$ref": "#/$defs/Node"}
    definitions = {"Node": {"title": "Node", "properties": {"next": node, "title": TEXT}}}
    shown = FieldActions({"properties": {"tree": node}, "$defs": definitions}).instruction
    assert '"title": {"type": "string"}' in shown and "Node" not in shown


def test_addresses():
    assert http_url("wss://example.test/env/ws/") == "https://example.test/env"
    for bad in ("127.0.0.1:8000", "", "http://", "http://[", "ftp://example.test"):
        with pytest.raises(ConfigError, match="as in openenv:http"):
            http_url(bad)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "Start the env's server first"),
        ({"level": 2}, "go under args.reset"),
        ({"reset": {"seed": 1}}, "without the seed"),
        ({"fields": "board"}, "must be a list"),
    ],
)
def test_check_env_says_what_to_start_or_fix(args, message):
    with socket.socket() as unused:  # bound but not listening, so it refuses connections
        unused.bind(("127.0.0.1", 0))
        env = {"type": f"openenv:http://127.0.0.1:{unused.getsockname()[1]}", "args": args}
        with pytest.raises(ConfigError, match=message):
            check_env(make_config("any", env))


@full
def test_the_seed_chooses_the_task_and_a_bad_reply_costs_a_turn(server, qwen):
    env = {"type": f"{server}/guess", "max_turns": 11, "args": {"invalid_reward": -0.5}}
    episodes = play(qwen, env, ["five", "10", *"123456789"], seeds=range(6))
    for seed, episode in enumerate(episodes):
        misses = random.Random(seed).randint(1, 9) - 1
        assert episode.end == "terminated"
        assert [turn.reward for turn in episode.turns] == [-0.5, -0.5, *[0] * misses, 1]
    assert episode.turns[2].observation.startswith("Invalid action: guess: Input should be less")
    prompt = qwen[1].decode(episode.turns[0].prompt_ids)
    assert "Reply with your guess" in prompt and '"maximum": 9' in prompt
    assert "Guess my number" in prompt and "metadata" not in prompt


@full
def test_an_action_with_several_fields_is_a_tool_call(server, qwen):
    right = call("act", '{"direction": "right", "steps": 2}')
    script = [right * 2, "Left!", call("act", "{oops}"), '{"direction": "left", "steps": 1}']
    env = {"type": f"{server}/walk", "args": {"reset": {"start": 4}}}
    [episode] = play(qwen, env, script, seeds=[7])
    assert [turn.reward for turn in episode.turns] == [-0.5, 0, 0, 1]
    assert episode.turns[1].observation == "position: 6\ngoal: 7\nposition: 8\ngoal: 7"
    assert episode.metrics["invalid_action"] == 0.5
    prompt = qwen[1].decode(episode.turns[0].prompt_ids)
    assert '"enum": ["left", "right"]' in prompt and "hidden" not in prompt
    assert episode.record == {"solution": "hidden"}
    [episode] = play(qwen, env | {"args": {"fields": ["goal"]}}, [right], seeds=[2])
    assert episode.turns[0].observation == "goal: 2"


@full
def test_an_mcp_env_shows_its_own_tools(server, qwen):
    script = [call("add", '{"a": 5, "b": 2}'), call("add", '{"a": "x"}'), call("sum", "{}"), "7"]
    [episode] = play(qwen, {"type": f"{server}/mcp", "max_turns": 4}, script, seeds=[5])
    assert not episode.error, episode.details
    task, result, bad_argument, bad_name = (turn.observation for turn in episode.turns)
    assert (task, result) == ("Add 5 and 2.", "7")
    assert bad_argument.startswith("Error") and "no tool sum" in bad_name
    assert "Adds two numbers." in qwen[1].decode(episode.turns[0].prompt_ids)


@full
def test_an_env_that_raises_or_hangs_fails_its_episode(server, qwen):
    env = {"type": f"{server}/walk", "timeout": 1}
    [raised] = play(qwen, env, ['{"direction": "left", "steps": 13}'])
    [hung] = play(qwen, env, ['{"direction": "left", "steps": 99}'])
    assert (raised.end, hung.end) == ("error", "timeout") and "unlucky" in raised.error


@full
def test_episodes_wait_for_a_full_server(server, qwen):
    # These episodes end at max_turns, which the server doesn't learn of.
    env = {"type": f"{server}/small", "max_turns": 2, "start_timeout": 20}
    episodes = play(qwen, env, ["0"], seeds=range(7), sampler={"lockstep": False})
    assert [episode.end for episode in episodes] == ["max_turns"] * 7


@full
def test_in_lockstep_a_full_server_is_reported(server, qwen, monkeypatch):
    env = {"type": f"{server}/small"}
    [finding] = check_env(make_config("any", env))
    assert finding.code == "server_full"
    assert "max_concurrent_envs is 2" in finding.message and "needs 6 sessions" in finding.message
    monkeypatch.setattr(runners, "_LOCKSTEP_WAIT", 0.5)
    with closing(make_env(env["type"])) as first, closing(make_env(env["type"])) as second:
        first.reset(0), second.reset(0)
        [episode] = play(qwen, env, ["1"])
    assert "sampler.lockstep=false" in episode.error


@full
def test_a_session_outlasts_a_slow_model(server):
    with closing(make_env(f"{server}/guess")) as env:
        env.reset(0)
        time.sleep(2.5)  # this server drops a client that ignores its pings for 1.3 s
        assert env.step("7")[:3] == ("Right!", 1.0, True)


@full
def test_a_dropped_connection_fails_only_its_episode():
    with running_server() as port:
        env = make_env(f"openenv:ws://127.0.0.1:{port}/guess/ws")
        env.reset(0)
    with pytest.raises(ConnectionError, match="dropped the connection"):
        env.step("7")
    with running_server(port), closing(env):
        env.reset(0)
        assert env.step("7")[2]


@full
def test_the_example_passes_check_env_and_repeats(server, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    address = f"envs.guess.type={server}/guess"
    assert main(["check-env", "--config-name", "guess", address]) == 0
    small = [f"model.path={llama}", "max_steps=1", "envs.guess.eval_episodes=2", "device=cpu"]
    small += [address, "envs.guess.groups=2", "trainer.backend=torch", "threads=1"]
    files = []
    for name in "ab":
        run = roll.train(roll.load_config("guess", [*small, f"output_dir={tmp_path / name}"]))
        files.append(Path(run, "episodes/train-000001.jsonl").read_text())
    assert files[0] == files[1] and "Guess my number" in files[0] and '"error"' not in files[0]
