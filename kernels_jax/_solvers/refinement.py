"""Mixed-precision iterative refinement, which verifies and improves a float32 linear fit.

The float32 residual does not show the rounding error of the matrix's own entries, nor that of
prediction. Where a bound says that they could matter, the residual is computed in float64, and the
prepared float32 system solves for a correction.
"""

import abc
from typing import ClassVar, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PyTree

from .._linalg import compute_max_abs, get_epsilon, safe_divide, tree_where
from .cg import compute_column_norms
from .implicit import Equation
from .linear import PreparedSystem
from .precision import call_in_float64
from .termination import (
    Info,
    Stagnation,
    StoppingCriteria,
    StopReason,
    create_direct_info,
    create_stagnation,
)

MAX_PREDICTION_ERROR = 8e-3
"""The largest estimated RMS error of float32 predictions, over the spread of y. It leaves a margin
below the documented 1% for the error of the estimate."""

_RESIDUAL_AMPLIFICATION, ROUNDING_AMPLIFICATION = 2, 8
"""Safety factors of the float32 bound, on the residual and on ε·‖coefficients‖."""

DERIVATIVE_AMPLIFICATION = 10
"""The error of a derivative of the predictions, over that of the predictions. Its two terms,
through the coefficients and through the kernel, cancel."""

PREDICTION_ROUNDING = 1.25 * get_epsilon(np.dtype(np.float32))
"""The typical rounding error of a float32 prediction, over the norm of the terms that it sums."""

_MAX_GRADIENT_ERROR = 0.1
"""The documented bound on the relative error of a float32 gradient."""

_KERNEL_ENTRY_ERROR = 2e-5
"""The relative error of a float32 kernel entry where its squared distance cancels."""

_CONSTANT_TARGET_RATIO = 16
"""Targets with a spread below this many ε of their size are constant. Their size is used."""

_MAX_CORRECTION_RESIDUAL = 0.5
"""The largest relative residual of a correction that is used."""

_MAX_REFINABLE_ERROR = 0.1
"""A solve that stagnates with a larger relative residual is not refined."""

_NEGLIGIBLE_CORRECTION = 2e-3
"""Refinement ends once a correction changes the predictions by this fraction of the spread."""

_EARLY_STOP_RATIO = 0.5
"""Or once the error before the last correction is this fraction of the largest accepted one."""

_MAX_CORRECTIONS, _CORRECTION_REDUCTION = 6, 0.7
"""It also ends after this many corrections, or with one that is not smaller by this factor."""


class LinearProblem(Equation):
    """Regularised least squares for each column of `targets`.

    Attributes:
        offset_mask: Which rows share the mean that is excluded from the spread; None for all.
    """

    targets: Float[Array, "n t"]
    weights: Float[Array, " n"]
    offset_mask: Bool[Array, " n"] | None

    correction_tol: ClassVar[float] = 1e-2
    """The relative residual that the solve for a correction aims at."""

    @abc.abstractmethod
    def predict(self, coef: Float[Array, "m t"]) -> Float[Array, "n t"]:
        """The fitted values, with the rounding error of a prediction."""

    def compute_fitted_values(self, coef: Float[Array, "m t"]) -> Float[Array, "n t"]:
        """`predict`, where the order of operations is free."""
        return self.predict(coef)

    @abc.abstractmethod
    def compute_stationarity(self, coef: Array, residuals: Array) -> Float[Array, "m t"]:
        """F at `coef`, given `predict(coef) − targets`, for the exact objective."""

    @abc.abstractmethod
    def compute_entry_scales(self) -> Float[Array, " m"]:
        """About the size of the entries in each column of the matrix that `predict` applies."""

    def compute_residual(self, x: Array, aux: PyTree) -> Array:
        return self.compute_stationarity(x, self.predict(x) - self.targets)

    def estimate_bias(self, coef: Array, system: PreparedSystem) -> Array | float:
        """A bound on the RMS error of each column due to any approximation in `system`."""
        return 0.0


def compute_rms(V: Float[Array, "n t"], weights: Float[Array, " n"]) -> Float[Array, " t"]:
    """The weighted root mean square of each column."""
    V = jnp.where(weights[:, None] > 0, jnp.sqrt(weights / weights.sum())[:, None] * V, 0)
    scale = compute_max_abs(V, 0)
    return scale * compute_column_norms(V / scale[None])


