"""Random features φ with E[φ(x)φ(z)] = k(x, z), from which prior samples are built.

A posterior variance depends on the frequencies that the data do not resolve, which are rare under
the spectral density. So frequencies are importance-sampled from a density with heavier tails.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from ..._kernels import algebra, dot_product, stationary
from ..._kernels.base import Kernel, LengthScaled, flatten_points
from ..._kernels.function import Mapped
from ..._linalg import safe_sqrt

type FeatureMap = Callable[[Float[Array, "n *point"]], Float[Array, "n count"]]
"""A pytree. Each column of its result is one independent feature."""

_GAUSSIAN_WIDENING = 2.0
"""Half of the Gaussian frequencies are scaled by one plus this over √d."""

_MATERN_TAIL_EXPONENT = 1 / 3
"""A tail of a Matérn spectrum with probability p is sampled with about this power of p."""

_MIN_LOG_GAMMA = -30.0
"""A lower bound on the logarithm of a gamma variable, which keeps frequencies finite."""

_MATERN_ORDERS = {stationary.Matern12: 0.5, stationary.Matern32: 1.5, stationary.Matern52: 2.5}

_SUPPORTED_TYPES = {
    *(algebra.Constant, algebra.Scaled, algebra.Sum, algebra.Product, Mapped),
    *(stationary.Gaussian, stationary.RationalQuadratic, stationary.Periodic, *_MATERN_ORDERS),
    *(dot_product.Linear, dot_product.Polynomial),
}


def find_unsupported_kernel(kernel: Kernel) -> Kernel | None:
    """A part of `kernel` that has no random features. A subclass may have other values."""
    return next((part for part in kernel.walk() if type(part) not in _SUPPORTED_TYPES), None)


def _evaluate_affine(slopes: Array, intercepts: Array, origin: Array, X: Array) -> Array:
    return (flatten_points(X) - origin[None]) @ slopes + intercepts[None]


def _evaluate_cosines(amplitudes: Array, phases: FeatureMap, X: Array) -> Array:
    return amplitudes[None] * jnp.cos(phases(X))


def _evaluate_sum(left: FeatureMap, right: FeatureMap, X: Array) -> Array:
    return left(X) + right(X)


def _evaluate_product(factors: tuple[FeatureMap, ...], X: Array) -> Array:
    return functools.reduce(operator.mul, (factor(X) for factor in factors))


def _evaluate_constant(values: Array, X: Array) -> Array:
    return jnp.broadcast_to(values, (len(X), len(values)))


def _map_points(kernel: Mapped | stationary.Periodic, X: Array) -> Array:
    return jax.vmap(kernel._map)(X) if isinstance(kernel, Mapped) else kernel._map_to_circle(X)


def _evaluate_mapped(kernel: Mapped | stationary.Periodic, inner: FeatureMap, X: Array) -> Array:
    return inner(_map_points(kernel, X))


def _draw_frequencies(
    kernel: Kernel, key: Array, shape: tuple[int, int], dtype: np.dtype
) -> tuple[Float[Array, "d count"], Float[Array, " count"]]:
    """Frequencies for a length scale of one, and the logarithms of their importance weights."""
    (d, count), (normal_key, scale_key) = shape, jax.random.split(key)
    frequencies = jax.random.normal(normal_key, shape, dtype)
    if nu := _MATERN_ORDERS.get(type(kernel)):  # type: ignore[arg-type]
        # Student's t, whose gamma variable u is drawn from a Weibull distribution.
        exponent, draws = (
            _MATERN_TAIL_EXPONENT * nu,
            jax.random.exponential(scale_key, (count,), dtype),
        )
        log_u = jnp.maximum(jnp.log(draws) / exponent, _MIN_LOG_GAMMA)
        scales = nu**0.5 * jnp.exp(-log_u / 2)
        return frequencies * scales[None], (nu - exponent) * log_u - jnp.exp(log_u) + draws
    widening = 1 + _GAUSSIAN_WIDENING / d**0.5
    frequencies *= np.resize([1, widening], (1, count)).astype(dtype)
    log_ratio = (1 - widening**-2) / 2 * jnp.square(frequencies).sum(0) - d * math.log(widening)
    if isinstance(kernel, stationary.RationalQuadratic):
        precisions = jax.random.gamma(scale_key, kernel.alpha, (count,), dtype) / kernel.alpha
        frequencies *= safe_sqrt(precisions)[None]
    return frequencies, -jax.nn.softplus(log_ratio)


def _draw_fourier_features(kernel: LengthScaled, key: Array, X: Array, count: int) -> FeatureMap:
    frequency_key, phase_key = jax.random.split(key)
    scales = kernel.get_column_scales(X)
    frequencies, log_weights = _draw_frequencies(
        kernel, frequency_key, (len(scales), count), X.dtype
    )
    offsets = jax.random.uniform(phase_key, (count,), X.dtype, maxval=2 * np.pi)
    # Phases from a point of the data stay accurate if the data are far from zero.
    origin = jax.lax.stop_gradient(flatten_points(X)[0])
    phases = Partial(_evaluate_affine, frequencies / scales[:, None], offsets, origin)
    return Partial(_evaluate_cosines, jnp.sqrt(2 * count * jax.nn.softmax(log_weights)), phases)


def _draw_affine_features(
    kernel: LengthScaled, offset: Array | float, key: Array, X: Array, count: int
) -> FeatureMap:
    scales = kernel.get_column_scales(X)
    signs = jax.random.rademacher(key, (len(scales) + 1, count), X.dtype)
    intercepts = safe_sqrt(jnp.asarray(offset, X.dtype)) * signs[0]
    return Partial(_evaluate_affine, signs[1:] / scales[:, None], intercepts, 0 * scales)


def draw_features(
    kernel: Kernel, key: Array, X: Float[Array, "1 *point"], count: int
) -> FeatureMap:
    """`count` features of a kernel for which `find_unsupported_kernel` is None."""
    keys = jax.random.split(key)
    draw_part = lambda part, index: draw_features(part, keys[index], X, count)
    match kernel:
        case algebra.Constant():
            signs = jax.random.rademacher(key, (count,), X.dtype)
            return Partial(_evaluate_constant, safe_sqrt(kernel.value) * signs)
        case algebra.Scaled():
            factor = Partial(_evaluate_constant, safe_sqrt(kernel.scale)[None])
            return Partial(_evaluate_product, (factor, draw_part(kernel.kernel, 0)))
        case algebra.Sum():
            # Each feature is symmetric about zero, so the cross terms have mean zero.
            return Partial(_evaluate_sum, draw_part(kernel.left, 0), draw_part(kernel.right, 1))
        case algebra.Product():
            parts = draw_part(kernel.left, 0), draw_part(kernel.right, 1)
            return Partial(_evaluate_product, parts)
        case Mapped() | stationary.Periodic():
            is_mapped = isinstance(kernel, Mapped)
            inner = kernel.kernel if is_mapped else stationary.Gaussian().with_dtype(X.dtype)  # type: ignore[union-attr]
            features = draw_features(inner, key, _map_points(kernel, X), count)
            return Partial(_evaluate_mapped, kernel, features)
        case dot_product.Linear():
            return _draw_affine_features(kernel, 0.0, key, X, count)
        case dot_product.Polynomial():
            draw = lambda key: _draw_affine_features(kernel, kernel.offset, key, X, count)
            return Partial(
                _evaluate_product, tuple(map(draw, jax.random.split(key, kernel.degree)))
            )
    assert isinstance(kernel, LengthScaled)
    return _draw_fourier_features(kernel, key, X, count)
