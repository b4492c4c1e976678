"""Runs the critic on one rank. The driver calls it as `rank.critic`, on every rank at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from roll.config.schema import Config
from roll.training.batch import Packer
from roll.training.critic_plan import CriticBatch
from roll.training.engines.base import Engine
from roll.training.least_squares import RidgeRegression, as_weights, predict
from roll.training.policy import Policy


@dataclass
class Critic:
    """A `joint` critic is the policy's value head, which the update trains.

    A `least_squares` critic is only a list of weights. The driver keeps those, and passes them in.
    """

    _config: Config
    _policy: Policy
    _engine: Engine
    _packer: Packer

    @torch.no_grad()
    def values(self, batch: CriticBatch, weights: Sequence[float] = ()) -> list[float]:
        """Returns the value of each of this rank's prompts."""
        values = torch.zeros(len(batch.prompts), dtype=torch.float64, device=self._packer.device)
        passes, trainer = self._packer.critic_passes(batch), self._config.trainer
        # The update can reuse this forward pass, but not under ZeRO, which tracks the order of
        # passes, and not with several ranks, which would have to agree on it.
        keep = len(passes) == 1 and trainer.workers == 1 and trainer.zero_stage == 0
        policy, fitted = self._policy, self._as_tensor(weights)
        for pack, ends in passes:
            method = policy.values_at if policy.value_head else policy.features_at
            output = self._engine.run(method, pack, [*ends.values()], keep)
            values[list(ends)] = output if policy.value_head else predict(fitted, output)
        return values.tolist()

    @torch.no_grad()
    def fit(
        self, batch: CriticBatch, weights: Sequence[float], targets: list[tuple[float, int]]
    ) -> list[float]:
        """Returns the weights of a `least_squares` critic, fitted to the prompts of all ranks.

        Args:
            targets: For each of this rank's prompts, its turns' mean value target and their number.
        """
        regression = RidgeRegression(fitted := self._as_tensor(weights))
        by_prompt = fitted.new_tensor(targets).view(-1, 2)
        for pack, ends in self._packer.critic_passes(batch):
            features = self._engine.run(self._policy.features_at, pack, [*ends.values()], False)
            regression.add(features, *by_prompt[list(ends)].T)
        return regression.solve(self._packer.ranks).tolist()

    def _as_tensor(self, weights: Sequence[float]) -> Tensor:
        width = self._policy.model.get_output_embeddings().in_features
        return as_weights(weights, width, self._packer.device)
