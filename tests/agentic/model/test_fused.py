"""Tests the hand-written forward and backward passes against transformers' own model in float64."""

import random

import pytest
import torch
from batches import distance, flat
from tiny import make_config
from transformers import AutoModelForCausalLM

from roll.model import cpu_attention, cpu_linear, fused, onednn_attention
from roll.model.forward import hidden_states
from roll.model.loading import load_model, prefer_sparse_attention
from roll.model.packing import make_packs
from roll.training import head
from roll.training.tied_embeddings import share_gradient

WIDE = {"hidden_size": 64, "head_dim": 32, "initializer_range": 0.1}


def with_uneven_norms(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def loss_of(logprobs, entropies):
    weights = torch.linspace(-1, 2, len(logprobs))
    return (weights * logprobs + weights.flip(0) * entropies).sum()


@pytest.mark.parametrize("on_intel", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi"])
def test_the_gradient_is_that_of_transformers(model_of, family, on_intel, monkeypatch):
    """phi's output layer has a bias, and mistral has a sliding window."""
    monkeypatch.setattr(cpu_linear, "INTEL", on_intel)
    monkeypatch.setattr(cpu_linear, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_attention, "MIN_BLOCK_TOKENS", 16)
    monkeypatch.setattr(onednn_attention, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    folder, rng = model_of(family, **WIDE), random.Random(0)
    sequences = [tuple(rng.choices(range(250), k=30))]
    for _ in range(4):
        sequences.append(rng.choice(sequences)[: rng.randint(0, 30)] + sequences[0][:-20:-1])

    plain = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    plain, chosen, entropies = with_uneven_norms(plain).double(), [], []
    for ids in sequences:
        logprobs = (plain(torch.tensor([ids])).logits[0, :-1] / 0.7).log_softmax(-1)
        chosen.append(logprobs[range(len(ids) - 1), ids[1:]])
        entropies.append(-(logprobs.exp() * logprobs).sum(-1))
    expected = torch.cat(chosen), torch.cat(entropies)

    model = with_uneven_norms(load_model(make_config(folder), folder))
    prefer_sparse_attention(model, model.device)
    [pack] = make_packs(sequences, 1000, share=True)
    positions = torch.cat([torch.tensor(pack.paths[i][:-1]) for i in range(len(sequences))])
    tokens = torch.tensor([token for ids in sequences for token in ids[1:]])
    got = head.Head(model, 0.7)(hidden_states(model, pack), positions, tokens)
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)
    gradients = [
        flat(torch.autograd.grad(loss_of(*scores), [*each.parameters()], materialize_grads=True))
        for scores, each in [(got, model), (expected, plain)]
    ]
    assert distance(*gradients) < 1e-5

    [few] = make_packs([sequences[0][:12]], 1000, share=True)  # as many rows as in decoding
    with torch.no_grad():
        without_graph = hidden_states(model, few)
    torch.testing.assert_close(without_graph, hidden_states(model, few), atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_every_norm_rotation_and_dense_mlp_of_a_listed_family_is_replaced(model_of, family):
    model = load_model(make_config(model_of(family)), model_of(family))
    layers = [each for each in model.modules() if type(each).__name__.endswith(("Norm", "MLP"))]
    assert {type(each).forward.__module__ for each in layers} == {fused.__name__}
    attention = type(model.model.layers[0].self_attn).forward
    assert "apply_rotary_pos_emb" in attention.__code__.co_names
    assert attention.__globals__["apply_rotary_pos_emb"].__module__ == fused.__name__


@pytest.mark.parametrize("padding", [None, 3])
def test_tied_embeddings_get_torchs_gradient_over_several_passes(model_of, padding):
    folder, gradients = model_of("llama", tie_word_embeddings=True), []
    for shares in (False, True):
        model = load_model(make_config(folder), folder)
        model.get_input_embeddings().padding_idx = padding
        if shares:
            share_gradient(model)
            assert "forward" in vars(model.get_input_embeddings())
        for ids in torch.tensor([[[3, 5, 5, 9], [1, 3, 5, 2]], [[7, 3, 5, 5], [0, 0, 8, 1]]]):
            model(ids, labels=ids).loss.backward()
        gradients.append(model.lm_head.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)


def test_an_impossible_token_adds_no_entropy(model_of, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)  # so that whole chunks are impossible
    model = load_model(make_config(model_of("phi")), model_of("phi"))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data[2:] = -torch.inf
    hidden, first = torch.ones(1, 32, requires_grad=True), torch.tensor([0])
    logprob, entropy = head.Head(model, 1)(hidden, first, first)
    entropy.backward()
    assert (-logprob.item(), entropy.item()) == pytest.approx((0.693147,) * 2, abs=1e-6)
    assert model.lm_head.bias.grad.isfinite().all()
