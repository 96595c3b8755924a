"""Regression with the derivative penalty Ω₁ᴰ (DENOVAS), solved through its dual."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from .._checks import arrays
from .._kernels.base import KernelLike
from .._kernels.properties import require_definite, require_differentiable
from .._linalg import safe_divide, safe_sqrt
from .._module import is_outermost_trace
from .._operators.execution import Backend, ExecutionConfig
from .._operators.inputs import Inputs
from .._operators.jets import Coefficients
from .._solvers.group_constrained_qp import (
    GroupConstrainedQP,
    compute_group_norms,
    join_coefficients,
)
from .._solvers.implicit import Equation, attach_implicit_jvp
from .._solvers.linear import PreparedSystem, SolverName, prepare_system
from .._solvers.protocols import BlockScaling, LinearOperator, Scaling
from .._solvers.termination import Info
from .centers import CENTER_MATRIX_COUNT
from .config import (
    MAX_STEP_LIMIT,
    SolverConfig,
    run_interruptibly,
)
from .data import Data, ValueData
from .duals import Dual, ExactDual, compress_rows
from .escalation import (
    ProximalFit,
    Solution,
    attach_accurate_derivatives,
    ensure_accuracy,
    needs_float64,
    should_run_stage,
)
from .fit import Fit, as_columns, get_row_weights
from .loss_data import LossLike, normalise_loss, read_data
from .loss_fit import solve_loss_fit
from .loss_penalties import DerivativeLossFit
from .objective import FitArguments, FitOptions, Objective, Scales, run_fit

_TAU_DECADES = 3
"""The decades that the default range of τ spans."""

_DEFAULT_RELATIVE_NU = 0.03
"""ν, in units of the kernel's magnitude divided by those of y and X."""

_MAX_AUTOMATIC_CENTERS = 1000

_RIDGE_SOLVE_COUNT, _NEWTON_SOLVE_COUNT = 20, 100
"""The expected cost of all solves with K and with G, in ordinary solves."""

_ACTIVE_SLACK_RATIO = 1e-2
"""A constraint is active if its scaled multiplier exceeds this fraction of its slack."""

_MIN_PROXIMAL_STEPS, _MAX_PROXIMAL_STEPS = 300, 5000
"""The range of the number of proximal steps that precede Newton steps."""

_NEWTON_COST_RATIO, _PRODUCTS_PER_STEP, _STEP_OVERHEAD_FLOPS = 10, 1.5, 1e7
"""The cost model: all Newton steps over size³, and a proximal step's products and fixed cost."""

_NEWTON_TOL_RATIO, _MAX_NEWTON_CG_STEPS = 0.1, 500
"""A Newton system is solved to this multiple of the square root of the linear tolerance."""

_MATRICES_PER_COORDINATE = 4
"""The m × m matrices that a fit with m centers holds for each coordinate."""


def _prepare_newton_system(
    qp: GroupConstrainedQP, T: Scaling, config: SolverConfig
) -> PreparedSystem:
    # solver="direct" asks for a factor of K. One of G is (1 + d)² times as large.
    return prepare_system("auto", qp.G, T, config.draw_keys, _NEWTON_SOLVE_COUNT)


class _OptimalityConditions(Equation):
    """The conditions, with the set of selected variables held constant.

    With g = G c they are σα + g₀ = y; βₐ = −radius·gₐ/‖gₐ‖ if a is selected; and gₐ = 0 if not.

    Attributes:
        row_factors: One, or zero for a deleted row: see `ExactDual.include_deleted_rows`.
    """

    qp: GroupConstrainedQP
    row_factors: Float[Array, " n"]

    def _find_active_set(self, x: Array) -> tuple[Bool[Array, " d"], BlockScaling]:
        qp, c = stop_gradient((self.qp, x.reshape(len(self.qp.y), -1)))
        mask = stop_gradient(self.row_factors)[:, None]
        mu = compute_group_norms(mask * qp.G.apply(c)[:, 1:]) / qp.radius
        slack = 1 - compute_group_norms(c[:, 1:]) / qp.radius
        # At the solution either a multiplier or its slack is zero. Compare them as the change in
        # βₐ that would bring each to zero.
        is_active = (mu > qp.min_multipliers) & (mu / qp.traces > _ACTIVE_SLACK_RATIO * slack)
        ratio = (~is_active).astype(c.dtype)
        T = qp.build_scaling(c[:, 1:], jnp.where(is_active, mu, 0), ratio)
        diagonal = (mask * T.diagonal.reshape(c.shape)).ravel()
        return is_active, BlockScaling(diagonal, T.directions, T.ratio)

    def compute_residual(self, x: Array, aux: SolverConfig) -> Array:
        qp, c = self.qp, x.reshape(len(self.qp.y), -1)
        is_active, g = self._find_active_set(x)[0][None], qp.G.apply(c)
        factors = self.row_factors[:, None]
        norms = safe_sqrt((factors * jnp.square(jnp.where(is_active, g[:, 1:], 0))).sum(0))
        # For an unselected variable β is not unique if G is singular. A proximal term selects one.
        inverse_mu = jnp.where(
            is_active,
            factors * qp.radius * safe_divide(1, norms)[None],
            stop_gradient(factors) / qp.min_multipliers[None],
        )
        beta = c[:, 1:] - jnp.where(is_active, 0, stop_gradient(c[:, 1:])) + inverse_mu * g[:, 1:]
        alpha = c[:, 0] + self.row_factors * (g[:, 0] - qp.y) / qp.sigma
        return join_coefficients(alpha, beta).reshape(x.shape)

    def prepare_jacobian(self, x: Array, aux: SolverConfig) -> PreparedSystem:
        return _prepare_newton_system(self.qp, self._find_active_set(x)[1], aux)


