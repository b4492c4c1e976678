"""Times roll and TRL on the same workloads, then roll's own overheads. `make bench` runs this.

The last line printed is the results as JSON.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import costs
import sft
import torch
from measuring import (
    against_trl,
    decoding_steps,
    matmul_flops,
    median_of,
    memory_bandwidth,
    minimum_work,
    rounded,
    train,
    turns_of,
)
from transformers import AutoConfig
from workloads import WORKLOADS, model_for

import roll

PHASES = {"step": "step", "rollout": "rollout", "update": "train", "sync": "sync"}


def measure_roll(name: str, steps: int, **sections: object) -> dict:
    """Trains on the workload with roll, and returns its times, efficiency and peak memory.

    Efficiency is a phase's floor divided by its measured time. The compute floor is the time that
    the necessary FLOPs take at this machine's matrix multiplication rate, with three forward passes
    for an update. The rollout's bandwidth floor is the time to read the weights once per token.
    """
    (group_size, env), model = WORKLOADS[name], model_for(name)
    config = {"model": {"path": model}, "envs": {name: env}, "max_steps": steps + 1}
    config |= {"device": "cpu", "rollout": {"group_size": group_size}} | sections
    model_config, before = AutoConfig.from_pretrained(model), matmul_flops(onednn=True)
    weight_bytes = Path(model, "model.safetensors").stat().st_size
    with tempfile.TemporaryDirectory() as folder:
        rows, memory = train(config, folder)
        for row in rows:
            episodes = roll.read_episodes(f"{folder}/run", row["step"])
            row["distinct"], row["operations"] = minimum_work(model_config, turns_of(episodes))
            row["bytes"] = decoding_steps(episodes) * weight_bytes
    rate = max(before, matmul_flops(onednn=True), plain := matmul_flops())
    bandwidth = memory_bandwidth()
    for row in rows:
        row["compute"], row["bandwidth"] = row["operations"] / rate, row["bytes"] / bandwidth
        row["rollout"] = max(row["compute"], row["bandwidth"]) / row["time/rollout"]
        row["update"] = 3 * row["compute"] / row["time/train"]
    return {
        "seconds": {phase: median_of(rows, f"time/{metric}") for phase, metric in PHASES.items()},
        "efficiency": {phase: median_of(rows, phase) for phase in ("rollout", "update")},
        "rollout_floors": {limit: median_of(rows, limit) for limit in ("compute", "bandwidth")},
        "matrix_gflops": {"best": rate / 1e9, "torch_mm": plain / 1e9},
        "memory_gb_per_s": bandwidth / 1e9,
        "distinct_share": median(row["distinct"] / row["tokens/total"] for row in rows),
        "sampled_tokens": fmean(row["tokens/trained"] for row in rows),
        "entropy": median_of(rows, "policy/entropy"),
        "peak_gb": memory,
    }


def compare(name: str, args: argparse.Namespace) -> dict:
    """Measures the workload with roll in one process, with roll on Ray, and with TRL."""
    result = measure_roll(name, args.steps)
    step = result["seconds"]["step"]
    if "ray" not in args.skip:
        result["ray_seconds"] = measure_roll(name, args.steps, cluster={})["seconds"]
        result["ray_adds"] = result["ray_seconds"]["step"] / step - 1
    return against_trl(step, args.skip, "peer.py", name, "--steps", args.steps) | result


def main() -> None:
    comparisons = {name: partial(compare, name) for name in WORKLOADS} | {"sft": sft.compare}
    benchmarks = comparisons | costs.BENCHMARKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--skip", nargs="+", choices=["trl", "trl_default", "ray"], default=[])
    parser.add_argument("--equal-products", action="store_true", help="has no effect: always on")
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after an untimed one")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # the same for roll and TRL
    results = {"threads": torch.get_num_threads()}
    for name in args.only:
        results[name] = rounded(
            comparisons[name](args) if name in comparisons else benchmarks[name]()
        )
        print(name, json.dumps(results[name]), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
