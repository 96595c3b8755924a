"""Continue a proximal fit in float64 if float32 cannot certify its accuracy.

The duality gap bounds the squared error of the fitted values. With a large mean of y or weak
regularisation, rounding error keeps the float32 gap above the bound that is required.
"""

import abc
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from .._kernels.base import Kernel
from .._linalg import safe_divide, tree_where
from .._module import Module, is_traced
from .._operators.execution import ExecutionConfig
from .._operators.functionals import ValuesAndGradients
from .._operators.gram import Gram
from .._solvers import progress
from .._solvers.precision import attach_mixed_precision_jvp, call_in_float64
from .._solvers.refinement import (
    DERIVATIVE_AMPLIFICATION,
    MAX_PREDICTION_ERROR,
    bound_rounding_error,
    compute_rms,
    compute_spread,
)
from .._solvers.termination import Info, StopReason, is_usable
from .config import SolverConfig, create_criteria, create_linear_criteria
from .fit import get_row_weights
from .linear import estimate_entry_scales

FLOAT64_TOLERANCES = 1e-8, 1e-5
"""`tol` and `stagnation_tol` of the gap in the continuation."""

_DERIVATIVE_TOLERANCES = 1e-10, 1e-5
"""The same for a derivative, which also needs the exact active set."""


class Solution(NamedTuple):
    """The result of a proximal solver, without derivatives.

    Attributes:
        state: The solver's own variables.
        objective_ratio: A bound on the objective over ‖y − ȳ‖².
    """

    state: Array
    coef: Float[Array, "m t"]
    gradient_coef: Float[Array, "m d"] | None
    objective_ratio: Float[Array, ""]
    info: Info


class ProximalFit(Module):
    """A problem with a nonsmooth penalty. `centers` is None for an exact fit."""

    kernel: Kernel
    X: Float[Array, "n *point"]
    targets: Float[Array, "n t"]
    weights: Float[Array, " n"] | None
    centers: Float[Array, "m *point"] | None

    @abc.abstractmethod
    def resume(self, execution: ExecutionConfig, start: Solution, config: SolverConfig) -> Solution:
        """Run every stage of the solver from `start`, inside a jitted core."""

    @abc.abstractmethod
    def attach_derivatives(
        self, execution: ExecutionConfig, solution: Solution, config: SolverConfig
    ) -> tuple[Array, Array | None]:
        """`solution.coef` and `solution.gradient_coef`, with their derivatives."""

    @property
    def has_sensitive_support(self) -> bool:
        """Whether derivatives depend on a support that a float32 gap does not identify."""
        return False


type _DerivativeOperands = tuple[ProximalFit, Solution, SolverConfig, Bool[Array, ""]]


def _compute_residuals(
    execution: ExecutionConfig, problem: ProximalFit, solution: Solution
) -> Array:
    kernel, X, coef = problem.kernel, problem.X, solution.coef
    if solution.gradient_coef is None:
        return Gram(kernel, X, problem.centers, execution).matmul(coef) - problem.targets
    G = Gram(kernel, X, ValuesAndGradients(X, get_row_weights(None, X)), execution)
    coef = jnp.concatenate([coef, solution.gradient_coef], 1).reshape(-1, 1)
    return G.matmul(coef) - problem.targets


def _bound_rounding_error(
    execution: ExecutionConfig, problem: ProximalFit, solution: Solution
) -> Float[Array, ""]:
    """A pessimistic estimate of the RMS rounding error of predictions, over the spread of y."""
    X = problem.X
    size, spread = compute_spread(problem.targets, get_row_weights(problem.weights, X))
    centers = X if problem.centers is None else problem.centers
    scales = estimate_entry_scales(problem.kernel, X, centers, execution)
    terms = scales[:, None] * solution.coef * safe_divide(1, size)[None]
    return (bound_rounding_error(terms) * safe_divide(size, spread)).max()


def needs_float64(
    execution: ExecutionConfig, problem: ProximalFit, solution: Solution, config: SolverConfig
) -> Bool[Array, ""]:
    """Whether rounding error stopped the solver, or the bound on the error is too large."""
    if not config.can_use_float64:
        return jnp.array(False)
    info, rounding = solution.info, _bound_rounding_error(execution, problem, solution)
    error = jnp.sqrt(info.error * jnp.minimum(solution.objective_ratio, 1)) + rounding
    is_certified = info.converged & (error <= MAX_PREDICTION_ERROR)
    return ~is_certified & (info.steps < config.criteria.max_steps) & config.is_valid


