"""Cross-validated ridge regressions, for warm-ups and logs. Tensors are (steps, columns)."""

import math

import torch
from torch import Tensor

from rl_training.spaces.units import CONSTANT

_FOLDS, _BLOCK = 4, 10  # neighbouring steps are alike, so they are held out together
_LIMIT = 5.0  # standard deviations
_LINEAR_PENALTY = 1e-3
_LEAST_VARIANCE = 1e-3  # along any axis of standardised columns, for whitening


def _spread(columns: Tensor) -> Tensor:
    """The deviation of each column, or infinity for one that does not vary."""
    spread = columns.std(0)
    return spread.where(spread > CONSTANT * columns.abs().amax(0), math.inf)


def standardized(columns: Tensor) -> Tensor:
    """One that does not vary becomes 0."""
    return ((columns - columns.mean(0)) / _spread(columns)).clamp(-_LIMIT, _LIMIT)


class Whitening:
    """To uncorrelated columns of unit size. A value's small distance from its setpoint then counts
    as much as the setpoint itself.
    """

    def __init__(self, columns: Tensor) -> None:
        columns = columns.double()
        self._mean, spread = columns.mean(0), _spread(columns)
        scaled = (columns - self._mean) / spread
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        self._matrix = axes * (variances + _LEAST_VARIANCE).rsqrt() @ axes.T / spread[:, None]

    def __call__(self, columns: Tensor) -> Tensor:
        return ((columns - self._mean) @ self._matrix).to(columns)


def nonlinear_terms(inputs: Tensor, count: int) -> Tensor:
    """Products of two inputs, and random Fourier features (Rahimi and Recht, 2007)."""
    rng, size = torch.Generator().manual_seed(0), inputs.shape[1]
    pairs = torch.triu_indices(size, size)
    first, second = pairs[:, torch.randperm(pairs.shape[1], generator=rng)[: count // 2]]
    lengths, phases = torch.rand(2, count - len(first), generator=rng, dtype=inputs.dtype)
    waves = torch.randn(size, len(lengths), generator=rng, dtype=inputs.dtype) / size**0.5
    angles = inputs @ (waves * (0.5 + 1.5 * lengths)) + 2 * math.pi * phases
    return torch.cat([inputs[:, first] * inputs[:, second], angles.cos()], dim=1)


def residuals(targets: Tensor, inputs: Tensor, terms: Tensor | None = None) -> Tensor:
    """Cross-validated errors of predicting each target, with the penalty that suits it best.

    A large penalty turns the nonlinear `terms` off, and leaves the linear fit.
    """
    linear = torch.cat([torch.ones_like(targets[:, :1]), inputs], dim=1)
    columns = linear if terms is None else torch.cat([linear, terms], dim=1)
    folds = [torch.arange(len(targets)) // _BLOCK % _FOLDS == fold for fold in range(_FOLDS)]
    grams = torch.stack([columns[fold].T @ columns[fold] for fold in folds])
    moments = torch.stack([columns[fold].T @ targets[fold] for fold in folds])
    best = targets - targets.mean(0)
    for penalty in (1e-5, _LINEAR_PENALTY, *(() if terms is None else (1e-1, 1e3))):
        penalties = torch.full_like(columns[0], penalty * len(targets))
        penalties[: linear.shape[1]] = min(penalty, _LINEAR_PENALTY) * len(targets)
        weights = torch.linalg.solve(
            grams.sum(0) - grams + penalties.diag(), moments.sum(0) - moments
        )
        errors = targets.clone()
        for fold, own in zip(folds, weights, strict=True):
            errors[fold] -= columns[fold] @ own
        best = errors.where(errors.square().sum(0) < best.square().sum(0), best)
    return best
