"""Held-out estimates for a selection: nested cross-validation, intervals and stability."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from .._tuning.conformal import Calibration, create_default_splits
from .._tuning.dataset import Dataset
from .._tuning.scaling import Scaler
from .._tuning.splits import Indices, Splits, split_groups
from . import families
from .extension import fit_extension
from .procedure import Design, Procedure, ProgressCallback
from .progress import create_progress_bar
from .refit import Refit
from .table import drop_copies

_FOLD_COUNT, _MAX_FOLD_COUNT = 5, 10
"""The default folds, and the most of the caller's splits that are used as they are."""

_MIN_TEST_ROWS = 1000
"""Default folds are fitted until they hold this many test rows. The coverage of a 90% interval
then has a standard error of 1%."""


def _limit_splits(splits: Splits) -> Splits:
    """Few enough splits to refit on. Disjoint test sets are merged, so that all rows count."""
    if len(splits) <= _MAX_FOLD_COUNT:
        return splits
    held_out = np.concatenate([test for _, test in splits])
    if len(np.unique(held_out)) < len(held_out):
        return splits[:_MAX_FOLD_COUNT]
    merged: Splits = []
    for indices in np.array_split(np.arange(len(splits)), _MAX_FOLD_COUNT):
        trains, tests = zip(*(splits[index] for index in indices), strict=True)
        rows, counts = np.unique(np.concatenate(trains), return_counts=True)
        merged.append((rows[counts >= len(trains)], np.concatenate(tests)))
    return merged


def _restrict_splits(splits: Splits, data: Dataset) -> Splits:
    """The splits without the rows of zero weight."""
    used = np.flatnonzero(data.weights)

    def restrict(indices: Indices) -> Int[np.ndarray, " _"]:
        rows = np.asarray(indices)
        is_used = np.isin(rows, used)
        return rows[is_used]

    restricted = [(restrict(train), restrict(test)) for train, test in splits]
    return [(train, test) for train, test in restricted if len(train) and len(test)]


def _keep_rows(data: Dataset, rows: Indices) -> Dataset:
    return data._replace(weights=data.weights * np.isin(np.arange(len(data.X)), rows))


def calibrate(design: Design, refit: Refit, data: Dataset, splits: Splits | None) -> Calibration:
    """The residuals of the model with its columns and hyperparameters fixed."""
    if splits is None:
        splits = create_default_splits(len(refit.rows.X), _MIN_TEST_ROWS)
    else:
        refit = dataclasses.replace(refit, rows=design.standardise(data))
        splits = _restrict_splits(_limit_splits(splits), data)
    tested = refit.rows.take(np.concatenate([np.zeros(0, int), *(test for _, test in splits)]))
    y, predictions = (
        np.asarray(design.outputs.invert(array))
        for array in (tested.Y, refit.predict_held_out(splits))
    )
    return Calibration.from_predictions(y, predictions, tested.weights, refit.family == "poisson")


def _create_folds(data: Dataset) -> Splits:
    """Shuffled folds in which copies of a row stay together."""
    used = np.flatnonzero(data.weights)
    has_copies = len(drop_copies(data).X) < len(used)
    labels = data.find_first_copies()[used] if has_copies else used
    if len(np.unique(labels)) < 2:
        return []
    splits = split_groups(_FOLD_COUNT, labels)[: -(-_MIN_TEST_ROWS * _FOLD_COUNT // len(used))]
    return [(used[train], used[test]) for train, test in splits]


def cross_validate(
    procedure: Procedure, data: Dataset, splits: Splits | None, progress: bool | None
) -> tuple[float, float]:
    """The fraction of held-out deviance that the procedure explains, and that of the baseline.

    Each fold repeats the selection. Refitting the columns that all rows chose would be optimistic.
    """
    folds = _create_folds(data) if splits is None else _restrict_splits(_limit_splits(splits), data)
    spread = Scaler.from_moments(data.y, data.weights, scale=procedure.family == "gaussian").scale
    totals, is_x64 = np.zeros(3), procedure.dtype == np.float64 or jax.enable_x64.value
    with create_progress_bar("cv_score", progress) as progress_bar, jax.enable_x64(is_x64):
        for train, test in folds:
            training = _keep_rows(data, train)
            inner_splits = _restrict_splits(folds, training) if splits else None
            decision = procedure.decide(training, inner_splits, progress_bar.update)
            selected = procedure.fit_selected(training, decision.get_columns(decision.groups))
            fits = (
                fit_extension(procedure, training, *selected, splits) or selected,
                procedure.fit_linear(training),
                procedure.fit_selected(training, []),
            )
            for index, (design, refit) in enumerate(fits):
                X, Y, weights = design.standardise(data).take(test)
                # All folds are scored in the same units of y.
                scale = design.outputs.scale / spread
                deviances = families.compute_deviance(
                    refit.family, scale * Y, scale * refit.predict(X)
                )
                totals[index] += weights @ deviances
    scores = 1 - totals[:2] / totals[2] if totals[2] else np.full(2, np.nan)
    return float(scores[0]), float(scores[1])


def count_selections(
    procedure: Procedure, data: Dataset, resamples: int, progress: ProgressCallback
) -> Float[np.ndarray, " d"]:
    """How many of `resamples` random halves of the rows select each column."""
    data, counts = drop_copies(data), np.zeros(len(data.encoder.encodings))
    for seed in range(1, resamples + 1):
        half = np.random.default_rng(seed).permutation(len(data.X))[: max(1, len(data.X) // 2)]
        decision = procedure.decide(_keep_rows(data, half), None, progress)
        counts[decision.get_columns(decision.groups)] += 1
    return counts


@dataclasses.dataclass(init=False, repr=False, eq=False)
class DeferredScores:
    """The result of `cross_validate`, which is computed when `scores` is first read."""

    scores: tuple[float, float]

    def __init__(self, compute_scores: Callable[[], tuple[float, float]]) -> None:
        self._compute_scores = compute_scores

    def __getattr__(self, name: str) -> Any:
        if name != "scores":
            raise AttributeError(name)
        scores = self._compute_scores()
        # This releases the training data.
        self.__dict__ = {"scores": scores}
        return scores