def promote_config(
    config: SolverConfig, tolerances: tuple[float, float], step_limit: ArrayLike
) -> SolverConfig:
    return config.replace(
        criteria=create_criteria(*tolerances, step_limit, np.float64),
        linear_criteria=create_linear_criteria(np.float64),
        # A matrix that fits the budget in float32 may not in float64.
        solver="cg" if config.solver == "cg" else "auto",
        can_use_float64=False,
    )


def _continue_in_float64(
    execution: ExecutionConfig,
    problem: ProximalFit,
    solution: Solution,
    is_needed: Bool[Array, ""],
    config: SolverConfig,
) -> Solution:
    problem, solution, config = stop_gradient((problem, solution, config))

    def resume(operands: tuple[ProximalFit, Solution, SolverConfig]) -> tuple[Solution, Array]:
        problem, start, config = operands
        step_limit = config.criteria.max_steps - start.info.steps
        config = promote_config(config, FLOAT64_TOLERANCES, step_limit)
        start = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), start)
        end = problem.resume(execution, start, config)
        end = end._replace(info=end.info._replace(steps=start.info.steps + end.info.steps))
        return end, _compute_residuals(execution, problem, end)

    def give_up(operands: tuple[ProximalFit, Solution, SolverConfig]) -> tuple[Solution, Array]:
        return operands[1], jnp.full_like(operands[0].targets, np.inf)

    def resume_and_verify() -> Solution:
        end, residuals = call_in_float64(resume, (problem, solution, config), give_up)
        weights = get_row_weights(problem.weights, problem.X)
        error = compute_rms(_compute_residuals(execution, problem, end) - residuals, weights)
        is_accurate = error <= MAX_PREDICTION_ERROR * compute_spread(problem.targets, weights)[1]
        info = end.info.override(end.info.converged & ~is_accurate.all(), StopReason.INACCURATE)
        return tree_where(is_needed, end._replace(info=info), solution)

    return jax.lax.cond(eqxi.unvmap_any(is_needed), resume_and_verify, lambda: solution)


def should_run_stage(is_needed: Bool[Array, ""]) -> bool:
    """Outside jit, a later stage compiles only if it is needed."""
    return is_traced(is_needed) or (bool(is_needed) and not progress.is_interrupted())


def ensure_accuracy(
    execution: ExecutionConfig,
    problem: ProximalFit,
    solution: Solution,
    is_needed: Bool[Array, ""],
    config: SolverConfig,
) -> Solution:
    """`solution`, or if `is_needed` its continuation in float64, rounded to float32."""
    if not config.can_use_float64 or not should_run_stage(is_needed):
        return solution
    return execution.run(_continue_in_float64, problem, solution, is_needed, config)


def attach_accurate_derivatives(
    execution: ExecutionConfig,
    problem: ProximalFit,
    solution: Solution,
    was_continued: Bool[Array, ""],
    config: SolverConfig,
) -> tuple[Array, Array | None]:
    """`problem.attach_derivatives`, at a float64 solution where float32 could be inaccurate.

    `was_continued` is the `is_needed` of `ensure_accuracy`.
    """
    if not config.can_use_float64:
        return problem.attach_derivatives(execution, solution, config)

    def is_needed(operands: _DerivativeOperands) -> Array:
        problem, solution, _, was_continued = operands
        rounding = _bound_rounding_error(execution, problem, solution)
        return was_continued | (DERIVATIVE_AMPLIFICATION * rounding > MAX_PREDICTION_ERROR)

    def attach(operands: _DerivativeOperands) -> tuple[Array, Array | None]:
        problem, solution, config, _ = operands
        return problem.attach_derivatives(execution, solution, config)

    def resume_and_attach(operands: _DerivativeOperands) -> tuple[Array, Array | None]:
        problem, start, config, _ = operands
        if start.coef.dtype.itemsize == 4:
            # A TPU has no float64.
            return attach(operands)
        is_valid = config.is_valid & is_usable(start.info, config.criteria)
        step_limit = jnp.where(is_valid, config.criteria.max_steps, 0)
        config = promote_config(config, _DERIVATIVE_TOLERANCES, step_limit)
        end = stop_gradient(problem).resume(execution, start, config)
        return problem.attach_derivatives(execution, end, config.replace(is_valid=is_valid))

    return attach_mixed_precision_jvp(
        (problem, solution, config, was_continued),
        (solution.coef, solution.gradient_coef),
        needs_float64=is_needed,
        float32_fn=None if problem.has_sensitive_support else attach,
        float64_fn=resume_and_attach,
    )
