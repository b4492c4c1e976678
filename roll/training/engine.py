"""Owns the gradients and the optimiser: the part of training that a backend replaces."""

import math

import torch
from torch import Tensor

from roll.config.schema import TrainerConfig
from roll.training.policy import Policy


class TorchEngine:
    def __init__(self, policy: Policy, config: TrainerConfig) -> None:
        self._policy, self._config = policy, config
        groups = [{"params": list(policy.model.parameters())}]
        if policy.value_head:
            groups.append({"params": list(policy.value_head.parameters())})
        self._optimizer = torch.optim.AdamW(
            groups, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rate_factor: float) -> float:
        """Applies the gradient if it is finite, and returns its norm before clipping."""
        config = self._config
        norm = float(
            torch.nn.utils.clip_grad_norm_(self._policy.parameters(), config.max_grad_norm)
        )
        if math.isfinite(norm):
            rates = (config.lr, config.value_lr)
            for group, rate in zip(self._optimizer.param_groups, rates, strict=False):
                group["lr"] = rate * rate_factor
            self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)  # new memory each step is 10% slower
        return norm
