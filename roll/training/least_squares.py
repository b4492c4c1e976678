"""Fits the critic of `algo.critic: least_squares`: a linear function of the policy's hidden state.

The hidden states at the ends of prompts are nearly equal, so gradient descent on a value head
learns their mean long before their differences. Least squares solves for all directions at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roll.training.ranks import Ranks

# The ridge penalty towards the previous weights is this many times the features' total variance.
PRIOR_TURNS = 4.0
_MIN_PENALTY = 1e-6  # keeps the system solvable if all prompts are equal


def as_weights(stored: Sequence[float], width: int, device: torch.device) -> Tensor:
    """Returns [width + 1] weights, of which the last is the bias. An unfitted critic gives 0."""
    return torch.tensor(stored or [0.0] * (width + 1), dtype=torch.float64, device=device)


def predict(weights: Tensor, features: Tensor) -> Tensor:
    """Returns values: [prompts, width] -> [prompts]."""
    return features.double() @ weights[:-1] + weights[-1]


class RidgeRegression:
    """Collects prompts, then moves `weights` to the fit of their targets."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        # The sum over turns of x.T @ [x, target], where x is a prompt's features followed by a 1.
        self._sums = weights.new_zeros(len(weights), len(weights) + 1)

    def add(self, features: Tensor, mean_targets: Tensor, turn_counts: Tensor) -> None:
        """Adds distinct prompts: [prompts, width], [prompts] and [prompts]."""
        rows = torch.column_stack([features.double(), torch.ones_like(mean_targets), mean_targets])
        self._sums.addmm_(rows[:, :-1].T * turn_counts, rows)

    def solve(self, ranks: Ranks) -> Tensor:
        """Returns the new weights, or the old ones for non-finite data. All ranks must call it."""
        sums, width = ranks.sum(self._sums), len(self._weights) - 1
        turns = sums[width, width]
        if not turns or not sums.isfinite().all():
            return self._weights
        means = sums[width] / turns
        # Centring takes the bias out of the system, so that the penalty doesn't apply to it.
        centred = sums[:width] - turns * means[:width, None] * means
        scatter, with_targets = centred[:, :width], centred[:, -1]
        # An update moves the hidden states, so keep the old weights only as far as they still help.
        old = self._weights[:-1]
        old = old * (old @ with_targets / (old @ scatter @ old + _MIN_PENALTY)).clamp(0, 1)
        with_errors = with_targets - scatter @ old
        scatter.diagonal().add_(PRIOR_TURNS * scatter.trace() / turns + _MIN_PENALTY)
        new = old + torch.linalg.solve(scatter, with_errors)
        return torch.cat([new, (means[-1] - means[:width] @ new)[None]])
