"""Exact inference, from a Cholesky factor of B = T K T + I or by preconditioned CG."""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from ..._linalg import get_epsilon, safe_divide
from ..._module import Module
from ..._solvers import lanczos
from ..._solvers.implicit import Equation, TangentSolveConfig, attach_implicit_jvp
from ..._solvers.linear import (
    DIRECT_MATRIX_COUNT,
    FactorisedSystem,
    NystromSystem,
    PreparedSystem,
    factorise_shifted,
    prepare_system,
    should_factorise,
)
from ..._solvers.nystrom import Nystrom
from ..._solvers.surrogate import attach_surrogate_jvp
from ..._solvers.termination import Info, StoppingCriteria
from ..config import SolverConfig
from ..linear import solve_linear_fit
from ..ridge import RidgeFit
from .model import Checked, Model, Posterior, Probes, contract_columns

_DIRECT_SIZE_RATIO = 4
"""`solver="auto"` factorises this many times the rows that ridge does. A variance then takes half
of a product with K, where CG takes ten or more."""

_LOGDET_TOLERANCES = {4: 3e-3, 8: 1e-5}
"""The `tol` of `estimate_logdet`, by the bytes in a float."""

_MAX_ROW_GROWTH = 1.25
"""Once the rows have grown by this factor, the preconditioner's pivots are chosen again."""

_DERIVATIVE_TOL_RATIO = 0.1
"""A derivative of a variance v is of first order in the error of the solve. Its relative error is
about √`tol` if that solve's tolerance is `tol` times this ratio times v / k(z, z)."""

type _Trace = tuple[Float[Array, "n s"], Float[Array, "n s"], Float[Array, "n s"] | None]
"""Z, B⁻¹Z and R with E[Z Rᵀ] = I, so that tr(B⁻¹M) ≈ tr((B⁻¹Z)ᵀ M R). R is None if Z = I."""


class _PreparedRidgeFit(RidgeFit):
    system: PreparedSystem

    def prepare_system(self, config: SolverConfig, is_path: bool) -> PreparedSystem:
        return self.system


class _SymmetricJacobian(Module):
    system: PreparedSystem

    def solve_weighted(
        self, B: Array, criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Array, Info]:
        return self.system.solve(B, criteria)

    solve_weighted_transposed = solve_weighted


class _LinearEquation(Equation):
    """B x = rhs."""

    model: Model
    rhs: Float[Array, "n s"]

    def compute_residual(self, x: Array, aux: _SymmetricJacobian) -> Array:
        return self.model.matmul(x) - self.rhs


def _compute_cross_covariance(model: Model, Z: Array) -> Float[Array, "n k"]:
    return model.T(model.create_gram(Z, model.X).materialise().T)


