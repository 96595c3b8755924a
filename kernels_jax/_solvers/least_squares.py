"""Systems (T KᵀwK T + I) x = b for any matrix K, by CG with a square-root preconditioner.

These are normal equations H x = b, whose residual can be small for an inaccurate solution. CG runs
on RᵀHR with RRᵀ ≈ H⁻¹ instead. That residual measures the error of the fitted values, and R has the
square root of H's condition number, which float32 can represent.
"""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Bool, Float, Int

from .._linalg import compute_inner_products, compute_max_abs, dot, get_epsilon
from .._module import Module
from .cg import choose_start, compute_column_norms, run_cg
from .linear import PreparedSystem, SolverName, should_factorise
from .nystrom import fill_block_row
from .progress import iterate
from .protocols import LeastSquaresOperator, LinearOperator, Scaling
from .spectral import compute_eigenpairs
from .termination import Info, StoppingCriteria

_DIAGONAL_INFLATION = 100
"""The relative increase of the diagonal of AᵀA, in units of ε, that keeps it definite."""

_MIN_RANK, _MIN_BLOCK_COUNT, _MAX_BLOCK_SIZE = 16, 4, 256
"""Limits on the blocks of the range finder."""

_RANK_PER_ROOT_SIZE = 24
"""The rank is at most this many times √n."""

_BASIS_COPY_COUNT = 4
"""The arrays of the basis's size that the range finder holds."""

_STEPS_PER_ROOT_CONDITION, _PRODUCT_COST_PER_STEP = 5, 8
"""The cost model of CG: its steps over √condition, and the weight of a product in each step."""

_BASIS_COST_PER_ROW, _BASIS_COST_PER_RANK = 2, 8
"""The cost model of the basis: the flops for each of its entries, over n and over the rank."""


class SqrtPreconditioner(Module):
    """R, which is the identity orthogonal to the rows of `basis`."""

    basis: Float[Array, "rank n"] | None

    @abc.abstractmethod
    def _apply_in_basis(self, C: Float[Array, "rank t"], transposed: bool) -> Array: ...

    def __call__(self, V: Float[Array, "n t"], transposed: bool = False) -> Float[Array, "n t"]:
        if self.basis is None:
            return self._apply_in_basis(V, transposed)
        C = compute_inner_products(self.basis, V.T)
        return V + dot((self._apply_in_basis(C, transposed) - C).T, self.basis).T


class _TriangularRoot(SqrtPreconditioner):
    triangle: Float[Array, "rank rank"]

    def _apply_in_basis(self, C: Array, transposed: bool) -> Array:
        return jsl.solve_triangular(self.triangle, C, trans=int(transposed))


class _SpectralRoot(SqrtPreconditioner):
    vectors: Float[Array, "rank rank"]
    values: Float[Array, " rank"]

    def _apply_in_basis(self, C: Array, transposed: bool) -> Array:
        return dot(self.vectors, jax.lax.rsqrt(1 + self.values)[:, None] * dot(C.T, self.vectors).T)


class Approximation(Module):
    """An approximation to a matrix A, from which preconditioners are built."""

    @abc.abstractmethod
    def build_preconditioner(self, gain: Float[Array, ""]) -> SqrtPreconditioner:
        """The preconditioner of gain²·AᵀA + I."""


class SpectralApproximation(Approximation):
    """The eigenpairs of AᵀA, which serve every gain without another factorisation."""

    basis: Float[Array, "rank n"] | None
    values: Float[Array, " rank"]
    vectors: Float[Array, "rank rank"]

    def build_preconditioner(self, gain: Array) -> SqrtPreconditioner:
        return _SpectralRoot(self.basis, self.vectors, gain**2 * self.values)


