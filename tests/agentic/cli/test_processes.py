"""The command as users run it, in one process and on a real Ray."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import pytest
from commands import alive, finish, wait_for, witness
from tiny import results
from tiny_vision import make_vision_model

from roll.cluster.ray import reaper

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.full
def test_every_placement_gives_the_same_run(start, tmp_path):
    placements = {
        "one": ["~cluster"],
        "ray": ["cluster.env_workers=2"],
        "mixed": ["cluster.remote_env=false", "cluster.remote_train=false"],
        "opposite": ["cluster.remote_eval=false", "cluster.remote_storage=false"],
    }
    runs = []
    for number, (name, overrides) in enumerate(placements.items()):
        process = start(
            *overrides,
            f"output_dir={name}",
            "system_envs.WITNESS=here",
            env=witness(tmp_path),
            variables={"PYTHONHASHSEED": str(number)},
        )
        finish(process)
        runs.append(results(tmp_path / name))
        assert runs[-1] == runs[0], name
        pid, home, variable, imported_ray = (tmp_path / "seen").read_text().split()
        assert (int(pid) == process.pid) == (name in ("one", "mixed"))
        assert (home, variable) == (os.environ["HOME"], "here")
        assert imported_ray == str(name != "one")


# For any two of the four flags, these mixes have each of the four pairs of values.
COVERING = ["0000", "0111", "1011", "1101", "1110"]
ALL_MIXES = ["".join(mix) for mix in product("01", repeat=4)]


@pytest.mark.slow
@pytest.mark.parametrize("mixes", [COVERING, pytest.param(ALL_MIXES, marks=pytest.mark.full)])
def test_mixes_of_placements_give_the_same_run(start, tmp_path, mixes):
    """With DeepSpeed, and with lag, under which the placement decides what overlaps."""
    sections = {"trainer": {"backend": "deepspeed"}, "rollout": {"lag": 1}, "max_steps": 3}

    def run(mix):
        parts = ["train", "eval", "env", "storage"]
        flags = [f"cluster.remote_{part}={on == '1'}" for part, on in zip(parts, mix, strict=True)]
        finish(start(*flags, f"output_dir=mix{mix}", sections=sections))
        return results(tmp_path / f"mix{mix}")

    runs = {mix: run(mix) for mix in mixes}
    assert [mix for mix, files in runs.items() if files != runs["0000"]] == []


@pytest.mark.slow
@pytest.mark.full
def test_images_give_the_same_run_through_ray(start, tmp_path):
    env = {"type": "toy_envs:Gallery", "manager": "vl_traj", "stop": "2"}
    model = {"path": make_vision_model(tmp_path / "seer", "qwen2_vl")}
    sections = {"model": model, "algo": {"estimator": "gigpo"}}
    finish(start("output_dir=one", env=env, sections=sections))
    finish(start("output_dir=ray", "cluster.env_workers=2", env=env, sections=sections))
    assert results(tmp_path / "one") == results(tmp_path / "ray")


@pytest.mark.full
def test_too_few_cpus_is_an_error_with_both_numbers(start):
    output = finish(start("cluster.resources.env.CPU=4000"), status=2)
    assert "needs 4000.26 CPU, and the cluster has " in output and "Traceback" not in output


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
@pytest.mark.slow
@pytest.mark.ci_cases("15")
def test_a_private_ray_stays_on_loopback_and_ends_with_the_driver(start, tmp_path, stop):
    home = tmp_path / "home"
    home.mkdir()
    variables = {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    ranks = ["trainer.backend=deepspeed", "trainer.workers=2"] * (stop == signal.SIGTERM)
    # A later evaluation would close its envs too, at any moment.
    overrides = ["cluster.env_workers=1", "max_steps=9999", "eval.every=9999", *ranks]
    process = start(*overrides, env=witness(tmp_path, 0.02), variables=variables)
    wait_for((tmp_path / "run/episodes/train-000001.jsonl").exists)
    driver = psutil.Process(process.pid)
    children = driver.children(recursive=True)

    # The dashboard process is the one that would ask the metadata services.
    daemons = [
        each for each in driver.children() if f"{reaper.__name__}:_reap" not in each.cmdline()
    ]
    assert any("dashboard.py" in " ".join(daemon.cmdline()) for daemon in daemons)
    for given in (daemon.environ() for daemon in daemons):
        assert Path(given["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
        assert given["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == given["RAY_USAGE_STATS_ENABLED"] == "0"
    sockets = [s for each in [driver, *children] if alive(each) for s in each.net_connections()]
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    (tmp_path / "closed").unlink()  # left by the evaluation
    process.send_signal(stop)
    finish(process, status=1 if stop == signal.SIGTERM else -stop)
    wait_for(lambda: not any(map(alive, children)), 30)
    assert (tmp_path / "closed").exists() == (stop == signal.SIGTERM)
    assert not list(home.glob("*ray*"))


def test_a_second_sigterm_stops_a_run_that_is_stuck_in_an_env(start, tmp_path):
    process = start(env=witness(tmp_path, pause=3600))
    wait_for((tmp_path / "seen").exists)
    process.terminate()
    assert any("Finishing this step" in line for line in process.stderr)
    process.terminate()
    assert "Traceback" not in finish(process, status=1)
    assert (tmp_path / "closed").exists()


@pytest.mark.slow
@pytest.mark.full
def test_an_error_in_an_actor_is_one_message(start):
    output = finish(start("cluster.remote_env=false", "sampler.cache_gb=1e-6"), status=2)
    assert "error: sampler.cache_gb" in output and "Traceback" not in output


def test_the_example_script_and_a_usage_error(start, tmp_path):
    script = [sys.executable, ROOT / "examples/start_agentic_pipeline.py"]
    words = ["seed=1", "--config_path", ".", "--config_name", "mine", "rollout.gropu_size=2"]
    output = finish(start(*words, command=script), status=2)
    assert output.count("\n") == 1 and "group_size" in output
    assert not (tmp_path / "run").exists()


def test_a_failed_run_exits_with_its_cause(start):
    env = {"type": "toy_envs:Faulty", "args": {"fault": "boom", "every": 1}}
    assert "cause: ValueError: boom" in finish(start(env=env), status=1)


@pytest.mark.parametrize("isolation", ["auto", pytest.param("inline", marks=pytest.mark.slow)])
@pytest.mark.slow
@pytest.mark.ci_cases("auto")
def test_pdb_opens_in_an_env_with_no_deadline_and_q_quits(start, isolation):
    env = {"type": "toy_envs:Debugged", "isolation": isolation, "timeout": 1}
    typed = "p self.text\n!import time; time.sleep(2)\nc\nq\n"
    output = finish(start(env=env), status=1, typed=typed)
    assert "(Pdb) 'Row'" in output and output.count("(Pdb)") == 4 and "failed" not in output


@pytest.mark.full
def test_a_terminal_gets_a_live_bar(start):
    ours, theirs = pty.openpty()
    process = start(stdout=theirs, variables={"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how Linux says that the other side has closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    [bar, *_] = [line for line in screen.decode().split("\r") if "step 1/2" in line]
    assert all(part in bar for part in ("━", "reward", "success", "left"))


@pytest.mark.slow
def test_a_built_wheel_trains_a_shipped_config_from_any_folder(start, llama, tmp_path):
    def run(*words):
        subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)

    run("build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    site = tmp_path / "site"
    run("pip", "install", "--no-deps", "--target", site, *tmp_path.glob("dist/*.whl"))
    (site / "roll/configs/ppo.yaml").open("a").write("vars: {source: the wheel}\n")
    small = [f"model.path={llama}", "max_steps=1", "envs.lake.groups=1", "~cluster"]
    command = [site / "bin/roll", "train", "--config-name", "grpo"]
    finish(start(*small, command=command, variables={"PYTHONPATH": str(site)}))
    [config] = tmp_path.glob("outputs/grpo/*/config.yaml")
    assert "the wheel" in config.read_text()
