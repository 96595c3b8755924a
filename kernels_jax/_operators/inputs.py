"""The first step of every public function: a kernel and points that are compatible."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from .._checks import arrays, frames
from .._checks.arrays import NumericArray
from .._checks.runtime import Checks
from .._kernels.base import Kernel, KernelLike
from .._kernels.properties import check_discrete_points, check_sample_labels, prepare_kernel
from .._module import is_traced


class Grid(NamedTuple):
    """A vector of values of λ, which `path` passes to a fit that can share work between them."""

    values: Float[NumericArray, " k"]


class Inputs:
    """A prepared kernel and points X, in the widest float type of X and `others`.

    Args:
        kernel: The kernel.
        X: The points.
        others: Further arrays, or None, that take part in choosing the dtype.
        weights: The row weights. Non-finite values in rows of zero weight are then ignored.
        init: The fit to start from. If X has no column labels it supplies them, so that a refit
            has the same pytree structure.
        finite: Whether X must be finite.
    """

    kernel: Kernel

    def __init__(
        self,
        kernel: KernelLike,
        X: frames.TableLike,
        *others: NumericArray | None,
        weights: ArrayLike | None = None,
        init: object = None,
        finite: bool = True,
    ) -> None:
        self.checks = Checks()
        frames.check_row_labels("X", X)
        raw = arrays.as_numeric_array("X", X)
        self.point_ndim = raw.ndim - 1
        points = arrays.as_point_array("X", raw)
        self._shape = points.shape
        self.column_labels = frames.get_column_labels(X) or getattr(init, "column_labels", None)
        if self.column_labels and (len(self.column_labels),) != self._shape[1:]:
            self.column_labels = None
        self._weights = None
        if weights is not None:
            self._weights = arrays.check_shape("weights", weights, (len(self),))
        self.dtype = arrays.get_working_dtype(raw, *others)
        self.kernel = prepare_kernel(kernel, self._shape[1:], self.dtype, self.checks)
        check_sample_labels(self.kernel, self.column_labels)
        self.X = self.read_points("X", X, fill_ignored_rows(points, self._weights), finite=finite)

    def __len__(self) -> int:
        return self._shape[0]

    def read_points(
        self, name: str, original: frames.TableLike, X: NumericArray, *, finite: bool = True
    ) -> Any:
        """Points with the columns of the training points. `X` is `original` as an array."""
        aligned = frames.align_frame(name, original, self.column_labels)
        X = arrays.as_point_array(name, X if aligned is original else aligned)
        if X.shape[1:] != self._shape[1:]:
            raise ValueError(
                f"{name} has points of shape {X.shape[1:]}, but those of X have shape "
                f"{self._shape[1:]}. Give both the same columns."
            )
        check_discrete_points(name, self.kernel, X, self.dtype)
        arrays.check_rounding(name, aligned, X, self.dtype, self.kernel.resolution)
        X = arrays.cast_array(X, self.dtype)
        if finite:
            self.checks.require_finite(name, X)
        return X

    def replace_points(self, X: Float[NumericArray, "n *point"]) -> None:
        """Use these checked points as the training points from here on."""
        self.X, self._shape = X, X.shape

    def read_finite(self, name: str, x: NumericArray) -> Any:
        """`x`, which has one entry a row, cast, and checked to be finite in the rows in use."""
        x = arrays.cast_array(fill_ignored_rows(x, self._weights), self.dtype)
        self.checks.require_finite(name, x)
        return x

    def read_positive(self, name: str, x: ArrayLike | Grid) -> Any:
        """A single number above zero, or a `Grid` of them."""
        values = x.values if isinstance(x, Grid) else arrays.check_shape(name, x, ())
        values = arrays.cast_array(values, self.dtype)
        self.checks.require_positive(name, values)
        return values

    def read_weights(self, weights: ArrayLike | None) -> Any:
        """The row weights, cast and checked, or None."""
        if weights is None:
            return None
        weights = arrays.check_shape("weights", weights, (len(self),))
        weights = arrays.cast_array(weights, self.dtype)
        self.checks.require_weights("weights", weights)
        return weights


def fill_ignored_rows(
    x: Float[NumericArray, "n ..."], weights: Float[NumericArray, " n"] | None
) -> Float[NumericArray, "n ..."]:
    """Replace non-finite entries in rows of zero weight by those of the row of largest weight.

    A real row is in the kernel's domain, which zero need not be. Finite entries are kept, since
    the derivative with respect to a zero weight depends on them.
    """
    if weights is None or (_is_on_host(x) and np.isfinite(np.asarray(x)).all()):
        return x
    xp: Any = np if _is_on_host(x) and _is_on_host(weights) else jnp
    x, weights = xp.asarray(x), xp.asarray(weights)
    is_ignored = (weights == weights.dtype.type(0)).reshape(-1, *[1] * (x.ndim - 1))
    return xp.where(is_ignored & ~xp.isfinite(x), x[weights.argmax()][None], x)


def _is_on_host(x: NumericArray) -> bool:
    """Whether NumPy can read `x`."""
    return not is_traced(x) and getattr(x, "is_fully_addressable", True)
