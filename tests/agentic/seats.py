"""Starts the empty actors of a config, and prints the node and the GPUs that each was given."""

import asyncio
import json
import sys

import roll
from roll.cluster.places import find_places, open_cluster
from roll.preflight import decide


async def ask(config):
    return {
        role: [
            [await handle.apply("os:getenv", name) for name in ("NODE", "CUDA_VISIBLE_DEVICES")]
            for handle in handles
        ]
        for role, handles in (await find_places(config, {})).items()
    }


config = roll.load_config("mine", sys.argv[1:])
with open_cluster(config, {}) as gpus:
    print("seats", json.dumps(asyncio.run(ask(decide(config, gpus)))))
