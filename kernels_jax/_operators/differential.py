"""From a user's `operator(u, x)` to the coefficients of a linear differential operator.

The operator is traced with u as a primitive whose derivatives are primitives too. The trace shows
where it evaluates which derivatives of u, and its Jacobian in those gives their coefficients. The
result is plain data: it is differentiable in whatever the operator closes over, and holds no code.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching
from jaxtyping import Bool, Float

from .._kernels.jaxprs import apply_equation, evaluate_inline, get_type, trace_flat
from .._linalg import get_epsilon
from .._module import use_highest_precision
from .functionals import Differential

type Operator = Callable[[Callable[[Array], Array], Array], Array]
"""`operator(u, x)` is (L u)(x), for a scalar function u of one point."""

_derivative_p = core.Primitive("unknown_function_derivative")


@_derivative_p.def_abstract_eval
def _get_derivative_type(
    x: jax.core.ShapedArray, *, order: int, point_shape: tuple[int, ...]
) -> jax.core.ShapedArray:
    batch_shape = x.shape[: x.ndim - len(point_shape)]
    return x.update(shape=(*batch_shape, *[math.prod(point_shape)] * order), weak_type=False)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Array], *, order: int, point_shape: tuple[int, ...]
) -> tuple[Array, Array]:
    value, higher = (
        _derivative_p.bind(*primals, order=p, point_shape=point_shape) for p in (order, order + 1)
    )
    direction = tangents[0].reshape(*value.shape[: value.ndim - order], *[1] * order, -1)
    return value, (higher * direction).sum(-1)


ad.primitive_jvps[_derivative_p] = _differentiate
batching.primitive_batchers[_derivative_p] = lambda points, axes, **parameters: (
    _derivative_p.bind(jnp.moveaxis(points[0], axes[0], 0), **parameters),
    0,
)


def _contains_derivative(jaxpr: core.Jaxpr) -> bool:
    is_direct = any(eqn.primitive is _derivative_p for eqn in jaxpr.eqns)
    return is_direct or any(map(_contains_derivative, core.subjaxprs(jaxpr)))


def _trace(name: str, operator: Operator, point: jax.ShapeDtypeStruct) -> tuple[core.Jaxpr, list]:
    def u(x: Array) -> Array:
        x = jnp.asarray(x, point.dtype)
        if x.size != point.size or (x.shape != point.shape and point.size > 1):
            raise ValueError(
                f"{name} calls u on shape {x.shape}, but u takes one point of shape "
                f"{point.shape}. Use jax.vmap(u) for several points."
            )
        return _derivative_p.bind(x.reshape(point.shape), order=0, point_shape=point.shape)

    def apply_operator(x: Array) -> Array:
        value = operator(u, x)
        if value is None or any(map(jnp.iscomplexobj, jax.tree.leaves(value))):
            found = "None" if value is None else "a complex value"
            raise ValueError(f"{name} must return a real number or array, but returns {found}.")
        return jnp.asarray(value, point.dtype)

    # Other calls keep their custom derivative rules.
    is_plain_call = lambda eqn: not eqn.primitive.name.startswith("custom")
    jaxpr, constants = trace_flat(apply_operator, point, should_inline=is_plain_call)
    if any(map(_contains_derivative, core.subjaxprs(jaxpr))):
        raise ValueError(
            f"{name} calls u inside a loop, a conditional or a custom rule. Use jax.vmap and "
            "jnp.where instead."
        )
    if not _contains_derivative(jaxpr):
        raise ValueError(f"{name} does not depend on u. Pass a function operator(u, x) of both.")
    return jaxpr, constants


def _linearise(
    jaxpr: core.Jaxpr, constants: list[Array], x: Array
) -> tuple[Float[Array, "sites d"], tuple[Array | None, ...], Bool[Array, ""]]:
    """At one x: where u is evaluated, the coefficients by order, and whether the map is linear."""
    equations = [eqn for eqn in jaxpr.eqns if eqn.primitive is _derivative_p]
    # Derivatives at one point share a site, and so a center.
    site_keys = [id(eqn.invars[0]) for eqn in equations]

    def evaluate(derivatives: list) -> tuple[Array, list[Array]]:
        sites: list[Array] = []

        def apply(eqn: core.JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
            if eqn.primitive is not _derivative_p:
                return apply_equation(eqn, inputs)
            sites.append(jnp.reshape(inputs[0], (-1, x.size)))
            return [derivatives[len(sites) - 1]]

        return evaluate_inline(jaxpr, constants, [x], apply, lambda _: False)[0].ravel(), sites

    rng = np.random.default_rng(0)
    shapes = [get_type(eqn.outvars[0]).shape for eqn in equations]
    probes = [[np.asarray(rng.normal(size=s), x.dtype) for s in shapes] for _ in range(2)]
    zeros = jax.tree.map(np.zeros_like, probes[0])
    jacobians, sites = jax.jacrev(evaluate, has_aux=True)(zeros)
    is_linear = jnp.array(True)
    # The zero probe finds a constant term that is small relative to the coefficients.
    for probe in (zeros, *probes, jax.tree.map(np.negative, probes[0])):
        actual, probe_sites = evaluate(probe)
        terms = jnp.hstack(
            [(J * p[None]).reshape(len(J), -1) for J, p in zip(jacobians, probe, strict=True)]
        )
        tolerance = get_epsilon(x) ** 0.5 * jnp.abs(terms).sum(1)
        is_linear &= (jnp.abs(actual - terms.sum(1)) <= tolerance).all()
        is_linear &= jnp.array_equal(jnp.vstack(probe_sites), jnp.vstack(sites))

    distinct = dict(zip(site_keys, sites, strict=True))
    starts = dict(
        zip(distinct, np.cumsum([0, *map(len, distinct.values())]).tolist(), strict=False)
    )
    all_sites = jnp.vstack(list(distinct.values()))
    coefficients: dict[int, Array] = {}
    for eqn, key, J in zip(equations, site_keys, jacobians, strict=True):
        order, start, count = eqn.params["order"], starts[key], len(distinct[key])
        J = J.reshape(len(J), count, *[x.size] * order)
        padding = [(0, 0), (start, len(all_sites) - start - count), *[(0, 0)] * order]
        coefficients[order] = coefficients.get(order, 0) + jnp.pad(J, padding)
    return all_sites, tuple(map(coefficients.get, range(max(coefficients) + 1))), is_linear


@use_highest_precision
def build_differential(
    name: str, operator: Operator, X: Float[Array, "n *point"], is_scalar: bool
) -> tuple[Differential, tuple[int, ...], Bool[Array, " n"]]:
    """The functional at the rows of X, the operator's output shape, and where it is linear in u.

    With `is_scalar`, X was given as a vector, so the operator may be written for a number x or
    for an x of shape (1,).
    """
    point = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
    try:
        traced = _trace(name, operator, point.update(shape=()) if is_scalar else point)
    except (TypeError, ValueError, IndexError):
        if not is_scalar:
            raise
        traced = _trace(name, operator, point)
    jaxpr, constants = traced
    points = X.reshape(len(X), *get_type(jaxpr.invars[0]).shape)
    sites, coefficients, is_linear = jax.vmap(lambda x: _linearise(jaxpr, constants, x))(points)
    functional = Differential(sites.reshape(-1, *point.shape), coefficients)
    return functional, get_type(jaxpr.outvars[0]).shape, is_linear
