"""The tile loop in plain JAX. It takes any kernel on any device, and is the reference."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from .._kernels.base import Features, Kernel
from .._linalg import dot
from .._module import use_highest_precision
from .backend import BlockFunction, TileBackend
from .execution import ExecutionConfig, pad_rows
from .tiles import get_row_count, is_at_most, map_rows, split_rows, sum_tiles

_TILES_PER_STORED_BLOCK = 4
"""A block of a stored matrix needs no temporaries for a product, so it can be larger."""


class XlaBackend(TileBackend):
    def materialise_tile(self, A: Features, B: Features) -> Float[Array, "n m"]:
        if not self.execution.profile.needs_padding_row:
            return self.kernel.tile(A, B)
        padded = jax.tree.map(lambda a: pad_rows(a, a.shape[0] + 1, "edge"), A)
        return self.kernel.tile(padded, B)[:-1]

    def materialise(self, A: Features, B: Features) -> Float[Array, "n m"]:
        column_count = get_row_count(B)
        if jax.export.is_symbolic_dim(column_count):
            return self.kernel.tile(A, B)
        block_rows = max(1, _TILES_PER_STORED_BLOCK * self.entry_count // column_count)
        return map_rows(lambda a: self.materialise_tile(a, B), A, block_rows, self.execution)

    def multiply_tile(self, A: Features, B: Features, V: Array) -> Array:
        # For one column a sum is faster, as XLA fuses it with the tile.
        if V.shape[1] == 1:
            return (self.kernel.tile(A, B) * V.T).sum(1, keepdims=True)
        return self.materialise_tile(A, B) @ V

    def matmul(self, A: Features, B: Features, V: Array, *, is_symmetric: bool = False) -> Array:
        size = V.shape[0]
        is_small = is_at_most(size, math.isqrt(2 * self.entry_count))
        if is_symmetric and not is_small and not jax.export.is_symbolic_dim(size):
            return _multiply_symmetric(self.kernel, A, B, V, self.entry_count, self.execution)
        return sum_tiles(self.multiply_tile, A, B, V, self.entry_count, self.execution)

    def matmul_transposed(self, A: Features, B: Features, V: Array) -> Array:
        multiply = lambda b, a, v: dot(v.T, self.materialise_tile(a, b)).T
        return sum_tiles(multiply, B, A, V, self.entry_count, self.execution)

    def sum_blocks[R](self, fn: BlockFunction[R], A: Features, B: Features, V: PyTree[Array]) -> R:
        block_fn = lambda a, b, v: fn(self.multiply_tile, a, b, v)
        # A derivative holds the tile and its tangent.
        return sum_tiles(block_fn, A, B, V, self.entry_count // 2, self.execution)


@eqx.filter_custom_jvp
def _multiply_symmetric(
    kernel: Kernel, A: Features, B: Features, V: Array, entry_count: int, execution: ExecutionConfig
) -> Array:
    """K @ V for a symmetric K, from one of each pair of mirrored tiles."""
    backend, row_count = XlaBackend(kernel, entry_count, execution), len(V)
    block_rows = math.isqrt(entry_count // 2)
    A, B = split_rows((A, B), block_rows, "edge")
    V = split_rows(V, block_rows, "constant")
    # Block i is paired with the next half of the blocks, cyclically, which covers each pair once.
    block_count, device_count = len(V), execution.device_count
    pair_count = block_count * (block_count + 1) // 2
    device_index = execution.get_local_shard(jnp.arange(device_count, dtype=jnp.int32))[0]

    def add_tile(step: Array, total: Array) -> Array:
        pair = step * device_count + device_index
        offset, i = jnp.divmod(pair, block_count)
        j, is_used = (i + offset) % block_count, pair < pair_count
        a, b = jax.tree.map(lambda a: a[i], A), jax.tree.map(lambda b: b[j], B)
        K = backend.materialise_tile(a, b)
        total = total.at[i].add(jnp.where(is_used, dot(K, V[j]), 0))
        return total.at[j].add(jnp.where(is_used & (offset > 0), dot(V[i].T, K).T, 0))

    step_count = -(-pair_count // device_count)
    total = jax.lax.fori_loop(0, step_count, add_tile, jnp.zeros_like(V))
    return execution.all_reduce_sum(total).reshape(-1, V.shape[2])[:row_count]


@_multiply_symmetric.def_jvp
@use_highest_precision
def _differentiate_symmetric_product(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Reverse mode through the indexed updates would be far slower than through the plain loop."""

    def multiply(kernel: Kernel, A: Features, B: Features, V: Array) -> Array:
        return XlaBackend(kernel, *primals[4:]).matmul(A, B, V)

    value, tangent = (
        _multiply_symmetric(*primals),
        eqx.filter_jvp(multiply, primals[:4], tangents[:4])[1],
    )
    return value, jnp.zeros_like(value) if tangent is None else tangent