class _DerivativePenaltyFit(ProximalFit):
    """`Solution.state` is the dual point c.

    Attributes:
        coef_dtype: That of the result, also in a stage that runs in float64.
        dual: The dual in that dtype, if it has been built and is to be differentiated.
    """

    tau: Float[Array, ""]
    nu: Float[Array, ""]
    coef_dtype: DTypeLike = eqx.field(static=True)
    dual: Dual | None = None

    def resume(self, execution: ExecutionConfig, start: Solution, config: SolverConfig) -> Solution:
        dual = _build_dual(execution, self)
        init = start.coef, start.gradient_coef
        solution, needs_newton, _ = _run_proximal_steps(execution, self, dual, init, config)
        return _run_newton_steps(execution, self, dual, solution, needs_newton, config)[0]

    def attach_derivatives(
        self, execution: ExecutionConfig, solution: Solution, config: SolverConfig
    ) -> tuple[Array, Array | None]:
        is_promoted, c = self.X.dtype != self.coef_dtype, solution.state
        dual = _build_dual(execution, self) if is_promoted or self.dual is None else self.dual
        tangent_config = config.build_tangent_config(execution, solution.info, is_singular=True)
        row_factors = jnp.ones_like(c[:, 0])
        if isinstance(dual, ExactDual) and self.weights is not None:
            dual, row_factors = dual.include_deleted_rows()
        conditions = _OptimalityConditions(dual.build_qp(), row_factors)
        c = attach_implicit_jvp(conditions, c.reshape(-1, 1), config, tangent_config)
        add_tangent = lambda value, x: value + (x - stop_gradient(x))
        values = solution.coef, solution.gradient_coef
        coefficients = dual.compute_coefficients(c.reshape(solution.state.shape))
        return jax.tree.map(add_tangent, values, coefficients)


def _build_dual(execution: ExecutionConfig, fit: _DerivativePenaltyFit) -> Dual:
    weights = get_row_weights(fit.weights, fit.X)
    dual = ExactDual(execution, fit.kernel, fit.X, fit.targets[:, 0], weights, fit.tau, fit.nu)
    if fit.centers is None:
        return dual
    return compress_rows(dual, fit.centers, fit.coef_dtype)


def _count_proximal_steps(G: LinearOperator) -> int:
    """About as many proximal steps as take the time of all Newton steps."""
    if G.size > G.execution.profile.max_direct_size:
        return _MAX_PROXIMAL_STEPS
    count = _NEWTON_COST_RATIO * G.size**3 / (_PRODUCTS_PER_STEP * G.flops + _STEP_OVERHEAD_FLOPS)
    return int(np.clip(count, _MIN_PROXIMAL_STEPS, _MAX_PROXIMAL_STEPS))


def _create_solution(dual: Dual, qp: GroupConstrainedQP, c: Array, info: Info) -> Solution:
    objective_ratio = safe_divide(qp.bound_objective(c), qp.squared_spread)
    return Solution(c, *dual.compute_coefficients(c), objective_ratio, info)


