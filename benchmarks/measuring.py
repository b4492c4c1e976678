"""Provides the benchmarks' shared helpers: training in a subprocess, and counting FLOPs."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch

from roll.model.cpu_linear import use_onednn

HERE = Path(__file__).parent
# A child process inherits its parent's peak memory, so this small script starts the measured one.
_PRINT_PEAK_MEMORY = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_python(*arguments: object) -> tuple[str, float]:
    """Runs Python in a new process. Returns its last line of output, and its peak memory in GB."""
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(
        [sys.executable, "-c", _PRINT_PEAK_MEMORY, *command],
        cwd=HERE,
        stdout=subprocess.PIPE,
        text=True,
    )
    if run.returncode:
        sys.exit(f"{run.stdout}\n{' '.join(command)} failed")
    *_, last, kilobytes = run.stdout.splitlines()
    return last, int(kilobytes) * 1024 / 1e9


def train(
    config: dict, folder: str, program: tuple = ("-m", "roll"), command: str = "train"
) -> tuple[list[dict], float]:
    """Trains in a new process, with a learning rate of 0 so that the policy doesn't change.

    Returns the metrics of every training step but the first, and the peak memory in GB.
    """
    quiet = {"debug": False, "eval": {"every": 0}, "checkpoint": {"every": 0}}
    config = quiet | config | {"trainer": {"lr": 0} | config.get("trainer", {})}
    (file := Path(folder, "bench.yaml")).write_text(json.dumps(config))
    _, memory = run_python(*program, command, "--config-name", file, f"output_dir={folder}/run")
    lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return [*map(json.loads, lines[2:])], memory


def median_of(steps: list[dict], name: str) -> float:
    return median(step[name] for step in steps)


def matmul_flops(size: int = 2048, onednn: bool = False, **tensor_options: object) -> float:
    """Returns the FLOP/s of a large matrix multiplication.

    It takes the fastest of ten tries, so that an efficiency relative to this rate isn't overstated.
    """
    matrix, times = torch.randn(size, size, **tensor_options), []
    layer = torch.nn.Linear(size, size, bias=False, **tensor_options).requires_grad_(False)
    if onednn:
        use_onednn(layer)
    for _ in range(10):
        start = time.perf_counter()
        layer(matrix)[0, 0].item()  # .item() waits for the GPU to finish
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def memory_bandwidth() -> float:
    """Returns the bytes per second at which the CPU reads a tensor that no cache holds."""
    tensor, times = torch.ones(2**27), []
    for _ in range(10):
        start = time.perf_counter()
        tensor.sum()
        times.append(time.perf_counter() - start)
    return tensor.nbytes / min(times)


def decoding_steps(episodes: list[dict]) -> int:
    """Returns the most tokens that any one episode sampled. Each needs its own forward pass."""
    return max(sum(len(turn["reply_ids"]) for turn in episode["turns"]) for episode in episodes)


def against_trl(roll_seconds: float, skip: list[str], *arguments: object) -> dict:
    """Times TRL by running a script with the arguments, with and without roll's oneDNN products."""
    result = {}
    for suffix, flags in {"": ["--onednn"], "_default": []}.items():
        if "trl" not in skip and f"trl{suffix}" not in skip:
            line, memory = run_python(*arguments, *flags)
            result[f"speedup{suffix}"] = json.loads(line)["step"] / roll_seconds
            result[f"trl{suffix}"] = json.loads(line) | {"peak_gb": memory}
    return result


def minimum_work(model_config, turns) -> tuple[int, int]:
    """Returns the number of distinct tokens in (prompt, reply) pairs, and their forward FLOPs.

    A prefix that several pairs share is counted once. `model_config` is the Hugging Face config.
    """
    tree, predicting, attended = {}, set(), 0
    for prompt, reply in turns:
        node = None
        for depth, token in enumerate([*prompt, *reply[:-1]], 1):
            attended += depth * ((node, token) not in tree)
            node = tree.setdefault((node, token), len(tree))
            if depth >= len(prompt):
                predicting.add(node)
    width, layers = model_config.hidden_size, model_config.num_hidden_layers
    keys = width // model_config.num_attention_heads * model_config.num_key_value_heads
    weights = layers * width * (2 * width + 2 * keys + 3 * model_config.intermediate_size)
    output = len(predicting) * width * model_config.vocab_size
    return len(tree), 2 * (len(tree) * weights + attended * 2 * layers * width + output)


def turns_of(episodes: list[dict]):
    """Yields the whole prompt and the reply of every turn, as token ids."""
    for episode in episodes:
        context = []
        for turn in episode["turns"]:
            prompt = context[: turn["keep"]] + turn["prompt_ids"]
            yield prompt, turn["reply_ids"]
            context = prompt + turn["reply_ids"]


def rounded(value):
    """Rounds a float, or every float in nested dicts, to three significant digits."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value
