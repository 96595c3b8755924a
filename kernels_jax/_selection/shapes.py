"""The functions of one column from which every term is built."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .table import Table

type Values = Float[np.ndarray, "*columns n"]

MAX_ABSOLUTE_VALUE = 4
"""Standardised columns are clipped here, which bounds the leverage of a row."""

_MAX_STORED_VALUES, _MIN_SHAPE_COUNT = 1.5e8, 4
"""A table too large for all shapes uses the first of `_DEFAULT_SHAPES`, but at least this many."""

MIN_MEAN_SQUARE = 1e-10
"""A function with a smaller mean square is zero."""


class Shape(NamedTuple):
    """A function of a column, and its relative prior weights as a main effect and as a factor.

    The first shape of a column is its linear term.
    """

    values: Values
    main_weight: float
    factor_weight: float


class ShapeLibrary(NamedTuple):
    """The shapes of all usable columns, one a row, with a mean square of one.

    Attributes:
        is_linear: Whether the shape is its column's linear term.
        main_weights: They sum to one over a group's linear shapes, and over its other shapes.
        factor_weights: They sum to one over a group.
        priorities: The factor weights before that normalisation.
        max_order: The most shapes in a product.
    """

    values: Float[np.ndarray, "shapes n"]
    columns: Int[np.ndarray, " shapes"]
    groups: Int[np.ndarray, " shapes"]
    is_linear: Bool[np.ndarray, " shapes"]
    main_weights: Float[np.ndarray, " shapes"]
    factor_weights: Float[np.ndarray, " shapes"]
    priorities: Float[np.ndarray, " shapes"]
    max_order: int


def center_values(values: Values) -> Values:
    return values - values.mean(-1, keepdims=True)


def compute_ranks(values: Values) -> Values:
    """Each value's mid-rank along the last axis, between zero and one."""
    rank_sums = [
        np.searchsorted(ordered, row, "left") + np.searchsorted(ordered, row, "right")
        for ordered, row in zip(np.sort(values), values, strict=True)
    ]
    return (np.reshape(rank_sums, values.shape) / (2 * values.shape[-1])).astype(values.dtype)


def _evaluate_step(offset: Values) -> Values:
    """A logistic step from zero to one, over about a tenth of the rows."""
    return (1 + np.tanh(20 * offset)) / 2


# Functions of the value x and the rank u, with their main and factor weights. A factor that is not
# centered confines the other factors' effect to a region.
_DEFAULT_SHAPES: list[tuple[Callable[[Values, Values], Values], float, float]] = [
    (lambda x, u: center_values(x), 1, 40),
    (lambda x, u: center_values(x**2), 16, 12),
    (lambda x, u: u - 0.5, 6, 5),
    (lambda x, u: np.cos(2 * np.pi * u), 8, 3),
    (lambda x, u: center_values(np.tanh(8 * (u - 0.5))), 6, 6),
    (lambda x, u: np.sin(2.25 * x), 5, 2),
    (lambda x, u: np.cos(2.25 * x), 4, 1.5),
    (lambda x, u: _evaluate_step(u - 0.75), 3, 1.5),
    (lambda x, u: _evaluate_step(0.25 - u), 3, 1.5),
    (lambda x, u: np.maximum(x, 0), 4, 2),
    (lambda x, u: np.minimum(x, 0), 4, 2),
    (lambda x, u: np.sin(3.75 * x), 2, 0.5),
    (lambda x, u: np.cos(3.75 * x), 2, 0.5),
    (lambda x, u: x**2, 0, 4),
    (lambda x, u: np.exp(-(x**2)), 4, 3),
    (lambda x, u: _evaluate_step(u - 0.5), 2, 3),
    (lambda x, u: _evaluate_step(0.5 - u), 0, 3),
    (lambda x, u: center_values(np.abs(x)), 6, 2),
    (lambda x, u: np.sin(1.5 * x), 5, 2),
    (lambda x, u: np.sin(3 * x), 4, 1),
    (lambda x, u: np.cos(3 * x), 3, 1),
    (lambda x, u: np.cos(3 * np.pi * u), 3, 0.5),
    (lambda x, u: x**2 * x, 3, 0.5),
    (lambda x, u: np.exp(0.8 * x), 2, 1),
    (lambda x, u: np.exp(-0.8 * x), 2, 1),
    (lambda x, u: _evaluate_step(u - 0.9), 1, 0.3),
    (lambda x, u: _evaluate_step(0.1 - u), 1, 0.3),
    (lambda x, u: (x - 0.6) ** 2, 3, 0.3),
    (lambda x, u: (x + 0.6) ** 2, 3, 0.3),
    (lambda x, u: np.sin(1.75 * x + np.pi / 4), 2, 0.3),
    (lambda x, u: np.sin(1.75 * x - np.pi / 4), 2, 0.3),
    (lambda x, u: np.sin(2.75 * x + np.pi / 4), 2, 0.3),
    (lambda x, u: np.sin(2.75 * x - np.pi / 4), 2, 0.3),
    (lambda x, u: np.sin(4.75 * x), 1, 0.2),
    (lambda x, u: np.cos(4.75 * x), 1, 0.2),
    (lambda x, u: np.sin(6 * x), 0.5, 0.1),
    (lambda x, u: np.cos(6 * x), 0.5, 0.1),
]


