"""The empirical integral operator of a kernel, and a check of the kernel on data."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PyTree

from .._checks import arrays
from .._checks.runtime import Checks, ConvergenceError, fail_if
from .._kernels.base import Kernel, KernelLike
from .._linalg import compute_max_abs, get_epsilon, safe_divide
from .._module import use_highest_precision
from .api import gram
from .execution import ExecutionConfig
from .expansion import KernelFunction
from .gram import Gram
from .sampling import SamplingOperator

_CHECK_ROW_COUNT = 512
"""The number of rows of X on which symmetry is tested."""

_OVERSAMPLING = 20
"""Subspace iteration uses this many vectors more than twice the number of eigenvalues."""

_MAX_STEPS = 500
"""The step limit of subspace iteration, and of the linear solves for its derivatives."""

_TOLERANCE_EXPONENT = 0.6
"""Both stop at a relative residual of ε to this power."""

_MAX_TANGENT_RESIDUAL = 1e-2
"""A solve for the derivative of an eigenvector fails above this true relative residual."""

_REPEATED_EIGENVALUE_ULPS = 16
"""Eigenvalues that differ by at most this many times ε·|λ₁| are one repeated eigenvalue."""

type _Eigenpairs = tuple[Float[Array, " count"], Float[Array, "n count"]]

type _Eigensystem = tuple[Float[Array, " count"], Float[Array, "n count"], Float[Array, "count _"]]
"""λ, V, and VᵀKV between distinct vectors of a repeated eigenvalue: zero, unlike its derivative."""


class KernelCheck(NamedTuple):
    """What `check_kernel` found.

    Attributes:
        symmetric: Whether K equals its transpose, up to rounding.
        positive: Whether K is symmetric and has no negative eigenvalue beyond rounding.
        smallest: The least eigenvalue of K's symmetric part, over the largest in size.
    """

    symmetric: bool
    positive: bool
    smallest: float


def check_kernel(kernel: KernelLike, X: ArrayLike, *, rows: int = _CHECK_ROW_COUNT) -> KernelCheck:
    """Whether a kernel is symmetric and positive on up to `rows` evenly spaced rows of X.

    Examples:
        >>> check = kj.check_kernel(kj.Tanh(offset=-1), jnp.linspace(-1, 1, 30))
        >>> check.symmetric, check.positive
        (True, False)
    """
    X = arrays.as_point_array("X", X)
    K = np.asarray(gram(kernel, X[:: -(-len(X) // arrays.check_integer("rows", rows))]))
    Checks().require_finite("The kernel's matrix on X", K)
    values = np.linalg.eigvalsh((K.astype(float) + K.T) / 2)
    tol = get_epsilon(K) ** 0.5 * np.abs(K).max()
    symmetric = bool(np.abs(K - K.T).max() <= tol)
    smallest = values[0] / max(np.abs(values).max(), np.finfo(float).tiny)
    return KernelCheck(symmetric, symmetric and bool(values[0] >= -tol), float(smallest))


class _SubspaceState(NamedTuple):
    image: Float[Array, "n block"]
    eigenpairs: _Eigenpairs
    is_converged: Bool[Array, ""]
    step_count: Int[Array, ""]


def _iterate_subspace(K: Gram, start: Float[Array, "n block"], count: int) -> _SubspaceState:
    """Subspace iteration with Rayleigh–Ritz for the `count` leading eigenpairs of K."""
    K, tol = K.cache_if_beneficial(), get_epsilon(start) ** _TOLERANCE_EXPONENT

    def step(state: _SubspaceState) -> _SubspaceState:
        Q = jnp.linalg.qr(state.image)[0]
        image = K.matmul(Q)
        values, vectors = jnp.linalg.eigh(Q.T @ image)
        order = jnp.argsort(-jnp.abs(values))[:count]
        values, vectors = values[order], vectors[:, order]
        residuals = safe_divide(image @ vectors - Q @ vectors * values[None], values[0])
        is_converged = jnp.linalg.norm(residuals, axis=0).max() <= tol
        return _SubspaceState(image, (values, Q @ vectors), is_converged, state.step_count + 1)

    eigenpairs = start[0, :count], start[:, :count]
    state = _SubspaceState(start, eigenpairs, jnp.array(False), jnp.int32(0))
    return jax.lax.while_loop(lambda s: ~s.is_converged & (s.step_count < _MAX_STEPS), step, state)


@use_highest_precision
def _solve_columns(
    matmul: Callable[[Array], Array], B: Float[Array, "n count"]
) -> Float[Array, "n count"]:
    """CG for a positive definite operator that acts on each column separately."""
    scale = compute_max_abs(B, 0)[None]
    tol, B = get_epsilon(B) ** _TOLERANCE_EXPONENT, B / scale
    X, _ = jax.scipy.sparse.linalg.cg(matmul, B, tol=tol, maxiter=_MAX_STEPS)
    is_solved = jnp.linalg.norm(matmul(X) - B) <= _MAX_TANGENT_RESIDUAL * jnp.linalg.norm(B)
    message = (
        "The eigenfunctions of spectrum have no accurate derivative, as the last eigenvalue is too "
        "close to the next one or to zero. Use another count, or float64."
    )
    return fail_if(X * scale, [(~is_solved, message)])


@eqx.filter_custom_jvp
def _attach_eigenpair_jvp(K: Gram, eigenpairs: _Eigenpairs) -> _Eigensystem:
    """Leading eigenpairs of K that were found without derivatives, with their derivatives."""
    values, V = eigenpairs
    return values, V, jnp.zeros((len(values), len(values)), values.dtype)


@_attach_eigenpair_jvp.def_jvp
@use_highest_precision
def _differentiate_eigenpairs(
    primals: PyTree, tangents: PyTree
) -> tuple[_Eigensystem, _Eigensystem]:
    """First-order perturbation theory: dλ = vᵀdK v, and dv = (λ − K)⁺dK v."""
    K, (values, V, off_diagonal) = primals[0], _attach_eigenpair_jvp(*primals)
    _, dKV = eqx.filter_jvp(lambda K: K.matmul(V), (K,), (tangents[0],))
    dKV = jnp.zeros_like(V) if dKV is None else dKV
    coupling = V.T @ dKV
    # A small gap would amplify any asymmetry that rounding leaves.
    coupling = (coupling + coupling.T) / 2
    inverse_values, project = safe_divide(1, values)[None], lambda W: W - V @ (V.T @ W)

    # Outside the span of V every eigenvalue is smaller in size than λ, so this is definite.
    def matmul(W: Array) -> Array:
        return W - project(K.matmul(project(W))) * inverse_values

    outside = jax.lax.custom_linear_solve(
        matmul, project(dKV) * inverse_values, _solve_columns, symmetric=True
    )
    gaps = values[None] - values[:, None]
    # The basis of a repeated eigenvalue is arbitrary, so it is not rotated.
    is_repeated = jnp.abs(gaps) <= _REPEATED_EIGENVALUE_ULPS * get_epsilon(V) * jnp.abs(values[0])
    inside = V @ (coupling * safe_divide(1, jnp.where(is_repeated, 0, gaps)))
    d_off_diagonal = jnp.where(is_repeated & ~jnp.eye(len(values), dtype=bool), coupling, 0)
    return (values, V, off_diagonal), (jnp.diagonal(coupling), inside + outside, d_off_diagonal)


def _compute_eigenpairs(
    execution: ExecutionConfig,
    kernel: Kernel,
    X: Float[Array, "n *point"],
    start: Float[Array, "n block"],
    indices: Int[Array, " count"],
) -> tuple[_Eigenpairs, Bool[Array, ""]]:
    """The leading eigenvalues λ, vectors V with V/λ = K⁻¹·eigenvectors, and if they converged."""
    K = Gram(kernel, X, None, execution)
    state = _iterate_subspace(jax.lax.stop_gradient(K), start, len(indices))
    values, V, off_diagonal = _attach_eigenpair_jvp(K, state.eigenpairs)
    # The inverse of VᵀKV, to first order in its off-diagonal entries.
    V = V - V @ (off_diagonal * safe_divide(1, values)[:, None])
    return (values, V), state.is_converged


def _check_symmetry(kernel: Kernel, X: Float[Array, "n *point"], checks: Checks) -> None:
    K = jax.lax.stop_gradient(gram(kernel, X[:: -(-len(X) // _CHECK_ROW_COUNT)]))
    checks.require(
        ~(jnp.abs(K - K.T).max() > get_epsilon(K) ** 0.5 * jnp.abs(K).max()),
        "spectrum needs a symmetric kernel. Use Induced(kernel, X).",
    )


class IntegralOperator(SamplingOperator):
    """(Lf)(x) = (1/n) Σᵢ k(x, xᵢ) f(xᵢ), the sample's version of ∫ k(x, t) f(t) dρ(t).

    Examples:
        >>> values, functions = kj.IntegralOperator(kj.Linear(), [-2.0, 2.0]).spectrum(1)
        >>> round(float(values[0]), 3), round(abs(float(functions(2.0)[0])), 3)
        (4.0, 1.0)
    """

    def __call__(self, f: Callable[[Array], Array] | ArrayLike) -> KernelFunction:  # type: ignore[override]
        """L applied to a function, or to its values at the sample."""
        return super().adjoint(
            self._read_values(super().__call__(f) if callable(f) else f) / len(self.X)
        )

    def spectrum(self, count: int) -> tuple[Array, KernelFunction]:
        """The `count` eigenvalues largest in size, and one function with an output for each.

        Each eigenfunction has a mean square of one on the sample. The kernel must be symmetric.
        The basis of a repeated eigenvalue is arbitrary, so only a quantity that does not depend on
        it, such as a sum of squares over those functions, has a derivative.
        """
        n, count, checks = len(self.X), arrays.check_integer("count", count), Checks()
        if count > n:
            raise ValueError(f"count is {count}, but {n} points have only {n} eigenvalues.")
        if not self.kernel.symmetric:
            _check_symmetry(self.kernel, self.X, checks)
        shape = n, min(n, 2 * count + _OVERSAMPLING)
        start = np.random.default_rng(0).normal(size=shape).astype(self.X.dtype)
        (values, vectors), is_converged = ExecutionConfig.from_options(data=self.X).run(
            _compute_eigenpairs, self.kernel, self.X, start, np.arange(count)
        )
        checks.require(
            is_converged,
            "The spectrum did not converge. Ask for a larger count.",
            error=ConvergenceError,
        )
        values = checks.enforce(values)
        coef = vectors * safe_divide(n**0.5, values)[None]
        return values / n, self._create_function(coef, None)
