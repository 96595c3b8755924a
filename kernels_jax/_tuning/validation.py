"""Differentiable validation losses."""

import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays
from .._checks.runtime import ConvergenceError
from .._kernels.base import Kernel, KernelLike
from .._models.data import read_value_data
from .._models.fit import Fit, as_columns, get_row_weights
from .._models.loss_data import compute_row_lower_bounds
from .._module import jit_with_options
from .._operators.execution import ExecutionConfig
from .._operators.gram import Gram
from .._operators.inputs import Grid, Inputs
from ..losses import Loss, SquaredError
from .path import solve_path
from .problem import FitFunction, Problem, build_problem, map_sequentially
from .splits import (
    CrossValidation,
    Folds,
    Splits,
    is_built_in,
    is_leave_one_out,
    pad_splits,
    read_splits,
    split_shuffled,
)

type ResolvedSplits = Splits | Literal["loo"]

_LOO_MATRIX_COUNT = 6
"""The n × n matrices that leave-one-out holds at once."""

_MIN_LOO_REMAINING_WEIGHT = 0.1
"""By default, leave-one-out is used only if this fraction of the weight remains without any row."""

_DEFAULT_FOLD_COUNT = 4


def has_exact_loo(problem: Problem) -> bool:
    has_formula = problem.objective.get_loo_residual_function() is not None
    return has_formula and "gradients" not in problem.rows and "centers" not in problem.options


def select_default_cv(problem: Problem) -> CrossValidation:
    """Leave-one-out where it is exact and well conditioned. Call it outside jit."""
    weights = np.asarray(problem.rows.get("weights", np.ones(len(problem))))
    is_balanced = 1 - weights.max() / weights.sum() >= _MIN_LOO_REMAINING_WEIGHT
    return "loo" if has_exact_loo(problem) and is_balanced else _DEFAULT_FOLD_COUNT


def _compute_dense_loo_loss(
    execution: ExecutionConfig,
    kernel: Kernel,
    X: Float[Array, "n ..."],
    y: Float[Array, "n ..."],
    weights: Float[Array, " n"] | None,
    lam: Float[Array, "..."],
    compute_residuals: Callable[..., Array],
) -> Float[Array, "*grid t"]:
    """λ has one of the shapes of `FitArguments`."""
    K, Y = Gram(kernel, X, None, execution).materialise(), as_columns(y)

    def compute_losses(lam: Array, Y: Array = Y) -> Array:
        return jnp.square(compute_residuals(K, Y, weights, lam)).sum(0)

    if lam.ndim == 2:
        compute_output_loss = lambda pair: compute_losses(pair[0], pair[1][:, None])[0]
        return jax.lax.map(jax.checkpoint(compute_output_loss), (lam[0], Y.T))
    return jax.lax.map(jax.checkpoint(compute_losses), lam) if lam.ndim else compute_losses(lam)


