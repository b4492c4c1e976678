import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from batches import Trainer
from pytest import approx
from safetensors.numpy import load_file
from tiny import FAMILIES, decided, make_config, plain_logprobs, replies_to
from transformers import AutoModelForCausalLM, AutoTokenizer

from roll.cluster.rendezvous import Rank
from roll.errors import ConfigError, RunError
from roll.model import cpu_linear
from roll.model.forward import next_token_logprobs
from roll.model.loading import empty_model
from roll.samplers.torch import tree_attention
from roll.samplers.torch.sampler import TorchSampler
from roll.types import Request
from roll.weight_sync.vllm_names import to_vllm_weights


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def weights(model):
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def sync(sampler, model, version=0):
    sampler.begin_weights()
    sampler.load_weights(weights(model))
    sampler.commit_weights(version)
    return sampler


def make_sampler(folder, model=None, cache_gb=0.1):
    config = make_config(folder, sampler={"cache_gb": cache_gb}, rollout={"max_context": 64})
    return sync(TorchSampler(config, folder), model or load(folder))


def request(prompt, seed=0, tokens=6, temperature=0.7, stop=()):
    return Request(
        prompt=tuple(prompt),
        max_new_tokens=tokens,
        stop_ids=frozenset(stop),
        temperature=temperature,
        seed=seed,
    )


def generate(sampler, requests):
    return list(replies_to(sampler, dict(enumerate(requests))).values())


def converse(sampler, seed=0):
    """Three turns of 4 groups of 3, with uneven lengths. Yields each request and its reply."""
    rng = random.Random(seed)
    prompts = [(7, 8, 9, *rng.choices(range(250), k=rng.randint(1, 12))) for _ in range(4)] * 3
    for _ in range(3):
        requests = [request(p, rng.getrandbits(60), stop=range(40)) for p in prompts]
        pairs = list(zip(requests, generate(sampler, requests), strict=True))
        yield from pairs
        prompts = [q.prompt + r.ids + (5,) * rng.randrange(5) for q, r in pairs]


SMALL = 6e-5  # GB: about 70 tokens of a tiny model


@pytest.mark.parametrize("cache_gb", [0.1, SMALL])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_a_plain_pass_across_turns(model_of, family, cache_gb):
    model = load(model_of(family))
    for asked, reply in converse(make_sampler(model_of(family), cache_gb=cache_gb)):
        expected = plain_logprobs(model, asked.prompt, reply.ids, 0.7)
        assert reply.logprobs == approx(expected, abs=1e-4)


