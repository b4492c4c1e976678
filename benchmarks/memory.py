"""Compares the memory estimate that a run prints with measured peaks, on a CPU. Prints JSON.

Each setting runs a trainer's ranks, or a torch sampler, in processes of their own, at the largest
load that the config allows. A model with random weights is made for it.

    python benchmarks/memory.py                 # peak resident memory, and the tensors' own peak
    python benchmarks/memory.py --hidden 256    # smaller models
    python benchmarks/memory.py --job-7b        # only the estimates in docs/scaling.md
"""

import argparse
import json
import multiprocessing
import os
import socket
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/agentic"))
os.environ["DS_ACCELERATOR"] = "cpu"

from allocations import Allocations, sample_full_contexts, train_on_full_packs
from tiny import decided, make_model

import roll
from roll.cluster.memory_estimate import sampler_memory, trainer_memory
from roll.cluster.model_size import ModelSize
from roll.cluster.rendezvous import Rank
from roll.driver.preflight import resolve_config
from roll.utils import process_state


def zero(stage: int, workers: int = 2, **settings: object) -> dict:
    # A smaller bucket than DeepSpeed's, as the default is beside a 7B model.
    deepspeed = {"zero_optimization": {"reduce_bucket_size": 5_000_000} | settings}
    return {"backend": "deepspeed", "workers": workers, "zero_stage": stage, "deepspeed": deepspeed}


LONG = {"rollout": {"max_context": 2048}}
BFLOAT16 = {"model": {"dtype": "bfloat16"}, "rollout": {"max_context": 32}}  # slow on most CPUs
SETTINGS = {
    "torch trainer": {},
    "long packs": LONG,
    "gradient checkpointing": LONG | {"trainer": {"gradient_checkpointing": True}},
    "LoRA": {"model": {"lora": {"rank": 16}}, "rollout": {"max_context": 1024}},
    "reference model and teacher": {"algo": {"kl_coef": 0.1, "teacher": {}}},
    "ZeRO-1, 2 ranks": {"trainer": zero(1)},
    "ZeRO-2, 2 ranks, bfloat16": BFLOAT16 | {"trainer": zero(2)},
    "ZeRO-3, 2 ranks": {"trainer": zero(3)},
    "ZeRO-2, offloaded": {"trainer": zero(2, 1, offload_optimizer={"device": "cpu"})},
    "experts": {"family": "qwen3_moe"},
    "hybrid": {"family": "qwen3_5", "rollout": {"max_context": 1024}},
    "torch sampler": LONG | {"role": "sampler", "cluster": {}},  # so it has its own weights
}
QWEN_7B = {  # the config.json of Qwen2.5-7B-Instruct
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
JOB_7B = {
    "gpu_2x8": [],
    "no checkpointing": ["trainer.gradient_checkpointing=false"],
    "reference model": ["algo.kl_coef=0.01"],
    "ZeRO-3": ["trainer.zero_stage=3"],
    "LoRA": ["model.lora.rank=16"],
}


def make(folder: Path, family: str, hidden: int) -> str:
    shape = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 16 * hidden}
    shape |= {"num_hidden_layers": 8, "head_dim": 64, "num_attention_heads": hidden // 64}
    if family == "qwen3_moe":
        shape["moe_intermediate_size"] = hidden // 2
    if family == "qwen3_5":
        shape["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * 2
        shape |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    if not (folder / family).exists():
        make_model(folder / family, family, initializer_range=0.02, **shape)
    return str(folder / family)


def measure(role: str, config, model_dir: str, index: int, server: socket.socket) -> dict:
    """Runs one worker in this process, and returns its peak memory in bytes."""
    process_state.claim()  # so that malloc is set up as in a run's workers
    rendezvous = ("127.0.0.1", server.getsockname()[1], server.detach())
    rank = Rank(index=index, rendezvous=rendezvous if config.trainer.workers > 1 else None)
    with Allocations() as allocations:
        if role == "sampler":
            sample_full_contexts(config, model_dir)
        else:
            train_on_full_packs(config, model_dir, rank)
    # Unlike ru_maxrss, VmHWM doesn't start at the parent's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {"resident": 1024 * int(status["VmHWM"].split()[0]), "tensors": allocations.peak}


def compare(folder: Path, hidden: int, family="llama", role="trainer", **sections) -> dict:
    model_dir = make(folder, family, hidden)
    size = ModelSize.read(model_dir, with_vision=False)
    if has_teacher := "teacher" in sections.get("algo", {}):
        sections["algo"] = sections["algo"] | {"teacher": {"path": model_dir}}
    rollout = sections.setdefault("rollout", {"max_context": 256})
    sections["trainer"] = {"pack_tokens": rollout["max_context"]} | sections.get("trainer", {})
    config = decided(model_dir, env={"max_new_tokens": 8}, **sections, sampler={"cache_gb": 0.1})
    use = sampler_memory(config, size)
    if role == "trainer":
        use = trainer_memory(config, size, size if has_teacher else None)
    ranks, spawn = config.trainer.workers, multiprocessing.get_context("spawn")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        ProcessPoolExecutor(ranks, spawn) as pool,
    ):
        jobs = [pool.submit(measure, role, config, model_dir, n, server) for n in range(ranks)]
        peaks = {key: max(job.result()[key] for job in jobs) for key in ("resident", "tensors")}
    return {
        "parameters": size.parameters,
        "estimate_gb": round(use.peak / 1e9, 2),
        "resident_gb": round(peaks["resident"] / 1e9, 2),
        "error": round(use.peak / peaks["resident"] - 1, 2),
        "error_in_tensors": round((use.peak - use.parts["overhead"]) / peaks["tensors"] - 1, 2),
    }


def estimate_7b() -> dict:
    """Returns the GB on each of 16 GPUs of 80 GiB, for 1,024 episodes of 32,000 tokens."""
    size, uses = ModelSize.from_settings(QWEN_7B), {}
    for name, overrides in JOB_7B.items():
        config = roll.load_config("gpu_2x8", ["rollout.max_context=32000", *overrides])
        config = resolve_config(config, gpus=16)
        uses[f"trainer, {name}"] = trainer_memory(config, size)
    vllm = config.sampler.model_copy(update={"backend": "vllm"})
    uses["sampler"] = sampler_memory(config.model_copy(update={"sampler": vllm}), size, 80 * 2**30)
    return {
        name: {part: round(n / 1e9, 1) for part, n in (use.parts | {"all": use.peak}).items() if n}
        for name, use in uses.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=768, help="a multiple of 128")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--job-7b", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.job_7b:
            results = estimate_7b()
        else:
            results = {n: compare(Path(folder), args.hidden, **SETTINGS[n]) for n in args.only}
    print(json.dumps(results, indent=1))
