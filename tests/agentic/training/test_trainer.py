from dataclasses import replace

import pytest
import torch
from batches import (
    EVERY_TERM,
    Trainer,
    branching_samples,
    flat,
    sample,
    spans_of,
    trained,
)
from pytest import approx
from tiny import FAMILIES, decided
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from roll.algo.samples import minibatches
from roll.cluster.rendezvous import Rank
from roll.model import cpu_attention as blocks
from roll.model import cpu_linear as linear
from roll.model import forward
from roll.training import head


def make_trainer(model_dir, algo=None, **trainer):
    trainer = {"max_grad_norm": 1e9} | trainer
    return Trainer(decided(model_dir, algo=algo or {}, trainer=trainer), model_dir, Rank())


def gradient(trainer, samples):
    """What reaches the optimiser. Weights after Adam would hide a wrong scale."""
    seen = []
    hook = trainer.engine.optimizer.register_step_pre_hook(
        lambda *_: seen.append(flat(trained(trainer.policy), lambda p: p.grad))
    )
    trainer.update(samples, 1)
    hook.remove()
    return seen[0]


def disturb(trainer):
    """Moves the policy off its reference, and the value head off zero."""
    torch.manual_seed(1)
    for parameter in trained(trainer.policy):
        parameter.data += 0.02 * torch.randn_like(parameter)
    return trainer


def plain_gradient(model_dir, policy, samples):
    """The whole loss written out, one sample at a time, on transformers' own forward pass."""
    first = AutoModelForCausalLM.from_pretrained(model_dir)
    policy.model.set_attn_implementation(first.config._attn_implementation)
    tokens = sum(len(span.logprobs) for s in samples for span in spans_of(s))
    turns = sum(len(spans_of(s)) for s in samples)
    for each in samples:
        ids = torch.tensor([each.ids])
        output = policy.model(ids, output_hidden_states=True, use_cache=False)
        logprobs = (output.logits[0] / 0.7).log_softmax(-1)
        reference = (first(ids).logits[0].detach() / 0.7).log_softmax(-1)
        loss = 0
        for span in spans_of(each):
            for at in range(span.start, span.start + len(span.logprobs)):
                row, token = logprobs[at - 1], each.ids[at]
                gap = reference[at - 1, token] - row[token]
                entropy, kl = -(row.exp() * row).sum(), gap.exp() - gap - 1
                loss += (-span.advantage * row[token] - 0.1 * entropy + 0.3 * kl) / tokens
            hidden = output.hidden_states[-1][0, span.start - 1]
            value = policy.value_head(hidden / hidden.square().mean().sqrt())[0]
            loss += 0.5 * (value - span.value_target) ** 2 / turns
        loss.backward()
    return flat(trained(policy), lambda p: p.grad)


@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("intel", [False, True])
def test_onednn_gives_torchs_products_and_gradients(rows, bias, intel, monkeypatch):
    monkeypatch.setattr(linear, "INTEL", intel)
    layer, inputs = torch.nn.Linear(300, 257, bias), torch.randn(2, 300, rows).mT.requires_grad_()

    def results():
        output = layer(inputs)
        return output, *torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])

    expected = results()
    linear.use_onednn(layer)
    assert type(layer) is linear.Linear or not torch.backends.mkl.is_available()
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_and_unpacked_gradients_agree(model_of, family, seed, monkeypatch):
    monkeypatch.setattr(blocks, "MIN_BLOCK_TOKENS", [2, 16][seed])
    folder, samples = model_of(family), branching_samples(seed)
    expected = plain_gradient(folder, disturb(make_trainer(folder, EVERY_TERM)).policy, samples)
    layouts = [{"pack_tokens": n} for n in (1, 23, 40, 2048)]
    layouts += [{"share_prefixes": False, "pack_tokens": n} for n in (1, 60)]
    layouts += [{"gradient_checkpointing": True}]
    for layout in layouts:
        got = gradient(disturb(make_trainer(folder, EVERY_TERM, **layout)), samples)
        assert (got - expected).norm() / expected.norm() < 1e-5, layout


def test_chunks_of_the_output_layer_give_the_same_gradient(llama, monkeypatch):
    samples = branching_samples(2)
    whole = gradient(make_trainer(llama, EVERY_TERM), samples)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1500)
    trainer, widths = make_trainer(llama, EVERY_TERM), []
    monkeypatch.setattr(
        forward, "linear", lambda x, weight, bias: widths.append(len(weight)) or x @ weight.T
    )
    assert (gradient(trainer, samples) - whole).norm() / whole.norm() < 1e-5
    assert max(widths) == 64


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 1), (True, 2)])
def test_gradient_checkpointing_computes_layers_again(llama, checkpointing, passes):
    trainer, calls = make_trainer(llama, gradient_checkpointing=checkpointing), []
    trainer.policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer.update(branching_samples(0), 1)
    assert len(calls) == passes


