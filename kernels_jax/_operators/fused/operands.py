"""Float32 matrices as float16 high and low parts, whose products have float32 accuracy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

type Factors = tuple[Float[Array, "n k"], Float[Array, "m k"]]
"""A and B, which stand for ABᵀ."""

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_HIGH_MASK = -(2**13)
"""Keeps the ten mantissa bits of a float16."""

_TARGET_EXPONENT = 14
"""The largest entry is scaled to this power of two, just below float16's overflow."""

_MIN_MAGNITUDE = 2.0**-110
"""A smaller magnitude's scale would be subnormal."""

WGMMA_DEPTH = 16
"""The float16 terms that one tensor-core instruction sums."""


def compute_scale(magnitude: Array) -> tuple[Array, Array]:
    """A power of two that scales `magnitude` into float16's top range, and its reciprocal."""
    bits = lax.bitcast_convert_type(jnp.maximum(magnitude, _MIN_MAGNITUDE), np.int32)
    exponent = bits & _EXPONENT_MASK
    # The biased exponents of x and 1/x sum to twice the bias; that sum overflows int32's range.
    half_sum = _EXPONENT_BIAS << _MANTISSA_BITS
    scale = (half_sum - exponent) + (half_sum + (_TARGET_EXPONENT << _MANTISSA_BITS))
    inverse = exponent - (_TARGET_EXPONENT << _MANTISSA_BITS)
    return lax.bitcast_convert_type(scale, np.float32), lax.bitcast_convert_type(
        inverse, np.float32
    )


def split_float16(x: Array, *, should_round: bool = True) -> tuple[Array, Array]:
    """Float16 arrays that sum to x. XLA would remove a plain cast to float16 and back."""
    bits = lax.bitcast_convert_type(x, np.int32)
    rounded = bits - _HIGH_MASK // 2 if should_round else bits
    high = lax.bitcast_convert_type(rounded & _HIGH_MASK, np.float32)
    return high.astype(np.float16), (x - high).astype(np.float16)


def pad_to_multiples(x: Array, *multiples: int, mode: str = "constant") -> Array:
    """Pad the leading axes of x to multiples of these sizes."""
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    return jnp.pad(x, widths + [(0, 0)] * (x.ndim - len(widths)), mode)


def get_split_depth(column_count: int) -> int:
    """The columns of a split factor, padded to whole instructions and swizzle patterns."""
    depth = 3 * column_count
    return WGMMA_DEPTH if depth <= WGMMA_DEPTH else depth + -depth % (2 * WGMMA_DEPTH)


class SplitFactors(NamedTuple):
    """ABᵀ = row_scale[:, None] · left @ right.T, where the product accumulates in float32."""

    left: Float[Array, "n depth"]
    right: Float[Array, "m depth"]
    row_scale: Float[Array, " n"]

    @classmethod
    def from_factors(cls, A: Float[Array, "n k"], B: Float[Array, "m k"]) -> "SplitFactors":
        """Each row of A has its own scale, so an outlier or a NaN affects no other row."""
        magnitude = jnp.abs(B).max(0, keepdims=True)
        scale, inverse = compute_scale(magnitude)
        A, B = jnp.where(magnitude == 0, 0 * A, A * inverse), B * scale
        scale, row_scale = compute_scale(jnp.abs(A).max(1))
        (a_high, a_low), (b_high, b_low) = split_float16(A * scale[:, None]), split_float16(B)
        # Tensor cores truncate as they accumulate, so the small terms come first.
        left = jnp.concatenate([a_high, a_low, a_high], 1)
        right = jnp.concatenate([b_low, b_high, b_high], 1)
        depth = get_split_depth(A.shape[1])
        return cls(pad_to_multiples(left, 1, depth), pad_to_multiples(right, 1, depth), row_scale)
