"""Defines the policy: the trained model, GAE's value head, the reference model and the teacher."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from roll.config.schema import Config
from roll.model.forward import hidden_states
from roll.model.loading import vision_modules
from roll.model.packing import Pack
from roll.model.plain_pass import plain_logprobs
from roll.training.batch import Microbatch
from roll.training.frozen import FrozenModel
from roll.training.head import Head
from roll.training.tied_embeddings import share_gradient
from roll.types import Ids


class Scores(NamedTuple):
    logprobs: Tensor  # [tokens]
    entropies: Tensor  # [tokens]
    values: Tensor | None  # [turns]


class Policy(nn.Module):
    """Computes log-probs, entropies and values for packed samples.

    Per-token outputs are float64, so that the gradients of thousands of samples add up accurately
    on a token that they share. Outputs are selected with `index_select`, whose backward pass adds
    in a fixed order. With `tensor[index]` the order varies, and runs wouldn't be reproducible.
    """

    def __init__(self, model: Any, config: Config, adapter: Any, teacher: Any = None) -> None:
        super().__init__()
        self.model, self._adapter = model, adapter
        algo, self._temperature = config.algo, config.rollout.temperature
        self.head = Head(model, self._temperature)
        self._cached_pass: tuple[Pack, Tensor] | None = None  # a pack and its hidden states
        self.value_head = None
        if algo.used_critic == "joint":
            width = model.get_output_embeddings().in_features
            self.value_head = nn.Linear(width, 1, dtype=model.dtype)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        # The frozen models are submodules, so that ZeRO-3 shards them too. With LoRA the reference
        # model is the policy with its adapter disabled. A user's loss may never read the reference
        # model, so `Passes` loads that model on demand, unless ZeRO-3 has to shard it now.
        self.reference: FrozenModel | None = None
        if not adapter and (algo.kl_coef or (algo.has_own_loss and config.trainer.zero_stage == 3)):
            self.reference = FrozenModel(copy.deepcopy(model), self._temperature)
        self.teacher = None if teacher is None else FrozenModel(teacher, self._temperature)
        if config.device == "cpu" and config.trainer.zero_stage == 0:
            share_gradient(model)
        # The vision tower always uses gradient checkpointing: `pack_tokens` limits an image's
        # tokens, but the tower runs on many more patches than that.
        for module in [model] if config.trainer.gradient_checkpointing else vision_modules(model):
            # transformers' own checkpointing works only in training mode, which turns dropout on.
            for layer in module.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls one of the methods below. DeepSpeed hooks `forward`, so calls must pass here."""
        return method(*args)

    def trained_groups(self) -> list[list[nn.Parameter]]:
        """Returns the optimiser's parameter groups: the model's, and any value head's."""
        modules = [self.model, self.value_head] if self.value_head else [self.model]
        return [[p for p in module.parameters() if p.requires_grad] for module in modules]

    def score(self, microbatch: Microbatch) -> Scores:
        """Runs the forward pass for training, or reuses the pass that `values_at` cached."""
        cached, self._cached_pass = self._cached_pass, None  # used once: the weights may change
        if cached and not cached[0].same_input(microbatch.pack):
            cached = None  # frees the cached autograd graph before a new graph is built
        hidden = cached[1] if cached else hidden_states(self.model, microbatch.pack)
        values = self._values(hidden, microbatch.value_positions) if self.value_head else None
        logprobs, entropies = self.head(hidden, microbatch.positions, microbatch.tokens)
        return Scores(logprobs, entropies, values)

    def logprobs(self, microbatch: Microbatch, temperature: float | None = None) -> Tensor:
        """Returns each trained token's log-prob: [tokens]. The default temperature is the run's."""
        hidden, tokens = hidden_states(self.model, microbatch.pack), microbatch.tokens
        return self.head(hidden, microbatch.positions, tokens, temperature, with_entropy=False)[0]

    def reference_logprobs(self, microbatch: Microbatch) -> Tensor:
        """Returns the reference model's log-prob for each trained token: [tokens]."""
        if self._adapter:
            with self._adapter.disabled():
                return self.logprobs(microbatch)
        assert self.reference is not None
        return self.reference.logprobs(microbatch)

    def values_at(self, pack: Pack, positions: list[int], keep: bool) -> Tensor:
        """Returns the value head's output at these positions in the pack: [positions].

        With `keep`, caches the forward pass, which the next `score` reuses if it has the same pack.
        """
        hidden = self._critic_pass(pack, keep)
        return self._values(hidden, torch.tensor(positions, dtype=torch.long, device=hidden.device))

    def features_at(self, pack: Pack, positions: list[int], keep: bool) -> Tensor:
        """Like `values_at`, but returns what a value head would read: [positions, hidden]."""
        hidden = self._critic_pass(pack, keep)[positions].float()
        return rms_norm(hidden, hidden.shape[-1:])

    def logprobs_and_values_at(self, pack: Pack, positions: list[int]) -> tuple[Tensor, Tensor]:
        """Returns next-token log-probs, [positions, vocabulary], and values, [positions].

        The values are empty if there is no critic.
        """
        hidden = hidden_states(self.model, pack)
        chosen = torch.tensor(positions, device=hidden.device)
        values = self._values(hidden, chosen) if self.value_head else hidden.new_empty(0)
        return self.head(hidden, chosen), values

    def plain_logprobs(self, ids: Ids, positions: list[int]) -> Tensor:
        return plain_logprobs(self.model, ids, positions, self._temperature)

    def _critic_pass(self, pack: Pack, keep: bool) -> Tensor:
        self._cached_pass = None
        with torch.set_grad_enabled(keep):
            hidden = hidden_states(self.model, pack)
        self._cached_pass = (pack, hidden) if keep else None
        return hidden

    def _values(self, hidden: Tensor, positions: Tensor) -> Tensor:
        assert self.value_head is not None
        distinct, rows = positions.unique(return_inverse=True)
        values = self.value_head(rms_norm(hidden.index_select(0, distinct), hidden.shape[-1:]))
        return values.flatten().double().index_select(0, rows)
