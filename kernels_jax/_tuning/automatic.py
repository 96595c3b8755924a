"""The fit behind the estimators: it standardises its data and tunes what is not given."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from .._checks import arrays, frames
from .._checks.runtime import Checks
from .._kernels.algebra import Constant, Sum
from .._kernels.base import KernelLike
from .._kernels.function import as_kernel
from .._kernels.properties import check_sample_labels, get_point_dtypes, prepare_kernel
from .._kernels.stationary import Matern52
from ..losses import Poisson, Quantile, SquaredError
from .dataset import Dataset, as_table
from .fit_strategy import LOSS_TRIAL_TOL, fit_with_retries, select_center_count, select_lam
from .path import compute_default_range
from .problem import FitFunction, Problem, build_problem
from .scaling import Scaler, StandardisedModel
from .splits import CrossValidation, is_built_in
from .tune import tune
from .validation import select_default_cv

type Centers = Literal["auto"] | int | frames.TableLike | None

_MAX_CROSS_VALIDATION_ROWS, _HOLD_OUT_FRACTION = 1000, 0.2
"""With more rows, λ is by default selected on one hold-out of this fraction."""

_GRID_POINTS_PER_DECADE, _LOSS_GRID_POINTS_PER_DECADE = 3, 1.5
"""With a general loss the values of λ do not share their products, so the grid is coarser."""

_TUNING_STEPS = 40

_SINGLE_ROW_LAM = 1e-3
"""λ for one distinct row, which cannot be validated."""


class AutomaticConfig(NamedTuple):
    """The estimators' parameters of the same names."""

    cv: CrossValidation | None = None
    learn_kernel: bool = False
    standardize: bool = True
    fit_intercept: bool = True
    centers: Centers = "auto"

    @classmethod
    def from_estimator(cls, estimator: Any, cv: CrossValidation | None) -> "AutomaticConfig":
        learn_kernel = estimator.learn_kernel or estimator.kernel is None
        return cls(
            cv, learn_kernel, estimator.standardize, estimator.fit_intercept, estimator.centers
        )


class InterceptSum(Sum):
    """A kernel plus the constant that serves as an intercept where y cannot be centered."""


def _depends_on_residual(loss: object) -> bool:
    """Whether the loss is a function of y − f, so that a shift of y shifts the fit."""
    evaluate = getattr(loss, "evaluate", loss)
    if not callable(evaluate) or getattr(loss, "output_count", None):
        return False
    pairs = np.float32([[-0.5, 1], [0.25, 1], [4, 1]])
    return all(np.allclose(evaluate(*pair), evaluate(*pair + 2)) for pair in pairs)


def standardise_targets(outputs: Scaler, y: np.ndarray, loss: object) -> arrays.NumericArray:
    """The targets of the fit whose values `outputs.invert` maps to the original units."""
    return y * np.exp(-outputs.center) if isinstance(loss, Poisson) else outputs(y)


def _create_target_scaler(data: Dataset, loss: object, config: AutomaticConfig) -> Scaler:
    """The map from the values of f to standard units. Only squared error allows a scale."""
    if loss is None:
        options = {"center": config.fit_intercept, "scale": config.standardize}
        return Scaler.from_moments(data.y, data.weights, **options)
    center = np.zeros(data.y.shape[1:])
    if config.fit_intercept and isinstance(loss, Poisson):
        mean = np.average(data.y, 0, data.weights)
        center += np.log(np.where(mean > 0, mean, 1))
    elif config.fit_intercept and _depends_on_residual(loss):
        level = loss.level if isinstance(loss, Quantile) else 0.5
        center += np.quantile(data.y, level, 0, weights=data.weights, method="inverted_cdf")
    return Scaler(center, np.ones_like(center), np.zeros_like(center))


def _tune_lam(problem: Problem, cv: CrossValidation | None) -> Problem:
    """Grid search for each output's λ, over the default range and one decade above it."""
    largest, decades = compute_default_range(problem)
    density = _LOSS_GRID_POINTS_PER_DECADE if "loss" in problem.options else _GRID_POINTS_PER_DECADE
    size = int(density * (decades + 1)) + 1
    lams = largest * np.logspace(1, -decades, size, dtype=largest.dtype)
    if cv is None:
        is_small = len(problem) <= _MAX_CROSS_VALIDATION_ROWS
        cv = select_default_cv(problem) if is_small else _HOLD_OUT_FRACTION
    problem = select_lam(problem, lams, cv, per_output=True)
    if "loss" in problem.options and "centers" in problem.options:
        # Validation chose λ at this gap, which is also far below the error due to the centers.
        return problem.replace_options(tol=LOSS_TRIAL_TOL)
    return problem


