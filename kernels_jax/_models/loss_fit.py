"""The stages of a fit with a loss other than the squared error, whatever its penalty.

A smooth objective is solved in the working dtype, and continued in float64 if that is not accurate.
A nonsmooth one is always solved in float64, since its Newton systems become ill-conditioned.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from .._kernels.base import Kernel
from .._linalg import get_epsilon, safe_divide, tree_where
from .._module import Module, is_outermost_trace
from .._operators.execution import ExecutionConfig
from .._operators.gram import Gram
from .._operators.jets import Coefficients
from .._solvers.cg import compute_column_norms
from .._solvers.convex_terms import Term, compute_row_hessians
from .._solvers.implicit import attach_implicit_jvp
from .._solvers.linear import SolverName
from .._solvers.newton import Formulation, Iterate, OptimalityConditions, get_solution, minimise
from .._solvers.precision import attach_mixed_precision_jvp, call_in_float64
from .._solvers.refinement import (
    DERIVATIVE_AMPLIFICATION,
    MAX_PREDICTION_ERROR,
    PREDICTION_ROUNDING,
    ROUNDING_AMPLIFICATION,
)
from .._solvers.termination import Info, StopReason, merge_infos
from ..losses import Loss
from .config import SolverConfig, create_linear_criteria, run_interruptibly
from .escalation import FLOAT64_TOLERANCES, promote_config, should_run_stage
from .fit import as_columns, get_row_weights
from .loss_data import (
    LossData,
    LossScales,
    LossTerm,
    NonsmoothLossTerm,
    compute_largest_rms,
    estimate_loss_scales,
    has_prox,
)
from .objective import FitArguments

SCALE_SAMPLE_SIZE = 16
"""The points from which the size of the kernel and of its derivatives is estimated."""


class LossFit(Module):
    """One fit: of one column of y for an elementwise loss, and else of all outputs together.

    Attributes:
        rounding: The relative rounding error of float32 predictions, or zero.
        is_float32: Whether the coefficients are returned in float32, whatever they are computed in.
    """

    kernel: Kernel
    X: Float[Array, "n *point"]
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    loss: Loss
    centers: Float[Array, "m *point"] | None
    regularisers: dict[str, Array]
    rounding: Float[Array, ""]
    is_float32: bool = eqx.field(static=True)

    @classmethod
    def from_arguments(cls, arguments: FitArguments, **penalty: Any) -> "LossFit":
        kernel, data, regularisers, centers, _ = arguments
        assert isinstance(data, LossData)
        rows, is_float32 = (data.X, data.y, data.weights), data.X.dtype == np.float32
        rounding: Any = np.array(PREDICTION_ROUNDING * is_float32, data.X.dtype)
        return cls(kernel, *rows, data.loss, centers, regularisers, rounding, is_float32, **penalty)

    @property
    def output_count(self) -> int:
        return self.loss.output_count or 1

    @property
    def is_smooth(self) -> bool:
        return not has_prox(self.loss)

    @property
    def damps_coefficients(self) -> bool:
        """Whether the formulation penalises the rounding error that `rounding` implies."""
        return False

    @property
    def row_weights(self) -> Float[Array, " n"]:
        """The weights, which sum to one."""
        weights = get_row_weights(self.weights, self.X)
        return weights / weights.sum()

    @property
    def scales(self) -> LossScales:
        return estimate_loss_scales(stop_gradient(LossTerm(self.loss, self.y, self.row_weights)))

    def measure_error(self, values: Float[Array, "n t"], errors: Array) -> Float[Array, ""]:
        """The RMS of `errors` in the fitted `values`, over the spread of y.

        With a link function both are in the units of its derivative: probabilities, not logits.
        """
        scales, w = self.scales, self.row_weights
        spread = scales.spread
        if self.loss.has_identity_link or has_prox(self.loss):
            # Unlike the standard deviation of y, neither of these is inflated by outliers.
            deviations = values - (w[:, None] * values).sum(0, keepdims=True)
            spread = jnp.maximum(spread, compute_largest_rms(deviations, w))
        else:
            blocks = compute_row_hessians(LossTerm(self.loss, self.y, jnp.ones_like(w)), values)
            errors = jnp.diagonal(blocks, 0, 1, 2) / scales.curvature * errors
        errors = jnp.broadcast_to(errors, values.shape)
        return safe_divide(compute_largest_rms(errors, w), spread)

    def build_data_term(self) -> Term:
        term = LossTerm(self.loss, self.y, self.row_weights)
        return NonsmoothLossTerm(1 / self.scales.curvature, term) if has_prox(self.loss) else term

    def build_common_fields(
        self, config: SolverConfig, key_count: int, *penalties: Term
    ) -> tuple[tuple[Term, ...], Array, Array, Array, SolverName]:
        """The fields of `Formulation`."""
        scales, keys = self.scales, config.draw_keys(key_count).astype(self.X.dtype)
        row_curvatures = scales.curvature * stop_gradient(self.row_weights)
        terms = self.build_data_term(), *penalties
        return terms, row_curvatures, scales.constant_loss, keys, config.solver

    @abc.abstractmethod
    def build_formulation(
        self, execution: ExecutionConfig, config: SolverConfig
    ) -> Formulation: ...

    def convert_start(self, init: Coefficients) -> Array:
        """The solver's variables for the coefficients of an earlier fit, or zero."""
        count = len(self.X if self.centers is None else self.centers)
        if init[0] is None:
            return jnp.zeros((count, self.output_count), self.X.dtype)
        x = as_columns(jnp.where(jnp.isfinite(init[0]), init[0], 0))
        return x if self.centers is not None else jnp.where(self.row_weights[:, None] > 0, x, 0)

    def compute_coefficients(self, x: Array) -> Coefficients:
        """α of shape (m, t), and any β of shape (m, t, d)."""
        x = as_columns(x)
        return (x if self.centers is not None else jnp.where(self.row_weights[:, None] > 0, x, 0),)

    def predict(self, execution: ExecutionConfig, coefficients: Coefficients) -> Array:
        assert coefficients[0] is not None
        return Gram(self.kernel, self.X, self.centers, execution).matmul(coefficients[0])