def compute_spread(
    Y: Float[Array, "n t"], weights: Float[Array, " n"], offset_mask: Array | None = None
) -> tuple[Float[Array, " t"], Float[Array, " t"]]:
    """The root mean square of each column, and its spread.

    The spread is the standard deviation, or for a constant column the root mean square.
    """
    mask = True if offset_mask is None else offset_mask[:, None]
    w = jnp.where(mask, weights[:, None], 0)
    # Subtracting one value first avoids the rounding error of a large mean. An argmax of constant
    # weights would select it too, but XLA takes minutes to fold that for millions of rows.
    shifted = Y - jnp.where(mask, jnp.where(w > 0, Y, Y.min(0)[None]).max(0)[None], 0)
    centered = shifted - jnp.where(mask, safe_divide((w * shifted).sum(0), w.sum())[None], 0)
    size, spread = jnp.split(compute_rms(jnp.concatenate([Y, centered], 1), weights), 2)
    return size, jnp.where(spread > _CONSTANT_TARGET_RATIO * get_epsilon(Y) * size, spread, size)


def compute_squared_spread(y: Float[Array, " n"], weights: Float[Array, " n"]) -> Float[Array, ""]:
    """Σᵢ wᵢ (yᵢ − ȳ)², or Σᵢ wᵢ yᵢ² for constant targets."""
    return weights.sum() * jnp.square(compute_spread(y[:, None], weights)[1][0])


def bound_rounding_error(terms: Float[Array, "m t"]) -> Float[Array, " t"]:
    """A pessimistic estimate of the RMS rounding error of a prediction that sums these terms.

    Both are relative to the root mean square of the targets.
    """
    rounding = ROUNDING_AMPLIFICATION * get_epsilon(terms) * compute_column_norms(terms)
    return rounding + _KERNEL_ENTRY_ERROR


def _bound_error(
    problem: LinearProblem, system: PreparedSystem, coef: Array, size: Array
) -> Float[Array, " t"]:
    """A pessimistic estimate of the RMS error of predictions after an exact solve, over `size`."""
    terms = problem.compute_entry_scales()[:, None] * coef * safe_divide(1, size)[None]
    return bound_rounding_error(terms) + safe_divide(problem.estimate_bias(coef, system), size)


def compute_max_error(
    criteria: StoppingCriteria, bound: Array | float = MAX_PREDICTION_ERROR
) -> Float[Array, ""]:
    """`bound`, unless an explicit `tol` allows more."""
    return jnp.maximum(bound, 2 * _RESIDUAL_AMPLIFICATION * criteria.tol)


def is_ill_conditioned(
    problem: LinearProblem, system: PreparedSystem, coef: Array
) -> Bool[Array, ""]:
    """Whether rounding error could matter in a float32 derivative of the solution `coef`."""
    size, spread = compute_spread(problem.targets, problem.weights, problem.offset_mask)
    error = _bound_error(problem, system, coef, size) * safe_divide(size, spread)
    return DERIVATIVE_AMPLIFICATION * error.max() > MAX_PREDICTION_ERROR


def can_resolve_gradient(
    problem: LinearProblem, coef: Array, spread_ratio: ArrayLike
) -> Bool[Array, ""]:
    """Whether float32 predictions are accurate enough for a gradient, even if the tangent is exact.

    The gradient of a loss is proportional to the residuals, so the rounding error of predictions
    must be small relative to those, or else negligible relative to the spread.
    """
    Y, weights = problem.targets, problem.weights
    terms = problem.compute_entry_scales()[:, None] * coef
    error = DERIVATIVE_AMPLIFICATION * PREDICTION_ROUNDING * compute_column_norms(terms)
    residual = compute_rms(problem.compute_fitted_values(coef) - Y, weights)
    spread = spread_ratio * compute_rms(Y, weights)
    return (
        error <= jnp.maximum(_MAX_GRADIENT_ERROR * residual, MAX_PREDICTION_ERROR * spread)
    ).all()


def _evaluate_problem(operands: tuple[LinearProblem, Array]) -> tuple[Array, Array]:
    """The residual of the fitted values, which rounds less than they do, and F."""
    problem, coef = operands
    residuals = problem.compute_fitted_values(coef) - problem.targets
    return residuals, problem.compute_stationarity(coef, residuals)


class _State(NamedTuple):
    coef: Float[Array, "m t"]
    info: Info
    is_inaccurate: Bool[Array, ""]
    stagnation: Stagnation
    solve_count: Int[Array, ""]
    is_running: Bool[Array, ""]


