"""The data as the search uses it: standardised, with copied rows merged and columns grouped."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from .._tuning.dataset import Dataset
from .._tuning.scaling import Scaler

type Family = Literal["gaussian", "binomial", "multinomial", "poisson"]

UNUSED = -1
"""The group index of a column that is constant or duplicates another."""

_MIN_COLUMN_RANGE = 1e-6
"""A standardised column with a smaller range is constant."""

_DUPLICATE_CORRELATION, _CORRELATION_SAMPLE_ROWS = 1 - 1e-10, 2000
"""Columns with a larger absolute correlation, on at most this many rows, are duplicates."""

_MAX_DISCRETE_CELLS_PER_ROW = 20
"""With at most this many possible rows for each distinct row, rows repeat by chance."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Standardised float32 rows. A group is one column, or columns that are selected together.

    Attributes:
        group_index: The group of each column, or `UNUSED`.
        required_groups: The groups that must be selected.
        family: The distribution of y. For "multinomial" each distinct row of Y is a class, and for
            "binomial" and "poisson" only the order of the values in each column of Y matters.
    """

    X: Float[np.ndarray, "n d"]
    Y: Float[np.ndarray, "n t"]
    weights: Float[np.ndarray, " n"]
    group_index: Int[np.ndarray, " d"]
    required_groups: frozenset[int]
    family: Family = "gaussian"

    @property
    def group_count(self) -> int:
        return int(self.group_index.max()) + 1

    @property
    def is_usable(self) -> Bool[np.ndarray, " d"]:
        return self.group_index != UNUSED

    def get_columns(self, groups: Iterable[int]) -> Int[np.ndarray, " _"]:
        return np.flatnonzero(np.isin(self.group_index, list(groups)))

    def get_groups(self, columns: Iterable[int]) -> frozenset[int]:
        return frozenset(self.group_index[list(columns)].tolist())

    def mask_unavailable(self, groups: Iterable[int]) -> Bool[np.ndarray, " d"]:
        """True for the columns that cannot be added to `groups`."""
        return np.isin(self.group_index, [*groups, UNUSED])

    def sample_rows(self, max_rows: int, seed: int = 0) -> "Table":
        if len(self.X) <= max_rows:
            return self
        rows = np.random.default_rng(seed).permutation(len(self.X))[:max_rows]
        return dataclasses.replace(self, X=self.X[rows], Y=self.Y[rows], weights=self.weights[rows])


def _assign_groups(
    X: Float[np.ndarray, "n d"], groups: list[list[int]], keep: list[int]
) -> Int[np.ndarray, " d"]:
    """`Table.group_index`. Of duplicate columns the first is used, unless another is protected."""
    indices, grouped = np.arange(X.shape[1]), [a for group in groups for a in group]
    first_in_group = indices.copy()
    for group in groups:
        first_in_group[group] = min(group, default=0)
    is_usable = np.ptp(X, axis=0) > _MIN_COLUMN_RANGE
    sample = X[:: 1 + len(X) // _CORRELATION_SAMPLE_ROWS]
    centered = sample - sample.mean(0)
    centered /= np.maximum(np.linalg.norm(centered, axis=0), np.finfo(float).tiny)
    is_protected = np.isin(indices, grouped + keep)
    for a in np.flatnonzero(is_usable & ~is_protected):
        is_duplicate = np.abs(centered[:, a] @ centered) > _DUPLICATE_CORRELATION
        is_usable[a] = not (is_duplicate & is_usable & (is_protected | (indices < a))).any()
    is_usable[keep] = True
    group_index = np.full(len(indices), UNUSED)
    group_index[is_usable] = np.unique(first_in_group[is_usable], return_inverse=True)[1]
    return group_index


def drop_copies(data: Dataset) -> Dataset:
    """The rows of nonzero weight in lexicographic order, with copies of a row merged."""
    merged = data.merge_duplicates()
    # Rows of a few discrete columns repeat by chance, and each repeat is an observation. Other
    # repeats are copies, which must not increase the sample size.
    columns = np.column_stack([merged.X, merged.y]).T
    log_cell_count = sum(np.log(len(np.unique(column))) for column in columns)
    if log_cell_count > np.log(_MAX_DISCRETE_CELLS_PER_ROW * len(merged.X)):
        return merged._replace(weights=merged.weights / merged.weights.mean())
    order = np.lexsort(np.column_stack([data.X, data.y]).T[::-1])
    order = order[data.weights[order] > 0]
    return data._replace(X=data.X[order], y=data.y[order], weights=data.weights[order])


def build_table(
    data: Dataset, groups: list[list[int]], keep: list[int], family: Family = "gaussian"
) -> tuple[Table, Scaler, Scaler]:
    """The table without copied rows, and the scalers of X and y."""
    X, y, weights = drop_copies(data)[:3]
    inputs, outputs = Scaler.from_quantiles(X, weights), Scaler.from_moments(y, weights)
    U, Y = np.asarray(inputs(X)), np.asarray(outputs(y)).reshape(len(y), -1)
    group_index = _assign_groups(U, groups, keep)
    U, Y, weights = (a.astype(np.float32) for a in (U, Y, weights))
    required = frozenset(group_index[keep].tolist())
    return Table(U, Y, weights, group_index, required, family), inputs, outputs
