"""Builds samples for the trainer's tests, and reads the gradient of any training engine."""

import random
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from tiny import decided

from roll.algo.samples import plan_minibatches, reply_lengths
from roll.cluster.rendezvous import Rank
from roll.training.critic_plan import CriticBatch, split_prompts
from roll.training.engines import deepspeed as deepspeed_engine
from roll.training.engines import torch as engine
from roll.training.partition import split_batch
from roll.training.worker import TrainerWorker
from roll.types import Sample

EVERY_TERM = {"estimator": "gae", "entropy_coef": 0.1, "kl_coef": 0.3}
RATE = 64.0


class Span(NamedTuple):
    """One turn of a sample, as the tests' plain formulas want it."""

    start: int
    logprobs: tuple
    advantage: float
    value_target: float


def spans_of(sample):
    turns = zip(sample.turn_starts, reply_lengths(sample), sample.value_targets, strict=True)
    return [
        Span(int(at), tuple(sample.logprobs[at : at + n]), float(sample.advantages[at]), float(v))
        for at, n, v in turns
    ]


def from_spans(group, ids, spans):
    mask, (logprobs, advantages) = np.zeros(len(ids), bool), np.zeros((2, len(ids)))
    for span in spans:
        reply = slice(span.start, span.start + len(span.logprobs))
        mask[reply], logprobs[reply], advantages[reply] = True, span.logprobs, span.advantage
    return Sample(
        group=group,
        ids=tuple(ids),
        loss_mask=mask,
        logprobs=logprobs,
        advantages=advantages,
        turn_starts=np.array([span.start for span in spans]),
        value_targets=np.array([span.value_target for span in spans]),
    )


def sample(ids, *spans, group=0):
    """Each span is (start, length, advantage)."""
    return from_spans(("env", group), ids, [Span(s, (0.0,) * n, a, a / 2) for s, n, a in spans])


class Trainer(TrainerWorker):
    """A rank that takes the whole batch and picks its own share, as the driver would for it."""

    def share_of(self, samples, plan=None):
        plan, ranks = plan or [list(range(len(samples)))], self._ranks
        uses_reference = bool(self._config.algo.kl_coef)
        shares = split_batch(samples, plan, ranks.count, self.shares_prefixes(), uses_reference)
        return shares[ranks.index]

    def update(self, samples, step, probe_prompts=()):
        plan = plan_minibatches(samples, self._config.algo, self._config.seed, step)
        return super().update(self.share_of(samples, plan), step, probe_prompts)

    def try_update(self, samples):
        return super().try_update(self.share_of(samples))

    def compare_logprobs(self, samples):
        return super().compare_logprobs(self.share_of(samples), samples)

    def values(self, prompts):
        ranks = self._ranks
        wanted = [(prompt, [len(prompt)]) for prompt in prompts]
        shares, numbers = split_prompts(wanted, ranks.count, self.shares_prefixes())
        batch = CriticBatch(prompts=shares[ranks.index], sequences=dict(enumerate(prompts)))
        values = [value for each in ranks.gather(self.critic.values(batch)) for value in each]
        return [values[number] for [number] in numbers]

    def microbatches(self, samples, indices):
        return self._packer.microbatches(self.share_of(samples), indices)


def branching_samples(seed):
    rng = random.Random(seed)
    sequences = [[rng.randrange(250) for _ in range(9)]]
    for _ in range(8):
        parent = rng.choice(sequences)
        tail = [rng.randrange(250) for _ in range(rng.randint(7, 9))]
        sequences.append(parent[: rng.randint(0, len(parent))] + tail)
    sequences += [sequences[1], sequences[2][:-1]]  # shared tokens with other advantages
    return [
        sample(ids, (1, 2, rng.gauss(0, 1)), (4, len(ids) - 4, rng.gauss(0, 1)), group=i % 3)
        for i, ids in enumerate(sequences)
    ]


def flat(parameters, part=lambda p: p.detach()):
    return torch.cat([part(parameter).flatten() for parameter in parameters])


def trained(policy):
    return [parameter for group in policy.trained_groups() for parameter in group]


def whole(trainer):
    """The trained parameters, gathered from their shards."""
    parameters = trained(trainer.policy)
    with trainer.engine.gathered(parameters):
        return flat(parameters).double().cpu()


def with_sgd(model_dir, rank=None, **sections):
    """A trainer whose step is its gradient times RATE. Adam would hide a wrong scale."""

    def make_optimizer(groups, _):
        groups = [{"params": group} for group in groups]
        generator = torch.Generator().manual_seed(1)
        for parameter in [p for group in groups for p in group["params"]]:
            # Off the reference, and the value head and LoRA's B off zero.
            noise = 0.02 * torch.randn(parameter.shape, generator=generator)
            # Rounded, so that float32 master weights and bfloat16 weights start from one point.
            dtype = getattr(torch, config.model.dtype)
            parameter.data.copy_((parameter.data.float() + noise.to(parameter.device)).to(dtype))
        return torch.optim.SGD(groups)

    rates = {"lr": RATE, "value_lr": RATE, "max_grad_norm": 1e9}
    config = decided(model_dir, **sections | {"trainer": rates | sections.get("trainer", {})})
    with (
        patch.object(engine, "make_optimizer", make_optimizer),
        patch.object(deepspeed_engine, "make_optimizer", make_optimizer),
    ):
        return Trainer(config, model_dir, rank or Rank())


def sgd_gradient(trainer, samples):
    """Comes after a trial, a skipped step and one of rate 0, which must leave nothing behind."""
    before = whole(trainer)
    assert trainer.try_update(branching_samples(4)) > 0
    poisoned = [*branching_samples(5), sample([5, 6], (1, 1, float("inf")))]
    assert trainer.update(poisoned, 1)["policy/skipped_updates"] == 1
    with patch("roll.training.worker.lr_factor", return_value=0.0):
        trainer.update(branching_samples(6), 1)
    if trainer.policy.value_head:
        trainer.values([each.ids[:-1] for each in samples])
    metrics = trainer.update(samples, 1)
    return (before - whole(trainer)) / RATE, metrics


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())
