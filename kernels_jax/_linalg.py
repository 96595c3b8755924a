"""Array and matrix-product helpers that every layer uses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_MAX_SEQUENTIAL_TERMS = 2048
"""The most terms that one thread of a GPU sums in an inner product."""


def get_epsilon(x: Any) -> float:
    """The rounding unit of an array or a dtype."""
    return float(jnp.finfo(getattr(x, "dtype", x)).eps)


def safe_sqrt(x: Array) -> Array:
    """The square root, with value and derivative zero where x ≤ 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def safe_divide(a: Array | float, b: Array) -> Array:
    """a / b, and zero where b is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def compute_max_abs(x: Array, axis: int | None = None) -> Array:
    """A constant to divide by, so that squares of x neither overflow nor underflow."""
    largest = jnp.abs(jax.lax.stop_gradient(x)).max(axis)
    return jnp.where(largest > 0, largest, 1)


def dot(A: Array, B: Array) -> Array:
    """A @ B, where one of them may be a single vector.

    A CPU never rounds its inputs, but at the highest precision it does not vectorise this product.
    """
    plain = functools.partial(jnp.matmul, precision="default")
    return jax.lax.platform_dependent(A, B, cpu=plain, default=jnp.matmul)


def _multiply_in_parts(A: Array, B: Array) -> Array:
    length = A.shape[1]
    min_count = -(-length // max(_MAX_SEQUENTIAL_TERMS, min(len(A), len(B))))
    # Equal parts need no padded copy.
    count = min(range(min_count, 2 * min_count), key=lambda count: -length % count)
    A, B = (jnp.pad(M, [(0, 0), (0, -length % count)]) for M in (A, B))
    return jnp.einsum("apk,bpk->pab", *(M.reshape(len(M), count, -1) for M in (A, B))).sum(0)


def compute_inner_products(A: Float[Array, "a n"], B: Float[Array, "b n"]) -> Float[Array, "a b"]:
    """A @ B.T, for rows that may be very long.

    A GPU's matrix product sums each entry in one thread, which is slow and loses three digits of
    float32, so there the sums are split. A product with one vector is already a tree reduction.
    """
    if A.shape[1] <= _MAX_SEQUENTIAL_TERMS or min(len(A), len(B)) == 1:
        return dot(A, B.T)
    on_cpu = lambda A, B: jnp.matmul(A, B.T, precision="default")
    return jax.lax.platform_dependent(A, B, cpu=on_cpu, default=_multiply_in_parts)


def tree_where[T](pred: Array, on_true: T, on_false: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(pred, a, b), on_true, on_false)
