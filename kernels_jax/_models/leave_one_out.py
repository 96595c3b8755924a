"""Exact leave-one-out residuals of ridge and of the ℓ² fit, from one dense factorisation.

A row leaves with all of its weight, so the total weight, and with it the diagonal shift sᵢ,
differs from row to row. The matrix is factorised once, for the largest shift s. With
δᵢ = 1 − sᵢ/s, the inverse for row i is then that inverse C times the resolvent (I − δᵢC)⁻¹.
"""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import Array
from jaxtyping import Float

from .._linalg import get_epsilon
from .._module import use_highest_precision

type Square = Float[Array, "n n"]
type Columns = Float[Array, "n t"]
type Vector = Float[Array, " n"]
type _SeriesState = tuple[Array, Array, Array, Array]

_MAX_RIDGE_ROUNDING = 0.01
"""Ridge residuals are NaN if the rounding error of K exceeds this fraction of the shift."""

_MAX_SQUARED_PENALTY_ROUNDING = 0.1
"""The same for the ℓ² fit, whose bound, a Frobenius norm, is less tight."""

_MIN_FRACTION_EXPONENT = 0.7
"""A row of zero weight gets the least normal float to this power as its fraction p of the weight.
That changes no value, and gives the one-sided derivative in its weight, which √p has not at 0."""

_MAX_SQUARINGS = 64
"""Enough for any δ that floating point can tell from one."""


@jax.custom_jvp
def _invert(A: Square) -> Square:
    """The inverse of a definite matrix. Its derivative is cheaper than the Cholesky factor's."""
    root = jsl.solve_triangular(jnp.linalg.cholesky(A), jnp.eye(len(A), dtype=A.dtype), lower=True)
    return root.T @ root


@_invert.defjvp
@use_highest_precision
def _invert_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    C = _invert(*primals)
    return C, -C @ tangents[0] @ C


def _apply_resolvents(C: Square, deltas: Vector, B: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """(I − δⱼC)⁻¹ bⱼ for each column bⱼ of B, for symmetric 0 ≤ C ≤ I and 0 ≤ δⱼ < 1.

    It sums the Neumann series by repeated squaring: (I − M)⁻¹ = (I + M)(I + M²)(I + M⁴)⋯.
    """

    def is_unconverged(state: _SeriesState) -> Array:
        step, _, delta_powers, _ = state
        return (delta_powers.max() > get_epsilon(C)) & (step < _MAX_SQUARINGS)

    def apply_factor(state: _SeriesState) -> _SeriesState:
        step, power, delta_powers, X = state
        return step + 1, power @ power, delta_powers**2, X + power @ X * delta_powers[None]

    def solve(_: object, B: Array) -> Array:
        return jax.lax.while_loop(is_unconverged, apply_factor, (jnp.int32(0), C, deltas, B))[-1]

    multiply = lambda X: X - C @ X * deltas[None]
    return jax.lax.custom_linear_solve(multiply, B, solve, symmetric=True)


def _scale_rows(
    K: Square, Y: Columns, weights: Vector | None
) -> tuple[Square, Columns, Vector | None, Array | float]:
    """√p K √p and √p Y for p = w/Σw, and the fractions 1 − pᵢ that remain without each row.

    The fractions are returned as their ratios to the largest (None if all are equal), and the
    largest.
    """
    n = len(K)
    if weights is None:
        return K / n, Y / n**0.5, None, (n - 1) / n
    fractions = weights / weights.sum()
    min_fraction = float(jnp.finfo(K.dtype).tiny) ** _MIN_FRACTION_EXPONENT
    fractions += jnp.where(fractions < min_fraction, min_fraction, 0).astype(K.dtype)
    # 1 − p cancels for a row that has nearly all the weight.
    is_heaviest = jnp.arange(n) == weights.argmax()
    remaining = jnp.where(is_heaviest, jnp.where(is_heaviest, 0, fractions).sum(), 1 - fractions)
    root, largest = jnp.sqrt(fractions)[:, None], remaining.max()
    return root * K * root.T, root * Y, remaining / largest, largest


def compute_ridge_residuals(
    K: Square, Y: Columns, weights: Vector | None, lam: Float[Array, ""]
) -> Columns:
    """The residuals times √(wᵢ/Σw). They are NaN if λ is lost in rounding error."""
    A, Y, ratios, remaining = _scale_rows(K, Y, weights)
    A = A / (remaining * lam)
    C = _invert(A + jnp.eye(len(A), dtype=A.dtype))
    rounding = get_epsilon(A) * (jnp.diagonal(C) * (1 + jnp.diagonal(A))).max()
    if ratios is not None:
        C, rounding = _apply_resolvents(C, 1 - ratios, C).T, rounding / ratios.min()
    residuals = C @ Y / jnp.diagonal(C)[:, None]
    return jnp.where(rounding < _MAX_RIDGE_ROUNDING, residuals, jnp.nan)


def compute_squared_penalty_residuals(
    K: Square, Y: Columns, weights: Vector | None, lam: Float[Array, ""]
) -> Columns:
    """The same for the ℓ² fit. Unlike in the usual formula, a row's center leaves with it."""
    A, Y, ratios, remaining = _scale_rows(K, Y, weights)
    n, A = len(A), A / (remaining * jnp.sqrt(lam))
    # With C = (AᵀA + I)⁻¹ = Q₂Q₂ᵀ, AC = Q₁Q₂ᵀ and ACAᵀ = Q₁Q₁ᵀ, so A is never squared.
    # With the pivots in I, the entries of a row of tiny weight keep their relative accuracy.
    Q = jnp.roll(jnp.linalg.qr(jnp.concatenate([jnp.eye(n, dtype=A.dtype), A]))[0], n, 0)
    Q1, Q2, rounding = Q[:n], Q[n:], get_epsilon(A) * jnp.linalg.norm(A)
    R = Q
    if ratios is not None:
        R = _apply_resolvents(Q2.T @ Q2, jnp.tile(1 - ratios**2, 2), Q.T).T
        rounding = rounding / ratios.min() + get_epsilon(A) / ratios.min() ** 2
    R1, R2, projected = R[:n], R[n:], Q1.T @ Y
    H, B, C = ((L * M).sum(1, keepdims=True) for L, M in [(R1, Q1), (R1, Q2), (R2, Q2)])
    residuals = (Y - R1 @ projected + B * (R2 @ projected) / C) / (1 - H + B**2 / C)
    return jnp.where(rounding < _MAX_SQUARED_PENALTY_ROUNDING, residuals, jnp.nan)
