"""Kernels that are a function of the scaled distance."""

import abc
from typing import ClassVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from .._linalg import get_epsilon
from .._module import is_traced
from .base import Features, LengthScaled, Parameter, flatten_points, parameter_field
from .differences import sum_over_columns
from .origin import evaluate_near_origin, is_analytic
from .tile_spec import NOISE_FACTOR, Reduction, TileSpec, summarise_errors

_MAX_DIRECT_DIMENSION = 2
"""Up to this dimension, differences give a tile faster than a matrix product does."""

_ACCURACY_EXPONENT = 2 / 3
"""A matrix product is used if the kernel's values keep a relative accuracy of ε to this power."""

_SENSITIVITY_PROBE_COUNT = 64
"""The number of values of r² between which the slope of a user's profile is measured."""


class Radial(LengthScaled):
    """k(x, z) = profile(r²), where r = ‖(x − z) / lengthscale‖.

    A subclass gives `profile`, and gets the fast tiles. The profile may take a square
    root: derivatives at x = z are still right.

    Examples:
        >>> class Cauchy(kj.Radial):
        ...     def profile(self, r2):
        ...         return 1 / (1 + r2)
        >>> float(Cauchy(lengthscale=2.0)(jnp.zeros(1), jnp.full(1, 2.0)))
        0.5
    """

    lengthscale: Parameter = parameter_field("lengthscale", 1.0)

    analytic: ClassVar[bool] = False
    """Whether the profile is known to be differentiable in r² at zero."""

    _has_unit_slope: ClassVar[bool] = False
    """Whether the slope of the profile in r² is known to be of order one at most."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # What a parent class knows about its own profile does not hold for a new one.
        if "profile" in vars(cls):
            for name in {"analytic", "_has_unit_slope", "_evaluate"} - vars(cls).keys():
                setattr(cls, name, vars(Radial)[name])

    @abc.abstractmethod
    def profile(self, r2: Float[Array, "..."]) -> Float[Array, "..."]:
        """The kernel's value at squared distance r², elementwise."""

    def __call__(self, x: Array, z: Array) -> Array:
        return self._evaluate(jnp.square(self.scale_point(jnp.asarray(x) - z)).sum())

    def _evaluate(self, r2: Float[Array, "..."], noise: Array | float = 0.0) -> Float[Array, "..."]:
        """The profile with accurate derivatives, where `noise` bounds the rounding error of r²."""
        if self.analytic or is_analytic(self.profile, r2.dtype):
            return self.profile(r2)
        return _evaluate_guarded(self, r2, jnp.asarray(noise, r2.dtype))

    def _is_sensitive(self, error: Float[Array, ""]) -> Bool[Array, ""]:
        """Whether an absolute error of this size in r² costs the profile a third of its digits."""
        eps, limits = get_epsilon(error), jnp.finfo(error.dtype)
        tolerance = eps**_ACCURACY_EXPONENT
        if self._has_unit_slope:
            return ~(error <= 2 * tolerance)
        # The profile may have a cusp, or a length scale of its own. Its secant slopes are
        # measured from zero to the largest r² that points with this rounding error can have.
        multiples = np.r_[0, np.geomspace(1, 4 / eps, _SENSITIVITY_PROBE_COUNT)].astype(error.dtype)
        values = stop_gradient(self.profile(jnp.maximum(error, limits.tiny) * multiples))
        changes = jnp.abs(jnp.diff(values)) / np.diff(multiples)
        return ~(changes <= tolerance * jnp.maximum(jnp.abs(values[0]), jnp.abs(values[1:]))).all()

    def _center_and_scale(self, X: Array, Z: Array) -> tuple[Array, Array]:
        """Points in length scales from the mean of Z. Distances do not depend on that mean."""
        center, scale = stop_gradient(flatten_points(Z).mean(0)), self.get_column_scales(Z)
        U, V = ((flatten_points(P) - center[None]) / scale[None] for P in (X, Z))
        return U, V

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        if flatten_points(Z).shape[1] <= _MAX_DIRECT_DIMENSION or self.smooth() is False:
            return (X,), (Z,)
        left, right = Reduction("squared_distance", *self._center_and_scale(X, Z)).get_factors()
        return (X, left), (Z, right)

    def tile(self, A: Features, B: Features) -> Array:
        def sum_squared_differences() -> Array:
            X, Z = flatten_points(A[0]), flatten_points(B[0])
            return sum_over_columns(jnp.square, X, Z, self.get_column_scales(A[0]))

        if len(A) == 1:
            return self._evaluate(sum_squared_differences())
        # One product gives r², unless the centers span so many length scales that it cancels.
        errors = get_epsilon(B[1]) * stop_gradient(B[1][:, -1])
        # Under vmap a batched predicate would run both branches.
        cancels = eqxi.unvmap_any(self._is_sensitive(summarise_errors(errors)))
        r2 = jax.lax.cond(cancels, sum_squared_differences, lambda: A[1] @ B[1].T)
        return self._evaluate(r2, jnp.where(cancels, 0, NOISE_FACTOR * errors)[None])

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        if self.smooth() is False:
            return None
        U, V = self._center_and_scale(A[0], B[0])
        distance = Reduction("squared_distance", U, V, self._is_sensitive)
        return TileSpec((distance,), lambda values, errors: self._evaluate(*values, *errors))

    def resolution(self) -> np.ndarray | None:
        return None if is_traced(self.lengthscale) else np.asarray(self.lengthscale)

    def cost(self, d: int) -> float:
        return 30 + 30 * d if self.smooth() is False else (55 if self.analytic else 120) + 2 * d


@eqx.filter_custom_jvp
def _evaluate_guarded(kernel: Radial, r2: Array, noise: Array) -> Array:
    # A matrix product may round r² to below zero.
    return kernel.profile(jnp.maximum(r2, 0))


@jax.jit
def _evaluate_near_origin(kernel: Radial, r2: Array, noise: Array) -> Array:
    return evaluate_near_origin(kernel.profile, r2, noise)


@_evaluate_guarded.def_jvp
def _differentiate_guarded(
    primals: tuple[Radial, Array, Array], tangents: tuple[Radial, Array | None, Array | None]
) -> tuple[Array, Array]:
    value, tangent = eqx.filter_jvp(_evaluate_near_origin, primals, (*tangents[:2], None))
    return value, jnp.zeros_like(value) if tangent is None else tangent
