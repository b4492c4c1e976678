"""A pack's part of the loss. The denominators are those of the whole optimiser step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from roll.algo.losses import (
    cispo_loss,
    clipped_loss,
    dual_clipped,
    importance_weight,
    kl_penalty,
    turn_level,
)
from roll.config.schema import Config
from roll.training.batch import Microbatch
from roll.training.policy import Scores


@dataclass(frozen=True, kw_only=True)
class Objective:
    config: Config
    tokens: int
    turns: int
    samples: int
    reference: Tensor | None  # log-probs, for every trained token of the batch

    def __call__(
        self, part: Microbatch, scores: Scores, old: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its terms for the metrics."""
        algo, (logprobs, entropies, values) = self.config.algo, scores
        losses, clipped = self._policy_losses(part, logprobs, old)
        terms = {
            "policy/loss": losses.sum(),
            "policy/entropy": entropies.sum() / self.tokens,
            "policy/clip_fraction": clipped.double().sum() / self.tokens,
            "policy/approx_kl": kl_penalty(old, logprobs).sum() / self.tokens,
        }
        loss, denominators = terms["policy/loss"], self._denominators(part)
        if algo.entropy_coef:
            loss = loss - algo.entropy_coef * (entropies / denominators).sum()
        if self.reference is not None:
            divergence = kl_penalty(logprobs, self.reference[part.index])
            terms["policy/kl"] = divergence.sum() / self.tokens
            loss = loss + algo.kl_coef * (divergence / denominators).sum()
        if values is not None:
            terms["critic/loss"] = (values - part.value_targets).square().sum() / self.turns
            loss = loss + algo.value_coef * terms["critic/loss"]
        return loss, terms

    def _denominators(self, part: Microbatch) -> Tensor | int:
        if self.config.algo.average == "samples":
            return part.sample_lengths * self.samples
        return self.tokens if self.config.algo.average == "tokens" else self.samples

    def _policy_losses(
        self, part: Microbatch, logprobs: Tensor, old: Tensor
    ) -> tuple[Tensor, Tensor]:
        algo, denominators = self.config.algo, self._denominators(part)
        if algo.loss == "gspo":  # each turn counts once, whatever its length
            turns = torch.repeat_interleave(part.lengths)
            logprobs = turn_level(logprobs, old, turns, part.lengths)
            denominators = part.lengths[turns] * self.turns
        rule = cispo_loss if algo.loss == "cispo" else clipped_loss
        losses, clipped = rule(logprobs, old, part.advantages, algo.clip_low, algo.clip_high)
        if algo.dual_clip and algo.loss != "cispo":
            losses = dual_clipped(losses, part.advantages, algo.dual_clip)
        if self.config.rollout.lag:
            losses = losses * importance_weight(old, part.sampled_logprobs, algo.importance_cap)
        return losses / denominators, clipped