def _compute_loo_losses(problem: Problem, is_path: bool) -> Float[Array, "*grid t"]:
    if not has_exact_loo(problem):
        raise ValueError(
            "cv='loo' is exact only for ridge and ℓ² with the squared error, without gradients or "
            "centers. Pass a number of folds."
        )
    rows, options = problem.rows, problem.options
    inputs = Inputs(problem.kernel, rows["X"], rows["y"])
    backend = options.get("backend", "auto")
    execution = ExecutionConfig.from_options(options.get("memory"), None, backend, rows)
    n, weights = len(inputs), inputs.read_weights(rows.get("weights"))
    execution.require_memory(
        f"cv='loo' on {n} rows",
        _LOO_MATRIX_COUNT * n**2 * inputs.dtype.itemsize,
        "Use cv=5, which is matrix-free.",
    )
    inputs.checks.require(
        n > 1 if weights is None else (weights > 0).sum() > 1,
        "cv='loo' needs at least two distinct rows of nonzero weight.",
    )
    lam = inputs.read_positive("lam", Grid(arrays.as_numeric_array("lam", options.get("lam"))))
    lam = lam.reshape(1, -1) if lam.ndim and not is_path else lam
    data = read_value_data(inputs, rows["y"], weights)
    y, compute_residuals = data.y, problem.objective.get_loo_residual_function()
    problem.objective.check_inputs(inputs, data, has_centers=False)
    arguments = inputs.kernel, inputs.X, y, weights, lam, jax.tree_util.Partial(compute_residuals)
    loss = execution.run(_compute_dense_loo_loss, *arguments)
    if not options.get("throw", True):
        return jnp.where(inputs.checks.is_satisfied, loss, jnp.nan)
    inputs.checks.require(
        jnp.isfinite(loss).all(),
        "cv='loo' produced a non-finite loss: the regularised kernel matrix is too "
        f"ill-conditioned for dtype={inputs.dtype}{{}}. Increase lam, pass a number of folds, or "
        "enable jax_enable_x64 and pass float64 data.",
        lambda: f" at lam={float(jax.lax.stop_gradient(lam).min()):g}",
        ConvergenceError,
    )
    return inputs.checks.enforce(loss)


def _as_multi_output(fits: Fit) -> Fit:
    """The fits of a path as one fit with many outputs, which share each tile."""
    n, point = fits.centers.shape[1], fits.centers.shape[2:]
    alpha, beta = jax.tree.map(lambda c: c.swapaxes(0, 1), (fits.coef, fits.gradient_coef))
    f = eqx.tree_at(lambda f: f.coef, fits[0], alpha.reshape(n, -1))
    if beta is None:
        return f
    return eqx.tree_at(lambda f: f.gradient_coef, f, beta.reshape(n, -1, *point))


@jit_with_options
def _evaluate_losses(
    loss: Loss, values: Float[Array, "n fit_count t"], y: Float[Array, "n ..."]
) -> Float[Array, "n fit_count #t"]:
    """The loss of each output, or one for all outputs if the loss couples them."""
    if loss.output_count is None:
        evaluate, y = jax.vmap(loss.evaluate), as_columns(y)
    else:
        evaluate = lambda prediction, target: loss.evaluate(prediction, target)[None]
    return jax.vmap(jax.vmap(evaluate, (0, None)))(values, y)


def sum_losses(f: Fit, fit_count: int, test: Problem) -> Float[Array, "fit_count t"]:
    """The data term of each of the `fit_count` fits in the outputs of `f`, on the test rows."""
    rows, n = test.rows, len(test)
    options = {k: v for k, v in test.options.items() if k in ("memory", "mesh", "backend")}
    errors = jnp.zeros((n, fit_count, math.prod(test.output_shape)), rows["X"].dtype)
    if rows["y"] is not None:
        values = f(rows["X"], **options).reshape(n, fit_count, -1)
        errors += _evaluate_losses(test.options.get("loss", SquaredError()), values, rows["y"])
    if "gradients" in rows:
        d = f.centers[0].size
        gradients = f.gradient(rows["X"], **options).reshape(n, fit_count, -1, d)
        gamma = rows.get("gradient_weights", test.options.get("gradient_weights", 1))
        gamma = jnp.asarray(gamma, errors.dtype)
        squared = jnp.square(gradients - rows["gradients"].reshape(n, 1, -1, d))
        errors += (gamma.reshape(*gamma.shape[:1] or (1,), 1, 1, -1) * squared).sum(3)
    weights = get_row_weights(rows.get("weights"), errors)[:, None, None]
    return (weights * errors).sum(0)


def resolve_splits(problem: Problem, cv: CrossValidation) -> ResolvedSplits:
    """The splits of `problem`, whose duplicates must be merged if `cv` is built in."""
    if is_leave_one_out(cv):
        return "loo"
    if not is_built_in(cv):
        return read_splits(cv, len(problem), problem.rows["y"])
    return split_shuffled(cv, problem.rows.get("weights", np.ones(len(problem))) > 0)  # type: ignore[arg-type]