class RangeApproximation(Approximation):
    """A, or AᵀA if `is_squared`, restricted to the rows of `basis` if there is one."""

    matrix: Float[Array, "rank rank"]
    basis: Float[Array, "rank n"] | None
    is_squared: bool = eqx.field(static=True)

    def build_preconditioner(self, gain: Array) -> SqrtPreconditioner:
        eye = jnp.eye(len(self.matrix), dtype=gain.dtype)
        if not self.is_squared:
            stacked = jnp.concatenate([gain * self.matrix, eye])
            return _TriangularRoot(None, jnp.linalg.qr(stacked, mode="r"))
        # The matrix is graded, so each entry's rounding error is small relative to its diagonal.
        shifted = gain**2 * self.matrix * (1 + _DIAGONAL_INFLATION * get_epsilon(gain) * eye) + eye
        return _TriangularRoot(
            self.basis, jax.lax.linalg.cholesky(shifted, symmetrize_input=False).T
        )

    def diagonalise(self) -> SpectralApproximation:
        if self.is_squared:
            return SpectralApproximation(self.basis, *compute_eigenpairs(self.matrix))
        _, singular_values, rows = jnp.linalg.svd(self.matrix)
        return SpectralApproximation(self.basis, singular_values**2, rows.T)


class _RangeState(NamedTuple):
    Q: Float[Array, "block_count block_size n"]
    AQ: Float[Array, "block_count block_size n"]
    inner: Float[Array, "rank rank"]
    used: Int[Array, ""]
    should_increase_rank: Bool[Array, ""]