def _run_proximal_steps(
    execution: ExecutionConfig,
    fit: _DerivativePenaltyFit,
    dual: Dual | None,
    init: tuple[Array | None, Array | None],
    config: SolverConfig,
) -> tuple[Solution, Bool[Array, ""], Bool[Array, ""]]:
    """The solution, whether it needs Newton steps, and whether it needs float64."""
    fit, dual, init = stop_gradient((fit, dual, init))
    dual = dual or _build_dual(execution, fit)
    qp, (K, scale), criteria = dual.build_qp(), dual.build_values_block(), config.criteria
    T = Scaling(scale / jnp.sqrt(qp.sigma))
    ridge = prepare_system(config.solver, K, T, config.draw_keys, _RIDGE_SOLVE_COUNT)
    step_limit = jnp.where(criteria.tol != 0, _count_proximal_steps(qp.G), np.int32(MAX_STEP_LIMIT))
    first_criteria = criteria._replace(max_steps=jnp.minimum(criteria.max_steps, step_limit))
    spread_ratio = jnp.sqrt(safe_divide(qp.squared_spread, qp.y @ qp.y))
    linear_criteria = config.linear_criteria._replace(spread_ratio=spread_ratio)
    start = dual.convert_start(*init)
    c, info = qp.run_proximal_gradient(ridge, start, first_criteria, linear_criteria)
    needs_newton = ~info.converged & jnp.isfinite(info.error) & (info.steps < criteria.max_steps)
    solution = _create_solution(dual, qp, c, info)
    return solution, needs_newton, needs_float64(execution, fit, solution, config)


def _run_newton_steps(
    execution: ExecutionConfig,
    fit: _DerivativePenaltyFit,
    dual: Dual | None,
    solution: Solution,
    is_needed: Bool[Array, ""],
    config: SolverConfig,
) -> tuple[Solution, Bool[Array, ""]]:
    """The solution, and whether it needs float64."""
    fit, dual = stop_gradient((fit, dual))
    problem = dual or _build_dual(execution, fit)

    def run_newton() -> Solution:
        qp, c = problem.build_qp(), solution.state
        largest_T = qp.build_scaling(c[:, 1:], qp.min_multipliers, jnp.ones_like(qp.traces))
        system = _prepare_newton_system(qp, largest_T, config)
        root_tol = jnp.sqrt(config.linear_criteria.tol)
        linear_criteria = config.linear_criteria._replace(
            tol=_NEWTON_TOL_RATIO * root_tol,
            stagnation_tol=root_tol,
            max_steps=jnp.int32(_MAX_NEWTON_CG_STEPS),
        )
        c, info = qp.run_interior_point(system, c, solution.info, config.criteria, linear_criteria)
        return _create_solution(problem, qp, c, info)

    result = jax.lax.cond(eqxi.unvmap_any(is_needed), run_newton, lambda: solution)
    return result, needs_float64(execution, fit, result, config)


def _solve(
    execution: ExecutionConfig,
    fit: _DerivativePenaltyFit,
    init: tuple[Array | None, Array | None],
    config: SolverConfig,
) -> tuple[tuple[Array, Array | None], Info]:
    # The exact dual costs nothing to build, so each stage builds its own.
    dual = None if fit.centers is None else execution.run(_build_dual, fit)
    solution, needs_newton, is_inaccurate = execution.run(
        _run_proximal_steps, fit, dual, init, config
    )
    if should_run_stage(needs_newton):
        solution, is_inaccurate = execution.run(
            _run_newton_steps, fit, dual, solution, needs_newton, config
        )
    solution = ensure_accuracy(execution, fit, solution, is_inaccurate, config)
    if is_outermost_trace():
        return (solution.coef, solution.gradient_coef), solution.info
    arguments = dataclasses.replace(fit, dual=dual), solution, is_inaccurate, config
    return execution.run(attach_accurate_derivatives, *arguments), solution.info


