"""The steps that the linear fits share: ridge and ℓ², exact or with centers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from .._kernels.base import Kernel
from .._module import is_outermost_trace
from .._operators.execution import ExecutionConfig
from .._operators.gram import Gram
from .._solvers import progress
from .._solvers.augmented import AugmentedSystem
from .._solvers.implicit import TangentSolveConfig, attach_implicit_jvp
from .._solvers.least_squares import NormalEquations
from .._solvers.linear import PreparedSystem
from .._solvers.precision import attach_mixed_precision_jvp
from .._solvers.protocols import LeastSquaresOperator, Scaling
from .._solvers.refinement import (
    LinearProblem,
    can_resolve_gradient,
    is_ill_conditioned,
    solve_and_verify,
)
from .._solvers.termination import Info, StopReason, merge_infos
from .config import SolverConfig, run_interruptibly

_MAX_REPEATED_ENTRIES = 2**24
"""Outside jit, float64 refinement is compiled only if a first run needs it, unless the second run
would have to repeat a solve with more kernel entries than this."""

_FLOAT64_TOL_RATIO = 1e-2
"""The tolerance of a tangent solve in float64, over that of the float32 fit."""

_SAMPLE_ROW_COUNT = 16
"""The rows of a kernel matrix from which the size of its entries is estimated."""

type _Aux = tuple[NormalEquations, Array, Array | None]
"""The arguments `system`, `coef` and `residuals` of `LeastSquaresFit.attach_step`."""


class LinearFit(LinearProblem):
    """An objective whose λ has shape (), (k,) for a path, or (1, t) for one for each output."""

    lam: Float[Array, "*path"]
    execution: ExecutionConfig = eqx.field(static=True)

    @property
    @abc.abstractmethod
    def scaling(self) -> Scaling:
        """The T of the system T G T + I."""

    @abc.abstractmethod
    def prepare_system(self, config: SolverConfig, is_path: bool) -> PreparedSystem:
        """For a path, the system must be cheap to rescale."""

    def solve(
        self, system: PreparedSystem, config: SolverConfig, start: Array | None
    ) -> tuple[Float[Array, "m t"], Info, Float[Array, " t"]]:
        """The results of `solve_and_verify`."""
        can_refine = config.can_use_float64
        return solve_and_verify(self, system, config.criteria, start, can_refine=can_refine)

    def attach_derivatives(
        self, coef: Array, system: PreparedSystem, config: TangentSolveConfig
    ) -> Array:
        return attach_implicit_jvp(self, coef, system, config)


class LeastSquaresFit(LinearFit):
    """F = gain²·(the gradient of the loss) + (that of the penalty), solved by `NormalEquations`."""

    correction_tol: ClassVar[float] = 0.1
    """Its preconditioned residual is about the error of the fitted values, so this suffices."""

    @property
    @abc.abstractmethod
    def gain(self) -> Float[Array, ""]: ...

    @property
    @abc.abstractmethod
    def operator(self) -> LeastSquaresOperator: ...

    @abc.abstractmethod
    def compute_loss_gradient(self, residuals: Float[Array, "n t"]) -> Float[Array, "m t"]: ...

    def compute_penalty_gradient(self, coef: Array) -> Float[Array, "m t"]:
        return coef

    def compute_stationarity(self, coef: Array, residuals: Array) -> Array:
        penalty = self.compute_penalty_gradient(coef)
        return self.gain**2 * self.compute_loss_gradient(residuals) + penalty

    def compute_residual(self, x: Array, aux: _Aux) -> Array:
        """The equations of `AugmentedSystem`. x is the step from the solution in `aux`."""
        system, solution, exact_residuals = aux
        coef = solution + system.A.apply_basis(x[: len(solution)])
        actual_residuals = self.compute_fitted_values(coef) - self.targets
        residuals = stop_gradient(actual_residuals if exact_residuals is None else exact_residuals)
        residuals += x[len(solution) :]
        # F times a factor of one, which moves λ from the term that cancels to the penalty.
        gain = stop_gradient(self.gain)
        penalty = (gain / self.gain) ** 2 * self.compute_penalty_gradient(coef)
        stationarity = gain**2 * self.compute_loss_gradient(residuals) + penalty
        return jnp.concatenate([stationarity, residuals - actual_residuals])

    def prepare_jacobian(self, x: Array, aux: _Aux) -> AugmentedSystem:
        return AugmentedSystem(aux[0])

    def attach_derivatives(
        self, coef: Array, system: PreparedSystem, config: TangentSolveConfig
    ) -> Array:
        assert isinstance(system, NormalEquations)
        if coef.dtype.itemsize > 4:
            return self.attach_step(coef, system, config)
        return attach_mixed_precision_jvp(
            (self, coef, system, config),
            coef,
            needs_float64=lambda x: x[0].needs_float64_derivative(x[1], x[2]),
            float32_fn=lambda x: x[0].attach_step(*x[1:]),
            float64_fn=lambda x: x[0]._check_and_attach_step(*x[1:]),
        )

    def needs_float64_derivative(self, coef: Array, system: NormalEquations) -> Bool[Array, ""]:
        return is_ill_conditioned(self, system, coef)

    def _check_and_attach_step(
        self, coef: Array, system: NormalEquations, config: TangentSolveConfig
    ) -> Array:
        is_valid = config.is_valid & can_resolve_gradient(
            *stop_gradient((self, coef)), config.criteria.spread_ratio
        )
        criteria = config.criteria._replace(
            tol=_FLOAT64_TOL_RATIO * jnp.asarray(config.criteria.tol)
        )
        config = dataclasses.replace(config, criteria=criteria, is_valid=is_valid)
        return self.attach_step_in_float64(coef, system, config)

    def attach_step_in_float64(
        self, coef: Array, system: NormalEquations, config: TangentSolveConfig
    ) -> Array:
        """For promoted arguments. It keeps the preconditioner and recomputes the matrix."""
        constant = stop_gradient(self)
        system = eqx.tree_at(lambda s: (s.A, s.T), system, (constant.operator, constant.scaling))
        return self.attach_step(coef, system, config)

    def attach_step(
        self,
        coef: Array,
        system: NormalEquations,
        config: TangentSolveConfig,
        residuals: Array | None = None,
    ) -> Array:
        """`coef` plus a step of zero that has the derivatives of the solution.

        `residuals` are those of the exact solution, if `coef` is only an approximation to it.
        """
        # Derived from coef, as under vmap a custom rule needs its value batched like its tangent.
        zero = jnp.broadcast_to(0 * coef[:1], (len(coef) + len(self.targets), coef.shape[1]))
        step = attach_implicit_jvp(self, zero, (system, coef, residuals), config)
        return coef + system.A.apply_basis(step[: len(coef)])


def estimate_entry_scales(
    kernel: Kernel, X: Array, Z: Array, execution: ExecutionConfig
) -> Float[Array, " m"]:
    """The root mean square of each column of K(X, Z), from a sample of its rows."""
    K = Gram(kernel, X[:: -(-len(X) // _SAMPLE_ROW_COUNT)], Z, execution).materialise()
    return jnp.sqrt(jnp.square(K).mean(0))


def solve_linear_fit(
    problem: LinearFit, start: Float[Array, "m t"] | None, config: SolverConfig, is_singular: bool
) -> tuple[Float[Array, "*path m t"], Info]:
    """The differentiable solution. The values of λ in a path share each tile.

    `is_singular` says whether some weights may be zero.
    """
    replace_lam = lambda lam: eqx.tree_at(lambda p: p.lam, problem, lam)
    is_path, start = problem.lam.ndim > 0, stop_gradient(start)
    shared_system = stop_gradient(replace_lam(problem.lam.min())).prepare_system(config, is_path)

    def solve(problem: LinearFit, start: Array | None) -> tuple[Array, Info]:
        constant = stop_gradient(problem)
        system = shared_system.rescale(constant.scaling) if is_path else shared_system
        coef, info, spread_ratio = constant.solve(system, config, start)
        tangent_config = config.build_tangent_config(
            problem.execution, info, is_singular=is_singular, spread_ratio=spread_ratio.min()
        )
        return problem.attach_derivatives(coef, system, tangent_config), info

    def solve_output(lam: Array, y: Array, start: Array | None) -> tuple[Array, Info]:
        single = eqx.tree_at(lambda p: p.targets, replace_lam(lam), y[:, None])
        coef, info = solve(single, None if start is None else start[:, None])
        return coef[:, 0], info

    if problem.lam.ndim == 2:
        coef, infos = jax.vmap(solve_output, (0, 1, 1), (1, 0))(
            problem.lam[0], problem.targets, start
        )
        return coef, merge_infos(infos)
    if is_path:
        return jax.vmap(lambda lam: solve(replace_lam(lam), start))(problem.lam)
    return solve(problem, start)


def run_linear_fit[T](
    caller: str,
    execution: ExecutionConfig,
    config: SolverConfig,
    core: Callable[..., tuple[T, Info]],
    *args: PyTree[Array],
    entry_count: int,
    resume_from: Callable[[T], PyTree[Array]] | None = None,
) -> tuple[T, Info]:
    """Run `core(execution, *args, config)`, whose kernel matrix has `entry_count` entries.

    `resume_from(result)` gives the arguments for a run that starts from `result`.
    """

    def solve() -> tuple[T, Info]:
        can_run_twice = resume_from is not None or entry_count <= _MAX_REPEATED_ENTRIES
        if not (config.can_use_float64 and can_run_twice and is_outermost_trace()):
            return execution.run(core, *args, config)
        result, info = execution.run(core, *args, config.replace(can_use_float64=False))
        is_final = (np.asarray(info.stop_reason) != StopReason.INACCURATE).all()
        if is_final or progress.is_interrupted():
            return result, info
        if resume_from is None:
            return execution.run(core, *args, config)
        result, last_info = execution.run(core, *resume_from(result), config)
        return result, last_info._replace(steps=info.steps + last_info.steps)

    return run_interruptibly(caller, execution, config, entry_count, solve)