def generate_default_shapes(table: Table) -> Iterator[tuple[Int[np.ndarray, " _"], Shape]]:
    """Each shape, with the columns that its values belong to."""
    X = np.ascontiguousarray(table.X.T, np.float32)
    is_high = X.max(1, keepdims=True) == X
    is_binary = (is_high | (X.min(1, keepdims=True) == X)).all(1)
    binary, numeric = (np.flatnonzero(table.is_usable & mask) for mask in (is_binary, ~is_binary))
    indicators = np.float32(is_high[binary])
    yield binary, Shape(center_values(indicators), 1, 40)
    yield binary, Shape(indicators, 0, 10)
    yield binary, Shape(1 - indicators, 0, 10)
    x, u = np.clip(X[numeric], -MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE), compute_ranks(X[numeric])
    count = max(_MIN_SHAPE_COUNT, int(_MAX_STORED_VALUES / max(x.size, 1)))
    for function, main_weight, factor_weight in _DEFAULT_SHAPES[:count]:
        yield numeric, Shape(function(x, u), main_weight, factor_weight)


def _normalise_weights(
    weights: Float[np.ndarray, " shapes"], labels: Int[np.ndarray, " shapes"]
) -> Float[np.ndarray, " shapes"]:
    return weights / np.maximum(np.bincount(labels, weights)[labels], np.finfo(float).tiny)


def build_library(
    table: Table, shapes: Iterator[tuple[Int[np.ndarray, " _"], Shape]], max_order: int
) -> ShapeLibrary:
    blocks, records = [], []
    for block_columns, (values, *weights) in shapes:
        mean_squares = np.mean(np.square(values), 1)
        is_nonzero = mean_squares > MIN_MEAN_SQUARE
        blocks.append(np.float32(values[is_nonzero] / np.sqrt(mean_squares[is_nonzero, None])))
        records += [(column, *weights) for column in block_columns[is_nonzero]]
    columns, main_weights, priorities = np.reshape(records, (-1, 3)).T
    columns = columns.astype(int)
    groups, is_linear = table.group_index[columns], np.zeros(len(columns), bool)
    is_linear[np.unique(columns, return_index=True)[1]] = True
    # Each block is released once copied, so the peak memory is that of one library.
    values, stop = np.empty((len(columns), len(table.X)), np.float32), len(columns)
    while blocks:
        block = blocks.pop()
        values[stop - len(block) : stop], stop = block, stop - len(block)
    return ShapeLibrary(
        *(values, columns, groups, is_linear),
        _normalise_weights(main_weights, 2 * groups + is_linear),
        _normalise_weights(priorities, groups),
        priorities,
        max_order,
    )
