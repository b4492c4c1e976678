"""Hybrids with linear attention and mixtures of experts, on the tree and in the sampler's cache."""

import random
from functools import cache

import pytest
import torch
from batches import EVERY_TERM, branching_samples, distance, sample, whole, with_sgd
from pytest import approx
from safetensors.torch import load_file, save_file
from tiny import (
    EXPERT_FAMILIES,
    HYBRID_FAMILIES,
    everything,
    make_config,
    make_model,
    plain_logprobs,
    read_metrics,
    replies_to,
    whole_prompts,
)
from transformers import AutoModelForCausalLM

from roll import ConfigError, read_episodes
from roll.model import cpu_attention, linear_attention
from roll.model.forward import hidden_states
from roll.model.loading import load_model, prefer_sparse_attention
from roll.model.packing import make_packs
from roll.samplers.torch import kv_cache, prefix_index
from roll.samplers.torch.sampler import TorchSampler
from roll.types import Request

FAMILIES = [*HYBRID_FAMILIES, *EXPERT_FAMILIES]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """As initialised, a recurrent state fades within two tokens, and all sinks are near 0."""

    @cache
    def build(family):
        folder = make_model(tmp_path_factory.mktemp(family), family)
        weights = load_file(file := f"{folder}/model.safetensors")
        for name, weight in weights.items():
            if name.endswith(("A_log", "sinks")):
                weight.copy_(torch.linspace(-4, 1, len(weight)))
        save_file(weights, file)
        return folder

    return build


def gradient(folder, samples, model=None, **trainer):
    rank = with_sgd(folder, algo=EVERY_TERM, model=model or {}, trainer=trainer)
    before = whole(rank)
    computed = rank.update(samples, 1)["tokens/computed"]
    return before - whole(rank), computed


