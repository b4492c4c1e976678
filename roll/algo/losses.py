"""Loss terms, one for each trained token. The trainer sums them over one denominator."""

import torch
from torch import Tensor


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss, and where the clip took effect."""
    ratio = torch.exp(logprobs - old_logprobs)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.where(clipped > free, clipped, free), clipped > free


def dual_clipped(losses: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """PPO leaves the ratio of a bad token unbounded above."""
    return torch.where(advantages < 0, torch.minimum(losses, -advantages * cap), losses)


def turn_level(logprobs: Tensor, old_logprobs: Tensor, turns: Tensor, lengths: Tensor) -> Tensor:
    """GSPO: log-probs that keep their gradients, but all have their turn's mean ratio to the old.

    `turns` numbers each token's turn, and `lengths` has each turn's number of tokens.
    """
    change = (logprobs - old_logprobs).detach()
    means = change.new_zeros(len(lengths)).index_add(0, turns, change) / lengths
    return logprobs - change + means[turns]


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight, so a clipped token still has a gradient."""
    ratio = torch.exp(logprobs.detach() - old_logprobs)
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * advantages * logprobs, weight != ratio


def importance_weight(old_logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for tokens that older weights drew."""
    return torch.exp(old_logprobs - sampled_logprobs).clamp(max=cap)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of the divergence from the reference: unbiased and never negative."""
    log_ratio = reference_logprobs - logprobs
    return torch.expm1(log_ratio) - log_ratio


def entropy(logprobs: Tensor) -> Tensor:
    """Takes [rows, vocabulary]. The clamp keeps an impossible token from giving 0 * inf."""
    return -logprobs.clamp(min=-1e4).mul_(logprobs.exp()).sum(-1)