class DerivativePenalty(Objective):
    """The data term plus τ(2Ω₁ᴰ(f) + ν‖f‖²_H)."""

    regulariser_name: ClassVar[str] = "tau"

    @property
    def is_linear(self) -> bool:
        return False

    def check_inputs(self, inputs: Inputs, data: Data, *, has_centers: bool) -> None:
        if has_centers and self.loss is not None:
            raise ValueError(
                f"{self.function_name} takes centers only with the squared error. Omit centers "
                "for a matrix-free fit."
            )
        if math.prod(data.regulariser_shape) != 1:
            raise ValueError(
                f"y has shape {(len(inputs), *data.output_shape)}, but {self.function_name} takes "
                "one column. Fit each separately."
            )
        arguments = self.function_name, inputs.kernel, inputs.X, inputs.checks
        require_definite(*arguments)
        require_differentiable(*arguments, order=1)

    def solve(
        self, execution: ExecutionConfig, arguments: FitArguments, config: SolverConfig
    ) -> tuple[Coefficients, Info]:
        if self.loss is not None:
            loss_fit = DerivativeLossFit.from_arguments(arguments)
            return solve_loss_fit(self.function_name, execution, loss_fit, arguments, config)
        kernel, data, regularisers, centers, init = arguments
        assert isinstance(data, ValueData)
        tau, nu = (regularisers[name].reshape(()) for name in ("tau", "nu"))
        fit = _DerivativePenaltyFit(
            kernel, data.X, as_columns(data.y), data.weights, centers, tau, nu, data.X.dtype
        )
        point = data.X.shape[1:]
        entry_count = (1 + math.prod(point)) * len(data.X if centers is None else centers) ** 2
        solve = lambda: _solve(execution, fit, (init[0], init[1]), config)
        options = self.function_name, execution, config, entry_count
        (alpha, beta), info = run_interruptibly(*options, solve)
        alpha = alpha.reshape(len(alpha), *data.output_shape)
        return (alpha, None if beta is None else beta.reshape(*alpha.shape, *point)), info

    def get_default_range(self, scales: Scales) -> tuple[Array, float]:
        # This bounds the covariance of y with any column, so it removes every linear effect.
        return scales.curvature * scales.y * scales.X, _TAU_DECADES

    def get_secondary_defaults(self, get_scales: Callable[[], Scales]) -> dict[str, Array]:
        scales = get_scales()
        return {"nu": _DEFAULT_RELATIVE_NU * scales.kernel / (scales.y * scales.X)}

    def count_center_matrices(self, dimension: int) -> int:
        return CENTER_MATRIX_COUNT + _MATRICES_PER_COORDINATE * dimension

    def select_center_count(self, X: Array, execution: ExecutionConfig) -> int | None:
        if self.loss is not None or len(X) <= execution.profile.max_exact_derivative_rows:
            return None
        entry_bytes = X.dtype.itemsize * self.count_center_matrices(math.prod(X.shape[1:]))
        return int(min(_MAX_AUTOMATIC_CENTERS, math.sqrt(execution.memory / entry_bytes)))


def fit_derivative_penalty(
    kernel: KernelLike,
    X: ArrayLike,
    y: ArrayLike,
    tau: ArrayLike,
    nu: ArrayLike,
    *,
    loss: LossLike | None = None,
    weights: ArrayLike | None = None,
    centers: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    throw: bool = True,
    solver: SolverName = "auto",
    init: Fit | None = None,
    memory: int | None = None,
    mesh: Mesh | None = None,
    backend: Backend = "auto",
    key: Array | None = None,
) -> Fit:
    """Minimise (1/n) Σᵢ (yᵢ − f(xᵢ))² + τ(2 Σₐ ‖∂ₐf‖ₙ + ν‖f‖²_H), where ‖v‖ₙ² = mean(v²).

    The penalty drives whole partial derivatives to zero at the samples. To choose variables
    without tuning, use `select_variables`. The other arguments are those of `fit_ridge`.

    Args:
        kernel: A positive semi-definite, twice differentiable kernel.
        X: The points, of shape (n, *point).
        y: One target for each row.
        tau: τ, greater than zero.
        nu: ν, greater than zero. τν corresponds to ridge's λ.
        loss: What replaces the squared error, as in `fit_ridge`. It excludes `centers`.
        centers: m points or a count, as in `fit_ridge`. Loss and penalty still cover all rows,
            in O(n·d·m²) time and O(d·m²) memory.
        tol: The relative duality gap to reach. The default is 2e-5 in float32 and 1e-11
            in float64, and accepts stagnation at rounding level.
        solver: How the n × n system inside each proximal step is solved.

    Examples:
        >>> X = jax.random.uniform(jax.random.key(0), (60, 3), minval=-1)
        >>> f = kj.fit_derivative_penalty(kj.Polynomial(2), X, X[:, 0] ** 2, tau=0.02, nu=0.01)
        >>> (f.derivative_norms() > 1e-2).tolist()
        [True, False, False]
    """
    raw = arrays.as_numeric_array("y", y)
    inputs = Inputs(kernel, X, raw, weights=weights, init=init)
    objective = DerivativePenalty("fit_derivative_penalty", loss=normalise_loss(loss))
    data = read_data(inputs, raw, weights, objective.loss)
    options = FitOptions(centers, tol, max_steps, throw, solver, init, memory, mesh, backend, key)
    return run_fit(objective, inputs, data, {"tau": tau, "nu": nu}, options)
