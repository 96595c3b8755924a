"""Systems s²·T G T + I for many numbers s, from one eigendecomposition."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._linalg import compute_inner_products, get_epsilon
from .._module import Module
from .linear import DirectSystem, IterativeSystem, NystromSystem, PreparedSystem, SolverName
from .nystrom import fill_inner
from .protocols import Scaling

_MAX_EIGENDECOMPOSITION_SIZE = 400
"""Above this size a full eigendecomposition takes longer than CG."""

_MIN_EIGENVALUE_RATIO = 1 / 16
"""Eigenvalues are raised to this many ε times the largest."""

_MIN_DIAGONAL_RATIO = 8
"""Woodbury's identity subtracts, so with D below this many ε·‖T G T‖ the result is indefinite."""


def select_path_solver(name: SolverName, size: int) -> SolverName:
    return "cg" if name == "auto" and size > _MAX_EIGENDECOMPOSITION_SIZE else name


def compute_eigenpairs(
    lower: Float[Array, "n n"],
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The eigenvalues and eigenvectors of a semi-definite matrix, from its lower triangle."""
    values, vectors = jnp.linalg.eigh(lower, UPLO="L", symmetrize_input=False)
    return jnp.maximum(values, _MIN_EIGENVALUE_RATIO * get_epsilon(values) * values[-1]), vectors


class _DenseOperator(Module):
    matrix: Float[Array, "n n"]

    def matmul(self, V: Array) -> Array:
        return self.matrix @ V


class _Spectrum(Module):
    """The eigenpairs of F T² Fᵀ, where T G T ≈ T FᵀF T + remainder·I; or with no F, of T G T."""

    T: Scaling
    F: Float[Array, "rank n"] | None
    remainder: Float[Array, ""] | float
    values: Float[Array, " rank"]
    vectors: Float[Array, "rank rank"]


class _SpectralInverse(Module):
    """(s²·T FᵀF T + D)⁻¹ for a constant D, or with no F the exact inverse."""

    spectrum: _Spectrum
    s: Float[Array, ""]

    @property
    def largest(self) -> Array:
        return self.s**2 * self.spectrum.values[-1]

    def __call__(self, V: Array) -> Array:
        S, values = self.spectrum, self.s**2 * self.spectrum.values[:, None]
        if S.F is None:
            return S.vectors @ (S.vectors.T @ V / (1 + values))
        floor = jnp.maximum(1, _MIN_DIAGONAL_RATIO * get_epsilon(V) * self.largest)
        D = floor + self.s**2 * S.remainder
        inner = S.vectors @ (compute_inner_products(S.F, S.T(V).T).T @ S.vectors / (D + values.T)).T
        return (V - self.s**2 * S.T((inner.T @ S.F).T)) / D


class SpectralSystem(IterativeSystem):
    """Rescaling needs no factorisation, but the new T must be a multiple of the old."""

    preconditioner: _SpectralInverse

    def rescale(self, T: Scaling) -> "SpectralSystem":
        spectrum = self.preconditioner.spectrum
        s = T.diagonal.max() / spectrum.T.diagonal.max()
        return SpectralSystem(T, self.G, _SpectralInverse(spectrum, s))


def diagonalise_system(system: PreparedSystem) -> SpectralSystem:
    """The same system, with an eigendecomposition in place of its Cholesky factor."""
    T, one = system.T, jnp.ones((), system.T.diagonal.dtype)
    if isinstance(system, DirectSystem):
        spectrum = _Spectrum(T, None, 0.0, *compute_eigenpairs(T(T(system.matrix).T)))
        return SpectralSystem(T, _DenseOperator(system.matrix), _SpectralInverse(spectrum, one))
    assert isinstance(system, NystromSystem)
    factor = system.preconditioner.factor
    F, remainder = factor.blocks.reshape(-1, len(T.diagonal)), T.diagonal**2 * factor.remainder
    eigenpairs = compute_eigenpairs(fill_inner(factor, lambda V: T(T(V)), 0))
    spectrum = _Spectrum(T, F, remainder.mean(), *eigenpairs)
    return SpectralSystem(T, system.G, _SpectralInverse(spectrum, one))
