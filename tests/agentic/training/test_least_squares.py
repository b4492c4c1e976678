"""Checks the least-squares critic's regression against a plain solution."""

import torch

from roll.cluster.rendezvous import Rank
from roll.training.least_squares import PRIOR_TURNS, RidgeRegression, predict
from roll.training.ranks import Ranks


def fit(weights, features, targets, counts):
    regression = RidgeRegression(weights)
    for part in torch.arange(len(features)).split(7):
        regression.add(features[part], targets[part], counts[part])
    return regression.solve(Ranks(Rank(), 1))


def problem():
    """Like hidden states, the features are mostly their common mean."""
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.randn(20, 6, generator=generator).double().split([5, 1], dim=1)
    return 10 + 0.01 * features, targets[:, 0], torch.arange(20).double() % 3


def test_the_first_fit_is_ridge_regression_over_the_turns():
    features, targets, counts = problem()
    x, y = (each.repeat_interleave(counts.long(), 0) for each in (features, targets))
    centred = x - x.mean(0)
    penalty = PRIOR_TURNS * centred.square().sum(1).mean() * torch.eye(5)
    expected = centred @ torch.linalg.solve(centred.T @ centred + penalty, centred.T @ y) + y.mean()
    got = predict(fit(torch.zeros(6).double(), features, targets, counts), x)
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def test_old_weights_that_no_longer_help_leave_no_trace():
    features, targets, counts = problem()
    old = fit(torch.zeros(6).double(), features, targets, counts)
    assert not fit(old, features, torch.zeros(20).double(), counts).any()


def test_features_that_are_not_finite_keep_the_old_weights():
    features, targets, counts = problem()
    features[1, 1] = torch.nan
    assert fit(torch.ones(6).double(), features, targets, counts).tolist() == [1] * 6
