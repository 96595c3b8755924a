"""The built-in kernels that depend on x − z."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .._checks.arrays import get_working_dtype
from .._module import is_traced
from .base import Features, LengthScaled, Parameter, flatten_points, parameter_field
from .differences import sum_over_columns
from .origin import get_singularity_cutoff
from .radial import Radial
from .tile_spec import TileSpec

_MAX_MATERN_R2 = 1e6
"""Beyond this r² a Matérn kernel underflows in float64, while its polynomial could overflow."""

_CANCELLATION_TOL = 1e-14
"""A coefficient below this, relative to the largest, is the rounding error of an exact zero."""

type _Laurent = tuple[tuple[int, float], ...]
"""The pairs (k, cₖ) of p(s) = Σ cₖ sᵏ, in increasing order of k, which may be negative."""


class _Mercer(Radial):
    def definite(self) -> bool:
        return True

    def get_differentiability_order(self) -> float:
        return math.inf


class Gaussian(_Mercer):
    """k(x, z) = exp(−r²/2), where r = ‖(x − z) / lengthscale‖."""

    analytic: ClassVar[bool] = True
    _has_unit_slope: ClassVar[bool] = True

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)


class RationalQuadratic(_Mercer):
    """k(x, z) = (1 + r²/(2·alpha))^(−alpha), where r = ‖(x − z) / lengthscale‖."""

    alpha: Parameter = parameter_field("alpha", 1.0, scalar=True)
    positive: ClassVar[tuple[str, ...]] = ("lengthscale", "alpha")
    analytic: ClassVar[bool] = True
    _has_unit_slope: ClassVar[bool] = True

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _evaluate_matern(
    polynomial: _Laurent, rate: float, order: int, r2: Float[Array, "..."], noise: Array
) -> Float[Array, "..."]:
    """p(s)·exp(−s) for s = √(rate·r²), which is the derivative of this order of a profile."""
    s = jnp.sqrt(rate * jnp.clip(r2, 0, _MAX_MATERN_R2))
    (lowest, lowest_coefficient), *_ = polynomial
    cutoff = get_singularity_cutoff(r2.dtype, -lowest) if lowest < 0 else 0.0
    base = jnp.maximum(s, math.sqrt(rate * cutoff)) if lowest < 0 else s
    value = functools.reduce(jnp.add, (c * base**k if k else c for k, c in polynomial))
    value = value * jnp.exp(-s)
    if order == 0:
        return value
    # In a derivative of the kernel that exists, a negative power is multiplied by a higher
    # power of x − z, so the product tends to zero.
    limit = lowest_coefficient if lowest == 0 else 0.0
    return jnp.where(r2 <= jnp.maximum(noise, cutoff), limit, value)


@_evaluate_matern.defjvp
def _differentiate_matern(
    polynomial: _Laurent,
    rate: float,
    order: int,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    """d/dr² maps p to rate·(p′ − p)/2s. Autodiff would cancel terms that here cancel exactly."""
    terms = dict(polynomial)
    difference = {
        k: (k + 1) * terms.get(k + 1, 0) - terms.get(k, 0)
        for k in range(min(terms) - 1, max(terms) + 1)
    }
    tolerance = _CANCELLATION_TOL * max(map(abs, terms.values()))
    derivative = tuple((k - 1, rate * c / 2) for k, c in difference.items() if abs(c) > tolerance)
    slope = _evaluate_matern(derivative, rate, order + 1, *primals)
    return _evaluate_matern(polynomial, rate, order, *primals), slope * tangents[0]


class _Matern(_Mercer):
    """The Matérn kernel with ν = p + 1/2, where p is the degree of its polynomial."""

    _coefficients: ClassVar[tuple[float, ...]]
    _has_unit_slope: ClassVar[bool] = True

    def profile(self, r2: Array) -> Array:
        r2 = jnp.asarray(r2)
        return _Matern._evaluate(self, r2.astype(get_working_dtype(r2)))

    def _evaluate(self, r2: Array, noise: Array | float = 0.0) -> Array:
        polynomial, rate = tuple(enumerate(self._coefficients)), 2 * len(self._coefficients) - 1
        return _evaluate_matern(polynomial, rate, 0, r2, jnp.asarray(noise, r2.dtype))

    def get_differentiability_order(self) -> float:
        return len(self._coefficients) - 1


class Matern12(_Matern):
    """k(x, z) = exp(−r), where r = ‖(x − z) / lengthscale‖. It is not differentiable."""

    _coefficients: ClassVar[tuple[float, ...]] = (1.0,)


class Matern32(_Matern):
    """k(x, z) = (1 + s)·exp(−s), where s = √3 ‖(x − z) / lengthscale‖."""

    _coefficients: ClassVar[tuple[float, ...]] = (1.0, 1.0)


class Matern52(_Matern):
    """k(x, z) = (1 + s + s²/3)·exp(−s), where s = √5 ‖(x − z) / lengthscale‖."""

    _coefficients: ClassVar[tuple[float, ...]] = (1.0, 1.0, 1 / 3)


class Periodic(LengthScaled):
    """k(x, z) = Πₐ exp(−2 sin²(π(xₐ − zₐ)/period) / lengthscale²).

    Both parameters are a scalar or one per column.
    """

    lengthscale: Parameter = parameter_field("lengthscale", 1.0)
    period: Parameter = parameter_field("period", 1.0)
    positive: ClassVar[tuple[str, ...]] = ("lengthscale", "period")

    def _map_to_circle(self, X: Array) -> Array:
        """Each column wrapped on to a circle, where the kernel is a Gaussian."""
        period = jnp.broadcast_to(self.period, X.shape[1:]).reshape(1, -1)
        # The remainder is exact, so the phase stays right over many periods.
        angle = 2 * jnp.pi * jnp.fmod(flatten_points(X), period) / period
        radius = 1 / self.get_column_scales(X)[None]
        return jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)], 1)

    def _create_gaussian(self, like: Array) -> Gaussian:
        return Gaussian().with_dtype(like.dtype)

    def __call__(self, x: Array, z: Array) -> Array:
        u, v = self._map_to_circle(jnp.stack([jnp.asarray(x), jnp.asarray(z)]))
        return self._create_gaussian(u)(u, v)

    def features(self, X: Array, Z: Array) -> tuple[Features, Features]:
        return self._create_gaussian(X).features(self._map_to_circle(X), self._map_to_circle(Z))

    def tile(self, A: Features, B: Features) -> Array:
        return self._create_gaussian(A[0]).tile(A, B)

    def get_tile_spec(self, A: Features, B: Features) -> TileSpec | None:
        return self._create_gaussian(A[0]).get_tile_spec(A, B)

    def cost(self, d: int) -> float:
        return 55 + 4 * d

    def definite(self) -> bool:
        return True

    def get_differentiability_order(self) -> float:
        return math.inf

    def resolution(self) -> np.ndarray | None:
        return None if is_traced(self.period) else np.asarray(self.period)


class TruncatedL1(LengthScaled):
    """k(x, z) = max(1 − ‖(x − z) / lengthscale‖₁, 0). It is indefinite."""

    lengthscale: Parameter = parameter_field("lengthscale", 1.0)

    def __call__(self, x: Array, z: Array) -> Array:
        return jnp.maximum(1 - _compute_abs(self.scale_point(jnp.asarray(x) - z)).sum(), 0)

    def tile(self, A: Features, B: Features) -> Array:
        distance = sum_over_columns(
            _compute_abs, flatten_points(A), flatten_points(B), self.get_column_scales(A)
        )
        return jnp.maximum(1 - distance, 0)

    def cost(self, d: int) -> float:
        return 30 + 30 * d

    def definite(self) -> bool:
        return False

    def get_differentiability_order(self) -> float:
        return 0

    def resolution(self) -> np.ndarray | None:
        return None if is_traced(self.lengthscale) else np.asarray(self.lengthscale)


def _compute_abs(x: Array) -> Array:
    """|x|, with the symmetric derivative at zero; that of `jnp.abs` is one."""
    return x * jnp.sign(x)
