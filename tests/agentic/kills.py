"""Trains ./mine.yaml to its end, killing it with SIGKILL at seeded points on the way.

Usage: kills.py SEED KILLS. Prints a line for each kill. Each attempt is a fork, to import only
once, and has another number of env workers.
"""

import os
import random
import signal
import sys
import threading
from itertools import count, cycle, islice
from pathlib import Path

import roll.cli
import roll.rollout.env_worker
import roll.samplers.torch_sampler
import roll.training.trainer
from roll.cluster.handles import LocalHandle

# By the call that the driver has just made, with how many may pass first, once it has saved.
POINTS = {
    "update": (3, 4),
    "checkpoints.add": (1, 4),
    "exchange": (20, 45),
    "checkpoints.commit": (1, 2),
    "load_weights": (1, 4),
    "save": (1, 4),
}


def plant(method, number, delay):
    calls = count(1)

    def wrap(real):
        async def call(handle, name, *args):
            if (
                name == method
                and "saved" in Path("run/run.json").read_text()
                and next(calls) == number
            ):
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
            return await real(handle, name, *args)

        return call

    LocalHandle.call = wrap(LocalHandle.call)
    if roll.load_config("mine").placement.remote_train:
        from roll.cluster.ray_handle import RayHandle

        RayHandle.hold = wrap(RayHandle.hold)


def attempt(workers, *kill):
    if not (child := os.fork()):
        if kill:
            plant(*kill)
        overrides = [f"cluster.env_workers={workers}"]
        sys.exit(roll.cli.main(["train", "--config-name", "mine", *overrides]))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    seed, kills = map(int, sys.argv[1:])
    rng = random.Random(seed)
    for method in islice(cycle(POINTS), seed, seed + kills):
        point = method, rng.randint(*POINTS[method]), rng.random() ** 3 * 0.02
        if (status := attempt(rng.randint(1, 2), *point)) != -signal.SIGKILL:
            sys.exit(f"The attempt to be killed at {point} ended with status {status}")
        print("killed at", *point, flush=True)
    sys.exit(attempt(2))
