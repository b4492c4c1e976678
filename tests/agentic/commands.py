"""For tests that run the command in a process of its own."""

import sys
import time
from contextlib import suppress

import psutil

TRAIN = [sys.executable, "-m", "roll", "train", "--config-name", "mine"]


def finish(process, status=0, typed="", seconds=300):
    out, err = process.communicate(typed, timeout=seconds)
    assert process.returncode == status, err
    return out + err


def witness(folder, pause=0.0):
    args = {"folder": str(folder), "pause": pause}
    return {"type": "toy_envs:Witness", "args": args, "isolation": "inline"}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
