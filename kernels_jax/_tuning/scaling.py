"""Standardisation, and models that are fitted in standard units and predict in the original."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from .._checks import arrays, frames
from .._models.fit import Fit
from .._module import Module, is_traced
from .._tables.encoder import TableEncoder
from .._tables.reading import as_array

_MIN_RELATIVE_SPREAD = 1e-14
"""A column whose standard deviation is below this fraction of its values is constant."""

_NORMAL_INTERDECILE_RANGE = 2.56
"""The distance between the 10% and 90% quantiles of a standard normal distribution."""

_HEAVY_TAIL_DEVIATIONS = 6
"""A column is heavy-tailed if a value is this many robust deviations from the median."""

_ASINH_THRESHOLD = 1.5
"""In robust deviations, where the transform of a heavy-tailed column turns logarithmic."""


class Scaler(Module):
    """u = (x − center)/scale, followed by t·asinh(u/t) where t = `asinh_threshold` is nonzero.

    The statistics are NumPy float64, so offsets such as Unix times survive when x64 is off.
    """

    center: Float[np.ndarray, "*d"]
    scale: Float[np.ndarray, "*d"]
    asinh_threshold: Float[np.ndarray, "*d"]

    @classmethod
    def from_moments(
        cls,
        X: Float[np.ndarray, "n ..."],
        weights: Float[np.ndarray, " n"],
        *,
        center: bool = True,
        scale: bool = True,
    ) -> Self:
        """Zero mean if `center`, and unit variance if `scale`."""
        # Relative to one row, so that a constant column has a spread of exactly zero.
        origin = X[np.argmax(weights > 0)]
        mean = np.average(X - origin, 0, weights)
        spread = np.sqrt(np.average((X - origin - mean) ** 2, 0, weights))
        spread = np.where((spread > _MIN_RELATIVE_SPREAD * np.abs(origin)) & scale, spread, 1)
        return cls(np.asarray((origin + mean) * center), spread, np.zeros_like(spread))

    @classmethod
    def from_quantiles(
        cls, X: Float[np.ndarray, "n ..."], weights: Float[np.ndarray, " n"]
    ) -> Self:
        """Unit variance after compressing heavy tails, which would otherwise set the scale."""
        moments = cls.from_moments(X, weights)
        low, median, high = np.quantile(X, [0.1, 0.5, 0.9], axis=0)
        deviation = (high - low) / _NORMAL_INTERDECILE_RANGE
        is_heavy = (deviation > 0) & (
            np.abs(X - median).max(0) > _HEAVY_TAIL_DEVIATIONS * deviation
        )
        center = np.where(is_heavy, median, moments.center)
        scale, threshold = np.where(is_heavy, deviation, moments.scale), _ASINH_THRESHOLD * is_heavy
        spread = cls.from_moments(np.asarray(cls(center, scale, threshold)(X)), weights).scale
        return cls(center, scale * spread, threshold / spread)

    def reset_scale(self, mask: Bool[np.ndarray, " d"]) -> Self:
        """The scaler that only shifts the columns in `mask`."""
        scale, threshold = np.where(mask, 1, self.scale), np.where(mask, 0, self.asinh_threshold)
        return type(self)(self.center, scale, threshold)

    def _broadcast(self, X: ArrayLike) -> tuple[Any, ...]:
        """The array namespace for X, followed by X and the three statistics in X's shape."""
        xp: Any = jnp if is_traced(X) or is_traced(self.center) else np
        X = X if xp is jnp else np.asarray(X, np.float64)
        statistics = self.center, self.scale, self.asinh_threshold
        dtype = jax.dtypes.canonicalize_dtype(float) if xp is jnp else None
        return xp, X, *(xp.broadcast_to(xp.asarray(a, dtype), np.shape(X)) for a in statistics)

    def __call__(self, X: ArrayLike) -> arrays.NumericArray:
        xp, X, center, scale, threshold = self._broadcast(X)
        U = (X - center) / scale
        compressed = threshold * xp.arcsinh(U / xp.where(threshold > 0, threshold, 1))
        return xp.where(threshold > 0, compressed, U)

    def invert(self, U: ArrayLike) -> arrays.NumericArray:
        xp, U, center, scale, threshold = self._broadcast(U)
        expanded = threshold * xp.sinh(U / xp.where(threshold > 0, threshold, np.inf))
        return xp.where(threshold > 0, expanded, U) * scale + center


class StandardisedModel(Module):
    """A fit to some standardised columns. It takes all columns, in the original units.

    The columns of a data frame or a Series are matched by label. Outside a JAX transformation
    the result is a NumPy float64 array, which can hold any offset.

    Attributes:
        fit: The fit, in standard units.
        inputs: The scaler of the encoded columns.
        outputs: The scaler of y.
        columns: The indices of the columns that the fit reads.
        column_count: The number of columns in the training data.
        names: The labels of all columns, if the training data had any.
        encoder: Maps `columns` to numbers, and imputes missing values.
    """

    fit: Fit
    inputs: Scaler
    outputs: Scaler
    columns: tuple[int, ...] = eqx.field(static=True)
    column_count: int = eqx.field(static=True)
    names: frames.ColumnLabels | None = eqx.field(static=True)
    encoder: TableEncoder

    @property
    def column_labels(self) -> frames.ColumnLabels | None:
        """`names`, as a fit calls them."""
        return self.names

    def _select_columns(self, table: frames.TableLike) -> frames.TableLike:
        table, is_selected = frames.align_columns("X", table, self.names, self.columns)
        is_frame = frames.get_native_labels(table) is not None
        X = table if is_frame else as_array("X", table)
        if is_selected:
            return X
        X = X[:, None] if self.column_count == 1 and len(X.shape) == 1 else X
        if X.shape[-1:] != (self.column_count,):
            raise ValueError(
                f"X has shape {X.shape}, but the model takes all {self.column_count} columns."
            )
        if len(self.columns) == self.column_count:
            return X
        indices = list(self.columns)
        return frames.take_columns(X, indices) if is_frame else X[..., np.array(indices, int)]

    def standardise_points(self, X: frames.TableLike) -> arrays.NumericArray:
        """The points that `fit` takes, for a table of all columns."""
        table = self._select_columns(X)
        if not self.columns:
            # A Polars frame without columns has no rows either.
            is_frame = frames.get_native_labels(table) is not None
            return np.zeros((len(X), 1) if is_frame else (*table.shape[:-1], 1))
        labels = [self.names[a] for a in self.columns] if self.names else self.columns
        return self.inputs(self.encoder("X", table, labels))

    def __call__(self, X: frames.TableLike) -> arrays.NumericArray:
        return self.outputs.invert(self.evaluate_fit(self.standardise_points(X)))

    def evaluate_fit(self, U: arrays.NumericArray) -> arrays.NumericArray:
        """The values of `fit` at points in standard units."""
        if is_traced(U):
            return self.fit(U.astype(jax.dtypes.canonicalize_dtype(self.fit.coef.dtype)))
        # A float64 model returns float64 whatever JAX's setting.
        with jax.enable_x64(self.fit.coef.dtype == np.float64 or jax.enable_x64.value):
            values = self.fit(U.astype(self.fit.coef.dtype))
        return values if is_traced(values) else np.asarray(values, np.float64)