@pytest.mark.parametrize(
    ("seed", "model", "trainer"),
    [
        (0, {}, {}),
        (1, {"lora": {"rank": 2}}, {"gradient_checkpointing": True, "pack_tokens": 40}),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_trees_gradient_is_the_padded_batchs(
    folder_of, family, seed, model, trainer, monkeypatch
):
    monkeypatch.setattr(cpu_attention, "MIN_BLOCK_TOKENS", [4, 16][seed])
    monkeypatch.setattr(linear_attention, "MAX_RUN_TOKENS", [512, 5][seed])
    folder, samples = folder_of(family), branching_samples(seed)
    # Runs that are shorter than the convolution, so that its inputs come from several ancestors.
    samples += [sample([*range(3, 3 + n), 9, 9], (1, n + 1, n - 2.5)) for n in range(1, 6)]
    expected, padded = gradient(folder, samples, model, share_prefixes=False)
    got, computed = gradient(folder, samples, model, **trainer)
    assert distance(got, expected) < 1e-4
    assert computed < 0.8 * padded


def test_the_calls_of_modules_dont_depend_on_the_trees_shape(folder_of):
    model, calls = load_model(make_config(folder_of("qwen3_next")), folder_of("qwen3_next")), []
    prefer_sparse_attention(model, model.device)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls[-1].append(name))
    for sequences in ([(0,)], [each.ids for each in branching_samples(0)]):
        calls.append([])
        [pack] = make_packs(sequences, 1000, share=True)
        model.zero_grad()
        hidden_states(model, pack).sum().backward()
        assert all(each.grad is not None for each in model.model.parameters())
    assert calls[0] == calls[1]


def make_sampler(folder, cache_gb=0.01):
    config = make_config(folder, sampler={"cache_gb": cache_gb}, rollout={"max_context": 64})
    sampler = TorchSampler(config, folder)
    sampler.use_own_weights()
    return sampler


def request(prompt, seed=0, tokens=4, stop=()):
    settings = {"stop_ids": frozenset(stop), "temperature": 0.7, "seed": seed}
    return Request(prompt=tuple(prompt), max_new_tokens=tokens, **settings)


def converse(sampler, rng, rewrites, turns=3, episodes=6):
    """Yields each request and its reply. A template that `rewrites` drops each turn's reasoning."""
    prompts = [(7, 8, 9, *rng.choices(range(3), k=rng.randint(1, 5))) for _ in range(episodes // 2)]
    prompts *= 2
    for _ in range(turns):
        asked = [request(prompt, rng.getrandbits(60), stop=range(60)) for prompt in prompts]
        replies = replies_to(sampler, dict(enumerate(asked))).values()
        pairs = list(zip(asked, replies, strict=True))
        yield from pairs
        prompts = [
            (q.prompt[:-1] if rewrites else q.prompt) + r.ids + (5,) * rng.randint(1, 4)
            for q, r in pairs
        ]


@pytest.mark.parametrize(
    ("family", "cache_gb", "rewrites"),
    [(family, 0.01, False) for family in FAMILIES]
    # The smallest size holds 64 tokens and 3 states, and the next one a few more states.
    + [("qwen3_5", gb, rewrites) for gb in (3.6e-5, 5e-5) for rewrites in (False, True)]
    + [("qwen3_5", 0.01, True), ("gpt_oss", 5e-5, True)],
)
def test_cached_logprobs_match_a_plain_pass(folder_of, family, cache_gb, rewrites, monkeypatch):
    monkeypatch.setitem(kv_cache.TOKENS_AT_ONCE, "cpu", 13)
    monkeypatch.setattr(prefix_index, "_CHUNK", 3)
    model = AutoModelForCausalLM.from_pretrained(folder_of(family))
    sampler = make_sampler(folder_of(family), cache_gb)
    for asked, reply in converse(sampler, random.Random(0), rewrites):
        expected = plain_logprobs(model, asked.prompt, reply.ids, 0.7)
        assert reply.logprobs == approx(expected, abs=1e-4)
    held = sampler._cache
    stores = [held._store, held._states.store if held._states else {}]
    tensors = [held._hidden, *(t for store in stores for pair in store.values() for t in pair)]
    assert sum(tensor.nbytes for tensor in tensors) <= cache_gb * 2**30


@pytest.mark.parametrize(
    ("family", "rewrites", "most"),
    [("qwen3_5", False, 1), ("qwen3_5", True, 2), ("gpt_oss", False, 1)],
)
def test_earlier_turns_are_not_computed_again(folder_of, family, rewrites, most):
    sampler, counts = make_sampler(folder_of(family)), []
    embedding = sampler._model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    turns = converse(sampler, random.Random(1), rewrites, turns=8, episodes=4)
    contexts = [(asked.prompt + reply.ids)[:-1] for asked, reply in turns]
    assert sum(counts) <= most * len({c[:n] for c in contexts for n in range(1, len(c) + 1)})


def test_a_cache_without_room_for_a_state_is_refused(folder_of):
    with pytest.raises(ConfigError, match=r"sampler\.cache_gb.*max_context is 64"):
        make_sampler(folder_of("qwen3_5"), 3e-5)


@pytest.mark.parametrize("offloads", [False, True])
def test_a_reply_goes_on_with_new_weights_and_no_old_state(folder_of, offloads):
    old, new = (AutoModelForCausalLM.from_pretrained(folder_of("qwen3_5")) for _ in range(2))
    sampler, prompt = make_sampler(folder_of("qwen3_5")), (7, 8, 9)
    sampler.submit({"long": request(prompt, tokens=9), "short": request(prompt, tokens=4)})
    while not sampler.poll(None):  # which returns once the short reply has ended
        pass
    if offloads:
        sampler.offload()
    sampler.begin_weights()
    sampler.load_weights({name: p.data.mul_(1.5).numpy() for name, p in new.named_parameters()})
    sampler.commit_weights(1)
    reply = sampler.poll(1)["long"]
    before, after = (plain_logprobs(model, prompt, reply.ids, 0.7) for model in (old, new))
    assert reply.logprobs == approx(before[:4] + after[4:], abs=1e-4)


def test_a_batch_doesnt_depend_on_the_states_of_the_one_before(folder_of):
    sampler = make_sampler(folder_of("qwen3_next"), 5e-5)
    first = list(converse(sampler, random.Random(0), rewrites=True, turns=2))
    sampler.start_batch()
    assert list(converse(sampler, random.Random(0), rewrites=True, turns=2)) == first


@pytest.mark.parametrize(
    "family",
    ["qwen3_5", *(pytest.param(each, marks=pytest.mark.full) for each in FAMILIES[1:])],
)
def test_a_run_agrees_after_a_large_update_and_its_export_loads(train, folder_of, family):
    run = train(None, folder_of(family), algo=EVERY_TERM, eval={"every": 2})
    lines = read_metrics(run)[1:]
    assert all(line["policy/logprob_gap"] < 1e-4 for line in lines)
    assert all(line["tokens/computed"] < line["tokens/total"] for line in lines)
    exported, report = AutoModelForCausalLM.from_pretrained(
        f"{run}/model", output_loading_info=True
    )
    assert not any(report.values())
    prompt, turn = list(whole_prompts(read_episodes(run, 2, "eval")[0]))[-1]
    trained, initial = (
        plain_logprobs(model, prompt, turn["reply_ids"], 1.0)
        for model in (exported, AutoModelForCausalLM.from_pretrained(folder_of(family)))
    )
    assert turn["logprobs"] == approx(trained, abs=1e-4)
    assert turn["logprobs"] != approx(initial, abs=0.1)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_runs_repeat_bit_for_bit(train, folder_of, family):
    first, second = (everything(train(None, folder_of(family), threads=2)) for _ in range(2))
    assert first == second