@pytest.mark.parametrize("way", ["blocks", "as on a GPU", "small batches"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_the_other_ways_to_attend_while_decoding(model_of, family, way, monkeypatch):
    """By default these contexts would get sparse attention, in one batch."""
    monkeypatch.setattr(tree_attention, "MOST_READS", 100 if way == "small batches" else 0)
    monkeypatch.setattr(tree_attention, "ALWAYS_BATCHES", {"cpu"} if "GPU" in way else set())
    monkeypatch.setitem(tree_attention.BATCH_KEYS, "cpu", 50 if way == "small batches" else 200)
    model = load(model_of(family))
    for asked, reply in converse(make_sampler(model_of(family))):
        expected = plain_logprobs(model, asked.prompt, reply.ids, 0.7)
        assert reply.logprobs == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("sections", "shares"),
    [({}, True), ({"rollout": {"lag": 1}}, False), ({"cluster": {}}, False)],
)
def test_in_one_process_the_sampler_keeps_no_copy_of_the_weights(llama, sections, shares):
    config = decided(llama, **sections)
    trainer, sampler = Trainer(config, llama, Rank()), TorchSampler(config, llama)
    sampler.load_weights(trainer.sender.bucket(0))
    pairs = zip(sampler._model.parameters(), trainer.policy.model.parameters(), strict=True)
    assert {own.data_ptr() == trained.data_ptr() for own, trained in pairs} == {shares}


@pytest.mark.skipif(not cpu_linear.HAS_ONEDNN, reason="needs oneDNN")
def test_long_replies_use_packed_weights_that_never_outlive_a_sync(model_of, monkeypatch):
    monkeypatch.setattr(cpu_linear, "MIN_WEIGHTS", 1)
    folder, product, packed = model_of("qwen2"), cpu_linear.times_transposed, set()
    monkeypatch.setattr(
        cpu_linear, "times_transposed", lambda *x: (packed.add(x[1].is_mkldnn), product(*x))[1]
    )
    model, sampler = load(folder), make_sampler(folder)
    for version in (1, 2):
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        requests = [request([7, 8, 9], seed, tokens=20) for seed in range(10)]
        for reply in generate(sync(sampler, model, version), requests):
            expected = plain_logprobs(model, (7, 8, 9), reply.ids, 0.7)
            assert reply.logprobs == approx(expected, abs=1e-4)
    assert packed == {False, True}


def test_a_prompt_longer_than_one_forward_pass(llama):
    prompt = random.Random(0).choices(range(250), k=1200)
    requests = [request(prompt), request([*prompt[:700], 3])]
    for asked, reply in zip(requests, generate(make_sampler(llama), requests), strict=True):
        expected = plain_logprobs(load(llama), asked.prompt, reply.ids, 0.7)
        assert reply.logprobs == approx(expected, abs=1e-4)


def count_tokens(sampler):
    counts = []
    embedding = sampler._model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


def test_each_distinct_token_is_computed_once(llama):
    sampler = make_sampler(llama)
    counts = count_tokens(sampler)
    contexts = [(asked.prompt + reply.ids)[:-1] for asked, reply in converse(sampler)]
    assert sum(counts) == len({c[:n] for c in contexts for n in range(1, len(c) + 1)})


@pytest.mark.parametrize("seed", range(5))
def test_a_small_budget_is_kept_and_changes_no_token(llama, seed):
    small, large = make_sampler(llama, cache_gb=SMALL), make_sampler(llama)
    counts = count_tokens(small), count_tokens(large)
    assert [r.ids for _, r in converse(small, seed)] == [r.ids for _, r in converse(large, seed)]
    assert sum(counts[0]) > sum(counts[1])  # it did have to evict
    tensors = [small._cache._hidden, *(t for pair in small._cache._store.values() for t in pair)]
    assert sum(tensor.nbytes for tensor in tensors) <= SMALL * 2**30


def test_a_budget_below_one_context_is_refused(llama):
    with pytest.raises(ConfigError, match=r"sampler\.cache_gb.*max_context is 64"):
        make_sampler(llama, cache_gb=SMALL / 2)


def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours(llama):
    requests = [request([7, 8, 9], seed) for seed in range(8)]
    gather_or_cancel = [reply.ids for reply in generate(make_sampler(llama), requests)]
    assert [generate(make_sampler(llama), [each])[0].ids for each in requests] == gather_or_cancel
    assert len(set(gather_or_cancel)) == 8


def fixed_logits(sampler, logits):
    head = sampler._model.lm_head
    row = torch.full((head.out_features,), -torch.inf)
    row[: len(logits)] = torch.tensor(logits)
    head.weight = torch.nn.Parameter(torch.zeros_like(head.weight), requires_grad=False)
    head.bias = torch.nn.Parameter(row, requires_grad=False)
    return sampler


def test_the_temperature_scales_what_is_drawn_and_what_is_reported(llama):
    sampler = fixed_logits(make_sampler(llama), [2.0, 1.0, 0.0])
    expected = [-0.1429, -2.1429, -4.1429]
    replies = generate(sampler, [request([7], seed, 1, 0.5) for seed in range(5000)])
    drawn = Counter((reply.ids[0], round(reply.logprobs[0], 4)) for reply in replies)
    assert sorted(drawn) == list(enumerate(expected))
    assert [drawn[key] / 5000 for key in sorted(drawn)] == approx(np.exp(expected), abs=0.015)
    trained = next_token_logprobs(sampler._model, torch.zeros(1, 32), 0.5)
    assert trained[0, :3].tolist() == approx(expected, abs=1e-4)


def test_temperature_zero_is_greedy(llama):
    sampler = fixed_logits(make_sampler(llama), [0.0, 0.1, 0.0])
    replies = generate(sampler, [request([7], seed, 2, 0.0) for seed in range(20)])
    assert {reply.ids for reply in replies} == {(1, 1)}


def test_a_reply_ends_with_its_stop_token_or_at_its_length(llama):
    sampler = fixed_logits(make_sampler(llama), [0.0])
    stopped, cut = generate(sampler, [request([7], stop={5, 0}), request([7], stop={5}, tokens=3)])
    assert (stopped.ids, stopped.finish) == ((0,), "stop")
    assert (cut.ids, cut.finish) == ((0, 0, 0), "length")


@pytest.mark.parametrize("seed", range(5))
def test_a_reply_ends_with_the_token_that_completes_a_stop_string(llama, seed):
    sampler, tokenizer = make_sampler(llama), AutoTokenizer.from_pretrained(llama)
    asked = request([7, 8], seed, tokens=50)
    [whole] = generate(sampler, [asked])
    texts = [tokenizer.decode(whole.ids[:n]) for n in range(51)]
    stop = re.findall("[ -~]{3}", texts[-1])[-1]
    end = next(n for n, text in enumerate(texts) if stop in text)
    [cut] = generate(sampler, [replace(asked, stop_strings=("never said", stop))])
    assert (cut.ids, cut.finish) == (whole.ids[:end], "stop")


def test_a_diverged_model_is_an_error(llama):
    with pytest.raises(RunError, match="not finite"):
        generate(fixed_logits(make_sampler(llama), [torch.nan]), [request([7])])


@pytest.mark.parametrize("tied", [True, False])
def test_after_a_sync_it_equals_a_new_sampler(model_of, tied):
    folder = model_of("llama", tie_word_embeddings=tied)
    model, sampler, asked = load(folder), make_sampler(folder), [request([7, 8, 9, 10])]
    [before] = generate(sampler, asked)
    model.model.layers[0].self_attn.v_proj.weight.data *= -3
    model.lm_head.weight.data *= 1.5
    [after] = generate(sync(sampler, model, version=1), asked)
    assert [replace(after, version=0)] == generate(make_sampler(folder, model), asked)
    assert after.logprobs == approx(
        plain_logprobs(model, asked[0].prompt, after.ids, 0.7), abs=1e-4
    )
    assert after.version == 1 and after.logprobs != before.logprobs


def test_it_serves_nothing_without_every_tensor(llama):
    with pytest.raises(RunError, match="no complete weights"):
        generate(TorchSampler(make_config(llama), llama), [request([7])])
    sampler, partial = make_sampler(llama), weights(load(llama))
    del partial["model.layers.1.mlp.up_proj.weight"]
    sampler.begin_weights()
    sampler.load_weights(partial)
    with pytest.raises(RunError, match=r"lacks model\.layers\.1\.mlp\.up_proj\.weight"):
        sampler.commit_weights(1)
    with pytest.raises(RunError, match="no complete weights"):
        generate(sampler, [request([7])])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_vllm_is_given_the_tensors_of_a_checkpoint(model_of, family):
    folder, given = model_of(family), {}
    for name, weight in load(folder).named_parameters():
        given |= to_vllm_weights(empty_model(make_config(folder), folder), {name: weight.detach()})
    arrays = {name: tensor.numpy() for name, tensor in given.items()}
    np.testing.assert_equal(arrays, load_file(f"{folder}/model.safetensors"))


@pytest.mark.parametrize("offloads", [False, True])
def test_a_reply_goes_on_with_new_weights_and_none_of_the_old_cache(llama, offloads):
    old, new = load(llama), load(llama)
    for parameter in new.parameters():
        parameter.data *= 1.5
    sampler, prompt = make_sampler(llama), (7, 8, 9)
    sampler.submit({"long": request(prompt, tokens=9), "short": request(prompt, tokens=4)})
    while not sampler.poll(None):  # which returns once the short reply has ended
        pass
    if offloads:
        sampler.offload()
    sync(sampler, new, version=1).submit({"later": request(prompt)})
    replies = sampler.poll(2)
    before, after = (plain_logprobs(m, prompt, replies["long"].ids, 0.7) for m in (old, new))
    assert replies["long"].logprobs == approx(before[:4] + after[4:], abs=1e-4)
    assert replies["later"].logprobs == approx(
        plain_logprobs(new, prompt, replies["later"].ids, 0.7), abs=1e-4
    )
    assert (replies["long"].version, replies["later"].version) == (0, 1)
