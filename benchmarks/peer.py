"""Times one workload with TRL's GRPOTrainer. The last line printed is the results as JSON."""

import argparse
import json
import os
import tempfile
import time
from statistics import fmean, median

import torch
from datasets import Dataset
from equal_products import lend_products
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import WORKLOADS, first_prompt_ids, ids_between_replies, model_for

import roll
from roll.model.loading import keep_freed_memory

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


class TimedRollouts(TrainerCallback):
    """Plays multi-turn episodes for GRPOTrainer, and times each rollout and each step.

    Like TRL's own tool-calling loop, it calls `generate` once for each turn.
    """

    def __init__(self, env, tokenizer):
        self.env, self.tokenizer = env, tokenizer
        self.steps, self.rollouts, self.sampled = [], [], []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.steps.append(time.perf_counter() - self.start)

    def rollout(self, prompts, trainer):
        start, tokenizer = time.perf_counter(), self.tokenizer
        envs = [roll.make_env(self.env["type"], **self.env["args"]) for _ in prompts]
        first = [env.reset(int(seed))[0] for env, seed in zip(envs, prompts, strict=True)]
        first_prompts = [
            first_prompt_ids(tokenizer, self.env, observation) for observation in first
        ]
        ids, masks = [[] for _ in prompts], [[] for _ in prompts]
        earned, live = [0.0] * len(prompts), range(len(prompts))
        for turns_left in reversed(range(self.env["max_turns"])):
            replies, continuing = (
                self.generate(trainer, [first_prompts[i] + ids[i] for i in live]),
                [],
            )
            for i, reply in zip(live, replies, strict=True):
                observation, reward, done, *_ = envs[i].step(tokenizer.decode(reply))
                next_ids = (
                    ids_between_replies(tokenizer, observation) if turns_left and not done else []
                )
                ids[i] += reply + next_ids
                masks[i] += [1] * len(reply) + [0] * len(next_ids)
                earned[i] += reward
                if next_ids:
                    continuing.append(i)
            if not (live := continuing):
                break
        self.rollouts.append(time.perf_counter() - start)
        self.sampled.append(sum(map(sum, masks)))
        batch = {"prompt_ids": first_prompts, "completion_ids": ids, "env_mask": masks}
        return batch | {"logprobs": None, "earned": earned}

    def generate(self, trainer, contexts):
        inputs = self.tokenizer.pad({"input_ids": contexts}, return_tensors="pt")
        output = trainer.model.generate(**inputs, generation_config=trainer.generation_config)
        return output[:, inputs["input_ids"].shape[1] :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="steps to time, after an untimed one")
    parser.add_argument("--microbatch", type=int, default=4, help="4 is the fastest on `game`")
    parser.add_argument("--onednn", action="store_true", help="use roll's oneDNN products")
    args = parser.parse_args()
    (group_size, env), folder = WORKLOADS[args.workload], model_for(args.workload)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    timer, seeds = TimedRollouts(env, tokenizer), range(env["groups"] * (args.steps + 1))
    keep_freed_memory()  # roll uses this malloc setting, so TRL gets it too
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if args.onednn:
        lend_products(model)
    with tempfile.TemporaryDirectory() as output:
        settings = GRPOConfig(
            output_dir=output,
            max_steps=args.steps + 1,
            num_generations=group_size,
            per_device_train_batch_size=args.microbatch,
            gradient_accumulation_steps=group_size * env["groups"] // args.microbatch,
            max_completion_length=env["max_new_tokens"],
            learning_rate=0,
            beta=0,
            optim="adamw_torch_fused",
            use_cpu=True,
            # TRL turns on bf16 and gradient checkpointing by default: 7 times slower on a CPU.
            bf16=False,
            gradient_checkpointing=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
        )
        GRPOTrainer(
            model=model,
            processing_class=tokenizer,
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": [*map(str, seeds)]}),
            reward_funcs=lambda earned, **_: earned,
            rollout_func=timer.rollout,
            callbacks=[timer],
        ).train()
    updates = [step - rollout for step, rollout in zip(timer.steps, timer.rollouts, strict=True)]
    times = {"step": timer.steps, "rollout": timer.rollouts, "update": updates}
    figures = {phase: median(seconds[1:]) for phase, seconds in times.items()}
    print(json.dumps(figures | {"sampled_tokens": fmean(timer.sampled[1:])}))


if __name__ == "__main__":
    main()