class _Solution(NamedTuple):
    """A result without derivatives. `rounding_error` is relative to the spread of y."""

    point: Iterate
    coefficients: Coefficients
    rounding_error: Float[Array, ""]
    info: Info


type _Operands = tuple[LossFit, _Solution, SolverConfig]


def _solve(
    execution: ExecutionConfig, fit: LossFit, init: Coefficients, config: SolverConfig
) -> _Solution:
    fit, init = stop_gradient((fit, init))
    formulation = fit.build_formulation(execution, config)
    start = formulation.create_iterate(fit.convert_start(init))
    point, values, info = minimise(formulation, start, config.criteria)
    point = point._replace(x=get_solution(formulation, point))
    coefficients, rounding_error = fit.compute_coefficients(point.x), jnp.zeros_like(info.error)
    if fit.is_float32:
        sample = fit.X[:: 1 + len(fit.X) // SCALE_SAMPLE_SIZE]
        entries = jax.vmap(jax.vmap(fit.kernel, (None, 0)), (0, None))(sample, sample)
        rounding = (
            ROUNDING_AMPLIFICATION * get_epsilon(np.dtype(np.float32)) * jnp.abs(entries).max()
        )
        assert coefficients[0] is not None
        bias = jnp.sqrt(safe_divide(formulation.estimate_bias(point.x), fit.scales.constant_loss))
        rounding_error = bias + fit.measure_error(
            values, rounding * compute_column_norms(coefficients[0])[None]
        )
    return _Solution(point, coefficients, rounding_error, info)


def _solve_and_assess(
    execution: ExecutionConfig, fit: LossFit, init: Coefficients, config: SolverConfig
) -> tuple[_Solution, Bool[Array, ""]]:
    """The solution, and whether it needs float64."""
    solution = _solve(execution, fit, init, config)
    info, criteria = solution.info, config.criteria
    is_accurate = (info.error <= criteria.tol) & (solution.rounding_error <= MAX_PREDICTION_ERROR)
    return solution, ~is_accurate & (info.steps < criteria.max_steps) & config.is_valid


def _solve_in_float64(
    execution: ExecutionConfig, fit: LossFit, init: Coefficients, config: SolverConfig
) -> _Solution:
    """For a float32 fit. It measures the rounding error of the float32 predictions."""
    fit, init = stop_gradient((fit, init))
    scales = fit.scales

    def solve(operands: tuple[LossFit, Coefficients, SolverConfig, Array]) -> tuple[Any, Array]:
        fit, init, config, constant = operands
        if config.can_use_float64 and fit.X.dtype == np.float64:
            config = promote_config(config, FLOAT64_TOLERANCES, config.criteria.max_steps)
        if not fit.damps_coefficients:
            solution = _solve(execution, fit, init, config)
            return solution, fit.predict(execution, solution.coefficients) - constant

        def run_pass(state: tuple[Array, _Solution, Array]) -> tuple[Array, _Solution, Array]:
            index, previous, expected = state
            rounding = jnp.where(index == 0, 0, fit.rounding)
            start = (jnp.where(index == 0, fit.convert_start(init), previous.point.x),)
            end = _solve(execution, dataclasses.replace(fit, rounding=rounding), start, config)
            end = end._replace(info=end.info._replace(steps=previous.info.steps + end.info.steps))
            values = fit.predict(execution, end.coefficients) - constant
            return index + 1, end, jnp.where(index == 0, values, expected)

        def is_running(state: tuple[Array, _Solution, Array]) -> Array:
            # The exact coefficients may be too large for float32. A second pass damps them.
            is_too_large = state[1].rounding_error > MAX_PREDICTION_ERROR
            return (state[0] == 0) | ((state[0] == 1) & is_too_large & state[1].info.converged)

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(_solve, execution, fit, init, config))
        values = jnp.zeros((len(fit.X), fit.output_count), fit.X.dtype)
        return jax.lax.while_loop(is_running, run_pass, (jnp.int32(0), zero, values))[1:]

    solution, expected = call_in_float64(solve, (fit, init, config, scales.constant))
    actual = fit.predict(execution, solution.coefficients)
    error = fit.measure_error(actual, actual - scales.constant - expected)
    is_inaccurate = solution.info.converged & ~(error <= MAX_PREDICTION_ERROR)
    info = solution.info.override(is_inaccurate & config.can_use_float64, StopReason.INACCURATE)
    # Derivatives then use float64 too.
    return solution._replace(rounding_error=jnp.ones_like(error), info=info)


