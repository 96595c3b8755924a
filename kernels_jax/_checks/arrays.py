"""Conversion of user input to float arrays, and checks of their shapes."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._module import is_traced
from .frames import TableLike, describe_column

type NumericArray = jax.Array | np.ndarray

_ROUNDING_SAMPLE_ROWS = 256
"""`check_rounding` reads at most this many rows."""

_MAX_RELATIVE_ROUNDING = 1e-3
"""The largest rounding error of a value, relative to the scale of its column, that is accepted."""

_MAX_ROUNDED_FRACTION = 0.25
"""The fraction of a column that may exceed that error, so that outliers do not raise."""

_MIN_OFFSET_DEVIATIONS = 30
"""Without a length scale, only a column this many standard deviations from zero is checked."""


class NonNumericError(ValueError):
    """An input holds text or dates."""


def fill_masked(x: TableLike) -> TableLike:
    """NaN in place of the masked entries of a masked array, or of a list of them."""
    if isinstance(x, list | tuple):
        nested = list | tuple | np.ma.MaskedArray
        if x and isinstance(x[0], list | tuple):
            has_mask = any(map(np.ma.isMaskedArray, jax.tree.leaves(x)))
        else:
            has_mask = any(isinstance(item, nested) for item in x)
        return list(map(fill_masked, x)) if has_mask else x
    if not isinstance(x, np.ma.MaskedArray):
        return x
    dtype = np.result_type(x, np.float32) if x.dtype.kind in "biufc" else object
    return np.where(np.ma.getmaskarray(x), np.nan, np.asarray(x.data, dtype))


def as_numeric_array(name: str, x: TableLike) -> NumericArray:
    """A NumPy or JAX array of real numbers, not yet cast. Missing and masked values are NaN."""
    if x is None:
        raise ValueError(f"{name} is None. Pass an array of numbers.")
    x = fill_masked(x)
    if isinstance(x, list | tuple) and any(map(is_traced, jax.tree.leaves(x))):
        x = jnp.asarray(x)
    if hasattr(x, "toarray"):
        raise TypeError(f"{name} is sparse. Pass {name}.toarray().")
    try:
        array = x if isinstance(x, jax.Array) else np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    if array.dtype.kind == "c":
        raise ValueError(f"{name} is complex. Pass real and imaginary parts as columns.")
    if array.dtype.kind in "OUSMm":
        return _convert_objects(name, x, np.asarray(array))
    return array


def _convert_objects(name: str, original: TableLike, array: np.ndarray) -> np.ndarray:
    """Frames that mix booleans, nullable integers and floats arrive with dtype object."""
    if array.dtype.kind == "O":
        if hasattr(original, "isna"):
            array = np.where(np.asarray(original.isna()), np.nan, array)
        array = np.where(np.equal(array, np.array(None)), np.nan, array)
    check_number = np.vectorize(lambda v: isinstance(v, numbers.Number | np.bool_), otypes=[bool])
    is_number = check_number(array) & (array.dtype.kind == "O")
    if is_number.all():
        return array.astype(np.float64)
    location = ""
    if array.ndim == 2:
        location = f" in column {describe_column(original, int(is_number.all(0).argmin()))}"
    raise NonNumericError(
        f"{name} holds text or dates{location}, such as {array[~is_number].flat[0]!r}. "
        "Encode them as numbers (one-hot for categories), or drop them."
    )


def get_working_dtype(*arrays: NumericArray | None) -> np.dtype:
    """The widest float type among the arrays: at least float32, at most what JAX allows."""
    sizes = [
        a.dtype.itemsize
        for a in arrays
        if a is not None and jax.dtypes.issubdtype(a.dtype, np.floating)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def cast_array(x: NumericArray | float, dtype: DTypeLike) -> Any:
    """x in `dtype` and strongly typed, so that `5` and `5.0` share one compilation."""
    if isinstance(x, jax.Array):
        return x if x.dtype == dtype and not x.weak_type else x.astype(dtype)
    # A copy: on a CPU JAX may alias NumPy's memory, which the user is free to overwrite.
    return np.array(x, dtype, order="C")


def as_point_array(name: str, X: TableLike) -> NumericArray:
    """A non-empty array with one point a row. A vector is n points of shape (1,)."""
    X = as_numeric_array(name, X)
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"{name} has shape {X.shape}. It needs at least one row and one column.")
    return X[:, None] if X.ndim == 1 else X


def check_row_count(name: str, y: TableLike, n: int, of: str = "X") -> NumericArray:
    """An array of shape (n, ...), where n is the row count of the argument `of`."""
    y = as_numeric_array(name, y)
    if y.ndim == 0 or y.shape[0] != n or y.size == 0:
        raise ValueError(
            f"{name} has shape {y.shape}, but {of} has {n} rows. Pass shape ({n},) or ({n}, ...)."
        )
    return y


def check_shape(name: str, x: TableLike, shape: tuple[int, ...]) -> NumericArray:
    x = as_numeric_array(name, x)
    if x.shape != shape:
        expected = f"have shape {shape}" if shape else "be a single number"
        raise ValueError(f"{name} must {expected}, but has shape {x.shape}.")
    return x


def check_integer(name: str, value: Any, least: int = 1) -> int:
    """An integer of at least `least`, given as `5` or as `5.0`."""
    if getattr(value, "shape", None) == () and not is_traced(value):
        value = value.item()
    if not isinstance(value, numbers.Real) or float(value) % 1 or float(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)  # type: ignore[call-overload]


def check_rounding(
    name: str,
    original: TableLike,
    X: NumericArray,
    dtype: np.dtype,
    get_lengthscale: Callable[[], np.ndarray | None],
    *,
    training: bool = True,
) -> None:
    """Raise if the cast to `dtype` loses the differences within a column, as with Unix times.

    `X` is `original` as an array. `get_lengthscale` returns None if the kernel has none.
    """
    if not isinstance(X, np.ndarray) or np.can_cast(X.dtype, dtype) or X.size == 0:
        return
    sample = X[:: 1 + len(X) // _ROUNDING_SAMPLE_ROWS].astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(sample.astype(dtype) - sample)
        spread = sample.std(0) if training else np.zeros(sample.shape[1:])
        if (scale := get_lengthscale()) is None:
            has_offset = training & (np.abs(sample[0]) > _MIN_OFFSET_DEVIATIONS * spread)
            scale = np.where(has_offset, 1, np.inf)
        if training:
            scale = np.where((sample != sample[0]).any(0), np.minimum(scale, spread), np.inf)
        rounded_fraction = (error > _MAX_RELATIVE_ROUNDING * scale).mean(0).ravel()
    if (loses_precision := rounded_fraction > _MAX_ROUNDED_FRACTION).any():
        raise ValueError(
            f"Column {describe_column(original, int(loses_precision.argmax()))} of {name} is too "
            "far from zero for float32 to tell its values apart. Subtract an offset from it, or "
            "call jax.config.update('jax_enable_x64', True) and pass float64."
        )
