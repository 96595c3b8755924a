"""A Nyström preconditioner for T G T + I, from randomly pivoted Cholesky in blocks."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Float, Int

from .._linalg import compute_inner_products, dot, get_epsilon, safe_divide
from .._module import Module
from .progress import iterate
from .protocols import LinearOperator, Scaling

_MIN_RANK, _MIN_BLOCK_COUNT = 16, 4
"""The smallest block of pivots, and the fewest blocks into which the largest rank is divided."""

_BREAK_EVEN_STEPS = 8
"""The rank is bounded so that building the factor takes about as long as this many CG steps."""

_STEPS_PER_ROOT_CONDITION = {4: 4, 8: 8}
"""CG steps over the square root of the condition number, by the bytes in a float."""

_FLOPS_PER_SQUARED_RANK = 4
"""The flops, for each row and over rank², of building the factor and its inner matrix."""

_MIN_PIVOT_SHIFT, _SHIFT_GROWTH = 32, 4
"""The first shift tried for a block of pivots, in units of ε, and the factor between attempts."""

_MIN_DIAGONAL_RATIO = 8
"""Woodbury's identity subtracts, so with D below this many ε·‖T G T‖ the result is indefinite."""


class Factor(Module):
    """G ≈ FᵀF + diag(remainder). F is in blocks of rows, of which the first `used` are filled.

    Attributes:
        pivots: The rows of G from which each block was computed.
        inverse_roots: The map from the residuals of those rows to the block.
    """

    blocks: Float[Array, "block_count block_size n"]
    used: Int[Array, ""]
    remainder: Float[Array, " n"]
    pivots: Int[Array, "block_count block_size"]
    inverse_roots: Float[Array, "block_count block_size block_size"]

    def append_rows(self, cross: LinearOperator, diagonal: Float[Array, " k"]) -> "Factor":
        """The factor with the same pivots for k more points. `cross` is their n × k block of G."""
        F = self.blocks

        def fill_block(i: Array, new: Array) -> Array:
            subtract_block = lambda j, R: R - F[j][:, self.pivots[i]].T @ new[j]
            R = jax.lax.fori_loop(0, i, subtract_block, cross.get_rows(self.pivots[i]))
            return new.at[i].set(self.inverse_roots[i] @ R)

        new = jnp.zeros((*F.shape[:2], len(diagonal)), F.dtype)
        new = jax.lax.fori_loop(0, self.used, fill_block, new)
        remainder = jnp.maximum(diagonal - jnp.square(new).sum((0, 1)), 0)
        return dataclasses.replace(
            self,
            blocks=jnp.concatenate([F, new], 2),
            remainder=jnp.concatenate([self.remainder, remainder]),
        )


