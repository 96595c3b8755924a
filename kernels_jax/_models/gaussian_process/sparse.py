"""Variational inference with m inducing points (Titsias, 2009), in O(n·m²) time.

With φ(x) the whitened kernel at the centers, f = φᵀv + e for standard normal v. The posterior of v
has precision M = I + Σᵢ φ(xᵢ)φ(xᵢ)ᵀ wᵢ / noise_varianceᵢ, and the remainder e keeps its prior.

The variances and the likelihood depend on eigenvalues of K(Z, Z) that float32 does not resolve, so
they are always computed in float64.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from ..._kernels.base import Kernel
from ..._module import Module
from ..._operators.execution import ExecutionConfig
from ..._operators.functionals import Values
from ..._operators.gram import Gram
from ..._operators.nystrom_features import NystromFeatureOperator
from ..._solvers.precision import attach_mixed_precision_jvp, call_in_float64
from ..._solvers.surrogate import attach_surrogate_jvp
from ..._solvers.termination import Info
from ..centers import Centers, solve_with_centers, whiten_centers
from ..config import SolverConfig
from ..data import ValueData
from .model import Checked, Model, Posterior, Probes, contract_columns


def _factorise_identity_plus(M: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return jax.lax.linalg.cholesky(M + jnp.eye(len(M), dtype=M.dtype))


def _attach_basis(model: Model, Z: Array, basis: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """`basis`, with the derivatives that keep basisᵀ·K(Z, Z)·basis = I."""
    build = functools.partial(_build_basis_surrogate, execution=model.execution)
    return attach_surrogate_jvp((model.kernel, Z), basis, basis, build_surrogate=build)


def _build_basis_surrogate(
    inputs: tuple[Kernel, Array], basis: Array, execution: ExecutionConfig
) -> Callable[[tuple[Kernel, Array]], Array]:
    def compute_basis(inputs: tuple[Kernel, Array]) -> Array:
        K = Gram(*inputs, None, execution).materialise()
        root = _factorise_identity_plus(basis.T @ (K - stop_gradient(K)) @ basis)
        return jsl.solve_triangular(root, basis.T, lower=True).T

    return compute_basis


def whiten_points(model: Model, Z: Array) -> Float[Array, "m m"]:
    """A differentiable basis in which the kernel at Z is the identity, up to rounding error."""
    lam = 1 / model.precisions.sum()
    return _attach_basis(model, Z, whiten_centers(model.kernel, Z, model.execution, lam)[1])


def _compute_feature_covariance(model: Model, basis: Array, first_row: int = 0) -> Array:
    """M − I, summed over the rows from `first_row`."""
    A = NystromFeatureOperator(model.kernel, Values(model.X), model.centers, basis, model.execution)
    return A.compute_covariance(
        jnp.arange(first_row, len(model.X), dtype=np.int32), model.precisions[first_row:]
    )


class _Factors(Module):
    """φ(x) is basisᵀk(Z, x), `covariance` is M − I, and `cholesky` is the factor of M."""

    basis: Float[Array, "m m"]
    covariance: Float[Array, "m m"]
    cholesky: Float[Array, "m m"]


def _complete_factors(basis: Array, covariance: Array) -> _Factors:
    return _Factors(basis, covariance, _factorise_identity_plus(covariance))


def _compute_factors(model: Model, basis: Array) -> _Factors:
    basis = _attach_basis(model, model.centers, basis)
    return _complete_factors(basis, _compute_feature_covariance(model, basis))


def _split_digits(x: Array) -> Float[Array, "2 ..."]:
    """Two terms whose sum is x, and which together keep 48 bits of it in float32."""
    # XLA may remove a conversion to float32 and back, but not this.
    leading = jax.lax.reduce_precision(x, np.finfo(np.float64).nexp, np.finfo(np.float32).nmant)
    return jnp.stack([leading, x - leading])


def _call_promoted[T, R](fn: Callable[[T], R], operand: T, dtype: np.dtype) -> R:
    """`fn(operand)` and its derivatives, computed in float64 and rounded to `dtype`."""
    if dtype.itemsize > 4:
        return fn(operand)
    return attach_mixed_precision_jvp(
        operand,
        call_in_float64(fn, operand),
        needs_float64=lambda _: jnp.array(True),
        float32_fn=None,
        float64_fn=fn,
    )


class SparsePosterior(Posterior):
    """`digits` holds each array of the factors as the result of `_split_digits`."""

    digits: _Factors

    def _join_digits(self) -> _Factors:
        return jax.tree.map(lambda terms: terms[0] + terms[1], self.digits)

    def _apply[T](
        self, fn: Callable[[Model, _Factors, T], Array], model: Model, operand: T
    ) -> Array:
        """`fn(model, factors, operand)` in float64, for factors with their derivatives."""

        def call(operands: tuple[SparsePosterior, Model, T]) -> Array:
            posterior, model, operand = operands
            factors = posterior._join_digits()
            build = lambda _, basis: functools.partial(_compute_factors, basis=basis)
            factors = attach_surrogate_jvp(model, factors.basis, factors, build_surrogate=build)
            return fn(model, factors, operand)

        return _call_promoted(call, (self, model, operand), model.Y.dtype)

    def solve_mean(
        self, model: Model, config: SolverConfig, start: Array | None
    ) -> tuple[Array, Info]:
        data, lam = (
            ValueData(model.X, model.Y, weights=model.precisions),
            1 / model.precisions.sum(),
        )
        span = Centers(model.centers, penalises_rkhs_norm=True)
        (coef, *_), info = solve_with_centers(
            model.execution, model.kernel, data, lam, span, config
        )
        assert coef is not None
        return coef, info

    def append_rows(self, model: Model, config: SolverConfig, count: int) -> Posterior:
        def append(operands: tuple[SparsePosterior, Model]) -> Posterior:
            old, model = operands[0]._join_digits(), operands[1]
            increment = _compute_feature_covariance(model, old.basis, len(model.X) - count)
            return _store_factors(_complete_factors(old.basis, old.covariance + increment))

        return _call_promoted(append, (self, model), model.Y.dtype)

    def compute_covariance(
        self, model: Model, config: SolverConfig, Z: Array, tol: Array, is_diagonal: bool
    ) -> Checked:
        compute = functools.partial(_compute_covariance, is_diagonal=is_diagonal)
        return self._apply(compute, model, Z), jnp.array(True)

    def compute_log_likelihood(
        self, model: Model, config: SolverConfig, coef: Array, probes: Probes
    ) -> Checked:
        return self._apply(_compute_lower_bound, model, None), jnp.array(True)

    def condition_samples(
        self, model: Model, config: SolverConfig, prior: Callable[[Array], Array], key: Array
    ) -> Checked:
        values = prior(model.centers)
        noise = jax.random.normal(key, values.shape, values.dtype)
        deviations = self._apply(_compute_center_deviations, model, noise)
        # The stored basis would give coefficients too large to evaluate in float32.
        basis = whiten_points(model, model.centers)
        return basis @ (basis.T @ (deviations - values)), jnp.array(True)


def _compute_covariance(model: Model, factors: _Factors, Z: Array, is_diagonal: bool) -> Array:
    features = (model.create_gram(Z, model.centers).materialise() @ factors.basis).T
    whitened = jsl.solve_triangular(factors.cholesky, features, lower=True)
    prior = model.compute_prior_covariance(Z, is_diagonal)
    remainder = prior - contract_columns(features, features, is_diagonal)
    return remainder + contract_columns(whitened, whitened, is_diagonal)


def _compute_lower_bound(model: Model, factors: _Factors, _: None) -> Float[Array, ""]:
    weighted = model.precisions[:, None] * model.Y
    projection = factors.basis.T @ model.create_gram(model.centers, model.X).matmul(weighted)
    whitened = jsl.solve_triangular(factors.cholesky, projection, lower=True)
    data_fit = (weighted * model.Y).sum() - jnp.square(whitened).sum()
    logdet = 2 * jnp.log(jnp.diagonal(factors.cholesky)).sum()
    remainder = (model.precisions * model.G.get_diagonal()).sum() - jnp.trace(factors.covariance)
    return model.compute_log_normaliser() - (data_fit + model.Y.shape[1] * (logdet + remainder)) / 2


def _compute_center_deviations(model: Model, factors: _Factors, noise: Array) -> Array:
    """Samples of f minus its mean at the centers, from standard normal `noise`."""
    deviations = jsl.solve_triangular(factors.cholesky, noise, lower=True, trans="T")
    return model.create_gram(model.centers).matmul(factors.basis @ deviations)


def _store_factors(factors: _Factors) -> SparsePosterior:
    return SparsePosterior(jax.tree.map(_split_digits, factors))


def build_sparse_posterior(model: Model) -> SparsePosterior:
    def build(model: Model) -> SparsePosterior:
        return _store_factors(_compute_factors(model, whiten_points(model, model.centers)))

    return _call_promoted(build, model, model.Y.dtype)
