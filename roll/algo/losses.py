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


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of the divergence from the reference: unbiased and never negative."""
    log_ratio = reference_logprobs - logprobs
    return torch.expm1(log_ratio) - log_ratio


def entropy(logprobs: Tensor) -> Tensor:
    """Takes [rows, vocabulary]. The clamp keeps an impossible token from giving 0 * inf."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
