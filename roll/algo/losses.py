"""Computes the per-token loss terms: the policy losses, distillation, KL penalty and entropy.

The `POLICY_LOSSES` have the signature of a user's loss, and their other arguments are named
after the keys of `algo`. Tensors are [tokens] unless a docstring says otherwise.
`roll.training.objective` weights and averages the terms.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


class NeedsReference(BaseException):
    """A loss read `ref_logprobs` before the trainer had computed them.

    The trainer computes them and starts the minibatch again. This is no Exception, so that an
    `except Exception` in the user's loss doesn't catch it.
    """


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The argument of a loss function: the trained tokens of one pack, in whole turns."""

    logprobs: Tensor  # under the current weights, with gradient
    old_logprobs: Tensor  # the trainer's, before this step's updates
    sampler_logprobs: Tensor  # as the sampler recorded them
    advantages: Tensor
    episode_rewards: Tensor  # the reward of the token's whole episode, not normalised
    turn: Tensor  # the index of the token's turn, from 0 in each pack
    entropy: Tensor  # of the policy's distribution at the token's position
    reference: Tensor | None = None  # read through `ref_logprobs`

    @property
    def ref_logprobs(self) -> Tensor:
        """The reference model's log-probs. They cost a forward pass, which is made on demand."""
        if self.reference is None:
            raise NeedsReference
        return self.reference

    def select(self, mask: Tensor) -> "Tokens":
        """Returns a copy that holds the tokens where `mask` is true."""
        return Tokens(**{k: v[mask] for k, v in vars(self).items() if v is not None})


def ppo(
    tokens: Tokens, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float | None = None
) -> Tensor:
    """Returns PPO's clipped loss. With `dual_clip`, the loss is at most -dual_clip * A where A < 0.

    For a negative advantage A, PPO's own clip lets the loss grow without limit with the ratio.
    """
    advantages = tokens.advantages
    losses, _ = ppo_loss(tokens.logprobs, tokens.old_logprobs, advantages, clip_low, clip_high)
    if not dual_clip:
        return losses
    return torch.where(advantages < 0, torch.minimum(losses, -advantages * dual_clip), losses)


def gspo(
    tokens: Tokens, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float | None = None
) -> Tensor:
    """Returns GSPO's loss, which is PPO's with one ratio for each turn."""
    return ppo(_with_turn_ratios(tokens), clip_low, clip_high, dual_clip)


def cispo(tokens: Tokens, clip_low: float = 0.2, clip_high: float = 0.2) -> Tensor:
    """Returns CISPO's loss -clip(ratio) * A * log-prob.

    The clipped ratio is only a constant weight, so unlike in PPO a clipped token has a gradient.
    """
    ratio = torch.exp(tokens.logprobs.detach() - tokens.old_logprobs)
    return -ratio.clamp(1 - clip_low, 1 + clip_high) * tokens.advantages * tokens.logprobs


def reinforce(tokens: Tokens) -> Tensor:
    """Returns the plain policy gradient's loss -A * log-prob, which has no ratio."""
    return -tokens.advantages * tokens.logprobs


def topr(tokens: Tokens) -> Tensor:
    """Returns TOPR's loss (tapered off-policy REINFORCE, arXiv:2503.14286).

    An episode with a positive reward gets the plain policy gradient. The others are weighted by
    min(ratio, 1), so a token that has already become unlikely is pushed down no further.
    """
    tapered = cispo(tokens, clip_low=1, clip_high=0)
    return torch.where(tokens.episode_rewards > 0, reinforce(tokens), tapered)


POLICY_LOSSES: dict[str, Callable[..., Tensor]] = {
    loss.__name__: loss for loss in (ppo, gspo, cispo, reinforce, topr)
}


@torch.no_grad()
def was_clipped(tokens: Tokens, loss: str, clip_low: float, clip_high: float) -> Tensor:
    """Returns where the built-in loss called `loss` clips the ratio."""
    if loss in ("ppo", "gspo"):
        logprobs = (_with_turn_ratios(tokens) if loss == "gspo" else tokens).logprobs
        return ppo_loss(logprobs, tokens.old_logprobs, tokens.advantages, clip_low, clip_high)[1]
    ratio = torch.exp(tokens.logprobs - tokens.old_logprobs)
    if loss == "cispo":
        return ratio.clamp(1 - clip_low, 1 + clip_high) != ratio
    if loss == "topr":
        return (ratio > 1) & (tokens.episode_rewards <= 0)
    return torch.zeros_like(ratio, dtype=torch.bool)


def ppo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped loss -min(ratio * A, clip(ratio) * A), and where the clip applied."""
    ratio = torch.exp(logprobs - old_logprobs)
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped


def _with_turn_ratios(tokens: Tokens) -> Tokens:
    """Changes `logprobs` so that each token's ratio is the geometric mean of its turn's ratios.

    That is GSPO's sequence-level ratio. The gradient still flows through the token's own log-prob.
    """
    log_ratios, turn = (tokens.logprobs - tokens.old_logprobs).detach(), tokens.turn
    turn_means = _turn_sums(log_ratios, turn) / turn.bincount()[turn]
    return replace(tokens, logprobs=tokens.logprobs - log_ratios + turn_means)


def with_one_ratio_per_turn(tokens: Tokens) -> Tokens:
    """Gives the same ratios as `_with_turn_ratios`, but by changing `old_logprobs`.

    A loss that also uses the log-prob itself, such as CISPO, then keeps its value.
    """
    shift = (_with_turn_ratios(tokens).logprobs - tokens.logprobs).detach()
    return replace(tokens, old_logprobs=tokens.old_logprobs - shift)


def _turn_sums(values: Tensor, turn: Tensor) -> Tensor:
    """Returns, for each token, the sum of `values` over the token's turn."""
    return values.new_zeros(len(turn.bincount())).index_add(0, turn, values)[turn]


def importance_weight(tokens: Tokens, cap: float, by_turn: bool) -> Tensor:
    """Returns the truncated importance weight min(p_old / p_sampler, cap).

    It corrects for a sampler whose weights are older, or whose arithmetic differs. With `by_turn`,
    the probabilities are those of the whole reply.
    """
    log_ratios = tokens.old_logprobs - tokens.sampler_logprobs
    return torch.exp(_turn_sums(log_ratios, tokens.turn) if by_turn else log_ratios).clamp(max=cap)


def distillation_loss(tokens: Tokens, teacher_logprobs: Tensor) -> Tensor:
    """Returns a loss whose gradient estimates that of KL(policy || teacher) at each position.

    It is the policy gradient with log p_teacher - log p as the token's advantage. The ratio keeps
    the estimate unbiased in a step's later minibatches and epochs.
    """
    ratio = torch.exp(tokens.logprobs - tokens.old_logprobs)
    return ratio * (tokens.logprobs.detach() - teacher_logprobs)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Returns the k3 estimate of KL(policy || reference), which is unbiased and never negative."""
    log_ratio = reference_logprobs - logprobs
    return torch.expm1(log_ratio) - log_ratio