class ExactPosterior(Posterior):
    """Its private methods take a model without derivatives."""

    @abc.abstractmethod
    def _build_system(self, model: Model) -> PreparedSystem: ...

    @abc.abstractmethod
    def _solve_cross_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> Array:
        """B⁻¹ rhs, as accurately as a derivative of the variances needs."""

    @abc.abstractmethod
    def _explain_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> tuple[Array, Array, Array]:
        """Two matrices whose `contract_columns` is rhsᵀB⁻¹rhs, and whether they converged."""

    @abc.abstractmethod
    def _compute_logdet(
        self, model: Model, config: SolverConfig, probes: Probes
    ) -> tuple[Array, _Trace | None, Array]:
        """log det B, the trace estimate that it yields, if any, and whether it converged."""

    def _estimate_trace(self, model: Model, config: SolverConfig, probes: Probes) -> _Trace:
        trace = self._compute_logdet(model, config, probes)[1]
        assert trace is not None
        return trace

    def _attach_solve(self, model: Model, config: SolverConfig, rhs: Array, x: Array) -> Array:
        """x = B⁻¹ rhs, with its derivatives."""
        jacobian = _SymmetricJacobian(self._build_system(stop_gradient(model)))
        is_valid = jnp.asarray(config.is_valid)
        options = config.linear_criteria, is_valid, False, config.throw, model.execution
        equation = _LinearEquation(model, rhs)
        return attach_implicit_jvp(equation, x, jacobian, TangentSolveConfig(*options))

    def solve_mean(
        self, model: Model, config: SolverConfig, start: Array | None
    ) -> tuple[Array, Info]:
        system, lam = self._build_system(stop_gradient(model)), jnp.ones((), model.Y.dtype)
        fields = model.Y, model.precisions, None, lam, model.execution, model.kernel, model.X
        return solve_linear_fit(_PreparedRidgeFit(*fields, system), start, config, is_singular=True)

    def compute_covariance(
        self, model: Model, config: SolverConfig, Z: Array, tol: Array, is_diagonal: bool
    ) -> Checked:
        constant, points = stop_gradient((model, Z))
        prior = constant.compute_prior_covariance(points, is_diagonal)
        rhs = _compute_cross_covariance(constant, points)
        variances = prior if is_diagonal else jnp.diagonal(prior)
        left, right, converged = self._explain_covariance(constant, config, rhs, variances, tol)
        value = prior - contract_columns(left, right, is_diagonal)
        build = functools.partial(_build_covariance_surrogate, is_diagonal=is_diagonal)
        aux = self, config, variances, tol
        return attach_surrogate_jvp((model, Z), aux, value, build_surrogate=build), converged

    def compute_log_likelihood(
        self, model: Model, config: SolverConfig, coef: Array, probes: Probes
    ) -> Checked:
        constant = stop_gradient(model)
        logdet, trace, converged = self._compute_logdet(constant, config, probes)
        U = constant.T.apply_pseudoinverse(stop_gradient(coef))
        # Unlike yᵀα, this form is of second order in the error of α.
        data_fit = (U * (2 * constant.T(constant.Y) - constant.matmul(U))).sum()
        value = -(data_fit + U.shape[1] * logdet) / 2
        aux = self, config, coef, probes, trace
        value = attach_surrogate_jvp(model, aux, value, build_surrogate=_build_likelihood_surrogate)
        return value + model.compute_log_normaliser(), converged

    def condition_samples(
        self, model: Model, config: SolverConfig, prior: Callable[[Array], Array], key: Array
    ) -> Checked:
        values = prior(model.X)
        rhs = model.T(values) + jax.random.normal(key, values.shape, values.dtype)
        system = self._build_system(stop_gradient(model))
        x, info = system.solve(stop_gradient(rhs), config.linear_criteria)
        return -model.T(self._attach_solve(model, config, rhs, x)), info.converged


def _build_covariance_surrogate(
    inputs: tuple[Model, Array],
    aux: tuple[ExactPosterior, SolverConfig, Array, Array],
    is_diagonal: bool,
) -> Callable[[tuple[Model, Array]], Array]:
    """The error covariance of the linear predictor whose weights x are optimal at `inputs`."""
    posterior, config, prior_variances, tol = aux
    rhs = _compute_cross_covariance(*inputs)
    constant, constant_rhs = stop_gradient((inputs[0], rhs))
    x = posterior._solve_cross_covariance(constant, config, constant_rhs, prior_variances, tol)
    x = posterior._attach_solve(inputs[0], config, rhs, x)

    def compute_error_covariance(inputs: tuple[Model, Array]) -> Array:
        model, Z = inputs
        excess = model.matmul(x) - 2 * _compute_cross_covariance(model, Z)
        prior = model.compute_prior_covariance(Z, is_diagonal)
        return prior + contract_columns(x, excess, is_diagonal)

    return compute_error_covariance


