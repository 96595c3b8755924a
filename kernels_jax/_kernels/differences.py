"""Tiles from the differences of coordinates, which do not cancel as a matrix product can."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_MAX_SINGLE_PASS_COLUMNS = 3
"""Up to this many columns, a tile is one fused expression."""

_MAX_CHUNK_COLUMNS = 12
"""With more, it is a loop over chunks of at most this many columns."""


def sum_over_columns(
    term: Callable[[Array], Array],
    X: Float[Array, "n d"],
    Z: Float[Array, "m d"],
    scale: Float[Array, " d"],
) -> Float[Array, "n m"]:
    """The tile of Σₐ term((xₐ − zₐ)/scaleₐ), for a term that is zero at zero.

    Columns are unrolled, as XLA is ten times slower at reducing over a short last axis.
    """

    def sum_chunk(Xt: Array, Zt: Array, inverse_scale: Array) -> Array:
        terms = [
            term((x[:, None] - z[None]) * s[None, None])
            for x, z, s in zip(Xt, Zt, inverse_scale, strict=True)
        ]
        return functools.reduce(jnp.add, terms)

    # A CPU vectorises only over contiguous columns, so the transpose must be materialised.
    d, Zt = X.shape[1], jax.lax.optimization_barrier(Z.T)
    if d <= _MAX_SINGLE_PASS_COLUMNS:
        return sum_chunk(X.T, Zt, 1 / scale)
    chunk_count = -(-d // _MAX_CHUNK_COLUMNS)
    chunk_size = -(-d // chunk_count)

    def split_columns(a: Array) -> Array:
        a = jnp.pad(a, [(0, chunk_count * chunk_size - d)] + [(0, 0)] * (a.ndim - 1))
        return a.reshape(chunk_count, chunk_size, *a.shape[1:])

    chunks = (split_columns(X.T), split_columns(Zt), split_columns(1 / scale))
    zero = jnp.zeros((X.shape[0], Z.shape[0]), X.dtype)
    body = jax.checkpoint(sum_chunk, prevent_cse=False)
    return jax.lax.scan(lambda total, chunk: (total + body(*chunk), None), zero, chunks)[0]