def check_kernel_width(kernel: KernelLike, data: Dataset) -> None:
    """Raise if `kernel` does not take the encoded columns, which the caller has not seen."""
    (_, width), d = data.X.shape, len(data.encoder.encodings)
    if width == d:
        return
    try:
        prepare_kernel(kernel, (width,), np.dtype(np.float32), Checks())
    except ValueError as error:
        names = data.labels or range(d)
        widths = {n: e.width for n, e in zip(names, data.encoder.encodings, strict=True)}
        raise ValueError(
            f"{error} The {d} columns of X are encoded as {width}, with these widths: "
            f"{ {name: count for name, count in widths.items() if count != 1} }."
        ) from error


def _encode_centers(centers: frames.TableLike, data: Dataset) -> arrays.NumericArray:
    centers, d = as_table(centers, "centers"), len(data.encoder.encodings)
    if centers.shape[1] != d:
        raise ValueError(f"centers has shape {centers.shape}, but X has {d} columns.")
    return data.encoder("centers", centers, data.labels or range(d))


def fit_automatically(
    fit: FitFunction,
    kernel: KernelLike | None,
    data: Dataset,
    options: dict[str, Any],
    config: AutomaticConfig,
) -> StandardisedModel:
    """Fit in `data.dtype`. `options` are those of `fit`; a regulariser that is None is tuned."""
    cv, centers, d = config.cv, config.centers, len(data.encoder.encodings)
    dtype = data.dtype
    if kernel is not None:
        check_kernel_width(kernel, data)
    should_merge = (cv is None or is_built_in(cv)) and not data.has_replicates()
    # Merging also sorts, so the result does not depend on the order of the rows.
    data = data.merge_duplicates() if should_merge else data
    scale = config.standardize
    scale_points = scale and (kernel is None or not get_point_dtypes(as_kernel(kernel)))
    inputs = Scaler.from_moments(data.X, data.weights, center=scale_points, scale=scale_points)
    # Two levels are then as far apart as two random values of a standardised number.
    inputs = inputs.reset_scale(is_indicator := data.encoder.is_indicator)
    loss = None if isinstance(options.get("loss"), SquaredError) else options.get("loss")
    outputs = _create_target_scaler(data, loss, config)
    data = data.average_discrete_targets() if should_merge and loss is None else data
    rows = inputs(data.X), standardise_targets(outputs, data.y, loss), data.weights
    X, y, weights = (np.asarray(a, dtype) for a in rows)
    if kernel is None:
        spread = Scaler.from_moments(X, weights).reset_scale(is_indicator).scale
        kernel = Matern52(np.sqrt(d) * spread)
    if config.fit_intercept and loss is not None and not _depends_on_residual(loss):
        kernel = InterceptSum(as_kernel(kernel), Constant())
    problem = build_problem(fit, kernel, X, y, options | {"weights": weights})
    check_sample_labels(problem.kernel, data.labels)
    if isinstance(centers, str) and centers == "auto":
        problem = select_center_count(problem)
    elif centers is not None:
        centers = frames.align_frame("centers", centers, data.labels)
        if np.ndim(centers):
            centers = inputs(_encode_centers(centers, data)).astype(dtype)
        problem = problem.replace_options(centers=centers)

    name = problem.objective.regulariser_name
    is_tuned = name not in problem.options
    if len(X) < 2:
        model = (problem.replace_options(lam=_SINGLE_ROW_LAM) if is_tuned else problem).solve()
    elif config.learn_kernel:
        model = tune(
            *(fit, kernel, X, y),
            weights=weights,
            cv=cv,
            frozen=() if is_tuned else name,
            steps=_TUNING_STEPS,
            progress=False,
            **problem.options,
        ).model
        if is_tuned and math.prod(problem.output_shape) > 1:
            model = fit_with_retries(_tune_lam(problem.replace_options(kernel=model.kernel), cv))
    else:
        model = fit_with_retries(_tune_lam(problem, cv)) if is_tuned else problem.solve()
    columns = np.unique(data.encoder.sources).tolist()
    encoder = data.encoder.take(columns)
    return StandardisedModel(model, inputs, outputs, tuple(columns), d, data.labels, encoder)
