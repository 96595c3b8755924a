"""Merging identical rows, so that validation never predicts a row from its own copy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from .._checks.arrays import NumericArray
from .._module import is_traced

type Rows = dict[str, Any]
"""The arguments of a fit that have one entry a row, by name. `y` may be None."""

_KEY_NAMES = ("X", "y", "gradients")
"""Rows are identical if they agree in all of these."""

MAX_DISCRETE_LEVELS = 10
"""A target with at most this many distinct values is treated as discrete."""

_MIN_CONFLICTING_WEIGHT = 0.25
"""The fraction of the weight, at points with several different targets, that marks replicates."""

_HASH_MULTIPLIERS = (np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35))
"""The odd constants of MurmurHash3's finaliser."""


def get_namespace(tree: object) -> Any:
    """NumPy, which compiles nothing, unless a leaf of `tree` is traced."""
    return jnp if any(map(is_traced, jax.tree.leaves(tree))) else np


def _hash_rows(words: UInt32[NumericArray, "n p"], seed: int) -> UInt32[NumericArray, " n"]:
    salts = np.random.default_rng(seed).integers(2**32, size=(1, words.shape[1]), dtype=np.uint32)
    for multiplier in _HASH_MULTIPLIERS:
        words = (words ^ (words >> 16) ^ salts) * multiplier
    return (words ^ (words >> 16)).sum(1, dtype=np.uint32)


def find_first_copies(
    table: Float[NumericArray, "n p"], is_used: Bool[NumericArray, " n"]
) -> Int[NumericArray, " n"]:
    """For each row, the index of the first row that equals it, preferring rows in use."""
    xp, n = get_namespace((table, is_used)), len(table)
    # −0.0 equals 0.0, but has other bits.
    words = xp.where(table == 0, 0, table).ravel().view(np.uint32).reshape(n, -1)
    # Sorting by a 64-bit hash compiles to the same small program for any number of columns.
    order = xp.lexsort((~is_used, _hash_rows(words, 0), _hash_rows(words, 1)))
    differs = (words[order[1:]] != words[order[:-1]]).any(1)
    run_indices = xp.cumsum(xp.concatenate([np.zeros(1, bool), differs]))
    return order[xp.searchsorted(run_indices, run_indices)][xp.argsort(order)]


def _sum_over_copies(values: NumericArray, first: Int[NumericArray, " n"]) -> NumericArray:
    if get_namespace((values, first)) is jnp:
        return jax.ops.segment_sum(values, first, len(first))
    totals = np.zeros_like(values)
    np.add.at(totals, first, values)
    return totals


def has_replicates(
    X: Float[NumericArray, "n p"], Y: Float[NumericArray, "n t"], weights: Float[NumericArray, " n"]
) -> Bool[NumericArray, ""]:
    """Whether identical rows are independent observations, as in a trial with a binary outcome.

    They are if y is discrete and the same X often has different y. Holding them out together would
    leave only the other outcomes to predict them, and validation would select a constant.
    """
    xp, is_used = get_namespace((X, Y, weights)), weights != 0
    first_y = find_first_copies(Y, is_used)
    is_discrete = (is_used & (first_y == xp.arange(len(Y)))).sum() <= MAX_DISCRETE_LEVELS
    if xp is np and not is_discrete:
        return is_discrete
    first_x = find_first_copies(X, is_used)
    differing = _sum_over_copies(xp.where(first_y != first_y[first_x], weights, 0), first_x)
    conflicting = xp.where(differing[first_x] > 0, weights, 0).sum()
    return is_discrete & (conflicting > _MIN_CONFLICTING_WEIGHT * weights.sum())


def merge_duplicates(rows: Rows) -> Rows:
    """The rows of the same fit, with the weight of identical rows moved to the first of them.

    Rows of zero weight are then dropped, and equal weights too. If the rows are traced their
    number is static, so those rows remain as padding. Replicates are not merged.
    """
    xp, n, dtype = get_namespace(rows), len(rows["X"]), rows["X"].dtype
    rows = jax.tree.map(xp.asarray, rows)
    weights = rows.pop("weights", np.ones(n, dtype))
    keys = [rows[name].reshape(n, -1) for name in _KEY_NAMES if rows.get(name) is not None]
    X, *targets = jax.lax.stop_gradient(keys) if xp is jnp else keys
    Y = xp.concatenate(targets, 1)
    first = find_first_copies(xp.concatenate([X, Y], 1), weights != 0)
    first = xp.where(has_replicates(X, Y, weights), xp.arange(n, dtype=first.dtype), first)
    totals = _sum_over_copies(weights, first)

    def average(x: NumericArray) -> NumericArray:
        # For equal values this is x, but its derivative is shared between the copies.
        expand = lambda vector: vector.reshape(n, *[1] * (x.ndim - 1))
        deviations = _sum_over_copies(expand(weights) * (x - x[first]), first)
        return x + deviations / expand(xp.where(totals > 0, totals, 1))

    if xp is jnp:
        # An invalid weight stays, so that the fit reports it.
        return jax.tree.map(average, rows) | {"weights": xp.where(weights >= 0, totals, weights)}
    if not (is_kept := totals > 0).all():
        rows, totals = jax.tree.map(lambda x: average(x)[is_kept], rows), totals[is_kept]
    return rows if (totals == totals[0]).all() else rows | {"weights": totals / totals.max()}
