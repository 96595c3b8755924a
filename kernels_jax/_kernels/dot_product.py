"""Kernels that are a function of x·z."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._checks.arrays import check_integer
from .base import Definiteness, Features, LengthScaled, Parameter, flatten_points, parameter_field
from .tile_spec import Reduction, TileSpec


class DotProduct(LengthScaled):
    """k(x, z) = profile(s), where s = (x / lengthscale)·(z / lengthscale).

    A subclass gives `profile`, and gets the fast tiles.

    Examples:
        >>> class Exponential(kj.DotProduct):
        ...     def profile(self, s):
        ...         return jnp.exp(s)
        >>> float(Exponential()(jnp.zeros(2), jnp.ones(2)))
        1.0
    """

    lengthscale: Parameter = parameter_field("lengthscale", 1.0, kw_only=True)

    @abc.abstractmethod
    def profile(self, s: Float[Array, "..."]) -> Float[Array, "..."]:
        """The kernel's value at dot product s, elementwise."""

    def __call__(self, x: Array, z: Array) -> Array:
        return self.profile(
            (self.scale_point(jnp.asarray(x)) * self.scale_point(jnp.asarray(z))).sum()
        )

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        scale = self.get_column_scales(X)[None]
        return flatten_points(X) / scale, flatten_points(Z) / scale

    def tile(self, A: Features, B: Features) -> Array:
        return self.profile(A @ B.T)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        return TileSpec((Reduction("dot", A, B),), lambda values, _: self.profile(*values))

    def cost(self, d: int) -> float:
        return 55 + 2 * d


class Linear(DotProduct):
    """k(x, z) = x·z."""

    def profile(self, s: Array) -> Array:
        return s

    def definite(self) -> bool:
        return True

    def get_differentiability_order(self) -> float:
        return math.inf


class Polynomial(DotProduct):
    """k(x, z) = (x·z + offset)^degree. It is indefinite if offset < 0."""

    degree: int = eqx.field(default=2, static=True, converter=lambda n: check_integer("degree", n))
    offset: Parameter = parameter_field("offset", 1.0, scalar=True)
    nonnegative: ClassVar[tuple[str, ...]] = ("offset",)

    def profile(self, s: Array) -> Array:
        return (s + self.offset) ** self.degree

    def definite(self) -> Definiteness:
        return self.offset >= 0

    def get_differentiability_order(self) -> float:
        return math.inf


class Tanh(DotProduct):
    """k(x, z) = tanh(scale · x·z + offset). It is indefinite."""

    scale: Parameter = parameter_field("scale", 1.0, scalar=True)
    offset: Parameter = parameter_field("offset", 0.0, scalar=True)

    def profile(self, s: Array) -> Array:
        return jnp.tanh(self.scale * s + self.offset)

    def definite(self) -> bool:
        return False

    def get_differentiability_order(self) -> float:
        return math.inf
