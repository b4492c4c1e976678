"""Times the trainer and the torch sampler on one GPU, with random weights in Qwen2.5-0.5B's shape.

One process, with no Ray, vLLM or download. The last line printed is the results as JSON.
"""

import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from roll.cluster.meeting import Rank
from roll.config.schema import Config
from roll.preflight import decide
from roll.records import Request, Sample, Span
from roll.samplers.torch_sampler import TorchSampler
from roll.training.trainer import Trainer

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TASKS, GROUP, PROMPT, TURNS, REPLY, OBSERVATION = 32, 8, 256, 3, 32, 20


def make_samples() -> list[Sample]:
    rng, samples = random.Random(0), []
    for task in range(TASKS):
        prompt = rng.choices(range(1000), k=PROMPT)
        for _ in range(GROUP):
            ids = prompt + rng.choices(range(1000), k=TURNS * (REPLY + OBSERVATION) - OBSERVATION)
            score = rng.gauss(0, 1)
            spans = [
                Span(start=start, logprobs=(0.0,) * REPLY, advantage=score, value_target=0.0)
                for start in range(PROMPT, len(ids), REPLY + OBSERVATION)
            ]
            samples.append(Sample(group=("bench", task), ids=tuple(ids), spans=tuple(spans)))
    return samples


def seconds(job: Callable[[], object]) -> float:
    """The median of three, after one that compiles."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(median(times[1:]), 3)


def make_config(folder: str, **trainer: object) -> Config:
    settings = {
        "device": "cuda",
        "model": {"path": folder},
        "envs": {"unused": {"type": "frozen_lake"}},
        "sampler": {"backend": "torch"},
        "trainer": {"lr": 0, "pack_tokens": 16384, **trainer},
        # As if the sampler had its own GPU, so that the update's time holds no offload.
        "cluster": {"share_gpus": False},
    }
    return decide(Config.model_validate(settings), gpus=1)


def time_trainer(folder: str, **settings: object) -> dict[str, float]:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer, samples = Trainer(make_config(folder, **settings), folder, Rank()), make_samples()
    results = {"update": seconds(lambda: trainer.update(samples, 1))}
    results["peak GB"] = round((torch.cuda.max_memory_allocated() - before) / 1e9, 1)
    results["tokens computed"] = trainer.update(samples, 1)["tokens/computed"]
    results["offload and reload"] = seconds(
        lambda: (trainer.engine.offload(), trainer.engine.reload())
    )
    return results


def time_sampler(folder: str) -> dict[str, float]:
    config = make_config(folder, backend="torch")
    trainer, sampler = Trainer(config, folder, Rank()), TorchSampler(config, folder)
    settings = {"max_new_tokens": REPLY, "stop_ids": frozenset(), "temperature": 1.0}
    requests = {
        seed: Request(prompt=sample.ids[:PROMPT], seed=seed, **settings)
        for seed, sample in enumerate(make_samples())
    }

    def sync() -> None:
        sampler.begin_weights()
        for index in range(trainer.count_buckets()):
            sampler.load_weights(trainer.bucket(index))
        sampler.commit_weights(0)

    return {
        "sync": seconds(sync),
        "one turn": seconds(lambda: (sampler.start_batch(), sampler.exchange(requests, True))),
    }


def main() -> None:
    layouts = {
        "torch, padded rows": {"backend": "torch", "share_prefixes": False},
        "torch, tree": {"backend": "torch"},
        "ZeRO-2, tree": {"backend": "deepspeed", "zero_stage": 2},
        "ZeRO-3, tree": {"backend": "deepspeed", "zero_stage": 3},
    }
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            shape = AutoConfig.for_model("qwen2", **SHAPE)
            AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
        results = {"gpu": torch.cuda.get_device_name(), "sampler": time_sampler(folder)}
        results |= {name: time_trainer(folder, **layout) for name, layout in layouts.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