@pytest.mark.parametrize("layout", [{}, {"pack_tokens": 1}, {"share_prefixes": False}])
def test_the_loss_is_a_mean_over_tokens(llama, layout):
    samples = [sample([5, 6], (1, 1, -4.0)), sample([5, 7, 8, 9], (1, 3, 0.0))]
    assert make_trainer(llama, **layout).update(samples, 1)["policy/loss"] == approx(1.0)


def test_shared_tokens_are_computed_once(llama):
    samples = [sample([5, 6, 7, last], (3, 1, 1.0)) for last in range(10)]
    shared = make_trainer(llama).update(samples, 1)
    plain = make_trainer(llama, share_prefixes=False).update(samples, 1)
    assert (shared["tokens/total"], shared["tokens/computed"]) == (40, 3)
    assert (plain["tokens/total"], plain["tokens/computed"]) == (40, 40)


@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_untrained_positions_never_reach_the_loss(llama, poison):
    samples = [sample([5, 6, 7, 8, 9], (3, 1, 1.0)), sample([5, 6], (1, 1, -2.0))]
    clean = make_trainer(llama, EVERY_TERM, share_prefixes=False)
    dirty = make_trainer(llama, EVERY_TERM, share_prefixes=False)
    used = torch.tensor([[0, 0, 1, 0, 0], [1, 0, 0, 0, 0]], dtype=torch.bool)[..., None]
    dirty.policy.model.model.norm.register_forward_hook(lambda _, x, y: y.where(used, poison))
    assert dirty.update(samples, 1) == clean.update(samples, 1)


def test_a_gradient_that_is_not_finite_is_never_applied(llama):
    trainer = make_trainer(llama)
    before = flat(trainer.policy.parameters())
    metrics = trainer.update([sample([5, 6], (1, 1, float("inf")))], 1)
    assert metrics["policy/skipped_updates"] == 1
    assert torch.equal(flat(trainer.policy.parameters()), before)
    samples = branching_samples(0)
    assert trainer.update(samples, 1) == make_trainer(llama).update(samples, 1)


def test_the_norm_is_reported_before_clipping(llama):
    samples = branching_samples(0)
    free = gradient(make_trainer(llama), samples).norm()
    assert gradient(make_trainer(llama, max_grad_norm=0.01), samples).norm() == approx(0.01, 1e-3)
    assert make_trainer(llama, max_grad_norm=0.01).update(samples, 1)["policy/grad_norm"] == approx(
        float(free), 1e-4
    )


def test_later_optimiser_steps_clip_against_the_weights_before_the_update(llama):
    trainer, steps = make_trainer(llama, {"epochs": 2, "minibatches": 3}), []
    trainer.engine.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
    assert trainer.update(branching_samples(0), 1)["policy/clip_fraction"] > 0.1
    assert len(steps) == 6


def test_the_kl_reference_stays_the_first_model(llama):
    trainer, samples = make_trainer(llama, {"kl_coef": 0.1}), branching_samples(0)
    assert trainer.update(samples, 1)["policy/kl"] == approx(0, abs=1e-9)
    assert trainer.update(samples, 2)["policy/kl"] > 0.01


@pytest.mark.parametrize("count", [1, 2, 5, 20])
def test_minibatches_hold_each_sample_once(count):
    samples = [replace(s, group=("env", i // 3)) for i, s in enumerate(branching_samples(0))]
    parts = minibatches(samples, count, 0)
    assert sorted(i for part in parts for i in part) == list(range(len(samples)))
    assert len(parts) == min(count, len(samples))


def test_values_are_read_where_they_are_trained(llama):
    trainer = disturb(make_trainer(llama, {"estimator": "gae"}, pack_tokens=20))
    samples = branching_samples(0)
    turns = [(s.ids[: span.start], span.value_target) for s in samples for span in spans_of(s)]
    errors = torch.tensor(trainer.values([state for state, _ in turns]))
    errors -= torch.tensor([target for _, target in turns])
    assert trainer.update(samples, 1)["critic/loss"] == approx(float(errors.square().mean()), 1e-5)


@pytest.mark.parametrize(("dropped", "passes"), [(1, 1), (2, 2)])
def test_the_update_reuses_the_critics_pass_over_the_same_tree(llama, dropped, passes):
    samples = [sample([5, 6, n, 8, 9], (4, 1, n - 1.0)) for n in range(3)]
    trainer, calls = disturb(make_trainer(llama, EVERY_TERM)), []
    trainer.policy.model.model.norm.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer.values([each.ids[:-dropped] for each in samples])
    expected = gradient(disturb(make_trainer(llama, EVERY_TERM)), samples)
    assert torch.equal(gradient(trainer, samples), expected)
    assert len(calls) == passes


def test_no_tensor_grows_with_the_batch_or_holds_a_whole_packs_mask(llama, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2**14)

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    def largest(count):
        trainer = make_trainer(llama, EVERY_TERM, pack_tokens=1024)
        with Largest() as mode:
            trainer.update([sample([n, *range(128)], (1, 128, 1.0)) for n in range(count)], 1)
        return mode.size

    assert largest(8) == largest(80) <= 1024 * 64  # the widest layer of one pack