def _continue_in_float64(
    execution: ExecutionConfig,
    fit: LossFit,
    solution: _Solution,
    is_needed: Bool[Array, ""],
    config: SolverConfig,
) -> _Solution:
    def resume() -> _Solution:
        steps = solution.info.steps
        criteria = config.criteria._replace(max_steps=config.criteria.max_steps - steps)
        end = _solve_in_float64(
            execution, fit, solution.coefficients, config.replace(criteria=criteria)
        )
        end = end._replace(info=end.info._replace(steps=steps + end.info.steps))
        return tree_where(is_needed, end, solution)

    return jax.lax.cond(eqxi.unvmap_any(is_needed), resume, lambda: solution)


def _attach_derivatives(
    execution: ExecutionConfig, fit: LossFit, solution: _Solution, config: SolverConfig
) -> Coefficients:
    def attach(operands: _Operands) -> Coefficients:
        fit, solution, config = operands
        x = solution.point.x
        if fit.is_float32 and x.dtype == np.float64:
            solver = "cg" if config.solver == "cg" else "auto"
            config = config.replace(linear_criteria=create_linear_criteria(x.dtype), solver=solver)
        tangent_config = config.build_tangent_config(execution, solution.info, is_singular=True)
        conditions = OptimalityConditions(fit.build_formulation(execution, config))
        column = attach_implicit_jvp(conditions, x.reshape(-1, 1), solution.point, tangent_config)
        return fit.compute_coefficients(column.reshape(x.shape))

    if not fit.is_float32:
        return attach((fit, solution, config))
    max_error = MAX_PREDICTION_ERROR / DERIVATIVE_AMPLIFICATION
    return attach_mixed_precision_jvp(
        (fit, solution, config),
        solution.coefficients,
        needs_float64=lambda operands: operands[1].rounding_error > max_error,
        float32_fn=attach if fit.is_smooth else None,
        float64_fn=attach,
    )


def _run_stages(
    execution: ExecutionConfig, fit: LossFit, init: Coefficients, config: SolverConfig
) -> tuple[Coefficients, Info]:
    if fit.is_float32 and not fit.is_smooth:
        solution = execution.run(_solve_in_float64, fit, init, config)
    else:
        solution, is_needed = execution.run(_solve_and_assess, fit, init, config)
        if config.can_use_float64 and should_run_stage(is_needed):
            solution = execution.run(_continue_in_float64, fit, solution, is_needed, config)
    if is_outermost_trace():
        return solution.coefficients, solution.info
    return execution.run(_attach_derivatives, fit, solution, config), solution.info


def _solve_columns(
    execution: ExecutionConfig, fit: LossFit, init: Coefficients, config: SolverConfig
) -> tuple[Coefficients, Info]:
    """A separate fit for each column of y."""
    Y = as_columns(fit.y).T
    regularisers = {
        name: jnp.broadcast_to(value.ravel(), len(Y)) for name, value in fit.regularisers.items()
    }
    columns = (
        Y,
        regularisers,
        jax.tree.map(lambda c: c.reshape(len(c), len(Y), -1).swapaxes(0, 1), init),
    )

    def solve(column: tuple[Array, dict[str, Array], Coefficients]) -> tuple[Coefficients, Info]:
        single = dataclasses.replace(fit, y=column[0], regularisers=column[1])
        return _run_stages(execution, single, column[2], config)

    if is_outermost_trace():
        results = [solve(jax.tree.map(lambda x, i=i: x[i], columns)) for i in range(len(Y))]
        coefficients, infos = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    else:
        coefficients, infos = jax.lax.map(solve, columns)
    return jax.tree.map(lambda c: c[:, :, 0].swapaxes(0, 1), coefficients), merge_infos(infos)


def solve_loss_fit(
    caller: str,
    execution: ExecutionConfig,
    fit: LossFit,
    arguments: FitArguments,
    config: SolverConfig,
) -> tuple[Coefficients, Info]:
    """The differentiable coefficients, in the shapes of a `KernelFunction`."""
    has_columns = fit.loss.output_count is None and fit.y.ndim > 1
    solve = _solve_columns if has_columns else _run_stages
    (alpha, *beta), info = run_interruptibly(
        *(caller, execution, config, arguments.entry_count),
        lambda: solve(execution, fit, arguments.init, config),
    )
    assert alpha is not None
    shape = len(alpha), *arguments.data.output_shape
    beta = jax.tree.map(lambda c: c.reshape(*shape, *fit.X.shape[1:]), beta)
    return (alpha.reshape(shape), *beta), info
