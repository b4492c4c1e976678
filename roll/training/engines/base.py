"""Defines the interface of a training engine, and helpers that both engines share.

A master weight is the float32 tensor that the optimiser updates for a parameter.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from roll.config.schema import TrainerConfig
from roll.training.policy import Policy

MOMENTS = ("exp_avg", "exp_avg_sq")


class Shard(NamedTuple):
    """One rank's part of a flattened parameter's state. The ranks' shards don't overlap."""

    start: int
    # Flat views of the master "weight" and, after Adam's first step, of MOMENTS; and Adam's "step".
    state: dict[str, Tensor]


class Masters(Protocol):
    """Gives checkpoints access to the master weights and Adam's state."""

    def shard(self, parameter: Tensor) -> Shard:
        """Returns this rank's shard, without copying it or waiting for another rank."""

    def create_moments(self, steps: dict[Tensor, float]) -> None:
        """Gives Adam zero moments and these step counts, by parameter, for a load to fill."""

    def spread_shards(self) -> None:
        """Updates the model after a load has filled the shards. Every rank must call this."""


class Engine(Protocol):
    """Runs the policy, accumulates gradients and steps the optimiser, with torch or DeepSpeed."""

    optimizer: torch.optim.Optimizer

    @property
    def masters(self) -> Masters: ...

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method of the policy. Every rank must make the same calls."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Accumulates the loss's gradient. `last` marks the last call before an optimiser step."""

    def squared_norms(self, parameters: list[Any]) -> Tensor:
        """Returns the squared norms of each parameter and of its gradient: [parameters, 2]."""

    def step(self, lr_factor: float) -> float:
        """Applies the gradient if it is finite, and returns its norm before clipping."""

    def discard_gradient(self) -> float:
        """Clears the accumulated gradient without applying it, and returns its norm."""

    def gathered(self, parameters: list[Any]) -> AbstractContextManager[Any]:
        """Returns a context in which these parameters are unsharded. Every rank must enter it."""

    def offload(self) -> None:
        """Moves the optimiser's state and master weights off the GPU. The model stays there."""

    def onload(self) -> None:
        """Undoes `offload`."""

    def close(self) -> None: ...


def make_optimizer(groups: Iterable[list[Any]], config: TrainerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        [{"params": group} for group in groups],
        lr=0,  # `set_learning_rates` sets it before each step
        betas=config.betas,
        weight_decay=config.weight_decay,
        fused=True,
    )


def clip_gradients(parameters: list[Any], max_norm: float) -> float:
    """Scales the gradients down if their norm is above `max_norm`, and returns that norm."""
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if norm > max_norm:  # unlike `clip_grad_norm_`, skip multiplying every gradient by 1
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return float(norm)


def set_learning_rates(
    optimizer: torch.optim.Optimizer, config: TrainerConfig, factor: float
) -> None:
    """Sets the model's and the value head's learning rates, times the schedule's `factor`."""
    for group, lr in zip(optimizer.param_groups, (config.lr, config.value_lr), strict=False):
        group["lr"] = lr * factor


def move_optimizer_state(
    optimizer: torch.optim.Optimizer, masters: Iterable[Tensor], device: torch.device
) -> None:
    """Moves the master weights and Adam's state to the device, in place."""
    for master in masters:
        master.data = master.data.to(device)
    for state in optimizer.state.values():
        state.update({name: tensor.to(device) for name, tensor in state.items()})


def sums_of_squares(pairs: list[tuple[Tensor | None, Tensor | None]], device: Any) -> Tensor:
    """Returns the squared norms of each (weight, gradient) pair: [pairs, 2]. None counts as 0."""
    zero = torch.zeros((), device=device)
    norms = [
        zero if each is None else torch.linalg.vector_norm(each, dtype=torch.float32).to(device)
        for each in chain(*pairs)
    ]
    return torch.stack(norms).double().square().view(-1, 2)


def new_adam_state(master: Tensor, step: float) -> dict[str, Tensor]:
    """Returns the state that fused Adam would create for the master weight, at this step."""
    moments = {key: torch.zeros_like(master) for key in MOMENTS}
    return {"step": torch.tensor(step, dtype=torch.float32, device=master.device), **moments}


class UnshardedMasters:
    """Implements `Masters` for an optimiser that has its whole state on every rank.

    Each rank still saves and loads only an equal part of each parameter.
    """

    def __init__(
        self, policy: Policy, optimizer: torch.optim.Optimizer, rank: int = 0, ranks: int = 1
    ) -> None:
        masters = (group["params"] for group in optimizer.param_groups)
        pairs = zip(chain(*policy.trained_groups()), chain(*masters), strict=True)
        self._master_of: dict[Tensor, Tensor] = dict(pairs)
        self._optimizer, self._rank, self._ranks = optimizer, rank, ranks

    def shard(self, parameter: Tensor) -> Shard:
        return self._shard_of(self._rank, self._master_of[parameter])

    def create_moments(self, steps: dict[Tensor, float]) -> None:
        for parameter, step in steps.items():
            master = self._master_of[parameter]
            self._optimizer.state[master] = new_adam_state(master, step)

    def spread_shards(self) -> None:
        for parameter, master in self._master_of.items():
            for rank in range(self._ranks) if self._ranks > 1 else []:
                for key, tensor in self._shard_of(rank, master).state.items():
                    if key != "step" and len(tensor):
                        dist.broadcast(tensor, rank)
            parameter.copy_(master)

    def _shard_of(self, rank: int, master: Tensor) -> Shard:
        start, stop = (master.numel() * each // self._ranks for each in (rank, rank + 1))
        whole = {"weight": master.detach(), **self._optimizer.state.get(master, {})}
        state = {key: t if key == "step" else t.view(-1)[start:stop] for key, t in whole.items()}
        return Shard(start, state)
