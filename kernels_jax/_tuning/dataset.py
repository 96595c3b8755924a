"""A checked table of data on the host, for the estimators and for variable selection."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from .._checks import arrays, frames
from .._checks.runtime import Checks
from .._operators.inputs import fill_ignored_rows
from .._tables.encoder import EncoderOptions, TableEncoder, fit_encoder
from .._tables.reading import as_array, get_precision, read_table
from .._tables.totals import check_no_total_row
from .duplicates import MAX_DISCRETE_LEVELS, find_first_copies, has_replicates


class Dataset(NamedTuple):
    """Finite data in float64, whatever JAX's setting.

    Attributes:
        X: The encoded columns.
        labels: The column labels of the table before encoding.
        encoder: The map from that table to X.
        dtype: The precision of that table.
    """

    X: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n ..."]
    weights: Float[np.ndarray, " n"]
    labels: frames.ColumnLabels | None
    encoder: TableEncoder
    dtype: np.dtype

    def find_first_copies(self) -> Int[np.ndarray, " n"]:
        """For each row, the index of the first row with the same X and y."""
        return np.asarray(find_first_copies(np.column_stack([self.X, self.y]), self.weights > 0))

    def has_replicates(self) -> bool:
        return bool(has_replicates(self.X, self.y.reshape(len(self.y), -1), self.weights))

    def merge_duplicates(self) -> "Dataset":
        """The distinct rows of nonzero weight with their total weights, in lexicographic order."""
        rows = np.column_stack([self.X, self.y])
        _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        totals = np.bincount(inverse.ravel(), self.weights)
        kept = first[totals > 0]
        return self._replace(X=self.X[kept], y=self.y[kept], weights=totals[totals > 0])

    def average_discrete_targets(self) -> "Dataset":
        """If y is discrete, one row for each distinct X with the mean of y. No fit changes.

        Otherwise holding out the rows (x, 1) together would leave only the rows (x, 0) to
        predict them, and validation would prefer a constant. All weights must be positive.
        """
        Y = self.y.reshape(len(self.y), -1)
        if any(len(np.unique(column)) > MAX_DISCRETE_LEVELS for column in Y.T):
            return self
        X, inverse = np.unique(self.X, axis=0, return_inverse=True)
        totals = np.bincount(inverse.ravel(), self.weights)
        means = np.transpose([np.bincount(inverse.ravel(), self.weights * y) / totals for y in Y.T])
        return self._replace(X=X, y=means.reshape(len(X), *self.y.shape[1:]), weights=totals)


def check_row_indices(X: frames.TableLike, y: frames.TableLike, **others: object) -> None:
    """Raise if a pandas index shows that the rows of the arguments do not correspond."""
    frames.check_row_labels("X", X)
    frames.check_same_index("y", y, X)
    for name, value in others.items():
        frames.check_same_index(name, value, X, strict=False)


def as_table(X: frames.TableLike, name: str = "X") -> frames.TableLike:
    """X as a data frame or a matrix, with at least one row and one column."""
    if hasattr(type(X), "collect"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    if hasattr(type(X), "to_frame") and getattr(X, "name", None):
        X = X.to_frame()
    if frames.get_native_labels(X) is None:
        X = as_array(name, X)
        X = X[:, None] if X.ndim == 1 else X
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(
            f"{name} has shape {X.shape}. Pass a table that is not empty, one variable a column."
        )
    return X


def read_weights(name: str, weights: ArrayLike | None, row_count: int) -> Float[np.ndarray, " n"]:
    """The checked weights, with the nonzero ones scaled to a mean of one."""
    if weights is None:
        return np.ones(row_count)
    weights = np.asarray(arrays.check_shape(name, weights, (row_count,)), np.float64)
    Checks().require_weights(name, weights)
    weights = weights / weights.max()
    return weights / weights[weights > 0].mean()


def validate_dataset(
    X: frames.TableLike,
    y: frames.TableLike,
    weights: ArrayLike | None,
    options: EncoderOptions | None = None,
) -> Dataset:
    """Check the data and encode X. y is numeric."""
    X = as_table(X)
    y = np.ascontiguousarray(arrays.check_row_count("y", y, len(X)), np.float64)
    if y.ndim > 2:
        raise ValueError(f"y has shape {y.shape}. Pass shape (n,) or (n, t).")
    weights = read_weights("weights", weights, len(X))
    y = np.asarray(fill_ignored_rows(y, weights))
    Checks().require_finite("y", y)
    table, labels = read_table("X", X), frames.get_native_labels(X)
    if labels is not None and weights[-1] > 0:
        is_number = np.array([t.kind in ("float", "integer") for t in table.types])
        numbers = np.column_stack([np.where(is_number[None], table.values, np.nan), y])
        check_no_total_row(numbers, [*labels, *["y"] * y[0].size])
    encoder, encoded = fit_encoder(table, labels, weights, options or EncoderOptions())
    return Dataset(encoded, y, weights, frames.get_column_labels(X), encoder, get_precision(X))
