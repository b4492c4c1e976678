"""Trains in a single process with plain PyTorch."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from roll.config.schema import TrainerConfig
from roll.training.engines.base import (
    Masters,
    UnshardedMasters,
    clip_gradients,
    make_optimizer,
    move_optimizer_state,
    set_learning_rates,
    sums_of_squares,
)
from roll.training.policy import Policy


class TorchEngine(UnshardedMasters):
    """Implements `Engine` for one rank. Each bfloat16 parameter gets a float32 master weight."""

    def __init__(self, policy: Policy, config: TrainerConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        groups = policy.to(device).trained_groups()
        self._float32_copies = {
            p: p.detach().float() for group in groups for p in group if p.dtype != torch.float32
        }
        masters = [[self._float32_copies.get(p, p) for p in group] for group in groups]
        self._masters = [master for group in masters for master in group]
        self.optimizer = make_optimizer(masters, config)
        super().__init__(policy, self.optimizer)

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        return method(*args)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        for parameter, master in self._float32_copies.items():
            if (gradient := parameter.grad) is not None:
                master.grad = (
                    gradient.float() if master.grad is None else master.grad.add_(gradient)
                )
                parameter.grad = None

    def squared_norms(self, parameters: list[Any]) -> Tensor:
        return sums_of_squares(
            [(self._master_of[p], self._master_of[p].grad) for p in parameters], self._device
        )

    def discard_gradient(self) -> float:
        norm = clip_gradients(self._masters, self._config.max_grad_norm)
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def step(self, lr_factor: float) -> float:
        norm = clip_gradients(self._masters, self._config.max_grad_norm)
        if math.isfinite(norm):
            set_learning_rates(self.optimizer, self._config, lr_factor)
            self.optimizer.step()
            for parameter, master in self._float32_copies.items():
                parameter.copy_(master)
        self.optimizer.zero_grad()
        return norm

    def gathered(self, parameters: list[Any]) -> AbstractContextManager[Any]:
        return nullcontext()

    @property
    def masters(self) -> Masters:
        return self

    def offload(self) -> None:
        move_optimizer_state(self.optimizer, self._float32_copies.values(), torch.device("cpu"))

    def onload(self) -> None:
        move_optimizer_state(self.optimizer, self._float32_copies.values(), self._device)

    def close(self) -> None:
        """Does nothing, since this engine changes no process-wide state."""