def solve_and_verify(
    problem: LinearProblem,
    system: PreparedSystem,
    criteria: StoppingCriteria,
    start: Array | None,
    *,
    can_refine: bool,
) -> tuple[Float[Array, "m t"], Info, Float[Array, " t"]]:
    """The coefficients, the outcome, and `StoppingCriteria.spread_ratio` for the targets.

    Without `can_refine` no float64 is compiled, and a result that needs it is `INACCURATE`.
    """
    Y, weights = problem.targets, problem.weights
    size, spread = compute_spread(Y, weights, problem.offset_mask)
    ratio = jnp.where(size > 0, safe_divide(spread, size), 1)
    criteria = criteria._replace(spread_ratio=ratio)
    if Y.dtype.itemsize > 4:
        return *system.solve_regression(Y, None, criteria, start), ratio

    tol, max_error = jnp.asarray(criteria.tol), compute_max_error(criteria)
    measure = lambda V: safe_divide(compute_rms(V, weights), spread)

    def needs_refinement(coef: Array, info: Info) -> Array:
        bound = _RESIDUAL_AMPLIFICATION * info.error + _bound_error(problem, system, coef, size)
        has_default_tol = criteria.stagnation_tol > tol
        is_refinable = (info.stop_reason == int(StopReason.STAGNATION)) & has_default_tol
        is_refinable = info.converged | (is_refinable & (info.error < _MAX_REFINABLE_ERROR))
        return is_refinable & (tol > 0) & ((bound / ratio).max() > max_error)

    if not can_refine:
        coef, info = system.solve_regression(Y, None, criteria, start)
        return coef, info.override(needs_refinement(coef, info), StopReason.INACCURATE), ratio

    zero = jnp.zeros((len(system.T.diagonal), Y.shape[1]), Y.dtype)

    def evaluate(coef: Array) -> tuple[Array, Array]:
        residual, stationarity = call_in_float64(_evaluate_problem, (problem, coef))
        return residual, -system.T.apply_pseudoinverse(stationarity)

    def measure_errors(coef: Array, correction: Array, residual: Array) -> tuple[Array, Array]:
        fitted, change = jnp.split(problem.predict(jnp.concatenate([coef, correction], 1)), 2, 1)
        change = measure(change)
        return jnp.hypot(measure(fitted - Y - residual), change).max(), change.max()

    def step(s: _State) -> _State:
        # The first solve and the corrections share one call, so that the solver compiles once.
        is_first = eqxi.unvmap_max(s.solve_count) == 0
        residual, B = jax.lax.cond(is_first, lambda _: (Y, zero), evaluate, s.coef)
        correction_criteria = StoppingCriteria(
            problem.correction_tol, _MAX_CORRECTION_RESIDUAL, criteria.max_steps - s.info.steps
        )
        correction, info = system.solve_regression(
            jnp.where(is_first, Y, 0),
            B,
            tree_where(is_first, criteria, correction_criteria),
            None if start is None else jnp.where(is_first, start, 0),
        )
        skip = lambda *_: (jnp.full_like(tol, jnp.inf),) * 2
        error, change = jax.lax.cond(is_first, skip, measure_errors, s.coef, correction, residual)
        stagnation = s.stagnation.update(change, _CORRECTION_REDUCTION, ~is_first)
        is_improving = (change > _NEGLIGIBLE_CORRECTION) & (stagnation.step_count == 0)
        is_verified = info.converged & (error <= max_error)
        is_improving &= error > _EARLY_STOP_RATIO * max_error
        should_continue = info.converged & is_improving & (s.solve_count < _MAX_CORRECTIONS)
        refined = s.info._replace(converged=jnp.array(True), steps=s.info.steps + info.steps)
        return _State(
            coef=s.coef + jnp.where(is_first | info.converged, correction, 0),
            info=tree_where(is_first, info, refined),
            is_inaccurate=~(is_first | is_verified),
            stagnation=stagnation,
            solve_count=s.solve_count + 1,
            is_running=jnp.where(is_first, needs_refinement(correction, info), should_continue),
        )

    info, stagnation = create_direct_info(criteria, jnp.zeros_like(tol)), create_stagnation(tol)
    state = _State(zero, info, jnp.array(False), stagnation, jnp.int32(0), jnp.array(True))
    end = jax.lax.while_loop(lambda s: s.is_running, step, state)
    return end.coef, end.info.override(end.is_inaccurate, StopReason.INACCURATE), ratio
