"""Trains on one or more ranks with DeepSpeed, at ZeRO stages 0 to 3."""

import logging
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from roll.config.schema import Config
from roll.errors import ConfigError
from roll.training.engines.base import (
    Masters,
    UnshardedMasters,
    clip_gradients,
    make_optimizer,
    move_optimizer_state,
    set_learning_rates,
    sums_of_squares,
)
from roll.training.engines.zero_state import ShardedMasters
from roll.training.policy import Policy
from roll.training.ranks import Ranks
from roll.utils.environment import environment, unless_set


def deepspeed_settings(config: Config) -> dict[str, Any]:
    """Returns DeepSpeed's config. `trainer.deepspeed` overrides everything but the ZeRO stage."""
    trainer, bfloat16 = config.trainer, config.model.dtype == "bfloat16"
    settings: dict[str, Any] = {
        # The number of microbatches varies, so `backward` marks the accumulation boundary itself.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": trainer.max_grad_norm if bfloat16 or trainer.zero_stage else 0,
        "bf16": {"enabled": bfloat16},
        # Use torch's fused AdamW, since DeepSpeed's own optimisers need a compiler.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    # Stage 0 can't accumulate gradients in float32, and stage 1 can't offload if it does.
    if bfloat16 and trainer.zero_stage in (2, 3):
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    zero = {**trainer.deepspeed.get("zero_optimization", {}), "stage": trainer.zero_stage}
    return settings | trainer.deepspeed | {"zero_optimization": zero}


class DeepSpeedEngine:
    """Trains the policy with DeepSpeed ZeRO. The methods are documented on `Engine` in base.py."""

    def __init__(self, policy: Policy, config: Config, device: torch.device, ranks: Ranks) -> None:
        self._config, self._device, self._ranks = config.trainer, device, ranks
        with ExitStack() as self._undo:
            self._undo.enter_context(environment(unless_set(ranks.environment_variables())))
            self._start(policy, config)
            self._undo = self._undo.pop_all()

    def _start(self, policy: Policy, config: Config) -> None:
        import deepspeed

        device, ranks = self._device, self._ranks
        if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
            raise ConfigError(
                f"DeepSpeed is already set up for {chosen} in this process, and the run is on "
                f"{device.type}. Set trainer.backend=torch, or cluster.remote_train=true."
            )
        # The shared-memory op takes minutes to compile, and only speeds up CPU ranks on one host.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
        logging.getLogger("DeepSpeed").addFilter(lambda line: "untested opt" not in str(line.msg))
        # DeepSpeed itself calls these deprecated functions.
        warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated")
        if not torch.distributed.is_initialized():
            self._undo.callback(_disconnect)
        ranks.connect(device)
        deepspeed.init_distributed()
        settings = deepspeed_settings(config)
        self._zero = deepspeed.zero
        self.optimizer = make_optimizer(policy.trained_groups(), config.trainer)
        try:
            # Shard first, or `initialize` would move the whole model to the GPU.
            if config.trainer.zero_stage == 3:
                self._zero.Init(module=policy, config_dict_or_path=settings)
                for buffer in policy.buffers():  # `zero.Init` doesn't move buffers
                    buffer.data = buffer.data.to(device)
            self._engine, *_ = deepspeed.initialize(
                model=policy, optimizer=self.optimizer, config=settings
            )
        except (ValueError, AssertionError) as error:
            raise ConfigError(f"DeepSpeed refuses its settings: {error}") from None
        # At stage 0 in float32 DeepSpeed neither reports the norm nor skips a bad gradient.
        self._optimizer_is_unwrapped = self._engine.optimizer is self.optimizer
        if config.trainer.zero_stage == 0:
            self.optimizer.state.clear()  # in bfloat16 DeepSpeed has taken a step of its own
        if ranks.count == 1 and config.trainer.zero_stage == 0:
            self._engine.enable_backward_allreduce = False  # with one rank it is a useless copy
        self._masters: UnshardedMasters | ShardedMasters = (
            ShardedMasters(self._engine, ranks)
            if config.trainer.zero_stage
            else UnshardedMasters(policy, self.optimizer, ranks.index, ranks.count)
        )

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        return self._engine(method, *args)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._ranks.count)  # DeepSpeed averages ranks; we need the sum
        if not last:
            self._engine.step()  # before the boundary, this only counts the microbatch

    def squared_norms(self, parameters: list[Any]) -> Tensor:
        if isinstance(self._masters, UnshardedMasters):
            return sums_of_squares([(p, p.grad) for p in parameters], self._device)
        shards = [self._masters.local_weight_and_gradient(parameter) for parameter in parameters]
        return self._ranks.sum(sums_of_squares(shards, self._device))

    def discard_gradient(self) -> float:
        """Takes a step with the optimiser disabled, since only a step clears ZeRO's gradients."""
        vars(self.optimizer)["step"] = lambda *_, **__: None
        try:
            return self.step(0)
        finally:
            del vars(self.optimizer)["step"]

    def step(self, lr_factor: float) -> float:
        set_learning_rates(self.optimizer, self._config, lr_factor)
        if not self._optimizer_is_unwrapped:
            self._engine.step()
            skipped = not self._engine.was_step_applied()
            return math.nan if skipped else float(self._engine.get_global_grad_norm())
        norm = clip_gradients([*self._engine.module.parameters()], self._config.max_grad_norm)
        if math.isfinite(norm):
            self._engine.step()
        self._engine.zero_grad()
        return norm

    def gathered(self, parameters: list[Any]) -> AbstractContextManager[Any]:
        return self._zero.GatheredParameters(parameters)

    @property
    def masters(self) -> Masters:
        return self._masters

    def offload(self) -> None:
        self._engine.empty_partition_cache()  # frees parameters that ZeRO-3 still has gathered
        if states := self._states_deepspeed_offloads():
            self._engine.offload_states(states)
        self._move_other_states(torch.device("cpu"))

    def onload(self) -> None:
        if self._states_deepspeed_offloads():
            self._engine.reload_states()
        self._move_other_states(self._device)

    def close(self) -> None:
        """Restores the environment and leaves the process group, in case this is the driver."""
        self._undo.close()

    def _states_deepspeed_offloads(self) -> list[str]:
        """Returns the names of the states that DeepSpeed's `offload_states` can move to the CPU.

        At stage 0 it moves nothing. At stage 3 it can't move the state of torch's optimiser.
        """
        if self._config.zero_stage == 0 or self._engine.zero_use_cpu_optimizer():
            return []
        gradients = ["lp_grads", "contiguous_grad_buffer"]
        if self._config.zero_stage == 3:
            return gradients
        return [*gradients, "hp_params", "optim_states"]

    def _move_other_states(self, device: torch.device) -> None:
        """Moves the master weights and Adam's state at stages 0 and 3, where DeepSpeed can't."""
        stage, wrapper = self._config.zero_stage, self._engine.optimizer
        if stage in (1, 2) or self._engine.zero_use_cpu_optimizer():
            return
        masters: Any = []
        if self._engine.bfloat16_enabled():
            masters = wrapper.fp32_partitioned_groups_flat if stage else chain(*wrapper.fp32_groups)
        move_optimizer_state(self.optimizer, masters, device)


def _disconnect() -> None:
    if torch.distributed.is_initialized():
        sys.modules["deepspeed.comm"].destroy_process_group()
        sys.modules["deepspeed.comm.comm"].cdb = None  # type: ignore[attr-defined]
