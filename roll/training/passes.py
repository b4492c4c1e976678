"""Runs a rank's forward and backward passes over a batch. The worker takes the optimiser steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roll.config.schema import Config
from roll.training.batch import Microbatch, Packer
from roll.training.engines.base import Engine
from roll.training.frozen import FrozenModel
from roll.training.objective import Objective
from roll.training.own_loss import LossFailed, OwnLoss
from roll.training.partition import Minibatch, RankBatch
from roll.training.policy import Policy
from roll.types import Metrics


@dataclass(kw_only=True)
class FixedLogprobs:
    """The log-probs that don't change during an update. Each is [trained tokens of the batch]."""

    old: Tensor  # the policy's, before the update
    reference: Tensor | None
    teacher: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Passes:
    """Computes log-probs and gradients. Every rank must make the same calls."""

    config: Config
    policy: Policy
    engine: Engine
    packer: Packer
    own_loss: OwnLoss | None
    load_reference: Callable[[], Any]  # loads the model as it was before training

    def fixed_logprobs(self, batch: RankBatch) -> FixedLogprobs:
        """Makes the forward passes that come before an update's first optimiser step."""
        old = self.logprobs(self.policy.logprobs, batch, batch.old_logprob_indices)
        reference, teacher = self._reference_logprobs(batch), None
        if self.policy.teacher:
            teacher = self.logprobs(self.policy.teacher.logprobs, batch, batch.own_indices)
        return FixedLogprobs(old=old, reference=reference, teacher=teacher)

    def backward(
        self, batch: RankBatch, minibatch: Minibatch, fixed: FixedLogprobs, is_first: bool
    ) -> Metrics:
        """Accumulates one optimiser step's gradient, and returns the terms of its loss.

        In the first minibatch the weights are still the old ones, so the forward passes also give
        that minibatch's old log-probs, which are stored in `fixed.old` for later epochs.
        """
        objective = Objective(
            config=self.config,
            tokens=minibatch.total_tokens,
            turns=minibatch.total_turns,
            samples=minibatch.total_samples,
            reference=fixed.reference,
            teacher=fixed.teacher,
            own_loss=self.own_loss,
        )
        microbatches = self.packer.microbatches(batch, minibatch.indices)
        current, rows, ranks = self.packer.zeros(batch), [], self.packer.ranks
        for microbatch in microbatches:
            numbers, pack = microbatch.token_numbers, microbatch.pack
            scores = self.engine.run(self.policy.score, microbatch)
            current[numbers] = scores.logprobs.detach()
            old = (current if is_first else fixed.old)[numbers]
            loss, terms = objective(microbatch, scores, old)
            self.engine.backward(loss, last=microbatch is microbatches[-1])
            terms["tokens/computed"] = loss.new_tensor(pack.size if pack.paths else 0)
            rows.append(torch.stack(list(terms.values())).detach())
        if self.own_loss:
            lacked_reference, error = self.own_loss.finish_minibatch()
            if lacked_reference or error:
                self.engine.discard_gradient()
            if error:
                raise LossFailed(error)
            if lacked_reference:  # happens once in a process, usually in the smoke test
                fixed.reference = self._reference_logprobs(batch)
                return self.backward(batch, minibatch, fixed, is_first)
        if is_first:
            fixed.old += ranks.sum(current)
        return dict(zip(terms, ranks.sum(torch.stack(rows).sum(0)).tolist(), strict=True))

    def supervised(self, batch: RankBatch) -> tuple[float, int]:
        """Returns the trained tokens' mean negative log-likelihood, and how many tokens were run.

        Accumulates the gradient of that loss, unless the caller has switched gradients off.
        """
        microbatches = self.packer.microbatches(batch, batch.own_indices)
        totals = torch.zeros(2, dtype=torch.float64, device=self.packer.device)
        for microbatch in microbatches:
            logprobs = self.engine.run(self.policy.logprobs, microbatch, 1.0)
            loss = -logprobs.sum() / batch.trained_tokens
            if torch.is_grad_enabled():
                self.engine.backward(loss, last=microbatch is microbatches[-1])
            totals[0] += loss.detach()
            totals[1] += microbatch.pack.size if microbatch.pack.paths else 0
        mean_loss, computed = self.packer.ranks.sum(totals).tolist()
        return mean_loss, int(computed)

    @torch.no_grad()
    def logprobs(
        self, method: Callable[[Microbatch], Tensor], batch: RankBatch, indices: Sequence[int]
    ) -> Tensor:
        """Returns a log-prob for each trained token of the whole batch, gathered from all ranks.

        A sample that is in no rank's `indices` gets zeros.
        """
        logprobs = self.packer.zeros(batch)
        for microbatch in self.packer.microbatches(batch, indices):
            logprobs[microbatch.token_numbers] = self.engine.run(method, microbatch)
        return self.packer.ranks.sum(logprobs)

    def sampled_logprobs(self, batch: RankBatch) -> Tensor:
        """Returns the sampler's log-prob for each trained token of the whole batch."""
        logprobs = np.zeros(batch.trained_tokens)
        for index in batch.own_indices:
            sample, numbers = batch.samples[index], batch.token_numbers[index]
            logprobs[numbers.start : numbers.stop] = sample.logprobs[sample.loss_mask]
        return self.packer.ranks.sum(torch.from_numpy(logprobs).to(self.packer.device))

    def _reference_logprobs(self, batch: RankBatch) -> Tensor | None:
        config, policy = self.config, self.policy
        if config.algo.kl_coef:
            return self.logprobs(policy.reference_logprobs, batch, batch.reference_indices)
        if not (self.own_loss and self.own_loss.reads_reference):
            return None
        if policy.reference is None and not config.model.lora:
            model = self.load_reference().to(self.packer.device)
            policy.reference = FrozenModel(model, config.rollout.temperature)
        return self.logprobs(policy.reference_logprobs, batch, batch.own_indices)