def _build_likelihood_surrogate(
    model: Model, aux: tuple[ExactPosterior, SolverConfig, Array, Probes, _Trace | None]
) -> Callable[[Model], Array]:
    """Both terms share one pass over K."""
    posterior, config, coef, probes, trace = aux
    Z, solution, R = trace or posterior._estimate_trace(stop_gradient(model), config, probes)
    solution = posterior._attach_solve(model, config, Z, solution)
    T, precisions = model.T, model.precisions
    U, output_count = T.apply_pseudoinverse(coef), coef.shape[1]

    def compute_surrogate(model: Model) -> Array:
        # The noise varies on the diagonal. Varying T would add variance to the estimate.
        noise = jnp.where(precisions > 0, safe_divide(precisions, model.precisions), 1)
        if R is None:
            B = T(T(model.G.materialise()).T) + jnp.diag(noise)
            form = (compute_likelihood_cotangent(solution, U) * B).sum()
        else:
            left, V = (jnp.concatenate([U, A], 1) for A in (-output_count * solution, R))
            form = (left * (T(model.G.matmul(T(V))) + noise[:, None] * V)).sum() / 2
        return form + output_count / 2 * jnp.log(noise).sum() - (U * T(model.Y)).sum()

    return compute_surrogate


def compute_likelihood_cotangent(
    inverse: Float[Array, "n n"], U: Float[Array, "n t"]
) -> Float[Array, "n n"]:
    """The derivative of the log likelihood with respect to B, for U = B⁻¹ T Y."""
    return (U @ U.T - U.shape[1] * inverse) / 2


class DensePosterior(ExactPosterior):
    cholesky: Float[Array, "n n"]

    @classmethod
    def factorise(cls, B: Float[Array, "n n"]) -> "DensePosterior":
        return cls(jax.lax.linalg.cholesky(B, symmetrize_input=False))

    def whiten(self, V: Float[Array, "n s"]) -> Float[Array, "n s"]:
        return jsl.solve_triangular(self.cholesky, V, lower=True)

    def compute_logdet(self) -> Float[Array, ""]:
        return 2 * jnp.log(jnp.diagonal(self.cholesky)).sum()

    def invert(self, V: Float[Array, "n s"]) -> tuple[Array, Array, Array]:
        """B⁻¹, B⁻¹V and `whiten(V)`, from one triangular solve."""
        root = self.whiten(jnp.eye(len(V), dtype=V.dtype))
        whitened = root @ V
        return root.T @ root, (whitened.T @ root).T, whitened

    def _build_system(self, model: Model) -> FactorisedSystem:
        return FactorisedSystem(model.T, self.cholesky, model.G)

    def append_rows(self, model: Model, config: SolverConfig, count: int) -> Posterior:
        if not _should_factorise(model, config):
            return build_exact_posterior(model, config)
        cross = _compute_cross_covariance(model, model.X[-count:])
        cross = cross * model.T.diagonal[None, -count:]
        border = self.whiten(cross[:-count]).T
        schur = cross[-count:] + jnp.eye(count, dtype=cross.dtype) - border @ border.T
        corner = self.factorise(schur).cholesky
        return DensePosterior(
            jnp.block([[self.cholesky, jnp.zeros_like(border.T)], [border, corner]])
        )

    def _solve_cross_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> Array:
        return jsl.cho_solve((self.cholesky, True), rhs)

    def _explain_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> tuple[Array, Array, Array]:
        whitened = self.whiten(rhs)
        return whitened, whitened, jnp.array(True)

    def _compute_logdet(
        self, model: Model, config: SolverConfig, probes: Probes
    ) -> tuple[Array, None, Array]:
        return self.compute_logdet(), None, jnp.array(True)

    def _estimate_trace(self, model: Model, config: SolverConfig, probes: Probes) -> _Trace:
        n, dtype = len(self.cholesky), self.cholesky.dtype
        if config.solver == "direct" or n <= model.execution.profile.max_direct_size:
            return jnp.eye(n, dtype=dtype), self.invert(model.Y)[0], None
        # The inverse would take nine times as long as the factor did.
        signs = jax.random.rademacher(probes.get_key(), (n, probes.count), dtype)
        solution = jsl.solve_triangular(self.cholesky, signs, lower=True, trans="T")
        return self.cholesky @ signs, solution, solution / probes.count


