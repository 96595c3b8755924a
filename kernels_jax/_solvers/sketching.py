"""Least squares with many more rows than columns: a basis for the columns, and a row sketch."""

from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from .._linalg import compute_max_abs, get_epsilon, safe_divide
from .least_squares import RangeApproximation
from .precision import call_in_float64
from .protocols import TallOperator

_ROWS_PER_COLUMN, _MIN_SKETCH_ROWS = 6, 2000
"""The size of the sketch."""

_LEVERAGE_PROBE_COUNT = 8
"""The random vectors from which leverage scores are estimated."""

_INITIAL_JITTER = 0.5
"""The first relative shift that is tried, in units of ε·√m."""

_FLOAT64_JITTER = 0.005
"""The relative shift if the factor is computed in float64, in units of float32's ε·√m. Below it,
float32 coefficients would add more rounding error than the shift removes signal."""

_MIN_PENALTY_OVER_NOISE = 30
"""λ·shift is at least this many times the squared rounding error of a kernel entry. Otherwise
products with the basis are dominated by that error, and CG diverges."""

_MAX_INITIAL_JITTER = 1e-2
"""The largest relative shift that is tried first."""

_MIN_FLOAT32_PIVOT = 1e-2
"""A float32 factor is kept if every squared pivot exceeds this fraction of its diagonal entry."""

type Factorisation = tuple[Float[Array, " m"], Float[Array, "m m"]]

type RowSample = tuple[Int[Array, " k"], Float[Array, " k"]]
"""The indices of some rows, and weights with which they represent all rows."""


def factorise_with_jitter(M: Float[Array, "m m"], min_shift: Array | float = 0.0) -> Factorisation:
    """The least diagonal shift, to a factor of two, that makes M definite, and the Cholesky factor.

    `min_shift` is relative to the diagonal of M. Neither result has a derivative.
    """
    M = stop_gradient(M)
    diagonal = jnp.diagonal(M) + get_epsilon(M) * compute_max_abs(M)

    def factorise_next(state: Factorisation) -> Factorisation:
        shift = 2 * state[0]
        return shift, jax.lax.linalg.cholesky(M + jnp.diag(shift), symmetrize_input=False)

    def has_failed(state: Factorisation) -> Array:
        return ~jnp.isfinite(state[1][-1, -1]) & (state[0] < diagonal).all()

    first_shift = (
        jnp.maximum(min_shift, _INITIAL_JITTER * get_epsilon(M) * len(M) ** 0.5) * diagonal
    )
    start = first_shift / 2, jnp.full_like(M, np.inf)
    return jax.lax.while_loop(has_failed, factorise_next, start)


def _get_permutation(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A fixed random order, in which the factors of a kernel matrix are graded, and its inverse."""
    order = np.random.default_rng(0).permutation(size).astype(np.int32)
    return order, np.argsort(order).astype(np.int32)


def _invert_factor(shift: Array, factor: Array) -> Factorisation:
    return shift, jsl.solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)


def compute_whitening_basis[T](
    materialise: Callable[[T], Array], operand: T, coef_dtype: DTypeLike, lam: Float[Array, ""]
) -> Factorisation:
    """A shift at rounding level, and B with Bᵀ(K + diag(shift))B = I.

    K is `materialise(operand)`. If it is ill-conditioned in float32, it is computed and factorised
    in float64, which allows a much smaller shift. `coef_dtype` is that of the coefficients which
    the fit returns, and `lam` its λ. Neither result has a derivative.
    """
    operand, lam = stop_gradient((operand, lam))
    K = materialise(operand)
    order, inverse_order = _get_permutation(len(K))
    noise = _MIN_PENALTY_OVER_NOISE * get_epsilon(K) ** 2 * jnp.diagonal(K).mean() / lam
    coef_noise = _FLOAT64_JITTER * get_epsilon(np.dtype(coef_dtype)) * len(K) ** 0.5
    min_shift = jnp.clip(noise, coef_noise, _MAX_INITIAL_JITTER)

    def whiten(K: Array, min_shift: Array) -> Factorisation:
        return _invert_factor(*factorise_with_jitter(K[order][:, order], min_shift))

    if K.dtype.itemsize > 4:
        shift, inverse = whiten(K, min_shift)
    else:
        diagonal = jnp.diagonal(K)[order]
        factor = jax.lax.linalg.cholesky(K[order][:, order], symmetrize_input=False)
        is_accurate = (jnp.square(jnp.diagonal(factor)) > _MIN_FLOAT32_PIVOT * diagonal).all()
        shift, inverse = jax.lax.cond(
            eqxi.unvmap_all(is_accurate),
            lambda: _invert_factor(jnp.zeros_like(diagonal), factor),
            lambda: call_in_float64(
                lambda x: whiten(materialise(x[0]), x[1]), (operand, min_shift)
            ),
        )
    return shift[inverse_order], inverse.T[inverse_order]


def whiten_matrix(K: Float[Array, "m m"]) -> tuple[Array, Array, Float[Array, "m m"]]:
    """`compute_whitening_basis` in the precision of K alone, and L with LLᵀ = K + diag(shift)."""
    order, inverse_order = _get_permutation(len(K))
    shift, factor = factorise_with_jitter(K[order][:, order])
    basis = _invert_factor(shift, factor)[1].T
    return shift[inverse_order], basis[inverse_order], factor[inverse_order]


def compute_graded_basis(K: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """An orthogonal B for which the columns of K B decrease in norm. It has no derivative."""
    order, inverse_order = _get_permutation(len(K))
    return jnp.linalg.qr(stop_gradient(K)[order][:, order].T)[0][inverse_order]


def sketch_rows(A: TallOperator, sample: RowSample) -> RangeApproximation:
    """AᵀwA, estimated from a sample of the rows."""
    return RangeApproximation(A.compute_covariance(*sample), None, is_squared=True)


def sample_rows(
    A: TallOperator, w: Float[Array, " n"], max_gain: Array, sampling_keys: Float[Array, " n"]
) -> RowSample:
    """Rows for `sketch_rows`, sampled by their ridge leverage scores.

    A uniform sample misses the few rows that determine some directions, so it is used only to
    estimate the scores.
    """
    n, m = A.shape
    row_count = max(_ROWS_PER_COLUMN * m, _MIN_SKETCH_ROWS)
    if n <= 2 * row_count:
        return jnp.arange(n), w

    def sample(scores: Array, row_count: int) -> RowSample:
        priorities = (scores / sampling_keys.astype(w.dtype)).astype(np.float32)
        priorities, indices = jax.lax.top_k(priorities, row_count)
        threshold = jnp.maximum(priorities[-1], np.finfo(np.float32).tiny).astype(w.dtype)
        probability = -jnp.expm1(-scores[indices] / threshold)
        return indices, safe_divide(w[indices], probability)

    probes = jnp.asarray(np.random.default_rng(1).normal(size=(m, _LEVERAGE_PROBE_COUNT)), w.dtype)
    root = sketch_rows(A, sample(w / w.max(), row_count // 2)).build_preconditioner(max_gain)
    leverage = w * jnp.square(A.matmul(root(probes))).sum(1)
    return sample(leverage / compute_max_abs(leverage), row_count)
