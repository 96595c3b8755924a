"""Prediction intervals from the quantiles of held-out residuals: cross-conformal prediction."""

import math
import numbers
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .duplicates import find_first_copies
from .fit_strategy import fit_with_retries
from .problem import Problem
from .splits import CrossValidation, Splits, pad_splits, read_splits, split_shuffled

_FOLD_COUNT = 10
"""Each default fold trains on 90% of the rows, so its errors are close to the full model's."""

_MIN_RESIDUAL_COUNT = 2500
"""Default folds are fitted until they give this many residuals, or all rows have one. The coverage
of a 90% interval then has a standard error of 0.6%."""

_MIN_REPLICATED_FRACTION = 0.5
"""If this fraction of the distinct rows share their X with another, equal rows are coincidences."""


def check_coverage(coverage: float) -> float:
    if not isinstance(coverage, numbers.Real) or not 0 < coverage < 1:
        raise ValueError(f"coverage must be strictly between 0 and 1, but is {coverage!r}.")
    return float(coverage)


def _compute_spread(predictions: np.ndarray, are_counts: bool) -> np.ndarray | float:
    return np.sqrt(predictions) if are_counts else 1.0


class CalibrationData(NamedTuple):
    """Training rows in standard units, and their splits; None for the default folds."""

    X: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n ..."]
    weights: Float[np.ndarray, " n"]
    cv: CrossValidation | None


class Calibration(NamedTuple):
    """Held-out residuals, in ascending order for each output, and the weight of each."""

    residuals: Float[np.ndarray, "k t"]
    weights: Float[np.ndarray, "k t"]

    @classmethod
    def from_residuals(
        cls, residuals: Float[np.ndarray, "k ..."], weights: Float[np.ndarray, " k"]
    ) -> "Calibration":
        residuals = residuals.reshape(len(residuals), math.prod(residuals.shape[1:]))
        residuals, weights = residuals[weights > 0], weights[weights > 0]
        return cls(np.sort(residuals, 0), weights[np.argsort(residuals, 0)])

    @classmethod
    def from_predictions(
        cls, y: np.ndarray, predictions: np.ndarray, weights: np.ndarray, are_counts: bool
    ) -> "Calibration":
        """From held-out predictions. The residuals of counts are Pearson's."""
        spread = _compute_spread(predictions, are_counts)
        return cls.from_residuals((y - predictions) / spread, weights)

    def compute_bounds(self, coverage: float) -> tuple[Float[np.ndarray, " t"], ...]:
        """Equal-tailed bounds on a new residual; infinite if there are too few to support them."""
        if not len(self.weights):
            return tuple(np.full(self.residuals.shape[1], bound) for bound in (-np.inf, np.inf))
        # The new row has the weight that a draw in proportion to the weights has on average.
        total = self.weights[:, 0].sum()
        threshold = (1 + coverage) / 2 * (total + np.square(self.weights[:, 0]).sum() / total)

        def compute_upper_bound(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
            cumulative = weights.cumsum(0)
            is_enough = (cumulative >= threshold) | np.isclose(cumulative, threshold, 1e-12, 0)
            return np.where(is_enough, residuals, np.inf).min(0)

        lower = -compute_upper_bound(-self.residuals[::-1], self.weights[::-1])
        return lower, compute_upper_bound(self.residuals, self.weights)

    def compute_interval(
        self, predictions: Float[np.ndarray, "..."], coverage: float, are_counts: bool
    ) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
        """Bounds on y, whose outputs are on the last axis if there are several."""
        spread = _compute_spread(predictions, are_counts)
        lower, upper = (
            (predictions + spread * bound.squeeze()).astype(predictions.dtype)
            for bound in self.compute_bounds(check_coverage(coverage))
        )
        return np.maximum(lower, 0) if are_counts else lower, upper


def create_default_splits(row_count: int, residual_count: int = _MIN_RESIDUAL_COUNT) -> Splits:
    """As many of the shuffled folds as hold `residual_count` test rows."""
    if row_count < 2:
        return []
    splits = split_shuffled(_FOLD_COUNT, np.ones(row_count, bool))
    return splits[: -(-residual_count * _FOLD_COUNT // row_count)]


def _get_weights(problem: Problem) -> Float[np.ndarray, " n"]:
    return np.asarray(problem.rows.get("weights", np.ones(len(problem))), np.float64)


def _list_observations(
    original: Problem, merged: Problem
) -> tuple[Int[np.ndarray, " k"], Float[np.ndarray, " k"]]:
    """The row in `merged` and the weight of each independent observation.

    Copies of a row are one observation. But where the same X usually has several targets, as with
    counts at a few design points, equal rows are independent, and each keeps its own weight.
    """
    count, weights = len(merged), _get_weights(original)
    flatten = lambda problem, name: np.asarray(problem.rows[name]).reshape(len(problem), -1)
    first_points = find_first_copies(flatten(merged, "X"), np.ones(count, bool))
    is_replicated = np.bincount(first_points)[first_points] > 1
    if count == np.count_nonzero(weights) or is_replicated.mean() < _MIN_REPLICATED_FRACTION:
        return np.arange(count), _get_weights(merged)
    table = np.hstack([flatten(original, name) for name in ("X", "y")])
    first_rows = find_first_copies(table, weights > 0)[weights > 0]
    return np.unique(first_rows, return_inverse=True)[1], weights[weights > 0]


def predict_held_out(problem: Problem, cv: CrossValidation | None) -> tuple[np.ndarray, ...]:
    """The target, the prediction from the training rows, and the weight of each test row."""
    if cv is None:
        original, problem = problem, problem.merge_duplicates()
        observed_rows, weights = _list_observations(original, problem)
        splits = create_default_splits(len(problem))
    else:
        observed_rows, weights = np.arange(len(problem)), _get_weights(problem)
        splits = read_splits(cv, len(problem), problem.rows["y"])
    X, y = problem.rows["X"], np.asarray(problem.rows["y"])
    if not splits:
        return y[:0], y[:0], np.zeros(0)
    folds, results = pad_splits(splits), []
    for index, (_, test) in enumerate(splits):
        mask = None if folds.train_mask is None else folds.train_mask[index]
        fit = fit_with_retries(problem.take_rows(folds.train[index], mask))
        values = np.asarray(fit(X[folds.test[index]]))[: len(test)]
        predictions = np.zeros((len(y), *values.shape[1:]), values.dtype)
        predictions[test] = values
        is_held_out = np.isin(observed_rows, test)
        rows = observed_rows[is_held_out]
        results.append((y[rows], predictions[rows], weights[is_held_out]))
    return tuple(map(np.concatenate, zip(*results, strict=True)))