def compute_held_out_losses(
    problem: Problem, splits: ResolvedSplits, *, is_path: bool
) -> Float[Array, "*grid t"]:
    """The weighted mean loss of each output on the test rows of all splits.

    Unless `is_path`, an array for the regulariser holds one value for each output.
    """
    if isinstance(splits, str):
        return _compute_loo_losses(problem, is_path)
    name = problem.objective.regulariser_name
    shape = arrays.as_numeric_array(name, problem.options.get(name)).shape * is_path

    def evaluate_fold(fold: Folds, _: object) -> tuple[Array, Array]:
        train = problem.take_rows(fold.train, fold.train_mask)
        test = problem.take_rows(fold.test, fold.test_mask)
        f = solve_path(train) if shape else train.solve()
        errors = sum_losses(_as_multi_output(f) if shape else f, np.prod(shape, dtype=int), test)
        is_usable = f.info.converged | (problem.options.get("tol", 1) == 0)
        total_weight = get_row_weights(test.rows.get("weights"), test.rows["X"]).sum()
        return jnp.where(is_usable[..., None], errors.reshape(*shape, -1), jnp.nan), total_weight

    errors, total_weights = map_sequentially(evaluate_fold, pad_splits(splits))
    return errors.sum(0) / total_weights.sum()


def compute_held_out_lower_bound(problem: Problem, splits: ResolvedSplits) -> ArrayLike | None:
    """A lower bound on the mean of `compute_held_out_losses`, or None if none is known."""
    loss = problem.options.get("loss")
    if loss is None or isinstance(splits, str):
        return 0.0
    test = problem.take_rows(jnp.concatenate([indices for _, indices in splits]))
    y = test.rows["y"]
    bounds = compute_row_lower_bounds(loss, y if loss.output_count else y.ravel())
    if bounds is None:
        return None
    return jnp.average(bounds.reshape(len(y), -1).mean(1), 0, test.rows.get("weights"))


def compute_output_losses(problem: Problem, cv: CrossValidation) -> Float[Array, "*grid t"]:
    problem = problem.merge_duplicates() if is_built_in(cv) else problem
    name = problem.objective.regulariser_name
    values = arrays.as_numeric_array(name, problem.options.get(name))
    if values.ndim > 1:
        arrays.check_shape(name, values, problem.output_shape)
    return compute_held_out_losses(problem, resolve_splits(problem, cv), is_path=values.ndim == 1)


def cross_validate(problem: Problem, cv: CrossValidation) -> Float[Array, "*grid"]:
    return compute_output_losses(problem, cv).mean(-1)


def validation_loss(
    fit: FitFunction,
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike | None,
    *,
    cv: CrossValidation = 5,
    **options: Any,
) -> Float[Array, "*grid"]:
    """The weighted mean of the fit's loss on held-out rows, differentiable as the fit is.

    A row is held out with all of its weight. If `cv` is a number or "loo", identical rows are
    held out together.

    Args:
        fit: `fit_ridge`, `fit_coefficient` or `fit_derivative_penalty`.
        kernel: The kernel.
        X: The points.
        y: The targets.
        cv: A number of shuffled folds, a fraction to hold out, a list of (train, test) row
            indices, any object with `.split`, or "loo" for exact leave-one-out (ridge and ℓ²,
            with the squared error).
        **options: The options of `fit`. A vector for `lam` or `tau` gives a loss for each value.
            With `throw=False`, a fit that fails gives NaN.

    Examples:
        >>> X = jnp.linspace(0, 3, 20)
        >>> loss = lambda k: kj.validation_loss(kj.fit_ridge, k, X, jnp.sin(X), lam=1e-3)
        >>> bool(jax.grad(loss)(kj.Gaussian(0.2)).lengthscale < 0)
        True
    """
    return cross_validate(build_problem(fit, kernel, X, y, options), cv)
