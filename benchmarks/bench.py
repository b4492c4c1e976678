"""`make bench`: us and TRL in turn, then our own costs. The last line is the results as JSON."""

import argparse
import json
import os
import tempfile
from statistics import fmean, median

import costs
import torch
from measuring import matrix_rate, middle, needed, rounded, run_python, train, turns_of
from transformers import AutoConfig
from workloads import WORKLOADS, model_for

import roll

PHASES = {"step": "step", "rollout": "rollout", "update": "train", "sync": "sync"}


def ours(name: str, steps: int, **sections: object) -> dict:
    (group_size, env), model = WORKLOADS[name], model_for(name)
    config = {"model": {"path": model}, "envs": {name: env}, "max_steps": steps + 1}
    config |= {"device": "cpu", "rollout": {"group_size": group_size}} | sections
    shape, before = AutoConfig.from_pretrained(model), matrix_rate(onednn=True)
    with tempfile.TemporaryDirectory() as folder:
        rows, memory = train(config, folder)
        for row in rows:
            turns = turns_of(roll.read_episodes(f"{folder}/run", row["step"]))
            row["distinct"], row["operations"] = needed(shape, turns)
    rate = max(before, matrix_rate(onednn=True), plain := matrix_rate())

    def efficiency(rate: float) -> dict:
        floors = [(row["operations"] / rate, row) for row in rows]
        return {
            "rollout": median(floor / row["time/rollout"] for floor, row in floors),
            "update": median(3 * floor / row["time/train"] for floor, row in floors),
        }

    return {
        "seconds": {phase: middle(rows, f"time/{metric}") for phase, metric in PHASES.items()},
        "efficiency": efficiency(rate),
        "efficiency_at_torch_mm": efficiency(plain),
        "matrix_gflops": {"best": rate / 1e9, "torch_mm": plain / 1e9},
        "distinct_share": median(row["distinct"] / row["tokens/total"] for row in rows),
        "sampled_tokens": fmean(row["tokens/trained"] for row in rows),
        "entropy": middle(rows, "policy/entropy"),
        "peak_gb": memory,
    }


def compare(name: str, args: argparse.Namespace) -> dict:
    found = ours(name, args.steps)
    step = found["seconds"]["step"]
    if "ray" not in args.skip:
        found["ray_seconds"] = ours(name, args.steps, cluster={})["seconds"]
        found["ray_adds"] = found["ray_seconds"]["step"] / step - 1
    if "trl" not in args.skip:
        line, memory = run_python("peer.py", name, "--steps", args.steps)
        found["trl"] = json.loads(line) | {"peak_gb": memory}
        found = {"speedup": found["trl"]["step"] / step} | found
    if args.equal_products:
        line, _ = run_python("peer.py", name, "--steps", args.steps, "--onednn")
        found["speedup_with_equal_products"] = json.loads(line)["step"] / step
    return found


def main() -> None:
    parts = dict.fromkeys(WORKLOADS, compare) | costs.PARTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--skip", nargs="+", choices=["trl", "ray"], default=[])
    parser.add_argument("--equal-products", action="store_true", help="TRL with oneDNN too")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that isn't")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for both sides
    results = {"threads": torch.get_num_threads()}
    for name in args.only:
        results[name] = rounded(compare(name, args) if name in WORKLOADS else parts[name]())
        print(name, json.dumps(results[name]), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