class IterativePosterior(ExactPosterior):
    """`pivoted_row_count` is the number of rows among which the pivots were chosen."""

    preconditioner: Nystrom
    pivoted_row_count: int = eqx.field(static=True)

    def _build_system(self, model: Model) -> NystromSystem:
        return NystromSystem(model.T, model.G.cache_if_beneficial(), self.preconditioner)

    def append_rows(self, model: Model, config: SolverConfig, count: int) -> Posterior:
        if len(model.X) > _MAX_ROW_GROWTH * self.pivoted_row_count:
            return build_exact_posterior(model, config)
        old, new = model.X[:-count], model.X[-count:]
        diagonal = model.compute_prior_covariance(new, is_diagonal=True)
        factor = self.preconditioner.factor.append_rows(model.create_gram(old, new), diagonal)
        return IterativePosterior(Nystrom(factor, model.T), self.pivoted_row_count)

    def _solve_cross_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> Array:
        def get_max_error(explained: Array) -> Array:
            variances = _bound_variances(prior_variances, explained, tol)
            return _DERIVATIVE_TOL_RATIO * tol * variances * safe_divide(variances, prior_variances)

        system, max_steps = self._build_system(model), config.linear_criteria.max_steps
        result = lanczos.run_quadrature(system, rhs, get_max_error, max_steps)
        return jnp.where(result.converged, result.solution, jnp.nan)

    def _explain_covariance(
        self, model: Model, config: SolverConfig, rhs: Array, prior_variances: Array, tol: Array
    ) -> tuple[Array, Array, Array]:
        get_max_error = lambda explained: tol * _bound_variances(prior_variances, explained, tol)
        system, max_steps = self._build_system(model), config.linear_criteria.max_steps
        result = lanczos.run_quadrature(system, rhs, get_max_error, max_steps)
        # k − 2bᵀx + xᵀBx is the error variance of a linear predictor, so it is never too small.
        return result.solution, 2 * rhs - system.matmul(result.solution), result.converged

    def _compute_logdet(
        self, model: Model, config: SolverConfig, probes: Probes
    ) -> tuple[Array, _Trace, Array]:
        system = self._build_system(model)
        Z = lanczos.draw_probes(system, probes.get_key(), probes.count)
        tol, max_steps = _LOGDET_TOLERANCES[Z.dtype.itemsize], config.linear_criteria.max_steps
        logdet, result = lanczos.estimate_logdet(system, Z, tol, max_steps)
        return logdet, (Z, result.solution, result.preconditioned / probes.count), result.converged


def _bound_variances(prior_variances: Array, explained: Array, tol: Array) -> Array:
    """The posterior variances, but no less than those that rounding resolves to within `tol`."""
    return jnp.maximum(prior_variances - explained, get_epsilon(tol) / tol * prior_variances)


def _should_factorise(model: Model, config: SolverConfig) -> bool:
    n, itemsize, execution = len(model.X), model.Y.dtype.itemsize, model.execution
    if config.solver != "auto":
        return should_factorise(config.solver, n, itemsize, execution)
    is_small = n <= _DIRECT_SIZE_RATIO * execution.profile.max_direct_size
    return is_small and DIRECT_MATRIX_COUNT * n**2 * itemsize <= execution.memory


def build_exact_posterior(model: Model, config: SolverConfig) -> ExactPosterior:
    if _should_factorise(model, config):
        return DensePosterior(factorise_shifted(model.G.materialise(), model.T))
    system = prepare_system("cg", model.G, model.T, config.draw_keys)
    assert isinstance(system, NystromSystem)
    return IterativePosterior(system.preconditioner, len(model.X))