def _choose_block_shape(G: LinearOperator, itemsize: int, solve_count: float) -> tuple[int, int]:
    """The block count and size for the largest rank that fits and could save time."""
    profile = G.execution.profile
    useful_rank = math.sqrt(_BREAK_EVEN_STEPS * solve_count * G.flops / G.size)
    affordable_rank = G.execution.memory / 2 / (G.size * itemsize)
    rank = int(max(_MIN_RANK, min(profile.max_rank, useful_rank, affordable_rank)))
    size = min(profile.pivot_block_size, max(_MIN_RANK, rank // _MIN_BLOCK_COUNT))
    size = min(G.size, size - size % _MIN_RANK)
    return max(1, min(round(rank / size), -(-G.size // size))), size


def _invert_root(M: Float[Array, "b b"]) -> tuple[Float[Array, "b b"], Float[Array, ""]]:
    """L⁻¹ with LLᵀ = M + shift·I, and that shift, for M = semi-definite plus rounding error.

    Pivots may repeat a point. The shift is the second in its sequence at which M can be
    factorised, since just above M's most negative eigenvalue L⁻¹ would amplify that error.
    """
    eye = jnp.eye(len(M), dtype=M.dtype)

    def factorise_next(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = _SHIFT_GROWTH * state[0]
        root = jax.lax.linalg.cholesky(M + shift * eye, symmetrize_input=False)
        return shift, root, jnp.isfinite(state[1][-1, -1])

    first_shift = jnp.asarray(_MIN_PIVOT_SHIFT * get_epsilon(M) / _SHIFT_GROWTH, M.dtype)
    start = first_shift, jnp.full_like(M, jnp.inf), jnp.array(False)
    shift, root, _ = jax.lax.while_loop(lambda s: ~s[2] & (s[0] < 1), factorise_next, start)
    return jsl.solve_triangular(root, eye, lower=True), shift


def factorise(
    G: LinearOperator,
    importance: Float[Array, " n"],
    sampling_keys: Float[Array, " n"],
    effort: float,
) -> Factor:
    """Add blocks of pivots while each saves more time in CG steps than it takes.

    Args:
        G: The matrix.
        importance: The square of T's diagonal.
        sampling_keys: One exponential draw for each row. The rows with the largest remainder / key
            are a sample in proportion to the remainder.
        effort: The expected cost of all solves with the factor, in ordinary solves.
    """
    itemsize = importance.dtype.itemsize
    block_count, block_size = _choose_block_shape(G, itemsize, effort)
    diagonal, flops_per_row = G.get_diagonal(), effort * G.flops / G.size

    def add_block(state: tuple[Factor, Array]) -> tuple[Factor, Array]:
        F, used, remainder = state[0].blocks, state[0].used, state[0].remainder
        pivots = jax.lax.top_k(importance * remainder / sampling_keys, block_size)[1]
        subtract_block = lambda i, R: R - F[i][:, pivots].T @ F[i]
        R = jax.lax.fori_loop(0, used, subtract_block, G.get_rows(pivots))
        scale = jax.lax.rsqrt(jnp.maximum(diagonal[pivots], jnp.finfo(R.dtype).tiny))
        inverse_root, shift = _invert_root(scale[:, None] * R[:, pivots] * scale[None])
        inverse_root = inverse_root * scale[None]
        block = inverse_root @ R
        explained = dot(jnp.ones(block_size, R.dtype), jnp.square(block))
        # The new rows' squared lengths are about the largest eigenvalues left in T(G − FᵀF)T.
        eigenvalue = (explained * importance).sum() / block_size
        step_count = _STEPS_PER_ROOT_CONDITION[itemsize] * (jnp.sqrt(1 + 2 * eigenvalue) - 1)
        rank = (used + 1).astype(R.dtype) * block_size
        saves_time = step_count * flops_per_row > _FLOPS_PER_SQUARED_RANK * rank**2
        remainder = jnp.maximum(remainder - explained, 0)
        # A remainder the size of the shift is rounding error, which more pivots do not remove.
        has_rank_left = (importance * (remainder - shift * diagonal)).sum() > 0
        records = (
            state[0].pivots.at[used].set(pivots),
            state[0].inverse_roots.at[used].set(inverse_root),
        )
        factor = Factor(F.at[used].set(block), used + 1, remainder, *records)
        return factor, saves_time & has_rank_left

    blocks = jnp.zeros((block_count, block_size, G.size), diagonal.dtype)
    pivots = jnp.zeros((block_count, block_size), jnp.int32)
    inverse_roots = jnp.zeros((*pivots.shape, block_size), diagonal.dtype)
    start = Factor(blocks, jnp.int32(0), diagonal, pivots, inverse_roots), jnp.array(True)
    is_running = lambda s: s[1] & (s[0].used < block_count)
    return iterate(is_running, add_block, start, has_costly_steps=True)[0]


def fill_block_row(inner: Array, i: Array, rows: Array, blocks: Array) -> Array:
    """Add rows @ blocks[j].T to block (i, j) of `inner`, for j ≤ i."""
    size = len(rows)

    def add_block(j: Array, inner: Array) -> Array:
        corner = (i * size, j * size)
        block = jax.lax.dynamic_slice(inner, corner, (size, size))
        return jax.lax.dynamic_update_slice(
            inner, block + compute_inner_products(rows, blocks[j]), corner
        )

    return jax.lax.fori_loop(0, i + 1, add_block, inner)


def fill_inner(factor: Factor, M: Callable[[Array], Array], shift: float) -> Array:
    """The lower triangle of F M Fᵀ + shift·I, at the cost of the blocks in use."""
    F = factor.blocks
    start = shift * jnp.eye(F.shape[0] * F.shape[1], dtype=F.dtype)
    return jax.lax.fori_loop(
        0, factor.used, lambda i, inner: fill_block_row(inner, i, M(F[i].T).T, F), start
    )


class Nystrom(Module):
    """(T FᵀF T + D)⁻¹ by Woodbury's identity, where D is I plus the scaled remainder.

    Attributes:
        largest: About the largest eigenvalue of T G T.
    """

    factor: Factor
    T: Scaling
    inverse_D: Float[Array, " n"]
    cholesky: Float[Array, "rank rank"]
    largest: Float[Array, ""]

    def __init__(self, factor: Factor, T: Scaling) -> None:
        F, importance = factor.blocks[0], jnp.square(T.diagonal)
        self.factor, self.T = factor, T
        # The Rayleigh quotient of F's first row, which is a column of G.
        image = dot(F, importance * F[0])
        self.largest = safe_divide(jnp.square(image).sum(), image[0])
        floor = jnp.maximum(1, _MIN_DIAGONAL_RATIO * get_epsilon(F) * self.largest)
        self.inverse_D = 1 / (floor + importance * factor.remainder)
        inner = fill_inner(factor, lambda V: T(self.inverse_D[:, None] * T(V)), 1)
        self.cholesky = jax.lax.linalg.cholesky(inner, symmetrize_input=False)

    def __call__(self, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
        F = self.factor.blocks.reshape(len(self.cholesky), -1)
        V = self.inverse_D[:, None] * V
        inner = jsl.cho_solve((self.cholesky, True), compute_inner_products(F, self.T(V).T))
        return V - self.inverse_D[:, None] * self.T(dot(inner.T, F).T)
