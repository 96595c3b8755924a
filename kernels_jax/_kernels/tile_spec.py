"""A kernel's description of its tile, from which a back end can compute it in its own way."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

NOISE_FACTOR = 4
"""The rounding error of a squared distance from a matrix product, in units of ε‖z‖²."""

_OUTLIER_DISCOUNT = 64
"""The most distant point's rounding error counts this much less than the mean error."""


def summarise_errors(errors: Float[Array, "..."]) -> Float[Array, ""]:
    """One rounding error for a tile, from ε‖z‖² for each of its columns."""
    return errors.mean() + errors.max() / _OUTLIER_DISCOUNT


class Reduction(NamedTuple):
    """The matrix of ‖left[i] − right[j]‖², or of left[i]·right[j].

    Attributes:
        left: For a squared distance, `left` and `right` are centered on the mean of `right`.
        is_sensitive: For a squared distance, whether an absolute error of the given size would
            cost the profile more than a third of its digits.
    """

    kind: Literal["squared_distance", "dot"]
    left: Float[Array, "n d"]
    right: Float[Array, "m d"]
    is_sensitive: Callable[[Array], Array] | None = None

    def get_factors(self) -> tuple[Float[Array, "n k"], Float[Array, "m k"]]:
        """A and B such that the matrix is A @ B.T. For a distance, B[:, -1] is ‖right‖²."""
        U, V = self.left, self.right
        if self.kind == "dot":
            return U, V
        uu, vv = (jnp.square(P).sum(1, keepdims=True) for P in (U, V))
        left = jnp.concatenate([U, uu, jnp.ones_like(uu)], 1)
        return left, jnp.concatenate([-2 * V, jnp.ones_like(vv), vv], 1)


class TileSpec(NamedTuple):
    """A tile as an elementwise function of some reductions over the coordinates.

    Attributes:
        profile: `profile(values, errors)` takes one value of each reduction, and a bound on the
            rounding error of each. It may close over the kernel's parameters.
    """

    reductions: tuple[Reduction, ...]
    profile: Callable[[tuple[Array, ...], tuple[Array, ...]], Array]

    def map_values(self, fn: Callable[[Array], Array]) -> "TileSpec":
        return TileSpec(self.reductions, lambda *args: fn(self.profile(*args)))

    def combine(self, other: "TileSpec", fn: Callable[[Array, Array], Array]) -> "TileSpec":
        count = len(self.reductions)

        def profile(values: tuple[Array, ...], errors: tuple[Array, ...]) -> Array:
            first = self.profile(values[:count], errors[:count])
            return fn(first, other.profile(values[count:], errors[count:]))

        return TileSpec(self.reductions + other.reductions, profile)
