"""Integer and boolean points.

Operators and solvers hold every point as floats. A kernel with a `point_dtype` converts its points
back, which is exact for integers of magnitude below 2²⁴ in float32 and 2⁵³ in float64.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def as_float_point(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def check_point_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is not None and np.dtype(dtype).kind not in "biu":
        raise ValueError(
            f"point_dtype must be an integer or boolean type, but is {np.dtype(dtype)}. Omit it "
            "for float points."
        )
    return None if dtype is None else np.dtype(dtype)


def get_exact_range(point_dtype: DTypeLike, float_dtype: DTypeLike) -> tuple[int, int]:
    """The lowest and highest value of `point_dtype` that no other one is rounded to."""
    if np.dtype(point_dtype) == bool:
        return 0, 1
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(point_dtype))
    largest = 2 ** (jnp.finfo(float_dtype).nmant + 1) - 1
    return max(limits.min, -largest), min(limits.max, largest)


def call_on_discrete_points(
    fn: Callable[..., Array], point_dtype: DTypeLike, *points: ArrayLike
) -> Array:
    """`fn` on the points as `point_dtype`. It is NaN if that conversion is not exact."""
    floats = [as_float_point(point) for point in points]
    lowest, highest = map(float, get_exact_range(point_dtype, floats[0].dtype))
    is_exact = [((p == jnp.round(p)) & (p >= lowest) & (p <= highest)).all() for p in floats]
    result = fn(*(p.astype(jax.dtypes.canonicalize_dtype(point_dtype)) for p in floats))
    return jnp.where(jnp.stack(is_exact).all(), jnp.asarray(result, floats[0].dtype), jnp.nan)
