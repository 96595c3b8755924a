"""The derivatives, up to any order, of f = Σⱼ Σₚ ⟨cₚ[j], Dᵖ_z k(·, zⱼ)⟩, without storing a matrix.

A first derivative in z is a `jvp` of the product and one in x a `vjp`, so first order costs
O(n·m·d). Each further order is a `jvp` along each coordinate. No derivative is written by hand.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._kernels.base import Features, Kernel, flatten_points
from .backend import Multiply
from .backend_pallas import create_backend
from .execution import ExecutionConfig

type Jets = tuple[Array, ...]
"""Entry p holds the derivatives of order p at n flattened points, with shape (n, d, …, d)."""

type Coefficients = tuple[Array | None, ...]
"""Shaped like `Jets`, with None for an order that has no term."""


class Expansion(NamedTuple):
    """The centers and coefficients of one scalar function."""

    centers: Float[Array, "m *point"]
    coefficients: Coefficients


def get_unit_tangent(X: Array, coordinate: Array) -> Array:
    """The tangent that moves every row of X along one flattened coordinate."""
    unit = jnp.arange(math.prod(X.shape[1:]), dtype=coordinate.dtype) == coordinate
    return jnp.broadcast_to(unit.astype(X.dtype).reshape(1, *X.shape[1:]), X.shape)


def _differentiate_along_coordinates[R](fn: Callable[[Array, Array], R], X: Array) -> tuple[R, R]:
    """`fn(X, a)` and its derivative along coordinate a, stacked over a."""

    def differentiate(coordinate: Array) -> tuple[R, R]:
        return jax.jvp(lambda X: fn(X, coordinate), (X,), (get_unit_tangent(X, coordinate),))

    return jax.lax.map(jax.checkpoint(differentiate), jnp.arange(math.prod(X.shape[1:])))


def _evaluate_block(
    needs_gradient: bool, multiply: Multiply, A: Features, B: Features, terms: tuple
) -> tuple[Array, Features | None]:
    alpha, B_tangent = terms

    def compute_values(A: Features) -> Array:
        if B_tangent is None:
            return multiply(A, B, alpha)[:, 0]
        # The tangent of K·1 in the direction (β, α) is the whole expansion, from one tile.
        primals, tangents = (B, jnp.ones_like(alpha)), (B_tangent, alpha)
        return jax.jvp(functools.partial(multiply, A), primals, tangents)[1][:, 0]

    if not needs_gradient:
        return compute_values(A), None
    values, pull_back = jax.vjp(compute_values, A)
    return values, pull_back(jnp.ones_like(values))[0]


def _evaluate_first_order(
    execution: ExecutionConfig, kernel: Kernel, X: Array, f: Expansion, order: int
) -> Jets:
    Z, (alpha, beta) = f.centers, (*f.coefficients, None)[:2]
    if order:
        A, pull_back = jax.vjp(lambda X: kernel.features(X, Z)[0], X)
    else:
        A = kernel.features(X, Z)[0]
    if beta is None:
        B, B_tangent = kernel.features(X, Z)[1], None
    else:
        B, B_tangent = jax.jvp(lambda Z: kernel.features(X, Z)[1], (Z,), (beta.reshape(Z.shape),))
    alpha = jnp.zeros(Z.shape[0], Z.dtype) if alpha is None else alpha
    values, A_cotangent = create_backend(kernel, X, execution).sum_blocks(
        functools.partial(_evaluate_block, order > 0), A, B, (alpha[:, None], B_tangent)
    )
    return (values, flatten_points(pull_back(A_cotangent)[0])) if order else (values,)


def evaluate_jets(
    execution: ExecutionConfig, kernel: Kernel, X: Array, f: Expansion, order: int
) -> Jets:
    """The derivatives of f at the rows of X, from order zero to `order`."""
    evaluate = functools.partial(evaluate_jets, execution, kernel)
    if order > 1:
        lower, tangents = _differentiate_along_coordinates(
            lambda X, _: evaluate(X, f, order - 1), X
        )
        return *(jet[0] for jet in lower), tangents[-1].swapaxes(0, 1)
    if len(f.coefficients) <= 2:
        return _evaluate_first_order(execution, kernel, X, f, order)

    def evaluate_slice(Z: Array, coordinate: Array) -> Jets:
        sliced = (None if c is None else c[:, coordinate] for c in f.coefficients[2:])
        return evaluate(X, Expansion(Z, (None, *sliced)), order)

    terms = [term.sum(0) for term in _differentiate_along_coordinates(evaluate_slice, f.centers)[1]]
    if all(c is None for c in f.coefficients[:2]):
        return tuple(terms)
    return jax.tree.map(
        jnp.add, tuple(terms), evaluate(X, Expansion(f.centers, f.coefficients[:2]), order)
    )


def compute_mixed_diagonal(kernel: Kernel, X: Array) -> Float[Array, "n d"]:
    """∂²k/∂xₐ∂zₐ at x = z, for each point and each coordinate a."""

    def differentiate_in_z(X_moved: Array, coordinate: Array) -> Array:
        evaluate = functools.partial(jax.vmap(kernel), X_moved)
        return jax.jvp(evaluate, (X,), (get_unit_tangent(X, coordinate),))[1]

    return _differentiate_along_coordinates(differentiate_in_z, X)[1].T
