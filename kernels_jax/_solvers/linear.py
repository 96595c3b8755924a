"""Systems (T G T + I) x = b for a positive semi-definite G, by Cholesky or by CG.

Every linear system of a fit with a definite kernel has this form. Ridge has T² = w/(Wλ).
"""

import abc
from collections.abc import Callable
from typing import Literal, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Float

from .._linalg import compute_max_abs, dot, get_epsilon, safe_divide
from .._module import Module
from .cg import choose_start, compute_column_norms, run_cg
from .nystrom import Nystrom, factorise
from .protocols import LinearOperator, Resources, Scaling
from .termination import Info, StoppingCriteria, create_direct_info

type SolverName = Literal["auto", "direct", "cg"]

DIRECT_MATRIX_COUNT = 3
"""A direct solve holds the matrix, its scaled copy and the factor."""


class PreparedSystem(Module):
    """T G T + I with its factor or preconditioner, for any number of solves."""

    T: Scaling

    @abc.abstractmethod
    def multiply_unscaled(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        """G @ V."""

    @abc.abstractmethod
    def rescale(self, T: Scaling) -> "PreparedSystem":
        """The system of the same G with another T. It reuses the work that depends only on G."""

    @abc.abstractmethod
    def _solve(
        self, B: Array, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        """`solve`, for columns whose largest entry is one."""

    def matmul(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        return self.T(self.multiply_unscaled(self.T(V))) + V

    def solve(
        self, B: Float[Array, "n t"], criteria: StoppingCriteria, start: Array | None = None
    ) -> tuple[Float[Array, "n t"], Info]:
        scale = compute_max_abs(B, 0)[None]
        X, info = self._solve(B / scale, criteria, None if start is None else start / scale)
        return X * scale, info

    def solve_regression(
        self, Y: Array, B: Array | None, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        """The coefficients α = T x of the fit to targets Y, with B added to the right-hand side."""
        start = None if start is None else self.T.apply_pseudoinverse(start)
        X, info = self.solve(self.T(Y) if B is None else self.T(Y) + B, criteria, start)
        return self.T(X), info

    def solve_weighted(
        self, B: Float[Array, "n t"], criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Float[Array, "n t"], Info]:
        """Solve (T²G + I) x = b. If T is singular, that takes one more product."""
        rhs, null_part = self.T.apply_pseudoinverse(B), self.T.project_on_null_space(B)
        if is_singular:
            rhs -= self.T(self.multiply_unscaled(null_part))
        X, info = self.solve(rhs, criteria)
        return self.T(X) + (null_part if is_singular else 0), info

    def solve_weighted_transposed(
        self, B: Float[Array, "n t"], criteria: StoppingCriteria, is_singular: bool
    ) -> tuple[Float[Array, "n t"], Info]:
        """Solve (G T² + I) x = b."""
        X, info = self.solve(self.T(B), criteria)
        solution = self.T.apply_pseudoinverse(X)
        if is_singular:
            solution += self.T.project_on_null_space(B - self.multiply_unscaled(self.T(X)))
        return solution, info


class Multiplier(Protocol):
    def matmul(self, V: Array, /) -> Array: ...


def factorise_shifted(matrix: Float[Array, "n n"], T: Scaling) -> Float[Array, "n n"]:
    """The lower Cholesky factor of T·matrix·T + I."""
    shifted = T(T(matrix).T) + jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.lax.linalg.cholesky(shifted, symmetrize_input=False)


class CholeskySystem(PreparedSystem):
    cholesky: Float[Array, "n n"]

    def _solve(
        self, B: Array, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        X = jsl.cho_solve((self.cholesky, True), B)
        error = safe_divide(compute_column_norms(B - self.matmul(X)), compute_column_norms(B))
        return X, create_direct_info(criteria, error.max())


class DirectSystem(CholeskySystem):
    matrix: Float[Array, "n n"]

    def __init__(self, matrix: Float[Array, "n n"], T: Scaling) -> None:
        self.matrix, self.T, self.cholesky = matrix, T, factorise_shifted(matrix, T)

    def multiply_unscaled(self, V: Array) -> Array:
        return dot(self.matrix, V)

    def rescale(self, T: Scaling) -> "DirectSystem":
        return DirectSystem(self.matrix, T)


class FactorisedSystem(CholeskySystem):
    """A system whose factor was kept without its matrix."""

    G: LinearOperator

    def multiply_unscaled(self, V: Array) -> Array:
        return self.G.matmul(V)

    def rescale(self, T: Scaling) -> DirectSystem:
        return DirectSystem(self.G.materialise(), T)


class Preconditioner(Protocol):
    """An approximate inverse of T G T + I."""

    @property
    def largest(self) -> Float[Array, ""]:
        """About the largest eigenvalue of T G T."""

    def __call__(self, V: Float[Array, "n t"], /) -> Float[Array, "n t"]: ...


class IterativeSystem(PreparedSystem):
    G: Multiplier
    preconditioner: eqx.AbstractVar[Preconditioner]

    def multiply_unscaled(self, V: Array) -> Array:
        return self.G.matmul(V)

    def _solve(
        self, B: Array, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        origin, residual = choose_start(B, start, lambda x: B - self.matmul(x))
        noise = get_epsilon(B) * self.preconditioner.largest / len(B) ** 0.5
        residual_fn = lambda v, c: self.matmul(v + c * origin) - c * B
        scale = compute_column_norms(B)
        step, info = run_cg(residual_fn, residual, scale, self.preconditioner, noise, criteria)
        return origin + step, info


class NystromSystem(IterativeSystem):
    preconditioner: Nystrom

    def rescale(self, T: Scaling) -> "NystromSystem":
        return NystromSystem(T, self.G, Nystrom(self.preconditioner.factor, T))


class LinearSolver(Module):
    @abc.abstractmethod
    def prepare(self, G: LinearOperator, T: Scaling) -> PreparedSystem:
        """The system T G T + I. If it is to be rescaled, pass the largest T."""


class Cholesky(LinearSolver):
    def prepare(self, G: LinearOperator, T: Scaling) -> DirectSystem:
        return DirectSystem(G.materialise(), T)


class ConjugateGradients(LinearSolver):
    """CG with a Nyström preconditioner.

    Attributes:
        sampling_keys: One exponential draw for each row, from which pivots are chosen.
        expected_solve_count: The cost of all solves with the preconditioner, in ordinary solves.
    """

    sampling_keys: Float[Array, " n"]
    expected_solve_count: float = eqx.field(static=True)

    def prepare(self, G: LinearOperator, T: Scaling) -> NystromSystem:
        G, importance = G.cache_if_beneficial(), jnp.square(T.diagonal)
        factor = factorise(G, importance, self.sampling_keys, self.expected_solve_count)
        return NystromSystem(T, G, Nystrom(factor, T))


def should_factorise(name: SolverName, size: int, itemsize: int, execution: Resources) -> bool:
    """Whether `solver=name` means a dense factorisation."""
    byte_count = DIRECT_MATRIX_COUNT * size**2 * itemsize
    if name == "direct":
        remedy = "Use solver='cg', which is matrix-free."
        execution.require_memory(f"A direct solve of size {size}", byte_count, remedy)
    is_small = size <= execution.profile.max_direct_size and byte_count <= execution.memory
    return name == "direct" or (name == "auto" and is_small)


def prepare_system(
    name: SolverName,
    G: LinearOperator,
    T: Scaling,
    draw_keys: Callable[[int], Array],
    expected_solve_count: float = 1,
) -> PreparedSystem:
    """Prepare with the solver that `name` selects. `draw_keys(n)` gives n exponential draws."""
    dtype = T.diagonal.dtype
    if should_factorise(name, G.size, dtype.itemsize, G.execution):
        return Cholesky().prepare(G, T)
    return ConjugateGradients(draw_keys(G.size).astype(dtype), expected_solve_count).prepare(G, T)
