"""Loops over blocks of rows and over tiles, in bounded memory and across a mesh."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from .._kernels.base import Kernel
from .execution import ExecutionConfig, pad_rows

_MAX_UNCOMPENSATED_BLOCKS = 64
"""The most blocks that are summed without Kahan compensation."""

_MIN_TILE_ENTRIES = 2**10
_MAX_BYTES_PER_ENTRY = 128
"""Above this many bytes of temporaries for each entry, a tile has fewer entries."""

_VECTOR_LENGTH, _MIN_ALIGNED_ROWS = 16, 256
"""Blocks of at least `_MIN_ALIGNED_ROWS` rows are a whole number of SIMD vectors."""

_SYMBOLIC_BLOCK_ROWS = 256
"""The rows of a block where their total is a symbolic dimension of `jax.export`."""


def get_tile_entry_count(kernel: Kernel, X: Array, execution: ExecutionConfig) -> int:
    """The entries in a tile. A costly kernel keeps more temporaries for each."""
    max_entries = execution.profile.max_tile_entries
    entry_bytes = max(X.dtype.itemsize, 4) * max(8, kernel.cost(math.prod(X.shape[1:])) / 8)
    max_bytes = min(execution.memory / 2, _MAX_BYTES_PER_ENTRY * max_entries)
    return int(max(_MIN_TILE_ENTRIES, min(max_entries, max_bytes / entry_bytes)))


def get_row_count(tree: PyTree[Array]) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def is_at_most(size: int, limit: int) -> bool:
    """Whether `size`, which may be a symbolic dimension, is known not to exceed `limit`."""
    return not jax.export.is_symbolic_dim(size) and size <= limit


def split_rows[T](tree: T, max_block_rows: int, mode: str) -> T:
    """Split the rows into equal, padded blocks along a new leading axis."""
    row_count = get_row_count(tree)
    if jax.export.is_symbolic_dim(row_count):
        block_rows = min(max_block_rows, _SYMBOLIC_BLOCK_ROWS)
        block_count = (row_count + block_rows - 1) // block_rows
    else:
        block_count = -(-row_count // max_block_rows)
        block_rows = -(-row_count // block_count)
        block_rows += -block_rows % _VECTOR_LENGTH if max_block_rows >= _MIN_ALIGNED_ROWS else 0

    def split(x: Array) -> Array:
        padded = pad_rows(x, block_count * block_rows, mode)
        return padded.reshape(block_count, block_rows, *x.shape[1:])

    return jax.tree.map(split, tree)


def map_shards[T, R](fn: Callable[[T], R], rows: T, execution: ExecutionConfig) -> R:
    """`fn(rows)` for a function that treats rows separately, each device taking its shard."""
    row_count = get_row_count(rows)
    result = fn(jax.tree.map(execution.get_local_shard, rows))
    return jax.tree.map(lambda x: execution.all_gather_rows(x, row_count), result)


def map_rows[T, R](
    fn: Callable[[T], R], rows: T, max_block_rows: int, execution: ExecutionConfig
) -> R:
    """`map_shards`, with at most `max_block_rows` rows at a time."""

    def map_blocks(shard: T) -> R:
        if is_at_most(row_count := get_row_count(shard), max_block_rows):
            return fn(shard)
        # With the checkpoint, reverse mode keeps the blocks' inputs and no tile.
        blocks = split_rows(shard, max_block_rows, "edge")
        result = jax.lax.map(jax.checkpoint(fn, prevent_cse=False), blocks)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:row_count], result)

    return map_shards(map_blocks, rows, execution)


def _sum_blocks[R](fn: Callable[..., R], blocks: tuple[PyTree[Array], ...]) -> R:
    """The sum of `fn(*block)` over the leading axis of `blocks`."""
    fn = jax.checkpoint(fn, prevent_cse=False)
    first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), blocks)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *first))
    if is_at_most(get_row_count(blocks), _MAX_UNCOMPENSATED_BLOCKS):
        add = lambda total, block: (jax.tree.map(jnp.add, total, fn(*block)), None)
        return jax.lax.scan(add, zero, blocks)[0]

    def add_compensated(state: tuple[R, R], block: PyTree[Array]) -> tuple[tuple[R, R], None]:
        term = jax.tree.map(jnp.subtract, fn(*block), state[1])
        total = jax.tree.map(jnp.add, state[0], term)
        return (total, jax.tree.map(lambda t, s, x: (t - s) - x, total, state[0], term)), None

    return jax.lax.scan(add_compensated, (zero, zero), blocks)[0][0]


def sum_rows[T, R](
    fn: Callable[[T, Array], R],
    rows: T,
    weights: Float[Array, " n"],
    max_block_rows: int,
    execution: ExecutionConfig,
) -> R:
    """`fn(rows, weights)` for a weighted sum over rows, `max_block_rows` rows at a time."""
    rows = jax.tree.map(execution.get_local_shard, rows)
    weights = execution.get_local_shard(weights, "constant")
    blocks = (
        split_rows(rows, max_block_rows, "edge"),
        split_rows(weights, max_block_rows, "constant"),
    )
    return jax.tree.map(execution.all_reduce_sum, _sum_blocks(fn, blocks))


def sum_tiles[T, U, C, R](
    fn: Callable[[T, U, C], R], A: T, B: U, V: C, entry_count: int, execution: ExecutionConfig
) -> R:
    """`fn(A, B, V)` for a function that is linear in V and sums over the rows of B and V."""
    row_count, column_count = get_row_count(A), get_row_count(B)
    width = math.isqrt(entry_count // execution.profile.tile_aspect_ratio)
    if not jax.export.is_symbolic_dim(row_count):
        width = max(width, entry_count // row_count)
    if is_at_most(column_count, width):
        return map_rows(lambda a: fn(a, B, V), A, max(1, entry_count // column_count), execution)
    columns = split_rows(B, width, "edge"), split_rows(V, width, "constant")
    sum_strip = lambda a: _sum_blocks(functools.partial(fn, a), columns)
    return map_rows(sum_strip, A, entry_count // width, execution)
