"""Derivatives of a radial profile near r = 0.

If the profile takes the square root of r², autodiff gives NaN at zero and cancels near it: the
error of a derivative of order m grows like ε / r^(m − 1). The functions here are equal to the
profile up to rounding, and their autodiff derivatives are accurate.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.lax import stop_gradient
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .._linalg import get_epsilon, safe_divide
from .jaxprs import apply_equation, evaluate_inline, trace_flat
from .series import DEGREE, Series, expand_profile

type Profile = Callable[[Array], Array]

_ANALYTIC_NAMES = (
    "add broadcast_in_dim convert_element_type cos div exp exp2 expm1 integer_pow log log1p "
    "logistic mul neg reduce_sum reshape sin square squeeze sub tanh"
)
_ANALYTIC = frozenset(_ANALYTIC_NAMES.split())
"""Primitives whose derivatives are accurate wherever their value is finite."""

_SCALE_PROBE_COUNT = 256
"""The number of values of r², across the range of the dtype, at which a scale is looked for."""

_UNIT_CHANGE = 0.25
"""The series is in units of the distance over which the profile changes by this fraction."""

_DEFAULT_RADIUS = 0.1
"""The radius of a series, in those units, if its coefficients do not determine one."""

_ZERO_COEFFICIENT_ULPS = 256
"""An odd coefficient below this many ε, relative to the next one, is rounding error."""

_RADIUS_PROBES = 0.5 ** np.arange(12)
"""The fractions of the series' radius at which it is compared with the profile."""

_RESOLVED_CHANGE_ULPS = 4
"""A change of the profile is resolved if it exceeds this many ε, relative to its value."""

_TANGENT_FRACTION = 1 / 8
"""The tangent is taken at this fraction of the smallest r² with a resolved change."""

_REGULARITY_FRACTION, _REGULARITY_TOL = 1e-3, 2e-3
"""The slope at zero is accepted if it is within this tolerance of that at this fraction."""

_TANGENT_ORDER = 3
"""The highest order of derivative in x and z together that a tangent in r² approximates."""

_CANCELLATION_FACTOR = 100
"""Higher orders cancel until the profile has changed by this many times ε^(2/3)."""

_CURVATURE_TOL = 0.1
"""They are accepted if the second derivative in r² changes by less than this up to there."""


def get_singularity_cutoff(dtype: DTypeLike, power: int) -> float:
    """The r² below which r^(−power) comes close to overflow."""
    limits = jnp.finfo(dtype)
    return max(float(limits.max) ** -(1.5 / power), float(limits.tiny))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _raise_root(power: int, r2: Array, noise: Array) -> Array:
    """r^power for an odd power, and zero where r² cannot be told from zero.

    In a derivative of the kernel that exists, a negative power is multiplied by a higher power
    of x − z, so the product tends to zero.
    """
    cutoff = get_singularity_cutoff(r2.dtype, -power) if power < 0 else 0.0
    is_resolved = r2 > jnp.maximum(noise, cutoff)
    return jnp.where(is_resolved, jnp.sqrt(jnp.where(is_resolved, r2, 1)) ** power, 0)


