"""Times `roll sft` and TRL's SFTTrainer on the same file of conversations.

`bench.py` calls `compare`. Run as a script, this file times TRL, and prints the results as JSON.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from measuring import against_trl, median_of, train
from workloads import model_for, random_words

BATCH_SIZE = 8
# The words, of one token each, in the shared system prompt, the question and the reply. All
# conversations of a workload are equally long, so TRL wastes nothing on padding.
WORKLOADS = {"unshared": (0, 64, 64), "system_prompt": (320, 16, 16)}


def compare(args: argparse.Namespace) -> dict:
    return {name: _compare(*lengths, args) for name, lengths in WORKLOADS.items()}


def _compare(system: int, question: int, reply: int, args: argparse.Namespace) -> dict:
    model, rng = model_for("sft"), random.Random(0)
    shared = [{"role": "system", "content": random_words(rng, system)}] if system else []
    rows = [
        {
            "prompt": [*shared, {"role": "user", "content": random_words(rng, question)}],
            "completion": [{"role": "assistant", "content": random_words(rng, reply)}],
        }
        for _ in range(BATCH_SIZE * (args.steps + 1))
    ]
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        config = {"model": {"path": model}, "max_steps": args.steps + 1, "device": "cpu"}
        config["sft"] = {"data": str(data), "batch_size": BATCH_SIZE}
        steps, memory = train(config, folder, command="sft")
        step = median_of(steps, "time/step")  # includes tokenising, which TRL does beforehand
        peer = against_trl(step, args.skip, "sft.py", model, data)
    return peer | {"roll": {"step": step, "peak_gb": memory}}


def time_trl(folder: str, data: str, microbatch: int, onednn: bool) -> float:
    """Trains for one epoch, and returns the median seconds of the steps after the first."""
    import torch
    from datasets import Dataset
    from equal_products import lend_products
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from roll.model.loading import keep_freed_memory

    seconds = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)

    keep_freed_memory()  # roll uses this malloc setting, so TRL gets it too
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if onednn:
        lend_products(model)
    with tempfile.TemporaryDirectory() as output:
        settings = SFTConfig(
            output_dir=output,
            num_train_epochs=1,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=BATCH_SIZE // microbatch,
            learning_rate=0,
            max_length=None,
            optim="adamw_torch_fused",
            use_cpu=True,
            # TRL turns on bf16 and gradient checkpointing by default, which are slower on a CPU.
            bf16=False,
            gradient_checkpointing=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
        )
        SFTTrainer(
            model=model,
            processing_class=AutoTokenizer.from_pretrained(folder),
            args=settings,
            train_dataset=Dataset.from_list(
                [*map(json.loads, Path(data).read_text().splitlines())]
            ),
            callbacks=[Timer()],
        ).train()
    return median(seconds[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the model's folder")
    parser.add_argument("data", help="a JSON Lines file of prompts and completions")
    parser.add_argument("--microbatch", type=int, default=4)
    parser.add_argument("--onednn", action="store_true", help="use roll's oneDNN products")
    print(json.dumps({"step": time_trl(**vars(parser.parse_args()))}))
