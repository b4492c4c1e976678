"""The trainer's supervised update, against transformers' own loss."""

import pytest
import torch
from batches import EVERY_TERM, RATE, branching_samples, distance, flat, whole, with_sgd
from pytest import approx
from tiny import own_attention

from roll.training import head


def transformers_loss(model, samples):
    """One padded batch with `labels`, as an SFT script would pass it."""
    ids = torch.zeros(len(samples), max(len(each.ids) for each in samples), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, each in enumerate(samples):
        ids[row, : len(each.ids)] = tokens = torch.tensor(each.ids)
        labels[row, : len(each.ids)] = tokens.where(torch.tensor(each.loss_mask), -100)
    with own_attention(model):
        return model(ids, labels=labels).loss


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"trainer": {"pack_tokens": 20}, "model": {"lora": {"rank": 4}}},
        {"trainer": {"share_prefixes": False}, "algo": EVERY_TERM | {"average": "samples"}},
    ],
)
def test_the_loss_and_its_gradient_are_those_of_transformers(llama, sections, monkeypatch):
    """The config's sampling temperature is 0.7, and must not apply."""
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 6000)
    trainer, samples = with_sgd(llama, **sections), branching_samples(0)
    loss = transformers_loss(trainer.policy.model, samples)
    expected = flat(torch.autograd.grad(loss, trainer.policy.trained_groups()[0]))
    batch, before = trainer.share_of(samples), whole(trainer)
    assert trainer.supervised_loss(batch) == approx(loss.item(), rel=1e-6)
    metrics = trainer.supervised_update(batch, 1)
    assert metrics["sft/loss"] == approx(loss.item(), rel=1e-6)
    assert metrics["policy/grad_norm"] == approx(float(expected.norm()), rel=1e-4)
    assert distance((before - whole(trainer))[: len(expected)] / RATE, expected) < 1e-5


def test_an_update_computes_each_shared_token_once_in_one_pass(llama):
    trainer, rows = with_sgd(llama), []
    trainer.policy.model.model.norm.register_forward_hook(lambda *x: rows.append(x[2].shape[1]))
    metrics = trainer.supervised_update(trainer.share_of(branching_samples(0)), 3)
    assert rows == [metrics["tokens/computed"]] and rows[0] < metrics["tokens/total"]
    assert trainer.last_step_applied() == 3
