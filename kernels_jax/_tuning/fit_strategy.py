"""Fits for callers that choose their own options, and so must not fail because of them."""

import numpy as np
from jaxtyping import Float

from .._checks.arrays import NumericArray
from .._models.fit import Fit
from .._operators.execution import ExecutionConfig
from .problem import Problem
from .splits import CrossValidation, is_built_in
from .validation import compute_output_losses, resolve_splits, sum_losses

_FLOAT32_TRIAL_STEPS = 150
"""A float32 linear solve that needs more steps is dominated by rounding error."""

_FLOAT64_TRIAL_TOL = 1e-5
"""The residual that suffices to compare validation losses."""

LOSS_TRIAL_TOL = 1e-3
"""The relative gap that suffices to compare validation losses."""

_BRACKET_MARGIN, _LARGE_SAMPLE_ROWS = 2, 5000
"""A search for λ ends once this many values on each side are worse than the best. With more rows
than this the validation loss is smooth, and one value suffices."""

_RETRY_COUNT, _RETRY_FACTOR = 6, 3
"""How often, and by what factor, the regulariser is increased after a failed fit."""


def select_center_count(problem: Problem) -> Problem:
    """The problem, with centers if it has too many rows for an exact fit."""
    X = problem.rows["X"]
    count = problem.objective.select_center_count(X, ExecutionConfig.from_options(data=X))
    return problem if count is None else problem.replace_options(centers=count)


def describe_route(fit: Fit) -> str:
    """Whether a fit is exact. It must have been given weights, which only an exact fit keeps."""
    return f"{len(fit.centers)} centers" if fit.weights is None else "exact"


def _as_trial(problem: Problem) -> Problem:
    """The problem with a step limit, reporting failure in `info` instead of raising."""
    limit = (
        {"max_steps": _FLOAT32_TRIAL_STEPS}
        if problem.objective.is_linear and problem.is_float32
        else {}
    )
    return problem.replace_options(**limit | problem.options | {"throw": False})


def _bracket_lam(
    problem: Problem, lams: Float[NumericArray, " k"], cv: CrossValidation
) -> tuple[Float[np.ndarray, "k t"], Fit]:
    """The validation losses near their minimum, infinite elsewhere, and a fit at that minimum.

    With a general loss the values share no products, so the search expands from the middle of
    `lams`. Held-out rows get zero weight, so all fits share one program and warm starts.
    """
    if isinstance(splits := resolve_splits(problem, cv), str):
        raise ValueError("cv='loo' is exact only for the squared error. Pass a number of folds.")
    problem, rows = problem.replace_options(tol=LOSS_TRIAL_TOL), np.arange(len(problem))
    take_rows = lambda indices: problem.take_rows(rows, np.bincount(indices, minlength=len(rows)))
    margin = _BRACKET_MARGIN if len(rows) <= _LARGE_SAMPLE_ROWS else 1
    fits: dict[int, list[Fit]] = {}
    totals: dict[int, np.ndarray] = {}
    index, cold_starts = len(lams) // 2, [None] * len(splits)
    while True:
        starts = fits.get(index - 1) or fits.get(index + 1) or cold_starts
        fits[index], total = [], np.zeros(())
        for (train, test), start in zip(splits, starts, strict=True):
            fit = take_rows(train).replace_options(lam=lams[index], init=start).solve()
            errors = sum_losses(fit, 1, take_rows(test))[0]
            total = total + np.where(fit.info.converged, errors, np.inf)
            fits[index].append(fit)
        totals[index] = np.where(np.isnan(total), np.inf, total)
        losses = np.array([totals.get(k, np.full_like(total, np.inf)) for k in range(len(lams))])
        # If every fit has failed, the minimum is at index zero, so the search moves to larger λ.
        best, low, high = losses.argmin(0), min(totals), max(totals)
        if high < min(best.max() + margin, len(lams) - 1):
            index = high + 1
        elif low > max(best.min() - margin, 0):
            index = low - 1
        else:
            return losses, fits[min(totals, key=lambda k: totals[k].mean())][0]


def select_lam(
    problem: Problem, lams: Float[NumericArray, " k"], cv: CrossValidation, *, per_output: bool
) -> Problem:
    """The problem with the value in `lams`, which descend, that is best for each or all outputs."""
    if "loss" in problem.options:
        problem = problem.merge_duplicates() if is_built_in(cv) else problem
        # With explicit weights, the final fit reuses the compiled program of the search.
        problem = problem.take_rows(np.arange(len(problem)), np.ones(len(problem)))
        losses, start = _bracket_lam(_as_trial(problem), lams, cv)
        if "centers" not in problem.options:
            problem = problem.replace_options(init=start)
        elif 2 * len(start.centers) <= len(problem):
            # With more centers, those of a split would not be a typical sample of all rows.
            problem = problem.replace_options(init=start, centers=start.centers)
    else:
        trial = _as_trial(problem)
        if problem.objective.is_linear and not problem.is_float32:
            trial = trial.replace_options(tol=_FLOAT64_TRIAL_TOL)
        trial = trial.replace_options(lam=lams)
        losses = np.nan_to_num(compute_output_losses(trial, cv), nan=np.inf)
    if per_output and losses.shape[1] > 1:
        return problem.replace_options(lam=lams[losses.argmin(0).reshape(problem.output_shape)])
    return problem.replace_options(lam=lams[losses.mean(1).argmin()])


def fit_with_retries(problem: Problem) -> Fit:
    """The fit, with its regulariser increased if rounding error prevents convergence."""
    name = problem.objective.regulariser_name
    for _ in range(_RETRY_COUNT):
        if (fit := _as_trial(problem).solve()).info.converged:
            return fit
        problem = problem.replace_options(**{name: _RETRY_FACTOR * problem.options[name]})
    return problem.solve()