def approximate_row_space(
    K: LinearOperator,
    left: Float[Array, " n"],
    right: Float[Array, " n"],
    max_gain: Float[Array, ""],
    solver: SolverName,
    draw_keys: Callable[[int], Array],
) -> RangeApproximation:
    """A = diag(left)·K·diag(right) on the span of a sample of its rows, by a block range finder."""
    n, dtype, execution = K.size, left.dtype, K.execution
    if should_factorise(solver, n, 2 * dtype.itemsize, execution):
        return RangeApproximation(left[:, None] * K.materialise() * right[None], None, False)
    affordable_rank = execution.memory // (_BASIS_COPY_COUNT * n * dtype.itemsize)
    max_rank = min(execution.profile.max_rank, _RANK_PER_ROOT_SIZE * math.isqrt(n), affordable_rank)
    max_rank = max(_MIN_RANK, max_rank)
    max_block_size = min(_MAX_BLOCK_SIZE, max(_MIN_RANK, max_rank // _MIN_BLOCK_COUNT))
    block_count = -(-min(max_rank, n) // max_block_size)
    block_size = min(max_rank, n) // block_count
    indices = jax.lax.top_k(left**2 / draw_keys(n).astype(dtype), block_count * block_size)[1]

    def add_block(state: _RangeState) -> _RangeState:
        Q, AQ, inner, used, _ = state

        def orthogonalise(V: Array) -> Array:
            subtract_block = lambda i, V: V - compute_inner_products(V, Q[i]) @ Q[i]
            return jax.lax.fori_loop(0, used, subtract_block, V)

        rows = K.get_rows(indices.reshape(block_count, block_size)[used]) * right[None]
        # Orthogonalise again after the QR, which amplifies the first pass's rounding error.
        block = orthogonalise(jnp.linalg.qr(orthogonalise(rows).T)[0].T)
        image = left[None] * K.matmul(right[:, None] * block.T).T
        AQ = AQ.at[used].set(image)
        condition = 1 + max_gain**2 * jnp.square(image).sum(1).max()
        step_count = _STEPS_PER_ROOT_CONDITION * (jnp.sqrt(condition) - 1)
        rank = (used + 1).astype(dtype) * block_size
        basis_cost = rank * (_BASIS_COST_PER_ROW * n + _BASIS_COST_PER_RANK * rank)
        saves_time = _PRODUCT_COST_PER_STEP * step_count * (K.flops / n) > basis_cost
        inner = fill_block_row(inner, used, image, AQ)
        return _RangeState(Q.at[used].set(block), AQ, inner, used + 1, saves_time)

    blocks = jnp.zeros((block_count, block_size, n), dtype)
    inner = jnp.zeros((block_count * block_size,) * 2, dtype)
    start = _RangeState(blocks, blocks, inner, jnp.int32(0), jnp.array(True))
    is_running = lambda s: s.should_increase_rank & (s.used < block_count)
    end = iterate(is_running, add_block, start, has_costly_steps=True)
    return RangeApproximation(end.inner, end.Q.reshape(-1, n), is_squared=True)


class NormalEquations(PreparedSystem):
    """The system with G = AᵀwA. It can be rescaled by a multiple of its T.

    Attributes:
        approximation: Of √w·A·T / gain.
        max_coef_norms: `solve_regression` does not restart once a column of α has a larger norm.
    """

    A: LeastSquaresOperator
    weights: Float[Array, " n"]
    approximation: Approximation
    gain: Float[Array, ""]
    root: SqrtPreconditioner
    max_coef_norms: Float[Array, " t"] | None

    def __init__(
        self,
        T: Scaling,
        A: LeastSquaresOperator,
        weights: Float[Array, " n"],
        approximation: Approximation,
        gain: Float[Array, ""],
    ) -> None:
        self.T, self.A, self.weights, self.approximation = T, A, weights, approximation
        self.gain, self.root = gain, approximation.build_preconditioner(gain)
        self.max_coef_norms = None

    def limit_coef_norms(self, limits: Float[Array, " t"]) -> "NormalEquations":
        return eqx.tree_at(lambda s: s.max_coef_norms, self, limits, is_leaf=lambda x: x is None)

    def multiply_unscaled(self, V: Array) -> Array:
        return self.A.apply_normal_operator(self.A.apply_basis(V), self.weights)

    def rescale(self, T: Scaling) -> "NormalEquations":
        gain = self.gain * (T.diagonal.max() / self.T.diagonal.max())
        return NormalEquations(T, self.A, self.weights, self.approximation, gain)

    def _run_cg(
        self,
        Y: Array | None,
        B: Array | None,
        criteria: StoppingCriteria,
        start: Array | None,
        max_norms: Array | None = None,
    ) -> tuple[list[Array], Info]:
        """x and α = basis·T x, for the right-hand side T AᵀwY + B.

        The iterate holds both. The product with the basis cancels, so an α computed from the
        final x would lose two digits.
        """
        append_alpha = lambda x: jnp.concatenate([x, self.A.apply_basis(self.T(x))])

        def compute_residual(x_and_alpha: Array, c: Array | float) -> Array:
            x, alpha = jnp.split(x_and_alpha, 2)
            # Subtracting y before the product with Aᵀ keeps a small residual accurate.
            gradient = self.A.apply_normal_operator(
                alpha, self.weights, None if Y is None else c * Y
            )
            return self.root(self.T(gradient) + (x if B is None else x - c * B), True)

        w = self.weights[:, None]
        terms = [] if Y is None else [self.T(self.A.matmul_transposed(w * Y))]
        rhs = self.root(sum(terms, 0 if B is None else B), True)  # type: ignore[arg-type]
        scale = compute_column_norms(rhs)
        if Y is not None:
            scale = jnp.maximum(compute_column_norms(jnp.sqrt(w) * Y), 0 if B is None else scale)
        start, residual = choose_start(rhs, start, lambda x: -compute_residual(append_alpha(x), 1))
        origin = append_alpha(start)

        def is_too_large(step: Array) -> Array:
            assert max_norms is not None
            return (compute_column_norms((origin + step)[len(rhs) :]) > max_norms).any()

        step, info = run_cg(
            lambda v, c: compute_residual(v + c * origin, c),
            residual,
            scale,
            precondition=lambda r: r,
            noise=0.0,
            criteria=criteria,
            output_map=lambda p: append_alpha(self.root(p)),
            should_abandon=None if max_norms is None else is_too_large,
        )
        return jnp.split(origin + step, 2), info

    def _solve(
        self, B: Array, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        (X, _), info = self._run_cg(None, B, criteria, start)
        return X, info

    def solve_regression(
        self, Y: Array, B: Array | None, criteria: StoppingCriteria, start: Array | None
    ) -> tuple[Array, Info]:
        """α = basis·T x, for the x that minimises Σᵢ wᵢ (Kα − y)ᵢ² + ‖x‖² − 2xᵀb.

        A `start` requires the basis to be the identity.
        """
        Y = jnp.where(self.weights[:, None] > 0, Y, 0)
        scale = compute_max_abs(Y if B is None else jnp.concatenate([Y, B]), 0)[None]
        start = None if start is None else self.T.apply_pseudoinverse(start) / scale
        max_norms = None if self.max_coef_norms is None else self.max_coef_norms / scale[0]
        (_, alpha), info = self._run_cg(
            Y / scale, None if B is None else B / scale, criteria, start, max_norms
        )
        return alpha * scale, info
