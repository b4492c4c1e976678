"""Defines the workloads that both roll and TRL are timed on: envs, batch sizes and models."""

import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import roll

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parents[1] / "outputs" / "bench-models"
# The end-of-turn token is one that the model never samples, so every reply has max_new_tokens.
END = "<empty_output>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + END + "\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MOVES = ["Left", "Down", "Right", "Up"]
_WORDS = "red blue green black white cat dog fish tree house river stone king moon salt book"


class Words:
    """An env whose observations are random words of one token each.

    `prompt` and `observation` are the lengths, in tokens, of the first and of each later
    observation, including the chat template's tokens.
    """

    def __init__(self, prompt: int, observation: int = 20) -> None:
        self._prompt, self._observation = prompt - 9, observation - 11

    def reset(self, seed):
        self._random = random.Random(seed)
        return self._say(self._prompt), {}

    def step(self, action):
        return self._say(self._observation), len(action) / 100, False, False, {}

    def _say(self, count):
        return random_words(self._random, count)


def random_words(rng: random.Random, count: int) -> str:
    """Returns a text of `count` tokens."""
    return "".join(f" {word}" for word in rng.choices(_WORDS.split(), k=count))


LAKE = {
    "type": "frozen_lake",
    "args": {"instruction": ""},
    "system_prompt": "Cross the frozen lake to the goal. Avoid holes. "
    "Reply with one word: Left, Down, Right or Up.",
}
WORDS = {"type": "workloads:Words", "system_prompt": None}
# Each workload is (group size, env config).
WORKLOADS = {
    "game": (16, LAKE | {"groups": 1, "max_turns": 4, "max_new_tokens": 1}),
    "agent": (
        8,
        WORDS | {"args": {"prompt": 256}, "groups": 2, "max_turns": 3, "max_new_tokens": 32},
    ),
    "unshared": (
        2,
        WORDS | {"args": {"prompt": 32}, "groups": 8, "max_turns": 1, "max_new_tokens": 64},
    ),
    "reasoning": (
        4,
        WORDS | {"args": {"prompt": 1000}, "groups": 1, "max_turns": 4, "max_new_tokens": 128},
    ),
}


def first_prompt_ids(tokenizer, env, observation):
    system = env["system_prompt"]
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "user", "content": observation}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def ids_between_replies(tokenizer, observation):
    """Returns the token ids that end a reply, show the observation, and start the next reply."""
    user = first_prompt_ids(tokenizer, {"system_prompt": None}, observation)
    return tokenizer.encode(f"{END}\n") + user


def model_for(name: str) -> str:
    """Returns the folder of the workload's model, and creates the model on first use."""
    folder = FOLDER / ("tuned" if name == "game" else "plain")
    if not (folder / "model.safetensors").exists():
        tokenizer = AutoTokenizer.from_pretrained(SOURCE, eos_token=END, chat_template=TEMPLATE)
        model = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
        if name == "game":
            _tune_to_uniform_moves(model, tokenizer)
        tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
    return str(folder)


def _tune_to_uniform_moves(model, tokenizer, steps: int = 40) -> None:
    """Fine-tunes the model to choose the four FrozenLake moves equally often.

    If the policy always made the same move, a group's episodes would share nearly all their tokens,
    which would flatter roll's prefix sharing.
    """
    moves, rng = [tokenizer.encode(move)[0] for move in MOVES], random.Random(0)
    lake = roll.make_env(LAKE["type"], **LAKE["args"])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(steps):
        ids, reply_positions = first_prompt_ids(tokenizer, LAKE, lake.reset(0)[0]), []
        for move in rng.choices(range(4), k=4):
            reply_positions.append(len(ids) - 1)
            ids += [moves[move], *ids_between_replies(tokenizer, lake.step(MOVES[move])[0])]
        logits = model(
            torch.tensor([ids[: reply_positions[-1] + 1]]),
            logits_to_keep=torch.tensor(reply_positions),
        )
        (-logits.logits.log_softmax(-1)[..., moves].mean()).backward()
        optimizer.param_groups[0]["lr"] = 1e-4 * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
