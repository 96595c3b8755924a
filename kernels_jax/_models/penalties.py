"""The coefficient fit with an ℓq penalty for q < 2, or with a custom proximal map."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from .._kernels.base import Kernel
from .._linalg import compute_max_abs, get_epsilon, safe_divide, tree_where
from .._module import Module, is_outermost_trace
from .._operators.execution import ExecutionConfig
from .._operators.gram import Gram
from .._solvers.cg import compute_column_norms
from .._solvers.implicit import Equation, attach_implicit_jvp
from .._solvers.least_squares import NormalEquations, approximate_row_space
from .._solvers.linear import SolverName, should_factorise
from .._solvers.protocols import Scaling
from .._solvers.refinement import compute_squared_spread
from .._solvers.semismooth_newton import PenalisedLeastSquares, Penalty, PowerPenalty
from .._solvers.termination import (
    Info,
    StoppingCriteria,
    StopReason,
    create_direct_info,
    merge_infos,
)
from .config import SolverConfig
from .escalation import (
    ProximalFit,
    Solution,
    attach_accurate_derivatives,
    ensure_accuracy,
    needs_float64,
    should_run_stage,
)
from .fit import get_row_weights
from .loss_data import PromotableClosure

_FIRST_WORKING_SET, _WORKING_SET = 256, 768
"""The columns of an ℓ¹ Newton step, in a first attempt outside jit and otherwise."""

_MIN_ROWS_PER_COLUMN = 1.5
"""A working set saves time only if n is this many times its size."""

_WORKING_SET_COPY_COUNT, _JACOBIAN_COPY_COUNT = 3, 4
"""The arrays of that size which a Newton step holds, and a derivative with `prox=`."""

_SUPPORT_EXPONENT = 1.5
"""Coefficients below ε to this power, relative to the largest, are outside the support."""

_MIN_SMOOTH_EXPONENT = 1.5
"""For a smaller q, the derivative of a float32 fit is always taken in float64."""

_MAX_COEFFICIENT_SLOPE = 1e15
"""The derivative of a scaled coefficient in its weight is clipped to between this and its
reciprocal. For q near one it would overflow, and a tangent of zero would then give NaN."""

_FIXED_POINT_STEP = 1e3
"""The step of the fixed-point equation for a custom prox, in units of 1/‖A‖²."""

type _Aux = tuple[Float[Array, ""], SolverConfig]
"""‖A‖², and the options."""


class _CustomProxPenalty(Penalty):
    """strength·P(scale·x) / scale², for the P whose proximal map is `fn`."""

    fn: PromotableClosure
    strength: Float[Array, ""]
    scale: Float[Array, ""]

    def prox(self, v: Array, step: Array) -> Array:
        return (self.fn(self.scale * v, self.strength * step) / self.scale).astype(v.dtype)


class _OptimalityConditions(Equation):
    """For ½‖√w(Kx − y)‖² + P(x), where x and y are divided by the largest target."""

    kernel: Kernel
    X: Float[Array, "n *point"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    execution: ExecutionConfig = eqx.field(static=True)
    penalty: Penalty

    @property
    def K(self) -> Gram:
        return Gram(self.kernel, self.X, None, self.execution)

    @property
    def row_mask(self) -> Float[Array, " n"]:
        return (self.weights > 0).astype(self.weights.dtype)

    def compute_loss_gradient(self, x: Float[Array, "n 1"]) -> Float[Array, "n 1"]:
        return self.K.apply_normal_operator(x, self.weights, self.y[:, None])

    def build_problem(self) -> PenalisedLeastSquares:
        K, root_weights = self.K.cache_if_beneficial(), jnp.sqrt(self.weights)
        squared_spread = compute_squared_spread(self.y, self.weights)
        return PenalisedLeastSquares(
            K, root_weights, self.row_mask, root_weights * self.y, squared_spread, self.penalty
        )


class _PowerConditions(_OptimalityConditions):
    """The gradient is zero on the support, which is held constant."""

    penalty: PowerPenalty

    def _compute_hessian_diagonal(self, x: Array, curvature: Array) -> tuple[Array, Array, Array]:
        """The support, a floor on the penalty's Hessian, and the inverse of that Hessian.

        They only scale an equation that is zero at the solution, so they need no derivative.
        """
        x, c, q = stop_gradient(x), stop_gradient(self.penalty.c)[:, None], self.penalty.q
        threshold = get_epsilon(x) ** _SUPPORT_EXPONENT
        support = jnp.abs(x) > threshold * compute_max_abs(x)
        # For ℓ¹ the floor selects one solution where columns repeat.
        floor = threshold * curvature
        penalty_hessian = c * q * (q - 1) * jnp.where(support, jnp.abs(x), 1) ** (q - 2)
        return support, floor, jnp.where(support, 1 / (penalty_hessian + floor), 0)

    def _compute_deleted_coefficients(self, loss_gradient: Array) -> Array:
        """The coefficients of rows of zero weight, with their one-sided derivative in that weight.

        For q > 1 a coefficient is proportional to its weight near zero. For q = 1 it stays zero, or
        else jumps and has no derivative.
        """
        q = self.penalty.q
        if q == 1:
            return jnp.zeros_like(loss_gradient)
        ratio = jnp.abs(loss_gradient) / (q * self.penalty.c[:, None])
        ratio = jnp.clip(
            ratio, _MAX_COEFFICIENT_SLOPE ** (1 - q), _MAX_COEFFICIENT_SLOPE ** (q - 1)
        )
        return -self.weights[:, None] * jnp.sign(loss_gradient) * ratio ** (1 / (q - 1))

    def compute_residual(self, x: Array, aux: _Aux) -> Array:
        support, floor, inverse_hessian = self._compute_hessian_diagonal(x, aux[0])
        c, q, magnitude = self.penalty.c[:, None], self.penalty.q, jnp.where(support, jnp.abs(x), 1)
        loss_gradient = self.compute_loss_gradient(x)
        gradient = loss_gradient + c * q * jnp.sign(x) * magnitude ** (q - 1)
        step = inverse_hessian * (gradient + floor * (x - stop_gradient(x)))
        deleted = self._compute_deleted_coefficients(loss_gradient)
        return jnp.where(support, step, x - jnp.where(self.weights[:, None] > 0, 0, deleted))

    def prepare_jacobian(self, x: Array, aux: _Aux) -> NormalEquations:
        T = jnp.sqrt(self._compute_hessian_diagonal(x, aux[0])[2][:, 0])
        K, gain = self.K.cache_if_beneficial(), jnp.ones((), T.dtype)
        root_weights = jnp.sqrt(self.weights)
        approximation = approximate_row_space(K, root_weights, T, gain, "auto", aux[1].draw_keys)
        return NormalEquations(Scaling(T), K, self.weights, approximation, gain)


class _DenseJacobian(Module):
    J: Float[Array, "n n"]
    lu: tuple[Array, Array]

    def _solve(self, B: Array, criteria: StoppingCriteria, transposed: bool) -> tuple[Array, Info]:
        X, scale = jsl.lu_solve(self.lu, B, trans=int(transposed)), compute_max_abs(B)
        residual = (self.J.T if transposed else self.J) @ X - B
        error = safe_divide(compute_column_norms(residual / scale), compute_column_norms(B / scale))
        return X, create_direct_info(criteria, error.max())

    def solve_weighted(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]:
        return self._solve(B, criteria, transposed=False)

    def solve_weighted_transposed(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]:
        return self._solve(B, criteria, transposed=True)


class _ProxConditions(_OptimalityConditions):
    """x is a fixed point of the proximal gradient step, whatever its size."""

    penalty: _CustomProxPenalty

    def compute_residual(self, x: Array, aux: _Aux) -> Array:
        step = _FIXED_POINT_STEP / aux[0]
        mask = self.row_mask[:, None]
        stepped = x - step * mask * self.compute_loss_gradient(mask * x)
        return x - self.penalty.prox(stepped[:, 0], step)[:, None]

    def prepare_jacobian(self, x: Array, aux: _Aux) -> _DenseJacobian:
        byte_count = _JACOBIAN_COPY_COUNT * len(x) ** 2 * x.dtype.itemsize
        request = "A derivative through a fit with prox="
        self.execution.require_memory(request, byte_count, "Use fewer rows.")
        J = jax.jacfwd(lambda x: self.compute_residual(x[:, None], aux)[:, 0])(x[:, 0])
        J += get_epsilon(J) * jnp.eye(len(x), dtype=J.dtype)
        return _DenseJacobian(J, jsl.lu_factor(J))


class _Method(Module):
    """The columns of a Newton step, or zero for none, and whether FISTA may follow."""

    width: int = eqx.field(static=True)
    allows_fista: bool = eqx.field(static=True)


class PenalisedFit(ProximalFit):
    """The penalty is given by `prox`, or else by `q`. `Solution.state` is ‖A‖²."""

    lam: Float[Array, "..."]
    prox: PromotableClosure | None
    q: float = eqx.field(static=True)

    def choose_newton_width(self, execution: ExecutionConfig, solver: SolverName) -> int:
        n, itemsize = len(self.X), self.X.dtype.itemsize
        if self.q == 1 and solver == "auto" and n > _MIN_ROWS_PER_COLUMN * _WORKING_SET:
            fits = _WORKING_SET_COPY_COUNT * n * _WORKING_SET * itemsize <= execution.memory
            return _WORKING_SET if fits else 0
        return n if should_factorise(solver, n, 2 * itemsize, execution) else 0

    @property
    def column_lams(self) -> Float[Array, " t"]:
        return jnp.broadcast_to(self.lam.ravel(), self.targets.shape[1:])

    def build_conditions(
        self, execution: ExecutionConfig, y: Float[Array, " n"], lam: Float[Array, ""]
    ) -> tuple[_OptimalityConditions, Float[Array, ""]]:
        """The conditions for one column of targets, and the scale that they are divided by."""
        w, q = get_row_weights(self.weights, self.X), self.q
        scale = compute_max_abs(jnp.where(w > 0, y, 0))
        data = self.kernel, self.X, y / scale, w, execution
        if self.prox is not None:
            penalty = _CustomProxPenalty(self.prox, lam * w.sum() / 2, scale)
            return _ProxConditions(*data, penalty), scale
        c = lam / 2 * w.sum() ** q * jnp.where(w > 0, w, 1) ** (1 - q)
        return _PowerConditions(*data, PowerPenalty(c * scale ** (q - 2), q)), scale

    def resume(self, execution: ExecutionConfig, start: Solution, config: SolverConfig) -> Solution:
        method = _Method(self.choose_newton_width(execution, config.solver), allows_fista=True)
        return _solve(execution, self, start.coef, method, config)[0]

    def attach_derivatives(
        self, execution: ExecutionConfig, solution: Solution, config: SolverConfig
    ) -> tuple[Float[Array, "n t"], None]:
        tangent_config = config.build_tangent_config(execution, solution.info, is_singular=True)

        def attach(column: tuple[Array, Array, Array]) -> Array:
            conditions, scale = self.build_conditions(execution, column[0], column[2])
            x, aux = column[1][:, None] / scale, (solution.state, config)
            x = attach_implicit_jvp(conditions, x, aux, tangent_config)[:, 0]
            mask = 1 if self.prox is None else conditions.row_mask
            return column[1] + scale * mask * (x - stop_gradient(x))

        return jax.lax.map(attach, (self.targets.T, solution.coef.T, self.column_lams)).T, None

    @property
    def has_sensitive_support(self) -> bool:
        return self.q < _MIN_SMOOTH_EXPONENT


def _minimise(
    problem: PenalisedLeastSquares,
    x: Array,
    curvature: Array,
    method: _Method,
    config: SolverConfig,
) -> tuple[Array, Info]:
    criteria = config.criteria
    if not method.width:
        return problem.run_proximal_gradient(x, curvature, criteria)
    keys = config.draw_keys(len(x)).astype(x.dtype)
    x, info = problem.run_proximal_point(x, method.width, curvature, keys, criteria)
    if not method.allows_fista:
        return x, info
    # Where rounding error stops Newton steps, float64 helps and proximal gradient steps do not.
    has_stagnated = info.stop_reason == int(StopReason.STAGNATION)
    is_final = info.converged | (has_stagnated & config.can_use_float64)
    criteria = criteria._replace(max_steps=jnp.where(is_final, -1, criteria.max_steps - info.steps))
    later_x, later_info = problem.run_proximal_gradient(x, curvature, criteria)
    steps = info.steps + jnp.maximum(later_info.steps, 0)
    x, info = tree_where(later_info.error < info.error, (later_x, later_info), (x, info))
    return x, info._replace(steps=steps)


def _solve(
    execution: ExecutionConfig,
    fit: PenalisedFit,
    start: Float[Array, "n t"] | None,
    method: _Method,
    config: SolverConfig,
) -> tuple[Solution, Bool[Array, ""]]:
    """The solution, and whether it needs float64."""
    fit, start = stop_gradient((fit, jnp.zeros_like(fit.targets) if start is None else start))

    def solve_column(column: tuple[Array, Array, Array]) -> tuple[Array, Array, Array, Info]:
        conditions, scale = fit.build_conditions(execution, column[0], column[2])
        problem, mask = conditions.build_problem(), conditions.row_mask
        curvature = problem.estimate_curvature()
        x, info = _minimise(problem, mask * column[1] / scale, curvature, method, config)
        objective = problem.penalty.bound_objective(x, problem.y - problem.multiply(x), problem.y)
        return scale * mask * x, curvature, safe_divide(objective, problem.squared_spread), info

    coef, curvatures, ratios, infos = jax.lax.map(
        solve_column, (fit.targets.T, start.T, fit.column_lams)
    )
    solution = Solution(curvatures[0], coef.T, None, ratios.max(), merge_infos(infos))
    return solution, needs_float64(execution, fit, solution, config)


def solve_penalised_fit(
    execution: ExecutionConfig,
    fit: PenalisedFit,
    start: Float[Array, "n t"] | None,
    config: SolverConfig,
) -> tuple[Float[Array, "n t"], Info]:
    width, is_concrete = fit.choose_newton_width(execution, config.solver), is_outermost_trace()
    result = None
    if width and is_concrete and float(config.criteria.tol) > 0:  # type: ignore[arg-type]
        # Most fits need only this much, which compiles and runs several times faster.
        is_large = fit.q == 1 and config.solver == "auto" and len(fit.X) > 2 * _FIRST_WORKING_SET
        method = _Method(_FIRST_WORKING_SET if is_large else width, allows_fista=False)
        result = execution.run(_solve, fit, start, method, config)
    if result is None or should_run_stage(~result[0].info.converged):
        result = execution.run(_solve, fit, start, _Method(width, allows_fista=True), config)
    solution = ensure_accuracy(execution, fit, result[0], result[1], config)
    if is_concrete:
        return solution.coef, solution.info
    coef, _ = execution.run(attach_accurate_derivatives, fit, solution, result[1], config)
    return coef, solution.info