@_raise_root.defjvp
def _differentiate_root(
    power: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _raise_root(power, *primals), power / 2 * _raise_root(power - 2, *primals) * tangents[0]


def _compute_power(k: int, coefficient: Array | float, r2: Array, noise: Array) -> Array:
    """rᵏ, for a term with this coefficient."""
    if k % 2 == 0:
        return r2 ** (k // 2)
    # Singular derivatives would amplify the rounding error in the derivative of a zero coefficient.
    cutoff = jnp.inf if k == 1 else get_epsilon(r2)
    return _raise_root(k, r2, jnp.where(coefficient == 0, jnp.maximum(noise, cutoff), noise))


def _find_distance(profile: Profile, dtype: DTypeLike, fraction: float) -> Float[Array, ""]:
    """Roughly the smallest r² at which the profile has changed by `fraction` of its size."""
    limit = min(float(jnp.finfo(dtype).max) ** 0.97, 1e75)
    probes = np.r_[0, np.geomspace(1 / limit, limit, _SCALE_PROBE_COUNT)].astype(dtype)
    values = stop_gradient(profile(jnp.asarray(probes)))
    changes = jnp.nan_to_num(jnp.abs(values - values[0]))
    size = jnp.where(values[0] == 0, 1, jnp.abs(values[0]))
    threshold = jnp.minimum(fraction * size, _UNIT_CHANGE * changes.max())
    threshold = jnp.maximum(threshold, _RESOLVED_CHANGE_ULPS * get_epsilon(dtype) * size)
    is_changed = changes > threshold
    return jnp.where(
        is_changed.any(),
        jnp.asarray(probes)[jax.lax.argmax(is_changed, 0, np.int32)],
        max(fraction, get_epsilon(dtype)),
    )


def _find_radius(series: Series, profile: Profile, unit: Array) -> Float[Array, ""]:
    """The t up to which the series in t = r / √unit is accurate to rounding."""
    eps, powers = get_epsilon(unit), np.array([k for k in series if k])
    sizes = jnp.abs(jnp.stack([series[k] for k in powers.tolist()]))
    radius = jnp.ones_like(unit)
    # Each of the last two terms is extrapolated to DEGREE − 1, and compared with the lower terms.
    for index in range(max(1, len(powers) - 2), len(powers)):
        gaps, lower = (powers[index] - powers[:index]).astype(unit.dtype), sizes[:index]
        accuracies = eps ** (1 / np.maximum(DEGREE - 1 - powers[:index], 1))
        bound = accuracies.astype(unit.dtype) * (lower / sizes[index]) ** (1 / gaps)
        bound = jnp.nan_to_num(bound).max()
        radius = jnp.minimum(radius, jnp.where(bound > 0, bound, _DEFAULT_RADIUS))
    # The profile may have a kink inside that radius.
    t = radius * _RADIUS_PROBES.astype(unit.dtype)
    error = sum(c * t**k for k, c in series.items()) - profile(unit * t**2)
    tolerance = eps ** (2 / 3) * (jnp.abs(series.get(0, 0)) + sizes[:2].sum())
    return jnp.where(jnp.abs(error) <= tolerance, radius, t / 2).min()


def _remove_rounding_error(series: Series) -> Series:
    """Zero the odd coefficients that cancel, since their derivatives are singular."""
    result = Series(series)
    for k, c in series.items():
        if k % 2 and k + 1 in series:
            tolerance = _ZERO_COEFFICIENT_ULPS * get_epsilon(c) * jnp.abs(series[k + 1])
            result[k] = c - stop_gradient(jnp.where(jnp.abs(c) <= tolerance, c, 0))
    return result


def _evaluate_with_series(
    profile: Profile, series: Series, unit: Array, r2: Array, noise: Array
) -> Array:
    """Near zero the series gives the derivatives that involve r², and the profile all others."""
    series = _remove_rounding_error(series)
    limit = unit * stop_gradient(_find_radius(series, profile, unit)) ** 2
    is_near, is_zero = r2 < limit, r2 <= unit * get_epsilon(r2) ** 2
    argument = jnp.where(is_zero, limit, jnp.where(is_near, stop_gradient(r2), r2))
    value = jnp.where(is_zero, series.get(0, 0), profile(argument))
    t2, increment = jnp.where(is_near, r2, 0) / unit, jnp.zeros_like(r2)
    # Separate powers keep nested derivatives smaller than Horner's scheme does.
    for k in sorted(series.keys() - {0}):
        power = _compute_power(k, series[k], t2, noise / unit)
        increment += series[k] * (power - stop_gradient(power))
    return value + jnp.where(is_near, increment, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _limit_order(order: int, r2: Array, is_limited: Bool[Array, "..."]) -> Array:
    """Zero, with derivatives that are NaN beyond `order` where `is_limited`."""
    return jnp.zeros_like(r2) if order >= 0 else jnp.where(is_limited, jnp.nan, jnp.zeros_like(r2))


@_limit_order.defjvp
def _differentiate_limit(
    order: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _limit_order(order, *primals), _limit_order(order - 1, *primals) * tangents[0]


def _evaluate_with_tangent(profile: Profile, r2: Array, noise: Array) -> Array:
    """For a profile with no known series: its tangent, if autodiff is not continuous at zero.

    Derivatives of an order that neither the tangent nor autodiff gives accurately are NaN.
    """
    zero, slope = jnp.zeros((), r2.dtype), jax.grad(profile)
    origin = _TANGENT_FRACTION * _find_distance(profile, r2.dtype, 0)
    jump = jnp.abs(slope(zero) - slope(_REGULARITY_FRACTION * origin))
    is_regular = jump <= _REGULARITY_TOL * jnp.abs(slope(origin))
    is_near = ~is_regular & (r2 < jnp.maximum(origin, noise))
    # The value at zero is differentiated through `origin`, where a square root has a derivative.
    intercept = profile(origin) - slope(origin) * origin
    tangent = intercept + slope(origin) * r2
    value = jnp.where(is_near, tangent, profile(jnp.where(is_near, origin, r2)))

    limit = _find_distance(profile, r2.dtype, _CANCELLATION_FACTOR * get_epsilon(r2) ** (2 / 3))
    # The curvature is in units of `limit`, where it cannot overflow.
    scaled_slope = jax.grad(lambda t: profile(limit * t))
    slopes, curvatures = jax.vmap(jax.value_and_grad(scaled_slope))(jnp.arange(2, dtype=r2.dtype))
    scale = jnp.abs(curvatures[1]) + safe_divide(slopes[1] ** 2, jnp.abs(profile(limit)))
    is_accurate = is_regular & (jnp.abs(curvatures[0] - curvatures[1]) <= _CURVATURE_TOL * scale)
    return value + _limit_order(_TANGENT_ORDER, r2, ~is_accurate & (r2 < limit))


def _trace_profile(profile: Profile, dtype: DTypeLike) -> tuple[core.Jaxpr, list[Array]]:
    # A call with a custom derivative rule is kept whole, so that the rule is used.
    is_plain_call = lambda eqn: not eqn.primitive.name.startswith("custom")
    return trace_flat(profile, jax.ShapeDtypeStruct((), dtype), should_inline=is_plain_call)


def is_analytic(profile: Profile, dtype: DTypeLike) -> bool:
    """Whether the jaxpr of `profile` shows that plain autodiff is accurate at every r²."""
    jaxpr, _ = _trace_profile(profile, dtype)
    dependents = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(isinstance(atom, core.Var) and atom in dependents for atom in eqn.invars):
            if eqn.primitive.name not in _ANALYTIC:
                return False
            dependents.update(eqn.outvars)
    return True


def _apply_with_scaled_root(eqn: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """Nested derivatives of √a overflow for a far from one, so take √(a/a₀)·√a₀ at a₀ = a."""
    if eqn.primitive.name != "sqrt":
        return apply_equation(eqn, inputs)
    a = jnp.asarray(inputs[0])
    scale = stop_gradient(jnp.where((a > 0) & (a < jnp.inf), a, 1))
    return [jnp.sqrt(a * (1 / scale)) * jnp.sqrt(scale)]


def evaluate_near_origin(
    profile: Profile, r2: Float[Array, "..."], noise: Float[Array, "..."]
) -> Float[Array, "..."]:
    """`profile(r2)` in a form to differentiate, where `noise` bounds the rounding error of r²."""
    unit = _find_distance(profile, r2.dtype, _UNIT_CHANGE)
    jaxpr, constants = _trace_profile(profile, r2.dtype)
    series = expand_profile(jaxpr, constants, unit)
    if series is None:
        return _evaluate_with_tangent(profile, r2, noise)

    @jnp.vectorize
    def evaluate(r2: Array) -> Array:
        return evaluate_inline(jaxpr, constants, [r2], _apply_with_scaled_root, lambda _: False)[0]

    return _evaluate_with_series(evaluate, series, unit, r2, noise)
